"""Calls that are on offer as samples: capturing them, choosing among them, and adapting them to
an op's foreach, in-place, `out=` and scalar forms.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ..calls import stand_ins
from ..calls.call import Call, refs_in
from ..calls.copies import is_dense, same_values, snapshot
from ..calls.facts import names_dims
from ..calls.sample import Sample, as_aten_call, capture, refused_sample, show_arguments
from ..calls.trace import Trace, record
from ..errors import Refused, attempt, describe
from ..torchapi import schemas
from ..torchapi.schemas import Overload, Parameter
from ..torchapi.trees import Kwargs, leaves, replace, tensors_in

LARGE = 2**14  # elements; such samples come last
_MOST_RANKED = 128  # samples; choosing more by novelty is slow, and gains little


def sample_of(call: Call) -> Sample:
    """Run the call. One that cannot be used gives an untestable sample, which says why."""
    text = show_arguments(call.args, call.kwargs)
    if call.problem or not all(map(is_dense, call.tensors)):
        why = call.problem or "sparse, nested and quantized tensors have no placements"
        return refused_sample(call.name, text, call.tensors, why)
    try:
        sample = capture(call.function, call.tensors, name=call.name, args=text)
        if sample.single:
            return as_aten_call(sample)
        return sample if sample.traits.untestable else _without_wrapper(sample)
    except Exception as error:
        return refused_sample(
            call.name, text, call.tensors, f"the op rejects it: {describe(error)}"
        )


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
                found.setdefault(inner.key, inner)
    return [*found.values(), *failed.values()] if found else []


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


def most_varied_calls(calls: Sequence[Call], count: int) -> list[int]:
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


_MOST_CALLS = 12
# Torch names these ops' relatives, or their arguments, otherwise.
_RENAMED_OPS = (
    (r"^_foreach_|_functional$|_no_training$|^_fused_(?=rms)", ""),
    (r"^__i?(.*shift)__$", r"bitwise_\1"),
    (r"^__i?(and|or|xor)__$", r"bitwise_\1"),
    (r"_lshift", "_left_shift"),
    (r"_rshift", "_right_shift"),
    (r"^(_upsample_)(bicubic|lanczos)(2d_aa)", r"\1bilinear\3"),
    (r"(flash|efficient|cudnn)_attention", "flash_attention_for_cpu"),
    (r"^rms_norm_backward", "native_layer_norm_backward"),
)
_RENAMED_ARGUMENTS = {"attn_bias": "attn_mask", "grad_out_": "grad_out"}
_USUAL_VALUES = {
    "bool": True,
    "float": 0.5,
    "ScalarType": torch.float64,
    "List[int]": [0],
    "List[bool]": [True] * 4,
}


def relatives_of(op: Overload) -> list[Overload]:
    """The op's relatives. Those with the most arguments in common come first."""
    stem = plain = schemas.stem(op)
    for pattern, text in _RENAMED_OPS:
        plain = re.sub(pattern, text, plain)
    bare = plain.removesuffix("_")
    unbounded = bare.removesuffix("_max").removesuffix("_min")
    stems = [stem, stem.removesuffix("_"), bare, f"{bare}_", f"special_{bare}", unbounded]
    packets = filter(None, (schemas.find_operator(f"aten.{each}") for each in dict.fromkeys(stems)))
    found = [
        each
        for packet in packets
        for each in schemas.overloads_of(packet)
        if each is not op and not schemas.writes_out(each) and not _is_foreach(each)
    ]
    own = {(p.name, p.type) for p in _inputs(op)}
    return sorted(found, key=lambda each: len(own ^ {(p.name, p.type) for p in _inputs(each)}))


def adapt_calls(op: Overload, calls: Sequence[Call]) -> list[Call]:
    """Calls of the op, from those of one relative."""
    found: list[Call] = []
    for i in most_varied_calls(calls, 3 * _MOST_CALLS):
        if not all(is_dense(t) and 0 < t.numel() < LARGE for t in calls[i].tensors):
            continue
        for theirs in aten_calls(calls[i])[0][:1]:
            list_length = 1 + len(found) % 2 if _is_foreach(op) else 0
            call = attempt(_adapt_call, op, theirs, list_length)
            if call:
                found.append(call)
        if len(found) == _MOST_CALLS:
            break
    return found


