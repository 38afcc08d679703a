"""`views`: every small case of a view op, as a table of classes."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch

from ..calls import user
from ..calls.sample import Sample
from ..calls.trace import Trace, record_trace
from ..engine.options import WORK_PER_OPINFO_SAMPLE, Options, checked_mesh
from ..engine.pipeline import explore_samples
from ..engine.real_run import RealRun
from ..engine.records import CaseData
from ..engine.sample_requests import SampleRequest
from ..engine.users_rules import MalformedRule
from ..errors import ExploreError, Refused, attempt, public_function
from ..placements.notation import (
    Layout,
    Mesh,
    Topology,
    checked_count,
    fit_layout,
    is_count,
    parse_pattern,
    show_layout,
    show_mesh,
)
from ..placements.pieces import index_array, layouts_needing_no_move
from ..progress import Progress
from ..ranks.world import World, open_world
from ..strategies.learner import Predicate, classify
from ..table import view_classes
from ..table.case import Case
from ..table.display import Table
from ..table.view_classes import OUTCOMES, UNKNOWN
from ..torchapi import registry, schemas, sites
from ..torchapi.hooks import without_fake_tensors
from ..torchapi.registry import Propagation
from ..torchapi.sandbox import sandbox
from ..torchapi.trees import Args
from ..truth.judge import GroundTruth
from ..truth.trials import OWN_VALUES
from .cases import (
    Bounds,
    ViewCall,
    ViewCase,
    ViewTruth,
    calls_of,
    count_cases,
    in_words,
    is_true_of,
    overloads_named,
    predicates_for,
    sources_of,
)


class Claimed(NamedTuple):
    """What DTensor's rule says of one source. Without a result, only a run can tell."""

    target: Layout | None = None
    result: Layout | None = None
    refuses: bool = False


def _index_tensor(call: ViewCall) -> torch.Tensor:
    return torch.from_numpy(index_array(call.shape)).float()


def _claims(call: ViewCall, sources: Sequence[Layout], mesh: Mesh) -> list[Claimed]:
    tensor = _index_tensor(call)
    op, args = call.op, (tensor, *call.listed_args)
    kwargs: dict[str, Any] = {}
    if schemas.is_composite(op):  # DTensor sees only what it turns into
        inner = record_trace(lambda: op(*args), [tensor], Trace()).calls
        if len(inner) != 1:
            return [Claimed()] * len(sources)
        op, (args, kwargs) = inner[0].op, inner[0].args_and_kwargs
    if registry.path_of(op) == "handler":
        return [Claimed()] * len(sources)
    propagation, claims = Propagation(op, args, kwargs, Topology(mesh)), []
    with without_fake_tensors():
        for layout in sources:
            answer = propagation.ask((layout,))
            if answer.picked:
                claims.append(Claimed(answer.picked.inputs[0], answer.picked.outputs[0]))
            else:  # an exception in the user's own rule is a fault, and no refusal
                error = answer.error
                crashes = error and (isinstance(error, MalformedRule) or sites.in_users_rule(error))
                claims.append(Claimed(refuses=not crashes))
    return claims


def _predicted_outcome(claim: Claimed, layout: Layout, truth: ViewTruth, mesh: Mesh) -> str:
    if claim.refuses:
        return "refuses"
    if not (claim.target and claim.result and truth.holds(claim.target, claim.result, mesh)):
        return UNKNOWN  # only a run can tell whether DTensor makes up for a false claim
    return "passes" if claim.target == layout else "gathers"


def case_of(call: ViewCall, truth: ViewTruth, layout: Layout, mesh: Mesh) -> ViewCase:
    free = truth.output_without_a_move(layout, mesh)
    lines_up = bool(free) or any(layouts_needing_no_move(truth.input, truth.output, layout, mesh))
    return ViewCase(call, layout, mesh, truth.output.shape, truth.groups, free, lines_up)


def predict(call: ViewCall, mesh: Mesh) -> Iterator[tuple[ViewCase, str]]:
    """Each case of the call with the outcome that DTensor's claim implies.

    The call is also asked about with negative arguments, which is a case of its own only where
    the claim then differs.
    """
    truth = ViewTruth(call)
    sources = sources_of(len(call.shape), mesh)
    claims = _claims(call, sources, mesh)
    respelled = call.respelled()
    other_claims = claims if respelled == call else _claims(respelled, sources, mesh)
    for layout, claim, other in zip(sources, claims, other_claims, strict=True):
        case = case_of(call, truth, layout, mesh)
        yield case, _predicted_outcome(claim, layout, truth, mesh)
        if other != claim:
            yield case.respelled(), _predicted_outcome(other, layout, truth, mesh)


def _sample(call: ViewCall) -> Sample:
    return user.sample_from_call(
        call.op, (_index_tensor(call), *call.listed_args), {}, "cpu", None, False
    )[0]


