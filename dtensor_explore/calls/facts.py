"""The one table of what we take for granted about ops, from their names, tags and schemas."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..torchapi import schemas
from ..torchapi.trees import Args, Kwargs

# What an input may hold, by the name of the aten argument that it reaches. Later roles win.
ROLES = ("data", "sorted", "index", "unchecked", "fixed")
_INTEGER_ROLES = {
    "index": re.compile("index|indices|target"),
    "unchecked": re.compile("repeats|targets"),
    "fixed": re.compile(".*(pivots|offset.*|lengths|sorter|bag_size|batch_sizes|maximum_indices)"),
}
_SORTED = ("boundaries", "sorted_sequence", "bins")
_SAFE_ON_NAN = re.compile(
    "(add|badd)?b?m[mv]|v?dot|cum(sum|prod)|_(log_)?softmax|cat|stack|flip|tri[lu]|_unsafe_view"
)
_STATISTICS = ("running_mean", "running_var")


class Facts(NamedTuple):
    """What kind of op one overload is."""

    pointwise: bool  # by torch's own tag
    adds_up: bool  # it only sums its input, so it is exact on small whole numbers
    never_rounds: bool  # though it computes: the last bit of its result is what it is for
    rearranges: bool  # it is a view, or the copying or in-place form of one
    aliases: bool  # it only makes or changes a view
    written: tuple[str, ...]  # the arguments that it writes to
    bookkeeping: bool  # autograd and tensor literals add it around the calls that matter
    allocates: bool  # without filling the memory
    reads_no_values: bool  # it takes only the shape and the like from its input
    overwrites: bool  # its first input, without reading it
    resizes: bool  # and so may leave memory unfilled
    copies: bool  # its result holds its inputs' values as they are
    elementwise: bool  # it is a view, a pointwise op or a reduction, whose kernel checks its inputs
    takes_non_finite: bool  # its kernel is of a kind that is safe on NaN and inf
    trusts_its_caller: bool  # torch's own code is its only caller, so its kernel may check nothing
    backward_kernel: bool  # a backward op that is not made of other ops, which would check
    unchecked_indices: bool  # an index out of range is not refused
    squeezes: bool  # it drops dims of size 1, which a shard may have where the whole does not


def _has_a_view_form(stem: str) -> bool:
    name = stem.removesuffix("_copy").strip("_").removeprefix("unsafe_")
    plain = schemas.find_operator(f"aten.{name}")
    return plain is not None and any(map(schemas.is_view, schemas.overloads_of(plain)))


@functools.lru_cache(maxsize=4096)
def facts_of(op: schemas.Overload) -> Facts:
    stem = schemas.stem(op)
    view = schemas.is_view(op)
    simple = view or any(schemas.has_tag(op, tag) for tag in ("pointwise", "reduction"))
    simple |= bool(re.match("is|nan|_to_copy|scalar_tensor|(ones|zeros|full)_like", stem))
    tensors = sum("Tensor" in p.type for p in schemas.parameters(op))
    internal = "backward" in stem or (tensors > 1 and re.match("_(?!foreach)|native_", stem))
    # Batch norm's schema does not say that it writes to its statistics.
    written = [p.name for p in schemas.parameters(op) if p.written or p.name in _STATISTICS]
    elementwise = simple and not stem.startswith(("special_", "istft"))
    return Facts(
        pointwise=schemas.has_tag(op, "pointwise"),
        adds_up=stem in ("sum", "cumsum"),
        never_rounds=stem.startswith("nextafter"),
        rearranges=op.namespace == "aten" and _has_a_view_form(stem),
        aliases=view or schemas.has_tag(op, "inplace_view"),
        written=tuple(written),
        bookkeeping=str(op) in ("aten.detach.default", "aten.lift_fresh.default"),
        allocates=stem.startswith(("empty", "new_empty")),
        reads_no_values=bool(re.search("^empty|^new_|_like$", stem)),
        overwrites=bool(re.match(r"aten\.(fill|zero|copy)_\.", str(op))),
        resizes=stem.startswith("resize"),
        copies=view or bool(re.match("clone|_to_copy|cat|stack", stem)),
        elementwise=elementwise,
        takes_non_finite=elementwise or bool(_SAFE_ON_NAN.fullmatch(stem)),
        trusts_its_caller=op.namespace == "aten" and bool(internal) and not simple,
        backward_kernel="backward" in stem and schemas.has_own_cpu_kernel(op),
        squeezes=bool(re.fullmatch("squeeze(_|_copy)?", stem)),
        unchecked_indices=bool(re.search("backward|unsafe", stem)),
    )


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def coarsest_eps(dtypes: Iterable[torch.dtype], default: float = 2.0**-23) -> float:
    """The largest machine epsilon among them, or `default` if all are exact."""
    return max((torch.finfo(d).eps for d in dtypes if is_inexact(d)), default=default)


def role_of(op: schemas.Overload, name: str, tensor: torch.Tensor) -> str:
    if name in _SORTED:
        return "sorted"
    if is_inexact(tensor.dtype) or tensor.dtype == torch.bool:
        return "data"
    role = next((role for role, names in _INTEGER_ROLES.items() if names.fullmatch(name)), "data")
    if role == "index" and tensor.dtype == torch.uint8:
        return "data"  # a mask of the old kind
    return "unchecked" if role == "index" and facts_of(op).unchecked_indices else role


def names_dims(parameter: schemas.Parameter) -> bool:
    return "int" in parameter.type and bool(
        re.fullmatch(r"(\w+_)?(d|dims?|dimension|axis|axes)\d?", parameter.name)
    )


def spells_shape(value: object, shape: Sequence[int]) -> bool:
    return (
        isinstance(value, (list, tuple))
        and 0 < len(value) == len(shape)
        and all(type(n) is int and n in (-1, size) for n, size in zip(value, shape, strict=True))
    )


def takes_a_shape(name: str) -> bool:
    """Whether a torch function of this name is told the shape of its result."""
    return bool(re.search("view|shape|expand|broadcast|new_", name))


def size_parameter(op: schemas.Overload, args: Args, kwargs: Kwargs, shape: Sequence[int]) -> str:
    """The name of the argument that spells out the output's shape, if there is one."""
    for name, value in schemas.named_arguments(op, args, kwargs).items():
        if re.fullmatch("(input_|self_)?(sizes?|shape)", name) and spells_shape(value, shape):
            return name
    return ""


def names_a_choice(parameter: schemas.Parameter) -> bool:
    """An enum, which kernels do not check."""
    return bool(re.search("reduction|mode|normalization", parameter.name))
