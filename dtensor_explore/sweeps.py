"""`sweep` explores many ops, and `coverage` lists how each is registered with DTensor.

Each op of a sweep runs in a worker process, and the finished ones are kept on disk. So nothing that
an op does can cost more than that op, and a killed sweep can resume.
"""

import functools
import hashlib
import inspect
import io
import math
import multiprocessing
import numbers
import os
import shutil
import signal
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent import futures
from contextlib import ExitStack, closing
from types import CodeType
from typing import Any, NamedTuple
from urllib.parse import quote

import cloudpickle
import loky
import pandas as pd
import psutil
import torch
from loky.process_executor import TerminatedWorkerError

from .calls.kernels import end_with_parent
from .calls.sample import refused_sample
from .engine.options import Options
from .engine.pipeline import explore_opinfo, untested_case
from .engine.records import CaseData, SampleInfo
from .errors import ExploreError, describe, public_function
from .placements.notation import checked_count
from .progress import Progress
from .samples import catalog
from .table import storage
from .table.case import by_origin, cases_of, table_of
from .table.encoding import decode_settings, encode_settings
from .table.storage import to_bytes
from .table.summary import budget_notes
from .torchapi import opinfo, registry, schemas
from .torchapi.carry import Pickler
from .torchapi.sandbox import sandbox, with_python_warnings


def _outline(value: Any, seen: set[object]) -> object:
    """What a function does and names, without the file names that differ between notebook runs."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_outline(each, seen) for each in value.co_consts]
    is_users = inspect.isfunction(value) and not str(value.__module__).startswith("torch")
    if is_users and value not in seen:
        seen.add(value)
        named = inspect.getclosurevars(value)
        used = [value.__code__, *named.nonlocals.values(), *named.globals.values()]
        return [_outline(each, seen) for each in used]
    return value if isinstance(value, (str, int, float)) else type(value).__name__


def _fingerprint(setup: object) -> str | None:
    """Tells whether the function that prepares each worker is still the same."""
    if setup is None:
        return None
    return hashlib.sha256(repr(_outline(setup, set())).encode()).hexdigest()[:8]


def _as_saved(settings: dict[str, Any]) -> Any:
    """As they come back from a file, with lists for tuples, so that the two can be compared."""
    return decode_settings(encode_settings(settings))


class Checkpoint:
    """The finished ops of a sweep. With `out`, each also goes to a file of its own in
    `<out>.parts`, and the whole table replaces those at the end. Making one opens that folder."""

    def __init__(self, out: Any, options: Options, setup: object) -> None:
        self._tables: dict[str, pd.DataFrame] = {}  # by the op's name
        self._limits: dict[str, Any] = {}  # by op, the timeout and max_memory that it ran under
        self._is_on_disk = out is not None
        if self._is_on_disk:
            self._file, self._folder = storage.sweep_paths(out)
            if not self._file.exists():
                storage.check_suffix(self._file)
            given = {"torch": str(torch.__version__), "setup": _fingerprint(setup)}
            self._settings = _as_saved({**given, **options.as_dict()})
            self._resume()

    def _resume(self) -> None:
        if self._file.exists():
            frame, header = storage.read(self._file)
            self._check(header.get("sweep"))
            self._keep(frame, header)
        manifest = self._folder / "settings.json"
        try:
            if manifest.exists():
                self._check(decode_settings(manifest.read_bytes()))
            self._folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise ExploreError(f"Cannot keep a sweep in {self._folder}: {error}") from error
        storage.write_atomically(manifest, encode_settings(self._settings).encode())
        for part in sorted(self._folder.glob("*.parquet")):
            self._keep(*storage.read(part))

    def _keep(self, frame: pd.DataFrame, header: dict[str, Any]) -> None:
        self._tables.update(by_origin(frame))
        self._limits.update(header.get("limits", {}))

    def _check(self, saved: Any) -> None:
        if not isinstance(saved, dict):
            raise ExploreError(
                f"{self._file} holds something other than a sweep: choose another out."
            )
        saved = {**_as_saved(Options().as_dict()), **saved}  # earlier formats have fewer
        changes = [
            f"{name} was {saved.get(name)!r} and is now {value!r}"
            for name, value in self._settings.items()
            if saved.get(name) != value
        ]
        if changes:
            raise ExploreError(
                f"Cannot resume the sweep in {self._file}: {'; '.join(changes)}. "
                "Use the same torch and options, or another out."
            )

    def lacks(self, name: str, limits: Sequence[float]) -> bool:
        """Whether the op is still to do. One that got no sample is tried again under new limits."""
        if name not in self._tables:
            return True
        has_sample = any(
            case.sample_info.sample.program.calls for case in self._tables[name]["case"]
        )
        return not has_sample and self._limits.get(name) != list(limits)

    def add(self, name: str, data: bytes) -> None:
        self._keep(*storage.from_bytes(data, name))
        if self._is_on_disk:
            # Capitals are escaped too, since "T" and "t" are both ops and some disks mix them up.
            letters = (f"%{ord(c):02x}" if c.isupper() else quote(c, safe="").lower() for c in name)
            storage.write_atomically(self._folder / f"{''.join(letters)}.parquet", data)

    def finish(self, names: Sequence[str]) -> pd.DataFrame:
        """The table of these ops. The file also keeps any others that it had."""
        table = pd.concat([self._tables[name] for name in names], ignore_index=True)
        if self._is_on_disk:
            others = [frame for name, frame in self._tables.items() if name not in names]
            everything = pd.concat([table, *others], ignore_index=True)
            header = {"sweep": self._settings, "limits": self._limits}
            storage.write_atomically(self._file, storage.to_bytes(everything, header))
            shutil.rmtree(self._folder)
        return table


_IDLE_SECONDS = 20  # after which a worker that nobody has closed ends by itself
_STARTUP_SECONDS = 600


class Limits(NamedTuple):
    """What one op may take."""

    seconds: float
    gigabytes: float


class Task(NamedTuple):
    """One op for a worker to explore."""

    name: str
    options: Options
    limits: Limits
    setup: bytes  # the user's function, pickled
    sweep_id: str


def _saved(task: Task, cases: list[CaseData]) -> bytes:
    """The op's table as a file, which records the limits that it was made under."""
    return to_bytes(table_of(cases), {"limits": {task.name: task.limits}})


