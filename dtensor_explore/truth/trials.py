"""The named trials: what data each one makes inside the op's domain, and how it divides partials."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..calls.sample import Sample
from ..errors import Refused, attempt
from ..placements.pieces import REACH, Array, PartialStyle, Shape, grid_of, to_array, to_tensor

_MIXED = PartialStyle()
_ZERO_LOSERS = PartialStyle(zero_losers=True)

Rng = np.random.Generator
Steps = Callable[[Rng, Shape], Array]  # data in units of the trial's grid


def _between(low: int, high: int) -> Steps:
    return lambda rng, shape: np.floor(rng.random(shape) * (high + 1 - low) + low)


_positive = _between(1, REACH)
_negative = _between(-REACH, -1)


def _signed(rng: Rng, shape: Shape) -> Array:
    steps = _between(-REACH, REACH - 1)(rng, shape)
    return steps + (steps >= 0)


def _multiples_of_four(rng: Rng, shape: Shape) -> Array:
    """Multiples of four steps, which halve and quarter on the grid."""
    steps = _between(-REACH // 4, REACH // 4 - 1)(rng, shape)
    return (steps + (steps >= 0)) * 4


def _mostly_zero(rng: Rng, shape: Shape) -> Array:
    return np.asarray(_signed(rng, shape) * (rng.random(shape) < 0.5))


def _one_nonzero(rng: Rng, shape: Shape) -> Array:
    noise = np.asarray(rng.random(shape))
    return np.asarray(noise == noise.max())


def _large_but_one(rng: Rng, shape: Shape) -> Array:
    """One zero, and the rest too far from zero for a piece one step away to reach it."""
    return np.asarray(_between(4, REACH)(rng, shape) * ~_one_nonzero(rng, shape))


def at_least_one(rng: Rng, shape: Shape, share: float) -> Array:
    """A mask of about this share of the elements, and never of none."""
    dice = np.asarray(rng.random(shape))
    return np.asarray(dice <= max(dice.min(), share))


def _ramp(rng: Rng, shape: Shape) -> Array:
    """Rising along every axis, so that shards differ however large they are."""
    rise = sum(at / n for at, n in zip(np.indices(shape, sparse=True), shape, strict=True))
    return np.asarray(np.floor(rise * 2 * REACH / max(1, len(shape))) - REACH // 2)


def _mostly_one(rng: Rng, shape: Shape) -> Array:
    """A long product of these neither overflows nor vanishes."""
    others = at_least_one(rng, shape, min(0.5, 6 / math.prod(shape)))
    return np.where(others, _signed(rng, shape), 4)


def _far_ends(rng: Rng, shape: Shape) -> Array:
    """Ones at the far end of each axis, which shards meet in another order than the whole does."""
    steps = np.zeros(shape)
    for d in range(len(shape)):
        steps[(0,) * d + (-1,) + (0,) * (len(shape) - d - 1)] = 1
    return steps


@dataclass(frozen=True)
class Trial:
    """One kind of data, and one way to divide it into partials."""

    name: str
    steps: Steps = _signed
    grid: float = 0.25  # a power of two, so that sums are exact
    style: PartialStyle = _MIXED
    first_scale: float = 1  # of the first input against the others
    zeroed: str = ""  # "first" or "others": the inputs that are all zero
    special: str = ""  # names data that `Domain` makes in place of `steps`
    data_of: str = ""  # the trial whose random numbers it shares
    share: float = 0  # of the elements that are NaN or infinite; 0 for exactly one
    in_float32: bool = False  # whether inputs in half precision are made in float32
    kept: tuple[int, ...] = ()  # the inputs that keep the sample's own values

    @property
    def aims_at_arguments(self) -> bool:
        return self.special in ("arguments", "near", "beside")


NON_FINITE = ("NaN", "inf", "-inf")
NAIVE = Trial("equal split", _multiples_of_four, style=PartialStyle("equal", "all"))
OWN_VALUES = Trial("sample values", special="own")
SOLVER = Trial("solver")  # it only names the data that a solver has found
FRESH = Trial("changing ownership")
REPEATED_INDICES = Trial("repeated indices", special="indices")
_NAMED = (
    NAIVE,
    Trial("unequal split", _multiples_of_four, style=PartialStyle("unequal", "first")),
    Trial("mixed signs", style=PartialStyle(owner="last")),
    FRESH,
    Trial("negated data", lambda rng, shape: -_signed(rng, shape), data_of=FRESH.name),
    Trial("all positive", _positive),
    Trial("all negative", _negative),
    Trial("ties", _between(-1, 2), 1, PartialStyle(spread=1 / 16)),
    Trial("zeros", _mostly_zero, style=_ZERO_LOSERS),
    Trial("all zero", _between(0, 0)),
    Trial("zero first input", zeroed="first", style=_ZERO_LOSERS),
    Trial("zero pieces", _between(0, 0), style=PartialStyle("equal", "all")),
    Trial("one positive", lambda rng, shape: _positive(rng, shape) * _one_nonzero(rng, shape)),
    Trial("one negative", lambda rng, shape: -_positive(rng, shape) * _one_nonzero(rng, shape)),
    Trial("one zero", lambda rng, shape: _positive(rng, shape) * ~_one_nonzero(rng, shape)),
    Trial("one zero, in no other piece", _large_but_one, style=PartialStyle(spread=1 / REACH)),
    Trial("ramp", _ramp),
    REPEATED_INDICES,
    Trial("mostly ones", _mostly_one, style=PartialStyle(spread=1 / 16)),
    Trial("rounding edges", _between(-7, 7), 0.5, PartialStyle(spread=1 / 8)),
    Trial("below one", _between(1, REACH - 1), 1 / REACH, PartialStyle(spread=1 / 4)),
    Trial("tiny values", grid=2.0**-13),
    Trial("large values", grid=4),
    Trial("huge values", grid=512),
    Trial("large first input", grid=1 / 16, first_scale=128),
    Trial("small first input", grid=2, first_scale=1 / 128),
    Trial("far apart", style=PartialStyle(spread=64)),
    Trial("at the arguments", special="arguments", style=PartialStyle(spread=1 / 8)),
    Trial("near the arguments", special="near"),
    Trial("integer limits", special="limits"),
    *(Trial(f"one {name}", special=name) for name in NON_FINITE),
    *(Trial(f"some {name}", special=name, share=0.2) for name in NON_FINITE),
    Trial("integer limits beside zero", special="limits", style=_ZERO_LOSERS),
)
_REPEATED = (
    "changing ownership",
    "ties",
    "zeros",
    "at the arguments",
    "near the arguments",
    "below one",
    "rounding edges",
    "all positive",
    "large first input",
    "one inf",  # in every input at once, where it matters which rank holds each
    "one -inf",
    "some NaN",
    "some inf",
    "some -inf",
)
_CYCLE = [trial for trial in _NAMED if trial.name in _REPEATED]
THREE_ROUNDS = 3 * len(_CYCLE)  # the `extra` that repeats each kind three times


# What larger tensors meet by chance: a losing piece of exactly zero beside an input of zero, or
# one that is exactly an argument.
_FOR_FEW_ELEMENTS = [
    *(
        Trial(f"{sign} beside zero ({zeroed})", steps, style=_ZERO_LOSERS, zeroed=zeroed)
        for sign, steps in (("positive", _positive), ("negative", _negative))
        for zeroed in ("first", "others")
    ),
    *(
        Trial(
            f"{side} the arguments",
            steps,
            style=PartialStyle(landmark_losers=True),
            special="beside",
        )
        for side, steps in (("above", _positive), ("below", _negative))
    ),
]


# A kernel that we cannot look into may wait for one value, such as the token that ends a text.
FROM_THE_SAMPLE = [
    *(
        Trial(f"one {which} value of the sample", special=which)
        for which in ("largest", "smallest", "commonest")
    ),
    *(Trial(f"half of the sample {n + 1}", special="half") for n in range(4)),
    Trial("one outlier", special="outlier"),  # or for a value past a limit, on one rank alone
]

# For the real run of a false rule that DTensor makes up for, where ground truth has no more to say.
SECOND_OPINIONS = (
    FRESH,
    Trial("tied maxima", _far_ends),
    Trial("tied minima", lambda rng, shape: -_far_ends(rng, shape)),
)


@functools.cache
def trials(extra: int, few_elements: bool = True) -> list[Trial]:
    """The named trials, `extra` more that repeat several with new numbers, and the sample's own."""
    again = [replace(_CYCLE[i % len(_CYCLE)], name=f"random {i + 1}") for i in range(extra)]
    return [*_NAMED, *(_FOR_FEW_ELEMENTS if few_elements else ()), *again, OWN_VALUES]


