"""Finding rules that depend on an argument which DTensor's cache key leaves out.

Such a rule is right on the first call, and its cached answer is wrong for the second.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence

from ..calls.call import refs_in
from ..calls.sample import Sample
from ..placements.notation import Layouts, replicated, show
from ..ranks.world import World
from ..torchapi import schemas
from ..torchapi.trees import tensors_in
from ..truth.judge import GroundTruth
from ..truth.trials import FRESH, NAIVE, OWN_VALUES
from .explore_sample import SampleResults
from .real_run import RunOptions
from .records import STALE_KEY, Run, SourceResult
from .source_runs import SourceRunner


def with_stale_rules(samples: Sequence[SampleResults], world: World) -> list[SampleResults]:
    """The same results, with the faults that one call shows right after another.

    It runs each pair of calls that have one cache key, and yet differ in an argument or in the
    placement of a keyword tensor.
    """
    groups: dict[Hashable, list[SampleResults]] = {}
    for found in samples if len(samples) > 1 else ():
        sample = found.sample
        if sample.single and found.source_results and not sample.traits.untestable:
            key = (sample.shapes, sample.slots, found.claims.cache_key())
            groups.setdefault(key, []).append(found)

    @functools.cache
    def runner(found: SampleResults) -> SourceRunner:
        truth = GroundTruth(
            found.sample, found.mesh, found.options.seed, [OWN_VALUES, FRESH, NAIVE]
        )
        return SourceRunner(truth, found.claims, found.options, world)

    source_results = {found: dict(found.source_results) for found in samples}
    for group in groups.values():
        for first, second in itertools.permutations(group, 2):
            if not _differing_arguments(first.sample, second.sample):
                continue
            for source, source_result in source_results[second].items():
                if _could_go_stale(first, second, source_result):
                    source_results[second][source] = _run_after_other_call(
                        runner(first), runner(second), source_result, source
                    )
    for found in samples:
        for source, source_result in source_results[found].items():
            earlier = _with_whole_keyword_tensors(found, source_result)
            if earlier:
                source_results[found][source] = _run_after_other_call(
                    runner(found), runner(found), source_result, earlier
                )
    return [dataclasses.replace(found, source_results=source_results[found]) for found in samples]


def _differing_arguments(first: Sample, second: Sample) -> list[str]:
    a, b = (schemas.named_arguments(each.op, *each.aten_arguments()) for each in (first, second))
    return [name for name in a if not tensors_in((a[name], b[name])) and a[name] != b[name]]


def _keyword_tensors(sample: Sample) -> dict[int, str]:
    """The names of the inputs that the aten call takes by keyword, by their positions."""
    kwargs = sample.program.calls[0].kwargs if sample.single else {}
    return {ref.number: name for name, value in kwargs.items() for ref in refs_in(value)}


def _with_whole_keyword_tensors(found: SampleResults, own: SourceResult) -> Layouts | None:
    """The source with those replicated, if that is another source with the same cache key."""
    keywords, whole = _keyword_tensors(found.sample), replicated(found.mesh)
    if not keywords or not found.judgements or own.dispatch not in ("ok", "raises"):
        return None
    source = tuple(whole if i in keywords else layout for i, layout in enumerate(own.source))
    is_alike = found.claims.cache_key(source) == found.claims.cache_key(own.source)
    return source if source != own.source and is_alike else None


def _could_go_stale(first: SampleResults, second: SampleResults, own: SourceResult) -> bool:
    """Whether the source passes in the second call, and the first gets another answer for it."""
    other = first.source_results.get(own.source)
    if other is None or not (own.result and other.result):
        return False
    if own.dispatch == "wrong" or own.run.earlier:
        return False
    same_outputs = first.sample.traits.outputs == second.sample.traits.outputs
    return not same_outputs or (own.target, own.result) != (other.target, other.result)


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
        alone = second.real.run(source, trial_data, RunOptions(cold=True)).dispatch
        if alone not in ("ok", "raises"):
            break
        run_options = RunOptions(after=(first.real, before, earlier_source))
        run = second.real.run(source, trial_data, run_options)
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
        run.fault, site=claim.site, home=claim.home, op=second.name, pattern=STALE_KEY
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
