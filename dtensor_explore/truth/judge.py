"""Putting rules to the trials: each source's local calls once, each candidate output against them.

A rank's local call is mostly the sample's. But an argument that describes the full tensor must
describe the rank's piece: a size, the dims to squeeze, or an index into a sharded table.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from ..calls.call import Program, TorchCall, name_of
from ..calls.copies import keep_strides
from ..calls.facts import facts_of, is_half, size_parameter, spells_shape, takes_a_shape
from ..calls.sample import Function, Sample, Tensors, without_half_precision
from ..compare.arrays import NON_FINITE, Comparison, compare_arrays, difference
from ..compare.noise import MASK_FILL
from ..compare.pieces import compare_shapes, screen_rows
from ..errors import ExploreError, Refused, attempt, describe
from ..placements.notation import Layout, Layouts, Mesh, dtype_allows
from ..placements.pieces import (
    Array,
    held_indices,
    index_array,
    layouts_needing_no_move,
    local_shapes,
    to_array,
)
from ..torchapi import schemas
from ..torchapi.sandbox import fresh_memory_as_nan
from ..torchapi.trees import Tree
from .trial_data import SplitInputs, Stack, TrialData, TrialDataMaker, has_partials, norm_inputs
from .trials import (
    FROM_THE_SAMPLE,
    NAIVE,
    OWN_VALUES,
    THREE_ROUNDS,
    Trial,
    in_float32,
    trial_named,
    trials,
    with_own_inputs,
)


class LocalResults:
    """What the ranks compute on the data of some trials, up to the first on which a call fails."""

    def __init__(self, outputs: list[list[Tensors]], failure: Comparison | None) -> None:
        """`outputs` are by rank and then by trial. Ranks that hold the same share one list."""
        self._outputs, self.failure = outputs, failure
        self.count = min(map(len, outputs))  # of the trials on which every rank has a result
        self._arrays: dict[tuple[int | None, int], Any] = {}

    def pieces(self, trial: int, k: int) -> list[Array]:
        """Each rank's output `k` in one trial."""
        if (trial, k) not in self._arrays:
            self._arrays[trial, k] = self._for_each_rank(lambda own: own[trial][k])
        pieces: list[Array] = self._arrays[trial, k]
        return pieces

    def stacked(self, k: int) -> list[Array] | None:
        """Each rank's output `k` in all the trials; None if its shape depends on the data."""
        if (None, k) not in self._arrays:
            self._arrays[None, k] = None
            if all(len({outputs[k].shape for outputs in own}) == 1 for own in self._outputs):
                self._arrays[None, k] = self._for_each_rank(
                    lambda own: torch.stack([outputs[k] for outputs in own[: self.count]])
                )
        stacks: list[Array] | None = self._arrays[None, k]
        return stacks

    def _for_each_rank(self, pick: Callable[[list[Tensors]], torch.Tensor]) -> list[Array]:
        distinct = {id(own): own for own in self._outputs}
        arrays = {key: to_array(pick(own)) for key, own in distinct.items()}
        return [arrays[id(own)] for own in self._outputs]


