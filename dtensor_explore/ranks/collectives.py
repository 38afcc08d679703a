"""A process group whose ranks are the scheduler's threads, with gloo's semantics."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ..torchapi import hooks
from ..torchapi.convert import is_dtensor, wait_for_tensor
from ..torchapi.modes import unwatched
from ..torchapi.private import CollectiveOptions
from ..torchapi.trees import Tree, tensors_in
from .matching import Announced, Collective, CollectiveMatcher
from .scheduler import Rank, current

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
    return max(sum(collective.sent_bytes for collective in collectives) for collectives in ranks)


@dataclass(eq=False)
class PendingCollective:
    """One rank's part in one collective, send or receive."""

    announced: Announced
    sent: Any
    deliver: Callable[["CollectiveInputs"], Any] | None = None
    done: bool = False
    error: Exception | None = None
    peer: int | None = None  # the group rank that a send came from


@dataclass
class CollectiveInputs:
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


def _finish_collective(tickets: Sequence[PendingCollective], meeting: CollectiveInputs) -> None:
    with unwatched(), torch.inference_mode():
        for ticket in tickets:
            try:
                if ticket.deliver:
                    ticket.deliver(meeting)
            except Exception as error:  # raised on its own rank, when that waits
                ticket.error = error
            ticket.done, ticket.sent, ticket.deliver = True, None, None


