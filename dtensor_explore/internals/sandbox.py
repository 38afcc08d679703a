"""Leaving the user's kernel as it was found."""

import copy
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from . import memo
from .private import expecting_known_api, private

_lock = threading.RLock()  # the patches are process-wide
_inside = False
_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if before is not _ABSENT:
            setattr(owner, name, before)
        elif name in vars(owner):
            delattr(owner, name)


def quietly(function: Callable[[], Any]) -> None:
    """Run it so that kernels' warnings become Python's, which a sandbox ignores.

    Torch prints them unless one of its own bindings is on this thread's stack, as `apply_` is here.
    """

    def callback(value: float) -> float:
        function()
        return value

    torch.zeros(1, device="cpu").apply_(callback)


def _keep_generators(stack: ExitStack) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    else:  # torch.manual_seed leaves a seed for CUDA to pick up when it starts
        pending = copy.copy(torch.cuda._lazy_seed_tracker)
        stack.enter_context(patched(torch.cuda, "_lazy_seed_tracker", pending))


def _keep_schema_infos(stack: ExitStack) -> None:
    """DTensor adds to this registry whenever it first decomposes an op."""
    infos, before = private.schema_infos, set(private.schema_infos)
    stack.callback(lambda: [infos.pop(op) for op in infos.keys() - before])


@contextmanager
def sandbox() -> Iterator[None]:
    """Run ops and ask DTensor with caches of our own, quietly, and undo every side effect."""
    global _inside
    with _lock, ExitStack() as stack:
        if not _inside:
            private.resolve()
            stack.callback(globals().update, _inside=False)
            _inside = True
            with expecting_known_api():
                _keep_generators(stack)
                _keep_schema_infos(stack)
                for owner, name, value in memo.patches():
                    stack.enter_context(patched(owner, name, value))
                # Ranks run in fresh threads, so the unsplit call gets a fresh thread's modes too.
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
                stack.enter_context(torch._C._DisableAutocast())
            # Odd pieces make kernels warn about data that the user never passed.
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(np.errstate(all="ignore"))
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.ERROR)
        yield
