"""Calls that are on offer as samples: capturing one, looking inside it, and choosing among them."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ..calls.call import Call, refs_in
from ..calls.copies import is_dense, same_values, snapshot
from ..calls.sample import Sample, as_aten_call, capture, refused, show_arguments
from ..calls.trace import Trace, record
from ..errors import describe
from ..torchapi.trees import leaves

LARGE = 2**14  # elements; such samples come last
_MOST_RANKED = 128  # samples; choosing more by novelty is slow, and gains little


def sample_of(call: Call) -> Sample:
    """Run the call. One that cannot be used gives an untestable sample, which says why."""
    text = show_arguments(call.args, call.kwargs)
    if call.problem or not all(map(is_dense, call.tensors)):
        why = call.problem or "sparse, nested and quantized tensors have no placements"
        return refused(call.name, text, call.tensors, why)
    try:
        sample = capture(call.function, call.tensors, name=call.name, args=text)
        if sample.single:
            return as_aten_call(sample)
        return sample if sample.traits.untestable else _without_wrapper(sample)
    except Exception as error:
        return refused(call.name, text, call.tensors, f"the op rejects it: {describe(error)}")


def _without_wrapper(sample: Sample) -> Sample:
    """Prefer the bare torch calls to OpInfo's wrappers, which reseed and are slow."""
    if sample.program.reads_values:
        return sample
    bare = dataclasses.replace(sample, function=None)
    wrapped, plain = sample.run(sample.tensors), bare.run(sample.tensors)
    faithful = len(wrapped) == len(plain) and all(map(same_values, wrapped, plain))
    return bare if faithful else sample


def aten_calls(call: Call) -> tuple[list[Call], str]:
    """What the call turns into, and why it stopped early if it did."""
    if call.problem:
        return [], call.problem
    trace, tensors = Trace(), list(map(snapshot, call.tensors))
    try:
        record(lambda: call(tensors), tensors, trace, copy_arguments=True)
    except Exception as error:
        return trace.calls, f"the op rejects it: {describe(error)}"
    return trace.calls, ""


def inner_calls(calls: Sequence[Call], ops: Collection[Any] | None = None) -> list[Call]:
    """The aten calls inside these calls, each distinct one once; only those of `ops` if given.
    If there are any, a call that raises stays among them, so that the table says why."""
    found: dict[str, Call] = {}
    failed: dict[str, Call] = {}
    for call in calls:
        traced, problem = aten_calls(call)
        if problem:
            failed.setdefault(problem, dataclasses.replace(call, problem=problem))
        for each in traced:
            if ops is not None and each.op not in ops:
                continue
            inner = dataclasses.replace(each, result=None, name=str(each.op), made_by=call.made_by)
            if inner.tensors:
                outline = inner.filled_with(list(map(_outline, inner.tensors)))
                found.setdefault(repr((each.op, outline)), inner)
    return [*found.values(), *failed.values()] if found else []


def _outline(tensor: torch.Tensor) -> Any:
    return (tensor.dtype, tensor.shape, tensor.stride()) if is_dense(tensor) else tensor.layout


def _features(call: Call) -> set[Any]:
    """What sets a call apart from others: its ranks, odd sizes and arguments."""
    tensors = list(filter(is_dense, call.tensors))
    found: set[Any] = {call.callee, tuple(t.ndim for t in tensors)}
    for i, t in enumerate(tensors):
        found |= {(i, "unit", 1 in t.shape), (i, "odd", any(n % 2 for n in t.shape))}
    for key, value in [*enumerate(call.args), *call.kwargs.items()]:
        if not refs_in(value):
            found.add((key, repr([v for v in leaves(value) if not callable(v)])[:40]))
    return found


def _weight(call: Call) -> float:
    """Empty and large calls are the last resort, and those of single elements show little."""
    sizes = [t.numel() for t in call.tensors if is_dense(t)]
    if not sizes or not all(0 < size <= LARGE for size in sizes):
        return 0.001
    return 1 if max(sizes) > 1 else 0.2


def most_telling(calls: Sequence[Call], count: int) -> list[int]:
    """The positions of `count` calls that differ the most in ranks, sizes and arguments,
    the most telling first."""
    features, weights = list(map(_features, calls)), list(map(_weight, calls))
    seen: Counter[Any] = Counter()
    waiting, chosen = list(range(len(calls))), []
    for _ in range(min(count, _MOST_RANKED, len(calls))):
        best = max(waiting, key=lambda i: weights[i] * sum(0.25 ** seen[f] for f in features[i]))
        waiting.remove(best)
        chosen.append(best)
        seen.update(features[best])
    return (chosen + waiting)[:count]
