"""The pieces of one tensor that rank processes save, and the ways to read them as one tensor.

A DTensor says how its pieces fit together. Along any other mesh dim, a piece may be a replica, a
slice or a part of a sum, and each such choice is a *reading*.
"""

import functools
import itertools
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from ..calls.copies import raw_bytes
from ..compare.arrays import Comparison, Expected
from ..compare.noise import distances
from ..compare.pieces import compare_pieces, replica_groups
from ..errors import ExploreError
from ..placements.notation import Layout, Mesh, Placement, R, partial, shard, show_layout
from ..placements.pieces import Array, Shape, assemble, local_shapes, to_array
from ..torchapi.convert import is_dtensor, masks_of, our_layout, spec_of
from ..torchapi.modes import unwatched
from .training import has_values, local_values

SUM, AVERAGE = partial("sum"), partial("avg")


class SavedPiece(NamedTuple):
    """One rank's local tensor, in a file. A plain tensor counts as on a mesh of its own rank."""

    path: str
    offset: int
    shape: Shape
    dtype: torch.dtype
    ranks: tuple[int, ...]  # of the DTensor's mesh, row by row
    mesh: Mesh = ()
    layout: Layout = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def load(self) -> torch.Tensor:
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        raw = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        return torch.from_numpy(raw).view(self.dtype).view(self.shape)


