"""The whole module beside the ranks, step by step.

Its optimizer gets the ranks' gradients once those have been found right, so that rounding does
not pile up from step to step and each step is judged on its own.
"""

import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..capture.copies import same_values
from ..capture.facts import coarsest
from ..errors import ExploreError, Refused, attempt, describe
from ..torchapi.modes import Dtypes
from ..torchapi.trees import replace
from .comparison import OK, WRONG, Compared, Comparer
from .noise import Noise
from .plan import Plan
from .training import BUFFER, GRADIENT, PARAMETER, START, USED_GRADIENT, Key, Training
from .twin_optimizers import TwinOptimizers

# A kink, as in relu, may be crossed on the ranks and by no light disturbance. So a difference must
# also outlast several stronger ones, where the precision leaves room for those.
_FIRST_PROBES, _MORE_PROBES = (1.0, 1.0), (4.0,) * 6
Change = Callable[[torch.Tensor], torch.Tensor]
Found = dict[Key, Compared | None]


@contextmanager
def _unparallelised() -> Iterator[None]:
    try:
        yield
    except ExploreError:
        raise
    except Exception as error:
        raise ExploreError(
            "The module, the loss and the optimizer must also run without parallelize, for the "
            f"result to compare with, but there they raise {describe(error)}"
        ) from error


def _generators() -> list[Any]:
    """The states of those that a module may draw from."""
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ()
    _, words, *rest = np.random.get_state()
    states = [*(each.numpy() for each in (torch.get_rng_state(), *on_gpus)), np.asarray(words)]
    return [random.getstate(), rest, *(state.tobytes() for state in states)]


def _is_spoilt(found: Found) -> bool:
    return any(each and each.is_result and each.status == WRONG for each in found.values())


def _shrinkage(before: torch.Tensor | None, after: torch.Tensor | None) -> float:
    """Clipping scales a gradient's rounding error with the gradient."""
    if before is None or after is None or not before.any():
        return 1.0
    return float((after.norm() / before.norm()).nan_to_num(1, 1))


