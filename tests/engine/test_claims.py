"""What DTensor claims, on each path that it can take."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor._op_schema import OutputSharding
from torch.distributed.tensor.experimental import register_sharding

import dtensor_explore as dx

from ..helpers import labelled, row, rules, values

aten = torch.ops.aten


X = values(6, 4)


def test_an_op_with_a_composite_and_a_real_kernel_takes_a_rule():
    with dx.try_rule(aten.silu_backward.default, ["S(0), S(0) -> P(sum)"]):
        found = dx.explore(aten.silu_backward.default, X, X + 1, inputs="S(0), S(0)")
    assert rules(found, "incorrect") == {"S(0), S(0) -> P(sum)"}


def test_source_target_and_result():
    found = row(dx.explore(torch.abs, values(4, 6)), "P(sum) -> R")
    assert (found.target, found.result, found.claimed) == ("R", "R", False)
    summed = dx.explore(torch.sum, values(4, 6))
    assert row(summed, "P(avg) -> P(avg)").verdict == "missing"
    assert row(summed, "R -> P(max)").verdict == "implied"


def test_every_path(registries):
    x = values(4, 6)
    calls = {
        "single_dim": (torch.add, x, 1),
        "op_strategy": (aten.view, x, [24]),
        "decomposition": (F.mse_loss, x, x),
        "handler": (torch.argmax, x),
        "composite": (lambda x: x.exp().sum(), x),
        "none": (labelled, x, "a"),
    }
    for path, call in calls.items():
        assert set(dx.explore(*call, max_sources=2)["path"]) == {path}
    op = torch.ops.dx_tests.labelled.default
    registries["op_to_rules"][op] = lambda schema: OutputSharding(schema.args_schema[0])
    found = dx.explore(labelled, x, "a")
    assert set(found["path"]) == {"prop_rule"}
    assert row(found, "S(0) -> S(0)").verdict == "correct"
    assert row(found, "P(sum) -> P(sum)").verdict == "incorrect"


@pytest.mark.parametrize(
    "name", ["channel_shuffle", "mse_loss", "softmax", "cat", "gather", "fft.rfft"]
)
def test_claims_are_what_the_dispatcher_does(name):
    asked, run = (
        dx.explore(name, max_samples=2, max_sources=30, dispatch=d) for d in (False, True)
    )
    shown = ["rule", "target", "result", "claimed"]
    pd.testing.assert_frame_equal(asked[shown], run[shown])


def test_a_rule_that_raises_hides_nothing(registries):
    op = torch.ops.dx_tests.labelled.default

    @register_sharding(op)
    def picky(x, label):
        if label == "always" or x.placements[0].is_shard(1):
            raise ValueError("not this one")
        return [([Replicate()], [Replicate()]), ([Shard(0)], [Shard(0)])]

    found = dx.explore(labelled, values(4, 6), "a")
    assert row(found, "S(0) -> S(0)").verdict == "correct"
    assert "ValueError: not this one" in row(found, "S(1) -> S(1)").reason
    with pytest.warns(UserWarning, match="every source.*not this one"):
        dx.explore(labelled, values(4, 6), "always")


def test_an_error_of_a_rule_that_no_row_meets_is_told(registries):
    @register_sharding(torch.ops.dx_tests.labelled.default)
    def wants_shards(x, label):
        if x.placements[0].is_replicate():
            raise ValueError("shards only")
        return [([Shard(0)], [Shard(0)])]

    with pytest.warns(UserWarning, match="not checked.*ValueError: shards only"):
        found = dx.explore(labelled, values(4, 6), "a", inputs="S(0)")
    assert row(found, "S(0) -> S(0)").verdict == "correct"
