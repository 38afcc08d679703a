"""The local tensors that ranks hold, and whether they amount to a call's result on full tensors."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from ..calls.facts import is_inexact
from ..errors import Refused, attempt
from ..placements.notation import (
    Layout,
    Mesh,
    R,
    partial,
    replicated,
    show_layout,
    why_not_reducible,
)
from ..placements.pieces import (
    Array,
    Shape,
    assemble,
    coordinates,
    local_shapes,
    stacked_layout,
    to_array,
    to_tensor,
)
from ..torchapi.convert import (
    DTensorSpec,
    is_dtensor,
    masks_of,
    our_layout,
    raw_local,
    spec_of,
    wait_for_tensor,
)
from ..torchapi.modes import unwatched
from .arrays import (
    AGREEMENT,
    DIFFERS,
    Comparison,
    Expected,
    allowance_of_long_sums,
    both_non_finite,
    compare_arrays,
    difference,
    largest_value,
    plainly_agrees,
    typical_magnitude,
    worst_comparison,
)
from .noise import PROBES, NoiseMeter, Results, distances, eps_of, is_half_precision


class Submesh(NamedTuple):
    """Where a DTensor lives, if not on the world's own mesh."""

    shape: Mesh
    ranks: tuple[int, ...]
    layout: Layout


class LocalPiece(NamedTuple):
    """What one rank holds of a tensor, and what the DTensor says about the whole."""

    local: torch.Tensor
    layout: Layout  # over the world's mesh
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    local_stride: tuple[int, ...]
    dtype: torch.dtype
    submesh: Submesh | None = None
    is_plain: bool = False  # whether it is no DTensor

    @property
    def order_differs(self) -> bool:
        """Whether the DTensor reports a stride order that its local tensor lacks."""
        if self.stride == self.local_stride or len(self.stride) != len(self.local_stride):
            return False
        if not self.local.numel():
            return False
        dims = [d for d, size in enumerate(self.local.shape) if size > 1]
        return any(
            (self.stride[a] - self.stride[b]) * (self.local_stride[a] - self.local_stride[b]) < 0
            for a, b in itertools.combinations(dims, 2)
        )


def _layout_on_world_mesh(submesh: Submesh, mesh: Mesh) -> Layout:
    """Each dim of the world's mesh gets the placement of the submesh dim that runs along it."""
    at = np.array(np.unravel_index(submesh.ranks, mesh)).reshape(len(mesh), *submesh.shape)
    dims = range(len(submesh.shape))
    return tuple(
        next((submesh.layout[d] for d in dims if np.ptp(along, axis=d).any()), R) for along in at
    )


def local_piece_of_spec(
    local: torch.Tensor, spec: DTensorSpec, own_mesh: DeviceMesh, copy: bool
) -> LocalPiece:
    local = wait_for_tensor(local)
    layout = our_layout(spec)
    masks = [mask for mask in masks_of(spec) if mask.data is not None]
    with unwatched():
        values = local.detach().clone() if copy or masks else local.detach()
        for mask in masks:
            mask.apply_mask(values)
        submesh = None
        if spec.mesh is not own_mesh:
            ranks = tuple(spec.mesh.mesh.flatten().tolist())
            in_order = ranks == tuple(range(own_mesh.size()))
            if not in_order or tuple(spec.mesh.shape) != tuple(own_mesh.shape):
                submesh = Submesh(tuple(spec.mesh.shape), ranks, layout)
                layout = _layout_on_world_mesh(submesh, tuple(own_mesh.shape))
    stride = local.stride() if local.layout == torch.strided else ()
    meta = spec.tensor_meta
    return LocalPiece(
        values, layout, tuple(meta.shape), tuple(meta.stride), stride, meta.dtype, submesh
    )


def local_piece_of(tensor: torch.Tensor, own_mesh: DeviceMesh, copy: bool) -> LocalPiece:
    """A plain tensor is taken for a replica. `copy` keeps the values from later writes."""
    if is_dtensor(tensor):
        piece = local_piece_of_spec(raw_local(tensor), spec_of(tensor), own_mesh, copy)
        told = (tensor.shape, tensor.stride(), tensor.dtype)  # the wrapper's word counts
        if told != (piece.shape, piece.stride, piece.dtype):
            return piece._replace(shape=tuple(told[0]), stride=told[1], dtype=told[2])
        return piece
    plain = wait_for_tensor(tensor)
    with unwatched():
        values = plain.detach().clone() if copy else plain.detach()
    stride = plain.stride() if plain.layout == torch.strided else ()
    layout = replicated(tuple(own_mesh.shape))
    return LocalPiece(
        values, layout, tuple(plain.shape), stride, stride, plain.dtype, is_plain=True
    )


