"""A simulated cluster inside this process, invisible to the user's own process group."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from .. import interrupts
from ..placements.notation import Topology
from ..torchapi import hooks
from ..torchapi.convert import DTensorSpec, device_mesh, has_groups, mark_mesh, with_costs_of
from ..torchapi.private import expecting_known_api
from ..torchapi.sandbox import Setting
from .collectives import Group, Transport, Work
from .scheduler import Rank, Scheduler, current


class SimulatedRank:
    """One rank's side of torch.distributed: its groups and its view of the mesh."""

    def __init__(self, world: "World", rank: Rank) -> None:
        self._world, self.rank = world, rank
        self.table = hooks.GroupTable()
        self.unwaited: dict[int, Work] = {}
        self.observer: Any = None  # the observer's, during a run
        self._made_groups = False  # whether the job has made a group of its own
        self._made_meshes: list[DeviceMesh] = []
        self._meshes: dict[str, DeviceMesh] = {}
        shape = world.topology.mesh
        numbers = np.arange(math.prod(shape)).reshape(shape)
        at: Any = np.unravel_index(rank.number, shape)
        everyone = self._group("world", tuple(numbers.ravel().tolist()))
        lines = [numbers[(*at[:dim], slice(None), *at[dim + 1 :])] for dim in range(len(shape))]
        self._dim_groups = []
        for dim, line in enumerate(lines):
            if len(line) == numbers.size:
                self._dim_groups.append(everyone)
            else:
                self._dim_groups.append(self._group(f"dim{dim}", tuple(line.tolist())))

    def _group(self, name: str, members: tuple[int, ...]) -> Group:
        group = Group(name, self.rank, members, self._world.wires, self.unwaited)
        self.table.add(group)
        return group

    def new_group(self, name: str, members: tuple[int, ...]) -> Group | None:
        self._made_groups = True
        return self._group(name, members) if self.rank.number in members else None

    def new_mesh(self, mesh: DeviceMesh) -> None:
        mark_mesh(mesh, self._world.topology, self.rank.number)
        self._made_meshes.append(mesh)

    def mesh(self, device_type: str) -> DeviceMesh:
        if device_type not in self._meshes:
            topology, number = self._world.topology, self.rank.number
            self._meshes[device_type] = device_mesh(topology, device_type, number, self._dim_groups)
            self._made_meshes.clear()
        return self._meshes[device_type]

    def finish_job(self) -> None:
        """On the rank's thread, at the end of its job."""
        while self.unwaited:
            self.unwaited.popitem()[1].release()
        # A flattened mesh stays in its root, and changes later plans. One without groups, as
        # DTensor makes to trace a decomposition, must not cost the caches that a later run meets.
        if self._made_groups or any(map(has_groups, self._made_meshes)):
            self._meshes.clear()
            hooks.clear_caches()
        self._made_groups = False
        self._made_meshes.clear()


class World:
    """The ranks of one mesh. Their threads start on the first run, and end with `open_world`."""

    def __init__(self, topology: Topology, stack: ExitStack) -> None:
        self.topology, self.mesh, self._stack = topology, topology.mesh, stack
        self.wires = Transport()
        self.members: list[SimulatedRank] = []
        self._scheduler: Scheduler | None = None
        self._runs = 0

    def _start(self) -> Scheduler:
        for patch in (*hooks.cluster_patches(_member), *hooks.redistribution_patches(_around_move)):
            self._stack.enter_context(patch)
        scheduler = Scheduler(math.prod(self.mesh))
        for rank in scheduler.ranks:
            self.members.append(SimulatedRank(self, rank))
            self._stack.callback(self.members[-1].table.close)
        self._stack.callback(scheduler.close)
        return scheduler

    def run(
        self, job: Callable[[SimulatedRank], None], settings: Sequence[Setting] = ()
    ) -> list[Rank]:
        if self._scheduler is None:
            with expecting_known_api(), interrupts.uninterruptible():
                self._scheduler = self._start()
        self.wires.clear()
        self._runs += 1

        def perform(number: int) -> None:
            member = current.member = self.members[number]
            member.table.number_from(self._runs * 10**6)  # in step again after a run that diverged
            try:
                job(member)
            finally:
                member.finish_job()

        with with_costs_of(self.topology):
            self._scheduler.run(perform, settings)
        return self._scheduler.ranks


def _member() -> SimulatedRank | None:
    return getattr(current, "member", None)


def _around_move(
    move: Callable[[], Any], local: torch.Tensor, before: DTensorSpec, after: DTensorSpec
) -> Any:
    member = _member()
    if member is None or member.observer is None:
        return move()
    return member.observer.watch_move(move, local, before, after)


@contextmanager
def open_world(topology: Topology) -> Iterator[World]:
    with interrupts.UninterruptibleExitStack() as stack:
        yield World(topology, stack)
