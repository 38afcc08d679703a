"""Finding the aten call at which a real run first goes wrong, and the line behind it.

Each observed call is repeated on plain tensors, and compared with what the ranks made of it.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..calls import kernels
from ..calls.call import Call
from ..calls.copies import is_dense, keep_strides, overlaps, same_values, snapshot
from ..calls.facts import facts_of
from ..calls.sample import Tensors
from ..calls.trace import Trace, record_trace
from ..compare.arrays import AGREEMENT, Comparison, Expected, difference
from ..compare.noise import Results, distances
from ..compare.pieces import (
    LocalPiece,
    Reference,
    Summands,
    compare_local_pieces,
    compare_local_replicas,
    compare_move,
    compare_pieces,
    full_tensors,
    holders_of_full_tensor,
    largest_summands,
)
from ..errors import ExploreError, Refused, attempt
from ..placements.notation import Layouts, Mesh, R, Topology, show_layout
from ..placements.pieces import local_shapes, to_array, to_tensor
from ..ranks.observer import ObservedRun, Step, how_it_ended
from ..torchapi import registry, schemas, sites
from ..torchapi.sites import Site
from ..torchapi.trees import Tree, tensors_in
from ..truth.trial_data import TrialData
from .claims import answer_for_step
from .real_run import RealRun, RunOptions, returned_numbers
from .records import GATHERED, Fault, Run, pattern_of

# What a step's comparisons are about. Each goes with a position, or with a tensor's number.
MOVE, OUTPUT, NUMBER, TENSOR = "move", "output", "number", "tensor"


class StepComparison(NamedTuple):
    """One thing that a step made or changed on the ranks, against the plain op's."""

    what: str
    position: int
    comparison: Comparison
    rounding: float = 0.0  # the largest difference, whether or not it counts


def why_not_repeatable(call: Call) -> str:
    """Why the call's result cannot be had again from its inputs, as far as its arguments show."""
    return "its result is random" if call.arguments.get("dropout_p") else ""


def _plain_call(call: Call, tensors: Tensors) -> Tree:
    args, kwargs = call.filled_with(tensors)
    may_draw = schemas.has_tag(call.op, "nondeterministic_seeded")
    if not may_draw and not facts_of(call.op).allocates:
        return kernels.checked_call(call.op, args, kwargs, isolate=True)
    trace = record_trace(lambda: call.op(*args, **kwargs), list(tensors), Trace())
    if trace.random or trace.uninitialised:
        raise ExploreError(f"its result is {'random' if trace.random else 'uninitialised memory'}")
    return trace.result


def _results_by_key(result: Tree, inputs: Tensors) -> Results:
    """A call's outputs or numbers, and its inputs as it leaves them."""
    outputs = tensors_in(result)
    numbers = [] if outputs else returned_numbers(result)
    results: dict[Hashable, torch.Tensor] = {}
    for what, tensors in ((OUTPUT, outputs), (NUMBER, numbers), (TENSOR, inputs)):
        for position, tensor in enumerate(tensors):
            results[what, position] = tensor
    return results


def _results_on_copies(call: Call, tensors: Tensors) -> Results:
    copies = list(map(snapshot, tensors))
    return _results_by_key(_plain_call(call, copies), copies)


