"""How our tables print: the few columns that answer the first question, and where the rest is."""

import html
import math
import re
import shutil
import textwrap
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..engine.records import VERDICTS, CaseData
from ..placements.notation import show
from ..text import shorten
from .columns import COLUMNS

_SHOWN_ROWS = 15  # of a table that is longer than pandas' display.max_rows
_NOTABLE = ("incorrect", "missing", "correct")
_LONGEST_NOTE = 240
_SHARDED_DIM = re.compile(r"S\((\d+)")


class Line(NamedTuple):
    """What is shown of one row."""

    heading: str  # the call; rows that share it are listed under it
    cells: dict[str, str]  # by column; none of them wraps
    note: str = ""  # a sentence under the cells


def _call(case: CaseData) -> str:
    sample = case.sample_info.sample
    return shorten(" ".join(f"{sample.name}({sample.arguments_text})".split()), _LONGEST_NOTE)


def _outcome(case: CaseData) -> dict[str, str]:
    return {
        "rule": case.rule if case.row.output else show(case.source),
        "verdict": case.row.verdict,
        "target": show(case.target),
        "dispatch": case.source_result.dispatch,
    }


def _row_line(row: pd.Series) -> Line:
    cells = {name: str(row[name]) for name in ("rule", "verdict", "target", "dispatch")}
    cells["rule"] = cells["rule"] or str(row["source"])
    note = row["reason"] if row["verdict"] in ("incorrect", "untested") else ""
    return Line(_call(row["case"]), cells, note)


def _rule_line(row: pd.Series) -> Line:
    cells = {**_outcome(row["case"]), "holds": f"{row['holds']}/{row['samples']}"}
    notes = [f"{name}: {row[name]}" for name in ("condition", "saves") if row.get(name)]
    return Line(_call(row["case"]), cells, "; ".join(notes))


def _fault_line(row: pd.Series) -> Line:
    site = f" at {row['site']}" if row["site"] else ""
    note = (
        f"{row['kind']}{site}, in {row['rows']:,} row(s) of {row['ops']:,} op(s): {row['reason']}"
    )
    return Line(_call(row["case"]), _outcome(row["case"]), note)


def _step_line(row: pd.Series) -> Line:
    cells = {name: row[name] for name in ("source", "target", "result", "collectives", "status")}
    heading = f"backward: {row['op']}" if row["phase"] == "backward" else row["op"]
    mark = "The first to go wrong: " if row["first_wrong"] else ""
    return Line(heading, cells, mark + row["reason"])


def _before_and_after(row: pd.Series, name: str) -> str:
    before, after = row[f"{name}_before"], row[f"{name}_after"]
    return str(after) if before == after else f"{before or 'none'} → {after or 'none'}"


def _change_line(row: pd.Series) -> Line:
    cells = {"rule": row["rule"] or row["source"]}
    cells |= {name: _before_and_after(row, name) for name in ("verdict", "target", "dispatch")}
    return Line(f"{row['change']}: {_call(row['case'])}", cells)


def _class_line(row: pd.Series) -> Line:
    cells = {
        "outcome": row["outcome"],
        "false_negative": "yes" if row["false_negative"] else "",
        "cases": f"{row['cases']:,}",
        "ran": "all" if row["ran"] == row["cases"] else f"{row['ran']:,}",
        "example": row["example"],
        "shapes": shapes_of_view(row["case"]) if "case" in row else "",
    }
    return Line(f"{row['op']} on a mesh of {row['mesh']}", cells, f"when {row['when']}")


def shapes_of_view(case: CaseData) -> str:
    """The input's shape and the output's, as in `[6, 4] → [2, 12]`."""
    sample = case.sample_info.sample
    return f"{list(sample.tensors[0].shape)} → {list(sample.traits.outputs[0].shape)}"


def _class_change_line(row: pd.Series) -> Line:
    cells = {"change": row["change"], "outcome": _before_and_after(row, "outcome")}
    cells |= {"cases": f"{row['cases']:,}", "example": row["example"]}
    return Line(f"{row['op']} on a mesh of {row['mesh']}", cells, f"when {row['when']}")


class TableKind(NamedTuple):
    """One kind of table, which is known by its columns."""

    noun: str
    counted: str  # the column whose values the footer counts
    line: Callable[[Any], Line]
    needed: str  # without one of these columns, the user has picked their own
    others: str  # the rest of our columns; any beyond them is the user's, and is shown


