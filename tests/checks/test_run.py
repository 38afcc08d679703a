"""`dx.run`: a function or a torchrun script, its DTensor calls, and its reference."""

import re
import resource
import signal
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)

import dtensor_explore as dx
from dtensor_explore.checks import watching
from dtensor_explore.checks.judging import TensorArgument, smaller_call

from ..helpers import noise
from .test_check import X, stack, tp


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def training(steps, mistake=1.0):
    model = tp(stack(1)(), line())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    for _ in range(steps):
        loss = model(X).square().mean()
        (loss * mistake ** (dist.get_world_size() - 1)).backward()
        gradient = model[0].up.weight.grad
        optimizer.step()
        optimizer.zero_grad()
    return {"weights": model.state_dict(), "gradient": gradient, "loss": loss.item(), "of": "tp"}


@pytest.mark.slow
def test_results_are_made_whole_and_compared_with_the_reference():
    report = dx.run(training, 3, reference=training)
    report.assert_ok()
    assert report.results[1]["weights"]["0.up.weight"].shape == (16, 8)
    calls = report.calls
    assert set(calls["dispatch"]) == {"ok"} and set(calls["phase"]) == {"forward", "backward"}
    assert calls["line"].str.contains("test_(?:run|check).py").all()
    assert calls.query("op == 'aten.addcdiv_.default'")["count"].min() == 3
    for case in calls.drop_duplicates("op")["case"]:
        assert "program's own values" in case.explain() and "import torch" in case.repro()
    wrong = dx.run(training, 1, 1.001, reference=training)
    assert wrong.outcome == "wrong" and "result `gradient`" in wrong.explain()


def test_a_large_call_is_judged_as_it_is_and_its_case_is_smaller():
    wholes = noise(2001, 64), noise(2001, 64, seed=1) + torch.linspace(0, 9, 2001)[:, None]

    def program():
        x, y = (distribute_tensor(whole, line(), [Shard(0)]) for whole in wholes)
        x.view(2001, 8, -1).softmax(0)
        return F.mse_loss(x, y)

    report = dx.run(program)
    assert report.outcome == "wrong" and report.calls["resized"].all()
    assert report.calls["reason"].str.contains(r"smaller sizes than f32\[2001").all()
    (case,) = report.calls.dx.faults()["case"]
    assert "mse_loss" in case.explain() and "mse_loss" in case.repro()
    assert "F.mse_loss(x, y)" in report.explain()
    assert "bytes: aten._softmax.default" in report.explain()
    whole = F.mse_loss(*wholes)
    stated = float(re.search(r"differ by up to (\S+)\.", report.explain())[1])
    assert stated == pytest.approx(abs(float(report.results[0] - whole)), rel=0.1)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_smaller_sizes_keep_their_remainders_and_products(ranks):
    tensor = TensorArgument((1001, 4096), (4096, 1), torch.float32, None)
    (small, target), _ = smaller_call(((tensor, [1001, 32, 128]), {}), 0, (ranks,))
    assert small.numel == torch.Size(target).numel() < tensor.numel
    assert [size % ranks for size in target] == [1001 % ranks, 32 % ranks, 128 % ranks]


def test_a_call_that_cannot_be_checked_is_untested_and_counted():
    def program():
        torch.empty_like(distribute_tensor(X, line(), [Replicate()]))

    report = dx.run(program)
    assert list(report.calls["verdict"]) == ["untested"] and "1 untested" in report.explain()
    assert report.outcome == "inconclusive"


def test_item_of_a_partial_sum_is_wrong():
    def program(placement):
        return distribute_tensor(torch.arange(4.0), line(), [placement]).sum().item()

    report = dx.run(program, Shard(0))
    assert (report.outcome, report.results) == ("wrong", [1, 5])
    assert "full_tensor()" in report.explain()
    (case,) = report.calls.dx.faults()["case"]
    assert case.explain() and case.repro()
    assert dx.run(program, Replicate()).outcome == "ok"


def test_a_returned_dtensor_whose_replicas_differ_is_wrong():
    report = dx.run(lambda: DTensor.from_local(X + dist.get_rank(), line(), [Replicate()]))
    assert report.outcome == "wrong" and "replica on rank 0" in report.explain()


