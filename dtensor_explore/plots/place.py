"""`place`: one tensor as each rank holds it."""

import itertools
import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..calls.copies import is_dense
from ..calls.sample import show_tensor
from ..calls.user import MAX_ELEMENTS
from ..engine.case_replay import Redistribution
from ..errors import ExploreError, public_function
from ..explain import placement_in_words
from ..placements.notation import (
    Layout,
    Mesh,
    dtype_allows,
    fit_layout,
    parse_mesh,
    parse_pattern,
    show_layout,
    split_rule,
)
from ..placements.partials import Divider, Style, grid_of
from ..placements.pieces import Array, coordinates, to_array, to_tensor
from ..ranks.collectives import most_bytes
from ..ranks.observer import simulate_redistribution
from .canvas import (
    MUTED,
    WIDEST,
    Grid,
    Look,
    Picture,
    TensorPanel,
    Words,
    column,
    heading,
    shard_numbers,
    sheet,
)
from .case import move_panel

_ARROW_WIDTH, _GAP = 2, 1  # in the units of canvas.py, as WIDEST is
_MOST_ACROSS = 4
_MOST_RANKS = 16


def _panel(title: str, tensor: torch.Tensor, shards: Array | None) -> TensorPanel:
    detail = f"shape {list(tensor.shape)}\nstrides {tensor.stride()}"
    return TensorPanel(title, to_array(tensor), Look(WIDEST / 2 - _ARROW_WIDTH, shards), detail)


def _on_a_mesh(mesh: Mesh) -> str:
    return f"on a mesh of {'×'.join(map(str, mesh))}"


def plot_pieces(
    tensor: torch.Tensor, held: Sequence[torch.Tensor], layout: Layout, mesh: Mesh
) -> Picture:
    numbers, numbers_by_rank = shard_numbers(tensor.shape, layout, mesh)
    whole = _panel("global tensor", tensor, numbers)
    ranks = []
    for rank, at in enumerate(coordinates(mesh)[:_MOST_RANKS]):
        title = f"rank {rank} at {at}" if len(mesh) > 1 else f"rank {rank}"
        ranks.append(_panel(title, held[rank], numbers_by_rank[rank]))
    panel_width = max(panel.size[0] for panel in ranks) + _GAP
    panels_that_fit = (WIDEST - whole.size[0] - _ARROW_WIDTH) // panel_width
    across = int(np.clip(panels_that_fit, 1, min(mesh[-1], _MOST_ACROSS)))
    grid = Grid([ranks[i : i + across] for i in range(0, len(ranks), across)])
    meanings = [f"{placement}: {placement_in_words(placement)}" for placement in layout]
    if len(mesh) > 1:
        meanings = [f"mesh dim {k}, {text}" for k, text in enumerate(meanings)]
    title_panel = heading(f"{show_layout(layout)} {_on_a_mesh(mesh)}")
    more = len(held) - len(ranks)
    return sheet(
        column(
            column(title_panel, Words("\n".join(meanings), color=MUTED), gap=0.15),
            Grid([[whole, Words("\n→", fontsize=18, color=MUTED), grid]]),
            Words(f"… and {more} more ranks", color=MUTED) if more else None,
        )
    )


def plot_move(tensor: torch.Tensor, moved: Redistribution, note: str, mesh: Mesh) -> Picture:
    size = most_bytes(move.collectives for move in moved.moves)
    target = moved.moves[0].after.layout
    title = heading(
        f"{show_layout(moved.layout)} → {show_layout(target)} {_on_a_mesh(mesh)}",
        f"{show_tensor(tensor.dtype, tensor.shape)}; a rank hands {size:,} bytes to collectives.",
    )
    lines = "\n".join(textwrap.fill(line, 100) for line in note.splitlines())
    return sheet(
        column(title, move_panel(moved, mesh), Words(lines, color=MUTED) if note else None)
    )


if TYPE_CHECKING:
    from .canvas import Picture


@public_function
def place(tensor: torch.Tensor, placement: Any, mesh: Any = 2, *, seed: int = 0) -> "Picture":
    """A Figure of the tensor beside what each rank holds; its `.locals` lists those tensors.

    `placement` is one for each mesh dim, such as "S(0)", "S(0)P(sum)" or `[Shard(0), Replicate()]`.
    The pieces of a partial are one of many ways to divide it, chosen by `seed`.
    With an arrow, as in "S(0) -> S(1)", it draws what DTensor does to redistribute the tensor,
    and `.locals` are the pieces afterwards.
    """

    _check_tensor(tensor)
    mesh = parse_mesh(mesh)
    layout, *targets = _layouts(placement, tensor, mesh)
    held = _pieces(tensor, layout, mesh, seed)
    if not targets:
        figure = plot_pieces(tensor, held, layout, mesh)
        figure.locals = held
        return figure
    moves, note = simulate_redistribution(tensor, held, layout, targets[0], mesh)
    figure = plot_move(tensor, Redistribution("", layout, held, moves), note, mesh)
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
        if not dtype_allows(tensor.dtype, each) or (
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
