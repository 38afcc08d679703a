"""Running a call in another precision, whatever dtypes it asks for and whatever weights it holds."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..torchapi.modes import Mode
from ..torchapi.schemas import python_kernel
from ..torchapi.trees import replace, tensors_in

Precision = Callable[[torch.dtype], torch.dtype]


def narrow_dtype(dtype: torch.dtype) -> torch.dtype:
    return {torch.float64: torch.float32, torch.complex128: torch.complex64}.get(dtype, dtype)


class Recast(Mode):
    def __init__(self, precision: Precision, numbers: Mapping[float, float]) -> None:
        """`numbers` says what to pass in place of some float arguments."""
        super().__init__()
        self._precision, self._numbers = precision, numbers

    def _recast(self, value: torch.dtype | torch.Tensor | float) -> Any:
        if isinstance(value, float):
            return self._numbers.get(value, value)
        if isinstance(value, torch.dtype):
            return self._precision(value)
        dtype = self._precision(value.dtype)
        return value if value.dtype == dtype else value.to(dtype)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.view.dtype:
            raise TypeError("a cast of bits has no version in another precision")
        args, kwargs = replace(
            (args, kwargs or {}), (torch.dtype, torch.Tensor, float), self._recast
        )
        tensors = [] if types or op.namespace == "aten" else tensors_in((args, kwargs))
        if tensors and (kernel := python_kernel(op, tensors[0].device.type)):
            with self:  # a custom op has casts and constants of its own
                return kernel(*args, **kwargs)
        return op(*args, **kwargs)


Widening = Callable[[], Recast] | None  # each thread needs a mode of its own
