"""`explore`: from an op to its table."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from ..errors import ExploreError
from ..internals import opinfo, registry, schemas
from ..internals.sandbox import sandbox
from ..internals.world import World, open_world
from ..placements.notation import Pattern, parse_pattern
from ..progress import Progress
from ..samples import catalog, names, user
from ..samples.sample import Sample
from . import budget, cache_keys, frame, sources
from .budget import DEFAULT_SAMPLES, WORK_PER_CALL, WORK_PER_OPINFO_SAMPLE
from .case import Case
from .investigation import Investigation
from .options import Options
from .records import Finding, Study
from .summary import left_out
from .verdicts import Row, rows_of


class _DefaultMesh(int):
    """Tells the default from an explicit `mesh=2`, as DTensor arguments bring their own."""


_TWO_RANKS = _DefaultMesh(2)


@dataclass(frozen=True)
class Subject:
    sample_id: int
    sample: Sample
    fixed: Pattern | None = None  # the layouts that DTensor arguments bring


def explore(
    op: Any,
    *args: Any,
    kwargs: dict[str, Any] | None = None,
    samples: Sequence[Any] | None = None,
    mesh: int | Sequence[int] = _TWO_RANKS,
    inputs: Any = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str = "cpu",
    max_samples: float | None = None,
    max_sources: float | None = None,
    dispatch: bool = True,
    backward: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """One row for each sample, source and output placement of `op`.

    Each row says whether the rule is true, whether DTensor claims it, and what DTensor really
    computes. The same call gives an equal table, and leaves the process as it found it.

    Args:
        op: a name such as "add" or "F.relu", an overload, a packet, or any callable.
        args: your own arguments. Without any, the samples come from torch's OpInfo database.
        kwargs: keyword arguments for `op`.
        samples: several calls of your own, as argument tuples or OpInfo `SampleInput`s.
        mesh: a world size or a mesh shape. DTensor arguments bring their own.
        inputs: only these sources: "S(0), R", ["S(0)", "*"], or Placement objects.
        dtype: of OpInfo samples; float32 if the op takes it.
        device: where to compute.
        max_samples: how many samples, chosen to be varied; 32 of OpInfo's by default.
        max_sources: how many sources for each sample; by default, what the budget allows.
        dispatch: False leaves out the real run, except to confirm a suspected fault.
        backward: also compare gradients in the real run.
        seed: of the trials' data.
    """
    op = schemas.unwrap_custom_op(op)
    if not (isinstance(op, str) or callable(op)):
        raise ExploreError(f"op must be a name or a callable, not {type(op).__name__}.")
    calls = _own_calls(args, kwargs, samples)
    given = {"inputs": inputs, "dtype": dtype, "device": device, "seed": seed}
    limits = {"max_samples": max_samples, "max_sources": max_sources}
    options = Options.checked(mesh=mesh, dispatch=dispatch, backward=backward, **given, **limits)
    with sandbox():
        if calls is None:
            cases, notes = explore_opinfo(op, options)
        else:
            cases, notes = _explore_calls(op, calls, options, mesh is _TWO_RANKS)
    notes += left_out(cases, only_unasked=True)
    for note in dict.fromkeys(notes):
        warnings.warn(note, stacklevel=2)
    return frame.build(cases)


def _own_calls(args: Any, kwargs: Any, samples: Any) -> list[tuple[Any, dict[str, Any]]] | None:
    if kwargs is not None and not (
        isinstance(kwargs, dict) and all(isinstance(k, str) for k in kwargs)
    ):
        raise ExploreError(f"kwargs must be a dict of keyword arguments, not {kwargs!r}.")
    if samples is None:
        return [(args, kwargs or {})] if args or kwargs else None
    if args:
        raise ExploreError("Give either arguments or samples=, not both.")
    if isinstance(samples, (torch.Tensor, str, dict)) or not hasattr(samples, "__iter__"):
        raise ExploreError("samples must be a list of calls, such as [(x, 0), (x, 1)].")
    calls = []
    for i, each in enumerate(samples):
        if opinfo.is_sample_input(each):
            own_args, own_kwargs = opinfo.unpack(each)
        elif isinstance(each, (tuple, list, torch.Tensor)):
            own_args, own_kwargs = (each,) if isinstance(each, torch.Tensor) else tuple(each), {}
        else:
            raise ExploreError(
                f"samples[{i}] is {type(each).__name__}; give a tuple of arguments or a SampleInput."
            )
        calls.append((own_args, {**(kwargs or {}), **own_kwargs}))
    if not calls:
        raise ExploreError("samples is empty. Give at least one call, such as [(x, 0)].")
    return calls


def _explore_calls(
    op: Any, calls: list[tuple[Any, dict[str, Any]]], options: Options, default_mesh: bool
) -> tuple[list[Case], list[str]]:
    if options.dtype is not None:
        raise ExploreError("dtype= chooses OpInfo's samples. Convert your own tensors with .to().")
    callee = names.function_named(op) if isinstance(op, str) else op
    if own_mesh := user.mesh_of([calls, user.parameters_of(callee)]):
        if not default_mesh and own_mesh != options.mesh:
            raise ExploreError(
                f"mesh={options.mesh} differs from the mesh {own_mesh} of the DTensor arguments: "
                "leave mesh out."
            )
        options = dataclasses.replace(options, mesh=own_mesh)
    texts = [options.inputs] if isinstance(options.inputs, str) else options.inputs or ()
    widths = [len(parse_pattern(text, len(options.mesh))) for text in texts]
    placed = max(*widths, len(widths) * (set(widths) == {1})) if widths else None
    count = int(min(len(calls), options.max_samples or math.inf))
    subjects = [
        Subject(i, *user.from_call(callee, *call, options.device, placed))
        for i, call in enumerate(calls[:count])
    ]
    work = max(WORK_PER_CALL / count, WORK_PER_OPINFO_SAMPLE)
    return explore_subjects(user.callable_name(callee), subjects, len(calls), options, work)


def explore_opinfo(op: Any, options: Options) -> tuple[list[Case], list[str]]:
    """The cases, and warnings for the user. Call it inside a sandbox."""
    entries = catalog.entries_for(op, options.device, options.torch_dtype)
    count = int(min(len(entries), options.max_samples or DEFAULT_SAMPLES))
    work = min(WORK_PER_OPINFO_SAMPLE, WORK_PER_CALL / min(count, DEFAULT_SAMPLES))
    subjects, spent = [], 0.0
    for i in catalog.varied(entries, count):
        if spent > WORK_PER_CALL and not options.max_samples:
            break
        subjects.append(Subject(i, sample := entries[i].capture()))
        spent += budget.expected_work(sample, options, work)
    subjects.sort(key=lambda subject: subject.sample_id)
    count = len(subjects)
    if options.composites == "split":
        composite = [entries[s.sample_id] for s in subjects if not s.sample.single]
        inner = enumerate(catalog.inner_entries(composite), len(entries))
        subjects += [Subject(i, entry.capture()) for i, entry in inner]
    origin = op if isinstance(op, str) else user.callable_name(op)
    return explore_subjects(origin, subjects, len(entries) + len(subjects) - count, options, work)


def _patterns(subject: Subject, options: Options) -> list[Pattern]:
    free = (None,) * len(subject.sample.tensors)
    asked = (
        sources.patterns_for(options.inputs, len(free), options.mesh) if options.inputs else [free]
    )
    return [
        sources.fit_pattern(p, subject.fixed or free, subject.sample, options.mesh) for p in asked
    ]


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
        if found is None:
            path = registry.path_of(sample.op) if sample.single else "composite"
            row = Row((), None, "", None, "untested", str(plan))
            cases.append(Case(study, Finding((), path if sample.traits.ops else "none"), row))
            continue
        shared: dict[Row, Row] = {}
        for answers in found.answers.values():
            for row in rows_of(found, answers):
                if notes[n] and row.verdict != "invalid" and not row.reason:
                    row = row._replace(reason=notes[n][0])
                cases.append(Case(study, answers.finding, shared.setdefault(row, row)))
    return cases, [note for found_notes in notes.values() for note in found_notes]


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
    investigation.run(investigation.choose_sources(plan, limit), progress.advance)
    return investigation
