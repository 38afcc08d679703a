"""What the repro of a check is made of: first the parts that the check itself uses too, then those
that only its repro needs. A repro gets them as source, so they may use nothing else of the package.
"""

import copy
import dataclasses
import random
from collections.abc import Mapping
from contextlib import nullcontext
from types import MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist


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


def train(
    module: torch.nn.Module, modules: Any, inputs: Any, passes: Any, optimizer: Any, steps: int
) -> Any:
    """The results of the last step, by kind, name and path. `modules` are by their whole names."""
    parameters = named_state(modules, "parameters")
    stepper = optimizer and optimizer(list(dict.fromkeys(parameters.values())))
    found = {}

    def note(kind: str, value: object, name: str = "") -> None:
        for path, tensor in named_tensors(value).items():
            tensor = tensor.detach()
            if not tensor.is_meta:
                found[kind, name, path] = tensor.to_dense() if tensor.is_sparse else tensor.clone()

    for _ in range(steps):
        found.clear()
        for parameter in parameters.values():
            parameter.grad = None
        own = inputs()
        passes(module, own, note)
        for name, now in named_state(modules, "parameters").items():
            if parameters[name].grad is None:  # a plan may swap parameters during a pass
                parameters[name] = now
            note("gradient", parameters[name].grad, name)
        if stepper:
            stepper.step()
    for path, leaf in named_leaves(own).items():
        found["written input", "", path.partition(".")[2]] = leaf
        found["input gradient", "", path.partition(".")[2]] = getattr(leaf, "grad", None)
    for name, parameter in parameters.items():
        note("parameter", parameter, name)
        note("gradient after the step", parameter.grad, name)
    for name, buffer in named_state(modules, "buffers").items():
        note("buffer", buffer, name)
    return found


def passes_with(loss: Any, context: Any) -> Any:
    return lambda module, inputs, note: forward_and_backward(
        module, inputs, loss, context and context(), note
    )


def passes_of_step(step: Any, mesh: Any) -> Any:
    return lambda module, inputs, note: note("loss", step(module, mesh, *inputs[0], **inputs[1]))


def made_whole(tensor: torch.Tensor) -> Any:
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().cpu().clone()


def copies_on_ranks(tensor: Any, mesh: Any, ranks: Any, cuts: Any) -> Any:
    """Each copy of a tensor that `ranks` hold between them. `cuts` say how to join plain pieces:
    by mesh dim, the tensor dim that is cut, or "sum" or "avg"."""
    pieces = [torch.empty(0)] * dist.get_world_size()
    dist.all_gather_object(pieces, None if tensor is None or tensor.is_meta else made_whole(tensor))
    lacking = [rank for rank in ranks if pieces[rank] is None]
    assert not lacking, f"there is none on ranks {lacking}"
    held = {np.unravel_index(rank, tuple(mesh.shape)): pieces[rank] for rank in sorted(ranks)}
    for dim, cut in reversed(cuts.items()):
        lines = {}  # type: ignore[var-annotated]
        for place, piece in held.items():
            line = () if dim is None else (*place[:dim], 0, *place[dim + 1 :])
            lines.setdefault(line, []).append(piece)
        if isinstance(cut, int):
            held = {line: torch.cat(own, cut) for line, own in lines.items()}
        else:
            held = {
                line: sum(own) / (len(own) if cut == "avg" else 1) for line, own in lines.items()
            }
    return list(held.values())


def take_weights(whole: Any, modules: Any, mesh: Any, readings: Any) -> None:
    """Give a module that is on the meta device the ranks' weights."""
    theirs = named_state(modules, "parameters") | named_state(modules, "buffers")
    own = dict(whole.named_modules())
    for name, tensor in (named_state(own, "parameters") | named_state(own, "buffers")).items():
        if name in readings:
            values = copies_on_ranks(theirs.get(name), mesh, *readings[name])[0].to(tensor.dtype)
            if isinstance(tensor, torch.nn.Parameter):
                values = torch.nn.Parameter(values, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, values)


def assert_copies_close(key: object, copies: Any, want: Any, atol: float) -> None:
    for got in copies:
        wide = torch.promote_types(got.dtype, torch.float64)
        expected = torch.zeros_like(got) if want is None else want.detach().cpu()
        torch.testing.assert_close(
            got.to(wide),
            expected.to(wide),
            rtol=0,
            atol=atol,
            equal_nan=True,
            msg=f"{key}: {{}}".format,
        )


def assert_elements_close(
    key: Any, got: Any, indices: Any, want: Any, start: int, atol: float
) -> None:
    """For a parameter of the ranks that holds elements of the whole module's, from index `start`."""
    at = indices_in(made_whole(indices), start + want.numel()) - start
    if (at >= 0).any():
        assert got is not None, f"{key}: there is none"
    if got is not None:
        assert_copies_close(key, [made_whole(got)[at >= 0]], want.flatten()[at[at >= 0]], atol)
