"""From rules that hold on some calls to a few clauses that hold on all of them.

A clause gives each tensor a phrase, such as `Shard(d)`, and has guards, such as `d != dim`. Sets
of points (a call and a value of `d`) are integers used as bit masks.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ..internals.trees import replace
from ..placements.notation import Placement, R, partial, shard
from ..placements.options import ORDINARY, layouts_for, placements_for
from ..samples.sample import Sample
from ..table import sources
from ..table.verdicts import simpler
from ..truth.judge import Judgement, Truth
from .probes import arguments_of
from .vocabulary import Guard, Vocabulary, constant, variable

Rule = tuple[tuple[Placement, ...], tuple[Placement, ...]]  # inputs and outputs
_MOST_SOURCES = 400
_MOST_GUARDS = 3


class Probe:
    """One call with its ground truth, on a 1-D mesh."""

    def __init__(self, sample: Sample, world: int) -> None:
        self.sample, self.world = sample, world
        self.arguments = arguments_of(sample)
        self.ndim = max(t.ndim for t in sample.tensors)
        self._truth = Truth(sample, (world,), 0)
        self._outputs = [
            layouts_for(len(m.shape), m.dtype, (world,)) for m in sample.traits.outputs
        ]
        self._judged: dict[tuple[Placement, ...], Judgement] = {}

    def judge(self, wanted: Sequence[tuple[Placement, ...]]) -> None:
        new: dict[Any, Any] = {
            tuple((p,) for p in source): self._outputs
            for source in wanted
            if source not in self._judged
        }
        for source, judgement in self._truth.judge(new).items() if new else ():
            self._judged[tuple(layout[0] for layout in source)] = judgement

    def valid_rules(self) -> list[Rule]:
        """All that a strategy should offer for this call."""
        mesh, sample = (self.world,), self.sample
        choices = [layouts_for(t.ndim, t.dtype, mesh) for t in sample.tensors]
        chosen = sources.select(choices, sample, mesh, _MOST_SOURCES, lambda _: ())
        self.judge([tuple(layout[0] for layout in source) for source in chosen])
        found = []
        for source, judged in self._judged.items():
            best = [
                [x[0] for x in kept if not set(simpler(x)) & set(kept)] for kept in judged.standing
            ]
            if not judged.untested and self.is_offered(source):
                found += [
                    (source, output) for output in itertools.islice(itertools.product(*best), 8)
                ]
        return found

    def is_offered(self, source: Sequence[Placement]) -> bool:
        """False if DTensor would never use a rule with these inputs, or it says nothing."""
        return set(source) != {R} and all(
            t.shape[p.dim] >= self.world if p.is_shard else p in placements_for(0, t.dtype)
            for p, t in zip(source, self.sample.tensors, strict=True)
        )

    def holds(self, rule: Rule) -> bool:
        judged = self._judged[rule[0]]
        return not judged.untested and judged.holds(tuple((p,) for p in rule[1]))

    def namespace(self, vocabulary: Vocabulary) -> dict[str, Any]:
        """What the draft's function would see for this call."""

        def described(t: torch.Tensor) -> Any:
            mesh = SimpleNamespace(size=lambda: self.world)
            return SimpleNamespace(
                shape=t.shape, ndim=t.ndim, dtype=t.dtype, tensor_meta=t, mesh=mesh
            )

        names = {
            variable(k): replace(v, torch.Tensor, described) for k, v in self.arguments.items()
        }
        names |= {"Shard": lambda dim: shard(int(dim)), "Replicate": lambda: R, "Partial": partial}
        names["tensors"] = [described(t) for t in self.sample.tensors]
        exec("\n".join(itertools.chain(*vocabulary.definitions().values())), names)
        return names


@dataclass(frozen=True)
class Clause:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    guards: tuple[Guard, ...] = ()

    @property
    def loops(self) -> bool:
        return any(map(mentions_d, (*self.inputs, *self.outputs)))


def mentions_d(phrase: str) -> bool:
    return bool(re.search(r"\bd\b", phrase))


