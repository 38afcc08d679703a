"""The arguments of `check`, looked over before any process starts."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..calls.copies import is_dense, same_values
from ..calls.facts import is_inexact
from ..errors import ExploreError, describe
from ..placements.notation import Topology, checked_count, parse_mesh, parse_mesh_names
from ..text import quote_site
from ..torchapi.convert import is_dtensor
from ..torchapi.sites import line_of_error
from .portable import cast_half_to_float32, copy_of_inputs, fill_zero_parameters, named_leaves
from .processes import MAX_PROCESSES

MAX_HELD = 2**30  # parameters, counted for each rank and for two whole copies
MAX_INPUT_ELEMENTS = 2**24
MAX_STEPS = 100


PlanChanges = dict[str, Any]  # the fields in which one run's `Plan` differs from the user's


@dataclass(frozen=True)
class Plan:
    """A module, the way to parallelise it, and the way to train it."""

    build: Callable[[], nn.Module]
    parallelize: Callable[[nn.Module, DeviceMesh], Any]
    inputs: tuple[tuple[Any, ...], dict[str, Any]]  # the positional and the keyword ones, whole
    topology: Topology
    split: tuple[int, ...]  # the mesh dims that cut the batch
    loss: Callable[..., Any] | None
    context: Callable[[], AbstractContextManager[object]] | None
    step: Callable[..., Any] | None
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None
    steps: int

    # What building the module showed.
    module_types: dict[str, str] = dataclasses.field(default_factory=dict)  # by module name
    device: str = "cpu"
    on_meta: frozenset[str] = frozenset()  # the parameters and buffers that parallelize must make

    # What a first pass of the whole module showed.
    output_sizes: dict[str, int] = dataclasses.field(default_factory=dict)  # of float outputs
    without_randomness: bool = False  # take random draws out, so that values can be compared

    # Changes for the further runs that settle what the first one leaves open.
    in_float32: bool = False  # in place of half precision
    fills_zeros: bool = False  # parameters that start at zero get other values
    varies_shards: bool = False  # shards of a parameter that start out equal get different values
    compiles: bool = True  # whether the ranks honour torch.compile

    @property
    def world_size(self) -> int:
        return math.prod(self.topology.mesh)

    @property
    def batch_parts(self) -> int:
        return math.prod(self.topology.mesh[dim] for dim in self.split)

    def dim_name(self, dim: int | None) -> str:
        if dim is None:
            return "the ranks"
        return (
            f"mesh dim {self.topology.names[dim]!r}" if self.topology.names else f"mesh dim {dim}"
        )

    def batch_part_of(self, rank: int) -> int:
        mesh, part = self.topology.mesh, 0
        for dim in self.split:
            part = part * mesh[dim] + int(np.unravel_index(rank, mesh)[dim])
        return part

    def non_batch_coordinates(self, rank: int) -> tuple[int, ...]:
        """The rank's coordinates along the mesh dims that do not cut the batch."""
        place = np.unravel_index(rank, self.topology.mesh)
        return tuple(int(at) for dim, at in enumerate(place) if dim not in self.split)

    def inputs_of(self, rank: int | None) -> Any:
        """Copies: this rank's part of the batch, or for None the whole of it."""
        if rank is None:
            return copy_of_inputs(self.inputs, 0, 1, self.in_float32)
        part = self.batch_part_of(rank)
        return copy_of_inputs(self.inputs, part, self.batch_parts, self.in_float32)

    def new_module(self) -> nn.Module:
        module = self.build()
        if self.in_float32:
            cast_half_to_float32(module)
        if self.fills_zeros:
            fill_zero_parameters(module.parameters())
        return module


def checked_topology(mesh: object) -> Topology:
    topology = Topology(parse_mesh(mesh), parse_mesh_names(mesh))
    if math.prod(topology.mesh) > MAX_PROCESSES:
        raise ExploreError(
            f"mesh={mesh!r} is past the limit of {MAX_PROCESSES} ranks, each of which is a "
            "process. Use a smaller mesh with the same dims."
        )
    return topology


