"""Where a view's elements go, read off a tensor that holds each element's own index."""

import torch

from ..calls.copies import keep_strides
from ..calls.facts import facts_of
from ..calls.sample import Sample
from ..errors import Refused, attempt
from ..placements.at_hand import layouts_at_hand, numbered
from ..placements.notation import Layout, Mesh
from ..placements.pieces import Array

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
    indices = torch.from_numpy(numbered(like.shape)).to(like.device, torch.float64)
    made = attempt(sample.run, [keep_strides(indices, like)])
    if isinstance(made, Refused) or not made[0].numel():
        return None
    return made[0].detach().cpu().numpy().astype(int)


def strided_output(sample: Sample, indices: Array, source: Layout, mesh: Mesh) -> Layout | None:
    """The output layout with an `_S` that needs no data to move, unless a plain one does."""
    if not any(placement.is_shard for placement in source):
        return None
    first = next(layouts_at_hand(numbered(sample.tensors[0].shape), indices, source, mesh), None)
    return first if first and any(placement.kind == "_S" for placement in first) else None
