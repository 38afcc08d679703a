"""One trial's data for one sample: the tensors, their pieces, and the unsplit result."""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..errors import describe
from ..internals.trace import storage_span
from ..internals.widen import Widened, Widening
from ..placements.notation import Layout, Layouts, Mesh, replicated, show_layout
from ..placements.partials import Divider
from ..placements.pieces import split, to_array, to_tensor, wide_dtype
from ..samples.sample import Sample, Tensors
from .compare import Expected, Failure, gap_between
from .domain import Domain
from .trials import Rng, Trial, trial_named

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
        self, sample: Sample, name: str, tensors: Tensors, splitter: Splitter, wide: Widening = None
    ) -> None:
        self.sample, self.name, self.tensors, self.wide = sample, name, tuple(tensors), wide
        self._splitter = splitter
        self._pieces: dict[tuple[int, Layout], list[torch.Tensor]] = {}
        self._magnitudes: dict[tuple[int, Layout], float] = {}
        self.expected = [Expected(output) for output in sample.run(self.tensors, wide=wide)]
        self.no_twin_because = ""

    @classmethod
    def of(cls, sample: Sample, witness: Witness) -> "Draw":
        return cls(sample, witness.trial, witness.tensors, lambda i, _: list(witness.pieces[i]))

    def pieces(self, i: int, layout: Layout) -> list[torch.Tensor]:
        """Each rank's piece of input `i`."""
        if (found := self._pieces.get((i, layout))) is None:
            found = self._pieces[i, layout] = self._splitter(i, layout)
        return found

    def by_rank(self, source: Layouts) -> list[tuple[torch.Tensor, ...]]:
        return list(zip(*[self.pieces(i, layout) for i, layout in enumerate(source)], strict=True))

    def witness(self, source: Layouts) -> Witness:
        pieces = tuple(tuple(self.pieces(i, layout)) for i, layout in enumerate(source))
        return Witness(self.name, self.tensors, pieces)

    @functools.cached_property
    def twin(self) -> "Draw | None":
        """The same data and pieces in float64, if the call takes that and keeps its shapes."""
        if self.sample.traits.eps < 1e-10:
            return None

        def widen(tensors: Tensors) -> list[torch.Tensor]:
            return [t.to(wide_dtype(t.dtype)) for t in tensors]

        pieces, wide = self.pieces, functools.partial(Widened, self._arguments_met())
        try:
            twin = Draw(
                self.sample, self.name, widen(self.tensors), lambda *a: widen(pieces(*a)), wide
            )
        except Exception as error:
            self.no_twin_because = describe(error)
            return None
        alike = [(e.array.shape, e.array.dtype) for e in twin.expected] == [
            (e.array.shape, e.array.dtype) for e in self.expected
        ]
        return twin if alike else None

    def _arguments_met(self) -> dict[float, float]:
        """Data or pieces that equal an argument such as 0.3 must still equal it in float64."""
        aimed = trial_named(self.name).aims_at_arguments
        met = {}
        for tensor in filter(torch.is_floating_point, self.tensors):
            for scalar in self.sample.traits.scalars:
                held = float(torch.tensor(scalar, dtype=torch.float64).to(tensor.dtype))
                if 0 < abs(held) < math.inf and (aimed or (to_array(tensor) == held).any()):
                    met[scalar] = held
        return met

    def magnitude(self, source: Layouts) -> float:
        """The largest value that the call meets. Pieces that cancel can dwarf their whole."""
        for i, layout in enumerate(source):
            if (i, layout) not in self._magnitudes:
                held = {self.tensors[i], *self.pieces(i, layout)}
                self._magnitudes[i, layout] = max(Expected(tensor).scale for tensor in held)
        return max(self._magnitudes[key] for key in enumerate(source))

    @functools.cached_property
    def unstable(self) -> bool:
        """Whether the data leave the answer open: it changes with precision or memory layout, as
        with an ill-conditioned matrix or the sign of an eigenvector."""
        limit = 2 * math.sqrt(self.sample.traits.eps)
        others = [self.twin.expected] if self.twin else []
        try:
            copies = [t.clone(memory_format=torch.contiguous_format) for t in self.tensors]
            others.append([Expected(output) for output in self.sample.run(copies)])
        except Exception as error:
            self.no_twin_because = describe(error)
        return any(
            a.array.shape != b.array.shape
            or gap_between(b.array, a.array) > max(limit, 0.01) * a.scale
            for other in others
            for a, b in zip(self.expected, other, strict=False)
        )

    def is_rounding(
        self,
        failure: Failure,
        source: Layouts,
        scale: float,
        retry: Callable[["Draw", float], Failure | None],
        careful: bool = False,
    ) -> bool:
        """Whether a difference in values is only rounding: it all but vanishes in float64.

        `retry` repeats the comparison on another draw with a given relative tolerance.
        """
        eps = self.sample.traits.eps
        if failure.kind not in ("values", "replicas") or not eps:
            return False
        largest = self.magnitude(source)
        if not careful and eps < 1e-4 and 0.01 * max(scale, largest) < failure.gap < math.inf:
            return False
        if self.twin is None:  # allow for sums, and sums of products, that cancel
            cancelled = max(64 * min(eps, 1e-6), 1e-12, 1e-12 * largest) * largest
            return failure.gap <= max(math.sqrt(eps) * scale, cancelled)
        dtypes = [e.dtype for e in self.twin.expected if e.array.dtype.kind in "fc"]
        again = retry(
            self.twin, math.sqrt(max((torch.finfo(d).eps for d in dtypes), default=1e-16))
        )
        if again is None:
            return True
        return again.gap < failure.gap / 1000 < math.inf


