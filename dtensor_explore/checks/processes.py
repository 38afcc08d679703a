"""Starting rank processes, following them, and saying how their run ended.

`launch`, at the end, chooses the process that forks them: this one if that is safe, or else a new
interpreter.
"""

import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import psutil
import torch

from .. import interrupts
from ..calls.kernels import answer_of_child, end_with_parent
from ..errors import ExploreError
from ..ranks.matching import Announced, CollectiveMatcher
from ..text import quote_site
from ..torchapi import carry, gloo
from ..torchapi.sites import line_in_dump
from .rank_process import (
    LAUNCHER,
    Activity,
    Died,
    Job,
    Noted,
    Raised,
    RankProcess,
    Returned,
    Started,
    UsedGpuAttention,
    Waiting,
    Warned,
    finished_path,
    output_path,
    pipe_path,
    stack_path,
)


@dataclass
class RankState:
    """What one rank process has told its parent."""

    rank: int
    pid: int | None = None  # None until a rank that torch's launcher starts has said it
    is_our_child: bool = False
    collectives: list[Announced] = field(default_factory=list)  # in order
    activity: Activity = field(default_factory=lambda: Activity(is_idle=False))
    position: Any = None  # the last that its job reported
    is_waiting: bool = False  # for the others, with the program behind it
    returned: Returned | None = None
    raised: Raised | None = None
    exit_code: int | None = None  # only if it died by itself; negative for a signal
    line_of_death: str = ""
    used_gpu_attention: bool = False
    output: str = ""  # what it printed
    _distinct: dict[Announced, Announced] = field(default_factory=dict)

    @property
    def has_finished(self) -> bool:
        return self.is_waiting or self.returned is not None

    @property
    def has_stopped(self) -> bool:
        return self.has_finished or self.raised is not None or self.exit_code is not None

    def note_collective(self, announced: Announced) -> None:
        self.position = announced.position
        if announced.call.name != "new_group":
            # A long loop repeats a few collectives, so each is stored once.
            self.collectives.append(self._distinct.setdefault(announced, announced))


class ProcessRun(NamedTuple):
    """One job, run on some processes."""

    ranks: list[RankState]
    outcome: str  # ok if all returned; raises if all raised alike; inconclusive; or diverges
    reason: str  # why it is not ok
    notes: Sequence[str] = ()  # what the ranks have to say for the report

    @property
    def values(self) -> list[Any]:
        """What each rank's job returned; None where it did not."""
        return [state.returned.value if state.returned else None for state in self.ranks]


def listed_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0, 1 and 2"."""
    names = [str(rank) for rank in ranks]
    if len(names) == 1:
        return f"rank {names[0]}"
    if len(names) > 8:
        names[7:] = [f"{len(names) - 7} more"]
    return f"ranks {', '.join(names[:-1])} and {names[-1]}"


def how_the_run_ended(ranks: list[RankState], matcher: CollectiveMatcher) -> tuple[str, str]:
    """The outcome and its reason."""
    if matcher.mismatch:
        return "diverges", matcher.mismatch
    if all(state.has_finished and not matcher.unanswered(state.rank) for state in ranks):
        return "ok", ""
    errors = [state.raised for state in ranks if state.raised]
    texts = {re.sub(r"0x[0-9a-f]+|(?i:rank)\W{0,2}\d+", "", error.text) for error in errors}
    note = ""
    if errors and all(error.by_gloo for error in errors) and len(errors) == len(ranks):
        note = ". Gloo raised this"
    if len(errors) == len(ranks) and len(texts) == 1:
        return "raises", f"every rank raises {errors[0].text}{quote_site(errors[0].line)}{note}"
    fates: dict[str, list[int]] = {}
    for state in sorted(ranks, key=lambda state: (state.exit_code is None, state.raised is None)):
        fates.setdefault(_how_rank_ended(state, matcher), []).append(state.rank)
    told = []
    for fate, own in fates.items():
        told.append(f"{'each of ' if len(own) > 1 else ''}{listed_ranks(own)} {fate}")
    return "diverges", "; ".join(told[:8]) + note


