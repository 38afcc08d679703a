"""A row explained: `case.explain()` in words, and `steps()` and `candidates()` as tables."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from .calls.call import Call
from .calls.sample import show_tensor
from .engine.case_replay import CaseReplay, ViewMap, replay_of, view_map
from .engine.claims import Claims, answer_for_step
from .engine.records import WRITTEN, CaseData, Run
from .engine.steps import CheckedStep
from .errors import ExploreError
from .placements.notation import (
    Layout,
    Layouts,
    Placement,
    Rule,
    replicated,
    show,
    show_layout,
    show_mesh,
    without_masks,
)
from .placements.pieces import assemble, to_array
from .ranks.collectives import most_bytes
from .ranks.observer import Step
from .text import Text, show_number
from .torchapi import schemas, sites
from .torchapi.registry import Offer, PropagationAnswer
from .truth.proofs import Prover
from .truth.trials import SOLVER

Origins = list[list[int]]  # for each output dim, the input dims that change along it


def describe_view(replay: CaseReplay) -> str:
    """Empty for a call that is no view."""
    view = view_map(replay)
    if view is None:
        return ""
    shape, layout = tuple(replay.sample.tensors[0].shape), replay.source[0]
    coordinates = np.unravel_index(view.indices, shape) if shape else ()
    origins = [
        [dim for dim, along in enumerate(coordinates) if np.ptp(along, axis=k).any()]
        for k in range(view.indices.ndim)
    ]
    lines = []
    for k, size in enumerate(view.indices.shape):
        lines.append(
            f"output dim {k} (size {size}) {_origin_of_output_dim(size, origins[k], shape)}."
        )
    for dim, size in enumerate(shape):
        if not any(dim in dims for dims in origins):
            fate = "adds nothing to any output dim" if size == 1 else "is cut down to one index"
            lines.append(f"input dim {dim} (size {size}) {fate}.")
    if any(p.is_shard and ranks > 1 for p, ranks in zip(layout, replay.mesh, strict=True)):
        lines.append(_whether_view_needs_a_move(view, layout, shape, origins))
    which = "the first output" if len(replay.sample.traits.outputs) > 1 else "this view"
    return "\n  ".join([f"In {which}, {list(shape)} becomes {list(view.indices.shape)}:", *lines])


def _listed(dims: list[int]) -> str:
    return f"dim {dims[0]}" if len(dims) == 1 else f"dims {' and '.join(map(str, dims))}"


def _origin_of_output_dim(size: int, dims: list[int], shape: Sequence[int]) -> str:
    if not dims:
        return "has one element" if size == 1 else "repeats the same elements"
    part = "part of " if size < math.prod(shape[dim] for dim in dims) else ""
    return f"comes from {part}input {_listed(dims)}"


def _whether_view_needs_a_move(
    view: ViewMap, layout: Layout, shape: Sequence[int], origins: Origins
) -> str:
    if not view.valid_layouts:
        return f"{show_layout(layout)} cannot pass: {_why_view_needs_a_move(view, layout, shape, origins)}."
    output = view.valid_layouts[0]
    how = ", and within that ".join(_output_shards_in_words(p) for p in output if p.is_shard)
    why = f": each rank's elements are {how}" if how else ""
    return f"{show_layout(layout)} can pass, as {show_layout(output)}{why}."


def _output_shards_in_words(output: Placement) -> str:
    if output.kind == "S":
        return f"whole slices of output dim {output.dim}"
    return f"a slice of each of {int(output.factor)} blocks of output dim {output.dim}"


def _why_view_needs_a_move(
    view: ViewMap, layout: Layout, shape: Sequence[int], origins: Origins
) -> str:
    sharded = [p.dim for p in layout if p.is_shard]
    for dim in sharded:
        if shape[dim] == 1:
            return f"dim {dim} has one element, so one rank holds everything and the others nothing"
    if view.layouts_without_a_move:
        return "each rank holds the elements that it needs, but the op on its piece gives others"
    for dim in sharded:
        if not any(dim in dims for dims in origins):
            return f"the output keeps one index of dim {dim}, which only one rank holds"
    fed = [k for k, dims in enumerate(origins) if set(sharded) & set(dims)]
    return f"no cut of output {_listed(fed)} gives each rank just the elements that it holds"


class Candidate(NamedTuple):
    """One rule that DTensor weighs."""

    inputs: Layouts
    output: Layouts
    cost: float | None  # None where DTensor does not price it
    picked: bool

    @property
    def rule(self) -> str:
        return f"{show(self.inputs)} -> {show(self.output)}"


def candidates_table(case: CaseData) -> pd.DataFrame:
    """For a chain of ops, `step` numbers the inner calls as `steps()` does."""
    if case.source_result.claim.path == "composite":
        rows = list(_rows_of_a_chain(case))
    else:
        name = case.sample_info.sample.name
        rows = [
            (0, name, candidate.rule, candidate.cost, candidate.picked)
            for candidate in _candidates(case)
        ]
    table = pd.DataFrame(rows, columns=["step", "op", "rule", "cost", "picked"])
    return table.astype({"cost": float, "picked": bool})


def _rows_of_a_chain(case: CaseData) -> Iterator[tuple[int, str, str, float | None, bool]]:
    """A call for which DTensor weighs nothing has one row, with what it did."""
    layout = replicated(case.sample_info.mesh)
    with replay_of(case) as replay:
        for position, checked in enumerate(replay.steps()[1]):
            step = checked.ranks[0]
            if step.call is None:  # the user's own redistribution
                continue
            answer = answer_for_step(step, case.sample_info.options.topology)
            candidates = []
            if answer.picked:
                candidates = _cheapest_first(
                    answer, lambda o: (o.inputs, tuple(x or layout for x in o.outputs))
                )
            # The run says what was picked: a strided shard has more to it than its placement.
            used = tuple(step.target), tuple(piece.layout for piece in step.outputs or ())
            is_as_asked = any(
                candidate.picked and candidate.inputs == used[0] for candidate in candidates
            )
            if not candidates or (step.outputs is not None and not is_as_asked):
                candidates = [
                    Candidate(*candidate[:2], None, False)
                    for candidate in candidates
                    if candidate[:2] != used
                ]
                candidates.insert(0, Candidate(*used, None, step.outputs is not None))
            yield from (
                (position, str(step.call.op), candidate.rule, candidate.cost, candidate.picked)
                for candidate in candidates
            )


def _candidates(case: CaseData) -> list[Candidate]:
    """Of one aten call. They are asked for again, and refused if the answer is no longer the row's."""
    then, source = case.source_result.claim, case.source_result.source
    if then.path == "handler":
        raise ExploreError(
            "DTensor runs it through a handler, and weighs no rules for it. steps() shows what it does."
        )
    if then.refusal:
        raise ExploreError(f"DTensor weighs no rules for this source: {then.refusal}")
    with replay_of(case) as replay:
        claims = Claims(replay.sample, case.sample_info.options.topology)
        now = claims.claim(source)
        answer = claims.answer(source)
    known = [(then.target, then.result), (case.source_result.target, case.source_result.result)]
    if answer.picked is None or (now.target, now.result) not in known:
        raise ExploreError(
            f"DTensor now answers otherwise than for this row, which is from torch "
            f"{case.sample_info.torch_version}. Explore the call again."
        )
    return _cheapest_first(answer, lambda offer: claims.as_rule(offer, source))


