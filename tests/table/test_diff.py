"""What changed between two tables, as rows and as a summary."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard

import dtensor_explore as dx

from ..helpers import swiglu, values

X = values(4, 6)


def test_diff_calls_nothing_fixed_that_was_not_looked_for():
    call = (F.mse_loss, X, X + 1)
    deep, shallow = (dx.explore(*call, inputs="S(0), S(0)", backward=b) for b in (True, False))
    assert set(dx.diff(deep, shallow)["change"]) == {"unmatched"}
    assert set(dx.diff(shallow, deep)["change"]) == {"unmatched"}
    table = dx.explore(F.threshold, X, 0.0, 9.0)
    assert set(dx.diff(table, table.dx.filter(verdict="invalid"))["change"]) == {"unmatched"}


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
    more = pd.concat([right, dx.explore(torch.abs, X, inputs="R")])
    assert changes(right, more) == {("unmatched", "R -> R")}


@pytest.mark.slow
def test_the_summary_groups_by_rule_with_the_smallest_call():
    samples = [(values(4, 6, 2), 0), (X, 0), (X, 1)]
    with dx.try_rule(torch.cumsum, ["S(1) -> S(1)", "P(avg) -> P(avg)"]):
        before = dx.explore(torch.cumsum, samples=samples)
    with dx.try_rule(torch.cumsum, ["S(0) -> S(0)", "P(sum) -> P(sum)"]):
        after = dx.explore(torch.cumsum, samples=samples)
    lines = dx.diff(before, after).dx.summary().splitlines()[2:]
    kinds = [line.split("**")[1] for line in lines]
    assert list(dict.fromkeys(kinds)) == ["broken", "fixed", "gained", "lost", "other"]
    assert kinds.count("broken") == 1
    assert "`S(0) -> S(0)`" in lines[0]
    assert "(f32[4,6], dim=0)" in lines[0]
    assert len(lines) <= 10


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_rule_that_raises_or_is_gone_fixes_nothing():
    with dx.try_rule(swiglu, "S(1) -> S(1)"):
        wrong = dx.explore(swiglu, values(4, 8))
    with dx.try_rule(swiglu, lambda x: 1 / 0):
        raising = dx.explore(swiglu, values(4, 8))
    for after in (raising, dx.explore(swiglu, values(4, 8))):
        changes = dx.diff(wrong, after)
        assert "fixed" not in set(changes["change"])
        assert "**broken**" in changes.dx.summary()


def test_no_change_between_untested_tables_is_no_all_clear():
    table = dx.explore(F.dropout, X)
    with pytest.warns(UserWarning, match="Nothing was checked"):
        assert "Nothing was checked" in dx.diff(table, table).dx.summary()


def test_a_size_is_the_same_argument_as_a_tuple():
    def tiled(x, counts):
        return x.tile(counts) + 1

    tables = [dx.explore(tiled, X, kind([2, 1]), inputs="S(1)") for kind in (torch.Size, tuple)]
    written = tables[0].assign(args="torch.Size([2, 1])")  # as format 2 has it
    assert dx.diff(written, tables[1]).empty


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_summary_names_causes():
    def rule(x, shifts, dims=()):
        return [([Shard(d)], [Shard(d), None, None]) for d in range(x.ndim) if d not in dims]

    samples = [(X, [1]), (X, [1], [0]), (X, [1], [1])]
    before = dx.explore(torch.roll, samples=samples)
    with dx.try_rule(torch.roll, rule):
        text = dx.diff(before, dx.explore(torch.roll, samples=samples)).dx.summary()
    assert text.count("**broken**") == 2 and text.count("cache key") == 1
    assert "`R -> R`" not in text and "RuntimeSchemaInfo" in text


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("rule", "kinds"),
    [
        ("S(1) -> S(1)", ["broken"]),
        ("S(0) -> S(0)", ["fixed", "gained"]),
        (lambda x: x.typo, ["broken"]),
    ],
)
def test_a_call_that_raised_is_broken_or_fixed_once(rule, kinds):
    before = dx.explore(swiglu, values(4, 8), inputs=["S(0)", "S(1)"])
    with dx.try_rule(swiglu, rule):
        after = dx.explore(swiglu, values(4, 8), inputs=["S(0)", "S(1)"])
    lines = dx.diff(before, after).dx.summary().splitlines()[2:]
    found = [line.split("**")[1] for line in lines if line.startswith("- **")]
    assert [kind for kind in found if kind != "fixed" or "fixed" in kinds] == kinds
