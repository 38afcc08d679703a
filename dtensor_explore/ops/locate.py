"""From a run that failed to the call that first goes wrong, and the line behind it."""

import dataclasses
from collections.abc import Sequence

import torch

from ..capture.program import Ref
from ..cluster.observer import Step
from ..placements.notation import Layouts, Topology
from ..placements.pieces import local_shapes
from ..torchapi import registry, sites
from ..torchapi.claims import Propagation
from ..torchapi.sites import Site
from ..torchapi.trees import leaves, replace, tensors_in
from .real_run import How, RealRun
from .run import GATHERED, Fault, Run, pattern_of
from .steps import Checked, check_steps
from .truth.draw import Draw


def steps_of(real: RealRun, source: Layouts, draw: Draw, how: How) -> tuple[Run, list[Checked]]:
    """The run made again in detail, and each of its steps checked."""
    run, seen = real.run_and_observe(source, draw, how._replace(detailed=True, cold=True))
    return run, check_steps(seen, real.mesh) if seen else []


def _leaves_a_keyword(step: Step, topology: Topology) -> bool:
    """Whether the rule wants a keyword tensor elsewhere, which the dispatcher never moves."""
    call = step.call
    if call is None or not any(isinstance(leaf, Ref) for leaf in leaves(call.kwargs)):
        return False

    def like(ref: Ref) -> torch.Tensor:
        held = step.inputs[ref.number]
        return torch.empty_strided(
            held.shape, held.stride, dtype=held.dtype, device=held.local.device
        )

    count = sum(isinstance(leaf, Ref) for leaf in leaves(call.args))
    args, kwargs = replace((call.args, call.kwargs), Ref, like)
    propagation = Propagation(call.op, args, kwargs, topology)
    offers = propagation.ask(tuple(held.layout for held in step.inputs)).weighed
    target, result = tuple(step.target), tuple(held.layout for held in step.outputs or ())
    used = [o for o in offers if o.inputs[:count] == target[:count] and result in ((), o.outputs)]
    return bool(used) and all(offer.inputs != target for offer in used)


def blame(fault: Fault, checked: Sequence[Checked], topology: Topology) -> Fault:
    """The fault with its site, if some step shows it."""
    first = next((each for each in checked if each.is_bad), None)
    if first is None:
        return fault
    step = checked[first.copy_at].ranks[0] if first.copy_at is not None else first.ranks[0]
    pattern = pattern_of(step.target, [held.layout for held in step.outputs or ()])
    if first.bad_move is not None or step.call is None:
        i = first.bad_move or 0
        changes = {
            pair
            for pair in zip(step.inputs[i].layout, step.target[i], strict=True)
            if pair[0] != pair[1]
        }
        one_dim = len(changes) == 1 and not any(
            p.is_shard for p in step.inputs[i].layout if len(step.target[i]) > 1
        )
        site, pattern = sites.of_move(*changes.pop()) if one_dim else sites.of_redistribution(), ""
    elif step.call.op is torch.ops.aten._local_scalar_dense.default:
        site, pattern = sites.of_reading(), ""
    elif first.resizes_out:
        site, pattern = sites.of_out_tensors(), ""
    elif first.status != "wrong" and fault.site:
        site = Site(fault.site, fault.site)
        rule = sites.of_rule(step.call.op)
        if registry.path_of(step.call.op) == "handler":
            site = Site(fault.site, rule.home)
    elif step.inputs[0].submesh is None and _leaves_a_keyword(step, topology):
        site, pattern = sites.of_keywords(), ""
    else:
        site = sites.of_rule(step.call.op)
    op = str(step.call.op) if step.call else "redistribute"
    return dataclasses.replace(
        fault, site=site.line, op=op, home=site.home, pattern=pattern, empty_shard=first.empty_shard
    )


def _hangs_on_rounding(real: RealRun, source: Layouts, draw: Draw, how: How) -> bool:
    """Whether the function's plain calls alone go wrong too, though each is right but for rounding.
    A later call, such as `sign` of a sum that cancels, has then blown that up."""
    sample = real.sample
    if sample.has_reference or sample.traits.compiles or sample.outside:
        return False
    # The recorded calls leave out whatever the function does only to DTensors.
    calls = sample.program_for(draw.tensors)
    bare = dataclasses.replace(sample, program=calls, function=None, parallel=None)
    run, checked = steps_of(RealRun(bare, real.world, how.backward), source, draw, how)
    if run.dispatch != "wrong" or any(each.status != "ok" for each in checked):
        return False
    return any(each.rounds_otherwise for each in checked)


def located(real: RealRun, source: Layouts, draw: Draw, how: How, run: Run) -> Run:
    fault, sample = run.fault, real.sample
    if fault is None:
        return run
    if fault.where == GATHERED:
        site = fault.site or sites.of_redistribution().line
        fault = dataclasses.replace(fault, site=site, home=site, op="redistribute")
    elif sample.single and not (
        run.moved or fault.in_backward or fault.site or tensors_in(sample.aten_arguments()[1])
    ):
        # There is one step and it moves nothing, so there is no need to look.
        rule = sites.of_rule(sample.op)
        held = (
            local_shapes(tuple(t.shape), x, real.mesh) or ()
            for t, x in zip(sample.tensors, source, strict=True)
        )
        fault = dataclasses.replace(
            fault,
            site=rule.line,
            home=rule.home,
            op=str(sample.op),
            pattern=pattern_of(source, run.result or ()),
            empty_shard=any(0 in shape for shapes in held for shape in shapes),
        )
    else:
        checked = steps_of(real, source, draw, how)[1]
        fault = blame(fault, checked, real.world.topology)
        unexplained = not fault.op and fault.kind in ("values", "replicas")
        if unexplained and _hangs_on_rounding(real, source, draw, how):
            why = "these values leave the answer open: the calls differ only in their rounding"
            return dataclasses.replace(run, dispatch="skipped", reason=why, fault=None)
        if not fault.op and sample.parallel is not None and not sample.traits.compiles:
            site = sites.of_function(getattr(sample.parallel, "callee", None))
            fault = dataclasses.replace(
                fault, site=fault.site or site, home=site, users=not fault.site
            )
    return dataclasses.replace(run, fault=fault)
