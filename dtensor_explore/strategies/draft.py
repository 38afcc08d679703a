"""`df.dx.draft()`: a strategy for the valid rules, checked before it is returned."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..capture import stand_ins
from ..capture.facts import names_dims
from ..capture.pysource import comment
from ..capture.sample import Sample, as_aten_call
from ..errors import ExploreError
from ..ops.options import Options
from ..ops.records import VARIED, CaseData
from ..ops.subjects import Subject, explore_subjects
from ..placements.notation import Layouts, R, show
from ..placements.options import is_rare
from ..progress import Progress
from ..samples.edits import call_of
from ..samples.vary import LONG, Varier, with_size
from ..text import Code
from ..torchapi import registry, schemas
from ..torchapi.imports import imports_for, with_what_it_needs
from ..torchapi.sandbox import quietly, sandbox
from . import source
from .factors import factor_form
from .induction import Clause, Learner
from .probe import Probe, Rule
from .try_rule import try_rule
from .vocabulary import Vocabulary, arguments_of, tensor_terms

FORMS = ("register_sharding", "single_dim")
_MOST_SEEDS = 8  # samples of one kind whose rules are generalised
_TO_LEARN_FROM, _TO_CHECK_ON, _ROUNDS = 70, 300, 6
_WORLDS = (2, 2, 3, 2, 4)
_SHARES = 7  # so many calls to check on go through all the trials between them


@dataclass
class _Kind:
    """The calls of one op that have the same tensors, and what was learnt from them."""

    vocabulary: Vocabulary
    learner: Learner
    clauses: list[Clause]
    seeds: list[Probe]
    checked: list[Probe]
    notes: list[str] = field(default_factory=list)


def _seed_samples(samples: Sequence[Sample]) -> list[Sample]:
    """The richest few, and one for each further set of arguments that cannot be guessed."""
    ranked = sorted(samples, key=lambda s: -s.long_dims)
    by_outline = {(tuple(t.ndim for t in s.tensors), s.args): s for s in reversed(ranked)}
    distinct = [sample for sample in ranked if sample in by_outline.values()]
    by_args = {sample.args: sample for sample in reversed(distinct)}
    return list(dict.fromkeys([*distinct[:_MOST_SEEDS], *by_args.values()]))[: 3 * _MOST_SEEDS]


def _has_every_output(sample: Sample) -> bool:
    return schemas.returns_list(sample.op) or len(sample.traits.outputs) == len(
        schemas.return_types(sample.op)
    )


def _is_ordinary(probe: Probe, seed: Probe) -> bool:
    """Whether its rules are worth generalising too: it differs in flags, dims or ranks alone."""
    pairs = zip(
        arguments_of(probe.sample).values(),
        arguments_of(seed.sample).values(),
        schemas.parameters(seed.sample.op),
        strict=True,
    )
    return all(n > 1 for t in probe.sample.tensors for n in t.shape) and all(
        own.dtype == theirs.dtype
        if isinstance(own, torch.Tensor)
        else names_dims(p) or "bool" in p.type or "Tensor" in p.type or own == theirs
        for own, theirs, p in pairs
    )


def _witnesses(learner: Learner, clauses: Sequence[Clause]) -> Iterator[tuple[Probe, int]]:
    """For each clause that shards, the first call that it serves, with each size that it shards."""
    for clause in clauses:
        offers = learner.offers(clause)
        served = {probe for probe, _ in offers}
        first = next((probe for probe in learner.probes if probe in served), None)
        sizes = {
            shape[p.dim]
            for probe, rule in offers
            if probe is first
            for shape, p in zip(probe.shapes, rule[0], strict=False)
            if p.is_shard
        }
        yield from ((first, size) for size in sorted(sizes) if first)


def _learn(samples: Sequence[Sample], single_dim: bool, progress: Progress) -> _Kind:
    """Learn, check on calls not seen yet, and learn again from any that the clauses fail on."""
    samples = _seed_samples(samples)
    varier, worlds = Varier(list(map(call_of, samples)), long_dims=True), itertools.cycle(_WORLDS)
    tensors = tensor_terms(arguments_of(samples[0]))

    numbers = itertools.count()

    def is_alike(call: Sample) -> bool:
        return (
            call.single and _has_every_output(call) and tensor_terms(arguments_of(call)) == tensors
        )

    def alike(calls: Iterator[Sample]) -> Iterator[Probe]:
        for call, n in zip(filter(is_alike, calls), numbers, strict=False):
            step = 1 if n < _TO_LEARN_FROM else _SHARES
            yield Probe(call, next(worlds), slice(n % step, None, step))

    seeds = [Probe(sample, 2) for sample in samples]
    near, far = (
        alike(varier.one_change()),
        alike(itertools.islice(varier.at_random(), 20 * _TO_CHECK_ON)),
    )
    taught = (
        seeds + list(itertools.islice(near, _TO_LEARN_FROM - 20)) + list(itertools.islice(far, 20))
    )
    wanted = [(probe, rule) for probe in seeds for rule in probe.valid_rules()]
    ordinary = [probe for probe in taught[len(seeds) :] if _is_ordinary(probe, seeds[0])]
    wanted += [
        (probe, rule) for probe in ordinary[:12] for rule in probe.valid_rules(shards_only=True)
    ]
    # These differ from a seed in length alone, so no guard can shut them out by chance.
    longer = (
        call
        for sample in samples[:2]
        for n in {n for t in sample.tensors for n in t.shape if n > 1}
        for call in with_size(sample, n, LONG + n % 2)
    )
    taught += [Probe(call, 2) for call in filter(is_alike, longer)]
    checked = taught + list(itertools.islice(near, 100))
    checked += itertools.islice(far, max(100, _TO_CHECK_ON + len(seeds) - len(checked)))
    climbed: set[tuple[Probe, int]] = set()
    for _ in range(_ROUNDS):
        vocabulary = Vocabulary([probe.sample for probe in checked], single_dim)
        pupil = Learner(vocabulary, taught)
        clauses = pupil.learn(wanted)
        # Few random calls pass a narrow guard, so each clause also meets near ones that do.
        for witness, size in _witnesses(pupil, clauses):
            if (witness, size) not in climbed:
                climbed.add((witness, size))
                ladder = filter(
                    is_alike, (c for n in range(2, 13) for c in with_size(witness.sample, size, n))
                )
                checked += [Probe(call, witness.world, slice(0)) for call in ladder]
        learner = Learner(vocabulary, checked)
        failures = learner.failures(clauses)
        progress.advance(1 / _ROUNDS)
        if not failures:
            break
        taught = list(
            dict.fromkeys([*taught, *(p for probes in failures.values() for p in probes[:6])])
        )
        unseen = len(checked)
        checked = checked + list(
            itertools.islice(far, 40)
        )  # so the next clauses meet new calls too
    else:
        checked = checked[:unseen]
    kind = _Kind(vocabulary, learner, [c for c in clauses if c not in failures], seeds, checked)
    if len(checked) - len(seeds) < _TO_CHECK_ON and varier.refusals:
        kind.notes.append(f"The op takes few other calls. It rejects one with {varier.refusals[0]}")
    return kind


def _in_factors(kind: _Kind) -> str:
    seed = kind.seeds[0]
    rules = {
        rule
        for clause in kind.clauses
        for probe, rule in kind.learner.offers(clause)
        if probe is seed
    }
    form = factor_form(rules, list(map(len, seed.shapes)), list(map(str, kind.vocabulary.tensors)))
    return form and f"In factors, for {seed.sample.given}: {form}."


def _under_draft(op: schemas.Overload, code: str, samples: Sequence[Sample]) -> list[CaseData]:
    """The samples' rows, with DTensor using the draft's function."""
    names: dict[str, Any] = {}
    exec(f"{imports_for(code)}\n{code}", names)
    subjects = [Subject(i, sample) for i, sample in enumerate(samples)]
    with try_rule(op, names[source.function_name(op)], schema_info=registry.full_schema_info(op)):
        blocks = explore_subjects(str(op), subjects, len(subjects), Options(), 400).blocks
    return [CaseData(study, finding, row) for study, finding, rows in blocks for row in rows]


def _as_rule(inputs: Layouts, outputs: Layouts) -> Rule:
    return tuple(layout[0] for layout in inputs), tuple(layout[0] for layout in outputs)


def _drop_what_dtensor_gets_wrong(kind: _Kind, cases: Sequence[CaseData]) -> bool:
    """A true rule can still go wrong in DTensor's hands, on the way to its inputs."""
    before = len(kind.clauses)
    for case in cases:
        finding = case.finding
        probe = next((p for p in kind.seeds if p.sample is case.study.sample), None)
        if probe and case.row.verdict == "incorrect":
            used = (
                probe,
                _as_rule(
                    finding.target or finding.source,
                    case.row.output[: len(probe.shapes) - len(finding.source)],
                ),
            )
            if guilty := [c for c in kind.clauses if used in kind.learner.offers(c)]:
                kind.clauses = [clause for clause in kind.clauses if clause not in guilty]
                rule = f"{show(finding.target)} -> {show(case.row.output)}"
                kind.notes.append(
                    f"Left out {rule}: from {show(finding.source)}, {case.row.reason}."
                )
    return len(kind.clauses) < before


