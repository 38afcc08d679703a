"""Splitting an array into the pieces that ranks hold, and putting them together.

Ranks are numbered row by row over the mesh. Arithmetic is in NumPy at full width, which is
quick on small arrays and adds no rounding of its own.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .notation import Layout, Mesh, Placement, R, shard

Array = np.ndarray[Any, Any]
Shape = tuple[int, ...]
Divide = Callable[[Array, Placement, int], list[Array]]

_COMBINE: dict[str, Any] = {
    "sum": np.add,
    "avg": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "product": np.multiply,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def wide_dtype(dtype: torch.dtype, least: torch.dtype = torch.float64) -> torch.dtype:
    """The dtype with at least the precision of `least`. Integers and booleans stay as they are."""
    if dtype.is_complex:
        return dtype if dtype.itemsize > 2 * least.itemsize else least.to_complex()
    return least if dtype.is_floating_point and dtype.itemsize < least.itemsize else dtype


def to_array(tensor: torch.Tensor) -> Array:
    """Its values, with floats at full width."""
    if tensor.dtype == torch.float32:  # the usual case, for which NumPy's cast is quicker
        return tensor.numpy(force=True).astype(np.float64)
    return tensor.to(wide_dtype(tensor.dtype)).numpy(force=True)


def to_tensor(array: Array, like: torch.Tensor) -> torch.Tensor:
    """A new contiguous tensor with the dtype and device of `like`."""
    if not array.size:  # NumPy would lend it strides of zero
        return torch.empty(array.shape, dtype=like.dtype, device=like.device)
    if like.dtype == torch.float32 and like.is_cpu:
        return torch.from_numpy(np.array(array, np.float32, order="C"))
    exact = torch.from_numpy(np.array(array, order="C"))
    made = exact.to(like.dtype)
    if like.dtype == torch.bfloat16 and exact.isnan().any():
        nan = exact.isnan()
        # This cast gives a NaN either sign, by its position, and signbit would see that.
        made.view(torch.int16)[nan] = torch.where(exact.signbit(), -0x40, 0x7FC0)[nan].short()
    return made.to(like.device)


def _chunks(items: Sequence[int], count: int) -> list[Sequence[int]]:
    step = -(-len(items) // count)
    return [items[i * step : (i + 1) * step] for i in range(count)]


@functools.lru_cache(maxsize=1024)
def shard_indices(size: int, placement: Placement, count: int) -> tuple[Array, ...]:
    """The indices that each rank holds: as torch.chunk, with empty shards at the tail."""
    blocks = [_chunks(block, count) for block in _chunks(range(size), int(placement.factor))]
    return tuple(
        np.array([i for block in blocks for i in block[rank]], dtype=np.int64)
        for rank in range(count)
    )


def coordinates(mesh: Mesh) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, mesh)))


def held_indices(size: int, dim: int, layout: Layout, mesh: Mesh, rank: int) -> Array:
    """The global indices along one dim that a rank holds."""
    held = np.arange(size)
    for placement, count, at in zip(layout, mesh, np.unravel_index(rank, mesh), strict=True):
        if placement.is_shard and placement.dim == dim:
            held = held[shard_indices(len(held), placement, count)[at]]
    return held


@functools.lru_cache(maxsize=8192)
def local_shapes(shape: Shape, layout: Layout, mesh: Mesh) -> tuple[Shape, ...] | None:
    """The shape that each rank holds, or None if the layout shards a dim that is not there."""
    shapes = [tuple(shape)]
    for placement, count in zip(layout, mesh, strict=True):
        dim = placement.dim
        if not placement.is_shard:
            shapes = [held for held in shapes for _ in range(count)]
        elif 0 <= dim < len(shape):
            shapes = [
                (*held[:dim], len(indices), *held[dim + 1 :])
                for held in shapes
                for indices in shard_indices(held[dim], placement, count)
            ]
        else:
            return None
    return tuple(shapes)


@functools.lru_cache(maxsize=4096)
def stacked_layout(layout: Layout) -> Layout:
    """The same layout, for tensors that are stacked on a new dim 0."""
    return tuple(p._replace(dim=p.dim + 1) if p.is_shard else p for p in layout)


def split(array: Array, layout: Layout, mesh: Mesh, divide: Divide | None = None) -> list[Array]:
    """Each rank's piece. `divide` makes the pieces of a partial; replicas are one object."""

    def parts(piece: Array, placement: Placement, count: int) -> list[Array]:
        if placement.is_shard:
            held = shard_indices(piece.shape[placement.dim], placement, count)
            return [piece.take(indices, placement.dim) for indices in held]
        if placement.kind in ("R", "MaskP") or count == 1:
            return [piece] * count  # an index is masked only once it meets its table
        assert divide is not None
        return divide(piece, placement, count)

    pieces = parts(array, layout[0], mesh[0])
    for placement, count in zip(layout[1:], mesh[1:], strict=True):
        distinct = {id(piece): piece for piece in pieces}
        divided = {key: parts(piece, placement, count) for key, piece in distinct.items()}
        pieces = [part for piece in pieces for part in divided[id(piece)]]
    return pieces


