"""Carrying a job to a new interpreter, with what a fork would have inherited.

That is the user's functions and classes, custom ops, DTensor rules, patches to imported modules,
the plain globals of their own modules, and torch's flags. What cannot travel is an error.
"""

import functools
import importlib
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from ..errors import ExploreError, describe
from . import registry, sandbox, schemas
from .private import private
from .sites import OUR_FOLDER, TORCH_FOLDER, is_installed_package, is_users_file

_WHY = (
    "This process cannot fork safely, as on macOS or after a backward pass on a machine with a GPU, "
    "so the ranks start from a new interpreter."
)
# The fields of a custom op that its `register_*` methods fill, apart from its kernels.
_CUSTOM_OP_FIELDS = ("_abstract_fn", "_setup_context_fn", "_backward_fn")


class Pickler(cloudpickle.Pickler):
    """`torch.ops` and its operators cannot be pickled, so they travel by name."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.library.CustomOpDef):
            state = ({name: getattr(value, name) for name in _CUSTOM_OP_FIELDS}, _kernels(value))
            return (
                _custom_op,
                (value._qualname, value._schema, value._init_fn),
                state,
                None,
                None,
                _fill_custom_op,
            )
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name
            return marshal.loads, (marshal.dumps(value),)
        if schemas.is_operator(value):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        if isinstance(value, ModuleType) and value.__name__.startswith("torch."):
            return pkgutil.resolve_name, (value.__name__,)
        return super().reducer_override(value)


def _kernels(op: Any) -> dict[Any, Any]:
    """By device type, from inside the wrappers that torch puts around them."""
    found = {}
    for device, wrapper in op._backend_fns.items():
        found[device] = next(_functions_inside(wrapper, 4), op._init_fn)
    return found


def _custom_op(name: str, schema: str, function: Callable[..., Any]) -> Any:
    """Loading `function` may have imported a module that defines the op."""
    if name not in private.custom_ops:
        namespace, _, own = name.partition("::")
        _defined.append(torch.library.CustomOpDef(namespace, own, schema, function))
    return private.custom_ops[name]


_defined: list[Any] = []  # torch holds custom ops only weakly


def _fill_custom_op(op: Any, state: Any) -> None:
    fields, kernels = state
    vars(op).update(fields)
    for device, kernel in kernels.items():
        op.register_kernel(device, kernel)


def _functions_inside(value: Any, depth: int) -> Iterator[FunctionType]:
    """The functions from outside torch that this is, or that it wraps."""
    inner: list[Any] = []
    filename = value.__code__.co_filename if isinstance(value, FunctionType) else ""
    is_theirs = is_users_file(filename) or is_installed_package(filename)
    if is_theirs and not filename.startswith((TORCH_FOLDER, OUR_FOLDER)):
        yield value
    elif isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            try:
                inner.append(cell.cell_contents)
            except ValueError:  # the cell is empty
                continue
    elif isinstance(value, functools.partial):
        inner = [value.func, *value.args]
    elif type(value).__module__.startswith("torch.distributed"):
        inner = [getattr(value, "func", None)]
    if depth:
        for each in inner:
            yield from _functions_inside(each, depth - 1)


def _rule_tables() -> list[dict[Any, Any]]:
    rules = [private.single_dim_rules, private.op_strategies, private.prop_rules, private.handlers]
    return [
        *rules,
        private.decomposition_table,
        private.schema_infos,
        private.single_dim_schema_infos,
    ]


def _users_rules() -> dict[Any, list[Any]]:
    """For each op with a rule from outside torch, its entry in each of DTensor's tables."""
    tables = _rule_tables()
    ops = {op for table in tables for op, rule in table.items() if any(_functions_inside(rule, 4))}
    return {op: [table.get(op) for table in tables] for op in ops | {o.op for o in registry.active}}


def _is_patch(value: Any, home: str) -> bool:
    """Whether it is a function of the user's that was not defined in the module where it stands."""
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    if type(value) is not FunctionType or value.__globals__.get("__name__") == home:
        return False
    is_generated = value.__code__.co_filename.startswith("<") and value.__module__ != "__main__"
    return not is_generated and is_users_file(value.__code__.co_filename)


