"""The one comparison of values with a reference. It agrees, differs or is undecided.

An element may be off by a few rounding steps of its own value, and by a multiple of the noise that
was measured on the reference. Past that allowance it differs. Within it, it agrees only up to a
ceiling: where rounding alone could make a large difference, a match would show nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from ..calls.facts import is_inexact
from ..placements.pieces import Array, to_array
from .noise import (
    Noise,
    NoiseMeter,
    distances,
    eps_of,
    is_half_precision,
    ordinary_elements,
    scale_error,
)

AGREES, DIFFERS, UNDECIDED = "agrees", "differs", "undecided"
NON_FINITE = "non-finite"  # the kind of an undecided comparison in which pieces met inf or NaN

_GROSS = 1000  # so many times the largest noise of one probe needs no further probes
_FLOAT64_NOISE = 1e-12
_OUTLIERS = 0.01  # the share of elements that may pass the usual margin


class Comparison(NamedTuple):
    """The answer of a comparison, and what it rests on."""

    answer: str  # AGREES, DIFFERS or UNDECIDED
    kind: str = ""  # raises, count, dtype, shape, placement, replicas, values or NON_FINITE
    text: str = ""  # what differs, or why there is no telling
    gaps: Array | None = None  # for values and replicas: the differences that count, else zero
    pair: tuple[int, int] | None = None  # for replicas: two ranks that should hold the same
    allowed: float = (
        0.0  # for values that differ: the allowance of the element with the largest gap
    )
    slight: bool = False  # it does not agree, but is within the ceiling and has no bias

    @property
    def agrees(self) -> bool:
        return self.answer == AGREES

    @property
    def differs(self) -> bool:
        return self.answer == DIFFERS

    @property
    def is_undecided(self) -> bool:
        return self.answer == UNDECIDED

    @property
    def gap(self) -> float:
        return math.inf if self.gaps is None else float(self.gaps.max())


AGREEMENT = Comparison(AGREES)


def difference(kind: str, text: str) -> Comparison:
    return Comparison(DIFFERS, kind, text)


def worst_comparison(comparisons: Iterable[Comparison]) -> Comparison:
    """The first that differs, or else the first that is undecided."""
    found = AGREEMENT
    for comparison in comparisons:
        if comparison.differs:
            return comparison
        if found.agrees:
            found = comparison
    return found


class Expected:
    """One result of a reference, with the means to measure its rounding noise.

    `meter` and `key` say where to measure. Without them the result counts as exact, as a copy is.
    `scale` is the size of the values around it, for a result that is zero but for rounding.
    `summands` is for a result that was itself added up: the total size of what was added.
    `other_meter` measures the same reference on other data that the ranks round at.
    `of_long_sums` is for a model's tensors, whose elements all round at the size of a typical one.
    """

    def __init__(
        self,
        tensor: torch.Tensor,
        meter: NoiseMeter | None = None,
        key: Hashable = 0,
        scale: float | Callable[[], float] = 0.0,
        summands: Array | None = None,
        other_meter: NoiseMeter | None = None,
        of_long_sums: bool = False,
    ) -> None:
        self.tensor, self.dtype, self.of_long_sums = tensor, tensor.dtype, of_long_sums
        self._scale, self.summands = scale, summands
        self._meter, self._other_meter, self._key = meter, other_meter, key

    @functools.cached_property
    def array(self) -> Array:
        return to_array(self.tensor)

    @property
    def scale(self) -> float:
        return self._scale() if callable(self._scale) else self._scale

    @functools.cached_property
    def largest(self) -> float:
        """The largest finite magnitude in it."""
        return largest_value(self.array)

    @functools.cached_property
    def rough_noise(self) -> tuple[float, float]:
        """From one probe: the largest noise anywhere, and the coarsest rounding step."""
        noise = self.noise(probes=1)
        return float(noise.rms_change.max()), max(noise.eps, eps_of(self.dtype))

    def gross_bound(self, gap: float, summands: float = 0.0) -> float:
        """The gap past which a result differs beyond doubt. For a `gap` too small to come near
        that, it spares the probe and gives inf, as it does in half precision."""
        size = self.largest + summands + _smallest_normal(self.dtype)
        if not gap > _GROSS * eps_of(self.dtype) * size:
            return math.inf
        moved, eps = self.rough_noise
        return math.inf if is_half_precision(eps) else _GROSS * (moved + eps * size)

    def measure_again(self, probes: int) -> None:
        """From now on, even a gross difference is weighed against this many probes."""
        self.noise(probes)
        vars(self).pop("rough_noise", None)

    def noise(self, probes: int | None = None) -> Noise:
        if self._meter is None:
            return Noise(np.zeros(self.tensor.shape), 0.0, 0.0)
        noise = self._meter.noise(self._key, probes)
        if self._other_meter is None:
            return noise
        other = self._other_meter.noise(self._key, probes)
        if other.unmeasured or other.rms_change.shape != noise.rms_change.shape:
            return noise
        moved = np.hypot(
            noise.rms_change, np.where(np.isfinite(other.rms_change), other.rms_change, 0.0)
        )
        return dataclasses.replace(
            noise, rms_change=np.asarray(moved), eps=max(noise.eps, other.eps)
        )


def typical_magnitude(array: Array) -> float:
    """The usual size of the values that are not zero. Those that dwarf the others, as a mask's
    fill does, are left aside."""
    sizes = np.abs(array).ravel().astype(float, copy=False)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not sizes.size:
        return 0.0
    return float(sizes[sizes / 2**10 <= _low_magnitude(sizes)].mean())


def bulk_magnitude(arrays: Iterable[Array]) -> float:
    """The largest magnitude among floats, leaving aside values that dwarf the others."""
    floats = [np.abs(array).ravel() for array in arrays if array.dtype.kind in "fc"]
    sizes = np.concatenate([np.zeros(0), *floats])
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(sizes[sizes / 2**14 <= _low_magnitude(sizes)].max()) if sizes.size else 0.0


def _tolerance_for(eps: float) -> float:
    """A relative tolerance that most right results meet, for code that cannot measure noise."""
    return min(4 * eps, 1 / 32) if is_half_precision(eps) else 64 * eps


@functools.cache
def _smallest_normal(dtype: torch.dtype) -> float:
    """Below this, a rounding step no longer shrinks with the value."""
    return torch.finfo(dtype).tiny if is_inexact(dtype) else 0.0


def _low_magnitude(sizes: Array) -> float:
    """The value that a tenth of these lie below."""
    return float(np.partition(sizes, sizes.size // 10)[sizes.size // 10])


@functools.cache
def plain_tolerance(dtype: torch.dtype) -> tuple[float, float]:
    """The relative and absolute differences that agree with no need to measure noise."""
    if not is_inexact(dtype):
        return 0.0, 0.0
    info = torch.finfo(dtype)
    relative = info.eps if is_half_precision(info.eps) else 64 * info.eps
    # Half precision reaches its subnormal numbers on ordinary data.
    absolute = 4 * info.eps * info.tiny if info.tiny > 1e-10 else 0.0
    return relative, absolute


def allowance_of_long_sums(want: Array, dtype: torch.dtype) -> Array:
    """By element, for a tensor whose elements all round at the size of a typical one."""
    if want.dtype.kind not in "fc":
        return np.zeros(want.shape)
    sizes = np.abs(want) + 3 * typical_magnitude(want.ravel()[:: want.size // 4096 + 1])
    return np.asarray(plain_tolerance(dtype)[0] * np.where(np.isfinite(sizes), sizes, 0.0))


def comparison_after_widening(narrow: Comparison, wide: Comparison | None) -> Comparison:
    """A slight difference, in the light of the same comparison on wider inputs, if there are any.

    Another formula than the reference's may lose more digits than that does. Its difference then
    all but goes on wider inputs, while a mistake or a cast of its own stays.
    """
    if wide is not None:
        return AGREEMENT if wide.agrees or wide.gap < narrow.gap / 100 else narrow
    if narrow.gap > _FLOAT64_NOISE:
        return narrow
    why = "it differs in the last digits of float64, as another formula may"
    return Comparison(UNDECIDED, "values", why)


def plainly_agrees(got: Array, want: Array, dtype: torch.dtype) -> Array:
    """By element, whether they agree beyond any doubt. The rest is for `compare_arrays`."""
    same = np.asarray(got == want)
    if want.dtype.kind not in "fc" or same.all():
        return same
    relative, absolute = plain_tolerance(dtype)
    with np.errstate(all="ignore"):
        close = np.abs(got - want) <= relative * np.abs(want) + absolute
    return np.asarray(same | (close & np.isfinite(want)) | (np.isnan(got) & np.isnan(want)))


def both_non_finite(got: Array, want: Array) -> Array:
    """By element. There the op has left its domain, and pieces may meet as inf - inf."""
    return np.asarray(~(np.isfinite(got) | np.isfinite(want)))


def _gross_difference(
    got: Array, want: Array, expected: Expected, summands: Array | None = None
) -> Comparison | None:
    """The difference, if it is so far past any noise that one probe is enough to see it."""
    if want.dtype.kind not in "fc" or not want.size:
        return None
    with np.errstate(all="ignore"):
        gaps = np.abs(got - want)
    gap = float(gaps.max())
    bound = expected.gross_bound(gap, 0.0 if summands is None else float(summands.max()))
    if not bound < gap < math.inf:
        return None
    if gap <= math.sqrt(expected.rough_noise[1]) * max(expected.largest, expected.scale):
        return None  # it may be below the ceiling, which takes a closer look
    return _values_differ(gaps, gaps > bound, np.full(gaps.shape, bound * 32 / _GROSS))


def compare_arrays(
    got: Array,
    expected: Expected,
    summands: Array | None = None,
    of_partials: bool = False,
    want: Array | None = None,
    out_of_range: Array | None = None,
) -> Comparison:
    """Compare an array of the expected shape with a result of the reference.

    `summands` is the total size of the pieces that were added up to give each element.
    `of_partials` says that pieces of partials went into it, which may meet as inf - inf.
    `want` takes the place of the reference's values, to compare two replicas within its noise.
    `out_of_range` marks the elements of which a piece has left its dtype's range.
    """
    want = expected.array if want is None else want
    if got.tobytes() == want.tobytes():
        return AGREEMENT
    if expected.of_long_sums and want.dtype.kind in "fc" and expected.dtype.itemsize >= 4:
        # This is far below the ceiling, and spares a right model the cost of measuring noise.
        allowance = allowance_of_long_sums(want, expected.dtype)
        if (distances(got, want) <= allowance).all():
            return Comparison(AGREES, allowed=float(allowance.max()))
    if expected.summands is not None:
        summands = expected.summands + (0.0 if summands is None else summands)
    gross = _gross_difference(got, want, expected, summands) if out_of_range is None else None
    if gross is not None:
        return gross
    open_elements = ~plainly_agrees(got, want, expected.dtype)
    if not open_elements.any():
        return AGREEMENT
    with np.errstate(all="ignore"):
        gaps = np.where(open_elements, distances(got, want), 0.0)
        void = open_elements & both_non_finite(got, want) & of_partials
        if out_of_range is not None:
            void |= open_elements & out_of_range
        gaps = np.where(void, 0.0, gaps)
        comparison = AGREEMENT
        if gaps.any():
            comparison = _judge_differences(got, want, gaps, expected, summands, of_partials)
    if comparison.agrees and void.any():
        why = "the reference or a piece of a partial is inf, NaN or past the range of its dtype"
        return Comparison(UNDECIDED, NON_FINITE, why)
    return comparison


def _judge_differences(
    got: Array,
    want: Array,
    gaps: Array,
    expected: Expected,
    summands: Array | None,
    of_partials: bool,
) -> Comparison:
    if want.dtype.kind not in "fc":
        return _judge_exact_differences(gaps, expected.noise())
    sizes = np.where(np.isfinite(want), np.abs(want), 0.0)
    added = 0.0 if summands is None else np.where(np.isfinite(summands), summands, 0.0)

    noise = expected.noise()
    if noise.unmeasured:
        return Comparison(UNDECIDED, "values", noise.unmeasured, gaps)
    eps = max(noise.eps, eps_of(expected.dtype))
    half = is_half_precision(eps)
    # Half precision has no room for the wider margins.
    usual_margin, widest_margin = (4, 16) if half else (8, 32)
    relative = 2 * eps if half else 8 * eps
    own = relative * sizes + 2 * eps * added + plain_tolerance(expected.dtype)[1]
    subnormal = 4 * eps * _smallest_normal(expected.dtype) if noise.eps else 0.0
    own += subnormal
    allowance = own + widest_margin * noise.rms_change

    # The reference may be exact by chance, at an element where other sums are not.
    measured = noise.rms_change[np.isfinite(noise.rms_change) & (noise.rms_change > 0)]
    floor = _low_magnitude(measured) if measured.size else 0.0
    overflows = np.isinf(gaps) & _may_overflow(got, sizes, noise, expected.dtype, of_partials)
    beyond = (gaps > allowance + widest_margin * floor) & ~overflows

    only_noise = sizes <= allowance
    size = np.maximum(sizes, typical_magnitude(sizes[~only_noise]))
    size = np.where(only_noise, np.maximum(size, expected.scale), size)
    ceiling = math.sqrt(eps) * size + subnormal
    slope = abs(scale_error(got, want)) if half else 0.0
    coherent = eps + 2 * eps * _relative_size(added, sizes * ordinary_elements(want))
    biased = slope > coherent + 6 * noise.rms_scale_error
    slight = not biased and bool((gaps <= ceiling).all())
    if beyond.any():
        return _values_differ(gaps, beyond, allowance)._replace(slight=slight)
    if biased:
        text = f"its values are off by {slope:.1%} overall, which rounding does not do"
        return Comparison(DIFFERS, "values", text, gaps)

    unsure = ((gaps > np.minimum(allowance, ceiling)) | np.isinf(gaps)) & ~overflows
    outliers = np.count_nonzero((gaps > own + usual_margin * noise.rms_change) & ~overflows)
    tilted = slope > min(coherent + 3 * noise.rms_scale_error, math.sqrt(eps) / 3)
    if unsure.any() or outliers > _OUTLIERS * gaps.size or tilted:
        why = "rounding alone could make a difference as large as the one that was seen"
        return Comparison(UNDECIDED, "values", why, gaps, slight=slight)
    if overflows.any():
        return Comparison(UNDECIDED, NON_FINITE, "the values come near the limits of their dtype")
    return Comparison(AGREES, allowed=float(allowance.flat[gaps.argmax()]))


def _judge_exact_differences(gaps: Array, noise: Noise) -> Comparison:
    """Integers and booleans must be equal, unless rounding before them can change them."""
    beyond = gaps > noise.rms_change
    if beyond.any():
        return _values_differ(gaps, beyond, np.zeros(gaps.shape))
    why = noise.unmeasured or "the elements that differ change with rounding alone"
    return Comparison(UNDECIDED, "values", why, gaps)


def values_text(gap: float) -> str:
    return f"its values differ by up to {gap:.3g}" if math.isfinite(gap) else "its values differ"


def _values_differ(gaps: Array, beyond: Array, allowance: Array) -> Comparison:
    counted = np.where(beyond, gaps, 0.0)
    text = values_text(float(counted.max()))
    return Comparison(
        DIFFERS, "values", text, counted, allowed=float(allowance.flat[counted.argmax()])
    )


def _may_overflow(
    got: Array, sizes: Array, noise: Noise, dtype: torch.dtype, of_partials: bool
) -> Array:
    """By element, whether a sum in another order could pass the largest float on the way."""
    in_float16 = dtype == torch.float16 or noise.eps == eps_of(torch.float16)
    if in_float16 and of_partials:  # its range is so short that pieces leave it on ordinary data
        return np.ones(sizes.shape, bool)
    largest = torch.finfo(torch.float16 if in_float16 else dtype).max
    terms = np.where(np.isfinite(noise.rms_change), noise.rms_change / (noise.eps or 1), 0.0)
    if not of_partials:  # only terms that cancel can be larger than their sum
        return np.asarray((terms > largest / 16) & (terms > 2 * sizes))
    finite = np.where(np.isfinite(got), np.abs(got), 0.0)
    return np.asarray(np.maximum(np.maximum(sizes, finite), terms) > largest / 64)


def _relative_size(added: Array | float, sizes: Array) -> float:
    """How large the rounding of summands is beside the result, once averaged over its elements."""
    total = float(np.sum(sizes * sizes))
    if not 0 < total < math.inf:
        return 0.0
    return float(np.sqrt(np.sum((added * sizes) ** 2))) / total


def largest_value(array: Array) -> float:
    sizes = np.abs(array.astype(float) if array.dtype == bool else array)
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def is_corrected_by(mended: Array, got: Array, expected: Expected, closer: float) -> bool:
    """Whether `mended` is right, and not merely because rounding allows much."""
    before, after = (distances(each, expected.array).max(initial=0) for each in (got, mended))
    return bool(after < before / closer) and not compare_arrays(mended, expected).differs


def is_reordered(got: Array, expected: Expected) -> bool:
    """Sorting brings any two samples of one distribution close, so it must help very much."""
    if got.dtype.kind == "c":
        return False
    ordered = np.empty(got.size, got.dtype)
    ordered[np.argsort(expected.array, None)] = np.sort(got, None)
    ordered = ordered.reshape(got.shape)
    moved = distances(got, expected.array) > 16 * distances(ordered, expected.array).max(initial=0)
    # A few wrong elements among many right ones also sort away, so those must match by themselves.
    alone = distances(np.sort(got[moved]), np.sort(expected.array[moved])).max(initial=0)
    is_closer = alone < distances(got, expected.array).max(initial=0) / 16
    return bool(is_closer) and is_corrected_by(ordered, got, expected, 16)


def best_factor(got: Array, want: Array) -> float:
    """The factor that brings `want` nearest to `got`; 1 if there is none."""
    with np.errstate(all="ignore"):
        factor = float(np.vdot(want, got).real / np.vdot(want, want).real)
    return factor if factor and math.isfinite(factor) else 1.0


def tolerances_literal(eps: float, scale: float, failure: Comparison | float | None) -> str:
    """Tolerances that a right result meets and, if there is one, the failure does not."""
    relative = _tolerance_for(eps)
    if failure is None:
        return f"rtol={16 * relative:.2g}, atol={16 * relative * scale:.2g}"
    # Replicas that differ by the tolerance may each be half of it from the right value.
    gap = failure.gap if isinstance(failure, Comparison) else failure
    return f"rtol={relative / 5:.2g}, atol={min(relative * scale, gap / 5):.2g}"


def model_agrees(computed: Array, real: torch.Tensor) -> bool:
    """Whether a formula in float64 gives a kernel's result, wherever that is finite."""
    want = to_array(real)
    if not is_inexact(real.dtype):
        return bool((computed == want).all())
    room = math.sqrt(eps_of(real.dtype)) * (np.abs(want) + max(largest_value(want), 1) / 16)
    return bool(((np.abs(computed - want) <= room) | ~np.isfinite(want)).all())
