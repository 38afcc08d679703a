"""`dx.check` against spawning gloo, and its cost for many parameters, ranks and layers.

python benchmarks/check.py
"""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor_explore as dx

GRID = {"dp": 2, "tp": 4}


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


def timed_check(width, depth, mesh):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(Block(width) for _ in range(depth)))

    start = time.perf_counter()
    report = dx.check(build, parallelize, torch.randn(8, 8, width), mesh=mesh, split="dp")
    seconds = time.perf_counter() - start
    report.assert_ok()
    return report, seconds


def peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def cost(width, depth, mesh):
    timed_check(8, 1, GRID)  # pays for the imports
    before = peak_gigabytes()
    report, seconds = timed_check(width, depth, mesh)
    count = sum(torch.Size(shape).numel() for shape in report.parameters["shape"])
    return (
        f"{count / 1e6:5.2f}M parameters, {depth:2} blocks, mesh {mesh}: {seconds:5.1f} s, "
        f"peak {peak_gigabytes():.2f} GB, of which {peak_gigabytes() - before:.2f} GB for the check"
    )


def on_gloo(script, ranks):
    """The same comparison, as the report's repro makes it in real processes."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launch += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "repro.py").write_text(script)
        start = time.perf_counter()
        subprocess.run(
            [*launch, path], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": loopback}
        )
        return time.perf_counter() - start


def main():
    print(f"torch {torch.__version__}, {os.cpu_count()} cores")
    _, first = timed_check(32, 2, GRID)
    report, again = timed_check(32, 2, GRID)
    gloo = on_gloo(report.repro(), 8)
    print(f"8 ranks on gloo: {gloo:.1f} s")
    print(f"first check: {first:.2f} s, {gloo / first:.0f} times as fast")
    print(f"later check: {again:.2f} s, {gloo / again:.0f} times as fast", flush=True)
    sizes = [(1024, 6, GRID), (32, 2, {"dp": 8, "tp": 8}), *((256, n, GRID) for n in (4, 8, 16))]
    for size in sizes:  # a process for each, as a peak cannot be reset
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(cost, *size).result(), flush=True)


if __name__ == "__main__":
    main()
