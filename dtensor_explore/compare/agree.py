"""The one comparison of what the ranks hold with what the unsplit call gives."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..placements.notation import Layout, Mesh, show_layout
from ..placements.pieces import Array, assemble, local_shapes, replica_pairs, to_array


class Failure(NamedTuple):
    kind: str  # raises, count, dtype, shape, placement, replicas or values
    text: str
    # For replicas and values: by element, each difference that is past the tolerance, else zero.
    gaps: Array | None = None
    pair: tuple[int, int] | None = None  # the ranks that should be replicas

    @property
    def gap(self) -> float:
        return math.inf if self.gaps is None else float(self.gaps.max())


class Expected:
    """One output of the unsplit call."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype
        self.array = to_array(tensor)

    @functools.cached_property
    def scale(self) -> float:
        return largest(self.array)


def largest(array: Array) -> float:
    """The largest finite magnitude of inexact values."""
    if array.dtype.kind not in "fc" or not array.size:
        return 0.0
    magnitudes = np.abs(array)
    if math.isfinite(found := float(magnitudes.max())):
        return found
    return float(magnitudes[np.isfinite(magnitudes)].max(initial=0))


def bulk(arrays: Iterable[Array]) -> float:
    """The largest magnitude, leaving aside values such as a mask's that dwarf the others."""
    sizes = np.concatenate(
        [np.zeros(0), *(np.abs(a).ravel() for a in arrays if a.dtype.kind in "fc")]
    )
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not sizes.size:
        return 0.0
    usual = np.partition(sizes, sizes.size // 2)[(sizes.size - 1) // 2]
    return float(sizes[sizes / 2**14 <= usual].max())


def tolerance(eps: float) -> float:
    """Relative to each element. A larger difference is weighed in another precision."""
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


def largest_gap(got: Array, want: Array) -> float:
    if want.dtype.kind in "fc" and math.isfinite(gap := float(np.abs(got - want).max(initial=0))):
        return gap
    return float(differences(got, want).max(initial=0))


def beyond(
    got: Array, want: Array, relative: float, slack: Callable[[], Any] = int
) -> Array | None:
    """By element, each difference past the tolerance, else zero; None if there is none."""
    if got is want or got.tobytes() == want.tobytes():
        return None
    if want.dtype.kind not in "fc":
        return None if (got == want).all() else differences(got, want)
    gaps, allowed = np.abs(got - want), relative * np.abs(want)
    if not math.isfinite(gaps.max()):
        gaps, allowed = differences(got, want), np.where(np.isfinite(want), allowed, 0)
    if not (gaps > allowed).any():
        return None
    over = gaps > allowed + slack()
    return np.where(over, gaps, 0) if over.any() else None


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


def agree(
    pieces: Sequence[Array],
    layout: Layout,
    mesh: Mesh,
    want: Array,
    relative: float,
    noise: float = 0,
) -> Failure | None:
    """How the pieces fail to amount to `want`, if they do. Each element stands on its own.
    `noise` is a further difference to allow, where the rounding error has been measured."""
    if failure := _misshapen(tuple([piece.shape for piece in pieces]), want.shape, layout, mesh):
        return failure
    if want.dtype.kind == "c" and any(p.op in ("min", "max") for p in layout):
        return Failure(
            "placement", f"complex numbers have no order, as {show_layout(layout)} needs"
        )
    for a, b in replica_pairs(layout, mesh):
        if (gaps := beyond(pieces[b], pieces[a], relative, lambda: noise)) is not None:
            text = f"ranks {a} and {b} should be replicas but differ"
            return Failure("replicas", text, gaps, (a, b))

    def cancelled() -> Any:
        """Each piece of a sum was rounded at its own size."""
        if not any(p.op in ("sum", "avg") for p in layout):
            return noise
        sizes = assemble([np.abs(piece) for piece in pieces], layout, mesh)
        return np.where(np.isfinite(sizes), sizes, 0) * (relative / 16) + noise

    if (gaps := beyond(assemble(pieces, layout, mesh), want, relative, cancelled)) is not None:
        return Failure("values", "the ranks' results do not combine to the expected values", gaps)
    return None
