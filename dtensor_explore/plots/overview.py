"""`df.dx.plot()`: a map of a table's verdicts, or a bar for each class of views."""

import textwrap

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Rectangle

from ..engine.records import SYMBOLS, VERDICTS
from ..errors import ExploreError
from .canvas import (
    ALARM,
    CHAR,
    INK,
    MUTED,
    Grid,
    Panel,
    Picture,
    Words,
    clipped,
    column,
    heading,
    sheet,
    write,
)

_COLOURS = dict(
    zip(VERDICTS, ("#c5221f", "#f6b73c", "#2f7fc1", "#cfe3f7", "#f3f3f3", "#b9b9b9"), strict=True)
)
_FEW, _MOST_SOURCES, _MOST_OUTPUTS = 24, 60, 36
_WIDTH = 1.2


class _Cells:
    """Verdicts in rows and columns; an empty one has no cell."""

    def __init__(self, verdicts: list[list[str]]) -> None:
        self._verdicts = verdicts
        self.size = (len(verdicts[0]) * _WIDTH, float(len(verdicts)))

    def draw(self, axes: Axes, x: float, y: float) -> None:
        boxes = []
        for r, row in enumerate(self._verdicts):
            for c, verdict in enumerate(row):
                if not verdict:
                    continue
                left, top = x + c * _WIDTH, y + r
                boxes.append(Rectangle((left, top), _WIDTH, 1, fc=_COLOURS[verdict], ec="white"))
                ink = "white" if verdict in ("incorrect", "correct") else INK
                middle = (left + _WIDTH / 2, top + 0.52)
                write(axes, *middle, SYMBOLS[verdict], ha="center", va="center", color=ink)
        axes.add_collection(PatchCollection(boxes, match_original=True))


class _Labels:
    """The labels of the cells' rows, or upright ones for their columns."""

    def __init__(self, labels: list[str], upright: bool = False) -> None:
        self._labels, self._upright = [clipped(label, 70) for label in labels], upright
        length = CHAR * max(map(len, self._labels))
        self.size = (len(labels) * _WIDTH, length) if upright else (length, float(len(labels)))

    def draw(self, axes: Axes, x: float, y: float) -> None:
        width, height = self.size
        for n, label in enumerate(self._labels):
            if self._upright:
                foot = (x + (n + 0.5) * _WIDTH, y + height)
                write(axes, *foot, label, rotation=90, ha="center", va="bottom")
            else:
                write(axes, x + width, y + n + 0.5, label, ha="right", va="center")


def _most_notable(gravest: "pd.Series[int]", most: int) -> list[str]:
    """All labels if they are few; else the gravest that are not all invalid, in table order."""
    if len(gravest) > _FEW and (gravest != VERDICTS.index("invalid")).any():
        gravest = gravest[gravest != VERDICTS.index("invalid")]
    kept = set(gravest.sort_values(kind="stable").index[:most])
    return [label for label in gravest.index if label in kept]


def plot_verdicts(frame: pd.DataFrame) -> Picture:
    if frame.empty:
        raise ExploreError("The table has no rows to plot.")
    ops = list(dict.fromkeys(frame["op"]))
    labels = frame["source"].astype(str).replace("", "(none)")
    if len(ops) > 1:
        labels = frame["op"].astype(str) + ": " + labels
    severity = pd.Index(VERDICTS).get_indexer(frame["verdict"])
    rows = pd.DataFrame({"source": labels.to_numpy(), "severity": severity})
    rows["output"] = frame["output"].astype(str).replace("", "(none)").to_numpy()
    notes, shown = [], {}
    if rows.duplicated(["source", "output"]).any():
        notes.append("A cell shows the gravest verdict of its samples.")
    for side, most in (("source", _MOST_SOURCES), ("output", _MOST_OUTPUTS)):
        gravest = rows.groupby(side, sort=False)["severity"].min()
        shown[side] = _most_notable(gravest, most)
        hidden = gravest.drop(shown[side])
        if len(hidden):
            dull = (hidden == VERDICTS.index("invalid")).sum()
            notes.append(
                f"{len(hidden):,} more {side}s are not drawn; {dull:,} of them have only invalid rules."
            )
    sources, outputs = shown["source"], shown["output"]
    drawn = rows[rows["source"].isin(sources)].groupby(["source", "output"])["severity"].min()
    cells = {key: VERDICTS[gravest] for key, gravest in drawn.items()}
    grid: list[list[Panel | None]] = [
        [None, Words("output", weight="bold")],
        [Words("source", weight="bold"), _Labels(outputs, upright=True)],
        [_Labels(sources), _Cells([[cells.get((s, o), "") for o in outputs] for s in sources])],
    ]
    counts = frame["verdict"].value_counts()
    legend: list[list[Panel]] = [
        [_Cells([[v]]), Words(f"{v} ({counts.get(v, 0):,} rows)")] for v in VERDICTS
    ]
    title = heading(ops[0] if len(ops) == 1 else f"{len(ops):,} ops")
    body = Grid([[Grid(grid, (0.3, 0.25)), Grid(legend, (0.3, 0.15))]], (1.5, 0))
    return sheet(column(title, body, Words("\n".join(notes), color=MUTED) if notes else None))