class Transport:
    """What the ranks have handed to each other in one run, for as long as it is needed."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.matcher = CollectiveMatcher()
        self.log: defaultdict[int, list[Collective]] = defaultdict(list)  # by rank
        self._waiting: dict[int, PendingCollective] = {}  # by the id of its announcement

    def start(self, ticket: PendingCollective) -> None:
        """Once the last rank has come, each one gets its result."""
        rank, call = ticket.announced[:2]
        self.log[rank].append(call)
        self._waiting[id(ticket.announced)] = ticket
        tickets = [
            self._waiting.pop(id(announced)) for announced in self.matcher.add(ticket.announced)
        ]
        if self.matcher.mismatch:
            for each in tickets:
                each.done, each.error = True, RuntimeError(self.matcher.mismatch)
        elif tickets:
            tickets[-1].peer = call.members.index(tickets[0].announced.rank)
            _finish_collective(tickets, CollectiveInputs([ticket.sent for ticket in tickets]))

    def unanswered(self) -> list[Announced]:
        """What was started and never met its other side."""
        return [ticket.announced for ticket in self._waiting.values()]


# A build without torch.distributed is refused later, with a message.
_WorkBase: Any = getattr(dist, "Work", object)
_GroupBase: Any = getattr(dist, "ProcessGroup", object)
_MOST_POLLS = 10_000


class Work(_WorkBase):
    """The handle of a collective that has started. Waiting on it lets the other ranks run."""

    def __init__(self, group: "Group", tickets: Sequence[PendingCollective], result: Tree) -> None:
        super().__init__()
        self._me, self._tickets, self._result = group.me, tickets, result
        self._unwaited, self._polls = group.unwaited, 0
        self._unwaited[id(self)] = self

    def wait(self, timeout: object = None) -> bool:
        for ticket in self._tickets:
            self._me.wait_until(lambda t=ticket: t.done, str(ticket.announced))  # type: ignore[misc]
            if ticket.error:
                raise ticket.error
        self._unwaited.pop(id(self), None)
        return True

    def is_completed(self) -> bool:
        """Polling lets the others run. A rank that only ever polls counts as waiting."""
        self._polls += 1
        if self._polls > _MOST_POLLS:
            return self.wait()
        if not all(ticket.done for ticket in self._tickets):
            self._me.wait_until(lambda: True, "polling", at_least_once=True)
        return all(ticket.done for ticket in self._tickets)

    def is_success(self) -> bool:
        return not any(ticket.error for ticket in self._tickets)

    def get_future(self) -> "torch.futures.Future[Any]":
        """Finished, as the scheduler would not see a rank that blocks on a future."""
        self.wait()
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._result)
        return future

    def result(self) -> Any:
        return self._result

    def source_rank(self) -> int | None:
        return self._tickets[0].peer

    _source_rank = source_rank

    def release(self) -> None:
        """At the end of a run, for work that nobody waited for."""
        self._tickets = ()
        for tensor in tensors_in(self._result):
            hooks.release(tensor)
        self._result = None


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if is_dtensor(tensor):
        raise NotImplementedError("a collective of torch.distributed takes no DTensor")
    plain = wait_for_tensor(tensor)
    if plain.layout != torch.strided:
        raise BeyondSimulation("a collective on a sparse tensor; dx.run has real gloo ranks")
    if not plain.is_contiguous():  # gloo reads some of these as if they were, and refuses others
        raise BeyondSimulation("a collective on a strided buffer; dx.run has real gloo ranks")
    return plain


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    plain = _plain(tensor)
    with unwatched():
        return plain.detach().clone()


def _filler(
    into: torch.Tensor, values: Callable[[CollectiveInputs], torch.Tensor]
) -> Callable[[CollectiveInputs], Any]:
    plain = _plain(into)
    return lambda meeting: plain.data.copy_(values(meeting).reshape(plain.shape))


def _fill_each(
    slots: Sequence[torch.Tensor], values: Callable[[CollectiveInputs], Sequence[torch.Tensor]]
) -> Callable[[CollectiveInputs], Any]:
    plain = list(map(_plain, slots))
    return lambda meeting: [
        slot.data.copy_(part.reshape(slot.shape))
        for slot, part in zip(plain, values(meeting), strict=True)
    ]


def _sized(tensor: torch.Tensor) -> str:
    return f" of {tensor.numel()} x {tensor.dtype}"


def _reduction(opts: CollectiveOptions) -> str:
    op = getattr(opts, "reduceOp", opts)
    return "sum" if op is None else str(getattr(op, "op", op).name).lower()


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts))


class Group(_GroupBase):
    """One rank's side of a process group. Torch calls its methods by name."""

    def __init__(
        self,
        name: str,
        me: Rank,
        members: tuple[int, ...],
        wires: Transport,
        unwaited: dict[int, Work],
    ) -> None:
        """Groups of one name and the same members, one on each rank, talk to each other."""
        super().__init__(members.index(me.number), len(members))
        self.me, self.members, self.unwaited = me, members, unwaited
        self._wires = wires
        self._name = name
        self._index = members.index(me.number)
        self._label = f"dtensor_explore:{id(wires):x}:{me.number}:{name}"

    @property
    def group_name(self) -> str:
        return self._label

    def getGroupName(self) -> str:
        return self._label

    def getBackendName(self) -> str:
        return "simulated"  # told "gloo", DDP's logger looks for the C++ object

    def _get_backend(self, device: object) -> Any:
        return hooks.PartialStandIn(supports_coalescing=False)

    def _start(
        self, name: str, signature: str, sent: Any, deliver: Any, **details: Any
    ) -> PendingCollective:
        """`details` are further fields of the `Collective`."""
        if getattr(current, "rank", None) is not self.me:  # it would wait with another's turn
            raise BeyondSimulation(
                "a collective from another thread, or on a group that another rank made and left "
                "in a global; dx.run has real gloo ranks"
            )
        size = sum(tensor.nbytes for tensor in tensors_in(sent))
        call = Collective(name, signature, self._name, self.members, size, **details)
        ticket = PendingCollective(Announced(self.me.number, call), sent, deliver)
        self._wires.start(ticket)
        return ticket

    def _reducing(
        self,
        name: str,
        tensor: torch.Tensor,
        into: Any,
        opts: CollectiveOptions,
        part: Any,
        detail: str = "",
    ) -> PendingCollective:
        op = _reduction(opts)
        deliver = None if into is None else _filler(into, lambda meeting: part(meeting.reduced(op)))
        return self._start(name, f"({op}){detail}{_sized(tensor)}", _copy(tensor), deliver)

    def allreduce(self, tensors: Tree, opts: CollectiveOptions = None, *_: object) -> Work:
        tensors = tensors_in(tensors)
        tickets = [self._reducing("all_reduce", t, t, opts, lambda total: total) for t in tensors]
        return Work(self, tickets, tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tree, opts: CollectiveOptions) -> Work:
        into = tensors[0] if self._index == _root(opts) else None
        root = f" to rank {self.members[_root(opts)]}"
        return Work(
            self,
            [self._reducing("reduce", tensors[0], into, opts, lambda total: total, root)],
            tensors,
        )

    def reduce_scatter_single_coalesced(
        self, outputs: Tree, inputs: Tree, opts: CollectiveOptions = None
    ) -> Work:
        def mine(total: torch.Tensor) -> torch.Tensor:
            return total.view(len(self.members), -1)[self._index] if total.numel() else total

        pairs = zip(inputs, outputs, strict=True)
        return Work(
            self, [self._reducing("reduce_scatter", *pair, opts, mine) for pair in pairs], outputs
        )

    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: CollectiveOptions = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter(self, outputs: Tree, inputs: Tree, opts: CollectiveOptions = None) -> Work:
        def ticket(output: torch.Tensor, parts: Sequence[torch.Tensor]) -> PendingCollective:
            sizes = [part.numel() for part in parts]
            joined = torch.cat([_plain(p).reshape(-1) for p in parts])
            return self._reducing(
                "reduce_scatter", joined, output, opts, lambda t: t.split(sizes)[self._index]
            )

        return Work(
            self, list(itertools.starmap(ticket, zip(outputs, inputs, strict=True))), outputs
        )

    def allgather(self, outputs: Tree, inputs: Tree, opts: CollectiveOptions = None) -> Work:
        tickets = [
            self._start("all_gather", _sized(t), _copy(t), _fill_each(slots, lambda m: m.sent))
            for slots, t in zip(outputs, inputs, strict=True)
        ]
        return Work(self, tickets, outputs)

    def allgather_coalesced(
        self, outputs: Tree, inputs: Tree, opts: CollectiveOptions = None
    ) -> Work:
        return self.allgather(list(zip(*outputs, strict=True)), inputs)

    def all_gather_single_coalesced(
        self, outputs: Tree, inputs: Tree, opts: CollectiveOptions = None
    ) -> Work:
        tickets = [
            self._start("all_gather", _sized(t), _copy(t), _filler(output, _joined))
            for output, t in zip(outputs, inputs, strict=True)
        ]
        return Work(self, tickets, outputs)

    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: CollectiveOptions = None
    ) -> Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def _gathering(
        self, tensor: torch.Tensor, opts: CollectiveOptions, deliver: Callable[[], Any]
    ) -> PendingCollective:
        detail = f" to rank {self.members[_root(opts)]}{_sized(tensor)}"
        return self._start(
            "gather", detail, _copy(tensor), deliver() if self._index == _root(opts) else None
        )

    def gather(self, outputs: Tree, inputs: Tree, opts: CollectiveOptions) -> Work:
        return Work(
            self,
            [self._gathering(inputs[0], opts, lambda: _fill_each(outputs[0], lambda m: m.sent))],
            outputs,
        )

    def gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: CollectiveOptions
    ) -> Work:
        return Work(
            self, [self._gathering(tensor, opts, lambda: _filler(output, _joined))], [output]
        )

    def broadcast(self, tensors: Tree, opts: CollectiveOptions, *_: object) -> Work:
        root = _root(opts)
        tensors = tensors_in(tensors)
        tickets = [
            self._start(
                "broadcast",
                f" from rank {self.members[root]}{_sized(t)}",
                _copy(t),
                _filler(t, lambda m: m.sent[root]),
            )
            for t in tensors
        ]
        return Work(self, tickets, tensors)

    def scatter(self, outputs: Tree, inputs: Tree, opts: CollectiveOptions) -> Work:
        root = _root(opts)
        sent = list(map(_copy, inputs[0])) if self._index == root else []
        deliver = _filler(outputs[0], lambda meeting: meeting.sent[root][self._index])
        detail = f" from rank {self.members[root]}{_sized(outputs[0])}"
        return Work(self, [self._start("scatter", detail, sent, deliver)], outputs)

    def alltoall(self, outputs: Tree, inputs: Tree, opts: CollectiveOptions = None) -> Work:
        deliver = _fill_each(outputs, lambda meeting: [sent[self._index] for sent in meeting.sent])
        ticket = self._start(
            "all_to_all", f" of {inputs[0].dtype}", list(map(_copy, inputs)), deliver
        )
        return Work(self, [ticket], outputs)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_sizes: Any,
        input_sizes: Any,
        opts: CollectiveOptions = None,
    ) -> Work:
        def parts(whole: torch.Tensor, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
            if not sizes and len(whole) % len(self.members):
                raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
            with unwatched():
                return whole.data.split(
                    sizes or [len(whole) // len(self.members)] * len(self.members)
                )

        work = self.alltoall(
            parts(_plain(output), output_sizes), parts(_plain(tensor), input_sizes)
        )
        work._result = [output]
        return work

    def barrier(self, opts: CollectiveOptions = None, *_: object, **__: object) -> Work:
        return Work(self, [self._start("barrier", "", [], None)], [])

    def monitored_barrier(self, *_: object, **__: object) -> None:
        self.barrier().wait()

    def send(self, tensors: Tree, receiver: int, tag: int) -> Work:
        """As on gloo, it is over only once the receiver has asked for it."""
        peer, sent = self.members[receiver], _copy(tensors[0])
        signature = f" to rank {peer}{_sized(sent)}"
        return Work(self, [self._start("send", signature, sent, None, peer=peer, tag=tag)], [])

    def recv(self, tensors: Tree, sender: int | None, tag: int) -> Work:
        into, peer = tensors[0], None if sender is None else self.members[sender]
        signature = f" from {'any rank' if peer is None else f'rank {peer}'}{_sized(into)}"
        deliver = _filler(into, lambda meeting: meeting.sent[0].reshape(-1).view(into.dtype))
        details = {"peer": peer, "tag": tag, "bytes_from_each": (into.nbytes,)}
        return Work(self, [self._start("recv", signature, [], deliver, **details)], tensors)

    def recv_anysource(self, tensors: Tree, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # Torch's C++ code calls these by their older names.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


def _joined(meeting: CollectiveInputs) -> torch.Tensor:
    return torch.cat([part.reshape(-1) for part in meeting.sent])
