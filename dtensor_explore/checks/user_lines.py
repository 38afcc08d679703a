"""Finding the user's own line in a stack, and quoting it."""

import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from ..torchapi.sites import OUR_FOLDER, TORCH_FOLDER, is_installed_package, is_users_file

# The stack of a forked process goes on into its parent's frames, which are not the rank's.
_WHERE_A_RANK_STARTS = os.path.join(OUR_FOLDER, "checks", "rank_process.py")
_CODE_FROM_FX = "<eval_with_key"  # how torch.fx names the code that it generates


def _innermost_user_line(frames: Iterable[tuple[str, int, str]]) -> str:
    """A line in another library, such as transformers, serves only if the user has none."""
    in_library = ""
    for filename, number, function in frames:
        if filename == _WHERE_A_RANK_STARTS and function == "run_job":
            break
        if filename.startswith((OUR_FOLDER, TORCH_FOLDER, _CODE_FROM_FX)):
            continue
        if is_users_file(filename):
            return f"{filename}:{number}"
        if is_installed_package(filename):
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


def users_stack(frame: FrameType | None) -> tuple[tuple[str, int], ...]:
    """The file and line of each frame outside torch and this package, the innermost first."""
    stack = []
    while frame is not None and frame.f_code.co_filename != _WHERE_A_RANK_STARTS:
        filename = frame.f_code.co_filename
        if not filename.startswith((OUR_FOLDER, TORCH_FOLDER, _CODE_FROM_FX)):
            stack.append((filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(stack)
