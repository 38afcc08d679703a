"""Explore the placement rules of PyTorch's DTensor: what is true, claimed and computed."""

from . import accessor as _accessor  # noqa: F401  (registers df.dx)
from .checks.checker import check, run
from .errors import ExploreError
from .explorer import explore
from .plots.place import place
from .strategies.try_rule import try_rule
from .sweeps.coverage import coverage
from .sweeps.sweep import sweep
from .table import pickling as _pickling  # noqa: F401  (registers how cases are pickled)
from .table.case import Case
from .table.diff import diff
from .table.storage import load
from .view_ops.views import views

__all__ = [
    "Case",
    "ExploreError",
    "check",
    "coverage",
    "diff",
    "explore",
    "load",
    "place",
    "run",
    "sweep",
    "try_rule",
    "views",
]
