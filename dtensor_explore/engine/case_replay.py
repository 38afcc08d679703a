"""Remaking the data behind one row, and from those the numbers for its pictures and explanation.

What draws or words them runs nothing.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch

from ..calls import kernels
from ..calls.sample import Sample, capture_sample
from ..compare.arrays import Comparison, Expected, plainly_agrees
from ..compare.pieces import compare_pieces
from ..errors import ExploreError, Refused, describe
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
from ..ranks.observer import Move, ObservedRun, Step
from ..ranks.world import open_world
from ..torchapi import registry, schemas
from ..torchapi.sandbox import loss_parallel, sandbox, under_loss_parallel
from ..torchapi.trees import Tree
from ..truth.judge import GroundTruth, as_candidates, output_indices
from ..truth.trial_data import SplitInputs, TrialData
from ..truth.trials import NAIVE, OWN_VALUES, SOLVER
from .real_run import ExpectedGroups, RealRun, RunOptions, expected_groups
from .records import GATHERED, GRADIENT, LABELS, OUTPUT, WRITTEN, CaseData, Fault, Run
from .steps import CheckedStep, steps_of


class CaseReplay:
    """Remakes the data of one row from its seed, and runs them again. Get one from `replay_of`."""

    def __init__(self, case: CaseData, fault: Fault | None) -> None:
        """`fault` is that of the real run whose data to remake; None for the rule on plain pieces."""
        self.sample_info = case.sample_info
        self.source_result = case.source_result
        self.row = case.row
        self.sample, self.mesh = case.sample_info.sample, case.sample_info.mesh
        self.source, self.fault = case.source_result.source, fault

    def for_sample(self, sample: Sample) -> "CaseReplay":
        """The same row, for another call."""
        sample_info = dataclasses.replace(self.sample_info, sample=sample)
        return CaseReplay(CaseData(sample_info, self.source_result, self.row), self.fault)

    @functools.cached_property
    def truth(self) -> GroundTruth:
        return GroundTruth(self.sample, self.mesh, self.sample_info.options.seed)

    def trial(self, name: str) -> TrialData:
        if self.sample.traits.untestable:
            raise ExploreError(f"This row has no data to show: {self.sample.traits.untestable}.")
        if name == SOLVER.name:
            return self.trial_data_of(dict(self.source_result.counterexamples)[self.row.output])
        trial_data = self.truth.trial_data(name, self.source)
        if isinstance(trial_data, Refused):
            raise ExploreError(f"The op rejects the data of the trial {name!r}: {trial_data.why}")
        return trial_data

    @functools.cached_property
    def split_inputs(self) -> SplitInputs:
        if self.fault and self.source_result.run.split_inputs is not None:
            return self.source_result.run.split_inputs
        trial_data = self.trial(self.row.refuted_by or OWN_VALUES.name)
        if self.row.refuted_by and not self.fault and self.refutation(trial_data) is None:
            # The row was saved by a release whose trials made other pieces.
            judged = self.truth.judge(as_candidates([(self.source, self.row.output)]))
            refutation = judged[self.source].refutation(self.row.output)
            trial_data = self.trial(refutation.trial) if refutation else trial_data
        return trial_data.split_inputs(self.source)

    @functools.cached_property
    def trial_data(self) -> TrialData:
        return self.trial_data_of(self.split_inputs)

    def trial_data_of(self, split_inputs: SplitInputs) -> TrialData:
        try:
            return TrialData.of(self.sample, self.mesh, split_inputs)
        except ExploreError:
            raise
        except Exception as error:
            raise ExploreError(f"{self.sample.name} no longer runs: {describe(error)}") from error

    def local_function(self, rank: int) -> Callable[[Sequence[torch.Tensor]], Tree]:
        output = self.row.output
        plan = self.truth.calls.plan(output[0]) if output else None
        return self.truth.calls.function(self.source, plan, rank)

    def bare_outputs(self, trial_data: TrialData) -> list[list[torch.Tensor] | Exception]:
        """What the op gives on each rank's pieces, without DTensor."""
        why = self.truth.why_no_pieces(self.source)
        if why:
            raise ExploreError(f"This row has no local results: {why}.")
        outputs: list[list[torch.Tensor] | Exception] = []
        for rank, pieces in enumerate(trial_data.by_rank(self.source)):
            try:
                outputs.append(self.sample.run(pieces, self.local_function(rank)))
            except Exception as error:
                outputs.append(error)
        return outputs

    def output_failure(
        self, trial_data: TrialData, pieces: Sequence[Array], k: int
    ) -> Comparison | None:
        """How these pieces of output `k` fail to have the row's layout, if they do."""
        comparison = trial_data.compare(self.source, k, pieces, self.row.output[k])
        return comparison if comparison.differs else None

    def refutation(self, trial_data: TrialData) -> Comparison | None:
        """How the row's rule fails on this data, if it does."""
        return self.truth.refute(trial_data, self.source, self.row.output)

    @functools.cached_property
    def local_outputs(self) -> list[list[torch.Tensor] | Exception]:
        if not (self.fault and self.source_result.dispatch == "wrong"):
            return self.bare_outputs(self.trial_data)
        outputs: list[list[torch.Tensor] | Exception] = []
        for report in self.observed(self.trial_data)[1].reports:
            if OUTPUT in report.results:
                outputs.append([piece.local for piece in report.results[OUTPUT] if piece])
            else:
                outputs.append(RuntimeError(report.error or f"waits forever in {report.stranded}"))
        return outputs

    @contextmanager
    def runner(self, trial_data: TrialData) -> Iterator[tuple[RealRun, RunOptions]]:
        """A real run, and the options that repeat the row's."""
        run = self.source_result.run
        with open_world(self.sample_info.options.topology) as world:
            run_options = RunOptions(backward=bool(run.differentiated))
            if run.earlier is not None:
                earlier = capture_sample(run.earlier, trial_data.tensors)
                source = run.earlier_source or self.source
                split = trial_data.split_inputs(self.source)
                pieces = tuple(
                    own if layout == now else (whole,) * len(own)  # it differs only by a replica
                    for own, whole, layout, now in zip(
                        split.pieces, split.tensors, source, self.source, strict=True
                    )
                )
                data = TrialData.of(earlier, self.mesh, dataclasses.replace(split, pieces=pieces))
                run_options = run_options._replace(
                    earlier_call=(RealRun(earlier, world), data, source)
                )
            yield RealRun(self.sample, world, run_options.backward), run_options

    def observed(
        self, trial_data: TrialData, detailed: bool = False
    ) -> tuple[ExpectedGroups, ObservedRun]:
        with self.runner(trial_data) as (real_run, run_options):
            reference = real_run.reference(trial_data, run_options.backward)
            if isinstance(reference, Refused):
                raise ExploreError(f"{self.sample.name} no longer runs: {reference.why}")
            seen = real_run.observe(
                self.source, trial_data, run_options._replace(detailed=detailed)
            )
            return expected_groups(reference), seen

    def run(self, trial_data: TrialData) -> Run:
        """How the real run ends here and now."""
        with self.runner(trial_data) as (real_run, run_options):
            return real_run.run(self.source, trial_data, run_options)

    def steps(self) -> tuple[Run, list[CheckedStep]]:
        split_inputs = self.source_result.run.split_inputs
        trial_data = self.trial_data_of(split_inputs) if split_inputs else self.trial_data
        with self.runner(trial_data) as (real_run, run_options):
            return steps_of(real_run, self.source, trial_data, run_options)