def _cheapest_first(answer: PropagationAnswer, as_rule: Callable[[Offer], Rule]) -> list[Candidate]:
    chosen = answer.chosen or answer.picked
    assert chosen is not None
    costs: dict[Rule, float | None] = {}
    for offer in [*sorted(answer.weighed, key=lambda offer: offer.cost or 0), chosen]:
        costs.setdefault(as_rule(offer), None if offer.cost is None else float(offer.cost))
    candidates = [Candidate(*rule, cost, rule == as_rule(chosen)) for rule, cost in costs.items()]
    return sorted(candidates, key=lambda candidate: (candidate.cost or 0, not candidate.picked))


def _rule_with_cost(candidate: Candidate) -> str:
    if candidate.cost is None:
        return candidate.rule
    if math.isinf(candidate.cost):
        return f"{candidate.rule} at an infinite cost, as DTensor will not make that move"
    return f"{candidate.rule} at a cost of {candidate.cost:.4g} µs"


def why_rule_is_unused(case: CaseData) -> str:
    """One sentence on a rule that DTensor does not use for its source."""
    weighed = _candidates(case)
    source = case.source_result.source
    output = case.row.output
    pick = next(candidate for candidate in weighed if candidate.picked)
    same = [candidate for candidate in weighed if candidate.output == output]
    for each in same:
        if without_masks(each.inputs) == without_masks(source):
            tie = ", and breaks a tie by their order" if each.cost == pick.cost else ""
            return f"It weighs {_rule_with_cost(each)}, but picks {_rule_with_cost(pick)}{tie}."
    if len(weighed) == 1:
        return f"DTensor weighs only {_rule_with_cost(pick)} for this source."
    lead = f"It is not among the {len(weighed)} rules that DTensor weighs for this source"
    if pick.output == output or not same:
        return f"{lead}, of which it picks {_rule_with_cost(pick)}."
    return (
        f"{lead}. It picks {_rule_with_cost(pick)}; the cheapest to give {show(output)} is "
        f"{_rule_with_cost(same[0])}."
    )