def holders_of_full_tensor(
    pieces: Sequence[LocalPiece], mesh: Mesh
) -> list[tuple[list[LocalPiece], Layout, Mesh]]:
    """Each set of ranks that holds the whole tensor between them."""
    if pieces[0].submesh is None:
        return [(list(pieces), pieces[0].layout, mesh)]
    found = dict.fromkeys(piece.submesh for piece in pieces if piece.submesh)
    return [
        ([pieces[r] for r in submesh.ranks], submesh.layout, submesh.shape) for submesh in found
    ]


def full_tensors(pieces: Sequence[LocalPiece], mesh: Mesh) -> list[Array] | None:
    """The tensor that each set of ranks holds; None if the pieces contradict their placement."""
    found = []
    for members, layout, shape in holders_of_full_tensor(pieces, mesh):
        if local_shapes(members[0].shape, layout, shape) != tuple(
            piece.local.shape for piece in members
        ):
            return None
        if why_not_reducible(members[0].local.dtype, layout):
            return None
        found.append(assemble([to_array(piece.local) for piece in members], layout, shape))
    return found


@functools.lru_cache(maxsize=8192)
def compare_shapes(
    shapes: tuple[Shape, ...], shape: Shape, layout: Layout, mesh: Mesh
) -> Comparison:
    """Whether these are the local shapes of a tensor with that global shape and layout."""
    wanted = local_shapes(shape, layout, mesh)
    if wanted == shapes:
        return AGREEMENT
    what = f"{show_layout(layout)} of shape {list(shape)}"
    if wanted is None:
        return difference("shape", f"{what} shards a dim that is not there")
    rank = next(rank for rank, held in enumerate(shapes) if held != wanted[rank])
    text = f"rank {rank} holds shape {list(shapes[rank])}, but {what} needs {list(wanted[rank])}"
    return difference("shape", text)


@functools.lru_cache(maxsize=1024)
def replica_groups(layout: Layout, mesh: Mesh) -> tuple[tuple[int, ...], ...]:
    """Each group holds the whole tensor. It names, for each rank, the one that stands in for it."""
    ranks = {coordinate: rank for rank, coordinate in enumerate(coordinates(mesh))}
    copies = [count if p.kind == "R" else 1 for p, count in zip(layout, mesh, strict=True)]
    groups = []
    for chosen in coordinates(tuple(copies)):
        group = []
        for coordinate in ranks:
            places = zip(layout, chosen, coordinate, strict=True)
            group.append(ranks[tuple(new if p.kind == "R" else old for p, new, old in places)])
        groups.append(tuple(group))
    return tuple(groups)


def compare_pieces(
    pieces: Sequence[Array],
    layout: Layout,
    mesh: Mesh,
    expected: Expected,
    of_partials: bool = False,
) -> Comparison:
    """Compare each rank's piece, read by this layout, with a result of the reference.

    `of_partials` says that the ranks' inputs were partials.
    """
    shapes = tuple([piece.shape for piece in pieces])
    comparison = compare_shapes(shapes, expected.array.shape, layout, mesh)
    if comparison.differs:
        return comparison
    why = why_not_reducible(expected.dtype, layout)
    if why:
        return difference("placement", why)
    of_partials = of_partials or any(placement.is_partial for placement in layout)
    with np.errstate(all="ignore"):
        return worst_comparison(_comparisons(pieces, layout, mesh, expected, of_partials))