def _rule_raises(case: CaseData) -> bool:
    """An op that writes to an input cannot move it, so it may refuse all but replicas."""
    finding = case.finding
    may_refuse = case.study.sample.mutated and set(finding.source) != {(R,)}
    return bool(finding.source) and finding.result is None and not may_refuse


def _report(
    kinds: Sequence[_Kind], cases: Sequence[CaseData], table: Sequence[CaseData], total: int
) -> list[str]:
    probes = [probe for kind in kinds for probe in kind.checked]
    seeds = sum(len(kind.seeds) for kind in kinds)
    ranks = sorted({probe.ndim for probe in probes})
    uneven = sum(
        any(n % p.world for t in p.sample.tensors for n in t.shape if n > 1) for p in probes
    )
    longest = max(n for p in probes for t in p.sample.tensors for n in (1, *t.shape))
    worlds = ", ".join(map(str, sorted({probe.world for probe in probes})))
    lines = [
        f"Drafted from {seeds} of the table's {total} sample(s), and checked on those and "
        f"{len(probes) - seeds} other calls: tensors of {ranks[0]} to {ranks[-1]} dims, "
        f"sizes up to {longest}, other arguments, {uneven} calls with uneven shards, world sizes {worlds}. "
        "The samples also ran through DTensor with this rule.",
        *(note for kind in kinds for note in kind.notes),
    ]
    remarks = {
        "Left out, as no general form of it passed the checks": [
            c for c in cases if c.row.verdict == "missing"
        ],
        "Left out, as it needs a placement that drafts do not use": [
            c
            for c in table
            if c.row.verdict == "correct"
            and any(is_rare(p) for layout in (*c.source, *c.row.output) for p in layout)
        ],
        "DTensor goes wrong here whatever the rule": [
            c for c in cases if c.row.verdict == "incorrect"
        ],
    }
    for remark, found in remarks.items():
        for rule, case in {case.rule: case for case in found}.items():
            sample = case.study.sample
            lines.append(f"{remark}: {rule} on {sample.given}.")
    return lines


