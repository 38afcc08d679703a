"""One whole `run`, from the user's program to its record."""

import argparse
import copy
import dataclasses
import functools
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..compare.arrays import Expected, compare_arrays
from ..compare.noise import NoiseMeter, distances
from ..compare.pieces import compare_replicas
from ..compare.reference import compare_with_enough_probes
from ..errors import ExploreError
from ..placements.notation import Mesh, R
from ..placements.pieces import to_array, to_tensor
from ..text import quote_site
from ..torchapi import on_cpu
from ..torchapi.trees import Tree
from .call_rows import CheckedCall
from .checking import record_of
from .comparing import changed, with_answer
from .on_rank import RankResult, run_watched
from .pieces import Pieces
from .plain_parameters import parted_in_checkpoints, parted_parameters
from .portable import named_leaves, named_tensors, seed_everything
from .processes import Launcher
from .rank_process import RankProcess, seed_for
from .records import OK, UNCHECKED, WRONG, Compared, Record, outcome_of
from .script import start_ranks
from .training import CALL, PARAMETER, RESULT, SAVED, Key, local_values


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
    calls = [call for each in of_ranks for call in each.calls]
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
    compared += _uncompared_results(of_ranks, calls if program.reference is None else [])
    if compared and not has_evidence:  # so that allowing the others does not make the run pass
        compared.append(changed(Compared(0, Key(RESULT, ""), True, OK), UNCHECKED, "there is none"))
    outcome = outcome_of(compared) if compared else "ok"
    if "wrong" in statuses:
        outcome = "wrong"
    elif outcome == "ok" and not has_evidence:
        outcome = "inconclusive"
    return dataclasses.replace(
        record, outcome=outcome, compared=compared, calls=calls, results=results
    )


def _uncompared_results(
    of_ranks: Sequence[RankResult], calls: Sequence[CheckedCall]
) -> list[Compared]:
    """What keeps a run from being ok, unless the user allows it."""
    parted = parted_parameters([each.parameters for each in of_ranks])
    reasons = {Key(PARAMETER, name): why for name, why in parted.items()}
    parted = parted_in_checkpoints([each.saved for each in of_ranks])
    reasons |= {Key(SAVED, name): why for name, why in parted.items()}
    reasons |= {
        Key(CALL, call.op): call.outcome.reason + quote_site(call.line)
        for call in calls
        if call.outcome.is_suspect
    }
    return [changed(Compared(0, key, True, OK), UNCHECKED, why) for key, why in reasons.items()]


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


def _replicas_that_differ(of_ranks: Sequence[RankResult], results: Sequence[Any]) -> list[Compared]:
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
    on_cpu.pretend_there_are_gpus(0, 1)
    on_cpu.OnCpu().__enter__()
    dist.init_process_group("gloo")

    def run_reference() -> Any:
        assert program.reference is not None
        seed_everything(seed_for(0))
        return program.reference(*copy.deepcopy(program.args))

    def tensors_of(result: Tree) -> dict[Any, torch.Tensor]:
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


def _compare_other(blank: Compared, got: object, want: object) -> Compared:
    """Values that are no tensors or numbers, or that one side lacks."""
    if got is None or want is None:
        why = "the rank does not return it" if got is None else "the reference does not return it"
        return changed(blank, WRONG, why, "missing")
    if type(got) is not type(want):
        return changed(blank, WRONG, f"it is a {type(got).__name__}, not a {type(want).__name__}")
    if (type(got).__eq__ is object.__eq__ and got is not want) or isinstance(got, np.ndarray):
        return changed(blank, UNCHECKED, f"it is a {type(got).__name__}")
    return blank if got == want else changed(blank, WRONG, f"it is {got!r:.80}, not {want!r:.80}")