class LocalCalls:
    """Makes each rank's call for one sample."""

    def __init__(self, sample: Sample, mesh: Mesh) -> None:
        self._sample, self._mesh = sample, mesh
        self._plain: Function = (
            sample.program if sample.is_one_aten_call else sample.function or sample.program
        )
        unchanged = self._plain
        self._plans: dict[Layout, Hashable] = {}
        self._resize = self._resizer() if sample.traits.ends_in_sizes else None
        if sample.is_one_aten_call:
            stem = schemas.stem(sample.op)
            names = {parameter.name for parameter in schemas.parameters(sample.op)}
            if facts_of(sample.op).squeezes:
                self._plain = self._squeeze(stem)
            elif {"N", "C", "HxW"} <= names:
                self._plain = self._with_own_extents
        self.is_rewritten = self._plain is not unchanged  # even where there is no plan

    def plan(self, layout: Layout) -> Hashable:
        """What the ranks must be told for this output: a mask, their sizes, or None for nothing.
        Candidate outputs with equal plans share their local calls."""
        if layout not in self._plans:
            one_output = len(self._sample.traits.outputs) == 1
            self._plans[layout] = self._new_plan(layout) if one_output else None
        return self._plans[layout]

    def _new_plan(self, layout: Layout) -> Hashable:
        if any(placement.kind == "MaskP" for placement in layout):
            return ("mask", tuple(k for k, p in enumerate(layout) if p.kind == "MaskP"))
        if self._resize is None or not any(placement.is_shard for placement in layout):
            return None
        shapes = local_shapes(self._sample.traits.outputs[0].shape, layout, self._mesh)
        return shapes and ("sizes", shapes)

    def function(self, source: Layouts, plan: Any, rank: int) -> Function:
        if plan is None:
            return self._plain
        if plan[0] == "mask":
            return functools.partial(self._masked, source, plan[1], rank)
        assert self._resize is not None
        return self._ending_in(self._resize(list(plan[1][rank])))

    def results(self, trials: Sequence[TrialData], source: Layouts, plan: Hashable) -> LocalResults:
        """What each rank computes in these trials. Ranks that hold the same pieces share one call."""
        pieces = [trial_data.by_rank(source) for trial_data in trials]
        known: dict[Hashable, list[Tensors]] = {}
        if plan is None:
            known[tuple(map(id, trials[0].tensors))] = [trial_data.outputs for trial_data in trials]
        by_rank, failure = [], None
        for rank, first_pieces in enumerate(pieces[0]):
            key = tuple(map(id, first_pieces)) if plan is None else rank
            if key not in known:
                known[key], function = [], self.function(source, plan, rank)
                # On an empty shard some kernels leave their result unfilled, which may be right by chance.
                is_empty = not all(piece.numel() for piece in first_pieces)
                with fresh_memory_as_nan() if is_empty else nullcontext():
                    for trial_data, own in zip(trials, pieces, strict=False):
                        outputs = self._run(trial_data, function, rank, own[rank])
                        if isinstance(outputs, Comparison):
                            failure, trials = outputs, trials[: len(known[key])]
                            break
                        known[key].append(outputs)
            by_rank.append(known[key])
        return LocalResults(by_rank, failure)

    def _run(
        self, trial_data: TrialData, function: Function, rank: int, pieces: Tensors
    ) -> Tensors | Comparison:
        try:
            outputs = self._sample.run(pieces, function)
        except ExploreError:
            raise  # ours, and no verdict on the pieces
        except Exception as error:
            text = f"the call on rank {rank}'s pieces raises {describe(error)}"
            return difference("raises", text)
        if len(outputs) != len(trial_data.outputs):
            text = f"rank {rank} gets {len(outputs)} outputs, not {len(trial_data.outputs)}"
            return difference("count", text)
        for output, wanted in zip(outputs, trial_data.outputs, strict=True):
            if output.dtype != wanted.dtype:
                return difference("dtype", f"rank {rank} gets {output.dtype}, not {wanted.dtype}")
        return outputs

    def _ending_in(self, last: TorchCall) -> Program:
        program = self._sample.program
        return Program((*program.calls[:-1], last), program.outputs, program.constants)

    def _named(self, **changes: Any) -> TorchCall:
        """The last call, with these arguments changed."""
        call = self._sample.program.calls[-1]
        names = [parameter.name for parameter in schemas.parameters(call.function)]
        args = tuple(changes.get(name, arg) for name, arg in zip(names, call.args, strict=False))
        kwargs = {name: changes.get(name, value) for name, value in call.kwargs.items()}
        return dataclasses.replace(call, args=args, kwargs=kwargs)

    def _resizer(self) -> Callable[[list[int]], TorchCall] | None:
        """What makes the last call again with other sizes, if those can be found in it."""
        sample = self._sample
        shape = sample.traits.outputs[0].shape
        if not sample.program.returns_last_result:
            return None
        call = sample.program.calls[-1]
        if sample.is_one_aten_call:
            name = size_parameter(sample.op, call.args, call.kwargs, shape)
            return lambda sizes: self._named(**{name: sizes})
        for spelled in (call.args[1:], *call.args[1:2]):  # x.reshape(2, 3), x.reshape((2, 3))
            if spells_shape(spelled, shape) and takes_a_shape(call.name):
                rest = call.args[1 + len(shape) :] if spelled == call.args[1:] else call.args[2:]
                return lambda sizes: dataclasses.replace(call, args=(call.args[0], sizes, *rest))
        return None

    def _squeeze(self, stem: str) -> Program:
        """A dim that is 1 only on this rank must stay."""
        call = self._sample.program.calls[0]
        shape = self._sample.tensors[self._sample.slots[0]].shape
        asked = call.args[1] if len(call.args) > 1 else range(len(shape))
        dims = [
            d for d in ([asked] if isinstance(asked, int) else asked) if shape and shape[d] == 1
        ]
        op = getattr(torch.ops.aten, stem).dims
        return self._ending_in(
            TorchCall(name_of(op), (call.args[0], dims), {}, call.results, known=op)
        )

    def _argument(self, name: str, tensors: Tensors) -> torch.Tensor:
        call = self._sample.program.calls[0]
        ref = schemas.named_arguments(call.function, call.args, call.kwargs)[name]
        tensor: torch.Tensor = tensors[ref.number]
        return tensor

    def _with_own_extents(self, tensors: Tensors) -> Tree:
        """Group norm is told the sizes of its input."""
        batch, channels, *rest = self._argument("input", tensors).shape
        return self._ending_in(self._named(N=batch, C=channels, HxW=math.prod(rest)))(tensors)

    def _masked(
        self, source: Layouts, mesh_dims: tuple[int, ...], rank: int, tensors: Tensors
    ) -> Any:
        """Look up the entries that this rank's part of the table has, and give zero for the rest."""
        roles = self._sample.traits.roles
        indexes = [i for i, role in enumerate(roles) if role == "index"]
        tables = {
            (i, layout[k].dim if layout[k].is_shard else None)
            for i, layout in enumerate(source)
            for k in mesh_dims
            if i not in indexes
        }
        table, dim = tables.pop() if len(tables) == len(indexes) == 1 else (0, None)
        if dim is None:
            raise ValueError("MaskP needs one index into one sharded table")
        size = self._sample.tensors[table].shape[dim]
        held = held_indices(size, dim, source[table], self._mesh, rank).tolist() or [0]
        index = tensors[indexes[0]] - held[0]
        mine = (index >= 0) & (index < tensors[table].shape[dim])
        result = self._plain([index * mine if i in indexes else t for i, t in enumerate(tensors)])
        result = result[0] if isinstance(result, (list, tuple)) else result
        return result.masked_fill(~mine[(..., *[None] * (result.ndim - mine.ndim))], 0)


