"""A call taken apart, so that its tensors and arguments can be changed and captured again."""

import dataclasses
import math
import os
import random
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..capture import guards
from ..capture.copies import is_dense
from ..capture.facts import facts_of, is_inexact, names_a_choice, names_dims
from ..capture.isolate import UnsafeCall, call_in_child
from ..capture.program import Ref
from ..capture.sample import Sample, show_arguments
from ..capture.user import Bound
from ..errors import Refused, attempt
from ..torchapi import schemas
from ..torchapi.modes import Mode
from ..torchapi.schemas import Parameter
from ..torchapi.trees import leaves, replace, tensors_in

Shape = Sequence[int]
MOST_ELEMENTS = 20_000  # of a call that is made larger
_TYPES = {bool: "bool", int: "int", float: "float", str: "str", torch.dtype: "ScalarType"}


def _parameter_for(name: str, value: Any, keyword: bool) -> Parameter:
    """What a schema would say of a Python function's argument."""
    listed = isinstance(value, (list, tuple)) and all(type(item) is int for item in value)
    kind = "List[int]" if listed else _TYPES.get(type(value), "object")
    return Parameter(name, kind, schemas.REQUIRED, keyword, real_type=kind)


# By op and by the gist of its meta kernel's refusal: whether the real kernel took such a call.
_overruled: dict[tuple[schemas.Overload, str], bool] = {}


class _Wary(Mode):
    """A guess may be a call that nobody has made, and that a kernel takes on trust. So the meta
    kernel is asked first, and a child process shows whether it is right to refuse."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        unsure = op.namespace == "aten" and not (facts_of(op).elementwise or guards.applies_to(op))
        plain = tensors and not types and all(is_dense(t) and t.is_cpu for t in tensors)
        if unsure and plain and (why := guards.refusal_on_meta(op, args, kwargs)):
            key = (op, re.sub(r"[-\d, ]+", " ", why))
            if key not in _overruled:
                copies = replace((args, kwargs), torch.Tensor, torch.clone)
                made = attempt(call_in_child, op, *copies) if hasattr(os, "fork") else Refused("")
                _overruled[key] = not isinstance(made, Refused)
            if not _overruled[key]:
                raise UnsafeCall(f"{op}: {why}")
        return op(*args, **kwargs)


def refilled(tensor: torch.Tensor, shape: Shape, role: str, rng: random.Random) -> torch.Tensor:
    """A tensor of another shape whose values lie within this one's range."""
    if tuple(shape) == tensor.shape:
        return tensor
    generator, flat = (
        torch.Generator().manual_seed(rng.getrandbits(31)),
        tensor.detach().cpu().flatten(),
    )
    made = flat[torch.randint(len(flat), tuple(shape), generator=generator)]
    if tensor.is_floating_point() and flat.isfinite().all():
        low, high = float(flat.min()), float(flat.max())
        made = (
            torch.randint(33, tuple(shape), generator=generator).double() / 32 * (high - low) + low
        ).to(flat.dtype)
        square = tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2]
        if square and len(shape) > 1 and shape[-1] == shape[-2] and torch.equal(tensor, tensor.mT):
            made = (
                made
                + made.mT
                + 2 * shape[-1] * max(-low, high, 1) * torch.eye(shape[-1], dtype=made.dtype)
            )
    return (made.sort(-1).values if role == "sorted" and made.ndim else made).to(tensor.device)


