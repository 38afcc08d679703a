"""Making sure that an interrupt ends the call and harms nothing, wherever it lands.

Torch turns one that lands in a callback into another error, and Python drops one that lands in a
finaliser. One that lands in our clean-up would leave patches behind. One that lands in an import
would leave half of a module's ops registered, so that the module can never be imported again.
"""

import gc
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any


class _State(threading.local):
    """What the calling thread is doing about interrupts."""

    has_handler = False  # whether a `reraising_interrupts` block is open
    is_pending = False  # whether an interrupt has come inside it
    uninterruptible_depth = 0  # how many `uninterruptible` blocks are open


_state = _State()


def raise_if_pending() -> None:
    """Raise an interrupt that has come, unless an `uninterruptible` block is open."""
    if _state.is_pending and not _state.uninterruptible_depth:
        raise KeyboardInterrupt


def _import_depth(frame: FrameType | None) -> int:
    """How many frames of Python's import machinery are on the stack."""
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
    return files.count("<frozen importlib._bootstrap>")


def is_importing(thread: threading.Thread) -> bool:
    """Whether the thread is inside an import, where it is unsafe to stop it."""
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and _import_depth(frame) > 0


@contextmanager
def reraising_interrupts() -> Iterator[None]:
    """An interrupt inside the block leaves it as KeyboardInterrupt, whoever caught it first.

    During an import or an `uninterruptible` block it waits, for `raise_if_pending` or the end of this block.
    Only the main thread gets interrupts, so on another this installs no handler.
    """
    previous = signal.getsignal(signal.SIGINT)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if _state.has_handler or not in_main_thread or not callable(previous):
        yield
        raise_if_pending()
        return
    import_depth_at_entry = _import_depth(
        sys._getframe()
    )  # the caller may be a module that is loading

    def handler(number: int, frame: FrameType | None) -> None:
        try:
            previous(number, frame)
        except KeyboardInterrupt:
            _state.is_pending = True
            if not _state.uninterruptible_depth and _import_depth(frame) <= import_depth_at_entry:
                raise

    depth = _state.uninterruptible_depth
    try:
        _state.has_handler = True
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        _state.uninterruptible_depth += 1  # no interrupt may cut the restoring short
        _state.has_handler = False
        signal.signal(signal.SIGINT, previous)
        is_pending, _state.is_pending, _state.uninterruptible_depth = (
            _state.is_pending,
            False,
            depth,
        )
        if is_pending:
            raise KeyboardInterrupt from None


@contextmanager
def uninterruptible() -> Iterator[None]:
    """Inside `reraising_interrupts`, no interrupt cuts this block short."""
    _state.uninterruptible_depth += 1
    try:
        yield
    finally:
        _state.uninterruptible_depth -= 1


class UninterruptibleExitStack(ExitStack):
    """A stack of clean-ups that an interrupt cannot cut short."""

    def enter_context(self, manager: Any) -> Any:
        with uninterruptible():
            return super().enter_context(manager)

    def __exit__(self, *details: Any) -> Any:
        with uninterruptible():
            return super().__exit__(*details)


@contextmanager
def importing() -> Iterator[None]:
    """Around an import of large modules. An interrupt takes effect when it is over.

    They make a million lasting objects, which the garbage collector would scan many times.
    """
    pauses_gc = gc.isenabled() and not gc.get_freeze_count()
    try:
        if pauses_gc:
            gc.disable()
        with reraising_interrupts():
            yield
    finally:
        if pauses_gc:
            gc.freeze()  # with the next line, this moves them to the oldest generation unscanned
            gc.unfreeze()
            gc.enable()
