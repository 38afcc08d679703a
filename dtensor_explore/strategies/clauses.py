"""From rules that hold on some calls to a few guarded clauses that may hold on all of them.

A clause gives each tensor parameter and each output a placement as code, such as `Shard(d)`. Its
guard is the condition under which it holds. The first half of this file finds a clause's guard, and
tries to refute it and to widen it. The second half chooses a draft's clauses.
"""

import functools
import heapq
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from ..calls.call import refs_in
from ..placements.notation import Layouts, Placement, R, dtype_allows
from ..samples.changes import is_quantity
from ..torchapi import schemas
from ..torchapi.schemas import Parameter
from ..torchapi.trees import leaves
from .learner import Answers, Guard, Predicate, ask, best_guard, bits_of
from .probe import NearbyCalls, Probe, Rule
from .vocabulary import Point, Vocabulary, code_predicate, variable

_MOST_CANDIDATES = 100  # clauses that are weighed for one rule at one point
_USES_D = re.compile(r"\bd\b")
_MOST_SEARCHES = 30  # rules that are still uncovered after so many are left out
_CALLS_TO_SCREEN, _PROMISING_SHARE = 16, 0.75
_NO_GUARD = 20  # costs more than any guard


# What a clause gives where its code raises or names a dim that is not there.
MALFORMED = Rule((), ())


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

    def near_misses(self, clause: Clause, guard: Guard, predicate: Predicate) -> int:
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

    def best_guard_for(self, clause: Clause, n: int, wanted: int) -> tuple[Guard, int] | None:
        """The best guard that point `n` passes, with all the points that pass it."""
        outcomes, point = self.outcomes(clause), self.points[n]
        if not outcomes.bad:
            return (), outcomes.asked
        predicates = list(clause.predicates(self.vocabulary))
        for predicate, outside in self.vocabulary.boundaries(point.probe):
            beyond = [self.answers(predicate).true for predicate in outside]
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
    required: dict[_Clause, list[int]],
    examples: Examples,
    neighbours: NearbyCalls[Any],
    varied: int,
) -> dict[_Clause, list[Guard]]:
    """For each clause, guards of which its required points pass one each, as far as there are any.

    A guard is picked to fit the calls seen so far, and may do so by chance. So it stands only once
    new calls, `varied` at random and others made against it, have neither refuted nor widened it.
    """
    examples.judge(dict.fromkeys(required, EVERY_POINT))
    guards = {
        clause: _guards_covering(clause, points, examples) for clause, points in required.items()
    }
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
    outside = [examples.near_misses(clause, g, p) for g in guards for p in g]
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
        new = _guards_covering(clause, required, examples)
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
        outside = examples.near_misses(clause, guard, predicate)
        held, failed = calls(outside & outcomes.good), calls(outside & outcomes.bad)
        # A choice of dims is let off where the very calls that fail hold for their other dims.
        failing = {point.probe for _, point in examples.at(outside & outcomes.bad)}
        if len(failing & {point.probe for _, point in examples.at(inside)}) > 1:
            continue
        if failed and ((held + 1) / (held + failed + 1)) ** calls(inside) > _LUCK:
            return False
    return examples.shapes_at(inside) >= min(_FEWEST_SHAPES, examples.shapes_at(EVERY_POINT))


def _guards_covering(clause: Clause, required: Sequence[int], examples: Examples) -> list[Guard]:
    """A guard for the first required point, one for the next that it leaves out, and no more."""
    outcomes = examples.outcomes(clause)
    guards: list[Guard] = []
    covered = failures = 0
    for n in required:
        if covered >> n & 1 or len(guards) == 2 or failures == 2:
            continue
        found = examples.best_guard_for(clause, n, (outcomes.good | outcomes.unjudged) & ~covered)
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
        found = examples.best_guard_for(clause, next(examples.at(left))[0], left)
        if found and len(found[0]) == 1:
            guards.append(found[0])
    return guards


