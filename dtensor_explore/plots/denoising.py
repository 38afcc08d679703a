"""`df.dx.plot_denoising()`: how the trials weed out partial rules that only look true."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from ..errors import ExploreError
from ..ops.evidence import evidence_for
from ..ops.records import CaseData
from ..ops.truth.judge import trials_for
from ..ops.truth.trials import NAIVE
from ..placements.notation import R
from .canvas import (
    ALARM,
    CHAR,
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
from .case import flow

_BAR = 11  # units: the longest bar
_MOST_NAMED = 6


class _Bar:
    def __init__(self, left: int, removed: int, longest: int) -> None:
        self._left, self._removed, self._scale = left, removed, _BAR / max(longest, 1)
        self.size = (_BAR + 0.3 + CHAR * len(f"{longest:,}"), 0.7)

    def draw(self, axes: Axes, x: float, y: float) -> None:
        kept, gone = self._left * self._scale, self._removed * self._scale
        axes.add_patch(Rectangle((x, y - 0.1), kept, 0.7, facecolor="#7aa9d8", lw=0))
        axes.add_patch(
            Rectangle(
                (x + kept, y - 0.1),
                gone,
                0.7,
                facecolor="#fbe3e1",
                edgecolor=ALARM,
                hatch="///",
                lw=0,
            )
        )
        write(axes, x + kept + gone + 0.25, y, f"{self._left:,}", weight="bold")


def _is_partial_rule(case: CaseData) -> bool:
    source = [p for layout in case.finding.source for p in layout]
    placed = source + [p for layout in case.row.output for p in layout]
    return case.row.valid is not None and set(source) != {R} and any(p.is_partial for p in placed)


def _funnel(cases: Sequence[CaseData], total: int) -> Panel:
    many_ops = len({case.study.sample.name for case in cases}) > 1
    removed: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        removed[case.row.refuted_by].append(
            f"{case.study.sample.name}: {case.rule}" if many_ops else case.rule
        )
    samples = dict.fromkeys(case.study.sample for case in cases)
    names = [trial.name for trial in max(map(trials_for, samples), key=len, default=[NAIVE])]
    left = len(cases)
    note = f"look valid, of {total:,} partial rules tried"
    rows: list[list[Panel]] = [
        [Words(f"{NAIVE.name} (naive)"), _Bar(left, 0, left), Words(note, color=MUTED)]
    ]
    for removes, group in itertools.groupby(names[1:], lambda name: name in removed):
        run = list(group)
        if not removes:
            label = run[0] if len(run) == 1 else f"{len(run)} more trials"
            rows.append(
                [Words(label), _Bar(left, 0, len(cases)), Words("none removed", color=MUTED)]
            )
        for name in run if removes else ():
            rules = list(dict.fromkeys(removed[name]))
            left -= len(removed[name])
            lines = [f"✗ {clipped(rule, 60)}" for rule in rules[:_MOST_NAMED]]
            lines += [f"   and {len(rules) - _MOST_NAMED:,} more"] if rules[_MOST_NAMED:] else []
            bar = _Bar(left, len(removed[name]), len(cases))
            rows.append([Words(name), bar, Words("\n".join(lines), color=ALARM)])
    return Grid(rows, (0.7, 0.35))


def _appeal(case: CaseData) -> tuple[bool, bool, bool, float]:
    """Lowest for the rule that teaches best: a sum that seems to pass through, on a small tensor."""
    size = max(tensor.numel() for tensor in case.study.sample.tensors)
    through = case.row.output[0] in case.finding.source
    return (
        case.row.verdict != "incorrect",
        not through,
        "sum" not in case.rule,
        abs(math.log(size / 6)),
    )


def _comparison(case: CaseData) -> Panel:
    with evidence_for(case) as evidence:
        sides = [
            column(Words(title, weight="bold", fontsize=10), flow(evidence, evidence.trial(trial)))
            for title, trial in (
                ("An equal split lets it pass", NAIVE.name),
                (f'"{case.row.refuted_by}" exposes it', case.row.refuted_by),
            )
        ]
    too_wide = sum(side.size[0] for side in sides) > 72
    both = column(*sides, gap=1.2) if too_wide else Grid([sides], (2.5, 0))
    return column(heading(f"{clipped(case.study.sample.name, 40)}: {case.rule}"), both)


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
    names = list(dict.fromkeys(case.study.sample.name for case in tried))
    survivors = sum(not case.row.refuted_by for case in plausible)
    title = heading(
        f"Denoising {clipped(names[0], 40) if len(names) == 1 else f'{len(names)} ops'}",
        f"{len(plausible):,} partial rules look valid under an equal split; {survivors:,} survive "
        "every trial. A rule counts once for each sample.",
    )
    example = _comparison(min(exposed, key=_appeal)) if exposed else None
    return sheet(column(column(title, _funnel(plausible, len(tried))), example, gap=1.4))
