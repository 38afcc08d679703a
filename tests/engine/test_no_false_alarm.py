"""`incorrect` means a real bug: rounding and awkward values raise no alarm."""

import math

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import dtensor_explore as dx

from ..helpers import A, noise, rules, run, values

X = values(6, 4)


QUIET = {
    "half mask": (
        torch.add,
        X.half(),
        torch.full((6, 4), torch.finfo(torch.half).min).triu(1).half(),
    ),
    "infinite mask": (lambda s, m: (s + m).softmax(-1), X, torch.full((6, 4), -math.inf).triu(1)),
    "float8": (torch.t, (X * 1e4).to(torch.float8_e5m2)),
    "subnormal": (torch.neg, X * 1e-42),
    "cancelling": (lambda x: (x * x).mean(0) - x.mean(0) ** 2, noise(6, 3) + 1000),
    "singular vectors": (lambda x: torch.linalg.svd(x @ x.T), noise(4, 2, dtype=torch.float64)),
}


@pytest.fixture(scope="module")
def table():
    return pd.concat([dx.explore(F.softplus, A), dx.explore(torch.rand_like, A)])


@pytest.mark.parametrize("name", QUIET)
def test_awkward_values_raise_no_alarm(name):
    table = dx.explore(*QUIET[name])
    assert not rules(table, "incorrect")
    assert "ok" in set(table["dispatch"])


def test_half_precision_on_eight_ranks_raises_no_alarm():
    table = dx.explore(torch.sum, (noise(16, 4) * 3000).half(), 0, mesh=8)
    assert set(table["dispatch"]) == {"ok"}
    assert "S(0) -> P(sum)" in rules(table, "correct")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_sign_of_a_rounding_error_is_no_fault(dtype):
    outcomes = set()
    for seed in range(6):
        x = noise(6, 4, seed=seed).to(dtype)
        outcomes.add(run(lambda x: (x - x.mean(0)).sum(0).sign(), x, inputs="S(0)").dispatch)
    assert outcomes - {"ok"} == {"skipped"}  # a run is ok only where the signs happen to match


def test_a_users_mistake_is_not_put_down_to_rounding():
    def mean(x):
        return x.sum(0) / len(x.to_local() if isinstance(x, DTensor) else x)

    assert run(mean, noise(6, 4, dtype=torch.float64), inputs="S(0)").dispatch == "wrong"


def test_each_rank_has_its_own_gradients_of_a_closed_over_module():
    layer = torch.nn.Linear(4, 2)

    def weight_gradient(x):
        layer(x).square().sum().backward()
        return x * 2

    assert run(weight_gradient, X, inputs="R").dispatch == "ok"
    assert layer.weight.grad is None


def test_a_division_of_integers_may_round():
    x, y = (
        torch.arange(-25, 25).reshape(10, 1, 5) % 19 - 9,
        torch.arange(50).reshape(1, 10, 5) % 9 + 1,
    )
    table = dx.explore(torch.div, x, y, mesh=3, inputs="P(sum), R")
    assert set(table["dispatch"]) == {"ok"}
    assert table.dx.filter(output="P(sum)")["valid"].item()


@pytest.mark.parametrize("source", ["_NormP(2)P(sum)", "P(max)_NormP(2)", "_NormP(2)_NormP(1)"])
def test_a_norm_beside_another_partial_raises_no_alarm(source):
    table = dx.explore(torch.clone, values(4).abs(), mesh=(2, 2), inputs=source)
    assert table.dx.faults().empty
    assert table.loc[table["output"] == source, "valid"].tolist() == [True]


def test_pieces_of_the_largest_integers_do_not_overflow():
    table = dx.explore(lambda a: a.float(), torch.tensor([2**63 - 1] * 8), inputs="P(sum)")
    assert set(table["dispatch"]) == {"ok"}


def test_floats_made_from_integers_may_round():
    def slopes(x, first, last):
        return torch.gradient(x, spacing=(first, last), dim=(0, -1))

    x = torch.tensor(
        [
            [[-20, -20, -20], [-5, 15, 15], [-20, 17, -20]],
            [[-5, -10, -5], [-5, -20, -20], [-4, 1, -12]],
            [[11, -20, -1], [20, -11, 20], [10, -20, 18]],
        ]
    )
    spacing = torch.tensor([4, 6, 11]), torch.tensor([12, 6, 18])
    table = dx.explore(slopes, x, *spacing, inputs="P(sum), R, R", mesh=3)
    assert set(table["dispatch"]) == {"ok"} and "incorrect" not in set(table["verdict"])


def test_a_kernel_that_misreads_strides_is_not_dtensors_fault():
    def into(x, out):
        return torch.ops.aten._log_softmax.out(x, 1, False, out=out)

    for dtype in (torch.float32, torch.float64):
        x = values(5, 5).to(dtype)
        table = dx.explore(into, x, x.T.clone(), inputs="S(0), S(0)")
        assert table.dx.faults().empty


def test_floats_made_from_integers_may_cancel_to_zero():
    x = torch.full((16,), 7)
    table = dx.explore(lambda x: (x / 3)[:8] - (x / 3)[8:], x, inputs="P(sum)", mesh=3)
    assert table.dx.faults().empty and set(table["dispatch"]) == {"ok"}


def test_a_call_that_writes_only_on_some_shapes_spoils_no_later_run():
    def total(x):
        if len(x) == 1:
            x.zero_()
        return x.sum()

    table = dx.explore(total, values(2) + 3, inputs="S(0)")
    assert set(table["dispatch"]) == {"ok"}