def _how_rank_ended(state: RankState, matcher: CollectiveMatcher) -> str:
    if state.exit_code is not None:
        return _how_rank_died(state)
    unanswered = matcher.unanswered(state.rank)
    # Gloo raises in a collective whose other rank has gone, which only follows from the cause.
    if state.raised and not (unanswered and state.raised.by_gloo):
        return f"raises {state.raised.text}{quote_site(state.raised.line)}"
    if unanswered and state.has_finished:
        return f"starts {unanswered[0][0]}, which no other rank answers"
    if unanswered:
        announced, missing = unanswered[-1]
        return f"waits forever for {listed_ranks(sorted(missing))} in {announced}"
    if state.has_finished:
        return "has finished"
    if state.activity.is_idle:
        return f"does nothing{quote_site(state.activity.line)}"
    return "carries on"


def _how_rank_died(state: RankState) -> str:
    assert state.exit_code is not None
    if state.exit_code < 0:
        text = f"is killed by {signal.Signals(-state.exit_code).name}"
    else:
        text = f"ends its process with status {state.exit_code}"
    return text + quote_site(state.line_of_death)


_Result = TypeVar("_Result")
MAX_PROCESSES = 64
_DEADLOCK_SECONDS = 0.5  # since the last message, which was that the last rank is idle too
_EXIT_SECONDS = 60  # for the Pythons of a script to end, once they have returned
_GRACE_SECONDS = 3  # for the others to get to where they wait, once the run is known to fail
STALL_SECONDS = 120  # for which no rank may do anything, whatever it waits for


@dataclass
class Launcher:
    """Runs jobs in forks of this process, for the length of one public call."""

    folder: str  # private, and removed after the call
    on_cpu: bool = True  # False leaves the GPUs visible
    warned: dict[tuple[str, str], Warned] = field(default_factory=dict)

    def run_ranks(self, job: Job, world_size: int) -> ProcessRun:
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

    def run_script(self, start_ranks: Callable[[RankProcess], None], world_size: int) -> ProcessRun:
        """`start_ranks` is the job of a process of its own, and returns when they have ended."""
        with _Supervisor(self) as supervisor:
            for rank in range(world_size):
                supervisor.expect(rank)
            supervisor.fork(start_ranks, LAUNCHER, None)
            return supervisor.follow()

    def _run(self, job: Job, world_size: int | None) -> ProcessRun:
        with _Supervisor(self) as supervisor:
            for rank in range(world_size or 1):
                supervisor.fork(job, rank, world_size)
            return supervisor.follow()