_COLUMNS = [
    *("op", "source", "target", "result", "local_call", "collectives", "status", "first_wrong"),
    *("reason", "phase", "comm_bytes"),
]


class _Unquoted(str):
    """Text that prints without quotes inside a list."""

    __repr__ = str.__str__


def _show_call(call: Call) -> str:
    args, kwargs = call.filled_with(
        [_Unquoted(show_tensor(t.dtype, t.shape)) for t in call.tensors]
    )
    given = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{call.op}({', '.join(given)})"


def _local_call(step: Step) -> str:
    """The op itself among all that DTensor ran on local tensors, or else the last thing it ran."""
    calls = [
        call
        for call in step.local_calls
        if call.op.namespace not in ("_c10d_functional", "_dtensor")
    ]
    for call in reversed(calls):
        if step.call and schemas.stem(call.op) == schemas.stem(step.call.op):
            return _show_call(call)
    return _show_call(calls[-1]) if calls and step.outputs is not None else ""


def _row_of_step(checked: CheckedStep, first_wrong: bool) -> dict[str, Any]:
    step = checked.ranks[0]
    return {
        "op": str(step.call.op) if step.call else "redistribute",
        "source": show(tuple(piece.layout for piece in step.inputs)),
        "target": show(tuple(step.target)),
        "result": show(tuple(piece.layout for piece in step.outputs or ())),
        "local_call": _local_call(step),
        "collectives": ", ".join(collective.name for collective in step.collectives),
        "status": checked.status,
        "first_wrong": first_wrong,
        "reason": checked.reason,
        "phase": "backward" if step.backward else "forward",
        "comm_bytes": most_bytes(step.collectives for step in checked.ranks),
    }


def steps_table(case: CaseData) -> tuple[pd.DataFrame, str]:
    """The steps with rank 0's local calls, and a warning if they do not tell the row's story."""
    with replay_of(case) as replay:
        run, checked = replay.steps()
        compiles = replay.sample.traits.compiles
    first = next((checked_step for checked_step in checked if checked_step.is_bad), None)
    table = pd.DataFrame(
        [_row_of_step(checked_step, checked_step is first) for checked_step in checked],
        columns=_COLUMNS,
    )
    then, warning = case.source_result.dispatch, ""
    if then != run.dispatch and "skipped" not in (then, run.dispatch):
        cause = f"The row is from torch {case.sample_info.torch_version}, and replays saved calls"
        if case.sample_info.own_rule:
            cause = "The rule that was in use is not part of the table"
        warning = f"This run is {run.dispatch!r} now, and was {then!r}. {cause}."
    elif compiles:
        warning = "The calls inside a compiled function are not among the steps."
    elif run.fault and first is None:
        warning = (
            f"No call on DTensors goes wrong, so the cause lies outside these steps: {run.reason}"
        )
    return table.astype({"first_wrong": bool}).rename_axis("step"), warning


_VERDICTS = {
    "correct": "DTensor uses this rule, rightly",
    "incorrect": "DTensor has a bug here",
    "missing": "the rule is true, but DTensor does not use it",
    "implied": "the rule is true, but says nothing new",
    "invalid": "the rule is false, and DTensor does not claim it",
    "untested": "no answer could be had",
}
_REDUCED = {"sum": "add up", "avg": "average", "product": "multiply"}


def placement_in_words(placement: Placement) -> str:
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


def _moves_in_words(source: Layouts, target: Layouts) -> str:
    return "; ".join(
        f"input {i} goes from {show_layout(layout)} to {show_layout(new)}"
        for i, (layout, new) in enumerate(zip(source, target, strict=True))
        if layout != new
    )


def _collectives_sentence(run: Run) -> str:
    """Only what a run showed: the placements alone do not say which collectives a move takes."""
    if run.result is None:
        return ""
    passes = ", forward and backward," if run.differentiated else ""
    if not run.collectives:
        return f" The real run{passes} needs no collective."
    size = "" if run.comm_bytes is None else f" ({run.comm_bytes:,} bytes from a rank)"
    return f" The real run{passes} makes {', '.join(run.collectives)}{size}."


