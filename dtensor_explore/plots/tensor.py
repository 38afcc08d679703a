"""One tensor as a grid of cells with their values."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Rectangle

from ..placements.pieces import Array
from ..text import number
from .canvas import ALARM, CHAR, LINE, MUTED, Words, column, write

_MOST_ROWS, _MOST_COLUMNS, _MOST_SLICES = 8, 8, 4
Index = tuple[int, ...]


def _window(size: int, most: int, focus: int) -> list[int | None]:
    """The positions to show, with None where some are left out. It includes `focus`."""
    if size <= most:
        return list(range(size))
    kept = sorted({*range(most - 3), focus, size - 1})
    shown: list[int | None] = []
    for before, position in zip([-1, *kept], kept, strict=False):
        shown += [position] if position == before + 1 else [None, position]
    return shown


def by_value(array: Array, peers: Sequence[Array] = ()) -> Callable[[Index], Any]:
    """Pale colours centred on zero: blue below, orange above. Peers share one scale."""
    real, *others = (np.asarray(each.real, dtype=float) for each in (array, *peers))
    limit = max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in (real, *others)) or 1.0
    return lambda at: (
        colormaps["Oranges" if real[at] > 0 else "Blues"](0.4 * min(1, abs(real[at]) / limit))
        if real[at]
        else "white"
    )


class TensorPanel:
    def __init__(
        self,
        title: str,
        array: Array,
        detail: str = "",
        colour: Callable[[Index], Any] | None = None,
        marked: Array | None = None,
        focus: Index | None = None,
        peers: Sequence[Array] = (),
    ) -> None:
        self._array, self._marked = array, marked
        self._colour = colour or by_value(array, peers)
        shape = (1,) * (2 - array.ndim) + array.shape
        if (
            focus is None
            or len(focus) != array.ndim
            or np.any(np.greater_equal(focus, array.shape))
        ):
            focus = (0,) * array.ndim
        *lead, row, col = (0,) * (2 - array.ndim) + focus
        self._lead = shape[:-2]
        slices = math.prod(self._lead)
        first = int(np.ravel_multi_index(lead, self._lead)) if lead and array.size else 0
        self._slices = _window(slices, _MOST_SLICES, first) if array.size else []
        self._rows = _window(shape[-2], _MOST_ROWS if slices == 1 else 5, row)
        self._columns = _window(shape[-1], _MOST_COLUMNS * (2 if array.ndim == 1 else 1), col)
        self._texts = {at: self._text(array[at]) for at, _, _ in self._cells()}
        self._width = max(1.5, 0.5 + CHAR * 0.95 * max(map(len, self._texts.values()), default=0))
        cut = len(self._texts) < array.size
        note = f"showing {len(self._texts)} of {array.size:,} values" if cut else ""
        facts = "\n".join(filter(None, [detail or f"shape {list(array.shape)}", note]))
        self._head = column(
            Words(title, weight="bold"), Words(facts, color=MUTED, fontsize=8), gap=0
        )
        body = sum(LINE if s is None else self._slice_height for s in self._slices) or 1
        self.size = (
            max(self._head.size[0], len(self._columns) * self._width * bool(array.size), 2.5),
            self._head.size[1] + 0.1 + body,
        )

    @staticmethod
    def _text(value: Any) -> str:
        exact = number(value, 9)
        return exact if len(exact) <= 7 else number(value, 3)

    @property
    def _slice_height(self) -> float:
        return len(self._rows) + (LINE + 0.1 if self._lead else 0)

    def _cells(self) -> list[tuple[Index, int, float]]:
        """Each shown element's index, its column, and its height below the heading."""
        cells, top = [], 0.0
        for each in self._slices:
            if each is not None:
                lead = tuple(map(int, np.unravel_index(each, self._lead))) if self._lead else ()
                offset = top + (LINE if self._lead else 0)
                cells += [
                    ((*lead, row, col)[2 + len(lead) - self._array.ndim :], c, offset + r)
                    for r, row in enumerate(self._rows)
                    for c, col in enumerate(self._columns)
                    if row is not None and col is not None
                ]
            top += LINE if each is None else self._slice_height
        return cells

    def _draw_gaps(self, axes: Axes, x: float, y: float) -> None:
        centred = {"ha": "center", "va": "center", "color": MUTED}
        for each in self._slices:
            if each is None:
                write(axes, x, y, "⋮ more slices", color=MUTED, fontsize=8)
                y += LINE
                continue
            top = y
            if self._lead:
                index = ", ".join(map(str, np.unravel_index(each, self._lead)))
                write(axes, x, y + 0.1, f"[{index}, :, :]", color=MUTED, fontsize=7.5)
                top += LINE
            for r, row in enumerate(self._rows):
                for c, col in enumerate(self._columns):
                    if row is None or col is None:
                        dots = "⋯" if row is not None else "⋮" if col is not None else "⋱"
                        write(axes, x + (c + 0.5) * self._width, top + r + 0.5, dots, **centred)
            y += self._slice_height

    def draw(self, axes: Axes, x: float, y: float) -> None:
        self._head.draw(axes, x, y)
        y += self._head.size[1] + 0.1
        if not self._array.size:
            axes.add_patch(Rectangle((x, y), 2.5, 1, fill=False, linestyle="--", edgecolor=MUTED))
            write(axes, x + 1.25, y + 0.5, "empty", ha="center", va="center", color=MUTED)
            return
        boxes, outlines = [], []
        for at, c, down in self._cells():
            corner = (x + c * self._width, y + down)
            finite = np.isfinite(self._array[at])
            fill = self._colour(at) if finite else "#d5d5d5"
            boxes.append(
                Rectangle(corner, self._width, 1, facecolor=fill, edgecolor="#b5b5b5", lw=0.5)
            )
            marked = self._marked is not None and self._marked[at]
            if marked:
                inset = (corner[0] + 0.06, corner[1] + 0.06)
                outlines.append(
                    Rectangle(
                        inset, self._width - 0.12, 0.88, facecolor="none", edgecolor=ALARM, lw=1.6
                    )
                )
            style: dict[str, Any] = {
                "weight": "bold" if marked else "normal",
                "style": "normal" if finite else "italic",
            }
            middle = (corner[0] + self._width / 2, corner[1] + 0.53)
            write(axes, *middle, self._texts[at], ha="center", va="center", fontsize=7.5, **style)
        axes.add_collection(PatchCollection(boxes + outlines, match_original=True))
        self._draw_gaps(axes, x, y)
