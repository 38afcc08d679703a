"""The life of one rank's process: it detaches from its parent, runs its job and tells its parent."""

import faulthandler
import functools
import gc
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np
import torch

from ..errors import ExploreError, describe
from ..ranks.matching import Announced, Collective
from ..text import quote_site
from ..torchapi import gloo
from ..torchapi.on_cpu import hide_gpus
from ..torchapi.portable import attention_as_on_gpus
from ..torchapi.sites import current_line, line_of_error
from .collectives import Announcer

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
LAUNCHER = -1  # in place of a rank, for the process of torch's launcher
_WATCH_SECONDS = 0.25
_IDLE_POLLS = 5  # in a row, so that a process which only waits for a core is not taken for idle
_IDLE_SHARE = 0.1  # of a core; gloo's own threads use a little while a rank waits


Job = Callable[["RankProcess"], Any]  # what a process runs; its result goes to the parent


class Returned(NamedTuple):
    """The message that a job is over, with its result."""

    value: Any


class Started(NamedTuple):
    """The message from a rank that torch's launcher has started."""

    pid: int


class Died(NamedTuple):
    """The launcher's message that one of its ranks has ended by itself."""

    rank: int
    exit_code: int


class Waiting:
    """The message that the program is over on this rank, which now waits for the others."""


class Noted(NamedTuple):
    """The message with a sentence for the report."""

    text: str
    gives_up: bool = False  # whether it says why the run cannot go on


class Raised(NamedTuple):
    """The message that a job ended with an exception."""

    text: str  # its type and message
    line: str  # the user's line, as path:number
    position: Any  # how far the job had got, in its own terms
    traceback: str
    is_refusal: bool  # an ExploreError, which the parent raises again
    by_gloo: bool  # whether a collective refused its arguments


class Warned(NamedTuple):
    """The message that the job gave a warning."""

    text: str
    category: type[Warning]
    filename: str
    number: int


class UsedGpuAttention:
    """The message that attention on DTensors went to the GPU's ops, which a repro must repeat."""


class Activity(NamedTuple):
    """The message that a process has begun or ceased to use the CPU."""

    is_idle: bool
    may_wait_for_ranks: bool = False  # whether some thread is where a collective would block it
    line: str = ""
    position: Any = None


