"""A rank's collectives: reading each off a call of c10d's ops, and where gloo and NCCL differ on it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..calls.copies import overlaps, storage_span
from ..ranks.matching import Collective
from ..text import quote_site
from ..torchapi.sites import current_line
from ..torchapi.trees import Kwargs, Tree, replace, tensors_in

# From a part of the name of an op of c10d to the name that users know.
_COLLECTIVE_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    **{n: n for n in ("reduce_scatter", "reduce", "gather", "scatter", "broadcast")},
    **{n: n for n in ("barrier", "send", "recv")},
}

RAN_ON_THE_CPU = "The program is written for GPUs. It ran on the CPU, with gloo in place of NCCL."
_IN_PLACE = ("all_reduce", "reduce", "broadcast", "scatter", "reduce_scatter")


def _bytes(tensor: torch.Tensor) -> int:
    return tensor._indices().nbytes + tensor._values().nbytes if tensor.is_sparse else tensor.nbytes


def _split_bytes(tensors: Tree, rows: list[int] | None, count: int) -> tuple[int, ...]:
    """How many bytes of one side of an all-to-all belong to each rank."""
    if isinstance(tensors, list):
        return tuple(tensor.nbytes for tensor in tensors)
    if not rows:
        return (tensors.nbytes // count,) * count
    return tuple(tensors.nbytes // max(1, len(tensors)) * each for each in rows)


def collective_of(op_name: str, arguments: Kwargs, group: dist.ProcessGroup) -> Collective:
    """`arguments` are those of an op of c10d, by name: first its outputs, then any inputs."""
    name = next(ours for part, ours in _COLLECTIVE_NAMES.items() if part in op_name)
    members = tuple(dist.get_process_group_ranks(group))
    values = list(arguments.values())
    outputs, inputs = values[0], values[list(arguments).index("process_group") - 1]
    sent = [] if name in ("barrier", "recv") else tensors_in(inputs)
    dtypes = frozenset(tensor.dtype for tensor in sent)
    call = Collective(name, "", group.group_name, members, sum(map(_bytes, sent)), dtypes)
    if name == "barrier":
        return call
    if name == "all_to_all":
        return call._replace(
            signature=f" of {sent[0].dtype}",
            bytes_to_each=_split_bytes(inputs, arguments.get("input_split_sizes"), len(members)),
            bytes_from_each=_split_bytes(
                outputs, arguments.get("output_split_sizes"), len(members)
            ),
        )
    sized = tensors_in(outputs if name == "scatter" else inputs)  # only its root has inputs
    signature = " of " + ", ".join(f"{tensor.numel()} x {tensor.dtype}" for tensor in sized)
    if name == "all_gather" and len({t.numel() for t in tensors_in(outputs)}) > len(sized):
        signature = f" into {[tensor.numel() for tensor in tensors_in(outputs)]} elements"
    if name in ("send", "recv"):
        index = arguments.get("dst", arguments.get("src"))
        peer = None if index is None else members[index]
        whom = "any rank" if peer is None else f"rank {peer}"
        return call._replace(
            signature=f" {'to' if name == 'send' else 'from'} {whom}{signature}",
            peer=peer,
            tag=arguments["tag"],
            bytes_from_each=(sized[0].nbytes,),
        )
    if name in _IN_PLACE and not sized[0].is_sparse and not sized[0].is_contiguous():
        signature += f" with strides {sized[0].stride()}"  # both backends go by the order in memory
    if "root_rank" in arguments:
        direction = "to" if name in ("reduce", "gather") else "from"
        signature = f" {direction} rank {members[arguments['root_rank']]}{signature}"
    if "reduce_op" in arguments:
        reduction = dist.ReduceOp.RedOpType(arguments["reduce_op"].op())
        signature = f"({reduction.name.lower()}){signature}"
    return call._replace(signature=signature)


class CollectiveUse(NamedTuple):
    """One rank's call of a collective, as the table of differences sees it."""

    rank: int
    call: Collective
    outputs: list[torch.Tensor]
    factor: object  # of a PREMUL_SUM, where we can read it