_MOST_ELEMENTS = 2**22


def output_indices(sample: Sample) -> Array | None:
    """For each element of the first output, its flat index in the input; None for no view."""
    ops = [op for op in sample.traits.ops if op is not torch.ops.aten.clone.default]
    if len(sample.tensors) != 1 or not ops or not all(facts_of(op).rearranges for op in ops):
        return None
    like = sample.tensors[0]
    if any(meta.dtype != like.dtype for meta in sample.traits.outputs):
        return None
    if like.numel() > _MOST_ELEMENTS:
        return None
    indices = torch.from_numpy(index_array(like.shape)).to(like.device, torch.float64)
    made = attempt(sample.run, [keep_strides(indices, like)])
    if isinstance(made, Refused) or not made[0].numel():
        return None
    return made[0].detach().cpu().numpy().astype(int)


def strided_output(sample: Sample, indices: Array, layout: Layout, mesh: Mesh) -> Layout | None:
    """The output layout with an `_S` that needs no data to move, unless a plain one does."""
    if not any(placement.is_shard for placement in layout):
        return None
    first = next(
        layouts_needing_no_move(index_array(sample.tensors[0].shape), indices, layout, mesh), None
    )
    return first if first and any(placement.kind == "_S" for placement in first) else None


_MOST_UNDECIDED = 1 / 4  # a rule is untested if rounding leaves more of its trials open


class Refutation(NamedTuple):
    """The first trial on which an output layout fails."""

    order: float  # the trial's place among all of them
    trial: str
    failure: Comparison
    split_inputs: SplitInputs | None = None  # the solver's data, which no seed gives again


