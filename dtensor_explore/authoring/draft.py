"""`df.dx.draft()`: a strategy for the valid rules, checked before it is returned."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ..errors import ExploreError
from ..internals import registry, schemas
from ..internals.sandbox import sandbox
from ..placements.notation import Layouts, R, show
from ..progress import Progress
from ..pysource import comment
from ..samples.sample import Sample, as_aten_call
from ..table.case import Case
from ..table.frame import cases_of
from ..table.options import Options
from ..table.subjects import Subject, explore_subjects
from ..text import Code
from . import source
from .induction import Clause, Learner, Probe, Rule
from .probes import Prober, arguments_of
from .try_rule import try_rule
from .vocabulary import Vocabulary, tensor_names

FORMS = ("register_sharding", "single_dim")
_MOST_SEEDS = 8  # samples of one kind whose rules are generalised
_BATCH, _ROUNDS = 40, 4
_WORLDS = (2, 2, 3, 2, 4)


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
    ranked = sorted(samples, key=lambda s: -sum(n > 1 for t in s.tensors for n in t.shape))
    by_outline = {(tuple(t.ndim for t in s.tensors), s.args): s for s in reversed(ranked)}
    distinct = [sample for sample in ranked if sample in by_outline.values()]
    by_args = {sample.args: sample for sample in reversed(distinct)}
    return list(dict.fromkeys([*distinct[:_MOST_SEEDS], *by_args.values()]))[: 3 * _MOST_SEEDS]


def _learn(samples: Sequence[Sample], single_dim: bool, progress: Progress) -> _Kind:
    """Learn, check on calls not seen yet, and learn again from any that the clauses fail on."""
    samples = _seed_samples(samples)
    prober, worlds = Prober(samples), itertools.cycle(_WORLDS)
    seeds = [Probe(sample, 2) for sample in samples]
    wanted = [(probe, rule) for probe in seeds for rule in probe.valid_rules()]
    probes = seeds + [Probe(sample, 2) for sample in prober.one_change_at_a_time()]
    probes += [Probe(sample, next(worlds)) for sample in prober.at_random(_BATCH)]
    for _ in range(_ROUNDS):
        vocabulary = Vocabulary(
            samples[0].op, [probe.arguments for probe in probes], not single_dim
        )
        clauses = Learner(vocabulary, probes).learn(wanted)
        probes += [Probe(sample, next(worlds)) for sample in prober.at_random(_BATCH)]
        learner = Learner(vocabulary, probes)
        failing = learner.failing(clauses)
        progress.advance(1 / _ROUNDS)
        if not failing:
            break
    kind = _Kind(vocabulary, learner, [c for c in clauses if c not in failing], seeds, probes)
    if len(probes) - len(seeds) < _BATCH and prober.last_refusal:
        kind.notes.append(f"The op rejected most other calls: {prober.last_refusal}")
    return kind


def _under_draft(op: schemas.Overload, code: str, samples: Sequence[Sample]) -> list[Case]:
    """The samples' rows, with DTensor using the draft's function."""
    names: dict[str, Any] = {}
    exec(f"{source.imports(code)}\n{code}", names)
    subjects = [Subject(i, sample) for i, sample in enumerate(samples)]
    with try_rule(op, names[source.function_name(op)], schema_info=registry.full_schema_info(op)):
        return explore_subjects(str(op), subjects, len(subjects), Options(), 400)[0]


def _as_rule(inputs: Layouts, outputs: Layouts) -> Rule:
    return tuple(layout[0] for layout in inputs), tuple(layout[0] for layout in outputs)


def _drop_what_dtensor_gets_wrong(kind: _Kind, cases: Sequence[Case]) -> bool:
    """A true rule can still go wrong in DTensor's hands, on the way to its inputs."""
    before = len(kind.clauses)
    for case in cases:
        finding = case.finding
        probe = next((p for p in kind.seeds if p.sample is case.study.sample), None)
        if probe and case.row.verdict == "incorrect":
            used = (probe, _as_rule(finding.target or finding.source, case.row.output))
            if guilty := [c for c in kind.clauses if used in kind.learner.offers(c)]:
                kind.clauses = [clause for clause in kind.clauses if clause not in guilty]
                rule = f"{show(finding.target)} -> {show(case.row.output)}"
                kind.notes.append(
                    f"Left out {rule}: from {show(finding.source)}, {case.row.reason}."
                )
    return len(kind.clauses) < before


def _rule_raises(case: Case) -> bool:
    """An op that writes to an input cannot move it, so it may refuse all but replicas."""
    finding = case.finding
    may_refuse = case.study.sample.mutated and set(finding.source) != {(R,)}
    return bool(finding.source) and finding.result is None and not may_refuse


def _report(
    kinds: Sequence[_Kind], cases: Sequence[Case], table: Sequence[Case], total: int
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
            and any(word in c.rule for word in ("_", "Mask", "product"))
        ],
        "DTensor goes wrong here whatever the rule": [
            c for c in cases if c.row.verdict == "incorrect"
        ],
    }
    for remark, found in remarks.items():
        for rule, case in {case.rule: case for case in found}.items():
            sample = case.study.sample
            lines.append(
                f"{remark}: {rule} on {', '.join(filter(None, (sample.shapes, sample.args)))}."
            )
    return lines


def _draft_op(op: schemas.Overload, table: Sequence[Case], single_dim: bool) -> str:
    if set(schemas.return_types(op)) != {"Tensor"}:
        raise ExploreError(f"{op} does not return a fixed number of tensors, which a draft needs.")
    try_rule(op, [])  # refuses an op that no rule can serve
    samples = [
        as_aten_call(s, every_output=True) for s in dict.fromkeys(c.study.sample for c in table)
    ]
    by_tensors: dict[tuple[str, ...], list[Sample]] = {}
    for sample in samples:
        if len(sample.traits.outputs) != len(schemas.return_types(op)) or sample.traits.untestable:
            raise ExploreError(
                f"An output of {op} is None or cannot be tested, so it gets no draft."
            )
        by_tensors.setdefault(tensor_names(arguments_of(sample)), []).append(sample)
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
    notes = "\n".join(map(comment, _report(kinds, cases, table, len(samples))))
    return f"{notes}\n{source.registration(op, code, single_dim)}"


def draft(frame: pd.DataFrame, form: str) -> Code:
    if form not in FORMS:
        raise ExploreError(f"A draft's form is {' or '.join(map(repr, FORMS))}, not {form!r}.")
    cases = [case for case in cases_of(frame) if case.row.valid is not None]
    with sandbox():
        by_op: dict[schemas.Overload, list[Case]] = {}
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
        parts = [_draft_op(op, found, form == "single_dim") for op, found in by_op.items()]
    if composite:
        parts.append(
            comment(f"Not drafted: {len(composite)} sample(s) that turn into {inner}.") + "\n"
        )
    code = "\n\n".join(parts)
    return Code(f"{source.imports(code)}\n\n\n{code}")
