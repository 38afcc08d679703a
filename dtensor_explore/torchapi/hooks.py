"""The places where the simulated ranks hook into c10d and into DTensor's dispatcher."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from ..placements.notation import Layout
from .convert import DTensorSpec, our_layout, torch_layout, wait_for_tensor, with_spec
from .private import OpSchema, patched, private
from .schemas import Overload
from .trees import leaves, replace

Patch = AbstractContextManager[None]


class _WorldOfThisThread:
    """Stands in for c10d's `_world`: each rank sees its own, every other thread the user's."""

    def __init__(self, pick: Callable[[], Any]) -> None:
        vars(self)["pick"] = pick

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pick(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.pick(), name, value)


class PartialStandIn(SimpleNamespace):
    """Stands in for one of torch's objects on a simulated rank, with only some of its attributes."""


class GroupTable:
    """What c10d knows of one rank's process groups."""

    def __init__(self) -> None:
        tables = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag")
        more = ("pg_coalesce_state", "tags_to_pg", "pg_flight_recorder_hooks")
        self.world = PartialStandIn(**{name: {} for name in (*tables, *more)})
        self.world.default_pg, self.world.group_count = None, 0

    def add(self, group: Any) -> None:
        """The first group is the default one."""
        world = self.world
        world.default_pg = world.default_pg or group
        world.pg_map[group] = ("gloo", None)
        world.pg_names[group] = group.group_name
        world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(group.members)}
        world.pg_backend_config[group] = "cpu:gloo,cuda:gloo"
        world.pg_to_tag[group] = f"ptd:{group.group_name}"
        for tag in ("", world.pg_to_tag[group]):
            world.tags_to_pg.setdefault(tag, []).append(group)
        private.register_group(group.group_name, group)

    def number_from(self, count: int) -> None:
        self.world.group_count = count

    def close(self) -> None:
        for name in self.world.pg_names.values():
            private.unregister_group(name)


def cluster_patches(member: Callable[[], Any]) -> list[Patch]:
    """`member()` gives the calling thread's rank, or None. That has a `table`, and hears of
    `new_group(name, ranks)` and `new_mesh(mesh)`."""
    c10d, utils = private.c10d, private.collective_utils
    users_world, make_group = c10d._world, c10d._new_process_group_helper
    make_mesh = private.DeviceMesh.__init__
    in_local_mode = utils.local_tensor_mode

    def new_group(size: int, rank: Any, ranks: Any, *args: Any, **kwargs: Any) -> Any:
        me = member()
        if me is None:
            return make_group(size, rank, ranks, *args, **kwargs)
        group = me.new_group(args[2], tuple(ranks))
        return (c10d.GroupMember.NON_GROUP_MEMBER if group is None else group), None

    @functools.wraps(make_mesh)
    def new_mesh(mesh: DeviceMesh, *args: Any, **kwargs: Any) -> None:
        make_mesh(mesh, *args, **kwargs)
        me = member()
        if me is not None:
            me.new_mesh(mesh)

    def world_of_this_thread() -> Any:
        me = member()
        return users_world if me is None else me.table.world

    world = _WorldOfThisThread(world_of_this_thread)
    return [
        patched(c10d, "_world", world),
        patched(c10d, "_new_process_group_helper", new_group),
        patched(private.DeviceMesh, "__init__", new_mesh),
        # Shard to shard is then an all-to-all as on GPUs, and not the CPU's all-gather.
        patched(utils, "local_tensor_mode", lambda: member() or in_local_mode()),
    ]


def redistribution_patches(around: Callable[..., Any]) -> list[Patch]:
    """`around(move, local, before, after)` stands in for each redistribution; `move()` does it."""

    def redistribute(
        local: torch.Tensor, before: DTensorSpec, after: DTensorSpec, *args: Any, **kwargs: Any
    ) -> Any:
        move = functools.partial(private.redistribute_local, local, before, after, *args, **kwargs)
        return around(move, local, before, after)

    homes = (private.dispatch, private.redistribute, private.api)
    return [patched(home, "redistribute_local_tensor", redistribute) for home in homes]


def strategy_selection_patch(select: Callable[..., Any]) -> Patch:
    """`select(strategy, schema)` chooses among the offers, or gives None for DTensor's choice."""

    def choose(strategy: Any, schema: OpSchema | None = None) -> Any:
        return select(strategy, schema) or private.select_strategy(strategy, schema)

    return patched(private.sharding_prop, "_select_min_cost_strategy", choose)


def clear_caches() -> None:
    """Of the calling thread. Torch's helper for this takes a second to import."""
    private.propagator.propagate_op_sharding.cache_clear()
    private.clear_fast_cache()


def replicate_plain_tensors(allowed: bool) -> None:
    """On the calling thread."""
    private.dispatcher._allow_implicit_replication = allowed


def release(tensor: torch.Tensor) -> None:
    """Take a collective's result out of torch's registry, which warns at exit of any left."""
    torch.ops._c10d_functional.wait_tensor(tensor)


def redistribute(dtensor: Any, layout: Layout) -> torch.Tensor:
    """As the dispatcher does it, which unlike `DTensor.redistribute` can make any partial."""
    spec = dtensor._spec
    target = private.DTensorSpec(spec.mesh, torch_layout(layout), tensor_meta=spec.tensor_meta)
    return with_spec(
        wait_for_tensor(private.redistribute_local(dtensor._local_tensor, spec, target)), target
    )


_METHOD = "_propagate_tensor_meta_non_cached"


def without_fake_tensors() -> AbstractContextManager[Any]:
    """DTensor calls an op on fake tensors, which takes two thirds of a view's propagation.

    Inside this block it calls the op on real zeros, so use it only for small, harmless calls.
    """

    def zeros(spec: DTensorSpec) -> torch.Tensor:
        meta = spec.tensor_meta
        return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="cpu").zero_()

    def meta_of(tensor: torch.Tensor) -> Any:
        return private.TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)

    def propagate_meta(schema: OpSchema) -> Any:
        arguments = (schema.args_schema, schema.kwargs_schema)
        args, kwargs = replace(arguments, private.DTensorSpec, zeros)
        return replace(schema.op(*args, **kwargs), torch.Tensor, meta_of)

    return patched(private.propagator, _METHOD, propagate_meta)


def keeps_placements(before: DTensorSpec, after: DTensorSpec) -> bool:
    """Whether two specs place the data alike. Masking an index moves nothing."""
    pairs = zip(before.placements, after.placements, strict=True)
    return all(old == new or hasattr(new, "mask_buffer") for old, new in pairs)


def rule_picker(op: Overload, output: tuple[Layout | None, ...]) -> Callable[..., Any]:
    """Picks the offer with this output that moves nothing, where there is one."""

    def select(strategy: Any, schema: OpSchema) -> Any:
        if schema is not None and schema.op is op:
            for offer in strategy.strategies:
                layouts = [s and our_layout(s) for s in leaves(offer.output_specs)]
                free = not any(map(any, offer.redistribute_cost or ()))
                pairs = zip(offer.input_specs or (), schema.args_spec, strict=False)
                if (
                    free
                    and tuple(layouts) == output
                    and all(keeps_placements(b, a) for a, b in pairs)
                ):
                    return offer
        return None

    return select
