"""CPU kernels for ops that DTensor has rules for but torch runs only on GPUs.

Each computes what its op means, in the shapes that torch's meta kernel gives. Outputs that only
the GPU kernel reads, such as its random state, are zero.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..torchapi import schemas
from ..torchapi.portable import attention, attention_backward, stand_in_kernel
from ..torchapi.sandbox import lend_cpu_kernel

STAND_IN = "stand-in"
Named = dict[str, Any]


def _rms_norm_backward(a: Named) -> list[torch.Tensor | None]:
    dims = list(range(-len(a["normalized_shape"]), 0))
    if list(a["input"].shape[dims[0] :]) != list(a["normalized_shape"]):
        raise RuntimeError("the input does not end in normalized_shape")
    normal, weight = a["input"] * a["rstd"], a["weight"]
    grad = a["grad_out"] if weight is None else a["grad_out"] * weight
    of_input = (grad - normal * (grad * normal).mean(dims, keepdim=True)) * a["rstd"]
    return [of_input, (a["grad_out"] * normal).sum_to_size(a["normalized_shape"])]


_MEANINGS: dict[str, Callable[[Named], list[torch.Tensor | None]]] = {
    "_scaled_dot_product_(flash|efficient|cudnn)_attention": attention,
    "_scaled_dot_product_(flash|efficient|cudnn)_attention_backward": attention_backward,
    "_fused_rms_norm_backward": _rms_norm_backward,
}


@functools.lru_cache(maxsize=4096)
def meaning_of(op: schemas.Overload) -> Callable[[Named], list[torch.Tensor | None]] | None:
    """What computes the op's outputs from its named arguments, if it needs a stand-in."""
    for names, meaning in _MEANINGS.items():
        if re.fullmatch(rf"aten\.({names})\.default", str(op)) and not schemas.has_cpu_kernel(op):
            return meaning
    return None


def provide(ops: Iterable[schemas.Overload]) -> None:
    """Give these ops their stand-ins, for as long as the sandbox is open."""
    for op in ops:
        meaning = meaning_of(op)
        if meaning and not schemas.has_cpu_kernel(op):
            lend_cpu_kernel(op, functools.partial(stand_in_kernel, op, meaning))
