"""The options of `explore`, and the budget that applies where they set no limit.

The budget counts work, not time, so that two calls give equal tables. A unit of work is one source
of a small aten call on two ranks.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..calls.kernels import value_check_of
from ..calls.sample import Sample
from ..errors import ExploreError, describe
from ..placements.notation import (
    Mesh,
    Topology,
    as_text,
    checked_count,
    is_count,
    parse_mesh,
    parse_mesh_names,
    parse_pattern,
)
from ..torchapi import registry

MAX_MESH_DIMS = 5
MAX_VARY = 10_000


@dataclass(frozen=True)
class Options:
    """The options of `explore` and of a sweep, as plain values that can be saved and sent."""

    mesh: Mesh = (2,)
    inputs: tuple[str, ...] | str | None = None
    dtype: str | None = None
    device: str = "cpu"
    max_samples: float | None = None
    max_sources: float | None = None
    dispatch: bool = True
    backward: bool = False
    seed: int = 0
    composites: str = "whole"  # or "skip", or "split" to explore their aten calls too
    incorrect_only: bool = False  # give rows only to claimed rules and to faults
    vary: int | str = 0  # how many varied calls, or "all"
    mesh_names: tuple[str, ...] | None = None
    devices_per_host: int | None = None
    prove: bool = True
    infer: bool = True  # False for dispatch="all"

    @property
    def topology(self) -> Topology:
        return Topology(self.mesh, self.mesh_names, self.devices_per_host)

    @property
    def torch_dtype(self) -> torch.dtype | None:
        return getattr(torch, self.dtype) if self.dtype else None

    def as_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        known = [name for name in cls.__dataclass_fields__ if name not in ("mesh_names", "infer")]
        unknown = sorted(given.keys() - known)
        if unknown:
            raise ExploreError(
                f"Unknown option {unknown[0]!r}. The options are {', '.join(known)}."
            )
        values = {**cls().as_dict(), **given}
        values["mesh"], values["mesh_names"] = checked_mesh(values["mesh"])
        if isinstance(values["dispatch"], str) and values["dispatch"] == "all":
            values["dispatch"], values["infer"] = True, False
        if not (isinstance(values["vary"], str) and values["vary"] == "all"):
            values["vary"] = checked_count("vary", values["vary"] or 0, 0, MAX_VARY)
        values["seed"] = checked_count("seed", values["seed"], 0)
        if values["devices_per_host"] is not None:
            values["devices_per_host"] = checked_count(
                "devices_per_host", values["devices_per_host"]
            )
        values["inputs"] = _checked_inputs(values["inputs"])
        values["dtype"] = _checked_dtype(values["dtype"])
        values["device"] = _checked_device(values["device"])
        for name in ("max_samples", "max_sources"):
            values[name] = _checked_limit(name, values[name])
        for name in ("dispatch", "backward", "incorrect_only", "prove"):
            if values[name] not in (True, False):
                raise ExploreError(f"{name} must be True or False, not {values[name]!r}.")
            values[name] = bool(values[name])
        if values["composites"] not in ("whole", "skip", "split"):
            raise ExploreError(
                f"composites must be 'whole', 'skip' or 'split', not {values['composites']!r}."
            )
        if values["backward"] and not values["dispatch"]:
            raise ExploreError(
                "backward=True checks gradients in the real run: drop dispatch=False."
            )
        return cls(**values)


def _checked_limit(name: str, value: Any) -> float | None:
    if value is None or is_count(value):
        return value and int(value)
    if isinstance(value, float) and value == math.inf:
        return value
    raise ExploreError(f"{name} must be a positive whole number or math.inf, not {value!r}.")


def _checked_inputs(inputs: Any) -> tuple[str, ...] | str | None:
    if inputs is None:
        return None
    listed = isinstance(inputs, (list, tuple))
    texts = tuple(map(as_text, inputs)) if listed else (as_text(inputs),)
    if not texts:
        raise ExploreError("inputs is empty. Give placements such as 'S(0), R', or leave it out.")
    for text in texts:
        parse_pattern(text)
    return texts if listed else texts[0]


def _checked_dtype(dtype: object) -> str | None:
    if dtype is None:
        return None
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise ExploreError(f"dtype must be a torch dtype such as torch.float32, not {dtype!r}.")
    return str(found).removeprefix("torch.")


def _checked_device(device: Any) -> str:
    if device == "cpu":
        return "cpu"
    try:
        name = str(torch.device(device))
        torch.zeros(1, device=name).cpu()
    except Exception as error:
        raise ExploreError(
            f"device={device!r} cannot compute here ({describe(error, 120)}). Use device='cpu'."
        ) from error
    return name


def checked_mesh(mesh: object) -> tuple[Mesh, tuple[str, ...] | None]:
    shape = parse_mesh(mesh)
    if len(shape) > MAX_MESH_DIMS:
        raise ExploreError(
            f"mesh={mesh!r} has {len(shape)} dims, past the limit of {MAX_MESH_DIMS}: the layouts to "
            "test grow sevenfold with each. Leave out the dims on which everything is replicated."
        )
    return shape, parse_mesh_names(mesh)


DEFAULT_SAMPLES = 32
WORK_PER_CALL = 8000
WORK_PER_OPINFO_SAMPLE = 750
ELEMENTS_PER_OPINFO_SAMPLE = 2**20


def work_per_opinfo_sample(count: int) -> float:
    return min(WORK_PER_OPINFO_SAMPLE, WORK_PER_CALL / min(count, DEFAULT_SAMPLES))


def work_per_own_sample(count: int) -> float:
    return max(WORK_PER_OPINFO_SAMPLE, WORK_PER_CALL / count)


def _work_per_source(sample: Sample, options: Options) -> float:
    """The work for one source of this sample."""
    traits, tensors, mesh = sample.traits, sample.tensors, options.mesh
    calls = 1 if sample.is_one_aten_call else 1 + len(traits.ops)
    calls *= max(1, min(sample.placed_count, 9) ** 2 // 9)
    if any(registry.path_of(op) == "decomposition" for op in traits.ops):
        # DTensor traces a decomposition for every combination of the inputs' placements.
        calls += 2 + math.prod(t.ndim + 2 for t in tensors[:6]) // 12
    calls *= (3 if options.backward else 1) * (4 if any(map(value_check_of, traits.ops)) else 1)
    calls *= 400 if traits.compiles else 1  # each rank compiles anew for each source
    elements = sum(t.numel() for t in tensors) + sum(math.prod(m.shape) for m in traits.outputs)
    return calls * max(1, math.prod(mesh) / 2) * 10 ** (len(mesh) - 1) + elements / 2**15


def source_limit(sample: Sample, options: Options, work: float) -> float:
    cost = _work_per_source(sample, options)
    fewest = 8
    if cost <= 21:
        fewest = 64
    elif cost <= 100:
        fewest = 24
    return max(fewest, work / cost / (8 if sample.traits.untestable else 1))


def expected_work(sample: Sample, options: Options, work: float) -> float:
    sources = math.prod((t.ndim + 5) ** len(options.mesh) for t in sample.tensors)
    if sample.traits.untestable and not sample.is_one_aten_call:
        return 0
    return min(sources, source_limit(sample, options, work)) * _work_per_source(sample, options)
