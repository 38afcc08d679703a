"""Seeing plain parameters that were equal on several ranks, and part at an optimizer's step.

No DTensor speaks for them, so they may be meant to: but far more often a reduction is missing.
"""

import gc
import itertools
import re
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..calls.copies import raw_bytes
from ..text import at_line
from ..torchapi.convert import is_dtensor
from ..torchapi.modes import unwatched
from .training import has_values
from .user_lines import current_line

_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@dataclass
class History:
    """What one rank's copy of one parameter held."""

    name: str
    line: str  # of its first step
    steps: int = 0
    checksums: dict[int, int] = field(default_factory=dict)  # by the number of steps before


class ParameterWatcher:
    """Takes a checksum of each plain parameter at first, after 1, 2, 4, 8... steps, and at last."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[weakref.ref[torch.Tensor], History]] = {}  # by `id`
        self._histories: list[History] = []
        self._stepping: Any = None  # the outermost optimizer, as one may wrap another

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
        ):
            yield

    def histories(self) -> list[History]:
        for reference, history in self._watched.values():
            _note(reference(), history)
        return self._histories

    def _history_of(self, parameter: torch.Tensor) -> History | None:
        reference, history = self._watched.get(id(parameter), (None, None))
        return history if reference and reference() is parameter else None

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        self._stepping = self._stepping or optimizer
        new = [p for p in _plain_parameters(self._stepping) if self._history_of(p) is None]
        names, line = _names_in_modules(new) if new else {}, current_line()
        for parameter in new:
            name = names.get(id(parameter), f"parameter {len(self._histories)}")
            history = History(name, line)
            self._watched[id(parameter)] = weakref.ref(parameter), history
            self._histories.append(history)
            _note(parameter, history)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if optimizer is not self._stepping:
            return
        self._stepping = None
        for parameter in _plain_parameters(optimizer):
            history = self._history_of(parameter)
            if history is not None:
                history.steps += 1
                if history.steps.bit_count() == 1:
                    _note(parameter, history)


def _plain_parameters(optimizer: Any) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if not is_dtensor(p)]


def _note(parameter: torch.Tensor | None, history: History) -> None:
    if parameter is not None and has_values(parameter):
        with unwatched():
            history.checksums[history.steps] = zlib.crc32(raw_bytes(parameter.to_dense()).data)


def _names_in_modules(parameters: Sequence[torch.Tensor]) -> dict[int, str]:
    """By `id`, each one's name in the outermost module that holds it."""
    gc.unfreeze()  # or the collector would hide what a forked rank has inherited
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    gc.freeze()
    wanted = set(map(id, parameters))
    names: dict[int, str] = {}
    for module in modules:
        is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel)
        if is_wrapper or "_parameters" not in vars(module):
            continue
        for name, parameter in module.named_parameters():
            if id(parameter) in wanted:
                names[id(parameter)] = max(
                    _WRAPPERS.sub("", name), names.get(id(parameter), ""), key=len
                )
    return names


def parted_parameters(by_rank: Sequence[Sequence[History]]) -> dict[str, str]:
    """By name, how each parameter parts that two ranks start with the same values of."""
    alike: dict[tuple[str, int, int], list[tuple[int, History]]] = {}
    for rank, histories in enumerate(by_rank):
        namesakes: dict[str, int] = {}  # as two models have
        for history in histories:
            namesakes[history.name] = namesakes.get(history.name, 0) + 1
            if 0 in history.checksums:
                key = (history.name, namesakes[history.name], history.checksums[0])
                alike.setdefault(key, []).append((rank, history))
    parted: dict[str, str] = {}
    for (name, *_), copies in alike.items():
        for (rank, ours), (other, theirs) in itertools.pairwise(copies):
            if any(theirs.checksums.get(n, own) != own for n, own in ours.checksums.items()):
                parted.setdefault(
                    name,
                    f"ranks {rank} and {other} start with equal values of this plain parameter, and "
                    f"differ after the optimizer's step{at_line(ours.line)}",
                )
    return parted
