"""A row in plain words."""

import re

import numpy as np

from ..errors import ExploreError
from ..placements.notation import Layout, Layouts, Placement, show, show_layout
from ..placements.pieces import assemble, to_array
from ..text import Text, number
from ..truth.compare import differences
from .case import Case
from .evidence import is_run_at_fault

_VERDICTS = {
    "correct": "DTensor uses this rule, rightly",
    "incorrect": "DTensor has a bug here",
    "missing": "the rule is true, but DTensor does not use it",
    "implied": "the rule is true, but says nothing new",
    "invalid": "the rule is false, and DTensor does not claim it",
    "untested": "no answer could be had",
}
_REDUCED = {"sum": "add up", "avg": "average", "product": "multiply"}


def meaning(placement: Placement) -> str:
    match placement.kind:
        case "R":
            return "every rank holds the whole tensor"
        case "S":
            return f"each rank holds a slice along dim {placement.dim}"
        case "_S":
            blocks = int(placement.factor)
            return f"dim {placement.dim} is cut in {blocks} blocks, and each rank holds a slice of each"
        case "_NormP":
            return f"the tensor is the {placement.factor:g}-norm of the ranks' pieces"
        case "MaskP":
            return "each rank looks up only the entries that it holds, and the pieces add up"
    if verb := _REDUCED.get(placement.op):
        return f"the ranks' pieces {verb} to the tensor"
    return f"the tensor is the elementwise {placement.op} of the ranks' pieces"


def _transfer(before: Placement, after: Placement) -> str:
    if before.is_partial:
        return "reduce_scatter" if after.is_shard else "all_reduce"
    if before.is_shard:
        return "all_to_all" if after.is_shard else "all_gather"
    return "a local step with no collective"


def _moves(source: Layouts, target: Layouts) -> str:
    def how(old: Layout, new: Layout) -> str:
        return " and ".join(_transfer(a, b) for a, b in zip(old, new, strict=True) if a != b)

    return "; ".join(
        f"input {i} goes from {show_layout(old)} to {show_layout(new)} by {how(old, new)}"
        for i, (old, new) in enumerate(zip(source, target, strict=True))
        if old != new
    )


def _example(case: Case) -> str:
    """One element at which the counterexample shows."""
    try:
        with case.evidence() as evidence:
            draw = evidence.draw  # the data that the case holds and plots
            if evidence.refutation(draw) is None:
                draw = evidence.trial(case.row.refuted_by)
            results = evidence.bare_outputs(draw)
            refutation = evidence.refutation(draw)
            if refutation is None:
                return ""
            text = refutation.text[0].upper() + refutation.text[1:]
            ranks = [outputs for outputs in results if not isinstance(outputs, Exception)]
            for k, layout in enumerate(case.row.output if refutation.kind == "values" else ()):
                pieces, want = [to_array(outputs[k]) for outputs in ranks], draw.expected[k].array
                if evidence.output_failure(draw, pieces, k) != refutation:
                    continue
                got = assemble(pieces, layout, evidence.mesh)
                at = np.unravel_index(differences(got, want).argmax(), want.shape)
                held = ""
                if all(piece.shape == want.shape for piece in pieces) and len(pieces) <= 8:
                    held = f"the ranks get {' and '.join(number(p[at]) for p in pieces)}, so "
                where = f"at {list(map(int, at))} of output {k}" if at else f"for output {k}"
                other = draw.name != case.row.refuted_by
                where = f'With the data of "{draw.name}", {where}' if other else where.capitalize()
                return (
                    f" {where}, {held}{show_layout(layout)} gives {number(got[at])}, "
                    f"but the unsplit call gives {number(want[at])}."
                )
            return f" {text}."
    except ExploreError as error:
        return f" Its values cannot be shown here: {error}"


def _truth(case: Case) -> str:
    row = case.row
    if row.valid is None:
        return f"The rule was not tested: {row.reason}."
    if row.valid:
        return (
            "The rule holds: in every trial, running the op on each rank's pieces and putting "
            f"the results together as {show(row.output)} gave the unsplit result."
        )
    return (
        f'The rule is false: the trial "{row.refuted_by}" found a counterexample.{_example(case)}'
    )


def _claim(case: Case) -> str:
    finding, row = case.finding, case.row
    source, result = show(case.source), show(finding.result)
    if finding.path == "none":
        return f"DTensor has no rule at all for {case.study.sample.name}, so it cannot run the op."
    if finding.result is None:
        if not finding.reason:
            return "DTensor was not asked."
        return f"DTensor has no result for the source {source}: {finding.reason}."
    if row.claimed:
        picked = "" if row.output == finding.result else f", though it picks the output {result}"
        detail = f" Note: {row.reason}." if row.reason and not is_run_at_fault(finding, row) else ""
        return f"DTensor claims the rule (path: {finding.path}){picked}.{detail}"
    if not finding.moved or finding.target is None:
        return f"DTensor does not claim it: it leaves {source} in place and labels the result {result}."
    ran = f" Collectives in the real run: {', '.join(finding.collectives)}." * bool(
        finding.collectives
    )
    if case.target == case.source:
        what = "an intermediate result" if finding.target == finding.source else "a parameter"
        return f"DTensor redistributes {what} (see steps()), and gives {result}.{ran}"
    return (
        f"DTensor redistributes first, from the source {source} to the target {show(case.target)}: "
        f"{_moves(case.source, case.target)}. Its result is {result}.{ran}"
    )


def _run(case: Case) -> str:
    finding = case.finding
    if finding.dispatch == "ok":
        also = " and gradients" if finding.gradients else ""
        return (
            f"The real run is ok: DTensor's dispatcher gives the right values{also} on every rank."
        )
    if finding.dispatch == "skipped":
        return "The real run was skipped."
    if finding.result is None and finding.dispatch == "raises":
        return ""
    hang = " On a cluster this can hang." if finding.dispatch == "diverges" else ""
    data = f' (data: "{finding.witness.trial}")' if finding.witness else ""
    state = {"wrong": "is wrong"}.get(finding.dispatch, finding.dispatch)
    return f"The real run {state}{data}: {finding.reason.removeprefix('in the real run, ')}.{hang}"


def explain(case: Case) -> Text:
    study, finding, row = case.study, case.finding, case.row
    sample = study.sample
    call = f"{sample.name}({', '.join(filter(None, (sample.shapes, sample.args)))})"
    heading = f"{call} on a mesh of {'x'.join(map(str, study.mesh))}, torch {study.torch_version}"
    if not row.output:
        return Text(f"{heading}\n\nUntested: {row.reason}.")
    placements = dict.fromkeys(p for layout in (*finding.source, *row.output) for p in layout)
    paragraphs = [
        f"{heading}\n{case.rule} is {row.verdict}: {_VERDICTS[row.verdict]}.",
        "\n".join(f"  {placement}: {meaning(placement)}." for placement in placements),
        _truth(case),
        _claim(case),
        _run(case),
    ]
    if finding.stride_note:
        paragraphs.append(
            f"Strides mismatch: {finding.stride_note}. That alone changes no value, but a "
            "compiler that trusts the global strides will fail."
        )
    # A quoted error may bring a full stop of its own.
    return Text(re.sub(r"(?<!\.)\.\.(?=\s|$)", ".", "\n\n".join(filter(None, paragraphs))))
