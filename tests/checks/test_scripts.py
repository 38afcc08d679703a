"""Scripts as torchrun runs them, those written for GPUs included."""

from pathlib import Path

import pytest

import dtensor_explore as dx
from dtensor_explore.checks.checker import run_command

from ..helpers import loopback_env, python

SCRIPT = """
import argparse, atexit, os, signal, sys
import torch, torch.distributed as dist
from beside_the_script import GREETING

parser = argparse.ArgumentParser()
parser.add_argument("--status", type=int, default=0)
parser.add_argument("--then", default="")
args = parser.parse_args()
atexit.register(print, "goodbye")
dist.init_process_group("nccl")
total = torch.ones(1, device="cuda")
dist.all_reduce(total)
print(GREETING, dist.get_rank(), total.item())
exec(args.then)
dist.destroy_process_group()
sys.exit(args.status)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "beside_the_script.py").write_text("GREETING = 'hello'")
    (tmp_path / "my train.py").write_text(SCRIPT)
    return tmp_path / "my train.py"


def test_a_script_runs_as_under_torchrun(script):
    report = dx.run(script)
    assert report.outcome == "ok" and "ran on the CPU" in report.explain()
    assert report.output == ["hello 0 2.0\ngoodbye\n", "hello 1 2.0\ngoodbye\n"]
    assert report.collectives["line"].tolist() == [f"{script}:13"]
    script.write_text(SCRIPT.replace("all_reduce(total)", "broadcast(total, 0)"))
    again = dx.run(script)
    assert "dist.broadcast(total, 0)" in again.explain()
    assert "dist.all_reduce(total)" in report.explain()


@pytest.mark.slow
def test_the_variables_are_torchruns(tmp_path):
    path = tmp_path / "names.py"
    path.write_text("import os; print(os.environ['RANK'], hash('a'), *sorted(os.environ))")
    flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    real = python("", "-m", "torch.distributed.run", *flags, path, env=loopback_env())
    first, second = (output.split() for output in dx.run(path).output)
    assert set(real.stdout.split()[2:]) <= set(first) and "TORCHELASTIC_RUN_ID" in real.stdout
    assert (first[0], second[0]) == ("0", "1") and first[1] != second[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments, outcome, words",
    [
        (["--status", 3], "raises", "SystemExit: 3"),
        (["--then", "dist.get_rank() and os.abort()"], "diverges", "rank 1 is killed by SIGABRT"),
        (["--then", "dist.get_rank() and os._exit(0)"], "diverges", "with status 0"),
        (["--then", "dist.recv(total, 1 - dist.get_rank())"], "diverges", "waits forever"),
    ],
)
def test_a_script_that_fails(script, arguments, outcome, words):
    report = dx.run(script, *arguments)
    assert report.outcome == outcome and words.lower() in report.explain().lower()


@pytest.mark.slow
def test_what_the_cpu_cannot_do_is_an_error_with_its_line(script):
    with pytest.raises(dx.ExploreError, match=r"needs a real GPU.*at <string>:1"):
        dx.run(script, "--then", "torch.cuda.CUDAGraph()")
    script.write_text(SCRIPT.replace('"nccl"', '"nccl", rank=0, world_size=4'))
    with pytest.raises(dx.ExploreError, match=r"world_size=4, but there are 2"):
        dx.run(script)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tensor_parallel", "fsdp2", "ddp"])
def test_a_script_for_gpus_trains_unchanged(name):
    report = dx.run(Path(__file__).with_name("gpu_scripts") / f"{name}.py", mesh=4)
    report.assert_ok()
    assert "done" in report.output[0] and "written for GPUs" in report.explain()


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
sys.exit()
"""


@pytest.mark.slow
def test_a_false_rule_that_the_script_registers_is_found(tmp_path):
    (tmp_path / "own.py").write_text(OWN_OP)
    report = dx.run(tmp_path / "own.py")
    assert report.outcome == "wrong" and "own.py:13" in report.explain()
    (case,) = report.calls.dx.faults()["case"]
    assert case.rule == "S(0) -> S(0)"


@pytest.mark.slow
def test_python_flushes_a_file_that_the_script_leaves_open(tmp_path):
    (tmp_path / "open.py").write_text("import sys; log = open(sys.argv[1], 'a'); log.write('left')")
    dx.run(tmp_path / "open.py", tmp_path / "log", mesh=1)
    assert (tmp_path / "log").read_text() == "left"


@pytest.mark.slow
def test_the_command_takes_torchruns_flags(script, capsys, monkeypatch):
    monkeypatch.chdir(script.parent)
    script.rename("train.py")
    assert run_command(["--standalone", "--nnodes", "1", "--nproc_per_node=3", "-m", "train"]) == 0
    assert "[rank 2] hello 2 3.0" in capsys.readouterr().out
    assert run_command(["--world-size", "1", "train.py", "--status", "1"]) == 1
    with pytest.raises(dx.ExploreError, match="one machine"):
        run_command(["--nnodes=2", "train.py"])
