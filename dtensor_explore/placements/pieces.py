"""Splitting an array into the pieces that ranks hold, and putting them together.

Ranks are numbered row by row over the mesh. Arithmetic is in NumPy at full width, which is
quick on small arrays and adds no rounding of its own.

The pieces of a partial reduce back exactly. `PartialDivider` makes those of several trials at once:
they are stacked on dim 0, and each row has its own style and grid.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .notation import Layout, Mesh, Placement, R, shard

Array = np.ndarray[Any, Any]
Shape = tuple[int, ...]
Divide = Callable[[Array, Placement, int], list[Array]]

_COMBINE: dict[str, Any] = {
    "sum": np.add,
    "avg": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "product": np.multiply,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def wide_dtype(dtype: torch.dtype, least: torch.dtype = torch.float64) -> torch.dtype:
    """The dtype with at least the precision of `least`. Integers and booleans stay as they are."""
    if dtype.is_complex:
        return dtype if dtype.itemsize > 2 * least.itemsize else least.to_complex()
    return least if dtype.is_floating_point and dtype.itemsize < least.itemsize else dtype


def to_array(tensor: torch.Tensor) -> Array:
    """Its values, with floats at full width."""
    if tensor.dtype == torch.float32:  # the usual case, for which NumPy's cast is quicker
        return tensor.numpy(force=True).astype(np.float64)
    return tensor.to(wide_dtype(tensor.dtype)).numpy(force=True)


def to_tensor(array: Array, like: torch.Tensor) -> torch.Tensor:
    """A new contiguous tensor with the dtype and device of `like`."""
    if not array.size:  # NumPy would lend it strides of zero
        return torch.empty(array.shape, dtype=like.dtype, device=like.device)
    if like.dtype == torch.float32 and like.is_cpu:
        return torch.from_numpy(np.array(array, np.float32, order="C"))
    exact = torch.from_numpy(np.array(array, order="C"))
    made = exact.to(like.dtype)
    if like.dtype == torch.bfloat16 and exact.isnan().any():
        nan = exact.isnan()
        # This cast gives a NaN either sign, by its position, and signbit would see that.
        made.view(torch.int16)[nan] = torch.where(exact.signbit(), -0x40, 0x7FC0)[nan].short()
    return made.to(like.device)


def _chunks(items: Sequence[int], count: int) -> list[Sequence[int]]:
    step = -(-len(items) // count)
    return [items[i * step : (i + 1) * step] for i in range(count)]


@functools.lru_cache(maxsize=1024)
def shard_indices(size: int, placement: Placement, count: int) -> tuple[Array, ...]:
    """The indices that each rank holds: as torch.chunk, with empty shards at the tail."""
    blocks = [_chunks(block, count) for block in _chunks(range(size), int(placement.factor))]
    return tuple(
        np.array([i for block in blocks for i in block[rank]], dtype=np.int64)
        for rank in range(count)
    )


def coordinates(mesh: Mesh) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, mesh)))


def held_indices(size: int, dim: int, layout: Layout, mesh: Mesh, rank: int) -> Array:
    """The global indices along one dim that a rank holds."""
    held = np.arange(size)
    for placement, count, at in zip(layout, mesh, np.unravel_index(rank, mesh), strict=True):
        if placement.is_shard and placement.dim == dim:
            held = held[shard_indices(len(held), placement, count)[at]]
    return held


@functools.lru_cache(maxsize=8192)
def local_shapes(shape: Shape, layout: Layout, mesh: Mesh) -> tuple[Shape, ...] | None:
    """The shape that each rank holds, or None if the layout shards a dim that is not there."""
    shapes = [tuple(shape)]
    for placement, count in zip(layout, mesh, strict=True):
        dim = placement.dim
        if not placement.is_shard:
            shapes = [held for held in shapes for _ in range(count)]
        elif 0 <= dim < len(shape):
            shapes = [
                (*held[:dim], len(indices), *held[dim + 1 :])
                for held in shapes
                for indices in shard_indices(held[dim], placement, count)
            ]
        else:
            return None
    return tuple(shapes)


@functools.lru_cache(maxsize=4096)
def stacked_layout(layout: Layout) -> Layout:
    """The same layout, for tensors that are stacked on a new dim 0."""
    return tuple(p._replace(dim=p.dim + 1) if p.is_shard else p for p in layout)


def split(array: Array, layout: Layout, mesh: Mesh, divide: Divide | None = None) -> list[Array]:
    """Each rank's piece. `divide` makes the pieces of a partial; replicas are one object."""

    def parts(piece: Array, placement: Placement, count: int) -> list[Array]:
        if placement.is_shard:
            held = shard_indices(piece.shape[placement.dim], placement, count)
            return [piece.take(indices, placement.dim) for indices in held]
        if placement.kind in ("R", "MaskP") or count == 1:
            return [piece] * count  # an index is masked only once it meets its table
        assert divide is not None
        return divide(piece, placement, count)

    pieces = parts(array, layout[0], mesh[0])
    for placement, count in zip(layout[1:], mesh[1:], strict=True):
        distinct = {id(piece): piece for piece in pieces}
        divided = {key: parts(piece, placement, count) for key, piece in distinct.items()}
        pieces = [part for piece in pieces for part in divided[id(piece)]]
    return pieces


