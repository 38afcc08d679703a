"""Which placements a tensor can have."""

import itertools
from collections.abc import Iterable, Iterator

import torch

from .notation import Layout, Mesh, Placement, R, partial, shard, show_layout

ORDINARY = ("sum", "avg", "min", "max")


def reduce_ops(dtype: torch.dtype) -> tuple[str, ...]:
    if dtype.is_complex:
        return ("sum", "avg")
    if dtype.is_floating_point:
        return ORDINARY
    return ("min", "max") if dtype == torch.bool else ("sum", "min", "max")


def allows(dtype: torch.dtype, placement: Placement) -> bool:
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
        if placement.op in ("band", "bor", "bxor") and not allows(dtype, placement):
            return f"{dtype} has no bitwise operations, as {show_layout(layout)} needs"
    return ""


def placements_for(ndim: int, dtype: torch.dtype) -> list[Placement]:
    return [R, *map(shard, range(ndim)), *map(partial, reduce_ops(dtype))]


def layouts_for(
    ndim: int, dtype: torch.dtype, mesh: Mesh, extra: Iterable[Placement] = ()
) -> list[Layout]:
    """Every layout of a tensor, from the ordinary placements and those of `extra` that fit."""
    fitting = [p for p in extra if allows(dtype, p) and (not p.is_shard or p.dim < ndim)]
    placements = dict.fromkeys([*placements_for(ndim, dtype), *sorted(fitting)])
    return list(itertools.product(placements, repeat=len(mesh)))


def is_rare(placement: Placement) -> bool:
    return placement.kind not in ("R", "S") and placement.op not in ORDINARY


def implying_layouts(layout: Layout) -> Iterator[Layout]:
    """Layouts whose validity implies this one's, as R implies P(max)."""
    for k, p in enumerate(layout):
        if p.kind == "_S" or (p.kind == "P" and p.op in ("avg", "min", "max")):
            yield (*layout[:k], shard(p.dim) if p.is_shard else R, *layout[k + 1 :])
