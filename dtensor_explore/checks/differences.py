"""Saying how the ranks' values differ from the whole module's, and what would mend that."""

import math

import numpy as np

from ..compare.arrays import (
    Comparison,
    Expected,
    best_factor,
    is_mended_by,
    is_reordered,
    largest_value,
)
from ..placements.notation import R
from ..placements.pieces import Array
from .pieces import AVERAGE, SUM, Pieces, Reading
from .plan import Plan
from .records import Difference
from .training import GRADIENT, OUTPUT, USED_GRADIENT, Key


def describe_difference(
    key: Key, pieces: Pieces, reading: Reading, expected: Expected, found: Comparison, plan: Plan
) -> Difference:
    """`found` is the comparison of the reading that should have held."""
    if found.kind == "replicas":
        shares = _as_shares(key, pieces, reading, expected, plan)
        first, second = (pieces.ranks[index] for index in found.pair or (0, 0))
        text = f"ranks {first} and {second} should hold replicas, but disagree"
        return shares or Difference(text, kind="replicas")
    if found.kind != "values":
        return Difference(found.text, kind=found.kind)
    got = pieces.whole(reading)
    multiple = _as_multiple(key, got, expected, plan)
    if multiple:
        return multiple
    if is_reordered(got, expected):
        mend = "See that the pieces are joined in the order in which they were cut."
        return Difference("it has the right values in another order", mend, "order")
    gap = pieces.largest_gap(reading, expected.array)
    if not math.isfinite(gap):
        text = "its values differ" if got.dtype.kind not in "fc" else "it differs in inf or NaN"
        return Difference(text, kind="values")
    share = gap / (largest_value(expected.array) or 1)
    return Difference(f"its values differ by up to {share:.2g} of the largest", kind="values")


def _as_shares(
    key: Key, pieces: Pieces, reading: Reading, expected: Expected, plan: Plan
) -> Difference | None:
    """Whether what passes for replicas adds up, or averages, to the right tensor."""
    replicated = [k for k, p in enumerate(reading.layout) if p == R and pieces.mesh[k] > 1]
    for placement, verb in ((SUM, "sum"), (AVERAGE, "average")):
        for k in replicated:
            layout = (*reading.layout[:k], placement, *reading.layout[k + 1 :])
            if pieces.compare(reading._replace(layout=layout), expected).differs:
                continue
            name = plan.dim_name(pieces.dims[k])
            if key.kind != GRADIENT:
                mend = f"Reduce it over {name}." if key.kind == OUTPUT else ""
            elif pieces.dims[k] in plan.split and plan.step:
                mend = (
                    f"This gradient is not reduced over {name}. If it is under fully_shard or "
                    "DistributedDataParallel there, see that the last backward pass runs outside "
                    "no_sync(), and with set_requires_gradient_sync(True)."
                )
            elif pieces.dims[k] in plan.split:
                mend = (
                    "Nothing reduces this gradient over the batch: put the parameter under "
                    f"fully_shard or DistributedDataParallel on {name}, and call it through that."
                )
            elif k >= pieces.free_count:
                mend = (
                    "Its gradient is labelled a replica. Where the parameter leaves DTensor, say that "
                    f"it is partial on {name}: to_local(grad_placements=[Partial()]), or local_map's "
                    "in_grad_placements."
                )
            else:
                mend = (
                    "No placement of the parameter covers that dim, so nothing reduces its gradient "
                    f"there: all-reduce it, or the gradient that reaches the module, over {name}."
                )
            text = f"each rank holds only its own share, and the {verb} over {name} is right"
            return Difference(text, mend, "shares")
    return None


def _as_multiple(key: Key, got: Array, expected: Expected, plan: Plan) -> Difference | None:
    if got.dtype.kind != "f":
        return None
    factor = best_factor(got, expected.array)
    if not is_mended_by(np.asarray(got / factor), got, expected, 2):
        return None
    text = f"it is {factor:.4g} times what it should be" if got.size > 1 else ""
    mend = ""
    sizes = {plan.world_size: "the number of ranks"}
    sizes |= {n: f"the size of {plan.dim_name(dim)}" for dim, n in enumerate(plan.topology.mesh)}
    for size, meaning in sizes.items():
        if size > 1 and math.isclose(factor, size, rel_tol=0.02):
            text = f"it is {size} times too large, which is {meaning}"
            mend = "Something is summed that should be averaged, or that each rank holds in full."
        elif size > 1 and math.isclose(factor, 1 / size, rel_tol=0.02):
            text = f"it is {size} times too small, which is {meaning}"
    if key.kind == USED_GRADIENT:
        mend = "If the step clips by a norm, that must count each element once over all ranks."
    return Difference(text, mend, "multiple") if text else None