def _draft_op(op: schemas.Overload, table: Sequence[CaseData], single_dim: bool) -> str:
    listed = schemas.returns_list(op)
    if listed and schemas.stem(op).startswith("_foreach"):
        raise ExploreError(
            f"DTensor applies the rule of {op} to one tensor at a time: draft the plain op."
        )
    if set(schemas.return_types(op)) != {"Tensor"} and not listed:
        raise ExploreError(f"{op} returns neither tensors nor a list of them, which a draft needs.")
    remarks = (
        ["Not every torch takes a list of outputs in single-dim form, so this is in the other."]
        if listed and single_dim
        else []
    )
    single_dim = single_dim and not listed
    stand_ins.provide([op])
    try_rule(op, [])  # refuses an op that no rule can serve
    samples = [
        as_aten_call(s, every_output=True) for s in dict.fromkeys(c.study.sample for c in table)
    ]
    by_tensors: dict[Any, list[Sample]] = {}
    for sample in samples:
        if not _has_every_output(sample) or sample.traits.untestable:
            raise ExploreError(
                f"An output of {op} is None or cannot be tested, so it gets no draft."
            )
        by_tensors.setdefault(tensor_terms(arguments_of(sample)), []).append(sample)
    with Progress(f"Drafting {op}", len(by_tensors)) as progress:
        kinds = [_learn(group, single_dim, progress) for group in by_tensors.values()]
    while True:
        code = source.function_source(
            op, [(kind.vocabulary, kind.clauses) for kind in kinds], single_dim
        )
        cases = _under_draft(
            op,
            code,
            samples[:32]
            + [p.sample for k in kinds for p in k.seeds if p.sample not in samples[:32]],
        )
        if not any([_drop_what_dtensor_gets_wrong(kind, cases) for kind in kinds]):  # noqa: C419 (all must run)
            break
    if broken := next(filter(_rule_raises, cases), None):
        raise ExploreError(f"DTensor cannot use a draft for {op}: {broken.finding.reason}")
    notes = "\n".join(
        map(
            comment,
            filter(
                None,
                [
                    *_report(kinds, cases, table, len(samples)),
                    *remarks,
                    *map(_in_factors, kinds[:1]),
                ],
            ),
        )
    )
    return f"{notes}\n{source.registration(op, code, single_dim)}"


def draft(table: Sequence[CaseData], form: str) -> Code:
    if form not in FORMS:
        raise ExploreError(f"A draft's form is {' or '.join(map(repr, FORMS))}, not {form!r}.")
    cases = [case for case in table if case.row.valid is not None and case.study.made_by != VARIED]
    with sandbox():
        by_op: dict[schemas.Overload, list[CaseData]] = {}
        for case in cases:
            if case.study.sample.single:
                by_op.setdefault(case.study.sample.op, []).append(case)
        composite = list(dict.fromkeys(c.study.sample for c in cases if not c.study.sample.single))
        inner = ", ".join(
            dict.fromkeys(str(op) for sample in composite for op in sample.traits.ops)
        )
        if not by_op:
            why = (
                f"its calls are made of several ops. Explore one of them: {inner}"
                if inner
                else "it has no tested rows"
            )
            raise ExploreError(f"A strategy belongs to one op, and this table gives none: {why}.")
        parts = [
            quietly(functools.partial(_draft_op, op, found, form == "single_dim"))
            for op, found in by_op.items()
        ]
    if composite:
        parts.append(
            comment(f"Not drafted: {len(composite)} sample(s) that turn into {inner}.") + "\n"
        )
    return Code(with_what_it_needs(parts))
