"""Calls of an overload from those of a relative: its foreach, in-place, `out=` and scalar forms."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..capture import stand_ins
from ..capture.copies import is_dense
from ..capture.facts import names_dims
from ..capture.trace import AtenCall, Trace, record
from ..errors import Refused, attempt
from ..torchapi import schemas
from ..torchapi.schemas import Overload, Parameter
from ..torchapi.trees import replace, tensors_in
from .offered import Entry, most_telling

_MOST = 12
# Torch names these ops' relatives, or their arguments, otherwise.
_RENAMED = (
    (r"^_foreach_|_functional$|_no_training$|^_fused_(?=rms)", ""),
    (r"^__i?(.*shift)__$", r"bitwise_\1"),
    (r"^__i?(and|or|xor)__$", r"bitwise_\1"),
    (r"_lshift", "_left_shift"),
    (r"_rshift", "_right_shift"),
    (r"^(_upsample_)(bicubic|lanczos)(2d_aa)", r"\1bilinear\3"),
    (r"(flash|efficient|cudnn)_attention", "flash_attention_for_cpu"),
    (r"^rms_norm_backward", "native_layer_norm_backward"),
)
_ARGUMENTS = {"attn_bias": "attn_mask", "grad_out_": "grad_out"}


def of(op: Overload) -> list[Overload]:
    """Those with the most arguments in common come first."""
    stem = plain = schemas.stem(op)
    for pattern, text in _RENAMED:
        plain = re.sub(pattern, text, plain)
    bare = plain.removesuffix("_")
    stems = dict.fromkeys(
        [
            stem,
            stem.removesuffix("_"),
            bare,
            f"{bare}_",
            f"special_{bare}",
            bare.removesuffix("_max").removesuffix("_min"),
        ]
    )
    packets = filter(None, (schemas.find_operator(f"aten.{each}") for each in stems))
    found = [each for packet in packets for each in schemas.overloads_of(packet) if each is not op]
    own = {(p.name, p.type) for p in _inputs(op)}
    found = [
        each
        for each in found
        if not schemas.writes_out(each) and not schemas.stem(each).startswith("_foreach")
    ]
    return sorted(found, key=lambda each: len(own ^ {(p.name, p.type) for p in _inputs(each)}))


def _inputs(op: Overload) -> list[Parameter]:
    return [p for p in schemas.parameters(op) if not (p.written and p.keyword_only)]


def _guess(parameter: Parameter, like: torch.Tensor) -> Any:
    """For an argument that the relative lacks."""
    kind = parameter.real_type
    if parameter.default is not schemas.REQUIRED or kind.startswith("Optional"):
        return None if parameter.default is schemas.REQUIRED else parameter.default
    if kind == "List[bool]":
        return [True] * 4
    if names_dims(parameter):
        return [0] if "List" in kind else 0
    plain = {
        "bool": True,
        "float": 0.5,
        "ScalarType": torch.float64,
        "List[int]": [0],
        "int": 2,
        "SymInt": 2,
    }
    return plain.get(kind, like.flip(-1) if "Tensor" in kind else 2)


def _converted(value: Any, parameter: Parameter, count: int, like: torch.Tensor) -> Any:
    """`count` is the length of a foreach op's lists."""
    kind, is_tensor = parameter.type, isinstance(value, torch.Tensor)
    if value is None or (isinstance(value, (list, tuple)) and "List" in kind):
        return value
    if "Tensor" in kind and parameter.name == "scalars":
        return torch.full((count,), float(2 if is_tensor else value))
    if "Tensor" in kind and not is_tensor:
        value = torch.full(
            like.shape if "List" in kind else (), value, dtype=like.dtype, device=like.device
        )
    elif "Tensor" not in kind and is_tensor:
        value = 2
    elif kind == "Tensor" and count and parameter.name != "self":
        value = value.flatten()[0]
    if "List" not in kind:
        return value
    return [
        value,
        value.flip(-1)
        if isinstance(value, torch.Tensor) and value.ndim
        else replace(value, torch.Tensor, torch.clone),
    ][: count or 1]


