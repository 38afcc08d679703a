"""Running a call in float64, whatever dtypes it asks for and whatever weights it holds."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..placements.pieces import wide_dtype
from .trees import replace


def _widen(value: torch.dtype | torch.Tensor) -> Any:
    if isinstance(value, torch.dtype):
        return wide_dtype(value)
    return value if value.dtype == wide_dtype(value.dtype) else value.to(wide_dtype(value.dtype))


class Widened(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.view.dtype:
            raise TypeError("a cast of bits has no wider version")
        args, kwargs = replace((args, kwargs or {}), (torch.dtype, torch.Tensor), _widen)
        return op(*args, **kwargs)
