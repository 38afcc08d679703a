"""Exact truth for a view, which never consults DTensor.

The input holds each element's own index. A rule is then true for all data exactly if the op, on
each rank's piece, gives that rank's piece of the output.
"""

import math

import numpy as np
import torch

from ...placements.at_hand import layouts_at_hand, pieces_of
from ...placements.notation import Layout, Mesh, R
from ...placements.pieces import Array, local_shapes
from .calls import ViewCall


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
        pairs = zip(
            pieces_of(self.input, source, mesh), pieces_of(self.output, output, mesh), strict=True
        )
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