class RankProcess:
    """What a job knows of the process that it runs in."""

    def __init__(self, rank: int, world_size: int | None, folder: str, pipe: Connection) -> None:
        self.rank = rank
        self.world_size = world_size  # None for a process that is no part of a group
        self.folder = folder  # private, shared by the ranks, and removed after the call
        self.position: Any = None  # the job may keep how far it has got here, for messages
        self.sent_bytes = 0  # handed to collectives so far
        self.sent_dtypes: set[torch.dtype] = set()
        self._noted: set[str] = set()
        self._pipe = pipe
        self._pipe_lock = threading.RLock()
        self._pid = os.getpid()

    def tell_parent(self, message: object) -> None:
        packed = cloudpickle.dumps(message)
        if os.getpid() == self._pid:  # and not in a data loader's worker
            # If the parent is gone, `_watch` sees that.
            with (
                self._pipe_lock,
                suppress(BrokenPipeError),
            ):
                self._pipe.send_bytes(packed)

    def announce(self, call: Collective) -> None:
        self.sent_bytes += call.sent_bytes
        self.sent_dtypes |= call.dtypes
        self.tell_parent(Announced(self.rank, call, current_line(), self.position))

    def note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.tell_parent(Noted(text))

    def give_up(self, why: str) -> None:
        """Tell the parent why the run cannot go on, and block until it ends this process."""
        self.tell_parent(Noted(why, gives_up=True))
        threading.Event().wait()  # an exception would reach the program's own handlers

    def wait_for_all(self) -> None:
        """Returns once every rank has got here. If one never does, the parent ends them all."""
        _flush()
        self.tell_parent(Waiting())
        while not os.path.exists(finished_path(self.folder)):
            time.sleep(0.005)

    def run_forked(self, job: Job, parent: int, on_cpu: bool) -> NoReturn:
        """Call it right after the fork. It never returns into the code that forked."""
        try:
            self._reset_after_fork()
            with torch.inference_mode(False), torch.enable_grad():
                value = self.run_job(job, parent, on_cpu)
            self.tell_parent(Returned(value))
        except BaseException as error:
            self.tell_parent(self._raised(error))
        finally:
            self._linger(parent)

    def run_job(self, job: Job, parent: int, on_cpu: bool = True) -> Any:
        """The job's value. If it raises, the parent is told, and this does not return.

        `torchapi/sites.py` knows this file and this method by name, as where a rank's stack starts.
        """
        try:
            self._set_up(on_cpu)
            threading.Thread(target=self._watch, args=(parent,), daemon=True).start()
            value = job(self)
            _flush()
            return value
        except BaseException as error:
            _flush()
            self.tell_parent(self._raised(error))
            self._linger(parent)

    def _linger(self, parent: int) -> NoReturn:
        """Other ranks may still need this one's side of an asynchronous collective."""
        try:
            while os.getpid() == self._pid and os.getppid() == parent:
                time.sleep(_WATCH_SECONDS)
            time.sleep(4 * _WATCH_SECONDS)  # for the watcher to clean up
        finally:
            os._exit(1)

    def _raised(self, error: BaseException) -> Raised:
        line = line_of_error(error)
        is_refusal = isinstance(error, ExploreError)
        text = describe(error, limit=2000 if is_refusal else 300)
        if is_refusal and line and not error.__cause__:
            text += f" It was asked for{quote_site(line)}."
        frames = traceback.extract_tb(error.__traceback__)
        # Our interception of c10d's ops hands each on to gloo through `redispatch`.
        by_gloo = frames[-1].filename == gloo.__file__ or frames[-1].name == "redispatch"
        shown = "".join(traceback.format_exception(error))
        return Raised(text, line, self.position, shown, is_refusal, by_gloo)

    def _reset_after_fork(self) -> None:
        """Drop what a fork inherits, and take what torchrun would give a new process."""
        gc.freeze()  # or the collector would copy every page of the parent's
        gc.set_threshold(20_000)
        os.setsid()  # so that the parent can end this process along with those that it starts
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        torch.set_num_threads(1)  # with more, OpenMP hangs in a fork
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            os.environ.pop(name, None)
        if self.world_size is not None:
            os.environ.update(_torchrun_environment(self.rank, self.world_size))
        if self.rank != LAUNCHER:
            gloo.forget_the_parent()

    def _set_up(self, on_cpu: bool) -> None:
        self._redirect_output()
        if self.rank == LAUNCHER:
            return
        self._log_the_stack_at_death()
        gloo.import_what_ranks_need()
        if on_cpu:
            hide_gpus()
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(seed_for(self.rank))
        warnings.resetwarnings()  # the parent's filters decide
        warnings.showwarning = self._show_warning
        attention_as_on_gpus(functools.cache(lambda: self.tell_parent(UsedGpuAttention())))
        if self.world_size is not None:
            announcer = Announcer(self.rank, self.announce, self.note, self.give_up)
            gloo.use_gloo(self.folder, self.rank, self.world_size, announcer)

    def _redirect_output(self) -> None:
        output = os.open(
            output_path(self.folder, self.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND
        )
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        self._parents_streams = (sys.stdout, sys.stderr)  # kept, so that they are never flushed
        sys.stdout = sys.stderr = os.fdopen(1, "w", 1, "utf-8", "backslashreplace", closefd=False)

    def _log_the_stack_at_death(self) -> None:
        stack = os.open(stack_path(self.folder, self.rank), os.O_WRONLY | os.O_CREAT)
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGTERM, stack, all_threads=False, chain=True)

        def exit_with_stack(status: int, exit_now: Any = os._exit) -> None:
            if os.getpid() == self._pid:
                faulthandler.dump_traceback(stack, all_threads=False)
            exit_now(status)

        os._exit = exit_with_stack  # type: ignore[assignment]

    def _show_warning(
        self,
        message: object,
        category: type[Warning],
        filename: str,
        lineno: int,
        *rest: object,
        **more: object,
    ) -> None:
        self.tell_parent(Warned(str(message), category, filename, lineno))

    def _watch(self, parent: int) -> None:
        """On a thread of its own: report idleness, and end the process if its parent is gone."""
        told = Activity(False)
        used = time.process_time()
        idle_polls = 0
        try:
            while os.getppid() == parent:
                threading.Event().wait(_WATCH_SECONDS)
                used_before, used = used, time.process_time()
                activity = Activity(False)
                is_idle = used - used_before < _IDLE_SHARE * _WATCH_SECONDS
                idle_polls = idle_polls + 1 if is_idle else 0
                if idle_polls >= _IDLE_POLLS:
                    frames = sys._current_frames()
                    del frames[threading.get_ident()]
                    files = [frame.f_code.co_filename for frame in frames.values()]
                    line = current_line(frames.get(threading.main_thread().ident or 0))
                    waits = any(map(gloo.may_wait_for_ranks, files))
                    activity = Activity(True, waits, line, self.position)
                    del frames  # they hold the job's tensors
                if activity != told:
                    self.tell_parent(activity)
                    told = activity
        finally:
            if os.getppid() != parent:
                shutil.rmtree(os.path.dirname(self.folder), ignore_errors=True)
            os.killpg(0, signal.SIGKILL)


def seed_for(rank: int) -> int:
    """Real ranks have seeds of their own. These are fixed, so that a check can be repeated."""
    return 1_000_003 * (rank + 1)


def output_path(folder: str, rank: int) -> str:
    return os.path.join(folder, f"output{rank}")


def stack_path(folder: str, rank: int) -> str:
    return os.path.join(folder, f"stack{rank}")


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if not getattr(stream, "closed", False):
            stream.flush()


def _torchrun_environment(rank: int, world_size: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "TORCHELASTIC_RUN_ID": "none",
        "OMP_NUM_THREADS": "1",
        # Nothing listens here, as the ranks meet through files, but scripts read these two.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
    }


def pipe_path(folder: str, rank: int) -> str:
    return os.path.join(folder, f"pipe{rank}")


def finished_path(folder: str) -> str:
    return os.path.join(folder, "finished")
