"""This checkout against an earlier commit: `explore` by name, varied calls, large tensors, a sweep.

    python benchmarks/against.py [--commit 8516115] [--every 1] [--out FOLDER]

The two take turns on the same machine, each in a fresh process. Times are CPU seconds after the
imports. `--every 4` sweeps every fourth OpInfo op, and `--every 0` leaves the sweep out.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
TEMPLATE = """
import resource, warnings, torch, dtensor_explore as dx
warnings.simplefilter("ignore")
torch.manual_seed(0)
{prepare}

def usage():
    both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(u.ru_utime + u.ru_stime for u in both), max(u.ru_maxrss for u in both) / 2**10

start, _ = usage()
{work}
end, peak = usage()
print(end - start, peak)
"""
WORKLOADS = {
    "by name": (
        "dx.explore('relu', max_samples=1)",
        "for name in ('abs', 'add', 'mm', 'sum', 'softmax'): dx.explore(name)",
    ),
    "vary=100": (
        "a, b = torch.randn(4, 6), torch.randn(6, 8); dx.explore(torch.neg, a)",
        "dx.explore(torch.add, a, a + 1, vary=100); dx.explore(torch.mm, a, b, vary=100)",
    ),
    "4 million elements": (
        "x = torch.randn(2000, 2000); dx.explore(torch.neg, x[0])",
        "dx.explore(torch.tanh, x, inputs=['S(0)', 'P(sum)'])",
    ),
}
ALL_OPS = """
from torch.testing._internal.common_methods_invocations import op_db
names = sorted({{info.name for info in op_db}})[::{every}]
"""
SWEEP = "dx.sweep(names, max_samples=4, workers=2).dx.save({out!r})"


def measure(tree, prepare, work):
    """CPU seconds, and the peak memory of the largest process in MB."""
    environment = {**os.environ, "PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"}
    script = TEMPLATE.format(prepare=prepare, work=work)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tree, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return list(map(float, done.stdout.splitlines()[-1].split()))


def report(name, then, now):
    print(
        f"| {name} | {then[0]:.1f} s | {now[0]:.1f} s | {then[0] / now[0]:.2f}x "
        f"| {then[1]:.0f} MB | {now[1]:.0f} MB |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--commit", default="8516115")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--out", help="a folder for the two sweeps' tables")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", earlier], input=archive, check=True)
        print("| work | then | now | ratio | memory then | now |\n|---|---|---|---|---|---|")
        for name, workload in WORKLOADS.items():
            report(name, measure(earlier, *workload), measure(ROOT, *workload))
        if not options.every:
            return
        paths = [os.path.join(options.out or earlier, f"{n}.parquet") for n in ("then", "now")]
        prepare = ALL_OPS.format(every=options.every)
        then = measure(earlier, prepare, SWEEP.format(out=paths[0]))
        report("sweep", then, measure(ROOT, prepare, SWEEP.format(out=paths[1])))

        import dtensor_explore as dx

        print(dx.diff(*map(dx.load, paths)).dx.summary())


if __name__ == "__main__":
    main()
