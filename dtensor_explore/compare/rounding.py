"""Telling rounding from a fault: rounding shrinks with the precision, and a fault stays."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from ..placements.pieces import Array
from .agree import Failure, bulk, differences

TWIN_TOLERANCE = 1e-8  # relative, for a comparison that is repeated in float64
_LEAST_STEPS = 4 * math.ulp(0.0)


def vanishes(failure: Failure, again: Failure | None) -> bool:
    """Whether the differences all but go when the same comparison is made in float64."""
    if again is None:
        return True
    if failure.gaps is None or again.gaps is None:
        return False
    if (again.pair, again.gaps.shape) != (failure.pair, failure.gaps.shape):
        return again.gap < failure.gap / 1000 < math.inf
    # The least step above zero in both precisions is no rounding: the op reads the format itself.
    stays = (again.gaps >= failure.gaps / 1000) | (again.gaps < _LEAST_STEPS)
    return not ((failure.gaps > 0) & (again.gaps > 0) & stays).any()


def is_within_own_error(
    failure: Failure,
    want: Array,
    eps: float,
    met: Callable[[], Iterable[Array]],
    in_float32: Array | None = None,
) -> bool:
    """Where nothing wider can be run: whether each difference is of the size of the unsplit
    call's own rounding error. `met` gives the values that the call takes."""
    if failure.gaps is None or want.dtype.kind not in "fc":
        return False
    arrays = list(met())
    if all(array.dtype.kind not in "fc" for array in arrays):  # the call makes floats of them
        arrays = [array.astype(float) for array in arrays]
    size = bulk([*arrays, want])
    floor = max(64 * min(eps, 1e-6), 1e-12, 1e-12 * size) * size  # for sums that cancel
    if failure.gaps.shape != want.shape:
        return failure.gap <= max(floor, math.sqrt(eps) * bulk([want]))
    allowed = np.maximum(floor, math.sqrt(eps) * np.abs(np.nan_to_num(want, posinf=0, neginf=0)))
    if in_float32 is not None and in_float32.shape == want.shape:
        own = differences(in_float32, want)
        allowed = np.maximum(allowed, np.where(np.isfinite(own), own, 0) * 2.0**-16)
    # Pieces may overflow on the way to a result near the end of the range.
    overflows = np.isinf(failure.gaps) & np.isfinite(want) & (np.abs(want) > 1e305)
    return bool(((failure.gaps <= allowed) | overflows).all())
