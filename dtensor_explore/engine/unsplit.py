"""The call on whole tensors that a real run is compared with, gradients and writes included."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..calls.facts import is_inexact
from ..calls.sample import Sample, Tensors, with_autograd
from ..compare.noise import Results
from ..errors import Refused, attempt
from ..torchapi.trees import numbers_in
from .run import GRADIENT, NUMBER, OUTPUT, WRITTEN


def cotangent(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Small, uneven weights for a gradient check, and 1 for a scalar; the same in a repro."""
    count = torch.Size(shape).numel()
    weights = torch.arange(1, count + 1, device=like.device) * 3 % 7 - 2
    return weights.reshape(shape).to(like.dtype)


def gradients(outputs: Tensors, weights: Tensors, inputs: Tensors) -> Sequence[torch.Tensor | None]:
    tracked = [k for k, output in enumerate(outputs) if output.requires_grad]
    if not tracked:
        raise RuntimeError("no output has a gradient")
    return torch.autograd.grad(
        [outputs[k] for k in tracked], inputs, [weights[k] for k in tracked], allow_unused=True
    )


def returned_numbers(result: Any) -> list[torch.Tensor]:
    """The Python numbers in what a call returns, each as a tensor of full width."""
    tensors = []
    for number in [] if isinstance(result, torch.Tensor) else numbers_in(result):
        if isinstance(number, complex):
            tensors.append(torch.tensor(number, dtype=torch.complex128))
        else:
            tensors.append(torch.tensor(float(number), dtype=torch.float64))
    return tensors


def tracked_inputs(
    sample: Sample, tensors: Tensors, wanted: Sequence[int]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The call's inputs, and the leaves among or behind them whose gradients are `wanted`."""
    own = sample.autograd or [""] * len(tensors)
    kinds = ["leaf" if i in wanted else kind for i, kind in enumerate(own)]
    leaves = with_autograd(tensors, kinds)
    written = set(wanted) & set(sample.mutated)  # autograd lets no op write to a leaf
    inputs = [leaf.clone() if i in written else leaf for i, leaf in enumerate(leaves)]
    return inputs, [leaves[i] for i in wanted]


def unsplit_results(sample: Sample, wanted: Sequence[int], tensors: Tensors) -> Results:
    """All that the call gives, by group and position. An unused input's gradient is zero."""
    with sample.guard():
        inputs, leaves = tracked_inputs(sample, sample.prepare(tensors), wanted)
        result = sample.call(inputs)
        outputs = sample.outputs_of(result, inputs)
        found: Sequence[torch.Tensor | None] = ()
        if wanted:
            found = gradients(outputs, [cotangent(t.shape, t) for t in outputs], leaves)
    results: dict[Hashable, torch.Tensor] = {}
    for group, members in (
        (OUTPUT, outputs),
        (NUMBER, returned_numbers(result)),
        (WRITTEN, inputs),
    ):
        for position, tensor in enumerate(members):
            results[group, position] = tensor
    for i, gradient in zip(wanted, found, strict=True):
        results[GRADIENT, i] = torch.zeros_like(tensors[i]) if gradient is None else gradient
    return results


def differentiable_inputs(sample: Sample) -> tuple[tuple[int, ...], str]:
    """The inputs that plain autograd can differentiate with respect to; or none, and why."""
    found, why = [], "no input is floating-point"
    for i, tensor in enumerate(sample.tensors):
        if not is_inexact(tensor.dtype):
            continue
        results = attempt(unsplit_results, sample, (i,), sample.tensors)
        if isinstance(results, Refused):
            why = results.why[:120]
        else:
            found.append(i)
    return tuple(found), "" if found else f"gradients were not compared: {why}"
