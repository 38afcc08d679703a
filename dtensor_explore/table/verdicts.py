"""Tables pickled in format 1 look for `Row` here."""

from ..ops.records import Row

__all__ = ["Row"]
