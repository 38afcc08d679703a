"""Faults that only DTensor's own dispatcher shows. Each is checked on gloo in test_gloo.py too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dtensor_explore as dx

from ..helpers import labelled, row, rules, values


def write_to_a_slice(x):
    x[2:5].mul_(2)
    return x


def loss_gradient(x, y):
    return torch.autograd.grad(F.mse_loss(x, y), x)


CALLS = {  # the call, its source, the outcome, and a word of the reason
    "values": ((F.mse_loss, values(7), values(7, seed=1)), "S(0), S(0)", "wrong", "values"),
    "dtype": ((torch.add, torch.arange(6), torch.arange(6)), "P(sum), R", "wrong", "dtype"),
    "shape": ((lambda x: x.squeeze_(0), values(1, 6)), "R", "wrong", "shape"),
    "local shape": (
        (F.conv1d, values(2, 3, 5), values(6, 3, 2)),
        "R, S(0)",
        "wrong",
        "holds shape",
    ),
    "replicas": ((F.conv1d, values(2, 3, 5), values(6, 3, 2)), "R, P(sum)", "wrong", "replicas"),
    "fill": ((lambda x: x.fill_(2.0), values(3, 2)), "P(sum)", "wrong", "values"),
    "lost write": ((write_to_a_slice, values(6, 2)), "S(0)", "wrong", "values"),
    "gradient inside": (
        (loss_gradient, values(6).requires_grad_(), values(6, seed=1)),
        "S(0), S(0)",
        "wrong",
        "values",
    ),
    "hidden by the sample": ((F.threshold, torch.ones(6), 0.0, 5.0), "P(min)", "wrong", "values"),
    "refusal": ((torch.Tensor.abs_, values(6)), "P(sum)", "raises", "in-place"),
    "one rank fails": ((torch.amin, values(1, 4), 0), "S(0)", "diverges", "rank 1"),
    "redistributes": ((torch.mean, values(7, 2)), "S(0)", "ok", ""),
    "max is scattered": ((torch.add, values(4, 2), values(4, 2)), "P(max), S(0)", "ok", ""),
    "masked lookup": (
        (lambda i, w: F.embedding(i, w).tanh(), torch.tensor([6, 0]), values(7, 2)),
        "R, S(0)",
        "ok",
        "",
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_outcomes(name):
    call, source, outcome, word = CALLS[name]
    found = dx.explore(*call, inputs=source)
    assert set(found["dispatch"]) == {outcome}
    faulty = found[found["verdict"] == "incorrect"]
    if outcome == "wrong":
        assert list(faulty["output"]) == list(faulty["result"]) != []
    elif outcome != "diverges":
        assert faulty.empty
    assert found["reason"].str.contains(word).any()
    steps = found.iloc[0].case.steps()
    assert steps["first_wrong"].sum() == (outcome != "ok")


def test_a_rank_that_waits_for_a_failed_one_does_not_hang():
    found = dx.explore(lambda x: x.amax(0).sin(), values(1, 4), inputs="S(0)")
    assert set(found["dispatch"]) == {"diverges"}
    assert "waits in" in found.iloc[0].reason
    assert "1 source(s) on which the ranks diverge" in found.dx.summary()


def test_a_suspected_fault_is_confirmed_without_dispatch():
    found = dx.explore(F.threshold, values(6), 0.0, 5.0, dispatch=False)
    assert row(found, "P(max) -> P(max)").dispatch == "wrong"
    assert row(found, "S(0) -> S(0)").dispatch == "skipped"


def test_a_handler_that_does_extra_work_is_correct():
    found = row(dx.explore(torch.argmax, values(6, 3), 0, inputs="S(0)"), "S(0) -> R")
    assert (found.verdict, found.valid) == ("correct", False)
    assert "handler" in found.reason


@pytest.mark.parametrize("make", [torch.zeros, torch.ones, values])
def test_bland_values_hide_no_wrong_gradient(make):
    found = dx.explore(F.mse_loss, make(4), make(4), inputs="S(0), S(0)", backward=True)
    assert rules(found, "incorrect") == {"S(0), S(0) -> P(avg)"}


@pytest.mark.parametrize("op", [torch.argmax, torch.argmin])
def test_a_handler_faces_ties_that_the_sample_lacks(op):
    found = dx.explore(op, values(3, 6))
    assert rules(found, "incorrect") == {"S(1) -> R"}
    assert row(found, "S(0) -> R").verdict == "correct"


def test_backward_names_the_gradient():
    call = (F.mse_loss, values(6, 2), values(6, 2, seed=1))
    assert not rules(dx.explore(*call, inputs="S(0), S(0)"), "incorrect")
    found = row(dx.explore(*call, inputs="S(0), S(0)", backward=True), "S(0), S(0) -> P(avg)")
    assert found.verdict == "incorrect"
    assert "gradient of input 0" in found.reason
    steps = found.case.steps()
    assert steps.loc[steps["first_wrong"], "op"].tolist() == ["aten.mse_loss_backward.default"]


def test_right_gradients_raise_no_alarm():
    assert set(dx.explore(torch.mm, values(3, 4), values(4, 5), backward=True)["dispatch"]) == {
        "ok"
    }
    integers = dx.explore(torch.neg, torch.arange(4), backward=True)
    assert "gradients were not compared" in row(integers, "R -> R").reason


def test_modules_with_replicated_or_placed_parameters():
    mlp = nn.Sequential(nn.Linear(4, 8, bias=False), nn.GELU(), nn.Linear(8, 4, bias=False))
    assert "S(0) -> S(0)" in rules(dx.explore(mlp, values(6, 4), backward=True), "correct")
    found = dx.explore(mlp, values(6, 4), inputs="R, S(0), S(1)", backward=True)
    assert rules(found, "correct") == {"R, S(0), S(1) -> P(sum)"}


def test_a_modules_buffers_are_compared():
    module = nn.BatchNorm1d(4)
    found = dx.explore(module, values(6, 4), inputs=["R", "S(1)"])
    assert rules(found, "incorrect") == {"S(1) -> S(1)"}
    fault = row(found, "S(1) -> S(1)")
    assert "running_mean" in fault.reason
    assert (fault.shapes, fault.target, len(fault.case.inputs)) == ("f32[6,4]", "S(1)", 1)
    with pytest.raises(AssertionError, match="not close"):
        exec(fault.case.repro(), {})
    assert not module.running_mean.any()


def test_the_gradients_of_replicated_parameters_are_compared():
    module = nn.Embedding(50, 4, scale_grad_by_freq=True)
    found = dx.explore(module, torch.arange(8), inputs="S(0)", backward=True)
    fault = row(found, "S(0) -> S(0)")
    assert fault.verdict == "incorrect"
    assert "the module's weight" in fault.reason
    with pytest.raises(AssertionError, match="not close"):
        exec(fault.case.repro(), {})


def test_a_fault_in_a_custom_backward_gets_no_repro_that_passes():
    class Masked(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.neg())

        @staticmethod
        def backward(_, gradient):
            return write_to_a_slice(-gradient)

    fault = row(dx.explore(Masked.apply, values(6, 2), backward=True), "S(0) -> S(0)")
    assert fault.verdict == "incorrect"
    with pytest.raises(dx.ExploreError, match="custom backward"):
        fault.case.repro()


def test_vmap():
    found = dx.explore(torch.vmap(torch.dot), values(4, 3), values(4, 3), inputs="S(0), S(0)")
    assert row(found, "S(0), S(0) -> S(0)").valid


def test_arguments_that_share_memory_are_reported():
    x = values(4)
    with pytest.warns(UserWarning, match="share memory"):
        dx.explore(lambda a, b: a.add_(1) + b, x, x, inputs="R, R")


def test_ranks_do_not_share_a_functions_state():
    count = torch.zeros(())

    def step(x):
        count.add_(1)
        return x.softmax(0) * count  # a rank waits in between

    assert set(dx.explore(step, values(4, 2))["dispatch"]) == {"ok"}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_module_that_keeps_a_computed_weight():
    found = dx.explore(nn.utils.weight_norm(nn.Linear(3, 3)), values(4, 3))
    assert row(found, "S(0) -> S(0)").verdict == "correct"


def test_steps_show_each_call():
    found = dx.explore(lambda x, w: (x @ w).tanh(), values(3, 4), values(4, 5), inputs="S(1), S(0)")
    mm, tanh = found.iloc[0].case.steps().itertuples()
    assert (mm.op, mm.source, mm.result, mm.collectives) == (
        "aten.mm.default",
        "S(1), S(0)",
        "P(sum)",
        "",
    )
    assert mm.local_call == "aten.mm.default(f32[3,2], f32[2,5])"
    assert tanh.source == "P(sum)" != tanh.target
    assert "reduce" in tanh.collectives


def test_explain_tells_the_ways_of_not_using_a_rule_apart():
    def explained(rule, *call):
        return row(dx.explore(*call), rule).case.explain()

    assert "no rule at all" in explained("S(0) -> S(0)", labelled, values(4), "a")
    moved = explained("P(avg) -> P(avg)", torch.sum, values(4))
    assert "redistributes first" in moved
    assert "all_reduce" in moved
    assert "raises" in explained("S(1) -> S(0)", torch.squeeze, values(2, 1, 4))


def test_strides():
    odd = values(60).as_strided((2, 5, 6), (1, 12, 2))
    found = row(dx.explore(torch.abs, odd, inputs="R"), "R -> R")
    assert (found.strides, found.verdict) == ("mismatch", "correct")
    assert found.case.inputs[0].stride() == (1, 12, 2)
    assert "(1, 12, 2)" in found.case.explain()
    assert "(30, 6, 1)" in found.case.explain()
    assert set(dx.explore(torch.abs, odd.contiguous())["strides"]) == {"ok"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linalg.eigh", "topk", "linalg.svd", "linalg.inv"])
def test_open_answers_raise_no_alarm(name):
    assert not rules(dx.explore(name, max_samples=3), "incorrect")
