"""Making one call in a child process, so that a crash costs only that call."""

import faulthandler
import io
import os
import select
import signal
from typing import Any

import torch

from ..errors import describe
from ..torchapi import schemas
from ..torchapi.trees import replace

_PATIENCE_SECONDS = 60


class UnsafeCall(RuntimeError):
    """Raised in place of a call that could crash the process, or that crashed a child."""


def _serve(op: schemas.Overload, args: Any, kwargs: Any, pipe: int) -> None:
    for crash in (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS):
        signal.signal(crash, signal.SIG_DFL)
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    torch.set_num_threads(1)  # the parent's thread pool did not come along
    try:
        answer = [op(*args, **kwargs), schemas.written_tensors(op, args, kwargs), ""]
    except Exception as error:
        answer = [None, [], describe(error)]
    buffer = io.BytesIO()
    torch.save(answer, buffer)
    with open(pipe, "wb") as file:
        file.write(buffer.getvalue())


def _answer_of_child(op: schemas.Overload, args: Any, kwargs: Any) -> bytes:
    """Empty if it crashes or hangs."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            _serve(op, args, kwargs, writing)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as file:
        try:
            return file.read() if select.select([file], [], [], _PATIENCE_SECONDS)[0] else b""
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def survives(op: schemas.Overload, args: Any, kwargs: Any) -> bool:
    return bool(_answer_of_child(op, args, kwargs))


def call_in_child(op: schemas.Overload, args: Any, kwargs: Any) -> Any:
    data = _answer_of_child(op, args, kwargs)
    if not data:
        raise UnsafeCall(f"{op} crashes its process")
    result, written, error = torch.load(io.BytesIO(data), weights_only=True)
    if error:
        raise RuntimeError(error.removeprefix("RuntimeError: "))
    ours = dict(zip(map(id, written), schemas.written_tensors(op, args, kwargs), strict=True))
    for tensor in written:
        ours[id(tensor)].resize_as_(tensor).copy_(tensor)
    return replace(result, torch.Tensor, lambda tensor: ours.get(id(tensor), tensor))
