"""Watching aten calls, and stepping out from under the watchers."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .trees import tensors_in

unwatched: Any = torch._C._DisableTorchDispatch


class Mode(TorchDispatchMode):
    """For plain tensors, on which we never compile. Torch's guard against that imports Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class ModeBesideCompiler(TorchDispatchMode):
    """Under any other mode, torch.compile runs its function as it is."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class Dtypes(TorchDispatchMode):
    """Notes the dtypes that the calls compute in."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[torch.dtype] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.seen.update(tensor.dtype for tensor in tensors_in(result))
        return result


def is_symbolic(tensor: torch.Tensor) -> bool:
    """Whether it has no values, as in DTensor's pass over shapes or under the compiler."""
    while isinstance(inner := getattr(tensor, "elem", None), torch.Tensor):
        tensor = inner  # the compiler's wrapper, or a pending collective's
    return tensor.is_meta or hasattr(tensor, "fake_mode") or torch._is_functional_tensor(tensor)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
