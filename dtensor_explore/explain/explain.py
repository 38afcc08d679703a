"""`case.explain()`: a row in plain words, with a function for each paragraph."""

import re

import numpy as np
import torch

from ..engine.case_replay import replay_of
from ..engine.records import CaseData
from ..engine.run import WRITTEN, Run
from ..errors import ExploreError
from ..placements.notation import Layouts, Placement, show, show_layout, show_mesh
from ..placements.pieces import assemble, to_array
from ..text import Text, number
from ..torchapi import sites
from ..truth.proofs import Prover
from ..truth.trials import SOLVER
from .candidates import why_not
from .views import describe_view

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
    if placement.op in _REDUCED:
        return f"the ranks' pieces {_REDUCED[placement.op]} to the tensor"
    return f"the tensor is the elementwise {placement.op} of the ranks' pieces"


def _moves(source: Layouts, target: Layouts) -> str:
    return "; ".join(
        f"input {i} goes from {show_layout(old)} to {show_layout(new)}"
        for i, (old, new) in enumerate(zip(source, target, strict=True))
        if old != new
    )


def _traffic(run: Run) -> str:
    """Only what a run showed: the placements alone do not say which collectives a move takes."""
    if run.result is None:
        return ""
    passes = ", forward and backward," if run.differentiated else ""
    if not run.collectives:
        return f" The real run{passes} needs no collective."
    size = "" if run.comm_bytes is None else f" ({run.comm_bytes:,} bytes from a rank)"
    return f" The real run{passes} makes {', '.join(run.collectives)}{size}."


def _example(case: CaseData) -> str:
    """One element at which the counterexample shows."""
    with replay_of(case) as replay:
        trial_data = replay.trial_data  # the data that the case holds and plots
        if replay.refutation(trial_data) is None:
            trial_data = replay.trial(case.row.refuted_by)
        refutation = replay.refutation(trial_data)
        if refutation is None:
            return ""
        ranks = [
            each for each in replay.bare_outputs(trial_data) if not isinstance(each, Exception)
        ]
        for k, layout in enumerate(case.row.output if refutation.kind == "values" else ()):
            pieces, want = [to_array(outputs[k]) for outputs in ranks], trial_data.expected[k].array
            failure = replay.output_failure(trial_data, pieces, k)
            if failure is None or failure.kind != "values" or failure.gaps is None:
                continue
            at = np.unravel_index(failure.gaps.argmax(), want.shape)
            text = f"at {list(map(int, at))} of output {k}, " if at else f"for output {k}, "
            if trial_data.trial.name != case.row.refuted_by:
                text = f'with the data of "{trial_data.trial.name}", {text}'
            if all(piece.shape == want.shape for piece in pieces) and len(pieces) <= 8:
                text += f"the ranks get {' and '.join(number(p[at]) for p in pieces)}, so "
            got = assemble(pieces, layout, replay.mesh)[at]
            text += f"{show_layout(layout)} gives {number(got)}"
            return _sentence(f"{text}, but the unsplit call gives {number(want[at])}")
        return _sentence(refutation.text)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _identity(case: CaseData) -> str:
    """What a proved partial rule says of one element, on a line of its own."""
    if not any(
        p.is_partial for layout in (*case.source_result.source, *case.row.output) for p in layout
    ):
        return ""
    try:
        with replay_of(case) as replay:
            identity = Prover(replay.truth, tidy=False).identity(replay.source, case.row.output[0])
    except ExploreError as error:
        return f" Its identity cannot be shown here: {error}"
    return f" For one element, that is:\n  {identity}" if identity else ""


