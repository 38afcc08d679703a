"""`dx.views`: the list of cases, their exact truth, and their classes."""

import ast
import itertools
import math
import random

import pandas as pd
import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import dtensor_explore as dx
from dtensor_explore.view_ops.cases import (
    Bounds,
    ViewTruth,
    calls_of,
    count_cases,
    is_true_of,
    overloads_named,
    sources_of,
)
from dtensor_explore.view_ops.views import case_of

from ..helpers import values

aten = torch.ops.aten


def members(classes):
    """Each case as its class's row, its shape, its other arguments and its source."""
    for found in classes.itertuples():
        for member in found.members.splitlines():
            given, source = member.split(" = ")[0].split(" from ")
            shape, *args = ast.literal_eval(f"[{given}]")
            yield found, shape, args, source


@pytest.fixture(scope="module")
def reshape():
    return dx.views("reshape", max_dims=2)


@pytest.mark.parametrize("op", overloads_named(None), ids=str)
def test_each_listed_call_is_accepted_in_both_spellings_and_counted(op):
    calls = list(calls_of(op, Bounds(3, 2)))
    for call in calls:
        x = values(*call.shape)
        assert call.apply(x).ndim <= 3
        assert torch.equal(call.apply(x), call.respelled().apply(x))
    assert len(set(calls)) == len(calls)
    assert count_cases([op], Bounds(3, 2), [(2,)]) == sum(len(call.shape) for call in calls)


def test_each_case_is_in_exactly_one_class(reshape):
    shapes = [s for n in (1, 2) for s in itertools.product(range(1, 7), repeat=n)]
    targets = [s for n in (0, 1, 2) for s in itertools.product(range(1, 37), repeat=n)]
    expected = [
        (list(shape), [list(target)], f"S({dim})")
        for shape in shapes
        for target in targets
        if math.prod(shape) == math.prod(target)
        for dim in range(len(shape))
    ]
    assert sorted(tuple(each[1:]) for each in members(reshape)) == sorted(expected)
    assert reshape["cases"].sum() == len(expected)
    assert len(reshape) <= 20
    assert reshape["when"].is_unique


def test_squeeze_takes_a_few_lines():
    classes = dx.views(aten.squeeze.default, max_size=3)
    assert dict(zip(classes["when"], classes["outcome"], strict=True)) == {
        "the sharded dim has size 1": "refuses",
        "the sharded dim is longer than 1": "passes",
    }


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mesh"), [("reshape", 2), ("expand", 3), ("squeeze", 2)])
def test_random_members_agree_with_a_fresh_explore(name, mesh):
    classes = dx.views(name, max_dims=2, max_size=4, mesh=mesh)
    for found, shape, args, source in random.Random(0).sample(list(members(classes)), 30):
        table = dx.explore(eval(found.op), values(*shape), *args, inputs=source, mesh=mesh)
        first = table.iloc[0]
        outcomes = {"ok": "passes" if first.target == source else "gathers", "raises": "refuses"}
        assert outcomes.get(first.dispatch, first.dispatch) == found.outcome, (shape, args, source)
        if found.outcome in ("gathers", "refuses"):
            assert table["valid"].any() == found.false_negative, (shape, args, source)


def test_a_needless_gather_shows_the_rule_that_would_spare_it(reshape):
    case = reshape.dx.filter(outcome="gathers", false_negative=True)["case"].iloc[0]
    assert case.row.verdict == "missing"
    assert "-> _S(" in case.rule
    assert "all_gather" in case.steps()["collectives"].iloc[0]
    assert case.plot().axes
    exec(case.repro(), {})


def test_a_rule_on_trial_that_forgets_negative_dims():
    def rule(x, dim):
        kept = [([Shard(d + (d >= dim))], [Shard(d), None]) for d in range(x.ndim)]
        return [([Replicate()], [Replicate(), None]), *kept]

    before = dx.views("unsqueeze", max_dims=2, max_size=3)
    with dx.try_rule(aten.unsqueeze.default, rule):
        after = dx.views("unsqueeze", max_dims=2, max_size=3)
    wrong = after[after["outcome"] == "wrong"]
    assert all("an argument is negative" in when for when in wrong["when"])
    assert wrong["ran"].tolist() == wrong["cases"].tolist() != []
    assert "fault(s)" in after.dx.summary()
    changed = dx.diff(before, after)
    assert changed.loc[changed["outcome_after"] == "wrong", "cases"].sum() == wrong["cases"].sum()
    assert changed["change"][0] == "broken"
    assert "passes → wrong" in changed.dx.summary()
    assert dx.diff(after, before)["change"][0] == "fixed"


