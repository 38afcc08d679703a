"""Forking rank processes, following them, and saying how their run ended."""

import os
import pickle
import signal
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, TypeVar

import psutil

from .. import interrupts
from ..errors import ExploreError
from ..ranks.matching import Announced, CollectiveMatcher
from .endings import ProcessRun, RankState, how_the_run_ended
from .rank_process import (
    Activity,
    Raised,
    RankProcess,
    Returned,
    UsedGpuAttention,
    Warned,
    output_path,
    stack_path,
)
from .user_lines import line_in_dump

_Result = TypeVar("_Result")
MAX_PROCESSES = 64
_DEADLOCK_SECONDS = 1.5  # for which every rank must have waited for another
_GRACE_SECONDS = 3  # for the others to get to where they wait, once the run is known to fail
STALL_SECONDS = 120  # for which no rank may do anything, whatever it waits for


@dataclass
class Launcher:
    """Runs jobs in forks of this process, for the length of one public call."""

    folder: str  # private, and removed after the call
    on_cpu: bool = True  # False leaves the GPUs visible
    warned: dict[tuple[str, str], Warned] = field(default_factory=dict)

    def run_ranks(self, job: Callable[[RankProcess], Any], world_size: int) -> ProcessRun:
        """Run the job on each rank of a world. The job starts the default group itself."""
        return self._run(job, world_size)

    def run_alone(self, job: Callable[[], _Result], what: str) -> _Result:
        """Run our own job in a process without a group. `what` names it in an error."""
        run = self._run(lambda process: job(), None)
        (state,) = run.ranks
        if state.raised:
            raise RuntimeError(f"dtensor_explore failed in {what}:\n{state.raised.traceback}")
        if state.returned is None:
            raise ExploreError(f"The process that runs {what} did not finish: {run.reason}")
        value: _Result = state.returned.value
        return value

    def _run(self, job: Callable[[RankProcess], Any], world_size: int | None) -> ProcessRun:
        folder = tempfile.mkdtemp(dir=self.folder)
        ranks: list[RankState] = []
        pipes: dict[Connection, RankState] = {}
        matcher = CollectiveMatcher()
        with interrupts.Undo() as undo:
            undo.callback(_end_processes, ranks)
            for rank in range(world_size or 1):
                with interrupts.deferred(), warnings.catch_warnings(action="ignore"):
                    reader, writer = Pipe(duplex=False)
                    undo.callback(reader.close)
                    parent, pid = os.getpid(), os.fork()
                    if pid == 0:
                        process = RankProcess(rank, world_size, folder, writer)
                        process.run_job(job, parent, self.on_cpu)
                    ranks.append(RankState(rank, pid))
                    pipes[reader] = ranks[-1]
                    writer.close()
            self._follow(pipes, ranks, matcher)
        for state in ranks:
            state.output = _text_of(output_path(folder, state.rank))
            state.line_of_death = line_in_dump(_text_of(stack_path(folder, state.rank)))
            if state.raised and state.raised.is_refusal:
                raise ExploreError(state.raised.text)
        return ProcessRun(ranks, *how_the_run_ended(ranks, matcher))

    def _follow(
        self, pipes: dict[Connection, RankState], ranks: list[RankState], matcher: CollectiveMatcher
    ) -> None:
        """Read the ranks' messages until all have stopped, or those that are left never will."""
        last_message, failing_since, last_look = time.monotonic(), None, 0.0
        while True:
            interrupts.raise_if_seen()
            ready: list[Any] = wait(list(pipes), timeout=0.1)
            for pipe in ready:
                try:
                    self._receive(pickle.loads(pipe.recv_bytes()), pipes[pipe], matcher)
                except (EOFError, OSError):  # the process has ended
                    del pipes[pipe]
            now = time.monotonic()
            if ready:
                last_message = now
            running = [state for state in ranks if not state.has_stopped]
            if not running:
                return
            if now - last_look < 0.1:
                continue
            last_look = now
            for state in running:
                _note_death(state, has_messages=any(pipes.get(pipe) is state for pipe in ready))
            stopped = {state.rank for state in ranks if state.has_stopped}
            stranded = [state for state in running if _is_stranded(state.rank, matcher, stopped)]
            if stranded or matcher.mismatch or any(s.exit_code is not None for s in ranks):
                failing_since = failing_since or now
                if matcher.mismatch or len(stranded) == len(running):
                    return
                if now - failing_since > _GRACE_SECONDS:
                    return
            if _are_stuck(running, matcher, now - last_message):
                return

    def _receive(self, message: Any, state: RankState, matcher: CollectiveMatcher) -> None:
        if isinstance(message, Announced):
            matcher.add(message)
            state.note_collective(message)
        elif isinstance(message, Activity):
            state.activity = message
            state.position = message.position or state.position
        elif isinstance(message, Warned):
            self.warned.setdefault((message.category.__name__, message.text), message)
        elif isinstance(message, UsedGpuAttention):
            state.used_gpu_attention = True
        elif isinstance(message, Returned):
            state.returned = message
        elif isinstance(message, Raised):
            state.raised, state.position = message, message.position


def _text_of(path: str) -> str:
    return Path(path).read_text("utf-8", "replace") if os.path.exists(path) else ""


def _note_death(state: RankState, has_messages: bool) -> None:
    """A death counts once the last messages of that process have been read."""
    if not has_messages:
        pid, status = os.waitpid(state.pid, os.WNOHANG)
        if pid:
            state.exit_code = os.waitstatus_to_exitcode(status)


def _is_stranded(rank: int, matcher: CollectiveMatcher, stopped: set[int]) -> bool:
    """Whether it has started a collective that needs a rank which has stopped."""
    for announced, missing in matcher.unanswered(rank):
        any_will_do = announced.call.name == "recv"
        if missing <= stopped or (missing & stopped and not any_will_do):
            return True
    return False


def _are_stuck(running: list[RankState], matcher: CollectiveMatcher, quiet_seconds: float) -> bool:
    if quiet_seconds < _DEADLOCK_SECONDS or not all(s.activity.is_idle for s in running):
        return False
    with suppress(psutil.NoSuchProcess):
        processes = [psutil.Process(state.pid) for state in running]
        if any(process.status() == psutil.STATUS_RUNNING for process in processes):
            return False  # it is not idle, but waits for a core
        if all(s.activity.may_wait_for_ranks and matcher.unanswered(s.rank) for s in running):
            return True
        if quiet_seconds > STALL_SECONDS:  # unless a compiler, say, works for one of them
            children = [child for process in processes for child in process.children(True)]
            return not any(child.status() == psutil.STATUS_RUNNING for child in children)
    return False


def _end_processes(ranks: list[RankState]) -> None:
    for state in ranks:
        if state.exit_code is None:
            os.kill(state.pid, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):  # it has no group yet, or no longer
            os.killpg(state.pid, signal.SIGKILL)
    for state in ranks:
        if state.exit_code is None:
            os.waitpid(state.pid, 0)
