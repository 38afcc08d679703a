"""Exploring one op in a process of its own, so that nothing it does can cost more than that op."""

import io
import math
import multiprocessing
import os
import signal
import threading
import time
from concurrent import futures
from typing import Any, NamedTuple

import cloudpickle
import loky
import psutil
import torch
from loky.process_executor import TerminatedWorkerError

from ..calls.isolate import end_with_parent
from ..calls.sample import refused
from ..engine.options import Options
from ..engine.pipeline import explore_opinfo, untested_case
from ..engine.records import CaseData, SampleInfo
from ..errors import ExploreError, describe
from ..progress import Progress
from ..table import frame
from ..table.storage import to_bytes
from ..torchapi import opinfo
from ..torchapi.carry import Pickler
from ..torchapi.sandbox import quietly, sandbox

_IDLE_SECONDS = 20  # after which a worker that nobody has closed ends by itself
_STARTUP_SECONDS = 600


class Limits(NamedTuple):
    """What one op may take."""

    seconds: float
    gigabytes: float


class Task(NamedTuple):
    """One op for a worker to explore."""

    name: str
    options: Options
    limits: Limits
    setup: bytes  # the user's function, pickled
    sweep_id: str


def _saved(task: Task, cases: list[CaseData]) -> bytes:
    """The op's table as a file, which records the limits that it was made under."""
    return to_bytes(frame.build(cases), {"limits": {task.name: task.limits}})


def _untested(task: Task, reason: str) -> bytes:
    sample_info = SampleInfo(refused(task.name, "", (), reason), task.name, 0, task.options)
    return _saved(task, [untested_case(sample_info, reason)])


def pack_setup(setup: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        Pickler(buffer).dump(setup)
    except Exception as error:
        raise ExploreError(f"setup cannot be sent to a worker: {describe(error)}") from error
    return buffer.getvalue()


def _start(packed_setup: bytes) -> int:
    end_with_parent()
    # Loky would replace a worker that grows, with one that we have neither set up nor watch.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")
    torch.set_num_threads(1)
    Progress.enabled = False
    with sandbox():
        opinfo.database()
    setup = cloudpickle.loads(packed_setup)
    if setup is not None:
        setup()
    return os.getpid()


def _explore(task: Task) -> bytes:
    try:
        with sandbox():
            return _saved(task, quietly(lambda: explore_opinfo(task.name, task.options)).cases)
    except ExploreError as error:
        return _untested(task, describe(error))
    except Exception as error:  # it must not end a sweep of hours, nor pass for the op's doing
        return _untested(task, f"dtensor_explore itself failed, with {describe(error)}")


def _how_it_crashed(exit_code: int | None) -> str:
    if exit_code is not None and -exit_code in list(signal.Signals):
        return f"its process crashed with {signal.Signals(-exit_code).name}"
    return f"its process crashed, with exit code {exit_code}"


class Worker:
    """A loky pool of one process, which is replaced whenever it has to be killed."""

    def __init__(self) -> None:
        self._pool: Any = None
        self._process: Any = None  # multiprocessing's handle, once the process has started
        self._last_used = 0.0
        self.cancelled = False

    def explore(self, task: Task) -> bytes:
        if self._process is None or time.monotonic() - self._last_used > _IDLE_SECONDS / 2:
            self._restart(task.setup)
        process = self._process
        try:
            data: bytes = self._wait(self._pool.submit(_explore, task), task.limits)
        except TerminatedWorkerError:
            self.close()
            return _untested(task, _how_it_crashed(process.exitcode))
        except (TimeoutError, MemoryError) as error:
            self.close()
            return _untested(task, str(error))
        self._last_used = time.monotonic()
        if self._gigabytes() > task.limits.gigabytes / 2:  # torch's caches only ever grow
            self.close()
        return data

    def _restart(self, setup: bytes) -> None:
        self.close()
        # Dask's workers are daemons, which may not start processes. Ours end with their parent.
        multiprocessing.current_process().daemon = False
        self._pool = loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS)
        try:
            pid = self._wait(self._pool.submit(_start, setup), Limits(_STARTUP_SECONDS, math.inf))
        except BaseException:
            self.close()
            raise
        self._process = self._pool._processes[pid]

    def _wait(self, future: "futures.Future[Any]", limits: Limits) -> Any:
        deadline = time.monotonic() + limits.seconds
        while not futures.wait([future], timeout=0.1).done:
            if self.cancelled:
                raise futures.CancelledError
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"stopped: it took more than {limits.seconds:g} s; raise timeout="
                )
            if self._gigabytes() > limits.gigabytes:
                raise MemoryError(
                    f"stopped: it took more than {limits.gigabytes:g} GB; raise max_memory="
                )
        return future.result()

    def _gigabytes(self) -> float:
        """The memory that the process holds."""
        if self._process is None:
            return 0
        try:
            return float(psutil.Process(self._process.pid).memory_info().rss / 2**30)
        except psutil.NoSuchProcess:
            return 0  # the pool is about to report how it died

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
        self._pool = self._process = None


_this_thread = threading.local()
workers: dict[str, list[Worker]] = {}  # by sweep, so that one in this process can end its own


def explore_isolated(task: Task) -> bytes:
    """What a sweep hands to its executor. Each thread keeps one worker for a sweep."""
    if getattr(_this_thread, "sweep_id", None) != task.sweep_id:
        if hasattr(_this_thread, "worker"):
            _this_thread.worker.close()
        _this_thread.sweep_id, _this_thread.worker = task.sweep_id, Worker()
        workers.setdefault(task.sweep_id, []).append(_this_thread.worker)
    worker: Worker = _this_thread.worker
    return worker.explore(task)
