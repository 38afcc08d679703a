"""State that belongs to a process, and so must be swapped between ranks and given back."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _python_dispatch

from .private import private


class Setting(NamedTuple):
    """One piece of process-wide state, as the way to read it and the way to write it back."""

    read: Callable[[], Any]  # gives a value that later changes leave alone
    write: Callable[[Any], Any]


def read_all(settings: Sequence[Setting]) -> list[Any]:
    return [setting.read() for setting in settings]


def write_all(settings: Sequence[Setting], values: Sequence[Any]) -> None:
    for setting, value in zip(settings, values, strict=True):
        setting.write(value)


def _attribute(owner: Any, name: str) -> Setting:
    return Setting(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _flag(read: Callable[[], Any], write: Callable[[Any], Any]) -> Setting:
    """Written only when it differs, since some setters do more than set."""
    return Setting(read, lambda value: read() == value or write(value))


def _table(table: dict[Any, Any]) -> Setting:
    def write(entries: dict[Any, Any]) -> None:
        table.clear()  # in place, as the dispatcher holds on to it
        table.update(entries)

    return _flag(table.copy, write)


def under_loss_parallel(op: Any = torch.ops.aten.nll_loss_forward.default) -> bool:
    """Whether `loss_parallel()` has taken this op over."""
    return getattr(private.handlers.get(op), "__module__", "").endswith(".parallel.loss")


def loss_parallel() -> Any:
    from torch.distributed.tensor import parallel  # slow to import, and seldom needed

    return parallel.loss_parallel()


def mode_flags() -> list[Setting]:
    """Dispatch modes belong to a thread, but note in globals that they are on."""
    quiet = "_is_in_any_mode_without_ignore_compile_internals"

    def write(value: bool) -> None:
        setattr(_python_dispatch, quiet, value)
        torch._C._dynamo.guards.set_is_in_mode_without_ignore_compile_internals(value)

    return [
        _attribute(_python_dispatch, "_is_in_torch_dispatch_mode"),
        _attribute(_python_dispatch, "_is_in_non_infra_torch_dispatch_mode"),
        _flag(lambda: getattr(_python_dispatch, quiet), write),
    ]


def process_settings() -> list[Setting]:
    generators = [
        Setting(torch.get_rng_state, torch.set_rng_state),
        Setting(random.getstate, random.setstate),
        Setting(np.random.get_state, np.random.set_state),
        _attribute(private.random, "_rng_tracker"),
    ]
    if torch.cuda.is_initialized():
        generators.append(Setting(torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all))
    return [*mode_flags(), *generators, _table(private.handlers), *torch_flags()]


def torch_flags() -> list[Setting]:
    """The switches that change what torch computes. Their values can be pickled."""
    c: Any = torch._C
    kernels = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    return [
        *(
            _flag(getattr(c, f"_get_{kernel}_sdp_enabled"), getattr(c, f"_set_sdp_use_{kernel}"))
            for kernel in kernels
        ),
        _flag(c._get_sdp_priority_order, c._set_sdp_priority_order),
        _flag(c._get_mkldnn_enabled, c._set_mkldnn_enabled),
        _flag(torch.get_default_dtype, torch.set_default_dtype),
        _flag(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda flags: torch.set_anomaly_enabled(*flags),
        ),
        _flag(
            lambda: (
                c._get_deterministic_algorithms(),
                c._get_deterministic_algorithms_warn_only(),
            ),
            lambda flags: c._set_deterministic_algorithms(flags[0], warn_only=flags[1]),
        ),
    ]


def set_write_count(tensor: torch.Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


@contextmanager
def fresh_memory_as_nan() -> Iterator[None]:
    """Inside the block, torch fills what it allocates with NaN or with the largest integer."""
    c: Any = torch._C
    before = c._get_deterministic_algorithms(), c._get_deterministic_algorithms_warn_only()
    c._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        c._set_deterministic_algorithms(before[0], warn_only=before[1])
