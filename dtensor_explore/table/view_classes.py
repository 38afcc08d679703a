"""The table that `dx.views` gives, its summary, and what changed between two of them."""

from typing import Any

import pandas as pd

from ..errors import ExploreError
from ..text import Markdown, bullets, code_span
from .case import cases_of, require
from .display import Table, shapes_of_view
from .faults import faults

UNKNOWN = "untested"  # of a case that needs a run and has none, or whose run decided nothing


OUTCOMES = ("wrong", "diverges", "refuses", "gathers", "passes", UNKNOWN)  # the gravest first
_FAULTY = ("wrong", "diverges")
_CHANGES = ("broken", "fixed", "lost", "gained", "dispatch", "unmatched")
_DIFF_COLUMNS = ["change", "op", "mesh", "when", "outcome_before", "outcome_after", "cases"]


def is_classes(frame: object) -> bool:
    return isinstance(frame, pd.DataFrame) and "outcome" in frame and "when" in frame


def is_diff(frame: pd.DataFrame) -> bool:
    return "outcome_before" in frame


def checked_classes(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with a fresh index, if all of its rows are classes."""
    columns = ["op", "mesh", "outcome", "false_negative", "cases", "ran", "example", "members"]
    require(frame, *columns)
    if frame[columns].isna().any(axis=None):
        raise ExploreError("Some rows of this table are not classes from dx.views: drop them.")
    return frame.reset_index(drop=True)


def summary(frame: pd.DataFrame) -> Markdown:
    frame = checked_classes(frame)
    if frame.empty:
        return Markdown("The table has no rows.")
    versions = ", ".join(dict.fromkeys(case.sample_info.torch_version for case in cases_of(frame)))
    counts = frame.groupby("outcome")["cases"].sum()
    totals = ", ".join(f"{counts[name]:,} {name}" for name in OUTCOMES if name in counts)
    needless = frame.loc[frame["false_negative"], "cases"].sum()
    lines = [
        f"{counts.sum():,} cases of views on torch {versions}, by outcome: {totals}. "
        f"{needless:,} are false negatives, where some output placement needs no move.",
        "",
    ]
    found = [
        f"{code_span(f'{fault.op}: {fault.rule}')}: {fault.kind} {code_span(fault.site or '?')}"
        for fault in faults(frame).itertuples()
    ]
    if found:
        lines += [*bullets(f"{len(found):,} fault(s):", found, 20), ""]
    for (op, mesh), rows in frame.groupby(["op", "mesh"], sort=False, observed=True):
        lines += [
            f"{code_span(op)} on a mesh of {mesh}:",
            "",
            "| outcome | when | cases | ran | smallest | its shapes |",
            "|---|---|--:|--:|---|---|",
        ]
        for row in rows.itertuples():
            outcome = f"{row.outcome}, **false negative**" if row.false_negative else row.outcome
            cells = [outcome, row.when, f"{row.cases:,}", f"{row.ran:,}", code_span(row.example)]
            cells.append(code_span(shapes_of_view(row.case)))
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    if (frame["ran"] < frame["cases"]).any():
        lines.append(
            "Cases that were not run have the outcome of DTensor's claim, checked exactly."
        )
    return Markdown("\n".join(lines).rstrip())


def _classes_by_case(frame: pd.DataFrame) -> dict[tuple[str, str, str], Any]:
    return {
        (row.op, row.mesh, member): row
        for row in checked_classes(frame).itertuples()
        for member in row.members.split("\n")
    }


def _change(before: str, after: str) -> str:
    if {before, after} & {"", UNKNOWN}:
        return "unmatched"
    if (before in _FAULTY) != (after in _FAULTY):
        return "broken" if after in _FAULTY else "fixed"
    if "passes" in (before, after):
        return "gained" if after == "passes" else "lost"
    return "dispatch"


def diff(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """The cases whose outcome differs, as a row for each pair of an old and a new class."""
    if not (is_classes(before) and is_classes(after)):
        raise ExploreError("A table from dx.views can only be compared with another such table.")
    old, new = _classes_by_case(before), _classes_by_case(after)
    changed: dict[tuple[str, ...], list[str]] = {}
    for key in new | old:
        op, mesh, member = key
        # A call with negative arguments is listed only where it differs from its usual spelling.
        usual = (op, mesh, member.rpartition(" = ")[2])
        sides = [table.get(key) or table.get(usual) for table in (old, new)]
        was, now = (row.outcome if row else "" for row in sides)
        if was != now or now == UNKNOWN:
            # Of the two classes, the smaller says more closely which cases these are.
            when = min(filter(None, sides), key=lambda row: row.cases).when
            changed.setdefault((_change(was, now), op, mesh, when, was, now), []).append(member)
    rows = [
        (*key, len(members), members[0], "\n".join(members)) for key, members in changed.items()
    ]
    rows.sort(key=lambda row: _CHANGES.index(row[0]))
    return Table(rows, columns=[*_DIFF_COLUMNS, "example", "members"]).astype({"cases": "int64"})


def diff_summary(frame: pd.DataFrame) -> Markdown:
    require(frame, *_DIFF_COLUMNS, "example")
    lines = []
    for change, rows in frame.groupby("change", sort=False):
        items = [
            f"{code_span(row.op)} on {row.mesh}: {row.outcome_before or 'absent'} → "
            f"{row.outcome_after or 'absent'} in {row.cases:,} case(s) where {row.when}, such as "
            f"{code_span(row.example)}"
            for row in rows.itertuples()
        ]
        lines += bullets(f"**{change}**: {rows['cases'].sum():,} case(s)", items, 6)
    return Markdown("\n".join(lines) or "No case changed its outcome.")
