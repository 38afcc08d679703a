"""A table in a few lines, with what was untested or left out."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import pandas as pd

from ..ops.records import VARIED, VERDICTS, Study
from ..ops.run import DISPATCHES
from ..placements.notation import show, show_mesh
from ..text import Markdown
from .case import Case
from .faults import faults
from .frame import cases_of, require
from .query import rules


def _studies(cases: Sequence[Case]) -> list[Study]:
    return list(dict.fromkeys(case.study for case in cases))


def left_out(studies: Iterable[Study], only_unasked: bool = False) -> list[str]:
    """What the budget cut, for each op, and how to ask for it."""
    by_origin: dict[str, list[Study]] = {}
    for study in dict.fromkeys(studies):
        by_origin.setdefault(study.origin, []).append(study)
    notes = []
    for origin, own in by_origin.items():
        options, (taken, total) = own[0].options, own[0].samples
        if taken < total and not (only_unasked and options.max_samples):
            notes.append(
                f"{origin}: left out {total - taken:,} of {total:,} samples; "
                f"max_samples={total} explores them all."
            )
        cut = [s.sources for s in {s.key: s for s in own if s.sources[0] < s.sources[1]}.values()]
        if cut and not (only_unasked and options.max_sources):
            total = sum(count for _, count in cut)
            notes.append(
                f"{origin}: left out {total - sum(n for n, _ in cut):,} of {total:,} sources in "
                f"{len(cut)} sample(s); name others with inputs=, or raise max_sources."
            )
    return notes


def _code(text: str) -> str:
    """A Markdown code span, inside which any text stays text."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _listed(lines: Sequence[str], most: int = 8) -> list[str]:
    more = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return [f"  - {line}" for line in [*lines[:most], *more]]


def _faults(frame: pd.DataFrame) -> list[str]:
    found = [
        f"{_code(f'{each.op}: {each.rule}')}: {each.kind}, in {each.rows:,} row(s) of {each.ops:,} op(s)"
        + (f", at {_code(each.site)}" if each.site else "")
        for each in faults(frame).itertuples()
    ]
    return (
        [f"- {len(found):,} fault(s):", *_listed(found, 20)] if found else ["- No fault was found."]
    )


def summary(frame: pd.DataFrame) -> Markdown:
    require(frame, "verdict", "dispatch", "strides", "reason")
    cases = cases_of(frame)
    if not cases:
        return Markdown("The table has no rows.")
    studies, counts, table = _studies(cases), Counter(frame["verdict"]), rules(frame)
    ops = list(dict.fromkeys(frame["op"]))
    title = ", ".join(map(_code, ops)) if len(ops) <= 4 else f"{len(ops):,} ops"
    versions = ", ".join(dict.fromkeys(study.torch_version for study in studies))
    meshes = ", ".join(dict.fromkeys(show_mesh(study.mesh) for study in studies))
    lines = [
        f"{title} on torch {versions}, mesh {meshes}: "
        f"{len({s.key for s in studies}):,} sample(s), {len(frame):,} rows.",
        "",
        *_faults(frame),
        "- Rows: " + ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in VERDICTS) + ".",
    ]
    findings = list(dict.fromkeys(case.finding for case in cases if case.finding.source))
    runs = Counter(finding.dispatch for finding in findings)
    if findings:
        shown = ", ".join(f"{runs[kind]:,} {kind}" for kind in DISPATCHES if runs[kind])
        odd = sum(finding.run.strides == "mismatch" for finding in findings)
        if inferred := sum(finding.run.inferred for finding in findings):
            shown += f" ({inferred:,} of those that are ok follow from other runs)"
        lines.append(
            f"- Real run, by source: {shown}"
            + (f"; {odd:,} with a stride mismatch." if odd else ".")
        )
    if varied := sum(study.made_by == VARIED for study in studies):
        lines.append(
            f"- {varied:,} of the samples are varied calls, with rows only where a fault can be."
        )
    for verdict in ("incorrect", "missing"):
        found = [
            f"{_code(f'{op}: {rule}')} (holds in {holds} of {samples} samples)"
            for op, rule, holds, samples in table.loc[
                table["verdict"] == verdict, ["op", "rule", "holds", "samples"]
            ].itertuples(index=False)
        ]
        if found:
            lines += [f"- {len(found):,} {verdict} rule(s):", *_listed(found)]
    hangs = {
        _code(f"{case.study.sample.name}: {show(case.source)}"): None
        for case in cases
        if case.finding.dispatch == "diverges"
    }
    if hangs:
        lines += [
            f"- {len(hangs):,} source(s) on which the ranks diverge:",
            *_listed(list(hangs), 4),
        ]
    if untested := Counter(frame.loc[(frame["verdict"] == "untested").to_numpy(), "reason"]):
        reasons = [f"{count:,} row(s): {_code(reason)}" for reason, count in untested.most_common()]
        lines += ["- Untested:", *_listed(reasons, 4)]
    if notes := left_out(studies):
        lines += ["- Left out:", *_listed([_code(note) for note in notes], 4)]
    return Markdown("\n".join(lines))
