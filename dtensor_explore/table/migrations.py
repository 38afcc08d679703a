"""Everything that it takes to open the files and pickles of older formats."""

import sys
from typing import Any

import pandas as pd

from ..engine.records import Row as Row
from ..errors import ExploreError
from . import encoding

# Old pickles look for `Row` and `decode` in these modules, so this one answers to their names.
# They also name `table.case.Case`, `engine.records.Row` and `placements.notation.Placement`, which
# must stay there.
for _name in ("table.verdicts", "table.codec"):
    sys.modules[f"dtensor_explore.{_name}"] = sys.modules[__name__]

# By a record's tag, the fields of format 2 that have another name now, or None if they are gone.
_CHANGED_FIELDS: dict[str, dict[str, str | None]] = {
    "Traits": {"promotes_integers": None},
    "Run": {"witness": "split_inputs"},
}

# The old files number the records, and hold each one's JSON only on the first row that uses it.
_NUMBERED = ("case.study", "case.finding", "case.row")
CASE_COLUMNS = [*_NUMBERED, *(f"{name}.json" for name in _NUMBERED)]


def case_texts(table: Any, file_name: str) -> list[list[str]]:
    """For each of a case's three records, its JSON on every row of an old Arrow table."""
    columns = []
    for name in _NUMBERED:
        numbers = table[name].to_pylist()
        texts = table[f"{name}.json"].to_pylist()
        text_of = {number: text for number, text in zip(numbers, texts, strict=True) if text}
        if not text_of.keys() >= set(numbers):
            raise ExploreError(
                f"Rows were removed from {file_name}, and in its older format they held the cases "
                "of other rows. Open the original with dx.load and filter that, or save it again: "
                "the new file can be filtered by any tool."
            )
        columns.append([text_of[number] for number in numbers])
    return columns


def decode(text: str) -> Any:
    """A record of format 1 or 2, as today's."""
    return encoding.decode(text, _make_record)


def _make_record(tag: str, fields: dict[str, Any]) -> Any:
    if tag == "Finding" and "claim" not in fields:
        fields = _split_format_1_finding(fields)
    changed = _CHANGED_FIELDS.get(tag, {})
    current = {}
    for name, value in fields.items():
        new_name = changed.get(name, name)
        if new_name is not None:
            current[new_name] = value
    return encoding.make_record(tag, current)


def _split_format_1_finding(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held a source's claim and run in one record. This gives the fields of format 2."""
    by_rule = old["path"] not in ("handler", "composite")
    refused = by_rule and old["result"] is None and old["dispatch"] != "diverges"
    claim = {name: old[name] for name in ("path", "target", "result", "moved")}
    claim["outputs"] = () if old["result"] is None or old["moved"] else (old["result"],)
    claim["refusal"] = old["reason"] if refused else ""
    run = {name: old[name] for name in ("dispatch", "reason", "strides", "witness", "earlier")}
    run["fault"] = _format_1_fault(old["fault"], old["dispatch"], old["reason"])
    run["collectives"] = tuple(name.partition("(")[0] for name in old["collectives"])
    run["stride_mismatch"] = _format_1_stride_mismatch(old["stride_note"])
    run["differentiated"] = old["gradients"]
    return {
        "source": old["source"],
        "claim": _make_record("Claim", claim),
        "run": _make_record("Run", run),
    }


def _format_1_fault(words: str, dispatch: str, reason: str) -> Any:
    """Format 1 saved a fault as words, such as "gradient of input values" or "backward"."""
    if not words:
        return None
    group, _, kind = words.rpartition(" ")
    if group:
        where = {"output": "output", "in-place input": "written", "gradient of input": "gradient"}
        return _make_record("Fault", {"kind": kind, "where": where[group]})
    kind = "raises" if "every rank raises" in reason else dispatch
    phase = "backward" if words == "backward" else "forward"
    return _make_record("Fault", {"kind": kind, "where": phase})


def _format_1_stride_mismatch(note: str) -> Any:
    if not note:
        return None
    where = "result"
    if note.startswith("output of"):
        where = "step"
    elif note.startswith("input"):
        where = "input"
    return _make_record("StrideMismatch", {"where": where, "text": note})


def with_later_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """A table of format 1 lacks the columns after `case`, and gets them empty."""
    empty = {
        "mesh": "",
        "site": "",
        "collectives": "",
        "comm_bytes": pd.array([None] * len(frame), dtype="Int64"),
        "gradients": "",
        "inferred": False,
        "made_by": "",
    }
    return frame.assign(**{name: value for name, value in empty.items() if name not in frame})
