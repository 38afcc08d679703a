"""The values that some kernels take on trust, which no check of shapes can see."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..torchapi import schemas

Named = dict[str, Any]  # a call's arguments, by the names in its schema


class Demand(NamedTuple):
    """What a kernel needs of its arguments, and does not check."""

    is_met: Callable[[str, Named], bool]  # gets the op's name too
    text: str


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
    planes = {a[key].shape[:-pooled_dims] for key in ("grad_output", "self", "indices")}
    size = math.prod(a["self"].shape[-pooled_dims:])
    return len(planes) == 1 and _within(a["indices"], 0, size - 1)


def _labels_fit(name: str, a: Named) -> bool:
    return _within(a["targets"], 0, a["log_probs"].shape[-1])


def _bags_fit(name: str, a: Named) -> bool:
    weight, indices, offsets = a["weight"], a["indices"], a["offsets"]
    if offsets.ndim != 1 or weight.ndim != 2:
        return True  # the op itself refuses
    rising = _within(offsets.diff(), 0, indices.numel()) and _within(offsets, 0, indices.numel())
    bags = offsets.numel() - bool(a["include_last_offset"])
    return rising and (bags > 0 or not indices.numel()) and _within(indices, 0, len(weight) - 1)


def _states_match(name: str, a: Named) -> bool:
    lists = [v for k, v in a.items() if isinstance(v, (list, tuple)) and v and k != "state_steps"]
    return len({tuple((t.shape, t.dtype) for t in each) for each in lists}) <= 1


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
    "_fused_(adamw?|sgd|adagrad)_?": (_states_match, "each state must match its parameter"),
    "_ctc_loss.*": (_labels_fit, "the targets must be classes of log_probs"),
}


@functools.lru_cache(maxsize=4096)
def demand_of(op: schemas.Overload) -> Demand | None:
    for names, (is_met, text) in _GUARDS.items():
        if op.namespace == "aten" and re.fullmatch(names, schemas.stem(op)):
            return Demand(is_met, text)
    return None
