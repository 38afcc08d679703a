"""A table summed up: grouped by rule, and in a few lines of Markdown."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from ..engine.records import DISPATCHES, VARIED, VERDICTS, SampleInfo
from ..placements.notation import show, show_mesh
from ..text import Markdown, bullets, code_span
from .case import Case, cases_of, require
from .display import Table
from .faults import faults
from .query import sample_numbers, unchecked_ops

COUNTS = ("holds", "claimed_in", "samples", "proved_in")


def by_rule(frame: pd.DataFrame) -> pd.DataFrame:
    """For each row, what the whole table says of its op and rule, with a fresh index.

    `rule` numbers the rules, `severity` is the position in VERDICTS of the row's own verdict, so
    lower is graver, and `worst` is that of the rule's gravest. The columns of COUNTS count samples.
    """
    require(frame, "op", "rule", "valid", "claimed", "verdict")
    ops = pd.factorize(frame["op"])[0]
    rule_ids, distinct = pd.factorize(frame["rule"])
    op_and_rule_ids = ops * (len(distinct) + 1) + rule_ids  # one number for each pair
    rows = pd.DataFrame(
        {
            "rule": pd.factorize(op_and_rule_ids)[0],
            "sample": sample_numbers(cases_of(frame)),
            "severity": pd.Index(VERDICTS).get_indexer(frame["verdict"].astype(object)),
            "valid": frame["valid"].fillna(False).to_numpy(bool),
            "proved": [case.row.proved for case in cases_of(frame)],
            "claimed": frame["claimed"].fillna(False).to_numpy(bool),
        }
    )
    once_for_each_sample = rows.sort_values("severity").drop_duplicates(["rule", "sample"])
    totals = once_for_each_sample.groupby("rule").agg(
        worst=("severity", "min"),
        holds=("valid", "sum"),
        claimed_in=("claimed", "sum"),
        samples=("sample", "size"),
        proved_in=("proved", "sum"),
    )
    return rows[["rule", "severity"]].join(totals, on="rule")


def worst_rows(grouped: pd.DataFrame) -> pd.DataFrame:
    """Of these rows of `by_rule`, the gravest of each rule. The gravest rules come first."""
    ordered = grouped.sort_values(["worst", "rule", "severity"], kind="stable")
    return ordered.drop_duplicates("rule")


def rules(frame: pd.DataFrame) -> pd.DataFrame:
    """A row for each op and rule. `df.dx.rules()` adds the conditions of the missing ones."""
    require(frame, "source", "output")
    chosen = worst_rows(by_rule(frame))
    rows = frame.iloc[chosen.index].reset_index(drop=True)
    counts = {name: chosen[name].to_numpy(np.int64) for name in COUNTS}
    described = rows[["op", "rule", "source", "output", "verdict"]]
    return Table(described.assign(**counts, case=rows["case"]))


def summary(frame: pd.DataFrame) -> Markdown:
    require(frame, "op", "verdict", "dispatch", "strides", "reason")
    cases = cases_of(frame)
    if not cases:
        return Markdown("The table has no rows.")
    sample_infos = list(dict.fromkeys(case.sample_info for case in cases))
    one_for_each_source = list({case.source_result: case for case in cases if case.source}.values())
    verdicts = Counter(frame["verdict"])
    lines = [
        _title(frame, sample_infos),
        "",
        *_faults(frame),
        "- Rows: " + ", ".join(f"{verdicts[name]:,} {name}" for name in VERDICTS) + ".",
        *_proofs(cases),
        *_runs(one_for_each_source),
    ]
    varied = sum(sample_info.made_by == VARIED for sample_info in sample_infos)
    if varied:
        lines.append(
            f"- {varied:,} of the samples are varied calls, with rows only for what DTensor does."
        )
    lines += _notable_rules(frame)
    lines += _sources(one_for_each_source, "diverges", "on which the ranks diverge")
    lines += _sources(one_for_each_source, "raises", "that DTensor refuses")
    untested = Counter(frame.loc[(frame["verdict"] == "untested").to_numpy(), "reason"])
    reasons = [f"{n:,} row(s): {code_span(reason)}" for reason, n in untested.most_common()]
    lines += bullets("Untested:", reasons, 4)
    lines += bullets("Left out:", [code_span(note) for note in budget_notes(sample_infos)], 4)
    return Markdown("\n".join(lines))


def _title(frame: pd.DataFrame, sample_infos: Sequence[SampleInfo]) -> str:
    ops = list(dict.fromkeys(frame["op"]))
    named = ", ".join(map(code_span, ops)) if len(ops) <= 4 else f"{len(ops):,} ops"
    versions = ", ".join(dict.fromkeys(sample_info.torch_version for sample_info in sample_infos))
    meshes = ", ".join(dict.fromkeys(show_mesh(sample_info.mesh) for sample_info in sample_infos))
    samples = len({sample_info.key for sample_info in sample_infos})
    return (
        f"{named} on torch {versions}, mesh {meshes}: {samples:,} sample(s), {len(frame):,} rows."
    )


def _faults(frame: pd.DataFrame) -> list[str]:
    found = []
    for fault in faults(frame).itertuples():
        rule = code_span(f"{fault.op}: {fault.rule}")
        site = f", at {code_span(fault.site)}" if fault.site else ""
        found.append(f"{rule}: {fault.kind}, in {fault.rows:,} row(s) of {fault.ops:,} op(s){site}")
    lines = bullets(f"{len(found):,} fault(s):", found, 20)
    unchecked = unchecked_ops(frame)
    if unchecked:
        reasons = [f"{code_span(op)}: {code_span(reason)}" for op, reason in unchecked.items()]
        lines += bullets(f"**Nothing was checked** of {len(unchecked):,} op(s):", reasons, 4)
    if found or len(unchecked) == frame["op"].nunique():
        return lines
    if unchecked or frame["verdict"].eq("untested").any() or frame["dispatch"].eq("raises").any():
        return ["- No fault was found in what could be checked; the rest is listed below.", *lines]
    return ["- No fault was found."]


def _proofs(cases: Sequence[Case]) -> list[str]:
    rows = [
        case.row for case in cases if case.row.valid and case.row.verdict in ("correct", "missing")
    ]
    proved = sum(row.proved for row in rows)
    if not rows:
        return []
    return [
        f"- Of the {len(rows):,} valid rules that are correct or missing, {proved:,} are proved; "
        f"{len(rows) - proved:,} only passed every trial."
    ]


def _runs(cases: Sequence[Case]) -> list[str]:
    """How the real runs ended, given one case for each source."""
    if not cases:
        return []
    outcomes = Counter(case.source_result.dispatch for case in cases)
    text = ", ".join(f"{outcomes[name]:,} {name}" for name in DISPATCHES if outcomes[name])
    inferred = sum(case.source_result.run.inferred for case in cases)
    if inferred:
        text += f" ({inferred:,} of those that are ok follow from other runs)"
    mismatches = sum(case.source_result.run.strides == "mismatch" for case in cases)
    if mismatches:
        text += f"; {mismatches:,} with a stride mismatch"
    return [f"- Real run, by source: {text}."]


def _notable_rules(frame: pd.DataFrame) -> list[str]:
    table = rules(frame)
    lines = []
    for verdict in ("incorrect", "missing"):
        found = [
            f"{code_span(f'{row.op}: {row.rule}')} (holds in {row.holds} of {row.samples} samples)"
            for row in table[table["verdict"] == verdict].itertuples()
        ]
        lines += bullets(f"{len(found):,} {verdict} rule(s):", found, 8)
    return lines


def _sources(cases: Sequence[Case], outcome: str, words: str) -> list[str]:
    """The sources whose run ends in this way, call by call, with the first one's reason."""
    by_call: dict[str, dict[str, str]] = {}
    for case in cases:
        # Propagation can refuse a source that was never run.
        refused = outcome == "raises" and bool(case.source_result.claim.refusal)
        if case.source_result.dispatch == outcome or (
            refused and case.source_result.dispatch == "skipped"
        ):
            sample = case.sample_info.sample
            reasons = by_call.setdefault(f"{sample.name}({sample.arguments_text})", {})
            reasons[show(case.source)] = case.source_result.reason
    items = []
    for call, reasons in by_call.items():
        sources = " and ".join(map(code_span, list(reasons)[:4]))
        if len(reasons) > 4:
            sources += f" and {len(reasons) - 4:,} more"
        reason = next(iter(reasons.values()))
        items.append(f"{code_span(call)} from {sources}: {code_span(reason, 160)}")
    return bullets(f"{sum(map(len, by_call.values())):,} source(s) {words}:", items, 8)


def budget_notes(sample_infos: Iterable[SampleInfo], skip_users_limits: bool = False) -> list[str]:
    """What the budget cut, for each op, and how to ask for it.

    `skip_users_limits` leaves out the cuts that the user's own `max_samples` or `max_sources` made.
    """
    by_origin: dict[str, list[SampleInfo]] = {}
    for sample_info in dict.fromkeys(sample_infos):
        by_origin.setdefault(sample_info.origin, []).append(sample_info)
    notes = []
    for origin, own in by_origin.items():
        options = own[0].options
        taken, total = own[0].samples
        if taken < total and not (skip_users_limits and options.max_samples):
            notes.append(
                f"{origin}: left out {total - taken:,} of {total:,} samples; "
                f"max_samples={total} explores them all."
            )
        cut = {}
        for sample_info in own:
            explored, existing = sample_info.sources
            if explored < existing:
                cut[sample_info.key] = (explored, existing)
        if cut and not (skip_users_limits and options.max_sources):
            taken, total = map(sum, zip(*cut.values(), strict=True))
            notes.append(
                f"{origin}: left out {total - taken:,} of {total:,} sources in "
                f"{len(cut)} sample(s); name others with inputs=, or raise max_sources."
            )
    return notes
