"""From the samples of one op to their cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import ExploreError
from ..internals import registry
from ..internals.sandbox import quietly
from ..internals.world import World, open_world
from ..placements.notation import Pattern, replicated
from ..progress import Progress
from ..samples import catalog, user
from ..samples.sample import Sample
from . import budget, cache_keys, sources
from .budget import DEFAULT_SAMPLES, WORK_PER_CALL, WORK_PER_OPINFO_SAMPLE
from .case import Case
from .investigation import Investigation
from .options import Options
from .records import Finding, Study
from .verdicts import Row, rows_of


@dataclass(frozen=True)
class Subject:
    sample_id: int
    sample: Sample
    fixed: Pattern | None = None  # the layouts that DTensor arguments bring


def explore_opinfo(op: Any, options: Options) -> tuple[list[Case], list[str]]:
    """The cases, and warnings for the user. Call it inside a sandbox."""
    entries = catalog.entries_for(op, options.device, options.torch_dtype)
    count = int(min(len(entries), options.max_samples or DEFAULT_SAMPLES))
    work = min(WORK_PER_OPINFO_SAMPLE, WORK_PER_CALL / min(count, DEFAULT_SAMPLES))
    subjects: list[Subject] = []
    spent = 0.0
    for i in catalog.varied(entries, count):
        if spent > WORK_PER_CALL and not options.max_samples:
            break
        sample = entries[i].capture()
        huge = sum(t.numel() for t in sample.tensors) > budget.ELEMENTS_PER_OPINFO_SAMPLE
        if huge and subjects and not options.max_samples:
            continue
        subjects.append(Subject(i, sample))
        spent += budget.expected_work(sample, options, work)
    subjects.sort(key=lambda subject: subject.sample_id)
    count = len(subjects)
    if options.composites == "split":
        # A refused sample has no ops, and gets its row as it is.
        composite = [
            entries[s.sample_id] for s in subjects if s.sample.traits.ops and not s.sample.single
        ]
        inner = enumerate(catalog.inner_entries(composite), len(entries))
        subjects += [Subject(i, entry.capture()) for i, entry in inner]
    origin = op if isinstance(op, str) else user.callable_name(op)
    return explore_subjects(origin, subjects, len(entries) + len(subjects) - count, options, work)


def _patterns(subject: Subject, options: Options) -> list[Pattern]:
    sample, mesh = subject.sample, options.mesh
    free, state = (None,) * sample.placed, (replicated(mesh),) * len(sample.state)
    asked = sources.patterns_for(options.inputs, len(free), mesh) if options.inputs else [free]
    return [sources.fit_pattern(p, subject.fixed or free, sample, mesh) + state for p in asked]


def _plans(subjects: Sequence[Subject], options: Options) -> list[list[Pattern] | str]:
    """For each sample the sources to explore, or why it gets just one untested row."""
    plans: list[list[Pattern] | str] = []
    misfits = []
    for subject in subjects:
        sample = subject.sample
        if sample.traits.untestable and not (
            sample.single and all(t.numel() for t in sample.tensors)
        ):
            plans.append(sample.traits.untestable)
        elif options.composites == "skip" and not sample.single:
            plans.append(f"it is {len(sample.traits.ops)} aten calls, and composites are skipped")
        else:
            try:
                plans.append(_patterns(subject, options))
            except ExploreError as error:
                misfits.append(error)
                plans.append(f"it does not suit this sample: {error}")
    if misfits and all(isinstance(plan, str) for plan in plans):
        raise misfits[0]
    return plans


def explore_subjects(
    origin: str, subjects: Sequence[Subject], available: int, options: Options, work: float
) -> tuple[list[Case], list[str]]:
    plans = _plans(subjects, options)
    done: dict[int, Investigation] = {}
    notes: dict[int, list[str]] = {}
    misfits: list[list[str]] = []
    with open_world(options.mesh) as world, Progress(origin, len(subjects)) as progress:
        for n, (subject, plan) in enumerate(zip(subjects, plans, strict=True)):
            if not isinstance(plan, str):
                done[n] = _investigate(subject.sample, plan, options, work, world, progress)
                notes[n] = done[n].warnings()
                done[n].forget_data()
                if any(o.op in subject.sample.traits.ops for o in registry.active):
                    misfits.append([text for o in registry.active for text in o.misfits])
                    notes[n] += misfits[-1]
            progress.reach(n + 1)
        if misfits and all(misfits):
            raise ExploreError(misfits[0][0])
        cache_keys.check(list(done.values()))
    cases = []
    for n, (subject, plan) in enumerate(zip(subjects, plans, strict=True)):
        sample, found = subject.sample, done.pop(n, None)
        study = Study(
            sample,
            origin,
            subject.sample_id,
            options,
            samples=(len(subjects), available),
            sources=(len(found.answers), found.source_count) if found else (0, 0),
            own_rule=any(map(registry.has_users_rule, sample.traits.ops)),
            overrides=tuple(registry.active),
        )
        cases += _cases(study, found, notes[n]) if found else [untested_case(study, str(plan))]
    return cases, [note for found_notes in notes.values() for note in found_notes]


def untested_case(study: Study, reason: str) -> Case:
    sample = study.sample
    path = registry.path_of(sample.op) if sample.single else "composite"
    finding = Finding((), path if sample.traits.ops else "none")
    return Case(study, finding, Row((), None, "", None, "untested", reason))


def _cases(study: Study, found: Investigation, notes: list[str]) -> list[Case]:
    cases = []
    shared: dict[Row, Row] = {}
    for answers in found.answers.values():
        for row in rows_of(found, answers):
            if notes and row.verdict != "invalid" and not row.reason:
                row = row._replace(reason=notes[0])
            cases.append(Case(study, answers.finding, shared.setdefault(row, row)))
    why = next(iter(found.answers.values())).finding.reason
    return cases or [
        untested_case(study, f"only claimed rules were asked for, and there is none: {why}")
    ]


def _investigate(
    sample: Sample,
    plan: list[Pattern],
    options: Options,
    work: float,
    world: World,
    progress: Progress,
) -> Investigation:
    for override in registry.active:
        override.misfits.clear()
    investigation = Investigation(sample, options, world)
    limit = options.max_sources or budget.source_limit(sample, options, work)
    quietly(lambda: investigation.run(investigation.choose_sources(plan, limit), progress.advance))
    return investigation
