"""From the samples of one op to the rows of their table. Call it inside a sandbox.

`_explore` shows the order: each sample by itself, then pairs of samples that share a cache key, and
then the rows.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..calls import kernels, user
from ..calls.call import refs_in
from ..calls.sample import Sample
from ..errors import ExploreError
from ..placements.notation import Layouts, Pattern, implying_layouts, replicated, show
from ..progress import Progress
from ..ranks.world import World, open_world
from ..torchapi import registry, schemas
from ..torchapi.sandbox import under_loss_parallel
from ..torchapi.trees import tensors_in
from ..truth.judge import GroundTruth
from ..truth.trials import FRESH, NAIVE, OWN_VALUES, SOLVER
from . import sources
from .claims import Claims
from .explore_sample import SampleResults, explore_sample
from .options import WORK_PER_OPINFO_SAMPLE, Options, source_limit
from .real_run import RunOptions
from .records import STALE_KEY, VARIED, CaseData, Claim, Row, Run, SampleInfo, SourceResult
from .sample_requests import SampleRequest, opinfo_requests, patterns_of, varied_requests
from .source_runs import SourceRunner
from .users_rules import rules_that_do_not_fit
from .verdicts import RuleWorth, trivial_rules, verdict


def warnings_about(results: SampleResults) -> list[str]:
    sample = results.sample
    called = [call.known for call in sample.program.calls]
    named = filter(schemas.is_overload, [*called, getattr(sample.function, "callee", None)])
    notes = [
        registry.ignored_registration(op) for op in dict.fromkeys([*sample.traits.ops, *named])
    ]
    if sample.is_one_aten_call:
        notes.append(registry.other_overloads_warning(sample.op))
    if sample.traits.unreadable_results:
        notes.append(
            f"{sample.name} also returns {' and '.join(sample.traits.unreadable_results)}, "
            "which is not compared. Return its tensors in a tuple, a dict or a dataclass."
        )
    refuses = all(source_result.claim.refusal for source_result in results.source_results.values())
    if refuses and results.claims.path not in ("none", "decomposition"):
        whole = (replicated(results.mesh),) * len(sample.tensors)
        why = results.claims.claim(whole).refusal
        if why:
            notes.append(f"The rule of {sample.op} fails for every source: {why}")
    return [text for text in notes if text]


MAX_MIXED = 256  # valid mixed rows for one source of a call with several outputs

Outputs = Mapping[Layouts, Collection[Layouts]]  # by source


def mixed_outputs(samples: Sequence[SampleResults]) -> dict[str, Outputs]:
    """By op name, the outputs that get a row in some sample of a call with several outputs.

    Other samples show those too, or a rule would count only the samples in which it holds.
    """
    mixed: dict[str, dict[Layouts, dict[Layouts, None]]] = {}
    if len(samples) < 2:
        return {}
    for results in samples:
        has_several_outputs = len(results.sample.traits.outputs) > 1
        if has_several_outputs and results.judgements and not results.options.incorrect_only:
            for source, source_result in results.source_results.items():
                known = mixed.setdefault(results.sample.name, {}).setdefault(source, {})
                known.update(dict.fromkeys(_outputs_with_a_row(results, source_result)[0]))
    return dict(mixed)


def rows_of(
    sample_info: SampleInfo, results: SampleResults, mixed: Outputs, warnings: Sequence[str]
) -> list[CaseData]:
    """The sample's rows, source by source. Equal rows are one object, to save memory."""
    if results.sample.traits.untestable:
        by_source = {source: [_untested_row(results, source)] for source in results.source_results}
    else:
        by_source = _judged_rows(results, mixed)
    shared: dict[Row, Row] = {}
    cases = []
    for source, rows in by_source.items():
        source_result = _with_counterexamples(results, source, rows)
        for row in rows:
            if warnings and not row.reason and row.verdict != "invalid":
                row = row._replace(reason=warnings[0])
            cases.append(CaseData(sample_info, source_result, shared.setdefault(row, row)))
    return cases


def _with_counterexamples(
    results: SampleResults, source: Layouts, rows: Sequence[Row]
) -> SourceResult:
    kept = []
    for row in rows:
        refutation = (
            results.judgements[source].refutation(row.output)
            if row.refuted_by == SOLVER.name
            else None
        )
        if refutation and refutation.split_inputs:
            kept.append((row.output, refutation.split_inputs))
    source_result = results.source_results[source]
    return (
        dataclasses.replace(source_result, counterexamples=tuple(kept)) if kept else source_result
    )


