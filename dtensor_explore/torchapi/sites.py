"""Where in the source a rule, a handler or an error comes from, and the user's own line in a stack."""

import functools
import inspect
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ..placements.notation import Placement
from . import registry, schemas
from .convert import torch_placement
from .private import private

OUR_FOLDER = str(Path(__file__).parent.parent) + os.sep
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@functools.cache
def is_installed_package(filename: str) -> bool:
    """Also where pip put it with --user or --target."""
    if "site-packages" in filename or "dist-packages" in filename:
        return True
    roots = (Path(root) for root in sys.path if root and filename.startswith(str(root)))
    return any(root != Path(filename).parent and any(root.glob("*.dist-info")) for root in roots)


def is_users_file(filename: str | None) -> bool:
    if not filename or filename.startswith(
        (OUR_FOLDER, TORCH_FOLDER, _STANDARD_LIBRARY, "<frozen")
    ):
        return False
    return not is_installed_package(filename)


_TORCH = Path(torch.__file__).parent
_IN_TORCH, _OURS = f"{_TORCH}{os.sep}", f"{Path(__file__).parent.parent}{os.sep}"
_DISTRIBUTED = str(_TORCH / "distributed")
_LISTED = re.compile(r"\b(?:aten|prims)\.\w+\.\w+")


class Site(NamedTuple):
    """Where to look for the cause of a fault. Each is written as path:line."""

    line: str = ""  # the line itself, such as the one that lists the op
    function: str = ""  # the function that makes the rule, which may serve many ops


def _only(line: str) -> Site:
    return Site(line, line)


def _at(filename: str, line: int) -> str:
    path = Path(filename)
    inside = path.is_relative_to(_TORCH)
    return f"{path.relative_to(_TORCH.parent).as_posix() if inside else filename}:{line}"


def _code_of(rule: Any) -> CodeType | None:
    """The function behind torch's wrappers."""
    while True:
        outer, rule = rule, inspect.unwrap(rule)
        if schemas.is_operator(rule) and inspect.isfunction(outer):
            return outer.__code__  # it only borrows an op's name, as the `_copy` decompositions do
        if isinstance(rule, functools.partial) and rule.args and inspect.isfunction(rule.args[0]):
            rule = rule.args[0]
        elif hasattr(rule, "func"):
            rule = rule.func
        else:
            return getattr(rule, "__code__", None) or getattr(type(rule).__call__, "__code__", None)


def _definition(code: CodeType) -> int:
    """The line of `def`, below any decorators."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    if not lines or not lines[0].lstrip().startswith("@"):
        return code.co_firstlineno
    below = (n for n, line in enumerate(lines) if re.match(r"\s*def ", line))
    return code.co_firstlineno + next(below, 0)


def of_function(function: Any) -> str:
    code = _code_of(function)
    return _at(code.co_filename, _definition(code)) if code else ""


@functools.cache
def _listings(filename: str) -> dict[str, list[int]]:
    """For each op that a file names outside comments and conditions, the lines that do."""
    found: dict[str, list[int]] = {}
    for number, line in enumerate(linecache.getlines(filename), 1):
        if not re.search(r"^\s*(#|if |elif )|==", line):
            for name in _LISTED.findall(line):
                found.setdefault(name, []).append(number)
    return found


def _listing(op: schemas.Overload, code: CodeType) -> int:
    """The line that gives the op to a function, unless that is the function's own decorator."""
    namespace, stem, overload = str(op).split(".")
    plain = f"{namespace}.{stem.removesuffix('_')}.{re.sub('_?out$', '', overload) or 'default'}"
    listed = _listings(code.co_filename)
    lines = listed.get(str(op)) or listed.get(plain) or []
    own = _definition(code)
    if not lines or any(code.co_firstlineno <= line <= own for line in lines):
        return own
    return min(lines, key=lambda line: abs(line - own))


def _made_from(rule: object) -> Any:
    """The op whose rule torch wrapped to make this one, as it does for `out=` forms."""
    function = getattr(rule, "func", rule)
    if inspect.isfunction(function) and function.__code__.co_filename.startswith(_DISTRIBUTED):
        return inspect.getclosurevars(function).nonlocals.get("base_op")
    return None


