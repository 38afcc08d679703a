"""Checking each aten call of a detailed run on its own, against the plain op on the same values."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..capture import guards
from ..capture.copies import keep_strides, overlaps, same_values
from ..capture.facts import facts_of, is_inexact
from ..capture.program import Ref
from ..capture.trace import Trace, record
from ..cluster.observer import Observed, Step, how_it_ended
from ..compare.agree import Expected, Failure, agree, tolerance
from ..compare.held import Held, compare_held, wholes
from ..compare.rounding import TWIN_TOLERANCE, is_within_own_error, vanishes
from ..errors import ExploreError, Refused, attempt
from ..placements.notation import Mesh, R, show_layout
from ..placements.pieces import Array, to_array, to_tensor
from ..torchapi import schemas
from ..torchapi.trees import numbers_in, replace, tensors_in


class Checked(NamedTuple):
    ranks: Sequence[Step]  # of the ranks that got this far
    status: str  # ok, wrong, raises, diverges or unchecked
    reason: str = ""
    bad_move: int | None = None  # the input whose redistribution is wrong
    copy_at: int | None = None  # the earlier step that gave a copy where a view was due
    empty_shard: bool = False
    resizes_out: bool = False  # the plain call gives an `out=` tensor another shape

    @property
    def is_bad(self) -> bool:
        return self.status in ("wrong", "raises", "diverges")


class _Difference(NamedTuple):
    failure: Failure
    expected: Expected
    met: list[Array]


# By what is compared: ("move", input), ("output", position), ("number", position), ("tensor", number).
_Differences = dict[tuple[str, int], _Difference]


class _Replay:
    """Plain tensors that follow the ranks' own, and are views where those are meant to be."""

    def __init__(self, mesh: Mesh, relative: Callable[[torch.dtype], float]) -> None:
        self._mesh, self._relative = mesh, relative
        self._shadows: dict[int, torch.Tensor] = {}

    def _whole(self, ranks: Sequence[Held], is_read: bool) -> torch.Tensor:
        first, found = ranks[0], wholes(ranks, self._mesh)
        if found is None:
            raise ValueError("an input's local shapes contradict its placement")
        whole = to_tensor(found[0], torch.empty(0, dtype=first.dtype, device=first.local.device))
        if (
            is_read
            and len(ranks) > 1
            and (
                failure := compare_held(
                    ranks, Expected(whole), self._mesh, 1e-2 if whole.itemsize < 4 else 1e-5
                )
            )
            and failure.kind in ("replicas", "values")
            and failure.gap > 1e-4 * Expected(whole).scale
        ):
            raise ValueError("the ranks do not agree on an input")
        whole = whole.clone()  # off numpy's memory, which an `out=` call could not resize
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

    def differences(self, ranks: Sequence[Step]) -> _Differences:
        """Raises if the step cannot be replayed."""
        step = ranks[0]
        if step.fused:
            raise ExploreError("under loss_parallel, one backward call does the work of two")
        overwrites = step.call is not None and facts_of(step.call.op).overwrites
        by_input = enumerate(zip(*(s.inputs for s in ranks), strict=True))
        inputs = [self._whole(held, is_read=i > 0 or not overwrites) for i, held in by_input]
        met = [to_array(held.local) for s in ranks for held in s.inputs]
        pairs: dict[tuple[str, int], tuple[Sequence[Held], torch.Tensor]] = {
            ("move", i): ([s.moves[i].after for s in ranks], inputs[i].clone())
            for i in step.moves
            if all(i in s.moves for s in ranks)
        }
        found: _Differences = {}
        if all(s.outputs is not None for s in ranks):
            result = inputs if step.call is None else self._call(step, inputs)
            made = tensors_in(result)
            if any(len(s.outputs or ()) != len(made) for s in ranks):
                text = f"there are {len(step.outputs or ())} outputs, not {len(made)}"
                return {
                    ("output", 0): _Difference(Failure("count", text), Expected(inputs[0]), met)
                }
            self._shadows.update(zip(step.made, made, strict=False))
            for k, want in enumerate(made):
                pairs["output", k] = ([s.outputs[k] for s in ranks if s.outputs], want)
            for number in step.afterwards:
                if number in self._shadows and all(number in s.afterwards for s in ranks):
                    pairs["tensor", number] = (
                        [s.afterwards[number] for s in ranks],
                        self._shadows[number],
                    )
            for k, number in enumerate([] if made else numbers_in(result)):
                value, *got = (
                    np.asarray(n + 0.0) for n in (number, *(s.numbers[k] for s in ranks))
                )
                if failure := agree(got, (R,), (len(got),), value, self._relative(inputs[0].dtype)):
                    found["number", k] = _Difference(
                        failure, Expected(torch.from_numpy(value)), met
                    )
        for key, (held, tensor) in pairs.items():
            expected = Expected(tensor.clone())
            if failure := compare_held(held, expected, self._mesh, self._relative(tensor.dtype)):
                found[key] = _Difference(failure, expected, met)
        return found

    def _call(self, step: Step, inputs: list[torch.Tensor]) -> object:
        call = step.call
        assert call is not None
        shadows = list(map(self._shadow, step.given, inputs))
        args, kwargs = replace((call.args, call.kwargs), Ref, lambda ref: shadows[ref.number])
        if (
            not schemas.has_tag(call.op, "nondeterministic_seeded")
            and not facts_of(call.op).allocates
        ):
            return guards.call(call.op, args, kwargs, isolate=True)
        trace = record(lambda: call.op(*args, **kwargs), shadows, Trace())
        if trace.random or trace.uninitialised:
            raise ExploreError(
                f"its result is {'random' if trace.random else 'uninitialised memory'}"
            )
        return trace.result


