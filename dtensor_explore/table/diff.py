"""`diff`: what changed between two tables."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from ..errors import front
from ..ops.run import GRADIENT
from ..text import Markdown, code_span
from . import view_classes
from .case import Case
from .display import Table
from .frame import cases_of, require
from .tested import caveat

CHANGES = ("broken", "fixed", "lost", "gained", "target", "dispatch", "unmatched")
_SOURCE = ["op", "shapes", "args", "mesh", "twin", "source"]
_COMPARED = ["verdict", "target", "result", "dispatch"]
_SIDES = [f"{name}_{side}" for name in _COMPARED for side in ("before", "after")]
_SUMMARY_LINES = {"broken": 4, "fixed": 2, "gained": 2, "lost": 2, "moved": 1}  # the most of each


def _depth_needed(case: Case) -> int:
    """How far `explore` must look to see this row's fault: rules (0), runs (1) or gradients (2)."""
    if case.row.claimed and case.row.valid is False:
        return 0
    return 2 if (fault := case.finding.run.fault) and fault.where == GRADIENT else 1


def _keyed(frame: pd.DataFrame) -> pd.DataFrame:
    """Samples match by what they are, since their numbers differ between torch versions."""
    columns = ["op", "sample_id", "shapes", "args", "source", "output", "rule", "claimed", "reason"]
    require(frame, *columns, *_COMPARED)
    studies = [case.study for case in cases_of(frame)]
    alike: dict[object, dict[object, int]] = {}
    keys = {}
    for study in dict.fromkeys(studies):
        twins = alike.setdefault(
            (study.sample.name, study.sample.shapes, study.sample.args, study.mesh), {}
        )
        keys[study] = (str(study.mesh), twins.setdefault(study.key, len(twins)))
    rows = frame[[*columns, *_COMPARED, "case"]].reset_index(drop=True)
    rows["mesh"] = pd.Series([keys[study][0] for study in studies], dtype=str)
    rows["twin"] = np.array([keys[study][1] for study in studies], dtype=int)
    rows["depth"] = [study.options.dispatch + study.options.backward for study in studies]
    rows["needs"] = list(map(_depth_needed, rows["case"]))
    # A table has the row that DTensor picks unless it was filtered, and then absence proves nothing.
    rows["whole"] = rows["output"].eq(rows["result"]) | rows["result"].eq("")
    rows["whole"] |= np.array([study.options.incorrect_only for study in studies], dtype=bool)
    return rows.drop_duplicates([*_SOURCE, "output"])


