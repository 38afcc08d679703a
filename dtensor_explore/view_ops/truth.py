"""Exact truth for a view, which never consults DTensor.

The input holds each element's own index. A rule is then true for all data exactly if the op, on
each rank's piece, gives that rank's piece of the output.
"""

from collections.abc import Iterator

import numpy as np
import torch

from ..placements.at_hand import layouts_at_hand, numbered
from ..placements.notation import Layout, Mesh, R
from ..placements.pieces import Array, split
from .calls import ViewCall
from .cases import dim_groups


class ViewTruth:
    """Which rules are true of one call."""

    def __init__(self, call: ViewCall) -> None:
        self._call = call
        self.input = numbered(call.shape)
        self.output = call.apply(torch.from_numpy(self.input)).numpy()
        self.groups = dim_groups(self.input, self.output)

    def _local_results(
        self, source: Layout, output: Layout, mesh: Mesh
    ) -> Iterator[tuple[Array, Array]]:
        """For each rank, what the op makes of its piece, and its piece of the output."""
        call = self._call
        wanted = split(self.output, output, mesh)
        for piece, own in zip(split(self.input, source, mesh), wanted, strict=True):
            if call.size_argument is not None:  # a rank is told the sizes of its own piece
                first = call.args[0] if call.size_argument else 0  # unflatten names only some
                sizes = own.shape[first : first + len(call.args[-1])]
                call = call._replace(args=(*call.args[:-1], sizes))
            yield call.apply(torch.from_numpy(piece)).numpy(), own

    def holds(self, source: Layout, output: Layout, mesh: Mesh, shapes_too: bool = False) -> bool:
        """Whether each rank gets the right indices, in order.

        Their shape may still be off: `squeeze()` on a piece also drops a dim that has size 1 only
        there. DTensor can mend that without a move, and a run shows whether it does.
        """
        for layout, array in ((source, self.input), (output, self.output)):
            if not all(p == R or (p.is_shard and 0 <= p.dim < array.ndim) for p in layout):
                return False
        try:
            return all(
                np.array_equal(got, want) if shapes_too else np.array_equal(got.flat, want.flat)
                for got, want in self._local_results(source, output, mesh)
            )
        except RuntimeError:  # the sizes do not suit a piece
            return False

    def output_without_a_move(self, source: Layout, mesh: Mesh) -> Layout | None:
        """An output layout that is right as the ranks' pieces stand, a plain one if possible."""
        for output in layouts_at_hand(self.input, self.output, source, mesh):
            if self.holds(source, output, mesh, shapes_too=True):
                return output
        return None
