"""`explore` from its arguments to its table."""

import pickle
import random
import time

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import dtensor_explore as dx

from .helpers import row, rules, values

X = values(6, 4)


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ((torch.neg, X), {"mesh": (2,) * 7}, "7 dims, past the limit"),
        ((torch.kron, torch.ones(64, 64), torch.ones(64, 64)), {}, "16,777,216"),
        ((torch.neg, X), {"vary": 10**6}, "from 0 to 10,000"),
    ],
)
def test_a_call_past_a_limit_is_refused_at_once(call, options, message):
    start = time.process_time()
    with pytest.raises(dx.ExploreError, match=message):
        dx.explore(*call, **options)
    assert time.process_time() - start < 5


COLUMNS = (
    "op sample_id shapes args source output rule valid refuted_by claimed path target result "
    "dispatch strides verdict reason case mesh site collectives comm_bytes gradients inferred "
    "made_by proved"
)


def test_the_table_has_the_documented_columns():
    found = dx.explore(torch.sum, values(4, 6), 0)
    assert isinstance(found, pd.DataFrame)
    assert list(found.columns) == COLUMNS.split()
    assert found.index.equals(pd.RangeIndex(42))
    assert found["valid"].dtype == found["claimed"].dtype == "boolean"
    first = found.iloc[0]
    assert (first.op, first.shapes, first.args) == ("aten.sum.dim_IntList", "f32[4,6]", "dim=[0]")


aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "overload"),
    [
        *((op, "aten.add.Tensor") for op in ("add", "aten.add", "aten.add.Tensor", "torch.add")),
        *((op, "aten.add.Tensor") for op in (torch.add, aten.add, aten.add.Tensor, "aten::add")),
        *((op, "aten.relu.default") for op in ("relu", "F.relu", F.relu, torch.relu)),
        ("add_", "aten.add_.Tensor"),
        (torch.linalg.vector_norm, "aten.linalg_vector_norm.default"),
        (aten._softmax.default, "aten._softmax.default"),
    ],
)
def test_ops_are_found_by_any_name(op, overload):
    assert set(dx.explore(op, max_samples=1, dispatch=False, max_sources=2)["op"]) == {overload}


@pytest.mark.slow
def test_all_variants_are_sampled():
    assert {"aten.div.Tensor", "aten.div.Tensor_mode"} == set(
        dx.explore("div", max_sources=1)["op"]
    )


@pytest.mark.parametrize(
    ("name", "hint"),
    [("sofmax", "softmax"), ("aten.add.Tensr", "aten.add.Tensor"), ("pool", "pool1d")],
)
def test_an_unknown_name_gets_near_matches(name, hint):
    with pytest.raises(dx.ExploreError, match=hint):
        dx.explore(name)


def test_tensors_in_lists_and_keywords():
    x = values(4, 6)
    joined = dx.explore(torch.cat, [x, x], kwargs={"dim": 1}, dispatch=False)
    assert row(joined, "S(0), S(0) -> S(0)").verdict == "correct"
    swapped = dx.explore(torch.mm, kwargs={"mat2": values(6, 2), "input": x}, inputs="R, S(0)")
    assert rules(swapped, "correct") == {"R, S(0) -> S(0)"}


def test_non_tensor_arguments_reach_the_rule():
    flipped = dx.explore(torch.flip, values(4, 6), [0], dispatch=False)
    assert row(flipped, "S(1) -> S(1)").claimed
    assert not row(flipped, "S(0) -> S(0)").claimed
    assert row(dx.explore(torch.roll, values(4, 6), 1, 1), "S(0) -> S(0)").verdict == "correct"


def test_each_output_has_its_own_placement():
    assert row(dx.explore(torch.sort, values(4, 6)), "S(0) -> S(0), S(0)").verdict == "correct"
    mixed = dx.explore(torch.aminmax, values(4, 6), dispatch=False)
    assert row(mixed, "S(0) -> P(min), P(max)").valid
    assert "S(0) -> P(max), P(min)" not in set(mixed["rule"])
    many = dx.explore(torch.unbind, values(12, 2), inputs="R", dispatch=False)
    assert len(many) < 20
    assert "more valid mixes" in many.iloc[0].reason


@pytest.mark.parametrize(
    ("call", "why"),
    [
        ((F.dropout, values(4)), "random"),
        ((F.rrelu, torch.ones(4), 0.1, 0.3, True), "random"),
        ((lambda x: x * random.random(), values(4)), "random"),
        ((torch.rand_like, values(4)), "random"),
        ((torch.empty_like, values(4)), "uninitialised"),
        ((torch.abs, torch.zeros(0, 3)), "empty"),
        ((torch.equal, values(4), values(4)), "not a tensor"),
        (("arange",), "no tensor"),
    ],
)
def test_what_cannot_be_tested_says_why(call, why):
    found = dx.explore(*call)
    assert set(found["verdict"]) == {"untested"}
    assert found["valid"].isna().all()
    assert found["reason"].str.contains(why).all()
    assert why in found.dx.summary()
    assert why in found.iloc[0].case.explain()


