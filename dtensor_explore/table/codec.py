"""Studies, findings and rows as JSON. Decoding builds data only: it imports and calls nothing."""

import base64
import copyreg
import dataclasses
import json
from typing import Any

import torch

from ..capture.copies import is_dense, snapshot, storage_span
from ..capture.program import Call, Program, Ref
from ..capture.sample import Sample
from ..capture.traits import Traits
from ..ops.options import Options
from ..ops.records import Claim, Finding, Row, Study
from ..ops.run import Fault, Run, StrideMismatch
from ..ops.truth.draw import Witness
from ..placements.notation import Placement, parse_layout, parse_layouts, show
from .format_1 import finding_of_format_1

_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        Study,
        Finding,
        Claim,
        Run,
        Fault,
        StrideMismatch,
        Sample,
        Program,
        Call,
        Ref,
        Witness,
        Options,
        Traits,
    )
}
_LIVE_ONLY = (
    "function",
    "parallel",
    "known",
    "outside",
    "overrides",
)  # code, and the user's own objects
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Stands for an argument that cannot be stored, such as a function."""

    text: str


def _pack_tensor(tensor: torch.Tensor) -> list[Any]:
    if not is_dense(tensor):  # its row is untested, and only names the shape
        shape = () if tensor.is_nested else tensor.shape
        tensor = torch.zeros((), dtype=tensor.dtype).expand(shape)
    flat = snapshot(tensor).as_strided((storage_span(tensor.shape, tensor.stride()),), (1,))
    data = base64.b64encode(flat.cpu().view(torch.uint8).numpy().tobytes()).decode()
    return [tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.requires_grad, data]


def _unpack_tensor(dtype: Any, shape: Any, stride: Any, grad: bool, data: str) -> torch.Tensor:
    raw = bytearray(base64.b64decode(data))
    flat = torch.frombuffer(raw, dtype=dtype).clone() if raw else torch.empty(0, dtype=dtype)
    return flat.as_strided(shape, stride).requires_grad_(grad)


def _is_layout(value: Any) -> bool:
    return type(value) is tuple and bool(value) and isinstance(value[0], Placement)


def _pack(value: Any) -> Any:
    """JSON values stand for themselves; anything else is an object with one key, its kind."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Placement):
        return {"placement": str(value)}
    if isinstance(value, Row):
        return {"Row": list(map(_pack, value))}
    if type(value) is tuple and value and _is_layout(value[0]) and all(map(_is_layout, value)):
        return {"layouts": show(value)}
    if isinstance(value, (list, tuple)):
        items = list(map(_pack, value))
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        return {"dict": [[_pack(key), _pack(item)] for key, item in value.items()]}
    if isinstance(value, torch.Tensor):
        return {"tensor": _pack(_pack_tensor(value))}
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, slice):
        return {"slice": _pack([value.start, value.stop, value.step])}
    if value is Ellipsis:
        return {"ellipsis": None}
    if type(value) in _RECORDS.values():
        return {type(value).__name__: _pack(_fields(value))}
    if type(value).__module__ == "numpy":
        return _pack(value.tolist())
    return {"opaque": value.text if isinstance(value, Opaque) else repr(value)}


_SAVED = {
    kind: [(f.name, f.default) for f in dataclasses.fields(kind) if f.name not in _LIVE_ONLY]
    for kind in _RECORDS.values()
}


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, Traits):  # the rest is found again by running the call
        return {"untestable": record.untestable}
    fields = {name: getattr(record, name) for name, _ in _SAVED[type(record)]}
    if isinstance(record, (Claim, Run, Fault)):  # of which there are many
        for name, default in _SAVED[type(record)]:
            if type(fields[name]) is type(default) and fields[name] == default:
                del fields[name]
    if isinstance(record, Sample) and not (record.known_traits and record.known_traits.untestable):
        del fields["known_traits"]
    return fields


def _unpack(tagged: dict[str, Any]) -> Any:
    ((kind, value),) = tagged.items()
    match kind:
        case "placement":
            return parse_layout(value)[0]
        case "layouts":
            return parse_layouts(value)
        case "Finding" if "claim" not in value:
            return finding_of_format_1(**value)
        case "Row":
            return Row(*value)
        case "tuple":
            return tuple(value)
        case "dict":
            return dict(value)
        case "tensor":
            return _unpack_tensor(*value)
        case "torch" if isinstance(vars(torch).get(value), _TORCH_CONSTANTS):
            return vars(torch)[value]
        case "device":
            return torch.device(value)
        case "complex":
            return complex(*value)
        case "slice":
            return slice(*value)
        case "ellipsis":
            return Ellipsis
        case "opaque":
            return Opaque(value)
    if kind not in _RECORDS or any(name in _LIVE_ONLY for name in value):
        raise ValueError(f"unknown value {kind!r}")
    return _RECORDS[kind](**value)


def encode(value: Any) -> str:
    return json.dumps(_pack(value), separators=(",", ":"))


def decode(text: str) -> Any:
    return json.loads(text, object_hook=_unpack)


for _kind in (Study, Finding):  # a lambda cannot be pickled, but its calls can
    copyreg.pickle(_kind, lambda record: (decode, (encode(record),)))