class _Supervisor(interrupts.UninterruptibleExitStack):
    """The processes of one run. Leaving its block ends them all."""

    def __init__(self, launcher: Launcher) -> None:
        super().__init__()
        self._launcher, self._folder = launcher, tempfile.mkdtemp(dir=launcher.folder)
        self._ranks: list[RankState] = []
        self._agent: RankState | None = None  # the process of torch's launcher, if there is one
        self._pipes: dict[Connection, RankState] = {}
        self._matcher = CollectiveMatcher()
        self._notes: dict[str, None] = {}
        self._gave_up = ""
        self._first_loss: float | None = (
            None  # when a rank of the launcher was first seen to be gone
        )
        self.callback(self._end_processes)

    def fork(self, job: Job, rank: int, world_size: int | None) -> None:
        with interrupts.uninterruptible(), warnings.catch_warnings(action="ignore"):
            reader, writer = Pipe(duplex=False)
            self.callback(reader.close)
            parent = os.getpid()
            pid = os.fork()
            if pid == 0:
                # Or a write would block once the parent is gone.
                for pipe in (
                    reader,
                    *self._pipes,
                ):
                    pipe.close()
                process = RankProcess(rank, world_size, self._folder, writer)
                process.run_forked(job, parent, self._launcher.on_cpu)
            self._pipes[reader] = state = RankState(rank, pid, is_our_child=True)
            writer.close()
            if rank == LAUNCHER:
                self._agent = state
            else:
                self._ranks.append(state)

    def expect(self, rank: int) -> None:
        """A rank that another process will start."""
        os.mkfifo(pipe_path(self._folder, rank))
        reader = Connection(os.open(pipe_path(self._folder, rank), os.O_RDWR))
        self.callback(reader.close)
        self._ranks.append(RankState(rank))
        self._pipes[reader] = self._ranks[-1]

    def follow(self) -> ProcessRun:
        ranks = self._ranks
        self._read_until_stopped()
        if (
            any(state.is_waiting for state in ranks)
            and how_the_run_ended(ranks, self._matcher)[0] == "ok"
        ):
            for state in ranks:
                state.is_waiting = False
            Path(finished_path(self._folder)).touch()
            self._read_until_stopped()
        deadline = time.monotonic() + _EXIT_SECONDS
        while (
            self._agent and all(state.returned for state in ranks) and time.monotonic() < deadline
        ):
            if self._agent.has_stopped:
                break
            self._read_messages()
        self.close()
        for state in ranks:
            state.output = _text_of(output_path(self._folder, state.rank))
            state.line_of_death = line_in_dump(_text_of(stack_path(self._folder, state.rank)))
            if state.raised and state.raised.is_refusal:
                raise ExploreError(state.raised.text)
        ending = how_the_run_ended(ranks, self._matcher)
        if ending[0] != "ok" and shutil.disk_usage(self._folder).free < 2**16:
            raise ExploreError(
                "The temporary folder is full. Make room, or set TMPDIR to a larger disk."
            )
        if self._gave_up:
            ending = "inconclusive", self._gave_up
        return ProcessRun(ranks, *ending, list(self._notes))

    def _read_until_stopped(self) -> None:
        """Until all the ranks have stopped, or those that are left never will."""
        ranks, matcher = self._ranks, self._matcher
        last_message = time.monotonic()
        failing_since = None
        last_look = 0.0
        while not self._gave_up:
            speakers = self._read_messages()
            now = time.monotonic()
            if speakers:
                last_message = now
            running = [state for state in ranks if not state.has_stopped]
            if not running:
                return
            if now - last_look < 0.1:
                continue
            last_look = now
            self._note_deaths(speakers)
            stopped = {state.rank for state in ranks if state.has_stopped}
            stranded = [state for state in running if _is_stranded(state.rank, matcher, stopped)]
            if stranded or matcher.mismatch or any(state.exit_code is not None for state in ranks):
                failing_since = failing_since or now
                if matcher.mismatch or len(stranded) == len(running):
                    return
                if now - failing_since > _GRACE_SECONDS:
                    return
            if _are_stuck(running, matcher, now - last_message):
                return

    def _read_messages(self) -> list[RankState]:
        """One from each process that has any. Returns those processes."""
        interrupts.raise_if_pending()
        ready: list[Any] = wait(list(self._pipes), timeout=0.1)
        speakers = [self._pipes[pipe] for pipe in ready]
        for pipe in ready:
            try:
                self._receive(pickle.loads(pipe.recv_bytes()), self._pipes[pipe])
            except (EOFError, OSError):  # the process has ended
                del self._pipes[pipe]
        return speakers

    def _receive(self, message: object, state: RankState) -> None:
        match message:
            case Announced():
                self._matcher.add(message)
                state.note_collective(message)
            case Activity():
                state.activity = message
                state.position = message.position or state.position
            case Warned():
                self._launcher.warned.setdefault((message.category.__name__, message.text), message)
            case Noted(text, gives_up=True):
                self._gave_up = text
            case Noted(text):
                self._notes[text] = None
            case UsedGpuAttention():
                state.used_gpu_attention = True
            case Started(pid):
                state.pid = pid
            case Died(rank, exit_code) if not self._ranks[rank].returned:
                self._ranks[rank].exit_code = exit_code
            case Waiting():
                state.is_waiting = True
            case Returned():
                state.returned = message
            case Raised():
                state.raised, state.position = message, message.position

    def _note_deaths(self, speakers: list[RankState]) -> None:
        """A death counts once the last messages of that process have been read."""
        agent = self._agent
        for state in [agent] if agent else self._ranks:
            if state.pid and not state.has_stopped and not any(s is state for s in speakers):
                pid, status = os.waitpid(state.pid, os.WNOHANG)
                state.exit_code = os.waitstatus_to_exitcode(status) if pid else None
        if not agent or speakers:
            return
        if agent.has_stopped and not (agent.returned and any(state.pid for state in self._ranks)):
            told = (
                agent.raised.text if agent.raised else _text_of(output_path(self._folder, LAUNCHER))
            )
            raise ExploreError(f"Torch's launcher could not start the ranks: {told[-2000:]}")
        # The launcher soon tells of a failure. Of a rank that calls os._exit(0) it says nothing.
        gone = [
            state
            for state in self._ranks
            if state.pid and not state.has_stopped and not psutil.pid_exists(state.pid)
        ]
        self._first_loss = (self._first_loss or time.monotonic()) if gone else None
        if self._first_loss and time.monotonic() - self._first_loss > _GRACE_SECONDS + 1:
            for state in gone:
                state.exit_code = 0

    def _end_processes(self) -> None:
        children = [state for state in (*self._ranks, self._agent) if state and state.is_our_child]
        for state in children:
            assert state.pid is not None
            leaders = [state.pid]
            if state is self._agent and state.exit_code is None:
                os.kill(state.pid, signal.SIGSTOP)  # so that it starts no more
                leaders += [child.pid for child in psutil.Process(state.pid).children()]
            for pid in leaders:
                # It may have no group of its own yet, or be gone.
                for kill in (os.killpg, os.kill) if state.exit_code is None else (os.killpg,):
                    with suppress(ProcessLookupError, PermissionError):
                        kill(pid, signal.SIGKILL)
        for state in children:
            if state.pid and state.exit_code is None:
                os.waitpid(state.pid, 0)