_KINDS = [
    TableKind(
        "rows",
        "verdict",
        _row_line,
        "op shapes args source output rule valid claimed target dispatch verdict reason case",
        " ".join(COLUMNS),
    ),
    TableKind(
        "rules",
        "verdict",
        _rule_line,
        "op rule source output verdict holds samples case",
        "claimed_in proved_in condition saves",
    ),
    TableKind("faults", "kind", _fault_line, "op kind site rule ops rows case reason", "op_names"),
    TableKind(
        "changes",
        "change",
        _change_line,
        "change op source rule case verdict_before verdict_after target_before target_after "
        "dispatch_before dispatch_after",
        "sample_id shapes args mesh output result_before result_after reason",
    ),
    TableKind(
        "steps",
        "status",
        _step_line,
        "op source target result local_call collectives status first_wrong reason phase",
        "comm_bytes",
    ),
    TableKind(
        "classes",
        "outcome",
        _class_line,
        "op mesh when outcome false_negative cases ran example",
        "case members",
    ),
    TableKind(
        "changes",
        "change",
        _class_change_line,
        "change op mesh when outcome_before outcome_after cases example",
        "members",
    ),
]


def _kind_of(frame: pd.DataFrame) -> TableKind | None:
    """None where pandas should print the table, as it is no longer in one of our forms."""
    if not frame.columns.is_unique:
        return None
    if not all(issubclass(kind, CaseData) for kind in set(map(type, frame.get("case", ())))):
        return None
    for kind in _KINDS:
        if set(kind.needed.split()) <= set(frame.columns) and frame[kind.counted].notna().all():
            return kind
    return None


def _notable_positions(frame: pd.DataFrame) -> list[int]:
    """Some rows of each verdict that matters, from the samples with the most dims to shard."""
    severity = pd.Index(VERDICTS).get_indexer(frame["verdict"])
    codes, sample_infos = pd.factorize(
        np.fromiter((c.sample_info for c in frame["case"]), object, len(frame))
    )
    richness = np.array([sample_info.sample.shardable_dims for sample_info in sample_infos])[codes]
    ranked = pd.DataFrame({"severity": severity, "poverty": -richness, "rule": frame["rule"].array})
    ranked = ranked.sort_values(["severity", "poverty"], kind="stable")
    is_repeat = ranked.duplicated(["severity", "rule"])
    turn = ranked[~is_repeat].groupby("severity").cumcount()
    ranked = ranked.assign(dull=ranked["severity"] >= len(_NOTABLE), repeat=is_repeat, turn=turn)
    is_invalid = ranked["severity"] == VERDICTS.index("invalid")
    ranked = ranked if is_invalid.all() else ranked[~is_invalid]
    chosen = ranked.sort_values(["repeat", "dull", "turn"], kind="stable").index[:_SHOWN_ROWS]
    return sorted(chosen)


def _shown(frame: pd.DataFrame, kind: TableKind) -> tuple[list[Line], str]:
    """The lines to show, with each row's index as its first cell, and the footer."""
    most = pd.get_option("display.max_rows") or len(frame)
    positions, which = list(range(len(frame))), ""
    if len(frame) > most:
        positions = positions[: min(most, _SHOWN_ROWS)]
        which = f" The first {len(positions)} are shown."
        if kind.noun == "rows" and _is_in_our_order(frame):
            positions = _notable_positions(frame)
            which = f" {len(positions)} are shown, faults and missing rules first."
    elif kind.noun == "rows" and len(frame) > _SHOWN_ROWS and pd.get_option("display.max_rows"):
        telling = np.flatnonzero(frame["verdict"] != "invalid").tolist()
        if 0 < len(telling) < len(frame) and _is_in_our_order(frame):
            positions, which = telling, " The invalid ones are not shown."
    ours = {*kind.needed.split(), *kind.others.split()}
    lines = []
    for position in positions:
        row = frame.iloc[position]
        line = kind.line(row)
        added = {str(name): shorten(str(row[name]), 40) for name in frame if name not in ours}
        cells = {"": frame.index[position], **line.cells, **added}
        cells = {name: str(value) for name, value in cells.items()}
        lines.append(Line(line.heading, cells, shorten(str(line.note), _LONGEST_NOTE * 2)))
    if kind.noun == "rules":
        lines = _with_dims_merged(lines)
    return lines, _counts(frame, kind) + which + _where_the_rest_is(frame)


def _with_dims_merged(lines: list[Line]) -> list[Line]:
    """Rules that differ only in which dim they shard become one line, with S(d)."""
    groups: dict[Hashable, list[tuple[str, Line]]] = {}
    for line in lines:
        dims = set(_SHARDED_DIM.findall(line.cells["rule"]))
        if len(dims) != 1:
            groups[len(groups)] = [("", line)]
            continue
        dim = dims.pop()
        texts = [text.replace(f"S({dim})", "S(d)") for name, text in line.cells.items() if name]
        groups.setdefault((line.heading, line.note, *texts), []).append((dim, line))
    merged = []
    for (dim, line), *others in groups.values():
        if others:
            cells = {name: text.replace(f"S({dim})", "S(d)") for name, text in line.cells.items()}
            dims_text = ", ".join([dim, *(other for other, _ in others)])
            line = Line(line.heading, cells, f"for d = {dims_text}; {line.note}".removesuffix("; "))
        merged.append(line)
    return merged


