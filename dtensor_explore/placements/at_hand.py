"""Which layouts of a view's output need no data to move, found from each element's index."""

from collections.abc import Iterator, Sequence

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


def pieces_of(whole: Array, layout: Layout, mesh: Mesh) -> list[Array]:
    """Each rank's piece, for a layout without partials."""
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
        owned = [set(piece.ravel().tolist()) for piece in held]
        for placement in _shards_of(wanted, indices_out.shape):
            parts = _cut(wanted, placement, ranks)
            if all(own.issuperset(part.flat) for own, part in zip(owned, parts, strict=True)):
                yield from extend((*layout, placement), held, parts)

    return extend((), [indices_in], [indices_out])
