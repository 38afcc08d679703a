"""Two mistakes that a rank makes in calls on plain tensors, which no placement would show.

One is to scale gradients by a factor of the rank's own, as clipping by a local norm does. The other
is to use the result of an asynchronous collective before waiting for it.
"""

import itertools
import math
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..calls.copies import storage_span
from ..calls.facts import facts_of
from ..text import quote_site
from ..torchapi import schemas
from ..torchapi.convert import is_dtensor, raw_local, storage_of
from ..torchapi.modes import in_backward
from ..torchapi.private import patched
from ..torchapi.schemas import Overload
from ..torchapi.sites import OUR_FOLDER, TORCH_FOLDER, current_line
from ..torchapi.trees import Args, Kwargs, Tree, tensors_in

_MULTIPLYING = ("mul", "mul_", "_foreach_mul", "_foreach_mul_")
_DIVIDING = ("div", "div_", "_foreach_div", "_foreach_div_")
_NORMS = ("linalg_vector_norm", "_foreach_norm", "norm")
_MOST_STEPS = 1000  # whose factors are kept
_TOLERANCE = 1e-4  # of a factor that each rank computes for itself from the same numbers


class Factor(NamedTuple):
    """One number by which a gradient was multiplied, between the backward pass and the step."""

    value: float
    op: str
    line: str
    follows_a_norm: bool  # so that it may clip, and is no weight for a sum over ranks


FactorsByStep = Mapping[int, set[Factor]]


class FactorWatcher:
    """Notes by which numbers the gradients are scaled, before each step of an optimizer."""

    def __init__(self) -> None:
        self.by_step: dict[int, set[Factor]] = {}
        self._by_storage: Any = weakref.WeakKeyDictionary()  # the factors since the last step
        self._steps = 0  # those of several optimizers count as one, with no backward pass between
        self._follows_backward = False
        self._follows_a_norm = False
        self._is_between_steps = False  # from the first backward pass on

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
        ):
            yield

    def note_call(self, op: Overload, args: Args, result: Tree) -> None:
        if in_backward():
            self._follows_backward = self._is_between_steps = True
            self._follows_a_norm = False
            return
        if not self._is_between_steps:
            return
        stem = schemas.stem(op)
        if stem in _NORMS or (stem == "sqrt" and args[0].numel() == 1):
            self._follows_a_norm = True
        elif stem in _MULTIPLYING + _DIVIDING:
            self._note_scaling(op, args[0], args[1], result)
        elif stem == "copy_":
            self._set(args[0], self._factors_of(args[1]))
        elif op.namespace == "c10d" and "reduce" in stem:
            for tensor in tensors_in(args[0]):  # its factors may be the rank's weight in the sum
                self._set(
                    tensor, {each for each in self._factors_of(tensor) if each.follows_a_norm}
                )

    def _note_scaling(self, op: Overload, scaled: Tree, by: Tree, result: Tree) -> None:
        if schemas.stem(op) == "mul" and isinstance(by, torch.Tensor) and by.dim() > scaled.dim():
            scaled, by = by, scaled
        value, inputs = _as_number(by), tensors_in(scaled)
        if value is None or not inputs or inputs[0].requires_grad:
            return
        if schemas.stem(op) in _DIVIDING:
            value = 1 / value if value else math.inf
        factor = Factor(value, str(op), current_line(), self._follows_a_norm)
        for given, made in zip(inputs, tensors_in(result) or inputs, strict=True):
            self._set(made, {*self._factors_of(given), factor})

    def _factors_of(self, tensor: torch.Tensor) -> set[Factor]:
        storage = storage_of(tensor)
        return set() if storage is None else self._by_storage.get(storage, set())

    def _set(self, tensor: torch.Tensor, factors: set[Factor]) -> None:
        if storage_of(tensor) is not None:
            # A program with no optimizer never clears them, so only some are kept.
            self._by_storage[storage_of(tensor)] = set(itertools.islice(factors, 64))

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._is_between_steps = False
        if self._follows_backward:
            self._follows_backward = False
            self._steps += 1
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        gradients = [each for each in gradients if each is not None]
        if gradients and self._steps <= _MOST_STEPS:
            self.by_step.setdefault(self._steps, set()).update(*map(self._factors_of, gradients))
        for gradient in gradients:
            self._set(gradient, set())

    def _after_step(self, *_: object) -> None:
        self._is_between_steps = True