@front
def diff(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """The rows that changed, with the kind of `change` and the columns `_before` and `_after`.

    `broken` rows became incorrect, and `fixed` ones no longer are. `gained` and `lost` rules are
    claimed in one table only. `target` and `dispatch` mark a source that DTensor now redistributes
    or runs otherwise. `unmatched` marks a source that only one of the tables has, or a fault that
    the other did not look for.
    """
    if view_classes.is_classes(before) or view_classes.is_classes(after):
        return view_classes.diff(before, after)
    old, new = _keyed(before), _keyed(after)
    suffixes = ("_before", "_after")
    rows = old.merge(new, "outer", [*_SOURCE, "output", "rule"], suffixes=suffixes, sort=False)
    sources = rows.groupby(_SOURCE, sort=False)
    for side in suffixes:  # these describe the source, also on a row that one table lacks
        for name in ("target", "result", "dispatch", "depth"):
            rows[name + side] = sources[name + side].transform("first")
        rows["whole" + side] = rows["whole" + side].eq(True)
        rows["whole" + side] = rows.groupby(_SOURCE, sort=False)["whole" + side].transform("any")
    matched = rows["dispatch_before"].notna() & rows["dispatch_after"].notna()
    was, now = (rows[f"verdict{side}"].eq("incorrect").fillna(False) for side in suffixes)
    for faulty, own, other in ((was, *suffixes), (now, *reversed(suffixes))):
        verdict = rows["verdict" + other]
        unseen = rows["depth" + other].lt(rows["needs" + own]) | verdict.eq("untested").fillna(
            False
        )
        matched &= ~(faulty & unseen & verdict.ne("incorrect"))
        matched &= verdict.notna() | rows["whole" + other]
    had, has = (rows[f"claimed{side}"].astype("boolean").fillna(False) for side in suffixes)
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
    changed = pd.concat(
        [rows[found[change].to_numpy(bool)].assign(change=change) for change in CHANGES]
    )
    for name in ("sample_id", "reason", "case"):
        latest = changed[f"{name}_after"]
        changed[name] = np.where(latest.notna(), latest, changed[f"{name}_before"])
    shown = ["change", "op", "sample_id", "shapes", "args", "source", "output", "rule", *_SIDES]
    changed = changed.fillna(dict.fromkeys(_SIDES, "")).astype({"sample_id": "int64"})
    table = Table(changed[[*shown, "reason", "case"]].reset_index(drop=True))
    table.attrs["caveat"] = caveat(after)  # or an empty diff would read as an all-clear
    if table.attrs["caveat"]:
        warnings.warn(f"In the second table: {table.attrs['caveat']}", stacklevel=3)
    return table


def _worsens(row: Any) -> bool:
    return row.dispatch_before == "ok" and row.dispatch_after in ("raises", "diverges")


def _headline(row: Any) -> tuple[str, str]:
    """The kind of change for the summary, and the words that rows with one cause share."""
    source, side = code_span(row.source), "after" if row.change == "broken" else "before"
    if row.change in ("broken", "fixed"):
        target, result = getattr(row, f"target_{side}"), getattr(row, f"result_{side}")
        if not result:
            return row.change, "the rule raises" if side == "after" else "the rule raised"
        # A source that DTensor redistributes goes wrong by the rule of its target.
        return row.change, code_span(f"{target} -> {result}" if row.output == result else row.rule)
    if row.change in ("gained", "lost"):
        return row.change, code_span(row.rule)
    if _worsens(row):
        return "broken", f"the run now {row.dispatch_after}"
    if row.dispatch_before != row.dispatch_after and "skipped" not in (
        row.dispatch_before,
        row.dispatch_after,
    ):
        return "moved", f"the run was `{row.dispatch_before}`, and is `{row.dispatch_after}`"
    before, after = (
        code_span(x) if x else "no target" for x in (row.target_before, row.target_after)
    )
    return "moved", f"{source} goes to {after}, not {before}"


def _size(row: Any) -> tuple[int, bool]:
    elements = sum(tensor.numel() for tensor in row.case.study.sample.tensors)
    return elements, row.source not in (row.target_before, row.target_after)


def diff_summary(changes: pd.DataFrame) -> Markdown:
    """About ten lines for a pull request: the changes by rule, each with its smallest call."""
    require(changes, "change", "op", "source", "output", "rule", "case", *_SIDES)
    groups: dict[str, dict[tuple[str, str], list[Any]]] = {kind: {} for kind in _SUMMARY_LINES}
    for row in changes[changes["change"] != "unmatched"].itertuples():
        kind, words = _headline(row)
        groups[kind].setdefault((row.op, words), []).append(row)
    counts = ", ".join(f"{len(own):,} {kind}" for kind, own in groups.items() if own)
    lines = [
        f"Changes, by rule: {counts}." if counts else "No row that was compared has changed.",
        "",
    ]
    for kind, own in groups.items():
        ranked = sorted(own.items(), key=lambda item: -len(item[1]))
        for (op, words), rows in ranked[: _SUMMARY_LINES[kind]]:
            row = min(rows, key=_size)
            call = code_span(f"{op}({row.case.study.sample.given})", 120)
            why = f": {code_span(row.reason, 120)}" if kind == "broken" and row.reason else ""
            lines.append(f"- **{kind}**: {words}, in {len(rows):,} row(s), such as {call}{why}")
        rest = [words for (_, words), _ in ranked[_SUMMARY_LINES[kind] :]]
        if rest:
            named = f": {'; '.join(rest)}" if len(rest) <= 4 and kind != "moved" else ""
            lines[-1] += f". And {len(rest):,} more{named}"
    unmatched = int((changes["change"] == "unmatched").sum())
    if unmatched:
        lines.append(
            f"- {unmatched:,} source(s) could not be compared: only one table has or tests them."
        )
    if changes.attrs.get("caveat"):
        lines.append(f"- {code_span(changes.attrs['caveat'])}")
    return Markdown("\n".join(lines).strip())