def _aligned(seen: Observed) -> list[list[Step]]:
    """The ranks' steps side by side, for as long as they make the same calls."""
    rows = []
    for n in range(max(len(report.steps) for report in seen.reports)):
        ranks = [report.steps[n] for report in seen.reports if n < len(report.steps)]
        rows.append([step for step in ranks if _op(step) is _op(ranks[0])])
    return rows


def _op(step: Step) -> object:
    return step.call and step.call.op


def _replayed(
    seen: Observed, mesh: Mesh, relative: Callable[[torch.dtype], float]
) -> list[_Differences | Refused]:
    replay = _Replay(mesh, relative)
    with torch.no_grad():
        return [
            attempt(replay.differences, ranks)
            if len(ranks) == len(seen.reports)
            else Refused("not every rank makes this call")
            for ranks in _aligned(seen)
        ]


def rounds_otherwise(seen: Observed, mesh: Mesh) -> bool:
    """Whether some step's result is not the plain op's to the last bit."""
    return any(_replayed(seen, mesh, lambda _: 0.0))


def check_steps(
    seen: Observed, mesh: Mesh, eps: float, in_float64: Callable[[], Observed | None]
) -> list[Checked]:
    """`in_float64` repeats the run, where it can, to tell rounding from a fault."""
    rows = _aligned(seen)

    @functools.cache
    def twins() -> list[_Differences | Refused]:
        wide = in_float64()
        if wide is None:
            return []
        pairs = zip(
            rows, _aligned(wide), _replayed(wide, mesh, lambda _: TWIN_TOLERANCE), strict=False
        )
        alike = itertools.takewhile(
            lambda p: _op(p[0][0]) is _op(p[1][0]) and p[0][0].target == p[1][0].target, pairs
        )
        return [found for _, _, found in alike]

    def is_real(n: int, key: tuple[str, int], difference: _Difference) -> bool:
        failure, expected, met = difference
        if failure.gaps is None or not eps:
            return True
        if n < len(twins()) and not isinstance(again := twins()[n], Refused):
            return not vanishes(failure, again[key].failure if key in again else None)
        return not is_within_own_error(failure, expected.array, eps, lambda: met)

    def relative(dtype: torch.dtype) -> float:
        return tolerance(torch.finfo(dtype).eps) if is_inexact(dtype) else 0.0

    checked: list[Checked] = []
    for n, (ranks, found) in enumerate(zip(rows, _replayed(seen, mesh, relative), strict=True)):
        real = (
            {}
            if isinstance(found, Refused)
            else {k: d for k, d in found.items() if is_real(n, k, d)}
        )
        if real:
            (what, position), difference = next(iter(real.items()))
            result = _wrong(ranks, what, position, difference.failure, rows[:n])
            if (
                difference.failure.kind == "shape"
                and what == "output"
                and (call := ranks[0].call)
                and schemas.writes_out(call.op)
            ):
                shape = tuple((ranks[0].outputs or ())[position].shape)
                result = result._replace(resizes_out=shape != difference.expected.array.shape)
        elif any(step.outputs is None for step in ranks) and seen.unfinished:
            status, reason = how_it_ended(seen)
            result = Checked(ranks, "unchecked" if status == "skipped" else status, reason)
        elif isinstance(found, Refused) or any(step.outputs is None for step in ranks):
            why = found.why if isinstance(found, Refused) else "it raises, and the function goes on"
            result = Checked(ranks, "unchecked", why)
        else:
            result = Checked(ranks, "ok")
        pieces = [move.after for step in ranks for move in step.moves.values()]
        pieces += [held for step in ranks for held in step.inputs]
        empty = any(not held.local.numel() and all(held.shape) for held in pieces)
        checked.append(result._replace(empty_shard=empty))
    return checked


def _wrong(
    ranks: Sequence[Step],
    what: str,
    position: int,
    failure: Failure,
    earlier: Sequence[Sequence[Step]],
) -> Checked:
    step = ranks[0]
    if what == "move":
        move = f"from {show_layout(step.inputs[position].layout)} to {show_layout(step.target[position])}"
        text = f"the redistribution of input {position} {move}: {failure.text}"
        return Checked(ranks, "wrong", text, bad_move=position)
    if what != "tensor":
        return Checked(
            ranks, "wrong", f"{what} {position}: {failure.text}", bad_move=None if step.call else 0
        )
    if position in step.given:
        i = step.given.index(position)
        lost = ", as the write goes to a redistributed copy" if i in step.moves else ""
        return Checked(
            ranks, "wrong", f"input {i} is not as the call should leave it{lost}: {failure.text}"
        )
    related = {position, *step.given}
    for n, (view, *_) in reversed(list(enumerate(earlier))):
        if view.call and schemas.is_view(view.call.op) and related & set(view.made):
            if view.moves:
                text = (
                    f"step {n} made a redistributed copy in place of a view, so this write does "
                    "not reach both tensors"
                )
                return Checked(ranks, "wrong", text, copy_at=n)
            related.update(view.given)
    return Checked(
        ranks, "wrong", f"the write does not reach a tensor that shares its memory: {failure.text}"
    )
