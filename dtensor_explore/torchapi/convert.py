"""Between our placements and meshes and torch's."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from ..errors import ExploreError
from ..placements.notation import (
    MASK,
    REDUCE_OPS,
    Layout,
    Placement,
    R,
    Topology,
    parse_layout,
    partial,
    shard,
)
from .private import expecting_known_api, patched, private

DTensorSpec = Any  # torch's record of a DTensor's mesh, placements and shape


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


@functools.lru_cache(maxsize=4096)
def torch_layout(layout: Layout) -> tuple[Any, ...]:
    return tuple(map(torch_placement, layout))


def our_placement(placement: Any, ndim: int = 0) -> Placement:
    """A subclass of torch's placements may mean anything, so it is refused."""
    kind, types = type(placement), private.placement_types
    if kind is types.Replicate:
        return R
    if kind in (types.Shard, private.StridedShard):
        dim = placement.dim + ndim if placement.dim < 0 else placement.dim
        if kind is types.Shard:
            return shard(dim)
        return Placement("_S", dim, factor=int(placement.split_factor))
    if kind is types.Partial and placement.reduce_op in REDUCE_OPS:
        return partial(placement.reduce_op)
    if kind is private.NormPartial:
        return parse_layout(f"_NormP({placement.norm_type})")[0]
    if kind is private.MaskPartial:
        return MASK
    raise ExploreError(
        f"The placement {placement!r}, of the class {kind.__name__}, is not one of torch's own, so "
        "there is no telling how its pieces make up the tensor."
    )


def our_layout(spec: DTensorSpec) -> Layout:
    """The layout of a DTensorSpec. Shards in another order than the mesh's become strided ones."""
    shape = spec.tensor_meta.shape if spec.tensor_meta else ()
    layout = [our_placement(placement, len(shape)) for placement in spec.placements]
    if len(layout) > 1:
        for entry in spec.shard_order or ():
            order = list(entry.mesh_dims)
            if order == sorted(order):
                continue
            if shape and shape[entry.tensor_dim] % math.prod(map(spec.mesh.size, order)):
                raise ExploreError(
                    f"Dim {entry.tensor_dim} is sharded unevenly, over the mesh dims in the order "
                    f"{order}. No placements say that: use a size that the ranks divide."
                )
            for position, mesh_dim in enumerate(order):
                blocks = math.prod(spec.mesh.size(k) for k in order[:position] if k > mesh_dim)
                if blocks > 1:
                    layout[mesh_dim] = Placement("_S", entry.tensor_dim, factor=blocks)
    return tuple(layout)


@functools.lru_cache(maxsize=4096)
def torch_forbids(layout: Layout) -> bool:
    """Whether torch refuses to make a DTensor with these placements."""
    partials = [p for p in layout if p.is_partial]
    try:
        private.check_partials(torch_layout(tuple(partials)))
    except ValueError:
        return True
    return False


def mark_mesh(mesh: DeviceMesh, topology: Topology, rank: int) -> None:
    """Torch's process-wide caches hold answers that depend on the rank and the hosts. This field
    keeps the meshes of our ranks unequal to each other and to the user's."""
    mesh._thread_id, mesh._hash = -1 - rank - 1024 * (topology.devices_per_host or 0), None


def has_groups(mesh: DeviceMesh) -> bool:
    return bool(getattr(mesh, "_dim_group_names", None))


def device_mesh(topology: Topology, device_type: str, rank: int, groups: Any = ()) -> Any:
    """One rank's view of the mesh. It needs a group for each dim only if a collective runs."""
    with expecting_known_api():
        ranks = torch.arange(math.prod(topology.mesh), device="cpu").reshape(topology.mesh)
        made = private.DeviceMesh(
            device_type, ranks, mesh_dim_names=topology.names, _init_backend=False, _rank=rank
        )
        mark_mesh(made, topology, rank)
        made._dim_group_names = [group.group_name for group in groups]
        made._pg_registry.update((group.group_name, group) for group in groups)
    return made


@contextmanager
def with_costs_of(topology: Topology) -> Iterator[None]:
    """Make DTensor's cost model count this many devices on a host."""
    if topology.devices_per_host is None:
        yield
        return
    hosts = type("Hosts", (), {"num_devices_per_host": lambda _: topology.devices_per_host})
    with patched(private.collective_utils, "_mesh_resources", hosts):
        yield


def is_placement(value: object) -> bool:
    return isinstance(value, (private.placement_types.Placement, private.ShardingPlaceholder))


def is_tensor_description(value: object) -> bool:
    """Whether it is what a rule gets in place of a tensor."""
    return isinstance(value, (private.DTensorSpec, private.TensorMeta))


def is_dtensor(value: object) -> bool:
    return isinstance(value, private.DTensor)


def has_dtensor(types: Sequence[type]) -> bool:
    return private.DTensor in types


def spec_of(dtensor: Any) -> Any:
    return dtensor._spec


def raw_local(dtensor: Any) -> torch.Tensor:
    """The local tensor, whose collective may not have been waited for."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def wait_for_tensor(tensor: torch.Tensor) -> torch.Tensor:
    ready: torch.Tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    return ready


def waited_local(dtensor: Any) -> torch.Tensor:
    return wait_for_tensor(dtensor._local_tensor)


def from_piece(
    local: torch.Tensor, mesh: DeviceMesh, layout: Layout, like: torch.Tensor
) -> torch.Tensor:
    """What `from_local` makes, without its cost of an autograd function."""
    placements = torch_layout(layout)
    if torch_forbids(layout):
        private.check_partials(placements)  # raises in torch's own words
    meta = private.TensorMeta(like.shape, like.stride(), local.dtype)
    return with_spec(local.view_as(local), private.DTensorSpec(mesh, placements, tensor_meta=meta))


def with_spec(local: torch.Tensor, spec: DTensorSpec) -> torch.Tensor:
    wrapped: torch.Tensor = private.DTensor(local, spec, requires_grad=False)
    return wrapped


def masks_of(spec: DTensorSpec) -> list[Any]:
    return [p.mask_buffer for p in spec.placements if hasattr(p, "mask_buffer")]


def full_tensor(tensor: Any) -> torch.Tensor:
    with torch.no_grad():  # detach() would be an op of its own, and may reduce a mask first
        whole: torch.Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def storage_of(tensor: Any) -> Any:
    """The memory behind a tensor or its local tensor, with no wait for a collective; or None."""
    tensor = raw_local(tensor) if is_dtensor(tensor) else tensor
    tensor = tensor.elem if hasattr(tensor, "trigger_wait") else tensor
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain and not tensor.is_meta else None
