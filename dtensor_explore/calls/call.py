"""Calls as data: one `Call` that has not been run, and a `Program` of torch calls that have.

Both hold a `Ref` in the place of each tensor, so they can be made on other tensors, stored, and
written as Python source.
"""

import dataclasses
import functools
import keyword
import math
import operator
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..errors import ExploreError
from ..torchapi import schemas
from ..torchapi.schemas import Parameter
from ..torchapi.trees import Args, Kwargs, Tree, leaves, replace, tensors_in
from .copies import is_dense, same_memory, snapshot


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor of a program: inputs count from 0, then results; constants count down from -1."""

    number: int


def as_comment(text: str) -> str:
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return "\n".join(f"# {line}" for line in textwrap.wrap(printable, 96, break_on_hyphens=False))


def _float(value: float) -> str:
    if math.isnan(value):
        return "torch.nan"
    if math.isinf(value):
        return "torch.inf" if value > 0 else "-torch.inf"
    return repr(value)


def variable_name(ref: Ref, inputs: int) -> str:
    """Constants are c0, c1 and so on, inputs are x0, x1, and results are t0, t1."""
    number = int(ref.number)
    if number < 0:
        return f"c{-1 - number}"
    return f"x{number}" if number < inputs else f"t{number - inputs}"


def literal(value: object, inputs: int = 0) -> str:
    if isinstance(value, Ref):
        return variable_name(value, inputs)
    if isinstance(value, np.generic):
        return literal(value.item())
    if isinstance(value, float):
        return _float(value)
    if isinstance(value, complex):
        return f"complex({_float(value.real)}, {_float(value.imag)})"
    if value is None or value is Ellipsis or type(value) in (bool, int, str, bytes, range):
        return "..." if value is Ellipsis else repr(value)
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, slice):
        return "slice" + literal((value.start, value.stop, value.step), inputs)
    if isinstance(value, (list, tuple)):
        items = ", ".join(literal(item, inputs) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{literal(k)}: {literal(v, inputs)}" for k, v in value.items()) + "}"
        )
    raise ExploreError(
        f"An argument of type {type(value).__name__} cannot be written as code. "
        "Explore the call with plain numbers, strings and tensors to get a repro."
    )


def is_name(text: object) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def dotted_name(name: str) -> str:
    """A dotted name as an expression, also where a part is a keyword."""
    first, *rest = name.split(".")
    if not all(map(str.isidentifier, (first, *rest))):
        raise ExploreError(f"{name!r} is not the name of a function.")
    for part in rest:
        first = f"{first}.{part}" if is_name(part) else f"getattr({first}, {part!r})"
    return first


_EFFECTS = ("__setitem__", "__set__", "backward", "_set_grad_enabled")
# These hand a tensor's values to Python, where a transcript cannot follow them.
VALUE_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
VALUE_READS |= {"__bool__", "__int__", "__index__", "__float__", "__complex__", "__array__"}


@dataclass(frozen=True)
class TorchCall:
    """One torch call of a program, with a `Ref` in the place of each tensor."""

    name: str  # such as torch.ops.aten.mm.default or torch.Tensor.view
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Ref | None, ...]  # one for each leaf of what it returns
    returns_many: bool = False
    known: Callable[..., Any] | None = None  # saves the look-up, except in a loaded program
    read: object = None  # the values that it handed to Python; later calls hold only for these

    @property
    def function(self) -> Any:
        return self.known or _function_named(self.name)

    @functools.cached_property
    def _is_flat(self) -> bool:
        nested = ([arg for arg in self.args if not isinstance(arg, Ref)], self.kwargs)
        return not any(isinstance(leaf, Ref) for leaf in leaves(nested))

    def run(self, values: Any) -> Any:
        if self._is_flat:
            own = [values[arg.number] if type(arg) is Ref else arg for arg in self.args]
            return self.function(*own, **self.kwargs)
        args, kwargs = replace((self.args, self.kwargs), Ref, lambda ref: values[ref.number])
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Program:
    """The torch calls that a function made, in order. Calling it makes them again."""

    calls: tuple[TorchCall, ...]
    outputs: tuple[Ref, ...]
    constants: tuple[torch.Tensor, ...] = ()  # tensors that the function took from outside

    @functools.cached_property
    def returns_last_result(self) -> bool:
        return bool(self.calls) and self.outputs == tuple(filter(None, self.calls[-1].results))

    @property
    def is_opaque(self) -> bool:
        """Whether a call takes a function, which can be neither saved nor printed."""
        return any(map(callable, leaves([(call.args, call.kwargs) for call in self.calls])))

    @functools.cached_property
    def reads_values(self) -> bool:
        return any(call.read is not None for call in self.calls)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Tree:
        if len(self.calls) == 1 and not self.constants and self.returns_last_result:
            return self.calls[0].run(tensors)
        values = dict(enumerate(tensors))
        for i, constant in enumerate(self.constants):  # a copy, with a gradient of its own
            values[-1 - i] = constant.detach().clone().requires_grad_(constant.requires_grad)
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            for call in self.calls:
                result = call.run(values)
                if call.read is not None and repr(_as_python_value(result)) != repr(call.read):
                    raise ExploreError(
                        f"The function read values with {call.name}, and only its calls for those "
                        "values were saved. Explore the function again."
                    )
                pairs = zip(call.results, leaves(result), strict=False)
                values.update((ref.number, value) for ref, value in pairs if ref)
                lacking = [ref for ref in call.results if ref and ref.number not in values]
                if lacking and not (call is self.calls[-1] and self.returns_last_result):
                    raise RuntimeError(f"{call.name} gives fewer results than it did before")
        # A piece may give another number of results than the whole did, and that must show.
        if self.returns_last_result:
            return result
        return [values[ref.number] for ref in self.outputs]


def _as_python_value(result: Tree) -> object:
    return result.tolist() if isinstance(result, np.ndarray) else result


def name_of(function: Any) -> str:
    if schemas.is_operator(function):
        return f"torch.ops.{function}"
    short = getattr(function, "__name__", "")
    if short in ("__get__", "__set__"):
        descriptor = function.__self__
        return f"torch.Tensor.{getattr(descriptor, 'fget', descriptor).__name__}.{short}"
    for home, module in schemas.function_homes().items():
        if getattr(module, short, None) is function:
            return f"{home}.{short}"
    known = torch.overrides.resolve_name(function)
    return known or f"{getattr(function, '__module__', None) or 'builtins'}.{short}"


@functools.cache
def _tensor_functions() -> set[Any]:
    listed = torch.overrides.get_overridable_functions().values()
    return {function for functions in listed for function in functions} | {torch.autograd.grad}


def _function_named(name: str) -> Any:
    """Only torch's tensor functions, since the name may come from a file."""
    found = None
    if name.startswith("torch.ops."):
        found = schemas.find_operator(name)
        allowed = found is not None and any(map(schemas.is_dispatched, schemas.overloads_of(found)))
    else:
        home, _, short = name.removesuffix(".__get__").removesuffix(".__set__").rpartition(".")
        found = getattr(schemas.function_homes().get(home), short, None)
        allowed = callable(found) and (
            schemas.is_native_function(found) or found in _tensor_functions()
        )
        if home == "torch.Tensor" and found is not None and name.endswith(("__get__", "__set__")):
            return operator.attrgetter(name[-7:])(found)
        allowed |= home == "torch.Tensor" and callable(found) and short.startswith("new_")
    if not allowed or "from_file" in name:
        raise ExploreError(
            f"{name} is not a tensor function that this process knows. If it is a custom op, "
            "run its definition first."
        )
    return found