class Lockstep:
    def __init__(self, plan: Plan, module: nn.Module) -> None:
        self._plan, self.steady, self.caveat = plan, False, ""
        self._twins: TwinOptimizers | None = None
        self._begin(module)
        before = _generators()
        self.wanted = self._pass(self.whole)
        if before != _generators():
            self.steady = True
            self._begin(plan.built())
            self.wanted = self._pass(self.whole)

    def _begin(self, module: nn.Module) -> None:
        def keep(key: Key, tensor: torch.Tensor) -> torch.Tensor:
            lasting = self._plan.optimizer is None and key.what in (START, GRADIENT)
            return tensor.detach() if lasting else tensor.detach().clone()

        with _unparallelised():
            self.whole = Training(self._plan, module, keep)
        self.whole.note_state(START)
        self.start, self._buffers = self.whole.noted, self._buffers_now()

    def _buffers_now(self) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in self.whole.named("buffers")}

    def _pass(self, training: Training, change: Change | None = None) -> dict[Key, Any]:
        inputs = self._plan.inputs_of(None)
        if change:
            inputs = replace(
                inputs, torch.Tensor, lambda t: change(t.detach()).requires_grad_(t.requires_grad)
            )
        with _unparallelised():
            return training.forward_and_backward(inputs, self.steady)

    def _probing(self, step: int, noise: Noise, disturb: Change | None) -> Training:
        def keep(key: Key, tensor: torch.Tensor) -> None:
            if (
                want := self.wanted.get(key)
            ) is not None and want.layout == tensor.layout == torch.strided:
                noise.saw(step, key, tensor.detach(), want)

        plan = dataclasses.replace(self._plan, optimizer=None)
        return Training(plan, plan.built(), keep, disturb=disturb)

    def _restore(self, probe: Training, change: Change) -> None:
        with torch.no_grad():
            for name, theirs in self.whole.parameters.items():
                probe.parameters[name].data = change(theirs.detach().clone())
            for name, tensor in probe.named("buffers"):
                if name in self._buffers and self._buffers[name].shape == tensor.shape:
                    tensor.copy_(self._buffers[name])

    def _probe(self, step: int, noise: Noise, strengths: Sequence[float]) -> None:
        probe = self._probing(step, noise, noise.disturb)
        for noise.strength in strengths:
            self._restore(probe, noise.disturb)
            self._pass(probe, noise.disturb)

    def _probe_in(self, step: int, noise: Noise, dtype: torch.dtype) -> None:
        """Cast as mixed precision casts it, the module rounds between its own ops too."""

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        probe = self._probing(step, noise, None)
        probe.module.register_forward_pre_hook(lambda _, args: replace(args, torch.Tensor, cast))
        self._restore(probe, cast)
        made = attempt(probe.forward_and_backward, self._plan.inputs_of(None), self.steady)
        if isinstance(made, Refused):
            self.caveat = (
                f"The rounding of {dtype} is only estimated, as the whole module cast to it "
                f"raises {made.why}"
            )

    def compare(
        self, comparer: Comparer, noise: Noise, cast_to: torch.dtype | None
    ) -> list[Compared]:
        """`cast_to` is the dtype that the ranks compute in, if it is coarser than the module's."""
        found: list[Compared] = []
        for step in range(self._plan.steps):
            if step:
                self._buffers = self._buffers_now()
                self.wanted = self._pass(self.whole)
            wanted = {
                key: tensor
                for key, tensor in self.wanted.items()
                if not (
                    key.what == BUFFER
                    and key.name in self._buffers
                    and same_values(tensor, self._buffers[key.name])
                )
            }
            self._probe(step, noise, _FIRST_PROBES)
            own = {key: comparer.compare(step, key, tensor) for key, tensor in wanted.items()}
            if _is_spoilt(own):
                self._probe(step, noise, _MORE_PROBES if noise.backward < 1e-4 else _FIRST_PROBES)
                if cast_to:
                    self._probe_in(step, noise, cast_to)
                doubtful = [key for key, each in own.items() if each and each.status == WRONG]
                own |= {key: comparer.compare(step, key, wanted[key]) for key in doubtful}
            if self._plan.optimizer:
                own |= self._step(step, own, comparer, noise)
            found += filter(None, own.values())
            if _is_spoilt(own):
                break  # later steps start from other parameters
        return found

    def _probe_optimizer(self, noise: Noise, before: dict[str, torch.Tensor], eps: float) -> None:
        held = coarsest(tensor.dtype for tensor in before.values())
        if self._twins is None and eps > max(held, 1e-4):
            self._twins = TwinOptimizers(self._plan)
        if self._twins:
            gradients = {name: self.wanted.get(Key(GRADIENT, name)) for name in before}
            self._twins.step(before, gradients, lambda tensor: noise.disturb_by(tensor, eps))

    def _step(self, step: int, own: Found, comparer: Comparer, noise: Noise) -> Found:
        before, drifting = {}, set()
        for name, parameter in self.whole.parameters.items():
            before[name], found = parameter.detach().clone(), own.get(Key(GRADIENT, name))
            if found and (theirs := comparer.assembled(found, parameter)) is not None:
                ours = parameter.grad
                parameter.grad = (
                    theirs.sparse_mask(ours.coalesce())
                    if ours is not None and ours.is_sparse
                    else theirs
                )
            elif found:
                drifting.add(name)
        with _unparallelised():
            with Dtypes() as dtypes:
                after = self.whole.step()
            self._probe_optimizer(noise, before, coarsest(dtypes.seen))
        changes: Found = {}
        for key, tensor in after.items():
            gradient = Key(GRADIENT, key.name)
            if key.what == USED_GRADIENT and (was := own.get(gradient)):
                noise.alike(step, key, gradient, _shrinkage(self.wanted[gradient], tensor))
                now = comparer.compare(step, key, tensor)
                if now and (was.status, now.status) == (WRONG, OK):  # the optimizer reduces it
                    changes[gradient] = dataclasses.replace(now, key=gradient)
                elif now and (was.status, now.status) == (OK, WRONG):
                    changes[key] = now  # such as a wrong clip, which Adam's scaling would hide
            elif key.what == PARAMETER:
                noise.of_update(step, key, before[key.name], tensor, exact=key.name not in drifting)
                if self._twins:
                    noise.saw(step, key, *self._twins.results(key.name))
                changes[key] = stepped = comparer.compare(step, key, tensor)
                if self._twins and stepped:  # its rounding would spoil the next step's passes
                    theirs = comparer.assembled(stepped, tensor)
                    self.whole.parameters[key.name].data.copy_(tensor if theirs is None else theirs)
        return changes
