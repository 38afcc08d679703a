"""Copying tensors exactly, and telling whether two are the same."""

from collections.abc import Sequence

import torch

from ..placements.pieces import Array, wide_dtype
from ..torchapi.trees import Tree, replace


def storage_span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of storage a tensor stretches over."""
    reach = sum((n - 1) * step for n, step in zip(shape, stride, strict=True))
    return 1 + reach if all(shape) else 0


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, gaps and overlaps included."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return tensor.clone()
    span = storage_span(tensor.shape, tensor.stride())
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (is_dense(a) and is_dense(b) and a.numel()):
        return False
    first, second = ((t.data_ptr(), t.shape, t.stride(), t.dtype) for t in (a, b))
    return first == second


def same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (is_dense(a) and is_dense(b)):
        return True
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype == torch.complex32:
        a = a.to(torch.complex64)
        b = b.to(torch.complex64)
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def overlaps(tensor: torch.Tensor) -> bool:
    """Whether elements may share memory, as in an expanded tensor."""
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step < reach:
            return True
        reach += (size - 1) * step
    return False


def keep_strides(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The values in the memory layout of `like`, unless its elements overlap."""
    if values.stride() == like.stride() or overlaps(like):
        return values
    return (
        values.new_zeros(storage_span(like.shape, like.stride()))
        .as_strided(like.shape, like.stride())
        .copy_(values)
    )


def widened(tree: Tree, least: torch.dtype = torch.float64) -> Tree:
    """A copy of nested arguments, in which each tensor and dtype has at least that precision."""
    return replace(
        replace(tree, torch.dtype, lambda dtype: wide_dtype(dtype, least)),
        torch.Tensor,
        lambda tensor: tensor.to(wide_dtype(tensor.dtype, least)),
    )


def raw_bytes(tensor: torch.Tensor) -> Array:
    """Its elements in order, as an array of bytes, whatever its dtype."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy()
