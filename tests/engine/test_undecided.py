"""No difference is excused as rounding, and an undecided trial or run is no evidence."""

import pytest
import torch

import dtensor_explore as dx

from ..helpers import row


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def outcomes(parallel, *args, reference, inputs="S(0)"):
    table = dx.explore(parallel, *args, reference=reference, inputs=[inputs] * len(args))
    return set(table["dispatch"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_mask_at_the_limit_of_its_dtype_hides_no_false_rule(dtype):
    def causal(x):
        upper = torch.ones_like(x, dtype=torch.bool).triu(1)
        return (x * 0.3).masked_fill(upper, torch.finfo(x.dtype).min)

    table = dx.explore(causal, randn(4, 6).to(dtype))
    assert set(table[table["valid"]]["source"]) == {"R", "P(avg)", "P(min)", "P(max)"}
    assert table.dx.faults().empty


@pytest.mark.slow
def test_a_rule_that_rounding_leaves_open_is_untested_and_says_why():
    def noise_only(x):
        return ((x * 0.1 + 1000).sum(1) * 1e4).sin()

    table = dx.explore(noise_only, randn(4, 6), inputs="P(sum)")
    found = row(table, "P(sum) -> P(max)")
    assert found.verdict == "untested"
    assert "trials were undecided" in found.reason


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_rule_that_is_false_in_float32_is_false_in_half_precision(dtype):
    table = dx.explore(torch.mean, randn(1001, 4).to(dtype), 0, inputs="S(0)")
    assert row(table, "S(0) -> P(avg)").verdict == "invalid"


def test_a_comparison_with_a_number_that_the_dtype_cannot_hold_is_exact():
    table = dx.explore(torch.ne, randn(4, 6).bfloat16(), 3000, inputs="P(max)")
    assert not table["valid"].any()


def test_bytes_are_tried_up_to_their_limits():
    pixels = torch.arange(24, dtype=torch.uint8).reshape(4, 6) * 5
    table = dx.explore(torch.add, pixels, pixels.flip(0), inputs=["P(max), R", "P(sum), P(sum)"])
    assert row(table, "P(max), R -> P(max)").refuted_by == "integer limits"
    assert row(table, "P(sum), P(sum) -> P(sum)").valid


def test_ranks_that_overflow_are_wrong():
    x = torch.tensor([[1e5, -2e5], [3e5, 1.0]])
    assert outcomes(lambda x: x.half().float(), x, reference=lambda x: x * 1) == {"wrong"}


def test_nan_does_not_pass_for_the_infinity_of_the_reference():
    x = torch.ones(4, 2)
    assert outcomes(lambda x: (x - x) / 0, x, reference=lambda x: x / 0) == {"wrong"}


@pytest.mark.parametrize("error", [1.002, 1.02])
def test_a_small_bias_in_half_precision_is_wrong(error):
    x = randn(4, 6).bfloat16()
    assert outcomes(lambda x: x.tanh() * error, x, reference=torch.tanh) == {"wrong"}


def test_an_input_that_only_the_ranks_write_to_is_wrong():
    table = dx.explore(lambda x: x.mul_(2), randn(4, 6), reference=lambda x: x * 2, inputs="S(0)")
    assert set(table["dispatch"]) == {"wrong"}
    assert "input 0 is written to" in table.dx.faults()["reason"].iloc[0]


def test_a_rule_that_gives_an_unused_output_no_placement_is_explored():
    def frozen_weight(g, x, rstd, w):
        return torch.ops.aten._fused_rms_norm_backward(g, x, [4], rstd, w, [True, False])[0]

    args = randn(2, 2, 4), randn(2, 2, 4, seed=1), torch.ones(2, 2, 1), randn(4)
    table = dx.explore(frozen_weight, *args, inputs=["S(0)S(1)"] * 3 + ["RR"], mesh=(2, 2))
    assert "untested" not in set(table["verdict"])


def test_a_needless_gather_of_a_view_is_a_missing_rule():
    table = dx.explore(torch.reshape, randn(6, 4), [2, 12], inputs="S(1)")
    assert row(table, "S(1) -> _S(1, 3)").verdict == "missing"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_flag_that_is_computed_in_half_precision_is_judged(dtype):
    table = dx.explore(lambda x: x * 2 > 0, randn(4, 4).to(dtype), inputs=["P(sum)", "S(0)"])
    assert set(table[table["valid"]]["rule"]) == {"S(0) -> S(0)"}


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
def test_a_mask_held_as_floats_does_not_drown_a_false_rule(fill):
    def centred(x, mask):
        return (x - x.mean(0) + (1 - mask) * fill).softmax(-1)

    mask = torch.tensor([[1.0, 1, 1, 0]] * 4)
    found = row(
        dx.explore(centred, torch.ones(4, 4), mask, inputs="S(0), S(0)"), "S(0), S(0) -> S(0)"
    )
    assert found.verdict == "invalid"
    assert found.case.explain()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [4, 50])
def test_a_product_that_leaves_its_range_is_no_fault(rows, dtype):
    table = dx.explore(torch.prod, randn(rows, 4).to(dtype), inputs="S(0)")
    assert row(table, "S(0) -> P(product)").verdict == "correct"


def test_pieces_that_overflow_in_float16_are_no_fault():
    table = dx.explore(
        torch.mul, randn(4, 4).half(), randn(4, 4, seed=1).half(), inputs="P(sum), R"
    )
    assert row(table, "P(sum), R -> P(sum)").verdict == "correct"


def test_an_overflow_that_only_the_ranks_make_is_wrong_in_float16_too():
    x = torch.full((4, 2), 181.0).half()
    assert outcomes(lambda x: (x * x + x * x + x) / 2, x, reference=lambda x: x * x) == {"wrong"}


def test_a_function_whose_run_is_undecided_is_untested():
    table = dx.explore(
        lambda x: (x * 1e8).sin(), randn(4, 4), reference=lambda x: (x * 1e8).cos(), inputs="S(0)"
    )
    assert row(table, "S(0) -> S(0)").verdict == "untested"
    assert "No fault" not in table.dx.summary()


@pytest.mark.parametrize(
    ("function", "reference", "x"),
    [
        (lambda x: (x * x).mean(1) - x.mean(1) ** 2, lambda x: x.var(1, False), randn(4, 32) + 5),
        (lambda x: (1 + x.exp()).log(), torch.nn.functional.softplus, randn(4, 32) * 3),
        (
            lambda x: x * (1 + (x * 0.5**0.5).erf()) / 2,
            torch.nn.functional.gelu,
            randn(4, 32).bfloat16(),
        ),
    ],
)
def test_another_formula_may_lose_more_digits(function, reference, x):
    assert outcomes(function, x, reference=reference) == {"ok"}


def test_a_cast_that_the_reference_lacks_is_not_another_formula():
    x = randn(4, 6).double() / 3
    assert outcomes(lambda x: x.float().double() * 0.3, x, reference=lambda x: x * 0.3) == {"wrong"}


def test_a_rule_that_only_the_calls_own_cast_hides_is_untested():
    table = dx.explore(lambda x: x.bfloat16().mean(0), randn(101, 4), inputs=["S(0)", "S(1)"])
    assert row(table, "S(0) -> P(avg)").verdict == "untested"
    assert row(table, "S(1) -> S(0)").valid


def test_nan_is_tried_on_a_matrix_product():
    table = dx.explore(
        lambda x, w: (x @ w).nan_to_num(), randn(4, 6), randn(6, 4), inputs="S(1), S(0)"
    )
    assert row(table, "S(1), S(0) -> P(sum)").verdict == "invalid"


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x + 200, torch.arange(8, dtype=torch.uint8)),
        (lambda x: x.short(), torch.arange(8) * 4000),
    ],
)
def test_a_result_near_its_limits_is_tried_past_them(function, x):
    table = dx.explore(function, x, inputs="P(max)")
    assert row(table, "P(max) -> P(max)").refuted_by.startswith("integer limits")


def test_the_rounding_of_large_pieces_by_a_cast_is_no_fault():
    table = dx.explore(lambda x: x.bfloat16().float() - x, torch.ones(4), inputs="P(sum)")
    assert "incorrect" not in set(table["verdict"])
