"""From the samples of one op to the rows of their table. Call it inside a sandbox."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..calls import stand_ins, user
from ..calls.call import Call
from ..calls.sample import Sample
from ..calls.trace import Trace, record
from ..errors import ExploreError, describe
from ..placements.notation import Layouts, Mesh, Pattern, implying_layouts, replicated
from ..progress import Progress
from ..ranks.world import World, open_world
from ..torchapi import registry, schemas
from ..torchapi.sandbox import under_loss_parallel
from ..torchapi.schemas import Overload
from ..truth.trials import SOLVER
from . import sources
from .cache_keys import with_stale_rules
from .claims import Claims, MalformedRule, fit_rule
from .explore_sample import SampleResults, explore_sample
from .options import WORK_PER_OPINFO_SAMPLE, Options, source_limit
from .records import VARIED, CaseData, Claim, Row, SampleInfo, SourceResult
from .sample_requests import SampleRequest, opinfo_requests, patterns_of, varied_requests
from .verdicts import Worth, trivial_rules, verdict


def _aten_calls(sample: Sample) -> list[Call]:
    if sample.single:
        return [Call.of(sample.op, *sample.aten_arguments())]
    inputs = sample.prepare(sample.tensors)
    return record(lambda: sample.call(inputs), inputs, Trace()).calls


def rules_that_do_not_fit(sample: Sample, mesh: Mesh) -> tuple[list[str], list[str]]:
    """What does not suit this sample in the rules that are on trial or registered by the user,
    and what else must be said of those rules."""
    on_trial = {each.op: each for each in registry.active if each.op in sample.traits.ops}
    rules = {op: registry.registered_function(op) for op in sample.traits.ops}
    rules |= {op: each.given for op, each in on_trial.items()}
    found: list[str] = []
    remarks: list[str] = []
    for call in _aten_calls(sample) if any(rules.values()) else ():
        op, trial = call.op, on_trial.get(call.op)
        if not rules.get(op):
            continue
        single_dim = trial is not None and trial.single_dim
        args, kwargs = registry.describe_call(*call.given, mesh, single_dim)
        try:
            fitted = fit_rule(op, rules[op], single_dim, args, kwargs)
        except MalformedRule as error:
            found.append(str(error))
        except Exception as error:  # no misfit: the rule may work for the sources asked for
            remarks.append(
                f"The rule of {op} was not checked for placements that do not fit the call. "
                f"With replicated inputs, the check raises {describe(error)}"
            )
        else:
            found += fitted.misfits
            if callable(rules[op]) and not single_dim:
                remarks += _differences_once_registered(op, fitted.mended, trial)
    return list(dict.fromkeys(found)), remarks


def _differences_once_registered(
    op: Overload, mended: list[str], trial: registry.Override | None
) -> list[str]:
    """How a function would fare worse under `register_sharding` than it does on trial."""
    if trial is None:
        return [
            f"The function registered for {op} {what}, so DTensor can raise." for what in mended
        ]
    lead = f"Once registered, the rule on trial for {op}"
    found = [
        f"{lead} can make DTensor raise: it {what}, which try_rule makes up for." for what in mended
    ]
    if trial.displaces == "single_dim":
        found.append(
            f"{lead} would be ignored, as torch's single-dim rule comes before register_sharding. "
            "Write it in single-dim form, or remove torch's as a draft does."
        )
    if schemas.returns_list(op):
        found.append(
            f"{lead} would place only one output of the list, where try_rule places them all. "
            "A draft has the lines that it needs."
        )
    return found


def warnings_about(found: SampleResults) -> list[str]:
    sample = found.sample
    called = [call.known for call in sample.program.calls]
    named = filter(schemas.is_overload, [*called, getattr(sample.function, "callee", None)])
    notes = [
        registry.ignored_registration(op) for op in dict.fromkeys([*sample.traits.ops, *named])
    ]
    if sample.single:
        notes.append(registry.passed_over(sample.op))
    if sample.traits.unread:
        notes.append(
            f"{sample.name} also returns {' and '.join(sample.traits.unread)}, which is not compared. "
            "Return its tensors in a tuple, a dict or a dataclass."
        )
    refuses = all(source_result.claim.refusal for source_result in found.source_results.values())
    if refuses and found.claims.path not in ("none", "decomposition"):
        whole = (replicated(found.mesh),) * len(sample.tensors)
        why = found.claims.claim(whole).refusal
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
    for found in samples if len(samples) > 1 else ():
        if len(found.sample.traits.outputs) < 2 or found.options.incorrect_only:
            continue
        for source, source_result in found.source_results.items() if found.judgements else ():
            known = mixed.setdefault(found.sample.name, {}).setdefault(source, {})
            known.update(dict.fromkeys(_outputs_with_a_row(found, source_result)[0]))
    return dict(mixed)


def rows_of(
    sample_info: SampleInfo, found: SampleResults, mixed: Outputs, warnings: Sequence[str]
) -> list[CaseData]:
    """The sample's rows, source by source. Equal rows are one object, to save memory."""
    if found.sample.traits.untestable:
        by_source = {source: [_untested_row(found, source)] for source in found.source_results}
    else:
        by_source = _judged_rows(found, mixed)
    shared: dict[Row, Row] = {}
    cases = []
    for source, rows in by_source.items():
        source_result = _with_counterexamples(found, source, rows)
        for row in rows:
            if warnings and not row.reason and row.verdict != "invalid":
                row = row._replace(reason=warnings[0])
            cases.append(CaseData(sample_info, source_result, shared.setdefault(row, row)))
    return cases


