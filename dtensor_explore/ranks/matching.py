"""Pairing up the collectives that ranks start, be they threads or processes, to see mismatches."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch

from ..text import quote_site


class Collective(NamedTuple):
    """One rank's part in a collective, a send, a receive or the creation of a group."""

    name: str  # such as "all_reduce"
    signature: str  # what all its ranks must agree on, such as "(sum) of 8 x torch.float32"
    group: str  # the name of the process group
    members: tuple[int, ...]  # the ranks of that group in the world
    sent_bytes: int = 0  # the size of this rank's input
    dtypes: frozenset[torch.dtype] = frozenset()
    peer: int | None = None  # the other rank of a send or receive; None for any rank
    tag: int = 0
    ignores_tag: bool = False  # as NCCL does
    bytes_to_each: tuple[int, ...] = ()  # of an all-to-all
    bytes_from_each: tuple[int, ...] = ()  # of an all-to-all or a receive


class Announced(NamedTuple):
    """A collective that a rank is about to enter."""

    rank: int
    call: Collective
    line: str = ""  # the user's line that led to it, as path:number; "" if there is none
    position: Any = None  # how far the rank's job had got, in the job's own terms

    def __str__(self) -> str:
        return f"{self.call.name}{self.call.signature}{quote_site(self.line)}"


class CollectiveMatcher:
    """Knows which of the announced collectives still lack a rank, and which do not match."""

    def __init__(self) -> None:
        self.mismatch = ""  # the first one, in words
        self._started: Counter[tuple[str, tuple[int, ...], int]] = Counter()
        self._open: defaultdict[object, dict[int, Announced]] = defaultdict(dict)
        self._sends: list[Announced] = []
        self._receives: list[Announced] = []

    def add(self, announced: Announced) -> list[Announced]:
        """All the parts of the collective if this was the last, by rank in its group; of a send and
        its receive, those two."""
        call = announced.call
        if call.name in ("send", "recv"):
            (self._sends if call.name == "send" else self._receives).append(announced)
            return self._pair_sends()
        # A group's collectives pair up in the order in which each rank starts them.
        self._started[call.group, call.members, announced.rank] += 1
        key = (call.group, call.members, self._started[call.group, call.members, announced.rank])
        arrived = self._open[key]
        for earlier in arrived.values():
            if not _match(earlier, announced):
                self._report_mismatch(earlier, announced)
        arrived[announced.rank] = announced
        if len(arrived) < len(call.members):
            return []
        del self._open[key]
        return [arrived[member] for member in call.members]

    def unanswered(self, rank: int) -> list[tuple[Announced, set[int]]]:
        """What this rank has started and others have not joined, each with those other ranks."""
        found = []
        for arrived in self._open.values():
            if rank in arrived:
                found.append((arrived[rank], set(arrived[rank].call.members) - arrived.keys()))
        for announced in self._sends + self._receives:
            if announced.rank == rank and announced.call.peer is None:
                found.append((announced, set(announced.call.members) - {rank}))
            elif announced.rank == rank and announced.call.peer is not None:
                found.append((announced, {announced.call.peer}))
        return found

    def _pair_sends(self) -> list[Announced]:
        for receive in self._receives:
            for send in self._sends:
                same_tag = send.call.tag == receive.call.tag
                same_box = send.call.group == receive.call.group and (
                    same_tag or send.call.ignores_tag
                )
                from_sender = receive.call.peer in (None, send.rank)
                if same_box and from_sender and send.call.peer == receive.rank:
                    if (send.call.sent_bytes,) != receive.call.bytes_from_each or not same_tag:
                        self._report_mismatch(send, receive)
                    self._sends.remove(send)
                    self._receives.remove(receive)
                    return [send, receive]
        return []

    def _report_mismatch(self, one: Announced, other: Announced) -> None:
        if self.mismatch:
            return
        sides = []
        for announced in sorted((one, other), key=lambda each: each.rank):
            sides.append(f"rank {announced.rank} calls {announced}")
            if one.call.tag != other.call.tag:
                sides[-1] += f" with tag {announced.call.tag}"
            if announced.call.bytes_to_each:
                sides[-1] += (
                    f" to send {list(announced.call.bytes_to_each)} bytes and get "
                    f"{list(announced.call.bytes_from_each)}"
                )
        self.mismatch = f"the ranks make collectives that do not match: {', but '.join(sides)}"


def _match(one: Announced, other: Announced) -> bool:
    a, b = one.call, other.call
    if (a.name, a.signature) != (b.name, b.signature):
        return False
    if not a.bytes_to_each or not b.bytes_to_each:
        return True
    i, k = a.members.index(one.rank), a.members.index(other.rank)
    return (a.bytes_to_each[k], b.bytes_to_each[i]) == (b.bytes_from_each[i], a.bytes_from_each[k])