def combine(parts: Sequence[Array], placement: Placement) -> Array:
    """The whole, from the parts along one mesh dim."""
    if placement.kind == "R":
        return parts[0]
    if placement.is_shard:
        joined = np.concatenate(parts, placement.dim)
        if placement.kind == "S":
            return joined
        order = shard_indices(joined.shape[placement.dim], placement, len(parts))
        return joined.take(np.argsort(np.concatenate(order)), placement.dim)
    if placement.kind == "_NormP":
        powers = [np.power(part, placement.factor) for part in parts]
        return np.asarray(np.power(functools.reduce(np.add, powers), 1 / placement.factor))
    total = functools.reduce(_COMBINE[placement.op], parts)
    if placement.op != "avg":
        return np.asarray(total)
    if np.isinf(total).any():  # the sum may overflow where the mean does not
        return np.where(
            np.isinf(total), sum(part / len(parts) for part in parts), total / len(parts)
        )
    return np.asarray(total / len(parts))


def assemble(
    pieces: Sequence[Array],
    layout: Layout,
    mesh: Mesh,
    combine: Callable[[Sequence[Array], Placement], Array] = combine,
) -> Array:
    """The inverse of `split`, for pieces whose shapes are the layout's `local_shapes`."""
    for placement, count in zip(reversed(layout), reversed(mesh), strict=True):
        pieces = [combine(pieces[i : i + count], placement) for i in range(0, len(pieces), count)]
    return pieces[0]


@functools.lru_cache(maxsize=1024)
def replica_pairs(layout: Layout, mesh: Mesh) -> tuple[tuple[int, int], ...]:
    """Pairs of ranks that must hold the same values."""
    first: dict[tuple[int, ...], int] = {}
    pairs = []
    for rank, coordinate in enumerate(coordinates(mesh)):
        key = tuple(at for at, p in zip(coordinate, layout, strict=True) if p.kind != "R")
        if first.setdefault(key, rank) != rank:
            pairs.append((first[key], rank))
    return tuple(pairs)


def _cut(pieces: Sequence[Array], placement: Placement, ranks: int) -> list[Array]:
    """The pieces after one more mesh dim."""
    if placement == R:
        return [piece for piece in pieces for _ in range(ranks)]
    return [
        piece.take(indices, placement.dim)
        for piece in pieces
        for indices in shard_indices(piece.shape[placement.dim], placement, ranks)
    ]


def index_array(shape: Sequence[int]) -> Array:
    """An array in which each element is its own flat index."""
    return np.arange(math.prod(shape)).reshape(tuple(shape))


def _shards_to_try(pieces: Sequence[Array], owned: Array, shape: Shape) -> Iterator[Placement]:
    """The ways to shard these pieces of an output that may suit, the plain ones first.

    `owned` says for each piece which indices the first of its ranks holds. Under `_S` that rank
    has one run of elements in each block, so the runs along a dim give the number of blocks.
    """
    yield from map(shard, range(len(shape)))
    for dim, size in enumerate(shape):
        counts = set()
        for piece, own in zip(pieces, owned, strict=True):
            if piece.size:
                line = own[np.moveaxis(piece, dim, -1)[(0,) * (piece.ndim - 1)]]
                runs = int(line[0]) + np.count_nonzero(line[1:] & ~line[:-1])
                counts |= {int(runs), len(line)}
        # A block for each element is left out: it would put the whole tensor on the first rank.
        for blocks in sorted(count for count in counts if 2 <= count <= size // 2):
            yield Placement("_S", dim, factor=blocks)


def layouts_needing_no_move(
    indices_in: Array, indices_out: Array, source: Layout, mesh: Mesh
) -> Iterator[Layout]:
    """The output layouts that ask of each rank only elements that it holds, plain ones first.

    The arrays are the input and the output, with the input's flat indices as their values.
    """

    def extend(layout: Layout, held: list[Array], wanted: list[Array]) -> Iterator[Layout]:
        if len(layout) == len(mesh):
            yield layout
            return
        given, ranks = source[len(layout)], mesh[len(layout)]
        if not given.is_shard or ranks == 1:
            yield from extend((*layout, R if given.is_shard else given), held, wanted)
            return
        held = _cut(held, given, ranks)
        owned = np.zeros((len(held), indices_in.size), dtype=bool)
        for own, piece in zip(owned, held, strict=True):
            own[piece] = True
        for placement in _shards_to_try(wanted, owned[::ranks], indices_out.shape):
            parts = _cut(wanted, placement, ranks)
            if all(own[part].all() for own, part in zip(owned, parts, strict=True)):
                yield from extend((*layout, placement), held, parts)

    return extend((), [indices_in], [indices_out])