@dataclass(frozen=True)
class Judgement:
    """What the trials found for one source. The first three have an entry for each output."""

    valid_layouts: Sequence[
        Sequence[Layout]
    ]  # the layouts that held in enough trials, and never fell
    refuted: Sequence[Mapping[Layout, Refutation]]
    undecided: Sequence[Mapping[Layout, str]]  # why neither can be said
    untested: str = ""  # why the source was not put to the trials at all
    # By output position and layout, for those that went to the solver: whether it proved them.
    solved: Mapping[tuple[int, Layout], bool] = field(default_factory=dict)

    def refutation(self, output: Layouts) -> Refutation | None:
        if len(output) != len(self.refuted):
            text = f"the call has {len(self.refuted)} outputs, not {len(output)}"
            return Refutation(0, NAIVE.name, difference("count", text))
        if len(output) == 1:
            return self.refuted[0].get(output[0])
        pairs = zip(self.refuted, output, strict=True)
        refutations = [fallen[layout] for fallen, layout in pairs if layout in fallen]
        return min(
            refutations,
            key=lambda refutation: (
                refutation.order,
                refutation.failure.kind,
                refutation.failure.text,
            ),
            default=None,
        )

    def holds(self, output: Layouts) -> bool:
        return all(layout in kept for layout, kept in zip(output, self.valid_layouts, strict=False))

    def is_proved(self, output: Layouts) -> bool:
        return all(self.solved.get(pair) for pair in enumerate(output))

    def after_solving(self, k: int, layout: Layout, answer: bool | Refutation) -> "Judgement":
        standing, refuted = list(self.valid_layouts), list(self.refuted)
        if isinstance(answer, Refutation):
            standing[k] = [other for other in standing[k] if other != layout]
            refuted[k] = {**refuted[k], layout: answer}
        solved = {**self.solved, (k, layout): answer is True}
        return Judgement(standing, refuted, self.undecided, self.untested, solved)

    def why_untested(self, output: Layouts) -> str:
        """Why the rule is neither shown true nor refuted; "" if it is one of them."""
        if self.untested or self.refutation(output):
            return self.untested
        for layout, undecided in zip(output, self.undecided, strict=True):
            if layout in undecided:
                return undecided[layout]
        return ""

    def undecided_where_refuted(self, other: "Judgement", why: str) -> "Judgement":
        """This judgement, with the layouts undecided whose values the other one refutes."""
        standing, undecided = [], []
        for k, layouts in enumerate(self.valid_layouts):
            fallen = other.refuted[k]
            doubted = [
                layout
                for layout in layouts
                if layout in fallen and fallen[layout].failure.kind != "raises"
            ]
            standing.append([layout for layout in layouts if layout not in doubted])
            undecided.append({**self.undecided[k], **dict.fromkeys(doubted, why)})
        return Judgement(standing, self.refuted, undecided)

    def covers(self, output: Layouts) -> bool:
        """Whether this output was put to the trials."""
        if len(output) != len(self.valid_layouts):
            return False
        known = zip(output, self.valid_layouts, self.refuted, self.undecided, strict=True)
        return all(
            layout in held or layout in fallen or layout in open
            for layout, held, fallen, open in known
        )


class Tally:
    """A judgement in the making. Counts are by output position and layout."""

    def __init__(self, candidates: Sequence[Sequence[Layout]]) -> None:
        self.standing = [list(layouts) for layouts in candidates]
        self.refuted: list[dict[Layout, Refutation]] = [{} for _ in candidates]
        self.agreed: dict[tuple[int, Layout], int] = collections.defaultdict(int)
        self.open: dict[tuple[int, Layout], list[str]] = {}  # what each undecided trial said

    def refute(self, k: int, refutations: Mapping[Layout, Refutation]) -> None:
        self.refuted[k].update(refutations)
        self.standing[k] = [layout for layout in self.standing[k] if layout not in refutations]

    def judgement(self, why_no_result: str) -> Judgement:
        if not all(self.standing):  # every rule fell with one output, and the trials ended there
            return Judgement(self.standing, self.refuted, [{} for _ in self.standing])
        standing: list[list[Layout]] = []
        undecided: list[dict[Layout, str]] = []
        for k, layouts in enumerate(self.standing):
            reasons = {layout: self._why_undecided(k, layout, why_no_result) for layout in layouts}
            standing.append([layout for layout, why in reasons.items() if not why])
            undecided.append({layout: why for layout, why in reasons.items() if why})
        return Judgement(standing, self.refuted, undecided)

    def _why_undecided(self, k: int, layout: Layout, why_no_result: str) -> str:
        agreed, open = self.agreed[k, layout], self.open.get((k, layout), [])
        if len(open) > _MOST_UNDECIDED * (agreed + len(open)):
            return f"{len(open)} of {agreed + len(open)} trials were undecided: {open[0]}"
        return "" if agreed else f"no trial gave a result to compare: {why_no_result}"


