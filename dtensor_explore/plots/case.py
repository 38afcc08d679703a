"""Pictures of tensors as the ranks hold them: `case.plot()` for a whole call, `place` for one tensor."""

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
from ..engine.case_replay import CallOnRanks, CasePicture, Redistribution, SplitTensor, case_picture
from ..engine.records import CaseData
from ..errors import ExploreError, public_function
from ..explain import placement_in_words
from ..placements.notation import (
    Layout,
    Mesh,
    R,
    dtype_allows,
    fit_layout,
    parse_mesh,
    parse_pattern,
    show,
    show_layout,
    split_rule,
)
from ..placements.pieces import (
    Array,
    PartialDivider,
    PartialStyle,
    coordinates,
    grid_of,
    local_shapes,
    split,
    to_array,
    to_tensor,
)
from ..ranks.collectives import most_bytes
from ..ranks.observer import Move, simulate_redistribution
from .canvas import (
    ALARM,
    MUTED,
    WIDEST,
    Grid,
    Panel,
    Picture,
    TensorPanel,
    TensorStyle,
    TextPanel,
    column,
    heading,
    picture_of,
    shard_numbers,
    wrapped,
)

_SIDE = (WIDEST - 11) / 2  # units for the pieces on each side of the collectives
_MOST_RANKS_OF_A_MOVE = 8
_WHAT_IT_DOES = {
    "all_gather": "every rank gets every piece",
    "all_reduce": "every rank gets the reduced whole",
    "reduce_scatter": "each rank gets its slice, reduced",
    "all_to_all": "each rank sends a part to every other",
}


def _collectives_panel(moves: Sequence[Move]) -> Panel:
    lines: list[Panel] = [TextPanel("\n→", fontsize=18, color=MUTED)]
    for ranks in zip(*(move.collectives for move in moves), strict=False):
        name, size = ranks[0].name, max(each.sent_bytes for each in ranks)
        among = ", ".join(map(str, ranks[0].members[:8]))
        group = f"\nin groups such as ranks {among}" if len(ranks[0].members) < len(moves) else ""
        detail = f"{_WHAT_IT_DOES.get(name, '')}\n{size:,} bytes from a rank{group}".strip()
        lines.append(
            column(
                TextPanel(name, weight="bold"), TextPanel(detail, color=MUTED, fontsize=8), gap=0
            )
        )
    if len(lines) == 1:
        alone = TextPanel("each rank does it alone\n0 bytes", color=MUTED, fontsize=8)
        lines.append(column(TextPanel("no collective", weight="bold"), alone, gap=0))
    return column(*lines, gap=0.4)


def _notes(redistribution: Redistribution, mesh: Mesh) -> str:
    layout, moves = redistribution.layout, redistribution.moves
    after, lines = moves[0].after, []
    if len(moves) > _MOST_RANKS_OF_A_MOVE:
        lines.append(f"… and {len(moves) - _MOST_RANKS_OF_A_MOVE} more ranks")
    if any(p.is_shard for p in layout):
        lines.append("A value's colour is that of the shard it comes from.")
    elif any(p.is_shard for p in after.layout):
        lines.append("A value's colour is that of the shard it goes to.")
    shapes = [local_shapes(tuple(after.shape), each, mesh) or () for each in (layout, after.layout)]
    if any(move.collectives for move in moves) and any(len(set(each)) > 1 for each in shapes):
        lines.append("The shards are uneven: the bytes count any padding that DTensor adds.")
    return "\n".join(lines)


def _pieces_panel(
    when: str, pieces: Sequence[torch.Tensor], layout: Layout, shards: Array | None, mesh: Mesh
) -> Panel:
    """The ranks' pieces before or after. `shards` colours the elements of the whole tensor."""
    colours: Sequence[Array | None] = [None] * len(pieces)
    if shards is not None:
        colours = split(shards, tuple(p if p.is_shard else R for p in layout), mesh)
    panels = []
    for rank, piece in enumerate(pieces[:_MOST_RANKS_OF_A_MOVE]):
        title = f"rank {rank} at {coordinates(mesh)[rank]}" if len(mesh) > 1 else f"rank {rank}"
        panels.append(TensorPanel(title, to_array(piece), TensorStyle(_SIDE, colours[rank])))
    two_fit = 2 * max(panel.size[0] for panel in panels) + 1 <= _SIDE
    across = 2 if two_fit and len(panels) > 3 else 1
    grid = Grid([panels[i : i + across] for i in range(0, len(panels), across)])
    return column(
        TextPanel(f"{when}: {show_layout(layout)}", weight="bold", fontsize=10), grid, gap=0.3
    )


def move_panel(redistribution: Redistribution, mesh: Mesh) -> Panel:
    name, layout, before, moves = redistribution
    after = moves[0].after
    colouring = layout if any(p.is_shard for p in layout) else after.layout
    shards = shard_numbers(after.shape, colouring, mesh)[0]
    row = [
        _pieces_panel("before", before, layout, shards, mesh),
        _collectives_panel(moves),
        _pieces_panel("after", [move.after.local for move in moves], after.layout, shards, mesh),
    ]
    notes = _notes(redistribution, mesh)
    return column(
        TextPanel(name, weight="bold", fontsize=10, color=MUTED) if name else None,
        Grid([row], (1.2, 0)),
        TextPanel(notes, color=MUTED, fontsize=8) if notes else None,
        gap=0.3,
    )


