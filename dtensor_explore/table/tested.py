"""Whether rows say anything about DTensor at all. Without that, finding no fault means nothing."""

import pandas as pd

from .frame import cases_of, require, with_all_columns
from .query import where

_NEEDED = ["op", "source", "verdict", "dispatch", "reason", "case"]


def why_unchecked(frame: pd.DataFrame) -> str:
    """Why these rows are no evidence that DTensor is right or wrong, or "" if they are.

    Evidence is a run that was compared with the unsplit call, or a claimed rule that the trials
    decided where no run was asked for. A source that is all replicated does not speak for others.
    """
    if frame.empty:
        return "the table has no rows"
    rows = with_all_columns(frame)
    require(rows, *_NEEDED)
    is_split = where(rows["source"], lambda source: source.strip("R, "))
    if (rows["verdict"] == "incorrect").any():
        return ""
    if is_split.any():
        rows = rows[is_split]
    decided = rows["verdict"] != "untested"
    compared = rows["dispatch"].isin(["ok", "wrong", "diverges"])
    claim_holds = (rows["dispatch"] == "skipped") & (rows["verdict"] == "correct")
    if (decided & (compared | claim_holds)).any():
        return ""
    if (rows["dispatch"] == "raises").all():
        return f"every run raised: {cases_of(rows.head(1))[0].source_result.reason}"
    if not decided.all():
        reasons = rows.loc[~decided, "reason"].value_counts(dropna=False)
        return f"untested: {reasons.index[0]}"
    return "no run was compared, and DTensor claims none of these rules"


def unchecked_ops(frame: pd.DataFrame) -> dict[str, str]:
    """The ops of which the table says nothing, each with the reason."""
    rows = with_all_columns(frame)
    require(rows, *_NEEDED)
    rows = rows[_NEEDED].reset_index(drop=True)
    reasons = {
        str(op): why_unchecked(own) for op, own in rows.groupby("op", sort=False, observed=True)
    }
    return {op: reason for op, reason in reasons.items() if reason}


def caveat(frame: pd.DataFrame) -> str:
    """What must be said beside a list of faults, or "" if every op was checked."""
    if frame.empty:
        return "Nothing was checked: the table has no rows."
    unchecked = unchecked_ops(frame)
    if not unchecked:
        return ""
    op, reason = next(iter(unchecked.items()))
    if len(unchecked) == 1:
        return f"Nothing was checked of {op} ({reason})."
    return f"Nothing was checked of {len(unchecked):,} ops, such as {op} ({reason})."
