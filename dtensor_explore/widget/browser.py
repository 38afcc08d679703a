"""`df.dx.browse()`: controls, a paged table, and the details of one row."""

import base64
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import pandas as pd
import traitlets

from ..errors import describe
from ..ops.records import SYMBOLS, VERDICTS
from ..ops.run import DISPATCHES
from ..table.case import Case
from ..table.tested import caveat
from .view import EXTRAS, View, static_html

_HERE = Path(__file__).parent
_ANY = [("any", "")]  # to a Dropdown, None means that nothing is chosen
_PLACEMENTS = [
    *_ANY,
    ("Replicate", "replicate"),
    ("Shard", "shard"),
    ("strided Shard", "strided"),
    ("Partial", "partial"),
    *((f"Partial({op})", f"P({op})") for op in ("sum", "avg", "min", "max", "product")),
]
_MOST_SAMPLES = 300  # in the menu


class Table(anywidget.AnyWidget):
    """Holds one page. The browser asks for another page, order or row by setting a trait."""

    _esm = (_HERE / "table.js").read_text(encoding="utf-8")
    _css = (_HERE / "table.css").read_text(encoding="utf-8")
    page = traitlets.Dict().tag(sync=True)
    page_number = traitlets.Int(0).tag(sync=True)
    sort = traitlets.Dict({"column": "verdict", "descending": False}).tag(sync=True)
    selected = traitlets.Int(-1).tag(sync=True)  # a position in the frame
    details = traitlets.Dict().tag(sync=True)
    faults: Any = traitlets.List().tag(sync=True)
    caveat = traitlets.Unicode().tag(sync=True)  # names the ops that could not be checked
    static_class = traitlets.Unicode().tag(sync=True)


def _details(case: Case) -> dict[str, Any]:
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
    details: dict[str, Any] = {"title": f"{case.study.sample.name}: {case.rule}", "problems": {}}
    for name, make in parts.items():
        try:
            details[name] = make()
        except Exception as error:  # raised in a callback, it would reach nobody
            details["problems"][name] = describe(error)
    return details


def _any_for_none(change: Any) -> None:
    """Programs set a menu to None for "any"."""
    if change["new"] is None:
        change["owner"].value = ""


