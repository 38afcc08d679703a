"""Python source for tensors, placements and programs, and for the user's own functions with all
that they refer to.

Code that uses DTensor's own API cannot be traced on plain tensors, so its repro quotes it.
"""

import ast
import builtins
import dataclasses
import enum
import functools
import inspect
import itertools
import linecache
import re
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ..calls.call import (
    Program,
    Ref,
    TorchCall,
    dotted_name,
    is_name,
    literal,
    name_of,
    variable_name,
)
from ..calls.copies import overlaps, storage_span
from ..errors import ExploreError
from ..placements.notation import Layout, Placement
from ..torchapi import schemas
from ..torchapi.convert import is_dtensor, is_placement, our_placement
from ..torchapi.sites import is_users_file
from ..torchapi.trees import leaves


def _shortened(values: Any) -> Any:
    """float32 values with just the digits that tell them apart."""
    if isinstance(values, list):
        return list(map(_shortened, values))
    short = float(str(np.float32(values)))
    return short if np.float32(short) == np.float32(values) else values


def _in_rows(values: Any) -> str:
    """A long matrix gets a line for each row."""
    whole = literal(values)
    if len(whole) <= 100 or not isinstance(values[0], list):
        return whole
    return "[\n" + textwrap.indent("".join(f"{_in_rows(row)},\n" for row in values), "    ") + "]"


def tensor_literal(tensor: torch.Tensor) -> str:
    tensor = tensor.detach()
    options = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
    options += "" if tensor.is_cpu else f", device={str(tensor.device)!r}"
    shape = tuple(tensor.shape)
    stride = tensor.stride()
    if not tensor.numel():
        return f"torch.empty({shape}{options})"
    if overlaps(tensor):
        flat = tensor.as_strided((storage_span(shape, stride),), (1,))
        return f"{tensor_literal(flat)}.as_strided({shape}, {stride})"
    values = _shortened(tensor.tolist()) if tensor.dtype == torch.float32 else tensor.tolist()
    made = f"torch.tensor({_in_rows(values)}{options})"
    distinct = set(map(literal, leaves(values)))
    if len(distinct) == 1 and tensor.numel() > 4:
        made = f"torch.full({shape}, {distinct.pop()}{options})"
    if stride == torch.empty(shape, device="meta").stride():
        return made
    return f"torch.empty_strided({shape}, {stride}{options}).copy_({made})"


def _subscript(index: Any, inputs: int) -> str:
    if isinstance(index, tuple) and len(index) > 1:
        return ", ".join(_subscript(part, inputs) for part in index)
    if not isinstance(index, slice):
        return literal(index, inputs)
    parts = ["" if p is None else literal(p, inputs) for p in (index.start, index.stop, index.step)]
    return ":".join(parts).removesuffix(":")


def _expression(call: TorchCall, inputs: int) -> str:
    args = [literal(arg, inputs) for arg in call.args]
    args += [
        f"{key}={literal(value, inputs)}" if is_name(key) else f"**{literal({key: value}, inputs)}"
        for key, value in call.kwargs.items()
    ]
    function = dotted_name(call.name)
    if not (call.name.startswith("torch.Tensor.") and call.args and isinstance(call.args[0], Ref)):
        return f"{function}({', '.join(args)})"
    match call.name.split(".")[2:]:
        case ["__getitem__"]:
            return f"{args[0]}[{_subscript(call.args[1], inputs)}]"
        case ["__setitem__"]:
            return f"{args[0]}[{_subscript(call.args[1], inputs)}] = {args[2]}"
        case [attribute, "__get__"]:
            return f"{args[0]}.{attribute}"
        case [attribute, "__set__"]:
            return f"{args[0]}.{attribute} = {args[1]}"
    return f"{args[0]}{function.removeprefix('torch.Tensor')}({', '.join(args[1:])})"


def _read_again(expression: str, call: TorchCall, inputs: int) -> str:
    """The lines after it hold the values that were read, so a rank must read the same."""
    if call.name.endswith(("numpy", "__array__")):
        expression += ".tolist()"
    read = literal(call.read, inputs)
    return f"torch.testing.assert_close({expression}, {read}, rtol=1e-4, atol=0, equal_nan=True)"


