"""Saying how the ranks' values differ from the whole module's, and what would mend that."""

import math
from typing import NamedTuple

import numpy as np

from ..compare.agree import beyond, largest_gap
from ..placements.pieces import Array
from .plan import Plan
from .readings import AVERAGE, SUM, Pieces, Reading, Tolerance
from .training import GRADIENT, OUTPUT, USED_GRADIENT, Key


class Difference(NamedTuple):
    text: str
    mend: str = ""


REORDERED = Difference(
    "it has the right values in another order",
    "See that the pieces are joined in the order in which they were cut.",
)


def _same(got: Array, want: Array, tolerance: Tolerance) -> bool:
    return beyond(got, want, tolerance.relative, lambda: tolerance.noise) is None


def _explains(mended: Array, got: Array, want: Array, tolerance: Tolerance) -> bool:
    """Whether `mended` is right, and not merely because the tolerance is wide."""
    return _same(mended, want, tolerance) and largest_gap(mended, want) < largest_gap(got, want) / 4


def _is_reordered(got: Array, want: Array, tolerance: Tolerance) -> bool:
    """Sorting brings any two samples of one distribution close, so that alone shows little."""
    if want.dtype.kind == "c" or _same(got, want, Tolerance(*(8 * t for t in tolerance))):
        return False
    # Among many right elements a few wrong ones also sort away, so those must match by themselves.
    moved = np.abs(got - want) > tolerance.relative * np.abs(want) + tolerance.noise
    return all(
        _same(np.sort(got[part], None), np.sort(want[part], None), tolerance)
        for part in (..., moved)
    )


def _as_shares(
    key: Key, pieces: Pieces, reading: Reading, want: Array, tolerance: Tolerance, plan: Plan
) -> Difference | None:
    """Whether what passes for replicas adds up, or averages, to the right tensor."""
    for dim, placement in (
        (dim, p) for p in (SUM, AVERAGE) for dim in pieces.replicated_dims(reading)
    ):
        if pieces.failure(reading._replace(instead=(dim, placement)), want, tolerance):
            continue
        name, verb = f"mesh dim {plan.dim_name(dim)}", "sum" if placement == SUM else "average"
        if key.what != GRADIENT:
            mend = f"Reduce it over {name}." if key.what == OUTPUT else ""
        elif dim in plan.split:
            mend = (
                "Nothing reduces this gradient over the batch: put the parameter under fully_shard "
                f"or DistributedDataParallel on {name}."
            )
        elif dim not in pieces.free:
            mend = (
                "Its gradient is labelled a replica. Where the parameter leaves DTensor, say that it is "
                f"partial on {name}: to_local(grad_placements=[Partial()]), or local_map's "
                "in_grad_placements."
            )
        else:
            mend = (
                "No placement of the parameter covers that dim, so nothing reduces its gradient there: "
                f"all-reduce it, or the gradient that reaches the module, over {name}."
            )
        return Difference(
            f"each rank holds only its own share, and the {verb} over {name} is right", mend
        )
    return None


def _as_multiple(
    key: Key, got: Array, want: Array, tolerance: Tolerance, plan: Plan
) -> Difference | None:
    if want.dtype.kind != "f" or not (size := float(np.square(want).sum())):
        return None
    factor = float((got * want).sum()) / size
    if (
        not math.isfinite(factor)
        or not factor
        or not _explains(np.asarray(got / factor), got, want, tolerance)
    ):
        return None
    mesh = plan.topology.mesh
    sizes = {math.prod(mesh): "the number of ranks"}
    sizes |= {n: f"the size of mesh dim {plan.dim_name(dim)}" for dim, n in enumerate(mesh)}
    for n, meaning in sizes.items():
        if n > 1 and math.isclose(factor, n, rel_tol=0.02):
            mend = "Something is summed over the ranks that should be averaged, or that each holds in full."
            return Difference(f"it is {n} times too large, which is {meaning}", mend)
        if n > 1 and math.isclose(factor, 1 / n, rel_tol=0.02):
            summed = n == plan.batches and plan.loss is not None and key.what == GRADIENT
            mend = "Data parallelism averages gradients, so if the loss sums over the batch, make it a mean."
            return Difference(
                f"it is {n} times too small, which is {meaning}", mend if summed else ""
            )
    return Difference(f"it is {factor:.4g} times what it should be") if want.size > 1 else None


def difference(
    key: Key, pieces: Pieces, reading: Reading | None, want: Array, tolerance: Tolerance, plan: Plan
) -> Difference:
    """`reading` is the one that should have held, or the nearest; None if none gives the shape."""
    if reading is None:
        return Difference(
            f"rank 0 holds the shape {list(pieces.first.local.shape)}, and no way to put the ranks' "
            f"pieces together gives {list(want.shape)}"
        )
    failure, got = pieces.failure(reading, want, tolerance), pieces.whole(reading)
    if failure and failure.kind == "shape":
        return Difference(failure.text)
    if failure and failure.kind == "replicas":
        shares = _as_shares(key, pieces, reading, want, tolerance, plan)
        return shares or Difference("ranks that should hold replicas disagree")
    if found := _as_multiple(key, got, want, tolerance, plan):
        mend = "If the step clips by a norm, that must count each element once over all ranks."
        return found._replace(mend=mend) if key.what == USED_GRADIENT else found
    if _is_reordered(got, want, tolerance):
        return REORDERED
    return Difference(
        f"its values differ by up to {pieces.error(reading, want):.2g} of the largest"
    )
