"""Remaking the data behind one row."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ..capture import stand_ins
from ..capture.sample import Sample, capture
from ..cluster.rank_log import Observed
from ..cluster.world import open_world
from ..compare.arrays import Comparison
from ..errors import ExploreError, Refused, describe
from ..placements.pieces import Array
from ..torchapi import registry, schemas
from ..torchapi.sandbox import sandbox
from ..torchapi.settings import loss_parallel, under_loss_parallel
from .locate import steps_of
from .real_run import ExpectedGroups, How, RealRun, expected_groups
from .records import CaseData
from .run import OUTPUT, Fault, Run
from .steps import Checked
from .truth.draw import Draw, Witness
from .truth.judge import Truth, as_candidates
from .truth.trials import OWN_VALUES


class Evidence:
    """Remakes the data of one row from its seed, and runs them again. Get one from `evidence_for`."""

    def __init__(self, case: CaseData, fault: Fault | None) -> None:
        """`fault` is that of the real run whose data to remake; None for the rule on plain pieces."""
        self.study, self.finding, self.row = case.study, case.finding, case.row
        self.sample, self.mesh = case.study.sample, case.study.mesh
        self.source, self.fault = case.finding.source, fault

    def for_sample(self, sample: Sample) -> "Evidence":
        """The same row, for another call."""
        study = dataclasses.replace(self.study, sample=sample)
        return Evidence(CaseData(study, self.finding, self.row), self.fault)

    @functools.cached_property
    def truth(self) -> Truth:
        return Truth(self.sample, self.mesh, self.study.options.seed)

    def trial(self, name: str) -> Draw:
        if self.sample.traits.untestable:
            raise ExploreError(f"This row has no data to show: {self.sample.traits.untestable}.")
        draw = self.truth.draw(name, self.source)
        if isinstance(draw, Refused):
            raise ExploreError(f"The op rejects the data of the trial {name!r}: {draw.why}")
        return draw

    @functools.cached_property
    def witness(self) -> Witness:
        if self.fault and self.finding.run.witness is not None:
            return self.finding.run.witness
        draw = self.trial(self.row.refuted_by or OWN_VALUES.name)
        if self.row.refuted_by and not self.fault and self.refutation(draw) is None:
            # The row was saved by a release whose trials made other pieces.
            judged = self.truth.judge(as_candidates([(self.source, self.row.output)]))
            refutation = judged[self.source].refutation(self.row.output)
            draw = self.trial(refutation.trial) if refutation else draw
        return draw.witness(self.source)

    @functools.cached_property
    def draw(self) -> Draw:
        return self.draw_of(self.witness)

    def draw_of(self, witness: Witness) -> Draw:
        try:
            return Draw.of(self.sample, self.mesh, witness)
        except ExploreError:
            raise
        except Exception as error:
            raise ExploreError(f"{self.sample.name} no longer runs: {describe(error)}") from error

    def local_function(self, rank: int) -> Any:
        output = self.row.output
        plan = self.truth.calls.plan(output[0]) if output else None
        return self.truth.calls.function(self.source, plan, rank)

    def bare_outputs(self, draw: Draw) -> list[list[torch.Tensor] | Exception]:
        """What the op gives on each rank's pieces, without DTensor."""
        why = self.truth.unsafe(self.source)
        if why:
            raise ExploreError(f"This row has no local results: {why}.")
        outputs: list[list[torch.Tensor] | Exception] = []
        for rank, pieces in enumerate(draw.by_rank(self.source)):
            try:
                outputs.append(self.sample.run(pieces, self.local_function(rank)))
            except Exception as error:
                outputs.append(error)
        return outputs

    def output_failure(self, draw: Draw, pieces: Sequence[Array], k: int) -> Comparison | None:
        """How these pieces of output `k` fail to have the row's layout, if they do."""
        found = draw.compare(self.source, k, pieces, self.row.output[k])
        return found if found.differs else None

    def refutation(self, draw: Draw) -> Comparison | None:
        """How the row's rule fails on this data, if it does."""
        return self.truth.refute(draw, self.source, self.row.output)

    @functools.cached_property
    def local_outputs(self) -> list[list[torch.Tensor] | Exception]:
        if not (self.fault and self.finding.dispatch == "wrong"):
            return self.bare_outputs(self.draw)
        outputs: list[list[torch.Tensor] | Exception] = []
        for report in self.observed(self.draw)[1].reports:
            if OUTPUT in report.groups:
                outputs.append([held.local for held in report.groups[OUTPUT] if held])
            else:
                outputs.append(RuntimeError(report.error or f"waits forever in {report.stranded}"))
        return outputs

    @contextmanager
    def runner(self, draw: Draw) -> Iterator[tuple[RealRun, How]]:
        """A real run, and the options that repeat the row's."""
        run = self.finding.run
        with open_world(self.study.options.topology) as world:
            how = How(backward=bool(run.differentiated))
            if run.earlier is not None:
                earlier = capture(run.earlier, draw.tensors)
                data = Draw.of(earlier, self.mesh, draw.witness(self.source))
                how = how._replace(after=(RealRun(earlier, world), data))
            yield RealRun(self.sample, world, how.backward), how

    def observed(self, draw: Draw, detailed: bool = False) -> tuple[ExpectedGroups, Observed]:
        with self.runner(draw) as (real, how):
            reference = real.reference(draw, how.backward)
            if isinstance(reference, Refused):
                raise ExploreError(f"{self.sample.name} no longer runs: {reference.why}")
            seen = real.observe(self.source, draw, how._replace(detailed=detailed))
            return expected_groups(reference), seen

    def run(self, draw: Draw) -> Run:
        """How the real run ends here and now."""
        with self.runner(draw) as (real, how):
            return real.run(self.source, draw, how)

    def steps(self) -> tuple[Run, list[Checked]]:
        witness = self.finding.run.witness
        draw = self.draw_of(witness) if witness else self.draw
        with self.runner(draw) as (real, how):
            return steps_of(real, self.source, draw, how)


@contextmanager
def evidence_for(case: CaseData) -> Iterator[Evidence]:
    """The row's data, inside a sandbox with the rules that were in use when it was made."""
    if not case.finding.source:
        raise ExploreError(f"This row has no placements to show: {case.row.reason}.")
    enters_loss_parallel = case.study.loss_parallel and not under_loss_parallel()
    context = loss_parallel if enters_loss_parallel else nullcontext
    functions = [call.known for call in case.study.sample.program.calls]
    with sandbox(), registry.overridden(case.study.overrides), context():
        stand_ins.provide(filter(schemas.is_overload, functions))
        yield Evidence(case, case.run_fault)
