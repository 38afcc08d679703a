"""Recording what a function does on plain tensors: its aten calls, and the state outside its
arguments that it changes.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import ExploreError
from ..torchapi import compiler, schemas
from ..torchapi.convert import has_dtensor, is_dtensor
from ..torchapi.modes import Mode, unwatched
from ..torchapi.private import patched
from ..torchapi.sandbox import Setting, set_write_count
from ..torchapi.schemas import Overload
from ..torchapi.trees import Args, Kwargs, Tree, leaves, replace, tensors_in
from . import kernels
from .call import Call
from .copies import is_dense, same_values, snapshot
from .facts import facts_of


class _Contents(NamedTuple):
    """A tensor as it was at one time."""

    values: torch.Tensor
    grad: torch.Tensor | None
    grad_values: torch.Tensor | None
    writes: int | None  # autograd's count of in-place writes


def _read_contents(tensor: torch.Tensor) -> _Contents:
    grad = tensor.grad if tensor.is_leaf else None
    with unwatched():
        values = None if grad is None or is_dtensor(grad) else snapshot(grad)
        writes = None if tensor.is_inference() else schemas.write_count(tensor)
        return _Contents(snapshot(tensor), grad, values, writes)


def _write_contents(tensor: torch.Tensor, contents: _Contents) -> None:
    with unwatched():
        for kept, values in ((tensor, contents.values), (contents.grad, contents.grad_values)):
            if kept is not None and values is not None and not same_values(kept, values):
                kept.data.copy_(values)
    if tensor.is_leaf and tensor.grad is not contents.grad:
        tensor.grad = contents.grad
    if contents.writes is not None:  # or one rank's write would spoil what another has saved
        set_write_count(tensor, contents.writes)


def _has_changed(tensor: torch.Tensor, then: _Contents) -> bool:
    now = _read_contents(tensor)
    if now.grad is not then.grad or not same_values(now.values, then.values):
        return True
    grads = (now.grad_values, then.grad_values)
    return grads[0] is not None and grads[1] is not None and not same_values(grads[0], grads[1])


def _optimizer_setting(optimizer: torch.optim.Optimizer) -> Setting:
    def read() -> Any:
        state = {parameter: dict(entry) for parameter, entry in optimizer.state.items()}
        return state, list(map(dict, optimizer.param_groups))

    def write(saved: Any) -> None:
        optimizer.state.clear()
        optimizer.state.update({parameter: dict(entry) for parameter, entry in saved[0].items()})
        for group, entries in zip(optimizer.param_groups, saved[1], strict=False):
            group.update(entries)

    return Setting(read, write)


def _storage_address(tensor: torch.Tensor) -> int:
    plain = is_dense(tensor) and not schemas.is_transformed(tensor) and tensor.numel()
    return tensor.untyped_storage().data_ptr() if plain else id(tensor)


class OutsideState(NamedTuple):
    """The state that a function changes though it is no argument. It is false if there is none."""

    tensors: tuple[torch.Tensor, ...] = ()
    settings: tuple[Setting, ...] = ()  # for each of those tensors, and then for each optimizer
    values: tuple[Any, ...] = ()  # as they were before the first call

    def __bool__(self) -> bool:
        return bool(self.settings)

    def restore(self) -> None:
        """Counts of writes stay, since a backward pass may still be to come."""
        for setting, value in zip(self.settings, self.values, strict=True):
            setting.write(value._replace(writes=None) if isinstance(value, _Contents) else value)


class OutsideWatcher:
    """Notes each tensor and optimizer from outside a call as it was at first sight."""

    def __init__(self, inputs: list[torch.Tensor]) -> None:
        self._known = {id(tensor): tensor for tensor in inputs}
        self._tensors: list[tuple[torch.Tensor, _Contents]] = []
        self._optimizers: dict[torch.optim.Optimizer, Any] = {}
        self._own_memory = set(map(_storage_address, inputs))

    def note_results(self, results: list[torch.Tensor], given: list[torch.Tensor]) -> None:
        self._known.update((id(tensor), tensor) for tensor in results)
        self._own_memory |= set(map(_storage_address, results)) - set(map(_storage_address, given))

    def note_tensor(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._known and not is_dtensor(tensor):
            self._known[id(tensor)] = tensor
            if (
                _storage_address(tensor) not in self._own_memory
            ):  # as it is for a Parameter made inside
                self._tensors.append((tensor, _read_contents(tensor)))

    @contextmanager
    def watching_gradients_and_steps(self) -> Iterator[None]:
        """Sees what no aten call shows: a gradient that is dropped, and an optimizer's step."""
        theirs: Any = torch.Tensor.grad

        def set_grad(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
            self.note_tensor(tensor)
            theirs.__set__(tensor, grad)

        def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            self._optimizers.setdefault(optimizer, _optimizer_setting(optimizer).read())

        with (
            patched(torch.Tensor, "grad", property(theirs.__get__, set_grad, theirs.__delete__)),
            register_optimizer_step_pre_hook(before_step),
        ):
            yield

    def changed_state(self) -> OutsideState:
        foreign = {id(tensor) for tensor, _ in self._tensors}
        tensors = [(tensor, then) for tensor, then in self._tensors if _has_changed(tensor, then)]
        found = [
            (
                Setting(
                    functools.partial(_read_contents, tensor),
                    functools.partial(_write_contents, tensor),
                ),
                then,
            )
            for tensor, then in tensors
        ]
        found += [
            (_optimizer_setting(optimizer), then)
            for optimizer, then in self._optimizers.items()
            if any(id(p) in foreign for group in optimizer.param_groups for p in group["params"])
        ]
        settings, values = zip(*found, strict=True) if found else ((), ())
        return OutsideState(tuple(tensor for tensor, _ in tensors), settings, values)


MAX_OUTPUT_ELEMENTS = 2**23
_MAX_INTERMEDIATE = 2**27


@dataclass
class Trace:
    """The aten calls of one run of a function, and what was noticed about them."""

    calls: list[Call] = field(default_factory=list)
    result: Tree = None
    random: str = ""  # the op that drew random numbers
    uninitialised: str = ""  # the op that allocated memory without filling it
    fails_kernel_check: bool = False  # whether a call had to be made in a child process
    compiles: bool = False  # whether it called a function under torch.compile
    watcher: OutsideWatcher | None = None  # is told of every tensor that a call meets
    strict: bool = False  # refuse a doubted call, and do not try it in a child process


def too_large_error(what: str, count: int, limit: int) -> ExploreError:
    return ExploreError(
        f"{what} would hold {count:,} elements, past the size limit of {limit:,}. Use smaller "
        "tensors with the same ranks and the same even or odd sizes."
    )


def _check_size(op: schemas.Overload, args: Args, kwargs: Kwargs) -> None:
    """Refuse a huge result before it is allocated, where the arguments leave room for one."""
    sizes = (
        tensor.numel() if isinstance(tensor, torch.Tensor) else tensor
        for tensor in leaves((args, kwargs))
    )
    if (
        schemas.is_view(op)
        or math.prod(n for n in sizes if type(n) is int and n > 1) <= _MAX_INTERMEDIATE
    ):
        return
    made = kernels.outputs_on_meta(op, args, kwargs)
    count = sum(t.numel() for t in made)
    if count > _MAX_INTERMEDIATE:
        raise too_large_error(f"The result of {op}", count, _MAX_INTERMEDIATE)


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

    def __torch_dispatch__(
        self, op: Overload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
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
                watcher.note_tensor(tensor)
        kept = replace((args, kwargs), torch.Tensor, snapshot) if self.copy else (args, kwargs)
        seeded = schemas.has_tag(op, "nondeterministic_seeded")
        if seeded and any(isinstance(leaf, torch.Generator) for leaf in leaves((args, kwargs))):
            # The user's generator must not advance.
            args, kwargs = replace((args, kwargs), torch.Generator, torch.Generator.clone_state)
            self.trace.random = str(op)
        before = _generator_state(self.device) if seeded else None
        size = args[0].numel() if facts.resizes else None
        kernels.provide_stand_ins([op])
        _check_size(op, args, kwargs)
        doubt = kernels.why_call_is_unsafe(op, args, kwargs)
        if doubt:
            self.trace.fails_kernel_check = True
            result = kernels.call_unsafe(op, args, kwargs, doubt, not self.trace.strict)
        else:
            result = op(*args, **kwargs)
        if before is not None and not torch.equal(before, _generator_state(self.device)):
            self.trace.random = str(op)
        if facts.allocates or (size is not None and result.numel() > size):
            self.trace.uninitialised = str(op)
            if result.layout == torch.strided:
                result.fill_(self.poison)
        if watcher:
            watcher.note_results(tensors_in(result), given)
        self.trace.calls.append(Call.of(op, *kept, result=result))
        return result


def calls_inside(call: Call) -> list[Call]:
    """The calls that a custom op's Python kernel makes, found by running it again; any other
    call stands for itself."""
    tensors = list(call.tensors)
    kernel = schemas.python_kernel(call.op, tensors[0].device.type) if tensors else None
    if kernel is None:
        return [call]
    with torch.no_grad():
        inner = record_trace(
            lambda: kernel(*call.args_and_kwargs[0], **call.args_and_kwargs[1]), tensors, Trace()
        ).calls
    return [call for one in inner for call in calls_inside(one)] or [call]


def record_trace(
    function: Callable[[], Tree],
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
        call
        for call in trace.calls
        if call.op is torch.ops.aten.detach.default and id(call.tensors[0]) in made
    ]
    originals = {id(call.result): call.tensors[0] for call in detaches}
    if originals:
        trace.result = replace(trace.result, torch.Tensor, lambda t: originals.get(id(t), t))
    trace.calls = [
        call for call in trace.calls if not facts_of(call.op).bookkeeping
    ] or trace.calls[:1]
    return trace
