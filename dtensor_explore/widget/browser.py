"""`df.dx.browse()`: controls, a paged table, and the details of one row."""

import base64
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import pandas as pd
import traitlets

from ..engine.run import DISPATCHES
from ..errors import describe
from ..table.case import Case
from ..table.query import sample_numbers
from ..table.tested import caveat
from .listing import EXTRAS, Listing, labelled, static_html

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
    question = traitlets.Float().tag(sync=True)
    answer = traitlets.Float().tag(sync=True)

    @traitlets.observe("question")
    def _answer(self, _: Any) -> None:
        self.answer = self.question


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
    """The controls by name, line by line. One that filters is named as its criterion is."""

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
    last = {f"show {name}": _switch(f"show {name}") for name in EXTRAS}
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
            caveat=caveat(listing.rows),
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

    def _list_samples(self, _: Any = None) -> None:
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
        menu.value = ""
        menu.options = [_ANY, *options]
        menu.value = ""

    def _refresh(self, _: Any = None) -> None:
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

    def _draw_page(self, _: Any = None) -> None:
        switches = {name: self.controls.get(f"show {name}") for name in EXTRAS}
        extras = [name for name, switch in switches.items() if switch and switch.value]
        self.table.page = self._listing.page(self.table.page_number, extras)

    def _open_row(self, _: Any = None) -> None:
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
