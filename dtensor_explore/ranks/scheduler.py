"""Ranks as threads that take turns.

One rank runs at a time, until it finishes or must wait for another. So runs are repeatable,
and a deadlock is seen at once, with no timeout: nobody can take a turn. Each rank has its own
values of the process-wide settings, which are swapped as the turn passes.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from .. import interrupts
from ..torchapi.sandbox import Setting, read_all, write_all

current = threading.local()  # has .rank in a rank's thread


class Stranded(BaseException):
    """Unwinds a rank that waits for something that will never come."""


def _always() -> bool:
    return True


class Rank:
    """One rank's thread, which runs a job whenever it has the turn."""

    def __init__(self, number: int, scheduler: "Scheduler") -> None:
        self.number, self._scheduler = number, scheduler
        self.turn: SimpleQueue[None] = SimpleQueue()
        self.running = False
        self.assign(None, ())
        self.thread = threading.Thread(target=self._serve, name=f"dx-rank-{number}", daemon=True)
        self.thread.start()

    def assign(self, job: Callable[[int], None] | None, state: Sequence[Any]) -> None:
        self.job, self.state = job, state
        self.ready: Callable[[], bool] = _always
        self.error: BaseException | None = None
        self.stranded = ""  # what it was waiting for when the run ended

    def _serve(self) -> None:
        current.rank = self
        self.turn.get()
        while not self._scheduler.closing:
            try:
                self.running = True
                assert self.job is not None
                self.job(self.number)
                self.running = False
            except BaseException as error:  # the caller reads it
                self.running = False
                self.error = error
            self.job = None
            self._pause()

    def _pause(self) -> None:
        if not self._scheduler.closing:
            self._scheduler.hand_over(self)
            self.turn.get()

    def wait_until(self, ready: Callable[[], bool], what: str, at_least_once: bool = False) -> None:
        """Called by the rank itself, to let the others run."""
        if not self._scheduler.abandoned and (at_least_once or not ready()):
            self.ready, self.running = ready, False
            self._pause()
            self.running = True
        if self._scheduler.abandoned and (self._scheduler.closing or self.stranded or not ready()):
            self.stranded = self.stranded or what
            raise Stranded(what)


class Scheduler:
    """Passes the turn among the ranks' threads."""

    def __init__(self, count: int) -> None:
        self.closing = self.abandoned = False
        self._settings: Sequence[Setting] = ()
        self._idle: SimpleQueue[BaseException | None] = SimpleQueue()
        self.ranks = [Rank(number, self) for number in range(count)]

    def hand_over(self, me: Rank | None) -> None:
        """Give the turn to the next rank that can use it, or else back to the caller of `run`."""
        start = me.number + 1 if me else 0
        waiting = (*self.ranks[start:], *self.ranks[:start])
        try:
            rank = next(
                (rank for rank in waiting if rank.job and (self.abandoned or rank.ready())), None
            )
            if self._settings:
                if me and me.job:
                    me.state = read_all(self._settings)
                if rank:
                    write_all(self._settings, rank.state)
        except BaseException as error:  # or nobody would have the turn
            self._idle.put(error)
        else:
            (rank.turn if rank else self._idle).put(None)

    def _drive(self) -> None:
        self.hand_over(None)
        while True:
            # An interrupt without a signal, as on Windows, is only seen between waits.
            with suppress(Empty):
                error = self._idle.get(timeout=0.2)
                if error is not None:
                    raise error
                return
            interrupts.raise_if_pending()

    def run(self, job: Callable[[int], None], settings: Sequence[Setting] = ()) -> None:
        """Leaves an `error` or `stranded` on each rank that does not finish."""
        self._settings, self.abandoned = settings, False
        outer = read_all(settings)
        for rank in self.ranks:
            rank.assign(job, outer)
        try:
            self._drive()
            if any(rank.job for rank in self.ranks):
                self.abandoned = True
                self._drive()
        except BaseException:
            with interrupts.uninterruptible():
                self.close()
            raise
        finally:
            write_all(settings, outer)

    def close(self) -> None:
        self.closing = self.abandoned = True
        for rank in sorted(self.ranks, key=lambda rank: not rank.running):
            rank.turn.put(None)
            rank.thread.join(0.3)
            while interrupts.is_importing(rank.thread):  # stopping it there would break the module
                rank.thread.join(0.05)
            if rank.running and rank.thread.is_alive():  # interrupted inside the user's slow code
                ident = ctypes.c_ulong(rank.thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Stranded))
            rank.thread.join(5)
