"""Questions about a table's rows: which meet some criteria, and whether any checked DTensor at all."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..calls.user import callable_name
from ..engine.records import DISPATCHES, VERDICTS
from ..errors import ExploreError, attempt
from ..placements.notation import (
    Layouts,
    Placement,
    as_text,
    parse_layouts,
    parse_mesh,
    parse_pattern,
    show_mesh,
    split_rule,
)
from ..placements.pieces import Array
from ..samples import catalog
from ..torchapi.sandbox import sandbox
from ..torchapi.schemas import is_operator, unwrap_custom_op
from .case import Case, cases_of, has_cases, require, with_all_columns
from .columns import COLUMNS
from .view_classes import OUTCOMES

Mask = np.ndarray[Any, np.dtype[np.bool_]]

PATHS = ("single_dim", "op_strategy", "prop_rule", "decomposition", "handler", "composite", "none")
_CHOICES = {
    "verdict": VERDICTS,
    "dispatch": DISPATCHES,
    "path": PATHS,
    "strides": ("ok", "mismatch", "skipped"),
    "outcome": OUTCOMES,
}
_SEARCHED = [name for name, column in COLUMNS.items() if column.searched]
_SEARCHED += ["when", "outcome", "example", "members"]  # of a table of views
_KINDS: dict[str, Callable[[list[Placement]], bool]] = {
    "replicate": lambda found: bool(found) and all(p.kind == "R" for p in found),
    "shard": lambda found: any(p.is_shard for p in found),
    "strided": lambda found: any(p.kind == "_S" for p in found),
    "partial": lambda found: any(p.is_partial for p in found),
}


def where(column: "pd.Series[Any]", test: Callable[[Any], object]) -> Mask:
    """Tests each distinct value once. An absent one counts as "", which a CSV file cannot keep."""
    codes, values = pd.factorize(column)
    absent = [bool(test("")) if (codes < 0).any() else False]
    return np.array([*(bool(test(value)) for value in values.tolist()), *absent], dtype=bool)[codes]


def _fits(wanted: object, exact: bool = False) -> Callable[[Layouts], bool]:
    """The test of a cell's layouts. Unless `exact`, one placement matches any tensor that has it."""
    word = as_text(wanted).strip().lower()
    word = {"replicated": "replicate", "sharded": "shard"}.get(word, word)
    if word in _KINDS:
        return lambda layouts: _KINDS[word]([p for layout in layouts for p in layout])
    if any(p.is_shard and p.dim < 0 for layout in parse_pattern(wanted) for p in layout or ()):
        raise ExploreError(
            f"A table counts dims from 0, and its tensors may differ in rank: give the dim of "
            f"{as_text(wanted)} as a number from 0 up."
        )

    def fits(layouts: Layouts) -> bool:
        pattern = parse_pattern(wanted, len(layouts[0]) if layouts else None)
        if len(pattern) == 1 and not exact:
            only = pattern[0]
            if only is not None and len(only) == 1:
                return any(only[0] in layout for layout in layouts)
            return any(only in (None, layout) for layout in layouts)
        pairs = zip(pattern, layouts, strict=False)
        return len(pattern) == len(layouts) and all(p in (None, layout) for p, layout in pairs)

    return fits


def _of_op(frame: pd.DataFrame, wanted: object) -> Mask:
    """The rows that bear the name, or else those of the calls that `explore` would make for it."""
    op = unwrap_custom_op(wanted)
    asked = op if isinstance(op, str) else callable_name(op)
    equal = where(frame["op"], lambda name: name == asked)
    if equal.any():
        return equal
    tidy = catalog.tidy_name(asked)
    last = tidy.removeprefix("nn.functional.")
    spellings = {tidy, last, last.replace(".", "_"), f"nn.functional.{last}"}
    found = where(frame["op"], lambda name: any(f".{each}." in f".{name}." for each in spellings))
    if has_cases(frame) and not is_operator(op) and not tidy.startswith("aten."):
        origins = frame["case"].map(lambda case: isinstance(case, Case) and case.sample_info.origin)
        known = {*spellings, last.replace(".", "_").removeprefix("special_")}

        def is_known(origin: Any) -> bool:
            name = catalog.tidy_name(origin or "")
            return name in known or name.replace(".", "_") in known

        found = found | where(origins, is_known)
    if found.any() or not len(frame):
        return found
    with sandbox():
        reached = attempt(catalog.aten_ops_of, op)
    return where(frame["op"], {str(ops[0]) for ops in reached or () if len(ops) == 1}.__contains__)


def _without_spacing(text: str) -> str:
    """A rule becomes one word, however it was spaced."""
    return re.sub(r"\s*(,|->)\s*", r"\1", text.lower().replace("→", "->"))


def _mentions(frame: pd.DataFrame, text: str) -> Mask:
    """Rows that have each word in some column."""
    words = _without_spacing(text).split()
    found = np.zeros((len(frame), len(words)), dtype=bool)
    for name in filter(frame.columns.__contains__, _SEARCHED):
        require(frame, name)
        codes, values = pd.factorize(frame[name])
        hits = [
            [word in cell for word in words]
            for cell in map(_without_spacing, map(str, [*values, ""]))
        ]
        found |= np.array(hits, dtype=bool)[codes]
    return np.asarray(found.all(axis=1))


