"""Figures that show themselves once, and a sheet to lay panels out on."""

import functools
import io
import textwrap
from collections.abc import Sequence
from typing import Any, Protocol

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

INK, MUTED, ALARM = "#1b1b1b", "#5f6368", "#c5221f"
UNIT = 0.25  # inches: the height of a cell, in which sheets are measured
CHAR = 0.3  # units: the width of a character at the usual size
LINE = 0.72  # units: the height of a line of text
WIDEST = 40  # units: a wider picture would be shrunk to fit a notebook, and its digits with it


class Picture(Figure):
    """Not known to pyplot, so a notebook shows it once: as the cell's value."""

    locals: list[Any]  # of `place`: the tensor that each rank holds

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


class Words:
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
    below = Words(wrapped(detail, 90, 3), color=MUTED) if detail else None
    return column(Words(wrapped(title, 80, 3), fontsize=11, weight="bold"), below, gap=0.15)


def sheet(content: Panel) -> Picture:
    """A figure just large enough for the panel."""
    width, height = (extent + 1.4 for extent in content.size)
    figure = Picture(figsize=(width * UNIT, height * UNIT), facecolor="white")
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    axes.set_autoscale_on(False)
    content.draw(axes, 0.7, 0.7)
    return figure