def test_nothing_to_compare_with_a_reference_is_inconclusive():
    assert dx.run(lambda: None, reference=lambda: None).outcome == "inconclusive"

    def only_rank_0_returns():
        sharded = distribute_tensor(X, line(), [Shard(0)])
        return None if dist.get_rank() else sharded

    assert "do not return the rest" in repr(dx.run(only_rank_0_returns).results[0])


def test_bad_input_is_named():
    for words, arguments, options in [
        ("no script at", ["nowhere.py --lr 1"], {}),
        ("function or the path", [3], {}),
        ("returns nothing to compare", [__file__], {"reference": print}),
        ("world of one rank", [lambda: 1], {"reference": lambda: 1 / 0}),
        ("cannot be sent back", [lambda: (n for n in "ab")], {}),
    ]:
        with pytest.raises(dx.ExploreError, match=words):
            dx.run(*arguments, **options)


def placed(tensor, placement):
    return distribute_tensor(tensor, line(), [placement])


def stale_cache():
    x = placed(X, Shard(0))
    for k in (2, 3):
        x.topk(k)


def other_floats():
    x = DTensor.from_local(X - 2 * dist.get_rank(), line(), [Partial("max")])
    for value in (-1.0, -2.0, 7.0):
        F.threshold(x, 0.0, value)


def ragged():
    DTensor.from_local(torch.ones(3 + 2 * dist.get_rank()), line(), [Shard(0)]).sum()


def replicas_from_each_rank():
    DTensor.from_local(X + dist.get_rank(), line(), [Replicate()]).sin()


def replicas_taken_for_the_whole():
    DTensor.from_local(X + dist.get_rank(), line(), [Replicate()]).full_tensor()


def a_number_of_its_own():
    placed(X, Replicate()).mul_(dist.get_rank() + 1.0)


def write_to_a_copy(is_used=True):
    x = placed(X, Shard(0))
    x[1].fill_(3)
    if is_used:
        x.full_tensor()


def uneven_mean():
    return F.mse_loss(placed(noise(5), Shard(0)), placed(noise(5, seed=1), Shard(0)))


def on_a_thread():
    thread = threading.Thread(target=uneven_mean)
    thread.start()
    thread.join()


def compiled():
    x = placed(noise(5), Shard(0))
    torch.compile(lambda x: F.mse_loss(x, x * 2), backend="aot_eager")(x)


WRONG = {
    "cache key leaves out `k`": stale_cache,
    "own aten.threshold": other_floats,
    r"not what their placements say: input 0 is S\(0\) of shape \[6\] to rank 0": ragged,
    "not what their placements say.*replicas differ by up to 1": replicas_from_each_rank,
    "in full_tensor .*replicas differ by up to 1": replicas_taken_for_the_whole,
    "the ranks pass it different arguments": a_number_of_its_own,
    r"own aten.select.*copy in place of a view, so the write at .*fill_\(3\)": write_to_a_copy,
    "own aten.mse_loss": on_a_thread,
    "own aten.mse_loss(?s:.*)ran eagerly the first time": compiled,
}


@pytest.mark.parametrize("words", WRONG)
def test_what_the_program_really_computed_is_judged(words):
    report = dx.run(WRONG[words])
    assert report.outcome == "wrong"
    assert re.search(words, report.explain()) and "test_run.py:" in report.explain()
    for case in report.calls.dx.filter(verdict="incorrect")["case"]:
        assert case.explain()


def test_what_only_looks_wrong_is_not():
    def program():
        write_to_a_copy(is_used=False)
        unfilled = DTensor.from_local(X + dist.get_rank(), line(), [Replicate()])
        unfilled.mT.clone().zero_().add_(1)
        if dist.get_rank() == 0:
            placed_alone = DTensor.from_local(X, unfilled.device_mesh, [Shard(0)])
            placed_alone.abs()

    report = dx.run(program)
    report.assert_ok()
    assert "do not all make it" in report.calls.query("op == 'aten.abs.default'")["reason"].item()


def test_what_is_past_the_budget_is_named_and_not_ok(monkeypatch):
    monkeypatch.setattr(watching, "BYTES_FOR_ONE_CALL", 1000)
    monkeypatch.setattr(watching, "BYTES_FOR_THE_REST", 0)

    def program():
        for _ in range(100):
            placed(X, Shard(0)).neg()
        placed(noise(100, 100), Shard(0)).exp()

    report = dx.run(program)
    assert report.outcome == "inconclusive" and "past the budget" in report.explain()
    report.assert_ok(allow="aten.exp*")
    assert report.calls.query("count == 100")["compared"].item() == 7


