"""What one run of a call reveals about it."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..torchapi import schemas
from ..torchapi.trees import leaves, tensors_in, unreadable_in
from . import guards
from .call import Call, refs_in
from .facts import ROLES, coarsest, facts_of, is_half, is_inexact, role_of, size_parameter
from .trace import Trace, looked_into


class Meta(NamedTuple):
    """The shape and dtype of one output."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Traits:
    """What one run of a call reveals about it, and so which trials it can take."""

    outputs: tuple[Meta, ...] = ()
    roles: tuple[str, ...] = ()  # what each input holds: one of `facts.ROLES`
    scalars: tuple[float, ...] = ()  # numbers in the arguments, where behaviour may change
    ignored: tuple[int, ...] = ()  # an index that stands for none, as `ignore_index` does
    overwritten: tuple[tuple[int, int], ...] = ()  # each output that is an `out=` input, and which
    written_outputs: tuple[tuple[int, int], ...] = ()  # the same for the inputs of in-place ops too
    eps: float = 0.0  # of the coarsest floating-point type that the call touches
    casts_to_half: bool = False  # whether it asks for half precision itself
    ops: tuple[schemas.Overload, ...] = ()  # its aten calls, in order
    takes_non_finite: bool = False  # whether its kernels are of kinds that are safe on NaN and inf
    ends_in_sizes: bool = False  # whether only its last aten call is told the output's shape
    guarded: bool = False  # whether a kernel needs its inputs checked first
    doubted: bool = False  # whether even the sample's own call fails a general check
    compiles: bool = False  # whether it calls a function under torch.compile
    unread: tuple[str, ...] = ()  # the types of the results that cannot be compared
    random: bool = False  # whether it draws random numbers
    untestable: str = ""  # why there is nothing to compare, if so

    @property
    def resizable(self) -> bool:
        """False if an input holds values that are only safe with the sample's own shapes."""
        return not {"fixed", "unchecked"} & set(self.roles)


def _takes_sizes(call: Call) -> bool:
    result = call.result
    return isinstance(result, torch.Tensor) and bool(
        size_parameter(call.op, call.args, call.kwargs, result.shape)
    )


def _roles(calls: Sequence[Call], inputs: Sequence[torch.Tensor]) -> tuple[str, ...]:
    roles = ["data"] * len(inputs)
    origins = {id(tensor): {i} for i, tensor in enumerate(inputs)}
    for call in calls:
        feeding: set[int] = set()
        for name, value in call.named.items():
            for tensor in tensors_in(value):
                role = role_of(call.op, name, tensor)
                for i in origins.get(id(tensor), ()):
                    if role == "data":
                        feeding.add(i)
                    roles[i] = max(roles[i], role, key=ROLES.index)
        # Follow a tensor through views and integer arithmetic, but not into argmax and its like.
        if facts_of(call.op).copies:
            carried = feeding
        elif schemas.has_tag(call.op, "pointwise"):
            carried = {i for i in feeding if not is_inexact(inputs[i].dtype)}
        else:
            carried = set()
        for tensor in tensors_in(call.result):
            origins.setdefault(id(tensor), set()).update(
                i for i in carried if is_inexact(inputs[i].dtype) == is_inexact(tensor.dtype)
            )
    pairs = zip(roles, inputs, strict=True)
    return tuple("data" if tensor.dtype == torch.bool else role for role, tensor in pairs)


def _scalars(calls: Sequence[Call]) -> tuple[float, ...]:
    found: set[float] = set()
    for call in calls:
        named = call.named
        for parameter in schemas.parameters(call.op):
            if re.search("number|float|Tensor", parameter.type):
                found.update(v for v in leaves(named[parameter.name]) if type(v) in (int, float))
    return tuple(sorted(v for v in found if math.isfinite(v) and v not in (0, 1))[:16])


def _ignored(calls: Sequence[Call]) -> tuple[int, ...]:
    named = [call.named for call in calls]
    found = {each["ignore_index"] for each in named if "ignore_index" in each}
    found |= {each["padding_idx"] for each in named if (each.get("padding_idx") or -1) >= 0}
    # Any other index of the call would be out of range with such a value.
    return tuple(found) if len(found) == 1 else ()


def _overwritten(
    calls: Sequence[Call], inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> tuple[tuple[int, int], ...]:
    buffers = {id(t) for c in calls if schemas.writes_out(c.op) for t in tensors_in(c.result)}
    pairs = itertools.product(enumerate(outputs), enumerate(inputs))
    return tuple((k, i) for (k, made), (i, given) in pairs if made is given and id(made) in buffers)


def _written_outputs(
    calls: Sequence[Call], inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> tuple[tuple[int, int], ...]:
    """An op that only changes a view, such as `t_`, may change the placement with it."""
    writing = [c for c in calls if facts_of(c.op).written and not facts_of(c.op).aliases]
    written = {id(t) for c in writing for t in schemas.written_tensors(c.op, *c.given)}
    pairs = itertools.product(enumerate(outputs), enumerate(inputs))
    return tuple((k, i) for (k, made), (i, given) in pairs if made is given and id(made) in written)


def _casts_to_integer(call: Call) -> bool:
    """Which is undefined for NaN and inf."""
    dtype = call.kwargs.get("dtype")
    return dtype not in (None, torch.bool) and not is_inexact(dtype)


def _casts_to_half(call: Call) -> bool:
    dtypes = [leaf for leaf in leaves((call.args, call.kwargs)) if isinstance(leaf, torch.dtype)]
    return bool(refs_in(call.args)) and any(map(is_half, dtypes))


def read_traits(
    trace: Trace,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    untestable: str,
) -> Traits:
    calls = trace.calls
    inner = calls
    if not untestable:
        inner = [each for call in calls for each in looked_into(call)]
    both = list({id(call): call for call in (*calls, *inner)}.values())
    dtypes = {t.dtype for t in [*inputs, *tensors_in([call.result for call in both])]}
    roles = _roles(both, inputs)
    told_sizes = [] if untestable else [i for i, call in enumerate(calls) if _takes_sizes(call)]
    return Traits(
        outputs=tuple(Meta(tuple(t.shape), t.dtype) for t in outputs if not t.is_nested),
        roles=roles,
        scalars=_scalars(both),
        overwritten=_overwritten(calls, inputs, outputs),
        written_outputs=_written_outputs(calls, inputs, outputs),
        ignored=_ignored(inner),
        eps=coarsest(dtypes, default=0.0),
        casts_to_half=any(map(_casts_to_half, both)),
        ops=tuple(call.op for call in calls),
        takes_non_finite=all(
            facts_of(c.op).takes_non_finite and not _casts_to_integer(c) for c in inner
        ),
        ends_in_sizes=len(outputs) == 1 and told_sizes == [len(calls) - 1],
        guarded=any(guards.applies_to(call.op) for call in calls)
        or any(map(guards.on_accelerator, inputs)),
        doubted=trace.doubted,
        compiles=trace.compiles,
        unread=tuple(unreadable_in(trace.result)),
        random=bool(trace.random),
        untestable=untestable,
    )
