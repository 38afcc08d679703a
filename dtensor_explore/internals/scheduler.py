"""Ranks as threads that take turns.

One rank runs at a time, until it finishes or must wait for another. So runs are repeatable,
and a deadlock is seen at once, with no timeout: nobody can take a turn.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

current = threading.local()  # has .rank in a rank's thread


class Stranded(BaseException):
    """Unwinds a rank that waits for something that will never come."""


class Rank:
    def __init__(self, number: int) -> None:
        self.number = number
        self._turn: SimpleQueue[None] = SimpleQueue()
        self._paused: SimpleQueue[None] = SimpleQueue()
        self._closing = self._running = False
        self.assign(None)
        self._thread = threading.Thread(target=self._serve, name=f"dx-rank-{number}", daemon=True)
        self._thread.start()

    def assign(self, job: Callable[[int], Any] | None) -> None:
        self.job = job
        self.ready: Callable[[], bool] = lambda: True
        self.value: Any = None
        self.error: BaseException | None = None
        self.abandoned = False
        self.stranded = ""  # what it was waiting for when the run ended

    def _serve(self) -> None:
        current.rank = self
        while not self._closing:
            self._turn.get()
            try:
                if self.job is not None and not self._closing:
                    self._running = True
                    self.value = self.job(self.number)
                self._running = False
            except BaseException as error:  # the caller reads it
                self._running = False
                self.error = error
            self.job = None
            self._paused.put(None)

    def take_turn(self) -> None:
        self._turn.put(None)
        while True:
            # An interrupt without a signal, as on Windows, is only seen between waits.
            with suppress(Empty):
                return self._paused.get(timeout=0.2)

    def wait_until(self, ready: Callable[[], bool], what: str) -> None:
        """Called by the rank itself, to let the others run."""
        if not self.abandoned and not ready():
            self.ready, self._running = ready, False
            self._paused.put(None)
            self._turn.get()
            self._running = True
        if self.abandoned:
            self.stranded = self.stranded or what
            raise Stranded(what)

    def close(self) -> None:
        self._closing = self.abandoned = True
        self._turn.put(None)
        self._thread.join(1)
        if self._running and self._thread.is_alive():  # interrupted inside the user's slow code
            ident = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Stranded))
            self._thread.join(5)


def run_all(ranks: Sequence[Rank], job: Callable[[int], Any]) -> None:
    """Leaves a `value`, an `error` or `stranded` on each rank."""
    for rank in ranks:
        rank.assign(job)
    while ready := [rank for rank in ranks if rank.job is not None and rank.ready()]:
        for rank in ready:
            rank.take_turn()
    for rank in ranks:
        if rank.job is not None:
            rank.abandoned = True
            rank.take_turn()
