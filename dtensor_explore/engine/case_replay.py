"""Remaking the data behind one row."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ..calls import stand_ins
from ..calls.sample import Sample, capture
from ..compare.arrays import Comparison
from ..errors import ExploreError, Refused, describe
from ..placements.pieces import Array
from ..ranks.observer import ObservedRun
from ..ranks.world import open_world
from ..torchapi import registry, schemas
from ..torchapi.sandbox import loss_parallel, sandbox, under_loss_parallel
from ..truth.judge import GroundTruth, as_candidates
from ..truth.trial_data import SplitInputs, TrialData
from ..truth.trials import OWN_VALUES, SOLVER
from .real_run import ExpectedGroups, RealRun, RunOptions, expected_groups
from .records import OUTPUT, CaseData, Fault, Run
from .steps import CheckedStep, steps_of


class CaseReplay:
    """Remakes the data of one row from its seed, and runs them again. Get one from `replay_of`."""

    def __init__(self, case: CaseData, fault: Fault | None) -> None:
        """`fault` is that of the real run whose data to remake; None for the rule on plain pieces."""
        self.sample_info, self.source_result, self.row = (
            case.sample_info,
            case.source_result,
            case.row,
        )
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

    def local_function(self, rank: int) -> Any:
        output = self.row.output
        plan = self.truth.calls.plan(output[0]) if output else None
        return self.truth.calls.function(self.source, plan, rank)

    def bare_outputs(self, trial_data: TrialData) -> list[list[torch.Tensor] | Exception]:
        """What the op gives on each rank's pieces, without DTensor."""
        why = self.truth.unsafe(self.source)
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
        found = trial_data.compare(self.source, k, pieces, self.row.output[k])
        return found if found.differs else None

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
                outputs.append([held.local for held in report.results[OUTPUT] if held])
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
                earlier = capture(run.earlier, trial_data.tensors)
                source, split = (
                    run.earlier_source or self.source,
                    trial_data.split_inputs(self.source),
                )
                pieces = tuple(
                    own if was == now else (whole,) * len(own)  # it differs only by a replica
                    for own, whole, was, now in zip(
                        split.pieces, split.tensors, source, self.source, strict=True
                    )
                )
                data = TrialData.of(earlier, self.mesh, dataclasses.replace(split, pieces=pieces))
                run_options = run_options._replace(after=(RealRun(earlier, world), data, source))
            yield RealRun(self.sample, world, run_options.backward), run_options

    def observed(
        self, trial_data: TrialData, detailed: bool = False
    ) -> tuple[ExpectedGroups, ObservedRun]:
        with self.runner(trial_data) as (real, run_options):
            reference = real.reference(trial_data, run_options.backward)
            if isinstance(reference, Refused):
                raise ExploreError(f"{self.sample.name} no longer runs: {reference.why}")
            seen = real.observe(self.source, trial_data, run_options._replace(detailed=detailed))
            return expected_groups(reference), seen

    def run(self, trial_data: TrialData) -> Run:
        """How the real run ends here and now."""
        with self.runner(trial_data) as (real, run_options):
            return real.run(self.source, trial_data, run_options)

    def steps(self) -> tuple[Run, list[CheckedStep]]:
        split_inputs = self.source_result.run.split_inputs
        trial_data = self.trial_data_of(split_inputs) if split_inputs else self.trial_data
        with self.runner(trial_data) as (real, run_options):
            return steps_of(real, self.source, trial_data, run_options)


@contextmanager
def replay_of(case: CaseData) -> Iterator[CaseReplay]:
    """The row's data, inside a sandbox with the rules that were in use when it was made."""
    if not case.source_result.source:
        raise ExploreError(f"This row has no placements to show: {case.row.reason}.")
    enters_loss_parallel = case.sample_info.loss_parallel and not under_loss_parallel()
    context = loss_parallel if enters_loss_parallel else nullcontext
    functions = [call.known for call in case.sample_info.sample.program.calls]
    with sandbox(), registry.overridden(case.sample_info.overrides), context():
        stand_ins.provide(filter(schemas.is_overload, functions))
        yield CaseReplay(case, case.run_fault)
