"""Which layouts of a view's output need no data to move, found from each element's index."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from .notation import Layout, Mesh, Placement, R, shard
from .pieces import Array, Shape, shard_indices


def _cut(pieces: Sequence[Array], placement: Placement, ranks: int) -> list[Array]:
    """The pieces after one more mesh dim."""
    if placement == R:
        return [piece for piece in pieces for _ in range(ranks)]
    return [
        piece.take(indices, placement.dim)
        for piece in pieces
        for indices in shard_indices(piece.shape[placement.dim], placement, ranks)
    ]


def numbered(shape: Sequence[int]) -> Array:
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


def layouts_at_hand(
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