def _is_in_our_order(frame: pd.DataFrame) -> bool:
    """False once the user has sorted the rows, and so has chosen which come first."""
    steps = np.diff(frame.index) if frame.index.dtype.kind == "i" else np.zeros(1)
    restarts = frame.index[1:] == 0  # where tables were stacked
    sources = frame["source"].to_numpy()
    blocks = 1 + (sources[1:] != sources[:-1]).sum()
    source_results = len({id(case.source_result) for case in frame["case"]})
    return bool(((steps > 0) | restarts).all() and blocks <= source_results)


def _counts(frame: pd.DataFrame, kind: TableKind) -> str:
    counts = frame[kind.counted].value_counts(sort=False)
    if kind.counted == "verdict":
        counts = counts.reindex(VERDICTS).dropna().astype(int)
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    caveat = frame.attrs.get("caveat", "")
    if frame.empty:
        return str(caveat or f"This selection holds no {kind.noun}.")
    return f"{kind.noun.capitalize()}: {len(frame):,} ({listed}). {caveat}".strip()


def _where_the_rest_is(frame: pd.DataFrame) -> str:
    if frame.empty:
        return ""
    more = "; .dx.browse() and a row's .case.explain() say more" if "case" in frame else ""
    return f" All {len(frame.columns)} columns are in pd.DataFrame(table){more}."


def _as_text(lines: list[Line], footer: str, width: int) -> str:
    """A row that is too wide goes on in a second line, between two cells."""
    if not lines:
        return textwrap.fill(footer, width)
    sizes = {
        name: max(len(name), *(len(line.cells[name]) for line in lines)) for name in lines[0].cells
    }
    indent = " " * (sizes[""] + 2)

    def laid_out(cells: dict[str, str]) -> str:
        rows = [""]
        for name, size in sizes.items():
            if len(rows[-1]) + size > width and len(rows[-1]) > len(indent):
                rows.append(indent + "  ")
            rows[-1] += cells[name].ljust(size + 2)
        return "\n".join(row.rstrip() for row in rows)

    text, heading = [laid_out({name: name for name in sizes})], None
    for line in lines:
        if line.heading != heading:
            heading = line.heading
            text += textwrap.wrap(heading, width, subsequent_indent="    ")
        text.append(laid_out(line.cells))
        text += textwrap.wrap(
            line.note, width, initial_indent=indent + "  ", subsequent_indent=indent + "  "
        )
    return "\n".join([*text, "", textwrap.fill(footer, width)])


def as_html(lines: list[Line], footer: str) -> str:
    """Every table that we show without a kernel is drawn here."""

    def cell(tag: str, text: str, style: str = "white-space: nowrap", span: int = 1) -> str:
        return (
            f'<{tag} colspan="{span}" style="text-align: left; {style}">{html.escape(text)}</{tag}>'
        )

    has_notes = any(line.note for line in lines)
    names = [*lines[0].cells, *[""] * has_notes] if lines else []
    rows, heading = [], ""
    for line in lines:
        if line.heading != heading:
            heading = line.heading
            rows.append(cell("th", heading, "font-family: monospace", len(names)))
        cells = [cell("td", text) for text in line.cells.values()]
        rows.append("".join(cells) + cell("td", line.note, "min-width: 20em") * has_notes)
    head = "".join(cell("th", name) for name in names)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    table = f'<table class="dataframe"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="tex2jax_ignore">{table if lines else ""}<p>{html.escape(footer)}</p></div>'


def plain_html(frame: pd.DataFrame, most: int = 30) -> str:
    """The first rows of any table, with all its columns."""

    def text(value: object) -> str:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.1e}"
        return "" if value is pd.NA else str(value)

    rows = frame.head(most).astype(object).to_dict("records")
    lines = [Line("", {name: text(value) for name, value in row.items()}) for row in rows]
    return as_html(lines, f"The first {most} are shown." if len(frame) > most else "")


class Table(pd.DataFrame):
    """A DataFrame that differs only in how it prints. `pd.DataFrame(table)` prints as pandas does."""

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def _constructor_from_mgr(self, mgr: object, axes: object) -> "Table":
        """Without it, pandas 2.2.0 gives a DeprecationWarning for each table that it derives."""
        table: Table = Table._from_mgr(mgr, axes=axes)
        return table

    def __repr__(self) -> str:
        kind = _kind_of(self)
        if kind is None:
            return str(super().__repr__())
        return _as_text(*_shown(self, kind), width=shutil.get_terminal_size().columns)

    def _repr_html_(self) -> str | None:
        kind = _kind_of(self)
        if kind is None or not pd.get_option("display.notebook_repr_html"):
            plain: str | None = super()._repr_html_()
            return plain
        return as_html(*_shown(self, kind))
