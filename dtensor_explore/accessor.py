"""`df.dx`: a thin front on the rest of the package."""

import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from .errors import public_function
from .table import query, view_classes
from .table.case import cases_of, require
from .table.diff import diff_summary
from .table.faults import faults
from .table.query import unchecked_ops_warning
from .table.summary import summary
from .text import Code, Markdown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .widget.browser import Browser


@pd.api.extensions.register_dataframe_accessor("dx")
class Accessor:
    """Works on any selection or concatenation of tables from `explore`, `sweep` or `load`."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame

    @public_function
    def filter(self, **criteria: Any) -> pd.DataFrame:
        """The rows that meet every criterion. A list means any of its values.

        `source`, `target`, `output` and `result` take "replicate" (all tensors are), "shard",
        "strided" or "partial" (some tensor is), one placement such as "P(max)" (some tensor has
        it), or one for each tensor, such as "S(0), *". `rule` takes "S(0), R -> S(0)",
        `redistributes` True or False, and `text` words that must all occur.
        `op` takes what `explore` takes, and `site`, `collectives` and `reason` any part of their text,
        as do `when`, `example` and `members` in a table of views.
        `sample` counts the distinct samples from 0, also where stacked tables repeat a `sample_id`.
        Other columns take their values, or pd.NA.
        """
        return self._frame[query.mask(self._frame, criteria)]

    @public_function
    def faults(self) -> pd.DataFrame:
        """One row for each cause, with its `site`, its smallest `case`, and how many `ops` and
        `rows` it spoils. Ranks that diverge count, even where DTensor claims no rule.

        It warns of ops that could not be checked, since they have no faults either.
        """
        found = faults(self._frame)
        unchecked = unchecked_ops_warning(self._frame)
        if unchecked:
            warnings.warn(unchecked, stacklevel=3)
            found.attrs["caveat"] = unchecked  # which a printed table shows too
        return found

    @public_function
    def rules(self, recheck: bool | None = None) -> pd.DataFrame:
        """One row for each op and rule, with its gravest verdict and a case that shows it.

        Of the `samples` that have the rule, it `holds` in some, is `proved_in` some and is `claimed_in`
        some. These count
        the rows at hand, so filter by verdict afterwards, not before.

        Missing rules come most useful first. Each says what it `saves`, and is tried on varied calls
        to find the `condition` under which it holds. That takes a second or two for each sample that
        shows one, so past 50 samples it needs `recheck=True`. `recheck=False` leaves it out.
        """
        from .strategies.conditions import described_rules

        return described_rules(self._frame, recheck)

    @public_function
    def summary(self) -> Markdown:
        """A few lines of Markdown for a pull request, with what was untested or left out."""
        if view_classes.is_classes(self._frame):
            return view_classes.summary(self._frame)
        if view_classes.is_diff(self._frame):
            return view_classes.diff_summary(self._frame)
        if "change" in self._frame.columns:
            return diff_summary(self._frame)
        return summary(self._frame)

    @public_function
    def lookup(self, shape: Sequence[int], *args: Any, source: Any) -> pd.DataFrame:
        """Of a table from `dx.views`, the class that holds one call: a row for each op and mesh.

        `shape` is the input's, `args` are the op's other arguments, and `source` is a placement
        such as "S(1)", or "S(0)S(1)" on two mesh dims.
        """
        from .view_ops.views import lookup

        return lookup(self._frame, shape, args, source)

    @public_function
    def browse(self) -> "Browser":
        """A widget to filter, sort and page the table, and to open any row."""
        from .widget.browser import Browser

        return Browser(self._frame)

    @public_function
    def plot(self) -> "Figure":
        """A map of sources against outputs, coloured by verdict; or a bar for each class of views."""
        from .plots.table import plot_classes, plot_verdicts

        if view_classes.is_classes(self._frame):
            return plot_classes(view_classes.checked_classes(self._frame))
        require(self._frame, "op", "source", "output", "verdict")
        return plot_verdicts(self._frame)

    @public_function
    def plot_denoising(self, rule: str | None = None) -> "Figure":
        """How the trials weed out false partial rules, and how one `rule` falls."""
        from .plots.table import plot_denoising

        asked = [] if rule is None else cases_of(self.filter(rule=rule))
        return plot_denoising(cases_of(self._frame), rule, asked)

    @public_function
    def draft(
        self,
        form: str = "register_sharding",
        *,
        when: str | None = None,
        partials: Sequence[str] | None = None,
    ) -> Code:
        """Checked source code of a strategy, for "register_sharding" or in "single_dim" form.

        `when` is your own guard, a Python expression in the op's arguments such as "min != max".
        It is used, or an error shows the call that refutes it. `partials` names the partial inputs
        that get clauses: by default "sum", and those that DTensor keeps today.
        """
        from .strategies.draft import draft

        return draft(cases_of(self._frame), form, when, partials)

    @public_function
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table to a Parquet file for `dx.load`, atomically."""
        from .table.storage import save

        save(self._frame, path)
