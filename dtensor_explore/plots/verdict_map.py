"""`df.dx.plot()`: sources against outputs, coloured by verdict."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Rectangle

from ..engine.records import SYMBOLS, VERDICTS
from ..errors import ExploreError
from .canvas import (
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
    labels = frame["source"].astype(str).replace("", "(none)")
    if len(ops) > 1:
        labels = frame["op"].astype(str) + ": " + labels
    gravity = pd.Index(VERDICTS).get_indexer(frame["verdict"])
    rows = pd.DataFrame({"source": labels.to_numpy(), "gravity": gravity})
    rows["output"] = frame["output"].astype(str).replace("", "(none)").to_numpy()
    notes, shown = [], {}
    if rows.duplicated(["source", "output"]).any():
        notes.append("A cell shows the gravest verdict of its samples.")
    for side, most in (("source", _MOST_SOURCES), ("output", _MOST_OUTPUTS)):
        gravest = rows.groupby(side, sort=False)["gravity"].min()
        shown[side] = _most_telling(gravest, most)
        hidden = gravest.drop(shown[side])
        if len(hidden):
            dull = (hidden == VERDICTS.index("invalid")).sum()
            notes.append(
                f"{len(hidden):,} more {side}s are not drawn; {dull:,} of them have only invalid rules."
            )
    sources, outputs = shown["source"], shown["output"]
    drawn = rows[rows["source"].isin(sources)].groupby(["source", "output"])["gravity"].min()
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