class Browser(ipywidgets.VBox):
    """Read its state from `filter`, `filtered` and `selected`; set it through `controls`."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._view = View(frame)
        frame = self._view.whole
        present = set(frame["verdict"].unique())
        opening = present & {"incorrect", "missing"} or present - {"invalid", "implied"} or present

        def menu(name: str, options: list[Any], width: int = 190) -> Any:
            look = {"style": {"description_width": "initial"}, "layout": {"width": f"{width}px"}}
            return ipywidgets.Dropdown(description=name, options=options, **look)

        def among(column: str, width: int = 190) -> Any:
            values = sorted(set(frame[column].dropna().unique()) - {""})
            return menu(column, [*_ANY, *((value, value) for value in values)], width)

        def switch(name: str, value: bool) -> Any:
            layout = {"width": "auto", "margin": "2px 14px 2px 2px"}
            return ipywidgets.Checkbox(value, description=name, indent=False, layout=layout)

        self.controls: dict[str, Any] = {
            **{verdict: switch(verdict, verdict in opening) for verdict in VERDICTS},
            **{side: menu(side, _PLACEMENTS) for side in ("source", "target", "output")},
            "dispatch": menu("dispatch", [*_ANY, *((kind, kind) for kind in DISPATCHES)]),
            "op": among("op", 288),
            "sample_id": menu("sample", _ANY, 288),
            "text": ipywidgets.Text(placeholder="search any text", layout={"width": "188px"}),
            "collectives": among("collectives"),
            "mesh": among("mesh", 120),
            "gradients": menu("gradients", _PLACEMENTS),
            "site": among("site", 288),
            **{f"show {name}": switch(f"show {name}", False) for name in EXTRAS},
            "redistributes": switch("only where DTensor redistributes", False),
            "mode": ipywidgets.ToggleButtons(
                options=["rules", "rows"], style={"button_width": "70px"}
            ),
        }
        self.table = Table(static_class=f"dx-static-{uuid.uuid4().hex}", faults=self._view.faults())
        self.table.caveat = caveat(frame)
        self._by_id = True
        lines = (
            VERDICTS,
            ("source", "target", "output", "dispatch"),
            ("op", "sample_id", "text"),
            ("collectives", "mesh", "gradients", "site"),
            (*(f"show {name}" for name in EXTRAS), "redistributes", "mode"),
        )
        boxes = [
            ipywidgets.HBox(
                [self.controls[name] for name in line], layout={"flex_flow": "row wrap"}
            )
            for line in lines
        ]
        for box in boxes:
            box.add_class("dx-controls")
        super().__init__([*boxes, self.table])
        self.add_class("dx-widget")
        self._list_samples()
        self.controls["op"].observe(self._list_samples, "value")
        for control in self.controls.values():
            control.observe(self._refresh, "value")
            if isinstance(control, ipywidgets.Dropdown):
                control.observe(_any_for_none, "value")
        self.table.observe(self._refresh, "sort")
        self.table.observe(self._turn_page, "page_number")
        self.table.observe(self._open_row, "selected")
        self._refresh()

    @property
    def filter(self) -> dict[str, Any]:
        """The current filter, as keyword arguments for `df.dx.filter`."""
        values = {
            n: c.value for n, c in self.controls.items() if not n.startswith(("show", "mode"))
        }
        verdicts = [verdict for verdict in VERDICTS if values.pop(verdict)]
        values["redistributes"] = values["redistributes"] or None
        values["text"] = values["text"].strip()
        if not self._by_id:
            values["sample"] = values.pop("sample_id")
        return {"verdict": verdicts, **{k: v for k, v in values.items() if v not in (None, "")}}

    @property
    def filtered(self) -> pd.DataFrame:
        """The rows behind what is on screen, on all pages, in the screen's order."""
        return self._view.frame.iloc[self._view.filtered]

    @property
    def selected(self) -> Case | None:
        """The case of the row that is open."""
        position = self.table.selected
        return self._view.cases[position] if 0 <= position < len(self._view.cases) else None

    def _list_samples(self, _: Any = None) -> None:
        """Entries stand for a `sample_id` where that tells the samples apart."""
        rows, op = self._view.whole, self.controls["op"].value
        rows = rows[["op", "sample_id", "shapes", "args"]].assign(sample=self._view.samples)
        distinct = (rows[(rows["op"] == op).to_numpy()] if op else rows).drop_duplicates("sample")
        by_id = not distinct.duplicated(["op", "sample_id"]).any()
        alone = distinct["sample_id"].value_counts() == 1
        labels = {}
        for name, n, shapes, args, sample in distinct.itertuples(index=False):
            if by_id:
                labels[int(n)] = f"{n}: {shapes} {args}" if alone[n] else f"{n} of each op"
            else:
                labels[int(sample)] = f"{sample}: {'' if op else name} {shapes} {args}"
        options = [(labels[n][:90], n) for n in sorted(labels)[:_MOST_SAMPLES]]
        menu = self.controls["sample_id"]
        menu.value, self._by_id = "", by_id
        menu.options = [*_ANY, *options]
        menu.value = ""

    def _refresh(self, _: Any = None) -> None:
        sort, by_rule = self.table.sort, self.controls["mode"].value == "rules"
        self._view.select(
            self.filter, by_rule, str(sort.get("column")), bool(sort.get("descending"))
        )
        for verdict, count in self._view.counts.items():
            self.controls[verdict].description = f"{SYMBOLS[verdict]} {verdict} ({count:,})"
        with self.table.hold_sync():
            self.table.page_number = 0
            self._turn_page()
            if self.table.selected not in self._view.filtered:
                self.table.selected = -1

    def _turn_page(self, _: Any = None) -> None:
        number = min(max(self.table.page_number, 0), self._view.pages - 1)
        extras = [name for name in EXTRAS if self.controls[f"show {name}"].value]
        self.table.page = self._view.page(number, extras)

    def _open_row(self, _: Any = None) -> None:
        case = self.selected
        self.table.details = {**_details(case), "position": self.table.selected} if case else {}

    def _static(self) -> str:
        table = self.table
        return static_html(
            table.page, self._view.counts, table.faults, table.caveat, table.static_class
        )

    def __repr__(self) -> str:
        return f"<Browser of {len(self._view.frame):,} rows>"

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        return {**super()._repr_mimebundle_(**kwargs), "text/html": self._static()}

    def _ipython_display_(self) -> None:
        """Two outputs, since JupyterLab never falls back from a dead widget to its HTML.
        The live widget hides the static table."""
        from IPython.display import display

        display(super()._repr_mimebundle_(), raw=True)
        display({"text/html": self._static(), "text/plain": self.table.page["status"]}, raw=True)