# The calls pause after so many rows. Most false rules have fallen by then, and need no more.
_PAUSES = (1, 5)


class SourceTrials:
    """Enters in a tally what each row of a stack shows about one source."""

    def __init__(
        self, calls: LocalCalls, stack: Stack, source: Layouts, tally: Tally, first_order: int
    ) -> None:
        """`first_order` is the place of the stack's first trial among all the trials."""
        self._calls, self._stack, self._source = calls, stack, source
        self._tally, self._first_order = tally, first_order

    def run(self) -> None:
        tally, count = self._tally, len(self._stack.rows)
        for start, stop in itertools.pairwise([0, *_PAUSES, count]):
            rows = range(start, min(stop, count))
            if not rows or not all(tally.standing):
                return
            trials = list(map(self._stack.trial_data, rows))
            by_plan: dict[Hashable, LocalResults] = {}
            for k, layouts in enumerate(tally.standing):
                refutations = {}
                for layout in layouts:
                    plan = self._calls.plan(layout)
                    if plan not in by_plan:
                        by_plan[plan] = self._calls.results(trials, self._source, plan)
                    refutation = self._judge(start, by_plan[plan], k, layout)
                    if refutation:
                        refutations[layout] = refutation
                tally.refute(k, refutations)

    def _judge(
        self, start: int, results: LocalResults, k: int, layout: Layout
    ) -> Refutation | None:
        """Count the rows in which output `k` has this layout, up to the first in which it has not."""
        for at in self._rows_in_doubt(start, results, k, layout):
            trial_data = self._stack.trial_data(start + at)
            comparison = trial_data.compare(self._source, k, results.pieces(at, k), layout)
            if comparison.differs:
                return self._refutation(start + at, comparison)
            if comparison.agrees:
                self._tally.agreed[k, layout] += int(self._stack.informative[start + at])
            elif (
                comparison.kind != NON_FINITE
            ):  # data outside the op's domain say nothing either way
                self._tally.open.setdefault((k, layout), []).append(comparison.text)
        if results.failure is not None:
            return self._refutation(start + results.count, results.failure)
        return None

    def _rows_in_doubt(
        self, start: int, results: LocalResults, k: int, layout: Layout
    ) -> list[int]:
        """Count the rows that plainly agree, all at once. The others need their noise measured."""
        stack, rows = self._stack, slice(start, start + results.count)
        pieces = results.stacked(k) if results.count > 1 else None
        if pieces is None or stack.outputs is None:
            return list(range(results.count))
        want, dtype = stack.outputs[k][rows], stack.rows[0].outputs[k].dtype
        shapes = tuple([piece.shape[1:] for piece in pieces])
        if compare_shapes(shapes, want.shape[1:], layout, stack.mesh).differs:
            return [0]
        screened = screen_rows(pieces, layout, stack.mesh, want, dtype, has_partials(self._source))
        agreeing = screened.agrees & stack.informative[rows]
        self._tally.agreed[k, layout] += int(np.count_nonzero(agreeing))
        return list(screened.may_differ.nonzero()[0])

    def _refutation(self, row: int, comparison: Comparison) -> Refutation:
        if comparison.gaps is not None:  # as large as the output, and not worth keeping
            comparison = difference(comparison.kind, comparison.text)
        return Refutation(self._first_order + row, self._stack.rows[row].trial.name, comparison)


_FEW_ELEMENTS = 8  # in a tensor this small, one trial sees few orderings and signs
_STACKED_ELEMENTS = 2**16  # the most that the rows of one stack hold, inputs and outputs together
_MOST_MASKS = 3  # that get trials of their own; a call names its masks last
_FEWEST_ROWS = 4  # tensors that leave room for fewer are not worth stacking

# By source, the layouts of each output.
LayoutsToTest = Mapping[Layouts, Sequence[Sequence[Layout]]]