def _untested(task: Task, reason: str) -> bytes:
    sample_info = SampleInfo(refused_sample(task.name, "", (), reason), task.name, 0, task.options)
    return _saved(task, [untested_case(sample_info, reason)])


def pack_setup(setup: object) -> bytes:
    buffer = io.BytesIO()
    try:
        Pickler(buffer).dump(setup)
    except Exception as error:
        raise ExploreError(f"setup cannot be sent to a worker: {describe(error)}") from error
    return buffer.getvalue()


def _start(packed_setup: bytes) -> int:
    end_with_parent()
    # Loky would replace a worker that grows, with one that we have neither set up nor watch.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")
    torch.set_num_threads(1)
    Progress.enabled = False
    with sandbox():
        opinfo.database()
    setup = cloudpickle.loads(packed_setup)
    if setup is not None:
        setup()
    return os.getpid()


def _explore(task: Task) -> bytes:
    try:
        with sandbox():
            return _saved(
                task, with_python_warnings(lambda: explore_opinfo(task.name, task.options)).cases
            )
    except ExploreError as error:
        return _untested(task, describe(error))
    except Exception as error:  # it must not end a sweep of hours, nor pass for the op's doing
        return _untested(task, f"dtensor_explore itself failed, with {describe(error)}")


def _how_it_crashed(exit_code: int | None) -> str:
    if exit_code is not None and -exit_code in list(signal.Signals):
        return f"its process crashed with {signal.Signals(-exit_code).name}"
    return f"its process crashed, with exit code {exit_code}"


