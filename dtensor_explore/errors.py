"""The one exception of the library, and how other exceptions become text."""

import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar

from . import interrupts
from .text import shorten, stable_text

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class ExploreError(Exception):
    """A refusal. The message names the cause and the fix."""


@dataclass(frozen=True)
class Refused:
    """Returned in place of something that could not be made. It is false."""

    why: str

    def __bool__(self) -> Literal[False]:
        return False


def describe(error: BaseException, limit: int = 300) -> str:
    """An exception as one line: its type and its first paragraph."""
    paragraph = " ".join(str(error).strip().split("\n\n")[0].split())
    text = shorten(stable_text(paragraph), limit)
    return text if isinstance(error, ExploreError) else f"{type(error).__name__}: {text}"


def is_our_bug(error: BaseException) -> bool:
    """Whether our own code raised it, by a slip of a kind that torch's kernels never report."""
    if not isinstance(error, (NameError, AttributeError, KeyError, AssertionError)):
        return False
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return bool(frame.f_globals.get("__name__", "").startswith(f"{__package__}."))


def attempt(function: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result | Refused:
    """For calls that we make up, which the op is free to reject. A bug of ours is no rejection."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if is_our_bug(error):
            raise
        return Refused(describe(error))


def public_function(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorates each public function. An ExploreError then shows its message and the user's line
    without our frames, and an interrupt is safe wherever it lands."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> _Result:
        __tracebackhide__ = True  # IPython and pytest leave such a frame out
        try:
            with interrupts.reraising_interrupts():
                return function(*args, **kwargs)
        except ExploreError as error:
            raise error.with_traceback(None) from None

    return call
