"""try_rule, cache keys, drafts and diff."""

import itertools

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor._ops.single_dim_strategy import (
    _ShardingPlaceholder,
    register_single_dim_strategy,
)
from torch.distributed.tensor.experimental import register_sharding

import dtensor_explore as dx

from ..helpers import (
    custom_op,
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
    return [([Shard(0)], [Shard(0), Replicate(), None])]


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


DRAFTS = {  # the samples to draft from, others to check on, and a phrase of the draft
    "rms_norm": (
        rms_norm,
        [(values(2, 4, 6), W)],
        [(values(3, 2, 5, 4), values(4)), (W, W)],
        "but the last",
    ),
    "swiglu": (swiglu, [(X,)], [(values(3, 5, 4),), (W,)], "but the last"),
    "running_sum": (running_sum, [(X, 0)], [(values(3, 4, 5), d) for d in (-1, 1, 0)], "but `dim`"),
    "cdist": (
        aten._cdist_forward.default,
        [(values(2, 4, 3), values(2, 6, 3), 2.0, None)],
        [(values(3, 3, 5, 2), values(3, 3, 4, 2), 3.0, None)],
        "but the last two",
    ),
    "mv": (torch.mv, [(X, W)], [(values(5, 3), values(3))], "Linear in"),
    "searchsorted": (
        torch.searchsorted,
        [(X.sort().values, values(4, 2))],
        [(torch.zeros(3, 2, 5), values(3, 2, 7))],
        "Shard",
    ),
}


@pytest.mark.parametrize(
    ("name", "form"), list(zip(DRAFTS, itertools.cycle(["register_sharding", "single_dim"])))
)
def test_a_draft_holds_on_other_shapes(registries, name, form):
    op, seen, unseen, phrase = DRAFTS[name]
    code = dx.explore(op, samples=seen, dispatch=False).dx.draft(form)
    assert phrase in code
    assert "checked on" in code
    exec(code, {})
    found = dx.explore(op, samples=seen + unseen)
    assert not rules(found, "incorrect"), code
    assert not rules(found[found["sample_id"] < len(seen)], "missing"), code
    assert not [rule for rule in rules(found, "missing") if "P" not in rule], code


def test_a_draft_guards_or_leaves_out_what_needs_even_shards(registries):
    table = dx.explore(torch.mean, X, 0)
    assert "Left out, as no general form of it passed the checks: S(0) -> P(avg)" in " ".join(
        table.dx.draft("single_dim").replace("# ", "").split()
    )
    exec(table.dx.draft(), {})
    found = dx.explore(torch.mean, samples=[(X, 0), (values(5, 6), 0)])
    assert found.loc[found["rule"] == "S(0) -> P(avg)", "verdict"].tolist() == [
        "correct",
        "invalid",
    ]


def test_a_draft_is_checked_on_long_dims(registries):
    def by_block(x: torch.Tensor) -> torch.Tensor:
        return x + torch.arange(x.shape[-1]) // 64

    op = custom_op("by_block", by_block)
    exec(dx.explore(op, X).dx.draft(), {})
    found = dx.explore(op, values(4, 128))
    assert "S(0) -> S(0)" in rules(found, "correct")
    assert not rules(found, "incorrect")


def test_a_draft_does_not_shard_inside_a_window(registries):
    exec(dx.explore(aten.avg_pool2d.default, values(2, 2, 8, 8), [2, 2]).dx.draft(), {})
    calls = [(values(2, 8, 8), [3, 3]), (values(2, 6, 8), [2, 2]), (values(2, 8, 6), [2, 2])]
    found = dx.explore(aten.avg_pool2d.default, samples=calls)
    assert "S(0) -> S(0)" in rules(found, "correct")
    assert not rules(found, "incorrect")


def test_a_draft_of_a_list_holds_for_other_dims_and_dtypes(registries):
    exec(dx.explore(aten.unbind_copy.int, values(2, 4, 6), 0).dx.draft(), {})
    found = dx.explore(aten.unbind_copy.int, samples=[(values(4, 2, 6), 1), (X > 0, -1)])
    assert {"S(2) -> S(1), S(1)", "S(0) -> " + ", ".join(["S(0)"] * 6)} <= rules(found, "correct")
    assert not rules(found, "incorrect")


def test_a_composite_gets_no_draft():
    with pytest.raises(dx.ExploreError, match=r"aten\.exp\.default"):
        dx.explore(lambda x: x.exp() + 1, W).dx.draft()


def test_diff_calls_nothing_fixed_that_was_not_looked_for():
    call = (F.mse_loss, X, X + 1)
    deep, shallow = (dx.explore(*call, inputs="S(0), S(0)", backward=b) for b in (True, False))
    assert set(dx.diff(deep, shallow)["change"]) == {"unmatched"}
    assert set(dx.diff(shallow, deep)["change"]) == {"unmatched"}
    table = dx.explore(F.threshold, X, 0.0, 9.0)
    assert set(dx.diff(table, table.dx.filter(verdict="invalid"))["change"]) == {"unmatched"}


def test_a_rule_for_another_overload_is_reported():
    with dx.try_rule(torch.max, ["S(1) -> S(1)"]), pytest.warns(UserWarning, match="aten.max.dim"):
        dx.explore(torch.max, X, 1)


def test_a_block_can_be_entered_again_and_short_names_mean_single_dim():
    block = dx.try_rule(aten.sum.dim_IntList, lambda o, a, k: [[Partial("max"), Partial("max")]])
    for _ in range(2):
        with block:
            assert "P(max) -> P(max)" in rules(dx.explore(torch.sum, X, 0), "incorrect")
    assert not rules(dx.explore(torch.sum, X, 0), "incorrect")


def test_diff():
    def under(*rule):
        with dx.try_rule(swiglu, list(rule)):
            return dx.explore(swiglu, values(4, 8))

    def changes(before, after):
        found = dx.diff(before, after)
        return set(zip(found["change"], found["rule"], strict=True))

    wrong, right = under("S(1) -> S(1)"), under("S(0) -> S(0)")
    assert {("fixed", "S(1) -> S(1)"), ("gained", "S(0) -> S(0)")} <= changes(wrong, right)
    assert {("broken", "S(1) -> S(1)"), ("lost", "S(0) -> S(0)")} <= changes(right, wrong)
    moved = dx.diff(wrong, right).query("change == 'target'").set_index("source")
    assert moved.loc["S(0)", "target_after"] == "S(0)" != moved.loc["S(0)", "target_before"]
    assert dx.diff(right, right).empty
    more = pd.concat([right, dx.explore(torch.abs, W, inputs="R")])
    assert changes(right, more) == {("unmatched", "R -> R")}
