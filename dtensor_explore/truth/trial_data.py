"""The data of trials for one sample: the tensors, their pieces, and the unsplit result.

Several trials' data are stacked on dim 0, so that they are split and compared at once.
"""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..calls.copies import keep_strides, widened
from ..calls.facts import is_half
from ..calls.sample import Sample, Tensors
from ..compare.arrays import Comparison, Expected
from ..compare.noise import Results
from ..compare.pieces import Reference, Summands, compare_pieces, largest_summands
from ..errors import Refused, attempt
from ..placements.notation import Layout, Layouts, Mesh, replicated, show_layout
from ..placements.pieces import Array, PartialDivider, to_array, to_tensor, wide_dtype
from ..torchapi.trees import replace
from .trials import Domain, Rng, Trial, trial_named

Splitter = Callable[[int, Layout], list[torch.Tensor]]  # gives each rank's piece of an input


@dataclass(frozen=True, eq=False)
class SplitInputs:
    """The data of one trial for one source, in a form that can be saved."""

    trial: str
    tensors: tuple[torch.Tensor, ...]
    pieces: tuple[tuple[torch.Tensor, ...], ...]  # by input, then by rank

    def widened(self) -> "SplitInputs | None":
        """The same values in the next wider dtypes, or None if there are none."""

        def wider(tensor: torch.Tensor) -> torch.Tensor:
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
        self.tensors = tuple(tensors)
        self.outputs = outputs
        self._splitter = splitter
        self._pieces: dict[tuple[int, Layout], list[torch.Tensor]] = {}
        self._summands: dict[tuple[int, Layout], torch.Tensor | None] = {}
        self._summands_by_source: dict[Layouts, Summands] = {}

    @classmethod
    def of(cls, sample: Sample, mesh: Mesh, split_inputs: SplitInputs) -> "TrialData":
        """Runs the unsplit call on saved data, and raises what that raises."""
        trial = trial_named(split_inputs.trial)
        outputs = sample.run(split_inputs.tensors)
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


class _Row(NamedTuple):
    """The data of one trial, as the op accepted them."""

    trial: Trial
    tensors: list[torch.Tensor]
    grids: list[float]  # for each input, the step of which its values are multiples
    outputs: list[torch.Tensor]


class TrialDataMaker:
    """Makes the data of trials. They depend only on the sample, the seed and the trials' names."""

    def __init__(self, sample: Sample, mesh: Mesh, seed: int) -> None:
        self.sample, self.mesh = sample, mesh
        self.domain = Domain(sample)
        self._bits = np.random.PCG64(seed)
        self._start = self._bits.state
        self._rng = np.random.Generator(self._bits)
        self._output_ndims = [len(meta.shape) for meta in sample.traits.outputs]

    def rng(self, purpose: str) -> Rng:
        """A stream for this purpose, good until the next is asked for. Jumping ahead in one
        generator is ten times as quick as seeding another."""
        self._bits.state = self._start
        self._bits.advance(zlib.crc32(purpose.encode()) * 0x9E3779B97F4A7C15F39CC061 % 2**128)
        return self._rng

    def trial_data(self, trial: Trial, norms: Sequence[int] = ()) -> TrialData | Refused:
        """The data of one trial, split on their own."""
        return self.stack([trial], norms).trial_data_of(trial)

    def stack(self, trials: Sequence[Trial], norms: Sequence[int] = ()) -> "Stack":
        """`norms` are the inputs that cannot be negative."""
        rows, refusals = [], {}
        for trial in trials:
            row = self._row(trial, norms)
            if isinstance(row, Refused):
                refusals[trial.name] = row
            else:
                rows.append(row)
        return Stack(self, rows, refusals)

    def _row(self, trial: Trial, norms: Sequence[int]) -> _Row | Refused:
        """Refused if the op accepts no version of the trial's data."""
        refusal = Refused("")
        for data in self.domain.candidates(trial, self.rng(trial.data_of or trial.name)):
            tensors = []
            for i, (like, (values, _)) in enumerate(zip(self.sample.tensors, data, strict=True)):
                if trial.in_float32 and is_half(like.dtype):
                    like = keep_strides(like.float(), like)
                if i in norms:
                    tensors.append(keep_strides(to_tensor(np.abs(values), like), like))
                elif trial.special == "own":
                    tensors.append(like)
                else:
                    tensors.append(keep_strides(to_tensor(values, like), like))
            outputs = attempt(self.sample.run, tensors)
            if isinstance(outputs, Refused):
                refusal = outputs
            elif [output.ndim for output in outputs] == self._output_ndims:
                return _Row(trial, tensors, [grid for _, grid in data], outputs)
        return refusal


