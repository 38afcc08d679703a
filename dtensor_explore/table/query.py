"""Filtering a table, and grouping its rows by rule."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..capture.user import callable_name
from ..errors import ExploreError, attempt
from ..ops.records import VERDICTS
from ..ops.run import DISPATCHES
from ..placements.notation import (
    Layouts,
    Placement,
    as_text,
    parse_layouts,
    parse_mesh,
    parse_pattern,
    show_mesh,
    split_rule,
)
from ..samples import catalog, names
from ..torchapi.sandbox import sandbox
from ..torchapi.schemas import is_operator, unwrap_custom_op
from .case import Case
from .display import Table
from .frame import cases_of, require

Mask = np.ndarray[Any, np.dtype[np.bool_]]
Positions = np.ndarray[Any, Any]

PATHS = ("single_dim", "op_strategy", "prop_rule", "decomposition", "handler", "composite", "none")
_CHOICES = {"verdict": VERDICTS, "dispatch": DISPATCHES, "path": PATHS}
_CHOICES["strides"] = ("ok", "mismatch", "skipped")
_PLACED = ("source", "target", "output", "result")
_PLAIN = (
    "sample_id",
    "shapes",
    "args",
    "valid",
    "claimed",
    "refuted_by",
    "comm_bytes",
    "inferred",
    "made_by",
)
_WITHIN = ("site", "collectives")  # these match any part of the text
_SEARCHED = (
    "op",
    "shapes",
    "args",
    "rule",
    "target",
    "refuted_by",
    "dispatch",
    "verdict",
    "reason",
    "site",
    "collectives",
    "made_by",
)
_KINDS: dict[str, Callable[[list[Placement]], bool]] = {
    "replicate": lambda found: bool(found) and all(p.kind == "R" for p in found),
    "shard": lambda found: any(p.is_shard for p in found),
    "strided": lambda found: any(p.kind == "_S" for p in found),
    "partial": lambda found: any(p.is_partial for p in found),
}


def where(column: "pd.Series[Any]", test: Callable[[Any], Any]) -> Mask:
    """Tests each distinct value once. An absent one counts as "", which a CSV file cannot keep."""
    codes, values = pd.factorize(column)
    absent = [bool(test("")) if (codes < 0).any() else False]
    return np.array([*(bool(test(value)) for value in values.tolist()), *absent], dtype=bool)[codes]


def _fits(wanted: Any, exact: bool = False) -> Callable[[Layouts], bool]:
    word = as_text(wanted).strip().lower()
    if kind := _KINDS.get({"replicated": "replicate", "sharded": "shard"}.get(word, word)):
        return lambda layouts: kind([p for layout in layouts for p in layout])

    def fits(layouts: Layouts) -> bool:
        pattern = parse_pattern(wanted, len(layouts[0]) if layouts else None)
        if len(pattern) == 1 and not exact:
            only = pattern[0]
            return any(
                only in (None, x) or (only and len(only) == 1 and only[0] in x) for x in layouts
            )
        pairs = zip(pattern, layouts, strict=False)
        return len(pattern) == len(layouts) and all(p in (None, x) for p, x in pairs)

    if any(p.is_shard and p.dim < 0 for layout in parse_pattern(wanted) for p in layout or ()):
        raise ExploreError(
            f"A table counts dims from 0, and its tensors may differ in rank: give the dim of "
            f"{as_text(wanted)} as a number from 0 up."
        )
    return fits


def _of_op(frame: pd.DataFrame, wanted: Any) -> Mask:
    """The rows that bear the name, or else those of the calls that `explore` would make for it."""
    op = unwrap_custom_op(wanted)
    asked = op if isinstance(op, str) else callable_name(op)
    if (equal := where(frame["op"], lambda name: name == asked)).any():
        return equal
    tidy = names.tidy(asked)
    last = tidy.removeprefix("nn.functional.")
    spellings = {tidy, last, last.replace(".", "_"), f"nn.functional.{last}"}
    found = where(frame["op"], lambda name: any(f".{each}." in f".{name}." for each in spellings))
    if "case" in frame and not is_operator(op) and not tidy.startswith("aten."):
        require(frame, "case")
        origins = frame["case"].map(
            lambda case: case.study.origin if isinstance(case, Case) else ""
        )
        known = {*spellings, last.replace(".", "_").removeprefix("special_")}
        found = found | where(
            origins,
            lambda origin: (
                names.tidy(origin) in known or names.tidy(origin).replace(".", "_") in known
            ),
        )
    if found.any() or not len(frame):
        return found
    with sandbox():
        reached = attempt(catalog.aten_ops_of, op)
    return where(frame["op"], {str(ops[0]) for ops in reached or () if len(ops) == 1}.__contains__)


def _tight(text: str) -> str:
    """A rule becomes one word, however it was spaced."""
    return re.sub(r"\s*(,|->)\s*", r"\1", text.lower().replace("→", "->"))


def _mentions(frame: pd.DataFrame, text: str) -> Mask:
    """Rows that have each word in some column."""
    words = _tight(text).split()
    found = np.zeros((len(frame), len(words)), dtype=bool)
    for name in filter(frame.columns.__contains__, _SEARCHED):
        require(frame, name)
        codes, values = pd.factorize(frame[name])
        hits = [[word in cell for word in words] for cell in map(_tight, map(str, [*values, ""]))]
        found |= np.array(hits, dtype=bool)[codes]
    return np.asarray(found.all(axis=1))


def _matches(frame: pd.DataFrame, key: str, wanted: Any) -> Mask:
    if key == "text":
        return _mentions(frame, str(wanted))
    if key == "sample":
        return np.asarray(sample_numbers(cases_of(frame)) == wanted)
    if key == "redistributes":
        moved = np.fromiter((case.finding.moved for case in cases_of(frame)), bool, len(frame))
        return np.asarray(moved == bool(wanted))
    if key == "rule" and isinstance(wanted, str) and not wanted:
        require(frame, "rule")
        return where(frame["rule"], lambda text: not text)
    if key == "rule":
        require(frame, "source", "output")
        left, right = (_fits(side, exact=True) for side in split_rule(str(wanted)))
        sources = where(frame["source"], lambda text: left(parse_layouts(text)))
        return sources & where(frame["output"], lambda text: right(parse_layouts(text)))
    if key not in (*_PLACED, *_PLAIN, *_WITHIN, *_CHOICES, "op", "mesh", "gradients"):
        known = ", ".join(
            [
                *_PLACED,
                "rule",
                "op",
                *_CHOICES,
                *_PLAIN,
                *_WITHIN,
                "mesh",
                "gradients",
                "sample",
                "redistributes",
                "text",
            ]
        )
        raise ExploreError(f"Cannot filter by {key!r}. The filters are {known}.")
    require(frame, key)
    if pd.api.types.is_scalar(wanted) and pd.isna(wanted):
        return frame[key].isna().to_numpy()
    if isinstance(wanted, str) and not wanted:
        return where(frame[key], lambda value: value == "")
    if key in (*_PLACED, "gradients"):
        fits = _fits(wanted)
        return where(frame[key], lambda text: fits(parse_layouts(re.sub(r"-, |(, )?-$", "", text))))
    if key in _WITHIN:
        return where(frame[key], lambda text: str(wanted) in text)
    if key == "mesh":
        shape = (
            re.sub("[,×]", "x", wanted.replace(" ", ""))
            if isinstance(wanted, str)
            else show_mesh(parse_mesh(wanted))
        )
        return where(frame[key], lambda text: str(text) == shape)
    if key == "op":
        return _of_op(frame, wanted)
    if key in _CHOICES and wanted not in _CHOICES[key]:
        raise ExploreError(f"{key} cannot be {wanted!r}; it is one of {', '.join(_CHOICES[key])}.")
    return where(frame[key], lambda value: value == wanted)


def mask(frame: pd.DataFrame, criteria: dict[str, Any]) -> Mask:
    """Rows that meet every criterion. A list means any of its values, and None means anything."""
    keep = np.ones(len(frame), dtype=bool)
    for key, wanted in criteria.items():
        if wanted is not None:
            several = pd.api.types.is_list_like(wanted) and not isinstance(
                wanted, (Placement, dict)
            )
            several = (
                several
                and not (key == "mesh" and isinstance(wanted, tuple))
                and not is_operator(wanted)
            )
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


class RuleIndex:
    """Groups any selection of a table's rows by op and rule."""

    def __init__(self, frame: pd.DataFrame) -> None:
        require(frame, "op", "rule", "valid", "claimed", "verdict")
        ops, (rules, distinct) = pd.factorize(frame["op"])[0], pd.factorize(frame["rule"])
        self._rule = pd.factorize(ops * (len(distinct) + 1) + rules)[0]
        self.samples = sample_numbers(cases_of(frame))
        self._valid, self._claimed = (
            frame[c].fillna(False).to_numpy(bool) for c in ("valid", "claimed")
        )
        self.gravity = pd.Index(VERDICTS).get_indexer(frame["verdict"].astype(object))
        self._gravest_first = np.lexsort((self.gravity, self._rule))

    def group(self, keep: Mask) -> tuple[Positions, dict[str, Positions]]:
        """The position of each rule's gravest row, and the rule's counts of samples."""
        order = self._gravest_first[keep[self._gravest_first]]
        pairs = self._rule[order] * (self.samples.max(initial=0) + 1) + self.samples[order]
        order = order[~pd.Series(pairs).duplicated().to_numpy()]
        starts = np.flatnonzero(np.diff(self._rule[order], prepend=-1))
        flags = {
            "holds": self._valid[order],
            "claimed_in": self._claimed[order],
            "samples": order >= 0,
        }
        counts = {
            name: np.add.reduceat(flag.astype(np.int64), starts) for name, flag in flags.items()
        }
        return order[starts], counts

    def rows_of(self, shown: Positions, keep: Mask) -> Positions:
        """The kept rows of the rules that these rows stand for, rule by rule."""
        place = np.full(self._rule.max(initial=0) + 1, -1)
        place[self._rule[shown]] = np.arange(len(shown))
        rows = np.flatnonzero(keep & (place[self._rule] >= 0))
        return rows[np.argsort(place[self._rule[rows]], kind="stable")]


def rules(frame: pd.DataFrame) -> pd.DataFrame:
    require(frame, "source", "output")
    index = RuleIndex(frame)
    positions, counts = index.group(np.ones(len(frame), dtype=bool))
    rows = frame.iloc[positions]
    found = rows[["op", "rule", "source", "output", "verdict"]].assign(
        **counts, case=rows["case"].to_numpy()
    )
    order = np.argsort(index.gravity[positions], kind="stable")
    return Table(found.iloc[order].reset_index(drop=True))
