"""Recording the aten calls that a function makes on plain tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import ExploreError
from . import guards, schemas
from .private import private
from .trees import leaves, replace, tensors_in

# Autograd and tensor literals add these around the calls that matter.
BOOKKEEPING = ("aten.detach.default", "aten.lift_fresh.default")
_ALLOCATORS = ("empty", "new_empty")


def storage_span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of storage a tensor stretches over."""
    reach = sum((n - 1) * step for n, step in zip(shape, stride, strict=True))
    return 1 + reach if all(shape) else 0


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, gaps and overlaps included."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return tensor.clone()
    span = storage_span(tensor.shape, tensor.stride())
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


@dataclass
class AtenCall:
    op: schemas.Overload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None


@dataclass
class Trace:
    calls: list[AtenCall] = field(default_factory=list)
    result: Any = None
    random: str = ""  # the op that drew random numbers
    uninitialised: str = ""  # the op that allocated memory without filling it
    # Tensors from outside the call, each with its values and gradient at first sight.
    outside: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = field(
        default_factory=list
    )


def _generator_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


class _Recorder(TorchDispatchMode):
    def __init__(self, trace: Trace, inputs: list[torch.Tensor], poison: int, copy: bool) -> None:
        super().__init__()
        self.trace, self.poison, self.copy = trace, poison, copy
        self.known = {id(tensor): tensor for tensor in inputs}
        self.device = inputs[0].device if inputs else torch.device("cpu")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = schemas.stem(op)
        if private.DTensor in types:
            raise ExploreError(
                "The callable uses a DTensor from outside or makes one, which would run collectives "
                "on your process group. Pass such a tensor as an argument. Explore a module before "
                "parallelize_module, and place its arguments and then its parameters with inputs=."
            )
        for tensor in tensors_in((args, kwargs)):
            if id(tensor) not in self.known and name != "lift_fresh":
                self.known[id(tensor)] = tensor
                grad = tensor.grad if tensor.is_leaf else None
                grad = grad if grad is None else grad.clone()
                self.trace.outside.append((tensor, snapshot(tensor), grad))
        kept = replace((args, kwargs), torch.Tensor, snapshot) if self.copy else (args, kwargs)
        call = AtenCall(op, *kept)
        seeded = schemas.has_tag(op, "nondeterministic_seeded")
        if seeded and any(isinstance(leaf, torch.Generator) for leaf in leaves((args, kwargs))):
            # The user's generator must not advance.
            args, kwargs = replace((args, kwargs), torch.Generator, torch.Generator.clone_state)
            self.trace.random = str(op)
        before = _generator_state(self.device) if seeded else None
        size = args[0].numel() if name.startswith("resize") else None
        guards.check(op, args, kwargs)
        call.result = op(*args, **kwargs)
        if before is not None and not torch.equal(before, _generator_state(self.device)):
            self.trace.random = str(op)
        if name.startswith(_ALLOCATORS) or (size is not None and call.result.numel() > size):
            self.trace.uninitialised = str(op)
            if call.result.layout == torch.strided:
                call.result.fill_(self.poison)
        self.known.update((id(tensor), tensor) for tensor in tensors_in(call.result))
        self.trace.calls.append(call)
        return call.result


def looked_into(call: AtenCall) -> list[AtenCall]:
    """The calls that a custom op's Python kernel makes, found by running it again; any other
    call stands for itself."""
    tensors = tensors_in((call.args, call.kwargs))
    kernel = schemas.python_kernel(call.op, tensors[0].device.type) if tensors else None
    if kernel is None:
        return [call]
    with torch.no_grad():
        inner = record(lambda: kernel(*call.args, **call.kwargs), tensors, Trace()).calls
    return [each for one in inner for each in looked_into(one)] or [call]


def record(
    function: Callable[[], Any],
    inputs: list[torch.Tensor],
    trace: Trace,
    poison: int = 0,
    copy_arguments: bool = False,
) -> Trace:
    """Fill `trace`, also if the function raises. Fresh memory is set to `poison`, so that two
    recordings differ if any of it reaches the result."""
    with _Recorder(trace, inputs, poison, copy_arguments):
        trace.result = function()
    # Autograd detaches a view that it cannot differentiate; look through that.
    made = {id(t) for call in trace.calls for t in tensors_in(call.result)}
    detaches = [c for c in trace.calls if str(c.op) == BOOKKEEPING[0] and id(c.args[0]) in made]
    if originals := {id(call.result): call.args[0] for call in detaches}:
        trace.result = replace(trace.result, torch.Tensor, lambda t: originals.get(id(t), t))
    trace.calls = [c for c in trace.calls if str(c.op) not in BOOKKEEPING] or trace.calls[:1]
    return trace
