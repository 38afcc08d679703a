"""Building the DataFrame from cases, and getting the cases back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import ExploreError
from ..placements.notation import show
from .case import Case


def _object_array(items: Sequence[Any]) -> np.ndarray[Any, Any]:
    return np.fromiter(items, dtype=object, count=len(items))


def build(cases: Sequence[Case]) -> pd.DataFrame:
    studies = [case.study for case in cases]
    findings = [case.finding for case in cases]
    rows = [case.row for case in cases]

    text = _object_array  # pandas gives these its own string dtype
    sources, outputs = [show(case.source) for case in cases], [show(row.output) for row in rows]
    return pd.DataFrame(
        {
            "op": text([study.sample.name for study in studies]),
            "sample_id": np.array([study.sample_id for study in studies], dtype=np.int64),
            "shapes": text([study.sample.shapes for study in studies]),
            "args": text([study.sample.args for study in studies]),
            "source": text(sources),
            "output": text(outputs),
            "rule": text(
                [f"{a} -> {b}" if b else "" for a, b in zip(sources, outputs, strict=True)]
            ),
            "valid": pd.array([row.valid for row in rows], dtype="boolean"),
            "refuted_by": text([row.refuted_by for row in rows]),
            "claimed": pd.array([row.claimed for row in rows], dtype="boolean"),
            "path": text([f.path for f in findings]),
            "target": text([show(case.target) for case in cases]),
            "result": text([show(f.result) for f in findings]),
            "dispatch": text([f.dispatch for f in findings]),
            "strides": text([f.strides for f in findings]),
            "verdict": text([row.verdict for row in rows]),
            "reason": text([row.reason for row in rows]),
            "case": _object_array(cases),
        },
        copy=False,
    )


def require(frame: Any, *columns: str) -> None:
    if not isinstance(frame, pd.DataFrame):
        raise ExploreError(f"Expected a table from dx.explore, not {type(frame).__name__}.")
    if missing := [name for name in columns if name not in frame.columns]:
        raise ExploreError(
            f"This needs the column(s) {', '.join(missing)} of a table from dx.explore, "
            "which this DataFrame lacks."
        )


def cases_of(frame: pd.DataFrame) -> list[Case]:
    require(frame, "case")
    cases: list[Case] = frame["case"].tolist()
    if set(map(type, cases)) - {Case}:
        raise ExploreError("The `case` column holds values that are not cases: drop those rows.")
    return cases


def by_origin(frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The rows of each name that was asked for, such as an OpInfo op."""
    origins = _object_array([case.study.origin for case in cases_of(frame)])
    return dict(iter(frame.groupby(origins, sort=False)))
