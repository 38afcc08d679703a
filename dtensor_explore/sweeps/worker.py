"""Exploring one op in a process of its own, so that nothing it does can cost more than that op."""

import dataclasses
import io
import multiprocessing
import os
import pkgutil
import threading
import time
from concurrent import futures
from types import ModuleType
from typing import Any

import cloudpickle
import loky
import psutil
import torch
from loky.process_executor import TerminatedWorkerError

from ..capture.sample import refused
from ..errors import ExploreError, describe
from ..ops.options import Options
from ..ops.records import Study
from ..ops.subjects import explore_opinfo, untested_block
from ..progress import Progress
from ..table import frame
from ..table.storage import to_bytes
from ..torchapi import opinfo, schemas
from ..torchapi.sandbox import quietly, sandbox

_IDLE_SECONDS = 20  # after which a worker that nobody has closed ends by itself
_STARTUP_SECONDS = 600
_STOPPED = "stopped: it took more than"


@dataclasses.dataclass(frozen=True)
class Limits:
    seconds: float
    gigabytes: float

    @property
    def too_slow(self) -> str:
        return f"{_STOPPED} {self.seconds:g} s; raise timeout="

    @property
    def too_large(self) -> str:
        return f"{_STOPPED} {self.gigabytes:g} GB; raise max_memory="

    def might_lift(self, reason: str) -> bool:
        """Whether an op that got this reason was stopped under other limits than these."""
        return reason.startswith(_STOPPED) and reason not in (self.too_slow, self.too_large)


def untested(name: str, options: Options, reason: str) -> bytes:
    study = Study(refused(name, "", (), reason), name, 0, options)
    return to_bytes(frame.build([untested_block(study, reason)]))


def _follow(parent: psutil.Process) -> None:
    while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
        time.sleep(1)


def _end_with_parent() -> None:
    """A killed sweep must not leave a worker behind in the middle of a long op."""
    try:
        _follow(psutil.Process(os.getppid()))
    finally:
        os._exit(1)


class _SetupPickler(cloudpickle.Pickler):
    """`torch.ops` and its operators cannot be pickled, so they travel by name."""

    def reducer_override(self, value: Any) -> Any:
        if schemas.is_operator(value):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        if isinstance(value, ModuleType) and value.__name__.startswith("torch."):
            return pkgutil.resolve_name, (value.__name__.replace(".", ":", 1),)
        return super().reducer_override(value)


def pack_setup(setup: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        _SetupPickler(buffer).dump(setup)
    except Exception as error:
        raise ExploreError(f"setup cannot be sent to a worker: {describe(error)}") from error
    return buffer.getvalue()


def _start(packed_setup: bytes) -> int:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # Loky would replace a worker that grows, with one that we have neither set up nor watch.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")
    torch.set_num_threads(1)
    Progress.enabled = False
    with sandbox():
        opinfo.database()
    if (setup := cloudpickle.loads(packed_setup)) is not None:
        setup()
    return os.getpid()


def _explore(name: str, options: Options) -> bytes:
    try:
        with sandbox():
            return to_bytes(frame.build(quietly(lambda: explore_opinfo(name, options)).blocks))
    except Exception as error:
        return untested(name, options, describe(error))


class Worker:
    """A loky pool of one process, which is replaced whenever it has to be killed."""

    def __init__(self) -> None:
        self._pool: Any = None
        self._process: psutil.Process | None = None
        self._last_used = 0.0
        self._setup = b""
        self.cancelled = False

    def _ready(self, setup: bytes) -> psutil.Process:
        fresh = time.monotonic() - self._last_used < _IDLE_SECONDS / 2
        if self._process is None or not fresh or setup != self._setup:
            self.close()
            # Dask's workers are daemons, which may not start processes. Ours end with their parent.
            multiprocessing.current_process().daemon = False
            self._pool, self._setup = loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS), setup
            started = self._pool.submit(_start, setup)
            self._process = psutil.Process(self._wait(started, Limits(_STARTUP_SECONDS, 0)))
        return self._process

    def _wait(self, future: "futures.Future[Any]", limits: Limits) -> Any:
        deadline = time.monotonic() + limits.seconds
        while not futures.wait([future], timeout=0.1).done:
            if self.cancelled:
                raise futures.CancelledError
            if time.monotonic() > deadline:
                raise TimeoutError(limits.too_slow)
            if self._process and self._resident() > limits.gigabytes * 2**30:
                raise MemoryError(limits.too_large)
        return future.result()

    def _resident(self) -> int:
        assert self._process is not None
        try:
            return int(self._process.memory_info().rss)
        except psutil.NoSuchProcess:
            return 0  # the pool is about to report how it died

    def explore(self, name: str, options: Options, limits: Limits, setup: bytes) -> bytes:
        try:
            self._ready(setup)
        except BaseException:
            self.close()
            raise
        try:
            data: bytes = self._wait(self._pool.submit(_explore, name, options), limits)
        except (TerminatedWorkerError, TimeoutError, MemoryError) as error:
            self.close()
            codes = str(error).partition("exit codes of the workers are ")[2].partition("\n")[0]
            died = isinstance(error, TerminatedWorkerError)
            why = f"its process crashed, with exit code {codes}" if died else str(error)
            return untested(name, options, why)
        self._last_used = time.monotonic()
        if self._resident() > limits.gigabytes * 2**29:  # torch's caches only ever grow
            self.close()
        return data

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
        self._pool = self._process = None


_here = threading.local()
workers: dict[str, list[Worker]] = {}  # by sweep, so that one in this process can end its own


def explore_isolated(name: str, options: Options, limits: Limits, setup: bytes, run: str) -> bytes:
    """The task that a sweep hands to its executor. Each thread keeps one worker for a sweep."""
    if getattr(_here, "run", None) != run:
        if hasattr(_here, "worker"):
            _here.worker.close()
        _here.run, _here.worker = run, Worker()
        workers.setdefault(run, []).append(_here.worker)
    worker: Worker = _here.worker
    return worker.explore(name, options, limits, setup)
