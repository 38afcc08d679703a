"""Training one copy of the module, whole or on a rank, and noting the tensors that pass."""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..calls.copies import same_values
from ..calls.facts import is_inexact
from ..errors import ExploreError
from ..torchapi.convert import is_dtensor, wait_for_tensor, waited_local
from ..torchapi.modes import in_backward, is_symbolic, unwatched
from ..torchapi.portable import WithoutRandomness
from ..torchapi.trees import Args, Kwargs, Tree
from . import portable
from .plan import Plan, input_name

# The kinds of tensor that are noted: at a module's boundary,
INPUT, OUTPUT = "input", "output"
INPUT_GRADIENT, OUTPUT_GRADIENT = "input gradient", "output gradient"
# when the passes are over,
LOSS, BUFFER, WRITTEN_INPUT, GRADIENT = "loss", "buffer", "written input", "gradient"
# and before and after the optimizer's steps.
START, USED_GRADIENT, PARAMETER = "start", "gradient after the step", "parameter"
# Only in `run`: what a program returns, its calls of one op, and what it puts in a checkpoint.
RESULT, CALL, SAVED = "result", "call", "saved"

AT_MODULES = (INPUT, OUTPUT, INPUT_GRADIENT, OUTPUT_GRADIENT)
PHASES = {
    **dict.fromkeys((START, INPUT, OUTPUT, LOSS, BUFFER, WRITTEN_INPUT), "forward"),
    **dict.fromkeys((OUTPUT_GRADIENT, INPUT_GRADIENT, GRADIENT), "backward"),
    **dict.fromkeys((USED_GRADIENT, PARAMETER), "step"),
}

ModuleCall = tuple[str, int]  # a module's name, and how often it was called before
ROOT: ModuleCall = ("", 0)


class Key(NamedTuple):
    """Names one tensor of one training step, alike on the ranks and in the whole module."""

    kind: str
    name: str  # of a module, where "" is the root; or of a parameter or buffer
    path: str = ""  # among several inputs or outputs, such as "0" or "logits"
    call: int = 0  # how often the module was called before in this step

    @property
    def module(self) -> str:
        return self.name if self.kind in AT_MODULES else self.name.rpartition(".")[0]


class Position(NamedTuple):
    """How far a rank has got."""

    step: int
    module: str
    phase: str  # parallelize, forward, loss, backward or step


