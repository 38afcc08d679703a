"""One trial's data for one sample: the tensors, their pieces, and the unsplit result."""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...capture.copies import keep_strides
from ...capture.sample import Sample, Tensors
from ...capture.widen import Precision, Recast, Widening, narrow_dtype
from ...compare.agree import Expected, bulk, differences, largest
from ...compare.rounding import TWIN_TOLERANCE
from ...errors import Refused, attempt
from ...placements.notation import Layout, Layouts, Mesh, replicated, show_layout
from ...placements.partials import Divider, mixes_a_norm
from ...placements.pieces import Array, assemble, split, to_array, to_tensor, wide_dtype
from .domain import Domain
from .trials import BY_NAME, Rng, Trial

Splitter = Callable[[int, Layout], list[torch.Tensor]]


@dataclass(frozen=True, eq=False)
class Witness:
    """The data of one trial for one source."""

    trial: str
    tensors: tuple[torch.Tensor, ...]
    pieces: tuple[tuple[torch.Tensor, ...], ...]  # by input, then by rank


class Draw:
    """Making one runs the unsplit call, and raises what that raises."""

    def __init__(
        self,
        sample: Sample,
        mesh: Mesh,
        trial: Trial,
        tensors: Tensors,
        splitter: Splitter,
        wide: Widening = None,
    ) -> None:
        self.sample, self.mesh, self.trial = sample, mesh, trial
        self.tensors, self.wide, self._splitter = tuple(tensors), wide, splitter
        self._pieces: dict[tuple[int, Layout], list[torch.Tensor]] = {}
        self._magnitudes: dict[tuple[int, Layout], float] = {}
        self.expected = [Expected(output) for output in sample.run(self.tensors, wide=wide)]

    @classmethod
    def of(cls, sample: Sample, mesh: Mesh, witness: Witness) -> "Draw":
        trial = BY_NAME[witness.trial]
        return cls(sample, mesh, trial, witness.tensors, lambda i, _: list(witness.pieces[i]))

    def pieces(self, i: int, layout: Layout) -> list[torch.Tensor]:
        """Each rank's piece of input `i`."""
        if (found := self._pieces.get((i, layout))) is None:
            found = self._pieces[i, layout] = self._splitter(i, layout)
        return found

    def by_rank(self, source: Layouts) -> list[tuple[torch.Tensor, ...]]:
        return list(zip(*[self.pieces(i, layout) for i, layout in enumerate(source)], strict=True))

    def witness(self, source: Layouts) -> Witness:
        pieces = tuple(tuple(self.pieces(i, layout)) for i, layout in enumerate(source))
        return Witness(self.trial.name, self.tensors, pieces)

    @functools.cached_property
    def twin(self) -> "Draw | Refused":
        """The same data and pieces in float64, if the call takes that and keeps its shapes."""
        # Floats that are made from integers, as by a division, stay as narrow as they were.
        if self.sample.traits.eps < 1e-10 or self.sample.traits.promotes_integers:
            return Refused("")
        twin = self._recast(wide_dtype)
        narrow = twin and any(wide_dtype(e.dtype) != e.dtype for e in twin.expected)
        return Refused("") if narrow else twin

    @functools.cached_property
    def other_precision(self) -> "Draw | Refused":
        """The twin; or for float64, which has nothing wider, the same in float32."""
        return self._recast(narrow_dtype) if 0 < self.sample.traits.eps < 1e-10 else self.twin

    def _recast(self, precision: Precision) -> "Draw | Refused":
        tensors = [t.to(precision(t.dtype)) for t in self.tensors]

        def splitter(i: int, layout: Layout) -> list[torch.Tensor]:
            pieces = [t.to(tensors[i].dtype) for t in self.pieces(i, layout)]
            if not any(p.kind == "_NormP" for p in layout):
                return pieces
            # Roots are rounded, so these pieces make up the whole only to their own precision.
            norm = assemble(list(map(to_array, pieces)), layout, self.mesh)
            ratio = np.nan_to_num(to_array(tensors[i]) / norm, nan=1, posinf=1)
            ratios = split(np.asarray(ratio), layout, self.mesh, lambda x, _, count: [x] * count)
            return [t * to_tensor(r, t) for t, r in zip(pieces, ratios, strict=True)]

        mode = functools.partial(Recast, precision, self._arguments_met())
        other = attempt(Draw, self.sample, self.mesh, self.trial, tensors, splitter, mode)
        if isinstance(other, Draw) and _outlines(other.expected) != _outlines(self.expected):
            return Refused("")
        return other

    def _arguments_met(self) -> dict[float, float]:
        """Data or pieces that equal an argument such as 0.3 must still equal it in float64."""
        aimed, met = self.trial.aims_at_arguments, {}
        for tensor in filter(torch.is_floating_point, self.tensors):
            for scalar in self.sample.traits.scalars:
                held = float(torch.tensor(scalar, dtype=torch.float64).to(tensor.dtype))
                if 0 < abs(held) < math.inf and (aimed or (to_array(tensor) == held).any()):
                    met[scalar] = held
        return met

    def arrays(self, source: Layouts) -> list[Array]:
        """All that the call meets: the inputs and their pieces."""
        held = {t for i, layout in enumerate(source) for t in self.pieces(i, layout)}
        return list(map(to_array, held.union(self.tensors)))

    def magnitude(self, source: Layouts) -> float:
        """The largest value that the call meets. Pieces that cancel can dwarf their whole."""
        for i, layout in enumerate(source):
            if (i, layout) not in self._magnitudes:
                held = {self.tensors[i], *self.pieces(i, layout)}
                self._magnitudes[i, layout] = max(largest(to_array(tensor)) for tensor in held)
        return max(self._magnitudes[key] for key in enumerate(source))

    @functools.cached_property
    def unstable(self) -> bool:
        """Whether the data leave the answer open: it changes with precision or memory layout, as
        with an ill-conditioned matrix or the sign of an eigenvector."""
        limit = max(2 * math.sqrt(self.sample.traits.eps), 0.01)
        if self._hangs_on_layout(limit):
            return True
        # In float64 even a small change is no rounding: the plain kernel misreads some strides.
        widest = self if 0 < self.sample.traits.eps < 1e-10 else self.twin
        if widest and widest._hangs_on_layout(TWIN_TOLERANCE):
            return True
        other = self.other_precision
        if not other or not (self.twin or all(map(_fits_float32, self.tensors))):
            return False
        return self._differs_from(other.expected, limit, may_overflow=not self.twin)

    def _hangs_on_layout(self, limit: float) -> bool:
        copies = [t.clone(memory_format=torch.contiguous_format) for t in self.tensors]
        laid_out = attempt(self.sample.run, copies, None, self.wide)
        return not isinstance(laid_out, Refused) and self._differs_from(
            list(map(Expected, laid_out)), limit
        )

    def _differs_from(
        self, results: Sequence[Expected], limit: float, may_overflow: bool = False
    ) -> bool:
        for a, b in zip(self.expected, results, strict=False):
            if a.array.shape != b.array.shape:
                return True
            if a.array.tobytes() == b.array.tobytes():
                continue
            gaps = differences(b.array, a.array)
            if may_overflow and a.array.dtype.kind in "fc":
                gaps = np.where(np.isinf(b.array), 0, gaps)
            if (gaps > limit * np.maximum(bulk([a.array]), np.abs(np.nan_to_num(a.array)))).any():
                return True
        return False