def of_rule(op: schemas.Overload, path: str = "") -> Site:
    """Of the op's rule on that path, by default on the one that DTensor takes."""
    for override in reversed(registry.active):
        if override.op is op:
            return _only(override.site)
    path = path or registry.path_of(op)
    rule = registry.rule_of(op, path)
    code = None if rule is None else _code_of(rule)
    if code is None:
        return Site()
    if _made_from(rule) not in (None, op):
        return of_rule(_made_from(rule))
    own = of_function(rule)
    if path == "decomposition":
        return Site(own, of_function(type(private.decompositions).propagate_strategy))
    if path == "handler" or not code.co_filename.startswith(_DISTRIBUTED):
        return _only(own)
    return Site(_at(code.co_filename, _listing(op, code)), own)


def of_move(before: Placement, after: Placement) -> Site:
    """The method that changes one placement into another."""
    if before.is_partial:
        owner, name = before, "_reduce_shard_value" if after.is_shard else "_reduce_value"
    elif before.is_shard:
        owner, name = before, "_to_new_shard_dim" if after.is_shard else "_to_replicate_tensor"
    else:
        owner, name = after, "_replicate_to_shard" if after.is_shard else "_partition_value"
    return _only(
        of_function(getattr(type(torch_placement(owner)), name, private.redistribute_local))
    )


def of_redistribution() -> Site:
    return _only(of_function(private.redistribute_local))


def of_dispatcher(op: schemas.Overload) -> Site:
    """The function that carries out an op's rule; or the one that lets it pass without any."""
    has_rule = registry.path_of(op) != "none"
    return _only(of_function(private.finish_dispatch if has_rule else private.propagate))


def in_users_rule(error: BaseException) -> str:
    """The line at which a rule of the user's raised this error; "" if it comes from elsewhere."""
    places = []
    cause: BaseException | None = error
    while cause is not None:
        places += [(frame.f_code, line) for frame, line in traceback.walk_tb(cause.__traceback__)]
        cause = cause.__cause__
    places = [place for place in places if not place[0].co_filename.startswith((_IN_TORCH, _OURS))]
    if not places:
        return ""
    on_trial = [
        override.users_rule for override in registry.active if callable(override.users_rule)
    ]
    rules = set(map(_code_of, [*on_trial, *registry.users_rules()]))
    return next((_at(code.co_filename, line) for code, line in places if code in rules), "")


def of_error(error: BaseException) -> str:
    """The deepest frame of DTensor's. The dispatcher's own say nothing: it only passes errors on."""
    while error.__cause__ is not None and error.__cause__.__traceback__ is not None:
        error = error.__cause__
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename.startswith(_DISTRIBUTED)
    ]
    if not frames or frames[-1][0].endswith(("_dispatch.py", "_sharding_prop.py")):
        return ""
    return _at(*frames[-1])


def quote(site: str, most: int = 12) -> str:
    """The site's lines from the installed source, numbered; "" if they are not at hand."""
    name, _, number = site.rpartition(":")
    filename = str(_TORCH.parent / name) if name.startswith("torch/") else name
    # A site may come from a saved table, which must not make us show any file that it likes.
    is_known = name.startswith("torch/") or filename in linecache.cache
    if not (is_known and number.isdigit()) or ".." in Path(name).parts:
        return ""
    lines = linecache.getlines(filename)
    at = int(number)
    if not 0 < at <= len(lines):
        return ""
    if re.match(r"\s*def ", lines[at - 1]):
        first, last = at, at + min(len(inspect.getblock(lines[at - 1 :])), most) - 1
    else:
        first = max(1, at - 3)
        last = min(len(lines), at + 2)
    return "\n".join(
        f"{'>' if n == at else ' '} {n:>5}  {lines[n - 1].rstrip()}" for n in range(first, last + 1)
    )


def of_caller() -> str:
    """The line outside this package that led here."""
    for frame, line in traceback.walk_stack(None):
        if not frame.f_code.co_filename.startswith(_OURS):
            return _at(frame.f_code.co_filename, line)
    return ""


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
