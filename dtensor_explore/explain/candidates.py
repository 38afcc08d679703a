"""The rules that DTensor weighs for one source, and why it passes over one of them.

A cost is DTensor's own estimate, in microseconds, of the collectives that bring the inputs there.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pandas as pd

from ..engine.case_replay import replay_of
from ..engine.claims import Claims, answer_for_step
from ..engine.records import CaseData
from ..errors import ExploreError
from ..placements.notation import Layouts, Rule, replicated, show, unmasked
from ..torchapi.claims import Answer, Offer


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
        rows = [(0, name, each.rule, each.cost, each.picked) for each in _candidates(case)]
    table = pd.DataFrame(rows, columns=["step", "op", "rule", "cost", "picked"])
    return table.astype({"cost": float, "picked": bool})


def _rows_of_a_chain(case: CaseData) -> Iterator[tuple[int, str, str, float | None, bool]]:
    """A call for which DTensor weighs nothing has one row, with what it did."""
    whole = replicated(case.sample_info.mesh)
    with replay_of(case) as replay:
        for number, checked in enumerate(replay.steps()[1]):
            step = checked.ranks[0]
            if step.call is None:  # the user's own redistribution
                continue
            answer = answer_for_step(step, case.sample_info.options.topology)
            found = []
            if answer.picked:
                found = _cheapest_first(
                    answer, lambda o: (o.inputs, tuple(x or whole for x in o.outputs))
                )
            # The run says what was picked: a strided shard has more to it than its placement.
            used = tuple(step.target), tuple(held.layout for held in step.outputs or ())
            is_as_asked = any(each.picked and each.inputs == used[0] for each in found)
            if not found or (step.outputs is not None and not is_as_asked):
                found = [Candidate(*each[:2], None, False) for each in found if each[:2] != used]
                found.insert(0, Candidate(*used, None, step.outputs is not None))
            yield from ((number, str(step.call.op), c.rule, c.cost, c.picked) for c in found)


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
        now, answer = claims.claim(source), claims.answer(source)
    known = [(then.target, then.result), (case.source_result.target, case.source_result.result)]
    if answer.picked is None or (now.target, now.result) not in known:
        raise ExploreError(
            f"DTensor now answers otherwise than for this row, which is from torch "
            f"{case.sample_info.torch_version}. Explore the call again."
        )
    return _cheapest_first(answer, lambda offer: claims.as_rule(offer, source))


def _cheapest_first(answer: Answer, as_rule: Callable[[Offer], Rule]) -> list[Candidate]:
    chosen = answer.chosen or answer.picked
    assert chosen is not None
    costs: dict[Rule, float | None] = {}
    for offer in [*sorted(answer.weighed, key=lambda offer: offer.cost or 0), chosen]:
        costs.setdefault(as_rule(offer), None if offer.cost is None else float(offer.cost))
    found = [Candidate(*rule, cost, rule == as_rule(chosen)) for rule, cost in costs.items()]
    return sorted(found, key=lambda each: (each.cost or 0, not each.picked))


def _priced(candidate: Candidate) -> str:
    if candidate.cost is None:
        return candidate.rule
    if math.isinf(candidate.cost):
        return f"{candidate.rule} at an infinite cost, as DTensor will not make that move"
    return f"{candidate.rule} at a cost of {candidate.cost:.4g} µs"


def why_not(case: CaseData) -> str:
    """One sentence on a rule that DTensor does not use for its source."""
    weighed, source, output = _candidates(case), case.source_result.source, case.row.output
    pick = next(each for each in weighed if each.picked)
    same = [each for each in weighed if each.output == output]
    for each in same:
        if unmasked(each.inputs) == unmasked(source):
            tie = ", and breaks a tie by their order" if each.cost == pick.cost else ""
            return f"It weighs {_priced(each)}, but picks {_priced(pick)}{tie}."
    if len(weighed) == 1:
        return f"DTensor weighs only {_priced(pick)} for this source."
    lead = f"It is not among the {len(weighed)} rules that DTensor weighs for this source"
    if pick.output == output or not same:
        return f"{lead}, of which it picks {_priced(pick)}."
    return (
        f"{lead}. It picks {_priced(pick)}; the cheapest to give {show(output)} is "
        f"{_priced(same[0])}."
    )
