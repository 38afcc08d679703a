"""Plain values as Python source. Whatever text they hold stays text."""

import keyword
import math
import textwrap
from typing import Any

import numpy as np
import torch

from ..errors import ExploreError
from .program import Ref


def comment(text: str) -> str:
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return "\n".join(f"# {line}" for line in textwrap.wrap(printable, 96, break_on_hyphens=False))


def _float(value: float) -> str:
    if math.isnan(value):
        return "torch.nan"
    if math.isinf(value):
        return "torch.inf" if value > 0 else "-torch.inf"
    return repr(value)


def variable(ref: Ref, inputs: int) -> str:
    """Constants are c0, c1 and so on, inputs are x0, x1, and results are t0, t1."""
    number = int(ref.number)
    if number < 0:
        return f"c{-1 - number}"
    return f"x{number}" if number < inputs else f"t{number - inputs}"


def literal(value: Any, inputs: int = 0) -> str:
    if isinstance(value, Ref):
        return variable(value, inputs)
    if isinstance(value, np.generic):
        return literal(value.item())
    if isinstance(value, float):
        return _float(value)
    if isinstance(value, complex):
        return f"complex({_float(value.real)}, {_float(value.imag)})"
    if value is None or value is Ellipsis or type(value) in (bool, int, str, bytes, range):
        return "..." if value is Ellipsis else repr(value)
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, slice):
        return "slice" + literal((value.start, value.stop, value.step), inputs)
    if isinstance(value, (list, tuple)):
        items = ", ".join(literal(item, inputs) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{literal(k)}: {literal(v, inputs)}" for k, v in value.items()) + "}"
        )
    raise ExploreError(
        f"An argument of type {type(value).__name__} cannot be written as code. "
        "Explore the call with plain numbers, strings and tensors to get a repro."
    )


def is_name(text: Any) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def dotted(name: str) -> str:
    """A dotted name as an expression, also where a part is a keyword."""
    first, *rest = name.split(".")
    if not all(map(str.isidentifier, (first, *rest))):
        raise ExploreError(f"{name!r} is not the name of a function.")
    for part in rest:
        first = f"{first}.{part}" if is_name(part) else f"getattr({first}, {part!r})"
    return first
