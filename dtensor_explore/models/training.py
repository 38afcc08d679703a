"""Training one copy of the module, whole or on a rank, and noting the tensors that pass."""

import functools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..capture.facts import is_inexact
from ..errors import ExploreError
from ..torchapi.convert import is_dtensor
from ..torchapi.modes import in_backward
from ..torchapi.portable import WithoutRandomness, default_loss
from ..torchapi.trees import in_name_order, numbers_in, outputs_in, tensors_in, unreadable_in
from .plan import Plan

INPUT, OUTPUT, LOSS, BUFFER = "input", "output", "loss", "buffer"
OUTPUT_GRADIENT, INPUT_GRADIENT, GRADIENT = "output gradient", "input gradient", "gradient"
START, USED_GRADIENT, PARAMETER = "start", "gradient after the step", "parameter"
_WRAPPERS = {"", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}

Call = tuple[str, int]  # a module's name, and how often it was called before
ROOT: Call = ("", 0)


class Key(NamedTuple):
    what: str
    name: str  # of a module; or of a parameter or buffer
    position: int = 0
    call: int = 0


def _parts(before: Mapping[str, nn.Module], wrapped: nn.Module) -> dict[str, nn.Module]:
    """The modules by their names before parallelisation, which may wrap or replace them."""
    now = dict(wrapped.named_modules(remove_duplicate=False))
    present = set(map(id, now.values()))
    prefix = next((name for name, module in now.items() if module is before[""]), "")
    renamed = {
        ".".join(
            part for part in name.removeprefix(prefix).split(".") if part not in _WRAPPERS
        ): module
        for name, module in now.items()
    }
    found = {
        name: module if id(module) in present else renamed.get(name)
        for name, module in before.items()
    }
    return {name: module for name, module in found.items() if module is not None}


def _aliased(value: Any, aliases: dict[int, torch.Tensor]) -> Any:
    """An alias gets the gradient of this one use. Lists and dicts stay, as a callee may change them."""
    if type(value) is tuple:
        return tuple(_aliased(item, aliases) for item in value)
    plain = isinstance(value, torch.Tensor) and not (
        is_dtensor(value) or isinstance(value, nn.Parameter)
    )
    if not (
        plain and value.requires_grad and value.layout == torch.strided and torch.is_grad_enabled()
    ):
        return value
    if id(value) not in aliases:
        aliases[id(value)] = value.view_as(value)
    return aliases[id(value)]


