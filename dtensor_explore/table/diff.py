"""`diff`: what changed between two tables, row by row and as a summary for a pull request."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

from ..engine.records import GRADIENT, STALE_KEY
from ..errors import public_function
from ..text import Markdown, code_span
from . import view_classes
from .case import Case, cases_of, require
from .display import Table
from .faults import Cause, causes
from .query import unchecked_ops_warning

CHANGES = ("broken", "fixed", "lost", "gained", "target", "dispatch", "unmatched")
_SOURCE = ["op", "shapes", "args", "mesh", "twin", "source"]
_COMPARED = ["verdict", "target", "result", "dispatch"]
SIDES = [f"{name}_{side}" for name in _COMPARED for side in ("before", "after")]


def _depth_needed(case: Case) -> int:
    """How far `explore` must look to see this row's fault: rules (0), runs (1) or gradients (2)."""
    if case.row.claimed and case.row.valid is False:
        return 0
    fault = case.source_result.run.fault
    return 2 if fault and fault.where == GRADIENT else 1


def _with_sizes_as_tuples(args: str) -> str:
    """A `torch.Size` is the same argument as a tuple, and tables have shown it in both ways."""

    def as_tuple(found: re.Match[str]) -> str:
        return str(tuple(map(int, re.findall(r"-?\d+", found[1]))))

    return re.sub(r"torch\.Size\(\[([-\d, ]*)\]\)", as_tuple, args)


def _keyed(frame: pd.DataFrame) -> pd.DataFrame:
    """The rows with what it takes to match them. Samples match by what they are, since their
    numbers differ between torch versions; `twin` numbers those that differ only in their values."""
    columns = ["op", "sample_id", "shapes", "args", "source", "output", "rule", "claimed", "reason"]
    require(frame, *columns, *_COMPARED)
    sample_infos = [case.sample_info for case in cases_of(frame)]
    alike: dict[object, dict[object, int]] = {}
    keys = {}
    for sample_info in dict.fromkeys(sample_infos):
        twins = alike.setdefault(
            (
                sample_info.sample.name,
                sample_info.sample.shapes,
                _with_sizes_as_tuples(sample_info.sample.args),
                sample_info.mesh,
            ),
            {},
        )
        keys[sample_info] = (str(sample_info.mesh), twins.setdefault(sample_info.key, len(twins)))
    rows = frame[[*columns, *_COMPARED, "case"]].reset_index(drop=True)
    spellings = {args: _with_sizes_as_tuples(args) for args in rows["args"].unique()}
    rows["args"] = rows["args"].map(spellings).astype(str)
    rows["mesh"] = pd.Series([keys[sample_info][0] for sample_info in sample_infos], dtype=str)
    rows["twin"] = np.array([keys[sample_info][1] for sample_info in sample_infos], dtype=int)
    rows["depth"] = [
        sample_info.options.dispatch + sample_info.options.backward for sample_info in sample_infos
    ]
    rows["needs"] = list(map(_depth_needed, rows["case"]))
    # A table has the row that DTensor picks unless it was filtered, and then absence proves nothing.
    rows["whole"] = rows["output"].eq(rows["result"]) | rows["result"].eq("")
    rows["whole"] |= np.array(
        [sample_info.options.incorrect_only for sample_info in sample_infos], dtype=bool
    )
    return rows.drop_duplicates([*_SOURCE, "output"])


