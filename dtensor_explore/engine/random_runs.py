"""The real run of a random op, whose values cannot be compared with the unsplit call's.

Ranks that are seeded alike must still not raise, must agree on replicas, and must differ on shards.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import torch

from ..calls.copies import same_values
from ..calls.sample import Sample
from ..compare.pieces import LocalPiece, compare_replicas_held, compare_shapes
from ..errors import Refused, attempt
from ..placements.notation import Layouts, R
from ..placements.pieces import split, to_array
from ..ranks.world import World
from ..torchapi import registry
from ..torchapi.trees import leaves
from ..truth.judge import GroundTruth
from ..truth.trial_data import SplitInputs, TrialData
from ..truth.trials import OWN_VALUES
from .real_run import RealRun, RunOptions
from .records import OUTPUT, SAME_DRAWS, Fault, SourceResult, pattern_of

_SEEDS = 12  # under each of which shards must repeat each other; chance does that once in 10**7


def can_run_randomly(sample: Sample) -> bool:
    """Whether it is one random op that draws from the CPU's default generator."""
    if not (sample.traits.random and sample.single):
        return False
    has_its_own = any(isinstance(each, torch.Generator) for each in leaves(sample.aten_arguments()))
    return not has_its_own and all(tensor.is_cpu and tensor.numel() for tensor in sample.tensors)


class RandomRunner:
    """Runs the sources of one call of a random aten op."""

    def __init__(self, sample: Sample, world: World) -> None:
        self._real, self._mesh = RealRun(sample, world), world.mesh
        self._truth = GroundTruth(sample, world.mesh, 0, [OWN_VALUES])

    @functools.cached_property
    def _constant(self) -> GroundTruth | None:
        """On inputs of one value each, whose shards differ only in the numbers that they draw."""
        sample = self._truth.sample
        plain = [torch.full_like(t, t.flatten()[0].item()) for t in sample.tensors]
        constant = attempt(sample.with_tensors, plain)
        return GroundTruth(constant, self._mesh, 0, [OWN_VALUES]) if constant else None

    def with_run(self, source_result: SourceResult) -> SourceResult:
        source, claim = source_result.source, source_result.claim
        trial_data = self._truth.trial_data(OWN_VALUES.name, source)
        if isinstance(trial_data, Refused):
            return source_result
        seen = self._real.observe(source, trial_data, RunOptions())
        run = self._real.as_observed(seen.reports)
        if seen.unfinished:
            run = self._real.unfinished(run, seen, source, trial_data, RunOptions())
            return dataclasses.replace(source_result, run=run)
        outputs: list[Sequence[LocalPiece]] = list(
            zip(*(filter(None, report.results[OUTPUT]) for report in seen.reports), strict=True)
        )
        kind, why = self._fault_in(outputs, trial_data)
        has_shards = any(p.is_shard for layout in run.result or () for p in layout)
        if has_shards and not kind and registry.offsets_the_generator(self._real.sample.op):
            why = "it runs, but only on GPUs does DTensor give each shard its own random numbers"
            run = dataclasses.replace(run, dispatch="skipped", reason=why)
        elif has_shards and not kind and self._shards_draw_alike(source):
            kind = SAME_DRAWS
            why = "all shards draw the same random numbers, as DTensor does not know that the op draws any"
        if kind:
            op, pattern = self._real.sample.name, pattern_of(source, run.result or ())
            fault = Fault(kind, OUTPUT, claim.site, op=op, home=claim.home, pattern=pattern)
            run = dataclasses.replace(
                run, dispatch="wrong", reason=f"in the real run, {why}", fault=fault
            )
            run = dataclasses.replace(run, split_inputs=self._data_for(kind, source))
        return dataclasses.replace(source_result, run=run)

    def _data_for(self, kind: str, source: Layouts) -> SplitInputs | None:
        truth = self._constant if kind == SAME_DRAWS and self._constant else self._truth
        trial_data = truth.trial_data(OWN_VALUES.name, source)
        return trial_data.split_inputs(source) if trial_data else None

    def _fault_in(
        self, outputs: Sequence[Sequence[LocalPiece]], trial_data: TrialData
    ) -> tuple[str, str]:
        """The kind of the first fault and its words; empty if there is none."""
        for k, (ranks, whole) in enumerate(zip(outputs, trial_data.outputs, strict=True)):
            shapes = tuple(tuple(held.local.shape) for held in ranks)
            found = compare_shapes(shapes, tuple(whole.shape), ranks[0].layout, self._mesh)
            found = found if found.differs else compare_replicas_held(ranks, self._mesh)
            if found.differs:
                return found.kind, f"output {k} is wrong: {found.text}"
        return "", ""

    def _shards_draw_alike(self, source: Layouts) -> bool:
        """Whether the ranks get one result under each seed, where the unsplit call's shards never do."""
        trial_data = self._constant and self._constant.trial_data(OWN_VALUES.name, source)
        if not trial_data or any(p.is_partial for layout in source for p in layout):
            return False
        for seed in range(_SEEDS):
            torch.default_generator.manual_seed(seed)
            reports = self._real.observe(source, trial_data, RunOptions()).reports
            first, last = (
                report.results.get(OUTPUT, [None])[0] for report in (reports[0], reports[-1])
            )
            if first is None or last is None or not same_values(first.local, last.local):
                return False
            whole = to_array(trial_data.sample.run(trial_data.tensors)[0])
            shards = split(whole, tuple(p if p.is_shard else R for p in first.layout), self._mesh)
            if np.array_equal(shards[0], shards[-1]):
                return False
        return True
