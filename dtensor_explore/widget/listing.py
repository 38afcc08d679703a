"""Which rows the browser shows, and in what order. It knows nothing of widgets."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..engine.records import SYMBOLS, VERDICTS
from ..table import query, view_classes
from ..table.columns import COLUMNS
from ..table.display import Line, as_html, shapes_of_view
from ..table.faults import faults
from ..table.frame import cases_of, with_all_columns
from ..table.rules import COUNTS, by_rule, gravest_rows
from ..table.view_classes import OUTCOMES
from ..text import shorten

PAGE_SIZE = 15
_LONGEST_CELL = 2000
_RUN = ("target", "result", "dispatch")
_ROW_COLUMNS = ("verdict", "op", "rule", "proved", "shapes", "args", *_RUN, "strides", "refuted_by")
_RULE_COLUMNS = ("verdict", "op", "rule", "elsewhere", *COUNTS, "condition", "saves", *_RUN)
_CLASS_COLUMNS = (
    "outcome",
    "false_negative",
    "when",
    "cases",
    "ran",
    "example",
    "shapes",
    "op",
    "mesh",
)
# The columns that the user may add, by the name of their switch.
EXTRAS = {
    switch: [name for name, column in COLUMNS.items() if column.switch == switch]
    for switch in sorted({column.switch for column in COLUMNS.values()} - {""})
}
_SYMBOLS = SYMBOLS | dict(zip(OUTCOMES, "✗✗⊘⇄✓?", strict=True))


def labelled(kind: str) -> str:
    """A verdict or an outcome with its symbol, so that colour never stands alone."""
    return f"{_SYMBOLS[kind]} {kind}"


class Listing:
    """The lines of one table under the current filter and order.

    A line's *kind* is its verdict, or for a class of views its outcome. A line that stands for a
    rule has the verdict of the row that it opens. Its counts, and a graver verdict `elsewhere`, come
    from the whole table, so that no filter makes it look truer.
    """

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame, self.cases = frame, cases_of(frame)
        self.is_classes = view_classes.is_classes(frame)
        self.kind_column = "outcome" if self.is_classes else "verdict"
        self.kinds = OUTCOMES if self.is_classes else VERDICTS
        rows = with_all_columns(frame).reset_index(drop=True)
        # As categories, a filter tests each distinct value once.
        if self.is_classes:
            rows["shapes"] = list(map(shapes_of_view, self.cases))
        texts = [name for name in rows if pd.api.types.is_string_dtype(rows[name])]
        self.rows = rows.astype(dict.fromkeys(set(texts) - {"case"}, "category"))
        self.can_group = not self.is_classes and "holds" not in frame
        self._by_rule = by_rule(self.rows) if self.can_group else None
        self._masks: dict[tuple[str, Any], query.Mask] = {}
        # These describe the current selection.
        self.counts: dict[str, int] = {}  # of the lines of each kind, whichever kinds are on
        self.filtered = np.arange(len(frame))  # the positions of the matching rows, in order
        self._lines = pd.DataFrame()  # indexed by the position of the row that each opens
        self._noun, self._hidden = "rows", 0

    def faults(self) -> list[dict[str, Any]]:
        """A line for each cause, with the position of its smallest case."""
        found = faults(self.frame)
        wanted = set(map(id, found["case"]))
        position_of = {id(case): n for n, case in enumerate(self.cases) if id(case) in wanted}
        return [
            {
                "position": position_of[id(each.case)],
                "text": f"{each.op}: {each.rule} ({each.kind}; {each.rows:,} rows)",
                "site": each.site,
            }
            for each in found.itertuples()
        ]

    def _mask(self, key: str, wanted: Any) -> query.Mask:
        if (key, wanted) not in self._masks:
            if len(self._masks) > 32:
                self._masks.clear()
            self._masks[key, wanted] = query.mask(self.rows, {key: wanted})
        return self._masks[key, wanted]

    def select(self, criteria: dict[str, Any], grouped: bool, sort: str, descending: bool) -> None:
        """`criteria` are those of `df.dx.filter`. `grouped` asks for a line for each rule."""
        others = np.ones(len(self.rows), dtype=bool)
        for key, wanted in criteria.items():
            if key != self.kind_column:
                others &= self._mask(key, wanted)
        kind = self.rows[self.kind_column]
        matching = others & kind.isin(criteria[self.kind_column]).to_numpy()
        if grouped and self._by_rule is not None:
            candidates = self._by_rule[others].drop_duplicates(["rule", "gravity"])
            counted = kind.iloc[candidates.index]
            chosen = gravest_rows(self._by_rule[matching])
            graver = np.array(VERDICTS)[chosen["gravest"]]
            elsewhere = np.where(chosen["gravest"] < chosen["gravity"], graver, "")
            lines = chosen[[*COUNTS, "gravity"]].assign(elsewhere=elsewhere)
            self._hidden = candidates["rule"].nunique() - len(lines)
            self._lines = self._sorted(lines, sort, descending)
            self.filtered = self._rows_of_rules(self._by_rule["rule"], matching)
            self._noun = "rules"
        else:
            counted = kind[others]
            gravity = pd.Index(self.kinds).get_indexer(kind.astype(object))
            lines = pd.DataFrame({"gravity": gravity})[matching]
            self._hidden = len(counted) - len(lines)
            self._lines = self._sorted(lines, sort, descending)
            self.filtered = self._lines.index.to_numpy()
            self._noun = self._noun_of_a_row()
        totals = counted.value_counts()
        self.counts = {name: int(totals.get(name, 0)) for name in self.kinds}

    def _noun_of_a_row(self) -> str:
        if self.is_classes:
            return "classes"
        return "rows" if self.can_group else "rules"

    def _sorted(self, lines: pd.DataFrame, column: str, descending: bool) -> pd.DataFrame:
        if column in lines:
            keys = lines[column]
        elif column in self.rows and column != self.kind_column:
            keys = self.rows[column].iloc[lines.index]
        else:
            keys = lines["gravity"]
        return lines.loc[keys.sort_values(ascending=not descending, kind="stable").index]

    def _rows_of_rules(self, rule: "pd.Series[int]", matching: query.Mask) -> Any:
        """The positions of the matching rows, in the order of their rules' lines."""
        place = pd.Index(rule.iloc[self._lines.index]).get_indexer(rule[matching])
        return np.flatnonzero(matching)[np.argsort(place, kind="stable")]

    def page(self, number: int, extras: Sequence[str] = ()) -> dict[str, Any]:
        """What the JavaScript side draws. A number out of range gives the nearest page."""
        pages = max(1, -(-len(self._lines) // PAGE_SIZE))
        number = min(max(number, 0), pages - 1)
        start = number * PAGE_SIZE
        lines = self._lines.iloc[start : start + PAGE_SIZE]
        usual = {"rows": _ROW_COLUMNS, "rules": _RULE_COLUMNS, "classes": _CLASS_COLUMNS}[
            self._noun
        ]
        wanted = dict.fromkeys([*usual, *(name for extra in extras for name in EXTRAS[extra])])
        columns = [name for name in wanted if name in lines or name in self.rows]
        rows = []
        for position, line in lines.iterrows():
            values = {**self.rows.iloc[position], **line}
            kind = self.kinds[line["gravity"]]
            cells = [labelled(kind), *(_cell(values[name]) for name in columns[1:])]
            rows.append({"position": int(position), "kind": kind, "cells": cells})
        status = f"{start + 1:,}–{start + len(rows):,} of {len(self._lines):,} {self._noun}"
        if not rows:
            status = f"No {self._noun} match these filters."
        if self._hidden:
            status += f" ({self._hidden:,} more under the {self.kind_column}s that are off)"
        return {
            "columns": columns,
            "rows": rows,
            "number": number,
            "pages": pages,
            "status": status,
        }


def _cell(value: Any) -> str:
    if isinstance(value, (bool, np.bool_)):
        return "yes" if value else ""
    return "" if pd.isna(value) else shorten(str(value), _LONGEST_CELL)


def static_html(page: dict[str, Any], notes: Sequence[str], css_class: str) -> str:
    """The page as a plain table under some notes, for a notebook that is read without a kernel."""
    lines = [
        Line("", dict(zip(page["columns"], row["cells"], strict=True))) for row in page["rows"]
    ]
    lead = "".join(f"<p>{html.escape(note)}</p>" for note in notes if note)
    table = as_html(lines, f"{page['status']}. Run the cell to browse.")
    return f'<div class="{css_class} tex2jax_ignore">{lead}{table}</div>'