class Worker:
    """A loky pool of one process, which is replaced whenever it has to be killed."""

    def __init__(self) -> None:
        self._pool: Any = None
        self._process: Any = None  # multiprocessing's handle, once the process has started
        self._last_used = 0.0
        self.cancelled = False

    def explore(self, task: Task) -> bytes:
        if self._process is None or time.monotonic() - self._last_used > _IDLE_SECONDS / 2:
            self._restart(task.setup)
        process = self._process
        try:
            data: bytes = self._wait(self._pool.submit(_explore, task), task.limits)
        except TerminatedWorkerError:
            self.close()
            return _untested(task, _how_it_crashed(process.exitcode))
        except (TimeoutError, MemoryError) as error:
            self.close()
            return _untested(task, str(error))
        self._last_used = time.monotonic()
        if self._gigabytes() > task.limits.gigabytes / 2:  # torch's caches only ever grow
            self.close()
        return data

    def _restart(self, setup: bytes) -> None:
        self.close()
        # Dask's workers are daemons, which may not start processes. Ours end with their parent.
        multiprocessing.current_process().daemon = False
        self._pool = loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS)
        try:
            pid = self._wait(self._pool.submit(_start, setup), Limits(_STARTUP_SECONDS, math.inf))
        except BaseException:
            self.close()
            raise
        self._process = self._pool._processes[pid]

    def _wait(self, future: "futures.Future[Any]", limits: Limits) -> Any:
        deadline = time.monotonic() + limits.seconds
        while not futures.wait([future], timeout=0.1).done:
            if self.cancelled:
                raise futures.CancelledError
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"stopped: it took more than {limits.seconds:g} s; raise timeout="
                )
            if self._gigabytes() > limits.gigabytes:
                raise MemoryError(
                    f"stopped: it took more than {limits.gigabytes:g} GB; raise max_memory="
                )
        return future.result()

    def _gigabytes(self) -> float:
        """The memory that the process holds."""
        if self._process is None:
            return 0
        try:
            return float(psutil.Process(self._process.pid).memory_info().rss / 2**30)
        except psutil.NoSuchProcess:
            return 0  # the pool is about to report how it died

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
        self._pool = self._process = None


_this_thread = threading.local()
workers: dict[str, list[Worker]] = {}  # by sweep, so that one in this process can end its own


def explore_isolated(task: Task) -> bytes:
    """What a sweep hands to its executor. Each thread keeps one worker for a sweep."""
    if getattr(_this_thread, "sweep_id", None) != task.sweep_id:
        if hasattr(_this_thread, "worker"):
            _this_thread.worker.close()
        _this_thread.sweep_id, _this_thread.worker = task.sweep_id, Worker()
        workers.setdefault(task.sweep_id, []).append(_this_thread.worker)
    worker: Worker = _this_thread.worker
    return worker.explore(task)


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
    name = catalog.NamedOp(op).name
    if name in ("registered", "all-registered", "all_registered"):
        return registered_names()
    if name == "derived":
        return derived_names()
    if any(char in name for char in "*?["):
        found = catalog.names_matching(name)
        if found:
            return found
        raise ExploreError(f"No OpInfo op matches {name!r}. Try a glob such as 'nn.functional.*'.")
    infos, in_place = catalog.NamedOp(name).opinfos
    if infos and not in_place and len(infos) == len(catalog.infos_named(infos[0].name)):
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
    tasks: list[Task], executor: Any, threads: int
) -> Generator[tuple[str, bytes], None, None]:
    """Each op's name and saved table, as they finish. Closing it ends the workers."""
    pending: dict[futures.Future[bytes], str] = {}
    sweep_id = tasks[0].sweep_id if tasks else ""

    def cancel() -> None:
        for future in pending:
            future.cancel()
        for worker in workers.get(sweep_id, ()):
            worker.cancelled = True

    def close() -> None:
        for worker in workers.pop(sweep_id, ()):
            worker.close()

    with ExitStack() as stack:
        stack.callback(close)
        executor = executor or stack.enter_context(futures.ThreadPoolExecutor(threads))
        stack.callback(cancel)
        for task in tasks:
            pending[executor.submit(explore_isolated, task)] = task.name
        for future in futures.as_completed(list(pending)):
            name = pending.pop(future)
            try:
                data = future.result()
            except Exception as error:  # not the op's doing, so it must not be recorded as finished
                raise ExploreError(f"No worker could take {name}: {describe(error)}") from error
            yield name, data


def _check_arguments(workers: Any, executor: Any, timeout: object, max_memory: Any) -> None:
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