@public_function
def diff(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """The rows that changed, with the kind of `change` and the columns `_before` and `_after`.

    `broken` rows became incorrect, and `fixed` ones no longer are. `gained` and `lost` rules are
    claimed in one table only. `target` and `dispatch` mark a source that DTensor now redistributes
    or runs otherwise. `unmatched` marks a source that only one of the tables has, or a fault that
    the other did not look for.
    """
    if view_classes.is_classes(before) or view_classes.is_classes(after):
        return view_classes.diff(before, after)
    rows = _side_by_side(_keyed(before), _keyed(after))
    found = _changes(rows)
    changed = pd.concat(
        [rows[found[change].to_numpy(bool)].assign(change=change) for change in CHANGES]
    )
    for name in ("sample_id", "reason", "case"):
        latest = changed[f"{name}_after"]
        changed[name] = np.where(latest.notna(), latest, changed[f"{name}_before"])
    shown = ["change", "op", "sample_id", "shapes", "args", "source", "output", "rule", *SIDES]
    changed = changed.fillna(dict.fromkeys(SIDES, "")).astype({"sample_id": "int64"})
    table = Table(changed[[*shown, "reason", "case"]].reset_index(drop=True))
    # Or an empty diff would read as an all-clear.
    table.attrs["caveat"] = unchecked_ops_warning(after)
    if table.attrs["caveat"]:
        warnings.warn(f"In the second table: {table.attrs['caveat']}", stacklevel=3)
    return table


def _side_by_side(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    suffixes = ("_before", "_after")
    rows = old.merge(new, "outer", [*_SOURCE, "output", "rule"], suffixes=suffixes, sort=False)
    for side in suffixes:  # these describe the source, also on a row that one table lacks
        rows["whole" + side] = rows["whole" + side].eq(True)
        sources = rows.groupby(_SOURCE, sort=False)
        for name in ("target", "result", "dispatch", "depth"):
            rows[name + side] = sources[name + side].transform("first")
        rows["whole" + side] = sources["whole" + side].transform("any")
    return rows


def _changes(rows: pd.DataFrame) -> dict[str, "pd.Series[bool]"]:
    """For each kind of change, which rows have it."""
    matched = rows["dispatch_before"].notna() & rows["dispatch_after"].notna()
    was = rows["verdict_before"].eq("incorrect").fillna(False)
    now = rows["verdict_after"].eq("incorrect").fillna(False)
    for faulty, own, other in ((was, "_before", "_after"), (now, "_after", "_before")):
        verdict = rows["verdict" + other]
        too_shallow = rows["depth" + other].lt(rows["needs" + own])
        unseen = too_shallow | verdict.eq("untested").fillna(False)
        matched &= ~(faulty & unseen & verdict.ne("incorrect"))
        matched &= verdict.notna() | rows["whole" + other]
    had, has = (
        rows[f"claimed{side}"].astype("boolean").fillna(False) for side in ("_before", "_after")
    )
    # One row stands for its source: the one that DTensor picks, where the table has it.
    picked = rows["output"].eq(rows["result_after"].fillna(rows["result_before"])).astype(int)
    speaks = rows.index.isin(picked.groupby([rows[name] for name in _SOURCE], sort=False).idxmax())
    ran = rows["dispatch_before"].ne("skipped") & rows["dispatch_after"].ne("skipped")
    # A wrong result that has become no result is not fixed.
    works = rows["result_after"].ne("") & ~rows["dispatch_after"].isin(["raises", "diverges"])
    found = {
        "broken": matched & now & ~was,
        "fixed": matched & was & ~now & works,
        "lost": matched & had & ~has & ~was,
        "gained": matched & has & ~had & ~now,
        "target": matched & speaks & rows["target_before"].ne(rows["target_after"]),
        "dispatch": matched & speaks & ran & rows["dispatch_before"].ne(rows["dispatch_after"]),
        "unmatched": ~matched & (speaks | was | now),
    }
    found["dispatch"] &= ~(found["target"] | found["broken"] | found["fixed"])
    return found


_MOST_LINES = {"broken": 4, "fixed": 2, "gained": 2, "lost": 2, "other": 1}  # in this order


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
    new_faults = changes[is_unmatched & (changes["verdict_after"] == "incorrect")]
    if len(new_faults):
        heading += (
            f" **{len(new_faults):,} source(s) that only the second table has are incorrect.**"
        )
    lines = list(map(_cause_line, found[: _MOST_LINES["broken"]]))
    if found[len(lines) :]:
        lines[-1] += f". And {len(found) - len(lines):,} more, which faults() lists"
    lines += [line for kind, own in groups.items() for line in _lines(kind, own)]
    if is_unmatched.any():
        lines.append(f"- {is_unmatched.sum():,} source(s) were tested in only one of the tables.")
    if len(new_faults):
        case = new_faults["case"].iloc[0]
        lines[-1] += f" Among the incorrect ones is {code_span(case.rule)} in {_call(case)}."
    if changes.attrs.get("caveat"):
        lines.append(f"- {code_span(changes.attrs['caveat'])}")
    return Markdown("\n".join([heading, "", *lines]).strip())


def _call(case: Case) -> str:
    sample = case.sample_info.sample
    return code_span(f"{sample.name}({sample.arguments_text})", 120)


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
        return "other", f"the run was `{before}`, and is `{after}`"
    old, new = row.target_before or "nothing", row.target_after or "nothing"
    return (
        "other",
        f"{code_span(row.source)} now runs as {code_span(new)}, and ran as {code_span(old)}",
    )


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
        named = f": {'; '.join(rest)}" if len(rest) <= 4 and kind != "other" else ""
        lines[-1] += f". And {len(rest):,} more{named}"
    return lines


def _size(row: Any) -> tuple[int, bool]:
    """Lowest for the smallest call, and there for a source that is not redistributed."""
    elements = sum(tensor.numel() for tensor in row.case.sample_info.sample.tensors)
    return elements, row.source not in (row.target_before, row.target_after)
