"""Smaller shapes and simpler values on which a row still shows the same thing."""

import dataclasses
import math
from collections.abc import Hashable, Iterator

import numpy as np

from ..errors import describe
from ..internals.world import World, open_world
from ..samples.sample import Sample
from ..table.evidence import Evidence
from ..table.real_run import RealRun
from ..truth.draw import Draw, norm_inputs
from ..truth.trials import NAIVE, simple_trials, trial_named

_READABLE = 512  # elements; a true rule keeps its sample up to this size


class _Shrinker:
    def __init__(self, evidence: Evidence, world: World, notes: list[str]) -> None:
        self.original, self.world, self.notes = evidence, world, notes

    def symptom(self, evidence: Evidence, draw: Draw) -> Hashable:
        if evidence.run_at_fault or (evidence.row.verdict == "correct" and not evidence.row.valid):
            backward = evidence.finding.fault.startswith(("gradient", "backward"))
            real = RealRun(evidence.sample, self.world, backward)
            outcome = real.outcome(evidence.source, draw, backward, cold=True)
            result = outcome.result or evidence.finding.result
            return outcome.dispatch, outcome.fault, result
        failure = evidence.refutation(draw)
        # Plain code compares NaN and inf strictly, so a true rule is best shown without them.
        return failure.kind if failure else all(np.isfinite(e.array).all() for e in draw.expected)

    def search(self, sample: Sample, wanted: Hashable) -> tuple[Evidence, Draw] | None:
        study = dataclasses.replace(self.original.study, sample=sample)
        evidence = Evidence(study, self.original.finding, self.original.row)
        for trial in (*simple_trials(), trial_named(self.original.witness.trial), NAIVE):
            draw = evidence.truth.drawer.draw(trial, norm_inputs(evidence.source))
            telling = draw and (
                not evidence.row.valid or "integers" not in trial.name or evidence.run_at_fault
            )
            if draw and telling and self.symptom(evidence, draw) == wanted:
                return evidence, draw
        return None

    def resized(self, sample: Sample, size: int) -> Iterator[Sample]:
        """The sample with every dim of this size made smaller. Shards stay even or uneven."""
        evidence = self.original
        shapes = [t.shape for t in sample.tensors] + [meta.shape for meta in sample.traits.outputs]
        ranks = max(
            math.prod(
                n * int(p.factor)
                for p, n in zip(layout, evidence.mesh, strict=True)
                if p.is_shard and p.dim == d
            )
            for layout, shape in zip((*evidence.source, *evidence.row.output), shapes, strict=False)
            for d in [*(d for d, n in enumerate(shape) if n == size), -1]
        )
        for smaller in range(max(2, ranks), min(size, 3 * ranks + 4)):
            if (smaller % ranks == 0) != (size % ranks == 0):
                continue
            cut = [
                t[tuple(slice(smaller if n == size else None) for n in t.shape)]
                for t in sample.tensors
            ]
            cut = [
                (new % smaller if role == "index" else new).contiguous()
                if old.is_contiguous()
                else new
                for new, old, role in zip(cut, sample.tensors, sample.traits.roles, strict=True)
            ]
            try:
                made = sample.with_tensors(cut)
            except Exception as error:
                self.notes[:] = [f"The op rejects some smaller shapes: {describe(error, 100)}"]
                continue
            ndims = [[len(meta.shape) for meta in s.traits.outputs] for s in (made, sample)]
            if not made.traits.untestable and ndims[0] == ndims[1]:
                yield made


def shrink(evidence: Evidence, notes: list[str]) -> tuple[Evidence, Draw]:
    """The same row for a smaller sample, and its data. What cannot be shrunk stays as it is,
    and `notes` says why."""
    best, sample = (evidence, evidence.draw), evidence.sample
    if evidence.finding.earlier is not None:
        return best
    with open_world(evidence.mesh) as world:
        shrinker = _Shrinker(evidence, world, notes)
        wanted = shrinker.symptom(*best)
        if evidence.row.verdict in ("incorrect", "invalid"):
            if wanted in (True, False) or (isinstance(wanted, tuple) and wanted[0] == "ok"):
                return best  # this torch no longer shows the fault
        elif wanted is not False and sum(t.numel() for t in sample.tensors) <= _READABLE:
            return best
        wanted = wanted or True
        best = shrinker.search(sample, wanted) or best
        if not sample.traits.resizable:
            return best
        for size in sorted({n for t in sample.tensors for n in t.shape}):
            candidates = shrinker.resized(best[0].sample, size)
            best = next(filter(None, (shrinker.search(each, wanted) for each in candidates)), best)
    return best
