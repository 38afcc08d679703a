"""Placements as plain values: their notation, and which of them a tensor can have."""

import itertools
import math
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from ..errors import ExploreError

REDUCE_OPS = ("sum", "avg", "min", "max", "product", "band", "bor", "bxor")
MAX_RANKS = 256


class Placement(NamedTuple):
    """Where a tensor's values are along one mesh dim, as a plain value that can be hashed and saved."""

    kind: str  # R, S, _S, P, _NormP or MaskP
    dim: int = 0
    op: str = ""
    factor: float = 1  # the split factor of _S, the order of _NormP

    @property
    def is_shard(self) -> bool:
        return self.kind in ("S", "_S")

    @property
    def is_partial(self) -> bool:
        return self.kind in ("P", "_NormP", "MaskP")

    def __str__(self) -> str:
        match self.kind:
            case "R":
                return "R"
            case "S":
                return f"S({self.dim})"
            case "_S":
                return f"_S({self.dim}, {int(self.factor)})"
            case "_NormP":
                return f"_NormP({repr(float(self.factor)).removesuffix('.0')})"
        return f"{self.kind}({self.op})"


Mesh = tuple[int, ...]
Layout = tuple[Placement, ...]  # one tensor: a placement per mesh dim
Layouts = tuple[Layout, ...]  # a source or an output: a layout per tensor
Rule = tuple[Layouts, Layouts]  # a source and an output
Pattern = tuple[Layout | None, ...]  # None stands for "*"


class Topology(NamedTuple):
    """A mesh, and what DTensor's cost model is told about it."""

    mesh: Mesh
    names: tuple[str, ...] | None = None  # of the mesh's dims
    devices_per_host: int | None = None


R = Placement("R")
MASK = Placement("MaskP", op="sum")


def shard(dim: int) -> Placement:
    return Placement("S", dim)


def partial(op: str) -> Placement:
    return Placement("P", op=op)


def replicated(mesh: Mesh) -> Layout:
    return (R,) * len(mesh)


def show_mesh(mesh: Mesh) -> str:
    return "x".join(map(str, mesh))


@lru_cache(maxsize=4096)
def show_layout(layout: Layout) -> str:
    return "".join(map(str, layout))


@lru_cache(maxsize=4096)
def show(layouts: Layouts | None) -> str:
    return ", ".join(map(show_layout, layouts or ()))


_TOKEN = re.compile(
    r"""[\s,\[\]()]*(?:[\w.]+\.)?_?
    (?P<name>replicated?|stridedshard|shard|normpartial|normp|maskpartial|maskp|partial|r|s|p)
    \s*(?:(?P<digits>-?\d+)|\((?P<args>(?:[^()]|\([^()]*\))*)\))?[\s,\[\]()]*""",
    re.IGNORECASE | re.VERBOSE,
)


def _placement(name: str, args: list[str]) -> Placement:
    if name.startswith("r") and not args:
        return R
    if name.startswith("mask"):
        return MASK
    if name.startswith("norm") and len(args) <= 1:
        order = float(args[0]) if args else 2.0
        if order != 0 and math.isfinite(order):
            return Placement("_NormP", factor=order)
    if name.startswith("p") and len(args) <= 1:
        op = {"prod": "product", "mean": "avg"}.get(args[0], args[0]) if args else "sum"
        if op in REDUCE_OPS:
            return partial(op)
    if name in ("s", "shard") and len(args) == 1:
        return shard(int(args[0]))
    if name.startswith("s") and len(args) == 2 and int(args[1]) > 0:
        return Placement("_S", int(args[0]), factor=int(args[1]))
    raise ValueError(name)


@lru_cache(maxsize=4096)
def parse_layout(text: str) -> Layout:
    """The placements of one tensor, such as `S(0)R` or `(Shard(dim=0), Replicate())`."""
    layout: list[Placement] = []
    position = 0
    try:
        while position < len(text) or not layout:
            token = _TOKEN.match(text, position)
            if token is None or text.count("(") != text.count(")"):
                raise ValueError(text)
            words = (token["digits"] or token["args"] or "").lower().split(",")
            args = [word.split("=")[-1].strip(" '\"") for word in words if word.strip()]
            layout.append(_placement(token["name"].lower(), args))
            position = token.end()
    except ValueError:
        raise ExploreError(
            f"Cannot read the placement {text!r}. Write R, S(dim), _S(dim, factor), _NormP(order) "
            f"or P(op) with op one of {', '.join(REDUCE_OPS)}."
        ) from None
    return tuple(layout)


