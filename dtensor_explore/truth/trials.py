"""The named trials: what data each one makes, and how it divides partials."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..placements.partials import REACH, Style
from ..placements.pieces import Array, Shape

_MIXED = Style()
_ZERO_LOSERS = Style(zero_losers=True)

Rng = np.random.Generator
Steps = Callable[[Rng, Shape], Array]  # data in units of the trial's grid


def _between(low: int, high: int) -> Steps:
    return lambda rng, shape: np.floor(rng.random(shape) * (high + 1 - low) + low)


_positive = _between(1, REACH)
_negative = _between(-REACH, -1)


def _signed(rng: Rng, shape: Shape) -> Array:
    steps = _between(-REACH, REACH - 1)(rng, shape)
    return steps + (steps >= 0)


def _whole(rng: Rng, shape: Shape) -> Array:
    """Multiples of four steps, which halve and quarter on the grid."""
    steps = _between(-REACH // 4, REACH // 4 - 1)(rng, shape)
    return (steps + (steps >= 0)) * 4


def _mostly_zero(rng: Rng, shape: Shape) -> Array:
    return np.asarray(_signed(rng, shape) * (rng.random(shape) < 0.5))


def _spot(rng: Rng, shape: Shape) -> Array:
    noise = np.asarray(rng.random(shape))
    return np.asarray(noise == noise.max())


def _large_but_one(rng: Rng, shape: Shape) -> Array:
    """One zero, and the rest too far from zero for a piece one step away to reach it."""
    return np.asarray(_between(4, REACH)(rng, shape) * ~_spot(rng, shape))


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
    style: Style = _MIXED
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
NAIVE = Trial("equal split", _whole, style=Style("equal", "all"))
OWN_VALUES = Trial("sample values", special="own")
SOLVER = Trial("solver")  # it only names the data that a solver has found
FRESH = Trial("changing ownership")
REPEATED_INDICES = Trial("repeated indices", special="indices")
_NAMED = (
    NAIVE,
    Trial("unequal split", _whole, style=Style("unequal", "first")),
    Trial("mixed signs", style=Style(owner="last")),
    FRESH,
    Trial("negated data", lambda rng, shape: -_signed(rng, shape), data_of=FRESH.name),
    Trial("all positive", _positive),
    Trial("all negative", _negative),
    Trial("ties", _between(-1, 2), 1, Style(spread=1 / 16)),
    Trial("zeros", _mostly_zero, style=_ZERO_LOSERS),
    Trial("all zero", _between(0, 0)),
    Trial("zero first input", zeroed="first", style=_ZERO_LOSERS),
    Trial("zero pieces", _between(0, 0), style=Style("equal", "all")),
    Trial("one positive", lambda rng, shape: _positive(rng, shape) * _spot(rng, shape)),
    Trial("one negative", lambda rng, shape: -_positive(rng, shape) * _spot(rng, shape)),
    Trial("one zero", lambda rng, shape: _positive(rng, shape) * ~_spot(rng, shape)),
    Trial("one zero, in no other piece", _large_but_one, style=Style(spread=1 / REACH)),
    Trial("ramp", _ramp),
    REPEATED_INDICES,
    Trial("mostly ones", _mostly_one, style=Style(spread=1 / 16)),
    Trial("rounding edges", _between(-7, 7), 0.5, Style(spread=1 / 8)),
    Trial("below one", _between(1, REACH - 1), 1 / REACH, Style(spread=1 / 4)),
    Trial("tiny values", grid=2.0**-13),
    Trial("large values", grid=4),
    Trial("huge values", grid=512),
    Trial("large first input", grid=1 / 16, first_scale=128),
    Trial("small first input", grid=2, first_scale=1 / 128),
    Trial("far apart", style=Style(spread=64)),
    Trial("at the arguments", special="arguments", style=Style(spread=1 / 8)),
    Trial("near the arguments", special="near"),
    Trial("integer limits", special="limits"),
    *(Trial(f"one {name}", special=name) for name in NON_FINITE),
    *(Trial(f"some {name}", special=name, share=0.2) for name in NON_FINITE),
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
        Trial(f"{side} the arguments", steps, style=Style(landmark_losers=True), special="beside")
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
    Trial(f"small integers {i}", _between(-reach, reach), 1, Style(spread=(reach + 1) / REACH))
    for i, reach in enumerate((1, 2, 2, 3, 3, 4, 9))
]


@functools.cache
def in_float32(trial: Trial) -> Trial:
    """The trial for a float32 copy of the call. A rule that is false there is false in half
    precision too, where rounding would hide it."""
    name, data_of = f"{trial.name}, in float32", trial.data_of or trial.name
    return replace(trial, name=name, data_of=data_of, in_float32=True)


@functools.cache
def keeping(trial: Trial, kept: tuple[int, ...]) -> Trial:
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
    return keeping(_PLAIN[plain], tuple(map(int, kept.split(" and ")))) if kept else _PLAIN[plain]
