"""Seeing copies of a tensor that no DTensor ties together, and that do not stay in step.

They may be meant to differ, but far more often a reduction or a broadcast is missing.
"""

import gc
import itertools
import re
import weakref
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..calls.copies import raw_bytes
from ..interrupts import importing
from ..text import quote_site
from ..torchapi.convert import is_dtensor, raw_local
from ..torchapi.modes import unwatched
from ..torchapi.private import patched
from ..torchapi.sites import current_line
from .training import has_values

_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@dataclass
class History:
    """What one rank's copy of one parameter held."""

    name: str
    line: str  # of its first step
    place: tuple[int, ...]  # on its mesh, for a DTensor whose mesh leaves some ranks out
    is_outside_ddp: bool  # though its optimizer also steps parameters that DDP keeps in step
    steps: int = 0
    gradient: int | None = None  # its checksum after the first step, unless all of it is one value
    checksums: dict[int, int] = field(default_factory=dict)  # by the number of steps before


class ParameterWatcher:
    """Takes a checksum of each plain parameter at first, after 1, 2, 4, 8... steps, and at last;
    and of each plain tensor that goes into a distributed checkpoint."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[weakref.ref[torch.Tensor], History]] = {}  # by `id`
        self._histories: list[History] = []
        self._stepping: Optimizer | None = None  # the outermost, as one may wrap another
        self.saved: dict[tuple[int, str], int] = {}  # checksums, by checkpoint and key
        self._checkpoints = itertools.count()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with importing():  # here, since the process that starts the ranks has no use for it
            from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan
        original = DefaultSavePlanner.create_local_plan

        def create_local_plan(planner: DefaultSavePlanner) -> SavePlan:
            self._note_checkpoint(planner.state_dict)
            return original(planner)

        with (
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
            patched(DefaultSavePlanner, "create_local_plan", create_local_plan),
        ):
            yield

    def _note_checkpoint(self, state: Mapping[str, object]) -> None:
        number = next(self._checkpoints)
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and not is_dtensor(value) and has_values(value):
                self.saved[number, key] = _checksum(value)

    def histories(self) -> list[History]:
        for reference, history in self._watched.values():
            _note(reference(), history)
        return self._histories

    def _history_of(self, parameter: torch.Tensor) -> History | None:
        reference, history = self._watched.get(id(parameter), (None, None))
        return history if reference and reference() is parameter else None

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping = self._stepping or optimizer
        new = [p for p in _plain_parameters(self._stepping) if self._history_of(p) is None]
        if not new:
            return
        modules, line = _live_modules(), current_line()
        names = _names_in_modules(new, modules)
        wrappers = [each for each in modules if isinstance(each, DistributedDataParallel)]
        in_ddp = {id(p) for wrapper in wrappers for p in wrapper.parameters()}
        uses_ddp = not in_ddp.isdisjoint(map(id, new))
        for parameter in new:
            name = names.get(id(parameter), f"unnamed.{len(self._histories)}")
            place = parameter.device_mesh.get_coordinate() if is_dtensor(parameter) else None
            history = History(
                name, line, tuple(place or ()), uses_ddp and id(parameter) not in in_ddp
            )
            self._watched[id(parameter)] = weakref.ref(parameter), history
            self._histories.append(history)
            _note(parameter, history)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is not self._stepping:
            return
        self._stepping = None
        for parameter in _plain_parameters(optimizer):
            history = self._history_of(parameter)
            if history is not None:
                history.steps += 1
                if history.steps == 1:
                    history.gradient = _gradient_checksum(parameter)
                if history.steps.bit_count() == 1:
                    _note(parameter, history)


def _plain_parameters(optimizer: Optimizer) -> list[Any]:
    """Those that are no DTensors, and those of which other ranks hold a DTensor of their own."""
    every = [p for group in optimizer.param_groups for p in group["params"]]
    return [p for p in every if not is_dtensor(p) or p.device_mesh.size() < dist.get_world_size()]


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (raw_local(tensor) if is_dtensor(tensor) else tensor).detach().to_dense()


def _checksum(tensor: torch.Tensor) -> int:
    with unwatched():
        return zlib.crc32(raw_bytes(_local(tensor)).data)


def _gradient_checksum(parameter: torch.Tensor) -> int | None:
    if parameter.grad is None or not has_values(parameter):
        return None
    with unwatched():
        values = _local(parameter.grad).flatten()
        return _checksum(values) if (values != values[:1]).any() else None


def _note(parameter: torch.Tensor | None, history: History) -> None:
    if parameter is not None and has_values(parameter):
        history.checksums[history.steps] = _checksum(parameter)


def _live_modules() -> list[nn.Module]:
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # or the collector would hide what a forked rank has inherited
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    if was_frozen:
        gc.freeze()
    return [module for module in modules if "_parameters" in vars(module)]


def _names_in_modules(
    parameters: Sequence[torch.Tensor], modules: Sequence[nn.Module]
) -> dict[int, str]:
    """By `id`, each one's name in the outermost module that holds it."""
    wanted = set(map(id, parameters))
    names: dict[int, str] = {}
    for module in modules:
        if isinstance(module, DistributedDataParallel):
            continue
        for name, parameter in module.named_parameters():
            if id(parameter) in wanted:
                names[id(parameter)] = max(
                    _WRAPPERS.sub("", name), names.get(id(parameter), ""), key=len
                )
    return names


