"""Calls that are on offer as samples but not yet captured, and choosing among them."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..capture.copies import is_dense, same_values, snapshot
from ..capture.sample import Sample, as_aten_call, capture, refused, show_arguments
from ..capture.trace import AtenCall, Trace, record
from ..capture.user import bind
from ..errors import describe
from ..torchapi.trees import leaves, replace, tensors_in

_LARGE = 2**14  # elements; such samples come last
_RANKED = 128  # samples; choosing more by novelty is slow, and gains little


@dataclass(frozen=True)
class Entry:
    name: str
    callee: Any
    args: tuple[Any, ...] = ()
    kwargs: Any = None
    problem: str = ""
    made_by: str = ""  # where it comes from, if not straight from OpInfo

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
                inner = Entry(str(call.op), call.op, call.args, call.kwargs, made_by=entry.made_by)
                found.setdefault(repr((call.op, outline)), inner)
    return [*found.values(), *failed.values()] if found else []


def _outline(tensor: torch.Tensor) -> Any:
    return (tensor.dtype, tensor.shape, tensor.stride()) if is_dense(tensor) else tensor.layout


def _features(entry: Entry) -> set[Any]:
    tensors = [t for t in tensors_in((entry.args, entry.kwargs)) if is_dense(t)]
    found: set[Any] = {entry.callee, tuple(t.ndim for t in tensors)}
    for i, t in enumerate(tensors):
        found |= {(i, "unit", 1 in t.shape), (i, "odd", any(n % 2 for n in t.shape))}
    for key, value in [*enumerate(entry.args), *(entry.kwargs or {}).items()]:
        if not tensors_in(value):
            found.add((key, repr([v for v in leaves(value) if not callable(v)])[:40]))
    return found


def most_telling(entries: Sequence[Entry], count: int) -> list[int]:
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
    for _ in range(min(count, _RANKED, len(entries))):
        best = max(waiting, key=lambda i: worth[i] * sum(0.25 ** seen[f] for f in features[i]))
        waiting.remove(best)
        chosen.append(best)
        seen.update(features[best])
    return (chosen + waiting)[:count]