@contextmanager
def replay_of(case: CaseData) -> Iterator[CaseReplay]:
    """The row's data, inside a sandbox with the rules that were in use when it was made."""
    if not case.source_result.source:
        raise ExploreError(f"This row has no placements to show: {case.row.reason}.")
    enters_loss_parallel = case.sample_info.loss_parallel and not under_loss_parallel()
    context = loss_parallel if enters_loss_parallel else nullcontext
    functions = [call.known for call in case.sample_info.sample.program.calls]
    with sandbox(), registry.overridden(case.sample_info.overrides), context():
        kernels.provide_stand_ins(filter(schemas.is_overload, functions))
        yield CaseReplay(case, case.run_fault)


class SplitTensor(NamedTuple):
    """One tensor, whole and as the ranks hold it."""

    name: str
    whole: Array
    layout: Layout
    pieces: Sequence[Array | str]  # by rank; text says why a rank has nothing


class CallOnRanks(NamedTuple):
    """One call on the whole tensors and on each rank, and how the two results compare."""

    mesh: Mesh
    inputs: list[SplitTensor]
    result: SplitTensor  # the first that is wrong, or else the first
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


class CasePicture(NamedTuple):
    """All that `case.plot()` shows."""

    caption: str  # what was run, and on which data
    flow: CallOnRanks
    redistributions: list[Redistribution]
    trouble: str  # why the redistributions could not be watched, if so


def case_picture(case: CaseData) -> CasePicture:
    with replay_of(case) as replay:
        flow = _call_on_ranks(replay, replay.trial_data, real=bool(replay.fault))
        moved: list[Redistribution] = []
        trouble = ""
        if case.source_result.moved or case.source_result.run.collectives:
            try:
                moved = _redistributions(replay)
            except ExploreError as error:
                trouble = str(error)
        return CasePicture(_caption(replay), flow, moved, trouble)


