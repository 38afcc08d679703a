"""This checkout against an earlier commit: a fresh process's first table, and a sweep.

    python benchmarks/against.py [--commit ace3adc] [--every 1]

The two take turns on the same machine. `--every 4` sweeps every fourth OpInfo op.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
FIRST_TABLE = """
import time, dtensor_explore as dx
start = time.perf_counter()
dx.explore("abs")
print(time.perf_counter() - start)
"""
SWEEP = """
import resource, time, dtensor_explore as dx
from torch.testing._internal.common_methods_invocations import op_db
names = sorted({{info.name for info in op_db}})[::{every}]
start = time.perf_counter()
table = dx.sweep(names, max_samples=4, workers=2)
seconds = time.perf_counter() - start
table.dx.save({out!r})
print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
"""


def figures(tree, script):
    environment = {**os.environ, "PYTHONPATH": str(tree), "PYTHONHASHSEED": "0"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tree, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return list(map(float, done.stdout.splitlines()[-1].split()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--commit", default="ace3adc")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--out", help="a folder for the two tables")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", earlier], input=archive, check=True)
        trees = (earlier, ROOT)
        turns = [[figures(tree, FIRST_TABLE)[0] for tree in trees] for _ in range(4)]
        then, now = map(min, zip(*turns, strict=True))
        print(f"first table: {then:.2f} s, now {now:.2f} s: {then / now:.1f}x", flush=True)
        paths = [os.path.join(options.out or earlier, f"{n}.parquet") for n in ("then", "now")]
        (then, was), (now, peak) = (
            figures(tree, SWEEP.format(every=options.every, out=path))
            for tree, path in zip(trees, paths, strict=True)
        )
        print(f"sweep: {then:.0f} s, now {now:.0f} s: {then / now:.2f}x")
        print(f"largest worker: {was:.2f} GB, now {peak:.2f} GB")

        import dtensor_explore as dx

        print(dx.diff(*map(dx.load, paths)))


if __name__ == "__main__":
    main()