_MOST_INPUTS, _MOST_RANKS, _MOST_MOVES = 4, 8, 12
_MARGINS = 8  # units that the labels, arrows and gaps of a flow take


def plot_case(case: CaseData) -> Picture:
    sample, shown = case.sample_info.sample, case_picture(case)
    title = f"{sample.name}: {case.rule} is {case.row.verdict}"
    note = None
    if case.row.verdict == "correct" and not case.row.valid:
        note = TextPanel("DTensor does extra work, and gets it right.", color=MUTED)
    return picture_of(
        column(
            heading(title, f"{shown.caption} {sample.args}"),
            call_panel(shown.flow),
            note,
            _moves_panel(case, shown),
            TextPanel(legend(shown.flow), color=MUTED, fontsize=8),
        )
    )


def legend(flow: CallOnRanks) -> str:
    tensors = [*flow.inputs, flow.result]
    if any(p.is_shard for tensor in tensors for p in tensor.layout):
        return "Each shard has a colour. Elsewhere, grey marks a negative value."
    return "Grey marks a negative value."


def _error_panel(text: str, width: int = 30) -> TextPanel:
    return TextPanel(wrapped(text, width, 5), color=ALARM)


def _arrow() -> TextPanel:
    return TextPanel("\n→", fontsize=14, color=MUTED)


def _panels(tensor: SplitTensor, mesh: Mesh, look: TensorStyle) -> list[Panel]:
    """An input: first the whole of it, then each rank's piece."""
    numbers, by_rank = shard_numbers(tensor.whole.shape, tensor.layout, mesh)
    panels: list[Panel] = [TensorPanel(tensor.name, tensor.whole, look._replace(shards=numbers))]
    for piece, own in zip(tensor.pieces[:_MOST_RANKS], by_rank, strict=False):
        title = f"{show_layout(tensor.layout)} piece"
        panels.append(TensorPanel(title, np.asarray(piece), look._replace(shards=own)))
    return panels


def _result_panels(flow: CallOnRanks, look: TensorStyle) -> list[Panel]:
    """The expected result, each rank's own, and the ranks' results put together."""
    result = flow.result
    numbers, by_rank = shard_numbers(result.whole.shape, result.layout, flow.mesh)
    whole = look._replace(shards=numbers, boxed=flow.differing)
    title = "expected" if result.name == "result" else f"expected {result.name}"
    panels: list[Panel] = [TensorPanel(title, result.whole, whole._replace(unlike=flow.assembled))]
    for rank, piece in enumerate(result.pieces[:_MOST_RANKS]):
        if isinstance(piece, str):
            panels.append(_error_panel(piece))
        else:
            twin, odd = flow.odd_replicas.get(rank, (None, None))
            own = look._replace(shards=by_rank[rank], boxed=odd, unlike=twin)
            panels.append(TensorPanel(f"local {result.name}", piece, own))
    if flow.assembled is None:
        return [*panels, _error_panel("The results cannot be put together.")]
    title = f"reassembled as {show_layout(result.layout)}"
    return [*panels, TensorPanel(title, flow.assembled, whole._replace(unlike=result.whole))]


def call_panel(flow: CallOnRanks) -> Panel:
    """A row for the unsplit call and one for each rank, and a verdict under them."""
    inputs, focus = flow.inputs[:_MOST_INPUTS], None
    if flow.differing is not None and flow.differing.any():
        focus = tuple(map(int, np.unravel_index(flow.differing.argmax(), flow.differing.shape)))
    look = TensorStyle(widest=(WIDEST - _MARGINS) / (len(inputs) + 1), focus=focus)
    by_input = [_panels(tensor, flow.mesh, look) for tensor in inputs]
    *results, together = _result_panels(flow, look)
    rows: list[list[Panel | None]] = []
    for n, result in enumerate(results):
        label = TextPanel("\n\n" + (f"rank {n - 1}" if n else "unsplit"), weight="bold")
        rows.append([label, *(panels[n] for panels in by_input), _arrow(), result])
    rows.append([*[None] * (len(inputs) + 2), together])
    hidden = {
        "input": len(flow.inputs) - _MOST_INPUTS,
        "rank": len(flow.result.pieces) - _MOST_RANKS,
        "result": flow.other_results,
    }
    left_out = ", ".join(f"{count} more {what}(s)" for what, count in hidden.items() if count > 0)
    note = TextPanel(f"Not drawn: {left_out}.", color=MUTED) if left_out else None
    return column(Grid(rows), _verdict_panel(flow), note)


