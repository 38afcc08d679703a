"""Finding rules that depend on an argument which DTensor's cache key leaves out.

Such a rule is right on the first call, and its cached answer is wrong for the second.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..torchapi import schemas
from ..torchapi.trees import tensors_in
from .investigation import Investigation
from .real_run import How
from .run import STALE_KEY
from .truth.trials import FRESH, NAIVE, OWN_VALUES


def _differing(first: Investigation, second: Investigation) -> list[str]:
    a, b = (
        schemas.named_arguments(i.sample.op, *i.sample.aten_arguments()) for i in (first, second)
    )
    return [name for name in a if not tensors_in((a[name], b[name])) and a[name] != b[name]]


def _replay(first: Investigation, second: Investigation, names: Sequence[str]) -> None:
    same_outputs = first.sample.traits.outputs == second.sample.traits.outputs
    for source, own in second.findings.items():
        other = first.findings.get(source)
        if (
            other is None
            or own.dispatch == "wrong"
            or own.run.earlier
            or not (own.result and other.result)
        ):
            continue
        if same_outputs and (own.target, own.result) == (other.target, other.result):
            continue
        for trial in (OWN_VALUES.name, FRESH.name, NAIVE.name):
            before, draw = first.truth.draw(trial, source), second.truth.draw(trial, source)
            if not (before and draw):
                continue
            if second.real.run(source, draw, How(cold=True)).dispatch != "ok":
                break
            how = How(after=(first.real, before))
            run = second.real.run(source, draw, how)
            if run.fault:
                reason = (
                    f"DTensor's cache key leaves out {' and '.join(f'`{n}`' for n in names)}, so after "
                    f"a call with {first.sample.args or 'the defaults'} it reuses that call's rule, and "
                    f"{run.reason}; add the argument to the rule's RuntimeSchemaInfo"
                )
                site, home = second.claims.site
                fault = dataclasses.replace(
                    run.fault, site=site, home=home, op=second.sample.name, pattern=STALE_KEY
                )
                # The row is that of the rule which the call gets on its own.
                run = dataclasses.replace(
                    run,
                    reason=reason,
                    fault=fault,
                    earlier=first.sample.program,
                    target=own.target,
                    result=own.result,
                    moved=own.moved,
                )
                second.record(source, run, draw, how)
                break


def check(investigations: Sequence[Investigation]) -> None:
    """Run pairs of calls that differ in an argument but have one cache key, one after the other."""
    groups: dict[Any, list[Investigation]] = defaultdict(list)
    for each in investigations if len(investigations) > 1 else ():
        sample = each.sample
        if sample.single and each.findings and not sample.traits.untestable:
            groups[sample.shapes, sample.slots, each.claims.cache_key()].append(each)
    for group in groups.values():
        for first, second in itertools.permutations(group, 2):
            if names := _differing(first, second):
                _replay(first, second, names)
