"""Rechecking missing rules on varied calls, to find the condition under which each holds."""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..capture.call import OpCall
from ..capture.facts import is_inexact, names_dims
from ..capture.sample import Sample
from ..errors import ExploreError, attempt
from ..ops.evidence import evidence_for
from ..ops.investigation import Rule
from ..ops.records import CaseData, Study
from ..ops.sources import suits
from ..ops.truth.judge import Truth, as_candidates
from ..ops.worth import saved_collectives
from ..placements.notation import Mesh, show_mesh
from ..placements.pieces import local_shapes
from ..progress import Progress
from ..samples import catalog
from ..samples.edits import call_of, python_call_of
from ..samples.guesses import other_arguments
from ..samples.offered import sample_of
from ..samples.vary import Varier, with_size
from ..torchapi import schemas
from ..torchapi.sandbox import quietly, sandbox
from ..torchapi.trees import leaves
from .cover import Test, best_tests, mask_of

_CALLS, _MOST_SAMPLES = 80, 50
_ROUNDS, _CALLS_A_ROUND = 4, 50  # of new calls, on which a condition must prove itself
_OWN_SEEDS = 3
_FAILURES = 4  # of each rule, that are tried at other sizes
_found: "weakref.WeakKeyDictionary[Study, dict[Rule, str]]" = weakref.WeakKeyDictionary()


class Call(NamedTuple):
    sample: Sample
    recipe: OpCall
    mesh: Mesh
    arguments: dict[str, Any]  # those that hold no tensor
    dims: list[str]  # those of them that name dims


Predicate = tuple[str, float, Callable[[Call], Any]]  # its words, its cost, and itself


class Condition(NamedTuple):
    words: str
    met_by: Callable[[Call], bool] | None = None  # None unless it is known to cover other shapes


def _python_call(study: Study) -> OpCall | None:
    """OpInfo's own call. The sample keeps only the calls that it made, whose sizes and arguments
    are fixed."""
    sample, options = study.sample, study.options
    entries = attempt(catalog.calls_for, study.origin, options.device, options.torch_dtype)
    if not entries or study.sample_id >= len(entries):
        return None
    entry = entries[study.sample_id]
    again = sample_of(entry)
    if (again.name, again.shapes, again.args) != (sample.name, sample.shapes, sample.args):
        return None
    return python_call_of(sample, dataclasses.replace(entry, tensors=sample.tensors))


def _described(recipe: OpCall, mesh: Mesh) -> Call:
    arguments = {p.name: recipe.arguments[p.name] for p in recipe.plain_parameters}
    dims = [p.name for p in recipe.plain_parameters if names_dims(p)]
    return Call(recipe.parent, recipe, mesh, arguments, dims)


