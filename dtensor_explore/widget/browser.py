"""`df.dx.browse()`: which rows are listed, the controls, and the details of one row."""

import base64
import html
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import numpy as np
import pandas as pd
import traitlets

from ..engine.records import DISPATCHES, SYMBOLS, VERDICTS
from ..errors import describe
from ..placements.pieces import Array
from ..table import query, view_classes
from ..table.case import Case, cases_of, with_all_columns
from ..table.columns import COLUMNS
from ..table.display import Line, as_html, shapes_of_view
from ..table.faults import faults
from ..table.query import sample_numbers, unchecked_ops_warning
from ..table.summary import COUNTS, by_rule, worst_rows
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
COLUMNS_BY_SWITCH = {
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
        if self.is_classes:
            rows["shapes"] = list(map(shapes_of_view, self.cases))
        # As categories, a filter tests each distinct value once.
        texts = [name for name in rows if pd.api.types.is_string_dtype(rows[name])]
        self.rows = rows.astype(dict.fromkeys(set(texts) - {"case"}, "category"))
        is_rule_table = "holds" in frame  # as `rules()` gives
        self.can_group = not (self.is_classes or is_rule_table)
        self._by_rule = by_rule(self.rows) if self.can_group else None
        self._masks: dict[tuple[str, Any], query.Mask] = {}
        # These describe the current selection.
        self.counts: dict[str, int] = {}  # of the lines of each kind, whichever kinds are on
        self.filtered = np.arange(len(frame))  # the positions of the matching rows, in order
        self._lines = pd.DataFrame()  # indexed by the position of the row that each opens
        self._line_type, self._hidden = "rows", 0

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

    def _mask(self, key: str, wanted: object) -> query.Mask:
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
            candidates = self._by_rule[others].drop_duplicates(["rule", "severity"])
            counted = kind.iloc[candidates.index]
            chosen = worst_rows(self._by_rule[matching])
            graver = np.array(VERDICTS)[chosen["worst"]]
            elsewhere = np.where(chosen["worst"] < chosen["severity"], graver, "")
            lines = chosen[[*COUNTS, "severity"]].assign(elsewhere=elsewhere)
            self._hidden = candidates["rule"].nunique() - len(lines)
            self._lines = self._sorted(lines, sort, descending)
            self.filtered = self._rows_of_rules(self._by_rule["rule"], matching)
            self._line_type = "rules"
        else:
            counted = kind[others]
            severity = pd.Index(self.kinds).get_indexer(kind.astype(object))
            lines = pd.DataFrame({"severity": severity})[matching]
            self._hidden = len(counted) - len(lines)
            self._lines = self._sorted(lines, sort, descending)
            self.filtered = self._lines.index.to_numpy()
            self._line_type = self._type_of_a_row()
        totals = counted.value_counts()
        self.counts = {name: int(totals.get(name, 0)) for name in self.kinds}

    def _type_of_a_row(self) -> str:
        if self.is_classes:
            return "classes"
        return "rows" if self.can_group else "rules"

    def _sorted(self, lines: pd.DataFrame, column: str, descending: bool) -> pd.DataFrame:
        if column in lines:
            keys = lines[column]
        elif column in self.rows and column != self.kind_column:
            keys = self.rows[column].iloc[lines.index]
        else:
            keys = lines["severity"]
        return lines.loc[keys.sort_values(ascending=not descending, kind="stable").index]

    def _rows_of_rules(self, rule: "pd.Series[int]", matching: query.Mask) -> Array:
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
            self._line_type
        ]
        wanted = dict.fromkeys(
            [*usual, *(name for extra in extras for name in COLUMNS_BY_SWITCH[extra])]
        )
        columns = [name for name in wanted if name in lines or name in self.rows]
        rows = []
        for position, line in lines.iterrows():
            values = {**self.rows.iloc[position], **line}
            kind = self.kinds[line["severity"]]
            cells = [labelled(kind), *(_cell(values[name]) for name in columns[1:])]
            rows.append({"position": int(position), "kind": kind, "cells": cells})
        status = f"{start + 1:,}–{start + len(rows):,} of {len(self._lines):,} {self._line_type}"
        if not rows:
            status = f"No {self._line_type} match these filters."
        if self._hidden:
            status += f" ({self._hidden:,} more under the {self.kind_column}s that are off)"
        return {
            "columns": columns,
            "rows": rows,
            "number": number,
            "pages": pages,
            "status": status,
        }


def _cell(value: object) -> str:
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


