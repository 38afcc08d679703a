"""Judging the DTensor calls that the ranks kept: each against the plain op on the whole tensors.

It runs on the ranks once they have all finished, since only they know the program's own ops.
"""

import hashlib
import math
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ..calls.call import Call, refs_in
from ..calls.facts import facts_of
from ..compare.pieces import LocalPiece, compare_replicas_held, compare_shapes, full_tensors
from ..engine.steps import TENSOR, StepReplay, why_not_repeatable
from ..errors import ExploreError, describe
from ..placements.notation import show_layout
from ..ranks.observer import Step
from ..torchapi import schemas
from ..torchapi.sandbox import sandbox
from .call_rows import CheckedCall, Outcome, checked_call
from .pieces import append_to_file
from .rank_process import RankProcess
from .watching import (
    FULL_TENSOR,
    OVER_BUDGET,
    REDISTRIBUTE,
    CallsAtPlace,
    Place,
    Variant,
    steps_path,
)

Seen = Mapping[Place, CallsAtPlace]  # by one rank


class _Judged(NamedTuple):
    """One occurrence of a call, or the reason why none could be judged."""

    outcome: Outcome
    place: Place
    calls: CallsAtPlace  # on the first rank that makes it
    ranks: Sequence[Step] = ()


def judge_calls(process: RankProcess, places: Seen) -> list[CheckedCall]:
    """Every rank calls this. They share the work: an op is judged by the first that gets to it."""
    append_to_file(os.path.join(process.folder, f"places{process.rank}"), pickle.dumps(places))
    process.wait_for_all()
    by_rank: dict[int, Seen] = {}
    for rank in {rank for place in places for rank in place.ranks}:
        with open(os.path.join(process.folder, f"places{rank}"), "rb") as file:
            by_rank[rank] = pickle.load(file)
    checked: list[CheckedCall] = []
    for job in dict.fromkeys(place[:3] for place in places):
        try:
            os.mkdir(os.path.join(process.folder, hashlib.sha256(repr(job).encode()).hexdigest()))
        except FileExistsError:
            continue
        try:
            with sandbox(), torch.no_grad():
                checked += _judge_op(process.folder, job, [by_rank[rank] for rank in job[1]])
        except Exception as error:  # it must not pass for an error of the user's program
            raise ExploreError(
                f"dtensor_explore itself failed while checking a call of {job[0]}: {describe(error)}"
            ) from error
    return checked


def _judge_op(folder: str, job: tuple[object, ...], seen: Sequence[Seen]) -> Iterator[CheckedCall]:
    """A row for each variant of one op on one mesh, whose ranks have `seen` it."""
    found: dict[Variant, _Judged] = {}
    counts: dict[Variant, list[int]] = {}  # how often it was made, compared, and what it sent
    earlier: list[Step] = []
    for place in dict.fromkeys(place for own in seen for place in own if place[:3] == job):
        at_place = [own.get(place) for own in seen]
        first = next(filter(None, at_place))
        for variant, occurrences in first.variants.items():
            totals = counts.setdefault(variant, [0, 0, 0])
            totals[0] += occurrences.count
            totals[2] += occurrences.comm_bytes
            for judged in _judge_variant(folder, place, at_place, variant):
                totals[1] += judged.outcome.status != "untested"
                known = found.setdefault(variant, judged)
                if _gravity(judged.outcome) > _gravity(known.outcome):
                    found[variant] = judged
                if judged.outcome.status == "ok" and judged.ranks[0].call:
                    earlier.append(_without_values(judged.ranks[0]))
                if judged.outcome.status == "wrong":
                    break
    for variant, (outcome, place, calls, ranks) in found.items():
        if place.op not in (REDISTRIBUTE, FULL_TENSOR) or outcome.status == "wrong":
            yield checked_call(place, variant, calls, outcome, ranks, earlier, *counts[variant])


def _gravity(outcome: Outcome) -> tuple[bool, ...]:
    """Of several occurrences of a call, the one for which this is highest counts."""
    disagrees = outcome.is_suspect and outcome.reason != OVER_BUDGET
    return outcome.status == "wrong", disagrees, outcome.status == "ok", outcome.is_suspect


def _without_values(step: Step) -> Step:
    inputs = [held._replace(local=torch.empty(0)) for held in step.inputs]
    return Step(step.call, inputs, step.target, step.backward)


def _judge_variant(
    folder: str, place: Place, at_place: Sequence[CallsAtPlace | None], variant: Variant
) -> Iterator[_Judged]:
    present = list(filter(None, at_place))
    first, occurrences = present[0], present[0].variants[variant]
    if len(present) < len(at_place) or len({calls.count for calls in present}) > 1:
        why = "the ranks of its mesh do not all make it, or not equally often"
        yield _Judged(Outcome("untested", why), place, first)
        return
    numbers = [n for n in occurrences.kept if all(n in calls.offsets for calls in present)]
    if not numbers:
        why = occurrences.why_not_kept or "the ranks make it with different arguments"
        is_suspect = occurrences.why_not_kept in ("", OVER_BUDGET)
        yield _Judged(Outcome("untested", why, is_suspect=is_suspect), place, first)
    for number in numbers:
        ranks = []
        for rank, calls in zip(place.ranks, present, strict=True):
            with open(steps_path(folder, rank), "rb") as file:
                file.seek(calls.offsets[number])
                ranks.append(pickle.load(file))
        outcome = _judge_step(place, ranks)
        if occurrences.lost_write:
            outcome = Outcome("wrong", occurrences.lost_write, "lost write")
        elif outcome.users and not first.on_main_thread and first.count > 1:
            outcome = Outcome("untested", "the ranks' threads may have made it in different orders")
        yield _Judged(outcome, place, first, ranks)