def _as_number(value: Any) -> float | None:
    """None for anything but one real number that this rank holds whole."""
    if isinstance(value, (int, float)):
        return value
    if is_dtensor(value) and all(placement.is_replicate() for placement in value.placements):
        value = raw_local(value)
    if not isinstance(value, torch.Tensor) or is_dtensor(value) or storage_of(value) is None:
        return None
    return float(value.detach()) if value.numel() == 1 and not value.is_complex() else None


def factors_that_differ(by_rank: Sequence[FactorsByStep]) -> dict[str, str]:
    """By the name of an op, how it scales the gradients of one rank unlike those of another."""
    found: dict[str, str] = {}
    for (rank, ours), (other, theirs) in itertools.permutations(enumerate(by_rank), 2):
        for step in sorted(ours.keys() & theirs.keys()):
            others = [1.0, *(factor.value for factor in theirs[step])]
            for value, op, line, _ in sorted(ours[step]):
                is_shared = any(math.isclose(value, each, rel_tol=_TOLERANCE) for each in others)
                if math.isfinite(value) and not is_shared:
                    found.setdefault(
                        op,
                        f"rank {rank} scales its gradients by {value:.4g} in step {step}"
                        f"{quote_site(line)}, and rank {other} does not. To clip them, take the norm "
                        "over the gradients of all ranks, after any reduction",
                    )
    return found


class _Pending(NamedTuple):
    """The memory that an asynchronous collective is to fill."""

    span: range  # of bytes in its storage
    op: str
    line: str


class WaitWatcher:
    """Notes the uses of a collective's result that come before any wait.

    Whether those see the old values or the new is a matter of timing, so a run that computes the
    right numbers proves nothing. Any wait counts for all collectives, as it does on NCCL's stream.
    """

    def __init__(self) -> None:
        self.early_uses: dict[str, str] = {}  # in words, by the name of the collective's op
        self._pending: Any = weakref.WeakKeyDictionary()  # lists of `_Pending`, by storage

    @contextmanager
    def watching(self) -> Iterator[None]:
        def counting_as_a_wait(method: Callable[..., Any]) -> Callable[..., Any]:
            def wait(*args: Any, **kwargs: Any) -> Any:
                self._pending.clear()
                return method(*args, **kwargs)

            return wait

        with ExitStack() as stack:
            for name in ("wait", "is_completed", "get_future"):
                stack.enter_context(
                    patched(dist.Work, name, counting_as_a_wait(getattr(dist.Work, name)))
                )
            yield

    def note_call(self, op: Overload, args: Args, kwargs: Kwargs) -> None:
        if op.namespace == "c10d":
            if schemas.stem(op) != "send" and _is_called_by_the_program():
                for tensor in tensors_in(args[0]):
                    if storage_of(tensor) is not None:
                        pending = _Pending(_span(tensor), str(op), current_line())
                        self._pending.setdefault(storage_of(tensor), []).append(pending)
        elif self._pending and not facts_of(op).aliases and not facts_of(op).reads_no_values:
            for tensor in tensors_in((args, kwargs)):
                self._note_use(tensor)

    def _note_use(self, tensor: torch.Tensor) -> None:
        storage = storage_of(tensor)
        for span, op, line in () if storage is None else self._pending.get(storage, ()):
            used = _span(raw_local(tensor) if is_dtensor(tensor) else tensor)
            if max(span.start, used.start) < min(span.stop, used.stop):
                self.early_uses.setdefault(
                    op,
                    f"the result of the collective{quote_site(line)} is used"
                    f"{quote_site(current_line())} before any wait(), so its values depend on timing",
                )


def _span(tensor: torch.Tensor) -> range:
    start, size = int(tensor.storage_offset()), tensor.dtype.itemsize
    count = storage_span(tensor.shape, tensor.stride()) if tensor.numel() else 0
    return range(start * size, (start + count) * size)


def _is_called_by_the_program() -> bool:
    """Whether the program itself called a function of torch.distributed. DDP and others wait in C++."""
    outermost = ""
    for frame, _ in traceback.walk_stack(None):
        filename = frame.f_code.co_filename
        if filename.startswith(TORCH_FOLDER):
            outermost = filename
        elif not filename.startswith(OUR_FOLDER):
            break
    return outermost.endswith(("distributed_c10d.py", "c10d_logger.py"))
