"""Comparing what the ranks hold with what the unsplit call gives."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..placements.notation import Layout, Mesh, show_layout
from ..placements.pieces import Array, assemble, local_shapes, replica_pairs, to_array


class Failure(NamedTuple):
    kind: str  # raises, count, dtype, shape, placement, replicas or values
    text: str
    gap: float = math.inf  # the largest difference, for replicas and values


class Expected:
    """One output of the unsplit call."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype
        self.array = to_array(tensor)

    @functools.cached_property
    def scale(self) -> float:
        if self.array.dtype.kind not in "fc" or not self.array.size:
            return 0.0
        magnitudes = np.abs(self.array)
        largest = float(magnitudes.max())
        if math.isfinite(largest):
            return largest
        return float(magnitudes[np.isfinite(magnitudes)].max(initial=0))


def tolerance(eps: float) -> float:
    """Relative to an output's largest value. Larger differences are weighed in float64."""
    return min(4 * eps, 1 / 32) if eps > 1e-4 else 64 * eps


def differences(got: Array, want: Array) -> Array:
    """By element. Where the whole gives NaN or inf the op has left its domain, and pieces such
    as inf and -inf may add up to NaN instead."""
    if want.dtype.kind not in "fc":
        return np.where(got == want, 0.0, np.inf)
    excused = (
        (got == want) | (~np.isfinite(want) & np.isnan(got)) | (np.isnan(want) & np.isinf(got))
    )
    return np.where(excused, 0.0, np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf))


def gap_between(got: Array, want: Array) -> float:
    if got is want or not want.size:
        return 0.0
    if want.dtype.kind not in "fc":
        return 0.0 if (got == want).all() else math.inf
    gap = float(np.abs(got - want).max())
    return gap if math.isfinite(gap) else float(differences(got, want).max())


@functools.lru_cache(maxsize=8192)
def _misshapen(
    shapes: tuple[tuple[int, ...], ...], shape: tuple[int, ...], layout: Layout, mesh: Mesh
) -> Failure | None:
    wanted = local_shapes(shape, layout, mesh)
    if wanted == shapes:
        return None
    what = f"{show_layout(layout)} of shape {list(shape)}"
    if wanted is None:
        return Failure("shape", f"{what} shards a dim that is not there")
    rank = next(rank for rank, held in enumerate(shapes) if held != wanted[rank])
    return Failure(
        "shape",
        f"rank {rank} holds shape {list(shapes[rank])}, but {what} needs {list(wanted[rank])}",
    )


def compare(
    pieces: Sequence[Array], layout: Layout, mesh: Mesh, expected: Expected, relative: float
) -> Failure | None:
    want = expected.array
    if failure := _misshapen(tuple([piece.shape for piece in pieces]), want.shape, layout, mesh):
        return failure
    if want.dtype.kind == "c" and any(p.op in ("min", "max") for p in layout):
        return Failure(
            "placement", f"complex numbers have no order, as {show_layout(layout)} needs"
        )
    for a, b in replica_pairs(layout, mesh):
        if (gap := gap_between(pieces[b], pieces[a])) and gap > relative * expected.scale:
            return Failure("replicas", f"ranks {a} and {b} should be replicas but differ", gap)
    if (
        gap := gap_between(assemble(pieces, layout, mesh), want)
    ) and gap > relative * expected.scale:
        return Failure("values", "the ranks' results do not combine to the expected values", gap)
    return None
