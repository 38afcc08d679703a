"""Explore the placement rules of PyTorch's DTensor: what is true, claimed and computed."""

from . import accessor as _accessor  # noqa: F401  (registers df.dx)
from .audit.coverage import coverage
from .audit.storage import load
from .audit.sweep import sweep
from .authoring.diff import diff
from .authoring.try_rule import try_rule
from .errors import ExploreError
from .plots.place import place
from .table.case import Case
from .table.explore import explore

__all__ = [
    "Case",
    "ExploreError",
    "coverage",
    "diff",
    "explore",
    "load",
    "place",
    "sweep",
    "try_rule",
]
