"""`df.dx.rules()`: a table's rows grouped by op and rule."""

import numpy as np
import pandas as pd

from ..engine.records import VERDICTS
from .display import Table
from .frame import cases_of, require
from .query import sample_numbers

COUNTS = ("holds", "claimed_in", "samples", "proved_in")


def by_rule(frame: pd.DataFrame) -> pd.DataFrame:
    """For each row, what the whole table says of its op and rule, with a fresh index.

    `rule` numbers the rules, `gravity` is the position in VERDICTS of the row's own verdict and
    `gravest` that of the rule's gravest. The columns of COUNTS count samples.
    """
    require(frame, "op", "rule", "valid", "claimed", "verdict")
    ops, (rules, distinct) = pd.factorize(frame["op"])[0], pd.factorize(frame["rule"])
    rows = pd.DataFrame(
        {
            "rule": pd.factorize(ops * (len(distinct) + 1) + rules)[0],
            "sample": sample_numbers(cases_of(frame)),
            "gravity": pd.Index(VERDICTS).get_indexer(frame["verdict"].astype(object)),
            "valid": frame["valid"].fillna(False).to_numpy(bool),
            "proved": [case.row.proved for case in cases_of(frame)],
            "claimed": frame["claimed"].fillna(False).to_numpy(bool),
        }
    )
    once_for_each_sample = rows.sort_values("gravity").drop_duplicates(["rule", "sample"])
    totals = once_for_each_sample.groupby("rule").agg(
        gravest=("gravity", "min"),
        holds=("valid", "sum"),
        claimed_in=("claimed", "sum"),
        samples=("sample", "size"),
        proved_in=("proved", "sum"),
    )
    return rows[["rule", "gravity"]].join(totals, on="rule")


def gravest_rows(grouped: pd.DataFrame) -> pd.DataFrame:
    """Of these rows of `by_rule`, the gravest of each rule. The gravest rules come first."""
    ordered = grouped.sort_values(["gravest", "rule", "gravity"], kind="stable")
    return ordered.drop_duplicates("rule")


def rules(frame: pd.DataFrame) -> pd.DataFrame:
    require(frame, "source", "output")
    chosen = gravest_rows(by_rule(frame))
    rows = frame.iloc[chosen.index].reset_index(drop=True)
    counts = {name: chosen[name].to_numpy(np.int64) for name in COUNTS}
    described = rows[["op", "rule", "source", "output", "verdict"]]
    return Table(described.assign(**counts, case=rows["case"]))
