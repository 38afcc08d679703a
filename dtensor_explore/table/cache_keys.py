"""Finding rules that depend on an argument which DTensor's cache key leaves out.

Such a rule is right on the first call, and its cached answer is wrong for the second.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..internals import schemas
from ..internals.trees import tensors_in
from ..placements.notation import replicated
from ..truth.trials import FRESH, NAIVE, OWN_VALUES
from .investigation import Investigation


def _differing(first: Investigation, second: Investigation) -> list[str]:
    a, b = (
        schemas.named_arguments(i.sample.op, *i.sample.aten_arguments()) for i in (first, second)
    )
    return [name for name in a if not tensors_in((a[name], b[name])) and a[name] != b[name]]


def _replay(first: Investigation, second: Investigation, names: Sequence[str]) -> None:
    same_outputs = first.sample.traits.outputs == second.sample.traits.outputs
    for source, answers in second.answers.items():
        own, other = answers.finding, first.answers.get(source)
        if other is None or own.dispatch == "wrong" or not (own.result and other.finding.result):
            continue
        if same_outputs and (own.target, own.result) == (
            other.finding.target,
            other.finding.result,
        ):
            continue
        for trial in (OWN_VALUES.name, FRESH.name, NAIVE.name):
            before, draw = first.truth.draw(trial, source), second.truth.draw(trial, source)
            if before is None or draw is None:
                continue
            if second.real.outcome(source, draw, cold=True).dispatch != "ok":
                break
            outcome = second.real.outcome(source, draw, after=(first.real, before))
            if outcome.dispatch in ("wrong", "raises", "diverges"):
                reason = (
                    f"DTensor's cache key leaves out {' and '.join(f'`{n}`' for n in names)}, so after "
                    f"a call with {first.sample.args or 'the defaults'} it reuses that call's rule, and "
                    f"{outcome.reason}; add the argument to the rule's RuntimeSchemaInfo"
                )
                second.note(answers, outcome, draw)
                answers.finding = dataclasses.replace(
                    answers.finding, reason=reason, earlier=first.sample.program
                )
                break


def check(investigations: Sequence[Investigation]) -> None:
    """Run pairs of calls that differ in an argument but have one cache key, one after the other."""
    groups: dict[Any, list[Investigation]] = defaultdict(list)
    for each in investigations:
        sample = each.sample
        if each.claims is not None and each.answers and not sample.traits.untestable:
            whole = (replicated(each.mesh),) * len(sample.slots)
            groups[sample.shapes, sample.slots, each.claims.cache_key(whole)].append(each)
    for group in groups.values():
        for first, second in itertools.permutations(group, 2):
            if names := _differing(first, second):
                _replay(first, second, names)