# Small whole numbers, for counterexamples that people read.
SIMPLE = [
    Trial(
        f"small integers {i}", _between(-reach, reach), 1, PartialStyle(spread=(reach + 1) / REACH)
    )
    for i, reach in enumerate((1, 2, 2, 3, 3, 4, 9))
]


@functools.cache
def in_float32(trial: Trial) -> Trial:
    """The trial for a float32 copy of the call. A rule that is false there is false in half
    precision too, where rounding would hide it."""
    name, data_of = f"{trial.name}, in float32", trial.data_of or trial.name
    return replace(trial, name=name, data_of=data_of, in_float32=True)


@functools.cache
def with_own_inputs(trial: Trial, kept: tuple[int, ...]) -> Trial:
    """The trial, with the sample's own values in these inputs. Other values in a mask, times its
    fill, would drown out everything else."""
    name = f"{trial.name}, keeping input {' and '.join(map(str, kept))}"
    return replace(trial, name=name, data_of=trial.data_of or trial.name, kept=kept)


_PLAIN = {
    trial.name: trial
    for trial in (*trials(THREE_ROUNDS), *SECOND_OPINIONS, *SIMPLE, *FROM_THE_SAMPLE, SOLVER)
}


def trial_named(name: str) -> Trial:
    """The trial that a row or a saved counterexample names."""
    if name.endswith(", in float32"):
        return in_float32(trial_named(name.removesuffix(", in float32")))
    plain, _, kept = name.partition(", keeping input ")
    return (
        with_own_inputs(_PLAIN[plain], tuple(map(int, kept.split(" and "))))
        if kept
        else _PLAIN[plain]
    )


