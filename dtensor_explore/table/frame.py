"""Building the DataFrame from cases, and getting the cases back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..engine.records import CaseData
from ..errors import ExploreError
from .case import Case
from .columns import COLUMNS
from .display import Table


def _object_array(items: Sequence[Any]) -> np.ndarray[Any, Any]:
    return np.fromiter(items, dtype=object, count=len(items))


def build(rows: Sequence[CaseData]) -> pd.DataFrame:
    """`explore`'s table. What the rows of one source share is read once for them all."""
    cases = [Case(each.sample_info, each.source_result, each.row) for each in rows]
    source_of_row, firsts = [], cases[:1]
    for case in cases:
        if case.source_result is not firsts[-1].source_result:
            firsts.append(case)
        source_of_row.append(len(firsts) - 1)
    positions = np.array(source_of_row, dtype=int)
    columns = {}
    for name, column in COLUMNS.items():
        values = _object_array(list(map(column.value, cases if column.by_row else firsts)))
        if column.dtype != "object":
            values = pd.Series(values.tolist(), dtype=column.dtype).array
        columns[name] = values if column.by_row else values[positions]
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
    rows = build(cases_of(frame))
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