def overlaps(tensor: torch.Tensor) -> bool:
    """Whether elements may share memory, as in an expanded tensor."""
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step < reach:
            return True
        reach += (size - 1) * step
    return False


def _keep_strides(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The values in the memory layout of `like`, unless its elements overlap."""
    if values.stride() == like.stride() or overlaps(like):
        return values
    return (
        values.new_zeros(storage_span(like.shape, like.stride()))
        .as_strided(like.shape, like.stride())
        .copy_(values)
    )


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

    def draw(self, trial: Trial, norms: Sequence[int] = ()) -> Draw | None:
        """None if the op accepts no version of the data. `norms` are inputs that hold a norm,
        and so cannot be negative."""
        sample = self.sample
        ranks = [len(meta.shape) for meta in sample.traits.outputs]
        for data in self.domain.candidates(trial, self.rng(trial.data_of or trial.name)):
            data = [
                (np.abs(x), grid) if i in norms else (x, grid) for i, (x, grid) in enumerate(data)
            ]
            tensors = [
                like
                if trial.special == "own" and i not in norms
                else _keep_strides(to_tensor(data[i][0], like), like)
                for i, like in enumerate(sample.tensors)
            ]
            splitter = functools.partial(self._split, trial, tensors, [grid for _, grid in data])
            try:
                draw = Draw(sample, trial.name, tensors, splitter)
            except Exception as error:
                self.domain.last_refusal = describe(error)
                continue
            if [e.array.ndim for e in draw.expected] == ranks:
                return draw
        return None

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
        landmarks = self.domain.landmarks(trial)
        divide = Divider(trial.style, tensor.dtype, grids[i], rng, self.domain.bounds(i), landmarks)
        pieces = split(whole, layout, self.mesh, divide)
        made = {id(whole): tensor}
        for piece in pieces:
            if id(piece) not in made:
                made[id(piece)] = to_tensor(piece, tensor)
        return [made[id(piece)] for piece in pieces]


def norm_inputs(source: Layouts) -> tuple[int, ...]:
    return tuple(i for i, layout in enumerate(source) if any(p.kind == "_NormP" for p in layout))