def _truth(case: CaseData) -> str:
    """What the trials found."""
    row = case.row
    if row.valid is None:
        return f"The rule was not tested: {row.reason}."
    if case.sample_info.sample.has_reference:
        found = "holds" if row.valid else f'is false (trial "{row.refuted_by}")'
        return f"As a rule for the reference, run on each rank's pieces, it {found}."
    if row.valid:
        fault = case.run_fault
        scope = (
            "The rule holds only for what the call returns"
            if fault and fault.where == WRITTEN
            else "The rule holds"
        )
        how = f"running the op on each rank's pieces and putting the results together as {show(row.output)}"
        text = f"{scope}: in every trial, {how} gave the unsplit result. It is not proved."
        if row.proved:
            text = f"{scope}, and is proved: for all real values of these shapes, {how} gives "
            text += f"the unsplit result.{_identity(case)}"
        return f"{text}\nThe fault is in what else the real run does." if fault else text
    try:
        example = _example(case)
    except ExploreError as error:
        example = f"Its values cannot be shown here: {error}"
    lead = f'The rule is false: the trial "{row.refuted_by}" found a counterexample.'
    if row.refuted_by == SOLVER.name:
        lead = "The rule is false. It passes every trial, but the solver found a counterexample."
    return f"{lead} {example}".rstrip()


def _headline(case: CaseData) -> str:
    fault = case.run_fault
    if case.source_result.rule_crash and case.row.verdict == "incorrect":
        return "your rule raises for this source"
    if fault and fault.users:
        return "the function does not compute what its reference does"
    if fault and case.row.verdict != "incorrect":
        return f"{_VERDICTS[case.row.verdict]}; but on this source the ranks part ways"
    if case.row.verdict == "incorrect" and case.sample_info.own_rule:
        return "DTensor goes wrong here, with your rule in place"
    if case.row.verdict == "correct" and case.row.valid is False:
        return "the bare rule is false, but DTensor does extra work and gets it right"
    return _VERDICTS[case.row.verdict]


def _view(case: CaseData) -> str:
    try:
        with replay_of(case) as replay:
            return describe_view(replay)
    except ExploreError:  # the paragraph on the rule's truth has said why the call cannot be made
        return ""


def _claim(case: CaseData) -> str:
    """What DTensor does with the source."""
    source_result, row, path = case.source_result, case.row, case.source_result.claim.path
    source, result, run = show(case.source), show(source_result.result), source_result.run
    who = "The function" if case.sample_info.sample.has_reference else "DTensor"
    if path == "none":
        return f"DTensor has no rule at all for {case.sample_info.sample.name}, so it cannot run the op."
    if source_result.result is None:
        if not source_result.reason:
            return "DTensor was not asked."
        return f"{who} has no result for the source {source}: {source_result.reason}."
    if row.claimed and case.sample_info.sample.has_reference:
        return f"The function gives {result} without redistributing a DTensor.{_traffic(run)}"
    if row.claimed:
        picked = (
            "" if row.output == source_result.result else f", though it picks the output {result}"
        )
        detail = f" Note: {row.reason}." if row.reason and not case.run_fault else ""
        return f"DTensor claims the rule (path: {path}){picked}.{detail}"
    note = ""
    if row.verdict == "implied" and row.reason not in ("", source_result.reason):
        note = f" It is not worth adding: {row.reason}."
    if not source_result.moved or source_result.target is None:
        stays = f"it leaves {source} in place and labels the result {result}"
        return f"{who} does not claim it: {stays}.{_traffic(run) if run.collectives else ''}{note}"
    ran = _traffic(run)
    if case.target == case.source:
        what = (
            "an intermediate result"
            if source_result.target == source_result.source
            else "a parameter"
        )
        return f"{who} redistributes {what} (see steps()), and gives {result}.{ran}{note}"
    return (
        f"{who} redistributes first, from the source {source} to the target {show(case.target)}: "
        f"{_moves(case.source, case.target)}. Its result is {result}.{ran}{note}"
    )


