"""A redistribution: the pieces before, the collectives, and the pieces after."""

from collections.abc import Sequence

import torch

from ..engine.exhibits import Redistribution
from ..placements.notation import Layout, Mesh, R, show_layout
from ..placements.pieces import Array, coordinates, local_shapes, split, to_array
from ..ranks.rank_report import Move
from .canvas import MUTED, WIDEST, Grid, Panel, Words, column
from .tensor import Look, TensorPanel, shard_numbers

_SIDE = (WIDEST - 11) / 2  # units for the pieces on each side of the collectives
_MOST_RANKS = 8
_WHAT_IT_DOES = {
    "all_gather": "every rank gets every piece",
    "all_reduce": "every rank gets the reduced whole",
    "reduce_scatter": "each rank gets its slice, reduced",
    "all_to_all": "each rank sends a part to every other",
}


def _collectives(moves: Sequence[Move]) -> Panel:
    lines: list[Panel] = [Words("\n→", fontsize=18, color=MUTED)]
    for ranks in zip(*(move.collectives for move in moves), strict=False):
        name, size = ranks[0].name, max(each.sent_bytes for each in ranks)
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


def _notes(redistribution: Redistribution, mesh: Mesh) -> str:
    layout, moves = redistribution.layout, redistribution.moves
    after, lines = moves[0].after, []
    if len(moves) > _MOST_RANKS:
        lines.append(f"… and {len(moves) - _MOST_RANKS} more ranks")
    if any(p.is_shard for p in layout):
        lines.append("A value's colour is that of the shard it comes from.")
    elif any(p.is_shard for p in after.layout):
        lines.append("A value's colour is that of the shard it goes to.")
    shapes = [local_shapes(tuple(after.shape), each, mesh) or () for each in (layout, after.layout)]
    if any(move.collectives for move in moves) and any(len(set(each)) > 1 for each in shapes):
        lines.append("The shards are uneven: the bytes count any padding that DTensor adds.")
    return "\n".join(lines)


def _side(
    when: str, pieces: Sequence[torch.Tensor], layout: Layout, shards: Array | None, mesh: Mesh
) -> Panel:
    """The ranks' pieces before or after. `shards` colours the elements of the whole tensor."""
    colours: Sequence[Array | None] = [None] * len(pieces)
    if shards is not None:
        colours = split(shards, tuple(p if p.is_shard else R for p in layout), mesh)
    panels = []
    for rank, piece in enumerate(pieces[:_MOST_RANKS]):
        title = f"rank {rank} at {coordinates(mesh)[rank]}" if len(mesh) > 1 else f"rank {rank}"
        panels.append(TensorPanel(title, to_array(piece), Look(_SIDE, colours[rank])))
    two_fit = 2 * max(panel.size[0] for panel in panels) + 1 <= _SIDE
    across = 2 if two_fit and len(panels) > 3 else 1
    grid = Grid([panels[i : i + across] for i in range(0, len(panels), across)])
    return column(
        Words(f"{when}: {show_layout(layout)}", weight="bold", fontsize=10), grid, gap=0.3
    )


def move_panel(redistribution: Redistribution, mesh: Mesh) -> Panel:
    name, layout, before, moves = redistribution
    after = moves[0].after
    colouring = layout if any(p.is_shard for p in layout) else after.layout
    shards = shard_numbers(after.shape, colouring, mesh)[0]
    row = [
        _side("before", before, layout, shards, mesh),
        _collectives(moves),
        _side("after", [move.after.local for move in moves], after.layout, shards, mesh),
    ]
    notes = _notes(redistribution, mesh)
    return column(
        Words(name, weight="bold", fontsize=10, color=MUTED) if name else None,
        Grid([row], (1.2, 0)),
        Words(notes, color=MUTED, fontsize=8) if notes else None,
        gap=0.3,
    )