@pytest.mark.parametrize("op", [lambda x: x * x.tolist()[0], lambda x: x * x.numpy().sum()])
def test_a_value_read_from_the_tensor_is_no_constant(op):
    found = row(dx.explore(op, values(4)), "S(0) -> S(0)")
    assert (found.path, found.valid) == ("composite", False)


def test_out_adds_no_rules_and_prints_nothing(capfd):
    found = dx.explore(torch.exp, values(4), kwargs={"out": torch.empty(4)})
    assert row(found, "S(0), S(0) -> S(0)").verdict == "correct"
    assert row(found, "S(0), R -> S(0)").verdict == "implied"
    assert "resize" not in capfd.readouterr().err.lower()


def test_a_result_that_is_a_closed_over_tensor():
    total = torch.ones(4)
    found = dx.explore(lambda x: total.add_(x), values(4))
    assert row(found, "P(avg) -> P(avg)").valid
    assert not row(found, "P(avg) -> R").valid
    assert total.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("inputs", "sources"),
    [
        ("S(0), R", {"S(0), R"}),
        ([Shard(-1), Replicate()], {"S(1), R"}),
        (["S(0), R", "R, P"], {"S(0), R", "R, P(sum)"}),
        (
            ["S0", "*"],
            {f"S(0), {p}" for p in ["R", "S(0)", "P(sum)", "P(avg)", "P(min)", "P(max)"]},
        ),
    ],
)
def test_inputs_narrow_the_sources(inputs, sources):
    assert set(dx.explore(torch.mul, values(4, 6), values(6), inputs=inputs)["source"]) == sources


def test_inputs_that_suit_only_some_samples():
    found = dx.explore("squeeze", inputs="S(2)")
    assert rules(found, "correct")
    assert found.loc[found["verdict"] == "untested", "reason"].str.contains("out of range").any()


def test_several_samples_of_your_own():
    found = dx.explore(torch.cumsum, samples=[(values(4, 6), 0), (values(4, 6), 1)], inputs="S(0)")
    assert found[found["rule"] == "S(0) -> S(0)"]["valid"].tolist() == [False, True]


def test_tables_repeat_and_survive_pickling():
    first, second = (dx.explore(lambda x: x[:, 1:].abs() * 2, values(4, 3)) for _ in range(2))
    pd.testing.assert_frame_equal(first, second)
    back = pickle.loads(pickle.dumps(first))
    pd.testing.assert_frame_equal(first, back)
    assert torch.equal(back.iloc[0].case.expected, values(4, 3)[:, 1:].abs() * 2)


X = values(4, 6)


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        ((3,), {}, "name or a callable"),
        ((lambda x: x,), {}, "no samples"),
        (("add",), {"mesh": 0}, "mesh"),
        (("add",), {"mesh": (2, "a")}, "mesh"),
        (("add",), {"dtype": "float33"}, "dtype"),
        (("bitwise_and",), {"dtype": torch.float32}, "int64"),
        (("add",), {"device": "toaster"}, "device"),
        (("add",), {"max_samples": 0}, "max_samples"),
        (("add",), {"seed": "x"}, "seed"),
        (("add",), {"backward": True, "dispatch": False}, "backward"),
        ((torch.mm, X, X), {}, "rejects the arguments.*cannot be multiplied"),
        ((torch.abs, X), {"inputs": "S(2)"}, "out of range"),
        ((torch.add, X, X), {"inputs": "S(0)"}, "2 tensor"),
        ((torch.abs, X), {"inputs": "S(0)", "mesh": (2, 2)}, "one per mesh dim"),
        ((torch.abs, X), {"samples": [(X,)]}, "not both"),
        ((torch.sum, X), {"dim": 0}, "kwargs={'dim'"),
        ((torch.nn.LazyLinear(2), X), {}, "call it once"),
        ((torch.abs, X.to_sparse()), {}, "sparse"),
        ((torch.abs, torch.empty(2**20, 2**20, device="meta")), {}, "size limit"),
    ],
)
def test_bad_input_names_the_cause(args, options, cause):
    with pytest.raises(dx.ExploreError, match=cause):
        dx.explore(*args, **options)


@pytest.mark.parametrize("op", [torch.add, torch.mm])
def test_inferred_runs_say_so_and_match_the_real_ones(op):
    usual, every = (dx.explore(op, values(4, 4), values(4, 4), dispatch=d) for d in (True, "all"))
    assert (usual["inferred"].any(), every["inferred"].any()) == (True, False)
    observed = usual.columns.drop(["inferred", "case"])
    pd.testing.assert_frame_equal(usual[observed], every[observed])


def test_an_in_place_op_on_a_list_is_tested_though_the_sample_leaves_it_unchanged():
    table = dx.explore(torch._foreach_add_, [values(4)], [torch.zeros(4)], inputs="S(0), S(0)")
    assert set(table["dispatch"]) == {"ok"}