def _counterexample_element(case: CaseData) -> str:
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
                text += f"the ranks get {' and '.join(show_number(p[at]) for p in pieces)}, so "
            got = assemble(pieces, layout, replay.mesh)[at]
            text += f"{show_layout(layout)} gives {show_number(got)}"
            return _sentence(f"{text}, but the unsplit call gives {show_number(want[at])}")
        return _sentence(refutation.text)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _proved_identity(case: CaseData) -> str:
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


def _truth_paragraph(case: CaseData) -> str:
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
            text += f"the unsplit result, rounding and overflow aside.{_proved_identity(case)}"
        return f"{text}\nThe fault is in what else the real run does." if fault else text
    try:
        example = _counterexample_element(case)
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
    if fault and fault.is_users_mistake:
        return "the function does not compute what its reference does"
    if fault and case.row.verdict != "incorrect":
        return f"{_VERDICTS[case.row.verdict]}; but on this source the ranks part ways"
    if case.row.verdict == "incorrect" and case.sample_info.own_rule:
        return "DTensor goes wrong here, with your rule in place"
    if case.row.verdict == "correct" and case.row.valid is False:
        return "the bare rule is false, but DTensor does extra work and gets it right"
    return _VERDICTS[case.row.verdict]


def _view_paragraph(case: CaseData) -> str:
    try:
        with replay_of(case) as replay:
            return describe_view(replay)
    except ExploreError:  # the paragraph on the rule's truth has said why the call cannot be made
        return ""


def _claim_paragraph(case: CaseData) -> str:
    """What DTensor does with the source."""
    source_result, row, path = case.source_result, case.row, case.source_result.claim.path
    source = show(case.source)
    result = show(source_result.result)
    run = source_result.run
    who = "The function" if case.sample_info.sample.has_reference else "DTensor"
    if path == "none":
        return f"DTensor has no rule at all for {case.sample_info.sample.name}, so it cannot run the op."
    if source_result.result is None:
        if not source_result.reason:
            return "DTensor was not asked."
        return f"{who} has no result for the source {source}: {source_result.reason}."
    if row.claimed and case.sample_info.sample.has_reference:
        return f"The function gives {result} without redistributing a DTensor.{_collectives_sentence(run)}"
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
        sent = _collectives_sentence(run) if run.collectives else ""
        return f"{who} does not claim it: {stays}.{sent}{note}"
    ran = _collectives_sentence(run)
    if case.target == case.source:
        what = (
            "an intermediate result"
            if source_result.target == source_result.source
            else "a parameter"
        )
        return f"{who} redistributes {what} (see steps()), and gives {result}.{ran}{note}"
    return (
        f"{who} redistributes first, from the source {source} to the target {show(case.target)}: "
        f"{_moves_in_words(case.source, case.target)}. Its result is {result}.{ran}{note}"
    )


def _why_unused_paragraph(case: CaseData) -> str:
    source_result, row = case.source_result, case.row
    used = row.claimed and row.output == source_result.result
    if (
        used
        or source_result.claim.path in ("handler", "composite")
        or source_result.claim.result is None
    ):
        return ""
    try:
        return f"Why not this rule? {why_rule_is_unused(case)}"
    except ExploreError as error:
        return f"Why not this rule cannot be told here: {error}"


def _site_paragraph(case: CaseData) -> str:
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
    if fault and fault.is_users_mistake:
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


def _run_paragraph(case: CaseData) -> str:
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
    call = f"{sample.name}({sample.arguments_text})"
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
        "\n".join(f"  {placement}: {placement_in_words(placement)}." for placement in placements),
        _truth_paragraph(case),
        _view_paragraph(case),
        _claim_paragraph(case),
        _why_unused_paragraph(case),
        _run_paragraph(case),
    ]
    mismatch = source_result.run.stride_mismatch
    if mismatch:
        paragraphs.append(
            f"Strides mismatch: {mismatch.text}. That alone changes no value, but a "
            "compiler that trusts the global strides will fail."
        )
    # A quoted error may bring a full stop of its own.
    text = re.sub(r"(?<!\.)\.\.(?=\s|$)", ".", "\n\n".join(filter(None, paragraphs)))
    return Text("\n\n".join(filter(None, [text, _site_paragraph(case)])))
