"""Facts about operators, read from their schemas."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .private import private
from .trees import Args, Kwargs, tensors_in

Overload = Any  # torch's OpOverload, such as aten.add.Tensor
REQUIRED = object()


class Parameter(NamedTuple):
    """One argument in an operator's schema."""

    name: str
    type: str  # as the JIT writes it, such as "Optional[Tensor]" or "List[int]"
    default: Any  # or REQUIRED
    keyword_only: bool
    written: bool = False  # whether the op writes to it
    real_type: str = ""  # tells a dtype, a layout and a memory format from an int


def is_overload(value: object) -> bool:
    return isinstance(value, private.OpOverload)


def unwrap_custom_op(value: object) -> Any:
    """The overload behind what `torch.library.custom_op` returns; anything else as it is."""
    return value._opoverload if isinstance(value, torch.library.CustomOpDef) else value


def find_operator(name: str) -> Any:
    """The packet or overload with a name such as `aten.add` or `aten.add.Tensor`, or None."""
    parts = name.removeprefix("torch.").removeprefix("ops.").replace("::", ".").split(".")
    if len(parts) not in (2, 3) or not all(map(str.isidentifier, parts)):
        return None
    if not private.schemas_for_operator("::".join(parts[:2])):
        return None
    packet = getattr(getattr(torch.ops, parts[0]), parts[1])
    if len(parts) == 2:
        return packet
    return getattr(packet, parts[2]) if parts[2] in packet.overloads() else None


def is_dispatched(op: Overload) -> bool:
    """False for TorchScript's own operators, such as `aten.add.int`."""
    return bool(private.has_kernel(op.name()))


def overloads_of(op: Any) -> list[Overload]:
    if is_overload(op):
        return [op]
    return list(filter(is_dispatched, (getattr(op, name) for name in op.overloads())))


def aten_overloads() -> list[Overload]:
    names = (name for name in private.all_op_names() if name.startswith("aten::"))
    found = (find_operator(name if "." in name else f"{name}.default") for name in names)
    return [op for op in found if op is not None]


@functools.lru_cache(maxsize=8192)
def stem(op: Any) -> str:
    """The op's name without namespace or overload: "add" for aten.add.Tensor."""
    return [*str(op).split("."), ""][1]


def is_composite(op: Overload) -> bool:
    """Whether torch turns the op into others before DTensor sees it."""
    # With a kernel of its own as well, as silu_backward has, it is left whole.
    own = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return (
        is_dispatched(op)
        and _has_kernel(op, "CompositeImplicitAutograd")
        and not any(_has_kernel(op, key) for key in own)
    )


def _has_kernel(op: Overload, key: str) -> bool:
    return bool(private.has_kernel_for_key(op.name(), key))


def lacks_fake_kernel(op: Overload) -> bool:
    if op.namespace == "aten" or not op._schema.returns:
        return False
    definition = private.custom_ops.get(op._schema.name)
    if definition is not None:
        return definition._abstract_fn is None
    return not any(_has_kernel(op, key) for key in ("Meta", "CompositeExplicitAutograd"))


def python_kernel(op: Overload, device_type: str) -> Any:
    """The function behind a `torch.library.custom_op` that writes to no input, or None."""
    definition = private.custom_ops.get(op._schema.name)
    if definition is None or op._schema.is_mutable:
        return None
    return definition._backend_fns.get(device_type) or definition._backend_fns.get(None)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is the stand-in for a tensor inside `vmap` or its like."""
    return bool(private.is_functorch_wrapped(tensor))


def is_view(op: Overload) -> bool:
    return bool(op.is_view)


@functools.lru_cache(maxsize=8192)
def has_tag(op: Overload, tag: str) -> bool:
    return getattr(torch.Tag, tag, None) in op.tags


@functools.lru_cache(maxsize=8192)
def writes_out(op: Overload) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def return_types(op: Overload) -> list[str]:
    return [str(returned.type) for returned in op._schema.returns]


@functools.lru_cache(maxsize=512)
def parameters(op: Overload) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(
            a.name,
            str(a.type),
            a.default_value if a.has_default_value() else REQUIRED,
            a.kwarg_only,
            bool(a.alias_info and a.alias_info.is_write),
            str(a.real_type),
        )
        for a in op._schema.arguments
    )


def named_arguments(op: Overload, args: Args, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, in the schema's order, defaults included."""
    return {
        p.name: args[i] if i < len(args) else kwargs.get(p.name, p.default)
        for i, p in enumerate(parameters(op))
    }


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def function_homes() -> dict[str, Any]:
    """Where torch keeps the functions that a traced call can name."""
    return {
        "torch": torch,
        "torch.nn.functional": torch.nn.functional,
        "torch.Tensor": torch.Tensor,
        "torch.autograd": torch.autograd,
        "torch.linalg": torch.linalg,
        "torch.special": torch.special,
        "torch.fft": torch.fft,
        "torch._C": private.bindings,
        "torch._C._nn": private.native_nn_functions,
    }


def is_native_function(value: object) -> bool:
    """Whether it is one of torch's generated bindings of an aten op."""
    name = getattr(value, "__name__", "")
    homes = (private.native_functions, private.native_nn_functions)
    return value is private.set_grad_enabled or (
        not name.startswith("__") and any(getattr(home, name, None) is value for home in homes)
    )


def written_tensors(op: Overload, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    named = named_arguments(op, args, kwargs)
    return tensors_in([named[p.name] for p in parameters(op) if p.written])


def from_names(op: Overload, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `named_arguments`."""
    own = parameters(op)
    args = tuple(named.get(p.name, p.default) for p in own if not p.keyword_only)
    return args, {p.name: named[p.name] for p in own if p.keyword_only and p.name in named}


def has_cpu_kernel(op: Overload) -> bool:
    return is_dispatched(op) and private.has_computed_kernel_for_key(op.name(), "CPU")


def is_operator(value: object) -> bool:
    return isinstance(value, (private.OpOverload, private.OpOverloadPacket))


def has_own_cpu_kernel(op: Overload) -> bool:
    return is_dispatched(op) and _has_kernel(op, "CPU")


def returns_list(op: Overload) -> bool:
    return return_types(op) == ["List[Tensor]"]


def decomposition_of(op: Overload) -> Any:
    """Torch's own function that computes the op from simpler ones, or None."""
    return private.decomposition_table.get(op)
