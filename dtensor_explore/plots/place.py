"""`place`: one tensor as each rank holds it."""

import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..calls.copies import is_dense
from ..calls.sample import show_tensor
from ..calls.user import MAX_ELEMENTS
from ..engine.exhibits import Redistribution
from ..errors import ExploreError, front
from ..placements.notation import (
    Layout,
    Mesh,
    fit_layout,
    parse_mesh,
    parse_pattern,
    split_rule,
)
from ..placements.options import allows
from ..placements.partials import Divider, Style, grid_of
from ..placements.pieces import to_array, to_tensor
from ..ranks.redistribution import redistributed

if TYPE_CHECKING:
    from .canvas import Picture


@front
def place(tensor: torch.Tensor, placement: Any, mesh: Any = 2, *, seed: int = 0) -> "Picture":
    """A Figure of the tensor beside what each rank holds; its `.locals` lists those tensors.

    `placement` is one for each mesh dim, such as "S(0)", "S(0)P(sum)" or `[Shard(0), Replicate()]`.
    The pieces of a partial are one of many ways to divide it, chosen by `seed`.
    With an arrow, as in "S(0) -> S(1)", it draws what DTensor does to redistribute the tensor,
    and `.locals` are the pieces afterwards.
    """
    from . import placed  # it imports matplotlib, which takes a while

    _check_tensor(tensor)
    mesh = parse_mesh(mesh)
    layout, *targets = _layouts(placement, tensor, mesh)
    held = _pieces(tensor, layout, mesh, seed)
    if not targets:
        figure = placed.plot_pieces(tensor, held, layout, mesh)
        figure.locals = held
        return figure
    moves, note = redistributed(tensor, held, layout, targets[0], mesh)
    figure = placed.plot_move(tensor, Redistribution("", layout, held, moves), note, mesh)
    figure.locals = [move.after.local for move in moves]
    return figure


def _check_tensor(tensor: Any) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise ExploreError(f"place takes a plain tensor, not {type(tensor).__name__}.")
    if tensor.is_meta or not is_dense(tensor):
        kind = "a meta" if tensor.is_meta else "a sparse, nested or quantized"
        raise ExploreError(f"place takes a dense tensor with values, not {kind} one.")
    if tensor.numel() > MAX_ELEMENTS:
        raise ExploreError(f"The tensor is past the size limit of {MAX_ELEMENTS:,} elements.")


def _layouts(placement: Any, tensor: torch.Tensor, mesh: Mesh) -> list[Layout]:
    """The layout that was asked for, and the one after the arrow if there is one."""
    sides: Sequence[Any] = [placement]
    if isinstance(placement, str) and "*" in placement:
        raise ExploreError(f"place needs definite placements, not the * in {placement!r}.")
    if isinstance(placement, str) and re.search("->|→|=>", placement):
        sides = split_rule(placement)
    what, layouts = show_tensor(tensor.dtype, tensor.shape), []
    for side in sides:
        joined = tuple(p for part in parse_pattern(side) for p in part or ())
        layouts.append(fit_layout(joined, tensor.ndim, mesh, what))
    for each in itertools.chain(*layouts):
        if not allows(tensor.dtype, each) or (
            each.kind == "_NormP" and (to_array(tensor) < 0).any()
        ):
            raise ExploreError(
                f"{each} cannot hold the dtype or values of this {what}: pick another."
            )
    return layouts


def _pieces(tensor: torch.Tensor, layout: Layout, mesh: Mesh, seed: int) -> list[torch.Tensor]:
    """Each rank's piece. The pieces of whole numbers are whole numbers, which are easy to add up."""
    whole = to_array(tensor)
    if whole.dtype.kind == "f" and (whole == np.round(whole)).all():
        divider = Divider(whole[None], tensor.dtype, [Style(spread=1 / 8)], [1])
    else:
        divider = Divider(whole[None], tensor.dtype, [Style(spread=1 / 2)], [grid_of(whole)])
    with np.errstate(all="ignore"):
        stacks = divider.split(layout, mesh, np.random.default_rng(seed))
    return [to_tensor(stack[0], tensor) for stack in stacks]
