"""Making tensors like those of a program's call, at smaller sizes that are cut as unevenly."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..calls.facts import is_inexact
from ..placements.notation import Mesh
from ..torchapi.trees import leaves, replace

LARGEST_AS_IT_IS = 2**14  # elements in one tensor, up to which a call keeps its sizes
_SMALL = 8  # sizes and integer arguments up to this one stay, as they may be dims or flags


@dataclass(frozen=True)
class TensorArgument:
    """What is kept of one tensor of a call."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    values: torch.Tensor | None  # a sample of one rank's, flat

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def tensor_like(argument: TensorArgument) -> torch.Tensor:
    """A whole tensor with values from the sample, and its dims in the same order in memory."""
    values, shape = argument.values, argument.shape
    generator = torch.Generator().manual_seed(0)
    if values is None or not len(values):
        values = torch.zeros(1)
    is_whole = len(values) == argument.numel
    if not is_whole and is_inexact(argument.dtype) and bool((values == values[0]).all()):
        # Zeros or ones, as an optimizer starts with, would show little.
        values = torch.rand(16, generator=generator) / 2 + 0.25
    if not is_whole:
        values = values[torch.randint(len(values), (argument.numel,), generator=generator)]
    values = values.to(argument.dtype).reshape(shape)
    if not argument.stride or 0 in argument.stride:
        return values
    order = sorted(range(len(shape)), key=lambda dim: -argument.stride[dim])
    return torch.empty_permuted(shape, order, dtype=argument.dtype).copy_(values)


def smaller_call(arguments: Any, largest_result: int, mesh: Mesh) -> Any:
    """The arguments with smaller sizes; None if they are small already, or cannot be made so.

    Equal sizes stay equal, their order stays, and each keeps its remainder by the number of ranks.
    """
    tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, TensorArgument)]
    if max(largest_result, *(tensor.numel for tensor in tensors)) <= LARGEST_AS_IT_IS:
        return None
    args, kwargs = arguments
    factors = _common_factors(tensors[0].shape, args[1]) if len(args) == 2 else None
    sizes = {size for tensor in tensors for size in tensor.shape}
    for argument in args:
        if isinstance(argument, list):
            sizes |= {size for size in argument if type(size) is int}
    new = _smaller_sizes(set(factors or sizes), math.prod(mesh))
    if all(new[size] == size for size in new):
        return None
    if factors:  # a reshape, whose sizes are products of those factors
        shape, target = (_regrouped(each, factors, new) for each in (tensors[0].shape, args[1]))
        return (dataclasses.replace(tensors[0], shape=shape), list(target)), kwargs
    least = min(smaller for size, smaller in new.items() if smaller < size)

    def shrunk(value: Any) -> Any:
        if not isinstance(value, TensorArgument):
            return new.get(value, value) if type(value) is int else value
        values = value.values
        if values is not None and value.dtype in (torch.int32, torch.int64):
            values = torch.where(values < 0, values, values % least)  # they may be indices
        return dataclasses.replace(value, shape=tuple(new[n] for n in value.shape), values=values)

    return replace(arguments, (TensorArgument, int), shrunk)


def _smaller_sizes(sizes: set[int], ranks: int) -> dict[int, int]:
    new, last = {}, 0
    for size in sorted(sizes):
        # From ranks * (ranks - 1) on, no shard is empty.
        lowest = max(last, _SMALL, ranks * (ranks - 1)) + 1
        new[size] = min(size, lowest + (size - lowest) % ranks)
        last = new[size]
    return new


def _common_factors(shape: Sequence[int], target: Any) -> list[int] | None:
    """If `target` is another shape of as many elements: the sizes that both are products of."""
    if not isinstance(target, list) or not all(type(size) is int for size in target):
        return None
    count, resolved = math.prod(shape), _resolved(target, math.prod(shape))
    if math.prod(resolved) != count or min(resolved, default=0) < 1:
        return None
    ends = {
        1,
        *itertools.accumulate(shape, operator.mul),
        *itertools.accumulate(resolved, operator.mul),
    }
    pairs = list(itertools.pairwise(sorted(ends)))
    return None if any(b % a for a, b in pairs) else [b // a for a, b in pairs]


def _resolved(shape: Sequence[int], count: int) -> list[int]:
    return [count // max(1, -math.prod(shape)) if size == -1 else size for size in shape]


def _regrouped(shape: Sequence[int], factors: list[int], new: dict[int, int]) -> tuple[int, ...]:
    left, made = list(factors), []
    for given, size in zip(shape, _resolved(shape, math.prod(factors)), strict=True):
        old, smaller = 1, 1
        while old < size:
            old, smaller = old * left[0], smaller * new[left.pop(0)]
        made.append(-1 if given == -1 else smaller)
    return tuple(made)
