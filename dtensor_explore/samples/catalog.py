"""Finding samples for an op: in torch's OpInfo database, or from what torch does with those."""

import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ..capture import stand_ins
from ..capture.facts import facts_of
from ..errors import ExploreError, attempt, describe
from ..progress import Progress
from ..torchapi import opinfo, schemas
from ..torchapi.opinfo import OpInfo
from ..torchapi.trees import replace, tensors_in
from . import names, siblings
from .offered import Entry, inner_entries, most_telling

_SCANNED = 40  # samples of each OpInfo that are traced to learn which aten ops it reaches


def _entries(info: OpInfo, device: str, dtype: torch.dtype, in_place: bool) -> Iterator[Entry]:
    name, callee = (info.name + "_", info.inplace_variant) if in_place else (info.name, info.op)
    try:
        for args, kwargs in opinfo.calls(info, device, dtype):
            yield Entry(name, callee, args, kwargs)
    except Exception as error:
        yield Entry(name, callee, problem=f"OpInfo could not make its samples: {describe(error)}")


def _dtype_for(info: OpInfo, device: str, dtype: torch.dtype | None) -> torch.dtype | None:
    """Without a wish from the user: float32, or the nearest that the op takes."""
    usual = (torch.float32, torch.int64, torch.complex64, torch.float64, torch.int32, torch.bool)
    return next(
        (d for d in ((dtype,) if dtype else usual) if opinfo.supports(info, device, d)), None
    )


def _all_entries(
    infos: Sequence[OpInfo], device: str, dtype: torch.dtype | None, in_place: bool = False
) -> list[Entry]:
    usable = [(info, d) for info in infos if (d := _dtype_for(info, device, dtype))]
    if not usable:
        kind = torch.device(device).type
        known = sorted({str(d)[6:] for info in infos for d in info.supported_dtypes(kind)})
        raise ExploreError(
            f"OpInfo has no {dtype or 'float32'} samples of {infos[0].name} on {device}. "
            f"Its dtypes there: {', '.join(known) or 'none'}."
        )
    found = [entry for info, d in usable for entry in _entries(info, device, d, in_place)]
    return found or [Entry(infos[0].name, None, problem="OpInfo has no samples for it")]


@functools.cache
def reached_ops() -> dict[schemas.Overload, list[OpInfo]]:
    """For each aten op, the OpInfos whose first samples call it. This takes some seconds."""
    reached: dict[schemas.Overload, list[OpInfo]] = defaultdict(list)
    with Progress("Searching OpInfo", len(opinfo.database())) as progress:
        for info in opinfo.database():
            if dtype := _dtype_for(info, "cpu", None):
                entries = list(itertools.islice(_entries(info, "cpu", dtype, False), _SCANNED))
                if info.inplace_variant is not None:
                    entries += itertools.islice(_entries(info, "cpu", dtype, True), 4)
                for op in {call.op for entry in entries for call in entry.aten_calls()[0]}:
                    reached[op].append(info)
            progress.advance(1)
    return dict(reached)


def _named_infos(stem: str) -> tuple[list[OpInfo], bool]:
    """The OpInfos that are named after an aten op, and whether their in-place form is meant."""
    in_place, bare = names.in_place_infos(stem), stem.strip("_").removesuffix("_forward")
    return in_place or names.infos_for_stem(stem) or names.infos_for_stem(bare), bool(in_place)


def _reaching(ops: Iterable[schemas.Overload]) -> list[OpInfo]:
    return [info for op in sorted(ops, key=str) for info in reached_ops().get(op, ())][:8]


def _differentiated(entry: Entry) -> Entry:
    def call(*args: Any, **kwargs: Any) -> None:
        own = [
            t.requires_grad_()
            for t in tensors_in((args, kwargs))
            if t.is_floating_point() and t.is_leaf
        ]
        outputs = [t for t in tensors_in(entry.callee(*args, **kwargs)) if t.requires_grad]
        torch.autograd.grad(outputs, own, list(map(torch.randn_like, outputs)), allow_unused=True)

    return dataclasses.replace(entry, callee=call, made_by="autograd")


def _from_autograd(op: schemas.Overload, device: str, dtype: torch.dtype | None) -> list[Entry]:
    """The calls of a backward op that autograd makes for samples of its forward op."""
    stem = re.sub("(_dense)?_backward.*", "", schemas.stem(op))
    packets = filter(None, (names.aten_packet_for(name) for name in (stem, f"{stem}_forward")))
    forward = [each for packet in packets for each in schemas.overloads_of(packet)]
    for find in (lambda: _named_infos(stem)[0], lambda: _reaching(forward)):
        entries = attempt(_all_entries, infos, device, dtype) if (infos := find()) else None
        sound = [entry for entry in entries or () if not entry.problem]
        chosen = [sound[i] for i in most_telling(sound, 2 * _SCANNED)]
        found = inner_entries(list(map(_differentiated, chosen)), {op})
        if found := [entry for entry in found if not entry.problem]:
            return [
                dataclasses.replace(e, args=_detached(e.args), kwargs=_detached(e.kwargs))
                for e in found
            ]
    return []


