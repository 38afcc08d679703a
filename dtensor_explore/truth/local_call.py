"""The call that one rank makes on its pieces.

Mostly it is the sample's call. But an argument that describes the global tensor must describe
the rank's part: a size, the dims to squeeze, or an index into a sharded table. All of that
follows from the shapes and the candidate placements.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from ..calls.call import Program, TorchCall, name_of
from ..calls.copies import keep_strides
from ..calls.facts import facts_of, size_parameter, spells_shape, takes_a_shape
from ..calls.sample import Function, Sample, Tensors
from ..compare.arrays import Comparison, difference
from ..errors import ExploreError, Refused, attempt, describe
from ..placements.notation import Layout, Layouts, Mesh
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
from .trial_data import TrialData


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
            sample.program if sample.single else sample.function or sample.program
        )
        unchanged = self._plain
        self._plans: dict[Layout, Hashable] = {}
        self._resize = self._resizer() if sample.traits.ends_in_sizes else None
        if sample.single:
            stem = schemas.stem(sample.op)
            names = {parameter.name for parameter in schemas.parameters(sample.op)}
            if facts_of(sample.op).squeezes:
                self._plain = self._squeeze(stem)
            elif {"N", "C", "HxW"} <= names:
                self._plain = self._with_own_extents
        self.is_rewritten = self._plain is not unchanged  # even where there is no plan

    def plan(self, output: Layout) -> Hashable:
        """What the ranks must be told for this output: a mask, their sizes, or None for nothing.
        Candidate outputs with equal plans share their local calls."""
        if output not in self._plans:
            one_output = len(self._sample.traits.outputs) == 1
            self._plans[output] = self._new_plan(output) if one_output else None
        return self._plans[output]

    def _new_plan(self, output: Layout) -> Hashable:
        if any(placement.kind == "MaskP" for placement in output):
            return ("mask", tuple(k for k, p in enumerate(output) if p.kind == "MaskP"))
        if self._resize is None or not any(placement.is_shard for placement in output):
            return None
        shapes = local_shapes(self._sample.traits.outputs[0].shape, output, self._mesh)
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
            known[tuple(map(id, trials[0].tensors))] = [each.outputs for each in trials]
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
        if sample.single:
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
        found: torch.Tensor = tensors[ref.number]
        return found

    def _with_own_extents(self, tensors: Tensors) -> Any:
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


def strided_output(sample: Sample, indices: Array, source: Layout, mesh: Mesh) -> Layout | None:
    """The output layout with an `_S` that needs no data to move, unless a plain one does."""
    if not any(placement.is_shard for placement in source):
        return None
    first = next(
        layouts_needing_no_move(index_array(sample.tensors[0].shape), indices, source, mesh), None
    )
    return first if first and any(placement.kind == "_S" for placement in first) else None
