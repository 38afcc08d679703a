"""What repros need. They get these definitions as source, so nothing here may use the package."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode


def assert_same(got: Any, want: Any, rtol: float, atol: float) -> None:
    if isinstance(got, DTensor) and want is not None:  # gathering pieces of a wrong shape can hang
        shards = [Replicate() if p.is_partial() else p for p in got.placements]
        piece = distribute_tensor(want.detach(), got.device_mesh, shards, src_data_rank=None)
        seen = [(t.shape, t.to_local().shape, t.dtype, t.to_local().dtype) for t in (got, piece)]
        assert seen[0] == seen[1], f"whole and local, it has {seen[0]}, not {seen[1]}"
        got = got.full_tensor()
    if want is not None:
        inexact = want.is_floating_point() or want.is_complex()
        torch.testing.assert_close(
            got, want, rtol=rtol * inexact, atol=atol * inexact, equal_nan=True
        )


def assert_strides(tensor: torch.Tensor) -> None:
    if isinstance(tensor, DTensor) and tensor.to_local().numel():
        local = tensor.to_local()
        ours, theirs = tensor.stride(), local.stride()
        dims = [d for d, size in enumerate(local.shape) if size > 1]
        agree = all((ours[a] - ours[b]) * (theirs[a] - theirs[b]) >= 0 for a in dims for b in dims)
        assert agree, f"the DTensor reports strides {ours}, but its local tensor has {theirs}"


class KeepResults(TorchDispatchMode):
    """Collects what each aten call returns."""

    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self.results = results

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.results += result if isinstance(result, (list, tuple)) else [result]
        return result


def gradients(outputs: Any, inputs: Any) -> Any:
    outputs = [t.full_tensor() if isinstance(t, DTensor) else t for t in outputs if t.requires_grad]
    weights = [(torch.arange(1, t.numel() + 1) * 3 % 7 - 2).view(t.shape).to(t) for t in outputs]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


def tensors_of(result: Any) -> list[Any]:
    """What a call returns, in the order of its keys: the tensors, then each number as one."""

    def parts(item: object) -> list[Any]:
        if isinstance(item, (torch.Tensor, int, float)):
            return [item]
        item = item if isinstance(item, (list, tuple, dict)) else getattr(item, "__dict__", ())
        inner = [item[key] for key in sorted(item, key=str)] if isinstance(item, dict) else item
        return [part for each in inner for part in parts(each)]

    numbers = [torch.tensor(float(n)) for n in parts(result) if not isinstance(n, torch.Tensor)]
    return [t for t in parts(result) if isinstance(t, torch.Tensor)] + numbers


def restored(kind: Any, attributes: dict[str, Any]) -> Any:
    made = kind.__new__(kind)
    if isinstance(made, torch.nn.Module):
        torch.nn.Module.__init__(made)
    vars(made).update(attributes)
    return made


def run_local(function: Callable[..., Any], *pieces: Any) -> Any:
    try:
        return function(*pieces)
    except Exception as error:
        raise AssertionError(f"the op fails on a rank's pieces: {error!r}") from error
