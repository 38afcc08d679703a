"""Judging the DTensor calls that the ranks kept, and giving each a row of `explore`'s table.

A call is compared with the plain op on the full tensors. That runs on the ranks once they have all
finished, since only they know the program's own ops. The row's outcome is what the program really
computed: a replay only gives a wrong call a small counterexample and its line in torch.
"""

import dataclasses
import hashlib
import itertools
import math
import operator
import os
import pickle
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import torch

from ..calls.call import Call, dotted_name, literal, name_of, refs_in
from ..calls.facts import facts_of, is_inexact
from ..calls.sample import Sample, capture_sample, refused_sample
from ..compare.pieces import LocalPiece, compare_local_replicas, compare_shapes, full_tensors
from ..engine.options import Options
from ..engine.pipeline import untested_case
from ..engine.records import (
    OUTPUT,
    CaseData,
    Claim,
    Fault,
    Row,
    Run,
    SampleInfo,
    SourceResult,
    pattern_of,
)
from ..engine.steps import TENSOR, StepReplay, why_not_repeatable
from ..errors import ExploreError, Refused, attempt, describe
from ..explorer import explore
from ..placements.notation import Mesh, replicated, show, show_layout, without_masks
from ..placements.pieces import to_tensor
from ..ranks.observer import Step
from ..table.case import table_of
from ..torchapi import registry, schemas, sites
from ..torchapi.sandbox import sandbox
from ..torchapi.trees import Tree, leaves, replace, tensors_in
from ..truth.trial_data import SplitInputs
from ..truth.trials import OWN_VALUES
from .pieces import append_to_file
from .rank_process import RankProcess
from .watching import (
    FULL_TENSOR,
    OVER_BUDGET,
    REDISTRIBUTE,
    CallsAtSite,
    CallSite,
    Variant,
    steps_path,
)

Seen = Mapping[CallSite, CallsAtSite]  # by one rank


class Outcome(NamedTuple):
    """How a call of a program compares with the same call on whole tensors."""

    status: str  # ok, wrong or untested
    reason: str = ""
    kind: str = ""  # of the difference
    is_users_mistake: bool = (
        False  # the pieces are not what their placements say, so DTensor is not to blame
    )
    gap: float = math.inf
    is_suspect: bool = False  # it is untested for a reason that keeps the run from being ok


class CheckedCall(NamedTuple):
    """One distinct DTensor call of a program, and how it fared."""

    op: str
    outcome: Outcome
    line: str  # the user's line, as path:number
    moment: float  # when a rank first came to that line
    count_compared: int
    count_made: int
    comm_bytes: int  # handed to collectives by one rank, over all the times that it was made
    row: pd.DataFrame  # of `explore`'s table
    cause: str = ""  # what a replay of a wrong call adds
    code: str = ""  # the `explore` call that shows it


class _Judged(NamedTuple):
    """One occurrence of a call, or the reason why none could be judged."""

    outcome: Outcome
    place: CallSite
    calls: CallsAtSite  # on the first rank that makes it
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
                if _severity(judged.outcome) > _severity(known.outcome):
                    found[variant] = judged
                if judged.outcome.status == "ok" and judged.ranks[0].call:
                    earlier.append(_without_values(judged.ranks[0]))
                if judged.outcome.status == "wrong":
                    break
    for variant, (outcome, place, calls, steps) in found.items():
        if place.op not in (REDISTRIBUTE, FULL_TENSOR) or outcome.status == "wrong":
            yield checked_call(place, variant, calls, outcome, steps, earlier, *counts[variant])


def _severity(outcome: Outcome) -> tuple[bool, ...]:
    """Of several occurrences of a call, the one for which this is highest counts."""
    disagrees = outcome.is_suspect and outcome.reason != OVER_BUDGET
    return outcome.status == "wrong", disagrees, outcome.status == "ok", outcome.is_suspect


def _without_values(step: Step) -> Step:
    inputs = [piece._replace(local=torch.empty(0)) for piece in step.inputs]
    return Step(step.call, inputs, step.target, step.backward)


