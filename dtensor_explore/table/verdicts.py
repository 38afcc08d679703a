"""Tables pickled in format 1 look for `Row` here."""

from ..engine.records import Row

__all__ = ["Row"]