def _outlines(outputs: Sequence[Expected]) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(output.array.shape, output.array.dtype) for output in outputs]


def _fits_float32(tensor: torch.Tensor) -> bool:
    return largest(to_array(tensor)) < 1e38


class Drawer:
    """Makes draws. One depends only on the sample, the seed and the trial's name."""

    def __init__(self, sample: Sample, mesh: Mesh, seed: int) -> None:
        self.sample, self.mesh = sample, mesh
        self.domain = Domain(sample)
        self._bits = np.random.PCG64(seed)
        self._start = self._bits.state
        self._rng = np.random.Generator(self._bits)

    def rng(self, purpose: str) -> Rng:
        """A stream for this purpose, good until the next is asked for. Jumping ahead in one
        generator is ten times as quick as seeding another."""
        self._bits.state = self._start
        self._bits.advance(zlib.crc32(purpose.encode()) * 0x9E3779B97F4A7C15F39CC061 % 2**128)
        return self._rng

    def draw(self, trial: Trial, norms: Sequence[int] = ()) -> Draw | Refused:
        """Refused if the op accepts no version of the data. `norms` are inputs that hold a norm,
        and so cannot be negative."""
        sample, refusal = self.sample, Refused("")
        ranks = [len(meta.shape) for meta in sample.traits.outputs]
        for data in self.domain.candidates(trial, self.rng(trial.data_of or trial.name)):
            if norms:
                data = [(np.abs(x) if i in norms else x, grid) for i, (x, grid) in enumerate(data)]
            tensors = [
                like
                if trial.special == "own" and i not in norms
                else keep_strides(to_tensor(data[i][0], like), like)
                for i, like in enumerate(sample.tensors)
            ]
            splitter = functools.partial(self._split, trial, tensors, [grid for _, grid in data])
            draw = attempt(Draw, sample, self.mesh, trial, tensors, splitter)
            if isinstance(draw, Refused):
                refusal = draw
            elif [e.array.ndim for e in draw.expected] == ranks:
                return draw
        return refusal

    def _split(
        self, trial: Trial, tensors: Tensors, grids: list[float], i: int, layout: Layout
    ) -> list[torch.Tensor]:
        tensor = tensors[i]
        if layout == replicated(self.mesh):
            return [tensor] * math.prod(self.mesh)
        whole = to_array(tensor)
        rng = self._rng
        if any(placement.is_partial for placement in layout):
            rng = self.rng(f"{trial.name}/{i}/{show_layout(layout)}")
        bounds, landmarks = self.domain.bounds(i), self.domain.landmarks(trial)
        divide = Divider(
            trial.style, tensor.dtype, grids[i], rng, bounds, landmarks, mixes_a_norm(layout)
        )
        pieces = split(whole, layout, self.mesh, divide)
        made = {id(whole): tensor}
        for piece in pieces:
            if id(piece) not in made:
                made[id(piece)] = to_tensor(piece, tensor)
        return [made[id(piece)] for piece in pieces]


@functools.lru_cache(maxsize=4096)
def norm_inputs(source: Layouts) -> tuple[int, ...]:
    return tuple(i for i, layout in enumerate(source) if any(p.kind == "_NormP" for p in layout))
