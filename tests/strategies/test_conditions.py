"""Which rules count as missing, in which order, and under which conditions."""

import pytest
import torch

import dtensor_explore as dx

from ..helpers import custom_op, row, rules, values

aten = torch.ops.aten
X = values(4, 6)
INDEX = torch.tensor([[0, 3, 1, 5, 2, 4]] * 4)


def _running_total(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.cumsum(dim)


def _column_means(x: torch.Tensor) -> torch.Tensor:
    return x.mean(0)


running_total = custom_op("running_total", _running_total)
column_means = custom_op("column_means", _column_means)


@pytest.mark.parametrize(
    ("call", "rule", "condition", "saves"),
    [
        ((running_total, X, 1), "S(0) -> S(0)", "`dim` is not sharded", "all_gather"),
        ((running_total, X, 1), "P(avg) -> P(avg)", "always", "all_reduce"),
        ((column_means, X), "S(0) -> P(avg)", "even shards", "all_gather"),
    ],
)
def test_a_missing_rule_has_its_condition_and_its_saving(call, rule, condition, saves):
    with dx.try_rule(call[0], []):
        table = dx.explore(*call, inputs=rule.split(" ->")[0])
    found = row(table.dx.rules(), rule)
    assert (found.verdict, found.condition, found.saves) == ("missing", condition, saves)


def _strided(x: torch.Tensor, step: int) -> torch.Tensor:
    return x[..., :: max(step, 1)].clone()


strided = custom_op("strided", _strided)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "step"), [(8, 2), (12, 3)])
def test_a_condition_names_the_stride_that_shards_must_fit(size, step):
    with dx.try_rule(strided, []):
        table = dx.explore(strided, values(4, size), step, inputs="S(1)")
    condition = row(table.dx.rules(), "S(1) -> S(1)").condition
    assert "each shard's size is a multiple of `step`" in condition


def test_the_recheck_can_be_left_out():
    table = dx.explore(torch.sum, X, inputs="P(avg)").dx.rules(recheck=False)
    assert "recheck=True" in row(table, "P(avg) -> P(avg)").condition
    assert set(table.loc[table["verdict"] != "missing", "condition"]) == {""}


@pytest.mark.slow
def test_the_arguments_of_a_composite_are_varied_too():
    """At p=1 the result is zero whatever the input. At other values it is random."""
    table = dx.explore("nn.functional.dropout2d", inputs="P(sum)", max_samples=4, dispatch=False)
    assert "`p` >= 1" in row(table.dx.filter(verdict="missing").dx.rules(), "P(sum) -> R").condition


@pytest.mark.slow
def test_a_call_whose_arguments_are_lost_is_not_said_to_hold_always(tmp_path):
    def shifted(x, offset):
        return running_total(x, 0) + offset

    dx.explore(shifted, X, 0, inputs="P(sum)").dx.save(tmp_path / "table.parquet")
    found = row(dx.load(tmp_path / "table.parquet").dx.rules(), "P(sum) -> P(sum)")
    assert "the sample's arguments" in found.condition


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        ((torch.cumsum, values(3, 1), 1), "P(max) -> P(max)"),
        ((torch.index_copy, torch.ones(()), 0, INDEX[0, :1], torch.ones(())), "P(max), R, R -> R"),
    ],
)
def test_a_rule_of_one_element_is_not_missing(call, rule):
    found = row(dx.explore(*call, inputs=rule.split(" ->")[0]), rule)
    assert (found.valid, found.verdict) == (True, "implied")
    assert "nothing to do" in found.reason


def test_a_rule_that_needs_a_size_of_one_stays_missing():
    with dx.try_rule(aten.squeeze_copy.default, []):
        table = dx.explore(torch.squeeze_copy, values(4, 1), inputs="P(min)", dispatch=False)
    assert rules(table, "missing") == {"P(min) -> P(min)"}


@pytest.mark.slow
def test_a_condition_is_a_sign_and_not_the_number_that_was_met():
    table = dx.explore(torch.add, X[0], X[1], kwargs={"alpha": -3.125}, inputs="R, P(min)")
    assert row(table.dx.rules(), "R, P(min) -> P(max)").condition == "`alpha` < 0"


def _linear_at_7(x: torch.Tensor, n: int) -> torch.Tensor:
    return x * 2 if n == 7 else x.abs() + 1


@pytest.mark.slow
def test_a_constant_appears_where_both_sides_show_it():
    op = custom_op("linear_at_7", _linear_at_7)
    found = dx.explore(op, X, 7, inputs="P(avg)").dx.rules()
    assert row(found, "P(avg) -> P(avg)").condition == "`n` is 7"


@pytest.mark.parametrize(
    ("call", "kwargs", "rule", "reason"),
    [
        ((torch.add, X, X + 1), {"alpha": 0}, "R, P(sum) -> P(avg)", "alpha=0"),
        ((torch.mul, X, 0), {}, "P(sum) -> P(avg)", "other=0"),
        (
            (torch.addcmul, X, X + 1, X + 2),
            {"value": 0},
            "R, R, P(sum) -> P(avg)",
            "ignores input 1",
        ),
        ((torch.roll, X, 0, 0), {}, "S(0) -> S(0)", "returns input 0 as it is"),
        ((torch.roll, X, 4, 0), {}, "S(0) -> S(0)", "shifts=[4]"),
    ],
)
def test_a_rule_that_needs_a_degenerate_argument_is_implied(call, kwargs, rule, reason):
    found = row(dx.explore(*call, kwargs=kwargs, inputs=rule.split(" ->")[0]), rule)
    assert found.verdict == "implied"
    assert reason in found.reason


def test_a_zero_that_leaves_the_op_its_work_is_not_degenerate():
    with dx.try_rule(aten.masked_fill.Scalar, []):
        table = dx.explore(torch.masked_fill, X, X > 0, 0.0, inputs="P(sum), R")
    assert row(table, "P(sum), R -> P(sum)").verdict == "missing"


def test_shards_and_sums_come_first():
    with dx.try_rule(aten.neg.default, []):
        found = dx.explore(torch.neg, X).dx.rules(recheck=False).query("verdict == 'missing'")
    assert list(found["source"])[:4] == ["S(0)", "S(1)", "P(sum)", "P(avg)"]


def _window_sums(x: torch.Tensor, dim: int, k: int) -> torch.Tensor:
    return x.unfold(dim, k, k).sum(-1)


@pytest.mark.slow
def test_sizes_are_no_condition_where_the_call_holds_for_any():
    table = dx.explore(custom_op("window_sums", _window_sums), values(4, 8), 1, 2, inputs="S(0)")
    assert "`dim` is not sharded" in row(table.dx.rules(), "S(0) -> S(0)").condition
