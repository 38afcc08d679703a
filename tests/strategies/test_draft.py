"""Drafts: registered, they are right on calls that they were not made from."""

import pytest
import torch

import dtensor_explore as dx

from ..helpers import custom_op, row, rules, running_sum, swiglu, values

aten = torch.ops.aten
X, W = values(4, 6), values(6)


def header(code):
    return " ".join(line[2:] for line in code.splitlines() if line.startswith("# "))


DRAFTS = {  # the samples to draft from, others to check on, the form, and a phrase of the draft
    "swiglu": (swiglu, [(X,)], [(values(3, 5, 4),), (W,)], "single_dim", "range(ndim - 1)"),
    "running_sum": (
        running_sum,
        [(X, 0)],
        [(values(3, 4, 5), d) for d in (-1, 1, 0)],
        "register_sharding",
        "if d != dim:",
    ),
    "mv": (torch.mv, [(X, W)], [(values(5, 3), values(3))], "single_dim", "bk,k->b"),
    "searchsorted": (
        torch.searchsorted,
        [(X.sort().values, values(4, 2))],
        [(torch.zeros(3, 2, 5), values(3, 2, 7))],
        "register_sharding",
        "range(ndim - 1)",
    ),
    "cat": (
        torch.cat,
        [([X, values(2, 6)],)],
        [([X, X, X], -1)],
        "register_sharding",
        "for t in tensors",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAFTS)
def test_a_draft_is_short_and_holds_on_other_calls(registries, name):
    op, seen, unseen, form, phrase = DRAFTS[name]
    code = dx.explore(op, samples=seen, dispatch=False).dx.draft(form)
    assert phrase in code
    assert len(code.splitlines()) <= 45
    exec(code, {})
    found = dx.explore(op, samples=seen + unseen)
    assert not rules(found, "incorrect"), code
    assert not [rule for rule in rules(found, "missing") if "P" not in rule], code


@pytest.fixture(scope="module")
def histc():
    return dx.explore(torch.histc, values(8), 4, 0, 5, dispatch=False)


def test_a_guard_relates_two_arguments(histc):
    assert "if min != max:" in histc.dx.draft()


@pytest.mark.slow
def test_the_authors_guard_is_used_or_refuted(registries, histc):
    with pytest.raises(dx.ExploreError, match=r"refuted by the call .*min=(\S+), max=\1\)"):
        histc.dx.draft(when="max > 0")
    code = histc.dx.draft(when=" min < 0 < max  # both signs")
    assert "if not (min < 0 < max):" in code
    exec(code, {})
    found = dx.explore(torch.histc, samples=[(W, 4, -1, 1), (W, 4, 1, 2)], inputs="S(0)")
    assert found.loc[found["rule"] == "S(0) -> P(sum)", "claimed"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"when": "low < max"}, "`low`.*bins, min, max"),
        ({"when": "min <"}, "no Python expression"),
        ({"when": lambda: True}, "in a string"),
        ({"when": "self.sum() > 0"}, "raises on the call"),
        ({"when": "bins < 0"}, "No sample"),
        ({"partials": ["total"]}, "partials is a list"),
    ],
)
def test_bad_options_name_the_cause(histc, options, message):
    with pytest.raises(dx.ExploreError, match=message):
        histc.dx.draft(**options)


@pytest.mark.slow
def test_the_default_call_and_both_ways_of_broadcasting_get_clauses(registries):
    table = dx.explore(aten.mse_loss.default, values(5), -values(5), 0, dispatch=False)
    exec(table.dx.draft(), {})
    found = dx.explore(
        aten.mse_loss.default, samples=[(X, -X), (W, X, 2), (X, W, 0), (X[1:], X[:3])]
    )
    assert not rules(found, "incorrect")
    claimed = set(found.loc[found["claimed"], ["sample_id", "rule"]].itertuples(index=False))
    assert claimed >= {
        (0, "S(0), S(0) -> P(avg)"),
        (1, "S(0), S(1) -> P(sum)"),
        (2, "S(0), R -> S(0)"),
    }


@pytest.mark.slow
def test_the_header_says_what_is_lost_and_why():
    code = dx.explore(torch.mean, X, 0, dispatch=False).dx.draft("single_dim", partials="P(sum)")
    assert "Left out, as no sound guard was found without the mesh: S(0) -> P(avg)" in header(code)
    assert "P(avg) -> P(avg)" in header(code).partition("It loses")[2]
    assert '"avg"' not in code


