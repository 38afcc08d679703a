"""Filtering a table and summing it up."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import ExploreError
from ..placements.notation import Layouts, Placement, as_text, parse_layouts, parse_pattern, split_rule
from ..text import Markdown
from .case import Case
from .frame import cases_of, require
from .records import Study
from .verdicts import VERDICTS

Mask = np.ndarray[Any, np.dtype[np.bool_]]

DISPATCHES = ("ok", "wrong", "raises", "diverges", "skipped")
PATHS = ("single_dim", "op_strategy", "prop_rule", "decomposition", "handler", "composite", "none")
_CHOICES = {"verdict": VERDICTS, "dispatch": DISPATCHES, "path": PATHS}
_CHOICES["strides"] = ("ok", "mismatch", "skipped")
_PLACED = ("source", "target", "output", "result")
_PLAIN = ("sample_id", "shapes", "args", "valid", "claimed", "refuted_by")
_SEARCHED = ("op", "shapes", "args", "rule", "target", "refuted_by", "dispatch", "verdict", "reason")
_KINDS: dict[str, Callable[[list[Placement]], bool]] = {
    "replicate": lambda found: bool(found) and all(p.kind == "R" for p in found),
    "shard": lambda found: any(p.is_shard for p in found),
    "strided": lambda found: any(p.kind == "_S" for p in found),
    "partial": lambda found: any(p.is_partial for p in found),
}


def where(column: "pd.Series[Any]", test: Callable[[Any], Any]) -> Mask:
    """Tests each distinct value once."""
    codes, values = pd.factorize(column)
    return np.array([*(bool(test(value)) for value in values.tolist()), False], dtype=bool)[codes]


def _fits(wanted: Any, exact: bool = False) -> Callable[[Layouts], bool]:
    word = as_text(wanted).strip().lower().removesuffix("ed")
    if kind := next((test for name, test in _KINDS.items() if word and name.startswith(word) and len(word) > 4), None):
        return lambda layouts: kind([p for layout in layouts for p in layout])

    def fits(layouts: Layouts) -> bool:
        pattern = parse_pattern(wanted, len(layouts[0]) if layouts else None)
        if len(pattern) == 1 and not exact:
            only = pattern[0]
            return any(only in (None, x) or (only and len(only) == 1 and only[0] in x) for x in layouts)
        pairs = zip(pattern, layouts, strict=False)
        return len(pattern) == len(layouts) and all(p in (None, x) for p, x in pairs)

    parse_pattern(wanted)
    return fits


def _is_op(name: str, wanted: Any) -> bool:
    asked = wanted if isinstance(wanted, str) else getattr(wanted, "_opoverload", wanted)
    if not isinstance(asked, str):
        asked = str(asked) if "." in str(asked) and " " not in str(asked) else asked.__name__
    return f".{asked.removeprefix('torch.').removeprefix('ops.')}." in f".{name}."


def _matches(frame: pd.DataFrame, key: str, wanted: Any) -> Mask:
    if key == "text":
        needle = str(wanted).lower()
        columns = [frame[name] for name in _SEARCHED if name in frame]
        found = [c.str.contains(re.escape(needle), case=False, na=False).to_numpy(bool) for c in columns]
        return np.logical_or.reduce(found)
    if key == "redistributes":
        moved = np.fromiter((case.finding.moved for case in cases_of(frame)), bool, len(frame))
        return np.asarray(moved == bool(wanted))
    if key == "rule":
        require(frame, "source", "output")
        left, right = (_fits(side, exact=True) for side in split_rule(str(wanted)))
        sources = where(frame["source"], lambda text: left(parse_layouts(text)))
        return sources & where(frame["output"], lambda text: right(parse_layouts(text)))
    if key not in (*_PLACED, *_PLAIN, *_CHOICES, "op"):
        known = ", ".join([*_PLACED, "rule", "op", *_CHOICES, *_PLAIN, "redistributes", "text"])
        raise ExploreError(f"Cannot filter by {key!r}. The filters are {known}.")
    require(frame, key)
    if key in _PLACED:
        fits = _fits(wanted)
        return where(frame[key], lambda text: fits(parse_layouts(text)))
    if key in _CHOICES and wanted not in _CHOICES[key]:
        raise ExploreError(f"{key} cannot be {wanted!r}; it is one of {', '.join(_CHOICES[key])}.")
    return where(frame[key], lambda value: _is_op(value, wanted) if key == "op" else value == wanted)


def mask(frame: pd.DataFrame, criteria: dict[str, Any]) -> Mask:
    """Rows that meet every criterion. A list means any of its values, and None means anything."""
    keep = np.ones(len(frame), dtype=bool)
    for key, wanted in criteria.items():
        if wanted is not None:
            several = isinstance(wanted, (list, tuple, set, frozenset, range, np.ndarray, pd.Series))
            found = np.zeros(len(frame), dtype=bool)
            for each in wanted if several else [wanted]:
                found |= _matches(frame, key, each)
            keep &= found
    return keep


def sample_numbers(cases: Sequence[Case]) -> np.ndarray[Any, Any]:
    """Tells samples apart across concatenated tables, where `sample_id` repeats."""
    codes, studies = pd.factorize(np.fromiter((case.study for case in cases), object, len(cases)))
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(s.key, len(numbers)) for s in studies], dtype=int)[codes]


def rules(frame: pd.DataFrame) -> pd.DataFrame:
    require(frame, "op", "source", "output", "rule", "valid", "claimed", "verdict")
    rows = frame[["op", "rule", "source", "output", "verdict", "case"]].reset_index(drop=True)
    rows["sample"] = sample_numbers(cases_of(frame))
    rows["rank"] = rows["verdict"].map({verdict: i for i, verdict in enumerate(VERDICTS)})
    for name in ("valid", "claimed"):
        rows[name] = frame[name].fillna(False).to_numpy(bool)
    rows = rows.sort_values("rank", kind="stable").drop_duplicates(["op", "rule", "sample"])
    found = (
        rows.groupby(["op", "rule"], sort=False)
        .agg(
            source=("source", "first"),
            output=("output", "first"),
            verdict=("verdict", "first"),
            holds=("valid", "sum"),
            claimed_in=("claimed", "sum"),
            samples=("sample", "size"),
            case=("case", "first"),
        )
        .reset_index()
    )
    return found.astype({"holds": "int64", "claimed_in": "int64", "samples": "int64"})


def _studies(cases: Sequence[Case]) -> list[Study]:
    return list(dict.fromkeys(case.study for case in cases))


def left_out(cases: Sequence[Case], only_unasked: bool = False) -> list[str]:
    """What the budget cut, for each op, and how to ask for it."""
    by_origin: dict[str, list[Study]] = {}
    for study in _studies(cases):
        by_origin.setdefault(study.origin, []).append(study)
    notes = []
    for origin, studies in by_origin.items():
        options, (taken, total) = studies[0].options, studies[0].samples
        if taken < total and not (only_unasked and options.max_samples):
            notes.append(
                f"{origin}: left out {total - taken:,} of {total:,} samples; "
                f"max_samples={total} explores them all."
            )
        cut = [s.sources for s in {s.key: s for s in studies}.values() if s.sources[0] < s.sources[1]]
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


def summary(frame: pd.DataFrame) -> Markdown:
    require(frame, "verdict", "dispatch", "strides", "reason")
    cases = cases_of(frame)
    if not cases:
        return Markdown("The table has no rows.")
    studies, counts, table = _studies(cases), Counter(frame["verdict"]), rules(frame)
    ops = list(dict.fromkeys(frame["op"]))
    title = ", ".join(map(_code, ops)) if len(ops) <= 4 else f"{len(ops):,} ops"
    versions = ", ".join(dict.fromkeys(study.torch_version for study in studies))
    meshes = ", ".join(dict.fromkeys("x".join(map(str, study.mesh)) for study in studies))
    lines = [
        f"{title} on torch {versions}, mesh {meshes}: "
        f"{len({s.key for s in studies}):,} sample(s), {len(frame):,} rows.",
        "",
        "- Rows: " + ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in VERDICTS) + ".",
    ]
    findings = list(dict.fromkeys(case.finding for case in cases if case.finding.source))
    runs = Counter(finding.dispatch for finding in findings)
    if findings:
        shown = ", ".join(f"{runs[kind]:,} {kind}" for kind in DISPATCHES if runs[kind])
        odd = sum(finding.strides == "mismatch" for finding in findings)
        lines.append(f"- Real run, by source: {shown}" + (f"; {odd:,} with a stride mismatch." if odd else "."))
    for verdict in ("incorrect", "missing"):
        found = [
            f"{_code(f'{op}: {rule}')} (holds in {holds} of {samples} samples)"
            for op, rule, holds, samples in table.loc[
                table["verdict"] == verdict, ["op", "rule", "holds", "samples"]
            ].itertuples(index=False)
        ]
        if found:
            lines += [f"- {len(found):,} {verdict} rule(s):", *_listed(found)]
    if untested := Counter(frame.loc[(frame["verdict"] == "untested").to_numpy(), "reason"]):
        reasons = [f"{count:,} row(s): {_code(reason)}" for reason, count in untested.most_common()]
        lines += ["- Untested:", *_listed(reasons, 4)]
    if notes := left_out(cases):
        lines += ["- Left out:", *_listed([_code(note) for note in notes], 4)]
    return Markdown("\n".join(lines))