_HERE = Path(__file__).parent
_ANY = ("any", "")  # to a Dropdown, None means that nothing is chosen
_PLACEMENTS = [
    ("Replicate", "replicate"),
    ("Shard", "shard"),
    ("strided Shard", "strided"),
    ("Partial", "partial"),
    *((f"Partial({op})", f"P({op})") for op in ("sum", "avg", "min", "max", "product")),
]
_MOST_SAMPLES = 300  # in the menu


class PagedTable(anywidget.AnyWidget):
    """Holds one page. The browser asks for another page, order or row by setting a trait."""

    _esm = (_HERE / "table.js").read_text(encoding="utf-8")
    _css = (_HERE / "table.css").read_text(encoding="utf-8")
    page = traitlets.Dict().tag(sync=True)
    page_number = traitlets.Int(0).tag(sync=True)
    sort = traitlets.Dict().tag(sync=True)
    selected = traitlets.Int(-1).tag(sync=True)  # a position in the frame
    details = traitlets.Dict().tag(sync=True)
    faults: Any = traitlets.List().tag(sync=True)
    caveat = traitlets.Unicode().tag(sync=True)  # names the ops that could not be checked
    static_class = traitlets.Unicode().tag(sync=True)
    # Each view asks once, to learn whether there is a kernel behind it.
    ping = traitlets.Float().tag(sync=True)
    pong = traitlets.Float().tag(sync=True)

    @traitlets.observe("ping")
    def _answer(self, _: object) -> None:
        self.pong = self.ping


def _details(case: Case) -> dict[str, Any]:
    """The sections that an open row shows, and why any of them could not be made."""

    def picture() -> str:
        return base64.b64encode(case.plot()._repr_png_()).decode()  # type: ignore[attr-defined]

    def steps() -> dict[str, Any]:
        table = case.steps()
        marks = ["✗ first to go wrong" if first else "" for first in table.pop("first_wrong")]
        table.insert(0, "", marks)
        return {"columns": list(table.columns), "rows": table.astype(str).to_numpy().tolist()}

    parts: dict[str, Callable[[], Any]] = {
        "explanation": lambda: str(case.explain()),
        "picture": picture,
        "steps": steps,
        "repro": lambda: str(case.repro()),
    }
    details: dict[str, Any] = {
        "title": f"{case.sample_info.sample.name}: {case.rule}",
        "problems": {},
    }
    for name, make in parts.items():
        try:
            details[name] = make()
        except Exception as error:  # raised in a callback, it would reach nobody
            details["problems"][name] = describe(error)
    return details


def _menu(name: str, options: Sequence[tuple[str, Any]], width: int = 190) -> Any:
    return ipywidgets.Dropdown(
        description=name,
        options=[_ANY, *options],
        style={"description_width": "initial"},
        layout={"width": f"{width}px"},
    )


def _switch(name: str, value: bool = False) -> Any:
    layout = {"width": "auto", "margin": "2px 14px 2px 2px"}
    return ipywidgets.Checkbox(value, description=name, indent=False, layout=layout)


def _kinds_to_open_on(listing: Listing) -> set[str]:
    present = set(listing.rows[listing.kind_column].unique())
    return present & {"incorrect", "missing"} or present - {"invalid", "implied"} or present


def _controls(listing: Listing) -> list[dict[str, Any]]:
    """The controls by name, line by line.

    Those named "show ..." add columns, and "mode" lists rules or rows. Each of the others filters, and
    is named after its criterion of `df.dx.filter`, or after the verdict that it lets through.
    """

    def values_of(column: str, width: int = 190) -> Any:
        values = sorted(set(listing.rows[column].dropna().unique()) - {""})
        return _menu(column, [(value, value) for value in values], width)

    opening = _kinds_to_open_on(listing)
    kinds = {kind: _switch(kind, kind in opening) for kind in listing.kinds}
    search = ipywidgets.Text(placeholder="search any text", layout={"width": "188px"})
    if listing.is_classes:
        which = {"op": values_of("op", 288), "mesh": values_of("mesh", 120), "text": search}
        return [kinds, {**which, "false_negative": _switch("only false negatives")}]
    placements = {side: _menu(side, _PLACEMENTS) for side in ("source", "target", "output")}
    last = {f"show {name}": _switch(f"show {name}") for name in COLUMNS_BY_SWITCH}
    last["redistributes"] = _switch("only where DTensor redistributes")
    if listing.can_group:
        style = {"button_width": "70px"}
        last["mode"] = ipywidgets.ToggleButtons(options=["rules", "rows"], style=style)
    return [
        kinds,
        {**placements, "dispatch": _menu("dispatch", [(name, name) for name in DISPATCHES])},
        {"op": values_of("op", 288), "sample": _menu("sample", [], 288), "text": search},
        {
            "collectives": values_of("collectives"),
            "mesh": values_of("mesh", 120),
            "gradients": _menu("gradients", _PLACEMENTS),
            "site": values_of("site", 288),
        },
        last,
    ]


