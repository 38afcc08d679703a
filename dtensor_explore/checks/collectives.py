"""Reading a call of one of c10d's ops as a collective."""

from typing import Any

import torch
import torch.distributed as dist

from ..ranks.matching import Collective
from ..torchapi.trees import tensors_in

# From a part of the name of an op of c10d to the name that users know.
_COLLECTIVE_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    **{n: n for n in ("reduce_scatter", "reduce", "gather", "scatter", "broadcast")},
    **{n: n for n in ("barrier", "send", "recv")},
}


def _bytes(tensor: torch.Tensor) -> int:
    return tensor._indices().nbytes + tensor._values().nbytes if tensor.is_sparse else tensor.nbytes


def _split_bytes(tensors: Any, rows: list[int] | None, count: int) -> tuple[int, ...]:
    """How many bytes of one side of an all-to-all belong to each rank."""
    if isinstance(tensors, list):
        return tuple(tensor.nbytes for tensor in tensors)
    if not rows:
        return (tensors.nbytes // count,) * count
    return tuple(tensors.nbytes // max(1, len(tensors)) * each for each in rows)


def collective_of(op_name: str, arguments: dict[str, Any], group: Any) -> Collective:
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
    if "root_rank" in arguments:
        direction = "to" if name in ("reduce", "gather") else "from"
        signature = f" {direction} rank {members[arguments['root_rank']]}{signature}"
    if "reduce_op" in arguments:
        reduction = dist.ReduceOp.RedOpType(arguments["reduce_op"].op())
        signature = f"({reduction.name.lower()}){signature}"
    return call._replace(signature=signature)