@pytest.mark.slow
def test_partials_are_sum_and_those_kept_today_unless_others_are_asked_for():
    table = dx.explore(torch.neg, W, dispatch=False)
    assert '[Partial("min")], [Partial("max")]' in table.dx.draft()
    assert "Partial" not in table.dx.draft(partials=[])


@pytest.mark.slow
def test_a_draft_counts_on_no_argument_being_fitted_to_a_rank(registries):
    """A shard of size 1 would be squeezed, which the whole dim is not."""
    exec(dx.explore(aten.squeeze_copy.dim, values(4, 6), 1).dx.draft(partials=[]), {})
    found = dx.explore(aten.squeeze_copy.dim, values(4, 2), 1)
    assert found.dx.faults().empty
    assert "S(0) -> S(0)" in rules(found, "correct")


@pytest.mark.slow
def test_a_guard_can_be_asked_of_a_batch_of_one_with_a_scalar_target(registries):
    op = aten.multi_margin_loss.default
    exec(dx.explore(op, X, torch.tensor([0, 2, 1, 5])).dx.draft(partials=[]), {})
    assert set(dx.explore(op, X[:1], torch.tensor(2), inputs="R, R")["dispatch"]) == {"ok"}


@pytest.mark.slow
def test_a_scalar_named_self(registries):
    exec(dx.explore(torch.pow, 2.0, X, vary=4).dx.draft(), {})
    assert row(dx.explore(torch.pow, 3.0, W), "S(0) -> S(0)").verdict == "correct"


@pytest.mark.slow
def test_a_draft_is_checked_on_long_dims(registries):
    def by_block(x: torch.Tensor) -> torch.Tensor:
        return x + torch.arange(x.shape[-1]) // 64

    op = custom_op("by_block", by_block)
    exec(dx.explore(op, X).dx.draft(partials=[]), {})
    found = dx.explore(op, values(4, 128))
    assert "S(0) -> S(0)" in rules(found, "correct")
    assert not rules(found, "incorrect")


@pytest.mark.slow
def test_a_draft_does_not_shard_inside_a_window(registries):
    exec(dx.explore(aten.avg_pool2d.default, values(2, 2, 8, 8), [2, 2]).dx.draft(), {})
    calls = [(values(2, 8, 8), [3, 3]), (values(2, 6, 8), [2, 2]), (values(2, 8, 6), [2, 2])]
    found = dx.explore(aten.avg_pool2d.default, samples=calls)
    assert "S(0) -> S(0)" in rules(found, "correct")
    assert not rules(found, "incorrect")


@pytest.mark.slow
def test_a_draft_of_a_list_holds_for_other_dims_and_dtypes(registries):
    exec(dx.explore(aten.unbind_copy.int, values(2, 4, 6), 0).dx.draft(), {})
    found = dx.explore(aten.unbind_copy.int, samples=[(values(4, 2, 6), 1), (X > 0, -1)])
    assert {"S(2) -> S(1), S(1)", "S(0) -> " + ", ".join(["S(0)"] * 6)} <= rules(found, "correct")
    assert not rules(found, "incorrect")


def test_a_composite_gets_no_draft():
    with pytest.raises(dx.ExploreError, match=r"aten\.exp\.default"):
        dx.explore(lambda x: x.exp() + 1, W).dx.draft()


@pytest.mark.slow
def test_a_draft_refuses_a_keyword_tensor_that_dtensor_would_leave_in_pieces(registries):
    call = (aten._histogramdd_from_bin_cts.default, values(6, 2), [2, 2])
    kwargs = {"weight": values(6)}
    exec(dx.explore(*call, kwargs=kwargs, dispatch=False).dx.draft(), {})
    found = dx.explore(*call, kwargs=kwargs)
    assert set(found.loc[found["source"].str.endswith(", R"), "dispatch"]) == {"ok"}
    assert set(found.loc[~found["source"].str.endswith(", R"), "dispatch"]) == {"raises"}
    assert found["reason"].str.contains("replicate `weight`").any()


def test_a_draft_can_be_tried_and_leaves_no_rule_behind():
    x = torch.randn(4, 6, 6, generator=torch.Generator().manual_seed(0))
    before = dx.explore(torch.diagonal, x, 0, 1, 2, inputs="S(0)")
    with dx.try_rule(torch.diagonal, before.dx.draft()):
        after = dx.explore(torch.diagonal, x, 0, 1, 2, inputs="S(0)")
    assert after.dx.filter(rule="S(0) -> S(0)")["verdict"].item() == "correct"
    assert after["site"].iloc[0].startswith("<draft")
    again = dx.explore(torch.diagonal, x, 0, 1, 2, inputs="S(0)")
    assert again["site"].tolist() == before["site"].tolist()
