"""CPU kernels for ops that DTensor has rules for but torch runs only on GPUs.

Each computes what its op means, in the shapes that torch's meta kernel gives. Outputs that only
the GPU kernel reads, such as its random state, are zero.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..torchapi import schemas
from ..torchapi.sandbox import lend_cpu_kernel
from ..torchapi.trees import replace

STAND_IN = "stand-in"
Named = dict[str, Any]


def _weights(a: Named) -> tuple[torch.Tensor, torch.Tensor, float]:
    query, key = a["query"], a["key"]
    if (
        a.get("dropout_p")
        or query.shape[:2] != key.shape[:2]
        or key.shape[:-1] != a["value"].shape[:-1]
    ):
        raise RuntimeError("the stand-in takes no dropout, and equal numbers of batches and heads")
    scale = a["scale"] or 1 / math.sqrt(query.shape[-1] or 1)
    scores = query @ key.mT * scale
    if a.get("attn_bias") is not None:
        scores += a["attn_bias"]
    if a["is_causal"]:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1), scores.logsumexp(-1), scale


def _attention(a: Named) -> list[torch.Tensor | None]:
    weights, logsumexp, _ = _weights(a)
    return [weights @ a["value"], logsumexp]


def _attention_backward(a: Named) -> list[torch.Tensor | None]:
    (weights, _, scale), grad = _weights(a), next(iter(a.values()))
    back = grad @ a["value"].mT
    scores = weights * (back - (back * weights).sum(-1, keepdim=True))
    bias = None if a.get("attn_bias") is None else scores.sum_to_size(a["attn_bias"].shape)
    return [scores @ a["key"] * scale, scores.mT @ a["query"] * scale, weights.mT @ grad, bias]


def _rms_norm_backward(a: Named) -> list[torch.Tensor | None]:
    dims = list(range(-len(a["normalized_shape"]), 0))
    if list(a["input"].shape[dims[0] :]) != list(a["normalized_shape"]):
        raise RuntimeError("the input does not end in normalized_shape")
    normal, weight = a["input"] * a["rstd"], a["weight"]
    grad = a["grad_out"] if weight is None else a["grad_out"] * weight
    of_input = (grad - normal * (grad * normal).mean(dims, keepdim=True)) * a["rstd"]
    return [of_input, (a["grad_out"] * normal).sum_to_size(a["normalized_shape"])]


_MEANINGS: dict[str, Callable[[Named], list[torch.Tensor | None]]] = {
    "_scaled_dot_product_(flash|efficient|cudnn)_attention": _attention,
    "_scaled_dot_product_(flash|efficient|cudnn)_attention_backward": _attention_backward,
    "_fused_rms_norm_backward": _rms_norm_backward,
}


@functools.lru_cache(maxsize=4096)
def meaning_of(op: schemas.Overload) -> Callable[[Named], list[torch.Tensor | None]] | None:
    """What computes the op's outputs from its named arguments, if it needs a stand-in."""
    for names, meaning in _MEANINGS.items():
        if re.fullmatch(rf"aten\.({names})\.default", str(op)) and not schemas.has_cpu_kernel(op):
            return meaning
    return None


def _kernel(op: schemas.Overload, meaning: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    meta_args, meta_kwargs = replace((args, kwargs), torch.Tensor, lambda t: t.to("meta"))
    made = replace(
        op(*meta_args, **meta_kwargs), torch.Tensor, lambda t: torch.zeros_like(t, device="cpu")
    )
    for output, values in zip(
        made, meaning(schemas.named_arguments(op, args, kwargs)), strict=False
    ):
        if output is not None and values is not None and output.numel():
            padded = output.squeeze(-1) if output.ndim > values.ndim else output
            padded[..., : values.shape[-1]].copy_(values)
    return tuple(made)


def provide(ops: Iterable[schemas.Overload]) -> None:
    """Give these ops their stand-ins, for as long as the sandbox is open."""
    for op in ops:
        meaning = meaning_of(op)
        if meaning and not schemas.has_cpu_kernel(op):
            lend_cpu_kernel(op, functools.partial(_kernel, op, meaning))