def _calls_against_guards(
    clause: Clause,
    guards: Sequence[Guard],
    required: Sequence[int],
    admitted: int,
    examples: Examples,
    neighbours: NearbyCalls[Any],
) -> list[Probe]:
    """Calls around one that each guard lets pass, and between that and those that it only just
    shuts out. A clause without a guard gets calls around its first point, which may show one."""
    outcomes = examples.outcomes(clause)
    newcomers = [point.probe for _, point in examples.at(admitted & outcomes.good)]
    found = neighbours.one_change_away(newcomers[0]) if newcomers else []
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
        found += neighbours.one_change_away(failing_probe) + neighbours.other_sizes(
            failing_probe, sizes
        )
        # Where shards must fit an argument, it takes another value and another size to tell.
        alike = [p.probe for _, p in examples.at(passing) if p.probe.shapes == failing_probe.shapes]
        steps = [
            probe for probe in alike if _largest_int(probe) > max(1, _largest_int(failing_probe))
        ]
        if guard:
            for probe in sorted(dict.fromkeys(steps), key=_largest_int)[:2]:
                found += neighbours.other_sizes(probe, sizes)
        for predicate in guard:
            near_misses = examples.near_misses(clause, guard, predicate) & outcomes.bad
            failing = list(dict.fromkeys(point.probe for _, point in examples.at(near_misses)))
            for probe in dict.fromkeys(failing[:1] + failing[-1:]):
                found += neighbours.mixtures_of(failing_probe, probe)
    return found


def _largest_int(probe: Probe) -> int:
    call = probe.call
    numbers = leaves([call.arguments[p.name] for p in call.plain_parameters if is_quantity(p)])
    return max((n for n in numbers if type(n) is int), default=0)


class PlacementCode(NamedTuple):
    """One way to write the placement of a tensor, or of each tensor in a list."""

    code: str  # as an item of a list; it is starred for a list of tensors
    size: str = ""  # the expression for the size of the dim that it shards, if there is one


@dataclass(frozen=True)
class DraftClause:
    """One `rules.append(...)` of a draft, without its guard."""

    inputs: tuple[PlacementCode, ...]  # for each parameter that holds tensors
    outputs: tuple[PlacementCode, ...]  # for each output, or one for a whole list of them

    @functools.cached_property
    def code(self) -> tuple[str, str]:
        """The outputs and the inputs, each as the items of a list."""
        outputs, inputs = (", ".join(p.code for p in side) for side in (self.outputs, self.inputs))
        return outputs, inputs

    @functools.cached_property
    def loops(self) -> bool:
        return bool(_USES_D.search(" ".join(self.code)))

    @functools.cached_property
    def _both_lists(self) -> str:
        return "[{}], [{}]".format(*self.code)

    def rule_at(self, point: Point) -> Rule | None:
        placements = point.evaluate(self._both_lists)
        if placements is None:
            return MALFORMED
        outputs, inputs = placements
        key = (tuple(filter(None, inputs)), tuple(outputs))
        known = point.scope.setdefault("__rules__", {})  # many clauses give one call the same rule
        if key not in known:
            known[key] = _rule_if_well_formed(point.probe, *key)
        return known[key]

    def predicates(self, vocabulary: Vocabulary) -> list[Predicate]:
        return vocabulary.predicates(("d",) if self.loops else ())

    def size_predicates(self, vocabulary: Vocabulary) -> list[Predicate]:
        predicates = []
        for size in dict.fromkeys(phrase.size for phrase in self.inputs if phrase.size):
            predicates.append(code_predicate(f"{size} % world_size == 0", "even shards", 1))
            predicates.append(code_predicate(f"fills_ranks({size})", "no shard is empty", 1.2))
            for parameter in filter(is_quantity, vocabulary.plain):
                if parameter.type == "int":
                    code = f"{size} % (world_size * {variable(parameter.name)}) == 0"
                    predicates.append(code_predicate(code, "shards fit the argument", 2))
        return predicates if vocabulary.sees_mesh else []


