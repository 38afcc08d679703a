"""For a view op: which input dims each output dim comes from, and which shards can pass.

Both are read off a tensor that holds each element's position, not off DTensor's tables.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from ..capture.copies import keep_strides
from ..capture.sample import Sample
from ..errors import Refused, attempt
from ..ops.evidence import Evidence
from ..placements.at_hand import layouts_at_hand
from ..placements.notation import Layout, Placement, show_layout
from ..placements.pieces import Array
from ..torchapi import schemas


def _is_view(op: schemas.Overload) -> bool:
    plain = schemas.find_operator(
        "aten." + schemas.stem(op).removesuffix("_copy").strip("_").removeprefix("unsafe_")
    )
    return plain is not None and any(map(schemas.is_view, schemas.overloads_of(plain)))


def _positions(sample: Sample) -> Array | None:
    """For each element of the output, the flat position in the input that it comes from."""
    ops = [op for op in sample.traits.ops if op is not torch.ops.aten.clone.default]
    if len(sample.tensors) != 1 or not ops or not all(map(_is_view, ops)):
        return None
    like = sample.tensors[0]
    if any(meta.dtype != like.dtype for meta in sample.traits.outputs) or like.numel() > 2**16:
        return None
    numbered = torch.arange(like.numel(), dtype=torch.float64, device=like.device).view(like.shape)
    made = attempt(sample.run, [keep_strides(numbered, like)])
    return None if isinstance(made, Refused) else made[0].detach().cpu().numpy().astype(int)


def _listed(dims: list[int]) -> str:
    return f"dim {dims[0]}" if len(dims) == 1 else f"dims {' and '.join(map(str, dims))}"


def _how(output: Placement) -> str:
    if output.kind == "S":
        return f"whole slices of output dim {output.dim}"
    return f"a slice of each of {int(output.factor)} blocks of output dim {output.dim}"


def _obstacle(layout: Layout, shape: Sequence[int], sources: list[list[int]]) -> str:
    cut = [p.dim for p in layout if p.is_shard]
    for d in cut:
        if shape[d] == 1:
            return f"dim {d} has one element, so one rank holds everything and the others nothing"
        if not any(d in dims for dims in sources):
            return f"the output keeps one index of dim {d}, which only one rank holds"
    fed = [k for k, dims in enumerate(sources) if set(cut) & set(dims)]
    return f"no cut of output {_listed(fed)} gives each rank just the elements that it holds"


def _fate(evidence: Evidence, positions: Array, sources: list[list[int]]) -> str:
    """The positions only propose an output layout: the op on the pieces must bear it out."""
    layout, shape, row = evidence.source[0], evidence.sample.tensors[0].shape, evidence.row
    if row.valid:
        proposed = passing = [row.output[0]]
    else:
        numbered = np.arange(shape.numel()).reshape(shape)
        found = layouts_at_hand(numbered, positions, layout, evidence.mesh)
        proposed = list(itertools.islice(found, 8))
        passing = [
            output
            for output in proposed
            if not evidence.truth.refute(
                evidence.draw, evidence.source, (output,) * len(row.output)
            )
        ]
    if passing:
        how = ", and within that ".join(_how(p) for p in passing[0] if p.is_shard)
        why = f": each rank's elements are {how}" if how else ""
        return f"{show_layout(layout)} can pass, as {show_layout(passing[0])}{why}."
    why = _obstacle(layout, shape, sources)
    if proposed and all(shape[p.dim] > 1 for p in layout if p.is_shard):
        why = "the op counts along the whole dim, so from a piece it takes other elements"
    return f"{show_layout(layout)} cannot pass: {why}."


def describe_view(evidence: Evidence) -> str:
    """Empty for a call that is no view."""
    sample = evidence.sample
    if (positions := _positions(sample)) is None or not positions.size:
        return ""
    shape = tuple(sample.tensors[0].shape)
    at = list(np.unravel_index(positions, shape)) if shape else []
    sources = [
        [d for d, along in enumerate(at) if np.ptp(along, axis=k).any()]
        for k in range(positions.ndim)
    ]
    lines = []
    for k, (dims, size) in enumerate(zip(sources, positions.shape, strict=True)):
        if not dims:
            origin = "has one element" if size == 1 else "repeats the same elements"
        else:
            part = "part of " if size < math.prod(shape[d] for d in dims) else ""
            origin = f"comes from {part}input {_listed(dims)}"
        lines.append(f"output dim {k} (size {size}) {origin}.")
    lines += [
        f"input dim {d} (size {size}) "
        + ("adds nothing to any output dim." if size == 1 else "is cut down to one index.")
        for d, size in enumerate(shape)
        if not any(d in dims for dims in sources)
    ]
    if any(p.is_shard and n > 1 for p, n in zip(evidence.source[0], evidence.mesh, strict=True)):
        lines.append(_fate(evidence, positions, sources))
    which = "the first output" if len(sample.traits.outputs) > 1 else "this view"
    return "\n  ".join([f"In {which}, {list(shape)} becomes {list(positions.shape)}:", *lines])
