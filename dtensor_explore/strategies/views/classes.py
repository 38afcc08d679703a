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
    predicates = vocabulary.predicates(mesh, bounds.max_dims)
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
        classes.append(ViewClass(_shortened(each.words), outcome, needless, members, ran, example))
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

    The smallest case of each group is run, and all of the group if that is not as predicted.
    """
    seen = {}
    with open_world(Topology(cases[0].mesh)) as world:
        for first, *others in groups:
            seen[first] = outcomes.run(cases[first], world)
            advance(1 - _SHARE_OF_CLAIMS)
            for i in others:
                if seen[first] != predicted[first] or seen[first] == outcomes.UNKNOWN:
                    seen[i] = outcomes.run(cases[i], world)
                advance(1 - _SHARE_OF_CLAIMS)
    return seen


def _shortened(words: str) -> str:
    subject = "the sharded dim"
    first, found, rest = words.partition(subject)
    return first + found + rest.replace(subject, "it")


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
