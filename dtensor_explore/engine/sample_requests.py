"""Which samples to explore: OpInfo's, the user's own, or calls varied from those."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..calls import user
from ..calls.call import Call
from ..calls.sample import Sample
from ..errors import ExploreError
from ..placements.notation import Mesh, Pattern, Rule, parse_pattern, replicated
from ..samples import catalog, vary
from ..samples.catalog import inner_calls, most_varied_calls, sample_of
from ..samples.changes import call_of, python_call_of
from ..torchapi import schemas
from . import sources
from .options import (
    DEFAULT_SAMPLES,
    ELEMENTS_PER_OPINFO_SAMPLE,
    WORK_PER_CALL,
    Options,
    expected_work,
    work_per_opinfo_sample,
)
from .records import VARIED, CaseData

_VARIED_FROM = 8  # samples; those with the most dims to cut
_RECHECKED_RULES = 8  # missing rules for each varied call


@dataclass(frozen=True, eq=False)
class SampleRequest:
    """One sample that is to be explored, and what is known of it beforehand."""

    sample_id: int
    sample: Sample
    fixed: Pattern | None = None  # the layouts that DTensor arguments bring
    made_by: str = ""  # where it comes from, if not from the user or straight from OpInfo
    python_call: Call | None = None  # to vary, where the sample is only its aten call
    extra_rules: Sequence[Rule] = ()  # these get a row whether or not DTensor claims them


def patterns_of(request: SampleRequest, options: Options) -> list[Pattern]:
    """The sources that were asked for. It raises if they do not suit the sample."""
    sample, mesh = request.sample, options.mesh
    free, state = (None,) * sample.placed_count, (replicated(mesh),) * len(sample.state)
    asked = sources.patterns_for(options.inputs, len(free), mesh) if options.inputs else [free]
    return [sources.fit_pattern(p, request.fixed or free, sample, mesh) + state for p in asked]


def opinfo_requests(op: Any, options: Options) -> tuple[list[SampleRequest], int, float]:
    """The most telling samples that the budget allows, how many exist, and the work for each."""
    calls = catalog.calls_for(op, options.device, options.torch_dtype)
    count = int(min(len(calls), options.max_samples or DEFAULT_SAMPLES))
    work = work_per_opinfo_sample(count)
    requests: list[SampleRequest] = []
    spent = 0.0
    for i in most_varied_calls(calls, count):
        if spent > WORK_PER_CALL and not options.max_samples:
            break
        call, sample = calls[i], sample_of(calls[i])
        huge = sum(t.numel() for t in sample.tensors) > ELEMENTS_PER_OPINFO_SAMPLE
        if huge and requests and not options.max_samples:
            continue
        python_call = None
        if options.vary and not sample.traits.untestable and not schemas.is_overload(call.callee):
            python_call = python_call_of(sample, call)
        requests.append(SampleRequest(i, sample, made_by=call.made_by, python_call=python_call))
        spent += expected_work(sample, options, work)
    requests.sort(key=lambda request: request.sample_id)
    inner: list[SampleRequest] = []
    if options.composites == "split":
        # A refused sample has no ops, and gets its row as it is.
        chains = [
            sample_request
            for sample_request in requests
            if sample_request.sample.traits.ops and not sample_request.sample.is_one_aten_call
        ]
        for call in inner_calls([calls[request.sample_id] for request in chains]):
            inner.append(SampleRequest(len(calls) + len(inner), sample_of(call)))
    return requests + inner, len(calls) + len(inner), work


def own_requests(
    callee: Callable[..., Any], reference: object, calls: Sequence[Call], options: Options
) -> list[SampleRequest]:
    """The samples of the user's own calls."""
    requests = []
    for i, call in enumerate(calls):
        args, kwargs = call.args_and_kwargs
        if reference is None:
            placed = _count_of_placements(options)
            made = user.sample_from_call(
                callee, args, kwargs, options.device, placed, options.backward
            )
        else:
            made = user.sample_with_reference(
                callee, reference, args, kwargs, options.device, options.backward
            )
        sample, fixed = made
        python_call = None
        is_python = not (reference or schemas.is_operator(callee))
        if options.vary and is_python and isinstance(sample.function, Call):
            given = dataclasses.replace(sample.function, tensors=sample.tensors)
            python_call = python_call_of(sample, given)
        requests.append(SampleRequest(i, sample, fixed, python_call=python_call))
    return requests


