"""Rank processes: how their runs end, what they leave behind, and the fork server."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import dtensor_explore as dx
from dtensor_explore.checks.processes import FORK_SERVER_VARIABLE

from ..helpers import python


def reduce_ones(count=4, **options):
    return dist.all_reduce(torch.ones(count), **options)


def on_rank_1(instead, usual=reduce_ones):
    return lambda: instead() if dist.get_rank() == 1 else usual()


def polling():
    work = reduce_ones(async_op=True)
    while not work.is_completed():
        pass


def unequal_splits():
    dist.all_to_all_single(torch.ones(4), torch.ones(4), [2, 2], [1, 3])


ENDINGS = {
    "rank 1 calls barrier": on_rank_1(dist.barrier),
    "rank 1 calls all_reduce(sum) of 5": on_rank_1(lambda: reduce_ones(5)),
    "rank 1 calls all_reduce(max)": on_rank_1(lambda: reduce_ones(op=dist.ReduceOp.MAX)),
    "to send [4, 12] bytes": unequal_splits,
    "rank 1 has finished": on_rank_1(lambda: None, polling),
    "rank 1 raises ZeroDivisionError": on_rank_1(lambda: 1 / 0),
    "killed by SIGSEGV at /": on_rank_1(lambda: os.kill(os.getpid(), signal.SIGSEGV)),
    "ends its process with status 7 at /": on_rank_1(lambda: os._exit(7)),
    "waits forever for rank 0 in recv": lambda: dist.recv(torch.ones(1), dist.get_rank() ^ 1),
    "waits forever for rank 0 in new_group": on_rank_1(dist.new_group),
}


@pytest.mark.slow
@pytest.mark.parametrize("words", ENDINGS)
def test_ranks_that_part_ways_diverge_with_the_users_line(words):
    children = psutil.Process().children()
    report = dx.run(ENDINGS[words])
    assert report.outcome == "diverges"
    assert words in report.explain() and "test_processes.py:" in report.explain()
    assert psutil.Process().children() == children


@pytest.mark.slow
def test_a_slow_rank_is_no_deadlock():
    def program():
        got = torch.zeros(1)
        work = dist.irecv(got, dist.get_rank() ^ 1)
        if dist.get_rank() == 0:
            time.sleep(2.5)
            dist.send(torch.ones(1), 1)
            work.wait()
        else:
            work.wait()
            dist.send(got + 1, 0)
        return got.item()

    assert dx.run(program).results == [2, 1]


def test_ranks_have_their_own_state_and_listen_on_loopback_only():
    def program():
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        return os.environ["LOCAL_RANK"], torch.rand(()).item(), set(listening)

    first, second = dx.run(program).results
    assert (first[0], second[0]) == ("0", "1") and first[1] != second[1]
    assert first[2] == second[2] == {"127.0.0.1"}
    assert "RANK" not in os.environ


def test_the_callers_own_process_group_is_left_alone():
    dist.init_process_group("fake", rank=3, world_size=8, store=dist.HashStore())
    try:
        assert dx.run(lambda: (reduce_ones(), dist.get_world_size())[1]).results == [2, 2]
        assert dist.get_rank() == 3
    finally:
        dist.destroy_process_group()


SLEEPING = """
import os, signal, sys, torch, dtensor_explore as dx
signal.signal(signal.SIGINT, signal.default_int_handler)
def program():
    with open(sys.argv[1], "a") as file:
        print(os.getpid(), file=file)
    while True:
        torch.distributed.barrier()
dx.run(program)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending, server", [(signal.SIGINT, "0"), (signal.SIGTERM, "0"), (signal.SIGKILL, "1")]
)
def test_no_rank_outlives_its_parent(ending, server, tmp_path):
    (pids := tmp_path / "pids").touch()
    env = {**os.environ, "TMPDIR": str(tmp_path), FORK_SERVER_VARIABLE: server}
    parent = subprocess.Popen([sys.executable, "-c", SLEEPING, pids], env=env)
    try:
        while len(pids.read_text().split()) < 2:
            assert parent.poll() is None
            time.sleep(0.1)
        started = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(ending)
        parent.wait(60)
    finally:
        parent.kill()
    _, left = psutil.wait_procs(started, timeout=5)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []
    assert not list(tmp_path.glob("dtensor-explore-*"))


NOTEBOOK = """
import json, torch, torch.nn.functional as F, dtensor_explore as dx
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import register_sharding
import tests.helpers as helpers

@torch.library.custom_op("notebook::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)
running_sum.register_fake(lambda x: torch.empty_like(x))

@register_sharding(torch.ops.notebook.running_sum.default)
def false_rule(x):
    return [([Shard(0)], [Shard(0)])]

F.relu = lambda x: "patched"
helpers.FLAG = "set"
torch.set_default_dtype(torch.float64)
torch.set_float32_matmul_precision("high")
torch._dynamo.config.recompile_limit = 77

def program():
    x = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    flags = torch.get_float32_matmul_precision(), torch._dynamo.config.recompile_limit
    return torch.ops.notebook.running_sum(x), F.relu(x), helpers.FLAG, *flags

report = dx.run(program)
total, *rest = report.results[0]
print(json.dumps([report.outcome, total.tolist(), str(total.dtype), *rest]))
"""


@pytest.mark.slow
def test_the_fork_server_gets_what_a_notebook_defined():
    done = python(NOTEBOOK, env={**os.environ, FORK_SERVER_VARIABLE: "1"})
    seen = '["wrong", [1.0, 2.0, 1.0, 2.0], "torch.float64", "patched", "set", "high", 77]'
    assert done.stdout.strip() == seen, done.stderr


@pytest.mark.slow
def test_what_cannot_be_carried_to_the_fork_server_is_an_error(monkeypatch):
    monkeypatch.setenv(FORK_SERVER_VARIABLE, "1")
    lock = threading.Lock()
    with pytest.raises(dx.ExploreError, match=r"cannot be carried there.*lock"):
        dx.run(lambda: lock.locked())
    library = torch.library.Library("left_behind", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    try:
        with pytest.raises(dx.ExploreError, match="left_behind::twice cannot be carried"):
            dx.run(lambda: torch.ops.left_behind.twice(torch.ones(1)))
    finally:
        library._destroy()


@pytest.mark.slow
def test_forking_is_safe_after_explore_and_ranks_train_after_a_backward_pass_too():
    """On a CUDA build without a GPU, fake tensors make autograd start threads for eight devices."""
    script = """
import torch, dtensor_explore as dx
from dtensor_explore.checks import processes
torch.set_num_threads(1)
dx.explore(torch.abs, torch.ones(4, 6))
torch.ones((), requires_grad=True).backward()
print(40 if torch.cuda.is_available() else sum(processes._can_fork() for _ in range(40)))

def train():
    torch.ones((), requires_grad=True).backward()

train()
print(dx.run(lambda: (train(), torch.distributed.barrier())).outcome)
"""
    result = python(script)
    assert result.stdout.split() == ["40", "ok"], result.stderr
