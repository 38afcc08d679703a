"""Whatever a call returns or sends is compared, at any scale."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel

import dtensor_explore as dx

from ..helpers import A, on_uneven_shards, row, run, valid_rules, values


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_large_or_small_scale_hides_no_error(dtype):
    def beside_a_large_value(a, b):
        return torch.stack([F.mse_loss(a, b), a.abs().sum() * 1e14])

    assert on_uneven_shards(beside_a_large_value, dtype=dtype).dispatch == "wrong"
    assert on_uneven_shards(F.mse_loss, 1e-10, dtype).dispatch == "wrong"


@pytest.fixture(scope="module")
def table():
    return pd.concat([dx.explore(F.softplus, A), dx.explore(torch.rand_like, A)])


def test_a_difference_of_one_step_refutes_a_rule_of_an_op_that_takes_such_steps():
    table = dx.explore(torch.nextafter, values(5, 1), A, inputs="R, P(max)", dispatch=False)
    assert valid_rules(table) == {"R, P(max) -> P(max)"}


@dataclasses.dataclass
class Result:
    loss: object


@pytest.mark.parametrize(
    "wrap", [Result, lambda loss: {"losses": [None, loss]}, lambda loss: loss.item()]
)
def test_whatever_comes_back_is_compared(wrap):
    assert on_uneven_shards(lambda a, b: (a + b, wrap(F.mse_loss(a, b)))).dispatch == "wrong"


def test_what_cannot_be_compared_is_named():
    with pytest.warns(UserWarning, match="ndarray, which is not compared"):
        on_uneven_shards(lambda a, b: (a + b, np.array(F.mse_loss(a, b).item())))


def test_a_foreach_op_claims_only_what_it_takes_as_it_is():
    table = dx.explore(torch._foreach_exp, [A], dispatch=False)
    assert row(table, "S(0) -> S(0)").claimed
    assert not table.loc[table["source"] == "P(sum)", "claimed"].any()


X = values(6, 4)


@pytest.mark.parametrize(
    ("collective", "outcome"),
    [
        (lambda t, group: dist.broadcast(t, 0, group=group), "ok"),
        (lambda t, group: dist.broadcast(t, 1 - group.rank(), group=group), "diverges"),
        (lambda t, group: group.rank() or dist.send(t, 1, group=group), "diverges"),
    ],
)
def test_collectives_must_match(collective, outcome):
    def function(x):
        if isinstance(x, DTensor):
            collective(x.to_local().clone(), x.device_mesh.get_group())
        return -x

    assert run(function, X, inputs="S(0)").dispatch == outcome


def test_anomaly_mode_hides_no_wrong_gradient():
    with torch.autograd.set_detect_anomaly(True, check_nan=True):
        found = run(F.mse_loss, X, values(6, 4, seed=1), inputs="S(1), S(1)", backward=True)
    assert "gradient of input 0 is wrong" in found.reason


def test_a_rule_counts_the_samples_that_refute_it():
    table = dx.explore(torch.sort, samples=[(values(1),), (A,)], dispatch=False).dx.rules(False)
    found = row(table, "P(sum) -> P(sum), R")
    assert (found.holds, found.samples) == (1, 2)


def test_a_masked_result_is_gathered_as_a_user_would():
    index, weight = torch.tensor([0, 5, 3, 1]), torch.arange(12.0).reshape(6, 2)
    table = dx.explore(
        torch.nn.functional.embedding, index, weight, mesh=(2, 2), inputs="RS(0), S(0)R"
    )
    assert set(table["dispatch"]) == {"wrong"}


def test_the_compiler_sees_dtensors():
    seen = []

    def backend(graph, inputs):
        seen.extend(type(each).__name__ for each in inputs)
        return graph.forward

    table = dx.explore(
        torch.compile(lambda x: x.sin() + 1, backend=backend), values(4), inputs="S(0)"
    )
    assert set(table["dispatch"]) == {"ok"}
    assert set(seen) == {"DTensor"}


def test_a_reference_is_matched_by_key():
    def plain(x):
        return {"low": x - 1, "high": x + 1}

    def other_order(x):
        return {"high": x + 1, "low": x - 1}

    def swapped(x):
        return {"high": x - 1, "low": x + 1}

    assert run(other_order, X, reference=plain, inputs="S(0)")["dispatch"] == "ok"
    assert run(swapped, X, reference=plain, inputs="S(0)")["dispatch"] == "wrong"


def test_a_case_remembers_loss_parallel(tmp_path):
    with loss_parallel():
        table = dx.explore(F.cross_entropy, X, torch.arange(6) % 4, inputs="S(1), R", backward=True)
    table.dx.save(tmp_path / "loss.parquet")
    found = dx.load(tmp_path / "loss.parquet").query("output == result").iloc[0]
    steps = found["case"].steps()
    assert found["dispatch"] == "ok" and not steps["first_wrong"].any()
    assert "all_gather" not in " ".join(steps["collectives"])
    assert steps["reason"].str.contains("loss_parallel").sum() == 2
