"""Which rules of a sample get a row, and the rows themselves."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from ..placements.notation import Layouts, replicated
from ..placements.options import implying_layouts
from ..truth.trials import SOLVER
from .explore_sample import SampleResults
from .records import CaseData, Row, SampleInfo, SourceResult
from .verdicts import verdict
from .worth import Worth, trivial_rules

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