def _with_counterexamples(
    found: SampleResults, source: Layouts, rows: Sequence[Row]
) -> SourceResult:
    kept = []
    for row in rows:
        refutation = (
            found.judgements[source].refutation(row.output)
            if row.refuted_by == SOLVER.name
            else None
        )
        if refutation and refutation.split_inputs:
            kept.append((row.output, refutation.split_inputs))
    source_result = found.source_results[source]
    return (
        dataclasses.replace(source_result, counterexamples=tuple(kept)) if kept else source_result
    )


def _untested_row(found: SampleResults, source: Layouts) -> Row:
    """The rule cannot be tested, though the run of a random op can still go wrong."""
    source_result = found.source_results[source]
    claimed = None if source_result.result is None else bool(source_result.claim.outputs)
    row = Row(
        source_result.result or (), None, "", claimed, "untested", found.sample.traits.untestable
    )
    if source_result.dispatch == "wrong":
        return row._replace(verdict="incorrect", reason=source_result.reason)
    return row


def _judged_rows(found: SampleResults, mixed: Outputs) -> dict[Layouts, list[Row]]:
    worth = Worth(found.sample, found.mesh)
    by_source: dict[Layouts, list[Row]] = {}
    missing = []
    for source, source_result in found.source_results.items():
        judged = found.judgements.get(source)
        outputs, left_out = _outputs_with_a_row(found, source_result)
        if judged and not judged.untested and source in mixed:
            unproven = [o for o in mixed[source] if judged.covers(o) and not judged.holds(o)]
            outputs = list(dict.fromkeys(outputs + unproven))
        by_source[source] = []
        for output in outputs:
            confirmation = found.confirmations.get((source, output))
            row = verdict(source_result, judged, output, confirmation, worth.implied)
            if (
                found.sample.has_reference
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
        found.sample, found.mesh, found.options.seed, missing
    ).items():
        rows = by_source[source]
        n = [row.output for row in rows].index(output)
        rows[n] = rows[n]._replace(verdict="implied", reason=why)
    return by_source


def _outputs_with_a_row(
    found: SampleResults, source_result: SourceResult
) -> tuple[list[Layouts], int]:
    """The outputs that get a row, and how many valid mixed ones are left out."""
    source, judged = source_result.source, found.judgements.get(source_result.source)
    named = found.candidates.named(source_result)
    if found.options.incorrect_only:
        if not (source_result.has_fault or found.shows_every_source):
            named = [*source_result.claim.outputs, *found.candidates.extra.get(source, ())]
        elif not named:  # a refusal stands on the replicated output
            named = [(replicated(found.mesh),) * len(found.sample.traits.outputs)]
        return list(dict.fromkeys(named)), 0
    first, *rest = found.candidates.usual(source)
    shared = set(first).intersection(*rest)
    alike = [(layout,) * (1 + len(rest)) for layout in first if layout in shared]
    if not rest or not judged or judged.untested:
        return list(dict.fromkeys(alike + named)), 0
    standing = judged.standing
    count = math.prod(map(len, standing))
    if count > MAX_MIXED:
        standing = [
            [layout for layout in kept if set(implying_layouts(layout)).isdisjoint(kept)]
            for kept in standing
        ]
    mixed = list(itertools.islice(itertools.product(*standing), MAX_MIXED))
    shown = {*mixed, *filter(judged.holds, alike + named)}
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
        for mesh, own in by_mesh.items():
            own_options = dataclasses.replace(options, mesh=mesh, incorrect_only=True)
            own_job = job._replace(options=own_options, work=WORK_PER_OPINFO_SAMPLE)
            varied += _explore(own, own_job).cases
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
        found = results[request]
        warnings = warnings_about(found) + misfit_warnings.get(request, [])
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
