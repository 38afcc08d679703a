"""Running a call in float64, whatever dtypes it asks for and whatever weights it holds."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..placements.pieces import wide_dtype
from .schemas import python_kernel
from .trees import replace, tensors_in


class Widened(TorchDispatchMode):
    def __init__(self, numbers: Mapping[float, float]) -> None:
        """`numbers` says what to pass in place of some float arguments."""
        super().__init__()
        self._numbers = numbers

    def _widen(self, value: torch.dtype | torch.Tensor | float) -> Any:
        if isinstance(value, float):
            return self._numbers.get(value, value)
        if isinstance(value, torch.dtype):
            return wide_dtype(value)
        wide = wide_dtype(value.dtype)
        return value if value.dtype == wide else value.to(wide)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.view.dtype:
            raise TypeError("a cast of bits has no wider version")
        args, kwargs = replace(
            (args, kwargs or {}), (torch.dtype, torch.Tensor, float), self._widen
        )
        tensors = [] if types or op.namespace == "aten" else tensors_in((args, kwargs))
        if tensors and (kernel := python_kernel(op, tensors[0].device.type)):
            with self:  # a custom op has casts and constants of its own
                return kernel(*args, **kwargs)
        return op(*args, **kwargs)


Widening = Callable[[], Widened] | None  # each thread needs a mode of its own
