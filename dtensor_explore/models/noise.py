"""How far the whole module's own tensors move when its numbers are disturbed as rounding does."""

import torch

from ..capture.facts import is_inexact
from ..compare.agree import bulk, tolerance
from ..placements.pieces import Array
from ..torchapi.modes import in_backward, unwatched
from .readings import Tolerance
from .training import GRADIENT, INPUT_GRADIENT, OUTPUT_GRADIENT, PARAMETER, USED_GRADIENT, Key

_MARGIN = 4  # the ranks round in other places than our disturbances do
_OF_NORMS = 1e-3  # a step may scale by a norm, which float32 sums over millions of elements
_GRADIENTS = (OUTPUT_GRADIENT, INPUT_GRADIENT, GRADIENT, USED_GRADIENT)


class _Jiggle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        moved = (tensor * factors).to(tensor.dtype)
        return torch.where(moved.isfinite(), moved, tensor)

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class Noise:
    def __init__(self, forward: float, backward: float, of_parameters: float) -> None:
        """Each is the machine epsilon of the coarsest dtype there."""
        self._forward, self.backward, self._of_parameters = forward, backward, 4 * of_parameters
        self._of_updates = max(tolerance(of_parameters), _OF_NORMS / _MARGIN)
        self._generator = torch.Generator().manual_seed(0)
        self._peaks: dict[tuple[int, Key], float] = {}
        self.strength = 1.0

    def _eps(self, key: Key) -> float:
        return self.backward if key.what in _GRADIENTS else self._forward

    def disturb(self, tensor: torch.Tensor) -> torch.Tensor:
        eps = self.backward if in_backward() else self._forward
        return self.disturb_by(tensor, eps * self.strength)

    def disturb_by(self, tensor: torch.Tensor, eps: float) -> torch.Tensor:
        if not is_inexact(tensor.dtype) or tensor.layout != torch.strided:
            return tensor
        with unwatched():  # where randomness is taken out, ours must stay
            dice = torch.rand(
                tensor.shape,
                generator=self._generator,
                dtype=torch.promote_types(tensor.dtype, torch.float32).to_real(),
            )
        factors = dice.sub_(0.5).mul_(2 * eps).add_(1).to(tensor.device)
        moved: torch.Tensor = _Jiggle.apply(tensor, factors)
        return moved

    def saw(self, step: int, key: Key, disturbed: torch.Tensor, want: torch.Tensor) -> None:
        if disturbed.shape != want.shape or not want.numel() or not is_inexact(want.dtype):
            return
        dtype = torch.promote_types(want.dtype, torch.float32)
        relative = self._of_parameters if key.what == PARAMETER else tolerance(self._eps(key))
        excess = (disturbed.to(dtype) - want).abs() - want.to(dtype).abs().mul_(relative / _MARGIN)
        self._peaks[step, key] = max(
            self._peaks.get((step, key), 0), float(excess.nan_to_num_(0, 0, 0).max())
        )

    def alike(self, step: int, key: Key, other: Key, scale: float) -> None:
        self._peaks[step, key] = self._peaks.get((step, other), 0) * scale

    def of_update(
        self, step: int, key: Key, before: torch.Tensor, after: torch.Tensor, exact: bool
    ) -> None:
        """An optimizer that gets the ranks' own gradient adds only its own rounding. One that does
        not may, as Adam does, make a whole step out of a gradient that is only noise."""
        update = float((after - before).abs().nan_to_num(0, 0, 0).max()) if after.numel() else 0.0
        share = self._of_updates if exact else 2 / _MARGIN
        self._peaks[step, key] = self._peaks.get((step - 1, key), 0) + update * share

    def tolerance(self, step: int, key: Key, want: Array) -> Tolerance:
        measured = _MARGIN * self._peaks.get((step, key), 0)
        if key.what == PARAMETER:  # an update can be far smaller than the parameter
            return Tolerance(self._of_parameters * (step + 1), measured)
        eps = self._eps(key)
        floor = 2 * eps * bulk([want.ravel()[:: want.size // 4096 + 1]])  # for sums that were exact
        relative = max(tolerance(eps), _OF_NORMS if key.what == USED_GRADIENT else 0)
        return Tolerance(relative, max(measured, floor))
