"""The two pictures of `dx.place`: a tensor's pieces, and their redistribution."""

import textwrap
from collections.abc import Sequence

import numpy as np
import torch

from ..calls.sample import show_tensor
from ..engine.exhibits import Redistribution
from ..explain.explain import meaning
from ..placements.notation import Layout, Mesh, show_layout
from ..placements.pieces import Array, coordinates, to_array
from ..ranks.wires import most_bytes
from .canvas import MUTED, WIDEST, Grid, Picture, Words, column, heading, sheet
from .move import move_panel
from .tensor import Look, TensorPanel, shard_numbers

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
    meanings = [f"{placement}: {meaning(placement)}" for placement in layout]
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
