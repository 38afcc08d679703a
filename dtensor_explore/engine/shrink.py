"""Smaller shapes and simpler values on which a row still shows the same thing."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..calls.sample import Sample
from ..placements.notation import Layouts
from ..ranks.world import World, open_world
from ..samples import vary
from ..truth.trial_data import TrialData
from ..truth.trials import NAIVE, SIMPLE, trial_named
from .case_replay import CaseReplay
from .real_run import RealRun, RunOptions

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
            real = RealRun(replay.sample, self.world, backward)
            run = real.run(replay.source, trial_data, RunOptions(backward, cold=True))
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
                for made in vary.with_size(sample, size, smaller):
                    ndims = [[len(meta.shape) for meta in s.traits.outputs] for s in (made, sample)]
                    if ndims[0] == ndims[1] and made.traits.ops == sample.traits.ops:
                        yield made


def shrink(replay: CaseReplay) -> tuple[CaseReplay, TrialData]:
    """The same row for a smaller sample, and its data. What cannot be shrunk stays as it is."""
    best, sample = (replay, replay.trial_data), replay.sample
    if (
        replay.source_result.run.earlier is not None
        or sample.has_reference
        or sample.traits.random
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
            best = next(filter(None, (shrinker.search(each, wanted) for each in candidates)), best)
    return best
