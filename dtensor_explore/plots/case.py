"""`case.plot()`: from the inputs, through the ranks, to the result that should have been."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compare.arrays import Expected, plainly_agrees
from ..compare.pieces import compare_pieces
from ..errors import ExploreError
from ..ops.evidence import Evidence, evidence_for
from ..ops.records import CaseData
from ..ops.run import GATHERED, GRADIENT, LABELS, OUTPUT
from ..ops.truth.draw import Draw
from ..ops.truth.trials import OWN_VALUES
from ..placements.notation import Layout, show, show_layout
from ..placements.pieces import Array, assemble, local_shapes, replica_pairs, to_array
from .canvas import ALARM, MUTED, Grid, Panel, Picture, Words, clipped, column, heading, sheet
from .move import move_panel
from .tensor import TensorPanel

_MOST_INPUTS, _MOST_RANKS = 4, 8


class _Result(NamedTuple):
    """One tensor that the call gives."""

    name: str
    expected: Expected
    layout: Layout
    pieces: list[Array | str]  # by rank; text where a rank has nothing


def _bare_results(evidence: Evidence, draw: Draw) -> list[_Result]:
    def piece(outputs: Sequence[object] | Exception, k: int) -> Array | str:
        if isinstance(outputs, Exception):
            return f"raises {type(outputs).__name__}: {outputs}"
        if len(outputs) != len(draw.expected):
            return f"{len(outputs)} outputs, not {len(draw.expected)}"
        return to_array(outputs[k])  # type: ignore[arg-type]

    ranks, many = evidence.bare_outputs(draw), len(draw.expected) > 1
    return [
        _Result(f"output {k}" if many else "result", expected, layout, [piece(r, k) for r in ranks])
        for k, (expected, layout) in enumerate(
            zip(draw.expected, evidence.row.output, strict=False)
        )
    ]


def _real_results(evidence: Evidence, draw: Draw) -> list[_Result]:
    reference, (reports, _) = evidence.observed(draw)
    results = []
    for group, wanted in reference.items():
        if group == GATHERED and not (evidence.fault and evidence.fault.where == GATHERED):
            continue
        for k, (i, expected) in enumerate(wanted.items()):
            held = [
                r.groups[group][k] if k < len(r.groups.get(group, ())) else None for r in reports
            ]
            layout = next((h.layout for h in held if h), evidence.row.output[0])
            pieces = [
                to_array(h.local) if h else report.error or report.stranded or "nothing"
                for h, report in zip(held, reports, strict=True)
            ]
            if expected:
                name = "result" if group == OUTPUT and len(wanted) == 1 else f"{LABELS[group]} {i}"
                results.append(_Result(name, expected, layout, pieces))
    return results


def _trouble(text: str) -> Words:
    return Words("\n".join(textwrap.wrap(clipped(text, 150), 38)), color=ALARM, fontsize=8.5)


def flow(evidence: Evidence, draw: Draw, real: bool = False) -> Panel:
    """The call on the whole tensors and on each rank, and how the results compare."""
    mesh, source = evidence.mesh, evidence.source
    # The verdict has weighed the rounding, which this picture must not show as a fault.
    only_rounding = not real and evidence.refutation(draw) is None

    def problem(result: _Result) -> str:
        if only_rounding:
            return ""
        arrays = [piece for piece in result.pieces if not isinstance(piece, str)]
        if len(arrays) < len(result.pieces):
            return "a rank has no result to put together"
        found = compare_pieces(arrays, result.layout, mesh, result.expected)
        return found.text if found.differs else ""

    def differing(got: Array, want: Array) -> Array:
        if only_rounding:
            return np.zeros(want.shape, bool)
        return np.asarray(~plainly_agrees(got, want, shown.expected.dtype))

    results = _real_results(evidence, draw) if real else _bare_results(evidence, draw)
    shown = next(filter(problem, results), results[0])
    want = shown.expected.array
    arrays = [piece for piece in shown.pieces if not isinstance(piece, str)]
    results_seen = [want, *arrays]
    inputs_seen = [
        [to_array(t) for t in (whole, *draw.pieces(i, source[i]))]
        for i, whole in enumerate(draw.tensors[:_MOST_INPUTS])
    ]
    odd: dict[int, Array] = {}
    marked = focus = None
    together: Panel = _trouble("The results cannot be put together.")
    if local_shapes(want.shape, shown.layout, mesh) == tuple(a.shape for a in arrays):
        got = assemble(arrays, shown.layout, mesh)
        marked = differing(got, want)
        pairs = replica_pairs(shown.layout, mesh)
        odd = {b: differing(arrays[b], arrays[a]) for a, b in pairs}
        focus = (
            tuple(map(int, np.unravel_index(marked.argmax(), want.shape))) if want.size else None
        )
        title = f"reassembled as {show_layout(shown.layout)}"
        together = TensorPanel(title, got, marked=marked, focus=focus, peers=results_seen)

    names = [*(f"input {i}" for i in range(evidence.sample.placed)), *evidence.sample.state]

    def inputs(tensors: Sequence[object], whole: bool) -> list[Panel | None]:
        return [
            TensorPanel(
                names[i] if whole else f"{show_layout(source[i])} piece",
                to_array(tensor),  # type: ignore[arg-type]
                focus=focus,
                peers=inputs_seen[i],
            )
            for i, tensor in enumerate(tensors[:_MOST_INPUTS])
        ]

    def arrow() -> Words:
        return Words("\n→", fontsize=14, color=MUTED)

    label = "expected" if shown.name == "result" else f"expected {shown.name}"
    expected = TensorPanel(label, want, marked=marked, focus=focus, peers=results_seen)
    rows = [[Words("\n\nunsplit", weight="bold"), *inputs(draw.tensors, True), arrow(), expected]]
    for rank, pieces in enumerate(draw.by_rank(source)[:_MOST_RANKS]):
        piece = shown.pieces[rank]
        local: Panel = (
            _trouble(piece)
            if isinstance(piece, str)
            else TensorPanel(
                f"local {shown.name}", piece, marked=odd.get(rank), focus=focus, peers=results_seen
            )
        )
        rows.append(
            [Words(f"\n\nrank {rank}", weight="bold"), *inputs(pieces, False), arrow(), local]
        )
    rows.append([*[None] * (len(rows[0]) - 1), together])
    if marked is not None and marked.any():
        verdict = Words(f"✗ {marked.sum():,} of {want.size:,} values differ (boxed).", color=ALARM)
    elif trouble := problem(shown) or (real and evidence.row.reason):
        verdict = Words(
            "✗ " + "\n".join(textwrap.wrap(clipped(str(trouble), 240), 70)), color=ALARM
        )
    else:
        verdict = Words("✓ The reassembled result equals the expected one.")
    hidden = {
        "input": len(source) - _MOST_INPUTS,
        "rank": len(shown.pieces) - _MOST_RANKS,
        "result": len(results) - 1,
    }
    left_out = ", ".join(f"{count} more {what}(s)" for what, count in hidden.items() if count > 0)
    return column(
        Grid(rows), verdict, Words(f"Not drawn: {left_out}.", color=MUTED) if left_out else None
    )


def _caption(evidence: Evidence) -> str:
    sample, trial = evidence.sample, evidence.witness.trial
    data = "the sample's values" if trial == OWN_VALUES.name else "a counterexample"
    if trial != OWN_VALUES.name and any(p.is_partial for each in evidence.source for p in each):
        data += f' from the trial "{trial}"'
    if evidence.fault:
        weighted = evidence.fault.where == GRADIENT and any(
            math.prod(meta.shape) > 1 for meta in sample.traits.outputs
        )
        weights = (
            " Gradients are of the outputs weighted by 1, 4, 0, 3, −1, 2, −2, …" if weighted else ""
        )
        return f"DTensor's real run, on {data}.{weights}"
    if (local := evidence.local_function(0)) is sample.program or local is sample.function:
        return f"The bare op on each rank's pieces of {data}."
    return f"The op on each rank's pieces of {data}, with arguments rewritten to suit them."


def _move(evidence: Evidence) -> Panel | None:
    """What DTensor does to the inputs first, if anything."""
    finding = evidence.finding
    if not finding.moved or finding.target in (None, finding.source):
        return None
    draw, title = evidence.draw, f"DTensor redistributes first, and gives {show(finding.result)}"
    try:
        reports = evidence.observed(draw, detailed=True)[1].reports
    except ExploreError as error:
        return _trouble(f"The move cannot be shown: {error}")
    panels = [
        move_panel(
            f"input {i}",
            draw.pieces(i, layout),
            layout,
            [r.moves[i] for r in reports],
            evidence.mesh,
        )
        for i, layout in enumerate(finding.source)
        if all(i in report.moves for report in reports)
    ]
    more = Words(f"Not drawn: {len(panels) - 2} more move(s).", color=MUTED) if panels[2:] else None
    return column(Words(title, weight="bold", fontsize=10), *panels[:2], more) if panels else None


def plot_case(case: CaseData) -> Picture:
    sample = case.study.sample
    with evidence_for(case) as evidence:
        rescued = case.row.verdict == "correct" and not case.row.valid
        real = bool(evidence.fault)
        body = flow(evidence, evidence.draw, real)
        move = _move(evidence)
        detail = f"{_caption(evidence)} {sample.args}"
    note = Words("DTensor does extra work, and gets it right.", color=MUTED) if rescued else None
    return sheet(
        column(
            heading(f"{clipped(sample.name, 40)}: {case.rule} is {case.row.verdict}", detail),
            body,
            move,
            note,
        )
    )
