"""A version of a sample that computes in float32 wherever the call itself asks for half precision."""

import dataclasses
from typing import Any

import torch

from ..torchapi.modes import Mode
from ..torchapi.schemas import python_kernel
from ..torchapi.trees import tensors_in
from .copies import widened
from .sample import Function, Sample, Tensors


class _InFloat32(Mode):
    """Gives each aten call float32 in the place of half precision."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = widened((args, kwargs or {}), torch.float32)
        tensors = tensors_in((args, kwargs))
        kernel = python_kernel(op, tensors[0].device.type) if tensors else None
        if kernel is None:
            return op(*args, **kwargs)
        with self:  # a custom op has casts of its own
            return kernel(*args, **kwargs)


class _WideSample(Sample):
    """A sample whose plain calls run under `_InFloat32`."""

    def run(self, tensors: Tensors, function: Function | None = None) -> list[torch.Tensor]:
        with _InFloat32():
            return super().run(widened(tensors, torch.float32), function)


def without_half_precision(sample: Sample) -> Sample | None:
    """None unless the call casts to half precision, which wider inputs would not change."""
    if isinstance(sample, _WideSample) or not sample.traits.casts_to_half or sample.outside:
        return None
    fields = {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    return _WideSample(**fields)
