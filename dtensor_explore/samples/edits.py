"""Changing the shapes of a sample's call, and running the changed call safely."""

import dataclasses
import math
import random
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from ..calls import guards
from ..calls.call import Call
from ..calls.facts import is_inexact, names_a_choice, names_dims
from ..calls.sample import Sample, show_arguments, some_results
from ..errors import Refused, attempt
from ..torchapi import schemas

Shape = Sequence[int]
MOST_ELEMENTS = 20_000  # of a call that is made larger


def call_of(sample: Sample) -> Call:
    """The sample's call, ready to be changed: the aten call, if the sample is one."""
    program = sample.program
    if sample.has_reference:
        call = Call(None, (), {})
    elif (
        len(program.calls) == 1
        and schemas.is_overload(program.calls[0].function)
        and not (sample.state or program.constants)
    ):
        call = Call(program.calls[0].function, program.calls[0].args, program.calls[0].kwargs)
    elif isinstance(sample.function, Call):
        call = sample.function
    else:
        call = Call(None, (), {})
    return python_call_of(sample, dataclasses.replace(call, tensors=sample.tensors))


def python_call_of(sample: Sample, call: Call) -> Call:
    """The call that made the sample, ready to be changed. With other shapes, a Python function
    may turn into other aten calls than the sample's."""
    roles = sample.traits.roles
    if [t.shape for t in call.tensors] != [t.shape for t in sample.tensors]:
        roles = tuple("data" if is_inexact(t.dtype) else "index" for t in call.tensors)
    return dataclasses.replace(call, parent=sample, roles=roles)


def is_resizable(call: Call) -> bool:
    """False if an input holds values, such as pivots, that are safe only with its own shapes."""
    assert call.parent is not None
    if schemas.is_overload(call.callee):  # such an input may have been optional, and be gone
        return {"fixed", "unchecked"}.isdisjoint(call.roles)
    return call.parent.traits.resizable


def refilled(tensor: torch.Tensor, shape: Shape, role: str, rng: random.Random) -> torch.Tensor:
    """A tensor of another shape whose values lie within this one's range."""
    shape = tuple(shape)
    if shape == tensor.shape:
        return tensor
    generator = torch.Generator().manual_seed(rng.getrandbits(31))
    flat = tensor.detach().cpu().flatten()
    if not len(flat):
        flat = torch.tensor([0, 0 if role == "index" else 1]).to(flat.dtype)
    made = flat[torch.randint(len(flat), shape, generator=generator)]
    if tensor.is_floating_point() and flat.isfinite().all():
        low, high = float(flat.min()), float(flat.max())
        steps = torch.randint(33, shape, generator=generator).double()
        made = (steps / 32 * (high - low) + low).to(flat.dtype)
        if _is_square(tensor.shape) and _is_square(shape) and torch.equal(tensor, tensor.mT):
            # The op may need a symmetric matrix, or even a positive definite one.
            diagonal = 2 * shape[-1] * max(-low, high, 1)
            made = made + made.mT + diagonal * torch.eye(shape[-1], dtype=made.dtype)
    if role == "sorted" and made.ndim:
        made = made.sort(-1).values
    return made.to(tensor.device)


def _is_square(shape: Shape) -> bool:
    return len(shape) > 1 and shape[-1] == shape[-2]


def with_shapes(call: Call, shapes: Sequence[Shape], rng: random.Random) -> Call:
    """Indices are kept below the smallest size that changed. Huge shapes change nothing."""
    old = call.shapes
    if sum(map(math.prod, shapes)) > max(MOST_ELEMENTS, sum(map(math.prod, old))):
        return call
    new_sizes = [n for was, now in zip(old, shapes, strict=True) for n in set(now) - set(was)]
    changed = {}
    for i, (tensor, shape, role) in enumerate(zip(call.tensors, shapes, call.roles, strict=True)):
        changed[i] = refilled(tensor, shape, role, rng)
        if role == "index" and new_sizes:
            changed[i] = changed[i].fmod(max(1, min(new_sizes)))
    return call.with_tensors(changed)


def resized(call: Call, sizes: Mapping[int, int], rng: random.Random, follow: bool) -> Call:
    """Every dim of one size gets another, and if `follow`, so do arguments that say that size."""
    shapes = [[sizes.get(n, n) for n in shape] for shape in call.shapes]
    changes: dict[str, Any] = {}
    for parameter in call.plain_parameters if follow else ():
        value = call.arguments[parameter.name]
        if names_dims(parameter) or "int" not in parameter.real_type.lower():
            continue
        if type(value) is int and value > 1 and not names_a_choice(parameter):
            changes[parameter.name] = sizes.get(value, value)
        elif isinstance(value, (list, tuple)) and value:
            if re.search("stride|dilation|padding", parameter.name):
                continue
            new = [sizes.get(n, n) for n in value]
            is_reshape = math.prod(value) == call.tensors[0].numel() != 1
            if is_reshape and math.prod(new) != math.prod(shapes[0]):
                merged = max(value, key=lambda n: (n not in call.shapes[0], n))
                new[value.index(merged)] = -1
            changes[parameter.name] = new
    return with_shapes(call, shapes, rng).with_arguments(changes)


def changed_sample(call: Call, fit_out: bool = True) -> Sample | Refused:
    """Run a call that was made from a sample. It is refused unless the plain op accepts it."""
    parent = call.parent
    assert parent is not None
    if not call.tensors:
        return Refused("it takes no tensor")
    function: Any = None if call.callee is None else call.function
    if parent.single and call.callee is parent.op and not parent.program.returns_last_result:
        function = some_results(function, parent.output_slots)
    # Under one more mode, torch.compile would leave its function as it is.
    with nullcontext() if parent.traits.compiles else guards.Guarded(made_up=True):
        made = attempt(parent.with_tensors, call.tensors, function)
    if isinstance(made, Refused) or made.traits.untestable:
        return made
    # Torch resizes an `out=` tensor that does not fit, but has deprecated that.
    fitted = {}
    for k, i in made.traits.overwritten:
        shape = made.traits.outputs[k].shape
        if shape != call.tensors[i].shape:
            fitted[i] = refilled(call.tensors[i], shape, "data", random.Random(0))
    if fitted and fit_out:
        return changed_sample(call.with_tensors(fitted), fit_out=False)
    if fitted:
        return Refused("out= does not fit")
    if call.callee is None or made.single:
        return made
    return dataclasses.replace(made, args=show_arguments(call.args, call.kwargs))


def testable_sample(call: Call) -> Sample | Refused:
    """As `changed_sample`, but a call whose result cannot be compared is refused too."""
    made = changed_sample(call)
    if made and made.traits.untestable:
        return Refused(made.traits.untestable)
    return made