def run_case(case: ViewCase, world: World) -> str:
    """The outcome of DTensor's real run on a tensor of indices."""
    sample, source = _sample(case.call), (case.source,)
    trial_data = GroundTruth(sample, case.mesh, 0, [OWN_VALUES]).trial_data(OWN_VALUES.name, source)
    if isinstance(trial_data, Refused):
        return UNKNOWN
    ended = RealRun(sample, world).run(source, trial_data)
    if ended.dispatch == "ok":
        return "gathers" if ended.moved else "passes"
    if ended.dispatch == "raises":
        return "refuses"
    return ended.dispatch if ended.dispatch in OUTCOMES else UNKNOWN


def explore_cases(cases: Sequence[ViewCase]) -> list[list[CaseData]]:
    """The rows that `explore` gives each of these cases, which share an op and a mesh."""
    requests = [
        SampleRequest(i, _sample(case.call), (case.source,)) for i, case in enumerate(cases)
    ]
    options = Options(mesh=cases[0].mesh, infer=False)
    name = str(cases[0].call.op)
    rows: list[list[CaseData]] = [[] for _ in cases]
    for row in explore_samples(name, requests, len(cases), options, WORK_PER_OPINFO_SAMPLE).cases:
        rows[row.sample_info.sample_id].append(row)
    return rows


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
        own = dict(predict(call, mesh))
        predicted.update(own)
        advance(len(own) * _SHARE_OF_CLAIMS)
    if not predicted:
        return []
    predicates = predicates_for(mesh)
    seen: dict[ViewCase, str] = {}
    with open_world(Topology(mesh)) as world:
        for group in _groups_of_alike_cases(predicted, predicates):
            seen.update(_run_some(group, predicted[group[0]], world, advance))

    # A run may have added a case in another spelling that the claims had added already.
    cases = sorted(
        {str(case): case for case in predicted | seen}.values(), key=lambda case: case.size
    )
    found = classify(
        predicates, cases, [_label(case, predicted.get(case), seen.get(case)) for case in cases]
    )
    examples = explore_cases([cases[example_class.members[0]] for example_class in found])
    classes = []
    for each, rows in zip(found, examples, strict=True):
        outcome, needless, _ = each.label
        members = [cases[i] for i in each.members]
        example = _example_row(rows, members[0].free_output if needless else None)
        ran = sum(case in seen for case in members)
        classes.append(ViewClass(in_words(each, members), outcome, needless, members, ran, example))
    return classes


def _groups_of_alike_cases(
    predicted: dict[ViewCase, str], predicates: Sequence[Predicate]
) -> list[list[ViewCase]]:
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
    seen = {smallest: run_case(smallest, world)}
    negative = run_case(largest.respelled(), world)
    if seen[smallest] == negative == predicted != UNKNOWN:
        advance(len(group) * (1 - _SHARE_OF_CLAIMS))
        return {**seen, largest: negative}
    for case in group:
        seen[case] = seen.get(case) or run_case(case, world)
        advance(1 - _SHARE_OF_CLAIMS)
    if negative != seen[largest]:
        for case in group:
            respelled = case.respelled()
            outcome = run_case(respelled, world)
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


def _example_row(rows: Sequence[CaseData], layout: Layout | None) -> CaseData:
    """A fault's row; else the rule that would spare the move; else the one that DTensor picks."""
    return min(
        rows,
        key=lambda case: (
            case.row.verdict != "incorrect",
            case.row.output != (layout,),
            case.row.output != case.source_result.result,
            case.row.output != case.source_result.source,
        ),
    )


_MOST_ELEMENTS = 2**22


@public_function
def views(
    op: Any = None, *, max_dims: int = 3, max_size: int = 6, mesh: int | Sequence[Any] = 2
) -> pd.DataFrame:
    """List every small case of a view op, and sort them into classes that have one outcome each.

    A case is one call on a contiguous tensor, with one source made of R and S(d). A row says
    `when` its class applies, whether DTensor `passes`, `gathers`, `refuses`, is `wrong` or
    `diverges` there, and whether that is a `false_negative`. Its `case` is the smallest member.

    Args:
        op: squeeze, unsqueeze, view, reshape, flatten, unflatten, expand, permute, transpose or
            movedim, or a `_copy` or in-place form: by name, as a function or as an overload. A list
            means several, and None all.
        max_dims: of the input and of the result.
        max_size: of each input dim, and of the new dims of `expand`.
        mesh: a world size or a shape such as (2, 2), or a list of those.
    """
    ops = overloads_named(op)
    meshes = _meshes(mesh)
    bounds = Bounds(checked_count("max_dims", max_dims), checked_count("max_size", max_size))
    total = count_cases(ops, bounds, meshes)
    if not total:
        raise ExploreError(f"No call of {ops[0]} has at most {max_dims} dim(s): raise max_dims.")
    classes = []
    with sandbox(), Progress("views", total) as progress:
        for overload in ops:
            for shape in meshes:
                classes += find_classes(overload, bounds, shape, progress.advance)
    return _table_of(classes)


