"""One whole `run`, from the user's program to its record."""

import copy
import dataclasses
import functools
import gc
import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from ..compare.arrays import Expected, compare_arrays
from ..compare.noise import NoiseMeter, distances
from ..compare.pieces import compare_replicas
from ..compare.reference import compare_with_enough_probes
from ..errors import ExploreError, describe
from ..placements.notation import Mesh, R
from ..placements.pieces import to_array, to_tensor
from ..torchapi import gloo
from ..torchapi.convert import is_dtensor
from ..torchapi.installed import is_users_file
from .calls import CallRecorder, CheckedCall
from .checking import record_of
from .comparing import changed, with_answer
from .pieces import Pieces, PieceWriter, SavedPiece
from .portable import named_leaves, named_tensors, seed_everything
from .processes import Launcher
from .rank_process import RankProcess, seed_for
from .records import OK, UNCHECKED, WRONG, Compared, Record, outcome_of
from .training import RESULT, Key, local_values


@dataclass(frozen=True)
class UserProgram:
    """The arguments of `run`."""

    main: Callable[..., Any] | str  # a function, or the absolute path of a script
    args: tuple[Any, ...]
    world_size: int
    reference: Callable[..., Any] | None


class _RankResult(NamedTuple):
    """What one rank sends back."""

    pickled: bytes  # what the program returned, with a path in place of each DTensor
    pieces: dict[str, SavedPiece | None]  # of those DTensors, by path
    calls: list[CheckedCall]
    compiled: bool  # whether torch.compile traced anything


def run_program(program: UserProgram, launcher: Launcher) -> Record:
    """Run it on the ranks, check its DTensor calls, and compare its results with the reference's."""
    run = launcher.run_ranks(functools.partial(_run_on_rank, program), program.world_size)
    record = record_of(run)
    if run.outcome != "ok":
        return record
    of_ranks: list[_RankResult] = run.values
    calls = [call for each in of_ranks for call in each.calls]
    results = [_with_whole_tensors(of_ranks, rank) for rank in range(program.world_size)]
    outcome, compared = "ok", []
    if program.reference is not None:
        job = functools.partial(_compare_with_reference, program, results)
        alone = launcher.run_ranks(job, 1)
        if alone.outcome != "ok":
            raise ExploreError(f"reference must run in a world of one rank, but {alone.reason}")
        (compared,) = alone.values
        outcome = outcome_of(compared)
    elif calls and all(call.status == "untested" for call in calls):
        outcome = "inconclusive"
    unlike = _replicas_that_differ(of_ranks, results)
    if unlike or any(call.status == "wrong" for call in calls):
        compared = unlike or compared
        outcome = "wrong"
    if any(each.compiled for each in of_ranks):
        note = (
            "Calls inside compiled graphs were not seen. Run without torch.compile to check them."
        )
        record = dataclasses.replace(record, notes=[note])
    return dataclasses.replace(
        record, outcome=outcome, compared=compared, calls=calls, results=results
    )


def _run_on_rank(program: UserProgram, process: RankProcess) -> _RankResult:
    recorder, result = CallRecorder(process), None
    traced_before = gloo.compiled_frames()
    with recorder:
        if isinstance(program.main, str):
            _run_script(program.main, program.args)
        else:
            dist.init_process_group("gloo")
            result = program.main(*program.args)
    writer, paths, pieces = PieceWriter(process.folder, process.rank), {}, {}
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
    compiled = gloo.compiled_frames() > traced_before
    return _RankResult(buffer.getvalue(), pieces, recorder.check_calls(), compiled)


class _ResultPickler(cloudpickle.Pickler):
    """Leaves DTensors out, and makes other tensors plain."""

    paths: dict[int, str]  # of the DTensors, by id

    def persistent_id(self, value: Any) -> Any:
        if is_dtensor(value) and id(value) not in self.paths:
            raise TypeError("it is a module or a function that holds DTensors")
        return self.paths.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and (
            value.requires_grad or type(value) is not torch.Tensor
        ):
            return local_values(value).detach().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def _run_script(path: str, args: Sequence[Any]) -> None:
    """As `python script.py args` does, up to the end of its threads and exit handlers."""
    sys.argv = [path, *map(str, args)]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    for name in os.listdir(sys.path[0]):  # the parent may hold an older copy, or a namesake
        module = sys.modules.get(name.removesuffix(".py"))
        if name.endswith(".py") and module and is_users_file(getattr(module, "__file__", None)):
            del sys.modules[name.removesuffix(".py")]
    # Unlike runpy, this keeps the script's globals, whose ops and rules its calls are checked with.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = path
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as error:
        if error.code not in (0, None):
            raise
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    gloo.run_exit_handlers()
    for each in gc.get_objects():  # the process is killed, and so flushes nothing by itself
        if type(each) in (io.TextIOWrapper, io.BufferedWriter) and not each.closed:
            each.flush()


