"""Checking each aten call of a detailed run on its own, against the plain op on the same values."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..errors import ExploreError, Refused
from ..placements.notation import Mesh, show_layout
from ..ranks.rank_report import ObservedRun, Step, how_it_ended
from ..torchapi import schemas
from .step_replay import MOVE, TENSOR, StepComparison, StepReplay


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


def check_steps(seen: ObservedRun, mesh: Mesh) -> list[CheckedStep]:
    rows, replay = _aligned(seen), StepReplay(mesh)
    checked = []
    for n, ranks in enumerate(rows):
        compared = _compare(replay, ranks, len(seen.reports))
        pieces = [move.after for step in ranks for move in step.moves.values()]
        pieces += [held for step in ranks for held in step.inputs]
        empty = any(not held.local.numel() and all(held.shape) for held in pieces)
        checked.append(_outcome(seen, ranks, compared, rows[:n])._replace(empty_shard=empty))
    return checked


def _compare(
    replay: StepReplay, ranks: Sequence[Step], count: int
) -> list[StepComparison] | Refused:
    if len(ranks) < count:
        return Refused("not every rank makes this call")
    try:
        with torch.no_grad():
            return replay.compare_step(ranks)
    except ExploreError as error:
        return Refused(str(error))


def _aligned(seen: ObservedRun) -> list[list[Step]]:
    """The ranks' steps side by side, for as long as they make the same calls."""
    rows = []
    for n in range(max(len(report.steps) for report in seen.reports)):
        ranks = [report.steps[n] for report in seen.reports if n < len(report.steps)]
        rows.append([step for step in ranks if _op(step) is _op(ranks[0])])
    return rows


def _op(step: Step) -> object:
    return step.call and step.call.op


def _outcome(
    seen: ObservedRun,
    ranks: Sequence[Step],
    compared: Sequence[StepComparison] | Refused,
    earlier: Sequence[Sequence[Step]],
) -> CheckedStep:
    for each in [] if isinstance(compared, Refused) else compared:
        if each.comparison.differs:
            return _wrong(ranks, each, earlier)
    finished = all(step.outputs is not None for step in ranks)
    if not finished and seen.unfinished:
        status, reason = how_it_ended(seen)
        return CheckedStep(ranks, "unchecked" if status == "skipped" else status, reason)
    if isinstance(compared, Refused):
        return CheckedStep(ranks, "unchecked", compared.why)
    if not finished:
        return CheckedStep(ranks, "unchecked", "it raises, and the function goes on")
    for each in compared:
        if each.comparison.is_undecided:
            return CheckedStep(ranks, "unchecked", each.comparison.text)
    return CheckedStep(ranks, "ok", rounds_otherwise=any(each.rounding for each in compared))


def _wrong(
    ranks: Sequence[Step], compared: StepComparison, earlier: Sequence[Sequence[Step]]
) -> CheckedStep:
    step, position, how = ranks[0], compared.position, compared.comparison.text
    if compared.what == MOVE:
        before, after = step.inputs[position].layout, step.target[position]
        move = f"from {show_layout(before)} to {show_layout(after)}"
        text = f"the redistribution of input {position} {move}: {how}"
        return CheckedStep(ranks, "wrong", text, bad_move=position)
    if compared.what == TENSOR:
        return _wrong_write(ranks, position, how, earlier)
    text = f"{compared.what} {position}: {how}"
    return CheckedStep(ranks, "wrong", text, bad_move=0 if step.call is None else None)


def _wrong_write(
    ranks: Sequence[Step], number: int, how: str, earlier: Sequence[Sequence[Step]]
) -> CheckedStep:
    """The tensor with this number does not hold what the plain call leaves in it."""
    step = ranks[0]
    if number in step.given:
        i = step.given.index(number)
        lost = ", as the write goes to a redistributed copy" if i in step.moves else ""
        return CheckedStep(
            ranks, "wrong", f"input {i} is not as the call should leave it{lost}: {how}"
        )
    related = {number, *step.given}
    for n, (view, *_) in reversed(list(enumerate(earlier))):
        if view.call and schemas.is_view(view.call.op) and related & set(view.made):
            if view.moves:
                text = (
                    f"step {n} made a redistributed copy in place of a view, so this write does "
                    "not reach both tensors"
                )
                return CheckedStep(ranks, "wrong", text, copy_at=n)
            related.update(view.given)
    text = f"the write does not reach a tensor that shares its memory: {how}"
    return CheckedStep(ranks, "wrong", text)
