"""Dividing values into the pieces of a partial, so that they reduce back exactly."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

from .notation import Layout, Placement
from .pieces import Array, combine, to_array, to_tensor

REACH = 32  # how many grid steps data and noise stray from zero


@dataclass(frozen=True)
class Style:
    """How a trial divides values."""

    shares: str = "mixed"  # of a sum: equal, unequal (of one sign) or mixed
    owner: str = "random"  # of a min or max: all, first, last or random
    spread: float = 1  # scales the noise
    zero_losers: bool = False  # the other pieces of a min or max are zero where they can be
    landmark_losers: bool = False  # or they are the nearest landmark that loses


def grid_of(array: Array) -> float:
    """A power of two that suits the magnitude of these values."""
    if array.dtype.kind not in "fc":
        return 1
    magnitudes = np.abs(array[np.isfinite(array)])
    largest = float(magnitudes.max()) if magnitudes.size else 0.0
    return min(0.25, 2.0 ** math.ceil(math.log2(largest) - 4)) if largest > 1e-30 else 0.25


@dataclass
class Divider:
    """A `Divide` function for one tensor of one trial."""

    style: Style
    dtype: torch.dtype
    grid: float
    rng: np.random.Generator
    bounds: tuple[int, int] | None = None  # integer pieces stay within these, both included
    landmarks: tuple[float, ...] = ()  # values that the losing pieces of a min or max often take
    in_proportion: bool = False  # for a norm beside another partial

    def __call__(self, x: Array, placement: Placement, count: int) -> list[Array]:
        x = np.asarray(x)
        if self.in_proportion:
            return self._proportions(x, placement, count)
        pieces = self._divide(x, placement, count)
        if x.dtype.kind not in "fc" or placement.kind == "_NormP" or self._is_roomy(x, count):
            return pieces
        return self._made_to_fit(pieces, x, placement)

    def _is_roomy(self, x: Array, count: int) -> bool:
        """Whether the dtype holds any pieces that these values can get."""
        if self.dtype not in (torch.float32, torch.float64):
            return False
        sizes = np.abs(x)
        return bool(((sizes < 1e30) & ((sizes > 1e-30) | (sizes == 0))).all())

    def _made_to_fit(self, pieces: list[Array], x: Array, placement: Placement) -> list[Array]:
        """Where the dtype would change the pieces or overflow in their sum, the plainest ones."""
        like, count = torch.empty(0, dtype=self.dtype), len(pieces)
        held = [to_array(to_tensor(np.asarray(piece), like)) for piece in pieces]
        back = combine(held, placement)
        fits = (back == x) | (np.isnan(back) & np.isnan(x))
        if placement.op in ("sum", "avg"):
            fits &= ~np.isfinite(x) | (sum(map(np.abs, held)) <= torch.finfo(self.dtype).max)
        if fits.all():
            return held
        idle = {"sum": np.zeros_like(x), "product": np.ones_like(x)}.get(placement.op, x)
        plain = self._deal([x, *[idle] * (count - 1)])
        return [np.where(fits, a, b) for a, b in zip(held, plain, strict=True)]

    def _proportions(self, x: Array, placement: Placement, count: int) -> list[Array]:
        """Fixed multiples of x, which reduce to it over several mesh dims in any order."""
        weights = 1.0 + np.arange(count) * (self.style.shares != "equal")
        if placement.op == "product":
            return [x, *[np.ones_like(x)] * (count - 1)]
        return [x * (weight / combine(list(weights), placement)) for weight in weights]

    def _divide(self, x: Array, placement: Placement, count: int) -> list[Array]:
        if placement.kind == "_NormP":
            return self._norm(x, placement.factor, count)
        op = placement.op
        if x.dtype == bool:
            op = {"sum": "bor", "max": "bor", "min": "band", "product": "band"}.get(op, op)
        if op in ("avg", "min", "max", "bor", "band") and self.style.owner == "all":
            return [x] * count
        if op == "sum":
            return self._sum(x, count)
        if op == "avg":
            return self._average(x, count)
        if op == "product":
            return self._product(x, count)
        if op == "bxor":
            masks = [self._bits(x) for _ in range(count - 1)]
            return [*masks, functools.reduce(np.bitwise_xor, masks, x)]
        owner = self._owner(x, count)
        return [np.where(owner == rank, x, self._loser(x, op)) for rank in range(count)]

    def _steps(self, x: Array, positive: bool = False) -> Array:
        """Random multiples of the grid, within the trial's reach."""
        spread = self.style.spread
        if x.dtype.kind != "f":  # narrow integers must not come near overflow
            spread = min(spread, 1 if x.itemsize < 4 else spread) / 4
        reach = max(1, int(REACH * spread))
        low = 1 if positive else -reach
        return np.floor(self.rng.random(x.shape) * (reach + 1 - low) + low) * self.grid

    def _bits(self, x: Array) -> Array:
        return np.asarray(self.rng.random(x.shape) * (2 if x.dtype == bool else 64) // 1, x.dtype)

    def _owner(self, x: Array, count: int) -> Array | int:
        if self.style.owner == "random":
            return np.asarray(self.rng.random(x.shape) * count // 1)
        return count - 1 if self.style.owner == "last" else 0

    def _limits(self) -> tuple[int, int]:
        return self.bounds or (torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max)

    def _loser(self, x: Array, op: str) -> Array:
        """Values that the reduction discards in favour of x."""
        if op in ("bor", "band"):
            return x & self._bits(x) if op == "bor" else x | self._bits(x)
        gap = self._steps(x, positive=True) * (1 if op == "min" else -1)
        beaten = np.less if op == "max" else np.greater
        if self.style.zero_losers and self.bounds is None:
            gap = np.where(beaten(0, x) & np.isfinite(x), -x.astype(float), gap)
        if x.dtype.kind == "f":
            if self.landmarks:  # beside a large one, a small gap would round away
                least = np.where(np.isfinite(x), np.abs(x), 0) * torch.finfo(self.dtype).eps
                gap = np.sign(gap) * np.maximum(np.abs(gap), least)
            low, high, loser = -math.inf, math.inf, x + gap
            if (unbounded := np.isinf(x) & beaten(gap, x)).any():  # even a large value loses
                loser = np.where(unbounded, gap * -256, loser)
        else:
            low, high = self._limits()
            moved = x + np.asarray(gap).astype(np.int64).astype(x.dtype)
            loser = np.where(beaten(moved, x) & (low <= moved) & (moved <= high), moved, x)
        if not self.landmarks:
            return loser
        if self.style.landmark_losers:
            for value in sorted(self.landmarks, reverse=op == "min"):
                if low <= value <= high:
                    exact = np.asarray(value).astype(x.dtype)
                    loser = np.where(beaten(exact, x), exact, loser)
            return loser
        mark = self.rng.choice(self.landmarks, x.shape) + self.rng.choice([0, 0, 1], x.shape) * gap
        usable = (low <= mark) & (mark <= high) & (self.rng.random(x.shape) < 0.75)
        mark = np.asarray(mark).astype(x.dtype)
        return np.where(usable & beaten(mark, x), mark, loser)

    def _sum(self, x: Array, count: int) -> list[Array]:
        if x.dtype.kind == "c":
            parts = zip(self._sum(x.real, count), self._sum(x.imag, count), strict=True)
            return [np.stack(pair, -1).view(np.complex128)[..., 0] for pair in parts]
        signed = x.dtype.kind == "f" or (x.dtype.kind == "i" and self.bounds is None)
        noisy = signed and self.style.shares == "mixed"
        others = [self._steps(x) if noisy else self._share(x, count) for _ in range(count - 1)]
        room = np.abs(x.astype(np.float64)) + sum(map(np.abs, others))
        if x.dtype.kind != "f":
            # A float cannot tell int64's largest values from those that overflow.
            fits = room <= min(self._limits()[1], 2**62) if noisy else True
            others = [np.where(fits, other, 0).astype(x.dtype) for other in others]
            return [*others, x - sum(others[1:], others[0])]
        pieces = [*others, x - sum(others)]
        info = torch.finfo(self.dtype)
        exact = (room <= min(self.grid * 2 / info.eps, info.max) / count) & (x % self.grid == 0)
        if exact.all():
            return pieces
        # Off the grid, 2x and -x still add up without rounding, in any order.
        safe = np.abs(x) < info.max / (2 * count)
        doubled = [
            np.where(safe, 2 * x, x),
            np.where(safe, -x, 0),
            *[np.zeros_like(x)] * (count - 2),
        ]
        if noisy:
            exact = exact | ~np.isfinite(x)  # NaN and inf absorb any noise
        return [np.where(exact, a, b) for a, b in zip(pieces, self._deal(doubled), strict=True)]

    def _average(self, x: Array, count: int) -> list[Array]:
        pieces = [np.asarray(piece * count) for piece in self._sum(x, count)]
        if count.bit_count() == 1:
            return pieces
        # Three times a value may not fit the dtype, but twice does.
        like = torch.empty(0, dtype=self.dtype)
        exact = np.all([to_array(to_tensor(piece, like)) == piece for piece in pieces], 0)
        plain = self._deal([2 * x, np.zeros_like(x), *[x] * (count - 2)])
        return [np.where(exact, a, b) for a, b in zip(pieces, plain, strict=True)]

    def _share(self, x: Array, count: int) -> Array:
        """A part of x with x's sign, at most an equal share."""
        fixed = {"equal": 1.0, "unequal": 0.5}.get(self.style.shares)
        fraction = fixed or np.ceil(self.rng.random(x.shape) * 4) / 4
        return np.asarray(np.trunc(x * fraction / count / self.grid) * self.grid)

    def _deal(self, pieces: list[Array]) -> list[Array]:
        """The pieces, rotated for each element so that its owner gets the first."""
        stacked, count = np.stack(pieces), len(pieces)
        owner = np.broadcast_to(self._owner(pieces[0], count), pieces[0].shape).astype(int)[None]
        return [np.take_along_axis(stacked, (rank - owner) % count, 0)[0] for rank in range(count)]

    def _product(self, x: Array, count: int) -> list[Array]:
        choices = {"u": [1], "i": [1, -1]}.get(x.dtype.kind, [1, -1, 2, -0.5])
        factors = [self.rng.choice(choices, x.shape) for _ in range(count - 1)]
        rest = x / math.prod(factors) if x.dtype.kind in "fc" else x * math.prod(factors)
        return self._deal([np.asarray(piece, x.dtype) for piece in (rest, *factors)])

    def _norm(self, x: Array, order: float, count: int) -> list[Array]:
        weights = self.rng.random((count, *x.shape)) + 0.125
        if self.style.shares == "equal":
            weights = np.ones_like(weights)
        return list(x * (weights / weights.sum(0)) ** (1 / order))


def mixes_a_norm(layout: Layout) -> bool:
    partials = {p for p in layout if p.is_partial}
    return len(partials) > 1 and any(p.kind == "_NormP" for p in partials)
