"""Where a chain of ops moves its inputs, also when it moves only a view of one.

`F.linear` transposes its weight and a batched `matmul` reshapes both inputs, before the call that
makes DTensor redistribute anything. Such a move is told in the dims of the input itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..calls.call import Call
from ..calls.facts import facts_of
from ..placements.at_hand import numbered
from ..placements.notation import Layout, Layouts, Placement, R, shard
from ..placements.pieces import Shape
from ..ranks.rank_report import RankReport
from ..torchapi.trees import tensors_in

_COPIES = (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)


class _View(NamedTuple):
    """A tensor that holds the elements of one input, perhaps in another arrangement."""

    input: int
    calls: tuple[tuple[Call, int], ...]  # those that lead to it, each with its output's position


def targets_of(report: RankReport) -> Layouts:
    """For each input, the layout that the last redistribution of it, or of a view of it, gives."""
    targets = list(report.target)
    views = {number: _View(i, ()) for i, number in enumerate(report.input_numbers)}
    for step in report.steps:
        if step.backward or step.call is None:
            continue
        for number, held, target in zip(step.given, step.inputs, step.target, strict=True):
            if number in views and target != held.layout:
                view = views[number]
                targets[view.input] = _in_own_dims(target, view, report.inputs[view.input].shape)
        if len(step.given) != 1 or step.given[0] not in views:
            continue
        view, facts = views[step.given[0]], facts_of(step.call.op)
        for k, number in enumerate(step.made):
            if step.call.op in _COPIES:
                views[number] = view
            elif facts.rearranges and step.inputs[0].dtype == (step.outputs or ())[k].dtype:
                views[number] = _View(view.input, (*view.calls, (step.call, k)))
    return tuple(targets)


def _in_own_dims(layout: Layout, view: _View, shape: Shape) -> Layout:
    if not view.calls or not any(placement.is_shard for placement in layout):
        return layout
    indices = torch.from_numpy(numbered(shape))
    for call, k in view.calls:
        indices = tensors_in(call([indices.clone(memory_format=torch.contiguous_format)]))[k]
    return tuple(_own_shard(p, indices, shape) if p.is_shard else p for p in layout)


def _own_shard(placement: Placement, indices: torch.Tensor, shape: Sequence[int]) -> Placement:
    """A shard of merged dims is named by the outermost, and one of a broadcast dim cuts nothing."""
    if not indices.numel() or not shape:
        return R
    line = indices.movedim(placement.dim, -1)[(0,) * (indices.ndim - 1)].abs().numpy()
    for dim, along in enumerate(np.unravel_index(line, shape)):
        distinct = np.unique(along)
        if len(distinct) > 1:
            # The inner part of a split dim covers only one of several blocks.
            span = len(distinct) * int(distinct[1] - distinct[0])
            blocks = int(placement.factor) * (shape[dim] // span if shape[dim] % span == 0 else 1)
            return shard(dim) if blocks == 1 else Placement("_S", dim, factor=blocks)
    return R
