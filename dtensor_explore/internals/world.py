"""A simulated cluster inside this process, invisible to the user's own process group."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..placements.notation import Mesh
from .convert import group_name
from .private import expecting_known_api, private
from .sandbox import patched
from .scheduler import Rank, current, run_all


class _WorldOfThisThread:
    """Stands in for c10d's `_world`: each rank sees its own, every other thread the user's."""

    def __init__(self, users: Any, ranks: dict[Rank, Any]) -> None:
        vars(self)["pick"] = lambda: ranks.get(getattr(current, "rank", None), users)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pick(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.pick(), name, value)


class World:
    """Threads start on the first run and end with the `open_world` block."""

    def __init__(self, mesh: Mesh, stack: ExitStack) -> None:
        self.mesh, self._stack = mesh, stack
        self.ranks: list[Rank] = []
        self.wires: Any = None

    def _start(self) -> None:
        from .collectives import Wires

        self.wires = Wires()
        views: dict[Rank, Any] = {}
        proxy = _WorldOfThisThread(private.c10d._world, views)
        self._stack.enter_context(patched(private.c10d, "_world", proxy))
        for number in range(math.prod(self.mesh)):
            rank = Rank(number)
            self._stack.callback(rank.close)
            self.ranks.append(rank)
            views[rank] = self._join_groups(rank)

    def _join_groups(self, rank: Rank) -> Any:
        from .collectives import Group

        numbers = np.arange(math.prod(self.mesh)).reshape(self.mesh)
        at: Any = np.unravel_index(rank.number, self.mesh)
        lines = [numbers[(*at[:dim], slice(None), *at[dim + 1 :])] for dim in range(len(self.mesh))]
        groups = []
        for dim, line in enumerate([*lines, numbers.ravel()]):
            name = group_name(self.mesh, rank.number, dim)
            groups.append(Group(name, rank, tuple(line.tolist()), self.wires))
            private.register_group(name, groups[-1])
            self._stack.callback(private.unregister_group, name)
        return SimpleNamespace(
            default_pg=groups[-1],
            pg_map={group: (group.getBackendName(), None) for group in groups},
            pg_names={group: group.label for group in groups},
            pg_group_ranks={g: {number: i for i, number in enumerate(g.members)} for g in groups},
            pg_backend_config={},
            pg_coalesce_state={},
            pg_to_tag={},
            tags_to_pg={},
        )

    def run(self, job: Callable[[int], Any]) -> list[Rank]:
        if not self.ranks:
            with expecting_known_api():
                self._start()
        self.wires.clear()
        run_all(self.ranks, job)
        return self.ranks


@contextmanager
def open_world(mesh: Mesh) -> Iterator[World]:
    with ExitStack() as stack:
        yield World(mesh, stack)
