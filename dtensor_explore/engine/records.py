"""Tables pickled in format 2 look for `Row` here."""

from ..ops.records import Row

__all__ = ["Row"]