def checked_plan(
    build: Any,
    parallelize: Any,
    inputs: Sequence[Any],
    kwargs: Any,
    mesh: object,
    split: object,
    steps: object,
    **functions: Any,
) -> Plan:
    """`functions` are the optional ones: loss, context, step and optimizer."""
    if isinstance(build, nn.Module):
        raise ExploreError(
            "build must be a function that makes the module, as every rank needs its own."
        )
    for name, value in {"build": build, "parallelize": parallelize, **functions}.items():
        if not callable(value) and (value is not None or name not in functions):
            raise ExploreError(f"{name} must be a function, not {type(value).__name__}.")
    if functions["step"] and (functions["loss"] or functions["context"]):
        raise ExploreError("step replaces loss and context: move them into your step.")
    if steps is None:
        steps = 1 if functions["optimizer"] is None else 2
    steps = checked_count("steps", steps, most=MAX_STEPS)
    if steps > 1 and functions["optimizer"] is None and functions["step"] is None:
        raise ExploreError("steps needs optimizer=, such as lambda p: torch.optim.AdamW(p).")
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise ExploreError("kwargs must map names to keyword inputs, as in kwargs={'mask': mask}.")
    topology = checked_topology(mesh)
    plan = Plan(
        build,
        parallelize,
        (tuple(inputs), dict(kwargs)),
        topology,
        _split_dims(split, topology),
        steps=steps,
        **functions,
    )
    _check_inputs(plan, split)
    return _with_facts_of_module(plan)


def input_name(path: str) -> str:
    """From a path in `Plan.inputs` to the position or keyword that the user knows."""
    return path.partition(".")[2]


def _split_dims(split: object, topology: Topology) -> tuple[int, ...]:
    if split is None:
        return ()
    names, count = topology.names or (), len(topology.mesh)
    dims = []
    for each in split if isinstance(split, (list, tuple)) else [split]:
        if isinstance(each, str) and each in names:
            dims.append(names.index(each))
        elif type(each) is int and -count <= each < count:
            dims.append(each % count)
        else:
            known = ", ".join(map(repr, names))
            known = known or f"0 to {count - 1}; name them as in mesh={{'dp': 2}}"
            raise ExploreError(f"split={each!r} is no dim of the mesh. Its dims are {known}.")
    return tuple(dict.fromkeys(dims))


def _check_inputs(plan: Plan, split: object) -> None:
    leaves = named_leaves(plan.inputs)
    tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    if not all(is_dense(t) and not t.is_meta and not is_dtensor(t) for t in tensors.values()):
        raise ExploreError("The inputs must be whole, dense tensors with values; split= cuts them.")
    count = sum(tensor.numel() for tensor in tensors.values())
    if count > MAX_INPUT_ELEMENTS:
        raise ExploreError(
            f"The inputs hold {count:,} elements, past the size limit of {MAX_INPUT_ELEMENTS:,}."
        )
    if tensors and not count:
        raise ExploreError(
            "The inputs are empty, so any plan would pass. Give a batch with values."
        )
    if plan.batch_parts == 1:
        return
    rows = {path: len(tensor) for path, tensor in tensors.items() if tensor.ndim}
    if not rows:
        raise ExploreError(f"split={split!r} finds no tensor to cut in the inputs.")
    for path, size in rows.items():
        is_broadcast = size == 1 and max(rows.values()) > 1
        if not is_broadcast and (not size or size % plan.batch_parts):
            raise ExploreError(
                f"split={split!r} cannot divide the batch: dim 0 of input {input_name(path)} has "
                f"size {size}, which is no multiple of {plan.batch_parts}."
            )


