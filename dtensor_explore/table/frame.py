"""Building the DataFrame from cases, and getting the cases back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..engine.records import Block
from ..errors import ExploreError
from ..placements.notation import Layouts, show, show_layout, show_mesh
from .case import Case
from .columns import COLUMNS
from .display import Table


def _object_array(items: Sequence[Any]) -> np.ndarray[Any, Any]:
    return np.fromiter(items, dtype=object, count=len(items))


def _gradients(block: Block) -> str:
    """As `source` is written, with "-" for an input that gets none."""
    layouts = block.source_result.run.gradients[: block.sample_info.sample.placed]
    return ", ".join("-" if layout is None else show_layout(layout) for layout in layouts)


def _placed(block: Block, layouts: Layouts | None) -> str:
    """Without a module's own state, which is replicated and not in the table."""
    return show((layouts or ())[: block.sample_info.sample.placed])


def _flags(values: list[bool | None]) -> Any:
    is_missing = np.array([value is None for value in values], dtype=bool)
    return pd.arrays.BooleanArray(np.array(values, dtype=bool), is_missing)


def build(blocks: Sequence[Block]) -> pd.DataFrame:
    """`explore`'s table. docs/architecture.md says what else a new column takes."""
    rows = [row for block in blocks for row in block.rows]
    block_of_row = np.repeat(np.arange(len(blocks)), [len(block.rows) for block in blocks])

    def by_source(value: Callable[[Block], Any], dtype: Any = object) -> Any:
        """Object arrays of text get pandas' own string dtype."""
        return np.fromiter(map(value, blocks), dtype, len(blocks))[block_of_row]

    sources = by_source(lambda b: _placed(b, b.source_result.source))
    outputs = [show(row.output) for row in rows]
    rules = [f"{a} -> {b}" if b else "" for a, b in zip(sources, outputs, strict=True)]
    sizes = by_source(lambda b: b.source_result.run.comm_bytes or 0, np.int64)
    no_size = by_source(lambda b: b.source_result.run.comm_bytes is None, bool)
    columns = {
        "op": by_source(lambda b: b.sample_info.sample.name),
        "sample_id": by_source(lambda b: b.sample_info.sample_id, np.int64),
        "shapes": by_source(lambda b: b.sample_info.sample.shapes),
        "args": by_source(lambda b: b.sample_info.sample.args),
        "source": sources,
        "output": _object_array(outputs),
        "rule": _object_array(rules),
        "valid": _flags([row.valid for row in rows]),
        "refuted_by": _object_array([row.refuted_by for row in rows]),
        "claimed": _flags([row.claimed for row in rows]),
        "path": by_source(lambda b: b.source_result.claim.path),
        "target": by_source(lambda b: _placed(b, b.source_result.target)),
        "result": by_source(lambda b: show(b.source_result.result)),
        "dispatch": by_source(lambda b: b.source_result.dispatch),
        "strides": by_source(lambda b: b.source_result.run.strides),
        "verdict": _object_array([row.verdict for row in rows]),
        "reason": _object_array([row.reason for row in rows]),
        "case": _object_array(
            [Case(b.sample_info, b.source_result, row) for b in blocks for row in b.rows]
        ),
        "mesh": by_source(lambda b: show_mesh(b.sample_info.mesh)),
        "site": by_source(lambda b: b.source_result.site),
        "collectives": by_source(lambda b: ", ".join(b.source_result.run.collectives)),
        "comm_bytes": pd.arrays.IntegerArray(sizes, no_size),
        "gradients": by_source(_gradients),
        "inferred": by_source(lambda b: b.source_result.run.inferred, bool),
        "made_by": by_source(lambda b: b.sample_info.made_by),
    }
    return Table(columns, copy=False)


def has_cases(frame: pd.DataFrame) -> bool:
    """False for a table that went through CSV, which turns its cases into text."""
    is_there = (frame.columns == "case").sum() == 1
    return bool(is_there and (frame.empty or isinstance(frame["case"].iloc[0], Case)))


def with_all_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """The table with those of `explore`'s columns that it lacks, made from its cases.

    In a table of rules, faults or classes, they describe the row that each line shows.
    """
    if set(COLUMNS) <= set(frame.columns) or not has_cases(frame):
        return frame
    rows = build(
        [Block(case.sample_info, case.source_result, [case.row]) for case in cases_of(frame)]
    )
    return frame.assign(**{name: rows[name].array for name in COLUMNS if name not in frame})


def require(frame: Any, *columns: str) -> None:
    """Refuse a table that does not have each of these columns exactly once."""
    if not isinstance(frame, pd.DataFrame):
        raise ExploreError(f"Expected a table from dx.explore, not {type(frame).__name__}.")
    missing = [name for name in columns if name not in frame.columns]
    if missing:
        raise ExploreError(
            f"This needs the column(s) {', '.join(missing)} of a table from dx.explore, "
            "which this DataFrame lacks. A merge renames them; dx.diff compares two tables."
        )
    twice = [name for name in columns if (frame.columns == name).sum() > 1]
    if twice:
        raise ExploreError(
            f"The table has the column(s) {', '.join(twice)} more than once, as tables joined side "
            "by side do. Stack them with pd.concat([a, b]), or compare them with dx.diff(a, b)."
        )


def cases_of(frame: pd.DataFrame) -> list[Case]:
    require(frame, "case")
    cases: list[Case] = frame["case"].tolist()
    if any(isinstance(case, str) for case in cases):
        raise ExploreError(
            "The `case` column holds text, as in a table read back from CSV, which keeps no cases. "
            "filter() and plot() work on it; for the rest use df.dx.save and dx.load."
        )
    if set(map(type, cases)) - {Case}:
        raise ExploreError("The `case` column holds values that are not cases: drop those rows.")
    return cases


def by_origin(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The rows of each name that was asked for, such as an OpInfo op."""
    origins = _object_array([case.sample_info.origin for case in cases_of(frame)])
    return dict(iter(frame.groupby(origins, sort=False)))
