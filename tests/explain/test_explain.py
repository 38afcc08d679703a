"""What a row says of itself: what DTensor moves, at what price, and why."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import dtensor_explore as dx

from ..helpers import rms_norm, row, values
from ..plots.test_plots import words

aten = torch.ops.aten
COLLECTIVES = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all")


def case_of(rule, *call, **options):
    return row(dx.explore(*call, inputs=rule.split(" -> ")[0], **options), rule).case


def test_columns_steps_and_picture_tell_one_story():
    table = dx.explore(torch.mm, values(4, 6), values(6, 8), inputs="S(0), S(0)", backward=True)
    found = row(table, "S(0), S(0) -> S(0)")
    assert (found.mesh, found.target, found.gradients) == ("2", "S(0), R", "S(1), P(sum)")
    assert (found.collectives, found.comm_bytes) == ("all_gather, all_gather", 96 + 64)
    assert "_matrix_ops.py:" in found.site
    steps = found.case.steps()
    assert steps.groupby("phase")["comm_bytes"].sum().to_dict() == {"forward": 96, "backward": 64}
    assert "forward and backward, makes all_gather, all_gather (160 bytes" in found.case.explain()
    assert {"before: S(0)", "all_gather", "after: R"} <= set(words(found.case.plot()))


def test_explain_names_only_collectives_that_ran():
    # By their kinds these placements would take an all-to-all.
    with dx.try_rule(aten.neg.default, "S(1) -> S(1)"):
        case = case_of("_S(0, 2) -> S(1)", torch.neg, values(8, 4))
        unrun = case_of("S(0) -> S(1)", torch.neg, values(8, 4), dispatch=False)
    assert re.findall("|".join(COLLECTIVES), case.explain()) == ["all_gather"]
    assert not re.findall("|".join(COLLECTIVES), unrun.explain())


def test_candidates_and_why_not():
    case = case_of("S(0), S(0) -> P(sum)", torch.mm, values(4, 6), values(6, 8))
    weighed = case.candidates()
    assert weighed["cost"].is_monotonic_increasing
    assert weighed.loc[weighed["picked"], "rule"].tolist() == ["S(0), R -> S(0)"]
    cost = weighed.set_index("rule").loc["S(1), S(0) -> P(sum)", "cost"]
    assert f"to give P(sum) is S(1), S(0) -> P(sum) at a cost of {cost:.4g}" in case.explain()
    with pytest.raises(dx.ExploreError, match="handler"):
        case_of("S(0) -> R", torch.argmax, values(4, 2), 0).candidates()


def test_one_host_is_cheaper_than_many():
    def price(**options):
        call = (torch.mm, values(8, 8), values(8, 8))
        case = case_of("S(0), S(0) -> S(0)", *call, mesh=4, **options)
        return case.candidates().query("picked")["cost"].item()

    assert 0 < price(devices_per_host=4) < price(devices_per_host=1)


@pytest.mark.parametrize(
    ("rule", "call", "mesh", "says"),
    [
        ("S(1) -> S(0)", (aten.view, values(4, 6), [24]), 2, "S(1) can pass, as _S(0, 4)"),
        ("S(0) -> S(0)", (aten.view, values(4, 6), [24]), 2, "comes from input dims 0 and 1"),
        ("S(0) -> S(0)", (aten.view, values(5, 2), [10]), 2, "S(0) cannot pass: no cut"),
        ("S(0) -> S(1)", (aten.view, values(5, 2), [10, 1]), 3, "S(0) can pass, as S(0)"),
        ("S(0)S(1) -> RR", (aten.view, values(4, 6), [24]), (2, 2), "as S(0)_S(0, 2)"),
        ("S(1) -> R", (torch.squeeze, values(2, 1, 4)), 2, "cannot pass: dim 1 has one element"),
        ("S(0) -> S(0)", (torch.unsqueeze, values(1, 4), 2), 2, "S(0) can pass, as S(0)"),
        ("S(0) -> S(0)", (torch.narrow, values(8, 2), 0, 2, 4), 2, "S(0) cannot pass"),
        ("S(0) -> S(0)", (torch.narrow, values(8, 2), 0, 0, 2), 2, "S(0) cannot pass"),
        ("S(0) -> S(0)", (torch.diagonal, values(4, 4)), 2, "S(0) cannot pass"),
        ("S(1) -> R", (torch.select, values(4, 4), 0, 1), 2, "S(1) can pass, as S(0)"),
    ],
)
def test_what_a_view_lets_pass(rule, call, mesh, says):
    assert says in case_of(rule, *call, mesh=mesh).explain()


def test_a_missing_rule_says_when_it_holds_and_what_it_saves():
    with dx.try_rule(aten.squeeze_copy.default, "R -> R"):
        table = dx.explore(torch.squeeze_copy, values(4, 1, 3), inputs="P(max)")
    found = row(table.dx.rules(), "P(max) -> P(max)")
    assert (found.verdict, found.condition, found.saves) == ("missing", "always", "all_reduce")
    assert "weighs only R -> R" in found.case.explain()


def test_sites_are_quoted():
    fault = dx.explore(F.threshold, values(4), 0.0, 2.0).dx.faults().iloc[0]
    assert re.search(r"^> +\d+ +aten\.threshold\.default,$", fault.case.explain(), re.MULTILINE)
    # This decomposition bears the name of the op that it wraps.
    site = dx.explore(torch.squeeze_copy, values(2, 1), inputs="R")["site"].iloc[0]
    assert site.startswith("torch/_refs/")


@pytest.mark.slow
def test_vary_fells_a_rule_that_the_sample_lets_pass():
    call = (rms_norm, values(4, 6), values(6))
    with dx.try_rule(rms_norm, "S(0), R -> S(0)"):
        assert dx.explore(*call).dx.faults().empty
        (case,) = dx.explore(*call, vary=25).dx.faults()["case"]
    x, weight = case.inputs
    assert x.ndim == 1 or (weight.ndim == x.ndim and len(weight) > 1) or weight.ndim > x.ndim
    assert "with your rule in place" in case.explain()


def test_rounding_in_a_wide_result_of_mixed_dtypes_is_no_fault():
    call = (torch.mul, values(8, 6).double() / 7, torch.zeros(6))
    table = dx.explore(*call, mesh=(2, 2), inputs="RR, P(sum)P(sum)")
    assert set(table["dispatch"]) == {"ok"}


@pytest.mark.parametrize(
    ("call", "source", "op"),
    [
        ((F.linear, values(4, 6), values(8, 6)), "P(max), S(0)", "aten.mm.default"),
        ((torch.matmul, values(2, 4, 6), values(2, 6, 8)), "S(1), S(1)", "aten.bmm.default"),
    ],
)
def test_a_chain_has_the_candidates_of_each_inner_call(call, source, op):
    case = dx.explore(*call, inputs=source).iloc[0].case
    weighed, steps = case.candidates(), case.steps()
    picked = weighed[weighed["picked"]]
    assert picked["op"].tolist() == steps["op"].tolist()
    assert picked["rule"].tolist() == (steps["target"] + " -> " + steps["result"]).tolist()
    assert (weighed["op"] == op).sum() > 2
    assert picked.loc[picked["op"] == op, "cost"].item() > 0


def test_explain_names_the_functions_own_collective():
    def summed(x):
        total = x.to_local().sum(0)
        dist.all_reduce(total)
        return total

    table = dx.explore(summed, values(4, 2), reference=lambda x: x.sum(0), inputs="S(0)")
    assert "makes all_reduce" in row(table, "S(0) -> R").case.explain()


def test_a_rule_that_spoils_a_written_input_is_not_said_simply_to_hold():
    @torch.library.custom_op("dx_tests::counting", mutates_args=["total"])
    def counting(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        total.add_(x.sum(0))
        return x * 2

    counting.register_fake(lambda x, total: x * 2)
    with dx.try_rule(counting, "S(0), R -> S(0)"):
        case = case_of("S(0), R -> S(0)", counting, values(4, 2), torch.zeros(2))
    assert "holds only for what the call returns" in case.explain()


def test_the_pick_of_a_step_is_what_the_run_did_after_a_strided_shard():
    table = dx.explore(
        torch.nn.functional.linear, values(2, 4, 6), values(2, 6), inputs="S(1), S(0)"
    )
    case = table[table["output"] == table["result"]]["case"].item()
    steps, candidates = (
        each[each["op"] == "aten.mm.default"] for each in (case.steps(), case.candidates())
    )
    assert candidates[candidates["picked"]]["rule"].item().startswith(steps["target"].item())