def function_source(program: Program, inputs: int, name: str, checked: bool = False) -> str:
    """A function that takes the inputs and returns a list of the outputs. If `checked`, it
    asserts that the values which the original read into Python are the same."""
    lines = [
        f"c{i} = {tensor_literal(constant)}"
        + (".requires_grad_()" if constant.requires_grad else "")
        for i, constant in enumerate(program.constants)
    ]
    returned = literal(list(program.outputs), inputs)
    for call in program.calls:
        names = [variable_name(ref, inputs) if ref else "_" for ref in call.results]
        expression = _expression(call, inputs)
        if call.read is not None:
            lines += [_read_again(expression, call, inputs)] if checked else []
        elif call is program.calls[-1] and program.returns_last_result and all(call.results):
            returned = f"list({expression})" if call.returns_many else f"[{expression}]"
        elif any(call.results):
            target = f"[{', '.join(names)}]" if call.returns_many else names[0]
            lines.append(f"{target} = {expression}")
        else:
            lines.append(expression)
    body = "".join(f"    {line}\n" for line in (*lines, f"return {returned}"))
    return f"def {name}({', '.join(f'x{i}' for i in range(inputs))}):\n{body}"


def placements_literal(layout: Layout) -> str:
    def one(placement: Placement) -> str:
        return {
            "R": "Replicate()",
            "S": f"Shard({placement.dim})",
            "_S": f"_StridedShard({placement.dim}, split_factor={int(placement.factor)})",
            "_NormP": f"_NormPartial({placement.factor:g})",
        }.get(placement.kind, f'Partial("{placement.op}")')

    return f"[{', '.join(map(one, layout))}]"


def custom_names(*programs: Program) -> list[str]:
    """The functions that torch alone does not define."""
    names = (call.name for call in itertools.chain(*(program.calls for program in programs)))
    builtin = ("torch.ops.aten.", "torch.ops.prims.")
    return sorted(
        {
            n
            for n in names
            if not n.startswith("torch.") or (".ops." in n and not n.startswith(builtin))
        }
    )


def _is_installed(value: Any) -> bool:
    """Whether an import gives this very function or class."""
    home = sys.modules.get(getattr(value, "__module__", None) or "")
    if home is None or home.__name__ == "__main__":
        return False
    found = getattr(home, value.__qualname__, None)
    return found is value and not is_users_file(getattr(home, "__file__", None))


def _parsed_file(filename: str, what: str) -> ast.Module:
    lines = linecache.getlines(filename)
    if not lines:
        raise ExploreError(
            f"The source of {what} is not at hand. Define it in a file or a notebook cell."
        )
    return ast.parse("".join(lines))


def _node_of(code: CodeType) -> Any:
    """The `def` or `lambda` that this code was compiled from."""
    found: list[ast.AST] = []
    for node in ast.walk(_parsed_file(code.co_filename, code.co_name)):
        if isinstance(node, ast.Lambda) and _is_lambda_of(node, code):
            found.append(node)
        elif isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                found.append(node)
    if not found:
        raise ExploreError(f"The source of {code.co_name} has changed since it was defined.")
    return found[-1]


def _is_lambda_of(node: ast.Lambda, code: CodeType) -> bool:
    """A line may hold several lambdas, so the columns of the code's instructions decide."""
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    spots = [(n, col) for n, _, col, end in code.co_positions() if n and end and col is not None]
    start, body = (node.lineno, node.col_offset), (node.body.lineno, node.body.col_offset)
    end = (node.end_lineno, node.end_col_offset)
    return all(start <= spot <= end for spot in spots) and any(body <= spot for spot in spots)


def _without_annotations(node: Any) -> Any:
    for each in ast.walk(node):
        if isinstance(each, ast.arg):
            each.annotation = None
        elif isinstance(each, ast.FunctionDef):
            each.returns = None
        elif isinstance(each, ast.AnnAssign) and "Var" not in ast.unparse(each.annotation):
            each.annotation = ast.Constant(...)  # a field needs one; ClassVar and InitVar say more
    return node


