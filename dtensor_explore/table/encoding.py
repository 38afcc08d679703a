"""The records behind a row, as JSON. Decoding builds data only: it imports and calls nothing."""

import base64
import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any

import torch

from ..calls.call import Program, Ref, TorchCall
from ..calls.copies import is_dense, snapshot, storage_span
from ..calls.sample import Sample, Traits
from ..engine.options import Options
from ..engine.records import Claim, Fault, Row, Run, SampleInfo, SourceResult, StrideMismatch
from ..errors import ExploreError
from ..placements.notation import Placement, parse_layout, parse_layouts, show
from ..torchapi.trees import replace
from ..truth.trial_data import SplitInputs

FORMAT = 4
# The tags are part of the file format, so they stay as they are when a class is renamed. Fields are
# saved under their names: one that is renamed needs an entry in `_SAVED_NAMES`, and one that is removed
# needs one in migrations.py.
RECORDS: dict[str, Any] = {
    "Study": SampleInfo,
    "Finding": SourceResult,
    "Claim": Claim,
    "Run": Run,
    "Fault": Fault,
    "StrideMismatch": StrideMismatch,
    "Sample": Sample,
    "Program": Program,
    "Call": TorchCall,
    "Ref": Ref,
    "Witness": SplitInputs,
    "Options": Options,
    "Traits": Traits,
}
_TAGS = {kind: tag for tag, kind in RECORDS.items()}
_SAVED_NAMES = {"is_one_aten_call": "single", "is_users_mistake": "users", "rule_function": "home"}
_FIELD_NAMES = {saved: name for name, saved in _SAVED_NAMES.items()}
# These fields hold code or the user's own objects, which are neither saved nor read.
_LIVE_ONLY = ("function", "parallel", "known", "outside", "overrides")
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)

_NOT_FINITE = "not a finite number"  # no op has this name, as one has the name "float"

MakeRecord = Callable[[str, dict[str, Any]], Any]


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Stands for an argument that cannot be stored, such as a function."""

    text: str


def _pack_tensor(tensor: torch.Tensor) -> list[object]:
    if not is_dense(tensor):  # its row is untested, and only names the shape
        shape = () if tensor.is_nested else tensor.shape
        tensor = torch.zeros((), dtype=tensor.dtype).expand(shape)
    flat = snapshot(tensor).as_strided((storage_span(tensor.shape, tensor.stride()),), (1,))
    data = base64.b64encode(flat.cpu().view(torch.uint8).numpy().tobytes()).decode()
    return [tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.requires_grad, data]


def _unpack_tensor(
    dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...], grad: bool, data: str
) -> torch.Tensor:
    raw = bytearray(base64.b64decode(data))
    flat = torch.frombuffer(raw, dtype=dtype).clone() if raw else torch.empty(0, dtype=dtype)
    return flat.as_strided(shape, stride).requires_grad_(grad)


def _is_layout(value: object) -> bool:
    return type(value) is tuple and bool(value) and isinstance(value[0], Placement)


def _pack(value: Any) -> Any:
    """JSON values stand for themselves; anything else is an object with one key, its kind."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(float(value))}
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
        return {"complex": _pack([value.real, value.imag])}
    if isinstance(value, slice):
        return {"slice": _pack([value.start, value.stop, value.step])}
    if value is Ellipsis:
        return {"ellipsis": None}
    if type(value) in _TAGS:
        return {_TAGS[type(value)]: _pack(_saved_fields(value))}
    if type(value).__module__ == "numpy":
        return _pack(value.tolist())
    return {"opaque": value.text if isinstance(value, Opaque) else repr(value)}


def _saved_fields(record: Any) -> dict[str, Any]:
    if isinstance(record, Traits):  # the rest is found again by running the call
        return {"untestable": record.untestable, "random": record.random}
    omit_defaults = isinstance(record, (Claim, Run, Fault))  # a table has many of these
    saved = {}
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        is_default = omit_defaults and type(value) is type(field.default) and value == field.default
        if field.name not in _LIVE_ONLY and not is_default:
            saved[_SAVED_NAMES.get(field.name, field.name)] = value
    if isinstance(record, Sample) and not (record.known_traits and record.known_traits.untestable):
        del saved["known_traits"]
    return saved


def make_record(tag: str, fields: dict[str, Any]) -> Any:
    if tag not in RECORDS or any(name in _LIVE_ONLY for name in fields):
        raise ValueError(f"unknown value {tag!r}")
    fields = {_FIELD_NAMES.get(name, name): value for name, value in fields.items()}
    unknown = fields.keys() - {field.name for field in dataclasses.fields(RECORDS[tag])}
    if unknown:
        raise ExploreError(
            f"This table records {', '.join(sorted(unknown))}, which a later dtensor_explore has "
            "added. Upgrade dtensor_explore."
        )
    return RECORDS[tag](**fields)


def _unpack(tagged: dict[str, Any], make: MakeRecord) -> Any:
    ((kind, value),) = tagged.items()
    match kind:
        case "float":
            return float(value)
        case "placement":
            return parse_layout(value)[0]
        case "layouts":
            return parse_layouts(value)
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
    return make(kind, value)


def encode(value: object) -> str:
    return json.dumps(_pack(value), separators=(",", ":"), allow_nan=False)


def decode(text: str, make: MakeRecord = make_record) -> Any:
    """`make` builds a record from its tag and its saved fields."""
    return json.loads(text, object_hook=lambda tagged: _unpack(tagged, make))


def encode_settings(settings: dict[str, Any]) -> str:
    """Plain dicts and lists as JSON, which has no word for an infinite limit."""

    def as_json(number: float) -> float | dict[str, str]:
        return number if math.isfinite(number) else {_NOT_FINITE: str(number)}

    return json.dumps(replace(settings, float, as_json), allow_nan=False)


def decode_settings(text: str | bytes) -> Any:
    return json.loads(
        text, object_hook=lambda found: float(found[_NOT_FINITE]) if _NOT_FINITE in found else found
    )