def _split_commas(text: str) -> list[str]:
    parts, depth = [""], 0
    for char in text:
        depth += (char in "([") - (char in ")]")
        if char == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += char
    if len(parts) > 1 and not parts[-1].strip():
        parts.pop()
    return [part.strip() for part in parts]


def as_text(value: object) -> str:
    """Torch's own Placement objects print in the notation, so text is the one way in."""
    if isinstance(value, Sequence) and not isinstance(value, (str, Placement)):
        return "[" + ", ".join(map(as_text, value)) + "]"
    kind = type(value)
    if hasattr(value, "is_partial") and kind is not Placement and not _is_torch_placement(kind):
        raise ExploreError(
            f"{kind.__name__} is not one of torch's own placements: use one of those."
        )
    return str(value)


def _is_torch_placement(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def parse_pattern(value: object, mesh_ndim: int | None = None) -> Pattern:
    """A layout or `*` for each tensor. Brackets around the whole list are optional."""
    parts = _split_commas(as_text(value))
    if len(parts) == 1 and parts[0][:1] in ("[", "(") and parts[0][-1:] in ("]", ")"):
        inner = parse_pattern(parts[0][1:-1], mesh_ndim)
        one_tensor = len(inner) == mesh_ndim and all(
            layout and len(layout) == 1 for layout in inner
        )
        return (tuple(layout[0] for layout in inner if layout),) if one_tensor else inner
    return tuple(None if part == "*" else parse_layout(part) for part in parts)


@lru_cache(maxsize=4096)
def parse_layouts(text: str) -> Layouts:
    return tuple(map(parse_layout, _split_commas(text))) if text else ()


def split_rule(text: str) -> tuple[str, str]:
    sides = [side.strip() for side in re.split("->|→|=>", text)]
    if len(sides) != 2 or not all(sides):
        raise ExploreError(f"Cannot read the rule {text!r}. Write it like 'S(0), R -> S(0)'.")
    return sides[0], sides[1]


def fit_layout(layout: Layout, ndim: int, mesh: Mesh, what: str) -> Layout:
    """The layout with negative dims resolved, if it suits the tensor and the mesh."""
    if len(layout) != len(mesh):
        raise ExploreError(
            f"{show_layout(layout)} for {what} has {len(layout)} placement(s), but the mesh "
            f"{mesh} needs {len(mesh)}: one per mesh dim, as in {'S(0)' + 'R' * (len(mesh) - 1)}."
        )
    for placement in layout:
        if placement.is_shard and not -ndim <= placement.dim < ndim:
            fix = f"use a dim from 0 to {ndim - 1}" if ndim else "a scalar cannot be sharded"
            raise ExploreError(f"{placement} is out of range for {what} with {ndim} dim(s): {fix}.")
    return tuple(p._replace(dim=p.dim % ndim) if p.is_shard else p for p in layout)


def is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def checked_count(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    """The argument as an int, if it is a whole number within these bounds."""
    if (
        isinstance(value, numbers.Integral)
        and not isinstance(value, bool)
        and least <= int(value) <= most
    ):
        return int(value)
    bounds = f"from {least} up" if most == math.inf else f"from {least} to {most:,}"
    raise ExploreError(f"{name} must be a whole number {bounds}, not {value!r}.")


def parse_mesh(mesh: object) -> Mesh:
    sizes = getattr(mesh, "shape", None) or mesh  # a DeviceMesh lends its shape
    sizes = tuple(sizes.values()) if isinstance(sizes, Mapping) else sizes
    sizes = tuple(sizes) if isinstance(sizes, (tuple, list)) else (sizes,)
    if not sizes or not all(map(is_count, sizes)):
        raise ExploreError(
            "mesh must be a positive world size, a shape like (2, 2), or sizes by name like "
            f"{{'dp': 2, 'tp': 2}}, not {mesh!r}."
        )
    if math.prod(sizes) > MAX_RANKS:
        raise ExploreError(f"mesh={mesh!r} has more than {MAX_RANKS} ranks; use a smaller mesh.")
    return tuple(map(int, sizes))


def parse_mesh_names(mesh: object) -> tuple[str, ...] | None:
    names = tuple(mesh) if isinstance(mesh, Mapping) else getattr(mesh, "mesh_dim_names", None)
    if not all(isinstance(name, str) and name for name in names or ()):
        raise ExploreError(f"The dims of a mesh are named by strings, unlike those of {mesh!r}.")
    return names


@lru_cache(maxsize=4096)
def without_masks(layouts: Layouts) -> Layouts:
    """A rank masks its replica of an index by itself, so MaskP on an input moves no data."""
    return tuple(tuple(R if p.kind == "MaskP" else p for p in layout) for layout in layouts)


def collective_between(before: Placement, after: Placement) -> str:
    """The collective that changes a placement on one mesh dim; "" if a rank can do it alone."""
    if before in (after, R):
        return ""
    if before.is_partial:
        return "reduce_scatter" if after.is_shard else "all_reduce"
    return "all_to_all" if after.is_shard else "all_gather"


def collectives_between(before: Layouts, after: Layouts) -> list[str]:
    pairs = zip(without_masks(before), without_masks(after), strict=False)
    return [name for layout, new in pairs for name in map(collective_between, layout, new) if name]


ORDINARY = ("sum", "avg", "min", "max")


def reduce_ops(dtype: torch.dtype) -> tuple[str, ...]:
    if dtype.is_complex:
        return ("sum", "avg")
    if dtype.is_floating_point:
        return ORDINARY
    return ("min", "max") if dtype == torch.bool else ("sum", "min", "max")


def dtype_allows(dtype: torch.dtype, placement: Placement) -> bool:
    """Whether values of this dtype can be divided into such pieces at all."""
    if placement.kind == "_NormP":
        return dtype.is_floating_point
    if placement.kind != "P" or placement.op in ("sum", "product"):
        return True
    if placement.op in ORDINARY:
        return placement.op in reduce_ops(dtype)
    return not (dtype.is_floating_point or dtype.is_complex)


def why_not_reducible(dtype: torch.dtype, layout: Layout) -> str:
    """Why pieces of this dtype cannot be put together by this layout, or ""."""
    for placement in layout:
        if dtype.is_complex and placement.op in ("min", "max"):
            return f"complex numbers have no order, as {show_layout(layout)} needs"
        if placement.op in ("band", "bor", "bxor") and not dtype_allows(dtype, placement):
            return f"{dtype} has no bitwise operations, as {show_layout(layout)} needs"
    return ""


def placements_for(ndim: int, dtype: torch.dtype) -> list[Placement]:
    return [R, *map(shard, range(ndim)), *map(partial, reduce_ops(dtype))]


def layouts_for(
    ndim: int, dtype: torch.dtype, mesh: Mesh, layout: Iterable[Placement] = ()
) -> list[Layout]:
    """Every layout of a tensor, from the ordinary placements and those of `layout` that fit."""
    fitting = [p for p in layout if dtype_allows(dtype, p) and (not p.is_shard or p.dim < ndim)]
    placements = dict.fromkeys([*placements_for(ndim, dtype), *sorted(fitting)])
    return list(itertools.product(placements, repeat=len(mesh)))


def is_rare_placement(placement: Placement) -> bool:
    return placement.kind not in ("R", "S") and placement.op not in ORDINARY


def implying_layouts(layout: Layout) -> Iterator[Layout]:
    """Layouts whose validity implies this one's, as R implies P(max)."""
    for k, placement in enumerate(layout):
        if placement.kind == "_S" or (
            placement.kind == "P" and placement.op in ("avg", "min", "max")
        ):
            yield (*layout[:k], shard(placement.dim) if placement.is_shard else R, *layout[k + 1 :])
