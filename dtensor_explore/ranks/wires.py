"""How ranks meet: a collective once all its members have come, a send once it is received."""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..torchapi.modes import unwatched

_REDUCERS: dict[str, Any] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class BeyondSimulation(BaseException):
    """Our own limit or mistake on a rank. No handler in torch or in the user's code may hide it."""


class Collective(NamedTuple):
    """One collective that a rank has made."""

    name: str
    size: int  # of this rank's input, in bytes
    members: tuple[int, ...]


def most_bytes(ranks: Iterable[Sequence[Collective]]) -> int:
    """What the busiest rank hands to its collectives."""
    return max(sum(each.size for each in own) for own in ranks)


@dataclass(eq=False)
class Ticket:
    """One rank's part in one collective, send or receive."""

    rank: int
    what: str  # equal on all ranks, if they agree
    sent: Any
    deliver: Callable[["Meeting"], Any] | None = None
    done: bool = False
    error: Exception | None = None
    peer: int | None = None  # the group rank that a send came from


@dataclass
class Meeting:
    """What all the ranks of a group have handed to one collective."""

    sent: list[Any]  # by rank in the group
    _totals: dict[str, torch.Tensor] = field(default_factory=dict)

    def reduced(self, op: str) -> torch.Tensor:
        if op not in self._totals:
            self._totals[op] = _reduce([part.reshape(-1) for part in self.sent], op)
        return self._totals[op]


def _reduce(parts: Sequence[torch.Tensor], op: str) -> torch.Tensor:
    """The arithmetic that the op stands for, with no rounding or overflow on the way."""
    dtype = parts[0].dtype
    if op not in _REDUCERS:
        raise RuntimeError(f"the reduction {op} is not supported by gloo")
    if dtype.is_floating_point and (dtype.itemsize < 4 or op == "avg" or len(parts) > 2):
        parts = [part.double() for part in parts]
    total: torch.Tensor = functools.reduce(_REDUCERS[op], parts)
    if op == "avg":
        total = total.clone().div_(len(parts))  # raises for integers, as gloo does
        if dtype == torch.float64:
            total = torch.where(total.isinf(), sum(part / len(parts) for part in parts), total)
    return total.to(dtype)


def _settle(tickets: Sequence[Ticket], meeting: Meeting) -> None:
    with unwatched(), torch.inference_mode():
        for ticket in tickets:
            try:
                if ticket.deliver:
                    ticket.deliver(meeting)
            except Exception as error:  # raised on its own rank, when that waits
                ticket.error = error
            ticket.done, ticket.sent, ticket.deliver = True, None, None


class Wires:
    """What the ranks have handed to each other in one run, for as long as it is needed."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._rounds: Counter[Any] = Counter()
        self._open: defaultdict[Any, dict[int, Ticket]] = defaultdict(dict)
        self._sends: defaultdict[Any, deque[tuple[int, Ticket]]] = defaultdict(deque)
        self._receives: defaultdict[Any, deque[tuple[int | None, Ticket]]] = defaultdict(deque)
        self.log: defaultdict[int, list[Collective]] = defaultdict(list)
        self.mismatch = ""

    def join(self, channel: Hashable, members: tuple[int, ...], ticket: Ticket) -> None:
        """A group's collectives pair up in the order in which each rank starts them."""
        self._rounds[channel, ticket.rank] += 1
        key = (channel, self._rounds[channel, ticket.rank])
        self._open[key][ticket.rank] = ticket
        if len(self._open[key]) < len(members):
            return
        come = self._open.pop(key)
        tickets = [come[member] for member in members]
        calls = {each.what: each.rank for each in reversed(tickets)}
        if len(calls) == 1:
            _settle(tickets, Meeting([each.sent for each in tickets]))
            return
        listed = ", but ".join(
            f"rank {r} calls {what}" for what, r in sorted(calls.items(), key=lambda c: c[1])
        )
        self._clash(f"the ranks make collectives that do not match: {listed}", tickets)

    def _clash(self, text: str, tickets: Sequence[Ticket]) -> None:
        self.mismatch = self.mismatch or text
        for ticket in tickets:
            ticket.done, ticket.error = True, RuntimeError(text)

    def send(self, box: Hashable, sender: int, ticket: Ticket) -> None:
        self._sends[box].append((sender, ticket))
        self._pair(box)

    def receive(self, box: Hashable, sender: int | None, ticket: Ticket) -> None:
        self._receives[box].append((sender, ticket))
        self._pair(box)

    def _pair(self, box: Hashable) -> None:
        for wanted, receipt in list(self._receives[box]):
            found = next((each for each in self._sends[box] if wanted in (None, each[0])), None)
            if found:
                self._receives[box].remove((wanted, receipt))
                self._sends[box].remove(found)
                receipt.peer, parcel = found
                if parcel.sent.nbytes != receipt.sent:
                    text = f"rank {parcel.rank} sends {parcel.sent.nbytes} bytes"
                    text += f", but rank {receipt.rank} expects {receipt.sent}"
                    self._clash(text, [parcel, receipt])
                else:
                    _settle([receipt, parcel], Meeting([parcel.sent]))

    def unanswered(self) -> list[Ticket]:
        """What was started and never met its other side."""
        queues: tuple[Any, ...] = (*self._sends.values(), *self._receives.values())
        collectives = [ticket for come in self._open.values() for ticket in come.values()]
        return collectives + [ticket for queue in queues for _, ticket in queue]