def _text_of(path: str) -> str:
    return Path(path).read_text("utf-8", "replace") if os.path.exists(path) else ""


def _is_stranded(rank: int, matcher: CollectiveMatcher, stopped: set[int]) -> bool:
    """Whether it has started a collective that needs a rank which has stopped."""
    for announced, missing in matcher.unanswered(rank):
        any_will_do = announced.call.name == "recv"
        if missing <= stopped or (missing & stopped and not any_will_do):
            return True
    return False


def _are_stuck(running: list[RankState], matcher: CollectiveMatcher, quiet_seconds: float) -> bool:
    """Each rank is idle, and waits in a collective that it has announced, or has long done nothing."""
    if quiet_seconds < _DEADLOCK_SECONDS or not all(state.activity.is_idle for state in running):
        return False
    if all(
        state.activity.may_wait_for_ranks and matcher.unanswered(state.rank) for state in running
    ):
        return True
    return quiet_seconds > STALL_SECONDS and not any(map(_has_a_busy_child, running))


def _has_a_busy_child(state: RankState) -> bool:
    """As a rank has while a compiler works for it."""
    try:
        return any(
            child.cpu_percent(0.05) > 10 for child in psutil.Process(state.pid).children(True)
        )
    except psutil.NoSuchProcess:
        return True  # one has just ended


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
            with interrupts.uninterruptible():  # a module that is half imported would stay so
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
    with interrupts.uninterruptible():
        return bool(answer_of_child(_one_backward_pass))


def _one_backward_pass() -> bytes:
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()
    return b"done"


def _on_fork_server(work: Callable[[Launcher], Any], launcher: Launcher) -> Any:
    folder = Path(launcher.folder)
    (folder / "work").write_bytes(carry.pack((work, launcher)))
    with interrupts.UninterruptibleExitStack() as undo:
        with interrupts.uninterruptible(), open(folder / "log", "wb") as log:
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