def _of_rule(frame: pd.DataFrame, wanted: object) -> Mask:
    require(frame, "source", "output")
    left, right = (_fits(side, exact=True) for side in split_rule(str(wanted)))
    sources = where(frame["source"], lambda text: left(parse_layouts(text)))
    return sources & where(frame["output"], lambda text: right(parse_layouts(text)))


def _cell_test(column: str, wanted: object) -> Callable[[Any], object]:
    """What a value of this column must pass."""
    if column in ("source", "target", "output", "result", "gradients"):
        fits = _fits(wanted)
        # An input without a gradient is written "-".
        return lambda text: fits(parse_layouts(re.sub(r"-, |(, )?-$", "", text)))
    if column in ("site", "collectives", "reason", "when", "example", "members"):
        part = " ".join(_without_spacing(str(wanted)).split())
        return lambda text: part in _without_spacing(text)
    if column == "mesh":
        if isinstance(wanted, str):
            shape = re.sub("[,×]", "x", wanted.replace(" ", ""))
        else:
            shape = show_mesh(parse_mesh(wanted))
        return lambda text: str(text) == shape
    if column in _CHOICES and wanted not in _CHOICES[column]:
        choices = ", ".join(_CHOICES[column])
        raise ExploreError(f"{column} cannot be {wanted!r}; it is one of {choices}.")
    return lambda value: value == wanted


def _matches(frame: pd.DataFrame, key: str, wanted: object) -> Mask:
    if key == "text":
        return _mentions(frame, str(wanted))
    if key == "sample":
        return np.asarray(sample_numbers(cases_of(frame)) == wanted)
    if key == "redistributes":
        return np.array(
            [case.source_result.moved == _truth_of(key, wanted) for case in cases_of(frame)], bool
        )
    if key not in frame and key not in COLUMNS:
        known = ", ".join(map(str, [*frame.columns, "sample", "redistributes", "text"]))
        raise ExploreError(f"Cannot filter by {key!r}. The filters are {known}.")
    if key == "rule" and str(wanted) and not _is_na(wanted):
        return _of_rule(frame, wanted)
    require(frame, key)
    if _is_na(wanted):
        return frame[key].isna().to_numpy()
    if isinstance(wanted, str) and not wanted:
        return where(frame[key], lambda value: value == "")
    if key == "op":
        return _of_op(frame, wanted)
    if pd.api.types.is_bool_dtype(frame[key]):
        wanted = _truth_of(key, wanted)
    elif pd.api.types.is_integer_dtype(frame[key]) and isinstance(wanted, str):
        if not wanted.strip().isdecimal():
            raise ExploreError(f"{key} holds whole numbers, and cannot be {wanted!r}.")
        wanted = int(wanted)
    return where(frame[key], _cell_test(key, wanted))


def _truth_of(key: str, wanted: object) -> bool:
    """Tables show True as "yes", so that is what people type."""
    word = str(wanted).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise ExploreError(f"{key} is True or False, not {wanted!r}.")
    return word in ("true", "yes", "1")


def _is_na(value: object) -> bool:
    return bool(pd.api.types.is_scalar(value) and pd.isna(value))


def _alternatives(key: str, wanted: Any) -> list[Any]:
    """A list means any of its values, but some single values can be iterated too."""
    is_mesh_shape = key == "mesh" and isinstance(wanted, tuple)
    is_single = is_mesh_shape or isinstance(wanted, (Placement, dict)) or is_operator(wanted)
    return list(wanted) if pd.api.types.is_list_like(wanted) and not is_single else [wanted]


def mask(frame: pd.DataFrame, criteria: dict[str, Any]) -> Mask:
    """Rows that meet every criterion. A list means any of its values, and None means anything."""
    rows = _with_gaps_filled(with_all_columns(frame), criteria)
    keep = np.ones(len(rows), dtype=bool)
    for key, wanted in criteria.items():
        if wanted is not None:
            found = np.zeros(len(rows), dtype=bool)
            for each in _alternatives(key, wanted):
                found |= _matches(rows, key, each)
            keep &= found
    return keep


def _with_gaps_filled(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Where tables of different formats are stacked, a later column has gaps, which the cases fill."""
    later = list(COLUMNS)[list(COLUMNS).index("case") + 1 :]
    for name in names:
        if name not in later or list(frame.columns).count(name) != 1 or not has_cases(frame):
            continue
        gaps = frame[name].isna().to_numpy()
        cases = frame["case"].to_numpy()[gaps]
        if len(cases) and all(isinstance(case, Case) for case in cases):
            values = frame[name].to_numpy(object, copy=True)
            values[gaps] = [COLUMNS[name].value(case) for case in cases]
            frame = frame.assign(**{name: values})
    return frame


def sample_numbers(cases: Sequence[Case]) -> Array:
    """Tells samples apart across concatenated tables, where `sample_id` repeats."""
    codes, sample_infos = pd.factorize(
        np.fromiter((case.sample_info for case in cases), object, len(cases))
    )
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(s.key, len(numbers)) for s in sample_infos], dtype=int)[
        codes
    ]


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


def unchecked_ops_warning(frame: pd.DataFrame) -> str:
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
