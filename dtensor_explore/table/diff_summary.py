"""A diff in about ten lines for a pull request: the changes by rule, each with its smallest call."""

from typing import Any

import pandas as pd

from ..text import Markdown, code_span
from .diff import SIDES
from .frame import cases_of, require

_MOST_LINES = {"broken": 4, "fixed": 2, "gained": 2, "lost": 2, "moved": 1}  # in this order


def diff_summary(changes: pd.DataFrame) -> Markdown:
    require(changes, "change", "op", "source", "output", "rule", "reason", "case", *SIDES)
    groups: dict[str, dict[tuple[str, str], list[Any]]] = {kind: {} for kind in _MOST_LINES}
    is_unmatched = changes["change"] == "unmatched"
    cases_of(changes[~is_unmatched])  # refuses a table from CSV, which keeps no cases
    for row in changes[~is_unmatched].itertuples():
        runs = {row.dispatch_before, row.dispatch_after}
        if row.change in ("target", "dispatch") and runs == {"ok", "wrong"}:
            continue  # another row of this source counts it as broken or fixed
        kind, words = _headline(row)
        groups[kind].setdefault((str(row.op), words), []).append(row)
    counts = ", ".join(f"{len(own):,} {kind}" for kind, own in groups.items() if own)
    heading = f"Changes, by rule: {counts}." if counts else "No row that was compared has changed."
    lines = [line for kind, own in groups.items() for line in _lines(kind, own)]
    if is_unmatched.any():
        lines.append(f"- {is_unmatched.sum():,} source(s) were tested in only one of the tables.")
    if changes.attrs.get("caveat"):
        lines.append(f"- {code_span(changes.attrs['caveat'])}")
    return Markdown("\n".join([heading, "", *lines]).strip())


def _headline(row: Any) -> tuple[str, str]:
    """The kind of change, and the words that rows with one cause share."""
    if row.change == "broken":
        return "broken", _used_rule(row, row.target_after, row.result_after)
    if row.change == "fixed":
        return "fixed", _used_rule(row, row.target_before, row.result_before)
    if row.change in ("gained", "lost"):
        return row.change, code_span(row.rule)
    before, after = row.dispatch_before, row.dispatch_after
    if after == "diverges" != before or (before in ("ok", "wrong") and after == "raises"):
        return "broken", f"the run now {after}"
    if before != after and "skipped" not in (before, after):
        return "moved", f"the run was `{before}`, and is `{after}`"
    old, new = row.target_before or "nowhere", row.target_after or "nowhere"
    return "moved", f"{code_span(row.source)} goes to {code_span(new)}, not {code_span(old)}"


def _used_rule(row: Any, target: str, result: str) -> str:
    """A source that DTensor redistributes goes wrong by the rule of its target."""
    if not result:
        return "an exception in the rule"
    return code_span(f"{target} -> {result}" if row.output == result else row.rule)


def _lines(kind: str, by_cause: dict[tuple[str, str], list[Any]]) -> list[str]:
    """The causes with the most rows get a line each, and the last line counts the others."""
    ranked = sorted(by_cause.items(), key=lambda item: -len(item[1]))
    lines = []
    for (op, words), rows in ranked[: _MOST_LINES[kind]]:
        row = min(rows, key=_size)
        call = code_span(f"{op}({row.case.sample_info.sample.given})", 120)
        why = f": {code_span(row.reason, 120)}" if kind == "broken" and row.reason else ""
        lines.append(f"- **{kind}**: {words}, in {len(rows):,} row(s), such as {call}{why}")
    rest = [words for (_, words), _ in ranked[len(lines) :]]
    if rest:
        named = f": {'; '.join(rest)}" if len(rest) <= 4 and kind != "moved" else ""
        lines[-1] += f". And {len(rest):,} more{named}"
    return lines


def _size(row: Any) -> tuple[int, bool]:
    """Lowest for the smallest call, and there for a source that is not redistributed."""
    elements = sum(tensor.numel() for tensor in row.case.sample_info.sample.tensors)
    return elements, row.source not in (row.target_before, row.target_after)
