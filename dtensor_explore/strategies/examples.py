"""The calls that a clause has met, with where it holds and what each predicate says there.

A draft's clause gives a rule for any call of its op. A missing rule is a clause that gives the
same rule for every call.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .learner import Answers, Guard, Predicate, ask, best_guard
from .probe import Probe, Rule
from .vocabulary import Point, Vocabulary

MALFORMED = Rule(
    (), ()
)  # what a clause gives where its code raises or names a dim that is not there
EVERY_POINT = -1
_LONGEST_GUARD = 3  # predicates, beside those that make them safe to ask


class Clause(Protocol):
    """A pattern that gives rules for calls, and for which the learner finds a guard."""

    @property
    def loops(self) -> bool:
        """Whether it gives a rule for each value of `d`, and not one for each call."""

    def rule_at(self, point: Point) -> Rule | None:
        """The rule that it gives there, guards aside; None if that rule could never be used."""

    def predicates(self, vocabulary: Vocabulary) -> list[Predicate]:
        """What its guard may say."""

    def size_predicates(self, vocabulary: Vocabulary) -> list[Predicate]:
        """What its guard may say of the sizes of shards, such as that they are even."""


@dataclass
class Outcomes:
    """How a clause fares without any guard. Sets of points are integers, as in the learner."""

    rules: dict[int, Rule] = field(default_factory=dict)  # by point, where it gives one
    asked: int = 0  # the points at which its guard would be evaluated
    good: int = 0  # those where its rule is known to hold
    bad: int = 0
    unjudged: int = 0  # those whose rule has not been put to the trials
    count: int = 0  # how many points have been looked at


class Examples:
    """The calls that have been met so far, as points, with what is known of each."""

    def __init__(self, vocabulary: Vocabulary, probes: Iterable[Probe]) -> None:
        self.vocabulary = vocabulary
        self.probes: list[Probe] = []
        self.points: list[Point] = []
        self.digests: dict[tuple[str, bool, int], int] = {}  # of expressions' values, for clauses
        self._answers: dict[Predicate, tuple[Answers, int]] = {}
        self._outcomes: dict[Clause, Outcomes] = {}
        self.add(probes)

    def add(self, probes: Iterable[Probe]) -> None:
        for probe in filter(self.vocabulary.covers, probes):
            scope = self.vocabulary.scope(probe)
            self.probes.append(probe)
            self.points += [Point(probe, d, scope) for d in (None, *range(probe.call.ndim))]

    def at(self, points: int) -> Iterator[tuple[int, Point]]:
        """The points of a set, each with its number."""
        digits = f"{points & (1 << len(self.points)) - 1:b}"[::-1]
        return ((n, self.points[n]) for n, digit in enumerate(digits) if digit == "1")

    def answers(self, predicate: Predicate) -> Answers:
        known, count = self._answers.get(predicate, (Answers(predicate, 0), 0))
        if count < len(self.points):
            new = ask(predicate, self.points[count:])
            true, undefined = new.true << count, new.undefined << count
            known = Answers(predicate, known.true | true, known.undefined | undefined)
            self._answers[predicate] = (known, len(self.points))
        return known

    def outcomes(self, clause: Clause) -> Outcomes:
        outcomes = self._outcomes.setdefault(clause, Outcomes())
        for n in range(outcomes.count, len(self.points)):
            if clause.loops == (self.points[n].d is not None):
                outcomes.asked |= 1 << n
                rule = clause.rule_at(self.points[n])
                if rule is MALFORMED:
                    outcomes.bad |= 1 << n
                elif rule is not None:
                    outcomes.rules[n] = rule
                    outcomes.unjudged |= 1 << n
        outcomes.count = len(self.points)
        return outcomes

    def judge(self, wanted: Mapping[Clause, int]) -> None:
        """Put each clause's rules at some points to the trials. They are judged together, since
        much of the cost is that of each call's data."""
        waiting: dict[Probe, list[tuple[Outcomes, int]]] = {}
        for clause, points in wanted.items():
            outcomes = self.outcomes(clause)
            for n, point in self.at(points & outcomes.unjudged):
                waiting.setdefault(point.probe, []).append((outcomes, n))
            outcomes.unjudged &= ~points
        for probe, own in waiting.items():
            probe.judge(outcomes.rules[n] for outcomes, n in own)
            for outcomes, n in own:
                holds = probe.holds(outcomes.rules[n])
                outcomes.good |= (holds is True) << n
                outcomes.bad |= (holds is False) << n

    def only_just_outside(self, clause: Clause, guard: Guard, predicate: Predicate) -> int:
        """The points that one predicate of a guard shuts out, and no other."""
        others = tuple(each for each in guard if each is not predicate)
        return self.passing(clause, [others])[0] & ~self.answers(predicate).true

    def passing(self, clause: Clause, guards: Sequence[Guard]) -> tuple[int, int]:
        """The points that pass any of the guards, and those that refute them: where the rule is
        false, or where asking a guard raises."""
        outcomes = self.outcomes(clause)
        passing = raising = 0
        for guard in guards:
            left = outcomes.asked
            for answers in map(self.answers, guard):
                raising |= left & answers.undefined
                left &= answers.true
            passing |= left
        return passing, raising | (passing & outcomes.bad)

    def offers(self, clause: Clause, guards: Sequence[Guard]) -> set[tuple[Probe, Rule]]:
        passing = self.passing(clause, guards)[0]
        rules = self._outcomes[clause].rules
        return {(self.points[n].probe, rule) for n, rule in rules.items() if passing >> n & 1}

    def guard_through(self, clause: Clause, n: int, wanted: int) -> tuple[Guard, int] | None:
        """The best guard that point `n` passes, with all the points that pass it."""
        outcomes, point = self.outcomes(clause), self.points[n]
        if not outcomes.bad:
            return (), outcomes.asked
        predicates = list(clause.predicates(self.vocabulary))
        for predicate, outside in self.vocabulary.boundaries(point.probe):
            beyond = [self.answers(each).true for each in outside]
            if all(each & outcomes.bad and not each & outcomes.good for each in beyond):
                predicates.append(predicate)

        def best_of(allowed: list[Predicate]) -> tuple[Guard, int] | None:
            answers = [self.answers(predicate) for predicate in allowed if predicate.test(point)]
            return best_guard(answers, wanted, outcomes.bad, outcomes.asked, _LONGEST_GUARD)

        # Sizes are the last resort, unless the rule fails for this very call with other sizes.
        sizes_matter = any(
            _but_for_sizes(p) == _but_for_sizes(point) for _, p in self.at(outcomes.bad)
        )
        found = None if sizes_matter else best_of(predicates)
        return found or best_of(predicates + clause.size_predicates(self.vocabulary))

    def shapes_at(self, points: int) -> int:
        """How many different shapes the calls have."""
        return len({point.probe.shapes for _, point in self.at(points)})


def _but_for_sizes(point: Point) -> tuple[object, ...]:
    tensors = point.probe.sample.tensors
    return point.d, point.probe.sample.args, [(t.ndim, t.dtype) for t in tensors]
