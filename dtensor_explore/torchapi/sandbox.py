"""Leaving the user's kernel as it was found."""

import copy
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from .. import interrupts
from . import compiler, memo, settings
from .patch import patched
from .private import expecting_known_api, private

_Result = TypeVar("_Result")
_lock = threading.RLock()  # the patches are process-wide
_open: list[ExitStack] = []  # the clean-ups of the sandbox that is open


def quietly(function: Callable[[], _Result]) -> _Result:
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
    kept = settings.process_settings()
    stack.callback(settings.write_all, kept, settings.read_all(kept))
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
        with interrupts.remembered(), interrupts.Undo() as stack:
            private.resolve()
            start_autograd()
            with interrupts.deferred():
                stack.callback(_open.clear)
                _open.append(stack)
                _set_up(stack)
            interrupts.raise_if_seen()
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
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.ERROR)


def lend_cpu_kernel(op: Any, kernel: Callable[..., Any]) -> None:
    """For as long as the sandbox is open."""
    library = torch.library.Library(op.namespace, "IMPL")
    _open[0].callback(library._destroy)
    library.impl(op, kernel, "CPU")