class StepReplay:
    """Keeps plain tensors that follow the ranks' own, and are views where those are meant to be."""

    def __init__(self, mesh: Mesh, of_long_sums: bool = False) -> None:
        """`of_long_sums` is for a model's tensors, as in `Expected`."""
        self._mesh, self._of_long_sums = mesh, of_long_sums
        self._shadows: dict[int, torch.Tensor] = {}  # by the tensor's number

    def compare_step(self, steps: Sequence[Step]) -> list[StepComparison]:
        """Give it the steps in order. One that cannot be replayed is an ExploreError."""
        step = steps[0]
        if step.fused:
            raise ExploreError("under loss_parallel, one backward call does the work of two")
        if step.call and why_not_repeatable(step.call):
            raise ExploreError(why_not_repeatable(step.call))
        overwrites = step.call is not None and facts_of(step.call.op).overwrites
        by_input = list(zip(*(step.inputs for step in steps), strict=True))
        inputs = [self._whole(held, i > 0 or not overwrites) for i, held in enumerate(by_input)]
        compared = []
        for i in step.moves:
            if all(i in step.moves for step in steps):
                after = [step.moves[i].after for step in steps]
                compared.append(self._compare_move(MOVE, i, by_input[i], after, inputs[i]))
        if any(step.outputs is None for step in steps):
            return compared
        if step.call is None:
            after = [piece for step in steps for piece in step.outputs or ()]
            return [*compared, self._compare_move(OUTPUT, 0, by_input[0], after, inputs[0])]
        return [*compared, *self._compare_call(step.call, steps, by_input, inputs)]

    def _whole(self, pieces: Sequence[LocalPiece], is_read: bool) -> torch.Tensor:
        if not all(is_dense(piece.local) for piece in pieces):
            raise ExploreError("an input is sparse, nested or quantized")
        first, found = pieces[0], full_tensors(pieces, self._mesh)
        if found is None:
            raise ExploreError("an input's local shapes contradict its placement")
        whole = to_tensor(found[0], torch.empty(0, dtype=first.dtype, device=first.local.device))
        if is_read and compare_local_replicas(pieces, self._mesh).differs:
            raise ExploreError("the ranks do not agree on an input")
        whole = whole.clone()  # off NumPy's memory, which an `out=` call could not resize
        if len(first.stride) != whole.ndim:
            return whole
        return keep_strides(whole, torch.empty_strided(first.shape, first.stride, device="meta"))

    def _shadow(self, number: int, whole: torch.Tensor) -> torch.Tensor:
        """Up to date with what the ranks hold, so that an earlier error is not counted again."""
        shadow = self._shadows.setdefault(number, whole)
        if not same_values(shadow, whole):
            if (shadow.shape, shadow.dtype) == (whole.shape, whole.dtype) and not overlaps(shadow):
                return shadow.copy_(whole)
            self._shadows[number] = whole
        return self._shadows[number]

    def _compare_move(
        self,
        what: str,
        position: int,
        before: Sequence[LocalPiece],
        after: Sequence[LocalPiece],
        whole: torch.Tensor,
    ) -> StepComparison:
        comparison = compare_move(before, after, self._mesh)
        return StepComparison(what, position, comparison, self._rounding(after, whole))

    def _compare_call(
        self,
        call: Call,
        steps: Sequence[Step],
        by_input: Sequence[Sequence[LocalPiece]],
        inputs: Tensors,
    ) -> Iterator[StepComparison]:
        step, before = steps[0], list(map(snapshot, inputs))
        shadows = list(map(self._shadow, step.input_ids, inputs))
        result = attempt(_plain_call, call, shadows)
        if isinstance(result, Refused):
            raise ExploreError(result.why)
        outputs = tensors_in(result)
        if not all(map(is_dense, outputs)):
            raise ExploreError("an output is sparse, nested or quantized")
        if any(len(step.outputs or ()) != len(outputs) for step in steps):
            text = f"there are {len(step.outputs or ())} outputs, not {len(outputs)}"
            yield StepComparison(OUTPUT, 0, difference("count", text))
            return
        self._shadows.update(zip(step.output_ids, outputs, strict=False))
        results = _results_by_key(result, shadows)
        reference = Reference(
            functools.partial(_results_on_copies, call),
            before,
            results,
            of_long_sums=self._of_long_sums,
        )
        partial = any(p.is_partial for piece in step.inputs for p in piece.layout)

        @functools.cache
        def summands() -> Summands:
            found = {}
            for i, pieces in enumerate(by_input):
                members, layout, mesh = holders_of_full_tensor(pieces, self._mesh)[0]
                largest = largest_summands(
                    [piece.local for piece in members], layout, mesh, before[i]
                )
                if largest is not None:
                    found[i] = largest
            return found

        def compare(
            what: str, position: int, key: Hashable, pieces: Sequence[LocalPiece]
        ) -> StepComparison:
            found = reference.compare(
                key, lambda want: compare_local_pieces(pieces, want, self._mesh, partial), summands
            )
            plain = results[key]
            return StepComparison(what, position, found, self._rounding(pieces, plain))

        rounding = 0.0
        for k in range(len(outputs)):
            yield compare(
                OUTPUT, k, (OUTPUT, k), [step.outputs[k] for step in steps if step.outputs]
            )
        for k in range(0 if outputs else len(step.returned_numbers)):
            numbers = [np.asarray(step.returned_numbers[k] + 0.0) for step in steps]
            expected = reference.expected[NUMBER, k]
            yield StepComparison(NUMBER, k, compare_pieces(numbers, (R,), (len(steps),), expected))
        # The inputs come first, and then the tensors that share their memory.
        for number in sorted(
            step.pieces_afterwards, key=lambda number: number not in step.input_ids
        ):
            if number not in self._shadows or any(
                number not in step.pieces_afterwards for step in steps
            ):
                continue
            pieces = [step.pieces_afterwards[number] for step in steps]
            if number in step.input_ids:
                compared = compare(TENSOR, number, (TENSOR, step.input_ids.index(number)), pieces)
                rounding = max(rounding, compared.rounding)
            else:
                compared = self._compare_alias(number, pieces, rounding)
            yield compared

    def _compare_alias(
        self, number: int, pieces: Sequence[LocalPiece], rounding: float
    ) -> StepComparison:
        """A view of a written tensor is as far off as that was, and no further."""
        shadow = self._shadows[number]
        comparison = compare_local_pieces(pieces, Expected(shadow), self._mesh)
        if comparison.kind == "values" and comparison.gap <= rounding:
            comparison = AGREEMENT
        return StepComparison(TENSOR, number, comparison)

    def _rounding(self, pieces: Sequence[LocalPiece], plain: torch.Tensor) -> float:
        found = full_tensors(pieces, self._mesh)
        if not found or found[0].shape != plain.shape:
            return 0.0
        return float(distances(found[0], to_array(plain)).max(initial=0))


