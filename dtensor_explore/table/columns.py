"""The columns of `explore`'s table. Tables, filters and files follow this list."""

from collections.abc import Callable
from typing import NamedTuple

from ..engine.records import CaseData
from ..placements.notation import show, show_layout, show_mesh


class Column(NamedTuple):
    """How one column is read off a case."""

    value: Callable[[CaseData], object]
    dtype: str = "object"  # text gets pandas' own string dtype
    by_row: bool = False  # it must be True if the value differs between the rows of one source
    searched: bool = False  # by `filter(text=)` and the widget's search box
    switch: str = ""  # the widget's switch that shows it


def _gradients(case: CaseData) -> str:
    """As `source` is written, with "-" for an input that gets none."""
    layouts = case.source_result.run.gradients[: case.sample_info.sample.placed_count]
    return ", ".join("-" if layout is None else show_layout(layout) for layout in layouts)


COLUMNS = {
    "op": Column(lambda case: case.sample_info.sample.name, searched=True),
    "sample_id": Column(lambda case: case.sample_info.sample_id, "int64"),
    "shapes": Column(lambda case: case.sample_info.sample.shapes, searched=True),
    "args": Column(lambda case: case.sample_info.sample.args, searched=True),
    "source": Column(lambda case: show(case.source)),
    "output": Column(lambda case: show(case.row.output), by_row=True),
    "rule": Column(lambda case: case.rule if case.row.output else "", by_row=True, searched=True),
    "valid": Column(lambda case: case.row.valid, "boolean", by_row=True),
    "refuted_by": Column(lambda case: case.row.refuted_by, by_row=True, searched=True),
    "claimed": Column(lambda case: case.row.claimed, "boolean", by_row=True),
    "path": Column(lambda case: case.source_result.claim.path),
    "target": Column(lambda case: show(case.target), searched=True),
    "result": Column(lambda case: show(case.source_result.result)),
    "dispatch": Column(lambda case: case.source_result.dispatch, searched=True),
    "strides": Column(lambda case: case.source_result.run.strides),
    "verdict": Column(lambda case: case.row.verdict, by_row=True, searched=True),
    "reason": Column(lambda case: case.row.reason, by_row=True, searched=True, switch="reason"),
    "case": Column(lambda case: case, by_row=True),
    "mesh": Column(lambda case: show_mesh(case.sample_info.mesh), switch="mesh"),
    "site": Column(lambda case: case.source_result.site, searched=True, switch="site"),
    "collectives": Column(
        lambda case: ", ".join(case.source_result.run.collectives), searched=True, switch="costs"
    ),
    "comm_bytes": Column(lambda case: case.source_result.run.comm_bytes, "Int64", switch="costs"),
    "gradients": Column(_gradients, switch="gradients"),
    "inferred": Column(lambda case: case.source_result.run.inferred, "bool"),
    "made_by": Column(lambda case: case.sample_info.made_by, searched=True),
    "proved": Column(lambda case: case.row.proved, "bool", by_row=True),
}