_OUTCOME_COLOURS = {
    "passes": "#7aa9d8",
    "gathers": "#f6b73c",
    "refuses": "#b9b9b9",
    "wrong": ALARM,
    "diverges": "#8e44ad",
}
_LONGEST_BAR = 7  # units
_MOST_CLASSES = 60


class _Bar:
    """As long as the class's share of the cases. A false negative is hatched."""

    size = (_LONGEST_BAR + 2.6, 0.8)

    def __init__(self, outcome: str, false_negative: bool, cases: int, most: int) -> None:
        self._colour, self._hatch = (
            _OUTCOME_COLOURS.get(outcome, "white"),
            "////" if false_negative else "",
        )
        self._cases, self._length = cases, max(0.15, _LONGEST_BAR * cases / most)

    def draw(self, axes: Axes, x: float, y: float) -> None:
        corner = (x, y - 0.1)
        axes.add_patch(
            Rectangle(corner, self._length, 0.8, fc=self._colour, ec=INK, lw=0, hatch=self._hatch)
        )
        write(axes, x + self._length + 0.25, y, f"{self._cases:,}")


def plot_classes(frame: pd.DataFrame) -> Picture:
    if frame.empty:
        raise ExploreError("The table has no rows to plot.")
    # Of too many, keep those that call for action, and then the largest.
    ranked = frame.assign(fine=frame["outcome"] == "passes")
    ranked["faulty"] = ranked["outcome"].isin(["wrong", "diverges"])
    order = ranked.sort_values(
        ["faulty", "false_negative", "fine", "cases"], ascending=[False, False, True, False]
    )
    shown = ranked.loc[sorted(order.index[:_MOST_CLASSES])]
    sections: list[Panel] = []
    for (op, mesh), rows in shown.groupby(["op", "mesh"], sort=False, observed=True):
        lines: list[list[Panel]] = [
            [Words(name, color=MUTED) for name in ("outcome", "cases", "when", "smallest")]
        ]
        for row in rows.itertuples():
            outcome = f"{row.outcome}\nneedlessly" if row.false_negative else row.outcome
            is_fault = row.outcome in ("wrong", "diverges")
            lines.append(
                [
                    Words(outcome, weight="bold", color=ALARM if is_fault else INK),
                    _Bar(row.outcome, row.false_negative, row.cases, rows["cases"].max()),
                    Words(textwrap.fill(row.when, 58)),
                    Words(row.example.replace(" = ", "\n= "), color=MUTED),
                ]
            )
        title = heading(f"{op} on a mesh of {mesh}")
        sections.append(column(title, Grid(lines, (0.7, 0.45)), gap=0.3))
    notes = []
    if shown["false_negative"].any():
        notes.append("Hatched: a false negative. Some output placement is right with no move.")
    if (frame["ran"] < frame["cases"]).any():
        notes.append(
            f"{frame['ran'].sum():,} of {frame['cases'].sum():,} cases were run. "
            "The others have the outcome of DTensor's claim, checked exactly."
        )
    if len(shown) < len(frame):
        notes.append(f"{len(frame) - len(shown):,} more classes are not drawn.")
    return sheet(column(*sections, Words("\n".join(notes), color=MUTED) if notes else None, gap=1))
