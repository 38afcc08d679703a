"""A redistribution: the pieces before, the collectives, and the pieces after."""

from collections.abc import Sequence

import numpy as np
import torch

from ..cluster.observer import Move
from ..placements.notation import Layout, Mesh, show_layout
from ..placements.pieces import Array, coordinates, local_shapes, split, to_array
from .canvas import MUTED, Grid, Panel, Words, column
from .tensor import TensorPanel

TINTS = ("#cfe3f7", "#fde0c2", "#d3ecd0", "#e6d8f2", "#f9d4d9", "#f3eebc", "#cdeeed", "#e3ddd3")
_MOST_RANKS = 8
_WHAT_IT_DOES = {
    "all_gather": "every rank gets every piece",
    "all_reduce": "every rank gets the reduced whole",
    "reduce_scatter": "each rank gets its slice, reduced",
    "all_to_all": "each rank sends a part to every other",
}


def _copies(array: Array, layout: Layout, mesh: Mesh) -> list[Array]:
    return split(array, layout, mesh, lambda x, _, count: [x] * count)


def parts_of(shape: Sequence[int], layout: Layout, mesh: Mesh) -> Array:
    """For each element, the number of the shard that has it."""
    parts = np.zeros(int(np.prod(shape)), dtype=int)
    keys = [
        tuple(i for i, p in zip(at, layout, strict=True) if p.is_shard) for at in coordinates(mesh)
    ]
    for key, held in zip(
        keys, _copies(np.arange(parts.size).reshape(shape), layout, mesh), strict=True
    ):
        parts[held] = sorted(set(keys)).index(key)
    return parts.reshape(shape)


def _collectives(moves: Sequence[Move]) -> Panel:
    lines: list[Panel] = [Words("\n→", fontsize=18, color=MUTED)]
    for ranks in zip(*(move.collectives for move in moves), strict=False):
        name, size = ranks[0].name, max(each.size for each in ranks)
        among = ", ".join(map(str, ranks[0].members[:8]))
        group = f"\nin groups such as ranks {among}" if len(ranks[0].members) < len(moves) else ""
        detail = f"{_WHAT_IT_DOES.get(name, '')}\n{size:,} bytes from a rank{group}".strip()
        lines.append(
            column(Words(name, weight="bold"), Words(detail, color=MUTED, fontsize=8), gap=0)
        )
    if len(lines) == 1:
        alone = Words("each rank does it alone\n0 bytes", color=MUTED, fontsize=8)
        lines.append(column(Words("no collective", weight="bold"), alone, gap=0))
    return column(*lines, gap=0.4)


def _across(count: int, width: float, mesh: Mesh) -> int:
    """How many ranks go side by side: a row of the mesh if there is room."""
    if count <= 3:
        return 1
    wishes = [mesh[-1], 2] if len(mesh) > 1 else [count // 2, 2]
    return next((n for n in wishes if 1 < n <= 4 and n * width <= 25), 1)


def _legend(layout: Layout, after: Layout, shape: Sequence[int], mesh: Mesh, sent: bool) -> str:
    lines = []
    if any(p.is_shard for p in layout):
        lines.append("A value's colour is that of the shard it comes from.")
    elif any(p.is_shard for p in after):
        lines.append("A value's colour is that of the shard it goes to.")
    shapes = (local_shapes(tuple(shape), each, mesh) or () for each in (layout, after))
    if sent and any(len(set(each)) > 1 for each in shapes):
        lines.append("The shards are uneven: the bytes count any padding that DTensor adds.")
    return "\n".join(lines)


def move_panel(
    name: str, before: Sequence[torch.Tensor], layout: Layout, moves: Sequence[Move], mesh: Mesh
) -> Panel:
    after, shape = moves[0].after.layout, moves[0].after.shape
    leading = layout if any(p.is_shard for p in layout) else after
    parts = parts_of(shape, leading, mesh)

    def panels(when: str, pieces: Sequence[torch.Tensor], placed: Layout) -> Panel:
        cells = []
        for rank, (piece, tints) in enumerate(
            zip(pieces[:_MOST_RANKS], _copies(parts, placed, mesh), strict=False)
        ):
            at = f" at {coordinates(mesh)[rank]}" if len(mesh) > 1 else ""
            fits = any(p.is_shard for p in leading) and tints.shape == piece.shape
            colour = (lambda i, t=tints: TINTS[t[i] % len(TINTS)]) if fits else None
            cells.append(
                TensorPanel(f"rank {rank}{at}", to_array(piece), colour=colour, peers=peers)
            )
        across = _across(len(cells), max(cell.size[0] for cell in cells), mesh)
        grid = Grid([cells[i : i + across] for i in range(0, len(cells), across)])
        return column(
            Words(f"{name} {when}: {show_layout(placed)}".strip(), weight="bold", fontsize=10),
            grid,
            gap=0.3,
        )

    results = [move.after.local for move in moves]
    peers = [to_array(piece) for piece in (*before[:_MOST_RANKS], *results[:_MOST_RANKS])]
    row = Grid(
        [[panels("before", before, layout), _collectives(moves), panels("after", results, after)]],
        (1.5, 0),
    )
    more = len(moves) - _MOST_RANKS
    legend = _legend(layout, after, shape, mesh, any(move.collectives for move in moves))
    return column(
        row,
        Words(f"… and {more} more ranks", color=MUTED) if more > 0 else None,
        Words(legend, color=MUTED, fontsize=8) if legend else None,
    )