def _closure_values(function: Callable[..., Any]) -> dict[str, Any]:
    found = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in found if name != "__class__"}


def _global_names(code: CodeType) -> set[str]:
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _under_name(statement: str, imported: Any, name: str) -> str:
    return statement if name == imported.__name__ else f"{statement} as {name}"


class _Writer:
    """Writes the statements that define values, each after those that it needs."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, Any] = {}
        self._written: dict[int, tuple[str, Any]] = {}

    def _bind(self, name: str, value: object) -> None:
        if name in self._names:
            if self._names[name] is not value:
                raise ExploreError(
                    f"Two things that the code uses are both called {name}: rename one."
                )
            return
        self._names[name] = value
        if isinstance(value, ModuleType):
            if name != "torch":
                self.lines.append(_under_name(f"import {value.__name__}", value, name))
            return
        expression = self.expression(value)
        if expression != name:
            self.lines.append(f"{name} = {expression}")

    def _unused_name(self, name: str, value: object) -> str:
        while self._names.setdefault(name, value) is not value:
            name += "_"
        self._written[id(value)] = (name, value)
        return name

    def expression(self, value: object) -> str:
        if id(value) in self._written:
            return self._written[id(value)][0]
        if isinstance(value, enum.Enum):
            return f"{self.expression(type(value))}[{value.name!r}]"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return f"{self.expression(type(value))}(*{self.expression(list(value))})"
        if isinstance(value, (list, tuple, set)):
            items = "".join(f"{self.expression(item)}, " for item in value)
            if isinstance(value, list):
                return f"[{items.removesuffix(', ')}]"
            return f"set([{items}])" if isinstance(value, set) else f"({items})"
        if isinstance(value, dict):
            pairs = [f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items()]
            return f"{{{', '.join(pairs)}}}"
        if is_placement(value):
            return placements_literal((our_placement(value),))[1:-1]
        if callable(value) and (schemas.is_operator(value) or schemas.is_native_function(value)):
            return dotted_name(name_of(value))
        if isinstance(value, functools.partial):
            self.lines.append("import functools")
            given = self.expression([value.func, *value.args])
            return f"functools.partial(*{given}, **{self.expression(value.keywords)})"
        if inspect.ismethod(value):
            return f"{self.expression(value.__self__)}.{value.__name__}"
        if inspect.isroutine(value) or isinstance(value, type):
            return self._callable(value)
        if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):  # it has slots
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
            return f"{self.expression(type(value))}(**{self.expression(fields)})"
        if isinstance(value, torch.Tensor) or (
            hasattr(value, "__dict__") and not isinstance(value, ModuleType)
        ):
            return self._object(value)
        return literal(value)

    def _object(self, value: object) -> str:
        """Under a name, as it may be used in several places."""
        if is_dtensor(value):
            raise ExploreError(
                "The code refers to a DTensor from outside, which cannot be written out."
            )
        name = self._unused_name(f"_{type(value).__name__.lower()}", value)
        if isinstance(value, torch.nn.Parameter):
            made = f"torch.nn.Parameter({tensor_literal(value)}, {value.requires_grad})"
        elif isinstance(value, torch.Tensor):
            made = tensor_literal(value) + (".requires_grad_()" if value.requires_grad else "")
        else:
            blank = vars(torch.nn.Module()) if isinstance(value, torch.nn.Module) else {}
            own = {
                k: v
                for k, v in vars(value).items()
                if k not in blank or (v and v is not blank[k]) or v is False
            }
            made = f"restored({self.expression(type(value))}, {self.expression(own)})"
        self.lines.append(f"{name} = {made}")
        return name

    def _callable(self, value: Any) -> str:
        if value in (vars(builtins).get(value.__name__),):
            return str(value.__name__)
        if _is_installed(value):
            name = self._unused_name(value.__name__, value)
            statement = f"from {value.__module__} import {value.__name__}"
            self.lines.append(_under_name(statement, value, name))
            return name
        if isinstance(value, type):
            return self._class(value)
        inner = inspect.unwrap(value)
        if not isinstance(inner, FunctionType) or _is_installed(inner):
            return dotted_name(name_of(value))
        return self._function(value, inner)

    def _bind_names_in(self, node: Any, names: set[str], space: Mapping[str, Any]) -> None:
        used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        for name in sorted(used & names & space.keys()):
            self._bind(name, space[name])

    def _function(self, value: object, inner: FunctionType) -> str:
        node = _without_annotations(_node_of(inner.__code__))
        decorators = getattr(node, "decorator_list", [])
        if value is inner:
            decorators.clear()
        elif not decorators:
            raise ExploreError(
                f"{inner.__name__} is wrapped in a way that cannot be written out: wrap it inside a function."
            )
        own = "function" if isinstance(node, ast.Lambda) else node.name
        name = self._unused_name(own, value)
        cells = _closure_values(inner)
        for decorator in decorators:
            self._bind_names_in(decorator, set(inner.__globals__), inner.__globals__)
        self._bind_names_in(node, _global_names(inner.__code__) - cells.keys(), inner.__globals__)
        given = inner.__kwdefaults__ or {}
        node.args.defaults = [ast.Name(self.expression(each)) for each in inner.__defaults__ or ()]
        node.args.kw_defaults = [
            ast.Name(self.expression(given[a.arg])) if a.arg in given else None
            for a in node.args.kwonlyargs
        ]
        source = (
            f"{own} = {ast.unparse(node)}" if isinstance(node, ast.Lambda) else ast.unparse(node)
        )
        closed = {key: self.expression(each) for key, each in cells.items() if each is not value}
        if closed or name != own:
            body = textwrap.indent(f"{source}\nreturn {own}", "    ")
            source = f"def make_{name}({', '.join(closed)}):\n{body}\n"
            source += f"{name} = make_{name}({', '.join(closed.values())})"
        self.lines.append(source)
        return name

    def _class(self, value: type) -> str:
        members: list[Any] = [getattr(m, "fget", m) for m in vars(value).values()]
        methods = [inspect.unwrap(getattr(m, "__func__", m)) for m in members]
        methods = [
            m
            for m in methods
            if isinstance(m, FunctionType)
            and m.__code__.co_qualname.startswith(f"{value.__qualname__}.")  # not a field's default
            and linecache.getlines(m.__code__.co_filename)
            and is_users_file(m.__code__.co_filename)
        ]
        space = methods[0].__globals__ if methods else vars(sys.modules[value.__module__])
        tree = _parsed_file(
            methods[0].__code__.co_filename if methods else space.get("__file__", ""),
            value.__name__,
        )
        line = methods[0].__code__.co_firstlineno if methods else None
        nodes = [
            n
            for n in ast.walk(tree)
            if isinstance(n, ast.ClassDef)
            and n.name == value.__name__
            and (line is None or n.lineno <= line <= (n.end_lineno or 0))
        ]
        if not nodes or self._unused_name(value.__name__, value) != value.__name__:
            raise ExploreError(
                f"The source of {value.__name__} cannot be told from that of another class."
            )
        node = _without_annotations(nodes[-1])
        local = {name for m in methods for name in m.__code__.co_varnames}
        cells = {name: each for method in methods for name, each in _closure_values(method).items()}
        space = {
            **space,
            **{base.__name__: base for base in value.__bases__ if base.__name__ not in space},
            **cells,
        }
        self._bind_names_in(
            node, (space.keys() - local).union(*(_global_names(m.__code__) for m in methods)), space
        )
        self.lines.append(ast.unparse(node))
        return value.__name__


def user_code(values: Sequence[object], name: str = "user_code") -> str:
    """A function of this name that defines the values afresh, and returns a list of them."""
    writer = _Writer()
    returned = ", ".join(map(writer.expression, values))
    imports = sorted(
        {line for line in writer.lines if line.startswith(("import ", "from "))},
        key=lambda x: (x[0] == "f", x),
    )
    rest = [
        f"\n{line}\n" if "\n" in line else line
        for line in writer.lines
        if line and line not in imports
    ]
    body = re.sub(
        r"\n{3,}", "\n\n", "\n".join([*imports, "", *rest, f"return [{returned}]"])
    ).strip("\n")
    return f"def {name}():\n{textwrap.indent(body, '    ')}\n"
