"""How ranks meet: a collective once all its members have come, a send once it is received."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..torchapi.modes import unwatched
from .matching import Announced, Collective, CollectiveMatcher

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


def most_bytes(ranks: Iterable[Sequence[Collective]]) -> int:
    """What the busiest rank hands to its collectives."""
    return max(sum(each.sent_bytes for each in own) for own in ranks)


@dataclass(eq=False)
class Ticket:
    """One rank's part in one collective, send or receive."""

    announced: Announced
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
        self.matcher = CollectiveMatcher()
        self.log: defaultdict[int, list[Collective]] = defaultdict(list)  # by rank
        self._waiting: dict[int, Ticket] = {}  # by the id of its announcement

    def start(self, ticket: Ticket) -> None:
        """Once the last rank has come, each one gets its result."""
        rank, call = ticket.announced[:2]
        self.log[rank].append(call)
        self._waiting[id(ticket.announced)] = ticket
        tickets = [self._waiting.pop(id(each)) for each in self.matcher.add(ticket.announced)]
        if self.matcher.mismatch:
            for each in tickets:
                each.done, each.error = True, RuntimeError(self.matcher.mismatch)
        elif tickets:
            tickets[-1].peer = call.members.index(tickets[0].announced.rank)
            _settle(tickets, Meeting([each.sent for each in tickets]))

    def unanswered(self) -> list[Announced]:
        """What was started and never met its other side."""
        return [ticket.announced for ticket in self._waiting.values()]