def test_plain_parameters_that_part_are_named_until_allowed():
    def program(reduced):
        torch.manual_seed(0)
        model = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8) for name in ("router", "experts")})
        model["experts"](model["router"](X + dist.get_rank())).square().mean().backward()
        for name in reduced:
            for parameter in model[name].parameters():
                dist.all_reduce(parameter.grad)
        torch.optim.SGD(model.parameters(), lr=1e-3).step()

    dx.run(program, ["router", "experts"]).assert_ok()
    report = dx.run(program, ["router"])
    assert report.outcome == "inconclusive" and "`experts.weight`" in report.explain()
    report.assert_ok(allow=["experts.*"])
    with pytest.raises(AssertionError):
        dx.run(program, []).assert_ok(allow=["experts.*", "router.*"])  # nothing else was seen


@pytest.mark.slow
@pytest.mark.parametrize("mistake", ["", "no broadcast", "weights copied", "a mesh each"])
def test_copies_that_are_out_of_step_are_named(mistake):
    def program():
        torch.manual_seed(dist.get_rank() if mistake == "no broadcast" else 0)
        weight = torch.randn(X.shape)
        if mistake == "a mesh each":
            weight = distribute_tensor(
                weight, init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))["b"]
            )
        weight = torch.nn.Parameter(weight)
        (weight + dist.get_rank()).square().sum().backward()
        if mistake in ("", "no broadcast"):
            dist.all_reduce(weight.grad)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        if mistake == "weights copied":
            optimizer.register_step_post_hook(lambda *_: dist.broadcast(weight.data, 0))
        optimizer.step()

    report = dx.run(program)
    assert report.outcome == ("inconclusive" if mistake else "ok")
    assert ("out of step" in report.explain()) == bool(mistake)


def test_a_program_that_does_nothing_is_not_ok():
    assert dx.run(lambda: None).outcome == "inconclusive"


def test_a_full_temporary_folder_is_not_the_programs_fault():
    def program():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, 2**14))
        placed(noise(100, 100), Shard(0)).exp()

    with pytest.raises(dx.ExploreError, match="temporary folder"):
        dx.run(program)


@pytest.mark.parametrize("as_number", [True, False])
def test_clipping_by_a_local_norm_is_not_ok(as_number):
    def program(is_local):
        gradient = placed(X, Shard(0)) * 2
        for factor in (1.0, None):  # the first step needs no clipping
            norm = (gradient.to_local() if is_local else gradient.full_tensor()).norm()
            gradient.mul_(factor or (1 / norm.item() if as_number else 1 / norm))

    report = dx.run(program, True)
    assert report.outcome == "inconclusive" and "pass it different" in report.explain()
    report.assert_ok(allow=["aten.mul_.*"])
    assert dx.run(program, False).outcome == "ok"


def test_shards_that_are_saved_as_plain_tensors_are_not_ok(tmp_path):
    def program(folder, as_plain):
        weight = placed(X, Shard(0)) * 2
        state = {"weight": weight.to_local() if as_plain else weight, "step": torch.tensor(3)}
        dcp.save(state, checkpoint_id=folder)

    report = dx.run(program, tmp_path / "plain", True)
    assert report.outcome == "inconclusive" and "`weight`: ranks 0 and 1 save" in report.explain()
    assert dx.run(program, tmp_path / "sharded", False).outcome == "ok"


def test_a_fault_in_the_third_step_alone_is_found():
    def program():
        x = DTensor.from_local(X[0] * 0 + 1, line(), [Partial("max")])
        for shift in (0, 0, 1 - 2 * dist.get_rank()):
            x.to_local().mul_(shift or 1)
            F.threshold(x, 0.0, 7.0)

    assert dx.run(program).outcome == "wrong"


def test_a_head_that_is_left_outside_ddp_is_named():
    def program():
        torch.manual_seed(dist.get_rank())
        body = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        model = torch.nn.ModuleDict({"body": body, "head": torch.nn.Linear(8, 1)})
        model["head"](body(X + dist.get_rank())).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    report = dx.run(program)
    assert report.outcome == "inconclusive" and "neither DDP nor FSDP" in report.explain()
    report.assert_ok(allow=["head.*"])
