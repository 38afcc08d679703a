"""Setting up torch.distributed in a forked rank process: gloo on loopback, with every
collective announced before it starts."""

import atexit
import functools
import importlib
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..errors import ExploreError
from ..interrupts import importing
from . import hooks
from .portable import intercept_collectives
from .private import expecting_known_api, private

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


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def compiled_frames() -> int:
    """How many frames torch.compile has traced in this process."""
    return int(private.dynamo_counters["frames"]["total"])


def hide_gpus() -> None:
    """Code that asks whether there is a GPU takes the CPU, and code that needs one is refused."""

    def refuse() -> Any:
        raise ExploreError(
            "This code needs a GPU, but the ranks run on the CPU. Choose the device as in "
            '`"cuda" if torch.cuda.is_available() else "cpu"`.'
        )

    # Dynamo needs a function of its own behind each name, so none is used twice.
    stand_ins = {
        (torch.cuda, "_lazy_init"): lambda: refuse(),
        (torch.cuda, "set_device"): lambda device: refuse(),
        (torch.accelerator, "set_device_index"): lambda device: refuse(),
        (torch.cuda, "is_available"): lambda: False,
        (torch.accelerator, "is_available"): lambda: False,
        (torch.cuda, "device_count"): lambda: 0,
    }
    for (module, name), stand_in in stand_ins.items():
        setattr(module, name, stand_in)


def use_gloo(
    folder: str,
    rank: int,
    world_size: int,
    on_new_group: Callable[[str, tuple[int, ...]], None],
    on_collective: Callable[[str, dict[str, Any], Any], None],
) -> None:
    """From now on every process group is gloo's, and its ranks meet through files in `folder`.

    `on_new_group` gets a group's name and ranks, and `on_collective` an op's name, arguments and group.
    """
    c10d, attempts = private.c10d, itertools.count()
    make_group = c10d._new_process_group_helper

    def rendezvous(*args: Any, **kwargs: Any) -> Iterator[tuple[Any, int, int]]:
        yield dist.FileStore(f"{folder}/store{next(attempts)}", -1), rank, world_size

    def make_gloo_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(make_group).bind(*args, **kwargs).arguments
        if "nccl" in str(given["backend"]):
            warnings.warn("The code asks for NCCL and gets gloo, on the CPU.", stacklevel=1)
        if "fake" not in str(given["backend"]):
            given.update(backend=dist.Backend("gloo"), backend_options=None, device_id=None)
            members = tuple(given["global_ranks_in_group"] or range(world_size))
            if rank in members:
                on_new_group(given["group_name"], members)
        return make_group(**given)

    def observe(op: Any, arguments: dict[str, Any]) -> None:
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        if dist.get_backend(group) == "gloo":
            on_collective(op.name(), arguments, group)

    # DTensor has a cache of its own above this one, which then only costs the making of keys.
    private.dynamo_config.fake_tensor_cache_enabled = False
    c10d.rendezvous = rendezvous
    c10d._get_default_timeout = lambda backend: c10d.default_pg_timeout  # it warns of NCCL
    c10d._new_process_group_helper = make_gloo_group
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