class CheckedStep(NamedTuple):
    """One step of a run, and whether DTensor got it right."""

    ranks: Sequence[Step]  # of the ranks that got this far
    status: str  # ok, wrong, raises, diverges or unchecked
    reason: str = ""
    bad_move: int | None = None  # the input whose redistribution is wrong
    copy_at: int | None = None  # the earlier step that gave a copy where a view was due
    empty_shard: bool = False
    rounds_otherwise: bool = False  # it is right, but not to the last bit

    @property
    def is_bad(self) -> bool:
        return self.status in ("wrong", "raises", "diverges")


def check_steps(observed: ObservedRun, mesh: Mesh) -> list[CheckedStep]:
    rows = _steps_by_position(observed)
    replay = StepReplay(mesh)
    checked = []
    for n, steps in enumerate(rows):
        compared = _compare_step(replay, steps, len(observed.reports))
        pieces = [move.after for step in steps for move in step.moves.values()]
        pieces += [piece for step in steps for piece in step.inputs]
        empty = any(not piece.local.numel() and all(piece.shape) for piece in pieces)
        checked.append(
            _checked_step(observed, steps, compared, rows[:n])._replace(empty_shard=empty)
        )
    return checked


def _compare_step(
    replay: StepReplay, steps: Sequence[Step], count: int
) -> list[StepComparison] | Refused:
    if len(steps) < count:
        return Refused("not every rank makes this call")
    try:
        with torch.no_grad():
            return replay.compare_step(steps)
    except ExploreError as error:
        return Refused(str(error))


def _steps_by_position(observed: ObservedRun) -> list[list[Step]]:
    """The ranks' steps side by side, for as long as they make the same calls."""
    rows = []
    for n in range(max(len(report.steps) for report in observed.reports)):
        steps = [report.steps[n] for report in observed.reports if n < len(report.steps)]
        rows.append([step for step in steps if _op(step) is _op(steps[0])])
    return rows


def _op(step: Step) -> object:
    return step.call and step.call.op


def _checked_step(
    observed: ObservedRun,
    steps: Sequence[Step],
    compared: Sequence[StepComparison] | Refused,
    earlier: Sequence[Sequence[Step]],
) -> CheckedStep:
    if not isinstance(compared, Refused):
        for step_comparison in compared:
            if step_comparison.comparison.differs:
                return _wrong_step(steps, step_comparison, earlier)
    finished = all(step.outputs is not None for step in steps)
    if not finished and observed.unfinished:
        status, reason = how_it_ended(observed)
        return CheckedStep(steps, "unchecked" if status == "skipped" else status, reason)
    if isinstance(compared, Refused):
        return CheckedStep(steps, "unchecked", compared.why)
    if not finished:
        return CheckedStep(steps, "unchecked", "it raises, and the function goes on")
    for step_comparison in compared:
        if step_comparison.comparison.is_undecided:
            return CheckedStep(steps, "unchecked", step_comparison.comparison.text)
    return CheckedStep(steps, "ok", rounds_otherwise=any(each.rounding for each in compared))