@functools.cache
def ranks_of(device_mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(device_mesh.mesh.flatten().tolist())


_appending = threading.Lock()


def append_to_file(path: str, data: bytes | memoryview) -> int:
    """Returns where the data begin."""
    try:
        with _appending, open(path, "ab") as file:
            offset = file.tell()
            file.write(data)
    except OSError as error:
        raise ExploreError(
            f"The ranks cannot keep their tensors in the temporary folder: {error.strerror}. Make "
            "room there, or set TMPDIR to a larger disk."
        ) from error
    return offset


class PieceWriter:
    """Appends a rank's tensors to one file, so that no process need hold them all."""

    def __init__(self, folder: str, rank: int) -> None:
        self._path, self._rank = f"{folder}/tensors{rank}", rank

    def save(self, tensor: Any) -> SavedPiece | None:
        """None for a tensor without values on this rank."""
        if not has_values(tensor):
            return None
        local = local_values(tensor)
        with unwatched(), torch.no_grad():
            local = local.detach().to_dense().cpu().resolve_conj().resolve_neg()
            placed: tuple[Any, ...] = ((self._rank,),)
            if is_dtensor(tensor):
                mesh = tensor.device_mesh
                ranks = ranks_of(mesh)
                if self._rank not in ranks:
                    return None
                placed = (ranks, tuple(mesh.shape), our_layout(spec_of(tensor)))
                for mask in masks_of(spec_of(tensor)):
                    if mask.data is not None:
                        local = local.clone()
                        mask.apply_mask(local)
            offset = append_to_file(self._path, raw_bytes(local).data)
        return SavedPiece(self._path, offset, tuple(local.shape), local.dtype, *placed)


class Reading(NamedTuple):
    """One way to put the pieces together."""

    layout: Layout  # over `Pieces.mesh`
    scale: float = 1.0  # what the result is multiplied by


class Pieces:
    """The pieces that some ranks hold of one tensor.

    They are ordered over a mesh of their own: first the *free* dims of the world's mesh, about
    which no DTensor says anything, and then the dims of the DTensor's mesh.
    """

    def __init__(
        self, saved: Mapping[int, Sequence[SavedPiece]], world: Mesh, split: Sequence[int] = ()
    ) -> None:
        """A rank's several pieces are joined along dim 0. The dims in `split` cut first."""
        self._saved, self._world = saved, world
        self.first = first = next(iter(saved.values()))[0]
        groups = list(dict.fromkeys(pieces[0].ranks for pieces in saved.values()))
        places = np.unravel_index([group[0] for group in groups], world)
        free = [d for d in dict.fromkeys((*split, *range(len(world)))) if np.ptp(places[d])]
        sizes = [len(set(places[dim])) for dim in free]
        groups.sort(key=lambda group: [np.unravel_index(group[0], world)[dim] for dim in free])
        # For each dim of `self.mesh`, the world's mesh dim that it runs along, if there is one.
        self.dims: list[int | None] = list(free)
        if math.prod(sizes) != len(groups):
            self.dims, sizes = [None], [len(groups)]
        elif not sizes and not first.mesh:
            self.dims, sizes = [None], [1]
        self.free_count = len(sizes)
        at = np.array(np.unravel_index(first.ranks, world)).reshape(len(world), *first.mesh)
        for own in range(len(first.mesh)):
            along = [dim for dim in range(len(world)) if np.ptp(at[dim], axis=own).any()]
            self.dims.append(along[0] if along else None)
        self.mesh = (*sizes, *first.mesh)
        self.ranks = list(itertools.chain(*groups))
        kinds = {(p.mesh, p.layout, len(p.shape)) for pieces in saved.values() for p in pieces}
        self._fit_together = len(kinds) == 1 and sorted(self.ranks) == sorted(saved)

    @functools.cached_property
    def arrays(self) -> list[Array]:
        found = []
        for rank in self.ranks:
            parts = [to_array(piece.load()) for piece in self._saved[rank]]
            found.append(parts[0] if len(parts) == 1 else np.concatenate(parts))
        return found

    @functools.cached_property
    def _shapes(self) -> list[Shape]:
        found = []
        for rank in self.ranks:
            first, *others = (piece.shape for piece in self._saved[rank])
            found.append((first[0] + sum(s[0] for s in others), *first[1:]) if others else first)
        return found

    def whole_shape(self, layout: Layout) -> Shape | None:
        """The shape that the pieces make when they are read by this layout, if they make one."""
        if not self._fit_together:
            return None
        shapes = self._shapes
        for placement, count in zip(reversed(layout), reversed(self.mesh), strict=True):
            joined = []
            for start in range(0, len(shapes), count):
                group = [list(shape) for shape in shapes[start : start + count]]
                if placement.is_shard and placement.dim >= len(group[0]):
                    return None
                if placement.is_shard:
                    total = sum(shape[placement.dim] for shape in group)
                    for shape in group:
                        shape[placement.dim] = total
                if any(shape != group[0] for shape in group):
                    return None
                joined.append(tuple(group[0]))
            shapes = joined
        return shapes[0]

    @property
    def as_replicas(self) -> Reading:
        return Reading((R,) * self.free_count + self.first.layout)

    def readings(self, shape: Sequence[int], with_sums: bool = False) -> list[Reading]:
        """Those that give this shape."""
        options = [R, *map(shard, range(len(shape)))]
        if with_sums:
            inexact = self.first.dtype.is_floating_point or self.first.dtype.is_complex
            options += [SUM, AVERAGE] if inexact else [SUM]
        choices = [options if size > 1 else [R] for size in self.mesh[: self.free_count]]
        layouts = [(*layout, *self.first.layout) for layout in itertools.product(*choices)]
        return [Reading(layout) for layout in layouts if self.whole_shape(layout) == tuple(shape)]

    def free_placements(self, reading: Reading) -> dict[int | None, Placement]:
        """The reading's choice for each free dim of the world's mesh."""
        return dict(zip(self.dims[: self.free_count], reading.layout, strict=False))

    def reading_with(self, free: Mapping[int | None, Placement]) -> Reading:
        layout = [free.get(dim, R) for dim in self.dims[: self.free_count]]
        return Reading((*layout, *self.first.layout))

    def summed_dims(self, reading: Reading) -> list[int | None]:
        """The free mesh dims along which the reading takes the pieces for parts of a sum."""
        return [self.dims[k] for k in range(self.free_count) if reading.layout[k].is_partial]

    def whole(self, reading: Reading, rank: int | None = None) -> Array:
        """Of several replicas, the first one, or the one that this rank has a part in."""
        arrays = self.arrays
        if rank is not None:
            index = self.ranks.index(rank)
            group = next(g for g in replica_groups(reading.layout, self.mesh) if index in g)
            arrays = [arrays[member] for member in group]
        made = assemble(arrays, reading.layout, self.mesh)
        return made if reading.scale == 1 else np.asarray(made * reading.scale)

    def replicas(self, reading: Reading) -> list[Array]:
        groups = replica_groups(reading.layout, self.mesh)
        return [self.whole(reading, self.ranks[group[0]]) for group in groups]

    def has_equal_shards(self, reading: Reading) -> bool:
        """Whether two different slices hold the same values, and those are not all one number."""
        group = replica_groups(reading.layout, self.mesh)[0]
        shards = [self.arrays[member] for member in dict.fromkeys(group)]
        varied = [
            shard.tobytes() for shard in shards if shard.size and (shard != shard.flat[0]).any()
        ]
        return len(set(varied)) < len(varied)

    def largest_gap(self, reading: Reading, want: Array) -> float:
        return max(float(distances(got, want).max(initial=0)) for got in self.replicas(reading))

    def compare(self, reading: Reading, expected: Expected) -> Comparison:
        shapes = local_shapes(tuple(expected.tensor.shape), reading.layout, self.mesh)
        if shapes != tuple(self._shapes):  # cut by hand, and not as torch.chunk cuts
            replicas = self.replicas(reading)
            return compare_pieces(replicas, (R,), (len(replicas),), expected)
        arrays = self.arrays
        if reading.scale != 1:
            arrays = [np.asarray(array * reading.scale) for array in arrays]
        return compare_pieces(arrays, reading.layout, self.mesh, expected)

    def shown(self, reading: Reading | None) -> str:
        """The placements over the world's mesh. A "?" marks a reading of a plain tensor."""
        if reading is None and not self.first.mesh:
            return "?"
        pairs = zip(self.dims, (reading or self.as_replicas).layout, strict=True)
        by_dim = {dim: placement for dim, placement in pairs if placement != R}
        text = show_layout(tuple(by_dim.get(dim, R) for dim in range(len(self._world))))
        return text if self.first.mesh else f"{text}?"
