"""Finding the user's own line in a stack, and quoting it."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# The stack of a forked process goes on into its parent's frames, which are not the rank's.
_WHERE_A_RANK_STARTS = os.path.join(_PACKAGE, "cluster", "rank_process.py")


def is_library(filename: str | None) -> bool:
    """Whether a module's file is Python's, ours or an installed package's, and not the user's."""
    if not filename or filename.startswith((_PACKAGE, _TORCH, _STANDARD_LIBRARY)):
        return True
    return "site-packages" in filename or "dist-packages" in filename


def _innermost_user_line(frames: Iterable[tuple[str, int, str]]) -> str:
    """A line in another library, such as transformers, serves only if the user has none."""
    in_library = ""
    for filename, number, function in frames:
        if filename == _WHERE_A_RANK_STARTS and function == "run_job":
            break
        if filename.startswith((_PACKAGE, _TORCH, "<frozen", "<eval_with_key")):
            continue
        if not is_library(filename):
            return f"{filename}:{number}"
        if "-packages" in filename:
            in_library = in_library or f"{filename}:{number}"
    return in_library


def _places(frames: Iterable[tuple[FrameType, int]]) -> Iterator[tuple[str, int, str]]:
    return ((frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in frames)


def current_line(frame: FrameType | None = None) -> str:
    """The user's line that is running, as path:number; "" if only torch's code is."""
    return _innermost_user_line(_places(traceback.walk_stack(frame or sys._getframe())))


def line_of_error(error: BaseException) -> str:
    return _innermost_user_line(_places(reversed(list(traceback.walk_tb(error.__traceback__)))))


def line_in_dump(dump: str) -> str:
    """From a stack that `faulthandler` wrote."""
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', dump)
    return _innermost_user_line((name, int(number), function) for name, number, function in frames)


def at_line(line: str) -> str:
    """Words to append to a sentence, such as " at train.py:7 (`loss.backward()`)"."""
    if not line:
        return ""
    filename, _, number = line.rpartition(":")
    source = linecache.getline(filename, int(number)).strip()[:100]
    return f" at {line} (`{source}`)" if source else f" at {line}"