def naive_and_refuting(case: CaseData) -> tuple[CallOnRanks, CallOnRanks]:
    """A false rule on the equal split that lets it pass, and on the data that expose it."""
    with replay_of(case) as replay:
        naive, refuting = replay.trial(NAIVE.name), replay.trial(case.row.refuted_by)
        return _call_on_ranks(replay, naive, real=False), _call_on_ranks(
            replay, refuting, real=False
        )


def _caption(replay: CaseReplay) -> str:
    sample, trial = replay.sample, replay.split_inputs.trial
    data = "the sample's values" if trial == OWN_VALUES.name else "a counterexample"
    if trial != OWN_VALUES.name and any(p.is_partial for layout in replay.source for p in layout):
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


def _bare_results(replay: CaseReplay, trial_data: TrialData) -> list[tuple[SplitTensor, Expected]]:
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
        results.append((SplitTensor(name, expected.array, layout, pieces), expected))
    return results


def _real_results(replay: CaseReplay, trial_data: TrialData) -> list[tuple[SplitTensor, Expected]]:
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
                piece = delivered[k] if k < len(delivered) else None
                if piece:
                    layout = piece.layout
                    pieces.append(to_array(piece.local))
                else:
                    pieces.append(report.error or report.stranded or "nothing")
            is_only_output = group == OUTPUT and len(wanted) == 1
            name = "result" if is_only_output else f"{LABELS[group]} {position}"
            results.append((SplitTensor(name, expected.array, layout, pieces), expected))
    return results


def _arrays(result: SplitTensor) -> list[Array]:
    return [piece for piece in result.pieces if not isinstance(piece, str)]


def _why_result_is_wrong(result: SplitTensor, expected: Expected, mesh: Mesh) -> str:
    if len(_arrays(result)) < len(result.pieces):
        return "a rank has no result to put together"
    comparison = compare_pieces(_arrays(result), result.layout, mesh, expected)
    return comparison.text if comparison.differs else ""


def _call_on_ranks(replay: CaseReplay, trial_data: TrialData, real: bool) -> CallOnRanks:
    """`real` asks for DTensor's own run, in place of the bare op on each rank's pieces."""
    mesh = replay.mesh
    results = _real_results(replay, trial_data) if real else _bare_results(replay, trial_data)
    # The verdict has weighed the rounding, which a picture must not show as a fault.
    agrees = not real and replay.refutation(trial_data) is None
    problems = ["" if agrees else _why_result_is_wrong(*each, mesh) for each in results]
    first_wrong = next((k for k, problem in enumerate(problems) if problem), 0)
    result, expected = results[first_wrong]

    def differs(got: Array, want: Array) -> Array:
        return np.asarray(~plainly_agrees(got, want, expected.dtype) & (not agrees))

    pieces = _arrays(result)
    assembled = None
    differing = None
    odd = {}
    if local_shapes(result.whole.shape, result.layout, mesh) == tuple(p.shape for p in pieces):
        assembled = assemble(pieces, result.layout, mesh)
        differing = differs(assembled, result.whole)
        for twin, rank in replica_pairs(result.layout, mesh):
            odd[rank] = (pieces[twin], differs(pieces[rank], pieces[twin]))
    names = [*(f"input {i}" for i in range(replay.sample.placed_count)), *replay.sample.state]
    inputs = [
        SplitTensor(
            names[i],
            to_array(trial_data.tensors[i]),
            layout,
            list(map(to_array, trial_data.pieces(i, layout))),
        )
        for i, layout in enumerate(replay.source)
    ]
    problem = problems[first_wrong] or (replay.row.reason if real else "")
    return CallOnRanks(mesh, inputs, result, len(results) - 1, assembled, differing, odd, problem)


def _redistributions(replay: CaseReplay) -> list[Redistribution]:
    """Every move of the real run in order, also of the tensors that arise inside a chain of ops."""
    reports = replay.observed(replay.trial_data, detailed=True)[1].reports
    redistributions = []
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
            redistributions.append(Redistribution(name, layout, before, [own[i] for own in moves]))
    return redistributions


def _moves_of(step: Step) -> dict[int, Move]:
    """By input. A step without a call is a redistribution that the code asks for."""
    if step.call is None and step.outputs:
        return {0: Move(step.outputs[0], step.collectives)}
    return step.moves


class ViewMap(NamedTuple):
    """Where a view's elements go, and what that allows the row's source."""

    indices: Array  # for each element of the first output, its flat index in the input
    layouts_without_a_move: list[
        Layout
    ]  # output layouts that ask of each rank only elements that it holds
    valid_layouts: list[Layout]  # those that the op on the pieces bears out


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
