"""`df.dx.plot_denoising()`: how the trials weed out partial rules that only look true."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from ..engine.exhibits import naive_and_refuting
from ..engine.records import CaseData
from ..errors import ExploreError
from ..placements.notation import R
from ..truth.judge import trials_for
from ..truth.trials import NAIVE
from .canvas import (
    ALARM,
    CHAR,
    MUTED,
    WIDEST,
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
from .case import flow_panel, legend

_BAR = 11  # units: the longest bar
_MOST_NAMED = 6


class _Bar:
    """The rules that are left after a trial, and hatched beside them those that it removed."""

    def __init__(self, left: int, removed: int, longest: int) -> None:
        self._left, self._removed, self._scale = left, removed, _BAR / max(longest, 1)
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


def _funnel(cases: Sequence[CaseData], total: int) -> Panel:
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
    note = Words(f"look valid, of {total:,} partial rules tried", color=MUTED)
    rows: list[list[Panel]] = [[Words(f"{NAIVE.name} (naive)"), _Bar(left, 0, most), note]]
    for removes_some, group in itertools.groupby(names, lambda name: name in removed):
        run = list(group)
        if not removes_some:
            label = run[0] if len(run) == 1 else f"{len(run)} more trials"
            rows.append([Words(label), _Bar(left, 0, most), Words("none removed", color=MUTED)])
            continue
        for name in run:
            rules = list(dict.fromkeys(removed[name]))
            left -= len(removed[name])
            lines = [f"✗ {clipped(rule, 56)}" for rule in rules[:_MOST_NAMED]]
            if len(rules) > _MOST_NAMED:
                lines.append(f"   and {len(rules) - _MOST_NAMED:,} more")
            bar = _Bar(left, len(removed[name]), most)
            rows.append([Words(name), bar, Words("\n".join(lines), color=ALARM)])
    proved = sum(case.row.proved for case in cases)
    note = Words(f"{left - proved:,} more are only unrefuted" if left > proved else "", color=MUTED)
    if left:
        rows.append([Words("proved", weight="bold"), _Bar(proved, 0, most), note])
    return Grid(rows, (0.7, 0.35))


def _appeal(case: CaseData) -> tuple[bool, bool, bool, float]:
    """Lowest for the rule that teaches best: a sum that seems to pass through, on a small tensor."""
    size = max(tensor.numel() for tensor in case.sample_info.sample.tensors)
    output = case.row.output[0]
    passes_through = output in case.source_result.source and any(p.is_partial for p in output)
    return (
        case.row.verdict != "incorrect",
        not passes_through,
        "sum" not in case.rule,
        abs(math.log(size / 6)),
    )


def _comparison(case: CaseData) -> Panel:
    """One false rule on the split that lets it pass, and on the one that exposes it."""
    flows = naive_and_refuting(case)
    titles = ("An equal split lets it pass", f'"{case.row.refuted_by}" exposes it')
    sides = [
        column(Words(title, weight="bold", fontsize=10), flow_panel(flow))
        for title, flow in zip(titles, flows, strict=True)
    ]
    side_by_side = Grid([sides], (2.5, 0))
    return column(
        heading(f"{case.sample_info.sample.name}: {case.rule}"),
        side_by_side if side_by_side.size[0] <= WIDEST + 4 else column(*sides, gap=1.2),
        Words(legend(flows[1]), color=MUTED, fontsize=8),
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
            why = " or ".join(sorted({fates[c.row.valid] for c in asked})) or "is not in the table"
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
    example = _comparison(min(exposed, key=_appeal)) if exposed else None
    return sheet(column(column(title, _funnel(plausible, len(tried))), example, gap=1.4))
