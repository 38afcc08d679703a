"""Finding the guard under which a clause holds, and trying to refute it and to widen it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from ..samples.changes import is_quantity
from ..torchapi.trees import leaves
from .learner import Answers, Guard, Predicate, ask, best_guard
from .probe import Neighbours, Probe, Rule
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
            _key_without_sizes(p) == _key_without_sizes(point) for _, p in self.at(outcomes.bad)
        )
        found = None if sizes_matter else best_of(predicates)
        return found or best_of(predicates + clause.size_predicates(self.vocabulary))

    def shapes_at(self, points: int) -> int:
        """How many different shapes the calls have."""
        return len({point.probe.shapes for _, point in self.at(points)})


def _key_without_sizes(point: Point) -> tuple[object, ...]:
    tensors = point.probe.sample.tensors
    return point.d, point.probe.sample.args, [(t.ndim, t.dtype) for t in tensors]


_NEAR_MISSES = 8  # judged in a round for each predicate, and as many again from all over
_ROUNDS = 5  # of new calls; a guard that the last of them refutes is given up
_MOST_CALLS = 450  # a round is the last once the rounds have added more
_CALLS_A_ROUND = 30  # at random, beside those that are aimed at a guard
_MUCH = 0.1  # of the points at which a rule holds; leaving out more calls for a second guard
_FEWEST_SHAPES = 3  # that must pass a guard
_LUCK = 1e-4  # the chance that a predicate shuts out every failure by luck must be below this
_Clause = TypeVar("_Clause", bound=Clause)


def find_guards(
    required: dict[_Clause, list[int]], examples: Examples, neighbours: Neighbours[Any], varied: int
) -> dict[_Clause, list[Guard]]:
    """For each clause, guards of which its required points pass one each, as far as there are any.

    A guard is picked to fit the calls seen so far, and may do so by chance. So it stands only once
    new calls, `varied` at random and others made against it, have neither refuted nor widened it.
    """
    examples.judge(dict.fromkeys(required, EVERY_POINT))
    guards = {clause: _fit(clause, points, examples) for clause, points in required.items()}
    admitted = dict.fromkeys(required, 0)  # the points that an unproven guard has newly let in
    most_calls = len(examples.probes) + _MOST_CALLS
    for round_ in range(1, _ROUNDS + 1):
        is_last = round_ == _ROUNDS or len(examples.probes) > most_calls
        for clause, new in admitted.items():
            aimed = _calls_against_guards(
                clause, guards[clause], required[clause], new, examples, neighbours
            )
            examples.add(aimed)
        examples.add(neighbours.varied(varied if round_ == 1 else _CALLS_A_ROUND))
        examples.judge({c: _worth_judging(c, own, examples) for c, own in guards.items()})
        admitted = {}
        for clause, old in guards.items():
            if is_last:
                guards[clause] = [g for g in old if not examples.passing(clause, [g])[1]]
                continue
            guards[clause] = _improve_guards(clause, old, required[clause], examples)
            if guards[clause] != old:
                before, after = (examples.passing(clause, g)[0] for g in (old, guards[clause]))
                admitted[clause] = after & ~before
        if not admitted:
            break
    return {
        c: [g for g in own if _has_enough_evidence(c, g, examples)] for c, own in guards.items()
    }


def _worth_judging(clause: Clause, guards: Sequence[Guard], examples: Examples) -> int:
    """The points that pass, which may refute a guard, and some just outside, which may widen it."""
    unjudged = examples.outcomes(clause).unjudged
    points = examples.passing(clause, guards)[0]
    outside = [examples.only_just_outside(clause, g, p) for g in guards for p in g]
    for region in outside if guards else [EVERY_POINT]:
        numbers = [n for n, _ in examples.at(region & unjudged)]
        # The first are those of the calls that were aimed at the guard.
        for n in numbers[:_NEAR_MISSES] + numbers[:: 1 + len(numbers) // _NEAR_MISSES]:
            points |= 1 << n
    return points


def _improve_guards(
    clause: Clause, guards: list[Guard], required: Sequence[int], examples: Examples
) -> list[Guard]:
    """Guards that no known call refutes: these, unless they are refuted or wider ones fit."""
    outcomes = examples.outcomes(clause)
    while True:
        passing, refuting = examples.passing(clause, guards)
        hopeful = outcomes.good | outcomes.unjudged
        if not (refuting or hopeful & ~passing):
            return guards
        new = _fit(clause, required, examples)
        inside = examples.passing(clause, new)[0]
        is_wider = (inside & hopeful).bit_count() > (passing & hopeful).bit_count()
        if not (refuting or is_wider):
            return guards
        examples.judge({clause: inside})
        guards = new


def _has_enough_evidence(clause: Clause, guard: Guard, examples: Examples) -> bool:
    """Whether enough calls pass a guard to believe it.

    A rule that fails only on rare data fails on calls here and there, and some guard misses those
    by luck. So if the rule failed as often inside a predicate as outside, it must have shown.
    """
    outcomes = examples.outcomes(clause)

    def calls(points: int) -> int:
        return len({point.probe for _, point in examples.at(points)})

    inside = examples.passing(clause, [guard])[0] & outcomes.good
    for predicate in guard:
        outside = examples.only_just_outside(clause, guard, predicate)
        held, failed = calls(outside & outcomes.good), calls(outside & outcomes.bad)
        # A choice of dims is let off where the very calls that fail hold for their other dims.
        failing = {point.probe for _, point in examples.at(outside & outcomes.bad)}
        if len(failing & {point.probe for _, point in examples.at(inside)}) > 1:
            continue
        if failed and ((held + 1) / (held + failed + 1)) ** calls(inside) > _LUCK:
            return False
    return examples.shapes_at(inside) >= min(_FEWEST_SHAPES, examples.shapes_at(EVERY_POINT))


def _fit(clause: Clause, required: Sequence[int], examples: Examples) -> list[Guard]:
    """A guard for the first required point, one for the next that it leaves out, and no more."""
    outcomes = examples.outcomes(clause)
    guards: list[Guard] = []
    covered = failures = 0
    for n in required:
        if covered >> n & 1 or len(guards) == 2 or failures == 2:
            continue
        found = examples.guard_through(clause, n, (outcomes.good | outcomes.unjudged) & ~covered)
        if found is None:
            failures += 1
            continue
        # The new guard may make an earlier one needless.
        guards = [g for g in guards if examples.passing(clause, [g])[0] & outcomes.good & ~found[1]]
        guards.append(found[0])
        covered |= found[1]
    left = outcomes.good & ~covered
    if len(guards) == 1 and clause.loops and left.bit_count() > _MUCH * outcomes.good.bit_count():
        # Other dims may need less, as a batch dim needs no even shards where channels do.
        found = examples.guard_through(clause, next(examples.at(left))[0], left)
        if found and len(found[0]) == 1:
            guards.append(found[0])
    return guards


def _calls_against_guards(
    clause: Clause,
    guards: Sequence[Guard],
    required: Sequence[int],
    admitted: int,
    examples: Examples,
    neighbours: Neighbours[Any],
) -> list[Probe]:
    """Calls around one that each guard lets pass, and between that and those that it only just
    shuts out. A clause without a guard gets calls around its first point, which may show one."""
    outcomes = examples.outcomes(clause)
    newcomers = [point.probe for _, point in examples.at(admitted & outcomes.good)]
    found = neighbours.around(newcomers[0]) if newcomers else []
    for guard in guards or [()]:
        passing = examples.passing(clause, [guard])[0] & outcomes.good
        numbers = [n for n in required if passing >> n & 1] or [n for n, _ in examples.at(passing)]
        failing_probe = examples.points[numbers[0]].probe
        sizes = {
            shape[placement.dim]
            for n, point in examples.at(passing)
            if point.probe is failing_probe
            for shape, layout in zip(failing_probe.shapes, outcomes.rules[n].source, strict=True)
            for placement in layout
            if placement.is_shard
        }
        found += neighbours.around(failing_probe) + neighbours.other_sizes(failing_probe, sizes)
        # Where shards must fit an argument, it takes another value and another size to tell.
        alike = [p.probe for _, p in examples.at(passing) if p.probe.shapes == failing_probe.shapes]
        steps = [
            probe for probe in alike if _largest_int(probe) > max(1, _largest_int(failing_probe))
        ]
        for probe in sorted(dict.fromkeys(steps), key=_largest_int)[:2] if guard else ():
            found += neighbours.other_sizes(probe, sizes)
        for predicate in guard:
            near_misses = examples.only_just_outside(clause, guard, predicate) & outcomes.bad
            failing = list(dict.fromkeys(point.probe for _, point in examples.at(near_misses)))
            for probe in dict.fromkeys(failing[:1] + failing[-1:]):
                found += neighbours.between(failing_probe, probe)
    return found


def _largest_int(probe: Probe) -> int:
    call = probe.call
    numbers = leaves([call.arguments[p.name] for p in call.plain_parameters if is_quantity(p)])
    return max((n for n in numbers if type(n) is int), default=0)