def _with_facts_of_module(plan: Plan) -> Plan:
    """Raises unless each call of `build` gives an equal module of its own."""
    first, second = _built_within_limit(plan), _built_within_limit(plan)
    ours, theirs = _state(first), _state(second)
    memory = {p.data_ptr() for p in first.parameters() if p.numel() and not p.is_meta}
    if first is second or any(p.data_ptr() in memory for p in second.parameters()):
        raise ExploreError(
            "build() gives the same module or parameters each time, and every rank needs its "
            "own. Construct the module inside it, or return copy.deepcopy(model)."
        )
    for name in ours | theirs:
        in_both = name in ours and name in theirs
        if not in_both or not (ours[name].is_meta or same_values(ours[name], theirs[name])):
            raise ExploreError(
                f"build() gives different weights each time ({name}), so the ranks would not "
                "hold one model. Call torch.manual_seed(0) at its start."
            )
    tensors = [*ours.values(), *named_leaves(plan.inputs).values()]
    devices = {tensor.device.type for tensor in tensors if isinstance(tensor, torch.Tensor)}
    return dataclasses.replace(
        plan,
        module_types={name: type(module).__name__ for name, module in first.named_modules()},
        device=min(devices - {"cpu", "meta"}, default="cpu"),
        on_meta=frozenset(name for name, tensor in ours.items() if tensor.is_meta),
    )


def _built_within_limit(plan: Plan) -> nn.Module:
    limit = MAX_HELD // (plan.world_size + 2)
    too_large = ExploreError(
        f"The model is past the size limit of {limit:,} parameters on {plan.world_size} ranks, "
        "each of which builds all of it. Use fewer layers or narrower ones."
    )
    counted, total = set(), 0

    def count(module: nn.Module, name: str, parameter: torch.Tensor | None) -> None:
        """Stops a large model before its memory is filled."""
        nonlocal total
        if parameter is None or nn.parameter.is_lazy(parameter) or (module, name) in counted:
            return
        counted.add((module, name))
        total += parameter.numel()
        if total > limit:
            raise too_large

    try:
        with register_module_parameter_registration_hook(count):
            module = plan.build()
    except ExploreError:
        raise
    except Exception as error:
        line = quote_site(line_of_error(error))
        raise ExploreError(f"build() raises {describe(error)}{line}") from error
    if not isinstance(module, nn.Module):
        raise ExploreError(f"build() must return an nn.Module, not {type(module).__name__}.")
    for name, tensor in _state(module).items():
        if nn.parameter.is_lazy(tensor) or not is_dense(tensor) or is_dtensor(tensor):
            raise ExploreError(
                f"build() must give a whole module with dense tensors, but its {name} is lazy, "
                "sparse or a DTensor."
            )
    if sum(parameter.numel() for parameter in module.parameters()) > limit:
        raise too_large
    return module


def _state(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def varied_inputs(plan: Plan) -> Any:
    """Other inputs, where the given ones repeat themselves and so could hide a wrong plan; else None.

    They do if the parts of the batch are equal, or if every input is constant along the same dim.
    """
    inputs = plan.inputs_of(None)
    tensors = [
        t.detach()
        for t in named_leaves(inputs).values()
        if isinstance(t, torch.Tensor) and t.numel() > 1
    ]

    def is_constant(tensor: torch.Tensor, dim: int) -> bool:
        return same_values(tensor, tensor.narrow(dim, 0, 1).expand_as(tensor))

    repeats = False
    for dim in range(max((t.ndim for t in tensors), default=0)):
        long = [t for t in tensors if t.ndim > dim and t.size(dim) > 1]
        repeats |= bool(long) and all(is_constant(t, dim) for t in long)
    cut = [t.chunk(plan.batch_parts) for t in tensors if len(t) > 1]
    for a, b in itertools.combinations(range(plan.batch_parts if cut else 0), 2):
        repeats |= all(same_values(parts[a], parts[b]) for parts in cut)
    if not repeats:
        return None
    generator = torch.Generator().manual_seed(0)
    for tensor in tensors:
        draws = torch.rand(tensor.shape, generator=generator).to(tensor.device)
        if is_inexact(tensor.dtype):
            tensor.copy_(torch.where(tensor == 0, 1, tensor) * (1 - draws))
        elif tensor.dtype != torch.bool and tensor.max() > 0:  # they may be indices, so none grows
            tensor.copy_(
                torch.where(tensor < 0, tensor, (draws * (tensor.max() + 1)).to(tensor.dtype))
            )
        elif tensor.dtype != torch.bool:
            tensor.copy_(torch.where(tensor < 0, tensor, draws.round().to(tensor.dtype)))
    return inputs
