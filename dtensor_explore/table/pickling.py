"""Pickling cases as the JSON that files hold, since the user's lambdas cannot be pickled.

A pickle names nothing of this package but `restore`, so all else is free to move.
"""

import copyreg
from typing import Any

import pandas as pd

from ..engine.records import Row, SampleInfo, SourceResult
from ..errors import ExploreError
from .case import Case
from .display import Table
from .encoding import FORMAT, decode, encode


def restore(format_version: int, kind: str, *parts: Any) -> Any:
    """Stored pickles call this function by its name and module: keep both."""
    if format_version > FORMAT:
        raise ExploreError(
            f"This pickle has format version {format_version}, newer than the {FORMAT} that this "
            "dtensor_explore reads. Upgrade dtensor_explore."
        )
    if kind == "case":
        return Case(*parts)
    if kind == "table":
        return Table(*parts).__finalize__(*parts)
    return decode(*parts)


def _reduce_table(table: Table) -> Any:
    return restore, (FORMAT, "table", pd.DataFrame(table).__finalize__(table))


def _reduce_case(case: Case) -> Any:
    return restore, (FORMAT, "case", case.sample_info, case.source_result, case.row)


def _reduce_record(record: Any) -> Any:
    return restore, (FORMAT, "record", encode(record))


copyreg.pickle(Table, _reduce_table)
copyreg.pickle(Case, _reduce_case)
for _record_class in (SampleInfo, SourceResult, Row):
    copyreg.pickle(_record_class, _reduce_record)