def calls_from_schema(op: Overload, device: str, dtype: torch.dtype | None) -> list[Call]:
    """Calls from the schema alone, for an op whose kernel checks its arguments."""
    found: list[Call] = []
    for each in [dtype] if dtype else [torch.float32, torch.int64]:
        for shape in ((4, 6), (5, 2, 3)):
            scattered = torch.arange(torch.Size(shape).numel(), device=device) * 7 % 11
            like = (scattered // 2 + 1).reshape(shape).to(each)
            length = int(_is_foreach(op))
            named = {
                p.name: _convert_argument(_guess(p, like), p, length, like) for p in _inputs(op)
            }
            found += filter(None, [_if_accepted(op, named, [like], "schema")])
        if found:
            break
    return found


def _is_foreach(op: Overload) -> bool:
    return schemas.stem(op).startswith("_foreach")


def _inputs(op: Overload) -> list[Parameter]:
    return [p for p in schemas.parameters(op) if not (p.written and p.keyword_only)]


def _adapt_call(op: Overload, call: Call, list_length: int) -> Call | None:
    """Arguments go over by name, then those that are left in their order. The rest are guessed."""
    theirs = call.named
    like, own = tensors_in(theirs)[0], _inputs(op)
    stood_in = stand_ins.meaning_of(op) is not None
    spare = [name for name in theirs if name not in {p.name for p in own} and not stood_in]
    named = {}
    for parameter in own:
        name = _RENAMED_ARGUMENTS.get(parameter.name, parameter.name)
        if name in theirs:
            value = theirs[name]
        elif spare and parameter.default is schemas.REQUIRED:
            value = theirs[spare.pop(0)]
        elif stood_in and parameter.type == "Tensor":
            value = torch.zeros((), dtype=torch.int64)  # state that only the GPU's kernel reads
        else:
            value = _guess(parameter, like)
        if value is None and not parameter.type.startswith("Optional") and not stood_in:
            value = _guess(parameter, like)
        named[parameter.name] = _convert_argument(value, parameter, list_length, like)
    made_by = stand_ins.STAND_IN if stood_in else f"sibling {call.op}"
    return _if_accepted(op, named, tensors_in(call.result) or [like], made_by)


def _guess(parameter: Parameter, like: torch.Tensor) -> Any:
    """A value for an argument that the relative lacks."""
    kind = parameter.real_type
    if parameter.default is not schemas.REQUIRED:
        return parameter.default
    if kind.startswith("Optional"):
        return None
    if names_dims(parameter):
        return [0] if "List" in kind else 0
    return like.flip(-1) if "Tensor" in kind else _USUAL_VALUES.get(kind, 2)


def _convert_argument(
    value: Any, parameter: Parameter, list_length: int, like: torch.Tensor
) -> Any:
    """The value in the parameter's type. `list_length` is 0 unless the op is a foreach op."""
    kind, is_tensor = parameter.type, isinstance(value, torch.Tensor)
    if value is None or (isinstance(value, (list, tuple)) and "List" in kind):
        return value
    if "Tensor" in kind and parameter.name == "scalars":
        return torch.full((list_length,), float(2 if is_tensor else value))
    if "Tensor" in kind and not is_tensor:
        value = like.new_full(like.shape if "List" in kind else (), value)
    elif "Tensor" not in kind and is_tensor:
        value = 2
    elif kind == "Tensor" and list_length and parameter.name != "self":
        value = value.flatten()[0]
    if "List" not in kind:
        return value
    second = replace(value, torch.Tensor, lambda t: t.flip(-1) if t.ndim else t.clone())
    return [value, second][: list_length or 1]


def _if_accepted(
    op: Overload, named: Kwargs, results: Sequence[torch.Tensor], made_by: str
) -> Call | None:
    """The call, with a buffer of the right size for each `out=`, if the op takes it."""
    outs = [p for p in schemas.parameters(op) if p.written and p.keyword_only]
    if not tensors_in(named) or any("List" in p.type for p in outs):
        return None
    for k, parameter in enumerate(outs):
        # Not an empty one: some kernels write to a buffer without resizing it.
        named[parameter.name] = torch.zeros_like(results[min(k, len(results) - 1)])
    args, kwargs = replace(schemas.from_names(op, named), torch.Tensor, torch.clone)
    tensors = tensors_in((args, kwargs))
    if isinstance(
        attempt(record, lambda: op(*args, **kwargs), tensors, Trace(strict=True)), Refused
    ):
        return None
    named |= {p.name: torch.zeros_like(kwargs[p.name]) for p in outs}
    return Call.of(op, *schemas.from_names(op, named), name=str(op), made_by=made_by)
