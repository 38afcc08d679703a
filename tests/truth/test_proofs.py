import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dtensor_explore as dx
from dtensor_explore.placements.notation import parse_layouts
from dtensor_explore.torchapi.sandbox import sandbox
from dtensor_explore.truth.judge import GroundTruth
from dtensor_explore.truth.proofs import Prover

from ..helpers import values

X, Y = values(4, 6), values(4, 6).flip(0) + 1


def row_of(rule, *call, **options):
    table = dx.explore(*call, inputs=rule.split(" -> ")[0], **options)
    return table[table["rule"] == rule].iloc[0]


@pytest.mark.parametrize(
    ("rule", "call"),
    [
        ("P(max), R -> P(max)", (torch.add, X, Y)),
        ("S(1), S(0) -> P(sum)", (torch.mm, X, Y.T)),
        ("S(1) -> P(avg)", (torch.mean, X, 1)),
        ("P(sum) -> P(sum)", (torch.cumsum, X, 1)),
        ("P(max) -> P(max)", (torch.sigmoid, X)),
        ("S(0) -> S(0)", (torch.softmax, X, 1)),
        ("S(0) -> S(0)", (F.pad, X, (1, 2))),
        ("S(1), S(1) -> P(sum)", (F.conv1d, values(2, 2, 5), values(4, 2, 2), None, 2, 1)),
        ("R, S(1) -> S(1)", (lambda x, w: F.silu(x @ w), X, Y.T)),
    ],
)
def test_true_rules_are_proved(rule, call):
    assert row_of(rule, *call).proved


@pytest.mark.parametrize(
    ("rule", "call"),
    [
        ("P(max) -> P(max)", (F.threshold, X, 3.3, 3.31)),
        ("P(sum) -> P(sum)", (lambda x: torch.where((3 * x - 100).abs() < 0.01, 0 * x, x), X)),
        ("P(sum) -> P(sum)", (lambda x: (x * 1e-4).clamp(max=5e3), X)),
    ],
)
def test_the_solver_refutes_what_trials_pass(rule, call, tmp_path):
    assert row_of(rule, *call, prove=False).valid
    row = row_of(rule, *call)
    assert (row.valid, row.proved, row.refuted_by) == (False, False, "solver")
    assert "solver found a counterexample" in pickle.loads(pickle.dumps(row.case)).explain()
    with pytest.raises(AssertionError):
        exec(row.case.repro(), {})


def test_a_kernel_that_leaves_torch_is_not_proved():
    row = row_of("P(sum) -> P(sum)", lambda x: x * float(x.numpy().size), X)
    assert not row.proved


@pytest.mark.parametrize(
    ("rule", "function", "tensor"),
    [
        ("P(max) -> P(max)", lambda x: x.int(), torch.arange(4)),
        ("P(max) -> P(max)", lambda x: x.cumsum(0, dtype=torch.int32)[:1], torch.arange(4)),
        ("P(sum) -> P(sum)", lambda x: x.half().float(), X[0]),
    ],
)
def test_a_cast_that_loses_values_is_not_proved(rule, function, tensor):
    assert not row_of(rule, function, tensor).proved


def test_a_rare_value_of_the_sample_is_tried_in_an_opaque_kernel():
    @torch.library.custom_op("test_proofs::has_end", mutates_args=())
    def has_end(tokens: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy((tokens.numpy() == 50256).any(-1))

    has_end.register_fake(lambda tokens: tokens.new_empty(tokens.shape[:-1], dtype=torch.bool))
    tokens = torch.arange(256).view(4, 64)
    tokens[0, [5, 60]] = 50256
    with dx.try_rule(has_end, ["S(1) -> R", "S(0) -> S(0)"]):
        assert row_of("S(1) -> R", has_end, tokens).verdict == "incorrect"
        true = row_of("S(0) -> S(0)", has_end, tokens)
    assert true.verdict == "correct" and not true.proved


def test_proofs_repeat_and_show():
    first, second = (dx.explore(torch.add, X[0], Y[0]) for _ in range(2))
    assert first.drop(columns="case").equals(second.drop(columns="case"))
    assert first["valid"][first["proved"]].all() and "are proved" in first.dx.summary()
    case = first.dx.filter(rule="P(max), R -> P(max)")["case"].item()
    assert "max(a, b) + c = max(a + c, b + c)" in case.explain()
    assert not dx.explore(torch.add, X[0], Y[0], prove=False)["proved"].any()


STEPS = [
    torch.relu,
    torch.neg,
    torch.abs,
    torch.tanh,
    torch.floor,
    torch.square,
    lambda x: x + 1,
    lambda x: x * 3,
    lambda x: x.cumsum(0),
    lambda x: x.flip(1),
    lambda x: x.clamp(max=2),
    lambda x: x.sort(1).values,
    lambda x: x - x.mean(1, keepdim=True),
    lambda x: x.amax(0, keepdim=True).expand_as(x),
    lambda x: x.clone().mul_(2).T.contiguous().T,
]


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3))
def test_no_rule_that_a_trial_refutes_is_proved(steps):
    """The prover is asked directly, so no trial has weeded the false rules out."""

    def function(x):
        for step in steps:
            x = step(x)
        return x

    table = dx.explore(function, values(4, 2), dispatch=False, prove=False)
    false = table[table["valid"].eq(False).fillna(False)]
    with sandbox():
        prover = Prover(GroundTruth(table["case"].iloc[0].sample_info.sample, (2,), 0))
        for row in false.itertuples():
            answer = prover.decide(parse_layouts(row.source), 0, parse_layouts(row.output)[0])
            assert answer is not True, row.rule
    assert len(false)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(-4000, 4000), st.sampled_from(["P(sum)", "P(max)", "P(min)"]))
def test_a_planted_notch_is_never_proved(at, placement):
    def notched(x):
        return torch.where((x - at - 0.3).abs() < 0.01, x + 50, x)

    assert not row_of(f"{placement} -> {placement}", notched, X[0], dispatch=False).valid


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_goes_to_the_solver_too(dtype):
    x = torch.ones(4, dtype=dtype)
    assert row_of("P(max) -> P(max)", F.threshold, x, 10.0, 11.0).verdict == "incorrect"
    assert row_of("S(0) -> S(0)", F.silu, x).proved


@pytest.mark.parametrize(("beta", "threshold"), [(2, 2), (1, 8), (10, 1), (-1, 2)])
def test_a_jump_where_two_branches_meet_is_found(beta, threshold):
    assert row_of("P(max) -> P(max)", F.softplus, X[0], beta, threshold).refuted_by == "solver"


def test_a_limit_that_python_checks_is_passed_on_one_rank():
    def zeroed_if_large(x):
        return x * (x.abs().max().item() < 1000)

    assert row_of("S(0) -> S(0)", zeroed_if_large, X[0]).verdict == "incorrect"