@public_function
def sweep(
    ops: Any = "all",
    *,
    workers: int | None = None,
    executor: futures.Executor | None = None,
    out: str | os.PathLike[str] | None = None,
    timeout: float = 300,
    max_memory: float = 4,
    setup: Callable[[], object] | None = None,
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
    limits = Limits(float(timeout), float(max_memory))
    checkpoint = Checkpoint(out, checked, setup)
    shared = (checked, limits, pack_setup(setup), uuid.uuid4().hex)
    tasks = [Task(name, *shared) for name in wanted if checkpoint.lacks(name, limits)]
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
    cuts = budget_notes((case.sample_info for case in cases_of(table)), skip_users_limits=True)
    if cuts:
        warnings.warn(
            f"The budget made {len(cuts)} cut(s); df.dx.summary() lists them.", stacklevel=3
        )
    return table


REGISTRATIONS = ("prop_rule", "op_strategy", "single_dim", "handler", "decomposition")


def registrations() -> pd.DataFrame:
    """The columns of `coverage` that need no samples."""
    with sandbox():
        tables = registry.registered_ops()
        ops = sorted(set(schemas.aten_overloads()).union(*tables.values()), key=str)
    precedence = ("handler", "single_dim", "op_strategy", "decomposition", "prop_rule")
    paths = [next((path for path in precedence if op in tables[path]), "none") for op in ops]
    # As torch's validator counts them, an op that has a rule is not among the decompositions.
    tables["decomposition"] -= tables["prop_rule"] | tables["op_strategy"] | tables["single_dim"]
    return pd.DataFrame(
        {
            "op": [str(op) for op in ops],
            "path": paths,
            **{path: [op in tables[path] for op in ops] for path in REGISTRATIONS},
            "composite": [schemas.is_overload(op) and schemas.is_composite(op) for op in ops],
        }
    )


def _derived(op: schemas.Overload | None) -> tuple[str, str]:
    """Where the op's samples come from, or why it has none."""
    if op is None:
        return "", "it is no operator of the dispatcher"
    calls = catalog.derived_calls(op, "cpu", None)
    if calls:
        return calls[0].made_by or "OpInfo", ""
    if not schemas.has_cpu_kernel(op):
        return "", "it has no CPU kernel and no stand-in"
    return "", "OpInfo does not reach it, and it takes no call of a relative"


def _with_rule() -> list[schemas.Overload]:
    tables = registry.registered_ops()
    ops = set().union(*(tables[path] for path in tables.keys() - {"decomposition"}))
    return sorted((op for op in ops if schemas.is_overload(op)), key=str)


def _reached_by_opinfo(op: schemas.Overload) -> bool:
    named = (
        op.namespace == "aten"
        and schemas.is_composite(op)
        and catalog.infos_for_stem(schemas.stem(op))[0]
    )
    return op in catalog.reached_ops() or bool(named)


def derived_names() -> list[str]:
    """The overloads with a rule that OpInfo's own samples do not reach."""
    return [str(op) for op in _with_rule() if not _reached_by_opinfo(op)]


@public_function
def coverage() -> pd.DataFrame:
    """One row for each aten overload, and for any other op in DTensor's or torch's tables.

    `path` is the registration that DTensor uses, and a column for each kind says which exist.
    `composite` ops become others before DTensor sees them. `opinfo` says whether OpInfo's samples
    reach the op, `samples` where `explore` gets its samples, and `why_none` why it gets none.
    It takes about half a minute, to make the samples of every op that has a rule.
    """
    table = registrations()
    with sandbox():
        operators = map(schemas.find_operator, table["op"])
        opinfo = [schemas.is_overload(op) and _reached_by_opinfo(op) for op in operators]
        # An op's foreach and in-place forms come right after it, while its samples are at hand.
        wanted = sorted(
            derived_names(), key=lambda n: n.replace("_foreach_", "").replace("_.", ".")
        )
        origins = {op: ("OpInfo", "") for op, has in zip(table["op"], opinfo, strict=True) if has}
        with Progress("Deriving samples", len(wanted)) as progress:
            for name in wanted:
                origins[name] = with_python_warnings(
                    functools.partial(_derived, schemas.find_operator(name))
                )
                progress.advance(1)
    unsought = ("", "it has no rule of its own, so samples are derived only when it is explored")
    samples, why_none = zip(*(origins.get(op, unsought) for op in table["op"]), strict=True)
    return table.assign(opinfo=opinfo, samples=samples, why_none=why_none)