class BackendGap(NamedTuple):
    """A kind of call that one backend takes and the other does not."""

    what: str
    lacking: str  # the backend that does not
    applies: Callable[[CollectiveUse], bool]


def _is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


TAGS = BackendGap("tags", "nccl", lambda use: use.call.tag != 0)
# From the docs of torch.distributed, and from running each on gloo.
DIFFERENCES = [
    TAGS,
    BackendGap(
        "a receive from any source",
        "nccl",
        lambda use: use.call.name == "recv" and use.call.peer is None,
    ),
    BackendGap(
        "a bitwise reduction",
        "nccl",
        lambda use: use.call.signature.startswith(("(band)", "(bor)", "(bxor)")),
    ),
    BackendGap(
        "an all_gather of uneven sizes", "gloo", lambda use: use.call.signature.startswith(" into ")
    ),
    BackendGap("a send to oneself", "gloo", lambda use: use.call.peer == use.rank),
    BackendGap(
        "a reduction in float8",
        "gloo",
        lambda use: "reduce" in use.call.name and any(map(_is_float8, use.call.dtypes)),
    ),
    BackendGap(
        "PREMUL_SUM in a functional collective",
        "gloo",
        lambda use: use.call.signature.startswith("(premul_sum)") and use.factor is None,
    ),
]


class Announcer:
    """Tells a rank's parent of each collective, and of what the user's own cluster would do with it."""

    def __init__(
        self,
        rank: int,
        announce: Callable[[Collective], None],
        note: Callable[[str], None],
        give_up: Callable[[str], None],
    ) -> None:
        """`give_up` ends the run without a verdict, and does not return."""
        self._rank, self._announce, self._note, self._give_up = rank, announce, note, give_up
        self._backends: dict[str, str] = {}  # by group, the one that the program asked for

    def new_group(self, name: str, members: tuple[int, ...], backend: str) -> None:
        self._backends[name] = backend
        if "nccl" in backend:
            self._note(RAN_ON_THE_CPU)
        self._announce(Collective("new_group", f" of ranks {list(members)}", name, members))

    def collective(
        self, op_name: str, arguments: Kwargs, group: dist.ProcessGroup, factor: object
    ) -> None:
        call = collective_of(op_name, arguments, group)
        backend = self._backends.get(group.group_name)
        use = CollectiveUse(self._rank, call, tensors_in(next(iter(arguments.values()))), factor)
        if call.name in _IN_PLACE and any(map(_has_gaps, use.outputs)):
            raise ValueError(
                f"{call.name} is given a tensor with gaps in its memory. Gloo would use the wrong "
                "elements in silence, and NCCL refuses it. Pass a .contiguous() copy"
            )
        for difference in DIFFERENCES:
            if difference.applies(use):
                self._meet(difference, backend)
        if backend == "nccl" and call.tag:
            arguments["tag"] = 0
        if backend != "gloo" and any(map(_is_float8, call.dtypes | {t.dtype for t in use.outputs})):
            arguments.update(replace(arguments, torch.Tensor, lambda t: t.view(torch.uint8)))
        self._announce(call._replace(ignores_tag=backend == "nccl"))

    def _meet(self, difference: BackendGap, backend: str | None) -> None:
        what = f"{difference.what}{quote_site(current_line())}"
        if difference is TAGS:
            self._note(f"NCCL ignores {what}: there, sends and receives pair up in their order.")
        elif difference.lacking == backend == "nccl":
            raise RuntimeError(f"NCCL does not support {difference.what}")
        elif difference.lacking == "nccl":
            self._note(f"On GPUs this would raise, as NCCL does not support {what}.")
        elif backend == "gloo":
            self._note(f"Gloo does not support {what}, though NCCL does.")
        else:
            self._give_up(f"NCCL takes {what}, but gloo does not, so the ranks could go no further")


def _has_gaps(tensor: torch.Tensor) -> bool:
    if tensor.is_sparse or not tensor.numel():
        return False
    return overlaps(tensor) or storage_span(tensor.shape, tensor.stride()) != tensor.numel()
