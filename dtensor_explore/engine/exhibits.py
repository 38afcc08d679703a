"""The numbers behind a row's pictures and explanation. What draws or words them runs nothing."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..compare.arrays import Expected, plainly_agrees
from ..compare.pieces import compare_pieces
from ..errors import ExploreError
from ..placements.notation import Layout, Mesh
from ..placements.pieces import (
    Array,
    assemble,
    index_array,
    layouts_needing_no_move,
    local_shapes,
    replica_pairs,
    to_array,
)
from ..ranks.observer import Move, Step
from ..truth.local_call import output_indices
from ..truth.trial_data import TrialData
from ..truth.trials import NAIVE, OWN_VALUES
from .case_replay import CaseReplay, replay_of
from .records import GATHERED, GRADIENT, LABELS, OUTPUT, WRITTEN, CaseData


class Spread(NamedTuple):
    """One tensor, whole and as the ranks hold it."""

    name: str
    whole: Array
    layout: Layout
    pieces: Sequence[Array | str]  # by rank; text says why a rank has nothing


class Flow(NamedTuple):
    """One call on the whole tensors and on each rank, and how the two results compare."""

    mesh: Mesh
    inputs: list[Spread]
    result: Spread  # the first that is wrong, or else the first
    other_results: int
    assembled: Array | None  # the result's pieces put together, if their shapes allow it
    differing: Array | None  # by element, whether that differs from the whole result
    odd_replicas: dict[int, tuple[Array, Array]]  # by rank: its twin's piece, and where they differ
    problem: str  # "" if the results agree


class Redistribution(NamedTuple):
    """One tensor that DTensor moves during a real run."""

    name: str
    layout: Layout
    before: Sequence[torch.Tensor]  # by rank, as are `moves`
    moves: Sequence[Move]


class Exhibit(NamedTuple):
    """All that `case.plot()` shows."""

    caption: str  # what was run, and on which data
    flow: Flow
    redistributions: list[Redistribution]
    trouble: str  # why the redistributions could not be watched, if so


def exhibit(case: CaseData) -> Exhibit:
    with replay_of(case) as replay:
        flow = _flow(replay, replay.trial_data, real=bool(replay.fault))
        moved: list[Redistribution] = []
        trouble = ""
        if case.source_result.moved or case.source_result.run.collectives:
            try:
                moved = _redistributions(replay)
            except ExploreError as error:
                trouble = str(error)
        return Exhibit(_caption(replay), flow, moved, trouble)


def naive_and_refuting(case: CaseData) -> tuple[Flow, Flow]:
    """A false rule on the equal split that lets it pass, and on the data that expose it."""
    with replay_of(case) as replay:
        naive, refuting = replay.trial(NAIVE.name), replay.trial(case.row.refuted_by)
        return _flow(replay, naive, real=False), _flow(replay, refuting, real=False)


def _caption(replay: CaseReplay) -> str:
    sample, trial = replay.sample, replay.split_inputs.trial
    data = "the sample's values" if trial == OWN_VALUES.name else "a counterexample"
    if trial != OWN_VALUES.name and any(p.is_partial for each in replay.source for p in each):
        data += f' from the trial "{trial}"'
    if replay.fault:
        caption = f"DTensor's real run, on {data}."
        all_scalars = all(math.prod(meta.shape) == 1 for meta in sample.traits.outputs)
        if replay.fault.where == GRADIENT and not all_scalars:
            caption += " Gradients are of the outputs weighted by 1, 4, 0, 3, −1, 2, −2, …"
        return caption
    local = replay.local_function(0)
    if local is sample.program or local is sample.function:
        return f"The bare op on each rank's pieces of {data}."
    return f"The op on each rank's pieces of {data}, with arguments rewritten to suit them."


def _bare_results(replay: CaseReplay, trial_data: TrialData) -> list[tuple[Spread, Expected]]:
    def piece(outputs: Sequence[torch.Tensor] | Exception, k: int) -> Array | str:
        if isinstance(outputs, Exception):
            return f"raises {type(outputs).__name__}: {outputs}"
        if len(outputs) != len(trial_data.expected):
            return f"{len(outputs)} outputs, not {len(trial_data.expected)}"
        return to_array(outputs[k])

    by_rank, results = replay.bare_outputs(trial_data), []
    for k, (expected, layout) in enumerate(
        zip(trial_data.expected, replay.row.output, strict=False)
    ):
        name = f"output {k}" if len(trial_data.expected) > 1 else "result"
        pieces = [piece(outputs, k) for outputs in by_rank]
        results.append((Spread(name, expected.array, layout, pieces), expected))
    return results


def _real_results(replay: CaseReplay, trial_data: TrialData) -> list[tuple[Spread, Expected]]:
    reference, observed = replay.observed(trial_data)
    results = []
    for group, wanted in reference.items():
        is_at_fault = replay.fault is not None and replay.fault.where == group
        if group in (GATHERED, WRITTEN) and not is_at_fault:
            continue
        for k, (position, expected) in enumerate(wanted.items()):
            if not expected:
                continue
            layout = replay.row.output[0]
            pieces: list[Array | str] = []
            for report in observed.reports:
                delivered = report.results.get(group, ())
                held = delivered[k] if k < len(delivered) else None
                if held:
                    layout = held.layout
                    pieces.append(to_array(held.local))
                else:
                    pieces.append(report.error or report.stranded or "nothing")
            is_only_output = group == OUTPUT and len(wanted) == 1
            name = "result" if is_only_output else f"{LABELS[group]} {position}"
            results.append((Spread(name, expected.array, layout, pieces), expected))
    return results


def _arrays(result: Spread) -> list[Array]:
    return [piece for piece in result.pieces if not isinstance(piece, str)]


def _problem(result: Spread, expected: Expected, mesh: Mesh) -> str:
    if len(_arrays(result)) < len(result.pieces):
        return "a rank has no result to put together"
    found = compare_pieces(_arrays(result), result.layout, mesh, expected)
    return found.text if found.differs else ""


def _flow(replay: CaseReplay, trial_data: TrialData, real: bool) -> Flow:
    """`real` asks for DTensor's own run, in place of the bare op on each rank's pieces."""
    mesh = replay.mesh
    results = _real_results(replay, trial_data) if real else _bare_results(replay, trial_data)
    # The verdict has weighed the rounding, which a picture must not show as a fault.
    agrees = not real and replay.refutation(trial_data) is None
    problems = ["" if agrees else _problem(*each, mesh) for each in results]
    first_wrong = next((k for k, problem in enumerate(problems) if problem), 0)
    result, expected = results[first_wrong]

    def differs(got: Array, want: Array) -> Array:
        return np.asarray(~plainly_agrees(got, want, expected.dtype) & (not agrees))

    pieces, assembled, differing, odd = _arrays(result), None, None, {}
    if local_shapes(result.whole.shape, result.layout, mesh) == tuple(p.shape for p in pieces):
        assembled = assemble(pieces, result.layout, mesh)
        differing = differs(assembled, result.whole)
        for twin, rank in replica_pairs(result.layout, mesh):
            odd[rank] = (pieces[twin], differs(pieces[rank], pieces[twin]))
    names = [*(f"input {i}" for i in range(replay.sample.placed)), *replay.sample.state]
    inputs = [
        Spread(
            names[i],
            to_array(trial_data.tensors[i]),
            x,
            list(map(to_array, trial_data.pieces(i, x))),
        )
        for i, x in enumerate(replay.source)
    ]
    problem = problems[first_wrong] or (replay.row.reason if real else "")
    return Flow(mesh, inputs, result, len(results) - 1, assembled, differing, odd, problem)


def _redistributions(replay: CaseReplay) -> list[Redistribution]:
    """Every move of the real run in order, also of the tensors that arise inside a chain of ops."""
    reports = replay.observed(replay.trial_data, detailed=True)[1].reports
    found = []
    for number, ranks in enumerate(zip(*(report.steps for report in reports), strict=False)):
        step, moves = ranks[0], list(map(_moves_of, ranks))
        for i in moves[0]:
            if not all(i in own for own in moves):
                continue
            name = f"input {i}"
            if len(reports[0].steps) > 1:
                what = f"{name} of {step.call.op}" if step.call else "redistribute"
                name = f"step {number}{' (backward)' if step.backward else ''}, {what}"
            before = [own.inputs[i].local for own in ranks]
            layout = step.inputs[i].layout
            found.append(Redistribution(name, layout, before, [own[i] for own in moves]))
    return found


def _moves_of(step: Step) -> dict[int, Move]:
    """By input. A step without a call is a redistribution that the code asks for."""
    if step.call is None and step.outputs:
        return {0: Move(step.outputs[0], step.collectives)}
    return step.moves


class ViewMap(NamedTuple):
    """Where a view's elements go, and what that allows the row's source."""

    indices: Array  # for each element of the first output, its flat index in the input
    at_hand: list[Layout]  # output layouts that ask of each rank only elements that it holds
    passing: list[Layout]  # those that the op on the pieces bears out


def view_map(replay: CaseReplay) -> ViewMap | None:
    """None for a call that is no view. It is read off indices, not off DTensor's tables."""
    indices = output_indices(replay.sample)
    if indices is None:
        return None
    row, shape = replay.row, replay.sample.tensors[0].shape
    if row.valid:
        return ViewMap(indices, [row.output[0]], [row.output[0]])
    found = layouts_needing_no_move(index_array(shape), indices, replay.source[0], replay.mesh)
    at_hand = list(itertools.islice(found, 8))
    passing = [
        layout
        for layout in at_hand
        if not replay.truth.refute(replay.trial_data, replay.source, (layout,) * len(row.output))
    ]
    return ViewMap(indices, at_hand, passing)
