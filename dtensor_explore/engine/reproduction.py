"""What a repro sets out to show, and the smallest data that show it. `repro/` writes those down."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..calls.call import Program
from ..calls.facts import coarsest_eps
from ..calls.sample import OutputMeta, Sample
from ..compare.arrays import bulk_magnitude
from ..errors import ExploreError
from ..placements.notation import Layouts, R
from ..placements.pieces import to_array
from ..ranks.world import World, open_world
from ..samples import vary
from ..torchapi import schemas
from ..truth.trial_data import SplitInputs, TrialData
from ..truth.trials import NAIVE, SIMPLE, trial_named
from .case_replay import CaseReplay
from .real_run import RealRun, RunOptions
from .records import NUMBER, SAME_DRAWS, CaseData, Fault, StrideMismatch

_READABLE = 512  # elements; a true rule keeps its sample up to this size


class _Symptom(NamedTuple):
    """What a row shows on some data, which smaller data must show too."""

    failure: tuple[str, ...] = ()  # empty if all is well
    result: Layouts | None = None
    finite: bool = True  # plain code compares NaN and inf strictly, so a true rule avoids them


class _Shrinker:
    """Looks for other samples and data on which one row has the same symptom."""

    def __init__(self, replay: CaseReplay, world: World) -> None:
        self.original, self.world = replay, world

    def symptom(self, replay: CaseReplay, trial_data: TrialData) -> _Symptom:
        if replay.fault or (replay.row.verdict == "correct" and not replay.row.valid):
            backward = bool(replay.fault and replay.fault.in_backward)
            real_run = RealRun(replay.sample, self.world, backward)
            run = real_run.run(replay.source, trial_data, RunOptions(backward, clears_caches=True))
            fault = (run.fault.where, run.fault.kind) if run.fault else ()
            return _Symptom(
                () if run.dispatch == "ok" else (run.dispatch, *fault),
                run.result or replay.source_result.result,
            )
        failure = replay.refutation(trial_data)
        if failure:
            return _Symptom((failure.kind,))
        return _Symptom(finite=all(np.isfinite(e.array).all() for e in trial_data.expected))

    def search(self, sample: Sample, wanted: _Symptom) -> tuple[CaseReplay, TrialData] | None:
        replay = self.original.for_sample(sample)
        simple = SIMPLE if replay.fault or not replay.row.valid else ()
        for trial in (*simple, trial_named(self.original.split_inputs.trial), NAIVE):
            trial_data = replay.truth.trial_data(trial.name, replay.source)
            if trial_data and self.symptom(replay, trial_data) == wanted:
                return replay, trial_data
        return None

    def resized(self, sample: Sample, size: int) -> Iterator[Sample]:
        """The sample with every dim of this size made smaller. Shards stay even or uneven."""
        replay = self.original
        shapes = [t.shape for t in sample.tensors] + [meta.shape for meta in sample.traits.outputs]
        ranks = 1  # the most that a dim of this size is cut into
        for layout, shape in zip((*replay.source, *replay.row.output), shapes, strict=False):
            for dim in (dim for dim, own in enumerate(shape) if own == size):
                pairs = zip(layout, replay.mesh, strict=True)
                cuts = [n * int(p.factor) for p, n in pairs if p.is_shard and p.dim == dim]
                ranks = max(ranks, math.prod(cuts))
        for smaller in range(max(2, ranks), min(size, 3 * ranks + 4)):
            if (smaller % ranks == 0) == (size % ranks == 0):
                for made in vary.resized_samples(sample, size, smaller):
                    ndims = [[len(meta.shape) for meta in s.traits.outputs] for s in (made, sample)]
                    if ndims[0] == ndims[1] and made.traits.ops == sample.traits.ops:
                        yield made


def shrink(replay: CaseReplay) -> tuple[CaseReplay, TrialData]:
    """The same row for a smaller sample, and its data. What cannot be shrunk stays as it is."""
    best, sample = (replay, replay.trial_data), replay.sample
    if (
        replay.source_result.run.earlier is not None
        or sample.has_reference
        or sample.is_random
        or sample.traits.compiles
    ):
        return best
    with open_world(replay.sample_info.options.topology) as world:
        shrinker = _Shrinker(replay, world)
        wanted = shrinker.symptom(*best)
        if replay.fault or replay.row.verdict in ("incorrect", "invalid"):
            if not wanted.failure:
                return best  # this torch no longer shows the fault
        elif wanted.finite and sum(t.numel() for t in sample.tensors) <= _READABLE:
            return best
        wanted = wanted._replace(finite=True)
        best = shrinker.search(sample, wanted) or best
        if not sample.traits.resizable:
            return best
        for size in sorted({n for t in sample.tensors for n in t.shape}):
            candidates = shrinker.resized(best[0].sample, size)
            best = next(
                filter(None, (shrinker.search(sample, wanted) for sample in candidates)), best
            )
    return best


_SHRUNK = "The data here are simpler."


class ReproGoal(NamedTuple):
    """What one repro is to show."""

    runs_dtensor: bool  # and not the op on plain pieces
    fails: bool  # whether its last assertion fails
    fault: Fault | None = None  # the fault of the real run that it shows
    strides: StrideMismatch | None = None  # or the mismatch of strides


def _fault_to_show(case: CaseData) -> Fault | None:
    """A function that stops on DTensors has no rule to refute, so its repro shows it stopping.
    Its valid rows, though, keep their proof."""
    sample = case.sample_info.sample
    is_function = not sample.is_one_aten_call and not case.row.valid
    stops = case.source_result.dispatch in ("raises", "diverges")
    if stops and (sample.has_reference or sample.traits.compiles or is_function):
        return case.source_result.run.fault
    return case.run_fault


def can_register_rule(case: CaseData) -> bool:
    """Whether the row is about one rule on trial, which `register_sharding` takes as it is."""
    sample, source_result = case.sample_info.sample, case.source_result
    if not sample.is_one_aten_call or not any(
        override.op is sample.op for override in case.sample_info.overrides
    ):
        return False
    is_plain = sample.program.returns_last_result and not schemas.returns_list(sample.op)
    is_used = case.row.claimed or case.row.output == source_result.result
    return bool(
        is_plain and is_used and not (source_result.run.earlier or source_result.rule_crash)
    )


def goal_for_row(case: CaseData) -> ReproGoal:
    """To bear out the row's verdict."""
    row = case.row
    source_result = case.source_result
    fault = _fault_to_show(case)
    is_false = row.verdict in ("incorrect", "invalid")
    on_trial = case.sample_info.overrides and source_result.run.earlier is None
    if (
        on_trial
        and row.claimed
        and row.valid is False
        and (is_false or not can_register_rule(case))
    ):
        # Where the repro cannot register the rule, plain pieces show that it is false.
        return ReproGoal(
            runs_dtensor=can_register_rule(case),
            fails=True,
            fault=fault if can_register_rule(case) else None,
        )
    if fault:
        return ReproGoal(runs_dtensor=True, fails=True, fault=fault)
    picked = row.output == source_result.result
    if picked and not is_false and source_result.run.stride_mismatch:
        return ReproGoal(runs_dtensor=True, fails=True, strides=source_result.run.stride_mismatch)
    # A false rule can be correct only through DTensor's extra work.
    return ReproGoal(
        runs_dtensor=picked and row.verdict == "correct" and not row.valid, fails=is_false
    )


