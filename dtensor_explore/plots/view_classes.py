"""`classes.dx.plot()`: a bar for each class of a view op's cases, coloured by outcome."""

import textwrap

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from ..errors import ExploreError
from .canvas import ALARM, INK, MUTED, Grid, Panel, Picture, Words, column, heading, sheet, write

_COLOURS = {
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
        self._colour, self._hatch = _COLOURS.get(outcome, "white"), "////" if false_negative else ""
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
