"""Finding the guard under which a clause holds, and trying to refute it and to widen it."""

from collections.abc import Sequence
from typing import Any, TypeVar

from ..samples.guesses import is_quantity
from ..torchapi.trees import leaves
from .examples import EVERY_POINT, Clause, Examples
from .learner import Guard
from .neighbours import Neighbours
from .probe import Probe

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
            aimed = _aimed_at(clause, guards[clause], required[clause], new, examples, neighbours)
            examples.add(aimed)
        examples.add(neighbours.varied(varied if round_ == 1 else _CALLS_A_ROUND))
        examples.judge({c: _worth_judging(c, own, examples) for c, own in guards.items()})
        admitted = {}
        for clause, old in guards.items():
            if is_last:
                guards[clause] = [g for g in old if not examples.passing(clause, [g])[1]]
                continue
            guards[clause] = _improved(clause, old, required[clause], examples)
            if guards[clause] != old:
                before, after = (examples.passing(clause, g)[0] for g in (old, guards[clause]))
                admitted[clause] = after & ~before
        if not admitted:
            break
    return {c: [g for g in own if _is_no_fluke(c, g, examples)] for c, own in guards.items()}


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


def _improved(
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


def _is_no_fluke(clause: Clause, guard: Guard, examples: Examples) -> bool:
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


def _aimed_at(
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
