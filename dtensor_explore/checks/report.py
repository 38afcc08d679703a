"""The reports that `check` and `run` return. They show a record, and run nothing."""

import fnmatch
import functools
import html
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from ..errors import front
from ..table.display import plain_html
from ..text import Code, Text
from . import explaining, tables
from .plan import Plan
from .records import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = {"ok": "#2f7fc1", "inconclusive": "#d9922e"}
_ALARM = "#e0433f"


class Report:
    """What the reports of `check` and of `run` have in common."""

    _TABLES: tuple[str, ...] = ()  # the members that a notebook shows

    def __init__(self, title: str, record: Record) -> None:
        self._title, self._record = title, record

    @property
    def outcome(self) -> str:
        """ok, wrong, inconclusive, raises or diverges."""
        return self._record.outcome

    @property
    def output(self) -> list[str]:
        """What each rank printed."""
        return list(self._record.output)

    @functools.cached_property
    def collectives(self) -> pd.DataFrame:
        """Rank 0's collectives, in order."""
        return tables.collectives_table(self._record)

    def explain(self) -> Text:
        """In plain words: what is wrong first, how, and what was not compared."""
        raise NotImplementedError

    def assert_ok(self, allow: Iterable[str] | str = ()) -> None:
        """For a test: raises AssertionError with the explanation unless the outcome is ok.

        Args:
            allow: names of results that may stay uncompared, with wildcards, such as "embed.*".
        """
        __tracebackhide__ = True
        if not is_ok(self, [allow] if isinstance(allow, str) else list(allow)):
            raise AssertionError(self.explain())

    def __repr__(self) -> str:
        return f"<Report: {explaining.headline(self._title, self._record)}>"

    def _repr_html_(self) -> str:
        title, _, rest = self.explain().partition("\n\n")
        style = f"border-left: 5px solid {_COLOURS.get(self.outcome, _ALARM)}; padding-left: 8px"
        parts = [f'<div style="{style}; font-weight: bold">{Text(title)._repr_html_()}</div>']
        parts.append(Text(rest)._repr_html_() or "")
        for name in self._TABLES:
            table = getattr(self, name).drop(columns="case", errors="ignore")
            shown = plain_html(table)
            parts.append(f"<details><summary>{html.escape(name)} ({len(table):,})</summary>")
            parts.append(f'<div style="overflow-x: auto">{shown}</div></details>')
        return f'<div class="tex2jax_ignore">{"".join(parts)}</div>'


class CheckReport(Report):
    """What `check` saw."""

    _TABLES = ("modules", "parameters", "collectives")

    def __init__(self, plan: Plan, record: Record) -> None:
        super().__init__(explaining.title_of(plan), record)
        self._plan = plan

    @property
    def first_wrong(self) -> tuple[str, str] | None:
        """The module's path ("" for the root) and "forward", "backward" or "step"."""
        blame = self._record.blame
        return (blame.module, blame.phase) if blame else None

    @functools.cached_property
    def modules(self) -> pd.DataFrame:
        """For each module: its output, the gradient that comes back to that, and its bytes."""
        return tables.modules_table(self._plan, self._record)

    @functools.cached_property
    def parameters(self) -> pd.DataFrame:
        """For each parameter: its placement, its gradient, and its value after the steps."""
        return tables.parameters_table(self._record)

    def explain(self) -> Text:
        return Text(explaining.explain_check(self._plan, self._record))

    @front
    def plot(self) -> "Figure":
        """The error along the forward and backward passes, with the first wrong module marked."""
        from .plot import plot_errors

        return plot_errors(self._record, explaining.headline(self._title, self._record))

    @front
    def repro(self) -> Code:
        """A script for torchrun that needs only torch and the model's own imports."""
        from .repro import repro_check

        return repro_check(self._plan, self._record)


class RunReport(Report):
    """What `run` saw."""

    _TABLES = ("calls", "collectives")

    def __init__(self, title: str, record: Record) -> None:
        super().__init__(title, record)
        # It quotes the program's lines, which the user may be about to edit.
        self._explanation = Text(explaining.explain_run(title, record))

    @property
    def results(self) -> list[Any]:
        """What each rank returned, with DTensors made whole; None where the ranks did not finish."""
        return list(self._record.results) or [None] * len(self._record.output)

    @functools.cached_property
    def calls(self) -> pd.DataFrame:
        """The program's distinct DTensor calls, as a table like `explore`'s."""
        return tables.calls_table(self._record)

    def explain(self) -> Text:
        return self._explanation


def is_ok(report: Report, allow: Sequence[str]) -> bool:
    """Whether it is ok, or is inconclusive only for what these patterns name."""
    names = [each.name for each in report._record.uncompared]
    is_allowed = all(any(fnmatch.fnmatchcase(name, each) for each in allow) for name in names)
    return report.outcome == "ok" or (
        report.outcome == "inconclusive" and bool(names) and is_allowed
    )
