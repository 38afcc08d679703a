"""Exact truth for a view, which never consults DTensor.

The input holds each element's own index. A rule is then true for all data exactly if the op, on
each rank's piece, gives that rank's piece of the output.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ...placements.notation import Layout, Mesh, Placement, R, shard
from ...placements.pieces import Array, local_shapes, shard_indices
from .calls import ViewCall


def _cut(pieces: Sequence[Array], placement: Placement, ranks: int) -> list[Array]:
    """The pieces after one more mesh dim."""
    if placement == R:
        return [piece for piece in pieces for _ in range(ranks)]
    return [
        piece.take(indices, placement.dim)
        for piece in pieces
        for indices in shard_indices(piece.shape[placement.dim], placement, ranks)
    ]


def _pieces(whole: Array, layout: Layout, mesh: Mesh) -> list[Array]:
    pieces = [whole]
    for placement, ranks in zip(layout, mesh, strict=True):
        pieces = _cut(pieces, placement, ranks)
    return pieces


def _shards_of(pieces: Sequence[Array]) -> Iterator[Placement]:
    """Each way to shard these pieces, the plain ones first."""
    dims = range(pieces[0].ndim)
    yield from map(shard, dims)
    for dim in dims:
        sizes = {piece.shape[dim] for piece in pieces}
        # Blocks of one element are left out: they would all go to the first rank.
        for blocks in range(2, max(sizes) // 2 + 1):
            if any(size % blocks == 0 for size in sizes):
                yield Placement("_S", dim, factor=blocks)


def layouts_at_hand(
    held: Sequence[Array], wanted: Sequence[Array], source: Layout, mesh: Mesh
) -> Iterator[Layout]:
    """The output layouts that ask of each rank only elements that it holds.

    `held` and `wanted` are the indices in the input and in the output, cut by earlier mesh dims.
    """
    if not source:
        yield ()
        return
    held = _cut(held, source[0], mesh[0])
    owned = [set(piece.ravel().tolist()) for piece in held]
    for placement in [R] if source[0] == R or mesh[0] == 1 else _shards_of(wanted):
        parts = _cut(wanted, placement, mesh[0])
        if all(own.issuperset(part.flat) for own, part in zip(owned, parts, strict=True)):
            for rest in layouts_at_hand(held, parts, source[1:], mesh[1:]):
                yield (placement, *rest)


class ViewTruth:
    """Which rules are true of one call."""

    def __init__(self, call: ViewCall) -> None:
        self._call = call
        self.input = np.arange(math.prod(call.shape)).reshape(call.shape)
        self.output = call.apply(torch.from_numpy(self.input)).numpy()

    def holds(self, source: Layout, output: Layout, mesh: Mesh) -> bool:
        if not all(p == R or p.is_shard for p in (*source, *output)):
            return False
        shapes = (
            local_shapes(self.input.shape, source, mesh),
            local_shapes(self.output.shape, output, mesh),
        )
        if None in shapes:  # it shards a dim that is not there
            return False
        pairs = zip(_pieces(self.input, source, mesh), _pieces(self.output, output, mesh), strict=True)
        return all(self._gives(piece, wanted) for piece, wanted in pairs)

    def _gives(self, piece: Array, wanted: Array) -> bool:
        """Whether the op makes `wanted` of this piece, once it is told the local sizes."""
        call = self._call
        if call.size_argument is not None:
            first = call.args[0] if call.size_argument else 0  # unflatten names only some sizes
            sizes = wanted.shape[first : first + len(call.args[-1])]
            call = call._replace(args=(*call.args[:-1], sizes))
        try:
            made = call.apply(torch.from_numpy(piece))
        except RuntimeError:  # the sizes do not suit this piece
            return False
        return np.array_equal(made.numpy(), wanted)

    def output_without_a_move(self, source: Layout, mesh: Mesh) -> Layout | None:
        """An output layout that is right as the ranks' pieces stand, a plain one if possible."""
        for output in layouts_at_hand([self.input], [self.output], source, mesh):
            if self.holds(source, output, mesh):
                return output
        return None
