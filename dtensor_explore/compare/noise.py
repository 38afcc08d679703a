"""Measuring how far rounding alone can move each result of a reference."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..errors import Refused, attempt
from ..placements.pieces import Array, to_array
from .disturb import Disturb

PROBES = 8  # the margins of a comparison are safe from this many on

Results = Mapping[Any, torch.Tensor]  # by any key that can be hashed


@dataclass(frozen=True)
class Noise:
    """How one result of the reference moves when its ops round in other ways."""

    moved: Array  # by element, the root mean square of the change; inf where there is no telling
    eps: float  # the coarsest rounding step on the way to it; 0 if nothing rounds
    tilt: float  # the root mean square of the change in its overall scale, as a fraction
    unmeasured: str = ""  # why every element counts as open, if the disturbed reference failed


def ordinary(values: Array) -> Array:
    """By element, whether it is finite, not zero, and not as large as the fill of a mask."""
    sizes = np.abs(values)
    usable = np.asarray(np.isfinite(sizes) & (sizes > 0))
    if not usable.any():
        return usable
    return np.asarray(usable & (sizes / 2**10 <= np.quantile(sizes[usable], 0.25)))


def slope_error(got: Array, want: Array) -> float:
    """By what fraction `got` is larger than `want` overall. Rounding has no such bias."""
    if want.dtype.kind not in "fc":
        return 0.0
    usable = ordinary(want) & np.isfinite(got)
    if not usable.any():
        return 0.0
    unit = np.abs(want[usable]).max()
    want, got = want[usable] / unit, got[usable] / unit
    return float(np.vdot(want, got - want).real / np.vdot(want, want).real)


class NoiseMeter:
    """Reruns a reference under `Disturb`, when a comparison first needs to know its noise.

    `run` repeats the reference from its start and returns its results. `reference` holds the same
    results from an undisturbed run. The code under test plays no part. `coarsest` is for code
    under test that is meant to compute in a lower precision than the reference does.
    """

    def __init__(
        self,
        run: Callable[[], Results],
        reference: Results,
        probes: int = PROBES,
        coarsest: torch.dtype = torch.float64,
    ) -> None:
        self._run, self._reference, self._coarsest = run, reference, coarsest
        self.probes = probes  # raise it to measure more closely
        self._done = 0
        self._moved: dict[Hashable, Array] = {}  # roots of sums of squares, as are the tilts
        self._tilts: dict[Hashable, float] = {}
        self._eps: dict[Hashable, float] = {}
        self._unmeasured: dict[Hashable, str] = {}
        self._rounds = False

    def noise(self, key: Hashable, probes: int | None = None) -> Noise:
        """The noise of one result, from at least `probes` disturbed runs."""
        self._probe_up_to(probes or self.probes)
        eps = self._eps.get(key, 0.0)
        if key in self._unmeasured:
            moved = np.full(self._reference[key].shape, math.inf)
            return Noise(moved, eps, math.inf, self._unmeasured[key])
        root = math.sqrt(self._done)
        return Noise(np.asarray(self._moved[key] / root, np.float64), eps, self._tilts[key] / root)

    def _probe_up_to(self, count: int) -> None:
        # Where the first run rounds nothing, the others would be the same.
        while self._done < count and (self._rounds or not self._done):
            self._probe()
            self._done += 1

    def _probe(self) -> None:
        mode = Disturb(self._done, self._coarsest)
        with mode:
            results = attempt(self._run)
        if isinstance(results, Refused):  # as where an op's domain ends at these values
            why = f"within a rounding error of these values, the reference raises {results.why}"
            self._unmeasured = dict.fromkeys(self._reference, why)
            self._rounds = True
            return
        self._rounds = self._rounds or mode.roundings > 0
        for key, plain in self._reference.items():
            disturbed = results.get(key)
            if disturbed is None or disturbed.shape != plain.shape:
                self._unmeasured[key] = "the result's shape changes with rounding"
                continue
            moved, unmoved = to_array(disturbed), to_array(plain)
            eps = mode.eps_reaching(disturbed)
            if not eps and distances(moved, unmoved).any():  # by way of NumPy or a list
                eps = mode.coarsest_eps
            self._eps[key] = max(self._eps.get(key, 0.0), eps)
            self._add(key, moved, unmoved)

    def _add(self, key: Hashable, disturbed: Array, plain: Array) -> None:
        change = distances(disturbed, plain)
        if self._reference[key].dtype not in (torch.float64, torch.complex128):
            change = np.minimum(change, 1e38, where=np.isfinite(change), out=change)
            change = change.astype(np.float32)  # a model's gradients are large
        with np.errstate(over="ignore"):
            self._moved[key] = np.hypot(self._moved.get(key, 0.0), change)
        tilt = slope_error(disturbed, plain) if is_half_precision(self._eps[key]) else 0.0
        self._tilts[key] = math.hypot(self._tilts.get(key, 0.0), tilt)


def is_half_precision(eps: float) -> bool:
    return eps > 1e-4


def distances(got: Array, want: Array) -> Array:
    """By element: 0 where they are the same, NaN included, and inf where no number says."""
    if want.dtype.kind not in "fc":
        return np.where(got == want, 0.0, math.inf)
    with np.errstate(all="ignore"):
        gaps = np.asarray(np.abs(got - want))
    if math.isfinite(gaps.max(initial=0)):
        return gaps
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0.0, np.nan_to_num(gaps, nan=math.inf, posinf=math.inf))
