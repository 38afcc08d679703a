"""One whole `run`, from the user's program to its record.

Each rank runs the program under watch, and then judges its calls. A script gets its ranks from
torch's own launcher, as under torchrun. `run_program` then puts the ranks' findings together.
"""

import argparse
import atexit
import copy
import dataclasses
import functools
import io
import os
import pickle
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import elastic_launch
from torch.distributed.run import config_from_args, parse_args

from ..calls.facts import is_inexact
from ..compare.arrays import Expected, compare_arrays
from ..compare.noise import NoiseMeter, distances
from ..compare.pieces import compare_replicas, compare_with_enough_probes
from ..errors import ExploreError, describe
from ..placements.notation import Mesh, R
from ..placements.pieces import to_array, to_tensor
from ..ranks.matching import Announced
from ..text import quote_site
from ..torchapi import compiler, on_cpu
from ..torchapi.convert import is_dtensor
from ..torchapi.private import patched
from ..torchapi.schemas import Overload
from ..torchapi.sites import OUR_FOLDER
from ..torchapi.trees import Args, Kwargs, Tree
from .checking import record_of
from .collectives import RAN_ON_THE_CPU
from .comparing import with_comparison, with_status
from .judging import CheckedCall, judge_calls
from .pieces import Pieces, PieceWriter, SavedPiece
from .plain_tensors import (
    CollectiveWatcher,
    FactorsByStep,
    FactorWatcher,
    ParameterLog,
    ParameterWatcher,
    ShardWatcher,
    factors_that_differ,
    parted_in_checkpoints,
    parted_parameters,
    untrained_parameters,
)
from .portable import named_leaves, named_tensors, seed_everything
from .processes import Launcher
from .rank_process import LOOPBACK, Died, RankProcess, Returned, Started, pipe_path, seed_for
from .records import OK, UNCHECKED, WRONG, Compared, Record, outcome_of
from .training import CALL, GRADIENT, PARAMETER, RESULT, SAVED, Key, local_values
from .watching import CallWatcher

_BYTES_OF_METRICS = 32  # a collective up to this size is taken for a loss or a count to log


class RankResult(NamedTuple):
    """What one rank sends back."""

    pickled: bytes  # what the program returned, with a path in place of each DTensor
    pieces: dict[str, SavedPiece | None]  # of those DTensors, by path
    calls: list[CheckedCall]
    parameters: ParameterLog
    factors: FactorsByStep
    misuses: dict[str, str]  # of collectives
    shard_uses: dict[str, str]  # of local tensors, as if they were full ones


def run_watched(
    process: RankProcess, program: Callable[[], Any], has_reference: bool = False
) -> RankResult:
    """Run the program. With a reference, its compiled graphs are judged by their results."""
    calls = CallWatcher(process)
    parameters = ParameterWatcher()
    factors = FactorWatcher()
    collectives = CollectiveWatcher()
    shards = ShardWatcher()
    on_cpu.pretend_there_are_gpus(process.rank, process.world_size or 1)

    def after_call(op: Overload, args: Args, kwargs: Kwargs, result: Tree) -> None:
        parameters.note_call(op, args, kwargs)
        factors.note_call(op, args, result)
        collectives.note_call(op, args, kwargs)
        shards.note_call(op, args, kwargs, result)

    @contextmanager
    def modes() -> Iterator[None]:
        with on_cpu.OnCpu(), on_cpu.RandomAsOnGpus(), calls.mode(after_call):
            yield

    def on_compile() -> None:
        how = "ran eagerly the first time, so that its calls were seen, and compiled after that"
        how = (
            "was judged only by the results, as its calls cannot be seen" if has_reference else how
        )
        process.note(f"Each graph of torch.compile {how}.")

    with ExitStack() as stack:
        stack.enter_context(calls.watching_moves())
        for watcher in (parameters, factors, collectives):
            stack.enter_context(watcher.watching())
        stack.enter_context(compiler.graphs_eager_at_first(on_compile, not has_reference))
        stack.enter_context(_in_new_threads(modes))
        stack.enter_context(modes())
        result = program()
    if on_cpu.asked.for_a_gpu:
        process.note(RAN_ON_THE_CPU)
    calls.copies.note_reads(
        [t for t in named_leaves(result).values() if isinstance(t, torch.Tensor)]
    )
    pickled, pieces = _packed(process, result)
    return RankResult(
        pickled,
        pieces,
        judge_calls(process, calls.places),
        parameters.finish(),
        factors.by_step,
        collectives.misuses,
        shards.uses,
    )


