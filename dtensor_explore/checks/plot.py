"""`report.plot()`: the error along the forward and backward passes."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

from ..errors import ExploreError
from ..plots.canvas import ALARM, INK, MUTED, Picture, clipped
from .records import OK, UNCHECKED, WRONG, Blame, Compared, Record
from .training import (
    GRADIENT,
    INPUT,
    INPUT_GRADIENT,
    LOSS,
    OUTPUT,
    OUTPUT_GRADIENT,
    PARAMETER,
    PHASES,
    USED_GRADIENT,
)

_FLOOR, _CEILING = 1e-10, 30.0
_MOST_LABELS = 45
_MARKS = {WRONG: ("x", ALARM), UNCHECKED: ("o", "#b9b9b9"), OK: ("o", "#2f7fc1")}
_SUFFIXES = {
    INPUT: " (input)",
    OUTPUT_GRADIENT: " (output)",
    INPUT_GRADIENT: " (input)",
    LOSS: " loss",
    USED_GRADIENT: " (gradient)",
}


def _plotted_error(error: float) -> float:
    return _FLOOR if math.isnan(error) else min(max(error, _FLOOR), _CEILING)


def _draw(axes: Axes, phase: str, points: Sequence[Compared], blame: Blame | None) -> None:
    allowed = [
        math.nan if math.isnan(compared.allowed) else _plotted_error(compared.allowed)
        for compared in points
    ]
    axes.scatter(allowed, range(len(points)), marker="|", color=MUTED, s=60, label="allowed")
    for status, (marker, colour) in _MARKS.items():
        own = [n for n, compared in enumerate(points) if compared.status == status]
        if own:
            levels = [_plotted_error(points[n].error) for n in own]
            axes.scatter(levels, own, marker=marker, color=colour, s=22, label=status, zorder=3)
    keys = [compared.key for compared in points]
    marked = keys.index(blame.first.key) if blame and blame.first.key in keys else None
    stride = math.ceil(len(points) / _MOST_LABELS)
    ticks = range((marked or 0) % stride, len(points), stride)
    keys = [keys[n] for n in ticks]
    names = [(clipped(key.name, 40) or "(root)") + _SUFFIXES.get(key.kind, "") for key in keys]
    axes.set_yticks(list(ticks), names, fontsize=8, parse_math=False)
    if marked is not None and blame:
        axes.axhspan(marked - stride / 2, marked + stride / 2, color="#fbe3e1", zorder=0)
        label = f"first wrong: {clipped(blame.module, 30) or '(root)'}"
        axes.text(
            _FLOOR / 2,
            marked,
            label,
            color=ALARM,
            fontsize=8,
            weight="bold",
            va="center",
            parse_math=False,
        )
    axes.set(xscale="log", xlim=(_FLOOR / 3, _CEILING * 3), ylim=(len(points) - 0.3, -0.7))
    axes.set_title(phase, fontsize=10, color=INK)
    axes.set_xlabel(
        "largest difference / largest value (zero is at the left edge)",
        fontsize=7.5,
        color=MUTED,
    )
    axes.tick_params(axis="x", labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def plot_errors(record: Record, title: str) -> Picture:
    if not record.compared:
        raise ExploreError(
            f"There are no errors to plot, since nothing was compared: {record.reason}"
        )
    first = record.blame.first if record.blame else None
    step = (first or record.compared[-1]).step
    phases: dict[str, list[Compared]] = {}
    for compared in record.compared:
        is_first = first is not None and compared.key == first.key
        if compared.step == step and (
            is_first or compared.key.kind in (OUTPUT, LOSS, GRADIENT, PARAMETER)
        ):
            phases.setdefault(PHASES[compared.key.kind], []).append(compared)
    rows = min(_MOST_LABELS, max(map(len, phases.values())))
    size = (max(7, 5.2 * len(phases)), 1.7 + 0.19 * rows)
    figure = Picture(figsize=size, facecolor="white", layout="constrained")
    handles: dict[str, Any] = {}
    for axes, (phase, points) in zip(
        figure.subplots(1, len(phases), squeeze=False)[0], phases.items(), strict=True
    ):
        _draw(axes, phase, points, record.blame)
        drawn, labels = axes.get_legend_handles_labels()
        handles.update(zip(labels, drawn, strict=True))
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=4, frameon=False, fontsize=8
    )
    figure.suptitle(
        clipped(title.replace("`", ""), 120),
        fontsize=10.5,
        weight="bold",
        parse_math=False,
    )
    return figure