class Training:
    """One copy of the module, with hooks that note its tensors. `keep` makes the note of one."""

    def __init__(
        self,
        plan: Plan,
        module: nn.Module,
        keep: Callable[[torch.Tensor], Any],
        mesh: DeviceMesh | None = None,
        moved_on: Callable[[str, str], None] = lambda module, phase: None,
    ) -> None:
        """With a `mesh`, the module is parallelised. `moved_on` hears of each module and phase."""
        self._plan, self._keep, self._mesh, self._moved_on = plan, keep, mesh, moved_on
        before = dict(module.named_modules())
        made = None if mesh is None else plan.parallelize(module, mesh)
        if made is not None and not isinstance(made, nn.Module) and plan.step is None:
            raise ExploreError(f"parallelize must return the module, not {type(made).__name__}.")
        if plan.in_float32 and isinstance(made, nn.Module):  # it may have loaded weights of its own
            portable.cast_half_to_float32(made)
        self.module = module if made is None else made
        self.modules = portable.modules_by_whole_name(before, made)
        self.parameters: dict[str, nn.Parameter] = portable.named_state(self.modules, "parameters")
        self.noted: dict[Key, Any] = {}  # of the current step, in the order of events
        self.callers: dict[ModuleCall, ModuleCall] = {}
        self.calls: Counter[str] = Counter()  # of each module, in the current step
        self.unchanged: set[Key] = set()  # the buffers, inputs and parameters that it left alone
        self.unreadable: dict[str, str] = {}  # the types of returned values that are no numbers
        self.output_sizes = {
            path: size / (1 if mesh is None else plan.batch_parts)
            for path, size in plan.output_sizes.items()
        }
        self.drawing_modules: set[str] = set()  # those inside which random numbers were drawn
        self._randomness, self._draws = WithoutRandomness(), 0
        self._stack = [ROOT]
        self._add_hooks()

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = portable.named_state(self.modules, "buffers")
        return found

    def new_optimizer(self) -> Any:
        if self._plan.optimizer is None:
            return None
        if isinstance(self.module, nn.Module):
            parameters = list(self.module.parameters())
        else:
            parameters = list(dict.fromkeys(self.parameters.values()))
        optimizer = self._plan.optimizer(parameters)
        if not callable(getattr(optimizer, "step", None)):
            kind = type(optimizer).__name__
            raise ExploreError(f"optimizer must return something with a step(), not {kind}.")
        return optimizer

    def ties(self) -> set[tuple[str, str]]:
        """The pairs of names that stand for one parameter."""
        names: dict[int, list[str]] = {}
        for name, parameter in self.parameters.items():
            names.setdefault(id(parameter), []).append(name)
        return {(first, other) for first, *others in names.values() for other in others}

    def note_start(self) -> dict[Key, Any]:
        """The parameters and the buffers as they are now."""
        state = self.parameters | self.buffers
        return {Key(START, name): self._keep(tensor) for name, tensor in state.items()}

    def run_passes(self, inputs: Tree) -> dict[Key, Any]:
        """The forward and backward passes of one step. Returns what was noted."""
        plan = self._plan
        self.noted = {}
        self._stack = [ROOT]
        self.calls = Counter()
        for parameter in self.parameters.values():
            parameter.grad = None
        before = {
            key: local_values(t).detach().clone() for key, t in self._writable(inputs).items()
        }
        if plan.without_randomness:  # for the draws that cannot be made constants
            portable.seed_everything(0)
        with self._randomness if plan.without_randomness else nullcontext():
            self._moved_on("", "forward")
            if plan.step:
                self._note_returned(
                    LOSS, plan.step(self.module, self._mesh, *inputs[0], **inputs[1])
                )
            else:
                portable.forward_and_backward(
                    self.module, inputs, self._loss, self._context(), self._note_returned
                )
        self._note_draws()
        # A plan may swap parameters during a pass. Those that got the gradients count.
        for name, now in portable.named_state(self.modules, "parameters").items():
            if name in self.parameters and self.parameters[name].grad is None and now.is_leaf:
                self.parameters[name] = now
        self._note_gradients(GRADIENT)
        for path, tensor in portable.named_leaves(inputs).items():
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.is_leaf:
                self._note(Key(INPUT_GRADIENT, "", input_name(path)), tensor.grad)
        self.unchanged = set()
        for key, tensor in self._writable(inputs).items():
            self._note(key, tensor)
            if key in before and _are_identical(before[key], local_values(tensor)):
                self.unchanged.add(key)
        return self.noted

    def run_optimizer(self, optimizer: torch.optim.Optimizer) -> dict[Key, Any]:
        self.noted = {}
        self._moved_on("", "step")
        optimizer.step()
        self._note_gradients(USED_GRADIENT)
        for name, parameter in self.parameters.items():
            self._note(Key(PARAMETER, name), parameter)
        return self.noted

    def _writable(self, inputs: Tree) -> dict[Key, torch.Tensor]:
        """What the passes may write to. The user's own step may update the parameters too."""
        found = {Key(BUFFER, name): buffer for name, buffer in self.buffers.items()}
        for path, leaf in portable.named_leaves(inputs).items():
            if isinstance(leaf, torch.Tensor):
                found[Key(WRITTEN_INPUT, "", input_name(path))] = leaf
        if self._plan.step and not self._plan.optimizer:
            found |= {
                Key(PARAMETER, name): parameter for name, parameter in self.parameters.items()
            }
        return {key: tensor for key, tensor in found.items() if has_values(tensor)}

    def _context(self) -> AbstractContextManager[Any] | None:
        if self._plan.context is None or self._mesh is None:
            return None
        made = self._plan.context()
        if not isinstance(made, AbstractContextManager):
            raise ExploreError(f"context must return a context manager, not {type(made).__name__}.")
        return made

    def _loss(self, output: Tree, *inputs: Any) -> Any:
        if self._plan.loss is None:
            if self._mesh is None:
                self.output_sizes = {
                    path: max(1, leaf.numel())
                    for path, leaf in portable.named_leaves(output, False).items()
                    if isinstance(leaf, torch.Tensor) and is_inexact(leaf.dtype)
                }
            return portable.default_loss(output, self.output_sizes)
        value = self._plan.loss(output, *inputs)
        if not isinstance(value, torch.Tensor):
            raise ExploreError(f"loss must give a scalar tensor, not {type(value).__name__}.")
        if value.numel() != 1:
            raise ExploreError(
                f"loss must give a scalar, not the shape {list(value.shape)}. End it with .mean()."
            )
        return value

    def _note(self, key: Key, tensor: torch.Tensor | None) -> None:
        self.noted[key] = None if tensor is None else self._keep(tensor)

    def _note_draws(self) -> None:
        """Those since the last look were made inside each module whose call is open."""
        if self._randomness.draws > self._draws:
            self._draws = self._randomness.draws
            self.drawing_modules |= {name for name, _ in self._stack}

    def _note_gradients(self, kind: str) -> None:
        for name, parameter in self.parameters.items():
            # A rank whose piece is empty may get no gradient for it, and misses nothing.
            self._note(Key(kind, name), parameter.grad if parameter.numel() else parameter)

    def _note_returned(self, kind: str, returned: Tree) -> None:
        """The root's output, or the loss. The default loss is ours, and so no result."""
        if kind == OUTPUT or self._plan.loss or self._plan.step:
            tensors = portable.named_tensors(returned)
            for path, tensor in tensors.items():
                self._note_with_gradient(
                    Key(kind, "", path), tensor, OUTPUT_GRADIENT if kind == OUTPUT else ""
                )
            for path, leaf in portable.named_leaves(returned).items():
                is_label = isinstance(leaf, (str, torch.dtype, torch.device)) or callable(leaf)
                if path not in tensors and leaf is not None and not is_label:
                    self.unreadable[path] = type(leaf).__name__
        self._moved_on("", "loss" if kind == OUTPUT else "backward")

    def _add_hooks(self) -> None:
        for name, module in self.modules.items():
            if (name or self._plan.step) and not isinstance(module, torch.jit.ScriptModule):
                enter = functools.partial(self._enter, name)
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                module.register_forward_hook(functools.partial(self._leave, name))
        if self._mesh is None:
            for name, parameter in self.parameters.items():
                if parameter.requires_grad:
                    reserve = functools.partial(self._reserve_place_in_order, Key(GRADIENT, name))
                    parameter.register_post_accumulate_grad_hook(reserve)

    def _reserve_place_in_order(self, key: Key, parameter: nn.Parameter) -> None:
        """Gives a gradient its place in the order of events."""
        self.noted.setdefault(key, None)

    def _enter(self, name: str, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if torch.compiler.is_compiling() or in_backward():  # the latter recomputes a checkpoint
            return None
        self._note_draws()
        call = (name, self.calls[name])
        self.calls[name] += 1
        self._moved_on(name, "forward")
        self._stack.append(call)
        if not name:
            return None
        self.callers[call] = self._stack[-2]
        aliases: dict[int, torch.Tensor] = {}
        args = _aliased(args, aliases)
        kwargs = {key: _aliased(value, aliases) for key, value in kwargs.items()}
        own = set(map(id, aliases.values()))
        for path, leaf in portable.named_leaves({**dict(enumerate(args)), **kwargs}, False).items():
            if isinstance(leaf, torch.Tensor):
                gradient = INPUT_GRADIENT if id(leaf) in own else ""
                self._note_with_gradient(Key(INPUT, name, path, call[1]), leaf, gradient)
        return args, kwargs

    def _leave(self, name: str, module: nn.Module, args: Args, output: Tree) -> None:
        if torch.compiler.is_compiling() or in_backward() or self._stack[-1][0] != name:
            return
        self._note_draws()
        _, call = self._stack.pop()
        for path, leaf in portable.named_leaves(output, False).items():
            if isinstance(leaf, torch.Tensor):
                self._note_with_gradient(Key(OUTPUT, name, path, call), leaf, OUTPUT_GRADIENT)
        self._moved_on(self._stack[-1][0], "forward")

    def _note_with_gradient(self, key: Key, tensor: torch.Tensor, gradient_kind: str) -> None:
        """Note a tensor now, and if a kind is given, its gradient when that comes."""
        self._note(key, tensor)
        if gradient_kind and tensor.requires_grad:
            hook = functools.partial(self._note_passing_gradient, key._replace(kind=gradient_kind))
            tensor.register_hook(hook)

    def _note_passing_gradient(self, key: Key, gradient: torch.Tensor | None) -> None:
        if key.kind == OUTPUT_GRADIENT:
            self._moved_on(key.name, "backward")
        else:
            self._moved_on(self.callers[key.name, key.call][0], "backward")
        if gradient is not None:
            self._note(key, gradient)


def has_values(tensor: torch.Tensor) -> bool:
    """False on the meta device, and for a tensor whose memory FSDP has freed."""
    local = local_values(tensor)
    if is_symbolic(local) or local.is_nested:
        return False
    return local.layout != torch.strided or not local.numel() or local.untyped_storage().size() > 0


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    return waited_local(tensor) if is_dtensor(tensor) else wait_for_tensor(tensor)


def _are_identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    with unwatched():
        return (a.shape, a.dtype) == (b.shape, b.dtype) and same_values(a, b)


def _aliased(value: object, aliases: dict[int, torch.Tensor]) -> Any:
    """An alias gets the gradient of this one use. Lists and dicts stay, as a callee may change them."""
    if type(value) is tuple:
        return tuple(_aliased(item, aliases) for item in value)
    if not isinstance(value, torch.Tensor) or is_dtensor(value) or isinstance(value, nn.Parameter):
        return value
    if not (value.requires_grad and value.layout == torch.strided and torch.is_grad_enabled()):
        return value
    if id(value) not in aliases:
        aliases[id(value)] = value.view_as(value)
    return aliases[id(value)]
