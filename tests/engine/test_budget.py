"""The budget cuts the work, and says what it left out."""

import math

import pytest
import torch

import dtensor_explore as dx

from ..helpers import rules, valid_rules, values


@pytest.mark.slow
def test_the_budget_says_what_it_left_out():
    with pytest.warns(UserWarning, match="left out .* samples; max_samples="):
        found = dx.explore("max_pool2d", dispatch=False)
    assert found["sample_id"].nunique() == 32
    assert found["args"].nunique() >= 16
    assert "left out" in found.dx.summary()
    with pytest.warns(UserWarning, match="left out .* sources .* max_sources"):
        wide = dx.explore(torch.cat, [values(4, 2)] * 12, dispatch=False)
    assert {", ".join([p] * 12) + f" -> {p}" for p in ("S(1)", "P(sum)")} <= rules(wide, "correct")
    assert ", ".join(["R"] * 11 + ["P(max)"]) + " -> P(max)" in valid_rules(wide)


@pytest.mark.slow
def test_a_huge_opinfo_sample_is_left_out_unasked():
    with pytest.warns(UserWarning, match="left out .* samples"):
        found = dx.explore("grid_sampler_3d", inputs="R, R", dispatch=False)
    assert max(case.sample_info.sample.tensors[0].numel() for case in found["case"]) < 2**20


def test_max_sources_lifts_the_budget():
    found = dx.explore(torch.mul, values(2), values(2), max_sources=math.inf, dispatch=False)
    assert found["source"].nunique() == 36
