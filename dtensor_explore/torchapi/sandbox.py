"""Leaving the user's kernel as it was found."""

import copy
import functools
import gc
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from .. import interrupts
from . import compiler, memo
from .private import expecting_known_api, patched, private
from .schemas import Overload


class Setting(NamedTuple):
    """One piece of process-wide state, as the way to read it and the way to write it back."""

    read: Callable[[], Any]  # gives a value that later changes leave alone
    write: Callable[[Any], Any]


def read_all(settings: Sequence[Setting]) -> list[Any]:
    return [setting.read() for setting in settings]


def write_all(settings: Sequence[Setting], values: Sequence[Any]) -> None:
    for setting, value in zip(settings, values, strict=True):
        setting.write(value)


def _attribute(owner: object, name: str) -> Setting:
    return Setting(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _flag(read: Callable[[], Any], write: Callable[[Any], Any]) -> Setting:
    """Written only when it differs, since some setters do more than set."""
    return Setting(read, lambda value: read() == value or write(value))


def _table(table: dict[Any, Any]) -> Setting:
    def write(entries: dict[Any, Any]) -> None:
        table.clear()  # in place, as the dispatcher holds on to it
        table.update(entries)

    return _flag(table.copy, write)


def under_loss_parallel(op: Overload = torch.ops.aten.nll_loss_forward.default) -> bool:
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
    # Torch refuses once a backend's own `fp32_precision` was set, which counts.
    except RuntimeError:
        return "highest"


_Result = TypeVar("_Result")
_lock = threading.RLock()  # the patches are process-wide
_open: list[ExitStack] = []  # the clean-ups of the sandbox that is open


def with_python_warnings(function: Callable[[], _Result]) -> _Result:
    """Run it so that kernels' warnings become Python's, which a sandbox ignores.

    Torch prints them unless one of its own bindings is on this thread's stack, as `apply_` is here.
    """
    results = []

    def callback(value: float) -> float:
        results.append(function())
        return value

    torch.zeros(1, device="cpu").apply_(callback)
    return results[0]


@functools.cache
def start_autograd() -> None:
    """On a CUDA build with no GPU, fake tensors make up devices. A first backward pass after that
    would start a thread for each, and leave the user's process unsafe to fork."""
    if torch.backends.cuda.is_built() and not torch.cuda.device_count():
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).backward()


def _keep_settings(stack: ExitStack) -> None:
    kept = process_settings()
    stack.callback(write_all, kept, read_all(kept))
    if not torch.cuda.is_initialized():  # torch.manual_seed leaves a seed for CUDA to pick up
        pending = copy.copy(torch.cuda._lazy_seed_tracker)
        stack.enter_context(patched(torch.cuda, "_lazy_seed_tracker", pending))


def _keep_schema_infos(stack: ExitStack) -> None:
    """DTensor adds to this registry whenever it first decomposes an op."""
    infos, before = private.schema_infos, set(private.schema_infos)
    stack.callback(lambda: [infos.pop(op) for op in infos.keys() - before])


@contextmanager
def sandbox() -> Iterator[None]:
    """Run ops and ask DTensor with caches of our own, quietly, and undo every side effect."""
    with _lock:
        if _open:
            yield
            return
        with interrupts.reraising_interrupts(), interrupts.UninterruptibleExitStack() as stack:
            private.resolve()
            start_autograd()
            with interrupts.uninterruptible():
                stack.callback(_open.clear)
                _open.append(stack)
                _set_up(stack)
            interrupts.raise_if_pending()
            yield


def _set_up(stack: ExitStack) -> None:
    with expecting_known_api():
        _keep_settings(stack)
        _keep_schema_infos(stack)
        for owner, name, value in memo.patches():
            stack.enter_context(patched(owner, name, value))
        stack.enter_context(compiler.watching())
        # Ranks run in fresh threads, so the unsplit call gets a fresh thread's modes too.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(private.without_autocast())
    torch.set_anomaly_enabled(False)  # its own checks raise on DTensors, before any gradient
    # Odd pieces make kernels warn about data that the user never passed.
    stack.enter_context(warnings.catch_warnings(action="ignore"))
    stack.enter_context(np.errstate(all="ignore"))
    # Or the collector would scan torch's million objects, for a tenth of our time.
    if not gc.get_freeze_count():
        stack.callback(gc.unfreeze)
        gc.freeze()
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.ERROR)


def lend_cpu_kernel(op: Overload, kernel: Callable[..., Any]) -> None:
    """For as long as the sandbox is open."""
    library = torch.library.Library(op.namespace, "IMPL")
    _open[0].callback(library._destroy)
    library.impl(op, kernel, "CPU")
