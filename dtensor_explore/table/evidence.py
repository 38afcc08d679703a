"""Remaking the data behind one row."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..errors import ExploreError, describe
from ..internals.dispatch import Report
from ..internals.world import open_world
from ..placements.pieces import Array
from ..samples.sample import capture
from ..truth.compare import Failure, compare, tolerance
from ..truth.draw import Draw, Witness
from ..truth.judge import Truth
from ..truth.trials import OWN_VALUES
from .real_run import OUTPUT, Outcome, RealRun
from .records import Finding, Study
from .verdicts import Row


class Evidence:
    """Use it inside a sandbox."""

    def __init__(self, study: Study, finding: Finding, row: Row) -> None:
        self.study, self.finding, self.row = study, finding, row
        self.sample, self.mesh, self.source = study.sample, study.mesh, finding.source
        self.run_at_fault = is_run_at_fault(finding, row)

    @functools.cached_property
    def truth(self) -> Truth:
        return Truth(self.sample, self.mesh, self.study.options.seed)

    def trial(self, name: str) -> Draw:
        if why := self.sample.traits.untestable:
            raise ExploreError(f"This row has no data to show: {why}.")
        if (draw := self.truth.draw(name, self.source)) is None:
            refusal = self.truth.drawer.domain.last_refusal
            raise ExploreError(f"The op rejects the data of the trial {name!r}: {refusal}")
        return draw

    @functools.cached_property
    def witness(self) -> Witness:
        if self.run_at_fault and self.finding.witness is not None:
            return self.finding.witness
        return self.trial(self.row.refuted_by or OWN_VALUES.name).witness(self.source)

    @functools.cached_property
    def draw(self) -> Draw:
        return self.draw_of(self.witness)

    def draw_of(self, witness: Witness) -> Draw:
        try:
            return Draw.of(self.sample, witness)
        except ExploreError:
            raise
        except Exception as error:
            raise ExploreError(f"{self.sample.name} no longer runs: {describe(error)}") from error

    def local_function(self, rank: int) -> Any:
        output = self.row.output
        plan = self.truth.calls.plan(output[0]) if len(output) == 1 else None
        return self.truth.calls.function(self.source, plan, rank)

    def bare_outputs(self, draw: Draw) -> list[list[torch.Tensor] | Exception]:
        """What the op gives on each rank's pieces, without DTensor."""
        if why := self.truth.unsafe(self.source):
            raise ExploreError(f"This row has no local results: {why}.")
        outputs: list[list[torch.Tensor] | Exception] = []
        for rank, pieces in enumerate(draw.by_rank(self.source)):
            try:
                outputs.append(self.sample.run(pieces, self.local_function(rank)))
            except Exception as error:
                outputs.append(error)
        return outputs

    def output_failure(self, draw: Draw, pieces: Sequence[Array], k: int) -> Failure | None:
        relative = tolerance(self.sample.traits.eps)
        return compare(pieces, self.row.output[k], self.mesh, draw.expected[k], relative)

    def refutation(self, draw: Draw) -> Failure | None:
        """How the row's rule fails on this data, if it does."""
        return self.truth.refute(draw, self.source, self.row.output)

    @functools.cached_property
    def local_outputs(self) -> list[list[torch.Tensor] | Exception]:
        if not (self.run_at_fault and self.finding.dispatch == "wrong"):
            return self.bare_outputs(self.draw)
        return [
            [held.local for held in report.groups[OUTPUT] if held]
            if OUTPUT in report.groups
            else RuntimeError(report.error or f"waits forever in {report.stranded}")
            for report in self.real_run(self.draw)[1]
        ]

    @contextmanager
    def _runner(self, draw: Draw) -> Iterator[tuple[RealRun, dict[str, Any]]]:
        """A real run, and the options that repeat the row's."""
        with open_world(self.mesh) as world:
            how: dict[str, Any] = {"backward": bool(self.finding.gradients)}
            if self.finding.earlier is not None:
                earlier = capture(self.finding.earlier, draw.tensors)
                how["after"] = (
                    RealRun(earlier, world),
                    Draw.of(earlier, draw.witness(self.source)),
                )
            yield RealRun(self.sample, world, how["backward"]), how

    def real_run(self, draw: Draw, detailed: bool = False) -> tuple[RealRun, list[Report]]:
        with self._runner(draw) as (real, how):
            return real, real.reports(self.source, draw, detailed=detailed, **how)[0]

    def outcome(self, draw: Draw) -> Outcome:
        """How the real run ends here and now."""
        with self._runner(draw) as (real, how):
            return real.outcome(self.source, draw, **how)


def is_run_at_fault(finding: Finding, row: Row) -> bool:
    """Whether the row is `incorrect` through what DTensor's run does."""
    return row.verdict == "incorrect" and row.output == finding.result and bool(finding.fault)