class Learner:
    def __init__(self, vocabulary: Vocabulary, probes: Sequence[Probe]) -> None:
        self._vocabulary, self._probes = vocabulary, probes
        spaces = [probe.namespace(vocabulary) for probe in probes]
        # A clause without a loop has one point for each call, whose d is None.
        self._points = [
            (probe, {**space, "d": d})
            for probe, space in zip(probes, spaces, strict=True)
            for d in (None, *range(probe.ndim))
        ]
        self._values = functools.cache(self._evaluate)
        self._guards = [
            (g, *self._truth_of(g.test)) for g in sorted(vocabulary.guards(), key=lambda g: g.cost)
        ]

    def _evaluate(self, phrase: str) -> list[Any]:
        """The phrase's value at each point, or what it raises there."""
        code, values = compile(phrase, "<draft>", "eval"), []
        for _, space in self._points:
            try:
                values.append(eval(code, space))
            except (TypeError, IndexError, ValueError) as error:
                values.append(error)
        return values

    def _truth_of(self, test: str) -> tuple[int, int]:
        """Where a guard is true, and where it cannot be evaluated."""
        values = self._values(test)
        broken = sum(1 << n for n, value in enumerate(values) if isinstance(value, Exception))
        return sum(1 << n for n, value in enumerate(values) if value) & ~broken, broken

    def _rules(self, clause: Clause) -> Iterator[tuple[int, Probe, Rule | None]]:
        """The rule that a clause gives at each point, guards aside; None if it is malformed."""
        columns = [self._values(phrase) for phrase in (*clause.inputs, *clause.outputs)]
        loops, count = clause.loops, len(clause.inputs)
        for n, ((probe, space), *placements) in enumerate(zip(self._points, *columns, strict=True)):
            if (space["d"] is not None) != loops:
                continue
            shapes = [t.shape for t in probe.sample.tensors] + [
                m.shape for m in probe.sample.traits.outputs
            ]
            if not all(
                isinstance(p, Placement) and (not p.is_shard or 0 <= p.dim < len(shape))
                for p, shape in zip(placements, shapes, strict=True)
            ):
                yield n, probe, None
            elif probe.is_offered(placements[:count]) or set(placements[:count]) == {R}:
                yield n, probe, (tuple(placements[:count]), tuple(placements[count:]))

    def _judge(self, clauses: Sequence[Clause]) -> None:
        wanted: dict[Probe, dict[Any, None]] = {probe: {} for probe in self._probes}
        for clause in clauses:
            for _, probe, rule in self._rules(clause):
                if rule:
                    wanted[probe][rule[0]] = None
        for probe, found in wanted.items():
            probe.judge(list(found))

    def _outcomes(self, clause: Clause) -> tuple[dict[int, tuple[Probe, Rule]], int]:
        """The points where the unguarded clause holds, and the mask of those where it fails."""
        good, bad = {}, 0
        for n, probe, rule in self._rules(clause):
            if rule and probe.holds(rule):
                good[n] = (probe, rule)
            else:
                bad |= 1 << n
        return good, bad

    def _open_points(self, clause: Clause) -> tuple[int, bool]:
        """The points that pass the clause's guards, and whether a guard raises on the way."""
        passing = sum(
            1 << n for n, (_, s) in enumerate(self._points) if (s["d"] is not None) == clause.loops
        )
        raises = False
        for guard in clause.guards:
            true, broken = self._truth_of(guard.test)
            raises |= bool(passing & broken)
            passing &= true
        return passing, raises

    def failing(self, clauses: Sequence[Clause]) -> list[Clause]:
        self._judge(clauses)
        opened = [(clause, *self._open_points(clause)) for clause in clauses]
        return [c for c, passing, raises in opened if raises or self._outcomes(c)[1] & passing]

    def offers(self, clause: Clause) -> set[tuple[Probe, Rule]]:
        passing = self._open_points(clause)[0]
        return {
            (probe, rule) for n, probe, rule in self._rules(clause) if rule and passing >> n & 1
        }

    def _candidates(self, probe: Probe, rule: Rule) -> Iterator[tuple[Clause, int, float]]:
        """Unguarded clauses that give this rule on this call, at which point, and how odd they are."""
        names = [*self._vocabulary.tensors, *[None] * len(rule[1])]
        for n, (at, space) in enumerate(self._points):
            if at is not probe:
                continue
            options = []
            for name, p in zip(names, (*rule[0], *rule[1]), strict=True):
                phrases = [constant(p)] * (not p.is_shard) + self._vocabulary.shards(name)
                usable = [x for x in phrases if space["d"] is not None or not mentions_d(x)]
                fitting = [(x, phrases.index(x)) for x in usable if self._values(x)[n] == p]
                options.append(fitting[: 4 if len(names) < 5 else 2])
            for picked in itertools.islice(itertools.product(*options), 128):
                phrases, count = [x for x, _ in picked], len(rule[0])
                clause = Clause(tuple(phrases[:count]), tuple(phrases[count:]))
                if clause.loops == (space["d"] is not None):
                    yield clause, n, sum(math.log1p(place) for _, place in picked) / 4

    def _best_guards(
        self, clause: Clause, seed: int, gain: int, bad: int
    ) -> tuple[float, tuple[Guard, ...]] | None:
        """Guards that shut out every bad point, and keep the seed and the most of `gain`."""
        usable = [
            each
            for each in self._guards
            if each[1] >> seed & 1 and (clause.loops or not mentions_d(each[0].test))
        ]
        best: tuple[float, tuple[Guard, ...]] | None = None

        def search(passing: int, chosen: tuple[Guard, ...]) -> None:
            nonlocal best
            score = (passing & gain).bit_count() - sum(guard.cost for guard in chosen)
            if best is not None and score <= best[0]:
                return
            if not passing & bad:
                best = (score, chosen)
            elif len(chosen) < _MOST_GUARDS:
                for guard, true, broken in usable:
                    if passing & bad & ~true and not passing & broken:
                        search(passing & true, (*chosen, guard))

        search(self._open_points(clause)[0], ())
        return best

    def learn(self, seeds: Sequence[tuple[Probe, Rule]]) -> list[Clause]:
        seeds = [
            (probe, rule)
            for probe, rule in seeds
            if all(p.op in ("", *ORDINARY) for p in (*rule[0], *rule[1]))
        ]
        candidates = {seed: list(self._candidates(*seed)) for seed in seeds}
        self._judge(list({clause: None for found in candidates.values() for clause, _, _ in found}))
        outcomes = functools.cache(self._outcomes)
        covered: set[tuple[Probe, Rule]] = set()
        clauses = []
        for seed in seeds:
            best: tuple[float, Clause] | None = None
            for clause, point, oddness in () if seed in covered else candidates[seed]:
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
                guarded = self._best_guards(clause, point, sum(1 << n for n in fresh.values()), bad)
                if guarded and (best is None or guarded[0] - oddness > best[0]):
                    best = (guarded[0] - oddness, Clause(clause.inputs, clause.outputs, guarded[1]))
            if best:
                clauses.append(best[1])
                covered |= self.offers(best[1])
        for clause in list(clauses):  # a later clause may have made an earlier one needless
            others = set().union(*(self.offers(other) for other in clauses if other is not clause))
            if self.offers(clause) <= others:
                clauses.remove(clause)
        return clauses