class Browser(ipywidgets.VBox):
    """Read its state from `filter`, `filtered` and `selected`; set it through `controls`."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._listing = listing = Listing(frame)
        lines = _controls(listing)
        self.controls: dict[str, Any] = {
            name: each for line in lines for name, each in line.items()
        }
        self.table = PagedTable(
            static_class=f"dx-static-{uuid.uuid4().hex}",
            sort={"column": listing.kind_column, "descending": False},
            faults=listing.faults(),
            caveat=unchecked_ops_warning(listing.rows),
        )
        layout = {"flex_flow": "row wrap"}
        boxes = [ipywidgets.HBox(list(line.values()), layout=layout) for line in lines]
        super().__init__([*(box.add_class("dx-controls") for box in boxes), self.table])
        self.add_class("dx-widget")
        if "sample" in self.controls:
            self._list_samples()
            self.controls["op"].observe(self._list_samples, "value")
        for name, control in self.controls.items():
            control.observe(self._draw_page if name.startswith("show") else self._refresh, "value")
        self.table.observe(self._refresh, "sort")
        self.table.observe(self._draw_page, "page_number")
        self.table.observe(self._open_row, "selected")
        self._refresh()

    @property
    def filter(self) -> dict[str, Any]:
        """The current filter, as keyword arguments for `df.dx.filter`."""
        kinds = self._listing.kinds
        criteria: dict[str, Any] = {
            self._listing.kind_column: [kind for kind in kinds if self.controls[kind].value]
        }
        for name, control in self.controls.items():
            value = control.value.strip() if name == "text" else control.value
            is_criterion = name not in kinds and not name.startswith(("show", "mode"))
            if is_criterion and value is not False and value not in ("", None):
                criteria[name] = value
        return criteria

    @property
    def filtered(self) -> pd.DataFrame:
        """The rows that `filter` matches, in the screen's order."""
        return self._listing.frame.iloc[self._listing.filtered]

    @property
    def selected(self) -> Case | None:
        """The case of the row that is open."""
        cases, position = self._listing.cases, self.table.selected
        return cases[position] if 0 <= position < len(cases) else None

    def _list_samples(self, _: object = None) -> None:
        """Fill the menu of samples with those of the chosen op."""
        op = self.controls["op"].value
        numbers = sample_numbers(self._listing.cases)
        samples = self._listing.rows.assign(sample=numbers).drop_duplicates("sample")
        if op:
            samples = samples[samples["op"] == op]
        options = [
            (f"{row.sample}: {'' if op else row.op} {row.shapes} {row.args}"[:90], int(row.sample))
            for row in samples.head(_MOST_SAMPLES).itertuples()
        ]
        menu = self.controls["sample"]
        menu.value = ""  # the chosen sample may not be among the new options
        menu.options = [_ANY, *options]
        menu.value = ""  # new options reset the choice

    def _refresh(self, _: object = None) -> None:
        sort, listing = self.table.sort, self._listing
        grouped = listing.can_group and self.controls["mode"].value == "rules"
        listing.select(self.filter, grouped, str(sort.get("column")), bool(sort.get("descending")))
        for kind, count in listing.counts.items():
            self.controls[kind].description = f"{labelled(kind)} ({count:,})"
        with self.table.hold_sync():
            self.table.page_number = 0
            self._draw_page()
            if self.table.selected not in listing.filtered:
                self.table.selected = -1

    def _draw_page(self, _: object = None) -> None:
        switches = {name: self.controls.get(f"show {name}") for name in COLUMNS_BY_SWITCH}
        extras = [name for name, switch in switches.items() if switch and switch.value]
        self.table.page = self._listing.page(self.table.page_number, extras)

    def _open_row(self, _: object = None) -> None:
        case = self.selected
        self.table.details = {**_details(case), "position": self.table.selected} if case else {}

    def _static(self) -> str:
        table = self.table
        notes = [f"Fault: {fault['text']} {fault['site']}" for fault in table.faults]
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self._listing.counts.items())
        return static_html(table.page, [table.caveat, *notes, counts], table.static_class)

    def __repr__(self) -> str:
        return f"<Browser of {len(self._listing.frame):,} rows>"

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        return {**super()._repr_mimebundle_(**kwargs), "text/html": self._static()}

    def _ipython_display_(self) -> None:
        """Two outputs, since JupyterLab never falls back from a dead widget to its HTML.
        The live widget hides the static table."""
        from IPython.display import display

        display(super()._repr_mimebundle_(), raw=True)
        display({"text/html": self._static(), "text/plain": self.table.page["status"]}, raw=True)
