"""What the parent knows of its rank processes, and how their run ended, in words."""

import re
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..ranks.matching import Announced, CollectiveMatcher
from ..text import at_line
from .rank_process import Activity, Raised, Returned


@dataclass
class RankState:
    """What one rank process has told its parent."""

    rank: int
    pid: int | None = None  # None until a rank that torch's launcher starts has said it
    is_our_child: bool = False
    collectives: list[Announced] = field(default_factory=list)  # in order
    activity: Activity = field(default_factory=lambda: Activity(is_idle=False))
    position: Any = None  # the last that its job reported
    is_waiting: bool = False  # for the others, with the program behind it
    returned: Returned | None = None
    raised: Raised | None = None
    exit_code: int | None = None  # only if it died by itself; negative for a signal
    line_of_death: str = ""
    used_gpu_attention: bool = False
    output: str = ""  # what it printed
    _distinct: dict[Announced, Announced] = field(default_factory=dict)

    @property
    def has_finished(self) -> bool:
        return self.is_waiting or self.returned is not None

    @property
    def has_stopped(self) -> bool:
        return self.has_finished or self.raised is not None or self.exit_code is not None

    def note_collective(self, announced: Announced) -> None:
        self.position = announced.position
        if announced.call.name != "new_group":
            # A long loop repeats a few collectives, so each is stored once.
            self.collectives.append(self._distinct.setdefault(announced, announced))


class ProcessRun(NamedTuple):
    """One job, run on some processes."""

    ranks: list[RankState]
    outcome: str  # ok if all returned; raises if all raised alike; inconclusive; or diverges
    reason: str  # why it is not ok
    notes: Sequence[str] = ()  # what the ranks have to say for the report

    @property
    def values(self) -> list[Any]:
        """What each rank's job returned; None where it did not."""
        return [state.returned.value if state.returned else None for state in self.ranks]


def listed_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0, 1 and 2"."""
    names = [str(rank) for rank in ranks]
    if len(names) == 1:
        return f"rank {names[0]}"
    if len(names) > 8:
        names[7:] = [f"{len(names) - 7} more"]
    return f"ranks {', '.join(names[:-1])} and {names[-1]}"


def how_the_run_ended(ranks: list[RankState], matcher: CollectiveMatcher) -> tuple[str, str]:
    """The outcome and its reason."""
    if matcher.mismatch:
        return "diverges", matcher.mismatch
    if all(state.has_finished and not matcher.unanswered(state.rank) for state in ranks):
        return "ok", ""
    errors = [state.raised for state in ranks if state.raised]
    texts = {re.sub(r"0x[0-9a-f]+|(?i:rank)\W{0,2}\d+", "", error.text) for error in errors}
    note = ""
    if errors and all(error.by_gloo for error in errors) and len(errors) == len(ranks):
        note = ". Gloo raised this"
    if len(errors) == len(ranks) and len(texts) == 1:
        return "raises", f"every rank raises {errors[0].text}{at_line(errors[0].line)}{note}"
    fates: dict[str, list[int]] = {}
    for state in sorted(ranks, key=lambda s: (s.exit_code is None, s.raised is None)):
        fates.setdefault(_fate(state, matcher), []).append(state.rank)
    told = []
    for fate, own in fates.items():
        told.append(f"{'each of ' if len(own) > 1 else ''}{listed_ranks(own)} {fate}")
    return "diverges", "; ".join(told[:8]) + note


def _fate(state: RankState, matcher: CollectiveMatcher) -> str:
    if state.exit_code is not None:
        return _death(state)
    unanswered = matcher.unanswered(state.rank)
    # Gloo raises in a collective whose other rank has gone, which only follows from the cause.
    if state.raised and not (unanswered and state.raised.by_gloo):
        return f"raises {state.raised.text}{at_line(state.raised.line)}"
    if unanswered and state.has_finished:
        return f"starts {unanswered[0][0]}, which no other rank answers"
    if unanswered:
        announced, missing = unanswered[-1]
        return f"waits forever for {listed_ranks(sorted(missing))} in {announced}"
    if state.has_finished:
        return "has finished"
    if state.activity.is_idle:
        return f"does nothing{at_line(state.activity.line)}"
    return "carries on"


def _death(state: RankState) -> str:
    assert state.exit_code is not None
    if state.exit_code < 0:
        text = f"is killed by {signal.Signals(-state.exit_code).name}"
    else:
        text = f"ends its process with status {state.exit_code}"
    return text + at_line(state.line_of_death)