def _untested_row(results: SampleResults, source: Layouts) -> Row:
    """The rule cannot be tested, though the run of a random op can still go wrong."""
    source_result = results.source_results[source]
    claimed = None if source_result.result is None else bool(source_result.claim.outputs)
    row = Row(
        source_result.result or (), None, "", claimed, "untested", results.sample.traits.untestable
    )
    if source_result.dispatch == "wrong":
        return row._replace(verdict="incorrect", reason=source_result.reason)
    return row


def _judged_rows(results: SampleResults, mixed: Outputs) -> dict[Layouts, list[Row]]:
    worth = RuleWorth(results.sample, results.mesh)
    by_source: dict[Layouts, list[Row]] = {}
    missing = []
    for source, source_result in results.source_results.items():
        judgement = results.judgements.get(source)
        outputs, left_out = _outputs_with_a_row(results, source_result)
        if judgement and not judgement.untested and source in mixed:
            unproven = [o for o in mixed[source] if judgement.covers(o) and not judgement.holds(o)]
            outputs = list(dict.fromkeys(outputs + unproven))
        by_source[source] = []
        for output in outputs:
            confirmation = results.confirmations.get((source, output))
            row = verdict(source_result, judgement, output, confirmation, worth.why_implied)
            if (
                results.sample.has_reference
                and output == source_result.result
                and source_result.is_undecided
            ):
                # The trials test only the reference, so the run was the one test of the function.
                row = row._replace(verdict="untested", reason=source_result.run.reason)
            if left_out and row.valid and not row.reason:
                note = f"{left_out:,} more valid mixes of this source's outputs have no row"
                row = row._replace(reason=note)
            if row.verdict == "missing":
                missing.append((source, output))
            by_source[source].append(row)
    for (source, output), why in trivial_rules(
        results.sample, results.mesh, results.options.seed, missing
    ).items():
        rows = by_source[source]
        n = [row.output for row in rows].index(output)
        rows[n] = rows[n]._replace(verdict="implied", reason=why)
    return by_source


def _outputs_with_a_row(
    results: SampleResults, source_result: SourceResult
) -> tuple[list[Layouts], int]:
    """The outputs that get a row, and how many valid mixed ones are left out."""
    source, judgement = source_result.source, results.judgements.get(source_result.source)
    named = results.candidates.required_outputs(source_result)
    if results.options.incorrect_only:
        if not (source_result.has_fault or results.shows_every_source):
            named = [*source_result.claim.outputs, *results.candidates.extra.get(source, ())]
        elif not named:  # a refusal stands on the replicated output
            named = [(replicated(results.mesh),) * len(results.sample.traits.outputs)]
        return list(dict.fromkeys(named)), 0
    first, *rest = results.candidates.usual_layouts(source)
    shared = set(first).intersection(*rest)
    alike = [(layout,) * (1 + len(rest)) for layout in first if layout in shared]
    if not rest or not judgement or judgement.untested:
        return list(dict.fromkeys(alike + named)), 0
    standing = judgement.valid_layouts
    count = math.prod(map(len, standing))
    if count > MAX_MIXED:
        standing = [
            [layout for layout in kept if set(implying_layouts(layout)).isdisjoint(kept)]
            for kept in standing
        ]
    mixed = list(itertools.islice(itertools.product(*standing), MAX_MIXED))
    shown = {*mixed, *filter(judgement.holds, alike + named)}
    return list(dict.fromkeys(alike + mixed + named)), max(0, count - len(shown))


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
        for mesh, sample_requests in by_mesh.items():
            own_options = dataclasses.replace(options, mesh=mesh, incorrect_only=True)
            own_job = job._replace(options=own_options, work=WORK_PER_OPINFO_SAMPLE)
            varied += _explore(sample_requests, own_job).cases
    varied.sort(key=lambda case: case.sample_info.sample_id)
    if shortfall:
        warnings.append(f"{origin}: {shortfall}")
    return Explored(cases + varied, warnings)


