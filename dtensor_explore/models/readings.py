"""Reading the ranks' pieces as one tensor, where no placement says how.

A plain tensor may be a replica, a slice or a part of a sum along each mesh dim. Any reading that
gives the whole module's tensor counts.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compare.agree import Failure, agree, largest, largest_gap
from ..compare.held import Held
from ..placements.notation import Layout, Mesh, Placement, R, partial, shard, show_layout
from ..placements.pieces import Array, assemble, local_shapes, to_array

SUM, AVERAGE = partial("sum"), partial("avg")


class Tolerance(NamedTuple):
    relative: float
    noise: float


class Reading(NamedTuple):
    free: tuple[tuple[int, Placement], ...]  # for each mesh dim that no DTensor speaks for
    scale: float = 1
    instead: tuple[int, Placement] | None = None  # for one mesh dim, whatever a DTensor says

    @property
    def is_plain(self) -> bool:
        return not any(p.is_partial for _, p in self.free)


class Pieces:
    """The ranks' pieces, ordered over the free mesh dims and then over a DTensor's own mesh."""

    def __init__(self, ranks: Sequence[Held], mesh: Mesh, first: Sequence[int] = ()) -> None:
        """`first` are the mesh dims that cut before any other, as the batch's do."""
        held = self.first = ranks[0]
        numbers = np.arange(len(ranks)).reshape(mesh)
        inner: Mesh = ()
        self._own: Layout = ()
        if not held.placed:
            self.free = [*first, *(dim for dim in range(len(mesh)) if dim not in first)]
            order = numbers.transpose(self.free).ravel().tolist()
        elif held.submesh is None:
            self.free, order, inner, self._own = [], numbers.ravel().tolist(), mesh, held.layout
        else:
            at = np.unravel_index(held.submesh.ranks, mesh)
            self.free = [dim for dim in range(len(mesh)) if not np.ptp(at[dim])]
            groups = dict.fromkeys(each.submesh.ranks for each in ranks if each.submesh)
            order, inner, self._own = (
                list(itertools.chain(*groups)),
                held.submesh.shape,
                held.submesh.layout,
            )
        self._mesh = (*(mesh[dim] for dim in self.free), *inner)
        self._held = [ranks[rank] for rank in order]
        # For each dim of that order, the world's mesh dim that it runs along.
        strides = np.cumprod((1, *self._mesh[:0:-1]))[::-1] % len(order)
        self._dims = [int(np.argmax(np.unravel_index(order[stride], mesh))) for stride in strides]
        alike = len({(h.placed, h.layout, h.local.ndim) for h in ranks}) == 1
        self._readable = alike and len(order) == math.prod(self._mesh)

    @functools.cached_property
    def _arrays(self) -> list[Array]:
        return [to_array(held.local) for held in self._held]

    def _layout(self, reading: Reading) -> Layout:
        layout = (*(p for _, p in reading.free), *self._own)
        dim, other = reading.instead or (None, R)
        return tuple(
            other if along == dim else p for along, p in zip(self._dims, layout, strict=True)
        )

    def replicated_dims(self, reading: Reading) -> list[int]:
        found = zip(self._dims, self._layout(reading), self._mesh, strict=True)
        return [dim for dim, p, size in found if p == R and size > 1]

    def shown(self, reading: Reading | None) -> str:
        """Over the world's mesh. A "?" marks a plain tensor, whose placement is only a reading."""
        free = dict(reading.free) if reading else {}
        text = show_layout(tuple(free.get(dim, p) for dim, p in enumerate(self.first.layout)))
        return text if self.first.placed else f"{text}?" if reading else "?"

    def _shape(self, layout: Layout) -> tuple[int, ...] | None:
        """Of the whole that the pieces make, if they make one."""
        shapes = [tuple(held.local.shape) for held in self._held]
        for p, count in zip(reversed(layout), reversed(self._mesh), strict=True):
            joined = []
            for group in (shapes[i : i + count] for i in range(0, len(shapes), count)):
                others = {(*s[: p.dim], *s[p.dim + 1 :]) if p.is_shard else s for s in group}
                if len(others) > 1 or (p.is_shard and p.dim >= len(group[0])):
                    return None
                shape = list(group[0])
                if p.is_shard:
                    shape[p.dim] = sum(s[p.dim] for s in group)
                joined.append(tuple(shape))
            shapes = joined
        return shapes[0]

    def readings(self, shape: Sequence[int], scales: Sequence[float] = (1,)) -> list[Reading]:
        """Those that give this shape, the plainest first."""
        inexact = self.first.dtype.is_floating_point or self.first.dtype.is_complex
        options = [R, *map(shard, range(len(shape))), SUM, *([AVERAGE] if inexact else [])]
        choices = [options if self._mesh[k] > 1 else [R] for k in range(len(self.free))]
        fitting = [
            Reading(tuple(zip(self.free, picked, strict=True)))
            for picked in (itertools.product(*choices) if self._readable else ())
            if self._shape((*picked, *self._own)) == tuple(shape)
        ]
        fitting.sort(key=lambda reading: sum(p.is_partial for _, p in reading.free))
        return [reading._replace(scale=scale) for reading in fitting for scale in scales]

    def whole(self, reading: Reading) -> Array:
        made = assemble(self._arrays, self._layout(reading), self._mesh)
        return made if reading.scale == 1 else np.asarray(made * reading.scale)

    def failure(self, reading: Reading, want: Array, tolerance: Tolerance) -> Failure | None:
        layout = self._layout(reading)
        if self.first.placed and not self.free and self.first.shape != want.shape:
            return Failure(
                "shape", f"its shape is {list(self.first.shape)}, not {list(want.shape)}"
            )
        if local_shapes(want.shape, layout, self._mesh) != tuple(a.shape for a in self._arrays):
            return agree([self.whole(reading)], (R,), (1,), want, *tolerance)  # cut by hand
        pieces = (
            self._arrays
            if reading.scale == 1
            else [np.asarray(a * reading.scale) for a in self._arrays]
        )
        return agree(pieces, layout, self._mesh, want, *tolerance)

    def error(self, reading: Reading, want: Array) -> float:
        """The largest difference, against the largest value."""
        gap = largest_gap(self.whole(reading), want)
        return gap / size if gap and (size := largest(want)) else gap