def _in_new_threads(modes: Callable[[], Any]) -> AbstractContextManager[None]:
    """Torch's modes belong to a thread, so each new one must enter its own."""
    start = threading.Thread.start

    def start_inside_modes(thread: Any) -> None:
        thread.run = modes()(thread.run)
        start(thread)

    return patched(threading.Thread, "start", start_inside_modes)


def _packed(process: RankProcess, result: Tree) -> tuple[bytes, dict[str, SavedPiece | None]]:
    writer = PieceWriter(process.folder, process.rank)
    paths = {}
    pieces = {}
    for path, leaf in named_leaves(result).items():
        if is_dtensor(leaf):
            paths[id(leaf)], pieces[path] = path, writer.save(leaf)
    buffer = io.BytesIO()
    pickler = _ResultPickler(buffer)
    pickler.paths = paths
    try:
        pickler.dump(result)
    except Exception as error:
        raise ExploreError(
            f"What the program returns cannot be sent back from its rank ({describe(error)}). "
            "Return tensors, numbers and containers of those, such as model.state_dict()."
        ) from None
    return buffer.getvalue(), pieces


class _ResultPickler(cloudpickle.Pickler):
    """Leaves DTensors out, and makes other tensors plain."""

    paths: dict[int, str]  # of the DTensors, by id

    def persistent_id(self, value: object) -> str | None:
        if is_dtensor(value) and id(value) not in self.paths:
            raise TypeError("it is a module or a function that holds DTensors")
        return self.paths.get(id(value))

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor) and (
            value.requires_grad or type(value) is not torch.Tensor
        ):
            return local_values(value).detach().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


# What each rank's Python runs. It finds this package even where that is not installed.
_RANK = (
    f"import sys; sys.path[0] = {os.path.dirname(os.path.dirname(OUR_FOLDER))!r}; "
    f"from {__name__} import run_rank; del sys.path[0]; run_rank()"
)


def flags_for(path: str, args: Args, world_size: int) -> argparse.Namespace:
    """Torchrun's flags for a script and its arguments."""
    flags: argparse.Namespace = parse_args([f"--nproc-per-node={world_size}", path])
    flags.training_script_args = list(map(str, args))
    return flags


def start_ranks(flags: argparse.Namespace, process: RankProcess) -> None:
    """The job of the launcher's process. Ranks meet through files, whatever the flags say."""
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    config = dataclasses.replace(
        config_from_args(flags)[0],
        rdzv_backend="c10d",
        rdzv_endpoint=os.path.join(process.folder, "rendezvous"),
        rdzv_configs={"store_type": "file"},
        local_addr="127.0.0.1",
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(os.path.join(process.folder, "logs")),
    )
    kind = "module" if flags.module else "path"
    words = [process.folder, kind, flags.training_script, *flags.training_script_args]
    try:
        elastic_launch(config, sys.executable)("-u", "-c", _RANK, *words)
    except ChildFailedError as error:
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        # The launcher ends the other ranks with SIGTERM, once one has died.
        first = {rank: code for rank, code in codes.items() if code != -signal.SIGTERM}
        for rank, code in (first or dict([min(codes.items())])).items():
            process.tell_parent(Died(rank, code))


def run_rank() -> None:
    """The main function of a rank. Unless the script fails, Python then ends in its own way."""
    folder, kind, *sys.argv = sys.argv[1:]
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    pipe = Connection(os.open(pipe_path(folder, rank), os.O_WRONLY), readable=False)
    process = RankProcess(rank, world_size, folder, pipe)
    process.tell_parent(Started(os.getpid()))
    result: list[Any] = []
    # Registered before the script's own exit handlers, and so run after them.
    atexit.register(lambda: process.tell_parent(Returned(result[0])))
    result.append(
        process.run_job(lambda _: run_watched(process, lambda: _run_main(kind)), os.getppid())
    )


def _run_main(kind: str) -> None:
    """In the real `__main__`, so that its ops and rules last, and Python closes its files at the end."""
    try:
        if kind == "module":
            sys.path.insert(0, os.getcwd())
            runpy._run_module_as_main(sys.argv[0])  # type: ignore[attr-defined]  # as `python -m` does
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
            names = vars(sys.modules["__main__"])
            names["__file__"] = sys.argv[0]
            with open(sys.argv[0], "rb") as file:
                code = compile(file.read(), sys.argv[0], "exec")
            exec(code, names)
    except SystemExit as error:
        if error.code not in (0, None):
            raise
    threading._shutdown()  # type: ignore[attr-defined]  # Python's own wait for threads and pools


