"""Smaller shapes and simpler values on which a row still shows the same thing."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..capture.sample import Sample
from ..cluster.world import World, open_world
from ..placements.notation import Layouts
from ..samples import vary
from .evidence import Evidence
from .real_run import How, RealRun
from .truth.draw import Draw
from .truth.trials import NAIVE, SIMPLE, trial_named

_READABLE = 512  # elements; a true rule keeps its sample up to this size


class _Symptom(NamedTuple):
    """What a row shows on some data, which smaller data must show too."""

    failure: tuple[str, ...] = ()  # empty if all is well
    result: Layouts | None = None
    finite: bool = True  # plain code compares NaN and inf strictly, so a true rule avoids them


class _Shrinker:
    """Looks for other samples and data on which one row has the same symptom."""

    def __init__(self, evidence: Evidence, world: World) -> None:
        self.original, self.world = evidence, world

    def symptom(self, evidence: Evidence, draw: Draw) -> _Symptom:
        if evidence.fault or (evidence.row.verdict == "correct" and not evidence.row.valid):
            backward = bool(evidence.fault and evidence.fault.in_backward)
            real = RealRun(evidence.sample, self.world, backward)
            run = real.run(evidence.source, draw, How(backward, cold=True))
            fault = (run.fault.where, run.fault.kind) if run.fault else ()
            return _Symptom(
                () if run.dispatch == "ok" else (run.dispatch, *fault),
                run.result or evidence.finding.result,
            )
        failure = evidence.refutation(draw)
        if failure:
            return _Symptom((failure.kind,))
        return _Symptom(finite=all(np.isfinite(e.array).all() for e in draw.expected))

    def search(self, sample: Sample, wanted: _Symptom) -> tuple[Evidence, Draw] | None:
        evidence = self.original.for_sample(sample)
        simple = SIMPLE if evidence.fault or not evidence.row.valid else ()
        for trial in (*simple, trial_named(self.original.witness.trial), NAIVE):
            draw = evidence.truth.draw(trial.name, evidence.source)
            if draw and self.symptom(evidence, draw) == wanted:
                return evidence, draw
        return None

    def resized(self, sample: Sample, size: int) -> Iterator[Sample]:
        """The sample with every dim of this size made smaller. Shards stay even or uneven."""
        evidence = self.original
        shapes = [t.shape for t in sample.tensors] + [meta.shape for meta in sample.traits.outputs]
        ranks = 1  # the most that a dim of this size is cut into
        for layout, shape in zip((*evidence.source, *evidence.row.output), shapes, strict=False):
            for dim in (dim for dim, own in enumerate(shape) if own == size):
                pairs = zip(layout, evidence.mesh, strict=True)
                cuts = [n * int(p.factor) for p, n in pairs if p.is_shard and p.dim == dim]
                ranks = max(ranks, math.prod(cuts))
        for smaller in range(max(2, ranks), min(size, 3 * ranks + 4)):
            if (smaller % ranks == 0) == (size % ranks == 0):
                for made in vary.with_size(sample, size, smaller):
                    ndims = [[len(meta.shape) for meta in s.traits.outputs] for s in (made, sample)]
                    if ndims[0] == ndims[1] and made.traits.ops == sample.traits.ops:
                        yield made


def shrink(evidence: Evidence) -> tuple[Evidence, Draw]:
    """The same row for a smaller sample, and its data. What cannot be shrunk stays as it is."""
    best, sample = (evidence, evidence.draw), evidence.sample
    if evidence.finding.run.earlier is not None or sample.has_reference or sample.traits.compiles:
        return best
    with open_world(evidence.study.options.topology) as world:
        shrinker = _Shrinker(evidence, world)
        wanted = shrinker.symptom(*best)
        if evidence.fault or evidence.row.verdict in ("incorrect", "invalid"):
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