def goal_for_test(case: CaseData) -> ReproGoal:
    """To run the row's source on DTensor, and so to meet its fault whatever the row's output."""
    fault = _fault_to_show(case)
    goes_wrong = case.source_result.dispatch in ("wrong", "diverges", "raises")
    if case.row.verdict == "missing":
        return ReproGoal(runs_dtensor=True, fails=True, fault=fault)
    if case.row.verdict == "incorrect" and not fault:
        raise ExploreError(
            "DTensor offers this false rule but picks another here, so no call of it goes wrong. "
            "repro() shows on plain pieces that the rule is false."
        )
    return ReproGoal(
        runs_dtensor=True, fails=goes_wrong, fault=fault or case.source_result.run.fault
    )


class RunData(NamedTuple):
    """A real run to write down."""

    sample: Sample
    program: Program | None  # its torch calls; None where only the function's own source will do
    split_inputs: SplitInputs
    fault: Fault | None  # as it shows on these data
    eps: float  # of the coarsest dtype
    scale: float  # the size of a typical value
    note: str  # for the reader, about the data
    outputs: tuple[OutputMeta, ...]  # empty if this process lacks the op
    reason: str  # why the run fails on these data, if they are not the row's


def data_for_run(replay: CaseReplay, goal: ReproGoal, may_shrink: bool) -> RunData:
    sample, split_inputs, fault, note = replay.sample, replay.split_inputs, goal.fault, ""
    reason = ""
    outputs: tuple[OutputMeta, ...] = ()
    eps = coarsest_eps((tensor.dtype for tensor in split_inputs.tensors), default=1e-16)
    scale = bulk_magnitude(map(to_array, split_inputs.tensors))
    kind, is_replicated = fault and fault.kind, set(replay.row.output[0]) == {R}
    if sample.is_random and not (kind == SAME_DRAWS or (kind == "replicas" and is_replicated)):
        raise ExploreError("The op is random, so no plain call gives a result to compare with.")
    needs_source = not goal.strides and _needs_source(replay)
    try:
        small, trial_data = replay, replay.trial_data
        if may_shrink and not goal.strides and not needs_source:
            small, trial_data = shrink(replay)
        eps, outputs = max(eps, small.sample.traits.eps), small.sample.traits.outputs
        scale = bulk_magnitude(expected.array for expected in trial_data.expected) or scale
        if trial_data is not replay.trial_data:
            sample = small.sample
            split_inputs = trial_data.split_inputs(replay.source)
            note = _SHRUNK
            if fault:
                run = small.run(trial_data)
                fault, reason = run.fault or fault, run.reason
    except ExploreError as error:  # a loaded row whose op this process lacks
        note = f"The data are not shrunk: {error}"
    program = None if needs_source else sample.program_for(split_inputs.tensors)
    return RunData(sample, program, split_inputs, fault, eps, scale, note, outputs, reason)


