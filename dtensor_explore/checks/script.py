"""Running a script as torchrun does: under torch's own launcher, with a new Python for each rank."""

import argparse
import atexit
import dataclasses
import os
import runpy
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import elastic_launch
from torch.distributed.run import config_from_args, parse_args

from ..torchapi.sites import OUR_FOLDER
from ..torchapi.trees import Args
from .on_rank import run_watched
from .rank_process import LOOPBACK, Died, RankProcess, Returned, Started, pipe_path

# What each rank's Python runs. It finds this package even where that is not installed.
_RANK = (
    f"import sys; sys.path[0] = {os.path.dirname(os.path.dirname(OUR_FOLDER))!r}; "
    f"from {__name__} import run_rank; del sys.path[0]; run_rank()"
)


def flags_for(path: str, args: Args, world_size: int) -> argparse.Namespace:
    """Torchrun's flags for a script and its arguments."""
    flags: argparse.Namespace = parse_args([f"--nproc-per-node={world_size}", path])
    flags.training_script_args = list(map(str, args))
    return flags


def start_ranks(flags: argparse.Namespace, process: RankProcess) -> None:
    """The job of the launcher's process. Ranks meet through files, whatever the flags say."""
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    config = dataclasses.replace(
        config_from_args(flags)[0],
        rdzv_backend="c10d",
        rdzv_endpoint=os.path.join(process.folder, "rendezvous"),
        rdzv_configs={"store_type": "file"},
        local_addr="127.0.0.1",
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(os.path.join(process.folder, "logs")),
    )
    kind = "module" if flags.module else "path"
    words = [process.folder, kind, flags.training_script, *flags.training_script_args]
    try:
        elastic_launch(config, sys.executable)("-u", "-c", _RANK, *words)
    except ChildFailedError as error:
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        # The launcher ends the other ranks with SIGTERM, once one has died.
        first = {rank: code for rank, code in codes.items() if code != -signal.SIGTERM}
        for rank, code in (first or dict([min(codes.items())])).items():
            process.tell_parent(Died(rank, code))


def run_rank() -> None:
    """The main function of a rank. Unless the script fails, Python then ends in its own way."""
    folder, kind, *sys.argv = sys.argv[1:]
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    pipe = Connection(os.open(pipe_path(folder, rank), os.O_WRONLY), readable=False)
    process = RankProcess(rank, world_size, folder, pipe)
    process.tell_parent(Started(os.getpid()))
    result: list[Any] = []
    # Registered before the script's own exit handlers, and so run after them.
    atexit.register(lambda: process.tell_parent(Returned(result[0])))
    result.append(
        process.run_job(lambda _: run_watched(process, lambda: _run_main(kind)), os.getppid())
    )


def _run_main(kind: str) -> None:
    """In the real `__main__`, so that its ops and rules last, and Python closes its files at the end."""
    try:
        if kind == "module":
            sys.path.insert(0, os.getcwd())
            runpy._run_module_as_main(sys.argv[0])  # type: ignore[attr-defined]  # as `python -m` does
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
            names = vars(sys.modules["__main__"])
            names["__file__"] = sys.argv[0]
            with open(sys.argv[0], "rb") as file:
                code = compile(file.read(), sys.argv[0], "exec")
            exec(code, names)
    except SystemExit as error:
        if error.code not in (0, None):
            raise
    threading._shutdown()  # type: ignore[attr-defined]  # Python's own wait for threads and pools