class Neighbours:
    """A sample's own call, and a stream of varied ones."""

    def __init__(self, study: Study, seed: int) -> None:
        sample, mesh = study.sample, study.mesh
        recipe = call_of(sample)
        if recipe.callee is None and sample.function is None:
            recipe = _python_call(study) or recipe
        self._python = not (recipe.callee is None or schemas.is_overload(recipe.callee))
        self.own = _described(recipe, mesh)
        self.keeps_arguments = recipe.callee is None and bool(sample.args)
        meshes = itertools.cycle([(3,), mesh, (4,), mesh] if len(mesh) == 1 else [mesh])
        varier = Varier([recipe], seed)
        first = itertools.islice(
            filter(None, map(varier.accept, other_arguments(recipe, varier.rng))), _CALLS // 2
        )
        calls = itertools.chain(first, varier.calls(_CALLS // 2, spare=100))
        self._calls = map(self._call, calls, meshes)

    def _call(self, sample: Sample, mesh: Mesh) -> Call:
        if self._python and isinstance(sample.function, OpCall):
            return _described(
                python_call_of(
                    sample, dataclasses.replace(sample.function, tensors=sample.tensors)
                ),
                mesh,
            )
        return _described(call_of(sample), mesh)

    def take(self, count: int) -> list[Call]:
        return list(itertools.islice(self._calls, count))

    def ladders(self, rule: Rule, seen: Sequence[tuple[Call, bool]]) -> Iterator[Call]:
        """Other sizes of the sharded dims, for the own call and for a few that fail with its shapes.
        Those fail by an argument, but a test of sizes might shut them out by chance."""
        shapes = _shapes(self.own)
        failing = [call for call, held in seen if not held and _shapes(call) == shapes]
        layouts = zip(shapes, rule[0], strict=True)
        sizes = {shape[p.dim] for shape, layout in layouts for p in layout if p.is_shard}
        for call, size in itertools.product([self.own, *failing[:_FAILURES]], sorted(sizes)):
            yield from (
                self._call(each, self.own.mesh)
                for n in range(2, 13)
                for each in with_size(call.sample, size, n)
            )


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [tuple(t.shape) for t in call.sample.tensors]


def _pieces(call: Call, rule: Rule) -> list[tuple[tuple[int, ...], ...]]:
    shapes = _shapes(call) + [meta.shape for meta in call.sample.traits.outputs]
    return [
        local_shapes(s, x, call.mesh) or ()
        for s, x in zip(shapes, (*rule[0], *rule[1]), strict=True)
    ]


def _about_shapes(own: Call, rule: Rule) -> Iterator[Predicate]:
    shapes = _shapes(own)
    places = [(i, d) for i, shape in enumerate(shapes) for d in range(len(shape))]
    ranks = " and ".join(str(len(shape)) for shape in shapes)

    def size(call: Call, i: int, d: int) -> int | None:
        shape = _shapes(call)[i]
        return shape[d] if d < len(shape) else None

    def has_size(place: tuple[int, int], n: int | None, call: Call) -> bool:
        return size(call, *place) == n

    def same_size(a: tuple[int, int], b: tuple[int, int], call: Call) -> bool:
        return size(call, *a) == size(call, *b)

    def even(count: int | None, call: Call) -> bool:
        return all(len(set(held)) == 1 for held in _pieces(call, rule)[:count])

    yield (
        "no shard is empty",
        0.5,
        lambda c: not any(0 in s for held in _pieces(c, rule) for s in held),
    )
    yield "even shards", 1, functools.partial(even, len(shapes))
    yield "even shards of inputs and outputs", 1.2, functools.partial(even, None)
    yield (
        f"inputs of {ranks} dim(s)",
        1,
        lambda c: list(map(len, _shapes(c))) == list(map(len, shapes)),
    )
    yield "inputs of one shape", 1.5, lambda c: len(set(_shapes(c))) == 1
    yield "no dim of size 1", 1.5, lambda c: not any(1 in shape for shape in _shapes(c))
    yield "floating-point inputs", 1, lambda c: all(is_inexact(t.dtype) for t in c.sample.tensors)
    dtypes = [t.dtype for t in own.sample.tensors]
    yield "the sample's dtypes", 1.5, lambda c: [t.dtype for t in c.sample.tensors] == dtypes
    yield "contiguous inputs", 3, lambda c: all(t.is_contiguous() for t in c.sample.tensors)
    yield f"a mesh of {show_mesh(own.mesh)}", 3, lambda c: c.mesh == own.mesh
    for place in places:
        n = size(own, *place)
        words = f"dim {place[1]} of input {place[0]} has size {n}"
        yield words, 2 if n == 1 else 5, functools.partial(has_size, place, n)
    for a, b in itertools.combinations(places, 2):
        words = f"dim {a[1]} of input {a[0]} is as long as dim {b[1]} of input {b[0]}"
        yield words, 2.5, functools.partial(same_size, a, b)
    yield "the sample's shapes", 8, lambda c: _shapes(c) == shapes


@dataclass(frozen=True)
class _Above:
    """Whether an argument is a finite number above `low`."""

    key: str
    low: float

    def __call__(self, call: Call) -> bool:
        value: Any = call.arguments.get(self.key)
        return type(value) in (int, float) and self.low < value < torch.inf


def _about_arguments(own: Call, rule: Rule) -> Iterator[Predicate]:
    sharded = {p.dim for layout in rule[0][:1] for p in layout if p.is_shard}
    dims = own.dims

    def about(key: str) -> Iterator[Predicate]:
        value, label = (
            own.arguments[key],
            f"argument {key[3:]}" if key.startswith("arg") else f"`{key}`",
        )

        def given(call: Call) -> Any:
            return call.arguments.get(key)

        def named(call: Call) -> set[int]:
            ndim = max(1, call.sample.tensors[0].ndim)
            return {d % ndim for d in leaves(given(call)) if d is not None} or set(range(ndim))

        def divides_shards(call: Call) -> bool:
            steps = [n for n in leaves(given(call)) if type(n) is int and n > 0]
            return all(
                piece[p.dim] % math.lcm(*steps) == 0
                for held, layout in zip(_pieces(call, rule), rule[0], strict=False)
                for piece, p in itertools.product(held, layout)
                if p.is_shard
            )

        if key not in dims and sharded and any(type(n) is int and n > 1 for n in leaves(value)):
            yield f"each shard's size is a multiple of {label}", 2, divides_shards
        if key in dims and sharded:
            yield f"{label} is not sharded", 0.5, lambda c: not named(c) & sharded
            yield f"{label} is sharded", 0.5, lambda c: named(c) >= sharded
            yield f"{label} comes after the sharded dim", 1, lambda c: min(named(c)) > max(sharded)
        if key in dims:
            yield (
                f"{label} names the dim(s) {sorted(named(own))}",
                1.5,
                lambda c: named(c) == named(own) and (given(c) == []) == (value == []),
            )
        elif type(value) in (int, float):
            yield f"{label} > 0", 1, _Above(key, 0)
            yield f"{label} is finite", 0.5, _Above(key, -torch.inf)
        yield (
            f"{label} is {value!r}",
            1 if isinstance(value, (bool, str)) or value is None else 2,
            lambda c: given(c) == value,
        )

    for key in own.arguments:
        yield from about(key)
    yield "the sample's other arguments", 6, lambda c: c.arguments == own.arguments


def judged(rules: Sequence[Rule], call: Call, seed: int) -> dict[Rule, bool]:
    """Whether each rule holds, of those that can be stated and tested for this call."""
    fitting = [rule for rule in rules if suits(rule, call.sample, call.mesh)]
    found = Truth(call.sample, call.mesh, seed).judge(as_candidates(fitting)) if fitting else {}
    return {rule: found[rule[0]].holds(rule[1]) for rule in fitting if not found[rule[0]].untested}


def _condition(rule: Rule, seen: Sequence[tuple[Call, bool]]) -> Condition:
    """The cheapest that fits what was seen. The first call is the sample's own."""
    calls, good = [call for call, _ in seen], mask_of(holds for _, holds in seen)
    predicates = [*_about_arguments(calls[0], rule), *_about_shapes(calls[0], rule)]
    tests = [
        Test((words, test), cost, mask_of(map(test, calls))) for words, cost, test in predicates
    ]
    tests = sorted((test for test in tests if test.true & 1), key=lambda test: test.cost)
    everywhere = (1 << len(calls)) - 1
    while True:
        found = best_tests(tests, everywhere, good, everywhere & ~good, most=4)
        chosen = [test.label for test in found[1]] if found else []
        met = [call for call in calls if all(test(call) for _, test in chosen)]
        # One value does not speak for a range: the op may be random, and so untested, on the others.
        unproven = [
            test
            for _, test in chosen
            if isinstance(test, _Above) and len({call.arguments[test.key] for call in met}) < 2
        ]
        if not unproven:
            break
        tests = [test for test in tests if test.label[1] not in unproven]

    def met_by(call: Call) -> bool:
        return suits(rule, call.sample, call.mesh) and all(test(call) for _, test in chosen)

    if found is None or all(_shapes(call) == _shapes(calls[0]) for call in met):
        return Condition("seen to hold only for this sample's shapes")
    return Condition(", ".join(words for words, _ in chosen), met_by)


def conditions_of(study: Study, rules: Sequence[Rule]) -> dict[Rule, Condition]:
    """Call it inside a sandbox. A condition is picked to fit the calls seen so far, and may do so
    by chance, so it stands only once new calls have failed to refute it."""
    seed = study.options.seed + 1
    neighbours = Neighbours(study, seed)
    found: dict[Rule, Condition] = {}
    for other in range(seed, seed + _OWN_SEEDS):
        holds = judged([rule for rule in rules if rule not in found], neighbours.own, other)
        for rule in rules:
            if rule not in holds:
                found.setdefault(rule, Condition("not rechecked: no trial gave a result"))
            elif not holds[rule]:
                found[rule] = Condition("it is false: other data of the same call refute it")
    seen = {rule: [(neighbours.own, True)] for rule in rules if rule not in found}
    waiting = list(seen)
    for count in (_CALLS, *[_CALLS_A_ROUND] * _ROUNDS):
        refuted = set()
        for call in neighbours.take(count) if waiting else ():
            for rule, held in judged(waiting, call, seed).items():
                seen[rule].append((call, held))
                met_by = found[rule].met_by if rule in found else None
                if met_by and not held and met_by(call):
                    refuted.add(rule)
        for rule in waiting if count == _CALLS else ():
            for call in list(neighbours.ladders(rule, seen[rule])):
                seen[rule] += [(call, held) for held in judged([rule], call, seed).values()]
        new = {r: _condition(r, seen[r]) for r in waiting if r in refuted or r not in found}
        found |= new
        waiting = [rule for rule, each in new.items() if each.words and each.met_by]
    for rule in waiting:
        count = sum(held for _, held in seen[rule])
        found[rule] = Condition(f"none found: it holds on {count} of {len(seen[rule])} calls")
    for rule, (words, met_by) in found.items():
        parts = [words, "the sample's arguments" if met_by and neighbours.keeps_arguments else ""]
        found[rule] = Condition(", ".join(filter(None, parts)) or "always", met_by)
    return found


def _recheck(case: CaseData, rules: Sequence[Rule]) -> dict[Rule, str]:
    with evidence_for(case):
        return {rule: each.words for rule, each in conditions_of(case.study, rules).items()}


def _saves(case: CaseData) -> str:
    saved = saved_collectives(case.finding, case.row.output)
    if saved:
        return ", ".join(saved)
    failing = {"wrong": "goes wrong", "diverges": "diverges"}.get(case.finding.dispatch, "raises")
    return f"a redistribution by hand, as DTensor {failing}"


def describe_missing(
    cases: Sequence[CaseData], recheck: bool | None
) -> tuple[list[str], list[str]]:
    """For each case, the condition under which its rule holds and the collectives that it would
    save; "" unless the rule is missing."""
    missing = {
        case: (case.finding.source, case.row.output)
        for case in cases
        if case.row.verdict == "missing"
    }
    waiting: dict[Study, list[CaseData]] = {}
    for case, rule in missing.items():
        if rule not in _found.get(case.study, ()):
            waiting.setdefault(case.study, []).append(case)
    unknown, failed = "not rechecked: pass recheck=True", {}
    if recheck or (recheck is None and len(waiting) <= _MOST_SAMPLES):
        with Progress("Rechecking missing rules", len(waiting)) as progress:
            for study, own in waiting.items():
                try:
                    with sandbox():
                        _found.setdefault(study, {}).update(
                            quietly(
                                functools.partial(_recheck, own[0], [missing[case] for case in own])
                            )
                        )
                except ExploreError as error:
                    failed[study] = f"not rechecked: {error}"
                progress.advance(1)
    conditions = [
        _found.get(case.study, {}).get(missing[case], failed.get(case.study, unknown))
        if case in missing
        else ""
        for case in cases
    ]
    return conditions, [_saves(case) if case in missing else "" for case in cases]
