"""From one view op and one mesh to its classes of cases."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..engine.records import CaseData
from ..placements.notation import Layout, Mesh, Topology
from ..ranks.world import World, open_world
from ..strategies.learner import Predicate, classify
from ..table.view_classes import UNKNOWN
from ..torchapi import schemas
from . import outcomes, vocabulary
from .calls import Bounds, calls_of
from .cases import ViewCase

_SHARE_OF_CLAIMS = 0.8  # of the progress bar; the runs have the rest


class ViewClass(NamedTuple):
    """Cases that have one outcome, and the words that describe them."""

    when: str
    outcome: str
    false_negative: bool
    members: list[ViewCase]  # the smallest first
    ran: int  # how many of them had a real run; the outcome of the rest is DTensor's claim
    example: CaseData  # the row of the smallest that shows the outcome


def find_classes(
    op: schemas.Overload, bounds: Bounds, mesh: Mesh, advance: Callable[[float], None]
) -> list[ViewClass]:
    """Call it inside a sandbox. `advance` is told of progress, in cases."""
    predicted: dict[ViewCase, str] = {}
    for call in calls_of(op, bounds):
        own = dict(outcomes.predict(call, mesh))
        predicted.update(own)
        advance(len(own) * _SHARE_OF_CLAIMS)
    if not predicted:
        return []
    predicates = vocabulary.predicates(mesh)
    seen: dict[ViewCase, str] = {}
    with open_world(Topology(mesh)) as world:
        for group in _alike(predicted, predicates):
            seen.update(_run_some(group, predicted[group[0]], world, advance))

    # A run may have added a case in another spelling that the claims had added already.
    cases = sorted({str(case): case for case in predicted | seen}.values(), key=lambda c: c.size)
    found = classify(predicates, cases, [_label(c, predicted.get(c), seen.get(c)) for c in cases])
    explored = outcomes.explored([cases[each.members[0]] for each in found])
    classes = []
    for each, rows in zip(found, explored, strict=True):
        outcome, needless, _ = each.label
        members = [cases[i] for i in each.members]
        example = _telling_row(rows, members[0].free_output if needless else None)
        ran = sum(case in seen for case in members)
        classes.append(
            ViewClass(vocabulary.in_words(each, members), outcome, needless, members, ran, example)
        )
    return classes


def _alike(predicted: dict[ViewCase, str], predicates: Sequence[Predicate]) -> list[list[ViewCase]]:
    """Groups of cases that neither their prediction nor any predicate tells apart."""
    groups: dict[tuple[object, ...], list[ViewCase]] = {}
    for case in sorted(predicted, key=lambda case: case.size):
        answers = [predicate.test(case) for predicate in predicates]
        groups.setdefault((predicted[case], *answers), []).append(case)
    return list(groups.values())


def _run_some(
    group: Sequence[ViewCase], predicted: str, world: World, advance: Callable[[float], None]
) -> dict[ViewCase, str]:
    """The outcomes of real runs: of the smallest case, and of the largest with negative arguments.

    If either is not as predicted, every case is run; in both spellings if those end differently.
    """
    smallest, largest = group[0], group[-1]
    seen = {smallest: outcomes.run(smallest, world)}
    negative = outcomes.run(largest.respelled(), world)
    if seen[smallest] == negative == predicted != UNKNOWN:
        advance(len(group) * (1 - _SHARE_OF_CLAIMS))
        return {**seen, largest: negative}
    for case in group:
        seen[case] = seen.get(case) or outcomes.run(case, world)
        advance(1 - _SHARE_OF_CLAIMS)
    if negative != seen[largest]:
        for case in group:
            respelled = case.respelled()
            outcome = outcomes.run(respelled, world)
            if outcome != seen[case]:
                seen[respelled] = outcome
            advance(0)
    return seen


def _label(case: ViewCase, predicted: str | None, seen: str | None) -> tuple[str, bool, bool]:
    """The outcome, whether it is a false negative, and whether a refusal is a fault."""
    outcome = seen or predicted or UNKNOWN
    # To raise because of a false claim, or in the user's own rule, is unlike an honest refusal.
    is_fault = outcome == "refuses" and predicted == UNKNOWN
    needless = outcome in ("gathers", "refuses") and case.free_output is not None
    return outcome, needless, is_fault


def _telling_row(rows: Sequence[CaseData], free_output: Layout | None) -> CaseData:
    """A fault's row; else the rule that would spare the move; else the one that DTensor picks."""
    return min(
        rows,
        key=lambda case: (
            case.row.verdict != "incorrect",
            case.row.output != (free_output,),
            case.row.output != case.source_result.result,
            case.row.output != case.source_result.source,
        ),
    )
