"""`check`, `run` and its command line: is a parallel model or program right, and if not, where does
it go wrong?
"""

import argparse
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.run import get_args_parser

from ..errors import ExploreError, public_function
from ..table.storage import as_path, check_suffix
from ..torchapi.sandbox import sandbox
from .checking import check_plan
from .plan import checked_plan, checked_topology
from .processes import launch
from .report import CheckReport, RunReport, is_ok
from .running import UserProgram, flags_for, run_program


@public_function
def check(
    build: Callable[[], torch.nn.Module],
    parallelize: Callable[[torch.nn.Module, DeviceMesh], Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    mesh: int | Sequence[int] | Mapping[str, int] = 2,
    split: str | int | Sequence[str | int] | None = None,
    loss: Callable[..., torch.Tensor] | None = None,
    context: Callable[[], AbstractContextManager[Any]] | None = None,
    step: Callable[..., Any] | None = None,
    optimizer: Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer] | None = None,
    steps: int | None = None,
) -> CheckReport:
    """Run a module once whole and once on gloo processes, and compare the two.

    Args:
        build: makes the module, with the same weights each time. Every rank calls it. If it builds
            on the meta device, `parallelize` makes the weights and buffers, and the whole module
            takes them from the ranks.
        parallelize: takes the module and the rank's DeviceMesh, and returns the parallel module.
        inputs: the module's arguments, whole.
        kwargs: its keyword arguments, whole.
        mesh: a world size, a shape, or sizes by name, such as {"dp": 2, "tp": 2}.
        split: the mesh dim, or dims, over which dim 0 of every input is cut.
        loss: takes the output and the inputs, and gives a scalar. With `split` it should be a mean
            over the batch. By default, a mean over all floating-point and complex outputs.
        context: makes a context that the ranks enter around the loss and the backward pass.
        step: your own forward and backward passes, in place of `loss` and `context`. It is called as
            `step(module, mesh, *inputs, **kwargs)`, with mesh=None for the whole module, and may
            return a loss to compare.
        optimizer: takes the parameters, and makes an optimizer whose steps are compared too.
        steps: how many, all on the same inputs. By default two with an optimizer, so that its
            state counts, and otherwise one.
    """
    functions = {"loss": loss, "context": context, "step": step, "optimizer": optimizer}
    with sandbox():  # it calls `build`, which seeds the generators
        plan = checked_plan(build, parallelize, inputs, kwargs, mesh, split, steps, **functions)
    record = launch(functools.partial(check_plan, plan), on_cpu=plan.device == "cpu")
    return CheckReport(plan, record)


@public_function
def run(
    program: Callable[..., Any] | str | os.PathLike[str],
    *args: Any,
    mesh: int | Sequence[int] | Mapping[str, int] = 2,
    reference: Callable[..., Any] | None = None,
) -> RunReport:
    """Run a program on gloo processes, and judge what its DTensor calls really compute.

    Without `reference`, ok says that the ranks finished, that their collectives match, that no DTensor
    call is wrong and that no plain parameters part. It does not say that the program computes what it
    is meant to.

    Args:
        program: a function, which each rank calls with the process group ready; or the path of a
            script, which runs as under torchrun.
        args: the function's arguments, or the script's.
        mesh: the number of ranks, or a shape whose product is that.
        reference: is called with `args` in a world of one rank. Each rank's result must equal its.
    """
    world_size = math.prod(checked_topology(mesh).mesh)
    if reference is not None and not callable(reference):
        raise ExploreError(f"reference must be a function, not {type(reference).__name__}.")
    if callable(program):
        name = getattr(program, "__name__", "The program")
        return _run_and_report(name, UserProgram(program, args, world_size, reference))
    if not isinstance(program, (str, os.PathLike)):
        kind = type(program).__name__
        raise ExploreError(f"program must be a function or the path of a script, not {kind}.")
    if reference is not None:
        raise ExploreError("A script returns nothing to compare with reference=. Give a function.")
    return run_script(flags_for(os.path.abspath(os.path.expanduser(program)), args, world_size))


def run_script(flags: argparse.Namespace) -> RunReport:
    """`flags` are torchrun's, with a number of ranks."""
    name, world_size = flags.training_script, int(flags.nproc_per_node)
    checked_topology(world_size)
    if not flags.module and not os.path.isfile(name):
        raise ExploreError(f"There is no script at {name}. Give its arguments separately.")
    return _run_and_report(os.path.basename(name), UserProgram(flags, (), world_size, None))


def _run_and_report(name: str, program: UserProgram) -> RunReport:
    record = launch(functools.partial(run_program, program), forks_ranks=callable(program.main))
    count = program.world_size
    return RunReport(f"{name} on {count} rank{'s' if count > 1 else ''}", record)


FAULTS = 1  # the exit status unless the outcome is ok


def run_command(arguments: Sequence[str]) -> int:
    """`arguments` are those after "run". Returns the exit status."""
    parser = get_args_parser()
    parser.prog = "dtensor-explore run"
    parser.description = (
        "Run a torchrun script on the CPUs of this machine, and judge its DTensor calls."
    )
    parser.epilog = "Exit status: 0 when ok or allowed, 1 otherwise, 2 for bad usage."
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
    passes = is_ok(report, flags.allow)
    if passes and report.outcome != "ok":
        print("\nIt passes, as --allow covers all that is in doubt.")
    if flags.out:
        report.calls.dx.save(flags.out)
    return 0 if passes else FAULTS
