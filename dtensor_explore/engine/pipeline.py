"""From the samples of one op to the rows of their table. Call it inside a sandbox."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..calls import stand_ins, user
from ..errors import ExploreError
from ..placements.notation import Pattern
from ..progress import Progress
from ..ranks.world import World, open_world
from ..torchapi import registry
from ..torchapi.settings import under_loss_parallel
from . import budget, notes, sources
from .cache_keys import with_stale_rules
from .claims import Claims
from .explore_sample import SampleResults, explore_sample
from .options import Options
from .records import VARIED, CaseData, Claim, Row, SampleInfo, SourceResult
from .rows import mixed_outputs, rows_of
from .sample_requests import SampleRequest, opinfo_requests, patterns_of, varied_requests

_USUAL_SMALL_CALLS = 300  # of one sample; only the progress bar needs it


class Explored(NamedTuple):
    """The rows of a table, and what the user should be told beside them."""

    cases: list[CaseData]
    warnings: list[str]


class _Job(NamedTuple):
    """What the samples of one pass through the pipeline have in common."""

    origin: str  # what the user asked for, such as an OpInfo name
    sample_counts: tuple[int, int]  # how many of the origin's samples are explored, and exist
    options: Options
    work: float  # the budget of each sample
    progress: Progress


def explore_opinfo(op: Any, options: Options) -> Explored:
    origin = op if isinstance(op, str) else user.callable_name(op)
    requests, available, work = opinfo_requests(op, options)
    return explore_samples(origin, requests, available, options, work)


def explore_samples(
    origin: str, requests: Sequence[SampleRequest], available: int, options: Options, work: float
) -> Explored:
    """These samples, of the `available` that exist, and then the varied calls made from them."""
    varied_count = (
        _USUAL_SMALL_CALLS * len(requests) if options.vary == "all" else int(options.vary)
    )
    with Progress(origin, len(requests) + varied_count / 2) as progress:
        job = _Job(origin, (len(requests), available), options, work, progress)
        cases, warnings = _explore(requests, job)
        if not options.vary:
            return Explored(cases, warnings)
        by_mesh, shortfall = varied_requests(requests, available, cases, options)
        varied = []
        for mesh, own in by_mesh.items():
            own_options = dataclasses.replace(options, mesh=mesh, incorrect_only=True)
            own_job = job._replace(options=own_options, work=budget.WORK_PER_OPINFO_SAMPLE)
            varied += _explore(own, own_job).cases
    varied.sort(key=lambda case: case.sample_info.sample_id)
    if shortfall:
        warnings.append(f"{origin}: {shortfall}")
    return Explored(cases + varied, warnings)


def _explore(requests: Sequence[SampleRequest], job: _Job) -> Explored:
    """The one way from samples to rows, for given and for varied calls."""
    patterns, why_left_out = _source_patterns(requests, job.options)
    misfits = _check_rules_on_trial(list(patterns), job.options)
    results, source_counts = {}, {}
    with open_world(job.options.topology) as world:
        for request, own in patterns.items():
            results[request], source_counts[request] = _explore_request(request, own, job, world)
        results = dict(zip(results, with_stale_rules(list(results.values()), world), strict=True))
    mixed = mixed_outputs(list(results.values()))
    explored = Explored([], [])
    for request in requests:
        if request in why_left_out:
            explored.cases.append(untested_case(_sample_info(request, job), why_left_out[request]))
            continue
        found = results[request]
        warnings = notes.warnings_about(found) + misfits.get(request, [])
        sample_info = _sample_info(
            request, job, (len(found.source_results), source_counts[request])
        )
        cases = rows_of(sample_info, found, mixed.get(found.sample.name, {}), warnings)
        if not cases:
            why = next(
                (source_result.reason for source_result in found.source_results.values()), ""
            )
            why = f"only claimed rules were asked for, and there is none: {why}"
            cases = [untested_case(sample_info, why)]
        explored.cases.extend(cases)
        explored.warnings.extend(warnings)
    return explored


def _source_patterns(
    requests: Sequence[SampleRequest], options: Options
) -> tuple[dict[SampleRequest, list[Pattern]], dict[SampleRequest, str]]:
    """The patterns of the sources to explore, and why the other samples get one untested row."""
    patterns, why_left_out = {}, {}
    errors = []
    for request in requests:
        sample, traits = request.sample, request.sample.traits
        # DTensor's claims can be shown for one aten call, also where nothing can be compared.
        has_claims = sample.single and all(tensor.numel() for tensor in sample.tensors)
        one_call = sample.single or (len(traits.ops) == 1 and sample.mutated)
        if traits.untestable and not has_claims:
            why_left_out[request] = traits.untestable
        elif options.composites == "skip" and not one_call:
            why_left_out[request] = (
                f"it is {len(traits.ops)} aten calls, and composites are skipped"
            )
        else:
            try:
                patterns[request] = patterns_of(request, options)
            except ExploreError as error:
                errors.append(error)
                why_left_out[request] = f"it does not suit this sample: {error}"
    if errors and not patterns:
        raise errors[0]
    return patterns, why_left_out


def _check_rules_on_trial(
    requests: Sequence[SampleRequest], options: Options
) -> dict[SampleRequest, list[str]]:
    """What does not fit each sample in the user's rules. It raises if one on trial fits none."""
    warnings, on_trial = {}, []
    for request in requests:
        if request.made_by == VARIED:
            continue
        misfits, unchecked = notes.misfits(request.sample, options.mesh)
        warnings[request] = misfits + unchecked
        if any(override.op in request.sample.traits.ops for override in registry.active):
            on_trial.append(misfits)
    if on_trial and all(on_trial):
        raise ExploreError(on_trial[0][0])
    return warnings