def combine(parts: Sequence[Array], placement: Placement) -> Array:
    """The whole, from the parts along one mesh dim."""
    if placement.kind == "R":
        return parts[0]
    if placement.is_shard:
        joined = np.concatenate(parts, placement.dim)
        if placement.kind == "S":
            return joined
        order = shard_indices(joined.shape[placement.dim], placement, len(parts))
        return joined.take(np.argsort(np.concatenate(order)), placement.dim)
    if placement.kind == "_NormP":
        powers = [np.power(part, placement.factor) for part in parts]
        return np.asarray(np.power(functools.reduce(np.add, powers), 1 / placement.factor))
    total = functools.reduce(_COMBINE[placement.op], parts)
    if placement.op != "avg":
        return np.asarray(total)
    if np.isinf(total).any():  # the sum may overflow where the mean does not
        return np.where(
            np.isinf(total), sum(part / len(parts) for part in parts), total / len(parts)
        )
    return np.asarray(total / len(parts))


def assemble(
    pieces: Sequence[Array],
    layout: Layout,
    mesh: Mesh,
    combine: Callable[[Sequence[Array], Placement], Array] = combine,
) -> Array:
    """The inverse of `split`, for pieces whose shapes are the layout's `local_shapes`."""
    for placement, count in zip(reversed(layout), reversed(mesh), strict=True):
        pieces = [combine(pieces[i : i + count], placement) for i in range(0, len(pieces), count)]
    return pieces[0]


@functools.lru_cache(maxsize=1024)
def replica_pairs(layout: Layout, mesh: Mesh) -> tuple[tuple[int, int], ...]:
    """Pairs of ranks that must hold the same values."""
    first: dict[tuple[int, ...], int] = {}
    pairs = []
    for rank, coordinate in enumerate(coordinates(mesh)):
        key = tuple(at for at, p in zip(coordinate, layout, strict=True) if p.kind != "R")
        if first.setdefault(key, rank) != rank:
            pairs.append((first[key], rank))
    return tuple(pairs)


def _split_along_mesh_dim(pieces: Sequence[Array], placement: Placement, ranks: int) -> list[Array]:
    """The pieces after one more mesh dim."""
    if placement == R:
        return [piece for piece in pieces for _ in range(ranks)]
    return [
        piece.take(indices, placement.dim)
        for piece in pieces
        for indices in shard_indices(piece.shape[placement.dim], placement, ranks)
    ]


def index_array(shape: Sequence[int]) -> Array:
    """An array in which each element is its own flat index."""
    return np.arange(math.prod(shape)).reshape(tuple(shape))


