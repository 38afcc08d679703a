"""`case.plot()`: from the inputs, through the ranks, to the result that should have been."""

import numpy as np

from ..engine.exhibits import Exhibit, Flow, Spread, exhibit
from ..engine.records import CaseData
from ..placements.notation import Mesh, show, show_layout
from ..ranks.wires import most_bytes
from .canvas import (
    ALARM,
    MUTED,
    WIDEST,
    Grid,
    Panel,
    Picture,
    Words,
    column,
    heading,
    sheet,
    wrapped,
)
from .move import move_panel
from .tensor import Look, TensorPanel, shard_numbers

_MOST_INPUTS, _MOST_RANKS, _MOST_MOVES = 4, 8, 12
_MARGINS = 8  # units that the labels, arrows and gaps of a flow take


def plot_case(case: CaseData) -> Picture:
    sample, shown = case.sample_info.sample, exhibit(case)
    title = f"{sample.name}: {case.rule} is {case.row.verdict}"
    note = None
    if case.row.verdict == "correct" and not case.row.valid:
        note = Words("DTensor does extra work, and gets it right.", color=MUTED)
    return sheet(
        column(
            heading(title, f"{shown.caption} {sample.args}"),
            flow_panel(shown.flow),
            note,
            _moves(case, shown),
            Words(legend(shown.flow), color=MUTED, fontsize=8),
        )
    )


def legend(flow: Flow) -> str:
    tensors = [*flow.inputs, flow.result]
    if any(p.is_shard for tensor in tensors for p in tensor.layout):
        return "Each shard has a colour. Elsewhere, grey marks a negative value."
    return "Grey marks a negative value."


def _trouble(text: str, width: int = 30) -> Words:
    return Words(wrapped(text, width, 5), color=ALARM)


def _arrow() -> Words:
    return Words("\n→", fontsize=14, color=MUTED)


def _panels(tensor: Spread, mesh: Mesh, look: Look) -> list[Panel]:
    """An input: first the whole of it, then each rank's piece."""
    numbers, by_rank = shard_numbers(tensor.whole.shape, tensor.layout, mesh)
    panels: list[Panel] = [TensorPanel(tensor.name, tensor.whole, look._replace(shards=numbers))]
    for piece, own in zip(tensor.pieces[:_MOST_RANKS], by_rank, strict=False):
        title = f"{show_layout(tensor.layout)} piece"
        panels.append(TensorPanel(title, np.asarray(piece), look._replace(shards=own)))
    return panels


def _result_panels(flow: Flow, look: Look) -> list[Panel]:
    """The expected result, each rank's own, and the ranks' results put together."""
    result = flow.result
    numbers, by_rank = shard_numbers(result.whole.shape, result.layout, flow.mesh)
    whole = look._replace(shards=numbers, boxed=flow.differing)
    title = "expected" if result.name == "result" else f"expected {result.name}"
    panels: list[Panel] = [TensorPanel(title, result.whole, whole._replace(unlike=flow.assembled))]
    for rank, piece in enumerate(result.pieces[:_MOST_RANKS]):
        if isinstance(piece, str):
            panels.append(_trouble(piece))
        else:
            twin, odd = flow.odd_replicas.get(rank, (None, None))
            own = look._replace(shards=by_rank[rank], boxed=odd, unlike=twin)
            panels.append(TensorPanel(f"local {result.name}", piece, own))
    if flow.assembled is None:
        return [*panels, _trouble("The results cannot be put together.")]
    title = f"reassembled as {show_layout(result.layout)}"
    return [*panels, TensorPanel(title, flow.assembled, whole._replace(unlike=result.whole))]


def flow_panel(flow: Flow) -> Panel:
    """A row for the unsplit call and one for each rank, and a verdict under them."""
    inputs, focus = flow.inputs[:_MOST_INPUTS], None
    if flow.differing is not None and flow.differing.any():
        focus = tuple(map(int, np.unravel_index(flow.differing.argmax(), flow.differing.shape)))
    look = Look(widest=(WIDEST - _MARGINS) / (len(inputs) + 1), focus=focus)
    by_input = [_panels(tensor, flow.mesh, look) for tensor in inputs]
    *results, together = _result_panels(flow, look)
    rows: list[list[Panel | None]] = []
    for n, result in enumerate(results):
        label = Words("\n\n" + (f"rank {n - 1}" if n else "unsplit"), weight="bold")
        rows.append([label, *(panels[n] for panels in by_input), _arrow(), result])
    rows.append([*[None] * (len(inputs) + 2), together])
    hidden = {
        "input": len(flow.inputs) - _MOST_INPUTS,
        "rank": len(flow.result.pieces) - _MOST_RANKS,
        "result": flow.other_results,
    }
    left_out = ", ".join(f"{count} more {what}(s)" for what, count in hidden.items() if count > 0)
    note = Words(f"Not drawn: {left_out}.", color=MUTED) if left_out else None
    return column(Grid(rows), _verdict(flow), note)


def _verdict(flow: Flow) -> Panel:
    if flow.differing is not None and flow.differing.any():
        count, total = flow.differing.sum(), flow.differing.size
        return Words(f"✗ {count:,} of {total:,} values differ (boxed).", color=ALARM)
    if flow.problem:
        return _trouble(f"✗ {flow.problem}", 70)
    return Words("✓ The reassembled result equals the expected one.")


def _moves(case: CaseData, shown: Exhibit) -> Panel | None:
    """Each redistribution of DTensor's real run, and an account of the bytes."""
    if shown.trouble:
        return _trouble(f"DTensor's moves cannot be shown: {shown.trouble}", 70)
    if not shown.redistributions:
        return None
    drawn = shown.redistributions[:_MOST_MOVES]
    ending = f", and gives {show(case.source_result.result)}" if case.source_result.result else ""
    title = Words(f"DTensor redistributes{ending}", weight="bold", fontsize=11)
    by_rank = zip(*(each.moves for each in drawn), strict=True)
    sent = most_bytes([c for move in moves for c in move.collectives] for moves in by_rank)
    notes = [f"In the moves drawn here, a rank hands {sent:,} bytes to collectives."]
    if len(drawn) < len(shown.redistributions):
        notes.append(f"Not drawn: {len(shown.redistributions) - len(drawn)} more move(s).")
    if (case.source_result.run.comm_bytes or 0) > sent:
        notes.append(
            f"The whole run takes {case.source_result.run.comm_bytes:,} bytes: see steps()."
        )
    panels = [move_panel(each, shown.flow.mesh) for each in drawn]
    return column(title, *panels, Words("\n".join(notes), color=MUTED))
