"""Tensors, placements and programs as Python source."""

import itertools
import textwrap
from typing import Any

import numpy as np
import torch

from ..calls.call import Program, Ref, TorchCall, dotted_name, is_name, literal, variable
from ..calls.copies import overlaps, storage_span
from ..placements.notation import Layout, Placement
from ..torchapi.trees import leaves


def _shortened(values: Any) -> Any:
    """float32 values with just the digits that tell them apart."""
    if isinstance(values, list):
        return list(map(_shortened, values))
    short = float(str(np.float32(values)))
    return short if np.float32(short) == np.float32(values) else values


def _in_rows(values: Any) -> str:
    """A long matrix gets a line for each row."""
    whole = literal(values)
    if len(whole) <= 100 or not isinstance(values[0], list):
        return whole
    return "[\n" + textwrap.indent("".join(f"{_in_rows(row)},\n" for row in values), "    ") + "]"


def tensor_literal(tensor: torch.Tensor) -> str:
    tensor = tensor.detach()
    options = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
    options += "" if tensor.is_cpu else f", device={str(tensor.device)!r}"
    shape, stride = tuple(tensor.shape), tensor.stride()
    if not tensor.numel():
        return f"torch.empty({shape}{options})"
    if overlaps(tensor):
        flat = tensor.as_strided((storage_span(shape, stride),), (1,))
        return f"{tensor_literal(flat)}.as_strided({shape}, {stride})"
    values = _shortened(tensor.tolist()) if tensor.dtype == torch.float32 else tensor.tolist()
    made = f"torch.tensor({_in_rows(values)}{options})"
    distinct = set(map(literal, leaves(values)))
    if len(distinct) == 1 and tensor.numel() > 4:
        made = f"torch.full({shape}, {distinct.pop()}{options})"
    if stride == torch.empty(shape, device="meta").stride():
        return made
    return f"torch.empty_strided({shape}, {stride}{options}).copy_({made})"


def _subscript(index: Any, inputs: int) -> str:
    if isinstance(index, tuple) and len(index) > 1:
        return ", ".join(_subscript(part, inputs) for part in index)
    if not isinstance(index, slice):
        return literal(index, inputs)
    parts = ["" if p is None else literal(p, inputs) for p in (index.start, index.stop, index.step)]
    return ":".join(parts).removesuffix(":")


def _expression(call: TorchCall, inputs: int) -> str:
    args = [literal(arg, inputs) for arg in call.args]
    args += [
        f"{key}={literal(value, inputs)}" if is_name(key) else f"**{literal({key: value}, inputs)}"
        for key, value in call.kwargs.items()
    ]
    function = dotted_name(call.name)
    if not (call.name.startswith("torch.Tensor.") and call.args and isinstance(call.args[0], Ref)):
        return f"{function}({', '.join(args)})"
    match call.name.split(".")[2:]:
        case ["__getitem__"]:
            return f"{args[0]}[{_subscript(call.args[1], inputs)}]"
        case ["__setitem__"]:
            return f"{args[0]}[{_subscript(call.args[1], inputs)}] = {args[2]}"
        case [attribute, "__get__"]:
            return f"{args[0]}.{attribute}"
        case [attribute, "__set__"]:
            return f"{args[0]}.{attribute} = {args[1]}"
    return f"{args[0]}{function.removeprefix('torch.Tensor')}({', '.join(args[1:])})"


def _read_again(expression: str, call: TorchCall, inputs: int) -> str:
    """The lines after it hold the values that were read, so a rank must read the same."""
    if call.name.endswith(("numpy", "__array__")):
        expression += ".tolist()"
    read = literal(call.read, inputs)
    return f"torch.testing.assert_close({expression}, {read}, rtol=1e-4, atol=0, equal_nan=True)"


def function_source(program: Program, inputs: int, name: str, checked: bool = False) -> str:
    """A function that takes the inputs and returns a list of the outputs. If `checked`, it
    asserts that the values which the original read into Python are the same."""
    lines = [
        f"c{i} = {tensor_literal(constant)}"
        + (".requires_grad_()" if constant.requires_grad else "")
        for i, constant in enumerate(program.constants)
    ]
    returned = literal(list(program.outputs), inputs)
    for call in program.calls:
        names = [variable(ref, inputs) if ref else "_" for ref in call.results]
        expression = _expression(call, inputs)
        if call.read is not None:
            lines += [_read_again(expression, call, inputs)] if checked else []
        elif call is program.calls[-1] and program.returns_last_result and all(call.results):
            returned = f"list({expression})" if call.returns_many else f"[{expression}]"
        elif any(call.results):
            target = f"[{', '.join(names)}]" if call.returns_many else names[0]
            lines.append(f"{target} = {expression}")
        else:
            lines.append(expression)
    body = "".join(f"    {line}\n" for line in (*lines, f"return {returned}"))
    return f"def {name}({', '.join(f'x{i}' for i in range(inputs))}):\n{body}"


def placements_literal(layout: Layout) -> str:
    def one(p: Placement) -> str:
        return {
            "R": "Replicate()",
            "S": f"Shard({p.dim})",
            "_S": f"_StridedShard({p.dim}, split_factor={int(p.factor)})",
            "_NormP": f"_NormPartial({p.factor:g})",
        }.get(p.kind, f'Partial("{p.op}")')

    return f"[{', '.join(map(one, layout))}]"


def custom_names(*programs: Program) -> list[str]:
    """The functions that torch alone does not define."""
    names = (call.name for call in itertools.chain(*(program.calls for program in programs)))
    builtin = ("torch.ops.aten.", "torch.ops.prims.")
    return sorted(
        {
            n
            for n in names
            if not n.startswith("torch.") or (".ops." in n and not n.startswith(builtin))
        }
    )