def _valid(
    op: Overload, named: dict[str, Any], results: Sequence[torch.Tensor], made_by: str
) -> Entry | None:
    """The call, with a buffer of the right size for each `out=`, if the op takes it."""
    outs = [p for p in schemas.parameters(op) if p.written and p.keyword_only]
    if any("List" in p.type for p in outs):
        return None
    # Not empty ones: some kernels write to a buffer without resizing it.
    named |= {
        p.name: torch.zeros_like(results[min(k, len(results) - 1)]) for k, p in enumerate(outs)
    }
    args, kwargs = replace(schemas.from_names(op, named), torch.Tensor, torch.clone)
    trace = attempt(
        record, lambda: op(*args, **kwargs), tensors_in((args, kwargs)), Trace(strict=True)
    )
    if isinstance(trace, Refused):
        return None
    named |= {p.name: torch.zeros_like(kwargs[p.name]) for p in outs}
    return Entry(str(op), op, *schemas.from_names(op, named), made_by=made_by)


def _adapted(op: Overload, call: AtenCall, count: int) -> Entry | None:
    theirs = schemas.named_arguments(call.op, call.args, call.kwargs)
    like, own = tensors_in(theirs)[0], _inputs(op)
    stood_in = stand_ins.meaning_of(op) is not None
    spare = (
        []
        if stood_in
        else [p for p in schemas.parameters(call.op) if p.name not in {each.name for each in own}]
    )
    named = {}
    for parameter in own:
        name = _ARGUMENTS.get(parameter.name, parameter.name)
        if name in theirs:
            value = theirs[name]
        elif spare and parameter.default is schemas.REQUIRED:
            value = theirs[spare.pop(0).name]
        elif stood_in and parameter.type == "Tensor":
            value = torch.zeros((), dtype=torch.int64)  # state that only the GPU's kernel reads
        else:
            value = _guess(parameter, like)
        value = (
            _guess(parameter, like)
            if value is None and not parameter.type.startswith("Optional") and not stood_in
            else value
        )
        named[parameter.name] = _converted(value, parameter, count, like)
    if not tensors_in(named):
        return None
    results = tensors_in(call.result) or [like]
    return _valid(op, named, results, stand_ins.STAND_IN if stood_in else f"sibling {call.op}")


def _calls(entries: Sequence[Entry]) -> Iterator[AtenCall]:
    for i in most_telling(entries, 3 * _MOST):
        tensors = tensors_in((entries[i].args, entries[i].kwargs))
        if all(is_dense(t) and 0 < t.numel() < 2**14 for t in tensors):
            yield from entries[i].aten_calls()[0][:1]


def adapted(op: Overload, entries: Sequence[Entry]) -> list[Entry]:
    """`entries` are calls of one relative."""
    foreach = schemas.stem(op).startswith("_foreach")
    found: list[Entry] = []
    for call in _calls(entries):
        if entry := attempt(_adapted, op, call, 1 + len(found) % 2 if foreach else 0):
            found.append(entry)
        if len(found) == _MOST:
            break
    return found


def guessed(op: Overload, device: str, dtype: torch.dtype | None) -> list[Entry]:
    """From the schema alone, for an op whose kernel checks its arguments."""
    found, count = [], int(schemas.stem(op).startswith("_foreach"))
    for each in [dtype] if dtype else [torch.float32, torch.int64]:
        for shape in ((4, 6), (5, 2, 3)):
            like = (
                ((torch.arange(torch.Size(shape).numel(), device=device) * 7 % 11 + 1) / 2)
                .ceil()
                .reshape(shape)
                .to(each)
            )
            named = {p.name: _converted(_guess(p, like), p, count, like) for p in _inputs(op)}
            if tensors_in(named) and (entry := _valid(op, named, [like], "schema")):
                found.append(entry)
        if found:
            break
    return found
