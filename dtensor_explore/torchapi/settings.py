"""State that belongs to a process, and so must be swapped between ranks and given back."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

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
        setattr(private.python_dispatch, quiet, value)
        private.set_is_in_mode(value)

    return [
        _attribute(private.python_dispatch, "_is_in_torch_dispatch_mode"),
        _attribute(private.python_dispatch, "_is_in_non_infra_torch_dispatch_mode"),
        _flag(lambda: getattr(private.python_dispatch, quiet), write),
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
    attention = [
        _flag(
            getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{kernel}_sdp"),
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    ]
    return [
        *attention,
        _flag(private.get_overrideable_sdp, private.set_overrideable_sdp),
        _flag(private.get_sdp_priority, private.set_sdp_priority),
        _flag(private.get_mkldnn, private.set_mkldnn),
        _flag(torch.get_default_dtype, torch.set_default_dtype),
        _flag(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda flags: torch.set_anomaly_enabled(*flags),
        ),
        _flag(_read_determinism, _write_determinism),
    ]


def _read_determinism() -> tuple[bool, bool]:
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), only_warns


def _write_determinism(flags: tuple[bool, bool]) -> None:
    """The public setter would import the compiler."""
    private.set_deterministic(flags[0], warn_only=flags[1])


def set_write_count(tensor: torch.Tensor, count: int) -> None:
    private.set_version_counter((tensor,), (count,))


@contextmanager
def fresh_memory_as_nan() -> Iterator[None]:
    """Inside the block, torch fills what it allocates with NaN or with the largest integer."""
    before = _read_determinism()
    _write_determinism((True, True))
    try:
        yield
    finally:
        _write_determinism(before)


def compiler_flags() -> list[Setting]:
    """The switches that a new interpreter must be given, but that are too slow to swap with a turn."""
    backends: Any = torch.backends
    products = (backends.mkldnn.matmul, backends.cuda.matmul)
    return [
        _flag(_read_matmul_precision, torch.set_float32_matmul_precision),
        *(_attribute(backend, "fp32_precision") for backend in products),
        _flag(private.dynamo_config.save_config, private.dynamo_config.load_config),
    ]


def _read_matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except (
        RuntimeError
    ):  # torch refuses once a backend's own `fp32_precision` was set, which counts
        return "highest"
