"""Choosing the process that forks the ranks: this one if that is safe, or else a new interpreter."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import psutil
import torch

from .. import interrupts
from ..calls.guards import answer_of_child, end_with_parent
from ..errors import ExploreError
from ..torchapi import carry, gloo
from .processes import Launcher
from .rank_process import Warned

_Result = TypeVar("_Result")
FORK_SERVER_VARIABLE = "DTENSOR_EXPLORE_FORK_SERVER"
_SERVER = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"
)


def launch(
    work: Callable[[Launcher], _Result], on_cpu: bool = True, forks_ranks: bool = True
) -> _Result:
    """Call `work` with a launcher, and give the warnings of its processes here, once each.

    What it returns has a `reason`, which says why the ranks failed if they did. Without
    `forks_ranks`, the one fork only starts new interpreters.
    """
    if not hasattr(os, "fork"):
        raise ExploreError("The ranks are forked processes, so this needs Linux, macOS or WSL.")
    with interrupts.reraising_interrupts(), interrupts.UninterruptibleExitStack() as undo:
        folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="dtensor-explore-"))
        launcher = Launcher(folder, on_cpu)
        if not forks_ranks and sys.platform == "linux":
            result = work(launcher)
        elif _can_fork():
            with interrupts.deferred():  # a module that is half imported would stay so
                gloo.import_what_ranks_need()
            result = work(launcher)
        else:
            result, launcher = _on_fork_server(work, launcher)
    for warned in launcher.warned.values():
        warnings.warn_explicit(*warned)
    return result


def _can_fork() -> bool:
    """On a machine with a GPU, autograd refuses to run in a fork once the parent has used it."""
    if os.environ.get(FORK_SERVER_VARIABLE) == "1":
        return False
    if sys.platform != "linux" or torch.cuda.is_initialized():
        return False
    with interrupts.deferred():
        return bool(answer_of_child(_one_backward_pass))


def _one_backward_pass() -> bytes:
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()
    return b"done"


def _on_fork_server(work: Callable[[Launcher], Any], launcher: Launcher) -> Any:
    folder = Path(launcher.folder)
    (folder / "work").write_bytes(carry.pack((work, launcher)))
    with interrupts.UninterruptibleExitStack() as undo:
        with interrupts.deferred(), open(folder / "log", "wb") as log:
            command = [sys.executable, "-c", _SERVER, str(folder), *map(str, sys.path)]
            server = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            undo.callback(_end_server, server)
        interrupts.raise_if_pending()
        server.wait()
    if not (folder / "result").exists():
        told = (folder / "log").read_text("utf-8", "replace")[-3000:]
        raise RuntimeError(f"The fork server ended with status {server.returncode}:\n{told}")
    result = pickle.loads((folder / "result").read_bytes())
    if isinstance(result, ExploreError):
        raise result
    return result


def _end_server(server: subprocess.Popen[bytes]) -> None:
    if server.poll() is None:
        server.send_signal(signal.SIGSTOP)  # so that it forks no more
        ranks = psutil.Process(server.pid).children(recursive=True)
        for process in (*ranks, server):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def serve(folder: str) -> None:
    """The main function of the fork server, which serves one call."""
    end_with_parent()  # the ranks then end themselves, and remove the folder
    gloo.import_what_ranks_need()
    lacking_ops: list[str] = []
    result: Any
    try:
        with warnings.catch_warnings(record=True) as not_carried:
            (work, launcher), lacking_ops = carry.unpack(Path(folder, "work").read_bytes())
        for each in not_carried:
            text = str(each.message)
            launcher.warned["", text] = Warned(text, each.category, each.filename, each.lineno)
        result = (work(launcher), launcher)
        failure = result[0].reason
    except ExploreError as error:
        result, failure = error, str(error)
    result = carry.lacking_ops_error(lacking_ops, failure) or result
    Path(folder, "result").write_bytes(cloudpickle.dumps(result))
    os._exit(0)