def _wrong_step(
    steps: Sequence[Step], compared: StepComparison, earlier: Sequence[Sequence[Step]]
) -> CheckedStep:
    step, position, how = steps[0], compared.position, compared.comparison.text
    if compared.what == MOVE:
        layout, after = step.inputs[position].layout, step.target[position]
        move = f"from {show_layout(layout)} to {show_layout(after)}"
        text = f"the redistribution of input {position} {move}: {how}"
        return CheckedStep(steps, "wrong", text, bad_move=position)
    if compared.what == TENSOR:
        return _wrong_write(steps, position, how, earlier)
    text = f"{compared.what} {position}: {how}"
    return CheckedStep(steps, "wrong", text, bad_move=0 if step.call is None else None)


def _wrong_write(
    steps: Sequence[Step], number: int, how: str, earlier: Sequence[Sequence[Step]]
) -> CheckedStep:
    """The tensor with this number does not hold what the plain call leaves in it."""
    step = steps[0]
    if number in step.input_ids:
        i = step.input_ids.index(number)
        lost = ", as the write goes to a redistributed copy" if i in step.moves else ""
        return CheckedStep(
            steps, "wrong", f"input {i} is not as the call should leave it{lost}: {how}"
        )
    related = {number, *step.input_ids}
    for n, (view, *_) in reversed(list(enumerate(earlier))):
        if view.call and schemas.is_view(view.call.op) and related & set(view.output_ids):
            if view.moves:
                text = (
                    f"step {n} made a redistributed copy in place of a view, so this write does "
                    "not reach both tensors"
                )
                return CheckedStep(steps, "wrong", text, copy_at=n)
            related.update(view.input_ids)
    text = f"the write does not reach a tensor that shares its memory: {how}"
    return CheckedStep(steps, "wrong", text)


def steps_of(
    real_run: RealRun, source: Layouts, trial_data: TrialData, run_options: RunOptions
) -> tuple[Run, list[CheckedStep]]:
    """The run made again in detail, and each of its steps checked."""
    run, observed = real_run.run_and_observe(
        source, trial_data, run_options._replace(detailed=True, clears_caches=True)
    )
    return run, check_steps(observed, real_run.mesh) if observed else []


def _departs_from_its_rule(step: Step, topology: Topology) -> bool:
    """Whether the call finished with other inputs or output shapes than the op's rule gives it."""
    answer = answer_for_step(step, topology)
    if answer.picked is None or step.outputs is None:
        return False
    if [piece.shape for piece in step.outputs] != answer.shapes:
        return True
    result = tuple(piece.layout for piece in step.outputs)
    used = [offer.inputs for offer in answer.weighed if offer.outputs == result]
    return bool(used) and tuple(step.target) not in used


def _blame_first_bad_step(
    fault: Fault, checked: Sequence[CheckedStep], topology: Topology
) -> Fault:
    """The fault with its site, if some step shows it."""
    first = next((checked_step for checked_step in checked if checked_step.is_bad), None)
    if first is None:
        return fault
    step = (first if first.copy_at is None else checked[first.copy_at]).ranks[0]
    raised_in_dtensor = first.status != "wrong" and bool(fault.site)
    site, pattern = _site_outside_the_rule(first, step, topology, raised_in_dtensor), ""
    if site is None:
        assert step.call is not None
        site = sites.of_rule(step.call.op)
        pattern = pattern_of(step.target, [piece.layout for piece in step.outputs or ()])
        if raised_in_dtensor:  # the line that raised says more
            is_handler = registry.path_of(step.call.op) == "handler"
            site = Site(fault.site, site.function if is_handler else fault.site)
    op = str(step.call.op) if step.call else "redistribute"
    return dataclasses.replace(
        fault,
        site=site.line,
        op=op,
        rule_function=site.function,
        pattern=pattern,
        empty_shard=first.empty_shard,
    )