def _comparisons(
    pieces: Sequence[Array], layout: Layout, mesh: Mesh, expected: Expected, of_partials: bool
) -> Iterator[Comparison]:
    """First the replicas with each other, then each distinct one with the reference."""
    first, *others = replica_groups(layout, mesh)
    wholes = [full_tensor_and_summands([pieces[rank] for rank in first], layout, mesh)]
    for group in others:
        unequal = [
            (a, b)
            for a, b in zip(first, group, strict=True)
            if not _same_bytes(pieces[a], pieces[b])
        ]
        if not unequal:
            continue
        whole, summands = full_tensor_and_summands([pieces[rank] for rank in group], layout, mesh)
        wholes.append((whole, summands))
        comparison = compare_arrays(whole, expected, summands, of_partials, want=wholes[0][0])
        if comparison.differs:
            yield replicas_differ(*unequal[0])._replace(
                gaps=comparison.gaps, allowed=comparison.allowed
            )
    out_of_range = _out_of_range(pieces, layout, mesh, expected.dtype)
    for whole, summands in wholes:
        yield compare_arrays(whole, expected, summands, of_partials, out_of_range=out_of_range)


def _out_of_range(
    pieces: Sequence[Array], layout: Layout, mesh: Mesh, dtype: torch.dtype
) -> Array | None:
    """For a product, the elements with a factor that may have overflowed or underflowed."""
    if pieces[0].dtype.kind not in "fc" or not any(p.op == "product" for p in layout):
        return None
    odd = [np.asarray(~np.isfinite(x) | (np.abs(x) < torch.finfo(dtype).tiny)) for x in pieces]
    return assemble(odd, tuple(partial("max") if p.is_partial else p for p in layout), mesh)


def replicas_differ(a: int, b: int) -> Comparison:
    text = f"ranks {a} and {b} should be replicas but differ"
    return Comparison(DIFFERS, "replicas", text, pair=(a, b))


def _same_bytes(a: Array, b: Array) -> bool:
    return a is b or a.tobytes() == b.tobytes()


def full_tensor_and_summands(
    pieces: Sequence[Array], layout: Layout, mesh: Mesh
) -> tuple[Array, Array | None]:
    """The whole; and if it is a sum of floats, the total size of what was added up."""
    whole = assemble(pieces, layout, mesh)
    if whole.dtype.kind not in "fc" or not any(p.op in ("sum", "avg") for p in layout):
        return whole, None
    return whole, assemble([np.abs(piece) for piece in pieces], layout, mesh)


class Screened(NamedTuple):
    """For results that are stacked on dim 0, what can be said of each row without measuring noise."""

    agrees: Array
    may_differ: Array  # a row that is neither is undecided, as its pieces met inf or NaN


def screen_rows(
    pieces: Sequence[Array],
    layout: Layout,
    mesh: Mesh,
    want: Array,
    dtype: torch.dtype,
    of_partials: bool,
) -> Screened:
    """The answers of `compare_pieces` that need no noise, for all rows at once."""
    layout = stacked_layout(layout)
    first, *others = replica_groups(layout, mesh)
    groups = [first]
    for group in others:
        if not all(_same_bytes(pieces[a], pieces[b]) for a, b in zip(first, group, strict=True)):
            groups.append(group)
    agrees = np.ones(len(want), bool)
    may_differ = np.zeros(len(want), bool)
    for group in groups:
        own = [pieces[rank] for rank in group]
        whole = assemble(own, layout, mesh)
        if _same_bytes(whole, want):
            continue
        apart = ~plainly_agrees(whole, want, dtype)
        if apart.any() and dtype.itemsize >= 4:
            apart &= ~_within_rounding_of_summands(own, layout, mesh, want, dtype)
        agrees &= ~apart.reshape(len(want), -1).any(1)
        if of_partials or any(placement.is_partial for placement in layout):
            apart &= ~both_non_finite(whole, want)
        may_differ |= apart.reshape(len(want), -1).any(1)
    return Screened(agrees, may_differ)


