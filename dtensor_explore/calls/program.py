"""A call written down as a list of torch calls, which can be replayed, stored and printed."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..errors import ExploreError
from ..torchapi import schemas
from ..torchapi.trees import leaves, replace, tensors_in
from .copies import same_memory, snapshot

_EFFECTS = ("__setitem__", "__set__", "backward", "_set_grad_enabled")
# These hand a tensor's values to Python, where a transcript cannot follow them.
READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
READS |= {"__bool__", "__int__", "__index__", "__float__", "__complex__", "__array__"}


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor of a program: inputs count from 0, then results; constants count down from -1."""

    number: int


@dataclass(frozen=True)
class TorchCall:
    """One torch call of a program, with a `Ref` in the place of each tensor."""

    name: str  # such as torch.ops.aten.mm.default or torch.Tensor.view
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Ref | None, ...]  # one for each leaf of what it returns
    returns_many: bool = False
    known: Callable[..., Any] | None = None  # saves the look-up, except in a loaded program
    read: Any = None  # the values that it handed to Python; later calls hold only for these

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

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        if len(self.calls) == 1 and not self.constants and self.returns_last_result:
            return self.calls[0].run(tensors)
        values = dict(enumerate(tensors))
        for i, constant in enumerate(self.constants):  # a copy, with a gradient of its own
            values[-1 - i] = constant.detach().clone().requires_grad_(constant.requires_grad)
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            for call in self.calls:
                result = call.run(values)
                if call.read is not None and repr(_as_read(result)) != repr(call.read):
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


def _as_read(result: Any) -> Any:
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


class Writer:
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

    def refer(self, tree: Any) -> Any:
        return replace(tree, torch.Tensor, self._ref)

    def add(self, function: Any, arguments: tuple[Any, Any], result: Any, read: Any = None) -> None:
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
        self.writer = Writer(inputs)

    def watch(self, function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Any:
        with self:
            return function(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
        elif name in READS:
            self.writer.add(func, arguments, None, _as_read(result))
        return result
