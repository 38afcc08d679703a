"""What the trials found for one source, and the tally that leads there."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..compare.arrays import Comparison, difference
from ..placements.notation import Layout, Layouts
from .trial_data import SplitInputs
from .trials import NAIVE

_MOST_UNDECIDED = 1 / 4  # a rule is untested if rounding leaves more of its trials open


class Refutation(NamedTuple):
    """The first trial on which an output layout fails."""

    order: float  # the trial's place among all of them
    trial: str
    failure: Comparison
    split_inputs: SplitInputs | None = None  # the solver's data, which no seed gives again


@dataclass(frozen=True)
class Judgement:
    """What the trials found for one source. The first three have an entry for each output."""

    standing: Sequence[Sequence[Layout]]  # the layouts that held in enough trials, and never fell
    refuted: Sequence[Mapping[Layout, Refutation]]
    undecided: Sequence[Mapping[Layout, str]]  # why neither can be said
    untested: str = ""  # why the source was not put to the trials at all
    # By output position and layout, for those that went to the solver: whether it proved them.
    solved: Mapping[tuple[int, Layout], bool] = field(default_factory=dict)

    def refutation(self, output: Layouts) -> Refutation | None:
        if len(output) != len(self.refuted):
            text = f"the call has {len(self.refuted)} outputs, not {len(output)}"
            return Refutation(0, NAIVE.name, difference("count", text))
        if len(output) == 1:
            return self.refuted[0].get(output[0])
        pairs = zip(self.refuted, output, strict=True)
        found = [fallen[layout] for fallen, layout in pairs if layout in fallen]
        return min(found, key=lambda r: (r.order, r.failure.kind, r.failure.text), default=None)

    def holds(self, output: Layouts) -> bool:
        return all(layout in kept for layout, kept in zip(output, self.standing, strict=False))

    def is_proved(self, output: Layouts) -> bool:
        return all(self.solved.get(pair) for pair in enumerate(output))

    def after_solving(self, k: int, layout: Layout, answer: bool | Refutation) -> "Judgement":
        standing, refuted = list(self.standing), list(self.refuted)
        if isinstance(answer, Refutation):
            standing[k] = [other for other in standing[k] if other != layout]
            refuted[k] = {**refuted[k], layout: answer}
        solved = {**self.solved, (k, layout): answer is True}
        return Judgement(standing, refuted, self.undecided, self.untested, solved)

    def why_untested(self, output: Layouts) -> str:
        """Why the rule is neither shown true nor refuted; "" if it is one of them."""
        if self.untested or self.refutation(output):
            return self.untested
        for layout, undecided in zip(output, self.undecided, strict=True):
            if layout in undecided:
                return undecided[layout]
        return ""

    def doubting(self, other: "Judgement", why: str) -> "Judgement":
        """This judgement, with the layouts undecided whose values the other one refutes."""
        standing, undecided = [], []
        for k, layouts in enumerate(self.standing):
            fallen = other.refuted[k]
            doubted = [x for x in layouts if x in fallen and fallen[x].failure.kind != "raises"]
            standing.append([layout for layout in layouts if layout not in doubted])
            undecided.append({**self.undecided[k], **dict.fromkeys(doubted, why)})
        return Judgement(standing, self.refuted, undecided)

    def covers(self, output: Layouts) -> bool:
        """Whether this output was put to the trials."""
        if len(output) != len(self.standing):
            return False
        known = zip(output, self.standing, self.refuted, self.undecided, strict=True)
        return all(x in held or x in fallen or x in open for x, held, fallen, open in known)


class Tally:
    """A judgement in the making. Counts are by output position and layout."""

    def __init__(self, candidates: Sequence[Sequence[Layout]]) -> None:
        self.standing = [list(layouts) for layouts in candidates]
        self.refuted: list[dict[Layout, Refutation]] = [{} for _ in candidates]
        self.agreed: dict[tuple[int, Layout], int] = collections.defaultdict(int)
        self.open: dict[tuple[int, Layout], list[str]] = {}  # what each undecided trial said

    def refute(self, k: int, refutations: Mapping[Layout, Refutation]) -> None:
        self.refuted[k].update(refutations)
        self.standing[k] = [layout for layout in self.standing[k] if layout not in refutations]

    def judgement(self, why_no_result: str) -> Judgement:
        if not all(self.standing):  # every rule fell with one output, and the trials ended there
            return Judgement(self.standing, self.refuted, [{} for _ in self.standing])
        standing: list[list[Layout]] = []
        undecided: list[dict[Layout, str]] = []
        for k, layouts in enumerate(self.standing):
            reasons = {x: self._why_undecided(k, x, why_no_result) for x in layouts}
            standing.append([layout for layout, why in reasons.items() if not why])
            undecided.append({layout: why for layout, why in reasons.items() if why})
        return Judgement(standing, self.refuted, undecided)

    def _why_undecided(self, k: int, layout: Layout, why_no_result: str) -> str:
        agreed, open = self.agreed[k, layout], self.open.get((k, layout), [])
        if len(open) > _MOST_UNDECIDED * (agreed + len(open)):
            return f"{len(open)} of {agreed + len(open)} trials were undecided: {open[0]}"
        return "" if agreed else f"no trial gave a result to compare: {why_no_result}"
