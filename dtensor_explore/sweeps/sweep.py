"""`sweep`: many ops, in worker processes."""

import numbers
import os
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from contextlib import ExitStack, closing
from typing import Any

import loky
import pandas as pd

from ..engine.options import Options
from ..errors import ExploreError, describe, front
from ..placements.notation import checked_count
from ..progress import Progress
from ..samples import names
from ..table.frame import cases_of
from ..table.summary import left_out
from ..torchapi import opinfo, registry, schemas
from ..torchapi.sandbox import sandbox
from . import worker
from .checkpoint import Checkpoint
from .coverage import derived_names


def registered_names() -> list[str]:
    """The OpInfo ops that are named after an aten op with a rule of its own."""
    tables = registry.registered_ops()
    stems = {schemas.stem(op) for path in tables.keys() - {"decomposition"} for op in tables[path]}
    return sorted({info.name for info in opinfo.database() if {info.name, info.aten_name} & stems})


def _resolve(op: Any) -> list[str]:
    """The names that one item of `ops` stands for."""
    if schemas.is_operator(op):
        return [str(op)]
    if not (isinstance(op, str) or callable(op)):
        raise ExploreError(f"A sweep takes names of ops, not {op!r}.")
    name = names.NamedOp(op).name
    if name in ("registered", "all-registered", "all_registered"):
        return registered_names()
    if name == "derived":
        return derived_names()
    if any(char in name for char in "*?["):
        found = names.matching(name)
        if found:
            return found
        raise ExploreError(f"No OpInfo op matches {name!r}. Try a glob such as 'nn.functional.*'.")
    infos, in_place = names.NamedOp(name).opinfos
    if infos and not in_place and len(infos) == len(names.infos_named(infos[0].name)):
        return [infos[0].name]  # an alias is swept under OpInfo's own name
    return [name]


def resolve_ops(ops: Any) -> list[str]:
    if isinstance(ops, str):
        # `torch.all` is an op too; it is reached as "torch.all" or in a list.
        ops = ["*"] if ops == "all" else ops.split(",")
    elif callable(ops) or not isinstance(ops, Iterable):
        ops = [ops]
    with sandbox():
        found = list(dict.fromkeys(name for op in ops if op != "" for name in _resolve(op)))
    if not found:
        raise ExploreError("No ops to sweep. Give names or globs, 'registered' or 'all'.")
    return found


def _results(
    tasks: list[worker.Task], executor: Any, threads: int
) -> Generator[tuple[str, bytes], None, None]:
    """Each op's name and saved table, as they finish. Closing it ends the workers."""
    pending: dict[futures.Future[bytes], str] = {}
    sweep_id = tasks[0].sweep_id if tasks else ""

    def cancel() -> None:
        for future in pending:
            future.cancel()
        for each in worker.workers.get(sweep_id, ()):
            each.cancelled = True

    def close() -> None:
        for each in worker.workers.pop(sweep_id, ()):
            each.close()

    with ExitStack() as stack:
        stack.callback(close)
        executor = executor or stack.enter_context(futures.ThreadPoolExecutor(threads))
        stack.callback(cancel)
        for task in tasks:
            pending[executor.submit(worker.explore_isolated, task)] = task.name
        for future in futures.as_completed(list(pending)):
            name = pending.pop(future)
            try:
                data = future.result()
            except Exception as error:  # not the op's doing, so it must not be recorded as finished
                raise ExploreError(f"No worker could take {name}: {describe(error)}") from error
            yield name, data


def _check_arguments(workers: Any, executor: Any, timeout: Any, max_memory: Any) -> None:
    if workers is not None:
        checked_count("workers", workers)
    for name, limit in (("timeout", timeout), ("max_memory", max_memory)):
        if not (isinstance(limit, numbers.Real) and float(limit) > 0):
            raise ExploreError(f"{name} must be a positive number, not {limit!r}.")
    if executor is not None and not isinstance(executor, futures.Executor):
        raise ExploreError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    if registry.active:
        raise ExploreError(
            "Workers do not see try_rule. Use explore, or register the rule in setup=."
        )


@front
def sweep(
    ops: Any = "all",
    *,
    workers: int | None = None,
    executor: futures.Executor | None = None,
    out: str | os.PathLike[str] | None = None,
    timeout: float = 300,
    max_memory: float = 4,
    setup: Callable[[], Any] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """`explore` for many OpInfo ops, each in a worker process, as one table.

    An op that crashes, hangs or runs out of memory becomes an `untested` row with the reason.

    Args:
        ops: names and globs, in a list or joined by commas; or "registered" for the ops with a
            DTensor rule; "all" of OpInfo's; or "derived" for the overloads with a rule that
            OpInfo does not reach.
        workers: how many processes; by default one for each core, up to 8.
        executor: any `concurrent.futures` executor, such as Dask's `client.get_executor()`.
        out: a Parquet file. Finished ops are kept as they come, and the same call resumes.
        timeout: seconds that one op may take.
        max_memory: gigabytes that one worker may hold.
        setup: runs first in each worker. Workers do not see rules registered in this process,
            so register yours here.
        options: those of `explore`; `incorrect_only=True` to test only the rules that DTensor
            claims; and `composites`: "whole", "skip", or "split" to explore their aten calls too.
    """
    checked = Options.checked(**options)
    _check_arguments(workers, executor, timeout, max_memory)
    wanted = resolve_ops(ops)
    limits = worker.Limits(float(timeout), float(max_memory))
    checkpoint = Checkpoint(out, checked, setup)
    shared = (checked, limits, worker.pack_setup(setup), uuid.uuid4().hex)
    tasks = [worker.Task(name, *shared) for name in wanted if checkpoint.lacks(name, limits)]
    threads = workers or min(8, loky.cpu_count())  # it heeds the affinity and a container's quota
    with (
        Progress("sweep", len(wanted)) as progress,
        closing(_results(tasks, executor, threads)) as results,
    ):
        progress.advance(len(wanted) - len(tasks))
        for name, data in results:
            checkpoint.add(name, data)
            progress.advance(1)
    table = checkpoint.finish(wanted)
    cuts = left_out((case.sample_info for case in cases_of(table)), only_unasked=True)
    if cuts:
        warnings.warn(
            f"The budget made {len(cuts)} cut(s); df.dx.summary() lists them.", stacklevel=3
        )
    return table
