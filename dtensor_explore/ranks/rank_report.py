"""What each rank of a real run computed and sent, and how the run ended."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..calls.call import Call
from ..compare.held import LocalPiece
from ..placements.notation import Layout
from .matching import Collective


class Move(NamedTuple):
    """The redistribution of one input, on one rank."""

    after: LocalPiece
    collectives: Sequence[Collective]


@dataclass
class Step:
    """One aten call on DTensors, or one redistribution that the code asks for, on one rank."""

    call: Call | None  # without its tensors; None for a redistribution
    inputs: list[LocalPiece]
    target: list[Layout]  # where DTensor moves each input
    backward: bool
    outputs: list[LocalPiece] | None = None  # None if it did not finish
    fused: bool = False  # loss_parallel has one backward call do the work of the next too
    numbers: list[Any] = field(default_factory=list)  # what a call without outputs returns
    collectives: list[Collective] = field(default_factory=list)
    # Its inputs and outputs. Tensors are numbered in the order of first sight.
    given: list[int] = field(default_factory=list)
    made: list[int] = field(default_factory=list)
    # The rest is kept only in a detailed run.
    moves: dict[int, Move] = field(default_factory=dict)  # by input
    local_calls: list[Call] = field(default_factory=list)  # what it runs on local tensors
    afterwards: dict[int, LocalPiece] = field(
        default_factory=dict
    )  # its inputs, and views of those


@dataclass
class RankReport:
    """What one rank computed and sent. It fills as the job goes, so it survives an exception."""

    inputs: list[LocalPiece] = field(default_factory=list)
    input_numbers: list[int] = field(default_factory=list)  # as the steps number their tensors
    target: list[Layout] = field(default_factory=list)  # where each input itself was last moved
    moves: dict[int, Move] = field(default_factory=dict)  # those moves, for one aten call
    groups: dict[str, list[LocalPiece | None]] = field(default_factory=dict)  # the results, by kind
    steps: list[Step] = field(default_factory=list)
    moved: bool = False  # whether anything was redistributed before the outputs were there
    collectives: list[Collective] = field(default_factory=list)
    error: str = ""  # what it raised
    error_site: str = ""  # the line behind that, in DTensor or in the user's rule
    rule_site: str = ""  # the line of the user's own rule, if that raised the error
    stranded: str = ""  # the collective in which it waits forever
    our_limit: bool = False  # whether the error comes from what simulated ranks lack


class ObservedRun(NamedTuple):
    """One run, on all the ranks."""

    reports: list[RankReport]
    clash: str  # how the ranks' collectives failed to match, if they did

    @property
    def unfinished(self) -> bool:
        return bool(self.clash) or any(r.error or r.stranded for r in self.reports)


def how_it_ended(seen: ObservedRun, who: str = "DTensor") -> tuple[str, str]:
    """For a run that some rank did not finish: its outcome, and the reason."""
    reports = seen.reports
    if seen.clash:  # first, as its error may surface in our own code, which waits for a tensor
        return "diverges", seen.clash
    for report in reports:
        if report.our_limit:
            return "skipped", f"the simulated ranks cannot run this: {report.error}"
    if all(report.error for report in reports):
        # One error everywhere is a refusal. Different ones mean that the ranks have parted ways.
        first, *others = dict.fromkeys(re.sub("0x[0-9a-f]+", "0x", r.error) for r in reports)
        if others:
            return "diverges", f"every rank raises, but not alike: {first}, against {others[0]}"
        return "raises", f"{who} raises {first}"
    for rank, report in enumerate(reports):
        if report.error:
            other = next((f"waits in {r.stranded}" for r in reports if r.stranded), "carries on")
            return "diverges", f"while another rank {other}, rank {rank} raises {report.error}"
    return "diverges", _who_waits(reports)


def _who_waits(reports: Sequence[RankReport]) -> str:
    ranks_by_wait: dict[str, list[str]] = {}
    for rank, report in enumerate(reports):
        ranks_by_wait.setdefault(report.stranded, []).append(str(rank))
    parts = []
    for collective, ranks in sorted(ranks_by_wait.items(), reverse=True):
        named = " and ".join([*ranks[:8], "more"] if len(ranks) > 8 else ranks)
        fate = f"waits forever in {collective}" if collective else "has finished"
        parts.append(f"rank {named} {fate}")
    return "; ".join(parts)
