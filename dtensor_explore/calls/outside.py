"""What a function changes though it is no argument: tensors, gradients and optimizers."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..torchapi import schemas
from ..torchapi.convert import is_dtensor
from ..torchapi.modes import unwatched
from ..torchapi.patch import patched
from ..torchapi.settings import Setting, set_write_count
from .copies import is_dense, same_values, snapshot


class _Contents(NamedTuple):
    """A tensor as it was at one time."""

    values: torch.Tensor
    grad: torch.Tensor | None
    grad_values: torch.Tensor | None
    writes: int | None  # autograd's count of in-place writes


def _read(tensor: torch.Tensor) -> _Contents:
    grad = tensor.grad if tensor.is_leaf else None
    with unwatched():
        values = None if grad is None or is_dtensor(grad) else snapshot(grad)
        writes = None if tensor.is_inference() else schemas.write_count(tensor)
        return _Contents(snapshot(tensor), grad, values, writes)


def _write(tensor: torch.Tensor, contents: _Contents) -> None:
    with unwatched():
        for kept, values in ((tensor, contents.values), (contents.grad, contents.grad_values)):
            if kept is not None and values is not None and not same_values(kept, values):
                kept.data.copy_(values)
    if tensor.is_leaf and tensor.grad is not contents.grad:
        tensor.grad = contents.grad
    if contents.writes is not None:  # or one rank's write would spoil what another has saved
        set_write_count(tensor, contents.writes)


def _has_changed(tensor: torch.Tensor, then: _Contents) -> bool:
    now = _read(tensor)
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


def _memory(tensor: torch.Tensor) -> int:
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
        self._own_memory = set(map(_memory, inputs))

    def made(self, results: list[torch.Tensor], given: list[torch.Tensor]) -> None:
        self._known.update((id(tensor), tensor) for tensor in results)
        self._own_memory |= set(map(_memory, results)) - set(map(_memory, given))

    def saw(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._known and not is_dtensor(tensor):
            self._known[id(tensor)] = tensor
            if _memory(tensor) not in self._own_memory:  # as it is for a Parameter made inside
                self._tensors.append((tensor, _read(tensor)))

    @contextmanager
    def beyond_aten(self) -> Iterator[None]:
        """Sees what no aten call shows: a gradient that is dropped, and an optimizer's step."""
        theirs: Any = torch.Tensor.grad

        def set_grad(tensor: torch.Tensor, grad: Any) -> None:
            self.saw(tensor)
            theirs.__set__(tensor, grad)

        def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            self._optimizers.setdefault(optimizer, _optimizer_setting(optimizer).read())

        with (
            patched(torch.Tensor, "grad", property(theirs.__get__, set_grad, theirs.__delete__)),
            register_optimizer_step_pre_hook(before_step),
        ):
            yield

    def changed(self) -> OutsideState:
        foreign = {id(tensor) for tensor, _ in self._tensors}
        tensors = [(tensor, then) for tensor, then in self._tensors if _has_changed(tensor, then)]
        found = [
            (Setting(functools.partial(_read, tensor), functools.partial(_write, tensor)), then)
            for tensor, then in tensors
        ]
        found += [
            (_optimizer_setting(optimizer), then)
            for optimizer, then in self._optimizers.items()
            if any(id(p) in foreign for group in optimizer.param_groups for p in group["params"])
        ]
        settings, values = zip(*found, strict=True) if found else ((), ())
        return OutsideState(tuple(tensor for tensor, _ in tensors), settings, values)