def _detached(tree: Any) -> Any:
    return replace(tree, torch.Tensor, torch.Tensor.detach)


def _from_optimizers(op: schemas.Overload, device: str) -> list[Entry]:
    def step(kind: Any, options: dict[str, Any], *values: torch.Tensor) -> None:
        parameters = list(map(torch.nn.Parameter, values))
        optimizer = kind(parameters, fused=True, **options)
        for _ in range(2):  # the second has a state
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()

    kinds = [
        k for name, k in vars(torch.optim).items() if schemas.stem(op) == f"_fused_{name.lower()}_"
    ]
    choices = (
        {"lr": 0.5},
        {"lr": torch.tensor(0.5), "weight_decay": 0.25},
        {"lr": 0.5, "amsgrad": True},
    )
    entries = [
        Entry(
            str(op), step, (kind, options, torch.randn(4, 6, device=device)), made_by="torch.optim"
        )
        for kind in kinds
        for options in choices
    ]
    return [entry for entry in inner_entries(entries, {op}) if not entry.problem]


def _own_entries(
    op: schemas.Overload, device: str, dtype: torch.dtype | None, search: bool
) -> list[Entry]:
    """Calls of this very overload that torch's own code makes."""
    stem = schemas.stem(op)
    if op.namespace != "aten" or schemas.writes_out(op) or stand_ins.meaning_of(op):
        return []
    if stem.startswith("_fused_") and (found := _from_optimizers(op, device)):
        return found
    infos, in_place = (_reaching([op]), False) if search else _named_infos(stem)
    entries = (attempt(_all_entries, infos, device, dtype, in_place) or []) if infos else []
    found = inner_entries([entries[i] for i in most_telling(entries, 2 * _SCANNED)], {op})
    found = [entry for entry in found if not entry.problem]
    return found or (
        _from_autograd(op, device, dtype) if "_backward" in stem and not search else []
    )


_known = functools.lru_cache(maxsize=64)(_own_entries)


def derived_entries(op: schemas.Overload, device: str, dtype: torch.dtype | None) -> list[Entry]:
    """Calls of an overload that OpInfo's samples do not reach. Each says where it comes from."""
    if found := _known(op, device, dtype, False):
        return found
    for search in (False, True):
        for sibling in siblings.of(op):
            if found := siblings.adapted(op, _known(sibling, device, dtype, search)):
                return found
        if (
            not facts_of(op).trusting
            and not stand_ins.meaning_of(op)
            and (schemas.has_tag(op, "pointwise") or search)
            and (found := siblings.guessed(op, device, dtype))
        ):
            return found
    return []


def _operator_entries(operator: Any, device: str, dtype: torch.dtype | None) -> list[Entry]:
    overloads, stem = schemas.overloads_of(operator), schemas.stem(operator)
    ops = set(overloads)
    if str(operator).startswith("aten."):
        infos, in_place = _named_infos(stem)
        # OpInfo never passes out=, nor calls a foreach op, so there is no use in searching it.
        unreached = all(map(schemas.writes_out, ops)) or re.match("_foreach|_fused", stem)
        entries = _all_entries(infos, device, dtype, in_place) if infos else []
        if found := inner_entries(entries, ops):
            return found
        if entries and all(map(schemas.is_composite, ops)):
            return entries  # no trace can show an op that torch turns into others first
        others = [] if unreached else _reaching(ops)
        if found := others and inner_entries(_all_entries(others, device, dtype), ops):
            return found
    if str(operator).startswith(("aten.", "prims.")):
        wanted = [op for op in overloads if not schemas.writes_out(op)] or overloads
        if found := [entry for op in wanted for entry in derived_entries(op, device, dtype)]:
            return found
    raise ExploreError(
        f"OpInfo has no samples that call {operator}, and none could be derived. Pass its arguments, "
        "as in explore(op, x, y), or several calls with samples=[(x, y), ...]."
    )


def entries_for(op: Any, device: str, dtype: torch.dtype | None) -> list[Entry]:
    """Every call that OpInfo has for a name, a torch function, a packet or an overload."""
    if schemas.is_operator(op):
        return _operator_entries(op, device, dtype)
    name = op if isinstance(op, str) else names.name_of_function(op)
    if name not in names.all_names() and (operator := names.operator_named(name)) is not None:
        return _operator_entries(operator, device, dtype)
    if infos := names.infos_named(name):
        return _all_entries(infos, device, dtype)
    if infos := names.in_place_infos(name):
        return _all_entries(infos, device, dtype, in_place=True)
    if (operator := names.aten_packet_for(name)) is not None:
        return _operator_entries(operator, device, dtype)
    raise names.unknown(name)


def aten_ops_of(op: Any) -> set[schemas.Overload]:
    """The ops that stand for a whole call of this one in its first samples."""
    traces = [entry.aten_calls()[0] for entry in entries_for(op, "cpu", None)[:_SCANNED]]
    return {calls[0].op for calls in traces if len(calls) == 1}
