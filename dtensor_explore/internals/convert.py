"""Between our placements and meshes and torch's."""

import functools
import math
from typing import Any

import torch

from ..placements.notation import Layout, Mesh, Placement, parse_layout
from .private import expecting_known_api, private


@functools.cache
def torch_placement(placement: Placement) -> Any:
    types = private.placement_types
    match placement.kind:
        case "S":
            return types.Shard(placement.dim)
        case "_S":
            return private.StridedShard(placement.dim, split_factor=int(placement.factor))
        case "P":
            return types.Partial(placement.op)
        case "_NormP":
            order = placement.factor
            return private.NormPartial(int(order) if order == int(order) else order)
    # An index becomes MaskP only inside the op, which makes the mask from a replica.
    return types.Replicate()


def torch_layout(layout: Layout) -> tuple[Any, ...]:
    return tuple(map(torch_placement, layout))


def our_layout(placements: Any, ndim: int = 0) -> Layout:
    layout = parse_layout("".join(map(str, placements)))
    return tuple(p._replace(dim=p.dim + ndim) if p.is_shard and p.dim < 0 else p for p in layout)


def group_name(mesh: Mesh, rank: int, dim: int) -> str:
    return f"dtensor_explore:{mesh}:{rank}:{dim}"


@functools.cache
def device_mesh(mesh: Mesh, device_type: str, rank: int) -> Any:
    """One rank's view of a mesh. It needs no process group until a collective runs."""
    with expecting_known_api():
        ranks = torch.arange(math.prod(mesh), device="cpu").reshape(mesh)
        made = private.DeviceMesh(device_type, ranks, _init_backend=False, _rank=rank)
    # Torch's process-wide caches hold answers that depend on the rank. This field keeps
    # the meshes of our ranks unequal to each other and to the user's.
    made._thread_id = -1 - rank
    made._dim_group_names = [group_name(mesh, rank, dim) for dim in range(len(mesh))]
    return made


def is_placement(value: object) -> bool:
    return isinstance(value, (private.placement_types.Placement, private.ShardingPlaceholder))


def is_tensor_description(value: object) -> bool:
    """Whether it is what a rule gets in place of a tensor."""
    return isinstance(value, (private.DTensorSpec, private.TensorMeta))


def is_dtensor(value: object) -> bool:
    return isinstance(value, private.DTensor)


def local_part(dtensor: Any) -> torch.Tensor:
    local: torch.Tensor = dtensor._local_tensor
    return local.wait() if hasattr(local, "wait") else local
