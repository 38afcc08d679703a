"""`sweep`: many ops, in worker processes."""

import numbers
import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import ExitStack
from typing import Any

import loky
import pandas as pd

from ..errors import ExploreError, describe, front
from ..ops.options import Options
from ..placements.notation import is_count
from ..progress import Progress
from ..samples import names
from ..table import storage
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
        if found := names.matching(name):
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
    todo: list[str],
    options: Options,
    executor: Any,
    workers: int,
    limits: worker.Limits,
    setup: Any,
) -> Iterator[tuple[str, bytes]]:
    run, packed = uuid.uuid4().hex, worker.pack_setup(setup)
    pending: dict[futures.Future[bytes], str] = {}

    def cancel() -> None:
        for future in pending:
            future.cancel()
        for each in worker.workers.get(run, ()):
            each.cancelled = True

    def close() -> None:
        for each in worker.workers.pop(run, ()):
            each.close()

    with ExitStack() as stack:
        stack.callback(close)
        executor = executor or stack.enter_context(futures.ThreadPoolExecutor(workers))
        stack.callback(cancel)
        for name in todo:
            task = (name, options, limits, packed, run)
            pending[executor.submit(worker.explore_isolated, *task)] = name
        for future in futures.as_completed(list(pending)):
            name = pending.pop(future)
            try:
                data = future.result()
            except Exception as error:  # not the op's doing, so it must not be recorded as finished
                raise ExploreError(f"No worker could take {name}: {describe(error)}") from error
            yield name, data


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
    if workers is not None and not is_count(workers):
        raise ExploreError(f"workers must be a positive whole number, not {workers!r}.")
    for name, limit in (("timeout", timeout), ("max_memory", max_memory)):
        if not (isinstance(limit, numbers.Real) and limit > 0):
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
    wanted = resolve_ops(ops)
    checkpoint = Checkpoint(out, checked, setup) if out is not None else None
    done = checkpoint.done if checkpoint else {}
    limits = worker.Limits(timeout, max_memory)
    todo = [n for n in wanted if n not in done or limits.might_lift(done[n]["reason"].iloc[0])]
    count = workers or min(8, loky.cpu_count())  # which heeds the affinity and a container's quota
    with Progress("sweep", len(wanted)) as progress, ExitStack() as stack:
        progress.advance(len(wanted) - len(todo))
        results: Any = _results(todo, checked, executor, count, limits, setup)
        stack.callback(results.close)
        for name, data in results:
            done[name] = storage.from_bytes(data, name)[0]
            if checkpoint:
                checkpoint.add(name, data)
            progress.advance(1)
    table = pd.concat([done[name] for name in wanted], ignore_index=True)
    if checkpoint:
        others = [frame for name, frame in done.items() if name not in wanted]
        checkpoint.finish(pd.concat([table, *others], ignore_index=True))
    if cut := left_out((case.study for case in cases_of(table)), only_unasked=True):
        warnings.warn(
            f"The budget made {len(cut)} cut(s); df.dx.summary() lists them.", stacklevel=3
        )
    return table