def _rule_if_well_formed(
    probe: Probe, layout: Sequence[Placement], outputs: Sequence[Placement]
) -> Rule | None:
    sample = probe.sample
    metas = sample.traits.outputs
    outputs = list(outputs) * (len(metas) // len(outputs))
    shapes = [*probe.shapes, *(meta.shape for meta in metas)]
    for placement, shape in zip([*layout, *outputs], shapes, strict=True):
        if placement.is_shard and not 0 <= placement.dim < len(shape):
            return MALFORMED
    for placement, tensor in zip(layout, sample.tensors, strict=True):
        too_short = placement.is_shard and tensor.shape[placement.dim] < probe.mesh[0]
        if too_short or not dtype_allows(tensor.dtype, placement):
            return None  # DTensor passes over such a rule
    if not all(dtype_allows(meta.dtype, p) for meta, p in zip(metas, outputs, strict=True)):
        return MALFORMED
    if set(layout) == {R}:  # the replicated rule is there already, and needs no rival
        return None if set(outputs) == {R} else MALFORMED
    rule = Rule(tuple((p,) for p in layout), tuple((p,) for p in outputs))
    return MALFORMED if splits_keyword_tensor(probe, rule.source) else rule


def splits_keyword_tensor(probe: Probe, source: Layouts) -> bool:
    """DTensor never redistributes a keyword tensor, so a rule must not ask for a piece of one."""
    inputs = [p for p in probe.call.parameters if p.keyword_only and not p.written]
    refs = refs_in([probe.call.arguments[p.name] for p in inputs])
    return any(source[ref.number] != (R,) for ref in refs)


def _dims(vocabulary: Vocabulary, tensor: str) -> list[str]:
    """Ways to name a dim of an input, or of an output if `tensor` is "", the most natural first."""
    flags = [variable(p.name) for p in vocabulary.plain if "keep" in p.name and "bool" in p.type]
    single = [variable(p.name) for p in vocabulary.dims if "List" not in p.type]
    dims = ["d"]
    for parameter in vocabulary.dims:
        name = variable(parameter.name)
        dropped = f"d - (d > {name})" if name in single else f"d - sum(i < d for i in {name})"
        dims += [*(f"d if {flag} else {dropped}" for flag in flags), dropped]
        dims += [f"d + (d >= {name})", name] if name in single else [f"{name}.index(d)"]
    for a, b in itertools.combinations(single, 2):
        dims += [f"{{{a}: {b}, {b}: {a}}}.get(d, d)", f"d - (d > {a}) - (d > {b})"]
    last = f"{tensor}.ndim" if tensor and not vocabulary.has_one_tensor else "ndim"
    dims += ["0", f"{last} - 1", "1", f"{last} - 2", "2", "d - 1", "d + 1", "ndim - 1 - d"]
    dims += [f"{last} - 3", f"{last} - 4", "ndim"]
    if not vocabulary.has_one_tensor:
        for other in [variable(p.name) for p in vocabulary.tensors if "List" not in p.type][:3]:
            dims += [f"{other}.ndim - 1", f"{other}.ndim", f"{other}.ndim - 2"]
            dims += [f"d + {other}.ndim", f"d + {other}.ndim - 1"]
    return list(dict.fromkeys(dims))


def _placement_codes(
    vocabulary: Vocabulary, parameter: Parameter | None, like: Placement
) -> list[PlacementCode]:
    """Ways to write a parameter's placement, or an output's, that may give the placement `like`."""
    name = variable(parameter.name) if parameter else ""
    is_list = parameter is not None and "List" in parameter.type
    tensor = "t" if is_list else name
    phrases = []
    if like.is_shard:
        for dim in _dims(vocabulary, tensor):
            size = f"{name}[0].shape[{dim}]" if is_list else f"{name}.shape[{dim}]"
            usable = parameter and not (is_list and "t." in dim)
            phrases.append(PlacementCode(f"Shard({dim})", size if usable else ""))
    else:
        phrases.append(PlacementCode(f'Partial("{like.op}")' if like.is_partial else "Replicate()"))
    if parameter and not vocabulary.has_one_tensor and not like.is_partial:
        phrases.insert(1, PlacementCode(f"broadcast({tensor}, d)", "extents[d]"))
        phrases[8:8] = [PlacementCode(f"from_end({tensor}, {i})") for i in (-1, -2)]
    if parameter is None:
        return phrases
    # A tensor that is not given gets None, which DTensor passes over.
    prefix = f"{tensor} and " if vocabulary.may_be_absent(parameter) else ""
    template = f"*[{prefix}{{}} for t in {name}]" if is_list else f"{prefix}{{}}"
    return [PlacementCode(vocabulary.unshadowed(template.format(p.code)), p.size) for p in phrases]


def _value_signature(examples: Examples, code: str, loops: bool) -> int:
    """Equal for two expressions that have the same value at every point so far."""
    key = (code, loops, len(examples.points))
    if key not in examples.digests:
        points = (point for point in examples.points if (point.d is not None) == loops)
        examples.digests[key] = hash(tuple(point.evaluate(code) for point in points))
    return examples.digests[key]


def _candidates(examples: Examples, point: Point, rule: Rule) -> dict[DraftClause, float]:
    """The clauses that give this rule at this point, each with how odd it reads."""
    call, vocabulary = point.probe.call, examples.vocabulary
    slots: list[tuple[Parameter | None, list[Placement]]] = [
        (p, [rule.source[ref.number][0] for ref in refs_in(call.arguments[p.name])])
        for p in vocabulary.tensors
    ]
    outputs = rule.output[:1] if schemas.returns_list(call.callee) else rule.output
    slots += [(None, [layout[0]]) for layout in outputs]
    options = []
    for parameter, placements in slots:
        # For a tensor that this call lacks, any of the rule's placements may be the right one.
        likes = dict.fromkeys(placements or [R, *(layout[0] for layout in rule.source)])
        phrases = dict.fromkeys(
            p for like in likes for p in _placement_codes(vocabulary, parameter, like)
        )
        # Phrases that agree on every call so far are as good as the first of them.
        fitting: dict[int, tuple[float, PlacementCode]] = {}
        for place, phrase in enumerate(phrases):
            code = f"tuple(filter(None, [{phrase.code}]))"
            if point.evaluate(code) == tuple(placements):
                values = _value_signature(examples, code, point.d is not None)
                fitting.setdefault(values, (math.log1p(place) / 4, phrase))
        options.append(list(fitting.values())[: 5 if len(slots) < 6 else 2])
    found = {}
    plainest = heapq.nsmallest(
        _MOST_CANDIDATES, itertools.product(*options), lambda picks: sum(p[0] for p in picks)
    )
    for picks in plainest:
        chosen = tuple(phrase for _, phrase in picks)
        count = len(vocabulary.tensors)
        clause = DraftClause(chosen[:count], chosen[count:])
        shards = [phrase.code for phrase in clause.outputs if "Shard" in phrase.code]
        follows_d = not (clause.loops and shards) or _USES_D.search(" ".join(shards))
        if clause.loops == (point.d is not None) and follows_d:
            found[clause] = sum(oddness for oddness, _ in picks)
    return found


def choose_clauses(
    wanted: Sequence[tuple[Probe, Rule]], examples: Examples
) -> dict[DraftClause, list[int]]:
    """Few clauses that give the wanted rules, each with the points at which it must give one.

    For each rule that no clause gives yet, the one that gives the most new rules is added.
    """
    covered: set[tuple[Probe, Rule]] = set()
    required: dict[DraftClause, list[int]] = {}
    uncovered = (offer for offer in wanted if offer not in covered)
    for probe, rule in itertools.islice(uncovered, _MOST_SEARCHES):
        best = _best_clause(probe, rule, covered, examples)
        if best:
            clause, served = best
            own = [served[each] for each in wanted if each in served and each not in covered]
            required.setdefault(clause, []).extend(own)
            covered.update(served)
    return required


def _best_clause(
    probe: Probe, rule: Rule, covered: set[tuple[Probe, Rule]], examples: Examples
) -> tuple[DraftClause, dict[tuple[Probe, Rule], int]] | None:
    """The clause for one rule, and the point of each rule that it gives under its guard."""
    candidates = [
        (clause, n, oddness)
        for n, point in enumerate(examples.points)
        if point.probe is probe
        for clause, oddness in _candidates(examples, point, rule).items()
    ]
    promising = _promising_clauses([clause for clause, _, _ in candidates], examples)
    candidates = sorted((c for c in candidates if c[0] in promising), key=lambda c: c[2])
    best, best_score = None, -math.inf
    examples.judge(dict.fromkeys(promising, EVERY_POINT))
    for clause, n, oddness in candidates:
        outcomes = examples.outcomes(clause)
        if not outcomes.good >> n & 1 or outcomes.good.bit_count() - oddness <= best_score:
            continue
        offers = {(point.probe, outcomes.rules[m]): m for m, point in examples.at(outcomes.good)}
        new = sum(1 << m for offer, m in offers.items() if offer not in covered)
        if clause.loops and len({probe for probe, _ in offers}) == len(offers):
            oddness += 2  # a loop that never gives two rules reads badly
        if new.bit_count() - oddness <= best_score:
            continue
        found = examples.best_guard_for(clause, n, new | 1 << n)
        if found:
            guard, passing = found
            score = (
                (new & passing).bit_count() - oddness - sum(predicate.cost for predicate in guard)
            )
        else:  # the last resort, since more calls may yet show a guard
            passing = outcomes.good
            score = -_NO_GUARD - oddness + new.bit_count() / len(examples.points)
        if score > best_score:
            best = (clause, {offer: m for offer, m in offers.items() if passing >> m & 1})
            best_score = score
    return best


def _promising_clauses(clauses: Sequence[DraftClause], examples: Examples) -> set[DraftClause]:
    """Those that hold on a few calls nearly as often as the best of them. Most fit the one call
    that suggested them and hardly any other, and are not worth the trials of all the rest."""
    few = set(examples.probes[:: 1 + len(examples.probes) // _CALLS_TO_SCREEN])
    points = bits_of(point.probe in few for point in examples.points)
    examples.judge(dict.fromkeys(clauses, points))
    held = {clause: (examples.outcomes(clause).good & points).bit_count() for clause in clauses}
    most = {
        loops: max((n for clause, n in held.items() if clause.loops == loops), default=0)
        for loops in (True, False)
    }
    return {clause for clause, n in held.items() if n >= _PROMISING_SHARE * most[clause.loops]}
