"""What every figure is drawn with: a sheet to lay panels out on, and a tensor as a grid of cells."""

import functools
import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path

from ..placements.notation import Layout, Mesh, R
from ..placements.pieces import Array, coordinates, local_shapes, split
from ..text import show_number

INK, MUTED, ALARM = "#1b1b1b", "#5f6368", "#c5221f"
UNIT = 0.25  # inches: the height of a cell, in which sheets are measured
CHAR = 0.3  # units: the width of a character at the usual size
LINE = 0.72  # units: the height of a line of text
WIDEST = 40  # units: a wider picture would be shrunk to fit a notebook, and its digits with it


class Picture(Figure):
    """Not known to pyplot, so a notebook shows it once: as the cell's value."""

    locals: list[torch.Tensor]  # of `place`: the tensor that each rank holds

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110, facecolor="white")
        return buffer.getvalue()


def clipped(text: str, most: int) -> str:
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= most else text[: most - 1] + "…"


def wrapped(text: str, width: int, most_lines: int) -> str:
    return "\n".join(textwrap.wrap(clipped(text, width * most_lines), width))


def write(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    """Text as it is: a dollar sign does not start mathematics."""
    style = {"fontsize": 9, "color": INK, "va": "top", "family": "DejaVu Sans", **style}
    axes.text(x, y, text, parse_math=False, usetex=False, **style)


class Panel(Protocol):
    """A part of a picture that knows its width and height, and can draw itself at a corner."""

    @property
    def size(self) -> tuple[float, float]: ...

    def draw(self, axes: Axes, x: float, y: float) -> None: ...


@functools.lru_cache(maxsize=4096)
def _width(line: str, weight: str) -> float:
    """In units, for each point of the font's size."""
    font = FontProperties(family="DejaVu Sans", weight=weight, size=72)
    points = text_to_path.get_text_width_height_descent(line, font, ismath=False)[0]
    return 1.08 * points / 72 / (72 * UNIT)  # hinting widens small text


class TextPanel:
    """A panel of text. `style` holds matplotlib's text properties."""

    def __init__(self, text: str, **style: Any) -> None:
        self._text, self._style = text, style
        lines = text.split("\n")
        points, weight = style.get("fontsize", 9), style.get("weight", "normal")
        self.size = (
            max(_width(line, weight) for line in lines) * points,
            len(lines) * LINE * points / 9,
        )

    def draw(self, axes: Axes, x: float, y: float) -> None:
        write(axes, x, y, self._text, **self._style)


class Grid:
    """Panels in rows, with columns that line up."""

    def __init__(
        self, rows: Sequence[Sequence[Panel | None]], gap: tuple[float, float] = (1, 0.7)
    ) -> None:
        self._rows, self._gap = rows, gap
        sizes = [[panel.size if panel else (0, 0) for panel in row] for row in rows]
        columns = range(max(map(len, rows)))
        self._widths = [max(row[c][0] for row in sizes if c < len(row)) + gap[0] for c in columns]
        self._heights = [max(h for _, h in row) + gap[1] for row in sizes]
        self.size = (sum(self._widths) - gap[0], sum(self._heights) - gap[1])

    def draw(self, axes: Axes, x: float, y: float) -> None:
        for r, row in enumerate(self._rows):
            for c, panel in enumerate(row):
                if panel:
                    panel.draw(axes, x + sum(self._widths[:c]), y + sum(self._heights[:r]))


def column(*panels: Panel | None, gap: float = 0.7) -> Grid:
    return Grid([[panel] for panel in panels if panel], (0, gap))


def heading(title: str, detail: str = "") -> Grid:
    below = TextPanel(wrapped(detail, 90, 3), color=MUTED) if detail else None
    return column(TextPanel(wrapped(title, 80, 3), fontsize=11, weight="bold"), below, gap=0.15)


def picture_of(content: Panel) -> Picture:
    """A figure just large enough for the panel."""
    width, height = (extent + 1.4 for extent in content.size)
    figure = Picture(figsize=(width * UNIT, height * UNIT), facecolor="white")
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    axes.set_autoscale_on(False)
    content.draw(axes, 0.7, 0.7)
    return figure


# A hue always stands for a shard, and grey for a negative value.
_TINTS = ("#cfe3f7", "#fde0c2", "#d3ecd0", "#e6d8f2", "#f9d4d9", "#f3eebc", "#cdeeed", "#e8cfae")
_NEGATIVE = "#e2e2e2"
_MOST_ROWS, _MOST_COLUMNS, _FEWEST_COLUMNS, _MOST_SLICES = 8, 16, 3, 3
Index = tuple[int, ...]


class TensorStyle(NamedTuple):
    """How a tensor is drawn. The arrays have its shape."""

    widest: float = WIDEST  # in units; columns are left out to keep within it
    shards: Array | None = None  # the number of each element's shard, which gives its colour
    boxed: Array | None = None  # the elements that are wrong
    unlike: Array | None = None  # what those differ from; they get the digits that show it
    focus: Index | None = None  # an element that must not be left out


def shard_numbers(shape: Sequence[int], layout: Layout, mesh: Mesh) -> tuple[Any, list[Any]]:
    """Each element's shard, in the whole tensor and in each rank's piece. None if there is none."""
    if not any(p.is_shard for p in layout) or not local_shapes(tuple(shape), layout, mesh):
        return None, [None] * math.prod(mesh)
    sharding = tuple(p if p.is_shard else R for p in layout)
    keys = [
        tuple(i for i, p in zip(at, layout, strict=True) if p.is_shard) for at in coordinates(mesh)
    ]
    numbers = np.zeros(math.prod(shape), dtype=int)
    indices = split(np.arange(numbers.size).reshape(shape), sharding, mesh)
    for key, held in zip(keys, indices, strict=True):
        numbers[held] = sorted(set(keys)).index(key)
    return numbers.reshape(shape), [numbers[held] for held in indices]


def _window(size: int, most: int, focus: int) -> list[int | None]:
    """At most so many positions, with None where some are left out. It includes `focus`."""
    if size <= most:
        return list(range(size))
    if focus < most - 2 or focus == size - 1:
        return [*range(most - 2), None, size - 1]
    return [*range(most - 3), None, focus, None]


class TensorPanel:
    """A title over the tensor's values, as a matrix or as a few of its matrices."""

    def __init__(self, title: str, array: Array, look: TensorStyle, detail: str = "") -> None:
        self._array, self._look = array, look
        shape = (1,) * (2 - array.ndim) + array.shape
        focus = look.focus or ()
        if len(focus) != array.ndim or np.any(np.greater_equal(focus, array.shape)):
            focus = (0,) * array.ndim
        *outer, row, col = (0,) * (2 - array.ndim) + focus
        self._outer_shape = shape[:-2]
        self._slices: list[int | None] = []
        if array.size:
            first = int(np.ravel_multi_index(outer, self._outer_shape)) if outer else 0
            self._slices = _window(math.prod(self._outer_shape), _MOST_SLICES + 1, first)
        self._rows = _window(shape[-2], _MOST_ROWS if len(self._slices) == 1 else 5, row)
        for most in range(min(_MOST_COLUMNS, max(shape[-1], _FEWEST_COLUMNS)), 2, -1):
            self._columns = _window(shape[-1], most, col)
            self._texts = {at: self._text(at) for at, _, _ in self._cells() if at is not None}
            self._width = max(1.5, 0.45 + CHAR * max(map(len, self._texts.values()), default=0))
            if self._width * len(self._columns) <= look.widest:
                break
        facts = detail or f"shape {list(array.shape)}"
        if len(self._texts) < array.size:
            facts += f"\n{len(self._texts)} of {array.size:,} values"
        self._head = column(
            TextPanel(title, weight="bold"), TextPanel(facts, color=MUTED, fontsize=8), gap=0
        )
        width = len(self._columns) * self._width if array.size else 0
        height = sum(map(self._height, self._slices)) or 1
        self.size = (max(self._head.size[0], width, 2.5), self._head.size[1] + 0.1 + height)

    def _is_boxed(self, at: Index) -> bool:
        return self._look.boxed is not None and bool(self._look.boxed[at])

    def _text(self, at: Index) -> str:
        value, unlike = self._array[at], self._look.unlike
        digits = 9 if len(show_number(value, 9)) <= 6 else 3
        if unlike is not None and self._is_boxed(at):
            while digits < 17 and show_number(value, digits) == show_number(unlike[at], digits):
                digits += 1
        return show_number(value, digits)

    def _height(self, matrix: int | None) -> float:
        if matrix is None:
            return LINE
        return len(self._rows) + (LINE + 0.1 if self._outer_shape else 0)

    def _matrices(self) -> Iterator[tuple[Index | None, float]]:
        """The outer index of each matrix that is shown, and how far down it starts."""
        top = 0.0
        for matrix in self._slices:
            if matrix is None:
                yield None, top
            else:
                yield tuple(map(int, np.unravel_index(matrix, self._outer_shape))), top
            top += self._height(matrix)

    def _cells(self) -> Iterator[tuple[Index | None, int, float]]:
        """Each cell's index, or None for a gap; its column; and how far down it is."""
        for outer, top in self._matrices():
            if outer is None:
                continue
            for r, row in enumerate(self._rows):
                down = top + r + (LINE if outer else 0)
                for c, col in enumerate(self._columns):
                    if row is None or col is None:
                        yield None, c, down
                    else:
                        index = (*outer, row, col)
                        yield index[len(index) - self._array.ndim :], c, down

    def _fill(self, at: Index) -> str:
        shards = self._look.shards
        if shards is not None and shards.shape == self._array.shape:
            return str(_TINTS[shards[at] % len(_TINTS)])
        return _NEGATIVE if self._array[at].real < 0 else "white"

    def draw(self, axes: Axes, x: float, y: float) -> None:
        self._head.draw(axes, x, y)
        y += self._head.size[1] + 0.1
        centred: dict[str, Any] = {"ha": "center", "va": "center"}
        if not self._array.size:
            axes.add_patch(Rectangle((x, y), 2.5, 1, fill=False, linestyle="--", edgecolor=MUTED))
            write(axes, x + 1.25, y + 0.5, "empty", color=MUTED, **centred)
            return
        for outer, top in self._matrices():
            if outer != ():
                label = f"[{', '.join(map(str, outer))}, :, :]" if outer else "⋮ more slices"
                write(axes, x, y + top + 0.1, label, color=MUTED, fontsize=8)
        cells, boxes = [], []
        for at, c, down in self._cells():
            left, top = x + c * self._width, y + down
            middle = (left + self._width / 2, top + 0.53)
            if at is None:
                dots = "⋯" if self._columns[c] is None else "⋮"
                write(axes, *middle, dots, color=MUTED, **centred)
                continue
            cells.append(
                Rectangle((left, top), self._width, 1, fc=self._fill(at), ec="#b5b5b5", lw=0.5)
            )
            if self._is_boxed(at):
                inset = (left + 0.06, top + 0.06)
                boxes.append(
                    Rectangle(inset, self._width - 0.12, 0.88, fc="none", ec=ALARM, lw=1.6)
                )
            style = "normal" if np.isfinite(self._array[at]) else "italic"
            write(axes, *middle, self._texts[at], fontsize=8.5, style=style, **centred)
        axes.add_collection(PatchCollection(cells + boxes, match_original=True))
