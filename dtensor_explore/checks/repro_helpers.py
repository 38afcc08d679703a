"""What only the repro of a check needs. It gets these as source, so they may use nothing of the
package but `portable.py`."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .portable import forward_and_backward, indices_in, named_leaves, named_state, named_tensors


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
