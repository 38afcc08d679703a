"""Calling a function in a child process, so that a crash or a hang costs only that call."""

import faulthandler
import io
import os
import select
import signal
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..errors import describe
from ..torchapi import schemas
from ..torchapi.trees import replace

_PATIENCE_SECONDS = 60


class UnsafeCall(RuntimeError):
    """Raised in place of a call that could crash the process, or that crashed a child."""


def answer_of_child(function: Callable[[], bytes]) -> bytes:
    """What the function returns in a fork of this process; empty if it raises, crashes or hangs."""
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Python's, about forking beside threads
        child = os.fork()
    if not child:
        try:
            for crash in (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS):
                signal.signal(crash, signal.SIG_DFL)
            faulthandler.disable()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            torch.set_num_threads(1)  # the parent's thread pool did not come along
            with open(writing, "wb") as file:
                file.write(function())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as file:
        try:
            return file.read() if select.select([file], [], [], _PATIENCE_SECONDS)[0] else b""
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _saved_outcome(op: schemas.Overload, args: Any, kwargs: Any) -> bytes:
    try:
        outcome = [op(*args, **kwargs), schemas.written_tensors(op, args, kwargs), ""]
    except Exception as error:
        outcome = [None, [], describe(error)]
    buffer = io.BytesIO()
    torch.save(outcome, buffer)
    return buffer.getvalue()


def survives(op: schemas.Overload, args: Any, kwargs: Any) -> bool:
    return bool(answer_of_child(lambda: _saved_outcome(op, args, kwargs)))


def call_in_child(op: schemas.Overload, args: Any, kwargs: Any) -> Any:
    data = answer_of_child(lambda: _saved_outcome(op, args, kwargs))
    if not data:
        raise UnsafeCall(f"{op} crashes its process")
    result, written, error = torch.load(io.BytesIO(data), weights_only=True)
    if error:
        raise RuntimeError(error.removeprefix("RuntimeError: "))
    ours = dict(zip(map(id, written), schemas.written_tensors(op, args, kwargs), strict=True))
    for tensor in written:
        ours[id(tensor)].resize_as_(tensor).copy_(tensor)
    return replace(result, torch.Tensor, lambda tensor: ours.get(id(tensor), tensor))


def end_with_parent() -> None:
    """From now on, this process ends soon after its parent, even if that is killed."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
