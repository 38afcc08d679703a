"""Finding calls of an op: in torch's OpInfo database, or from what torch does with those."""

import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ..calls import stand_ins
from ..calls.call import Call
from ..calls.facts import facts_of
from ..errors import ExploreError, describe
from ..progress import Progress
from ..torchapi import opinfo, schemas
from ..torchapi.opinfo import OpInfo
from ..torchapi.schemas import Overload
from ..torchapi.trees import tensors_in
from . import siblings
from .names import NamedOp, infos_for_stem
from .offered import aten_calls, inner_calls, most_telling

Dtype = torch.dtype | None  # None for float32, or the nearest that the op takes
_SCANNED = 40  # samples of each OpInfo that are traced to learn which aten ops it reaches
_USUAL = (torch.float32, torch.int64, torch.complex64, torch.float64, torch.int32, torch.bool)


def calls_for(op: Any, device: str, dtype: Dtype) -> list[Call]:
    """Every call that OpInfo has for a name, a torch function, a packet or an overload."""
    named = NamedOp(op)
    infos, in_place = named.opinfos
    if not infos:
        return _operator_calls(named.operator, device, dtype)
    _require_dtype(infos, device, dtype)
    return _opinfo_calls(infos, device, dtype, in_place)


def aten_ops_of(op: Any) -> list[list[Overload]]:
    """For each of the op's first samples, the aten ops that it turns into."""
    calls = calls_for(op, "cpu", None)[:_SCANNED]
    return [[each.op for each in aten_calls(call)[0]] for call in calls]


def _dtype_for(info: OpInfo, device: str, dtype: Dtype) -> Dtype:
    wanted = (dtype,) if dtype else _USUAL
    return next((each for each in wanted if opinfo.supports(info, device, each)), None)


def _require_dtype(infos: Sequence[OpInfo], device: str, dtype: Dtype) -> None:
    if infos and not any(_dtype_for(info, device, dtype) for info in infos):
        dtypes = {d for info in infos for d in info.supported_dtypes(torch.device(device).type)}
        known = ", ".join(sorted(str(each).removeprefix("torch.") for each in dtypes))
        raise ExploreError(
            f"OpInfo has no {dtype or 'float32'} samples of {infos[0].name} on {device}. "
            f"Its dtypes there: {known or 'none'}."
        )


def _calls_of_info(info: OpInfo, device: str, dtype: Dtype, in_place: bool) -> Iterator[Call]:
    name, callee = (info.name + "_", info.inplace_variant) if in_place else (info.name, info.op)
    dtype = _dtype_for(info, device, dtype)
    try:
        for args, kwargs in opinfo.calls(info, device, dtype) if dtype else ():
            yield Call.of(callee, args, kwargs, name=name)
    except Exception as error:
        problem = f"OpInfo could not make its samples: {describe(error)}"
        yield Call.of(callee, name=name, problem=problem)


def _opinfo_calls(
    infos: Sequence[OpInfo], device: str, dtype: Dtype, in_place: bool = False
) -> list[Call]:
    found = [call for info in infos for call in _calls_of_info(info, device, dtype, in_place)]
    if infos and not found:
        return [Call.of(None, name=infos[0].name, problem="OpInfo has no samples for it")]
    return found


def _operator_calls(operator: Any, device: str, dtype: Dtype) -> list[Call]:
    """From the OpInfos of its name, else from any that reach it, else derived."""
    ops, stem = schemas.overloads_of(operator), schemas.stem(operator)
    namespace = str(operator).partition(".")[0]
    found: list[Call] = []
    if namespace == "aten":
        infos, in_place = infos_for_stem(stem)
        _require_dtype(infos, device, dtype)
        calls = _opinfo_calls(infos, device, dtype, in_place)
        found = inner_calls(calls, ops)
        if not found and all(map(schemas.is_composite, ops)):
            found = calls  # no trace can show an op that torch turns into others first
        # OpInfo never passes out=, nor calls a foreach op, so there is no use in searching it.
        unreached = all(map(schemas.writes_out, ops)) or re.match("_foreach|_fused", stem)
        if not found and not unreached:
            _require_dtype(_reaching(ops), device, dtype)
            found = inner_calls(_opinfo_calls(_reaching(ops), device, dtype), ops)
    if not found and namespace in ("aten", "prims"):
        wanted = [op for op in ops if not schemas.writes_out(op)] or ops
        found = [call for op in wanted for call in derived_calls(op, device, dtype)]
    if not found:
        raise ExploreError(
            f"OpInfo has no samples that call {operator}, and none could be derived. Pass its "
            "arguments, as in explore(op, x, y), or several calls with samples=[(x, y), ...]."
        )
    return found


