"""From the samples of one op to their rows."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..capture import stand_ins, user
from ..capture.call import OpCall
from ..capture.sample import Sample
from ..cluster.world import World, open_world
from ..errors import ExploreError, Refused, attempt
from ..placements.notation import Layouts, Pattern, replicated
from ..progress import Progress
from ..samples import catalog, vary
from ..samples.edits import call_of, python_call_of
from ..samples.offered import inner_calls, most_telling, sample_of
from ..torchapi import registry, schemas
from ..torchapi.settings import under_loss_parallel
from . import budget, cache_keys, notes, sources
from .budget import DEFAULT_SAMPLES, WORK_PER_CALL, WORK_PER_OPINFO_SAMPLE
from .investigation import Investigation, Rule
from .options import Options
from .records import VARIED, Block, Claim, Finding, Row, Study
from .rows import outputs_of, rows_of

_SOURCES_OF_A_VARIED_CALL = 32
_RECHECKED_RULES = 8


@dataclass(frozen=True)
class Subject:
    sample_id: int
    sample: Sample
    fixed: Pattern | None = None  # the layouts that DTensor arguments bring
    made_by: str = ""
    python_call: OpCall | None = None  # to vary, where the sample is only its aten call


class Explored(NamedTuple):
    blocks: list[Block]
    warnings: list[str]


def explore_opinfo(op: Any, options: Options) -> Explored:
    """Call it inside a sandbox."""
    entries = catalog.calls_for(op, options.device, options.torch_dtype)
    count = int(min(len(entries), options.max_samples or DEFAULT_SAMPLES))
    work = min(WORK_PER_OPINFO_SAMPLE, WORK_PER_CALL / min(count, DEFAULT_SAMPLES))
    subjects: list[Subject] = []
    spent = 0.0
    for i in most_telling(entries, count):
        if spent > WORK_PER_CALL and not options.max_samples:
            break
        entry, sample = entries[i], sample_of(entries[i])
        huge = sum(t.numel() for t in sample.tensors) > budget.ELEMENTS_PER_OPINFO_SAMPLE
        if huge and subjects and not options.max_samples:
            continue
        python = (
            options.vary and not sample.traits.untestable and not schemas.is_overload(entry.callee)
        )
        python_call = python_call_of(sample, entry) if python else None
        subjects.append(Subject(i, sample, made_by=entry.made_by, python_call=python_call))
        spent += budget.expected_work(sample, options, work)
    subjects.sort(key=lambda subject: subject.sample_id)
    count = len(subjects)
    if options.composites == "split":
        # A refused sample has no ops, and gets its row as it is.
        composite = [
            entries[s.sample_id] for s in subjects if s.sample.traits.ops and not s.sample.single
        ]
        inner = enumerate(inner_calls(composite), len(entries))
        subjects += [Subject(i, sample_of(entry)) for i, entry in inner]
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
        elif (
            options.composites == "skip"
            and not sample.single
            and (len(sample.traits.ops) != 1 or not sample.mutated)
        ):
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


def untested_block(study: Study, reason: str) -> Block:
    sample = study.sample
    path = registry.path_of(sample.op) if sample.single else "composite"
    finding = Finding((), Claim(path if sample.traits.ops else "none"))
    return Block(study, finding, [Row((), None, "", None, "untested", reason)])


class _Done(NamedTuple):
    subject: Subject
    found: Investigation
    source_count: int
    notes: list[str]


def _study(origin: str, subject: Subject, options: Options, **counts: Any) -> Study:
    sample = subject.sample
    stood_in = options.device == "cpu" and any(map(stand_ins.meaning_of, sample.traits.ops))
    return Study(
        sample,
        origin,
        subject.sample_id,
        options,
        own_rule=any(map(registry.has_users_rule, sample.traits.ops)),
        overrides=tuple(registry.active),
        loss_parallel=under_loss_parallel(),
        made_by=stand_ins.STAND_IN if stood_in and subject.made_by != VARIED else subject.made_by,
        **counts,
    )


def _blocks(origin: str, done: Sequence[_Done], samples: tuple[int, int]) -> Iterator[list[Block]]:
    mixed: dict[str, dict[Layouts, dict[Layouts, None]]] = {}
    for _, found, *_ in done if len(done) > 1 else ():
        if (
            len(found.sample.traits.outputs) > 1
            and found.judgements
            and not found.options.incorrect_only
        ):
            for source, finding in found.findings.items():
                known = mixed.setdefault(found.sample.name, {}).setdefault(source, {})
                known.update(dict.fromkeys(outputs_of(found, finding)[0]))
    for subject, found, source_count, told in done:
        counts = {"samples": samples, "sources": (len(found.findings), source_count)}
        study = _study(origin, subject, found.options, **counts)
        shared: dict[Row, Row] = {}
        blocks = []
        for source, rows in rows_of(found, mixed.get(found.sample.name, {})).items():
            if told:
                rows = [
                    r if r.verdict == "invalid" or r.reason else r._replace(reason=told[0])
                    for r in rows
                ]
            if rows:
                blocks.append(
                    Block(study, found.findings[source], [shared.setdefault(r, r) for r in rows])
                )
        why = next((finding.reason for finding in found.findings.values()), "")
        yield blocks or [
            untested_block(study, f"only claimed rules were asked for, and there is none: {why}")
        ]


def _investigate(
    subject: Subject,
    plan: list[Pattern],
    options: Options,
    work: float,
    world: World,
    progress: Progress,
    also: Sequence[Rule] = (),
) -> _Done:
    sample = subject.sample
    found = Investigation(sample, options, world, run_all=subject.made_by == VARIED)
    offered = found.claims.offered_inputs
    limit = options.max_sources or budget.source_limit(sample, options, work)
    if subject.made_by != VARIED:
        chosen, count = sources.choose(plan, sample, options.mesh, limit, offered)
    else:
        limit = int(min(limit, _SOURCES_OF_A_VARIED_CALL / len(options.mesh) ** 2))
        if found.claims.by_rule:
            chosen = sources.taken_as_they_are(plan, sample, options.mesh, limit, offered)
        else:
            chosen = sources.choose(plan, sample, options.mesh, limit, lambda _: ())[0]
        chosen = list(dict.fromkeys([*chosen, *(source for source, _ in also)]))
        count = len(chosen)
    found.run(chosen, progress.advance, also)
    told = notes.warnings_about(found)
    found.forget_data()
    return _Done(subject, found, count, told)


def explore_subjects(
    origin: str, subjects: Sequence[Subject], available: int, options: Options, work: float
) -> Explored:
    plans = _plans(subjects, options)
    counts = (len(subjects), available)
    done: list[_Done] = []
    on_trial = []
    with Progress(origin, len(subjects) + options.vary / 2) as progress:
        with open_world(options.topology) as world:
            for n, (subject, plan) in enumerate(zip(subjects, plans, strict=True)):
                if not isinstance(plan, str):
                    done.append(_investigate(subject, plan, options, work, world, progress))
                    misfits, unchecked = notes.misfits(subject.sample, options.mesh)
                    done[-1].notes.extend(misfits + unchecked)
                    if any(each.op in subject.sample.traits.ops for each in registry.active):
                        on_trial.append(misfits)
                progress.reach(n + 1)
            if on_trial and all(on_trial):
                raise ExploreError(on_trial[0][0])
            cache_keys.check([each.found for each in done])
        made = iter(list(_blocks(origin, done, counts)))
        blocks = []
        for subject, plan in zip(subjects, plans, strict=True):
            blocks += (
                [untested_block(_study(origin, subject, options, samples=counts), plan)]
                if isinstance(plan, str)
                else next(made)
            )
        told = [note for each in done for note in each.notes]
        if options.vary:
            seeds = [each.subject for each in done if not each.subject.sample.traits.untestable]
            more = _explore_varied(origin, seeds, blocks, options, counts, progress)
            return Explored(blocks + more.blocks, told + more.warnings)
    return Explored(blocks, told)


def _explore_varied(
    origin: str,
    seeds: Sequence[Subject],
    blocks: Sequence[Block],
    options: Options,
    counts: tuple[int, int],
    progress: Progress,
) -> Explored:
    """Rows for the rules that DTensor claims on generated calls, for the sources on which it goes
    wrong there, and for some rules that are missing on the samples."""
    richest = sorted(seeds, key=lambda s: -s.sample.long_dims)
    calls = [call_of(s.sample) for s in richest[:8] if s.sample.single or not s.python_call]
    calls += [
        s.python_call
        for s in richest[:8]
        if s.python_call and (not s.sample.single or s is richest[0])
    ]
    missing: dict[str, dict[Rule, None]] = {}
    for study, finding, rows in blocks:
        found = ((finding.source, row.output) for row in rows if row.verdict == "missing")
        missing.setdefault(study.sample.name, {}).update(dict.fromkeys(found))
    pinned = options.inputs or any(any(s.fixed or ()) for s in seeds) or options.mesh_names
    meshes = itertools.repeat(options.mesh) if pinned else vary.meshes(options.mesh)
    varier = vary.Varier(calls, options.seed)
    by_options: dict[Options, list[tuple[Subject, list[Pattern]]]] = {}
    numbers = itertools.count(max([counts[1], *(s.sample_id + 1 for s in seeds)]))
    taken = 0
    for sample in varier.calls(options.vary, spare=4) if calls else ():
        own = dataclasses.replace(options, mesh=next(meshes), incorrect_only=True)
        fixed = next((s.fixed for s in seeds if s.fixed and any(s.fixed)), None)
        subject = Subject(0, sample, fixed, VARIED)
        plan = attempt(_patterns, subject, own)
        if not isinstance(plan, Refused) and (sample.single or options.composites != "skip"):
            by_options.setdefault(own, []).append(
                (dataclasses.replace(subject, sample_id=next(numbers)), plan)
            )
            if (taken := taken + 1) == options.vary:
                break
    made: list[Block] = []
    for own, planned in by_options.items():
        with open_world(own.topology) as world:
            done = []
            for subject, plan in planned:
                rules = [
                    r
                    for r in missing.get(subject.sample.name, ())
                    if sources.suits(r, subject.sample, own.mesh)
                ]
                start = subject.sample_id * _RECHECKED_RULES % max(1, len(rules))
                also = (rules[start:] + rules[:start])[:_RECHECKED_RULES]
                done.append(
                    _investigate(subject, plan, own, WORK_PER_OPINFO_SAMPLE, world, progress, also)
                )
            cache_keys.check([each.found for each in done])
        made += itertools.chain(*_blocks(origin, done, counts))
    made.sort(key=lambda block: block.study.sample_id)
    why = f" The op rejects the others, as with {varier.refusals[0]}" if varier.refusals else ""
    short = f"{origin}: found {taken} of the {options.vary} varied calls that were asked for.{why}"
    return Explored(made, [short] if taken < options.vary else [])
