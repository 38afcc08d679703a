"""For a view op, in words: where each output dim comes from, and whether a shard can pass."""

import math
from collections.abc import Sequence

import numpy as np

from ..engine.case_replay import CaseReplay
from ..engine.exhibits import ViewMap, view_map
from ..placements.notation import Layout, Placement, show_layout

Origins = list[list[int]]  # for each output dim, the input dims that change along it


def describe_view(replay: CaseReplay) -> str:
    """Empty for a call that is no view."""
    view = view_map(replay)
    if view is None:
        return ""
    shape, source = tuple(replay.sample.tensors[0].shape), replay.source[0]
    coordinates = np.unravel_index(view.indices, shape) if shape else ()
    origins = [
        [dim for dim, along in enumerate(coordinates) if np.ptp(along, axis=k).any()]
        for k in range(view.indices.ndim)
    ]
    lines = []
    for k, size in enumerate(view.indices.shape):
        lines.append(f"output dim {k} (size {size}) {_origin(size, origins[k], shape)}.")
    for dim, size in enumerate(shape):
        if not any(dim in dims for dims in origins):
            fate = "adds nothing to any output dim" if size == 1 else "is cut down to one index"
            lines.append(f"input dim {dim} (size {size}) {fate}.")
    if any(p.is_shard and ranks > 1 for p, ranks in zip(source, replay.mesh, strict=True)):
        lines.append(_whether_it_passes(view, source, shape, origins))
    which = "the first output" if len(replay.sample.traits.outputs) > 1 else "this view"
    return "\n  ".join([f"In {which}, {list(shape)} becomes {list(view.indices.shape)}:", *lines])


def _listed(dims: list[int]) -> str:
    return f"dim {dims[0]}" if len(dims) == 1 else f"dims {' and '.join(map(str, dims))}"


def _origin(size: int, dims: list[int], shape: Sequence[int]) -> str:
    if not dims:
        return "has one element" if size == 1 else "repeats the same elements"
    part = "part of " if size < math.prod(shape[dim] for dim in dims) else ""
    return f"comes from {part}input {_listed(dims)}"


def _whether_it_passes(
    view: ViewMap, source: Layout, shape: Sequence[int], origins: Origins
) -> str:
    if not view.passing:
        return f"{show_layout(source)} cannot pass: {_obstacle(view, source, shape, origins)}."
    output = view.passing[0]
    how = ", and within that ".join(_slices(p) for p in output if p.is_shard)
    why = f": each rank's elements are {how}" if how else ""
    return f"{show_layout(source)} can pass, as {show_layout(output)}{why}."


def _slices(output: Placement) -> str:
    if output.kind == "S":
        return f"whole slices of output dim {output.dim}"
    return f"a slice of each of {int(output.factor)} blocks of output dim {output.dim}"


def _obstacle(view: ViewMap, source: Layout, shape: Sequence[int], origins: Origins) -> str:
    sharded = [p.dim for p in source if p.is_shard]
    for dim in sharded:
        if shape[dim] == 1:
            return f"dim {dim} has one element, so one rank holds everything and the others nothing"
    if view.at_hand:
        return "each rank holds the elements that it needs, but the op on its piece gives others"
    for dim in sharded:
        if not any(dim in dims for dims in origins):
            return f"the output keeps one index of dim {dim}, which only one rank holds"
    fed = [k for k, dims in enumerate(origins) if set(sharded) & set(dims)]
    return f"no cut of output {_listed(fed)} gives each rank just the elements that it holds"
