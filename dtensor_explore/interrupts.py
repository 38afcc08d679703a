"""Making sure that an interrupt ends the call, wherever it lands.

Torch turns one that lands in a callback into another error, Python drops one that lands in a
finaliser, and one that lands in our clean-up would leave patches behind.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class _Watch(threading.local):
    seen = False
    deferring = 0


_watch = _Watch()


def raise_if_seen() -> None:
    if _watch.seen:
        raise KeyboardInterrupt


@contextmanager
def remembered() -> Iterator[None]:
    """An interrupt inside the block leaves it as KeyboardInterrupt, whoever caught it first."""
    theirs = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(theirs):
        yield
        return

    def handler(number: int, frame: Any) -> None:
        try:
            theirs(number, frame)
        except KeyboardInterrupt:
            _watch.seen = True
            if not _watch.deferring:
                raise

    depth = _watch.deferring
    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        _watch.deferring += 1
        signal.signal(signal.SIGINT, theirs)
        seen, _watch.seen, _watch.deferring = _watch.seen, False, depth
        if seen:
            raise KeyboardInterrupt from None


@contextmanager
def deferred() -> Iterator[None]:
    _watch.deferring += 1
    try:
        yield
    finally:
        _watch.deferring -= 1


class Undo(ExitStack):
    """A stack of clean-ups that an interrupt cannot cut short."""

    def enter_context(self, manager: Any) -> Any:
        with deferred():
            return super().enter_context(manager)

    def __exit__(self, *details: Any) -> Any:
        with deferred():
            return super().__exit__(*details)
