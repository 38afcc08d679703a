"""The reports that `check` and `run` return. They show a record, and run nothing."""

import fnmatch
import functools
import html
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from ..errors import public_function
from ..table.case import table_of
from ..table.display import plain_html
from ..text import Code, Text
from . import explaining
from .plan import Plan
from .records import OK, UNCHECKED, WRONG, Compared, Record
from .training import GRADIENT, OUTPUT, OUTPUT_GRADIENT, PARAMETER, USED_GRADIENT, Position


def _worst(found: Iterable[Compared | None]) -> Compared | None:
    def badness(compared: Compared) -> tuple[int, float]:
        return (OK, UNCHECKED, WRONG).index(compared.status), 0 if math.isnan(
            compared.error
        ) else compared.error

    return max(filter(None, found), key=badness, default=None)


def _worst_by_kind_and_name(record: Record) -> dict[tuple[str, str], Compared | None]:
    worst: dict[tuple[str, str], Compared | None] = {}
    for compared in record.compared:
        key = (compared.key.kind, compared.key.name)
        worst[key] = _worst([worst.get(key), compared])
    return worst


def _cells(compared: Compared | None, prefix: str = "") -> dict[str, Any]:
    empty = {"placement": "", "error": math.nan, "allowed": math.nan, "status": UNCHECKED}
    return {
        prefix + name: getattr(compared, name) if compared else none for name, none in empty.items()
    }


def _reason(*found: Compared | None) -> str:
    return next(
        (compared.difference.text for compared in found if compared and compared.difference.text),
        "",
    )


def collectives_table(record: Record) -> pd.DataFrame:
    """Those of rank 0, with the bytes of the rank that hands over the most."""
    names = [[announced.call.name for announced in own] for own in record.collectives]
    alike = [own for own, made in zip(record.collectives, names, strict=True) if made == names[0]]
    rows = []
    for on_ranks in zip(*alike, strict=True):
        _, call, line, position = on_ranks[0]
        step, module, phase = position if isinstance(position, Position) else (0, "", "")
        most = max(each.call.sent_bytes for each in on_ranks)
        rows.append((step, phase, module, call.name, ", ".join(map(str, call.members)), most, line))
    columns = ["step", "phase", "module", "collective", "ranks", "comm_bytes", "line"]
    return pd.DataFrame(rows, columns=columns)


def modules_table(plan: Plan, record: Record) -> pd.DataFrame:
    worst = _worst_by_kind_and_name(record)
    sent = collectives_table(record)
    sizes = sent[sent["phase"] != "parallelize"].groupby("module")["comm_bytes"].sum()
    rows = []
    for name, kind in plan.module_types.items():
        output, gradient = worst.get((OUTPUT, name)), worst.get((OUTPUT_GRADIENT, name))
        row = {"module": name, "type": kind, **_cells(output), **_cells(gradient, "grad_")}
        row["comm_bytes"] = int(sizes.get(name, 0))
        row["first_wrong"] = (
            record.blame.phase if record.blame and record.blame.module == name else ""
        )
        row["reason"] = (
            _reason(output, gradient) if output else record.reason or "it was not called"
        )
        rows.append(row)
    return pd.DataFrame(rows)


def parameters_table(record: Record) -> pd.DataFrame:
    worst, rows = _worst_by_kind_and_name(record), []
    for name, match in record.parameters.items():
        gradient, used, stepped = (
            worst.get((k, name)) for k in (GRADIENT, USED_GRADIENT, PARAMETER)
        )
        overall = _worst([gradient, used, stepped])
        row = {"parameter": name, "shape": list(match.shape), "placement": match.placement}
        row |= {"local_bytes": match.local_bytes, **_cells(gradient, "grad_")}
        row["step_error"] = stepped.error if stepped else math.nan
        row["status"] = overall.status if overall else UNCHECKED
        row["reason"] = _reason(gradient, used, stepped) if overall else "it gets no gradient"
        rows.append(row)
    columns = ["parameter", "shape", "placement", "local_bytes", "grad_placement", "grad_error"]
    return pd.DataFrame(rows, columns=[*columns, "grad_allowed", "step_error", "status", "reason"])


def calls_table(record: Record) -> pd.DataFrame:
    if not record.calls:
        return table_of([]).assign(
            line="", phase="", count=0, compared=0, total_comm_bytes=0, resized=False
        )
    table = pd.concat([call.row for call in record.calls], ignore_index=True)
    # Which rank checked a call is a matter of chance, so the rows get an order of their own.
    order = ["phase", "line", "op", "shapes", "args", "source"]
    table = table.sort_values(order, ascending=[False] + [True] * 5, ignore_index=True)
    return table.assign(sample_id=table.groupby("op").cumcount())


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
        return collectives_table(self._record)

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
        return modules_table(self._plan, self._record)

    @functools.cached_property
    def parameters(self) -> pd.DataFrame:
        """For each parameter: its placement, its gradient, and its value after the steps."""
        return parameters_table(self._record)

    def explain(self) -> Text:
        return Text(explaining.explain_check(self._plan, self._record))

    @public_function
    def plot(self) -> "Figure":
        """The error along the forward and backward passes, with the first wrong module marked."""
        from .plot import plot_errors

        return plot_errors(self._record, explaining.headline(self._title, self._record))

    @public_function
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
        return calls_table(self._record)

    def explain(self) -> Text:
        return self._explanation


def is_ok(report: Report, allow: Sequence[str]) -> bool:
    """Whether it is ok, or is inconclusive only for what these patterns name."""
    names = [compared.name for compared in report._record.uncompared]
    is_allowed = all(any(fnmatch.fnmatchcase(name, each) for each in allow) for name in names)
    return report.outcome == "ok" or (
        report.outcome == "inconclusive" and bool(names) and is_allowed
    )
