"""`Case`, the object in each row that holds its tensors and explains it; and the way from cases to
their DataFrame and back.
"""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from ..calls.copies import snapshot
from ..engine.case_replay import replay_of
from ..engine.records import CaseData
from ..errors import ExploreError, public_function
from ..explain import candidates_table, steps_table
from ..placements.pieces import Array
from .columns import COLUMNS
from .display import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..text import Code, Text


Result = torch.Tensor | tuple[torch.Tensor, ...]  # a tuple for a call with several outputs


class Case(CaseData):
    """One row's data and methods.

    The tensors are those of the counterexample if the rule is false or the real run failed,
    and otherwise the sample's own. They are copies, made when asked for.
    """

    __slots__ = ()

    @property
    def inputs(self) -> list[torch.Tensor]:
        """The whole input tensors."""
        if not self.source_result.source or self.row.verdict == "untested":
            return list(
                map(
                    snapshot,
                    self.sample_info.sample.tensors[: self.sample_info.sample.placed_count],
                )
            )
        with replay_of(self) as replay:
            return list(map(snapshot, replay.split_inputs.tensors[: len(self.source)]))

    @property
    def expected(self) -> Result:
        """What the unsplit call gives: a tensor, or a tuple for several outputs."""
        with replay_of(self) as replay:
            return _unpacked([e.tensor for e in replay.trial_data.expected])

    @property
    def local_inputs(self) -> list[list[torch.Tensor]]:
        """For each rank, its piece of each input."""
        with replay_of(self) as replay:
            ranks = zip(*replay.split_inputs.pieces[: len(self.source)], strict=True)
            return [
                [t.clone(memory_format=torch.contiguous_format) for t in rank] for rank in ranks
            ]

    @property
    def local_outputs(self) -> list[Result | Exception]:
        """For each rank, its result in the form of `expected`, or the exception that it raises.
        Where the real run is wrong, these are what DTensor's ranks hold."""
        with replay_of(self) as replay:
            return [o if isinstance(o, Exception) else _unpacked(o) for o in replay.local_outputs]

    @public_function
    def explain(self) -> "Text":
        """In plain words: why the rule holds or fails, and what DTensor does."""
        from ..explain import explain

        return explain(self)

    @public_function
    def steps(self) -> pd.DataFrame:
        """The aten calls of the real run, each checked, with the first that goes wrong marked."""
        found, warning = steps_table(self)
        if warning:
            warnings.warn(warning, stacklevel=3)
        return Table(found)

    @public_function
    def candidates(self) -> pd.DataFrame:
        """The rules that DTensor weighs for this source, cheapest first; for a chain of ops, those
        of each inner call. `cost` is DTensor's own estimate of the collectives, in microseconds."""
        return candidates_table(self)

    @public_function
    def plot(self) -> "Figure":
        """The inputs, each rank's pieces and result, and the reassembled and expected results."""
        from ..plots.case import plot_case

        return plot_case(self)

    @public_function
    def repro(self, form: str = "cell") -> "Code":
        """Code that checks this row with torch alone: a "cell", a "torchrun" script, a "pytest",
        or an "upstream" test in the form of torch's own."""
        from ..repro.write import repro

        return repro(self, form)

    def __repr__(self) -> str:
        return f"<Case {self.rule}>" if self.row.output else "<Case untested>"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Case)
            and (self.row, self.source_result.source) == (other.row, other.source_result.source)
            and (
                self.sample_info is other.sample_info
                or self.sample_info.key == other.sample_info.key
            )
        )

    def __hash__(self) -> int:
        return hash((self.row, self.source_result.source))

    def __setstate__(self, state: Any) -> None:
        """Only pickles of formats 1 and 2 call this: they hold the three records by these names."""
        saved = state[1]
        super().__init__(saved["study"], saved["finding"], saved["row"])

    def __deepcopy__(self, memo: object) -> "Case":
        return self  # nothing in it changes


def _unpacked(tensors: list[torch.Tensor]) -> Result:
    copies = tuple(map(snapshot, tensors))
    return copies[0] if len(copies) == 1 else copies


def _object_array(items: Sequence[object]) -> Array:
    return np.fromiter(items, dtype=object, count=len(items))


def table_of(rows: Sequence[CaseData]) -> pd.DataFrame:
    """`explore`'s table. What the rows of one source share is read once for them all."""
    cases = [Case(case.sample_info, case.source_result, case.row) for case in rows]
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
    rows = table_of(cases_of(frame))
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