def test_classes_are_saved_summed_up_and_drawn(reshape, tmp_path):
    reshape.dx.save(tmp_path / "x.parquet")
    loaded = dx.load(tmp_path / "x.parquet")
    pd.testing.assert_frame_equal(loaded, reshape)
    assert dx.diff(loaded, reshape).empty
    assert set(dx.diff(loaded.iloc[1:], reshape)["change"]) == {"unmatched"}
    summary = loaded.dx.summary()
    assert all(when in summary for when in reshape["when"])
    assert "were not run" in summary
    assert f"{reshape['cases'].max():,}" in [t.get_text() for t in loaded.dx.plot().axes[0].texts]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"op": "add"}, "vary="),
        ({"op": torch.cumsum}, "vary="),
        ({"op": "reshape", "max_dims": 4, "max_size": 8}, r"has [\d,]{9,} cases"),
        ({"op": "permute", "max_dims": 12, "max_size": 1}, r"at least [\d,]+ cases"),
        ({"op": "view", "max_dims": 9, "max_size": 100}, "limit of 500,000"),
        ({"op": "view", "max_size": 0}, "max_size"),
        ({"op": "view", "mesh": [2, 2]}, "tuple"),
        ({"op": "unsqueeze", "max_dims": 1}, "raise max_dims"),
    ],
)
def test_a_bad_request_is_refused(request_, message):
    with pytest.raises(dx.ExploreError, match=message):
        dx.views(**request_)


@pytest.mark.slow
def test_without_a_name_it_does_every_op_on_every_mesh():
    classes = dx.views(max_dims=2, max_size=1, mesh=[2, 3])
    assert len(classes.groupby(["op", "mesh"])) == 2 * len(overloads_named(None))
    assert "untested" not in set(classes["outcome"])


def test_a_rule_on_trial_that_crashes_is_a_fault():
    def rule(x, dim):
        if x.shape[0] == 3:
            raise KeyError(dim)
        return [([Replicate()], [Replicate(), None])]

    with dx.try_rule(aten.unsqueeze.default, rule):
        classes = dx.views("unsqueeze", max_dims=2, max_size=3)
    assert classes.dx.faults()["site"].str.contains("test_views.py").tolist() == [True]


def test_a_squeeze_that_drops_a_locally_short_dim_is_wrong_by_its_runs():
    with dx.try_rule(aten.squeeze_copy.default, ["S(0) -> S(0)"]):
        classes = dx.views(aten.squeeze_copy.default, max_dims=1, max_size=6)
    wrong = classes.dx.filter(outcome="wrong", when="leaves a rank one element")
    assert {"[2] from S(0)", "[3] from S(0)"} <= set("\n".join(wrong["members"]).splitlines())
    assert classes.dx.filter(outcome="passes")["cases"].sum() == 3


def test_a_call_finds_its_class():
    classes = dx.views("reshape", max_dims=2)
    for shape, sizes in (((6, 4), [2, 12]), ((6, 4), [-1, 12]), ((60, 40), (20, 120))):
        found = classes.dx.lookup(shape, sizes, source="S(1)")
        assert list(found["outcome"]) == ["gathers"] and found["false_negative"].all()
    with pytest.raises(dx.ExploreError, match="invalid for input"):
        classes.dx.lookup((6, 4), [5, 5], source="S(1)")
    assert len(classes.dx.filter(false_negative="yes")) == classes["false_negative"].sum() > 0
    assert len(classes.dx.filter(members="[6,4], [2,12] from S(1)")) == 1
    with pytest.raises(dx.ExploreError, match="True or False"):
        classes.dx.filter(false_negative="maybe")


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [2, (2, 2)])
def test_the_words_of_a_class_are_true_of_exactly_its_members(mesh):
    classes = dx.views("reshape", max_dims=2, max_size=4, mesh=mesh)
    shape = (mesh,) if mesh == 2 else mesh
    for call in calls_of(torch.ops.aten.reshape.default, Bounds(2, 4)):
        for source in sources_of(len(call.shape), shape):
            case = case_of(call, ViewTruth(call), source, shape)
            described = [is_true_of(words, case) for words in classes["when"]]
            assert described == [str(case) in own.split("\n") for own in classes["members"]], str(
                case
            )


def test_lookup_says_what_the_call_itself_could_give():
    classes = dx.views("flatten", max_dims=2, max_size=4)
    found = classes.dx.lookup((2, 4), 0, 1, source="S(1)")
    assert "[2, 4] → [8], and its output can be _S(0, 2)" in " ".join(repr(found).split())
    assert "caveat" not in classes.attrs
