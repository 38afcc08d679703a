"""Measuring the rounding of an optimizer that computes in half precision, as Muon does."""

from collections.abc import Callable, Mapping

import torch

from .plan import Plan
from .training import Training


class TwinOptimizers:
    """Two copies step from the same parameters, one of them with disturbed gradients."""

    def __init__(self, plan: Plan) -> None:
        self._twins = [Training(plan, plan.built(), lambda key, tensor: None) for _ in range(2)]

    def step(
        self,
        parameters: Mapping[str, torch.Tensor],
        gradients: Mapping[str, torch.Tensor | None],
        disturb: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        for twin, change in zip(self._twins, (disturb, torch.clone), strict=True):
            for name, parameter in twin.parameters.items():
                parameter.data.copy_(parameters[name])
                gradient = gradients[name]
                parameter.grad = None if gradient is None else change(gradient)
            twin.step()

    def results(self, name: str) -> list[torch.Tensor]:
        """The disturbed one first."""
        return [twin.parameters[name].detach() for twin in self._twins]
