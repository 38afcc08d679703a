"""The rules that DTensor weighs for one source, and why it passes over one of them."""

import math
from typing import NamedTuple

import pandas as pd

from ..errors import ExploreError
from ..ops.claims import Claims
from ..ops.evidence import evidence_for
from ..ops.records import CaseData
from ..placements.notation import Layouts, show, unmasked


class Candidate(NamedTuple):
    inputs: Layouts
    output: Layouts
    cost: float | None
    picked: bool

    @property
    def rule(self) -> str:
        return f"{show(self.inputs)} -> {show(self.output)}"


def candidates(case: CaseData) -> list[Candidate]:
    """Cheapest first. They are asked for again, and refused if the answer is no longer the row's."""
    then, source = case.finding.claim, case.finding.source
    if then.path in ("handler", "composite"):
        what = "runs it through a handler" if then.path == "handler" else "sees it as several calls"
        raise ExploreError(
            f"DTensor {what}, and weighs no rules for it. steps() shows what it does."
        )
    if then.refusal:
        raise ExploreError(f"DTensor weighs no rules for this source: {then.refusal}")
    with evidence_for(case) as evidence:
        claims = Claims(evidence.sample, case.study.options.topology)
        now, answer = claims.claim(source), claims.answer(source)
    if answer.picked is None or (now.target, now.result) not in (
        (then.target, then.result),
        (case.finding.target, case.finding.result),
    ):
        raise ExploreError(
            f"DTensor now answers otherwise than for this row, which is from torch "
            f"{case.study.torch_version}. Explore the call again."
        )
    costs: dict[tuple[Layouts, Layouts], float | None] = {}
    for offer in sorted(answer.weighed, key=lambda offer: offer.cost or 0):
        inputs = claims.own_inputs(offer.inputs, source)
        costs.setdefault(
            (inputs, claims.own_outputs(offer.outputs)), offer.cost and float(offer.cost)
        )
    chosen = answer.chosen or answer.picked
    pick = (claims.own_inputs(chosen.inputs, source), claims.own_outputs(chosen.outputs))
    costs.setdefault(pick, chosen.cost)
    found = [Candidate(*rule, cost, rule == pick) for rule, cost in costs.items()]
    return sorted(found, key=lambda each: (each.cost or 0, not each.picked))


def candidates_table(case: CaseData) -> pd.DataFrame:
    rows = [(each.rule, each.cost, each.picked) for each in candidates(case)]
    return pd.DataFrame(rows, columns=["rule", "cost", "picked"]).astype({"cost": float})


def _priced(candidate: Candidate) -> str:
    if candidate.cost is None:
        return candidate.rule
    if math.isinf(candidate.cost):
        return f"{candidate.rule} at an infinite cost, as DTensor will not make that move"
    return f"{candidate.rule} at a cost of {candidate.cost:.4g}"


def why_not(case: CaseData) -> str:
    """One sentence on a rule that DTensor does not use for its source."""
    weighed, source, output = candidates(case), case.finding.source, case.row.output
    pick = next(each for each in weighed if each.picked)
    same = [each for each in weighed if each.output == output]
    if own := [each for each in same if unmasked(each.inputs) == unmasked(source)]:
        tie = ", and breaks a tie by their order" if own[0].cost == pick.cost else ""
        return f"It weighs {_priced(own[0])}, but picks {_priced(pick)}{tie}."
    if len(weighed) == 1:
        return f"DTensor weighs only {_priced(pick)} for this source."
    lead = f"It is not among the {len(weighed)} rules that DTensor weighs for this source"
    if pick.output == output or not same:
        return f"{lead}, of which it picks {_priced(pick)}."
    return (
        f"{lead}. It picks {_priced(pick)}; the cheapest to give {show(output)} is "
        f"{_priced(same[0])}."
    )
