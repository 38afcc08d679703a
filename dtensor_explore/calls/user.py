"""Samples from the user's own callable and arguments."""

import copy
import dataclasses
import functools
import itertools
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from ..errors import ExploreError, describe, is_our_bug
from ..placements.notation import Pattern
from ..torchapi import schemas
from ..torchapi.convert import is_dtensor, our_layout, spec_of, waited_local
from ..torchapi.private import unsupported
from ..torchapi.trees import Args, Kwargs, Tree, in_name_order, tensors_in
from .call import Call
from .copies import is_dense
from .facts import is_inexact
from .sample import Sample, Tensors, capture_sample, show_arguments, show_tensor

MAX_ELEMENTS = 2**22
_NEEDS_DTENSORS = re.compile(
    "DTensor|to_local|full_tensor|redistribute|placements|[Mm]esh|process group", re.IGNORECASE
)


def _copy_of(module: torch.nn.Module, stand_ins: Mapping[int, torch.Tensor]) -> torch.nn.Module:
    """Deepcopy refuses the computed tensors that `weight_norm` and its like keep in a module."""
    kept = [value for part in module.modules() for value in vars(part).values()]
    computed = [t for t in kept if isinstance(t, torch.Tensor) and not t.is_leaf]
    return copy.deepcopy(module, {**{id(t): t.detach().clone() for t in computed}, **stand_ins})