class Training:
    """`keep` makes of a tensor what is noted. `disturb` may change one on its way."""

    def __init__(
        self,
        plan: Plan,
        module: nn.Module,
        keep: Callable[[Key, torch.Tensor], Any],
        parallelize: Callable[[nn.Module], Any] | None = None,
        disturb: Callable[[torch.Tensor], torch.Tensor] | None = None,
        moved_on: Callable[[str, str], None] = lambda module, phase: None,
    ) -> None:
        self._plan, self._keep, self._disturb, self._moved_on = plan, keep, disturb, moved_on
        self._on_a_rank = parallelize is not None
        before = dict(module.named_modules())
        made = parallelize(module) if parallelize else None
        if made is not None and not isinstance(made, nn.Module):
            raise ExploreError(f"parallelize must return the module, not {type(made).__name__}.")
        self.module = module if made is None else made
        self.parts = _parts(before, self.module)
        # Those that an optimizer gets. A hook may put others in their place during a pass.
        self.parameters = dict(self.named("parameters"))
        self.optimizer = plan.optimizer(list(self.module.parameters())) if plan.optimizer else None
        if plan.optimizer and not callable(getattr(self.optimizer, "step", None)):
            kind = type(self.optimizer).__name__
            raise ExploreError(f"optimizer must return something with a step(), not {kind}.")
        self.unread: list[str] = []  # the types of the results that cannot be compared
        self.noted: dict[Key, Any] = {}  # of the current step, in the order of events
        self.callers: dict[Call, Call] = {}
        self.counts: list[float] = []  # of the elements of each output, for the default loss
        self._stack, self._calls = [ROOT], Counter[str]()
        for name, part in self.parts.items():
            if name and not isinstance(part, torch.jit.ScriptModule):
                part.register_forward_pre_hook(
                    functools.partial(self._enter, name), prepend=True, with_kwargs=True
                )
                part.register_forward_hook(functools.partial(self._leave, name))
        for name, parameter in () if self._on_a_rank else self.parameters.items():
            if parameter.requires_grad:  # only to learn when its gradient is complete
                parameter.register_post_accumulate_grad_hook(
                    functools.partial(self._reserve, Key(GRADIENT, name))
                )

    def named(self, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Parameters or buffers. One that is tied comes under each of its names."""
        for at, part in self.parts.items():
            for name, tensor in getattr(part, f"named_{kind}")(recurse=False):
                yield f"{at}.{name}".strip("."), tensor

    def ties(self) -> set[tuple[str, str]]:
        """The pairs of names that stand for one parameter."""
        names: dict[int, list[str]] = {}
        for name, parameter in self.parameters.items():
            names.setdefault(id(parameter), []).append(name)
        return {(first, other) for first, *others in names.values() for other in others}

    def _note(self, key: Key, tensor: torch.Tensor | None) -> None:
        self.noted[key] = None if tensor is None else self._keep(key, tensor)

    def _reserve(self, key: Key, _: Any) -> None:
        self.noted.setdefault(key, None)

    def _follow(self, key: Key, tensor: torch.Tensor, back: str | None) -> None:
        self._note(key, tensor)
        if back and tensor.requires_grad:
            tensor.register_hook(functools.partial(self._passes, key._replace(what=back)))

    def _passes(self, key: Key, gradient: torch.Tensor | None) -> torch.Tensor | None:
        inside = key.name if key.what == OUTPUT_GRADIENT else self.callers[key.name, key.call][0]
        self._moved_on(inside, "backward")
        if gradient is None:
            return None
        gradient = self._disturb(gradient) if self._disturb else gradient
        self._note(key, gradient)
        return gradient if self._disturb else None

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or in_backward():  # the latter recomputes a checkpoint
            return None
        call = (name, self._calls[name])
        self._calls[name] += 1
        self.callers[call] = self._stack[-1]
        self._stack.append(call)
        self._moved_on(name, "forward")
        aliases: dict[int, torch.Tensor] = {}
        args, kwargs = _aliased(args, aliases), {k: _aliased(v, aliases) for k, v in kwargs.items()}
        own = set(map(id, aliases.values()))
        for position, tensor in enumerate(tensors_in((args, [kwargs[k] for k in sorted(kwargs)]))):
            self._follow(
                Key(INPUT, name, position, call[1]),
                tensor,
                INPUT_GRADIENT if id(tensor) in own else None,
            )
        return args, kwargs

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling() or in_backward() or self._stack[-1][0] != name:
            return None
        if self._disturb and isinstance(output, torch.Tensor):
            output = self._disturb(output)
        self._follow_outputs(self._stack.pop(), output)
        self._moved_on(self._stack[-1][0], "forward")
        return output

    def _follow_outputs(self, call: Call, output: Any) -> None:
        parts = in_name_order(output)
        numbers = [torch.tensor(n) for n in numbers_in(parts)] if call == ROOT else []
        for position, tensor in enumerate(outputs_in(parts) + numbers):
            self._follow(Key(OUTPUT, call[0], position, call[1]), tensor, OUTPUT_GRADIENT)

    def note_state(self, what: str) -> None:
        for name, parameter in self.parameters.items():
            # A rank whose piece is empty may get no gradient for it, and misses nothing.
            of_gradient = what in (GRADIENT, USED_GRADIENT) and parameter.numel()
            tensor = parameter.grad if of_gradient else parameter
            if tensor is not None and tensor.is_sparse:
                tensor = tensor.to_dense()
            self._note(Key(what, name), tensor)

    def forward_and_backward(self, inputs: Sequence[Any], steady: bool) -> dict[Key, Any]:
        """`steady` takes the randomness out."""
        self.noted, self._stack, self._calls = {}, [ROOT], Counter()
        for parameter in self.parameters.values():
            parameter.grad = None
        if steady:  # for the draws that cannot be made constants
            for seed in (random.seed, np.random.seed, torch.manual_seed):
                seed(0)
        with WithoutRandomness() if steady else nullcontext():
            self._moved_on("", "forward")
            output = self.module(*inputs)
            self._follow_outputs(ROOT, output)
            self.unread = unreadable_in(output)
            self._moved_on("", "loss")
            with self._context():
                value = self._loss(output, inputs)
                self._note(Key(LOSS, ""), value)
                self._moved_on("", "backward")
                if value is not None and value.requires_grad:
                    value.backward()
        self.note_state(GRADIENT)
        for position, tensor in enumerate(tensors_in(inputs)):
            if tensor.requires_grad:
                self._note(Key(INPUT_GRADIENT, "", position), tensor.grad)
        for name, buffer in self.named("buffers"):
            self._note(Key(BUFFER, name), buffer)
        return self.noted

    def _context(self) -> AbstractContextManager[Any]:
        made = self._plan.context() if self._plan.context and self._on_a_rank else nullcontext()
        if not isinstance(made, AbstractContextManager):
            raise ExploreError(f"context must return a context manager, not {type(made).__name__}.")
        return made

    def _loss(self, output: Any, inputs: Sequence[Any]) -> torch.Tensor | None:
        if self._plan.loss is None:
            floats = [t for t in outputs_in(in_name_order(output)) if is_inexact(t.dtype)]
            self.counts = self.counts or [max(1, t.numel()) for t in floats]
            return default_loss(floats, self.counts) if floats else None
        value = self._plan.loss(output, *inputs)
        if not isinstance(value, torch.Tensor):
            raise ExploreError(f"loss must give a scalar tensor, not {type(value).__name__}.")
        if value.numel() != 1:
            raise ExploreError(
                f"loss must give a scalar, not the shape {list(value.shape)}. End it with .mean()."
            )
        return value

    def step(self) -> dict[Key, Any]:
        self.noted = {}
        if self.optimizer is not None:
            self._moved_on("", "step")
            self.optimizer.step()
            self.note_state(USED_GRADIENT)
            self.note_state(PARAMETER)
        return self.noted