def _verdict_panel(flow: CallOnRanks) -> Panel:
    if flow.differing is not None and flow.differing.any():
        count, total = flow.differing.sum(), flow.differing.size
        return TextPanel(f"✗ {count:,} of {total:,} values differ (boxed).", color=ALARM)
    if flow.problem:
        return _error_panel(f"✗ {flow.problem}", 70)
    return TextPanel("✓ The reassembled result equals the expected one.")


def _moves_panel(case: CaseData, shown: CasePicture) -> Panel | None:
    """Each redistribution of DTensor's real run, and an account of the bytes."""
    if shown.trouble:
        return _error_panel(f"DTensor's moves cannot be shown: {shown.trouble}", 70)
    if not shown.redistributions:
        return None
    drawn = shown.redistributions[:_MOST_MOVES]
    ending = f", and gives {show(case.source_result.result)}" if case.source_result.result else ""
    title = TextPanel(f"DTensor redistributes{ending}", weight="bold", fontsize=11)
    by_rank = zip(*(redistribution.moves for redistribution in drawn), strict=True)
    sent = most_bytes([c for move in moves for c in move.collectives] for moves in by_rank)
    notes = [f"In the moves drawn here, a rank hands {sent:,} bytes to collectives."]
    if len(drawn) < len(shown.redistributions):
        notes.append(f"Not drawn: {len(shown.redistributions) - len(drawn)} more move(s).")
    if (case.source_result.run.comm_bytes or 0) > sent:
        notes.append(
            f"The whole run takes {case.source_result.run.comm_bytes:,} bytes: see steps()."
        )
    panels = [move_panel(redistribution, shown.flow.mesh) for redistribution in drawn]
    return column(title, *panels, TextPanel("\n".join(notes), color=MUTED))


_ARROW_WIDTH, _GAP = 2, 1  # in the units of canvas.py, as WIDEST is
_MOST_ACROSS = 4
_MOST_RANKS_OF_PLACE = 16


def _panel(title: str, tensor: torch.Tensor, shards: Array | None) -> TensorPanel:
    detail = f"shape {list(tensor.shape)}\nstrides {tensor.stride()}"
    return TensorPanel(
        title, to_array(tensor), TensorStyle(WIDEST / 2 - _ARROW_WIDTH, shards), detail
    )


def _on_a_mesh(mesh: Mesh) -> str:
    return f"on a mesh of {'×'.join(map(str, mesh))}"


def plot_pieces(
    tensor: torch.Tensor, held: Sequence[torch.Tensor], layout: Layout, mesh: Mesh
) -> Picture:
    numbers, numbers_by_rank = shard_numbers(tensor.shape, layout, mesh)
    whole = _panel("global tensor", tensor, numbers)
    ranks = []
    for rank, at in enumerate(coordinates(mesh)[:_MOST_RANKS_OF_PLACE]):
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
    return picture_of(
        column(
            column(title_panel, TextPanel("\n".join(meanings), color=MUTED), gap=0.15),
            Grid([[whole, TextPanel("\n→", fontsize=18, color=MUTED), grid]]),
            TextPanel(f"… and {more} more ranks", color=MUTED) if more else None,
        )
    )


def plot_move(tensor: torch.Tensor, moved: Redistribution, note: str, mesh: Mesh) -> Picture:
    size = most_bytes(move.collectives for move in moved.moves)
    layout = moved.moves[0].after.layout
    title = heading(
        f"{show_layout(moved.layout)} → {show_layout(layout)} {_on_a_mesh(mesh)}",
        f"{show_tensor(tensor.dtype, tensor.shape)}; a rank hands {size:,} bytes to collectives.",
    )
    lines = "\n".join(textwrap.fill(line, 100) for line in note.splitlines())
    return picture_of(
        column(title, move_panel(moved, mesh), TextPanel(lines, color=MUTED) if note else None)
    )


if TYPE_CHECKING:
    from .canvas import Picture


@public_function
def place(
    tensor: torch.Tensor, placement: object, mesh: int | Sequence[int] = 2, *, seed: int = 0
) -> "Picture":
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


def _layouts(placement: object, tensor: torch.Tensor, mesh: Mesh) -> list[Layout]:
    """The layout that was asked for, and the one after the arrow if there is one."""
    sides: Sequence[object] = [placement]
    if isinstance(placement, str) and "*" in placement:
        raise ExploreError(f"place needs definite placements, not the * in {placement!r}.")
    if isinstance(placement, str) and re.search("->|→|=>", placement):
        sides = split_rule(placement)
    what, layouts = show_tensor(tensor.dtype, tensor.shape), []
    for side in sides:
        layout = tuple(p for part in parse_pattern(side) for p in part or ())
        layouts.append(fit_layout(layout, tensor.ndim, mesh, what))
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
        divider = PartialDivider(whole[None], tensor.dtype, [PartialStyle(spread=1 / 8)], [1])
    else:
        divider = PartialDivider(
            whole[None], tensor.dtype, [PartialStyle(spread=1 / 2)], [grid_of(whole)]
        )
    with np.errstate(all="ignore"):
        stacks = divider.split(layout, mesh, np.random.default_rng(seed))
    return [to_tensor(stack[0], tensor) for stack in stacks]
