"""From rules that hold on some calls to a few clauses that may hold on all of them.

A clause gives each tensor parameter and each output a placement as code, such as `Shard(d)`.
"""

import functools
import heapq
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..calls.call import refs_in
from ..placements.notation import Layouts, Placement, R, dtype_allows
from ..samples.changes import is_quantity
from ..torchapi import schemas
from ..torchapi.schemas import Parameter
from .guards import EVERY_POINT, MALFORMED, Examples
from .learner import Predicate, bits_of
from .probe import Probe, Rule
from .vocabulary import Point, Vocabulary, predicate, variable

_MOST_CANDIDATES = 100  # clauses that are weighed for one rule at one point
_USES_D = re.compile(r"\bd\b")
_MOST_SEARCHES = 30  # rules that are still uncovered after so many are left out
_CALLS_TO_SCREEN, _PROMISING_SHARE = 16, 0.75
_NO_GUARD = 20  # costs more than any guard


class Phrase(NamedTuple):
    """One way to write the placement of a tensor, or of each tensor in a list."""

    code: str  # as an item of a list; it is starred for a list of tensors
    size: str = ""  # the expression for the size of the dim that it shards, if there is one


@dataclass(frozen=True)
class DraftClause:
    """One `rules.append(...)` of a draft, without its guard."""

    inputs: tuple[Phrase, ...]  # for each parameter that holds tensors
    outputs: tuple[Phrase, ...]  # for each output, or one for a whole list of them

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
            known[key] = _checked(point.probe, *key)
        return known[key]

    def predicates(self, vocabulary: Vocabulary) -> list[Predicate]:
        return vocabulary.predicates(("d",) if self.loops else ())

    def size_predicates(self, vocabulary: Vocabulary) -> list[Predicate]:
        found = []
        for size in dict.fromkeys(phrase.size for phrase in self.inputs if phrase.size):
            found.append(predicate(f"{size} % world_size == 0", "even shards", 1))
            found.append(predicate(f"fills_ranks({size})", "no shard is empty", 1.2))
            for parameter in filter(is_quantity, vocabulary.plain):
                if parameter.type == "int":
                    code = f"{size} % (world_size * {variable(parameter.name)}) == 0"
                    found.append(predicate(code, "shards fit the argument", 2))
        return found if vocabulary.sees_mesh else []


def _checked(
    probe: Probe, inputs: Sequence[Placement], outputs: Sequence[Placement]
) -> Rule | None:
    sample = probe.sample
    metas = sample.traits.outputs
    outputs = list(outputs) * (len(metas) // len(outputs))
    shapes = [*probe.shapes, *(meta.shape for meta in metas)]
    for placement, shape in zip([*inputs, *outputs], shapes, strict=True):
        if placement.is_shard and not 0 <= placement.dim < len(shape):
            return MALFORMED
    for placement, tensor in zip(inputs, sample.tensors, strict=True):
        too_short = placement.is_shard and tensor.shape[placement.dim] < probe.mesh[0]
        if too_short or not dtype_allows(tensor.dtype, placement):
            return None  # DTensor passes over such a rule
    if not all(dtype_allows(meta.dtype, p) for meta, p in zip(metas, outputs, strict=True)):
        return MALFORMED
    if set(inputs) == {R}:  # the replicated rule is there already, and needs no rival
        return None if set(outputs) == {R} else MALFORMED
    rule = Rule(tuple((p,) for p in inputs), tuple((p,) for p in outputs))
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


def _phrases(vocabulary: Vocabulary, parameter: Parameter | None, like: Placement) -> list[Phrase]:
    """Ways to write a parameter's placement, or an output's, that may give the placement `like`."""
    name = variable(parameter.name) if parameter else ""
    is_list = parameter is not None and "List" in parameter.type
    tensor = "t" if is_list else name
    phrases = []
    if like.is_shard:
        for dim in _dims(vocabulary, tensor):
            size = f"{name}[0].shape[{dim}]" if is_list else f"{name}.shape[{dim}]"
            usable = parameter and not (is_list and "t." in dim)
            phrases.append(Phrase(f"Shard({dim})", size if usable else ""))
    else:
        phrases.append(Phrase(f'Partial("{like.op}")' if like.is_partial else "Replicate()"))
    if parameter and not vocabulary.has_one_tensor and not like.is_partial:
        phrases.insert(1, Phrase(f"broadcast({tensor}, d)", "extents[d]"))
        phrases[8:8] = [Phrase(f"from_end({tensor}, {i})") for i in (-1, -2)]
    if parameter is None:
        return phrases
    # A tensor that is not given gets None, which DTensor passes over.
    prefix = f"{tensor} and " if vocabulary.may_be_absent(parameter) else ""
    template = f"*[{prefix}{{}} for t in {name}]" if is_list else f"{prefix}{{}}"
    return [Phrase(vocabulary.unshadowed(template.format(p.code)), p.size) for p in phrases]


def _values(examples: Examples, code: str, loops: bool) -> int:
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
        phrases = dict.fromkeys(p for like in likes for p in _phrases(vocabulary, parameter, like))
        # Phrases that agree on every call so far are as good as the first of them.
        fitting: dict[int, tuple[float, Phrase]] = {}
        for place, phrase in enumerate(phrases):
            code = f"tuple(filter(None, [{phrase.code}]))"
            if point.evaluate(code) == tuple(placements):
                values = _values(examples, code, point.d is not None)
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
        if clause.loops and len({own for own, _ in offers}) == len(offers):
            oddness += 2  # a loop that never gives two rules reads badly
        if new.bit_count() - oddness <= best_score:
            continue
        found = examples.guard_through(clause, n, new | 1 << n)
        if found:
            guard, passing = found
            score = (new & passing).bit_count() - oddness - sum(each.cost for each in guard)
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