@dataclass(frozen=True)
class UserProgram:
    """The arguments of `run`."""

    main: Callable[..., Any] | argparse.Namespace  # a function, or torchrun's flags for a script
    args: tuple[Any, ...]
    world_size: int
    reference: Callable[..., Any] | None


def run_program(program: UserProgram, launcher: Launcher) -> Record:
    """Run it on the ranks, judge its DTensor calls, and compare its results with the reference's."""
    if callable(program.main):
        run = launcher.run_ranks(functools.partial(_run_function, program), program.world_size)
    else:
        run = launcher.run_script(functools.partial(start_ranks, program.main), program.world_size)
    record = record_of(run)
    if run.outcome != "ok":
        return record
    of_ranks: list[RankResult] = run.values
    calls = [call for rank_result in of_ranks for call in rank_result.calls]
    results = [_with_whole_tensors(of_ranks, rank) for rank in range(program.world_size)]
    statuses = {call.outcome.status for call in calls}
    has_evidence = "ok" in statuses if calls else any(record.collectives)
    compared = _replicas_that_differ(of_ranks, results)
    if program.reference is not None and not compared:
        alone = launcher.run_ranks(functools.partial(_compare_with_reference, program, results), 1)
        if alone.outcome != "ok":
            raise ExploreError(f"reference must run in a world of one rank, but {alone.reason}")
        (compared,) = alone.values
        has_evidence = bool(compared)
    compared += _doubts(of_ranks, record.collectives, calls, program.reference is not None)
    if compared and not has_evidence:  # so that allowing the others does not make the run pass
        compared.append(
            with_status(Compared(0, Key(RESULT, ""), True, OK), UNCHECKED, "there is none")
        )
    outcome = outcome_of(compared) if compared else "ok"
    if "wrong" in statuses:
        outcome = "wrong"
    elif outcome == "ok" and not has_evidence:
        outcome = "inconclusive"
    return dataclasses.replace(
        record, outcome=outcome, compared=compared, calls=calls, results=results
    )


def _doubts(
    of_ranks: Sequence[RankResult],
    collectives: Sequence[Sequence[Announced]],
    calls: Sequence[CheckedCall],
    has_reference: bool,
) -> list[Compared]:
    """What keeps a run from being ok, unless the user allows it."""
    exchanges_tensors = any(
        announced.call.sent_bytes > _BYTES_OF_METRICS
        and any(map(is_inexact, announced.call.dtypes))
        for own in collectives
        for announced in own
    )
    logs = [rank_result.parameters for rank_result in of_ranks]
    by_kind = {
        PARAMETER: parted_parameters(logs, exchanges_tensors),
        GRADIENT: untrained_parameters(logs),
        SAVED: parted_in_checkpoints([log.saved for log in logs]),
        CALL: {op: why for rank_result in of_ranks for op, why in rank_result.misuses.items()},
    }
    if not has_reference:  # which would show what these do to the results
        for call in calls:
            if call.outcome.is_suspect:
                by_kind[CALL][call.op] = call.outcome.reason + quote_site(call.line)
        by_kind[CALL] |= factors_that_differ([rank_result.factors for rank_result in of_ranks])
        for rank_result in of_ranks:
            by_kind[CALL] |= rank_result.shard_uses
    return [
        with_status(Compared(0, Key(kind, name), True, OK), UNCHECKED, why)
        for kind, reasons in by_kind.items()
        for name, why in reasons.items()
    ]


def _run_function(program: UserProgram, process: RankProcess) -> RankResult:
    def main() -> Any:
        assert callable(program.main)
        dist.init_process_group()  # with no backend named, the report speaks of both gloo and NCCL
        return program.main(*program.args)

    return run_watched(process, main, program.reference is not None)


class Unassembled:
    """Stands in a result for a DTensor that could not be made whole."""

    __slots__ = ("why",)

    def __init__(self, why: str) -> None:
        self.why = why

    def __repr__(self) -> str:
        return f"<DTensor: {self.why}>"


