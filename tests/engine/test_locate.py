"""A fault is put down to the first step that fails, and to none by default."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import dtensor_explore as dx

from ..helpers import A, noise, on_uneven_shards, run, values


def first_wrong(found):
    steps = found.case.steps()
    return list(steps.loc[steps["first_wrong"], "op"])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: F.mse_loss(a.tanh(), b).sqrt().neg(),
        lambda a, b: F.mse_loss(a, b) * 0 + F.huber_loss(a, b),
        lambda a, b: F.mse_loss(a, b).isfinite(),
    ],
)
def test_the_first_wrong_step_is_where_values_part_though_a_later_one_masks_it(function):
    assert first_wrong(on_uneven_shards(function)) == ["aten.mse_loss.default"]


def test_a_small_error_is_located():
    a, b = noise(2001), noise(2001, seed=1)
    found = run(lambda a, b: F.mse_loss(a, b).exp(), a, b, inputs="S(0), S(0)")
    assert first_wrong(found) == ["aten.mse_loss.default"]


X = values(6, 4)


def test_a_lost_write_is_not_blamed_on_a_read():
    def function(x):
        total, y = x[:3].sum(), x * 2
        y[1:4].neg_()
        return y + total

    assert first_wrong(run(function, X, inputs="S(0)")) == ["aten.neg_.default"]


def test_a_wrong_gradient_is_located_in_the_backward_pass():
    call = (lambda a, b: F.mse_loss(a.tanh(), b).sqrt(), X, X + 1)
    steps = run(*call, inputs="S(0), S(0)", backward=True).case.steps()
    first = steps[steps["first_wrong"]].iloc[0]
    assert (first.op, first.phase) == ("aten.mse_loss_backward.default", "backward")


def test_no_step_is_blamed_by_default():
    def function(x):
        return x.exp().sum(0) * (2 if isinstance(x, DTensor) else 1)

    found = run(function, X, inputs="S(0)")
    with pytest.warns(UserWarning, match="outside these steps"):
        assert (found.dispatch, first_wrong(found)) == ("wrong", [])


@pytest.fixture(scope="module")
def table():
    return pd.concat([dx.explore(F.softplus, A), dx.explore(torch.rand_like, A)])


def test_a_fill_of_uninitialised_replicas_is_checked():
    def filled(x):
        return torch.empty_like(x).fill_(3.0)

    table = dx.explore(filled, values(8, 8), inputs="RP(sum)", mesh=(2, 2))
    fault = table.dx.faults().iloc[0]
    assert fault.case.steps()["status"].tolist() == ["unchecked", "wrong"]
    assert "_tensor_ops.py" in fault.site