def _needs_source(replay: CaseReplay) -> bool:
    """Whether the fault needs the function itself, and does not show in its torch calls alone."""
    sample, fault = replay.sample, replay.fault
    if sample.has_reference:
        return True
    if sample.function is None:
        return False
    if sample.traits.compiles or (fault and fault.where == NUMBER):
        return True
    if fault and (replay.source_result.run.differentiated or sample.autograd):
        program = sample.program_for(replay.trial_data.tensors)
        calls_alone = replay.for_sample(dataclasses.replace(sample, function=None, program=program))
        calls_are_right = calls_alone.run(calls_alone.trial_data).dispatch == "ok"
        if calls_are_right and replay.run(replay.trial_data).dispatch != "ok":
            raise ExploreError(
                "The function's torch calls alone do not go wrong, so the fault lies in a custom "
                "backward or a hook, which cannot be written out. Explore that code as a function of "
                "its own; case.steps() shows where it goes wrong."
            )
    return False


def data_for_pieces(replay: CaseReplay, may_shrink: bool) -> tuple[CaseReplay, TrialData, str]:
    """The row and the data for a check on plain pieces, and a note about them."""
    small, trial_data = shrink(replay) if may_shrink else (replay, replay.trial_data)
    valid = replay.row.valid
    if (small.refutation(trial_data) is None) != valid:  # a repro must never contradict its row
        raise ExploreError(
            f"The call no longer shows that this rule is {str(valid).lower()}. A saved table "
            "holds a function's calls with the sizes that it read from the whole tensors, which "
            "may not suit the pieces. Explore the function again."
        )
    return small, trial_data, "" if trial_data is replay.trial_data else _SHRUNK
