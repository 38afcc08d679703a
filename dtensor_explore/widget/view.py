"""Which rows the browser shows, and in what order. It knows nothing of widgets."""

import html
from typing import Any

import numpy as np
import pandas as pd

from ..table import query
from ..table.frame import cases_of, require
from ..table.verdicts import SYMBOLS, VERDICTS

PAGE_SIZE = 15
_ROW_COLUMNS = (
    "verdict",
    "op",
    "rule",
    "shapes",
    "args",
    "target",
    "result",
    "dispatch",
    "strides",
    "refuted_by",
)
_RULE_COLUMNS = (
    "verdict",
    "op",
    "rule",
    "holds",
    "claimed_in",
    "samples",
    "target",
    "result",
    "dispatch",
)
_TEXT_COLUMNS = (*_ROW_COLUMNS, "source", "output", "reason")


class View:
    def __init__(self, frame: pd.DataFrame) -> None:
        require(frame, *_TEXT_COLUMNS, "sample_id")
        self.frame, self.cases = frame, cases_of(frame)
        # As categories, a filter tests each distinct value once and sorting needs only the codes.
        self._coded = frame.astype(dict.fromkeys(_TEXT_COLUMNS, "category"))
        self._index = query.RuleIndex(self._coded)
        self._masks: dict[tuple[str, Any], query.Mask] = {}
        self.keep = np.ones(len(frame), dtype=bool)
        self.positions = np.arange(len(frame))
        self.counts: dict[str, int] = {}
        self.by_rule = False
        self._extra: dict[str, query.Positions] = {}

    def _mask(self, key: str, wanted: Any) -> query.Mask:
        if (key, wanted) not in self._masks:
            if len(self._masks) > 32:
                self._masks.clear()
            self._masks[key, wanted] = query.mask(self._coded, {key: wanted})
        return self._masks[key, wanted]

    def select(self, criteria: dict[str, Any], by_rule: bool, sort: str, descending: bool) -> None:
        """The counts of verdicts heed every criterion but the verdict's own."""
        keep = np.ones(len(self.frame), dtype=bool)
        for key, wanted in criteria.items():
            if key != "verdict":
                keep &= self._mask(key, wanted)
        gravity = self._index.gravity
        chosen = np.isin(gravity, [VERDICTS.index(v) for v in criteria.get("verdict", VERDICTS)])
        positions, extra = self._index.group(keep) if by_rule else (np.flatnonzero(keep), {})
        totals = np.bincount(gravity[positions], minlength=len(VERDICTS))
        self.counts = dict(zip(VERDICTS, totals.tolist(), strict=True))
        if sort in extra:
            keys = extra[sort]
        elif sort in _ROW_COLUMNS[1:]:
            keys = self._coded[sort].cat.codes.to_numpy()[positions].astype(int)
        else:
            keys = gravity[positions]
        order = np.argsort(-keys if descending else keys, kind="stable")
        order = order[chosen[positions[order]]]
        self.keep, self.by_rule, self.positions = keep & chosen, by_rule, positions[order]
        self._extra = {name: counts[order] for name, counts in extra.items()}

    @property
    def pages(self) -> int:
        return max(1, -(-len(self.positions) // PAGE_SIZE))

    def page(self, number: int) -> dict[str, Any]:
        part = slice(number * PAGE_SIZE, (number + 1) * PAGE_SIZE)
        positions = self.positions[part]
        columns = _RULE_COLUMNS if self.by_rule else _ROW_COLUMNS
        values = {
            name: self._extra[name][part]
            if name in self._extra
            else self.frame[name].iloc[positions]
            for name in columns
        }
        rows = [
            {
                "position": int(position),
                "verdict": cells[0],
                "cells": [f"{SYMBOLS[cells[0]]} {cells[0]}", *(str(c)[:300] for c in cells[1:])],
            }
            for position, *cells in zip(positions, *values.values(), strict=True)
        ]
        noun, total = "rules" if self.by_rule else "rows", len(self.positions)
        hidden = sum(self.counts.values()) - total
        status = f"{part.start + 1:,}–{part.start + len(rows):,} of {total:,} {noun}"
        if not rows:
            status = f"No {noun} match these filters."
        status += f" ({hidden:,} more under the verdicts that are off)" * (hidden > 0)
        return {
            "columns": list(columns),
            "rows": rows,
            "number": number,
            "pages": self.pages,
            "status": status,
        }


def static_html(page: dict[str, Any], counts: dict[str, int], css_class: str) -> str:
    """The page as a plain table, for a notebook that is read without a kernel."""

    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row("td", each["cells"]) for each in page["rows"])
    tally = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())
    return (
        f'<div class="{css_class} tex2jax_ignore"><p>{tally}</p>'
        f"<table><thead>{row('th', page['columns'])}</thead><tbody>{body}</tbody></table>"
        f"<p>{html.escape(page['status'])}. Run the cell to browse.</p></div>"
    )