def _within_rounding_of_summands(
    pieces: Sequence[Array], layout: Layout, mesh: Mesh, want: Array, dtype: torch.dtype
) -> Array:
    """By element of a stack. Pieces that cancel were each rounded at their own size."""
    whole, summands = full_tensor_and_summands(pieces, layout, mesh)
    if summands is None:
        return np.zeros(want.shape, bool)
    sizes = np.abs(want).reshape(len(want), -1)
    low = np.sort(sizes, 1)[:, sizes.shape[1] // 4].reshape(-1, *[1] * (want.ndim - 1))
    ceiling = math.sqrt(eps_of(dtype)) * np.maximum(np.abs(want), low)
    allowed = np.minimum(2 * eps_of(dtype) * summands, ceiling)
    return np.asarray(np.isfinite(allowed) & (np.abs(whole - want) <= allowed))


def compare_local_pieces(
    pieces: Sequence[LocalPiece], expected: Expected, mesh: Mesh, of_partials: bool = False
) -> Comparison:
    """Compare what each rank holds of one DTensor, or of one plain tensor, with the reference."""
    shape = tuple(expected.tensor.shape)
    for rank, piece in enumerate(pieces):
        if piece.layout != pieces[0].layout:
            return difference("placement", f"ranks 0 and {rank} disagree about its placement")
        if piece.shape != shape:
            return difference("shape", f"its shape is {list(piece.shape)}, not {list(shape)}")
        for dtype in (piece.dtype, piece.local.dtype):
            if dtype != expected.dtype:
                return difference("dtype", f"rank {rank} has dtype {dtype}, not {expected.dtype}")
    return worst_comparison(
        compare_pieces(
            [to_array(local_piece.local) for local_piece in members],
            layout,
            sizes,
            expected,
            of_partials,
        )
        for members, layout, sizes in holders_of_full_tensor(pieces, mesh)
    )


def compare_move(
    before: Sequence[LocalPiece], after: Sequence[LocalPiece], mesh: Mesh
) -> Comparison:
    """Compare a tensor after a redistribution with itself before. Only adding pieces up rounds."""
    members, layout, sizes = holders_of_full_tensor(before, mesh)[0]
    pieces = [to_array(piece.local) for piece in members]
    misshapen = compare_shapes(tuple(x.shape for x in pieces), before[0].shape, layout, sizes)
    if misshapen.differs:
        return misshapen
    whole, summands = full_tensor_and_summands(pieces, layout, sizes)
    # Pieces that cancel leave a whole that is zero but for rounding.
    scale = 0.0 if summands is None else min(typical_magnitude(summands), 1.0)
    expected = Expected(to_tensor(whole, before[0].local), scale=scale, summands=summands)
    return compare_local_pieces(after, expected, mesh, any(p.is_partial for p in layout))


def compare_replicas(replicas: Sequence[Array], dtype: torch.dtype, drift: float = 0) -> Comparison:
    """Compare copies of one tensor with each other, where there is no reference to measure on.

    `drift` is how far rounding before them is known to part them, beyond a few steps of their own.
    """
    first = replicas[0]
    for number, other in enumerate(replicas):
        if _same_bytes(first, other):
            continue
        gaps = distances(other, first)
        beyond = gaps > drift + allowance_of_long_sums(first, dtype)
        if beyond.any():
            return replicas_differ(0, number)._replace(gaps=np.where(beyond, gaps, 0.0))
    return AGREEMENT


def compare_local_replicas(pieces_by_rank: Sequence[LocalPiece], mesh: Mesh) -> Comparison:
    """Whether the ranks' copies of a tensor are alike, but for the drift of earlier steps."""
    copies = []
    for members, layout, sizes in holders_of_full_tensor(pieces_by_rank, mesh):
        pieces = [to_array(piece.local) for piece in members]
        for group in replica_groups(layout, sizes):
            copies.append(assemble([pieces[rank] for rank in group], layout, sizes))
    dtype = pieces_by_rank[0].dtype
    return compare_replicas(copies, dtype, math.sqrt(eps_of(dtype)) * largest_value(copies[0]))


Tensors = Sequence[torch.Tensor]
Summands = Mapping[int, torch.Tensor]  # `largest_summands` of each input that is held as a sum


def largest_summands(
    pieces: Tensors, layout: Layout, mesh: Mesh, whole: torch.Tensor
) -> torch.Tensor | None:
    """For a tensor that is held as a sum, the largest piece of each element; else None."""
    if not any(p.op in ("sum", "avg") for p in layout) or whole.dtype == torch.bool:
        return None
    if local_shapes(whole.shape, layout, mesh) != tuple(piece.shape for piece in pieces):
        return None
    arrays = list(map(to_array, pieces))
    lowest, highest = (
        assemble(arrays, tuple(partial(op) if p.is_partial else p for p in layout), mesh)
        for op in ("min", "max")
    )
    return to_tensor(np.where(np.abs(lowest) > np.abs(highest), lowest, highest), whole)


def _size(tensor: torch.Tensor) -> float:
    return 0.0 if tensor.dtype == torch.bool else typical_magnitude(to_array(tensor))


class Reference:
    """What a call gives on whole tensors. Noise is measured when a comparison needs it."""

    def __init__(
        self,
        call: Callable[[Tensors], Results],
        tensors: Tensors,
        results: Results,
        probes: int = PROBES,
        of_long_sums: bool = False,
    ) -> None:
        """`results` is what `call(tensors)` gives. The call must leave its tensors as they are."""
        self._call, self._tensors, self._results, self._probes = call, tensors, results, probes
        self._of_long_sums = of_long_sums
        self._size = functools.cache(_size)  # which also keeps each tensor's `id` its own
        self._meter = self._meter_on(tensors, results)
        self.expected = self._expected(tensors, None)
        self._beside_summands: dict[Hashable, dict[Hashable, Expected]] = {}

    def _meter_on(self, tensors: Tensors, results: Results) -> NoiseMeter:
        # Some answers, such as an eigenvector's sign, change with the memory layout too.
        call = self._call
        return NoiseMeter(lambda: call([t.contiguous() for t in tensors]), results, self._probes)

    def _expected(self, tensors: Tensors, other: NoiseMeter | None) -> dict[Hashable, Expected]:
        size = self._size

        def scale() -> float:
            # Large inputs must not lift the ceiling of a result that is bounded, as a cosine is.
            return min(max(map(size, tensors), default=0.0), 1.0)

        return {
            key: Expected(
                tensor, self._meter, key, scale, other_meter=other, of_long_sums=self._of_long_sums
            )
            for key, tensor in self._results.items()
        }

    def compare(
        self,
        key: Hashable,
        compare: Callable[[Expected], Comparison],
        summands: Callable[[], Summands],
    ) -> Comparison:
        """Compare the ranks' version of one result by means of `compare`.

        Ranks that work on the pieces of a sum round at the size of those pieces, which can dwarf
        the whole. A difference that this might explain is weighed again, with the noise that the
        reference has on values of that size.
        """
        comparison = compare(self.expected[key])
        if comparison.agrees or comparison.kind not in ("values", "replicas"):
            return comparison
        largest = summands() if is_inexact(self.expected[key].dtype) else {}
        if not largest:
            return comparison
        if (
            comparison.differs
            and not comparison.slight
            and self.is_gross(comparison.gap, key, largest)
        ):
            return comparison
        return compare(self._expected_beside(largest)[key])

    def is_gross(self, gap: float, key: Hashable, summands: Summands, added: float = 0.0) -> bool:
        """Whether a gap is beyond doubt, however the ranks round at the size of their pieces.
        `added` is the total size of the result's own pieces, if those were added up."""
        expected = self.expected[key]
        bound = expected.gross_bound(gap, added)
        if not bound < gap < math.inf:
            return False
        noise, eps = expected.rough_noise
        for i, largest in summands.items():
            size = self._size(largest)
            if gap <= bound * size / max(self._size(self._tensors[i]), 1e-300):
                return False
            if not noise and gap <= math.sqrt(eps) * size:  # the whole is exact by chance
                return False
        return True

    def _expected_beside(self, summands: Summands) -> dict[Hashable, Expected]:
        name = tuple([(i, id(tensor)) for i, tensor in summands.items()])
        if name not in self._beside_summands:
            tensors = [summands.get(i, whole) for i, whole in enumerate(self._tensors)]
            results = attempt(self._call, tensors)
            if isinstance(results, Refused):  # then no rank can have worked on such pieces
                return self.expected
            meter = self._meter_on(tensors, results)
            self._beside_summands[name] = self._expected(tensors, meter)
        return self._beside_summands[name]


_FEW_PROBES, _MANY_PROBES = 2, 3 * PROBES


def compare_with_enough_probes(
    compare: Callable[[], Comparison], expected: Expected, meter: NoiseMeter, may_jump: bool
) -> Comparison:
    """A few probes are enough to see agreement. `may_jump` says that rounding may have crossed a
    kink of relu, or sent a token to another expert, which only some of many probes repeat."""
    meter.probes = _FEW_PROBES
    comparison = compare()
    meter.probes = PROBES
    if not comparison.agrees:
        comparison = compare()
    if may_jump and comparison.differs and comparison.kind == "values":
        is_half = is_half_precision(expected.noise(1).eps)
        if is_half or comparison.gap < expected.largest / 4:
            expected.measure_again(_MANY_PROBES)
            comparison = compare()
    return comparison
