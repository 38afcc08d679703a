"""Rules on trial and registered ones: what is used, what is said of them, and their cache keys."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import OutputSharding, RuntimeSchemaInfo
from torch.distributed.tensor._ops.single_dim_strategy import (
    _ShardingPlaceholder,
    register_single_dim_strategy,
)
from torch.distributed.tensor._ops.utils import register_prop_rule
from torch.distributed.tensor.experimental import register_sharding

import dtensor_explore as dx

from ..helpers import (
    no_fake,
    rms_norm,
    row,
    rows_or_columns,
    rules,
    running_sum,
    swiglu,
    values,
)

aten, ours = torch.ops.aten, torch.ops.dx_tests
X, W = values(4, 6), values(6)
WHOLE = ([Replicate()], [Replicate()])


def by_rows(x, weight, eps=1e-6):
    return [([Replicate()], [Replicate()] * 2), ([Shard(0)], [Shard(0), Replicate(), None])]


def by_rows_single_dim(op, args_schema, kwargs_schema):
    return [[_ShardingPlaceholder(0), _ShardingPlaceholder(0), Replicate()]]


@pytest.mark.parametrize("rule", [["S(-2), R → S(0)"], by_rows, by_rows_single_dim])
def test_each_form_of_rule(rule):
    with dx.try_rule(rms_norm, rule):
        found = dx.explore(rms_norm, X, W)
    assert rules(found, "correct") == {"R, R -> R", "S(0), R -> S(0)"}
    assert set(found["dispatch"]) == {"ok"}
    assert row(found, "S(0), R -> S(0)").case.steps()["status"].tolist() == ["ok"]
    assert set(dx.explore(rms_norm, X, W, max_sources=1)["path"]) == {"none"}


@pytest.mark.slow
@pytest.mark.parametrize("op", ["abs", torch.abs, aten.abs, aten.abs.default, "aten.abs.default"])
def test_a_rule_replaces_dtensors_own(op):
    with dx.try_rule(op, ["P(sum) -> P(sum)"]):
        found = dx.explore(torch.abs, X)
    assert rules(found, "incorrect") == {"P(sum) -> P(sum)"}
    assert rules(found, "missing") == {"S(0) -> S(0)", "S(1) -> S(1)"}
    with pytest.raises(AssertionError):
        exec(row(found, "P(sum) -> P(sum)").case.repro(), {})


def test_a_false_rule_is_caught_though_dtensor_picks_another():
    with dx.try_rule(torch.neg, ["P(max) -> P(max)", "P(max) -> P(min)"]):
        found = dx.explore(torch.neg, X, inputs="P(max)")
    assert rules(found, "incorrect") == {"P(max) -> P(max)"}
    assert rules(found, "correct") == {"P(max) -> P(min)"}


def test_a_torch_function_finds_its_aten_op():
    with dx.try_rule(F.softmax, []):
        assert rules(dx.explore(F.softmax, X, 1), "correct") == {"R -> R"}


def test_blocks_nest_and_restore(registries):
    before = {name: dict(table) for name, table in registries.items()}
    with dx.try_rule("abs", ["S(0) -> S(0)"]):
        with pytest.raises(KeyboardInterrupt), dx.try_rule("abs", ["S(1) -> S(1)"]):
            assert rules(dx.explore(torch.abs, X), "correct") == {"R -> R", "S(1) -> S(1)"}
            raise KeyboardInterrupt
        assert rules(dx.explore(torch.abs, X), "correct") == {"R -> R", "S(0) -> S(0)"}
    assert registries == before


def test_an_edited_registration_is_seen(registries):
    for dim, verdict in ((1, "incorrect"), (0, "correct")):
        register_sharding(ours.swiglu.default)(
            lambda x, dim=dim: [WHOLE, ([Shard(dim)], [Shard(dim)])]
        )
        assert row(dx.explore(swiglu, values(4, 8)), f"S({dim}) -> S({dim})").verdict == verdict


def test_an_ignored_registration_is_reported(registries):
    register_sharding(aten.abs.default)(lambda x: [WHOLE])
    with pytest.warns(UserWarning, match="ignores the rule.*single_dim"):
        dx.explore(torch.abs, X)


@pytest.mark.parametrize(
    ("op", "rule", "message"),
    [
        (rms_norm, ["S(0) -> S(0)"], "1 input placement.*x, weight"),
        (rms_norm, ["S(0), R -> S(0), R"], "2 output placement"),
        (rms_norm, ["S(0), S(1) -> S(0)"], "dim 1 of `weight`.*0 to 0"),
        (rms_norm, lambda x, w: [([Shard(2)], [Shard(0), Replicate()])], "dim 2 of output 0"),
        (rms_norm, lambda x, w: [WHOLE], "1 input placement.*`weight`"),
        (rms_norm, lambda x, w: None, "Return a list"),
        (rms_norm, ["S(0), R"], "Cannot read the rule"),
        (rms_norm, 3, "list of strings or a function"),
        (no_fake, [], "register_fake"),
        (lambda x: x + 1, [], "Python function"),
        (aten.convolution.default, [], "handler"),
        (aten.linear.default, [], "aten.addmm"),
    ],
)
def test_a_bad_rule_names_the_argument_and_the_fix(op, rule, message):
    with pytest.raises(dx.ExploreError, match=message), dx.try_rule(op, rule):
        dx.explore(rms_norm, X, W)


def test_an_exception_in_a_rule_and_a_missing_fake_kernel_are_reasons():
    with dx.try_rule(rms_norm, lambda x, w: 1 / 0), pytest.warns(UserWarning, match="ZeroDivision"):
        assert dx.explore(rms_norm, X, W)["reason"].str.contains("ZeroDivision").all()
    assert dx.explore(no_fake, X)["reason"].str.contains("register_fake").all()


def other_dim(op, args, kwargs):
    return [[_ShardingPlaceholder(1 - args[1])] * 2]


def test_a_bool_outside_the_cache_key(registries):
    register_sharding(ours.rows_or_columns.default)(
        lambda x, rows: [WHOLE, ([Shard(1 - rows)], [Shard(1 - rows)])]
    )
    assert not rules(dx.explore(rows_or_columns, X, True), "incorrect")
    found = dx.explore(rows_or_columns, samples=[(X, True), (X, False)]).dx.filter(
        verdict="incorrect"
    )
    assert set(found["sample_id"]) == {0, 1}
    assert found["reason"].str.contains("cache key leaves out `rows`").all()
    with pytest.raises(AssertionError, match="not close"):
        exec(found.iloc[0].case.repro(), {})


def test_the_repro_of_a_stale_key_keeps_a_partial_source(registries):
    register_sharding(ours.rows_or_columns.default)(
        lambda x, rows: [WHOLE] + [([Partial("max")], [Partial("max")])] * rows
    )
    samples = [(values(4, 1), True), (values(4, 1), False)]
    found = dx.explore(rows_or_columns, samples=samples, inputs="P(max)")
    with pytest.raises(AssertionError, match="not close"):
        exec(found.dx.filter(text="cache key", verdict="incorrect").iloc[0].case.repro(), {})


@pytest.mark.parametrize("info", [None, RuntimeSchemaInfo(1)])
def test_an_int_outside_the_cache_key(registries, info):
    register_single_dim_strategy(ours.running_sum.default, info)(other_dim)
    found = dx.explore(running_sum, samples=[(X, 0), (X, 1)], dispatch=False)
    assert found["reason"].str.contains("leaves out `dim`").any() == (info is None)
    assert bool(rules(found, "incorrect")) == (info is None)


def test_a_rule_for_another_overload_is_reported():
    with dx.try_rule(torch.max, ["S(1) -> S(1)"]), pytest.warns(UserWarning, match="aten.max.dim"):
        dx.explore(torch.max, X, 1)


def test_a_block_can_be_entered_again_and_short_names_mean_single_dim():
    block = dx.try_rule(aten.sum.dim_IntList, lambda o, a, k: [[Partial("max"), Partial("max")]])
    for _ in range(2):
        with block:
            assert "P(max) -> P(max)" in rules(dx.explore(torch.sum, X, 0), "incorrect")
    assert not rules(dx.explore(torch.sum, X, 0), "incorrect")


def rows_only(x):
    return [([Shard(0)], [Shard(0)])]


@pytest.mark.parametrize(
    ("op", "rule", "call", "says"),
    [
        (swiglu, rows_only, (X,), "lacks the all-replicated rule"),
        (swiglu, lambda x: [([Replicate()], (Replicate(),))], (X,), "two flat lists"),
        (aten.cat.default, lambda xs: [([Replicate()], [[Replicate()] * 2])], ([X, X],), "nested"),
        (aten.abs.default, lambda x: [WHOLE], (X,), "single-dim rule comes before"),
        (aten.unbind_copy.int, lambda x: [WHOLE], (X,), "only one output of the list"),
    ],
)
def test_a_trial_says_why_registration_would_differ(op, rule, call, says):
    with dx.try_rule(op, rule), pytest.warns(UserWarning) as told:
        assert set(dx.explore(op, *call, max_sources=2)["dispatch"]) == {"ok"}
    assert any(says in str(each.message) for each in told)


def test_a_trial_has_the_cache_key_that_registration_would_give(registries):
    with dx.try_rule(aten.mean.dim, lambda x, dims: [WHOLE]):
        on_trial = registries["op_to_schema_info"][aten.mean.dim]
    register_sharding(aten.mean.dim)(lambda x, dims: [WHOLE])
    assert on_trial == registries["op_to_schema_info"][aten.mean.dim]


def crashes(x):
    return x.no_such_attribute


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("callee", "dispatch"), [(swiglu, True), (swiglu, False), (lambda x: swiglu(x) + 1, True)]
)
def test_an_exception_in_a_rule_is_a_fault_at_its_line(registries, callee, dispatch):
    site = f"{__file__}:{crashes.__code__.co_firstlineno + 1}"
    with dx.try_rule(swiglu, crashes):
        on_trial = dx.explore(callee, X, dispatch=dispatch)
    register_sharding(ours.swiglu.default)(crashes)
    for table in (on_trial, dx.explore(callee, X, dispatch=dispatch)):
        assert table.dx.faults()[["kind", "site"]].to_numpy().tolist() == [["rule raises", site]]


def test_the_path_is_the_one_that_dtensor_takes(registries):
    def as_the_input(schema):
        return OutputSharding(schema.args_schema[0])

    register_prop_rule([aten.hardswish.default, ours.swiglu.default])(as_the_input)
    with pytest.warns(UserWarning, match="only where the op's decomposition fails"):
        assert set(dx.explore(aten.hardswish.default, X, inputs="S(0)")["path"]) == {
            "decomposition"
        }
    assert set(dx.explore(swiglu, X, inputs="S(0)")["path"]) == {"prop_rule"}