def _judge_step(place: Place, ranks: Sequence[Step]) -> Outcome:
    call = ranks[0].call
    by_input = list(zip(*(step.inputs for step in ranks), strict=False))
    if call and why_not_repeatable(call):
        return Outcome("untested", why_not_repeatable(call))
    for i, pieces in enumerate(by_input):
        why = _why_no_whole(place, pieces)
        if why:
            return Outcome("wrong", f"input {i} {why}", "shape", users=True)
        if (call is None or reads_input(call, i)) and not pieces[0].is_plain:
            why = _how_replicas_differ(place, pieces)
            if why and call and _may_precede_a_reduction(place, call):
                why = f"input {i} {why}, and must be all-reduced by hand after the call"
                return Outcome("untested", why, is_suspect=True)
            if why:
                return Outcome("wrong", f"input {i} {why}", "replicas", users=True)
    if call and len({step.call and step.call.key for step in ranks}) > 1:
        return _where_ranks_disagree(place, ranks, "the ranks pass it different arguments")
    for i, pieces in enumerate(by_input):
        if (
            call
            and pieces[0].is_plain
            and reads_input(call, i)
            and _how_replicas_differ(place, pieces)
        ):
            why = f"the ranks pass it different values in input {i}, a plain tensor"
            return _where_ranks_disagree(place, ranks, why)
    try:
        compared = StepReplay(place.mesh, of_long_sums=True).compare_step(ranks)
    except ExploreError as error:
        return Outcome("untested", str(error))
    for each in compared:
        if each.comparison.differs:
            what = "written input" if each.what == TENSOR else each.what
            reason = f"{what} {each.position} is wrong: {each.comparison.text}"
            return Outcome("wrong", reason, each.comparison.kind, gap=each.comparison.gap)
    for each in compared:
        if each.comparison.is_undecided:
            return Outcome("untested", each.comparison.text)
    return Outcome("ok") if compared else Outcome("untested", "it gives nothing to compare")


def _may_precede_a_reduction(place: Place, call: Call) -> bool:
    """Gradients are accumulated and scaled before a program all-reduces their local tensors. If it
    never does, the next call that uses them is wrong."""
    stem = schemas.stem(call.op)
    accumulates = stem in ("add", "add_") and place.phase == "backward"
    return accumulates or (stem in ("mul_", "div_") and len(call.tensors) == 1)


def _why_no_whole(place: Place, pieces: Sequence[LocalPiece]) -> str:
    """How the pieces contradict what their DTensor says of them, if they do."""
    first = pieces[0]
    if first.is_plain:
        return ""
    for rank, held in zip(place.ranks, pieces, strict=True):
        if (held.shape, held.layout) != (first.shape, first.layout):
            return (
                f"is {show_layout(first.layout)} of shape {list(first.shape)} to rank "
                f"{place.ranks[0]}, but {show_layout(held.layout)} of shape {list(held.shape)} to "
                f"rank {rank}"
            )
    shapes = tuple(tuple(held.local.shape) for held in pieces)
    found = compare_shapes(shapes, first.shape, first.layout, place.mesh)
    return f"has pieces of the wrong sizes: {found.text}" if found.differs else ""


def _how_replicas_differ(place: Place, pieces: Sequence[LocalPiece]) -> str:
    if pieces[0].local.layout != torch.strided or full_tensors(pieces, place.mesh) is None:
        return ""
    found = compare_replicas_held(pieces, place.mesh)
    if not found.differs:
        return ""
    gap = f" by up to {found.gap:.3g}" if math.isfinite(found.gap) else ""
    return f"is placed {show_layout(pieces[0].layout)}, but its replicas differ{gap}"


def _where_ranks_disagree(place: Place, ranks: Sequence[Step], why: str) -> Outcome:
    """There is then no one call on whole tensors. Ranks may fill their shards as they like, but to
    compute with values of their own is most often a mistake, such as clipping by a local norm."""
    call = ranks[0].call
    if call is None or facts_of(call.op).allocates or not reads_input(call, 0):
        return Outcome("untested", why)
    results = zip(
        *([*(step.outputs or ()), *step.afterwards.values()] for step in ranks), strict=False
    )
    for pieces in results:
        how = "" if pieces[0].is_plain else _how_replicas_differ(place, pieces)
        if how:
            return Outcome("wrong", f"its result {how}, as {why}", "replicas", users=True)
    return Outcome("untested", why, is_suspect=True)


def reads_input(call: Call, i: int) -> bool:
    """Whether the call computes with the values of its tensor `i`. Memory that was never filled may
    be viewed, copied and overwritten."""
    facts, stem = facts_of(call.op), schemas.stem(call.op)
    if facts.aliases or facts.copies or facts.reads_no_values:
        return False
    is_drawn = stem.endswith("_") and schemas.has_tag(call.op, "nondeterministic_seeded")
    unread = facts.written if facts.overwrites or is_drawn or schemas.writes_out(call.op) else ()
    return not any(ref.number == i for name in unread for ref in refs_in(call.arguments[name]))