def _with_whole_tensors(of_ranks: Sequence[RankResult], rank: int) -> Any:
    """What a rank returned. Its DTensors are put together here, as a collective could hang."""
    world: Mesh = (len(of_ranks),)

    def whole(path: str) -> torch.Tensor | Unassembled:
        own = of_ranks[rank].pieces[path]
        if own is None:
            return Unassembled("this rank holds no values of it")
        if all(placement == R for placement in own.layout):
            return own.load()
        saved = {r: of_ranks[r].pieces.get(path) for r in own.ranks}
        pieces = Pieces({r: [piece] for r, piece in saved.items() if piece}, world)
        if pieces.whole_shape(pieces.as_replicas.layout) is None:
            return Unassembled("the other ranks do not return the rest of this DTensor")
        return to_tensor(pieces.whole(pieces.as_replicas, rank), torch.empty(0, dtype=own.dtype))

    class Unpickler(pickle.Unpickler):
        """Reads a rank's result, with the whole tensor in the place of each DTensor."""

        def persistent_load(self, saved: str) -> torch.Tensor | Unassembled:
            return whole(saved)

    return Unpickler(io.BytesIO(of_ranks[rank].pickled)).load()


def _replicas_that_differ(of_ranks: Sequence[RankResult], results: Sequence[Any]) -> list[Compared]:
    """Every rank of a DTensor's mesh must see the same whole tensor."""
    found, tensors = [], list(map(named_tensors, results))
    for rank, rank_result in enumerate(of_ranks):
        for path, piece in rank_result.pieces.items():
            if piece is None or piece.ranks[0] == rank:
                continue
            ours = tensors[rank].get(path)
            theirs = tensors[piece.ranks[0]].get(path)
            if ours is None or theirs is None or ours.shape != theirs.shape:
                continue
            if compare_replicas([to_array(theirs), to_array(ours)], ours.dtype).differs:
                why = f"it is a DTensor whose replica on rank {piece.ranks[0]} has other values"
                blank = Compared(0, Key(RESULT, "", path), True, OK, ranks=(rank,))
                found.append(with_status(blank, WRONG, why, "replicas"))
    return found


def _compare_with_reference(
    program: UserProgram, results: Sequence[Any], process: RankProcess
) -> list[Compared]:
    on_cpu.pretend_there_are_gpus(0, 1)
    on_cpu.OnCpu().__enter__()
    torch.compiler.set_stance("force_eager")  # or it would compile our measuring of its rounding
    dist.init_process_group("gloo")

    def run_reference() -> Any:
        assert program.reference is not None
        seed_everything(seed_for(0))
        return program.reference(*copy.deepcopy(program.args))

    def tensors_of(result: Tree) -> dict[str, torch.Tensor]:
        return {path: local_values(t).detach() for path, t in named_tensors(result).items()}

    wanted = run_reference()
    tensors = {path: tensor.clone() for path, tensor in tensors_of(wanted).items()}
    meter = NoiseMeter(lambda: tensors_of(run_reference()), tensors)
    compared = []
    for rank, result in enumerate(results):
        got = named_tensors(result)
        theirs = named_leaves(result)
        ours = named_leaves(wanted)
        for path in ours | theirs:
            blank = Compared(0, Key(RESULT, "", path), True, OK, ranks=(rank,))
            unassembled = theirs.get(path)
            if isinstance(unassembled, Unassembled):
                compared.append(with_status(blank, UNCHECKED, unassembled.why))
            elif path in tensors and path in got:
                expected = Expected(tensors[path], meter, path)
                compared.append(_compare_tensor(blank, got[path], expected, meter))
            elif ours.get(path) is not None or theirs.get(path) is not None:
                compared.append(_compare_other(blank, theirs.get(path), ours.get(path)))
    return compared


def _compare_tensor(
    blank: Compared, got: torch.Tensor, expected: Expected, meter: NoiseMeter
) -> Compared:
    if got.shape != expected.tensor.shape:
        why = f"its shape is {list(got.shape)}, not {list(expected.tensor.shape)}"
        return with_status(blank, WRONG, why, "shape")
    array = to_array(got)
    comparison = compare_with_enough_probes(
        lambda: compare_arrays(array, expected), expected, meter, True
    )
    gap = float(distances(array, expected.array).max(initial=0))
    return with_comparison(blank, comparison, expected.array, gap, expected.dtype)


def _compare_other(blank: Compared, got: object, want: object) -> Compared:
    """Values that are no tensors or numbers, or that one side lacks."""
    if got is None or want is None:
        why = "the rank does not return it" if got is None else "the reference does not return it"
        return with_status(blank, WRONG, why, "missing")
    if type(got) is not type(want):
        return with_status(
            blank, WRONG, f"it is a {type(got).__name__}, not a {type(want).__name__}"
        )
    if (type(got).__eq__ is object.__eq__ and got is not want) or isinstance(got, np.ndarray):
        return with_status(blank, UNCHECKED, f"it is a {type(got).__name__}")
    return (
        blank if got == want else with_status(blank, WRONG, f"it is {got!r:.80}, not {want!r:.80}")
    )