def _explore(requests: Sequence[SampleRequest], job: _Job) -> Explored:
    """The one way from samples to rows, for given and for varied calls."""
    patterns, why_left_out = _source_patterns(requests, job.options)
    misfit_warnings = _check_rules_on_trial(list(patterns), job.options)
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
        sample_results = results[request]
        warnings = warnings_about(sample_results) + misfit_warnings.get(request, [])
        sample_info = _sample_info(
            request, job, (len(sample_results.source_results), source_counts[request])
        )
        cases = rows_of(
            sample_info, sample_results, mixed.get(sample_results.sample.name, {}), warnings
        )
        if not cases:
            why = next(
                (source_result.reason for source_result in sample_results.source_results.values()),
                "",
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
        has_claims = sample.is_one_aten_call and all(tensor.numel() for tensor in sample.tensors)
        one_call = sample.is_one_aten_call or (len(traits.ops) == 1 and sample.mutated)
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
        own, unchecked = rules_that_do_not_fit(request.sample, options.mesh)
        warnings[request] = own + unchecked
        if any(override.op in request.sample.traits.ops for override in registry.active):
            on_trial.append(own)
    if on_trial and all(on_trial):
        raise ExploreError(on_trial[0][0])
    return warnings


def _explore_request(
    request: SampleRequest, patterns: list[Pattern], job: _Job, world: World
) -> tuple[SampleResults, int]:
    """One sample's results, and how many sources it has, explored or not."""
    sample, options = request.sample, job.options
    claims = Claims(sample, options.topology)
    limit = options.max_sources or source_limit(sample, options, job.work)
    is_varied = request.made_by == VARIED
    if is_varied:
        chosen = sources.choose_for_varied(
            patterns, sample, options.mesh, limit, claims, options.vary == "all"
        )
        chosen = list(dict.fromkeys([*chosen, *(source for source, _ in request.extra_rules)]))
        count = len(chosen)
    else:
        chosen, count = sources.choose_sources(
            patterns, sample, options.mesh, limit, claims.offered_inputs
        )
    share = 0.5 if is_varied else 1.0
    results = explore_sample(
        sample,
        claims,
        chosen,
        request.extra_rules,
        options,
        world,
        tick=lambda done: job.progress.advance(done * share),
        is_varied=is_varied,
    )
    return results, count


def _sample_info(
    request: SampleRequest, job: _Job, source_counts: tuple[int, int] = (0, 0)
) -> SampleInfo:
    sample, made_by = request.sample, request.made_by
    stands_in = job.options.device == "cpu" and any(map(kernels.stand_in_for, sample.traits.ops))
    if stands_in and made_by != VARIED:
        made_by = kernels.STAND_IN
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
            override.op in sample.traits.ops and not callable(override.users_rule)
            for override in registry.active
        ),
        loss_parallel=under_loss_parallel(),
        made_by=made_by,
    )


def untested_case(sample_info: SampleInfo, reason: str) -> CaseData:
    """The one row of a sample that has no source to show."""
    sample = sample_info.sample
    path = "composite" if sample.traits.ops else "none"
    if sample.is_one_aten_call:
        path = registry.path_of(sample.op)
    return CaseData(
        sample_info, SourceResult((), Claim(path)), Row((), None, "", None, "untested", reason)
    )


def with_stale_rules(samples: Sequence[SampleResults], world: World) -> list[SampleResults]:
    """The same results, with the faults that one call shows right after another.

    It runs each pair of calls that have one cache key, and yet differ in an argument or in the
    placement of a keyword tensor.
    """
    groups: dict[Hashable, list[SampleResults]] = {}
    if len(samples) > 1:
        for results in samples:
            sample = results.sample
            if sample.is_one_aten_call and results.source_results and not sample.traits.untestable:
                key = (sample.shapes, sample.slots, results.claims.cache_key())
                groups.setdefault(key, []).append(results)

    @functools.cache
    def runner(results: SampleResults) -> SourceRunner:
        truth = GroundTruth(
            results.sample, results.mesh, results.options.seed, [OWN_VALUES, FRESH, NAIVE]
        )
        return SourceRunner(truth, results.claims, results.options, world)

    source_results = {
        sample_results: dict(sample_results.source_results) for sample_results in samples
    }
    for group in groups.values():
        for first, second in itertools.permutations(group, 2):
            if not _differing_arguments(first.sample, second.sample):
                continue
            for source, source_result in source_results[second].items():
                if _could_go_stale(first, second, source_result):
                    source_results[second][source] = _run_after_other_call(
                        runner(first), runner(second), source_result, source
                    )
    for results in samples:
        for source, source_result in source_results[results].items():
            earlier = _with_whole_keyword_tensors(results, source_result)
            if earlier:
                source_results[results][source] = _run_after_other_call(
                    runner(results), runner(results), source_result, earlier
                )
    return [
        dataclasses.replace(sample_results, source_results=source_results[sample_results])
        for sample_results in samples
    ]