class _WithState:
    """A module call whose last tensors are parameters or buffers of the module."""

    def __init__(self, call: Call, names: list[str]) -> None:
        self._call, self._names = call, names
        self._own = threading.local()  # ranks must not swap parameters in one shared module

    def __call__(self, tensors: Tensors) -> Tree:
        if not hasattr(self._own, "module"):
            self._own.module = _copy_of(self._call.callee, {})
        parameters = dict(zip(self._names, tensors[-len(self._names) :], strict=True))

        def call(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(self._own.module, parameters, args, kwargs)

        return Call(call, self._call.args, self._call.kwargs)(tensors)


def callable_name(callee: object) -> str:
    if schemas.is_operator(callee):
        return str(callee)
    if isinstance(callee, functools.partial):
        return callable_name(callee.func)
    return getattr(callee, "__name__", type(callee).__name__)


def _plain_tensor(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """A tensor with values. A DTensor's are made up, as fetching them would take a collective."""
    values = waited_local(tensor) if is_dtensor(tensor) else tensor
    if not is_dtensor(tensor) and not values.is_meta:
        return tensor if device == "cpu" else tensor.to(device)
    replicated = all(p.is_replicate() for p in getattr(tensor, "placements", ()))
    made = values.detach() if replicated and not values.is_meta else _made_up_values(tensor, values)
    where = device if values.is_meta or device != "cpu" else values.device
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(like, dtype=tensor.dtype, device=where).copy_(made)


def _made_up_values(tensor: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """Integers may be indices, so they are drawn from the local tensor if that has any."""
    if is_inexact(tensor.dtype):
        pool = torch.arange(-16, 17) / 4
    elif local.is_meta or not local.numel():
        pool = torch.arange(2)
    else:
        pool = local.detach().flatten().cpu()
    generator = torch.Generator().manual_seed(0)
    return pool[torch.randint(len(pool), tensor.shape, generator=generator)]


def _check_tensors(name: str, tensors: Tensors) -> None:
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise ExploreError(
            f"{name} has lazy parameters: call it once, so that they get their shapes."
        )
    if not all(map(is_dense, tensors)):
        raise ExploreError(
            f"{name} was given a sparse, nested or quantized tensor: pass dense ones."
        )
    total = sum(t.numel() for t in tensors)
    if total > MAX_ELEMENTS:
        raise ExploreError(
            f"The tensors given to {name} hold {total:,} elements, past the size limit of "
            f"{MAX_ELEMENTS:,}. Use smaller ones with the same ranks and the same even or odd sizes."
        )


def mesh_of(tree: Tree) -> DeviceMesh | None:
    """The DeviceMesh that the DTensors among these arguments live on, or None."""
    meshes = {tuple(t.device_mesh.shape): t.device_mesh for t in tensors_in(tree) if is_dtensor(t)}  # type: ignore[attr-defined]
    if len(meshes) > 1:
        raise ExploreError(
            f"The DTensor arguments are on meshes of different shapes: {set(meshes)}."
        )
    return next(iter(meshes.values()), None)


def parameters_of(callee: object) -> dict[str, torch.Tensor]:
    return dict(callee.named_parameters()) if isinstance(callee, torch.nn.Module) else {}


def _autograd_kind(tensor: torch.Tensor) -> str:
    if not tensor.requires_grad:
        return ""
    return "leaf" if tensor.is_leaf else "inner"


def _with_state(sample: Sample, call: Call, names: list[str], backward: bool) -> Sample:
    """A run can only check a module's gradients and buffers if they are inputs."""
    module: Any = call.callee
    written = set(map(id, sample.outside.tensors))
    state = {name: t for name, t in module.named_buffers() if id(t) in written}
    if backward and not names:
        state |= {name: t for name, t in module.named_parameters() if t.requires_grad}
    if not state or sample.traits.untestable:
        return sample
    tensors = [*sample.tensors, *state.values()]
    autograd = [*sample.autograd, *["leaf" if t.requires_grad else "" for t in state.values()]]
    function = _WithState(call, [*names, *state])
    made = capture_sample(
        function, tensors, autograd if sample.autograd else (), sample.name, sample.args
    )
    return dataclasses.replace(made, state=tuple(state))


def shared_memory_warning(sample: Sample, tensors: Tensors) -> str:
    """A warning if a chain of calls writes to an argument that overlaps another."""
    plain = {i: t for i, t in enumerate(tensors) if not (is_dtensor(t) or t.is_meta)}
    where = {i: t.untyped_storage().data_ptr() for i, t in plain.items()}
    for i, k in itertools.permutations(where, 2):
        if i in sample.mutated and where[i] == where[k] and not sample.is_one_aten_call:
            return (
                f"Inputs {i} and {k} share memory, but each is placed as a copy of its own, so the "
                f"write to input {i} does not reach input {k}. Make the view inside the function."
            )
    return ""


def sample_from_call(
    callee: Any,
    args: Args,
    kwargs: Kwargs,
    device: str,
    placed: int | None,
    backward: bool,
    whole: bool = False,
) -> tuple[Sample, Pattern]:
    """The sample, and the layouts that DTensor arguments fix.

    A module's parameters count as inputs if `placed`, the number of tensors that the user gave
    placements for, includes them, or if any is a DTensor. Otherwise they are replicated.
    """
    name = callable_name(callee)
    parameters = parameters_of(callee)
    tensors = tensors_in((args, kwargs))
    exposed = bool(parameters) and (
        placed == len(tensors) + len(parameters) or any(map(is_dtensor, parameters.values()))
    )
    _check_tensors(name, [*tensors, *parameters.values()])
    if isinstance(callee, torch.nn.Module):
        stand_ins = {
            id(p): torch.nn.Parameter(_plain_tensor(p, device).detach().clone(), p.requires_grad)
            for p in parameters.values()
        }
        try:
            callee = _copy_of(callee, stand_ins)
        except Exception as error:
            raise ExploreError(f"{name} cannot be copied: {describe(error)}") from error
        callee = callee if device == "cpu" else callee.to(device)
    call = Call.of(callee, args, kwargs).function
    tensors += parameters.values() if exposed else ()
    fixed = tuple(our_layout(spec_of(t)) if is_dtensor(t) else None for t in tensors)
    autograd = list(map(_autograd_kind, tensors))
    names = list(parameters) if exposed else []
    function = _WithState(call, names) if exposed else call
    text = show_arguments(args, kwargs)
    try:
        sample = capture_sample(
            function, [_plain_tensor(t, device) for t in tensors], autograd, name, text, whole=whole
        )
        if isinstance(callee, torch.nn.Module):
            sample = _with_state(sample, call, names, backward)
    except ExploreError:
        raise
    except Exception as error:
        if is_our_bug(error):
            raise unsupported(f"it fails with {describe(error)}") from error
        given = ", ".join(filter(None, [*(show_tensor(t.dtype, t.shape) for t in tensors), text]))
        why = f"{name} rejects the arguments ({given}): {describe(error)}"
        if not whole and (any(fixed) or _NEEDS_DTENSORS.search(describe(error))):
            why += (
                " (the call must also run on plain tensors, for the unsplit result: if it needs "
                "DTensors, give what it means on whole tensors as reference=)"
            )
        raise ExploreError(why) from error
    return sample, fixed


def sample_with_reference(
    callee: Callable[..., Tree],
    reference: Any,
    args: Args,
    kwargs: Kwargs,
    device: str,
    backward: bool,
) -> tuple[Sample, Pattern]:
    """The sample of `reference`, whose real run is that of `callee`."""
    meaning = functools.wraps(reference, updated=())(
        lambda *a, **k: in_name_order(reference(*a, **k))
    )
    meaning.__name__ = "reference"
    sample, fixed = sample_from_call(meaning, args, kwargs, device, None, backward, whole=True)
    parallel = Call.of(callee, args, kwargs).function
    name = callable_name(callee)
    return dataclasses.replace(sample, name=name, has_reference=True, parallel=parallel), fixed
