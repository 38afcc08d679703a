"""Explore the placement rules of PyTorch's DTensor: what is true, claimed and computed."""

import importlib
from typing import TYPE_CHECKING, Any

from .interrupts import importing

with importing():
    from . import accessor as _accessor  # noqa: F401  (registers df.dx)
    from .errors import ExploreError
    from .explorer import explore
    from .table import pickling as _pickling  # noqa: F401  (registers how cases are pickled)
    from .table.case import Case
    from .table.diff import diff
    from .table.storage import load

if TYPE_CHECKING:
    from .checks.checker import check, run
    from .plots.case import place
    from .strategies.try_rule import try_rule
    from .sweeps import coverage, sweep
    from .view_ops.views import views

# The modules of the functions that load on first use.
_HOMES = {
    "check": ".checks.checker",
    "coverage": ".sweeps",
    "place": ".plots.case",
    "run": ".checks.checker",
    "sweep": ".sweeps",
    "try_rule": ".strategies.try_rule",
    "views": ".view_ops.views",
}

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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with importing():
        return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
