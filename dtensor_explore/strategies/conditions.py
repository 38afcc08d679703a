"""What `rules()` says of a missing rule: when it holds beyond its sample, and what it saves."""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from ..calls.call import Call
from ..engine.case_replay import replay_of
from ..engine.records import CaseData, SampleInfo
from ..engine.sources import rule_fits_sample
from ..engine.verdicts import saved_collectives
from ..errors import ExploreError, attempt
from ..placements.notation import Layouts
from ..placements.pieces import local_shapes
from ..progress import Progress
from ..samples import catalog
from ..samples.catalog import sample_of
from ..samples.changes import call_of, is_quantity, python_call_of
from ..table.case import cases_of
from ..table.summary import rules
from ..torchapi.sandbox import sandbox, with_python_warnings
from ..torchapi.trees import leaves
from .clauses import Examples, find_guards
from .learner import Predicate, in_words
from .probe import NearbyCalls, Probe, Rule
from .vocabulary import Point, Vocabulary, label

_MOST_SAMPLES = 50  # that are rechecked without being asked for
_VARIED_CALLS = 50
_OTHER_SEEDS = 3  # under which the sample's own call is tried again
_known: "weakref.WeakKeyDictionary[SampleInfo, dict[Rule, str]]" = weakref.WeakKeyDictionary()


class Condition(NamedTuple):
    """When a missing rule holds, in words and as a test of a call."""

    words: str
    met_by: Callable[[Probe], bool] | None = None  # None unless it is known to cover other shapes


@dataclass(frozen=True, eq=False)
class FixedClause:
    """A missing rule, as a clause that gives the same rule for every call."""

    rule: Rule
    own: Probe  # the sample's call
    loops = False

    def rule_at(self, point: Point) -> Rule | None:
        return (
            self.rule if rule_fits_sample(self.rule, point.probe.sample, point.probe.mesh) else None
        )

    def predicates(self, vocabulary: Vocabulary) -> list[Predicate]:
        """Dims are counted in the first input that is sharded."""
        dims = [sorted({str(p.dim) for p in layout if p.is_shard}) for layout in self.rule.source]
        return vocabulary.predicates(tuple(next(filter(None, dims), ())))

    def size_predicates(self, vocabulary: Vocabulary) -> list[Predicate]:
        return self._own_predicates

    @functools.cached_property
    def _own_predicates(self) -> list[Predicate]:
        """Those that need the shards' sizes or the sample, which no draft can speak of."""
        source, probe = self.rule.source, self.own
        predicates = [
            Predicate("no shard is empty", lambda p: 0 not in leaves(self._sizes(p, source)), 0.8),
            Predicate("even shards", lambda p: self._are_even(p, source), 1),
            Predicate(
                "even shards of inputs and outputs",
                lambda p: self._are_even(p, sum(self.rule, ())),
                3,
            ),
            Predicate("no dim of size 1", lambda p: 1 not in leaves(p.probe.shapes), 2),
            Predicate(
                "contiguous inputs",
                lambda p: all(t.is_contiguous() for t in p.probe.call.tensors),
                3,
            ),
            Predicate("the sample's mesh", lambda p: p.probe.mesh == probe.mesh, 4),
            Predicate(
                "the sample's arguments", lambda p: p.probe.sample.args == probe.sample.args, 6
            ),
        ]
        for parameter in filter(is_quantity, probe.call.plain_parameters):
            if any(type(n) is int and n > 1 for n in leaves(probe.call.arguments[parameter.name])):
                words = f"each shard's size is a multiple of {label(parameter)}"
                predicates.append(
                    Predicate(words, functools.partial(self._fit_steps, parameter.name), 1.5)
                )
        return predicates

    def _sizes(self, point: Point, layouts: Layouts) -> list[list[int]]:
        """For each sharded dim of the inputs, and then of the outputs, its size on each rank."""
        probe = point.probe
        if self.rule_at(point) is None:
            return []
        shapes = [*probe.shapes, *(meta.shape for meta in probe.sample.traits.outputs)]
        return [
            [piece[placement.dim] for piece in local_shapes(shape, layout, probe.mesh) or ()]
            for shape, layout in zip(shapes, layouts, strict=False)
            for placement in layout
            if placement.is_shard
        ]

    def _are_even(self, point: Point, layouts: Layouts) -> bool:
        return all(len(set(sizes)) == 1 for sizes in self._sizes(point, layouts))

    def _fit_steps(self, name: str, point: Point) -> bool:
        steps = [n for n in leaves(point.probe.call.arguments[name]) if type(n) is int and n > 0]
        sizes = itertools.chain(*self._sizes(point, self.rule.source))
        return all(size % math.lcm(*steps) == 0 for size in sizes)


def call_to_vary(sample_info: SampleInfo) -> Call:
    """The sample's call. For a chain of ops from OpInfo, that is OpInfo's own Python call, since
    the sample keeps only the calls that it made, whose sizes and arguments are fixed."""
    sample, options = sample_info.sample, sample_info.options
    call = call_of(sample)
    if call.callee is not None or sample.function is not None:
        return call
    offered = (
        attempt(catalog.calls_for, sample_info.origin, options.device, options.torch_dtype) or []
    )
    for each in offered[sample_info.sample_id : sample_info.sample_id + 1]:
        again = sample_of(each)
        if (again.name, again.shapes, again.args) == (sample.name, sample.shapes, sample.args):
            return python_call_of(sample, dataclasses.replace(each, tensors=sample.tensors))
    return call


