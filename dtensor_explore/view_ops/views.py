"""`views`: every small case of a view op, as a table of classes."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ..engine.options import checked_mesh
from ..errors import ExploreError, front
from ..placements.notation import Mesh, checked_count, show_mesh
from ..progress import Progress
from ..table.case import Case
from ..table.display import Table
from ..table.view_classes import OUTCOMES
from ..torchapi.sandbox import sandbox
from .calls import Bounds, count_cases, overloads_named
from .classes import ViewClass, find_classes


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