def trials_for(sample: Sample) -> list[Trial]:
    """Every trial that the sample's rules may be put to, in order."""
    few = min(tensor.numel() for tensor in sample.tensors) < _FEW_ELEMENTS
    plain = trials(THREE_ROUNDS if few else 2, few)
    found = list(plain)
    if any(op.namespace != "aten" for op in sample.traits.ops) or sample.program.reads_values:
        found += FROM_THE_SAMPLE
    for kept in _masks(sample):
        found += [with_own_inputs(trial, kept) for trial in plain if trial is not OWN_VALUES]
    if any(is_half(tensor.dtype) for tensor in sample.tensors):
        found += list(map(in_float32, found))
    return found


def _masks(sample: Sample) -> list[tuple[int, ...]]:
    """The inputs that may be masks held as numbers: each by itself, and all of them together."""
    if len(sample.tensors) < 2 or (sample.is_one_aten_call and sample.op.namespace == "aten"):
        return []
    masks = []
    for i, (tensor, role) in enumerate(zip(sample.tensors, sample.traits.roles, strict=True)):
        values = to_array(tensor)
        if role != "data" or values.dtype.kind not in "fiu":
            continue
        if np.isin(values, (0, 1)).all() or ((values == 0) | (values < MASK_FILL)).all():
            masks.append(i)
    alone: list[tuple[int, ...]] = [(i,) for i in masks[-_MOST_MASKS:]]
    return [*alone, tuple(masks)] if 1 < len(masks) < len(sample.tensors) else alone


