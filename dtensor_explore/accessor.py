"""`df.dx`: a thin front on the rest of the package."""

import os
from typing import TYPE_CHECKING, Any

import pandas as pd

from .table import query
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

    def filter(self, **criteria: Any) -> pd.DataFrame:
        """The rows that meet every criterion. A list means any of its values.

        `source`, `target`, `output` and `result` take "replicate" (all tensors are), "shard",
        "strided" or "partial" (some tensor is), one placement such as "P(max)" (some tensor has
        it), or one for each tensor, such as "S(0), *". `rule` takes "S(0), R -> S(0)",
        `redistributes` True or False, and `text` words that must all occur. Other columns take their values.
        """
        return self._frame[query.mask(self._frame, criteria)]

    def rules(self) -> pd.DataFrame:
        """One row for each op and rule, with its gravest verdict and a case that shows it.

        Of the `samples` that have the rule, it `holds` in some and is `claimed_in` some. These count
        the rows at hand, so filter by verdict afterwards, not before.
        """
        return query.rules(self._frame)

    def summary(self) -> Markdown:
        """A few lines of Markdown for a pull request, with what was untested or left out."""
        return summary(self._frame)

    def browse(self) -> "Browser":
        """A widget to filter, sort and page the table, and to open any row."""
        from .widget.browser import Browser

        return Browser(self._frame)

    def plot(self) -> "Figure":
        """A map of sources against outputs, coloured by verdict."""
        from .plots.verdict_map import plot_verdicts

        return plot_verdicts(self._frame)

    def plot_denoising(self, rule: str | None = None) -> "Figure":
        """How the trials weed out false partial rules, and how one `rule` falls."""
        from .plots.denoising import plot_denoising

        return plot_denoising(self._frame, rule)

    def draft(self, form: str = "register_sharding") -> Code:
        """Checked source code of a strategy, for "register_sharding" or in "single_dim" form."""
        from .authoring.draft import draft

        return draft(self._frame, form)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table to a Parquet file for `dx.load`, atomically."""
        from .audit.storage import save

        save(self._frame, path)