Data = list[tuple[Array, float]]  # for each input, its values and their grid


def _range_in_use(arrays: Iterable[Array]) -> int:
    """The largest value of the widest dtype whose range these integers use much of, as an image's
    bytes do; 0 if there is none. That of int64 is never meant."""
    found = 0
    for values in arrays:
        if values.dtype.kind in "iu" and values.itemsize <= 4 and values.size:
            largest = int(np.iinfo(values.dtype).max)
            if np.abs(values.astype(np.int64)).max() >= largest // 4:
                found = max(found, largest)
    return found


@functools.cache
def _largest_grid(dtype: torch.dtype) -> float:
    """A power of two that leaves room for sums."""
    return 2.0 ** math.floor(math.log2(torch.finfo(dtype).max / 2**11))


def _pick(rng: Rng, pool: Array, shape: tuple[int, ...]) -> Array:
    return np.asarray(pool[np.asarray(rng.random(shape) * len(pool)).astype(int)])


def _with_own_values(which: str, rng: Rng, plain: Array, own: Array) -> Array:
    """Plain data, but for half of the sample's values in their places, or one rare one anywhere."""
    if which == "half":
        return np.where(rng.random(own.shape) < 0.5, own, plain)
    distinct, counts = np.unique(own, return_counts=True)
    rare = distinct[{"largest": -1, "smallest": 0, "commonest": int(counts.argmax())}[which]]
    return np.where(at_least_one(rng, own.shape, 0), rare, plain)


