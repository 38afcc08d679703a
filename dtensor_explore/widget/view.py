"""Which rows the browser shows, and in what order. It knows nothing of widgets."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..ops.records import SYMBOLS, VERDICTS
from ..table import faults, query
from ..table.frame import cases_of, require, rows_behind
from ..table.migrations import with_all_columns

PAGE_SIZE = 15
_LONGEST_CELL = 2000
_ROW_COLUMNS = ("verdict", "op", "rule", "shapes", "args", "target", "result", "dispatch")
_ROW_COLUMNS_END = ("strides", "refuted_by")
_COUNTS = ("holds", "claimed_in", "samples")
_RULE_COLUMNS = ("verdict", "op", "rule", *_COUNTS, "target", "result", "dispatch")
# The columns that the user may add, by the name of their switch.
EXTRAS = {
    "costs": ("collectives", "comm_bytes"),
    "mesh": ("mesh",),
    "site": ("site",),
    "gradients": ("gradients",),
    "reason": ("reason",),
}
_TEXT_COLUMNS = (*_ROW_COLUMNS, *_ROW_COLUMNS_END, "source", "output", "reason")
_LATER_TEXT_COLUMNS = ("collectives", "mesh", "site", "gradients")
_OF_RULES = ("condition", "saves")


def _text(cell: Any) -> str:
    return "" if cell is pd.NA else str(cell)[:_LONGEST_CELL]


class View:
    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame, self.cases = frame, cases_of(frame)
        self._is_of_rules = all(name in frame for name in _COUNTS)
        summed_up = self._is_of_rules or "op_names" in frame
        self.whole = with_all_columns(rows_behind(frame) if summed_up else frame)
        require(self.whole, *_TEXT_COLUMNS, "sample_id")
        # As categories, a filter tests each distinct value once and sorting needs only the codes.
        described = [name for name in _OF_RULES if name in frame]
        self._rule_columns = (*_RULE_COLUMNS[:6], *described, *_RULE_COLUMNS[6:])
        coded = (*_TEXT_COLUMNS, *_LATER_TEXT_COLUMNS, *described)
        self._coded = self.whole.astype(dict.fromkeys(coded, "category"))
        self._index = query.RuleIndex(self._coded)
        self.samples = self._index.samples
        self._masks: dict[tuple[str, Any], query.Mask] = {}
        self.positions = self.filtered = np.arange(len(frame))
        self.counts: dict[str, int] = {}
        self.by_rule = False
        self._tallies: dict[str, query.Positions] = {}

    def faults(self) -> list[dict[str, Any]]:
        """A line for each cause, with the position of its smallest case."""
        found = faults.faults(self.whole)
        wanted = set(map(id, found["case"]))
        where = {id(case): n for n, case in enumerate(self.cases) if id(case) in wanted}
        return [
            {
                "position": where[id(each.case)],
                "text": f"{each.op}: {each.rule} ({each.kind}; {each.rows:,} rows)",
                "site": each.site,
            }
            for each in found.itertuples()
        ]

    def _mask(self, key: str, wanted: Any) -> query.Mask:
        if (key, wanted) not in self._masks:
            if len(self._masks) > 32:
                self._masks.clear()
            self._masks[key, wanted] = query.mask(self._coded, {key: wanted})
        return self._masks[key, wanted]

    def _sort_keys(self, column: str) -> query.Positions:
        if column == "comm_bytes":
            return self._coded[column].fillna(-1).to_numpy(np.int64)
        if column != "verdict" and getattr(self._coded.dtypes.get(column), "name", 0) == "category":
            return self._coded[column].cat.codes.to_numpy().astype(int)
        return self._index.gravity

    def select(self, criteria: dict[str, Any], by_rule: bool, sort: str, descending: bool) -> None:
        """The counts of verdicts heed every criterion but the verdict's own."""
        keep = np.ones(len(self.frame), dtype=bool)
        for key, wanted in criteria.items():
            if key != "verdict":
                keep &= self._mask(key, wanted)
        gravity, tallies = self._index.gravity, {}
        chosen = np.isin(gravity, [VERDICTS.index(v) for v in criteria.get("verdict", VERDICTS)])
        positions = np.flatnonzero(keep)
        if by_rule and self._is_of_rules:
            tallies = {name: self.frame[name].to_numpy()[positions] for name in _COUNTS}
        elif by_rule:
            positions, tallies = self._index.group(keep)
        totals = np.bincount(gravity[positions], minlength=len(VERDICTS))
        self.counts = dict(zip(VERDICTS, totals.tolist(), strict=True))
        keys = tallies[sort] if sort in tallies else self._sort_keys(sort)[positions]
        order = np.argsort(-keys if descending else keys, kind="stable")
        order = order[chosen[positions[order]]]
        self.by_rule, self.positions = by_rule, positions[order]
        self._tallies = {name: counts[order] for name, counts in tallies.items()}
        self.filtered = self.positions
        if by_rule and not self._is_of_rules:
            self.filtered = self._index.rows_of(self.positions, keep & chosen)

    @property
    def pages(self) -> int:
        return max(1, -(-len(self.positions) // PAGE_SIZE))

    def page(self, number: int, extras: Sequence[str] = ()) -> dict[str, Any]:
        part = slice(number * PAGE_SIZE, (number + 1) * PAGE_SIZE)
        positions = self.positions[part]
        usual = self._rule_columns if self.by_rule else (*_ROW_COLUMNS, *_ROW_COLUMNS_END)
        columns = [*usual, *(name for extra in extras for name in EXTRAS[extra])]
        values = [
            self._tallies[name][part] if name in self._tallies else self.whole[name].iloc[positions]
            for name in columns
        ]
        rows = [
            {
                "position": int(position),
                "verdict": verdict,
                "cells": [f"{SYMBOLS[verdict]} {verdict}", *map(_text, cells)],
            }
            for position, verdict, *cells in zip(positions, *values, strict=True)
        ]
        noun, total = "rules" if self.by_rule else "rows", len(self.positions)
        hidden = sum(self.counts.values()) - total
        status = f"{part.start + 1:,}–{part.start + len(rows):,} of {total:,} {noun}"
        if not rows:
            status = f"No {noun} match these filters."
        status += f" ({hidden:,} more under the verdicts that are off)" * (hidden > 0)
        return {
            "columns": columns,
            "rows": rows,
            "number": number,
            "pages": self.pages,
            "status": status,
        }


def static_html(
    page: dict[str, Any],
    counts: dict[str, int],
    causes: Sequence[dict[str, Any]],
    caveat: str,
    css_class: str,
) -> str:
    """The page as a plain table, for a notebook that is read without a kernel."""

    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row("td", each["cells"]) for each in page["rows"])
    tally = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())
    listed = "".join(f"<li>{html.escape(c['text'] + ' ' + c['site'])}</li>" for c in causes)
    lead = f"<p>{len(causes)} fault(s):</p><ul>{listed}</ul>" if causes else ""
    lead += f"<p><b>{html.escape(caveat)}</b></p>" if caveat else ""
    return (
        f'<div class="{css_class} tex2jax_ignore">{lead}<p>{tally}</p>'
        f"<table><thead>{row('th', page['columns'])}</thead><tbody>{body}</tbody></table>"
        f"<p>{html.escape(page['status'])}. Run the cell to browse.</p></div>"
    )