class ProgramWriter:
    """Builds a program from calls as they happen."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self._seen = {id(tensor): (Ref(i), tensor) for i, tensor in enumerate(inputs)}
        self._count = len(inputs)
        self._constants: list[torch.Tensor] = []
        self.calls: list[TorchCall] = []

    def _ref(self, tensor: torch.Tensor) -> Ref:
        if schemas.is_transformed(tensor):
            raise TypeError("calls inside a transform cannot be replayed one by one")
        if id(tensor) not in self._seen and isinstance(tensor, torch.nn.Parameter):
            self._note_wrapping(tensor)
        if id(tensor) not in self._seen:
            self._constants.append(snapshot(tensor).requires_grad_(tensor.requires_grad))
            self._seen[id(tensor)] = (Ref(-len(self._constants)), tensor)
        return self._seen[id(tensor)][0]

    def _note_wrapping(self, parameter: torch.Tensor) -> None:
        """`nn.Parameter(t)` makes no call that can be watched, but shares the memory of t."""
        for ref, seen in list(self._seen.values()):
            if same_memory(seen, parameter):
                self.add(torch.Tensor.detach, ((ref,), {}), parameter)
                own = self._seen[id(parameter)][0]
                self.add(
                    torch.Tensor.requires_grad_, ((own, parameter.requires_grad), {}), parameter
                )
                return

    def refer(self, tree: Tree) -> Tree:
        return replace(tree, torch.Tensor, self._ref)

    def add(
        self, function: Any, arguments: tuple[Any, Any], result: Tree, read: object = None
    ) -> None:
        """`arguments` is (args, kwargs) after `refer`."""
        results: list[Ref | None] = []
        for leaf in leaves(result):
            if isinstance(leaf, torch.Tensor):
                results.append(Ref(self._count))
                self._seen[id(leaf)] = (Ref(self._count), leaf)
                self._count += 1
            else:
                results.append(None)
        many = isinstance(result, (list, tuple))
        self.calls.append(
            TorchCall(name_of(function), *arguments, tuple(results), many, function, read)
        )

    def finish(self, outputs: Sequence[torch.Tensor]) -> Program:
        refs = tuple(map(self._ref, outputs))
        return Program(tuple(self.calls), refs, tuple(self._constants))


class Transcript(TorchFunctionMode):
    """Writes down the torch calls made inside the block, the one that raises included."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.writer = ProgramWriter(inputs)

    def watch(self, function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Any:
        with self:
            return function(inputs)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> Any:
        arguments = self.writer.refer((tuple(args), kwargs or {}))
        try:
            result = func(*args, **(kwargs or {}))
        except Exception:
            self.writer.add(func, arguments, None)
            raise
        name = getattr(func, "__name__", "")
        in_place = name.split(".")[0].endswith("_") and not name.endswith("__")
        # An op that takes no tensor, such as the profiler's in an optimizer, writes to none.
        void_op = schemas.is_overload(func) and tensors_in((args, kwargs))
        writes = result is None and (in_place or void_op)
        if tensors_in(result) or writes or name in _EFFECTS:
            self.writer.add(func, arguments, result)
        elif name in VALUE_READS:
            self.writer.add(func, arguments, None, _as_python_value(result))
        return result


if TYPE_CHECKING:
    from .sample import Sample

_TYPES = {bool: "bool", int: "int", float: "float", str: "str", torch.dtype: "ScalarType"}


@dataclass(frozen=True, eq=False)
class Call:
    """A call as the user, OpInfo or variation offers it, or as the dispatcher saw it. Running it
    once, to learn what it is, makes a `Sample`.

    It is also a function: given other tensors, it makes the same call on those.
    """

    callee: Any  # None if only `parent` knows how to make the call, whose arguments are then fixed
    args: tuple[Any, ...]  # with a Ref in the place of each tensor, as in `kwargs`
    kwargs: dict[str, Any]
    tensors: tuple[torch.Tensor, ...] = ()  # what the Refs stand for
    result: Tree = None  # what it gave, if it comes from a trace
    name: str = ""  # of the op, for the table
    made_by: str = ""  # where it comes from, if not from the user or straight from OpInfo
    problem: str = ""  # why it is known to be of no use
    parent: "Sample | None" = None  # the sample that it was made from by changes
    roles: tuple[str, ...] = ()  # if it has a parent: what each tensor may hold, as in its traits

    @classmethod
    def of(
        cls,
        callee: Callable[..., Any] | None,
        args: Args = (),
        kwargs: Kwargs | None = None,
        **fields: Any,
    ) -> "Call":
        """From arguments that hold the tensors themselves."""
        given = (tuple(args), kwargs or {})
        tensors = tensors_in(given)
        refs = map(Ref, range(len(tensors)))
        args, kwargs = replace(given, torch.Tensor, lambda _: next(refs))
        return cls(callee, args, kwargs, tuple(tensors), **fields)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Tree:
        args, kwargs = self.filled_with(tensors)
        return self.callee(*args, **kwargs)

    @property
    def op(self) -> schemas.Overload:
        """The callee, where that is an overload."""
        return self.callee

    def filled_with(self, tensors: Sequence[Any]) -> Any:
        """The args and kwargs, with these in the places of the tensors."""
        return replace((self.args, self.kwargs), Ref, lambda ref: tensors[ref.number])

    @property
    def args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The args and kwargs, with the call's own tensors."""
        arguments: tuple[Any, Any] = self.filled_with(self.tensors)
        return arguments

    @functools.cached_property
    def arguments_with_tensors(self) -> dict[str, Any]:
        """An overload's arguments by name, with the call's own tensors."""
        return schemas.named_arguments(self.callee, *self.args_and_kwargs)

    @property
    def function(self) -> "Call":
        """The call without its tensors, so that whoever keeps it does not keep them alive."""
        return Call(self.callee, self.args, self.kwargs)

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """By name. A Python function's positional arguments are named `arg0`, `arg1` and so on."""
        if schemas.is_overload(self.callee):
            return schemas.named_arguments(self.callee, self.args, self.kwargs)
        return {f"arg{i}": value for i, value in enumerate(self.args)} | self.kwargs

    @functools.cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """The op's schema, or what a schema would say of a Python function's arguments."""
        if schemas.is_overload(self.callee):
            return schemas.parameters(self.callee)
        found = []
        for name, value in self.arguments.items():
            kind = _TYPES.get(type(value), "object")
            if isinstance(value, (list, tuple)) and all(type(item) is int for item in value):
                kind = "List[int]"
            found.append(Parameter(name, kind, schemas.REQUIRED, name in self.kwargs, False, kind))
        return tuple(found)

    @functools.cached_property
    def plain_parameters(self) -> list[Parameter]:
        """Those that hold no tensor in this call."""
        return [p for p in self.parameters if not refs_in(self.arguments[p.name])]

    @functools.cached_property
    def key(self) -> str:
        """Equal for calls that differ only in the values of their tensors."""
        tensors = [
            (t.dtype, t.shape, t.stride()) if is_dense(t) else t.layout for t in self.tensors
        ]
        return repr((self.callee, self.arguments, tensors))

    @property
    def shapes(self) -> list[list[int]]:
        return [list(tensor.shape) for tensor in self.tensors]

    @property
    def ndim(self) -> int:
        return max(tensor.ndim for tensor in self.tensors)

    def with_tensors(self, changed: Mapping[int, torch.Tensor]) -> "Call":
        tensors = tuple(changed.get(i, tensor) for i, tensor in enumerate(self.tensors))
        return dataclasses.replace(self, tensors=tensors)

    def with_arguments(self, changes: Mapping[str, Any]) -> "Call":
        """A tensor among the changes becomes a new input, and one that is replaced goes."""
        if not changes:
            return self
        tensors, roles = list(self.tensors), list(self.roles)

        def added(tensor: torch.Tensor) -> Ref:
            tensors.append(tensor)
            roles.append("data")
            return Ref(len(tensors) - 1)

        named = self.arguments | replace(dict(changes), torch.Tensor, added)
        used = list(dict.fromkeys(ref.number for ref in refs_in(named)))
        if len(tensors) == len(self.tensors):  # else they go in the order of the arguments
            used.sort()
        named = replace(named, Ref, lambda ref: Ref(used.index(ref.number)))
        return dataclasses.replace(
            self,
            args=tuple(named[p.name] for p in self.parameters if not p.keyword_only),
            kwargs={p.name: named[p.name] for p in self.parameters if p.keyword_only},
            tensors=tuple(tensors[i] for i in used),
            roles=tuple(roles[i] for i in used),
        )


def refs_in(tree: Tree) -> list[Ref]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Ref)]