class Domain:
    """The values that each input of one sample may take."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._own = [to_array(tensor) for tensor in sample.tensors]
        self._roles = (*sample.traits.roles[: sample.placed_count], *["fixed"] * len(sample.state))
        self._has_index = not {"index", "unchecked"}.isdisjoint(self._roles)

    @functools.cached_property
    def _integer_range(self) -> int:
        """Of the sample's data and of its results, as small bytes are near overflow after `+ 200`."""
        data = [x for x, role in zip(self._own, self._roles, strict=True) if role == "data"]
        if not any(values.dtype.kind in "iu" for values in data):
            return 0
        return _range_in_use([*data, *map(to_array, self._sample.run(self._sample.tensors))])

    @functools.cached_property
    def _own_data(self) -> Data:
        return [(array, grid_of(array)) for array in self._own]

    @functools.cached_property
    def beyond_own_values(self) -> list[Trial]:
        """Trials for what the sample's values could hide. Those may have one sign, as zeros and
        ones do, be equal in two inputs, or never name an index twice."""
        data = [x.real for x, role in zip(self._own, self._roles, strict=True) if role == "data"]
        bland = any((x >= 0).all() or (x <= 0).all() for x in data) or any(
            np.array_equal(a, b) for a, b in itertools.combinations(data, 2)
        )
        if self._has_index:
            return [REPEATED_INDICES]
        return [FRESH] if bland else []

    def landmarks(self, trial: Trial) -> tuple[float, ...]:
        """The values that the trial is about, which pieces should take too."""
        if trial.special in ("inf", "-inf"):
            return (float(trial.special),)
        return self._sample.traits.scalars if trial.aims_at_arguments else ()

    def bounds(self, i: int) -> tuple[int, int] | None:
        """Where the pieces of an index must stay."""
        if self._roles[i] in ("data", "sorted") or i >= self._sample.placed_count:
            return None
        pool = self._index_pools[i]
        return min(0, int(pool.min())), int(pool.max())

    @functools.cached_property
    def _index_pools(self) -> dict[int, Array]:
        """The values that each index may take."""
        pools = {}
        for i, role in enumerate(self._roles[: self._sample.placed_count]):
            if role not in ("data", "sorted"):
                size = (
                    self._size_indexed_by(i)
                    if role == "index"
                    else int(self._own[i].max(initial=0)) + 1
                )
                pools[i] = np.union1d(np.arange(min(size, 4096)), self._own[i])
        return pools

    def _size_indexed_by(self, i: int) -> int:
        """The size of what an index points into, found by asking the op, which checks it."""
        tensors = list(self._sample.tensors)
        known = int(self._own[i].max(initial=0)) + 1
        shapes = [t.shape for t in tensors] + [meta.shape for meta in self._sample.traits.outputs]
        sizes = {n for shape in shapes for n in (*shape, math.prod(shape)) if n > known}
        for size in sorted(sizes, reverse=True):
            tensors[i] = torch.full_like(tensors[i], size - 1)
            if not isinstance(attempt(self._sample.run, tensors), Refused):
                return size
        return known

    def candidates(self, trial: Trial, rng: Rng) -> Iterator[Data]:
        """The trial's data, then ever tamer versions of it, until the op accepts one."""
        if trial.special == "own":
            yield self._own_data
            return
        traits = self._sample.traits
        if trial.special in NON_FINITE and not (traits.takes_non_finite and traits.eps):
            return
        if trial.zeroed == "first" and len(self._own) == 1:
            return
        if trial.aims_at_arguments and not (traits.scalars or traits.ignored_indices):
            return
        if trial.special == "indices" and not self._has_index:
            return
        if trial.special == "limits" and not self._integer_range:
            return
        fresh = [self._new_values(i, trial, rng) for i in range(len(self._own))]
        yield fresh
        if trial.special in NON_FINITE:
            return
        free = [i for i, role in enumerate(self._roles) if role == "data"]
        for tame in (_made_positive, _below_one, _positive_definite):
            yield [tame(*item) if i in free else item for i, item in enumerate(fresh)]
        own = self._own_data
        for changed in (free, *([i] for i in np.roll(free, -int(rng.random() * len(free))))):
            yield [fresh[i] if i in changed else item for i, item in enumerate(own)]
        yield own

    def _new_values(self, i: int, trial: Trial, rng: Rng) -> tuple[Array, float]:
        """The trial's values for input `i`, and the step of which they are multiples."""
        own, role, dtype = self._own[i], self._roles[i], self._sample.tensors[i].dtype
        is_fixed = role == "fixed" or (role == "sorted" and "fixed" in self._roles)
        if i in trial.kept or is_fixed or not own.size:
            return own, grid_of(own)
        if role in ("index", "unchecked"):
            return self._index(i, trial, rng).astype(own.dtype), 1
        steps = trial.steps(rng, own.shape)
        if trial.zeroed == ("others" if i else "first"):
            steps = steps * 0
        grid = trial.grid * (trial.first_scale if i == 0 else 1)
        if own.dtype == bool:
            return np.asarray(steps > 0), 1
        values: Array
        if trial.special == "limits" and own.dtype.kind in "iu":
            # A wider input goes past that range, where a cast to the narrower dtype wraps.
            limits, reach = np.iinfo(own.dtype), 2 * (self._integer_range + 1)
            low = max(limits.min, -reach)
            high = min(limits.max, reach)
            values = np.asarray(rng.integers(low, high, own.shape, endpoint=True))
            grid = 2 ** ((high - low).bit_length() - 4)
        elif own.dtype.kind in "fc":
            grid = min(grid, _largest_grid(dtype))
            values = steps * grid
            if own.dtype.kind == "c":
                values = values + 1j * grid * trial.steps(rng, own.shape)
        else:
            # Elsewhere integers stay small, as the sample's own do not come near overflow.
            grid = min(grid, {1: 0.25, 2: 1}.get(own.itemsize, 32))
            values = np.sign(steps) * np.ceil(np.abs(steps) * max(grid, 0.25))
            values, grid = np.abs(values) if own.dtype.kind == "u" else values, 1
        values = np.asarray(values)
        if trial.special in ("half", "largest", "smallest", "commonest"):
            values = _with_own_values(trial.special, rng, values, own)
        elif trial.special:
            values = self._with_special_values(trial, rng, values, dtype)
        if role == "sorted" and own.ndim:
            values = np.sort(values, -1)
        return values.astype(own.dtype, copy=False), grid

    def _index(self, i: int, trial: Trial, rng: Rng) -> Array:
        shape, ignored = self._own[i].shape, self._sample.traits.ignored_indices
        pool = self._index_pools[i]
        if ignored and len(pool) > 1:  # a trial whose only index is ignored would test nothing
            pool = pool[pool != ignored[0]]
        picked = _pick(rng, pool[-2:] if trial.special == "indices" else pool, shape)
        if not ignored or not trial.aims_at_arguments:
            return picked
        # Just one, which no split can share out evenly, or else a good many.
        share = 0.3 if trial.special == "near" else 0
        return np.where(at_least_one(rng, shape, share), ignored[0], picked)

    def _with_special_values(
        self, trial: Trial, rng: Rng, values: Array, dtype: torch.dtype
    ) -> Array:
        """The values, with NaN, inf or the call's own arguments put in where the trial asks."""
        inexact = dtype.is_floating_point or dtype.is_complex
        if trial.special in NON_FINITE and dtype.is_floating_point:
            dice = np.asarray(rng.random(values.shape))
            return np.where(dice <= (trial.share or dice.min()), float(trial.special), values)
        if trial.special == "outlier" and dtype.is_floating_point:
            huge = min(2.0**20, 2**10 * _largest_grid(dtype))
            return np.where(at_least_one(rng, values.shape, 0), huge, values)
        scalars = self._sample.traits.scalars
        if trial.aims_at_arguments and scalars:
            near = _pick(rng, np.array(scalars), values.shape)
            if trial.special == "beside":
                near = near + values * (1 + np.abs(near) / 64)  # far enough to outlast rounding
            if trial.special == "near":
                moved = near * _pick(rng, np.array([1, 1, 1, -1, 0.5, 2]), values.shape) + values
                near = np.where(rng.random(values.shape) < 0.25, near, moved)
            info = torch.finfo(dtype) if inexact else torch.iinfo(dtype)
            near = np.clip(near, max(info.min / 16, -1e30), min(info.max / 16, 1e30))
            return to_array(to_tensor(near, torch.empty(0, dtype=dtype)))
        return values


def _made_positive(values: Array, grid: float) -> tuple[Array, float]:
    if values.dtype == bool:
        return values, grid
    return np.asarray(np.where(values == 0, grid, np.abs(values.real)), values.dtype), grid


def _below_one(values: Array, grid: float) -> tuple[Array, float]:
    if values.dtype.kind not in "fc":
        return np.asarray(values % 2, values.dtype), grid
    steps = np.abs(np.round(values.real / grid)) % (REACH - 1) + 1
    return np.asarray(steps / REACH, values.dtype), 1 / REACH


def _positive_definite(values: Array, grid: float) -> tuple[Array, float]:
    """Square matrices become Hermitian with a dominant diagonal, so positive definite."""
    if values.dtype.kind not in "fc" or values.ndim < 2 or values.shape[-1] != values.shape[-2]:
        return values, grid
    lower = np.tril(values, -1)
    mirrored = lower + np.conj(np.swapaxes(lower, -1, -2))
    diagonal = np.ceil(np.abs(mirrored).sum(-1) / grid) * grid + REACH * grid
    return mirrored + diagonal[..., None] * np.eye(values.shape[-1]), grid
