"""One trial's data for one sample: the tensors, their pieces, and the unsplit result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..calls.copies import widened
from ..calls.facts import is_half
from ..calls.sample import Sample, Tensors
from ..compare.arrays import Comparison, Expected
from ..compare.noise import Results
from ..compare.pieces import compare_pieces
from ..compare.reference import Reference, Summands, largest_summands
from ..placements.notation import Layout, Layouts, Mesh
from ..placements.pieces import Array, wide_dtype
from ..torchapi.trees import replace
from .trials import Trial, trial_named

Splitter = Callable[[int, Layout], list[torch.Tensor]]  # gives each rank's piece of an input


@dataclass(frozen=True, eq=False)
class SplitInputs:
    """The data of one trial for one source, in a form that can be saved."""

    trial: str
    tensors: tuple[torch.Tensor, ...]
    pieces: tuple[tuple[torch.Tensor, ...], ...]  # by input, then by rank

    def widened(self) -> "SplitInputs | None":
        """The same values in the next wider dtypes, or None if there are none."""

        def wider(tensor: torch.Tensor) -> Any:
            return widened(tensor, torch.float32 if is_half(tensor.dtype) else torch.float64)

        if all(wide_dtype(tensor.dtype) == tensor.dtype for tensor in self.tensors):
            return None
        return SplitInputs(self.trial, *replace((self.tensors, self.pieces), torch.Tensor, wider))


class TrialData:
    """The whole inputs of one trial, what the call gives for them, and their pieces on demand."""

    def __init__(
        self,
        sample: Sample,
        mesh: Mesh,
        trial: Trial,
        tensors: Tensors,
        outputs: Tensors,
        splitter: Splitter,
    ) -> None:
        self.sample, self.mesh, self.trial = sample, mesh, trial
        self.tensors, self.outputs, self._splitter = tuple(tensors), outputs, splitter
        self._pieces: dict[tuple[int, Layout], list[torch.Tensor]] = {}
        self._summands: dict[tuple[int, Layout], torch.Tensor | None] = {}
        self._summands_by_source: dict[Layouts, Summands] = {}

    @classmethod
    def of(cls, sample: Sample, mesh: Mesh, split_inputs: SplitInputs) -> "TrialData":
        """Runs the unsplit call on saved data, and raises what that raises."""
        trial, outputs = trial_named(split_inputs.trial), sample.run(split_inputs.tensors)
        return cls(
            sample,
            mesh,
            trial,
            split_inputs.tensors,
            outputs,
            lambda i, _: list(split_inputs.pieces[i]),
        )

    @functools.cached_property
    def _reference(self) -> Reference:
        sample = self.sample  # not `self`, whose tensors a cycle would keep alive

        def call(tensors: Tensors) -> Results:
            return dict(enumerate(sample.run(tensors)))

        return Reference(call, self.tensors, dict(enumerate(self.outputs)))

    @functools.cached_property
    def expected(self) -> list[Expected]:
        return list(self._reference.expected.values())

    def pieces(self, i: int, layout: Layout) -> list[torch.Tensor]:
        """Each rank's piece of input `i`."""
        if (i, layout) not in self._pieces:
            self._pieces[i, layout] = self._splitter(i, layout)
        return self._pieces[i, layout]

    def by_rank(self, source: Layouts) -> list[tuple[torch.Tensor, ...]]:
        return list(zip(*[self.pieces(i, layout) for i, layout in enumerate(source)], strict=True))

    def split_inputs(self, source: Layouts) -> SplitInputs:
        pieces = tuple(tuple(self.pieces(i, layout)) for i, layout in enumerate(source))
        return SplitInputs(self.trial.name, self.tensors, pieces)

    def summands(self, source: Layouts) -> Summands:
        """For each input that this source holds as a sum, the largest piece of each element."""
        if source in self._summands_by_source:
            return self._summands_by_source[source]
        found = {}
        for i, layout in enumerate(source):
            if (i, layout) not in self._summands:
                pieces, whole = self.pieces(i, layout), self.tensors[i]
                self._summands[i, layout] = largest_summands(pieces, layout, self.mesh, whole)
            largest = self._summands[i, layout]
            if largest is not None:
                found[i] = largest
        self._summands_by_source[source] = found
        return found

    def compare(
        self, source: Layouts, k: int, pieces: Sequence[Array], layout: Layout
    ) -> Comparison:
        """Compare the ranks' pieces of output `k`, read by this layout, with the unsplit call's."""

        def compare(expected: Expected) -> Comparison:
            return compare_pieces(pieces, layout, self.mesh, expected, has_partials(source))

        return self._reference.compare(k, compare, lambda: self.summands(source))


@functools.lru_cache(maxsize=4096)
def has_partials(source: Layouts) -> bool:
    return any(placement.is_partial for layout in source for placement in layout)


@functools.lru_cache(maxsize=4096)
def norm_inputs(source: Layouts) -> tuple[int, ...]:
    """The inputs that hold a norm, and so cannot be negative."""
    return tuple(i for i, layout in enumerate(source) if any(p.kind == "_NormP" for p in layout))
