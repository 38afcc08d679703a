"""`dx.check` and `dx.run` against torchrun, and their cost for many parameters, ranks and steps.

python benchmarks/check.py [torchrun | sizes | steps ...]
"""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor_explore as dx

GRID = {"dp": 2, "tp": 4}
SCRIPT = """
import sys, torch, torch.distributed as dist
from torch import nn
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(int(sys.argv[1])):
    model(torch.randn(8, 32)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
"""


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def parallelize(model, mesh):
    for block in model:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


def check(width, depth, mesh):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(Block(width) for _ in range(depth)))

    report = dx.check(build, parallelize, torch.randn(8, 8, width), mesh=mesh, split="dp")
    report.assert_ok()
    return report


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def timed(function, *args):
    """The result, the seconds that passed, and the CPU seconds of all processes."""
    start, used = time.perf_counter(), cpu_seconds()
    result = function(*args)
    return result, time.perf_counter() - start, cpu_seconds() - used


def with_peak_memory(function, *args):
    """The result, and the peak in GB of all processes. A shared page counts once (PSS, on Linux)."""
    done, peaks = threading.Event(), [0]

    def watch():
        while not done.wait(0.25):
            with suppress(psutil.Error):
                processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
                infos = [process.memory_full_info() for process in processes]
                peaks.append(sum(getattr(info, "pss", info.uss) for info in infos))

    threading.Thread(target=watch, daemon=True).start()
    try:
        result = function(*args)
        return result, max(peaks) / 1e9
    finally:
        done.set()


def torchrun(script, ranks, *args):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launch += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([*launch, script, *args], check=True, env=os.environ | loopback)


def against_torchrun(folder):
    _, *first = timed(check, 32, 2, GRID)
    report, *later = timed(check, 32, 2, GRID)
    (folder / "repro.py").write_text(report.repro())
    _, wall, cpu = timed(torchrun, folder / "repro.py", 8)
    print(f"8 ranks under torchrun: {wall:.1f} s, {cpu:.1f} s of CPU")
    for name, (own_wall, own_cpu) in {"first": first, "later": later}.items():
        print(
            f"{name} check: {own_wall:.2f} s, {own_cpu:.2f} s of CPU; "
            f"{wall / own_wall:.1f} and {cpu / own_cpu:.1f} times as fast"
        )
    (folder / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "dtensor_explore", "run", folder / "train.py", "100"]
    _, *ours = timed(lambda: subprocess.run(command, check=True, capture_output=True))
    _, *theirs = timed(torchrun, folder / "train.py", 2, "100")
    for name, (wall, cpu) in {"dtensor-explore run": ours, "torchrun": theirs}.items():
        print(f"100 steps on 2 ranks under {name}: {wall:.1f} s, {cpu:.1f} s of CPU", flush=True)


def cost_of_size(width, depth, mesh):
    check(8, 1, {"dp": 1, "tp": 2})  # pays for the imports
    report, wall, cpu = timed(check, width, depth, mesh)
    _, peak = with_peak_memory(check, width, depth, mesh)  # apart, as watching takes time
    count = sum(torch.Size(shape).numel() for shape in report.parameters["shape"])
    return (
        f"{count / 1e6:5.2f}M parameters, {depth:2} blocks, mesh {mesh}: {wall:5.1f} s, "
        f"{cpu:5.1f} s of CPU, peak {peak:.2f} GB"
    )


def cost_of_steps(script, steps):
    dx.run(script, 1)
    report, wall, cpu = timed(dx.run, script, steps)
    _, peak = with_peak_memory(dx.run, script, steps)
    report.assert_ok()
    return (
        f"{steps:4} steps, {len(report.calls)} distinct calls: {wall:.1f} s, {cpu:.1f} s of CPU, "
        f"peak {peak:.2f} GB"
    )


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(function, *args).result(), flush=True)


def main(parts):
    print(f"torch {torch.__version__}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "torchrun" in parts:
            against_torchrun(folder)
        if "sizes" in parts:
            in_new_process(cost_of_size, 1024, 6, GRID)
            in_new_process(cost_of_size, 32, 2, {"dp": 8, "tp": 8})
            for depth in (4, 8, 16):
                in_new_process(cost_of_size, 256, depth, GRID)
        if "steps" in parts:
            (folder / "train.py").write_text(SCRIPT)
            for steps in (10, 100):
                in_new_process(cost_of_steps, folder / "train.py", steps)


if __name__ == "__main__":
    main(sys.argv[1:] or ["torchrun", "sizes", "steps"])