@functools.cache
def reached_ops() -> dict[Overload, list[OpInfo]]:
    """For each aten op, the OpInfos whose first samples call it. This takes some seconds."""
    reached: dict[Overload, list[OpInfo]] = defaultdict(list)
    with Progress("Searching OpInfo", len(opinfo.database())) as progress:
        for info in opinfo.database():
            calls = list(itertools.islice(_calls_of_info(info, "cpu", None, False), _SCANNED))
            if info.inplace_variant is not None:
                calls += itertools.islice(_calls_of_info(info, "cpu", None, True), 4)
            for op in {each.op for call in calls for each in aten_calls(call)[0]}:
                reached[op].append(info)
            progress.advance(1)
    return dict(reached)


def _reaching(ops: Iterable[Overload]) -> list[OpInfo]:
    return [info for op in sorted(ops, key=str) for info in reached_ops().get(op, ())][:8]


def derived_calls(op: Overload, device: str, dtype: Dtype) -> list[Call]:
    """Calls of an overload that OpInfo's samples do not reach. Each says where it comes from."""
    found = _made_by_torch(op, device, dtype, False)
    can_guess = not facts_of(op).trusting and not stand_ins.meaning_of(op)
    for search in (False, True):  # a search of all of OpInfo is slow, so it comes last
        for sibling in siblings.of(op):
            found = found or siblings.adapted(op, _made_by_torch(sibling, device, dtype, search))
        if can_guess and (search or schemas.has_tag(op, "pointwise")):
            found = found or siblings.guessed(op, device, dtype)
    return found


@functools.lru_cache(maxsize=64)
def _made_by_torch(op: Overload, device: str, dtype: Dtype, search: bool) -> list[Call]:
    """Calls of this very overload that torch's own code makes."""
    stem = schemas.stem(op)
    if op.namespace != "aten" or schemas.writes_out(op) or stand_ins.meaning_of(op):
        return []
    found = _from_optimizers(op, device)
    if not found:
        infos, in_place = (_reaching([op]), False) if search else infos_for_stem(stem)
        found = _calls_inside(_opinfo_calls(infos, device, dtype, in_place), op)
    if not found and "_backward" in stem and not search:
        found = _from_autograd(op, device, dtype)
    return found


def _calls_inside(calls: Sequence[Call], op: Overload) -> list[Call]:
    chosen = [calls[i] for i in most_telling(calls, 2 * _SCANNED)]
    return [call for call in inner_calls(chosen, {op}) if not call.problem]


def _from_autograd(op: Overload, device: str, dtype: Dtype) -> list[Call]:
    """The calls of a backward op that autograd makes for samples of its forward op."""

    @functools.cache
    def with_backward(callee: Any) -> Any:
        return functools.partial(_forward_and_backward, callee)

    def from_infos(infos: Sequence[OpInfo]) -> list[Call]:
        differentiated = [
            dataclasses.replace(call, callee=with_backward(call.callee), made_by="autograd")
            for call in _opinfo_calls(infos, device, dtype)
            if not call.problem
        ]
        return _calls_inside(differentiated, op)

    stem = re.sub("(_dense)?_backward.*", "", schemas.stem(op))
    packets = filter(None, (NamedOp(name).operator for name in (stem, f"{stem}_forward")))
    forward = [each for packet in packets for each in schemas.overloads_of(packet)]
    found = from_infos(infos_for_stem(stem)[0]) or from_infos(_reaching(forward))
    return [call.with_tensors(dict(enumerate(t.detach() for t in call.tensors))) for call in found]


def _forward_and_backward(callee: Any, /, *args: Any, **kwargs: Any) -> None:
    leaves = [t for t in tensors_in((args, kwargs)) if t.is_floating_point() and t.is_leaf]
    for leaf in leaves:
        leaf.requires_grad_()
    outputs = [t for t in tensors_in(callee(*args, **kwargs)) if t.requires_grad]
    torch.autograd.grad(outputs, leaves, list(map(torch.randn_like, outputs)), allow_unused=True)


def _from_optimizers(op: Overload, device: str) -> list[Call]:
    """The calls of a fused op that its optimizer makes."""

    def two_steps(kind: Any, options: dict[str, Any], value: torch.Tensor) -> None:
        parameter = torch.nn.Parameter(value)
        optimizer = kind([parameter], fused=True, **options)
        for _ in range(2):  # the second has a state
            parameter.grad = torch.randn_like(parameter)
            optimizer.step()

    choices = (
        {"lr": 0.5},
        {"lr": torch.tensor(0.5), "weight_decay": 0.25},
        {"lr": 0.5, "amsgrad": True},
    )
    calls = [
        Call.of(two_steps, (kind, each, torch.randn(4, 6, device=device)), made_by="torch.optim")
        for name, kind in vars(torch.optim).items()
        if schemas.stem(op) == f"_fused_{name.lower()}_"
        for each in choices
    ]
    return [call for call in inner_calls(calls, {op}) if not call.problem]