class Stack:
    """The data of several trials on one sample, with a row for each trial that the op accepts."""

    def __init__(
        self, maker: TrialDataMaker, rows: list[_Row], refusals: dict[str, Refused]
    ) -> None:
        self.rows, self.refusals = rows, refusals
        self.sample, self.mesh = maker.sample, maker.mesh
        self.splits = _Splits(maker, rows)
        self._trial_data: dict[int, TrialData] = {}

    def trial_data(self, number: int) -> TrialData:
        """One row by itself."""
        if number not in self._trial_data:
            trial, tensors, _, outputs = self.rows[number]
            splitter = functools.partial(self.splits.of_row, number)
            self._trial_data[number] = TrialData(
                self.sample, self.mesh, trial, tensors, outputs, splitter
            )
        return self._trial_data[number]

    def trial_data_of(self, trial: Trial) -> TrialData | Refused:
        for number, row in enumerate(self.rows):
            if row.trial.name == trial.name:
                return self.trial_data(number)
        return self.refusals[trial.name]

    @functools.cached_property
    def outputs(self) -> list[Array] | None:
        """The unsplit call's outputs, stacked; None if their shapes depend on the data."""
        outlines = {tuple([(t.shape, t.dtype) for t in row.outputs]) for row in self.rows}
        if len(outlines) != 1:
            return None
        by_output = zip(*[row.outputs for row in self.rows], strict=True)
        return [to_array(torch.stack(outputs)) for outputs in by_output]

    @functools.cached_property
    def informative(self) -> Array:
        """For each row, whether its result holds a number at all. NaN alone shows nothing."""
        if len(self.rows) == 1 or self.outputs is None:
            return np.array([any(map(_holds_numbers, row.outputs)) for row in self.rows])
        by_output = [(stack == stack).reshape(len(stack), -1).any(1) for stack in self.outputs]
        return np.asarray(np.any(by_output, 0))


def _holds_numbers(tensor: torch.Tensor) -> bool:
    values = to_array(tensor)
    return bool((values == values).any())


class _Splits:
    """The ranks' pieces of each input of a stack, made for all its rows when first asked for."""

    def __init__(self, maker: TrialDataMaker, rows: list[_Row]) -> None:
        self._maker, self._rows, self._mesh = maker, rows, maker.mesh
        self._dividers: dict[int, PartialDivider] = {}
        self._pieces: dict[tuple[int, Layout], list[list[torch.Tensor]]] = {}

    def _by_row(self, i: int, layout: Layout) -> list[list[torch.Tensor]]:
        """The ranks' pieces of input `i` in each row. Ranks that hold the same get the same object."""
        name = f"{self._rows[0].trial.name}/{i}/{show_layout(layout)}"
        stacks = self._divider(i).split(layout, self._mesh, self._maker.rng(name))
        distinct, like = {id(stack): stack for stack in stacks}, self._rows[0].tensors[i]
        # A lone row may be large, and has memory of its own already.
        unbind = torch.ops.aten.unbind_copy.int if len(self._rows) > 1 else torch.unbind
        pieces = {key: unbind(to_tensor(stack, like)) for key, stack in distinct.items()}
        return [[pieces[id(stack)][n] for stack in stacks] for n in range(len(self._rows))]

    def of_row(self, number: int, i: int, layout: Layout) -> list[torch.Tensor]:
        """Each rank's piece in one row, with memory of its own, as on a real rank."""
        if layout == replicated(self._mesh):
            return [self._rows[number].tensors[i]] * math.prod(self._mesh)
        if (i, layout) not in self._pieces:
            self._pieces[i, layout] = self._by_row(i, layout)
        return self._pieces[i, layout][number]

    def _divider(self, i: int) -> PartialDivider:
        if i in self._dividers:
            return self._dividers[i]
        rows, domain = self._rows, self._maker.domain
        divider = PartialDivider(
            to_array(torch.stack([row.tensors[i] for row in rows])),
            rows[0].tensors[i].dtype,
            [row.trial.style for row in rows],
            [row.grids[i] for row in rows],
            domain.bounds(i),
            [domain.landmarks(row.trial) for row in rows],
        )
        if len(rows) > 1:  # a lone row may be large, and its copy in float64 is not worth keeping
            self._dividers[i] = divider
        return divider