class GroundTruth:
    """Ground truth for one sample on one mesh. DTensor has no say in it."""

    def __init__(
        self, sample: Sample, mesh: Mesh, seed: int, chosen: Sequence[Trial] | None = None
    ) -> None:
        """`chosen` takes the place of the usual trials."""
        self.sample, self.mesh, self._seed = sample, mesh, seed
        self.maker = TrialDataMaker(sample, mesh, seed)
        self.calls = LocalCalls(sample, mesh)
        self._chosen = chosen or trials_for(sample)
        self._stacks: dict[tuple[str, tuple[int, ...]], Stack] = {}  # by first trial and norms

    @functools.cached_property
    def has_float32_copy(self) -> bool:
        """Whether the sample is in half precision, and means the same in float32."""
        if not any(is_half(tensor.dtype) for tensor in self.sample.tensors):
            return False
        wide = self._stack([in_float32(OWN_VALUES)], ())
        return bool(wide.rows) and self._gives_the_same(wide.rows[0].outputs)

    def _gives_the_same(self, outputs: Tensors) -> bool:
        """Whether these outputs, of a wider version of the call, are the sample's but for rounding."""
        stack = self._stack([OWN_VALUES], ())
        if not stack.rows:
            return False
        for expected, output in zip(stack.trial_data(0).expected, outputs, strict=True):
            if output.shape != expected.tensor.shape:
                return False
            if compare_arrays(to_array(output.to(expected.dtype)), expected).differs:
                return False
        return True

    @functools.cached_property
    def _groups(self) -> list[list[Trial]]:
        """The trials, cut into those that share a stack."""
        sample = self.sample
        elements = sum(tensor.numel() for tensor in sample.tensors)
        elements += sum(math.prod(meta.shape) for meta in sample.traits.outputs)
        most = _STACKED_ELEMENTS // max(1, elements)
        groups: dict[Hashable, list[Trial]] = {}
        stacked = 0
        for trial in self._chosen:
            if trial.in_float32 and not self.has_float32_copy:
                continue
            if most < _FEWEST_ROWS:
                groups[trial.name] = [trial]
            else:
                groups.setdefault((trial.in_float32, stacked // most), []).append(trial)
                stacked += 1
        return list(groups.values())

    def _stack(self, group: Sequence[Trial], norms: tuple[int, ...], keep: bool = True) -> Stack:
        stack = self._stacks.get((group[0].name, norms)) or self.maker.stack(group, norms)
        if keep:
            self._stacks[group[0].name, norms] = stack
        return stack

    def trial_data(self, trial: str, source: Layouts) -> TrialData | Refused:
        """The data that the named trial uses for this source."""
        group = [trial_named(trial)]
        for candidate in self._groups:
            if any(each.name == trial for each in candidate):
                group = candidate
        return self._stack(group, norm_inputs(source)).trial_data_of(trial_named(trial))

    def why_no_pieces(self, source: Layouts) -> str:
        """Why no pieces can be made for this source, or ""."""
        for i, (role, layout) in enumerate(zip(self.sample.traits.roles, source, strict=True)):
            dtype = self.sample.tensors[i].dtype
            for placement in layout:
                # Beside a float, DTensor moves an integer or a mask to P(avg) too.
                if placement.op != "avg" and not dtype_allows(dtype, placement):
                    return f"input {i} has the dtype {dtype}, which has no pieces of {placement}"
            if role == "fixed" and any(placement.is_partial for placement in layout):
                return (
                    f"input {i} holds pivots, offsets or lengths; partial pieces of those are "
                    "outside the op's domain and can crash its kernel"
                )
        return ""

    def judge(
        self, candidates: LayoutsToTest, tick: Callable[[float], None] = lambda _: None
    ) -> dict[Layouts, Judgement]:
        """Put each source's candidates to every trial. `tick` hears of each share that is done."""
        judgements = {}
        by_norms: dict[tuple[int, ...], dict[Layouts, Tally]] = {}
        for source, outputs in candidates.items():
            why = self.why_no_pieces(source)
            if why:
                judgements[source] = Judgement(outputs, [{} for _ in outputs], [], why)
            else:
                by_norms.setdefault(norm_inputs(source), {})[source] = Tally(outputs)
        for norms, tallies in by_norms.items():
            why_no_result = "the output is always empty or NaN"
            first_order = 0
            for group in self._groups:
                alive = {source: tally for source, tally in tallies.items() if all(tally.standing)}
                if not alive:
                    break
                stack = self._stack(group, norms, keep=len(self._groups) <= 4)
                for source, tally in alive.items():
                    SourceTrials(self.calls, stack, source, tally, first_order).run()
                for refusal in stack.refusals.values():
                    why_no_result = refusal.why or why_no_result
                first_order += len(group)
                tick(1 / len(self._groups) / len(by_norms))
            for source, tally in tallies.items():
                judgements[source] = tally.judgement(why_no_result)
        judgements |= self._doubted_without_casts(judgements)
        return {source: judgements[source] for source in candidates}

    def _doubted_without_casts(
        self, judgements: Mapping[Layouts, Judgement]
    ) -> dict[Layouts, Judgement]:
        """A call that casts to half precision itself can hide a false rule from every trial. No
        run of DTensor could confirm what shows without the casts, so such a rule is undecided."""
        wide = without_half_precision(self.sample)
        standing = {
            s: j.valid_layouts
            for s, j in judgements.items()
            if all(j.valid_layouts) and not j.untested
        }
        if wide is None or not standing:
            return {}
        outputs = attempt(wide.run, wide.tensors)
        if isinstance(outputs, Refused) or not self._gives_the_same(outputs):
            return {}
        chosen = [trial for trial in self._chosen if not trial.in_float32]
        again = GroundTruth(wide, self.mesh, self._seed, chosen).judge(standing)
        why = "rounding in half precision hides that it is false without the call's own casts"
        return {
            source: judgements[source].undecided_where_refuted(again[source], why)
            for source in standing
        }

    def refute(self, trial_data: TrialData, source: Layouts, output: Layouts) -> Comparison | None:
        """How one rule fails on one trial's data, if it does."""
        if len(output) != len(trial_data.outputs):
            text = f"the call has {len(trial_data.outputs)} outputs, not {len(output)}"
            return difference("count", text)
        results = self.calls.results([trial_data], source, self.calls.plan(output[0]))
        if results.failure is not None:
            return results.failure
        comparisons = [
            trial_data.compare(source, k, results.pieces(0, k), layout)
            for k, layout in enumerate(output)
        ]
        differing = [comparison for comparison in comparisons if comparison.differs]
        return min(
            differing, key=lambda comparison: (comparison.kind, comparison.text), default=None
        )


def as_candidates(rules: Iterable[tuple[Layouts, Layouts]]) -> dict[Layouts, list[list[Layout]]]:
    """Rules, each a source and an output, in the form that `judge` takes."""
    outputs: dict[Layouts, list[Layouts]] = {}
    for source, output in rules:
        outputs.setdefault(source, []).append(output)
    return {
        source: [list(dict.fromkeys(column)) for column in zip(*each, strict=True)]
        for source, each in outputs.items()
    }
