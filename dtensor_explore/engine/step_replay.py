"""Repeating one observed step with plain tensors, and comparing what the ranks made of it."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..calls import guards
from ..calls.call import Call
from ..calls.copies import is_dense, keep_strides, overlaps, same_values, snapshot
from ..calls.facts import facts_of
from ..calls.sample import Tensors
from ..calls.trace import Trace, record
from ..compare.arrays import AGREEMENT, Comparison, Expected, difference
from ..compare.held import LocalPiece, meshes_of, wholes
from ..compare.noise import Results, distances
from ..compare.pieces import compare_held, compare_move, compare_pieces, compare_replicas_held
from ..compare.reference import Reference, Summands, largest_summands
from ..errors import ExploreError, Refused, attempt
from ..placements.notation import Mesh, R
from ..placements.pieces import to_array, to_tensor
from ..ranks.rank_report import Step
from ..torchapi import schemas
from ..torchapi.trees import tensors_in
from .unsplit import returned_numbers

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


def _plain_call(call: Call, tensors: Tensors) -> Any:
    args, kwargs = call.filled_with(tensors)
    may_draw = schemas.has_tag(call.op, "nondeterministic_seeded")
    if not may_draw and not facts_of(call.op).allocates:
        return guards.call(call.op, args, kwargs, isolate=True)
    trace = record(lambda: call.op(*args, **kwargs), list(tensors), Trace())
    if trace.random or trace.uninitialised:
        raise ExploreError(f"its result is {'random' if trace.random else 'uninitialised memory'}")
    return trace.result


def _results(result: Any, inputs: Tensors) -> Results:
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
    return _results(_plain_call(call, copies), copies)


class StepReplay:
    """Keeps plain tensors that follow the ranks' own, and are views where those are meant to be."""

    def __init__(self, mesh: Mesh, of_long_sums: bool = False) -> None:
        """`of_long_sums` is for a model's tensors, as in `Expected`."""
        self._mesh, self._of_long_sums = mesh, of_long_sums
        self._shadows: dict[int, torch.Tensor] = {}  # by the tensor's number

    def compare_step(self, ranks: Sequence[Step]) -> list[StepComparison]:
        """Give it the steps in order. One that cannot be replayed is an ExploreError."""
        step = ranks[0]
        if step.fused:
            raise ExploreError("under loss_parallel, one backward call does the work of two")
        if step.call and why_not_repeatable(step.call):
            raise ExploreError(why_not_repeatable(step.call))
        overwrites = step.call is not None and facts_of(step.call.op).overwrites
        by_input = list(zip(*(own.inputs for own in ranks), strict=True))
        inputs = [self._whole(held, i > 0 or not overwrites) for i, held in enumerate(by_input)]
        compared = []
        for i in step.moves:
            if all(i in own.moves for own in ranks):
                after = [own.moves[i].after for own in ranks]
                compared.append(self._compare_move(MOVE, i, by_input[i], after, inputs[i]))
        if any(own.outputs is None for own in ranks):
            return compared
        if step.call is None:
            after = [held for own in ranks for held in own.outputs or ()]
            return [*compared, self._compare_move(OUTPUT, 0, by_input[0], after, inputs[0])]
        return [*compared, *self._compare_call(step.call, ranks, by_input, inputs)]

    def _whole(self, ranks: Sequence[LocalPiece], is_read: bool) -> torch.Tensor:
        if not all(is_dense(held.local) for held in ranks):
            raise ExploreError("an input is sparse, nested or quantized")
        first, found = ranks[0], wholes(ranks, self._mesh)
        if found is None:
            raise ExploreError("an input's local shapes contradict its placement")
        whole = to_tensor(found[0], torch.empty(0, dtype=first.dtype, device=first.local.device))
        if is_read and compare_replicas_held(ranks, self._mesh).differs:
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
        ranks: Sequence[Step],
        by_input: Sequence[Sequence[LocalPiece]],
        inputs: Tensors,
    ) -> Iterator[StepComparison]:
        step, before = ranks[0], list(map(snapshot, inputs))
        shadows = list(map(self._shadow, step.given, inputs))
        result = attempt(_plain_call, call, shadows)
        if isinstance(result, Refused):
            raise ExploreError(result.why)
        outputs = tensors_in(result)
        if not all(map(is_dense, outputs)):
            raise ExploreError("an output is sparse, nested or quantized")
        if any(len(own.outputs or ()) != len(outputs) for own in ranks):
            text = f"there are {len(step.outputs or ())} outputs, not {len(outputs)}"
            yield StepComparison(OUTPUT, 0, difference("count", text))
            return
        self._shadows.update(zip(step.made, outputs, strict=False))
        results = _results(result, shadows)
        reference = Reference(
            functools.partial(_results_on_copies, call),
            before,
            results,
            of_long_sums=self._of_long_sums,
        )
        partial = any(p.is_partial for held in step.inputs for p in held.layout)

        @functools.cache
        def summands() -> Summands:
            found = {}
            for i, held in enumerate(by_input):
                members, layout, mesh = meshes_of(held, self._mesh)[0]
                largest = largest_summands([h.local for h in members], layout, mesh, before[i])
                if largest is not None:
                    found[i] = largest
            return found

        def compare(
            what: str, position: int, key: Hashable, held: Sequence[LocalPiece]
        ) -> StepComparison:
            found = reference.compare(
                key, lambda want: compare_held(held, want, self._mesh, partial), summands
            )
            plain = results[key]
            return StepComparison(what, position, found, self._rounding(held, plain))

        rounding = 0.0
        for k in range(len(outputs)):
            yield compare(OUTPUT, k, (OUTPUT, k), [own.outputs[k] for own in ranks if own.outputs])
        for k in range(0 if outputs else len(step.numbers)):
            numbers = [np.asarray(own.numbers[k] + 0.0) for own in ranks]
            expected = reference.expected[NUMBER, k]
            yield StepComparison(NUMBER, k, compare_pieces(numbers, (R,), (len(ranks),), expected))
        # The inputs come first, and then the tensors that share their memory.
        for number in sorted(step.afterwards, key=lambda number: number not in step.given):
            if number not in self._shadows or any(number not in own.afterwards for own in ranks):
                continue
            held = [own.afterwards[number] for own in ranks]
            if number in step.given:
                compared = compare(TENSOR, number, (TENSOR, step.given.index(number)), held)
                rounding = max(rounding, compared.rounding)
            else:
                compared = self._compare_alias(number, held, rounding)
            yield compared

    def _compare_alias(
        self, number: int, ranks: Sequence[LocalPiece], rounding: float
    ) -> StepComparison:
        """A view of a written tensor is as far off as that was, and no further."""
        shadow = self._shadows[number]
        comparison = compare_held(ranks, Expected(shadow), self._mesh)
        if comparison.kind == "values" and comparison.gap <= rounding:
            comparison = AGREEMENT
        return StepComparison(TENSOR, number, comparison)

    def _rounding(self, ranks: Sequence[LocalPiece], plain: torch.Tensor) -> float:
        found = wholes(ranks, self._mesh)
        if not found or found[0].shape != plain.shape:
            return 0.0
        return float(distances(found[0], to_array(plain)).max(initial=0))
