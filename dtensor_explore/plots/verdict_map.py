"""`df.dx.plot()`: sources against outputs, coloured by verdict."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Rectangle

from ..errors import ExploreError
from ..ops.records import SYMBOLS, VERDICTS
from .canvas import CHAR, INK, MUTED, Grid, Picture, Words, clipped, column, heading, sheet, write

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
                if verdict:
                    left = x + c * _WIDTH
                    boxes.append(
                        Rectangle((left, y + r), _WIDTH, 1, fc=_COLOURS[verdict], ec="white")
                    )
                    ink = "white" if verdict in ("incorrect", "correct") else INK
                    write(
                        axes,
                        left + _WIDTH / 2,
                        y + r + 0.52,
                        SYMBOLS[verdict],
                        ha="center",
                        va="center",
                        color=ink,
                    )
        axes.add_collection(PatchCollection(boxes, match_original=True))


class _Labels:
    def __init__(self, labels: list[str], align: str) -> None:
        """`align` is left or right for a column of labels, and upright for a row."""
        self._labels, self._align = [clipped(label, 70) for label in labels], align
        upright = align == "upright"
        length = CHAR * max(map(len, self._labels))
        self.size = (len(labels) * _WIDTH, length) if upright else (length, float(len(labels)))

    def draw(self, axes: Axes, x: float, y: float) -> None:
        width, height = self.size
        for n, label in enumerate(self._labels):
            if self._align == "upright":
                write(
                    axes,
                    x + (n + 0.5) * _WIDTH,
                    y + height,
                    label,
                    rotation=90,
                    ha="center",
                    va="bottom",
                )
            else:
                edge = x + width * (self._align == "right")
                write(axes, edge, y + n + 0.5, label, ha=self._align, va="center")


def _most_telling(gravest: "pd.Series[int]", most: int) -> list[str]:
    """All labels if they are few; else the gravest that are not all invalid, in table order."""
    if len(gravest) > _FEW and (gravest != VERDICTS.index("invalid")).any():
        gravest = gravest[gravest != VERDICTS.index("invalid")]
    kept = set(gravest.sort_values(kind="stable").index[:most])
    return [label for label in gravest.index if label in kept]


def plot_verdicts(frame: pd.DataFrame) -> Picture:
    if frame.empty:
        raise ExploreError("The table has no rows to plot.")
    ops = list(dict.fromkeys(frame["op"]))
    labels = frame["source"].replace("", "(none)")
    rows = pd.DataFrame(
        {
            "source": (frame["op"] + ": " + labels if len(ops) > 1 else labels).to_numpy(),
            "output": frame["output"].replace("", "(none)").to_numpy(),
            "gravity": pd.Index(VERDICTS).get_indexer(frame["verdict"]),
        }
    )
    gravest = {
        side: rows.groupby(side, sort=False)["gravity"].min() for side in ("source", "output")
    }
    sources = _most_telling(gravest["source"], _MOST_SOURCES)
    outputs = _most_telling(gravest["output"], _MOST_OUTPUTS)
    cells = (
        rows[rows["source"].isin(sources)].groupby(["source", "output"])["gravity"].min().to_dict()
    )
    verdicts = [
        [VERDICTS[cells[s, o]] if (s, o) in cells else "" for o in outputs] for s in sources
    ]
    grid = Grid(
        [
            [None, Words("output", weight="bold")],
            [Words("source", weight="bold"), _Labels(outputs, "upright")],
            [_Labels(sources, "right"), _Cells(verdicts)],
        ],
        (0.3, 0.25),
    )
    counts = frame["verdict"].value_counts()
    legend = Grid(
        [[_Cells([[v]]), _Labels([f"{v} ({counts.get(v, 0):,} rows)"], "left")] for v in VERDICTS],
        (0.3, 0.15),
    )
    notes = (
        ["A cell shows the gravest verdict of its samples."]
        if rows.duplicated(["source", "output"]).any()
        else []
    )
    for side, shown in (("source", sources), ("output", outputs)):
        hidden = gravest[side].drop(shown)
        if len(hidden):
            dull = (hidden == VERDICTS.index("invalid")).sum()
            notes.append(
                f"{len(hidden):,} more {side}s are not drawn; {dull:,} of them have only invalid rules."
            )
    title = heading(clipped(ops[0], 60) if len(ops) == 1 else f"{len(ops):,} ops")
    return sheet(
        column(
            title,
            Grid([[grid, legend]], (1.5, 0)),
            Words("\n".join(notes), color=MUTED) if notes else None,
        )
    )
