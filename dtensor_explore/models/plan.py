"""The arguments of `check`, looked over before any rank starts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..capture.copies import is_dense, same_values
from ..errors import ExploreError, describe
from ..placements.notation import Topology, is_count, parse_mesh, parse_mesh_names
from ..torchapi.convert import is_dtensor
from ..torchapi.trees import replace, tensors_in

MAX_HELD = 2**30  # parameters, counted for each rank and for two whole copies
MAX_INPUT_ELEMENTS = 2**24
MAX_STEPS = 100


@dataclass(frozen=True)
class Plan:
    build: Callable[[], nn.Module]
    parallelize: Callable[[nn.Module, Any], nn.Module | None]
    inputs: tuple[Any, ...]
    topology: Topology
    split: tuple[int, ...]  # the mesh dims that cut the batch
    loss: Callable[..., Any] | None
    context: Callable[[], Any] | None
    optimizer: Callable[[Any], Any] | None
    steps: int
    compiles: bool = True  # whether the ranks honour torch.compile

    @property
    def batches(self) -> int:
        return math.prod(self.topology.mesh[dim] for dim in self.split)

    def dim_name(self, dim: int) -> str:
        return repr(self.topology.names[dim]) if self.topology.names else str(dim)

    def inputs_of(self, rank: int | None) -> tuple[Any, ...]:
        """Copies: this rank's part of the batch, or the whole of it."""
        mesh, part = self.topology.mesh, 0
        for dim in self.split:
            part = part * mesh[dim] + int(np.unravel_index(rank or 0, mesh)[dim])

        def own(tensor: torch.Tensor) -> torch.Tensor:
            cut = tensor.chunk(self.batches)[part] if rank is not None and tensor.ndim else tensor
            return cut.detach().clone().requires_grad_(tensor.requires_grad)

        made: tuple[Any, ...] = replace(self.inputs, torch.Tensor, own)
        return made

    def built(self) -> nn.Module:
        ranks = math.prod(self.topology.mesh)
        limit, counted = MAX_HELD // (ranks + 2), set()
        too_large = ExploreError(
            f"The model is past the size limit of {limit:,} parameters on {ranks} ranks, each of "
            "which builds all of it. Use fewer layers or narrower ones."
        )
        total = 0

        def count(module: nn.Module, name: str, parameter: Any) -> None:
            """Before the parameter's memory is filled."""
            nonlocal total
            if (
                parameter is not None
                and not nn.parameter.is_lazy(parameter)
                and (module, name) not in counted
            ):
                counted.add((module, name))
                if (total := total + parameter.numel()) > limit:
                    raise too_large

        try:
            with register_module_parameter_registration_hook(count):
                module = self.build()
        except ExploreError:
            raise
        except Exception as error:
            raise ExploreError(f"build() raises {describe(error)}") from error
        if not isinstance(module, nn.Module):
            raise ExploreError(f"build() must return an nn.Module, not {type(module).__name__}.")
        for name, tensor in _state(module).items():
            if nn.parameter.is_lazy(tensor) or not _is_whole(tensor):
                raise ExploreError(
                    f"build() must give a whole module with dense values, but its {name} is lazy, "
                    "on the meta device, sparse or a DTensor."
                )
        if sum(parameter.numel() for parameter in module.parameters()) > limit:
            raise too_large
        return module

    def built_alike(self) -> nn.Module:
        """Raises unless a second call of `build` gives an equal module of its own."""
        first, second = self.built(), self.built()
        ours, theirs = _state(first), _state(second)
        memory = {t.data_ptr() for t in first.parameters() if t.numel()}
        if first is second or any(t.data_ptr() in memory for t in second.parameters()):
            raise ExploreError(
                "build() gives the same module or parameters each time, and every rank needs its "
                "own. Construct the module inside it, or return copy.deepcopy(model)."
            )
        for name in ours | theirs:
            if name not in ours or name not in theirs or not same_values(ours[name], theirs[name]):
                raise ExploreError(
                    f"build() gives different weights each time ({name}), so the ranks would not "
                    "hold one model. Call torch.manual_seed(0) at its start."
                )
        return first


def _is_whole(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_meta or is_dtensor(tensor))


def _state(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _split_dims(split: Any, topology: Topology) -> tuple[int, ...]:
    names, count = topology.names or (), len(topology.mesh)
    dims = []
    for each in [] if split is None else split if isinstance(split, (list, tuple)) else [split]:
        if isinstance(each, str) and each in names:
            dims.append(names.index(each))
        elif type(each) is int and -count <= each < count:
            dims.append(each % count)
        else:
            known = (
                ", ".join(map(repr, names)) or f"0 to {count - 1}; name them as in mesh={{'dp': 2}}"
            )
            raise ExploreError(f"split={each!r} is no dim of the mesh. Its dims are {known}.")
    return tuple(dict.fromkeys(dims))


def checked_plan(
    build: Any,
    parallelize: Any,
    inputs: Sequence[Any],
    mesh: Any,
    split: Any,
    steps: Any,
    **hooks: Any,
) -> Plan:
    if isinstance(build, nn.Module):
        raise ExploreError(
            "build must be a function that makes the module, as every rank needs its own."
        )
    for name, value in {"build": build, "parallelize": parallelize, **hooks}.items():
        if not callable(value) and (value is not None or name not in hooks):
            raise ExploreError(f"{name} must be a function, not {type(value).__name__}.")
    if not is_count(steps) or steps > MAX_STEPS:
        raise ExploreError(f"steps must be a whole number from 1 to {MAX_STEPS}, not {steps!r}.")
    if steps > 1 and hooks["optimizer"] is None:
        raise ExploreError("steps needs optimizer=, such as lambda p: torch.optim.AdamW(p).")
    topology = Topology(parse_mesh(mesh), parse_mesh_names(mesh))
    plan = Plan(
        build,
        parallelize,
        tuple(inputs),
        topology,
        _split_dims(split, topology),
        steps=int(steps),
        **hooks,
    )
    tensors = tensors_in(plan.inputs)
    if not all(map(_is_whole, tensors)):
        raise ExploreError("The inputs must be whole, dense tensors with values; split= cuts them.")
    if (count := sum(t.numel() for t in tensors)) > MAX_INPUT_ELEMENTS:
        raise ExploreError(
            f"The inputs hold {count:,} elements, past the size limit of {MAX_INPUT_ELEMENTS:,}."
        )
    for i, tensor in enumerate(tensors if plan.split else ()):
        if tensor.ndim and (not len(tensor) or len(tensor) % plan.batches):
            raise ExploreError(
                f"split={split!r} cannot divide the batch: dim 0 of input {i} has size {len(tensor)}, "
                f"which is no multiple of {plan.batches}."
            )
    return plan