def _judge_variant(
    folder: str, place: CallSite, at_place: Sequence[CallsAtSite | None], variant: Variant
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
        elif outcome.is_users_mistake and not first.on_main_thread and first.count > 1:
            outcome = Outcome("untested", "the ranks' threads may have made it in different orders")
        yield _Judged(outcome, place, first, ranks)


def _judge_step(place: CallSite, steps: Sequence[Step]) -> Outcome:
    call = steps[0].call
    by_input = list(zip(*(step.inputs for step in steps), strict=False))
    if call and why_not_repeatable(call):
        return Outcome("untested", why_not_repeatable(call))
    for i, pieces in enumerate(by_input):
        why = _why_no_full_tensor(place, pieces)
        if why:
            return Outcome("wrong", f"input {i} {why}", "shape", is_users_mistake=True)
        if (call is None or reads_input(call, i)) and not pieces[0].is_plain:
            why = _how_replicas_differ(place, pieces)
            if why and call and _may_precede_a_reduction(place, call):
                why = f"input {i} {why}, and must be all-reduced by hand after the call"
                return Outcome("untested", why, is_suspect=True)
            if why:
                return Outcome("wrong", f"input {i} {why}", "replicas", is_users_mistake=True)
    if call and len({step.call and step.call.key for step in steps}) > 1:
        return _where_ranks_disagree(place, steps, _how_arguments_differ(place, steps))
    for i, pieces in enumerate(by_input):
        if (
            call
            and pieces[0].is_plain
            and reads_input(call, i)
            and _how_replicas_differ(place, pieces)
        ):
            why = f"the ranks pass it different values in input {i}, a plain tensor"
            return _where_ranks_disagree(place, steps, why)
    try:
        compared = StepReplay(place.mesh, of_long_sums=True).compare_step(steps)
    except ExploreError as error:
        return Outcome("untested", str(error))
    for what, position, comparison, _ in compared:
        if comparison.differs:
            noun = "written input" if what == TENSOR else what
            reason = f"{noun} {position} is wrong: {comparison.text}"
            return Outcome("wrong", reason, comparison.kind, gap=comparison.gap)
    for _, _, comparison, _ in compared:
        if comparison.is_undecided:
            return Outcome("untested", comparison.text)
    return Outcome("ok") if compared else Outcome("untested", "it gives nothing to compare")


def _may_precede_a_reduction(place: CallSite, call: Call) -> bool:
    """Gradients are accumulated and scaled before a program all-reduces their local tensors. If it
    never does, the next call that uses them is wrong."""
    stem = schemas.stem(call.op)
    accumulates = stem in ("add", "add_") and place.phase == "backward"
    return accumulates or (stem in ("mul_", "div_") and len(call.tensors) == 1)


def _why_no_full_tensor(place: CallSite, pieces: Sequence[LocalPiece]) -> str:
    """How the pieces contradict what their DTensor says of them, if they do."""
    first = pieces[0]
    if first.is_plain:
        return ""
    for rank, piece in zip(place.ranks, pieces, strict=True):
        if (piece.shape, piece.layout) != (first.shape, first.layout):
            return (
                f"is {show_layout(first.layout)} of shape {list(first.shape)} to rank "
                f"{place.ranks[0]}, but {show_layout(piece.layout)} of shape {list(piece.shape)} to "
                f"rank {rank}"
            )
    shapes = tuple(tuple(local_piece.local.shape) for local_piece in pieces)
    comparison = compare_shapes(shapes, first.shape, first.layout, place.mesh)
    return f"has pieces of the wrong sizes: {comparison.text}" if comparison.differs else ""


def _how_replicas_differ(place: CallSite, pieces: Sequence[LocalPiece]) -> str:
    if pieces[0].local.layout != torch.strided or full_tensors(pieces, place.mesh) is None:
        return ""
    comparison = compare_local_replicas(pieces, place.mesh)
    if not comparison.differs:
        return ""
    gap = f" by up to {comparison.gap:.3g}" if math.isfinite(comparison.gap) else ""
    return f"is placed {show_layout(pieces[0].layout)}, but its replicas differ{gap}"


def _how_arguments_differ(place: CallSite, steps: Sequence[Step]) -> str:
    why = "the ranks pass it different arguments"
    first, *others = (step.call.arguments if step.call else {} for step in steps)
    for rank, arguments in zip(place.ranks[1:], others, strict=True):
        for name, value in arguments.items():
            if repr(value) != repr(first.get(name)):
                return (
                    f"{why} (`{name}` is {first.get(name)!r:.40} on rank {place.ranks[0]} and "
                    f"{value!r:.40} on rank {rank}, as with a learning rate or a norm of their own)"
                )
    return why


def _where_ranks_disagree(place: CallSite, steps: Sequence[Step], why: str) -> Outcome:
    """There is then no one call on whole tensors. Ranks may fill their shards as they like, but to
    compute with values of their own is most often a mistake, such as clipping by a local norm."""
    call = steps[0].call
    if call is None or not reads_input(call, 0):
        return Outcome("untested", why)
    results = zip(
        *([*(step.outputs or ()), *step.pieces_afterwards.values()] for step in steps), strict=False
    )
    for pieces in results:
        how = "" if pieces[0].is_plain else _how_replicas_differ(place, pieces)
        if how:
            return Outcome(
                "wrong", f"its result {how}, as {why}", "replicas", is_users_mistake=True
            )
    return Outcome("untested", why, is_suspect=True)


def reads_input(call: Call, i: int) -> bool:
    """Whether the call computes with the values of its tensor `i`. Memory that was never filled may
    be viewed, copied and overwritten."""
    facts = facts_of(call.op)
    stem = schemas.stem(call.op)
    if facts.aliases or facts.copies or facts.reads_no_values:
        return False
    is_drawn = stem.endswith("_") and schemas.has_tag(call.op, "nondeterministic_seeded")
    unread = facts.written if facts.overwrites or is_drawn or schemas.writes_out(call.op) else ()
    return not any(ref.number == i for name in unread for ref in refs_in(call.arguments[name]))


LARGEST_AS_IT_IS = 2**14  # elements in one tensor, up to which a call keeps its sizes
_SMALL = 8  # sizes and integer arguments up to this one stay, as they may be dims or flags


@dataclass(frozen=True)
class TensorArgument:
    """What is kept of one tensor of a call."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    values: torch.Tensor | None  # a sample of one rank's, flat

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def tensor_like(argument: TensorArgument) -> torch.Tensor:
    """A whole tensor with values from the sample, and its dims in the same order in memory."""
    values, shape = argument.values, argument.shape
    generator = torch.Generator().manual_seed(0)
    if values is None or not len(values):
        values = torch.zeros(1)
    is_whole = len(values) == argument.numel
    if not is_whole and is_inexact(argument.dtype) and bool((values == values[0]).all()):
        # Zeros or ones, as an optimizer starts with, would show little.
        values = torch.rand(16, generator=generator) / 2 + 0.25
    if not is_whole:
        values = values[torch.randint(len(values), (argument.numel,), generator=generator)]
    values = values.to(argument.dtype).reshape(shape)
    if not argument.stride or 0 in argument.stride:
        return values
    order = sorted(range(len(shape)), key=lambda dim: -argument.stride[dim])
    return torch.empty_permuted(shape, order, dtype=argument.dtype).copy_(values)


def smaller_call(arguments: Tree, largest_result: int, mesh: Mesh) -> Any:
    """The arguments with smaller sizes; None if they are small already, or cannot be made so.

    Equal sizes stay equal, their order stays, and each keeps its remainder by the number of ranks.
    """
    tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, TensorArgument)]
    if max(largest_result, *(tensor.numel for tensor in tensors)) <= LARGEST_AS_IT_IS:
        return None
    args, kwargs = arguments
    factors = _common_factors(tensors[0].shape, args[1]) if len(args) == 2 else None
    sizes = {size for tensor in tensors for size in tensor.shape}
    for argument in args:
        if isinstance(argument, list):
            sizes |= {size for size in argument if type(size) is int}
    new = _smaller_sizes(set(factors or sizes), math.prod(mesh))
    if all(new[size] == size for size in new):
        return None
    if factors:  # a reshape, whose sizes are products of those factors
        shape, target = (
            _regrouped_sizes(each, factors, new) for each in (tensors[0].shape, args[1])
        )
        return (dataclasses.replace(tensors[0], shape=shape), list(target)), kwargs
    least = min(smaller for size, smaller in new.items() if smaller < size)

    def shrunk(value: object) -> Any:
        if not isinstance(value, TensorArgument):
            return new.get(value, value) if type(value) is int else value
        values = value.values
        if values is not None and value.dtype in (torch.int32, torch.int64):
            values = torch.where(values < 0, values, values % least)  # they may be indices
        return dataclasses.replace(value, shape=tuple(new[n] for n in value.shape), values=values)

    return replace(arguments, (TensorArgument, int), shrunk)


def _smaller_sizes(sizes: set[int], ranks: int) -> dict[int, int]:
    new, last = {}, 0
    for size in sorted(sizes):
        # From ranks * (ranks - 1) on, no shard is empty.
        lowest = max(last, _SMALL, ranks * (ranks - 1)) + 1
        new[size] = min(size, lowest + (size - lowest) % ranks)
        last = new[size]
    return new


def _common_factors(shape: Sequence[int], target: object) -> list[int] | None:
    """If `target` is another shape of as many elements: the sizes that both are products of."""
    if not isinstance(target, list) or not all(type(size) is int for size in target):
        return None
    count = math.prod(shape)
    resolved = _resolved_sizes(target, math.prod(shape))
    if math.prod(resolved) != count or min(resolved, default=0) < 1:
        return None
    ends = {
        1,
        *itertools.accumulate(shape, operator.mul),
        *itertools.accumulate(resolved, operator.mul),
    }
    pairs = list(itertools.pairwise(sorted(ends)))
    return None if any(b % a for a, b in pairs) else [b // a for a, b in pairs]


def _resolved_sizes(shape: Sequence[int], count: int) -> list[int]:
    return [count // max(1, -math.prod(shape)) if size == -1 else size for size in shape]


def _regrouped_sizes(
    shape: Sequence[int], factors: list[int], new: dict[int, int]
) -> tuple[int, ...]:
    left, made = list(factors), []
    for given, size in zip(shape, _resolved_sizes(shape, math.prod(factors)), strict=True):
        old, smaller = 1, 1
        while old < size:
            old, smaller = old * left[0], smaller * new[left.pop(0)]
        made.append(-1 if given == -1 else smaller)
    return tuple(made)


_MOST_VALUES = 4096  # of each tensor, from which a smaller one is drawn
_MOST_EARLIER = 3  # calls that are tried before a wrong one, for a stale cache


class _Replayed(NamedTuple):
    """A fault that `explore` finds again, outside the program."""

    case: CaseData
    is_smaller: bool
    code: str


def checked_call(
    place: CallSite,
    variant: Variant,
    calls: CallsAtSite,
    outcome: Outcome,
    steps: Sequence[Step],
    earlier: Sequence[Step],
    made: int,
    compared: int,
    comm_bytes: int,
) -> CheckedCall:
    """`steps` are the steps that were judged, and `earlier` those of the same op that were right."""
    replayed, cause, is_smaller = None, "", False
    has_call = bool(steps) and steps[0].call is not None
    if outcome.status == "wrong" and has_call and not outcome.is_users_mistake:
        replayed = next(_replays(place.mesh, outcome, steps, earlier), None)
    if replayed:
        case, is_smaller = replayed.case, replayed.is_smaller
        cause = case.row.reason if case.source_result.run.earlier else ""
    elif outcome.status == "untested" and not steps:
        case = _blank_case(place, outcome.reason)
    else:
        case, is_smaller = _observed_case(place, outcome, steps)
    reason = outcome.reason or case.row.reason
    if is_smaller:
        reason += f"; its case has smaller sizes than {variant.shapes}"
    row = table_of([case]).assign(reason=reason)
    if not case.sample_info.sample.tensors:
        row = row.assign(shapes=variant.shapes, source=variant.source)
    row = row.assign(line=calls.line, phase=place.phase, count=made, compared=compared)
    row = row.assign(total_comm_bytes=comm_bytes, resized=is_smaller)
    code = replayed.code if replayed else ""
    return CheckedCall(
        place.op, outcome, calls.line, calls.moment, compared, made, comm_bytes, row, cause, code
    )


def _blank_case(place: CallSite, why: str) -> CaseData:
    sample = refused_sample(place.op, "", (), why)
    return untested_case(SampleInfo(sample, place.op, 0, Options(place.mesh)), why)


def _function_of(step: Step) -> Callable[..., Any]:
    """`explore` compares tensors, and `item()` or `equal()` gives a number."""
    assert step.call is not None
    op: Callable[..., Any] = step.call.op
    if not step.returned_numbers:
        return op

    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.tensor(op(*args, **kwargs))

    call.__name__ = str(op)
    return call


def _at_real_size(mesh: Mesh, steps: Sequence[Step]) -> Call | None:
    """The call on the whole tensors that the program had; None if its pieces make none."""
    call, tensors = steps[0].call, []
    assert call is not None
    for pieces in zip(*(step.inputs for step in steps), strict=True):
        found = full_tensors(pieces, mesh) if pieces[0].local.layout == torch.strided else None
        if found is None:
            return None
        first = pieces[0]
        whole = to_tensor(found[0], first.local)
        tensors.append(
            tensor_like(TensorArgument(first.shape, first.stride, first.dtype, whole.flatten()))
        )
    return Call(_function_of(steps[0]), call.args, call.kwargs, tuple(tensors))


def _at_smaller_size(mesh: Mesh, step: Step) -> Call | None:
    """None if the call is small already, or cannot be made so."""
    assert step.call is not None
    described = []
    for piece in step.inputs:
        flat = piece.local.to_dense().flatten()
        values = flat[:: len(flat) // _MOST_VALUES + 1]
        described.append(TensorArgument(piece.shape, piece.stride, piece.dtype, values))
    largest = max((math.prod(local_piece.shape) for local_piece in step.outputs or ()), default=0)
    smaller = smaller_call(step.call.filled_with(described), largest, mesh)
    return smaller and Call.of(_function_of(step), *replace(smaller, TensorArgument, tensor_like))


def _observed_case(
    place: CallSite, outcome: Outcome, steps: Sequence[Step]
) -> tuple[CaseData, bool]:
    """The row that the program's own run gives, and whether its sample is smaller than the call."""
    step, mesh = steps[0], place.mesh
    is_wrong = outcome.status == "wrong"
    sample, is_smaller = _sample_of(place, steps, may_shrink=not is_wrong)
    source, target = tuple(piece.layout for piece in step.inputs), tuple(step.target)
    result = tuple(piece.layout for piece in step.outputs or step.pieces_afterwards.values())
    result = result or (replicated(mesh),)
    moved = without_masks(target) != without_masks(source)
    site = sites.of_rule(step.call.op) if step.call else sites.of_redistribution()
    path = registry.path_of(step.call.op) if step.call else "none"
    claim = Claim(path, target, result, () if moved else (result,), moved, "", *site)
    dispatch = "skipped" if outcome.status == "untested" else outcome.status
    run = Run(dispatch, outcome.reason, target=target, result=result, moved=moved)
    if is_wrong:
        line, home = ("", "") if outcome.is_users_mistake else site
        pattern = pattern_of(target, result)
        fault = Fault(
            outcome.kind,
            OUTPUT,
            line,
            outcome.gap,
            place.op,
            home,
            pattern,
            is_users_mistake=outcome.is_users_mistake,
        )
        by_input = zip(*([piece.local for piece in step.inputs] for step in steps), strict=True)
        data = SplitInputs(OWN_VALUES.name, sample.tensors, tuple(by_input))
        run = dataclasses.replace(run, fault=fault, split_inputs=data if sample.tensors else None)
    verdict = {"ok": "correct", "wrong": "incorrect"}.get(outcome.status, "untested")
    reason = outcome.reason or "the call was compared on the program's own values, and no others"
    row = Row(result, None, "", not moved, verdict, reason)
    sample_info = SampleInfo(sample, place.op, 0, Options(mesh))
    if not sample.tensors:
        source = ()
    return CaseData(sample_info, SourceResult(source, claim, run), row), is_smaller


def _sample_of(place: CallSite, steps: Sequence[Step], may_shrink: bool) -> tuple[Sample, bool]:
    """A sample without tensors says why the call cannot be made again."""
    step = steps[0]
    if step.call is None:
        return refused_sample(place.op, "", (), "it is a move between placements, and no op"), False
    smaller = _at_smaller_size(place.mesh, step) if may_shrink else None
    sample: Sample | Refused = Refused("it is too large to keep")
    if smaller:
        sample = attempt(
            capture_sample, smaller.function, smaller.tensors, name=place.op, strict=True
        )
        if sample:
            return sample, True
    most = 2**22 if not may_shrink else 16 * LARGEST_AS_IT_IS
    if sum(math.prod(piece.shape) for piece in step.inputs) <= most:
        call = _at_real_size(place.mesh, steps)
        sample = Refused("its pieces make no whole tensor")
        if call:
            sample = attempt(capture_sample, call.function, call.tensors, name=place.op)
    return (
        refused_sample(place.op, "", (), sample.why) if isinstance(sample, Refused) else sample
    ), False


def _replays(
    mesh: Mesh, outcome: Outcome, steps: Sequence[Step], earlier: Sequence[Step]
) -> Iterator[_Replayed]:
    """The ways in which a wrong call goes wrong again: smaller, as it was, or after another call."""
    step = steps[0]
    source = show(tuple(piece.layout for piece in step.inputs))
    calls = [_at_smaller_size(mesh, step), _at_real_size(mesh, steps)]
    for call in filter(None, calls):
        is_smaller = call is calls[0]
        if outcome.kind == "lost write":
            call = Call.of(_call_that_writes_to(call.function), call.tensors)
        before = [] if is_smaller else _other_calls(call, step, earlier)
        for samples in ([call], *([other, call] for other in before)):
            case = _fault_of_the_last(samples, source, mesh)
            if case:
                yield _Replayed(case, is_smaller, _explore_call(step, samples, source, mesh))


def _other_calls(call: Call, step: Step, earlier: Sequence[Step]) -> list[Call]:
    """The calls that were right on the same tensors with other arguments, the latest first."""
    outline = [(piece.shape, piece.layout) for piece in step.inputs]
    found = {}
    for other in reversed(earlier):
        if other.call and [(piece.shape, piece.layout) for piece in other.inputs] == outline:
            made = dataclasses.replace(other.call, tensors=call.tensors)
            found[made.key] = made
    assert step.call is not None
    # Not `call.key`, as its callee may be a wrapper of the op.
    found.pop(dataclasses.replace(step.call, tensors=call.tensors).key, None)
    return list(found.values())[:_MOST_EARLIER]


def _call_that_writes_to(view: Call) -> Callable[..., torch.Tensor]:
    def write_to_a_view(*tensors: torch.Tensor) -> torch.Tensor:
        tensors_in(view(tensors))[0].zero_()
        return tensors[0]

    return write_to_a_view


def _fault_of_the_last(calls: Sequence[Call], source: str, mesh: Mesh) -> CaseData | None:
    samples = [
        types.SimpleNamespace(
            input=call.args_and_kwargs[0][0],
            args=call.args_and_kwargs[0][1:],
            kwargs=call.args_and_kwargs[1],
        )
        for call in calls
    ]
    # The warnings would be about our call, not the user's.
    with (
        warnings.catch_warnings(action="ignore"),
        torch.enable_grad(),
    ):
        table = attempt(
            explore, calls[-1].callee, samples=samples, inputs=source, mesh=mesh, dispatch="all"
        )
    if not isinstance(table, Refused):
        for case in table["case"]:
            if case.sample_info.sample_id == len(calls) - 1 and case.run_fault:
                found: CaseData = case
                return found
    return None


def _explore_call(step: Step, calls: Sequence[Call], source: str, mesh: Mesh) -> str:
    """The code that shows a fault; "" where that takes more than one plain call."""
    assert step.call is not None
    if len(calls) > 1 or not (step.returned_numbers or calls[0].callee is step.call.op):
        return ""

    def written(value: object) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(written, value))}]"
        if not isinstance(value, torch.Tensor):
            return literal(value)
        dtype = "" if value.dtype == torch.float32 else f", dtype={value.dtype}"
        if is_inexact(value.dtype):
            return f"torch.randn({list(value.shape)}{dtype})"
        return f"torch.tensor({value.tolist()}{dtype})"

    function, (args, kwargs) = dotted_name(name_of(step.call.op)), calls[0].args_and_kwargs
    if step.returned_numbers:
        function = f"lambda *args: torch.tensor({function}(*args))"
    words = [function, *map(written, args)]
    if kwargs:
        words.append(f"kwargs={{{', '.join(f'{k!r}: {written(v)}' for k, v in kwargs.items())}}}")
    return f"dx.explore({', '.join(words)}, inputs={source!r}, mesh={mesh})"
