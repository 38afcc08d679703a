"""Pictures of a whole table: `df.dx.plot()` maps its verdicts or its classes of views, and
`df.dx.plot_denoising()` shows how the trials weed out partial rules that only look true.
"""

import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Rectangle

from ..engine.case_replay import naive_and_refuting
from ..engine.records import SYMBOLS, VERDICTS, CaseData
from ..errors import ExploreError
from ..placements.notation import R
from ..truth.judge import trials_for
from ..truth.trials import NAIVE
from .canvas import (
    ALARM,
    CHAR,
    INK,
    MUTED,
    WIDEST,
    Grid,
    Panel,
    Picture,
    TextPanel,
    clipped,
    column,
    heading,
    picture_of,
    write,
)
from .case import call_panel, legend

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
        [None, TextPanel("output", weight="bold")],
        [TextPanel("source", weight="bold"), _Labels(outputs, upright=True)],
        [_Labels(sources), _Cells([[cells.get((s, o), "") for o in outputs] for s in sources])],
    ]
    counts = frame["verdict"].value_counts()
    legend: list[list[Panel]] = [
        [_Cells([[v]]), TextPanel(f"{v} ({counts.get(v, 0):,} rows)")] for v in VERDICTS
    ]
    title = heading(ops[0] if len(ops) == 1 else f"{len(ops):,} ops")
    body = Grid([[Grid(grid, (0.3, 0.25)), Grid(legend, (0.3, 0.15))]], (1.5, 0))
    return picture_of(
        column(title, body, TextPanel("\n".join(notes), color=MUTED) if notes else None)
    )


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
        self._colour = _OUTCOME_COLOURS.get(outcome, "white")
        self._hatch = "////" if false_negative else ""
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
            [TextPanel(name, color=MUTED) for name in ("outcome", "cases", "when", "smallest")]
        ]
        for row in rows.itertuples():
            outcome = f"{row.outcome}\nneedlessly" if row.false_negative else row.outcome
            is_fault = row.outcome in ("wrong", "diverges")
            lines.append(
                [
                    TextPanel(outcome, weight="bold", color=ALARM if is_fault else INK),
                    _Bar(row.outcome, row.false_negative, row.cases, rows["cases"].max()),
                    TextPanel(textwrap.fill(row.when, 58)),
                    TextPanel(row.example.replace(" = ", "\n= "), color=MUTED),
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
    return picture_of(
        column(*sections, TextPanel("\n".join(notes), color=MUTED) if notes else None, gap=1)
    )


_BAR = 11  # units: the longest bar
_MOST_NAMED = 6


class _TrialBar:
    """The rules that are left after a trial, and hatched beside them those that it removed."""

    def __init__(self, left: int, removed: int, longest: int) -> None:
        self._left = left
        self._removed = removed
        self._scale = _BAR / max(longest, 1)
        self.size = (_BAR + 0.3 + CHAR * len(f"{longest:,}"), 0.7)

    def draw(self, axes: Axes, x: float, y: float) -> None:
        kept, gone = self._left * self._scale, self._removed * self._scale
        axes.add_patch(Rectangle((x, y - 0.1), kept, 0.7, facecolor="#7aa9d8", lw=0))
        hatched = Rectangle(
            (x + kept, y - 0.1), gone, 0.7, fc="#fbe3e1", ec=ALARM, hatch="///", lw=0
        )
        axes.add_patch(hatched)
        write(axes, x + kept + gone + 0.25, y, f"{self._left:,}", weight="bold")


def _is_partial_rule(case: CaseData) -> bool:
    source = [p for layout in case.source_result.source for p in layout]
    placed = source + [p for layout in case.row.output for p in layout]
    return case.row.valid is not None and set(source) != {R} and any(p.is_partial for p in placed)


def _trials_panel(cases: Sequence[CaseData], total: int) -> Panel:
    """A bar for each trial that removes some of these rules, which all pass the naive one."""
    many_ops = len({case.sample_info.sample.name for case in cases}) > 1
    removed: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        rule = f"{case.sample_info.sample.name}: {case.rule}" if many_ops else case.rule
        removed[case.row.refuted_by].append(rule)
    samples = dict.fromkeys(case.sample_info.sample for case in cases)
    trials = [trial.name for sample in samples for trial in trials_for(sample)]
    names = [name for name in dict.fromkeys([*trials, *removed]) if name not in ("", NAIVE.name)]
    left = most = len(cases)
    note = TextPanel(f"look valid, of {total:,} partial rules tried", color=MUTED)
    rows: list[list[Panel]] = [[TextPanel(f"{NAIVE.name} (naive)"), _TrialBar(left, 0, most), note]]
    for removes_some, group in itertools.groupby(names, lambda name: name in removed):
        run = list(group)
        if not removes_some:
            label = run[0] if len(run) == 1 else f"{len(run)} more trials"
            rows.append(
                [TextPanel(label), _TrialBar(left, 0, most), TextPanel("none removed", color=MUTED)]
            )
            continue
        for name in run:
            rules = list(dict.fromkeys(removed[name]))
            left -= len(removed[name])
            lines = [f"✗ {clipped(rule, 56)}" for rule in rules[:_MOST_NAMED]]
            if len(rules) > _MOST_NAMED:
                lines.append(f"   and {len(rules) - _MOST_NAMED:,} more")
            bar = _TrialBar(left, len(removed[name]), most)
            rows.append([TextPanel(name), bar, TextPanel("\n".join(lines), color=ALARM)])
    proved = sum(case.row.proved for case in cases)
    note = TextPanel(
        f"{left - proved:,} more are only unrefuted" if left > proved else "", color=MUTED
    )
    if left:
        rows.append([TextPanel("proved", weight="bold"), _TrialBar(proved, 0, most), note])
    return Grid(rows, (0.7, 0.35))


def _teaching_order(case: CaseData) -> tuple[bool, bool, bool, float]:
    """Lowest for the rule that teaches best: a sum that seems to pass through, on a small tensor."""
    size = max(tensor.numel() for tensor in case.sample_info.sample.tensors)
    layout = case.row.output[0]
    passes_through = layout in case.source_result.source and any(p.is_partial for p in layout)
    return (
        case.row.verdict != "incorrect",
        not passes_through,
        "sum" not in case.rule,
        abs(math.log(size / 6)),
    )


def _naive_beside_refuting_panel(case: CaseData) -> Panel:
    """One false rule on the split that lets it pass, and on the one that exposes it."""
    flows = naive_and_refuting(case)
    titles = ("An equal split lets it pass", f'"{case.row.refuted_by}" exposes it')
    sides = [
        column(TextPanel(title, weight="bold", fontsize=10), call_panel(flow))
        for title, flow in zip(titles, flows, strict=True)
    ]
    side_by_side = Grid([sides], (2.5, 0))
    return column(
        heading(f"{case.sample_info.sample.name}: {case.rule}"),
        side_by_side if side_by_side.size[0] <= WIDEST + 4 else column(*sides, gap=1.2),
        TextPanel(legend(flows[1]), color=MUTED, fontsize=8),
    )


def plot_denoising(
    cases: Sequence[CaseData], rule: str | None, asked: Sequence[CaseData]
) -> Picture:
    """`asked` are the cases of `rule`."""
    tried = list(filter(_is_partial_rule, cases))
    if not tried:
        raise ExploreError("The table has no tested rule with a partial placement to plot.")
    plausible = [case for case in tried if case.row.refuted_by != NAIVE.name]
    exposed = [case for case in plausible if case.row.refuted_by]
    if rule is not None:
        exposed = [case for case in asked if case.row.refuted_by not in ("", NAIVE.name)]
        if not exposed:
            fates = {True: "holds", False: "fails even on an equal split", None: "was not tested"}
            why = (
                " or ".join(sorted({fates[case.row.valid] for case in asked}))
                or "is not in the table"
            )
            raise ExploreError(
                f"The rule {rule!r} {why}. Leave rule out to see one that is exposed."
            )
    names = list(dict.fromkeys(case.sample_info.sample.name for case in tried))
    survivors = sum(not case.row.refuted_by for case in plausible)
    title = heading(
        f"Denoising {clipped(names[0], 40) if len(names) == 1 else f'{len(names)} ops'}",
        f"{len(plausible):,} partial rules look valid under an equal split; {survivors:,} survive "
        "every trial and the solver. A rule counts once for each sample.",
    )
    example = _naive_beside_refuting_panel(min(exposed, key=_teaching_order)) if exposed else None
    return picture_of(column(column(title, _trials_panel(plausible, len(tried))), example, gap=1.4))
