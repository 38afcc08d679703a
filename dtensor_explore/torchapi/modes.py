"""Watching aten calls, and stepping out from under the watchers."""

from contextlib import AbstractContextManager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .private import private


def unwatched() -> AbstractContextManager[None]:
    """Inside this block, no dispatch mode sees a call."""
    block: AbstractContextManager[None] = private.without_dispatch_modes()
    return block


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


def is_symbolic(tensor: torch.Tensor) -> bool:
    """Whether it has no values, as in DTensor's pass over shapes or under the compiler."""
    while isinstance(getattr(tensor, "elem", None), torch.Tensor):
        tensor = tensor.elem  # type: ignore[attr-defined]  # a wrapper of the compiler or a collective
    return bool(
        tensor.is_meta or hasattr(tensor, "fake_mode") or private.is_functional_tensor(tensor)
    )


def in_backward() -> bool:
    return bool(private.current_graph_task() != -1)