def _changes_to_modules() -> Iterator[tuple[str, str, str, Any]]:
    """The module, the class in it or "", the attribute and its value."""
    plain = (bool, int, float, str, tuple, list, dict, set, type(None), torch.dtype, torch.Tensor)
    for name, module in list(sys.modules.items()):
        space = vars(module) if type(module) is ModuleType else {}
        if name == "__main__" or not space.get("__file__"):
            continue
        is_users = is_users_file(space["__file__"])
        for attribute, value in list(space.items()):
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                for member, each in vars(value).items():
                    if _is_patch(each, name):
                        yield name, attribute, member, each
            elif _is_patch(value, name):
                yield name, "", attribute, value
            elif is_users and not attribute.startswith("__"):
                kind = sys.modules.get(type(value).__module__)
                is_record = is_users_file(getattr(kind, "__file__", None)) and not callable(value)
                if type(value) in plain or is_record:
                    yield name, "", attribute, value


def _pickled(value: object, what: str) -> bytes:
    buffer = io.BytesIO()
    try:
        Pickler(buffer).dump(value)
    except Exception as error:
        raise ExploreError(
            f"{_WHY} {what} cannot be carried there: {describe(error)}. Make what it needs inside "
            "the function, or check in a process that has not used autograd."
        ) from error
    return buffer.getvalue()


def _op_names() -> set[str]:
    return {name.partition(".")[0] for name in private.all_op_names()}


def pack(job: Any) -> bytes:
    ops = [op for op in private.custom_ops.values() if any(_functions_inside(op._init_fn, 0))]
    ops = [op for op in ops if is_users_file(op._init_fn.__code__.co_filename)]
    changes = []
    for module, owner, attribute, value in _changes_to_modules():
        try:
            changes.append((module, owner, attribute, _pickled(value, f"{module}.{attribute}")))
        except ExploreError as error:
            changes.append((module, owner, attribute, error))  # type: ignore[arg-type]
    rules = {str(op): _pickled(rule, f"The rule for {op}") for op, rule in _users_rules().items()}
    flags = sandbox.read_all(sandbox.torch_flags() + sandbox.compiler_flags())
    # A notebook's cells are in no file, and so have no time of change.
    cells = {name: c for name, c in linecache.cache.items() if len(c) == 4 and c[1] is None}
    # The ops come first, as the job may refer to them by name.
    packed = _pickled((ops, job), "Your code, or a custom op,")
    return pickle.dumps((packed, rules, changes, flags, _op_names(), sys.argv, cells))


def unpack(packed: bytes) -> tuple[Any, list[str]]:
    """The job, and the names of ops that the other process has and this one lacks."""
    job, rules, changes, flags, op_names, sys.argv, cells = pickle.loads(packed)
    linecache.cache.update(cells)
    try:
        _, job = pickle.loads(job)
        # Only the modules that the job has imported matter. A patch may import more.
        for module, owner, attribute, value in changes:
            if module in sys.modules and isinstance(value, ExploreError):
                warnings.warn(f"{value} It has the value that an import gives it.", stacklevel=1)
            elif module in sys.modules:
                target = importlib.import_module(module)
                _set(getattr(target, owner) if owner else target, attribute, pickle.loads(value))
        for name, entries in rules.items():
            if "::".join(name.split(".")[:2]) in _op_names():
                op = pkgutil.resolve_name(f"torch:ops.{name}")
                for table, entry in zip(_rule_tables(), pickle.loads(entries), strict=True):
                    table.pop(op, None)
                    table.update({} if entry is None else {op: entry})
    except Exception as error:
        raise ExploreError(f"{_WHY} Your code cannot be loaded there: {describe(error)}") from error
    sandbox.write_all(sandbox.torch_flags() + sandbox.compiler_flags(), flags)
    return job, sorted(op_names - _op_names())


def _set(owner: Any, name: str, value: Any) -> None:
    """A container is refilled, as other modules may have imported it by name."""
    old = vars(owner).get(name)
    if type(old) is type(value) and isinstance(old, (dict, set, list)):
        old.clear()
        (old.extend if isinstance(old, list) else old.update)(value)
    else:
        setattr(owner, name, value)


def lacking_ops_error(ops: list[str], failure: str) -> ExploreError | None:
    """If a failure comes from an op that stayed behind, the error that says so."""
    named = [name for name in ops if f"'{name.partition('::')[2]}'" in failure or name in failure]
    if not named:
        return None
    return ExploreError(
        f"{_WHY} The op {named[0]} cannot be carried there. Define it with torch.library.custom_op, "
        "or in a module that your code imports."
    )
