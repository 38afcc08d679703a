"""Recording the aten calls that a function makes on plain tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import ExploreError
from ..torchapi import compiler, schemas
from ..torchapi.convert import has_dtensor
from ..torchapi.modes import Mode
from ..torchapi.trees import leaves, replace, tensors_in
from . import guards, stand_ins
from .call import Call
from .copies import snapshot
from .facts import facts_of
from .outside import OutsideWatcher

MAX_OUTPUT_ELEMENTS = 2**23
_MAX_INTERMEDIATE = 2**27


@dataclass
class Trace:
    """The aten calls of one run of a function, and what was noticed about them."""

    calls: list[Call] = field(default_factory=list)
    result: Any = None
    random: str = ""  # the op that drew random numbers
    uninitialised: str = ""  # the op that allocated memory without filling it
    doubted: bool = False  # whether a call had to be made in a child process
    compiles: bool = False  # whether it called a function under torch.compile
    watcher: OutsideWatcher | None = None  # is told of every tensor that a call meets
    strict: bool = False  # refuse a doubted call, and do not try it in a child process


def too_large(what: str, count: int, limit: int) -> ExploreError:
    return ExploreError(
        f"{what} would hold {count:,} elements, past the size limit of {limit:,}. Use smaller "
        "tensors with the same ranks and the same even or odd sizes."
    )


def _check_size(op: schemas.Overload, args: Any, kwargs: Any) -> None:
    """Refuse a huge result before it is allocated, where the arguments leave room for one."""
    sizes = (x.numel() if isinstance(x, torch.Tensor) else x for x in leaves((args, kwargs)))
    if (
        schemas.is_view(op)
        or math.prod(n for n in sizes if type(n) is int and n > 1) <= _MAX_INTERMEDIATE
    ):
        return
    made = guards.outputs_on_meta(op, args, kwargs)
    count = sum(t.numel() for t in made)
    if count > _MAX_INTERMEDIATE:
        raise too_large(f"The result of {op}", count, _MAX_INTERMEDIATE)


def _generator_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


class _Recorder(Mode):
    """Makes each aten call safely, and adds it to a trace."""

    def __init__(self, trace: Trace, inputs: list[torch.Tensor], poison: int, copy: bool) -> None:
        super().__init__()
        self.trace, self.poison, self.copy = trace, poison, copy
        self.device = inputs[0].device if inputs else torch.device("cpu")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts, watcher = facts_of(op), self.trace.watcher
        if has_dtensor(types):
            raise ExploreError(
                "The callable uses a DTensor from outside or makes one, which would run collectives "
                "on your process group. Pass such a tensor as an argument. For code that needs "
                "DTensors, give its plain meaning as reference=; for a parallel model, use dx.check."
            )
        given = [] if op is torch.ops.aten.lift_fresh.default else tensors_in((args, kwargs))
        if watcher:
            for tensor in given:
                watcher.saw(tensor)
        kept = replace((args, kwargs), torch.Tensor, snapshot) if self.copy else (args, kwargs)
        seeded = schemas.has_tag(op, "nondeterministic_seeded")
        if seeded and any(isinstance(leaf, torch.Generator) for leaf in leaves((args, kwargs))):
            # The user's generator must not advance.
            args, kwargs = replace((args, kwargs), torch.Generator, torch.Generator.clone_state)
            self.trace.random = str(op)
        before = _generator_state(self.device) if seeded else None
        size = args[0].numel() if facts.resizes else None
        stand_ins.provide([op])
        _check_size(op, args, kwargs)
        doubt = guards.doubt_about(op, args, kwargs)
        if doubt:
            self.trace.doubted = True
            result = guards.call_doubted(op, args, kwargs, doubt, not self.trace.strict)
        else:
            result = op(*args, **kwargs)
        if before is not None and not torch.equal(before, _generator_state(self.device)):
            self.trace.random = str(op)
        if facts.allocates or (size is not None and result.numel() > size):
            self.trace.uninitialised = str(op)
            if result.layout == torch.strided:
                result.fill_(self.poison)
        if watcher:
            watcher.made(tensors_in(result), given)
        self.trace.calls.append(Call.of(op, *kept, result=result))
        return result


def looked_into(call: Call) -> list[Call]:
    """The calls that a custom op's Python kernel makes, found by running it again; any other
    call stands for itself."""
    tensors = list(call.tensors)
    kernel = schemas.python_kernel(call.op, tensors[0].device.type) if tensors else None
    if kernel is None:
        return [call]
    with torch.no_grad():
        inner = record(lambda: kernel(*call.given[0], **call.given[1]), tensors, Trace()).calls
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
    with _Recorder(trace, inputs, poison, copy_arguments), compiler.watching() as compiled:
        trace.result = function()
    trace.compiles = bool(compiled)
    # Autograd detaches a view that it cannot differentiate; look through that.
    made = {id(t) for call in trace.calls for t in tensors_in(call.result)}
    detaches = [
        c for c in trace.calls if c.op is torch.ops.aten.detach.default and id(c.tensors[0]) in made
    ]
    originals = {id(call.result): call.tensors[0] for call in detaches}
    if originals:
        trace.result = replace(trace.result, torch.Tensor, lambda t: originals.get(id(t), t))
    trace.calls = [c for c in trace.calls if not facts_of(c.op).bookkeeping] or trace.calls[:1]
    return trace
