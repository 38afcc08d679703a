"""Samples from torch's OpInfo database."""

import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import ExploreError, describe
from ..internals import opinfo, schemas
from ..internals.opinfo import OpInfo
from ..internals.trace import AtenCall, Trace, record, snapshot
from ..internals.trees import leaves, replace, tensors_in
from ..progress import Progress
from . import names
from .sample import Sample, as_aten_call, capture, is_dense, refused, same_values, show_arguments
from .user import bind

_LARGE = 2**14  # elements; such samples come last
_RANKED = 128  # samples; choosing more by novelty is slow, and gains little
_SCANNED = 40  # samples of each OpInfo that are traced to learn which aten ops it reaches


@dataclass(frozen=True)
class Entry:
    """One call that OpInfo offers, not yet captured."""

    name: str
    callee: Any
    args: tuple[Any, ...] = ()
    kwargs: Any = None
    problem: str = ""

    def capture(self) -> Sample:
        call, tensors = bind(self.callee, self.args, self.kwargs or {})
        text = show_arguments(self.args, self.kwargs or {})
        if self.problem or not all(map(is_dense, tensors)):
            why = self.problem or "sparse, nested and quantized tensors have no placements"
            return refused(self.name, text, tensors, why)
        try:
            sample = capture(call, tensors, name=self.name, args=text)
            if sample.single:
                return as_aten_call(sample)
            return sample if sample.traits.untestable else _without_wrapper(sample)
        except Exception as error:
            return refused(self.name, text, tensors, f"the op rejects it: {describe(error)}")

    def aten_calls(self) -> tuple[list[AtenCall], str]:
        """What the call turns into, and why it stopped early if it did."""
        if self.problem:
            return [], self.problem
        trace = Trace()
        args, kwargs = replace((self.args, self.kwargs or {}), torch.Tensor, snapshot)
        try:
            record(lambda: self.callee(*args, **kwargs), tensors_in((args, kwargs)), trace, 0, True)
        except Exception as error:
            return trace.calls, f"the op rejects it: {describe(error)}"
        return trace.calls, ""


def _without_wrapper(sample: Sample) -> Sample:
    """Prefer the bare torch calls to OpInfo's wrappers, which reseed and are slow."""
    if sample.program.reads_values:
        return sample
    bare = dataclasses.replace(sample, function=None)
    wrapped, plain = sample.run(sample.tensors), bare.run(sample.tensors)
    faithful = len(wrapped) == len(plain) and all(map(same_values, wrapped, plain))
    return bare if faithful else sample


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


def inner_entries(entries: Sequence[Entry], ops: Any = None) -> list[Entry]:
    """The aten calls inside these entries, each distinct one once; only those of `ops` if given.
    If there are any, an entry that raises stays among them, so that the table says why."""
    found: dict[str, Entry] = {}
    failed: dict[str, Entry] = {}
    for entry in entries:
        calls, problem = entry.aten_calls()
        if problem:
            failed.setdefault(problem, dataclasses.replace(entry, problem=problem))
        for call in calls:
            if (ops is None or call.op in ops) and tensors_in((call.args, call.kwargs)):
                outline = replace((call.args, call.kwargs), torch.Tensor, _outline)
                inner = Entry(str(call.op), call.op, call.args, call.kwargs)
                found.setdefault(repr((call.op, outline)), inner)
    return [*found.values(), *failed.values()] if found else []


def _outline(tensor: torch.Tensor) -> Any:
    return (tensor.dtype, tensor.shape, tensor.stride()) if is_dense(tensor) else tensor.layout


def _operator_entries(operator: Any, device: str, dtype: torch.dtype | None) -> list[Entry]:
    ops, stem = set(schemas.overloads_of(operator)), schemas.stem(operator)
    if str(operator).startswith("aten."):
        in_place = names.in_place_infos(stem)
        bare = stem.strip("_").removesuffix("_forward")
        infos = in_place or names.infos_for_stem(stem) or names.infos_for_stem(bare)
        entries = _all_entries(infos, device, dtype, bool(in_place)) if infos else []
        if found := inner_entries(entries, ops):
            return found
        if entries and all(map(schemas.is_composite, ops)):
            return entries  # no trace can show an op that torch turns into others first
        others = [i for op in sorted(ops, key=str) for i in reached_ops().get(op, ())]
        if found := others and inner_entries(_all_entries(others[:8], device, dtype), ops):
            return found
    raise ExploreError(
        f"OpInfo has no samples that call {operator}. Pass its arguments, as in "
        "explore(op, x, y), or several calls with samples=[(x, y), ...]."
    )


def entries_for(op: Any, device: str, dtype: torch.dtype | None) -> list[Entry]:
    """Every call that OpInfo has for a name, a torch function, a packet or an overload."""
    if schemas.is_overload(op) or schemas.is_packet(op):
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


def _features(entry: Entry) -> set[Any]:
    tensors = [t for t in tensors_in((entry.args, entry.kwargs)) if is_dense(t)]
    found: set[Any] = {entry.callee, tuple(t.ndim for t in tensors)}
    for i, t in enumerate(tensors):
        found |= {(i, "unit", 1 in t.shape), (i, "odd", any(n % 2 for n in t.shape))}
    for key, value in [*enumerate(entry.args), *(entry.kwargs or {}).items()]:
        if not tensors_in(value):
            found.add((key, repr([v for v in leaves(value) if not callable(v)])[:40]))
    return found


def varied(entries: Sequence[Entry], count: int) -> list[int]:
    """The positions of `count` entries that differ the most in ranks, sizes and arguments,
    the most telling first."""
    features = [_features(entry) for entry in entries]
    worth = []
    for entry in entries:
        tensors = [t for t in tensors_in((entry.args, entry.kwargs)) if is_dense(t)]
        usable = bool(tensors) and all(0 < t.numel() <= _LARGE for t in tensors)
        worth.append(0.001 if not usable else 1 if any(t.numel() > 1 for t in tensors) else 0.2)
    seen: Counter[Any] = Counter()
    waiting, chosen = list(range(len(entries))), []
    for _ in range(min(count, _RANKED)):
        best = max(waiting, key=lambda i: worth[i] * sum(0.25 ** seen[f] for f in features[i]))
        waiting.remove(best)
        chosen.append(best)
        seen.update(features[best])
    return (chosen + waiting)[:count]
