"""`dtensor-explore run train.py ...`: `run` from a shell."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence

from .report import RunReport

FAULTS = 1  # the exit status unless the outcome is ok


def run_command(arguments: Sequence[str], run: Callable[..., RunReport]) -> int:
    """`arguments` are those after "run". Returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="dtensor-explore run",
        description="Run a torchrun script on gloo processes, and check its DTensor calls.",
        epilog="Exit status: 0 when ok; 1 if it is wrong, raises or diverges; 2 for bad usage.",
    )
    spellings = ("--world-size", "--nproc-per-node", "--nproc_per_node")
    parser.add_argument(*spellings, type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--out", metavar="FILE", help="save the table of calls as Parquet")
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="the script's own arguments")
    flags = parser.parse_args(arguments)
    with warnings.catch_warnings(record=True) as warned:
        report = run(flags.script, *flags.args, mesh=flags.world_size)
    for rank, output in enumerate(report.output):
        for line in output.splitlines():
            print(f"[rank {rank}] {line}")
    for warning in warned:
        print(f"{warning.category.__name__}: {warning.message}", file=sys.stderr)
    print(f"\n{report.explain()}" if any(report.output) else report.explain())
    if flags.out:
        report.calls.dx.save(flags.out)
    return 0 if report.outcome == "ok" else FAULTS
