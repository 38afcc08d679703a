"""The one record of a call: a callable, its arguments and its tensors."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ..torchapi import schemas
from ..torchapi.schemas import Parameter
from ..torchapi.trees import leaves, replace, tensors_in
from .program import Ref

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
    result: Any = None  # what it gave, if it comes from a trace
    name: str = ""  # of the op, for the table
    made_by: str = ""  # where it comes from, if not from the user or straight from OpInfo
    problem: str = ""  # why it is known to be of no use
    parent: "Sample | None" = None  # the sample that it was made from by changes
    roles: tuple[str, ...] = ()  # if it has a parent: what each tensor may hold, as in its traits

    @classmethod
    def of(
        cls, callee: Callable[..., Any] | None, args: Any = (), kwargs: Any = None, **fields: Any
    ) -> "Call":
        """From arguments that hold the tensors themselves."""
        given = (tuple(args), kwargs or {})
        tensors = tensors_in(given)
        refs = map(Ref, range(len(tensors)))
        args, kwargs = replace(given, torch.Tensor, lambda _: next(refs))
        return cls(callee, args, kwargs, tuple(tensors), **fields)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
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
    def given(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The args and kwargs, with the call's own tensors."""
        arguments: tuple[Any, Any] = self.filled_with(self.tensors)
        return arguments

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        """An overload's arguments by name, with the call's own tensors."""
        return schemas.named_arguments(self.callee, *self.given)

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


def refs_in(tree: Any) -> list[Ref]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Ref)]
