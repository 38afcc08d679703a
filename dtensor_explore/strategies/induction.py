"""From rules that hold on some calls to a few clauses that hold on all of them.

A clause gives each tensor a phrase, such as `Shard(d)`, and has guards, such as `d != dim`. A
point is a call and a value of `d`.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..placements.notation import R
from ..placements.options import is_rare
from .cover import Test, best_tests, mask_of
from .probe import Probe, Rule
from .terms import Term
from .vocabulary import Guard, Phrase, Vocabulary, constant

_UNDEFINED = object()


@dataclass(frozen=True)
class Clause:
    inputs: tuple[Phrase, ...]
    outputs: tuple[Phrase, ...]
    guards: tuple[Guard, ...] = ()

    @functools.cached_property
    def loops(self) -> bool:
        return any("d" in phrase.term.names for phrase in (*self.inputs, *self.outputs))


class Learner:
    def __init__(self, vocabulary: Vocabulary, probes: Sequence[Probe]) -> None:
        self._vocabulary, self.probes = vocabulary, probes
        scopes = [vocabulary.scope(probe.sample, probe.world) for probe in probes]
        # A clause without a loop has one point for each call, whose d is None.
        self._points = [
            (probe, {**scope, "d": d})
            for probe, scope in zip(probes, scopes, strict=True)
            for d in (None, *range(probe.ndim))
        ]
        self._values = functools.cache(self._evaluate)
        self._rules = functools.cache(self._rules_of)
        self._test = functools.cache(self._test_of)

    def _evaluate(self, term: Term) -> list[Any]:
        values = []
        for _, scope in self._points:
            try:
                values.append(term.value(scope))
            except (TypeError, IndexError, ValueError):  # as the draft's code would raise there
                values.append(_UNDEFINED)
        return values

    def _test_of(self, guard: Guard) -> Test:
        values = self._values(guard.test)
        broken = mask_of(value is _UNDEFINED for value in values)
        return Test(guard, guard.cost, mask_of(values) & ~broken, broken)

    def _rules_of(self, clause: Clause) -> list[tuple[int, Probe, Rule | None]]:
        """The rule that a clause gives at each point, guards aside; None if it is malformed."""
        columns = [self._values(phrase.term) for phrase in (*clause.inputs, *clause.outputs)]
        count = len(clause.inputs)
        found: list[tuple[int, Probe, Rule | None]] = []
        for n, ((probe, scope), *placements) in enumerate(zip(self._points, *columns, strict=True)):
            if (scope["d"] is not None) != clause.loops:
                continue
            if not probe.is_well_formed(placements):
                found.append((n, probe, None))
            elif probe.is_offered(placements[:count]) or set(placements[:count]) == {R}:
                found.append((n, probe, (tuple(placements[:count]), tuple(placements[count:]))))
        return found

    def _judge(self, rules: Iterator[tuple[int, Probe, Rule | None]]) -> None:
        wanted: dict[Probe, dict[Any, None]] = {probe: {} for probe in self.probes}
        for _, probe, rule in rules:
            if rule:
                wanted[probe][rule[0]] = None
        for probe, found in wanted.items():
            probe.judge(found)

    def _outcomes(self, clause: Clause) -> tuple[dict[int, tuple[Probe, Rule]], int]:
        """The points where the unguarded clause holds, and the mask of those where it fails."""
        good, bad = {}, 0
        for n, probe, rule in self._rules(clause):
            if rule and probe.holds(rule):
                good[n] = (probe, rule)
            else:
                bad |= 1 << n
        return good, bad

    def _open_points(self, clause: Clause) -> tuple[int, int]:
        """The points that pass the clause's guards, and those where a guard raises on the way."""
        passing = mask_of((scope["d"] is not None) == clause.loops for _, scope in self._points)
        raising = 0
        for test in map(self._test, clause.guards):
            raising |= passing & test.broken
            passing &= test.true
        return passing, raising

    def _offered(self, clause: Clause) -> list[tuple[int, Probe, Rule | None]]:
        passing = self._open_points(clause)[0]
        return [each for each in self._rules(clause) if passing >> each[0] & 1]

    def failures(self, clauses: Sequence[Clause]) -> dict[Clause, list[Probe]]:
        """The clauses that are false or raise somewhere, each with the calls where they do."""
        self._judge(itertools.chain(*map(self._offered, clauses)))
        found = {}
        for clause in clauses:
            raising = self._open_points(clause)[1]
            probes = [
                probe
                for _, probe, rule in self._offered(clause)
                if not (rule and probe.holds(rule))
            ]
            probes += [probe for n, (probe, _) in enumerate(self._points) if raising >> n & 1]
            if probes:
                found[clause] = list(dict.fromkeys(probes))
        return found

    def offers(self, clause: Clause) -> set[tuple[Probe, Rule]]:
        return {(probe, rule) for _, probe, rule in self._offered(clause) if rule}

    def _candidates(self, probe: Probe, rule: Rule) -> Iterator[tuple[Clause, int, float]]:
        """Unguarded clauses that give this rule on this call, at which point, and how odd they are."""
        tensors = [*self._vocabulary.tensors, *[None] * len(rule[1])]
        phrases = [
            ([] if p.is_shard else [constant(p)]) + self._vocabulary.shards(tensor)
            for tensor, p in zip(tensors, (*rule[0], *rule[1]), strict=True)
        ]
        for n, (at, scope) in enumerate(self._points):
            if at is not probe:
                continue
            options = [
                [
                    (phrase, place)
                    for place, phrase in enumerate(own)
                    if (scope["d"] is not None or "d" not in phrase.term.names)
                    and self._values(phrase.term)[n] == p
                ][: 4 if len(tensors) < 5 else 2]
                for own, p in zip(phrases, (*rule[0], *rule[1]), strict=True)
            ]
            for picked in itertools.islice(itertools.product(*options), 128):
                chosen, count = [phrase for phrase, _ in picked], len(rule[0])
                clause = Clause(tuple(chosen[:count]), tuple(chosen[count:]))
                if clause.loops == (scope["d"] is not None):
                    yield clause, n, sum(math.log1p(place) for _, place in picked) / 4

    def learn(self, seeds: Sequence[tuple[Probe, Rule]]) -> list[Clause]:
        guards = sorted(self._vocabulary.guards(), key=lambda guard: guard.cost)
        # Guards that part the points alike are as good as the cheapest of them.
        tests = list({(t.true, t.broken): t for t in map(self._test, reversed(guards))}.values())
        tests.sort(key=lambda test: test.cost)
        outcomes = functools.cache(self._outcomes)
        covered: set[tuple[Probe, Rule]] = set()
        clauses = []
        for seed in seeds:
            if seed in covered or any(map(is_rare, (*seed[1][0], *seed[1][1]))):
                continue
            candidates = list(self._candidates(*seed))
            self._judge(itertools.chain(*(self._rules(clause) for clause, _, _ in candidates)))
            best: tuple[float, Clause] | None = None
            for clause, point, oddness in candidates:
                good, bad = outcomes(clause)
                fresh = {
                    found: n
                    for n, found in good.items()
                    if found not in covered and set(found[1][0]) != {R}
                }
                if clause.loops and len({probe for probe, _ in fresh}) == len(fresh):
                    oddness += 2  # a loop that never gives two rules reads badly
                if best is not None and len(fresh) - oddness <= best[0]:
                    continue
                usable = [
                    t
                    for t in tests
                    if t.true >> point & 1 and (clause.loops or "d" not in t.label.test.names)
                ]
                gain = sum(1 << n for n in fresh.values())
                guarded = best_tests(usable, self._open_points(clause)[0], gain, bad)
                if guarded and (best is None or guarded[0] - oddness > best[0]):
                    chosen = tuple(test.label for test in guarded[1])
                    best = (guarded[0] - oddness, Clause(clause.inputs, clause.outputs, chosen))
            if best:
                clauses.append(best[1])
                covered |= self.offers(best[1])
        for clause in list(clauses):  # a later clause may have made an earlier one needless
            others = set().union(*(self.offers(other) for other in clauses if other is not clause))
            if self.offers(clause) <= others:
                clauses.remove(clause)
        return clauses