def conditions_of(sample_info: SampleInfo, rules: Sequence[Rule]) -> dict[Rule, Condition]:
    """Call it inside a sandbox."""
    call, seed = call_to_vary(sample_info), sample_info.options.seed + 1
    found: dict[Rule, Condition] = {}
    for other in reversed(range(seed, seed + _OTHER_SEEDS)):
        probe = Probe(call, sample_info.sample, sample_info.mesh, other)
        probe.judge(rules)
        for rule in rules:
            if probe.holds(rule) is False:
                found[rule] = Condition("it is false: other data of the same call refute it")
            elif probe.holds(rule) is None:
                found.setdefault(rule, Condition("not rechecked: too few trials decided it"))
    clauses = [FixedClause(rule, probe) for rule in rules if rule not in found]
    if not clauses:
        return found
    neighbours = NearbyCalls([probe], seed)
    taught = [probe, *neighbours.other_kinds(probe), *neighbours.other_ranks(probe)]
    examples = Examples(Vocabulary(taught), taught)
    guards = find_guards({clause: [0] for clause in clauses}, examples, neighbours, _VARIED_CALLS)
    for clause in clauses:
        outcomes = examples.outcomes(clause)
        if examples.shapes_at(outcomes.good) == 1:
            found[clause.rule] = Condition("seen to hold only for this sample's shapes")
        elif not guards[clause]:
            good = outcomes.good.bit_count()
            bad = outcomes.bad.bit_count()
            found[clause.rule] = Condition(f"none found: it holds on {good} of {good + bad} calls")
        else:
            guard = guards[clause][0]
            if call.callee is None and sample_info.sample.args:  # they could not be varied
                guard += (Predicate("the sample's arguments", lambda _: True),)
            met_by = functools.partial(_meets, clause, guard, examples.vocabulary)
            found[clause.rule] = Condition(in_words(guard), met_by)
    return found


def _meets(
    clause: FixedClause, guard: Sequence[Predicate], vocabulary: Vocabulary, probe: Probe
) -> bool:
    point = Point(probe, None, vocabulary.scope(probe))
    return clause.rule_at(point) is not None and all(predicate.test(point) for predicate in guard)


def _recheck(cases: Sequence[CaseData]) -> dict[Rule, str]:
    """Of the missing rules of one sample."""
    with replay_of(cases[0]):
        found = conditions_of(cases[0].sample_info, list(map(_rule_of, cases)))
    return {rule: condition.words for rule, condition in found.items()}


def _rule_of(case: CaseData) -> Rule:
    return Rule(case.source_result.source, case.row.output)


def conditions(cases: Sequence[CaseData], recheck: bool | None) -> list[str]:
    """For each case of a missing rule, the condition under which it holds."""
    waiting: dict[SampleInfo, list[CaseData]] = {}
    for case in cases:
        if _rule_of(case) not in _known.get(case.sample_info, ()):
            waiting.setdefault(case.sample_info, []).append(case)
    unknown = dict.fromkeys(waiting, "not rechecked: pass recheck=True")
    if recheck or (recheck is None and len(waiting) <= _MOST_SAMPLES):
        with Progress("Rechecking missing rules", len(waiting)) as progress:
            for sample_info, own in waiting.items():
                try:
                    with sandbox():
                        _known.setdefault(sample_info, {}).update(
                            with_python_warnings(functools.partial(_recheck, own))
                        )
                except ExploreError as error:
                    unknown[sample_info] = f"not rechecked: {error}"
                progress.advance(1)
    return [
        _known.get(case.sample_info, {}).get(_rule_of(case)) or unknown[case.sample_info]
        for case in cases
    ]


def saved_by_rule(case: CaseData) -> str:
    """What DTensor sends today, and would not with the missing rule."""
    saved = saved_collectives(case.source_result, case.row.output)
    if saved:
        return ", ".join(saved)
    failing = {"wrong": "goes wrong", "diverges": "diverges"}.get(
        case.source_result.dispatch, "raises"
    )
    return f"a redistribution by hand, as DTensor {failing}"


def usefulness(case: CaseData) -> tuple[int, ...]:
    """Lowest for the missing rule that is most worth adding: shards, then P(sum), then the other
    partials; and among those, the one that saves the largest share of its inputs' bytes."""
    rule, source_result = _rule_of(case), case.source_result
    placements = [p for layout in (*rule.source, *rule.output) for p in layout]
    if rule.reduce_ops <= {"sum"}:
        rank = len(rule.reduce_ops)
    else:
        rank = 2 if rule.reduce_ops <= {"sum", "avg"} else 3
    is_odd = any(p.op in ("min", "max") or p.kind.startswith("_") for p in placements)
    whole = sum(t.numel() * t.element_size() for t in case.sample_info.sample.tensors)
    saved = saved_collectives(source_result, rule.output)
    if saved is None:  # DTensor cannot run it at all
        return rank, is_odd, -1000, 0
    return rank, is_odd, -100 * (source_result.run.comm_bytes or 0) // max(1, whole), -len(saved)


def described_rules(frame: pd.DataFrame, recheck: bool | None) -> pd.DataFrame:
    table = rules(frame)
    cases = cases_of(table)
    places = [i for i, case in enumerate(cases) if case.row.verdict == "missing"]
    useful_first = sorted(places, key=lambda i: usefulness(cases[i]))
    order = list(range(len(cases)))
    condition = [""] * len(cases)
    saved = [""] * len(cases)
    found = conditions([cases[i] for i in useful_first], recheck)
    for place, i, words in zip(places, useful_first, found, strict=True):
        order[place] = i
        condition[place] = words
        saved[place] = saved_by_rule(cases[i])
    text = table["rule"].dtype
    ordered = table.iloc[order].reset_index(drop=True)
    return ordered.assign(
        condition=pd.array(condition, dtype=text), saves=pd.array(saved, dtype=text)
    )
