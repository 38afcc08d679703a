"""`dx.run`: a function or a torchrun script, its DTensor calls, and its reference."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

import dtensor_explore as dx
from dtensor_explore.checks.command import run_command
from dtensor_explore.checks.smaller_calls import TensorArgument, smaller_call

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


def test_results_are_made_whole_and_compared_with_the_reference():
    report = dx.run(training, 3, reference=training)
    report.assert_ok()
    assert report.results[1]["weights"]["0.up.weight"].shape == (16, 8)
    calls = report.calls
    assert set(calls["dispatch"]) == {"ok"} and set(calls["phase"]) == {"forward", "backward"}
    assert calls["line"].str.contains("test_(?:run|check).py").all()
    assert calls.query("op == 'aten.addcdiv_.default'")["count"].min() == 3
    wrong = dx.run(training, 1, 1.001, reference=training)
    assert wrong.outcome == "wrong" and "result `gradient`" in wrong.explain()


def test_a_large_call_is_checked_smaller_and_keeps_its_fault():
    def program():
        x, y = (distribute_tensor(torch.randn(2001, 64), line(), [Shard(0)]) for _ in range(2))
        F.mse_loss(x, y)
        x.view(2001, 8, -1).softmax(0)

    report = dx.run(program)
    assert report.outcome == "wrong" and report.calls["resized"].all()
    assert report.calls["reason"].str.contains(r"smaller sizes than \[2001").all()
    (case,) = report.calls.dx.faults()["case"]
    assert "mse_loss" in case.explain() and "mse_loss" in case.repro()
    assert "F.mse_loss(x, y)" in report.explain()
    assert "bytes: aten._softmax.default" in report.explain()


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_smaller_sizes_keep_their_remainders_and_products(ranks):
    tensor = TensorArgument((1001, 4096), (4096, 1), torch.float32, (), None)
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


SCRIPT = """
import argparse, atexit, sys
import torch, torch.distributed as dist
from beside_the_script import GREETING

parser = argparse.ArgumentParser()
parser.add_argument("--status", type=int, default=0)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
atexit.register(print, "goodbye")
dist.init_process_group("nccl")
total = torch.ones(1, device=args.device)
dist.all_reduce(total)
print(GREETING, dist.get_rank(), total.item())
dist.destroy_process_group()
sys.exit(args.status)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "beside_the_script.py").write_text("GREETING = 'hello'")
    (tmp_path / "my train.py").write_text(SCRIPT)
    return tmp_path / "my train.py"


def test_a_script_runs_as_under_torchrun(script):
    with pytest.warns(UserWarning, match="asks for NCCL and gets gloo") as told:
        report = dx.run(script)
    assert (report.outcome, len(told)) == ("ok", 1)
    assert report.output == ["hello 0 2.0\ngoodbye\n", "hello 1 2.0\ngoodbye\n"]
    assert report.collectives["line"].tolist() == [f"{script}:13"]


@pytest.mark.filterwarnings("ignore:.*NCCL")
def test_a_script_that_fails_or_needs_a_gpu(script):
    failed = dx.run(script, "--status", 3)
    assert failed.outcome == "raises" and "SystemExit: 3" in failed.explain()
    with pytest.raises(dx.ExploreError, match=r"needs a GPU.*train.py:12"):
        dx.run(script, "--device", "cuda")


OWN_OP = """
import sys, torch, torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import register_sharding

@torch.library.custom_op("of_the_script::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)

running_sum.register_fake(lambda x: torch.empty_like(x))
op = torch.ops.of_the_script.running_sum.default
register_sharding(op)(lambda x: [([Shard(0)], [Shard(0)])])
running_sum(distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)]))
log = open(sys.argv[1], "a")
log.write("left open")
sys.exit()
"""


def test_a_false_rule_that_the_script_registers_is_found(tmp_path):
    (tmp_path / "own.py").write_text(OWN_OP)
    report = dx.run(tmp_path / "own.py", tmp_path / "log")
    assert report.outcome == "wrong" and "own.py:13" in report.explain()
    (case,) = report.calls.dx.faults()["case"]
    assert case.rule == "S(0) -> S(0)"
    assert (tmp_path / "log").read_text() == "left open" * 2


def test_bad_input_is_named(script):
    for words, arguments, options in [
        ("no script at", ["nowhere.py --lr 1"], {}),
        ("function or the path", [3], {}),
        ("returns nothing to compare", [script], {"reference": print}),
        ("world of one rank", [lambda: 1], {"reference": lambda: 1 / 0}),
        ("cannot be sent back", [lambda: (n for n in "ab")], {}),
    ]:
        with pytest.raises(dx.ExploreError, match=words):
            dx.run(*arguments, **options)


@pytest.mark.parametrize("status", [0, 1])
def test_the_command_prints_each_ranks_output_and_has_an_exit_status(script, status, capsys):
    arguments = ["--nproc-per-node=3", str(script), "--status", str(status)]
    assert run_command(arguments, dx.run) == status
    printed = capsys.readouterr()
    assert "[rank 2] hello 2 3.0" in printed.out and "gets gloo" in printed.err
