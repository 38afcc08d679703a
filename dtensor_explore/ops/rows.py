"""Which rules of an investigation get a row."""

import itertools
import math
from collections.abc import Iterable, Mapping

from ..placements.notation import Layouts
from ..placements.options import simpler
from .investigation import Investigation
from .records import Finding, Row
from .verdicts import verdict
from .worth import Worth

MAX_MIXED = 256  # valid mixed rows for one source of a call with several outputs


def outputs_of(found: Investigation, finding: Finding) -> tuple[list[Layouts], int]:
    """The outputs that get a row, and how many valid mixed ones were left out."""
    source, judged = finding.source, found.judgements.get(finding.source)
    named = found.named_outputs(source)
    if found.options.incorrect_only:
        failed = finding.dispatch == "wrong" or finding.parts_ways or finding.run.earlier
        failed = failed or finding.rule_crash
        wanted = named if failed else [*finding.claim.outputs, *found.also.get(source, ())]
        return list(dict.fromkeys(wanted)), 0
    first, *rest = found.output_choices(source)
    shared = set(first).intersection(*rest)
    agreeing = [(layout,) * (1 + len(rest)) for layout in first if layout in shared]
    mixed: list[Layouts] = []
    left_out = 0
    if rest and judged and not judged.untested:
        standing = judged.standing
        if (count := math.prod(map(len, standing))) > MAX_MIXED:
            standing = [
                [x for x in kept if not any(s in kept for s in simpler(x))] for kept in standing
            ]
        mixed = list(itertools.islice(itertools.product(*standing), MAX_MIXED))
        left_out = count - len({*mixed, *filter(judged.holds, agreeing + named)})
    return list(dict.fromkeys(agreeing + mixed + named)), max(0, left_out)


def rows_of(
    found: Investigation, elsewhere: Mapping[Layouts, Iterable[Layouts]]
) -> dict[Layouts, list[Row]]:
    """`elsewhere` has the mixed outputs that other samples give a row. Where this one refutes
    them they get a row too, or a rule would count only the samples in which it holds."""
    if untestable := found.sample.traits.untestable:
        return {
            source: [
                Row(
                    f.result or (),
                    None,
                    "",
                    None if f.result is None else bool(f.claim.outputs),
                    "untested",
                    untestable,
                )
            ]
            for source, f in found.findings.items()
        }
    worth, rows = Worth(found), {}
    for source, finding in found.findings.items():
        judged = found.judgements.get(source)
        outputs, left_out = outputs_of(found, finding)
        if judged and not judged.untested and source in elsewhere:
            refuted = (o for o in elsewhere[source] if judged.covers(o) and not judged.holds(o))
            outputs = list(dict.fromkeys([*outputs, *refuted]))
        rows[source] = [
            verdict(
                finding, judged, output, found.confirmations.get((source, output)), worth.implied
            )
            for output in outputs
        ]
        if left_out:
            note = f"{left_out:,} more valid mixes of this source's outputs have no row"
            rows[source] = [
                r._replace(reason=note) if r.valid and not r.reason else r for r in rows[source]
            ]
    missing = [
        (source, r.output) for source, own in rows.items() for r in own if r.verdict == "missing"
    ]
    for (source, output), why in worth.idle(missing).items():
        rows[source] = [
            r._replace(verdict="implied", reason=why) if r.output == output else r
            for r in rows[source]
        ]
    return rows