def _count_of_placements(options: Options) -> int | None:
    """For how many tensors `inputs` gives placements, which may include a module's parameters."""
    if not options.inputs:
        return None
    texts = [options.inputs] if isinstance(options.inputs, str) else options.inputs
    widths = [len(parse_pattern(text, len(options.mesh))) for text in texts]
    return len(widths) if set(widths) == {1} else max(widths)


def varied_requests(
    given: Sequence[SampleRequest], available: int, cases: Sequence[CaseData], options: Options
) -> tuple[dict[Mesh, list[SampleRequest]], str]:
    """The varied calls by their mesh, and what to tell the user if there are too few.

    `cases` are the rows of the given samples, whose missing rules are tried again.
    """
    seeds = [request for request in given if not request.sample.traits.untestable]
    missing: dict[str, dict[Rule, None]] = {}  # by the name of the op
    for case in cases:
        if case.row.verdict == "missing":
            rules_of_op = missing.setdefault(case.sample_info.sample.name, {})
            rules_of_op[case.source_result.source, case.row.output] = None
    fixed = next((seed.fixed for seed in seeds if any(seed.fixed or ())), None)
    pinned = options.inputs or fixed or options.mesh_names
    meshes = itertools.repeat(options.mesh) if pinned else vary.meshes(options.mesh)
    first_id = max([available, *(seed.sample_id + 1 for seed in seeds)])
    small_calls = vary.SmallCalls(_calls_to_vary(seeds), options.seed)
    wants_all = options.vary == "all"
    wanted = 0 if wants_all else int(options.vary)
    by_mesh: dict[Mesh, list[SampleRequest]] = {}
    count = 0
    for sample in small_calls.every() if wants_all else small_calls.some(wanted):
        for mesh in dict.fromkeys([options.mesh, next(meshes)] if wants_all else [next(meshes)]):
            sample_id = first_id + count
            rules = [
                r for r in missing.get(sample.name, ()) if sources.rule_fits_sample(r, sample, mesh)
            ]
            start = sample_id * _RECHECKED_RULES % max(1, len(rules))
            rechecked = (rules[start:] + rules[:start])[:_RECHECKED_RULES]
            request = SampleRequest(sample_id, sample, fixed, VARIED, extra_rules=rechecked)
            if _is_wanted(request, dataclasses.replace(options, mesh=mesh)):
                by_mesh.setdefault(mesh, []).append(request)
                count += 1
        if count == wanted > 0:
            return by_mesh, ""
    if wants_all and small_calls.covers_only_pairs:
        return by_mesh, (
            f"there are over {vary.MOST_COMBINATIONS} small calls like a sample, so the {count:,} "
            "varied calls cover each pair of changes, and not each combination."
        )
    if wants_all and count:
        return by_mesh, ""
    shortfall = f"found {count} of the {wanted or 'many'} varied calls that were asked for."
    if small_calls.refusals:
        shortfall += f" The op rejects the others, as with {small_calls.refusals[0]}"
    return by_mesh, shortfall


def _calls_to_vary(seeds: Sequence[SampleRequest]) -> list[Call]:
    """Aten calls where there are any; and Python calls for chains, and for the richest sample."""
    richest = sorted(seeds, key=lambda seed: -seed.sample.shardable_dims)[:_VARIED_FROM]
    calls = [
        call_of(sample_request.sample)
        for sample_request in richest
        if sample_request.sample.is_one_aten_call or not sample_request.python_call
    ]
    for seed in richest:
        if seed.python_call and (not seed.sample.is_one_aten_call or seed is richest[0]):
            calls.append(seed.python_call)
    return calls


def _is_wanted(request: SampleRequest, options: Options) -> bool:
    """Whether a varied call still suits `inputs` and the other options."""
    try:
        patterns_of(request, options)
    except ExploreError:  # such as a shard of a dim that this call no longer has
        return False
    return request.sample.is_one_aten_call or options.composites != "skip"
