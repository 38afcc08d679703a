"""A diff in about ten lines for a pull request: what broke by cause, and the rest by rule."""

from typing import Any

import pandas as pd

from ..engine.run import STALE_KEY
from ..text import Markdown, code_span
from .case import Case
from .diff import SIDES
from .faults import Cause, causes
from .frame import cases_of, require

_MOST_LINES = {"broken": 4, "fixed": 2, "gained": 2, "lost": 2, "moved": 1}  # in this order


def diff_summary(changes: pd.DataFrame) -> Markdown:
    require(changes, "change", "op", "source", "output", "rule", "reason", "case", *SIDES)
    is_unmatched = changes["change"] == "unmatched"
    cases_of(changes[~is_unmatched])  # refuses a table from CSV, which keeps no cases
    broken = changes[changes["change"] == "broken"]
    found = sorted(causes(broken), key=lambda cause: -len(cause.cases))
    broken_sources = {case.source_result for case in broken["case"]}
    broken_rules = set(zip(broken["op"], broken["rule"], strict=True))
    groups: dict[str, dict[tuple[str, str], list[Any]]] = {kind: {} for kind in _MOST_LINES}
    for row in changes[~is_unmatched].itertuples():
        if row.change == "gained" and (row.op, row.rule) in broken_rules:
            continue  # a rule that is false for some calls is no gain
        was_wrong = row.change in ("target", "dispatch") and row.dispatch_before == "wrong"
        if row.case.source_result in broken_sources or (was_wrong and row.dispatch_after == "ok"):
            continue  # one row speaks for a source that is broken or fixed
        kind, words = _headline(row)
        groups[kind].setdefault((str(row.op), words), []).append(row)
    counts = {kind: len(own) for kind, own in groups.items()}
    counts["broken"] += len(found)
    listed = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    heading = f"Changes, by cause: {listed}." if listed else "No row that was compared has changed."
    lines = list(map(_cause_line, found[: _MOST_LINES["broken"]]))
    if found[len(lines) :]:
        lines[-1] += f". And {len(found) - len(lines):,} more, which faults() lists"
    lines += [line for kind, own in groups.items() for line in _lines(kind, own)]
    if is_unmatched.any():
        lines.append(f"- {is_unmatched.sum():,} source(s) were tested in only one of the tables.")
        faulty = (changes.loc[is_unmatched, "verdict_after"] == "incorrect").sum()
        lines[-1] += f" **{faulty:,} of them are incorrect** in the second." if faulty else ""
    if changes.attrs.get("caveat"):
        lines.append(f"- {code_span(changes.attrs['caveat'])}")
    return Markdown("\n".join([heading, "", *lines]).strip())


def _call(case: Case) -> str:
    sample = case.sample_info.sample
    return code_span(f"{sample.name}({sample.given})", 120)


def _cause_line(cause: Cause) -> str:
    case = cause.cases[0]
    what = code_span(case.rule)
    if cause.kind == STALE_KEY:
        what = "a call after another"
    elif case.source_result.rule_crash:
        what = "an exception in the rule"
    rows = f"in {len(cause.cases):,} row(s), such as {_call(case)}"
    return f"- **broken**: {what}, {rows}: {code_span(cause.reason, 1000)}"


def _headline(row: Any) -> tuple[str, str]:
    """The kind of change, and the words that rows with one cause share."""
    if row.change == "fixed":
        return "fixed", _used_rule(row, row.target_before, row.result_before)
    if row.change in ("gained", "lost"):
        return row.change, code_span(row.rule)
    before, after = row.dispatch_before, row.dispatch_after
    if after == "diverges" != before or (before in ("ok", "wrong") and after == "raises"):
        return "broken", f"the run now {after}"
    if before in ("raises", "diverges") and after == "ok":
        return "fixed", f"the run no longer {before}"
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
    for (_, words), rows in ranked[: _MOST_LINES[kind]]:
        row = min(rows, key=_size)
        call = _call(row.case)
        why = f": {code_span(row.reason)}" if kind == "broken" and row.reason else ""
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
