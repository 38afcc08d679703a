import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo

import dtensor_explore as dx

from ..helpers import values

X = values(4, 6)


def outcomes(table):
    return dict(zip(table["source"], table["dispatch"], strict=True))


def test_random_ops_are_run():
    seen = outcomes(dx.explore(torch.Tensor.uniform_, X))
    assert (seen["R"], seen["S(0)"], seen["P(sum)"]) == ("ok", "skipped", "raises")


def test_shards_that_draw_the_same_numbers_are_a_fault():
    torch.library.define(
        "unusual::noisy", "(Tensor x) -> Tensor", tags=torch.Tag.nondeterministic_seeded
    )
    torch.library.impl("unusual::noisy", "CPU", lambda x: x + torch.rand_like(x))
    torch.library.register_fake("unusual::noisy", torch.empty_like)
    with dx.try_rule(torch.ops.unusual.noisy.default, ["S(0) -> S(0)"]):
        (fault,) = dx.explore(torch.ops.unusual.noisy.default, X).dx.faults().itertuples()
    assert (fault.kind, fault.rule) == ("same draws", "S(0) -> S(0)")
    assert "same random numbers" in fault.case.explain()
    with pytest.raises(AssertionError, match="the shards drew the same numbers"):
        exec(fault.case.repro(), {})


def test_replicas_of_a_random_op_that_differ_are_a_fault():
    faults = dx.explore(torch.Tensor.cauchy_, X).dx.faults()
    assert set(faults["kind"]) == {"same draws", "replicas"}
    with pytest.raises(AssertionError, match="the replicas differ"):
        exec(faults.set_index("kind")["case"]["replicas"].repro(), {})


def test_an_empty_input_is_tested_and_suggests_no_rule():
    table = dx.explore(torch.sum, torch.ones(0, 4), 0)
    assert table.dx.filter(rule="S(1) -> S(0)")["verdict"].item() == "correct"
    assert table.dx.filter(verdict=["missing", "incorrect"]).empty


def test_no_missing_rule_moves_the_tensor_that_is_written():
    missing = dx.explore(torch.Tensor.add_, X, X + 1).dx.filter(verdict="missing")
    assert all(map(str.startswith, missing["source"], missing["output"]))


def test_a_cache_key_without_a_keyword_tensor_is_found():
    torch.library.define("unusual::scaled", "(Tensor x, *, Tensor scale) -> Tensor")
    torch.library.impl("unusual::scaled", "CPU", lambda x, *, scale: x * scale.sum())
    torch.library.register_fake("unusual::scaled", lambda x, *, scale: torch.empty_like(x))
    op = torch.ops.unusual.scaled.default

    def moved(x, *, scale):
        if not scale.is_replicated():
            raise NotImplementedError("replicate scale")
        return [([Shard(0)], [Shard(0), Replicate()])]

    for keys, is_stale in ((None, True), (["scale"], False)):
        with dx.try_rule(op, moved, schema_info=RuntimeSchemaInfo(static_kwargkey=keys)):
            table = dx.explore(op, X, kwargs={"scale": X[0]}, inputs="S(0), S(0)")
        assert table["reason"].str.contains("leaves out the placement of `scale`").any() == is_stale


def test_a_call_without_any_element_gets_a_table():
    assert set(dx.explore(torch.nonzero, torch.ones(0, 2))["verdict"]) <= {"untested", "invalid"}