def _differing_arguments(first: Sample, second: Sample) -> list[str]:
    a, b = (
        schemas.named_arguments(sample.op, *sample.aten_arguments()) for sample in (first, second)
    )
    return [name for name in a if not tensors_in((a[name], b[name])) and a[name] != b[name]]


def _keyword_tensors(sample: Sample) -> dict[int, str]:
    """The names of the inputs that the aten call takes by keyword, by their positions."""
    kwargs = sample.program.calls[0].kwargs if sample.is_one_aten_call else {}
    return {ref.number: name for name, value in kwargs.items() for ref in refs_in(value)}


def _with_whole_keyword_tensors(
    results: SampleResults, source_result: SourceResult
) -> Layouts | None:
    """The source with those replicated, if that is another source with the same cache key."""
    keywords = _keyword_tensors(results.sample)
    whole = replicated(results.mesh)
    if not keywords or not results.judgements or source_result.dispatch not in ("ok", "raises"):
        return None
    source = tuple(
        whole if i in keywords else layout for i, layout in enumerate(source_result.source)
    )
    is_alike = results.claims.cache_key(source) == results.claims.cache_key(source_result.source)
    return source if source != source_result.source and is_alike else None


def _could_go_stale(
    first: SampleResults, second: SampleResults, source_result: SourceResult
) -> bool:
    """Whether the source passes in the second call, and the first gets another answer for it."""
    other = first.source_results.get(source_result.source)
    if other is None or not (source_result.result and other.result):
        return False
    if source_result.dispatch == "wrong" or source_result.run.earlier:
        return False
    same_outputs = first.sample.traits.outputs == second.sample.traits.outputs
    return not same_outputs or (source_result.target, source_result.result) != (
        other.target,
        other.result,
    )


def _run_after_other_call(
    first: SourceRunner, second: SourceRunner, source_result: SourceResult, earlier_source: Layouts
) -> SourceResult:
    """The source's record, with a fault if the second call fails only after the first."""
    source = source_result.source
    for trial in (OWN_VALUES, FRESH, NAIVE):
        before = first.truth.trial_data(trial.name, earlier_source)
        trial_data = second.truth.trial_data(trial.name, source)
        if not before or not trial_data:
            continue
        alone = second.real_run.run(source, trial_data, RunOptions(clears_caches=True)).dispatch
        if alone not in ("ok", "raises"):
            break
        run_options = RunOptions(earlier_call=(first.real_run, before, earlier_source))
        run = second.real_run.run(source, trial_data, run_options)
        if run.fault and (alone == "ok" or run.dispatch == "wrong"):
            run = dataclasses.replace(
                run, earlier_source=None if earlier_source == source else earlier_source
            )
            run = _as_cache_key_fault(run, first.truth.sample, second.truth.sample, source_result)
            return second.with_run(source_result, run, trial_data, run_options)
    return source_result


def _as_cache_key_fault(
    run: Run, first: Sample, second: Sample, source_result: SourceResult
) -> Run:
    assert run.fault is not None
    names = " and ".join(f"`{name}`" for name in _differing_arguments(first, second))
    other = first.args or "the defaults"
    if run.earlier_source:
        keywords = " and ".join(f"`{name}`" for name in _keyword_tensors(first).values())
        names, other = f"the placement of {keywords}", f"the source {show(run.earlier_source)}"
    reason = (
        f"DTensor's cache key leaves out {names}, so after a call with "
        f"{other} it reuses that call's rule, and {run.reason}; "
        "add the argument to the rule's RuntimeSchemaInfo"
    )
    claim = source_result.claim
    fault = dataclasses.replace(
        run.fault,
        site=claim.site,
        rule_function=claim.rule_function,
        op=second.name,
        pattern=STALE_KEY,
    )
    # The row is that of the rule which the call gets on its own.
    return dataclasses.replace(
        run,
        reason=reason,
        fault=fault,
        earlier=first.program,
        target=source_result.target or run.target,
        result=source_result.result or run.result,
        moved=source_result.moved,
    )
