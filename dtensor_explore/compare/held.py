"""What one rank holds of a tensor, read off a DTensor or a plain tensor."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..placements.notation import Layout, Mesh, R, replicated
from ..placements.options import why_not_reducible
from ..placements.pieces import Array, assemble, local_shapes, to_array
from ..torchapi.convert import is_dtensor, masks_of, our_layout, raw_local, spec_of, waited
from ..torchapi.modes import unwatched


class Submesh(NamedTuple):
    """Where a DTensor lives, if not on the world's own mesh."""

    shape: Mesh
    ranks: tuple[int, ...]
    layout: Layout


class LocalPiece(NamedTuple):
    """What one rank holds of a tensor, and what the DTensor says about the whole."""

    local: torch.Tensor
    layout: Layout  # over the world's mesh
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    local_stride: tuple[int, ...]
    dtype: torch.dtype
    submesh: Submesh | None = None
    is_plain: bool = False  # whether it is no DTensor

    @property
    def order_differs(self) -> bool:
        """Whether the DTensor reports a stride order that its local tensor lacks."""
        if self.stride == self.local_stride or len(self.stride) != len(self.local_stride):
            return False
        if not self.local.numel():
            return False
        dims = [d for d, size in enumerate(self.local.shape) if size > 1]
        return any(
            (self.stride[a] - self.stride[b]) * (self.local_stride[a] - self.local_stride[b]) < 0
            for a, b in itertools.combinations(dims, 2)
        )


def _over_world(submesh: Submesh, mesh: Mesh) -> Layout:
    """Each dim of the world's mesh gets the placement of the submesh dim that runs along it."""
    at = np.array(np.unravel_index(submesh.ranks, mesh)).reshape(len(mesh), *submesh.shape)
    dims = range(len(submesh.shape))
    return tuple(
        next((submesh.layout[d] for d in dims if np.ptp(along, axis=d).any()), R) for along in at
    )


def hold_piece(local: torch.Tensor, spec: Any, own_mesh: Any, copy: bool) -> LocalPiece:
    local, layout = waited(local), our_layout(spec)
    masks = [mask for mask in masks_of(spec) if mask.data is not None]
    with unwatched():
        values = local.detach().clone() if copy or masks else local.detach()
        for mask in masks:
            mask.apply_mask(values)
        submesh = None
        if spec.mesh is not own_mesh:
            ranks = tuple(spec.mesh.mesh.flatten().tolist())
            in_order = ranks == tuple(range(own_mesh.size()))
            if not in_order or tuple(spec.mesh.shape) != tuple(own_mesh.shape):
                submesh = Submesh(tuple(spec.mesh.shape), ranks, layout)
                layout = _over_world(submesh, tuple(own_mesh.shape))
    stride = local.stride() if local.layout == torch.strided else ()
    meta = spec.tensor_meta
    return LocalPiece(
        values, layout, tuple(meta.shape), tuple(meta.stride), stride, meta.dtype, submesh
    )


def hold(tensor: torch.Tensor, own_mesh: Any, copy: bool) -> LocalPiece:
    """A plain tensor is taken for a replica. `copy` keeps the values from later writes."""
    if is_dtensor(tensor):
        held = hold_piece(raw_local(tensor), spec_of(tensor), own_mesh, copy)
        told = (tensor.shape, tensor.stride(), tensor.dtype)  # the wrapper's word counts
        if told != (held.shape, held.stride, held.dtype):
            return held._replace(shape=tuple(told[0]), stride=told[1], dtype=told[2])
        return held
    plain = waited(tensor)
    with unwatched():
        values = plain.detach().clone() if copy else plain.detach()
    stride = plain.stride() if plain.layout == torch.strided else ()
    layout = replicated(tuple(own_mesh.shape))
    return LocalPiece(
        values, layout, tuple(plain.shape), stride, stride, plain.dtype, is_plain=True
    )


def meshes_of(
    ranks: Sequence[LocalPiece], mesh: Mesh
) -> list[tuple[list[LocalPiece], Layout, Mesh]]:
    """Each set of ranks that holds the whole tensor between them."""
    if ranks[0].submesh is None:
        return [(list(ranks), ranks[0].layout, mesh)]
    found = dict.fromkeys(held.submesh for held in ranks if held.submesh)
    return [([ranks[r] for r in each.ranks], each.layout, each.shape) for each in found]


def wholes(ranks: Sequence[LocalPiece], mesh: Mesh) -> list[Array] | None:
    """The tensor that each set of ranks holds; None if the pieces contradict their placement."""
    found = []
    for members, layout, shape in meshes_of(ranks, mesh):
        if local_shapes(members[0].shape, layout, shape) != tuple(h.local.shape for h in members):
            return None
        if why_not_reducible(members[0].local.dtype, layout):
            return None
        found.append(assemble([to_array(held.local) for held in members], layout, shape))
    return found
