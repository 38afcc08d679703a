"""Finding rules that depend on an argument which DTensor's cache key leaves out.

Such a rule is right on the first call, and its cached answer is wrong for the second.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence

from ..capture.sample import Sample
from ..cluster.world import World
from ..torchapi import schemas
from ..torchapi.trees import tensors_in
from .explore_sample import SampleResults
from .real_run import How
from .records import Finding
from .run import STALE_KEY, Run
from .source_runs import SourceRunner
from .truth.judge import Truth
from .truth.trials import FRESH, NAIVE, OWN_VALUES


def with_stale_rules(samples: Sequence[SampleResults], world: World) -> list[SampleResults]:
    """The same results, with the faults that one call shows right after another.

    It runs each pair of calls that differ in an argument and yet have one cache key.
    """
    groups: dict[Hashable, list[SampleResults]] = {}
    for found in samples if len(samples) > 1 else ():
        sample = found.sample
        if sample.single and found.findings and not sample.traits.untestable:
            key = (sample.shapes, sample.slots, found.claims.cache_key())
            groups.setdefault(key, []).append(found)

    @functools.cache
    def runner(found: SampleResults) -> SourceRunner:
        truth = Truth(found.sample, found.mesh, found.options.seed, [OWN_VALUES, FRESH, NAIVE])
        return SourceRunner(truth, found.claims, found.options, world)

    findings = {found: dict(found.findings) for found in samples}
    for group in groups.values():
        for first, second in itertools.permutations(group, 2):
            if not _differing_arguments(first.sample, second.sample):
                continue
            for source, finding in findings[second].items():
                if _could_go_stale(first, second, finding):
                    findings[second][source] = _after(runner(first), runner(second), finding)
    return [dataclasses.replace(found, findings=findings[found]) for found in samples]


def _differing_arguments(first: Sample, second: Sample) -> list[str]:
    a, b = (schemas.named_arguments(each.op, *each.aten_arguments()) for each in (first, second))
    return [name for name in a if not tensors_in((a[name], b[name])) and a[name] != b[name]]


def _could_go_stale(first: SampleResults, second: SampleResults, own: Finding) -> bool:
    """Whether the source passes in the second call, and the first gets another answer for it."""
    other = first.findings.get(own.source)
    if other is None or not (own.result and other.result):
        return False
    if own.dispatch == "wrong" or own.run.earlier:
        return False
    same_outputs = first.sample.traits.outputs == second.sample.traits.outputs
    return not same_outputs or (own.target, own.result) != (other.target, other.result)


def _after(first: SourceRunner, second: SourceRunner, finding: Finding) -> Finding:
    """The source's record, with a fault if the second call fails only after the first."""
    source = finding.source
    for trial in (OWN_VALUES, FRESH, NAIVE):
        before, draw = first.truth.draw(trial.name, source), second.truth.draw(trial.name, source)
        if not before or not draw:
            continue
        if second.real.run(source, draw, How(cold=True)).dispatch != "ok":
            break
        how = How(after=(first.real, before))
        run = second.real.run(source, draw, how)
        if run.fault:
            run = _blamed_on_the_key(run, first.truth.sample, second.truth.sample, finding)
            return second.with_run(finding, run, draw, how)
    return finding


def _blamed_on_the_key(run: Run, first: Sample, second: Sample, finding: Finding) -> Run:
    assert run.fault is not None
    names = " and ".join(f"`{name}`" for name in _differing_arguments(first, second))
    reason = (
        f"DTensor's cache key leaves out {names}, so after a call with "
        f"{first.args or 'the defaults'} it reuses that call's rule, and {run.reason}; "
        "add the argument to the rule's RuntimeSchemaInfo"
    )
    claim = finding.claim
    fault = dataclasses.replace(
        run.fault, site=claim.site, home=claim.home, op=second.name, pattern=STALE_KEY
    )
    # The row is that of the rule which the call gets on its own.
    return dataclasses.replace(
        run,
        reason=reason,
        fault=fault,
        earlier=first.program,
        target=finding.target,
        result=finding.result,
        moved=finding.moved,
    )
