"""Exact truth for a view, which never consults DTensor.

The input holds each element's own index. A rule is then true for all data exactly if the op, on
each rank's piece, gives that rank's piece of the output.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ...placements.notation import Layout, Mesh, Placement, R, shard
from ...placements.pieces import Array, Shape, local_shapes, shard_indices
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


def _shards_of(pieces: Sequence[Array], shape: Shape) -> Iterator[Placement]:
    """Each way to shard these pieces of a tensor of this shape, the plain ones first."""
    yield from map(shard, range(len(shape)))
    for dim, size in enumerate(shape):
        # A block for each element is left out: it would put the whole tensor on the first rank.
        for blocks in range(2, size // 2 + 1):
            if any(piece.shape[dim] % blocks == 0 for piece in pieces):
                yield Placement("_S", dim, factor=blocks)


def layouts_at_hand(
    indices_in: Array, indices_out: Array, source: Layout, mesh: Mesh
) -> Iterator[Layout]:
    """The output layouts that ask of each rank only elements that it holds."""

    def extend(layout: Layout, held: list[Array], wanted: list[Array]) -> Iterator[Layout]:
        if len(layout) == len(mesh):
            yield layout
            return
        given, ranks = source[len(layout)], mesh[len(layout)]
        if not given.is_shard or ranks == 1:
            yield from extend((*layout, R if given.is_shard else given), held, wanted)
            return
        held = _cut(held, given, ranks)
        owned = [set(piece.ravel().tolist()) for piece in held]
        for placement in _shards_of(wanted, indices_out.shape):
            parts = _cut(wanted, placement, ranks)
            if all(own.issuperset(part.flat) for own, part in zip(owned, parts, strict=True)):
                yield from extend((*layout, placement), held, parts)

    return extend((), [indices_in], [indices_out])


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
        for output in layouts_at_hand(self.input, self.output, source, mesh):
            if self.holds(source, output, mesh):
                return output
        return None
