"""Setting up torch.distributed in a forked rank process: gloo on loopback, with every
collective announced before it starts."""

import atexit
import functools
import importlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist

from ..errors import ExploreError
from ..interrupts import importing
from . import hooks
from .portable import intercept_collectives
from .private import expecting_known_api, private
from .sandbox import start_autograd

# What a rank's first step would import, each rank for itself, if its parent had not.
_IMPORTED_BY_RANKS = (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "torch.distributed.tensor.debug",
)
_inherited_groups: list[Any] = []  # kept, as their destructors would wait for the parent's threads


def import_what_ranks_need() -> None:
    private.resolve()
    with importing(), expecting_known_api():
        for name in _IMPORTED_BY_RANKS:
            importlib.import_module(name)
    _warm_up()


@functools.cache
def _warm_up() -> None:
    """The first use of each of these fills tables, which every rank would do again."""
    start_autograd()
    dist.BackendConfig(dist.Backend("gloo"))
    with private.FakeTensorMode():  # DTensor finds shapes with it
        matrix = torch.empty(2, 2, device="cpu")
        torch.addmm(matrix, matrix.t(), matrix.view(2, 2)).detach().sum(0)


def forget_the_parent() -> None:
    """Drop what a fork inherits and a new process would lack: groups, caches and exit handlers."""
    atexit._clear()
    _inherited_groups.extend(private.c10d._world.pg_map)
    world = private.c10d._world
    for table in (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config):
        table.clear()
    world.tags_to_pg.clear()
    world.pg_to_tag.clear()
    world.default_pg, world.group_count = None, 0
    private.c10d._unregister_all_process_groups()
    hooks.clear_caches()
    private.redistribute._gen_transform_infos.cache_clear()
    torch.set_autocast_enabled("cpu", False)


def compiled_frames() -> int:
    """How many frames torch.compile has traced in this process."""
    return int(private.dynamo_counters["frames"]["total"])


class Listener(Protocol):
    """What hears of a rank's groups and collectives, before gloo does."""

    def new_group(self, name: str, members: tuple[int, ...], backend: str) -> None:
        """`backend` is the one that was asked for."""

    def collective(
        self, op_name: str, arguments: dict[str, Any], group: Any, factor: object
    ) -> None:
        """It may change the arguments. `factor` is that of a PREMUL_SUM, where that can be read."""


def use_gloo(folder: str, rank: int, world_size: int, listener: Listener) -> None:
    """From now on every process group is gloo's, and its ranks meet through files in `folder`."""
    c10d, attempts = private.c10d, itertools.count()
    make_group, make_subgroup = c10d._new_process_group_helper, c10d._new_group_with_tag
    asked: dict[str, Any] = {}  # the backends of the default group and of the subgroup being made

    def rendezvous(url: str, own_rank: int = -1, size: int = -1, **options: Any) -> Iterator[Any]:
        if size not in (-1, world_size):
            raise ExploreError(
                f"init_process_group is given world_size={size}, but there are {world_size} ranks. "
                f"Run it on {size}, or read the size from WORLD_SIZE."
            )
        if own_rank not in (-1, rank):
            raise RuntimeError(f"init_process_group is given rank={own_rank} on rank {rank}")
        yield dist.FileStore(f"{folder}/store{next(attempts)}", -1), rank, world_size

    def make_gloo_subgroup(
        ranks: object = None, timeout: object = None, backend: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        asked["subgroup"] = backend
        return make_subgroup(ranks, timeout, backend, *args, **kwargs)

    def make_gloo_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(make_group).bind(*args, **kwargs).arguments
        if "subgroup" not in asked:
            asked["default"] = given["backend"]
        backend = asked.pop("subgroup", None) or asked["default"]
        if "fake" not in str(given["backend"]):
            given.update(backend=dist.Backend("gloo"), backend_options=None, device_id=None)
            members = tuple(given["global_ranks_in_group"] or range(world_size))
            if rank in members:
                listener.new_group(given["group_name"], members, str(backend).lower())
        return make_group(**given)

    def observe(op: Any, arguments: dict[str, Any], factor: object) -> None:
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        if dist.get_backend(group) == "gloo":
            listener.collective(op.name(), arguments, group, factor)

    # DTensor has a cache of its own above this one, which then only costs the making of keys.
    private.dynamo_config.fake_tensor_cache_enabled = False
    c10d.rendezvous = rendezvous
    c10d._get_default_timeout = lambda backend: c10d.default_pg_timeout  # it warns of NCCL
    c10d._new_process_group_helper = make_gloo_group
    c10d._new_group_with_tag = make_gloo_subgroup
    intercept_collectives(observe)
    # Shard to shard is then an all-to-all as on GPUs, and not the CPU's all-gather.
    private.collective_utils.local_tensor_mode = lambda: True
    # With a frame of its own, a wait that the user calls shows in the stack as a wait.
    wait = dist.Work.wait
    dist.Work.wait = functools.wraps(wait)(lambda *a, **k: wait(*a, **k))  # type: ignore[method-assign]


def may_wait_for_ranks(filename: str) -> bool:
    """Whether a thread whose innermost frame is in this file can be waiting for a collective."""
    parts = ("distributed/", "autograd/", "futures/", "nn/parallel/", "_ops.py", "_tensor.py")
    return filename == __file__ or any(f"/torch/{part}" in filename for part in parts)
