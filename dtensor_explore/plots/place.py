"""`place`: one tensor as each rank holds it."""

import itertools
import re
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..capture.copies import is_dense
from ..capture.sample import show_tensor
from ..capture.user import MAX_ELEMENTS
from ..cluster.redistribution import redistributed
from ..cluster.wires import most_bytes
from ..errors import ExploreError, front
from ..explain.explain import meaning
from ..placements.notation import (
    Layout,
    Mesh,
    fit_layout,
    parse_mesh,
    parse_pattern,
    show_layout,
    split_rule,
)
from ..placements.options import allows
from ..placements.partials import Divider, Style, grid_of
from ..placements.pieces import coordinates, to_array, to_tensor

if TYPE_CHECKING:
    from .canvas import Picture

_MOST_RANKS = 16


@front
def place(tensor: torch.Tensor, placement: Any, mesh: Any = 2, *, seed: int = 0) -> "Picture":
    """A Figure of the tensor beside what each rank holds; its `.locals` lists those tensors.

    `placement` is one for each mesh dim, such as "S(0)", "S(0)P(sum)" or `[Shard(0), Replicate()]`.
    The pieces of a partial are one of many ways to divide it, chosen by `seed`.
    With an arrow, as in "S(0) -> S(1)", it draws what DTensor does to redistribute the tensor,
    and `.locals` are the pieces afterwards.
    """
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise ExploreError(f"place takes a plain tensor, not {type(tensor).__name__}.")
    if tensor.is_meta or not is_dense(tensor):
        kind = "a meta" if tensor.is_meta else "a sparse, nested or quantized"
        raise ExploreError(f"place takes a dense tensor with values, not {kind} one.")
    if tensor.numel() > MAX_ELEMENTS:
        raise ExploreError(f"The tensor is past the size limit of {MAX_ELEMENTS:,} elements.")
    shape, what = parse_mesh(mesh), show_tensor(tensor.dtype, tensor.shape)
    moves = isinstance(placement, str) and re.search("->|→|=>", placement)
    if isinstance(placement, str) and "*" in placement:
        raise ExploreError(f"place needs definite placements, not the * in {placement!r}.")
    layout, *targets = (
        fit_layout(tuple(p for x in parse_pattern(side) for p in x or ()), tensor.ndim, shape, what)
        for side in (split_rule(placement) if moves else [placement])
    )
    whole = to_array(tensor)
    for each in itertools.chain(layout, *targets):
        if not allows(tensor.dtype, each) or (each.kind == "_NormP" and (whole < 0).any()):
            raise ExploreError(
                f"{each} cannot hold the dtype or values of this {what}: pick another."
            )
    steps = whole.dtype.kind == "f" and (whole == np.round(whole)).all()
    grid, style = (1, Style(spread=1 / 8)) if steps else (grid_of(whole), Style(spread=1 / 2))
    divider = Divider(whole[None], tensor.dtype, [style], [grid])
    with np.errstate(all="ignore"):
        stacks = divider.split(layout, shape, np.random.default_rng(seed))
    held = [to_tensor(stack[0], tensor) for stack in stacks]
    if targets:
        return _draw_move(tensor, held, layout, targets[0], shape)
    figure = _draw(tensor, held, layout, shape)
    figure.locals = held
    return figure


def _draw(tensor: torch.Tensor, held: list[torch.Tensor], layout: Layout, mesh: Mesh) -> "Picture":
    from .canvas import MUTED, Grid, Words, column, heading, sheet
    from .move import TINTS, parts_of
    from .tensor import TensorPanel

    def panel(title: str, values: torch.Tensor, colour: Any) -> TensorPanel:
        detail = f"shape {list(values.shape)}\nstrides {values.stride()}"
        return TensorPanel(title, to_array(values), detail, colour)

    def tint(rank: int) -> Any:
        return lambda _: TINTS[twins[rank] % len(TINTS)]

    # Ranks that hold the same part of the tensor share a colour.
    parts = [
        tuple(at for at, p in zip(c, layout, strict=True) if p.kind != "R")
        for c in coordinates(mesh)
    ]
    twins = [sorted(set(parts)).index(part) for part in parts]
    shards = parts_of(tensor.shape, layout, mesh)
    mixed = any(p.is_partial for p in layout)
    whole = panel(
        "global tensor", tensor, lambda at: "white" if mixed else TINTS[shards[at] % len(TINTS)]
    )
    ranks = [
        panel(f"rank {rank} at {at}" if len(mesh) > 1 else f"rank {rank}", held[rank], tint(rank))
        for rank, at in enumerate(coordinates(mesh)[:_MOST_RANKS])
    ]
    across = min(mesh[-1], 4)
    grid = Grid([ranks[i : i + across] for i in range(0, len(ranks), across)])
    more = len(held) - len(ranks)
    meanings = [
        (f"mesh dim {k}, " if len(mesh) > 1 else "") + f"{p}: {meaning(p)}"
        for k, p in enumerate(layout)
    ]
    title = heading(f"{show_layout(layout)} on a mesh of {'×'.join(map(str, mesh))}")
    return sheet(
        column(
            column(title, Words("\n".join(meanings), color=MUTED), gap=0.15),
            Grid([[whole, Words("\n→", fontsize=18, color=MUTED), grid]]),
            Words(f"… and {more} more ranks", color=MUTED) if more else None,
        )
    )


def _draw_move(
    tensor: torch.Tensor, held: list[torch.Tensor], layout: Layout, target: Layout, mesh: Mesh
) -> "Picture":
    from .canvas import MUTED, Words, column, heading, sheet
    from .move import move_panel

    moves, note = redistributed(tensor, held, layout, target, mesh)
    size = most_bytes(move.collectives for move in moves)
    title = heading(
        f"{show_layout(layout)} → {show_layout(target)} on a mesh of {'×'.join(map(str, mesh))}",
        f"{show_tensor(tensor.dtype, tensor.shape)}; a rank hands {size:,} bytes to collectives.",
    )
    wrapped = "\n".join(textwrap.fill(line, 100) for line in note.splitlines())
    figure = sheet(
        column(
            title,
            move_panel("", held, layout, moves, mesh),
            Words(wrapped, color=MUTED) if note else None,
        )
    )
    figure.locals = [move.after.local for move in moves]
    return figure
