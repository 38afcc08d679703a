"""One call with its ground truth on a 1-D mesh, for a draft to face."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ..capture.sample import Sample
from ..ops import sources
from ..ops.truth.judge import Truth, trials_for
from ..ops.truth.judgement import Judgement
from ..ops.truth.trials import OWN_VALUES
from ..placements.notation import Placement, R, partial
from ..placements.options import allows, layouts_for, simpler
from ..torchapi import schemas

Source = tuple[Placement, ...]
Rule = tuple[Source, tuple[Placement, ...]]  # an op that returns a list has one output for all
_MOST_SOURCES = 400
_FIRST_TRIALS = 4  # these refute most false rules, so every call gets them
_PARTIALS = [partial(op) for op in ("sum", "avg", "min", "max")]


class Probe:
    def __init__(self, sample: Sample, world: int, share: slice = slice(None)) -> None:
        """`share` picks from the later trials. Many calls that each take a few meet them all."""
        self.sample, self.world = sample, world
        self.ndim = max(t.ndim for t in sample.tensors)
        metas = sample.traits.outputs
        self._copies = len(metas) if schemas.returns_list(sample.op) else 1
        self.shapes = [t.shape for t in sample.tensors] + [m.shape for m in metas[:: self._copies]]
        every = trials_for(sample)
        picked = [*every[:_FIRST_TRIALS], *every[_FIRST_TRIALS:][share], OWN_VALUES]
        self._truth = Truth(sample, (world,), 0, list(dict.fromkeys(picked)))
        self._outputs = [
            layouts_for(
                len(m.shape), m.dtype, (world,), [p for p in _PARTIALS if allows(m.dtype, p)]
            )
            for m in metas
        ]
        self._judged: dict[Source, Judgement] = {}

    def judge(self, wanted: Iterable[Source]) -> None:
        new: dict[Any, Any] = {
            tuple((p,) for p in source): self._outputs
            for source in wanted
            if source not in self._judged
        }
        for source, judgement in self._truth.judge(new).items() if new else ():
            self._judged[tuple(layout[0] for layout in source)] = Judgement(
                judgement.standing, (), (), judgement.untested
            )

    def valid_rules(self, shards_only: bool = False) -> list[Rule]:
        """All that a strategy should offer for this call."""
        mesh, sample = (self.world,), self.sample
        choices = [layouts_for(t.ndim, t.dtype, mesh) for t in sample.tensors]
        if shards_only:
            choices = [[x for x in layouts if not x[0].is_partial] for layouts in choices]
        chosen = sources.select(choices, sample, mesh, _MOST_SOURCES, lambda _: ())
        wanted = [
            source
            for source in (tuple(x[0] for x in each) for each in chosen)
            if self.is_offered(source)
        ]
        self.judge(wanted)
        found: list[Rule] = []
        for source in wanted:
            standing: Sequence[Sequence[Any]] = self._judged[source].standing
            if self._copies > 1:
                standing = [[x for x in standing[0] if all(x in kept for kept in standing)]]
            best = [[x[0] for x in kept if not set(simpler(x)) & set(kept)] for kept in standing]
            if not self._judged[source].untested:
                found += [
                    (source, output) for output in itertools.islice(itertools.product(*best), 8)
                ]
        return found

    def is_offered(self, source: Sequence[Placement]) -> bool:
        """False if DTensor would never use a rule with these inputs, or it says nothing."""
        return set(source) != {R} and all(
            t.shape[p.dim] >= self.world if p.is_shard else allows(t.dtype, p)
            for p, t in zip(source, self.sample.tensors, strict=True)
        )

    def is_well_formed(self, placements: Sequence[Any]) -> bool:
        return all(
            isinstance(p, Placement) and (not p.is_shard or 0 <= p.dim < len(shape))
            for p, shape in zip(placements, self.shapes, strict=True)
        )

    def holds(self, rule: Rule) -> bool:
        judged = self._judged[rule[0]]
        return not judged.untested and judged.holds(tuple((p,) for p in rule[1] * self._copies))
