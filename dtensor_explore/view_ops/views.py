"""`views`: every small case of a view op, as a table of classes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from ..engine.options import checked_mesh
from ..errors import ExploreError, Refused, attempt, front
from ..placements.notation import (
    Mesh,
    Topology,
    checked_count,
    fit_layout,
    is_count,
    parse_pattern,
    show_mesh,
)
from ..progress import Progress
from ..ranks.world import open_world
from ..table import view_classes
from ..table.case import Case
from ..table.display import Table
from ..table.view_classes import OUTCOMES
from ..torchapi import schemas
from ..torchapi.sandbox import sandbox
from . import outcomes
from .calls import Bounds, ViewCall, count_cases, overloads_named, sources_of
from .classes import ViewClass, find_classes
from .truth import ViewTruth
from .vocabulary import is_true_of

_MOST_ELEMENTS = 2**22


@front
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
    ops, meshes = overloads_named(op), _meshes(mesh)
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
    for each in classes:
        smallest, example = each.members[0], each.example
        rows.append(
            {
                "op": str(smallest.call.op),
                "mesh": show_mesh(smallest.mesh),
                "when": each.when,
                "outcome": each.outcome,
                "false_negative": each.false_negative,
                "cases": len(each.members),
                "case": Case(example.sample_info, example.source_result, example.row),
                "ran": each.ran,
                "example": str(smallest),
                "members": "\n".join(map(str, each.members)),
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


def lookup(frame: pd.DataFrame, shape: Any, args: Sequence[Any], source: Any) -> pd.DataFrame:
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
    positions, refusals = [], []
    with sandbox():
        for _, rows in view_classes.checked(frame).groupby(
            ["op", "mesh"], sort=False, observed=True
        ):
            call = ViewCall(schemas.find_operator(rows["op"].iloc[0]), tuple(shape), given)
            found = attempt(_class_of, call, source, rows)
            if isinstance(found, Refused):
                refusals.append(f"{call.op}: {found.why}")
            else:
                positions.append(found)
    if not positions:
        raise ExploreError(f"No class holds this call. {' '.join(refusals[:1])}".strip())
    return frame.iloc[positions]


def _class_of(call: ViewCall, source: Any, rows: pd.DataFrame) -> int:
    """The index of its class. A call that is too large to be listed goes by words and by a run."""
    mesh = tuple(map(int, rows["mesh"].iloc[0].split("x")))
    (asked,) = parse_pattern(source, len(mesh))
    layout = fit_layout(asked or (), len(call.shape), mesh, "the input")
    if layout not in sources_of(len(call.shape), mesh):
        raise ExploreError("Classes hold the sources of R and S(d) that shard some dim.")
    truth = ViewTruth(call)
    case = outcomes.case_of(call.in_usual_spelling(truth.output.shape), truth, layout, mesh)
    as_given = dataclasses.replace(case, call=call, usual_spelling=case.call)
    for text in (str(as_given), str(case)):
        for index, members in rows["members"].items():
            if text in members.split("\n"):
                return int(index)
    with open_world(Topology(mesh)) as world:
        outcome = outcomes.run(as_given, world)
    needless = outcome in ("gathers", "refuses") and case.free_output is not None
    for row in rows.itertuples():
        if (row.outcome, row.false_negative) == (outcome, needless) and is_true_of(row.when, case):
            return int(row.Index)
    raise ExploreError(
        f"Its outcome is {outcome!r}, which no class of this table has for such a call. "
        "Raise max_dims or max_size, or explore the call."
    )
