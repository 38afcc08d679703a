"""One call on one mesh, with what ground truth and DTensor say of rules for it.

The search for clauses and guards reaches the engine through this file alone.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..calls.call import Call
from ..calls.sample import Sample
from ..engine.claims import Claims
from ..engine.options import Options
from ..engine.pipeline import explore_samples
from ..engine.records import CaseData
from ..engine.sample_requests import SampleRequest
from ..engine.sources import suits
from ..engine.worth import trivial_rules
from ..placements.notation import Layouts, Mesh, R, Topology, partial, shard, show, show_mesh
from ..placements.options import allows, is_rare, layouts_for
from ..torchapi import schemas
from ..truth.judge import GroundTruth, as_candidates, trials_for
from ..truth.judgement import Judgement, Refutation
from ..truth.proofs import Prover
from ..truth.trials import OWN_VALUES

_MOST_SOURCES = 200  # of each kind, in the search for a call's rules
_FIRST_TRIALS = 4  # these refute most false rules, so every call gets them
_MOST_KEPT = 500  # elements
_MOST_OUTPUTS = 8  # for each source


class Rule(NamedTuple):
    """The layouts of a call's inputs, and those of its outputs."""

    source: Layouts
    output: Layouts

    def __str__(self) -> str:
        return f"{show(self.source)} -> {show(self.output)}"

    @property
    def reduce_ops(self) -> set[str]:
        """Those of its partial inputs."""
        return {p.op for layout in self.source for p in layout if p.is_partial}


class Probe:
    """A call on a mesh. It remembers which rules ground truth has found true or false there."""

    def __init__(
        self, call: Call, sample: Sample, mesh: Mesh, seed: int = 0, share: slice = slice(None)
    ) -> None:
        """`share` picks from the later trials. Many calls that each take a few meet them all."""
        self.call, self.sample, self.mesh = call, sample, mesh
        self._seed, self._share = seed, share
        self.shapes = tuple(tuple(t.shape) for t in sample.tensors)
        self._searched: dict[Layouts, Judgement] = {}  # for every ordinary output
        self._kept: GroundTruth | None = None
        self._prover: Prover | None = None
        self._holds: dict[Rule, bool | None] = {}

    def __str__(self) -> str:
        mesh = "" if self.mesh == (2,) else f" on {show_mesh(self.mesh)} ranks"
        return f"({self.sample.given}){mesh}"

    def _truth(self) -> GroundTruth:
        if self._kept:
            return self._kept
        every = trials_for(self.sample)
        chosen = [*every[:_FIRST_TRIALS], *every[_FIRST_TRIALS:][self._share], OWN_VALUES]
        truth = GroundTruth(
            self._judged_sample(), self.mesh, self._seed, list(dict.fromkeys(chosen))
        )
        # The few calls that face every trial are judged again and again, so their data are kept.
        if len(chosen) > len(every) and sum(map(math.prod, self.shapes)) < _MOST_KEPT:
            self._kept = truth
        return truth

    def _judged_sample(self) -> Sample:
        return self.sample

    def holds(self, rule: Rule) -> bool | None:
        """Of a rule that has been judged; None if the trials could not decide."""
        return self._holds[rule]

    def judge(self, rules: Iterable[Rule]) -> None:
        """Put the rules to the trials, all at once."""
        new = [rule for rule in rules if rule not in self._holds]
        if self.sample.traits.untestable:  # no rule may be offered for a random result
            self._holds.update(dict.fromkeys(new, False))
            return
        candidates = as_candidates(rule for rule in new if rule.source not in self._searched)
        judged = self._truth().judge(candidates) if candidates else {}
        for rule in new:
            judgement = judged.get(rule.source) or self._searched[rule.source]
            if judgement.untested:
                self._holds[rule] = None
            elif judgement.refutation(rule.output):
                self._holds[rule] = False
            else:
                self._holds[rule] = judgement.holds(rule.output) or None
            if self._holds[rule] and self._kept and rule.reduce_ops:
                self._holds[rule] = not self._is_refuted_by_the_solver(rule)

    def _is_refuted_by_the_solver(self, rule: Rule) -> bool:
        self._prover = self._prover or Prover(self._truth())
        answers = (self._prover.decide(rule.source, *each) for each in enumerate(rule.output))
        return any(isinstance(answer, Refutation) for answer in answers)


Offer = tuple[Probe, Rule]  # a rule for one call