def _shards_to_try(pieces: Sequence[Array], owned: Array, shape: Shape) -> Iterator[Placement]:
    """The ways to shard these pieces of an output that may suit, the plain ones first.

    `owned` says for each piece which indices the first of its ranks holds. Under `_S` that rank
    has one run of elements in each block, so the runs along a dim give the number of blocks.
    """
    yield from map(shard, range(len(shape)))
    for dim, size in enumerate(shape):
        counts = set()
        for piece, own in zip(pieces, owned, strict=True):
            if piece.size:
                line = own[np.moveaxis(piece, dim, -1)[(0,) * (piece.ndim - 1)]]
                runs = int(line[0]) + np.count_nonzero(line[1:] & ~line[:-1])
                counts |= {int(runs), len(line)}
        # A block for each element is left out: it would put the whole tensor on the first rank.
        for blocks in sorted(count for count in counts if 2 <= count <= size // 2):
            yield Placement("_S", dim, factor=blocks)


def layouts_needing_no_move(
    indices_in: Array, indices_out: Array, source: Layout, mesh: Mesh
) -> Iterator[Layout]:
    """The output layouts that ask of each rank only elements that it holds, plain ones first.

    The arrays are the input and the output, with the input's flat indices as their values.
    """

    def extend(layout: Layout, held: list[Array], wanted: list[Array]) -> Iterator[Layout]:
        if len(layout) == len(mesh):
            yield layout
            return
        given = source[len(layout)]
        ranks = mesh[len(layout)]
        if not given.is_shard or ranks == 1:
            yield from extend((*layout, R if given.is_shard else given), held, wanted)
            return
        held = _split_along_mesh_dim(held, given, ranks)
        owned = np.zeros((len(held), indices_in.size), dtype=bool)
        for own, piece in zip(owned, held, strict=True):
            own[piece] = True
        for placement in _shards_to_try(wanted, owned[::ranks], indices_out.shape):
            parts = _split_along_mesh_dim(wanted, placement, ranks)
            if all(own[part].all() for own, part in zip(owned, parts, strict=True)):
                yield from extend((*layout, placement), held, parts)

    return extend((), [indices_in], [indices_out])


REACH = 32  # how many grid steps data and noise stray from zero


@dataclass(frozen=True)
class PartialStyle:
    """How a trial divides values."""

    shares: str = "mixed"  # of a sum: equal, unequal (of one sign) or mixed
    owner: str = "random"  # of a min or max: all, first, last or random
    spread: float = 1  # scales the noise
    zero_losers: bool = False  # the other pieces of a min or max are zero where they can be
    landmark_losers: bool = False  # or they are the nearest landmark that loses


def grid_of(array: Array) -> float:
    """A power of two that suits the magnitude of these values."""
    if array.dtype.kind not in "fc":
        return 1
    magnitudes = np.abs(array[np.isfinite(array)])
    largest = float(magnitudes.max()) if magnitudes.size else 0.0
    return min(0.25, 2.0 ** math.ceil(math.log2(largest) - 4)) if largest > 1e-30 else 0.25


class PartialDivider:
    """Splits one input of several trials into the ranks' pieces."""

    def __init__(
        self,
        stack: Array,
        dtype: torch.dtype,
        styles: Sequence[PartialStyle],
        grids: Sequence[float],
        bounds: tuple[int, int] | None = None,
        landmarks: Sequence[tuple[float, ...]] = (),
    ) -> None:
        """Integer pieces stay within `bounds`, both included. `landmarks` has, for each row, the
        values that the losing pieces of a min or max often take."""
        self._stack, self._dtype, self._bounds = stack, dtype, bounds

        def column(values: Sequence[object]) -> Array:
            return np.array(values).reshape(-1, *[1] * (stack.ndim - 1))

        self._grid = column(grids)
        self._spread = column([style.spread for style in styles])
        self._shares = column(
            [{"mixed": 0, "equal": 1, "unequal": 0.5}[style.shares] for style in styles]
        )
        self._all_own = column([style.owner == "all" for style in styles])
        self._last_owns = column([style.owner == "last" for style in styles])
        self._any_owns = column([style.owner == "random" for style in styles])
        self._zero_losers = column([style.zero_losers for style in styles])
        self._landmark_losers = column([style.landmark_losers for style in styles])
        self._rows_by_landmarks = {
            values: [row for row, own in enumerate(landmarks) if own == values]
            for values in dict.fromkeys(landmarks)
            if values
        }

    def split(self, layout: Layout, mesh: Mesh, rng: np.random.Generator) -> list[Array]:
        """Each rank's pieces, stacked as the input is. Replicas are one object."""
        self._rng = rng
        partials = {placement for placement in layout if placement.is_partial}
        mixes_a_norm = len(partials) > 1 and any(p.kind == "_NormP" for p in partials)
        divide = self._proportions if mixes_a_norm else self._fitting_pieces
        return split(self._stack, stacked_layout(layout), mesh, divide)

    def _fitting_pieces(self, x: Array, placement: Placement, count: int) -> list[Array]:
        """Where the dtype would change the pieces or overflow in their sum, the plainest ones."""
        pieces = self._pieces(x, placement, count)
        if x.dtype.kind not in "fc" or placement.kind == "_NormP" or self._dtype_holds_any_pieces:
            return pieces
        like = torch.empty(0, dtype=self._dtype)
        held = [to_array(to_tensor(piece, like)) for piece in pieces]
        back = combine(held, placement)
        fits = (back == x) | (np.isnan(back) & np.isnan(x))
        if placement.op in ("sum", "avg"):
            fits &= ~np.isfinite(x) | (sum(map(np.abs, held)) <= torch.finfo(self._dtype).max)
        if fits.all():
            return held
        idle = {"sum": np.zeros_like(x), "product": np.ones_like(x)}.get(placement.op, x)
        plain = self._rotated_to_owner([x, *[idle] * (count - 1)])
        return [np.where(fits, a, b) for a, b in zip(held, plain, strict=True)]

    @functools.cached_property
    def _dtype_holds_any_pieces(self) -> bool:
        """Whether the dtype holds any pieces that these values can get."""
        if self._dtype not in (torch.float32, torch.float64):
            return False
        sizes = np.abs(self._stack[np.isfinite(self._stack)])
        return bool(((sizes < 1e30) & ((sizes > 1e-30) | (sizes == 0))).all())

    def _proportions(self, x: Array, placement: Placement, count: int) -> list[Array]:
        """Fixed multiples of x, which reduce to it over several mesh dims in any order."""
        if placement.op == "product":
            return [x, *[np.ones_like(x)] * (count - 1)]
        weights = [1.0 + rank * (self._shares != 1) for rank in range(count)]
        return [x * (weight / combine(weights, placement)) for weight in weights]

    def _pieces(self, x: Array, placement: Placement, count: int) -> list[Array]:
        if placement.kind == "_NormP":
            return self._norm(x, placement.factor, count)
        op = placement.op
        if x.dtype == bool and op == "avg":  # only equal booleans have a boolean for their mean
            return [x] * count
        if x.dtype == bool:
            op = {"sum": "bor", "max": "bor", "min": "band", "product": "band"}.get(op, op)
        if op == "sum":
            return self._sum(x, count)
        if op == "product":
            return self._product(x, count)
        if op == "bxor":
            masks = [self._bits(x) for _ in range(count - 1)]
            return [*masks, functools.reduce(np.bitwise_xor, masks, x)]
        if op == "avg":
            return [np.where(self._all_own, x, piece) for piece in self._average(x, count)]
        owner = self._owner(x, count)
        # Each element has one loser fewer than there are ranks.
        losers = [self._discarded_values(x, op) for _ in range(count - 1)]
        pieces = []
        for rank in range(count):
            loser = losers[0]
            if count > 2:
                loser = np.where(owner < rank, losers[rank - 1], losers[rank % (count - 1)])
            pieces.append(np.where((owner == rank) | self._all_own, x, loser))
        return pieces

    def _steps(self, x: Array, positive: bool = False) -> Array:
        """Random multiples of the grid, within the trial's reach."""
        spread = self._spread
        if x.dtype.kind != "f":  # narrow integers must not come near overflow
            spread = (np.minimum(spread, 1) if x.itemsize < 4 else spread) / 4
        reach = np.maximum(1, np.floor(REACH * spread))
        low = 1 if positive else -reach
        return np.asarray(
            np.floor(self._rng.random(x.shape) * (reach + 1 - low) + low) * self._grid
        )

    def _bits(self, x: Array) -> Array:
        return np.asarray(self._rng.random(x.shape) * (2 if x.dtype == bool else 64) // 1, x.dtype)

    def _owner(self, x: Array, count: int) -> Array:
        """For each element, the rank that holds the deciding piece."""
        drawn = np.floor(self._rng.random(x.shape) * count)
        return np.where(self._any_owns, drawn, self._last_owns * (count - 1))

    def _limits(self) -> tuple[float, float]:
        if self._dtype.is_floating_point:
            return -math.inf, math.inf
        return self._bounds or (torch.iinfo(self._dtype).min, torch.iinfo(self._dtype).max)

    def _discarded_values(self, x: Array, op: str) -> Array:
        """Values that the reduction discards in favour of x."""
        if op in ("bor", "band"):
            first, second = self._bits(x), self._bits(x)  # so that most losers differ from x
            return x & first & second if op == "bor" else x | first | second
        gap = self._steps(x, positive=True) * (1 if op == "min" else -1)
        loses = np.less if op == "max" else np.greater
        if self._bounds is None and self._zero_losers.any():
            to_zero = self._zero_losers & loses(0, x) & np.isfinite(x)
            gap = np.where(to_zero, -x.astype(float), gap)
        if x.dtype.kind == "f":
            # Beside a large value, a small gap would round away.
            least = np.where(np.isfinite(x), np.abs(x), 0) * torch.finfo(self._dtype).eps
            gap = np.copysign(np.maximum(np.abs(gap), least), gap)
            # Beside an infinity, even a large value loses.
            loser = np.where(np.isinf(x) & loses(gap, x), gap * -256, x + gap)
        else:
            low, high = self._limits()
            moved = x + gap.astype(np.int64).astype(x.dtype)
            loser = np.where(loses(moved, x) & (low <= moved) & (moved <= high), moved, x)
        for landmarks, rows in self._rows_by_landmarks.items():
            marks = self._values_near_landmarks(
                x[rows], gap[rows], op, landmarks, self._landmark_losers[rows]
            )
            loser[rows] = np.where(loses(marks, x[rows]), marks, loser[rows])
        return loser

    def _values_near_landmarks(
        self, x: Array, gap: Array, op: str, landmarks: tuple[float, ...], nearest: Array
    ) -> Array:
        """Losing pieces at or beside the landmarks; x itself where there is to be none."""
        low, high = self._limits()
        dice = self._rng.random((3, *x.shape))
        marks = np.array(landmarks)[(dice[0] * len(landmarks)).astype(int)]
        marks = marks + (dice[1] < 1 / 3) * gap
        usable = (low <= marks) & (marks <= high) & (dice[2] < 0.75) & ~nearest
        marks = np.where(usable, marks.astype(x.dtype), x)
        if not nearest.any():
            return marks
        loses = np.less if op == "max" else np.greater
        for value in sorted(landmarks, reverse=op == "min"):
            if low <= value <= high:
                exact = np.asarray(value).astype(x.dtype)
                marks = np.where(nearest & loses(exact, x), exact, marks)
        return marks

    def _sum(self, x: Array, count: int) -> list[Array]:
        if x.dtype.kind == "c":
            parts = zip(self._sum(x.real, count), self._sum(x.imag, count), strict=True)
            return [np.stack(pair, -1).view(np.complex128)[..., 0] for pair in parts]
        signed = x.dtype.kind == "f" or (x.dtype.kind == "i" and self._bounds is None)
        noisy = (self._shares == 0) & signed
        others = [self._summand(x, count, noisy) for _ in range(count - 1)]
        room = np.abs(x.astype(np.float64)) + sum(map(np.abs, others))
        if x.dtype.kind != "f":
            # A float cannot tell int64's largest values from those that overflow.
            fits = ~noisy | (room <= min(self._limits()[1], 2**62))
            others = [np.where(fits, other, 0).astype(x.dtype) for other in others]
            return [*others, x - sum(others[1:], others[0])]
        pieces = [*others, x - sum(others)]
        info = torch.finfo(self._dtype)
        steps = x / self._grid
        exact = room <= np.minimum(self._grid * (2 / info.eps), info.max) / count
        exact &= (np.floor(steps) == steps) & (steps * self._grid == x)
        exact |= noisy & ~np.isfinite(x)  # NaN and inf absorb any noise
        if exact.all():
            return pieces
        # Off the grid, 2x and -x still add up without rounding, in any order.
        safe = np.abs(x) < info.max / (2 * count)
        doubled = [np.where(safe, 2 * x, x), np.where(safe, -x, 0)]
        dealt = self._rotated_to_owner([*doubled, *[np.zeros_like(x)] * (count - 2)])
        return [np.where(exact, a, b) for a, b in zip(pieces, dealt, strict=True)]

    def _summand(self, x: Array, count: int, noisy: Array) -> Array:
        """Noise in the noisy rows. In the others a part of x, with its sign and at most an equal
        share."""
        if noisy.all():
            return self._steps(x)
        drawn = np.ceil(self._rng.random(x.shape) * 4) / 4
        fraction = np.where(self._shares == 0, drawn, self._shares)
        share = np.trunc(x * fraction / count / self._grid) * self._grid
        return np.where(noisy, self._steps(x), share)

    def _average(self, x: Array, count: int) -> list[Array]:
        pieces = [piece * count for piece in self._sum(x, count)]
        if count.bit_count() == 1:
            return pieces
        # Three times a value may not fit the dtype, but twice does.
        like = torch.empty(0, dtype=self._dtype)
        exact = np.all([to_array(to_tensor(piece, like)) == piece for piece in pieces], 0)
        plain = self._rotated_to_owner([2 * x, np.zeros_like(x), *[x] * (count - 2)])
        return [np.where(exact, a, b) for a, b in zip(pieces, plain, strict=True)]

    def _rotated_to_owner(self, pieces: list[Array]) -> list[Array]:
        """The pieces, rotated for each element so that its owner gets the first."""
        stacked = np.stack(pieces)
        count = len(pieces)
        owner = self._owner(pieces[0], count).astype(int)[None]
        return [np.take_along_axis(stacked, (rank - owner) % count, 0)[0] for rank in range(count)]

    def _product(self, x: Array, count: int) -> list[Array]:
        choices = {"u": [1], "i": [1, -1]}.get(x.dtype.kind, [1, -1, 2, -0.5])
        factors = [self._rng.choice(choices, x.shape) for _ in range(count - 1)]
        rest = x / math.prod(factors) if x.dtype.kind in "fc" else x * math.prod(factors)
        return self._rotated_to_owner([np.asarray(piece, x.dtype) for piece in (rest, *factors)])

    def _norm(self, x: Array, order: float, count: int) -> list[Array]:
        weights = np.where(self._shares == 1, 1.0, self._rng.random((count, *x.shape)) + 0.125)
        return list(x * (weights / weights.sum(0)) ** (1 / order))