class Unassembled:
    """Stands in a result for a DTensor that could not be made whole."""

    __slots__ = ("why",)

    def __init__(self, why: str) -> None:
        self.why = why

    def __repr__(self) -> str:
        return f"<DTensor: {self.why}>"


def _with_whole_tensors(of_ranks: Sequence[_RankResult], rank: int) -> Any:
    """What a rank returned. Its DTensors are put together here, as a collective could hang."""
    world: Mesh = (len(of_ranks),)

    def whole(path: str) -> Any:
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

        def persistent_load(self, saved: Any) -> Any:
            return whole(saved)

    return Unpickler(io.BytesIO(of_ranks[rank].pickled)).load()


def _replicas_that_differ(
    of_ranks: Sequence[_RankResult], results: Sequence[Any]
) -> list[Compared]:
    """Every rank of a DTensor's mesh must see the same whole tensor."""
    found, tensors = [], list(map(named_tensors, results))
    for rank, own in enumerate(of_ranks):
        for path, piece in own.pieces.items():
            if piece is None or piece.ranks[0] == rank:
                continue
            ours, theirs = tensors[rank].get(path), tensors[piece.ranks[0]].get(path)
            if ours is None or theirs is None or ours.shape != theirs.shape:
                continue
            if compare_replicas([to_array(theirs), to_array(ours)], ours.dtype).differs:
                why = f"it is a DTensor whose replica on rank {piece.ranks[0]} has other values"
                blank = Compared(0, Key(RESULT, "", path), True, OK, ranks=(rank,))
                found.append(changed(blank, WRONG, why, "replicas"))
    return found


def _compare_with_reference(
    program: UserProgram, results: Sequence[Any], process: RankProcess
) -> list[Compared]:
    dist.init_process_group("gloo")

    def run_reference() -> Any:
        assert program.reference is not None
        seed_everything(seed_for(0))
        return program.reference(*copy.deepcopy(program.args))

    def tensors_of(result: Any) -> dict[Any, torch.Tensor]:
        return {path: local_values(t).detach() for path, t in named_tensors(result).items()}

    wanted = run_reference()
    tensors = {path: tensor.clone() for path, tensor in tensors_of(wanted).items()}
    meter = NoiseMeter(lambda: tensors_of(run_reference()), tensors)
    compared = []
    for rank, result in enumerate(results):
        got, theirs, ours = named_tensors(result), named_leaves(result), named_leaves(wanted)
        for path in ours | theirs:
            blank = Compared(0, Key(RESULT, "", path), True, OK, ranks=(rank,))
            unassembled = theirs.get(path)
            if isinstance(unassembled, Unassembled):
                compared.append(changed(blank, UNCHECKED, unassembled.why))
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
        return changed(blank, WRONG, why, "shape")
    array = to_array(got)
    found = compare_with_enough_probes(
        lambda: compare_arrays(array, expected), expected, meter, True
    )
    gap = float(distances(array, expected.array).max(initial=0))
    return with_answer(blank, found, expected.array, gap, expected.dtype)


def _compare_other(blank: Compared, got: Any, want: Any) -> Compared:
    """Values that are no tensors or numbers, or that one side lacks."""
    if got is None or want is None:
        why = "the rank does not return it" if got is None else "the reference does not return it"
        return changed(blank, WRONG, why, "missing")
    if type(got) is not type(want):
        return changed(blank, WRONG, f"it is a {type(got).__name__}, not a {type(want).__name__}")
    if (type(got).__eq__ is object.__eq__ and got is not want) or isinstance(got, np.ndarray):
        return changed(blank, UNCHECKED, f"it is a {type(got).__name__}")
    return blank if got == want else changed(blank, WRONG, f"it is {got!r:.80}, not {want!r:.80}")
