"""From a run that failed to the call that first goes wrong, and the line behind it."""

import dataclasses
from collections.abc import Sequence

from ..placements.notation import Layouts, Topology
from ..placements.pieces import local_shapes
from ..ranks.rank_report import Step
from ..torchapi import registry, sites
from ..torchapi.sites import Site
from ..torchapi.trees import tensors_in
from ..truth.trial_data import TrialData
from .claims import answer_for_step
from .real_run import RealRun, RunOptions
from .run import GATHERED, Fault, Run, pattern_of
from .steps import CheckedStep, check_steps


def steps_of(
    real: RealRun, source: Layouts, trial_data: TrialData, run_options: RunOptions
) -> tuple[Run, list[CheckedStep]]:
    """The run made again in detail, and each of its steps checked."""
    run, seen = real.run_and_observe(
        source, trial_data, run_options._replace(detailed=True, cold=True)
    )
    return run, check_steps(seen, real.mesh) if seen else []


def _departs_from_its_rule(step: Step, topology: Topology) -> bool:
    """Whether the call finished with other inputs or output shapes than the op's rule gives it."""
    answer = answer_for_step(step, topology)
    if answer.picked is None or step.outputs is None:
        return False
    if [held.shape for held in step.outputs] != answer.shapes:
        return True
    result = tuple(held.layout for held in step.outputs)
    used = [offer.inputs for offer in answer.weighed if offer.outputs == result]
    return bool(used) and tuple(step.target) not in used


def _blame_first_bad_step(
    fault: Fault, checked: Sequence[CheckedStep], topology: Topology
) -> Fault:
    """The fault with its site, if some step shows it."""
    first = next((each for each in checked if each.is_bad), None)
    if first is None:
        return fault
    step = (first if first.copy_at is None else checked[first.copy_at]).ranks[0]
    raised_in_dtensor = first.status != "wrong" and bool(fault.site)
    site, pattern = _site_outside_the_rule(first, step, topology, raised_in_dtensor), ""
    if site is None:
        assert step.call is not None
        site = sites.of_rule(step.call.op)
        pattern = pattern_of(step.target, [held.layout for held in step.outputs or ()])
        if raised_in_dtensor:  # the line that raised says more
            is_handler = registry.path_of(step.call.op) == "handler"
            site = Site(fault.site, site.home if is_handler else fault.site)
    op = str(step.call.op) if step.call else "redistribute"
    return dataclasses.replace(
        fault, site=site.line, op=op, home=site.home, pattern=pattern, empty_shard=first.empty_shard
    )


def _site_outside_the_rule(
    bad: CheckedStep, step: Step, topology: Topology, raised_in_dtensor: bool
) -> Site | None:
    """Where a step goes wrong in what the dispatcher does around the op's own rule."""
    if bad.bad_move is not None or step.call is None:
        before, after = step.inputs[bad.bad_move or 0].layout, step.target[bad.bad_move or 0]
        changes = {(old, new) for old, new in zip(before, after, strict=True) if old != new}
        # On several mesh dims, a shard makes the move take further steps.
        is_direct = len(changes) == 1 and (len(before) == 1 or not any(p.is_shard for p in before))
        return sites.of_move(*changes.pop()) if is_direct else sites.of_redistribution()
    if not raised_in_dtensor and (
        registry.path_of(step.call.op) == "none" or _departs_from_its_rule(step, topology)
    ):
        return sites.of_dispatcher(step.call.op)
    return None


def _hangs_on_rounding(
    real: RealRun, source: Layouts, trial_data: TrialData, run_options: RunOptions
) -> bool:
    """Whether the function's plain calls alone go wrong too, though each is right but for rounding.
    A later call, such as `sign` of a sum that cancels, has then blown that up."""
    sample = real.sample
    if sample.has_reference or sample.traits.compiles or sample.outside:
        return False
    # The recorded calls leave out whatever the function does only to DTensors.
    calls = sample.program_for(trial_data.tensors)
    bare = dataclasses.replace(sample, program=calls, function=None, parallel=None)
    run, checked = steps_of(
        RealRun(bare, real.world, run_options.backward), source, trial_data, run_options
    )
    if run.dispatch != "wrong" or any(each.status != "ok" for each in checked):
        return False
    return any(each.rounds_otherwise for each in checked)


def located(
    real: RealRun, source: Layouts, trial_data: TrialData, run_options: RunOptions, run: Run
) -> Run:
    """The run, with the op and the line behind its fault where those can be seen."""
    fault, sample = run.fault, real.sample
    if fault is None:
        return run
    if fault.where == GATHERED:
        site = fault.site or sites.of_redistribution().line
        fault = dataclasses.replace(fault, site=site, home=site, op="redistribute")
        return dataclasses.replace(run, fault=fault)
    if sample.single and not (run.moved or fault.in_backward or fault.site):
        has_keyword_tensors = bool(tensors_in(sample.aten_arguments()[1]))
        if not has_keyword_tensors:  # there is one step and it moves nothing: no need to look
            return dataclasses.replace(run, fault=_blame_the_rule(fault, real, source, run))
    fault = _blame_first_bad_step(
        fault, steps_of(real, source, trial_data, run_options)[1], real.world.topology
    )
    if fault.op:
        return dataclasses.replace(run, fault=fault)
    if fault.kind in ("values", "replicas") and _hangs_on_rounding(
        real, source, trial_data, run_options
    ):
        why = "these values leave the answer open: the calls differ only in their rounding"
        return dataclasses.replace(run, dispatch="skipped", reason=why, fault=None)
    if sample.parallel is not None and not sample.traits.compiles:
        # No call of DTensor's goes wrong, which leaves the function itself.
        site = sites.of_function(getattr(sample.parallel, "callee", None))
        fault = dataclasses.replace(fault, site=fault.site or site, home=site, users=not fault.site)
    return dataclasses.replace(run, fault=fault)


def _blame_the_rule(fault: Fault, real: RealRun, source: Layouts, run: Run) -> Fault:
    sample, rule = real.sample, sites.of_rule(real.sample.op)
    empty_shard = False
    for tensor, layout in zip(sample.tensors, source, strict=True):
        shapes = local_shapes(tuple(tensor.shape), layout, real.mesh) or ()
        empty_shard = empty_shard or any(0 in shape for shape in shapes)
    return dataclasses.replace(
        fault,
        site=rule.line,
        home=rule.home,
        op=str(sample.op),
        pattern=pattern_of(source, run.result or ()),
        empty_shard=empty_shard,
    )
