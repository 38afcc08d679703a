"""Checks that some kernels leave to their callers.

On pieces that do not fit together these kernels read or write out of bounds, or divide by zero,
and take the process down. Raising in their place gives the same verdict: the rule is false.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import schemas
from .private import private

Named = dict[str, Any]


class UnsafeCall(RuntimeError):
    """Raised in place of a call that could crash the process."""


def _within(tensor: torch.Tensor, low: int, high: int) -> bool:
    return not tensor.numel() or bool(low <= tensor.min() and tensor.max() <= high)


def _one_value_for_each_channel(name: str, a: Named) -> bool:
    data = a["input"]
    vectors = [v for k, v in a.items() if re.match("weight|bias|running|save", k) and v is not None]
    sizes = {v.numel() for v in vectors} - ({0} if "backward" in name else set())
    whole = [v.shape for k, v in a.items() if k.startswith("grad_out")]
    return data.ndim > 1 and sizes <= {data.shape[1]} and all(s == data.shape for s in whole)


def _heads_agree(name: str, a: Named) -> bool:
    q, k, v, mask = a["query"].shape, a["key"].shape, a["value"].shape, a.get("attn_mask")
    if 0 in (*q, *k, *v) or k[:-1] != v[:-1] or q[0] != k[0] or q[-1] != k[-1] or q[1] % k[1]:
        return False
    sizes = zip(
        reversed(() if mask is None else mask.shape), (k[-2], *reversed(q[:-1])), strict=False
    )
    saved = [a[key].shape[:3] for key in ("grad_out", "out", "logsumexp") if key in a]
    return all(size in (1, full) for size, full in sizes) and all(s == q[:3] for s in saved)


def _pivots_fit(name: str, a: Named) -> bool:
    factors, pivots = a["LD"], a["pivots"]
    if factors.ndim < 2 or a["B"].ndim < 2:
        return True  # the op itself refuses
    batch = torch.broadcast_shapes(factors.shape[:-2], a["B"].shape[:-2])
    paired = bool(((pivots < 0).sum(-1) % 2 == 0).all())
    same_batch = math.prod(batch) == math.prod(pivots.shape[:-1])
    return same_batch and paired and _within(pivots.abs(), 1, factors.shape[-1])


def _row_swaps_fit(name: str, a: Named) -> bool:
    factors, pivots = a["LU_data"], a["LU_pivots"]
    if factors.ndim < 2 or not a["unpack_pivots"]:
        return True
    shape = (*factors.shape[:-2], min(factors.shape[-2:]))
    return pivots.shape == shape and _within(pivots, 1, factors.shape[-2])


def _segments_fit(name: str, a: Named) -> bool:
    data, lengths, offsets = a["data"], a.get("lengths"), a.get("offsets")
    ends = offsets if lengths is None else lengths.cumsum(-1)
    if ends is None or not 0 < ends.ndim <= data.ndim:
        return True
    size = data.shape[ends.ndim - 1]
    rising = _within(ends.diff(), 0, size)
    return ends.shape[:-1] == data.shape[: ends.ndim - 1] and rising and _within(ends, 0, size)


def _positions_fit(name: str, a: Named) -> bool:
    pooled_dims = 3 if "3d" in name else 2
    return _within(a["indices"], 0, math.prod(a["self"].shape[-pooled_dims:]) - 1)


def _labels_fit(name: str, a: Named) -> bool:
    return _within(a["targets"], 0, a["log_probs"].shape[-1])


def _bags_fit(name: str, a: Named) -> bool:
    weight, indices, offsets = a["weight"], a["indices"], a["offsets"]
    if offsets.ndim != 1 or weight.ndim != 2:
        return True  # the op itself refuses
    rising = _within(offsets.diff(), 0, indices.numel()) and _within(offsets, 0, indices.numel())
    bags = offsets.numel() - bool(a["include_last_offset"])
    return rising and (bags > 0 or not indices.numel()) and _within(indices, 0, len(weight) - 1)


_GUARDS: dict[str, tuple[Callable[[str, Named], bool], str]] = {
    "_?(native_)?batch_norm(_legit.*|_(with|no)_update.*|_backward)?": (
        _one_value_for_each_channel,
        "its weights and statistics must have one value for each channel",
    ),
    "_scaled_dot_product_flash_attention_for_cpu.*": (
        _heads_agree,
        "query, key, value and mask must be non-empty and agree in size",
    ),
    "linalg_ldl_solve": (_pivots_fit, "the pivots must be those of the given factors"),
    "lu_unpack": (_row_swaps_fit, "the pivots must be those of the given factors"),
    "_?segment_reduce.*": (_segments_fit, "the segments must lie within the data"),
    r".*max_pool\dd.*backward": (_positions_fit, "the indices must lie within the input"),
    "_embedding_bag(_forward_only)?": (_bags_fit, "each index must lie in a bag and in the table"),
    "_ctc_loss.*": (_labels_fit, "the targets must be classes of log_probs"),
}


@functools.lru_cache(maxsize=4096)
def guard_of(op: schemas.Overload) -> tuple[Callable[[str, Named], bool], str] | None:
    name = schemas.stem(op) if op.namespace == "aten" else ""
    return next((guard for names, guard in _GUARDS.items() if re.fullmatch(names, name)), None)


def check(op: schemas.Overload, args: Any, kwargs: Any) -> None:
    if (guard := guard_of(op)) and not (args[0].is_meta or hasattr(args[0], "fake_mode")):
        holds, demand = guard
        if not holds(schemas.stem(op), schemas.named_arguments(op, args, kwargs)):
            raise UnsafeCall(f"{op} would corrupt memory: {demand}")


class Guarded(TorchDispatchMode):
    """Checks every call on plain tensors, also those that DTensor makes on local ones."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private.DTensor in types:
            return NotImplemented
        check(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))