class DraftProbe(Probe):
    """A call of one aten op on a 1-D mesh, whose true rules can be searched for."""

    def _judged_sample(self) -> Sample:
        """For one aten call, ground truth fits arguments such as squeeze's dims to each rank.
        DTensor does not do that for a draft, so the call is judged as a function is."""
        return dataclasses.replace(self.sample, single=False, function=self.sample.program)

    def valid_rules(self, sources: Sequence[Layouts]) -> list[Rule]:
        """The true rules from these sources, but for those that a plainer one implies."""
        metas = self.sample.traits.outputs
        every = [layouts_for(len(meta.shape), meta.dtype, self.mesh) for meta in metas]
        new = {source: every for source in sources if source not in self._searched}
        if new:
            self._searched.update(self._truth().judge(new))
        found = []
        for source in sources:
            judgement = self._searched[source]
            # An output that is replicated may be a partial too, if it is all zero.
            plainest = [[(R,)] if (R,) in kept else kept for kept in judgement.standing]
            if schemas.returns_list(self.sample.op):  # a strategy gives them all one placement
                outputs = [(layout,) * len(metas) for layout in plainest[0]]
            else:
                outputs = list(itertools.islice(itertools.product(*plainest), _MOST_OUTPUTS))
            found += [Rule(source, output) for output in outputs]
        self.judge(found)
        return [rule for rule in found if self.holds(rule)]

    def sharded_sources(self) -> list[Layouts]:
        """The sources of shards and replicas that could have a rule: dims that are
        cut together must be multiples of each other, or where those are too many, equal."""
        ranks = self.mesh[0]
        sizes = sorted({n for shape in self.shapes for n in shape if n >= ranks})
        found: dict[Layouts, None] = {}
        for size in sizes:
            for fits in (lambda n, size=size: n % size == 0, size.__eq__):
                choices = [
                    [*((shard(d),) for d, n in enumerate(shape) if fits(n)), (R,)]
                    for shape in self.shapes
                ]
                if math.prod(map(len, choices)) <= _MOST_SOURCES:
                    break
            found |= dict.fromkeys(itertools.islice(itertools.product(*choices), _MOST_SOURCES))
        return [source for source in found if set(source) != {(R,)}]

    def partial_sources(self, reduce_ops: Iterable[str]) -> list[Layouts]:
        """The sources in which some data are partials of one kind."""
        found: list[Layouts] = []
        for placement in map(partial, reduce_ops):
            choices = [
                [(R,), (placement,)] if role == "data" and allows(t.dtype, placement) else [(R,)]
                for t, role in zip(self.sample.tensors, self.sample.traits.roles, strict=True)
            ]
            found += itertools.islice(itertools.product(*choices), 1, _MOST_SOURCES // 4)
        return found

    def trivial_rules(self, rules: Sequence[Rule]) -> set[Rule]:
        """Those that hold only as the op has nothing to do on this call."""
        return set(
            itertools.starmap(Rule, trivial_rules(self.sample, self.mesh, self._seed, rules))
        )

    def claimed_rules(self, sources: Sequence[Layouts]) -> list[Rule]:
        """The true rules that DTensor claims now, from these sources and any that it names."""
        claims = Claims(self.sample, Topology(self.mesh))
        if claims.path == "none":
            return []
        offered: dict[Rule, None] = {}
        for source in sources:
            if all(rule.source != source for rule in offered):  # one answer may serve for many
                offered |= {
                    Rule(*claims.as_rule(each, source)): None for each in claims.offers(source)
                }
        rules = [
            rule
            for rule in offered
            if set(rule.source) != {(R,)} and suits(rule, self.sample, self.mesh)
        ]
        for rule in filter(uses_rare_placement, rules):
            self._searched.pop(rule.source, None)  # the search did not try these outputs
        self.judge(rules)
        return [rule for rule in rules if self.holds(rule)]


def uses_rare_placement(rule: Rule) -> bool:
    return any(is_rare(p) for layout in (*rule.source, *rule.output) for p in layout)


def run_in_dtensor(samples: Sequence[Sample], most_sources: int) -> list[CaseData]:
    """The samples' rows on a mesh of two ranks, with the real run."""
    requests = [SampleRequest(i, sample) for i, sample in enumerate(samples)]
    options = Options(max_sources=most_sources)
    return explore_samples(samples[0].name, requests, len(requests), options, 400).cases