def parted_parameters(by_rank: Sequence[Sequence[History]]) -> dict[str, str]:
    """By name, how the ranks' copies of each parameter are out of step."""
    copies: dict[Hashable, list[tuple[int, History]]] = {}
    for rank, histories in enumerate(by_rank):
        namesakes: Counter[str] = Counter()  # as two models have
        for history in histories:
            namesakes[history.name] += 1
            if 0 in history.checksums:
                key = (history.name, namesakes[history.name], history.place)
                copies.setdefault(key, []).append((rank, history))
    parted: dict[str, str] = {}
    for own in copies.values():
        for (rank, ours), (other, theirs) in itertools.combinations(own, 2):
            how = _how_out_of_step(ours, theirs)
            if how:
                parted.setdefault(
                    ours.name, f"ranks {rank} and {other} {how}{quote_site(ours.line)}"
                )
    return parted


def _how_out_of_step(ours: History, theirs: History) -> str:
    what = "this DTensor, each on a mesh of its own" if ours.place else "this plain parameter"
    has_gradients = None not in (ours.gradient, theirs.gradient)
    if ours.checksums[0] != theirs.checksums[0]:
        if has_gradients and ours.gradient == theirs.gradient:
            return f"share the gradient of {what}, but hold other values of it at the first step"
        if ours.is_outside_ddp and theirs.is_outside_ddp:
            return f"hold other values of {what}, which DDP does not wrap, at the first step"
        return ""
    if any(theirs.checksums.get(n, own) != own for n, own in ours.checksums.items()):
        return f"start with equal values of {what}, and differ after the optimizer's step"
    if has_gradients and ours.gradient != theirs.gradient:
        return f"hold equal values of {what}, but other gradients at the optimizer's step"
    return ""


def parted_in_checkpoints(by_rank: Sequence[Mapping[tuple[int, str], int]]) -> dict[str, str]:
    """By key, the plain tensors of which a distributed checkpoint keeps one copy, though they differ."""
    parted = {}
    for (rank, ours), (other, theirs) in itertools.combinations(enumerate(by_rank), 2):
        for (number, key), checksum in ours.items():
            if theirs.get((number, key), checksum) != checksum:
                parted[key] = (
                    f"ranks {rank} and {other} save different plain tensors under one key, and the "
                    "checkpoint keeps only one of them"
                )
    return parted