@dataclass(frozen=True, eq=False)
class Recipe:
    parameters: tuple[Parameter, ...]
    arguments: Mapping[str, Any]  # with a Ref for each tensor
    tensors: tuple[torch.Tensor, ...]
    roles: tuple[str, ...]
    origin: Sample
    callee: Callable[..., Any] | None  # None for a function that takes only the list of tensors
    kept: tuple[int, ...] | None = None  # the results that count, if not all

    @classmethod
    def of(cls, sample: Sample) -> "Recipe":
        """Of the aten call, if the sample is one."""
        tensors, roles = sample.tensors, sample.traits.roles
        if (
            len(sample.program.calls) == 1
            and schemas.is_overload(op := sample.program.calls[0].function)
            and not (sample.has_reference or sample.state or sample.program.constants)
        ):
            call = sample.program.calls[0]
            named = schemas.named_arguments(op, call.args, call.kwargs)
            kept = (
                sample.output_slots
                if sample.single and not sample.program.returns_last_result
                else None
            )
            return cls(schemas.parameters(op), named, tensors, roles, sample, op, kept)
        if isinstance(sample.function, Bound) and not sample.has_reference:
            return cls.of_function(sample, sample.function, tensors)
        return cls((), {}, tensors, roles, sample, None)

    @classmethod
    def of_function(cls, sample: Sample, call: Bound, tensors: Sequence[torch.Tensor]) -> "Recipe":
        """Of the Python call, which other shapes may turn into other aten calls."""
        named = {f"#{i}": value for i, value in enumerate(call.args)} | call.kwargs
        parameters = tuple(
            _parameter_for(name, v, name in call.kwargs) for name, v in named.items()
        )
        same = [t.shape for t in tensors] == [t.shape for t in sample.tensors]
        roles = (
            sample.traits.roles
            if same
            else tuple("data" if is_inexact(t.dtype) else "index" for t in tensors)
        )
        return cls(parameters, named, tuple(tensors), roles, sample, call.callee)

    @property
    def shapes(self) -> list[list[int]]:
        return [list(tensor.shape) for tensor in self.tensors]

    @property
    def ndim(self) -> int:
        return max(tensor.ndim for tensor in self.tensors)

    @property
    def plain(self) -> list[Parameter]:
        """The parameters that hold no tensor."""
        return [
            p
            for p in self.parameters
            if not any(isinstance(x, Ref) for x in leaves(self.arguments[p.name]))
        ]

    def with_arguments(self, changes: Mapping[str, Any]) -> "Recipe":
        """A tensor among the changes becomes a new input, and one that is replaced goes."""
        tensors, roles = list(self.tensors), list(self.roles)

        def added(tensor: torch.Tensor) -> Ref:
            tensors.append(tensor)
            roles.append("data")
            return Ref(len(tensors) - 1)

        arguments = {**self.arguments, **replace(dict(changes), torch.Tensor, added)}
        used = sorted({x.number for x in leaves(arguments) if isinstance(x, Ref)})
        return dataclasses.replace(
            self,
            arguments=replace(arguments, Ref, lambda ref: Ref(used.index(ref.number))),
            tensors=tuple(tensors[i] for i in used),
            roles=tuple(roles[i] for i in used),
        )

    def with_tensors(self, changed: Mapping[int, torch.Tensor]) -> "Recipe":
        tensors = tuple(changed.get(i, tensor) for i, tensor in enumerate(self.tensors))
        return dataclasses.replace(self, tensors=tensors)

    def with_shapes(self, shapes: Sequence[Shape], rng: random.Random) -> "Recipe":
        """Indices are kept below the smallest size that changed. Huge shapes change nothing."""
        old = self.shapes
        if sum(map(math.prod, shapes)) > max(MOST_ELEMENTS, sum(map(math.prod, old))):
            return self
        cut = [n for was, now in zip(old, shapes, strict=True) for n in set(now) - set(was)]
        changed = {}
        for i, (tensor, shape, role) in enumerate(
            zip(self.tensors, shapes, self.roles, strict=True)
        ):
            changed[i] = refilled(tensor, shape, role, rng)
            if role == "index" and cut:
                changed[i] = changed[i].fmod(min(cut))
        return self.with_tensors(changed)

    def resized(self, sizes: Mapping[int, int], rng: random.Random, follow: bool) -> "Recipe":
        """Every dim of one size gets another, and if `follow`, so do arguments that say that size."""
        shapes = [[sizes.get(n, n) for n in shape] for shape in self.shapes]
        made = self.with_shapes(shapes, rng)
        return (
            made.with_arguments(self._following(sizes, shapes[0]))
            if follow and self.callee
            else made
        )

    def _following(self, sizes: Mapping[int, int], first: Shape) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for parameter in self.plain:
            value = self.arguments[parameter.name]
            if names_dims(parameter) or "int" not in parameter.real_type.lower():
                continue
            if type(value) is int and value > 1 and not names_a_choice(parameter):
                changes[parameter.name] = sizes.get(value, value)
            elif (
                isinstance(value, (list, tuple))
                and value
                and not re.search("stride|dilation|padding", parameter.name)
            ):
                new = [sizes.get(n, n) for n in value]
                if math.prod(value) == self.tensors[0].numel() != 1 and math.prod(new) != math.prod(
                    first
                ):
                    new[
                        max(
                            range(len(new)),
                            key=lambda k: (value[k] not in self.shapes[0], value[k]),
                        )
                    ] = -1
                changes[parameter.name] = new
        return changes

    def _function(self) -> Callable[[Sequence[torch.Tensor]], Any]:
        assert self.callee is not None
        given = {name: v for name, v in self.arguments.items() if v is not schemas.REQUIRED}
        args = [given[p.name] for p in self.parameters if not p.keyword_only]
        kwargs = {p.name: given[p.name] for p in self.parameters if p.keyword_only}
        call, kept = Bound(self.callee, tuple(args), kwargs), self.kept
        return (
            call if kept is None else lambda tensors: [list(leaves(call(tensors)))[k] for k in kept]
        )

    def capture(self, fit: bool = True) -> Sample | Refused:
        """A call is valid if the plain op accepts it, and gives a result that can be tested."""
        origin = self.origin
        if not self.tensors:
            return Refused("it takes no tensor")
        # Under one more mode, torch.compile would leave its function as it is.
        with nullcontext() if origin.traits.compiles else _Wary():
            made = attempt(origin.with_tensors, self.tensors, self.callee and self._function())
        if isinstance(made, Refused):
            return made
        if made.traits.untestable:
            return Refused(made.traits.untestable)
        # torch resizes an `out=` tensor that does not fit, but has deprecated that.
        shapes, misfits = [meta.shape for meta in made.traits.outputs], {}
        for k, i in made.traits.overwritten:
            if shapes[k] != self.tensors[i].shape:
                misfits[i] = refilled(self.tensors[i], shapes[k], "data", random.Random(0))
        if misfits:
            return (
                self.with_tensors(misfits).capture(False) if fit else Refused("out= does not fit")
            )
        if self.callee is None or made.single:
            return made
        shown = {p.name: self.arguments[p.name] for p in self.parameters}
        positional = [value for name, value in shown.items() if name.startswith("#")]
        return dataclasses.replace(
            made,
            args=show_arguments(
                positional, {k: v for k, v in shown.items() if not k.startswith("#")}
            ),
        )
