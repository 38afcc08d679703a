"""`dtensor-explore run train.py ...`: `run` from a shell, with torchrun's command line."""

import sys
import warnings
from collections.abc import Sequence

from torch.distributed.run import get_args_parser

from ..errors import ExploreError
from ..table.storage import as_path, check_suffix
from .checker import run_script
from .report import is_ok

FAULTS = 1  # the exit status unless the outcome is ok


def run_command(arguments: Sequence[str]) -> int:
    """`arguments` are those after "run". Returns the exit status."""
    parser = get_args_parser()
    parser.prog = "dtensor-explore run"
    parser.description = (
        "Run a torchrun script on the CPUs of this machine, and judge its DTensor calls."
    )
    parser.epilog = "Exit status: 0 when ok, 1 for any other outcome, 2 for bad usage."
    parser.add_argument("--world-size", dest="nproc_per_node", metavar="N", help="default: 2")
    parser.add_argument("--out", metavar="FILE", help="save the table of calls as Parquet")
    parser.add_argument(
        "--allow", action="append", default=[], metavar="NAME", help="as in assert_ok(allow=)"
    )
    parser.set_defaults(nproc_per_node="2")
    flags = parser.parse_args(arguments)
    if flags.nproc_per_node in ("auto", "gpu"):  # the ranks see no GPU to count
        flags.nproc_per_node = "2"
    if not flags.nproc_per_node.isdecimal():
        raise ExploreError(f"Give the number of ranks as a number, not {flags.nproc_per_node!r}.")
    if flags.nnodes not in ("1", "1:1") or flags.no_python:
        raise ExploreError(
            "This runs a Python script on one machine: leave out --nnodes and --no-python."
        )
    if flags.out:
        check_suffix(as_path(flags.out))
    with warnings.catch_warnings(record=True) as warned:
        report = run_script(flags)
    for rank, output in enumerate(report.output):
        for line in output.splitlines():
            print(f"[rank {rank}] {line}")
    for warning in warned:
        print(f"{warning.category.__name__}: {warning.message}", file=sys.stderr)
    print(f"\n{report.explain()}" if any(report.output) else report.explain())
    if flags.out:
        report.calls.dx.save(flags.out)
    return 0 if is_ok(report, flags.allow) else FAULTS