def _meshes(mesh: Any) -> list[Mesh]:
    meshes = [checked_mesh(each)[0] for each in (mesh if isinstance(mesh, list) else [mesh])]
    if not meshes or len(set(meshes)) < len(meshes):
        raise ExploreError(
            f"A list names different meshes, as in mesh=[2, 3], unlike mesh={mesh!r}. For one mesh "
            "of several dims give a tuple, as in mesh=(2, 2)."
        )
    return meshes


def _table_of(classes: Sequence[ViewClass]) -> pd.DataFrame:
    """For each op and mesh the gravest outcome comes first, and then the largest class."""
    rows = []
    for view_class in classes:
        smallest, example = view_class.members[0], view_class.example
        rows.append(
            {
                "op": str(smallest.call.op),
                "mesh": show_mesh(smallest.mesh),
                "when": view_class.when,
                "outcome": view_class.outcome,
                "false_negative": view_class.false_negative,
                "cases": len(view_class.members),
                "case": Case(example.sample_info, example.source_result, example.row),
                "ran": view_class.ran,
                "example": str(smallest),
                "members": "\n".join(map(str, view_class.members)),
            }
        )
    tables = list(dict.fromkeys((row["op"], row["mesh"]) for row in rows))
    rows.sort(
        key=lambda row: (
            tables.index((row["op"], row["mesh"])),
            OUTCOMES.index(row["outcome"]),
            not row["false_negative"],
        )
    )
    return Table(rows)


def lookup(frame: pd.DataFrame, shape: object, args: Args, source: object) -> pd.DataFrame:
    """For each op and mesh of a table of classes that takes this call, the class that holds it."""
    if not view_classes.is_classes(frame):
        raise ExploreError("lookup needs a table of classes, as dx.views gives.")
    shape = shape.shape if isinstance(shape, torch.Tensor) else shape
    if not isinstance(shape, (list, tuple)) or not all(map(is_count, shape)):
        raise ExploreError(f"shape is a tuple of positive sizes, such as (6, 4), not {shape!r}.")
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ExploreError(
            f"lookup runs the call, on at most {_MOST_ELEMENTS:,} elements. Make a dim smaller."
        )
    given = tuple(tuple(arg) if isinstance(arg, (list, tuple)) else arg for arg in args)
    positions, refusals, remarks = [], [], []
    with sandbox():
        for _, rows in view_classes.checked_classes(frame).groupby(
            ["op", "mesh"], sort=False, observed=True
        ):
            call = ViewCall(schemas.find_operator(rows["op"].iloc[0]), tuple(shape), given)
            found = attempt(_class_of, call, source, rows)
            if isinstance(found, Refused):
                refusals.append(f"{call.op}: {found.why}")
            else:
                positions.append(found[0])
                remarks.append(_about_own_call(found[1]))
    if not positions:
        raise ExploreError(f"No class holds this call. {' '.join(refusals[:1])}".strip())
    table = frame.iloc[positions]
    table.attrs = {**frame.attrs, "caveat": " ".join(dict.fromkeys(remarks))}  # for the footer
    return table


def _about_own_call(case: ViewCase) -> str:
    """A class shows its smallest case, which may look nothing like the call that was looked up."""
    call = f"Your call is {list(case.call.shape)} → {list(case.output_shape)}"
    if case.free_output is None:
        return f"{call}, and no output placement fits it without moving data."
    return f"{call}, and its output can be {show_layout(case.free_output)} without moving data."


def _class_of(call: ViewCall, source: object, rows: pd.DataFrame) -> tuple[int, ViewCase]:
    """The index of its class, and its own case. One too large to be listed goes by words and a run."""
    mesh = tuple(map(int, rows["mesh"].iloc[0].split("x")))
    (asked,) = parse_pattern(source, len(mesh))
    layout = fit_layout(asked or (), len(call.shape), mesh, "the input")
    if layout not in sources_of(len(call.shape), mesh):
        raise ExploreError("Classes hold the sources of R and S(d) that shard some dim.")
    truth = ViewTruth(call)
    case = case_of(call.in_usual_spelling(truth.output.shape), truth, layout, mesh)
    as_given = dataclasses.replace(case, call=call, usual_spelling=case.call)
    for text in (str(as_given), str(case)):
        for index, members in rows["members"].items():
            if text in members.split("\n"):
                return int(index), case
    with open_world(Topology(mesh)) as world:
        outcome = run_case(as_given, world)
    needless = outcome in ("gathers", "refuses") and case.free_output is not None
    for row in rows.itertuples():
        if (row.outcome, row.false_negative) == (outcome, needless) and is_true_of(row.when, case):
            return int(row.Index), case
    raise ExploreError(
        f"Its outcome is {outcome!r}, which no class of this table has for such a call. "
        "Raise max_dims or max_size, or explore the call."
    )