def _why_not(case: CaseData) -> str:
    source_result, row = case.source_result, case.row
    used = row.claimed and row.output == source_result.result
    if (
        used
        or source_result.claim.path in ("handler", "composite")
        or source_result.claim.result is None
    ):
        return ""
    try:
        return f"Why not this rule? {why_not(case)}"
    except ExploreError as error:
        return f"Why not this rule cannot be told here: {error}"


def _site(case: CaseData) -> str:
    """The code behind a fault or a missing rule, quoted where it is at hand."""
    fault, sample_info = case.run_fault, case.sample_info
    site = (
        case.source_result.site
        if fault or case.source_result.claim.refusal
        else case.source_result.claim.site
    )
    if not site or not (fault or case.row.verdict in ("incorrect", "missing")):
        return ""
    lead = "The rule is at"
    if fault and fault.users:
        lead = (
            "No call on DTensors was seen to go wrong, so look for the mistake where the function "
            "handles local tensors. It is at"
        )
    elif fault and fault.op:
        lead = f"The first call to go wrong is {fault.op}, and the code behind it is at"
    elif fault:
        lead = "It stops at"
    elif case.source_result.claim.refusal:
        lead = "It refuses at"
    elif case.source_result.claim.path == "decomposition":
        lead = "The op has no rule of its own: DTensor derives one from the decomposition at"
    if site.startswith("torch/") and sample_info.torch_version != str(torch.__version__):
        return f"{lead} {site} in torch {sample_info.torch_version}."
    lines = sites.quote(site)
    return f"{lead} {site}:\n{lines}" if lines else f"{lead} {site}."


def _run(case: CaseData) -> str:
    source_result, run = case.source_result, case.source_result.run
    if run.inferred:
        return (
            "The real run is ok by inference: other runs made each of these moves and this call on "
            'the target, and got them right. dispatch="all" runs this source too.'
        )
    if run.dispatch == "ok":
        also = " and gradients" if run.differentiated else ""
        return (
            f"The real run is ok: DTensor's dispatcher gives the right values{also} on every rank."
        )
    if run.dispatch == "skipped":
        why = f": {run.reason}" if run.reason and source_result.result is not None else ""
        return f"The real run was skipped{why}."
    if source_result.result is None and run.dispatch == "raises":
        return ""
    hang = " On a cluster this can hang." if run.dispatch == "diverges" else ""
    data = f' (data: "{run.split_inputs.trial}")' if run.split_inputs else ""
    state = {"wrong": "is wrong"}.get(run.dispatch, run.dispatch)
    return f"The real run {state}{data}: {source_result.reason.removeprefix('in the real run, ')}.{hang}"


def explain(case: CaseData) -> Text:
    sample_info, source_result, row = case.sample_info, case.source_result, case.row
    sample = sample_info.sample
    call = f"{sample.name}({sample.given})"
    heading = (
        f"{call} on a mesh of {show_mesh(sample_info.mesh)}, torch {sample_info.torch_version}"
    )
    if sample_info.made_by:
        heading += f" (sample from: {sample_info.made_by})"
    if not row.output:
        return Text(f"{heading}\n\nUntested: {row.reason}.")
    placements = dict.fromkeys(p for layout in (*source_result.source, *row.output) for p in layout)
    paragraphs = [
        f"{heading}\n{case.rule} is {row.verdict}: {_headline(case)}.",
        "\n".join(f"  {placement}: {meaning(placement)}." for placement in placements),
        _truth(case),
        _view(case),
        _claim(case),
        _why_not(case),
        _run(case),
    ]
    mismatch = source_result.run.stride_mismatch
    if mismatch:
        paragraphs.append(
            f"Strides mismatch: {mismatch.text}. That alone changes no value, but a "
            "compiler that trusts the global strides will fail."
        )
    # A quoted error may bring a full stop of its own.
    text = re.sub(r"(?<!\.)\.\.(?=\s|$)", ".", "\n\n".join(filter(None, paragraphs)))
    return Text("\n\n".join(filter(None, [text, _site(case)])))