def _site_outside_the_rule(
    bad: CheckedStep, step: Step, topology: Topology, raised_in_dtensor: bool
) -> Site | None:
    """Where a step goes wrong in what the dispatcher does around the op's own rule."""
    if bad.bad_move is not None or step.call is None:
        layout, after = step.inputs[bad.bad_move or 0].layout, step.target[bad.bad_move or 0]
        changes = {(old, new) for old, new in zip(layout, after, strict=True) if old != new}
        # On several mesh dims, a shard makes the move take further steps.
        is_direct = len(changes) == 1 and (len(layout) == 1 or not any(p.is_shard for p in layout))
        return sites.of_move(*changes.pop()) if is_direct else sites.of_redistribution()
    if not raised_in_dtensor and (
        registry.path_of(step.call.op) == "none" or _departs_from_its_rule(step, topology)
    ):
        return sites.of_dispatcher(step.call.op)
    return None


def _is_caused_by_rounding(
    real_run: RealRun, source: Layouts, trial_data: TrialData, run_options: RunOptions
) -> bool:
    """Whether the function's plain calls alone go wrong too, though each is right but for rounding.
    A later call, such as `sign` of a sum that cancels, has then blown that up."""
    sample = real_run.sample
    if sample.has_reference or sample.traits.compiles or sample.outside:
        return False
    # The recorded calls leave out whatever the function does only to DTensors.
    calls = sample.program_for(trial_data.tensors)
    bare = dataclasses.replace(sample, program=calls, function=None, parallel=None)
    run, checked = steps_of(
        RealRun(bare, real_run.world, run_options.backward), source, trial_data, run_options
    )
    if run.dispatch != "wrong" or any(checked_step.status != "ok" for checked_step in checked):
        return False
    return any(checked_step.rounds_otherwise for checked_step in checked)


def locate_fault(
    real_run: RealRun, source: Layouts, trial_data: TrialData, run_options: RunOptions, run: Run
) -> Run:
    """The run, with the op and the line behind its fault where those can be seen."""
    fault, sample = run.fault, real_run.sample
    if fault is None:
        return run
    if fault.where == GATHERED:
        site = fault.site or sites.of_redistribution().line
        fault = dataclasses.replace(fault, site=site, rule_function=site, op="redistribute")
        return dataclasses.replace(run, fault=fault)
    if sample.is_one_aten_call and not (run.moved or fault.in_backward or fault.site):
        has_keyword_tensors = bool(tensors_in(sample.aten_arguments()[1]))
        if not has_keyword_tensors:  # there is one step and it moves nothing: no need to look
            return dataclasses.replace(run, fault=_blame_the_rule(fault, real_run, source, run))
    fault = _blame_first_bad_step(
        fault, steps_of(real_run, source, trial_data, run_options)[1], real_run.world.topology
    )
    if fault.op:
        return dataclasses.replace(run, fault=fault)
    if fault.kind in ("values", "replicas") and _is_caused_by_rounding(
        real_run, source, trial_data, run_options
    ):
        why = "these values leave the answer open: the calls differ only in their rounding"
        return dataclasses.replace(run, dispatch="skipped", reason=why, fault=None)
    if sample.parallel is not None and not sample.traits.compiles:
        # No call of DTensor's goes wrong, which leaves the function itself.
        site = sites.of_function(getattr(sample.parallel, "callee", None))
        fault = dataclasses.replace(
            fault, site=fault.site or site, rule_function=site, is_users_mistake=not fault.site
        )
    return dataclasses.replace(run, fault=fault)


def _blame_the_rule(fault: Fault, real_run: RealRun, source: Layouts, run: Run) -> Fault:
    sample, rule = real_run.sample, sites.of_rule(real_run.sample.op)
    empty_shard = False
    for tensor, layout in zip(sample.tensors, source, strict=True):
        shapes = local_shapes(tuple(tensor.shape), layout, real_run.mesh) or ()
        empty_shard = empty_shard or any(0 in shape for shape in shapes)
    return dataclasses.replace(
        fault,
        site=rule.line,
        rule_function=rule.function,
        op=str(sample.op),
        pattern=pattern_of(source, run.result or ()),
        empty_shard=empty_shard,
    )
