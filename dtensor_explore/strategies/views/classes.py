"""From one view op and one mesh to its classes of cases."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...cluster.world import open_world
from ...ops.records import Block, CaseData
from ...placements.notation import Layout, Mesh, Topology
from ...torchapi import schemas
from ..learner import Predicate, classify
from . import outcomes, vocabulary
from .calls import Bounds, calls_of
from .cases import ViewCase

_NO_PASS = ("gathers", "refuses")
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
    listed = []
    for call in calls_of(op, bounds):
        own = list(outcomes.predict(call, mesh))
        listed += own
        advance(len(own) * _SHARE_OF_CLAIMS)
    if not listed:
        return []
    listed.sort(key=lambda pair: pair[0].size)
    cases, predicted = [case for case, _ in listed], [outcome for _, outcome in listed]
    predicates = vocabulary.predicates(mesh)
    seen = _run_some(cases, predicted, _alike(cases, predicted, predicates), advance)

    labels = []
    for i, case in enumerate(cases):
        outcome = seen.get(i, predicted[i])
        needless = outcome in _NO_PASS and case.free_output is not None
        # To raise because of a false claim is a fault, unlike an honest refusal.
        false_claim = outcome == "refuses" and predicted[i] == outcomes.UNKNOWN
        labels.append((outcome, needless, false_claim))
    found = classify(predicates, cases, labels)

    blocks = outcomes.explored([cases[each.members[0]] for each in found])
    classes = []
    for each, block in zip(found, blocks, strict=True):
        outcome, needless, _ = each.label
        members = [cases[i] for i in each.members]
        example = _telling_row(block, members[0].free_output if needless else None)
        ran = sum(i in seen for i in each.members)
        when = vocabulary.in_words(each)
        classes.append(ViewClass(when, outcome, needless, members, ran, example))
    return classes


def _alike(
    cases: Sequence[ViewCase], predicted: Sequence[str], predicates: Sequence[Predicate]
) -> list[list[int]]:
    """Groups of cases that neither their prediction nor any predicate tells apart."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for i, case in enumerate(cases):
        answers = [predicate.test(case) for predicate in predicates]
        groups.setdefault((predicted[i], *answers), []).append(i)
    return list(groups.values())


def _run_some(
    cases: Sequence[ViewCase],
    predicted: Sequence[str],
    groups: Sequence[list[int]],
    advance: Callable[[float], None],
) -> dict[int, str]:
    """The outcomes of real runs, by position among the cases.

    The smallest and largest case of each group are run, and all if one is not as predicted.
    """
    seen = {}
    with open_world(Topology(cases[0].mesh)) as world:
        for group in groups:
            ends = dict.fromkeys([group[0], group[-1]])
            seen.update({i: outcomes.run(cases[i], world) for i in ends})
            doubted = any(seen[i] != predicted[i] or seen[i] == outcomes.UNKNOWN for i in ends)
            for i in group:
                if doubted and i not in seen:
                    seen[i] = outcomes.run(cases[i], world)
                advance(1 - _SHARE_OF_CLAIMS)
    return seen


def _telling_row(block: Block, free_output: Layout | None) -> CaseData:
    """A fault's row; else the rule that would spare the move; else the one that DTensor picks."""
    finding = block.finding
    row = min(
        block.rows,
        key=lambda row: (
            row.verdict != "incorrect",
            row.output != (free_output,),
            row.output != finding.result,
            row.output != finding.source,
        ),
    )
    return CaseData(block.study, finding, row)
