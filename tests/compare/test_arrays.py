"""The one comparison: planted errors never agree, and honest rounding never differs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dtensor_explore.compare.arrays import Expected, compare_arrays
from dtensor_explore.compare.noise import NoiseMeter
from dtensor_explore.compare.pieces import compare_pieces, screen_rows
from dtensor_explore.placements.notation import parse_layout
from dtensor_explore.placements.pieces import to_array

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64]


def randn(*shape, dtype=torch.float32, seed=0):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, dtype=wide, generator=torch.Generator().manual_seed(seed)).to(dtype)


def expected_of(function, *args):
    want = function(*args)
    return Expected(want, NoiseMeter(lambda: {0: function(*args)}, {0: want}))


def masked(x):
    upper = torch.ones_like(x, dtype=torch.bool).triu(-1)
    return (x * 0.3).masked_fill(upper, torch.finfo(x.dtype).min)


FUNCTIONS = {
    "copy": torch.clone,
    "pointwise": lambda x: x.tanh() * 0.7,
    "sum": lambda x: x.sum(1),
    "matmul": lambda x: x @ x.T,
    "chain": lambda x: (x - x.mean(0)) @ x.T / 3,
    "mask": lambda x: masked(x.real),
    "chaos": lambda x: (x * 3001).real.cos(),
}


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(sorted(FUNCTIONS)),
    dtype=st.sampled_from(FLOATS),
    steps=st.sampled_from([1, 10, 1000]),
    how=st.sampled_from(["scale", "one", "inf", "nan"]),
    seed=st.integers(0, 99),
)
def test_a_planted_error_never_agrees(name, dtype, steps, how, seed):
    expected = expected_of(FUNCTIONS[name], randn(8, 12, dtype=dtype, seed=seed))
    got, eps = expected.array.copy(), torch.finfo(dtype).eps
    ordinary = np.abs(got) < 1e4
    spot = np.flatnonzero(ordinary)[seed % ordinary.sum()]
    if how == "scale":
        got[ordinary] *= 1 + steps * (0.04 if eps > 1e-4 else eps**0.5 * 2)
    elif how == "one":
        got.flat[spot] += steps * 2 * eps**0.5 * np.abs(got[ordinary]).max()
    else:
        got.flat[spot] = float(how)
    found = compare_arrays(got, expected)
    assert not found.agrees
    if name != "chaos" and eps < 1e-4:
        assert found.differs


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bool])
def test_exact_dtypes_allow_no_error(dtype):
    expected = expected_of(lambda x: (x > 0).to(dtype), randn(6))
    got = expected.array.copy()
    got[2] = not got[2]
    assert compare_arrays(got, expected).differs


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("seed", range(4))
def test_a_product_summed_in_another_order_agrees(dtype, seed):
    a, b = randn(16, 64, dtype=dtype, seed=seed), randn(64, 24, dtype=dtype, seed=seed + 9)
    pieces = [to_array(x @ y) for x, y in zip(a.chunk(4, 1), b.chunk(4), strict=True)]
    assert compare_pieces(pieces, parse_layout("P(sum)"), (4,), expected_of(torch.mm, a, b)).agrees


def test_an_ill_conditioned_result_is_undecided():
    hilbert = 1 / (torch.arange(7.0)[:, None] + torch.arange(7.0) + 1)
    got = to_array(torch.linalg.inv(hilbert.double()))
    assert compare_arrays(got, expected_of(torch.linalg.inv, hilbert)).is_undecided


def test_each_result_has_the_tolerance_of_its_own_dtypes():
    x, y = randn(8), randn(8, dtype=torch.bfloat16)

    def run():
        return {"fine": x * 0.3, "coarse": (y * 0.3).float() * x}

    results = run()
    meter = NoiseMeter(run, results)
    answers = {
        key: compare_arrays(to_array(want) * 1.002, Expected(want, meter, key)).answer
        for key, want in results.items()
    }
    assert answers == {"fine": "differs", "coarse": "agrees"}


def test_masks_and_labels_held_as_floats_are_not_disturbed():
    x, mask = randn(4, 6), (randn(4, 6, seed=1) > 0).float()

    def attend(x, mask):
        positions = mask.cumsum(1).long()
        return F.softmax(x + (1 - mask) * -1e9, 1) * positions + (x == x.amax(1, keepdim=True))

    assert expected_of(attend, x, mask).noise().rms_change.max() < 1e-5


def test_nan_does_not_pass_for_an_infinity():
    expected = expected_of(lambda x: x / 0, torch.ones(3))
    assert compare_arrays(np.full(3, np.nan), expected).differs
    assert compare_arrays(np.full(3, np.nan), expected, of_partials=True).is_undecided


def test_replicas_that_differ_are_named():
    expected = expected_of(torch.neg, randn(4))
    pieces = [expected.array[:2], expected.array[:2], expected.array[2:], expected.array[2:] + 1]
    found = compare_pieces(pieces, parse_layout("S(0)R"), (2, 2), expected)
    assert (found.kind, found.pair) == ("replicas", (2, 3))


def test_the_screen_gives_an_exact_zero_no_more_room_than_its_neighbours():
    want = np.array([[0.0, 1e-6, 2e-6, 3e-6]] * 2)
    pieces = [want + 100, np.array([[1e-5, 0, 0, 0]] * 2) - 100]
    screened = screen_rows(pieces, parse_layout("P(sum)"), (2,), want, torch.float32, True)
    assert screened.may_differ.all() and not screened.agrees.any()
