"""A process group whose ranks are the scheduler's threads. Import it only once torch.distributed
is known to be there."""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .private import private
from .scheduler import Rank

_REDUCERS: dict[str, Any] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Wires:
    """What the ranks have handed to each other in one run."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.rounds: Counter[Any] = Counter()
        self.posted: defaultdict[Any, dict[int, Any]] = defaultdict(dict)
        self.mail: defaultdict[tuple[int, int], deque[torch.Tensor]] = defaultdict(deque)
        self.log: defaultdict[int, list[str]] = defaultdict(list)
        self.mismatch = ""


def _finished(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return private.work_from_future(future)


def _reduce(parts: Sequence[torch.Tensor], op: str) -> torch.Tensor:
    total: torch.Tensor = functools.reduce(_REDUCERS[op], parts)
    if op == "AVG":
        total = total.clone().div_(len(parts))  # raises for integers, as gloo does
    return total


class _Receipt(dist.Work):
    def __init__(self, group: "Group", tensor: torch.Tensor, sender: int) -> None:
        super().__init__()
        self.group, self.tensor, self.sender = group, tensor, sender

    def wait(self, timeout: Any = None) -> bool:
        me = self.group.me
        box = self.group.wires.mail[self.sender, me.number]
        me.wait_until(lambda: bool(box), f"recv from rank {self.sender}")
        self.group.fill(self.tensor, box.popleft())
        return True


class Group(dist.ProcessGroup):
    def __init__(self, name: str, me: Rank, members: tuple[int, ...], wires: Wires) -> None:
        super().__init__(members.index(me.number), len(members))  # type: ignore[call-arg]
        self.label, self.me, self.members, self.wires = name, me, members, wires

    @property
    def group_name(self) -> Any:
        return self.label

    def getBackendName(self) -> str:
        return "dtensor_explore"

    def _exchange(self, name: str, tensor: torch.Tensor, same_size: bool = True) -> list[Any]:
        """Everyone's tensor, once everyone has come."""
        wires, me = self.wires, self.me.number
        wires.log[me].append(name)
        wires.rounds[self.members, me] += 1
        posted = wires.posted[self.members, wires.rounds[self.members, me]]
        size = f" of {tensor.numel()} x {tensor.dtype}" if same_size else ""
        posted[me] = (name + size, tensor.detach().clone())
        self.me.wait_until(lambda: len(posted) == len(self.members), name)
        calls = sorted({call for call, _ in posted.values()})
        if len(calls) > 1:
            wires.mismatch = f"the ranks make collectives that do not match: {' and '.join(calls)}"
            raise RuntimeError(wires.mismatch)
        return [posted[member][1] for member in self.members]

    def fill(self, into: torch.Tensor, values: torch.Tensor) -> None:
        into.detach().copy_(values.reshape(into.shape))

    def _reduced(self, name: str, tensor: torch.Tensor, opts: Any) -> torch.Tensor:
        op = opts.reduceOp.op.name if opts else "SUM"
        parts = self._exchange(f"{name}({op.lower()})", tensor)
        return _reduce([part.reshape(-1) for part in parts], op)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        for tensor in tensors:
            self.fill(tensor, self._reduced("all_reduce", tensor, opts))
        return _finished(tensors)

    allreduce_coalesced = allreduce

    def barrier(self, opts: Any = None) -> Any:
        return _finished(self._exchange("barrier", torch.zeros(())))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for slots, tensor in zip(outputs, inputs, strict=True):
            for slot, part in zip(slots, self._exchange("all_gather", tensor), strict=True):
                self.fill(slot, part)
        return _finished(outputs)

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [tensor])

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            parts = self._exchange("all_gather", tensor)
            self.fill(output, torch.cat([part.reshape(-1) for part in parts]))
        return _finished(outputs)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            total = self._reduced("reduce_scatter", tensor, opts)
            self.fill(output, total.tensor_split(self.size())[self.rank()])
        return _finished(outputs)

    def all_to_all_single(
        self, output: Any, tensor: Any, output_sizes: Any, input_sizes: Any, opts: Any = None
    ) -> Any:
        parts = tensor.split(input_sizes) if input_sizes else tensor.tensor_split(self.size())
        rounds = [self._exchange("all_to_all", part, same_size=False) for part in parts]
        del self.wires.log[self.me.number][len(self.wires.log[self.me.number]) - len(parts) + 1 :]
        self.fill(output, torch.cat(rounds[self.rank()]))
        return _finished([output])

    def broadcast(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        for tensor in tensors:
            self.fill(tensor, self._exchange("broadcast", tensor)[opts.rootRank])
        return _finished(tensors)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        sent = torch.stack(inputs[0]) if self.rank() == opts.rootRank else torch.zeros(())
        parts = self._exchange("scatter", sent, same_size=False)[opts.rootRank]
        self.fill(outputs[0], parts[self.rank()])
        return _finished(outputs)

    def send(self, tensors: Any, receiver: int, tag: int) -> Any:
        self.wires.log[self.me.number].append("send")
        self.wires.mail[self.me.number, self.members[receiver]].append(tensors[0].clone())
        return _finished(tensors)

    def recv(self, tensors: Any, sender: int, tag: int) -> Any:
        self.wires.log[self.me.number].append("recv")
        return _Receipt(self, tensors[0], self.members[sender])