def _explore_request(
    request: SampleRequest, patterns: list[Pattern], job: _Job, world: World
) -> tuple[SampleResults, int]:
    """One sample's results, and how many sources it has, explored or not."""
    sample, options = request.sample, job.options
    claims = Claims(sample, options.topology)
    limit = options.max_sources or budget.source_limit(sample, options, job.work)
    is_varied = request.made_by == VARIED
    if is_varied:
        chosen = sources.choose_for_varied(patterns, sample, options.mesh, limit, claims)
        chosen = list(dict.fromkeys([*chosen, *(source for source, _ in request.extra_rules)]))
        count = len(chosen)
    else:
        chosen, count = sources.choose(patterns, sample, options.mesh, limit, claims.offered_inputs)
    share = 0.5 if is_varied else 1.0
    results = explore_sample(
        sample,
        claims,
        chosen,
        request.extra_rules,
        options,
        world,
        tick=lambda done: job.progress.advance(done * share),
        run_unclaimed=is_varied or not options.incorrect_only,
    )
    return results, count


def _sample_info(
    request: SampleRequest, job: _Job, source_counts: tuple[int, int] = (0, 0)
) -> SampleInfo:
    sample, made_by = request.sample, request.made_by
    stands_in = job.options.device == "cpu" and any(map(stand_ins.meaning_of, sample.traits.ops))
    if stands_in and made_by != VARIED:
        made_by = stand_ins.STAND_IN
    return SampleInfo(
        sample,
        job.origin,
        request.sample_id,
        job.options,
        samples=job.sample_counts,
        sources=source_counts,
        own_rule=any(map(registry.has_users_rule, sample.traits.ops)),
        overrides=tuple(registry.active),
        rules_are_listed=any(
            each.op in sample.traits.ops and not callable(each.given) for each in registry.active
        ),
        loss_parallel=under_loss_parallel(),
        made_by=made_by,
    )


def untested_case(sample_info: SampleInfo, reason: str) -> CaseData:
    """The one row of a sample that has no source to show."""
    sample = sample_info.sample
    path = "composite" if sample.traits.ops else "none"
    if sample.single:
        path = registry.path_of(sample.op)
    return CaseData(
        sample_info, SourceResult((), Claim(path)), Row((), None, "", None, "untested", reason)
    )
