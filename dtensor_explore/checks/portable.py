"""The parts of a check that its repro repeats. A repro gets them as source, so they may use
nothing else of the package."""

import copy
import dataclasses
import random
from collections.abc import Mapping
from contextlib import nullcontext
from types import MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch


def named_leaves(tree: Any, into_objects: bool = True, seen: tuple[int, ...] = ()) -> Any:
    """What nested mappings, sequences and records hold, by paths such as "logits" or "0.mask"."""
    if id(tree) in seen:
        return {}
    if isinstance(tree, Mapping):
        items = sorted(tree.items(), key=lambda item: str(item[0]))
    elif isinstance(tree, (list, tuple)):
        items = list(enumerate(tree))
    elif isinstance(tree, (torch.Tensor, ModuleType)) or callable(tree):
        return {"": tree}
    elif dataclasses.is_dataclass(tree):
        items = [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    elif hasattr(tree, "__dict__") and (into_objects or not seen):
        items = sorted(vars(tree).items())
    else:
        return {"": tree}
    found = {}
    for key, item in items:
        for path, leaf in named_leaves(item, into_objects, (*seen, id(tree))).items():
            found[f"{key}.{path}".rstrip(".")] = leaf
    return found


def named_tensors(tree: Any) -> Any:
    """The tensors in a result by their paths, with numbers and NumPy arrays as tensors too."""
    found = {}
    for path, leaf in named_leaves(tree).items():
        if isinstance(leaf, torch.Tensor):
            found[path] = leaf
        elif isinstance(leaf, (int, float, complex, np.generic, np.ndarray)):
            array = np.array(leaf)
            if array.dtype.kind in "biufc":
                found[path] = torch.from_numpy(array)
    return found


def copy_of_inputs(inputs: Any, part: int, parts: int, float32: bool) -> Any:
    """A deep copy whose tensors are cut along dim 0 to one of `parts`. One row is broadcast."""
    copies = {}
    for leaf in named_leaves(inputs).values():
        if isinstance(leaf, torch.Tensor):
            own = leaf.chunk(parts)[part] if leaf.ndim and len(leaf) > 1 else leaf
            if float32 and own.dtype in (torch.bfloat16, torch.float16):
                own = own.float()
            copies[id(leaf)] = own.detach().clone().requires_grad_(leaf.requires_grad)
        elif not isinstance(leaf, np.ndarray):
            copies[id(leaf)] = leaf
    # Python cannot copy a read-only mapping by itself.
    copy._deepcopy_dispatch[MappingProxyType] = (  # type: ignore[attr-defined]
        lambda mapping, memo: MappingProxyType(copy.deepcopy(dict(mapping), memo))
    )
    return copy.deepcopy(inputs, copies)


def cast_half_to_float32(module: torch.nn.Module) -> None:
    half = (torch.bfloat16, torch.float16)
    for each in module.modules():
        for tensor in (*each.parameters(False), *each.buffers(False)):
            if tensor.dtype in half and hasattr(tensor, "to_local"):
                wide = torch.nn.Parameter(tensor.detach().float(), tensor.requires_grad)
                vars(wide).update({k: v for k, v in vars(tensor).items() if k not in vars(wide)})
                torch.utils.swap_tensors(tensor, wide)
            elif tensor.dtype in half:
                tensor.data = tensor.data.float()


def local_tensor(tensor: Any) -> Any:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def fill_zero_parameters(parameters: Any) -> None:
    """Give other values to parameters that are all zeros, the same ones on every rank."""
    for parameter in parameters:
        local = local_tensor(parameter)
        if local.is_floating_point() and not local.is_meta and not local.any():
            values = torch.randn(local.shape, generator=torch.Generator().manual_seed(0))
            local.copy_(values / 10)


def vary_shards(parameters: Any) -> None:
    """Scale the elements of each sharded parameter by factors that its replicas alone share."""
    for parameter in parameters:
        placements = getattr(parameter, "placements", ())
        if any(hasattr(each, "dim") for each in placements) and parameter.is_floating_point():
            at = zip(placements, parameter.device_mesh.get_coordinate(), strict=True)
            seed = hash(tuple(n for each, n in at if hasattr(each, "dim"))) % 2**32
            local = local_tensor(parameter)
            local.mul_(0.5 + torch.rand(local.shape, generator=torch.Generator().manual_seed(seed)))


def fill_with_indices(module: torch.nn.Module) -> None:
    """Make each element of each parameter a float of its own, which `indices_in` reads back."""
    start = 2**24  # as bits, the first of a long run of floats too small for any real weight
    for parameter in module.parameters():
        bits = torch.arange(start, start + parameter.numel(), dtype=torch.int32, device="cpu")
        parameter.detach().copy_(bits.view(torch.float32).view(parameter.shape))
        start += parameter.numel()


def indices_in(tensor: torch.Tensor, count: int) -> Any:
    """For each element, its index among all `count` of the whole module's; -1 if it is new."""
    indices = tensor.detach().real.float().contiguous().view(torch.int32).long() - 2**24
    return torch.where((indices >= 0) & (indices < count), indices, -1)


def modules_by_whole_name(before: Any, made: Any) -> Any:
    """The parallel modules, by the names that they had `before` a plan wrapped or replaced them.
    `made` is what the plan returned: a module, a pipeline's stages, or None."""
    wrappers = {"", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
    roots = [
        leaf for leaf in named_leaves(made, False).values() if isinstance(leaf, torch.nn.Module)
    ]
    names_before = {id(module): name for name, module in reversed(before.items())}
    found = {}
    for root in roots or [before[""]]:
        now = dict(root.named_modules(remove_duplicate=False))
        prefix = next((name for name, module in now.items() if module is before[""]), "")
        for name, module in now.items():
            words = name.removeprefix(prefix).split(".")
            if id(root) in names_before:
                words = [names_before[id(root)], *words]
            found[".".join(word for word in words if word not in wrappers)] = module
    present = {id(each) for root in roots or [before[""]] for each in root.modules()}
    kept = {name: module for name, module in before.items() if id(module) in present}
    kept_ids = set(map(id, kept.values()))
    return {name: module for name, module in found.items() if id(module) not in kept_ids} | kept


def named_state(modules: Any, kind: str) -> Any:
    """The "parameters" or "buffers" of named modules. A tied one comes under each of its names."""
    found = {}
    for prefix, module in modules.items():
        for name, tensor in getattr(module, f"named_{kind}")(recurse=False):
            found[f"{prefix}.{name}".lstrip(".")] = tensor
    return found


def default_loss(output: Any, counts: Any) -> Any:
    """A mean over all float outputs that each rank can take of its own piece, however it is cut.
    `counts` has the number of elements to divide by for each path."""
    total = None
    for path, tensor in named_leaves(output, False).items():
        if path not in counts or not isinstance(tensor, torch.Tensor):
            continue
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        tensor = tensor.real + tensor.imag if tensor.is_complex() else tensor
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        if tensor.ndim:
            term = tensor.sub(1).asinh().nan_to_num(0, 0, 0).square().sum() / counts[path]
        else:  # the module's own loss, or a metric: a mean stays one only if kept linear
            term = tensor.nan_to_num(0, 0, 0) * tensor.requires_grad
        total = term if total is None else total + term
    return total


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def forward_and_backward(
    module: torch.nn.Module, inputs: Any, loss: Any, context: Any, note: Any
) -> None:
    """The step of a check without `step=`. `note` hears of the "output" and of the "loss"."""
    args, kwargs = inputs
    output = module(*args, **kwargs)
    note("output", output)
    with context or nullcontext():
        value = loss(output, *args)
        note("loss", value)
        if value is not None and value.requires_grad:
            value.backward()
