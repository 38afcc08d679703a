"""`Case`, the object in each row that holds the row's tensors and explains it."""

import warnings
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from ..calls.copies import snapshot
from ..engine.case_replay import replay_of
from ..engine.records import CaseData
from ..errors import public_function
from ..explain import candidates_table, steps_table
from .display import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..text import Code, Text


class Case(CaseData):
    """One row's data and methods.

    The tensors are those of the counterexample if the rule is false or the real run failed,
    and otherwise the sample's own. They are copies, made when asked for.
    """

    __slots__ = ()

    @property
    def inputs(self) -> list[torch.Tensor]:
        """The whole input tensors."""
        if not self.source_result.source or self.row.verdict == "untested":
            return list(
                map(snapshot, self.sample_info.sample.tensors[: self.sample_info.sample.placed])
            )
        with replay_of(self) as replay:
            return list(map(snapshot, replay.split_inputs.tensors[: len(self.source)]))

    @property
    def expected(self) -> Any:
        """What the unsplit call gives: a tensor, or a tuple for several outputs."""
        with replay_of(self) as replay:
            return _unpacked([e.tensor for e in replay.trial_data.expected])

    @property
    def local_inputs(self) -> list[list[torch.Tensor]]:
        """For each rank, its piece of each input."""
        with replay_of(self) as replay:
            ranks = zip(*replay.split_inputs.pieces[: len(self.source)], strict=True)
            return [
                [t.clone(memory_format=torch.contiguous_format) for t in rank] for rank in ranks
            ]

    @property
    def local_outputs(self) -> list[Any]:
        """For each rank, its result in the form of `expected`, or the exception that it raises.
        Where the real run is wrong, these are what DTensor's ranks hold."""
        with replay_of(self) as replay:
            return [o if isinstance(o, Exception) else _unpacked(o) for o in replay.local_outputs]

    @public_function
    def explain(self) -> "Text":
        """In plain words: why the rule holds or fails, and what DTensor does."""
        from ..explain import explain

        return explain(self)

    @public_function
    def steps(self) -> pd.DataFrame:
        """The aten calls of the real run, each checked, with the first that goes wrong marked."""
        found, warning = steps_table(self)
        if warning:
            warnings.warn(warning, stacklevel=3)
        return Table(found)

    @public_function
    def candidates(self) -> pd.DataFrame:
        """The rules that DTensor weighs for this source, cheapest first; for a chain of ops, those
        of each inner call. `cost` is DTensor's own estimate of the collectives, in microseconds."""
        return candidates_table(self)

    @public_function
    def plot(self) -> "Figure":
        """The inputs, each rank's pieces and result, and the reassembled and expected results."""
        from ..plots.case import plot_case

        return plot_case(self)

    @public_function
    def repro(self, form: str = "cell") -> "Code":
        """Code that checks this row with torch alone: a "cell", a "torchrun" script, a "pytest",
        or an "upstream" test in the form of torch's own."""
        from ..repro.write import repro

        return repro(self, form)

    def __repr__(self) -> str:
        return f"<Case {self.rule}>" if self.row.output else "<Case untested>"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Case)
            and (self.row, self.source_result.source) == (other.row, other.source_result.source)
            and (
                self.sample_info is other.sample_info
                or self.sample_info.key == other.sample_info.key
            )
        )

    def __hash__(self) -> int:
        return hash((self.row, self.source_result.source))

    def __setstate__(self, state: Any) -> None:
        """Only pickles of formats 1 and 2 call this: they hold the three records by these names."""
        saved = state[1]
        super().__init__(saved["study"], saved["finding"], saved["row"])

    def __deepcopy__(self, memo: Any) -> "Case":
        return self  # nothing in it changes


def _unpacked(tensors: list[torch.Tensor]) -> Any:
    copies = tuple(map(snapshot, tensors))
    return copies[0] if len(copies) == 1 else copies
