"""The table of `df.dx.rules()`, with its missing rules described and the most useful first."""

import pandas as pd

from ..table.frame import cases_of
from ..table.rules import rules
from .conditions import conditions, saves, usefulness


def described_rules(frame: pd.DataFrame, recheck: bool | None) -> pd.DataFrame:
    table = rules(frame)
    cases = cases_of(table)
    places = [i for i, case in enumerate(cases) if case.row.verdict == "missing"]
    useful_first = sorted(places, key=lambda i: usefulness(cases[i]))
    order, condition, saved = list(range(len(cases))), [""] * len(cases), [""] * len(cases)
    found = conditions([cases[i] for i in useful_first], recheck)
    for place, i, words in zip(places, useful_first, found, strict=True):
        order[place], condition[place], saved[place] = i, words, saves(cases[i])
    text = table["rule"].dtype
    ordered = table.iloc[order].reset_index(drop=True)
    return ordered.assign(
        condition=pd.array(condition, dtype=text), saves=pd.array(saved, dtype=text)
    )
