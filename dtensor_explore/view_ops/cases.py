"""The small cases of each view op, and the exact truth about them.

The input holds each element's own index. A rule is then true for all data exactly if the op, on
each rank's piece, gives that rank's piece of the output. DTensor is never consulted.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..calls.call import name_of
from ..errors import ExploreError
from ..placements.notation import Layout, Mesh, R, shard, show_layout
from ..placements.pieces import Array, Shape, index_array, layouts_needing_no_move, split
from ..samples import catalog
from ..torchapi import schemas

MAX_CASES = 500_000
_MOST_CALLS_COUNTED = 200_000  # of a request that is already past the limit

Arguments = tuple[Any, ...]  # those after the tensor; a list of numbers is a tuple


class Bounds(NamedTuple):
    """How large the tensors of the listed calls may be."""

    max_dims: int
    max_size: int


class ViewCall(NamedTuple):
    """One call of a view op on a contiguous tensor."""

    op: schemas.Overload
    shape: Shape
    args: Arguments

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.op(tensor.detach(), *self.args)  # the op may be in place
        return result

    @property
    def listed_args(self) -> list[Any]:
        return [list(arg) if isinstance(arg, tuple) else arg for arg in self.args]

    @property
    def size_argument(self) -> int | None:
        """The position among `args` of the list of sizes, if the op takes one."""
        takes_sizes = _ARGUMENTS[str(self.op)] in (_new_shapes, _expansions, _splits)
        return len(self.args) - 1 if takes_sizes else None

    @property
    def reshapes(self) -> bool:
        """Whether the op may merge dims."""
        return _ARGUMENTS[str(self.op)] in (_new_shapes, _dim_ranges, _splits)

    def respelled(self) -> "ViewCall":
        """The same call with its dims counted from the end, and with -1 for one of its sizes."""
        ndim = len(self.shape) + (_ARGUMENTS[str(self.op)] is _new_dims)
        args = []
        for position, arg in enumerate(self.args):
            if position == self.size_argument:
                args.append(self._with_inferred_size(arg))
            elif isinstance(arg, tuple):
                args.append(tuple(dim - ndim for dim in arg))
            else:
                args.append(arg - ndim)
        return self._replace(args=tuple(args))

    def in_usual_spelling(self, output_shape: Shape) -> "ViewCall":
        """The same call with no negative number."""
        ndim = len(self.shape) + (_ARGUMENTS[str(self.op)] is _new_dims)
        args: list[Any] = []
        for position, arg in enumerate(self.args):
            if position == self.size_argument:
                start = args[0] if args else 0  # unflatten's sizes stand at its dim
                args.append(tuple(output_shape[start : start + len(arg)]))
            else:
                args.append(tuple(d % ndim for d in arg) if isinstance(arg, tuple) else arg % ndim)
        return self._replace(args=tuple(args))

    def _with_inferred_size(self, sizes: Shape) -> Shape:
        if _ARGUMENTS[str(self.op)] is _expansions:  # here -1 keeps a dim's size
            old = (0,) * (len(sizes) - len(self.shape)) + self.shape
            return tuple(-1 if new == size else new for new, size in zip(sizes, old, strict=True))
        chosen = sum(self.shape) % max(1, len(sizes))  # so that every position gets its turn
        return tuple(-1 if i == chosen else size for i, size in enumerate(sizes))


def _factorings(number: int, most: int) -> Iterator[Shape]:
    """Every tuple of at most so many sizes whose product is the number."""
    if number == 1:
        yield ()
    if most == 1:
        yield (number,)
    elif most > 1:
        small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
        for size in sorted({*small, *(number // n for n in small)}):
            for rest in _factorings(number // size, most - 1):
                yield (size, *rest)


def _no_arguments(shape: Shape, bounds: Bounds) -> Iterator[Arguments]:
    yield ()


def _dims(shape: Shape, bounds: Bounds) -> Iterator[Arguments]:
    return itertools.product(range(len(shape)))


def _dim_pairs(shape: Shape, bounds: Bounds) -> Iterator[Arguments]:
    return itertools.product(range(len(shape)), repeat=2)


def _dim_ranges(shape: Shape, bounds: Bounds) -> Iterator[Arguments]:
    return itertools.combinations_with_replacement(range(len(shape)), 2)


def _dim_sets(shape: Shape, bounds: Bounds) -> Iterator[Arguments]:
    for count in range(len(shape) + 1):
        for dims in itertools.combinations(range(len(shape)), count):
            yield (dims,)


def _dim_moves(shape: Shape, bounds: Bounds) -> Iterator[Arguments]:
    for (origins,) in _dim_sets(shape, bounds):
        for destinations in itertools.permutations(range(len(shape)), len(origins)):
            yield origins, destinations


def _dim_orders(shape: Shape, bounds: Bounds) -> Iterator[Arguments]:
    for order in itertools.permutations(range(len(shape))):
        yield (order,)


def _new_dims(shape: Shape, bounds: Bounds) -> Iterator[Arguments]:
    if len(shape) < bounds.max_dims:
        yield from itertools.product(range(len(shape) + 1))


def _new_shapes(shape: Shape, bounds: Bounds) -> Iterator[Arguments]:
    for sizes in _factorings(math.prod(shape), bounds.max_dims):
        yield (sizes,)


def _splits(shape: Shape, bounds: Bounds) -> Iterator[Arguments]:
    for dim, size in enumerate(shape):
        for sizes in _factorings(size, bounds.max_dims - len(shape) + 1):
            if sizes:
                yield dim, sizes


def _expansions(shape: Shape, bounds: Bounds) -> Iterator[Arguments]:
    any_size = range(1, bounds.max_size + 1)
    for added in range(bounds.max_dims - len(shape) + 1):
        choices = [any_size if size == 1 else [size] for size in (1,) * added + shape]
        for sizes in itertools.product(*choices):
            yield (sizes,)


# For each overload, what lists the arguments that it accepts for a shape.
_ARGUMENTS: dict[str, Callable[[Shape, Bounds], Iterator[Arguments]]] = {
    f"aten.{name}.{overload}": arguments
    for forms, overloads in {
        "squeeze squeeze_ squeeze_copy": {
            "default": _no_arguments,
            "dim": _dims,
            "dims": _dim_sets,
        },
        "unsqueeze unsqueeze_ unsqueeze_copy": {"default": _new_dims},
        "view view_copy _unsafe_view reshape": {"default": _new_shapes},
        "flatten": {"using_ints": _dim_ranges},
        "unflatten": {"int": _splits},
        "expand expand_copy": {"default": _expansions},
        "permute permute_copy": {"default": _dim_orders},
        "transpose transpose_copy": {"int": _dim_pairs},
        "transpose_": {"default": _dim_pairs},
        "movedim": {"int": _dim_pairs, "intlist": _dim_moves},
    }.items()
    for name in forms.split()
    for overload, arguments in overloads.items()
}


def overloads_named(op: Any) -> list[schemas.Overload]:
    """The overloads of a name, function, packet or overload, or of a list of them; None is all."""
    if op is None:
        return [schemas.find_operator(name) for name in _ARGUMENTS]
    if isinstance(op, (list, tuple)) and op:
        return list(dict.fromkeys(overload for each in op for overload in overloads_named(each)))
    if not (isinstance(op, str) or callable(op)):
        raise ExploreError(f"op must be the name of a view op, or the op itself, not {op!r}.")
    name = catalog.tidy_name(op if isinstance(op, str) else name_of(op)).removeprefix("aten.")
    found = [each for each in _ARGUMENTS if f"{each}.".startswith(f"aten.{name}.")]
    if not found:
        known = ", ".join(dict.fromkeys(each.split(".")[1] for each in _ARGUMENTS))
        raise ExploreError(
            f"views cannot list the calls of {name!r}. It takes {known}, and their overloads. "
            "For another op, search generated calls with dx.explore(op, vary=100)."
        )
    return [schemas.find_operator(each) for each in found]


def calls_of(op: schemas.Overload, bounds: Bounds) -> Iterator[ViewCall]:
    for ndim in range(1, bounds.max_dims + 1):
        for shape in itertools.product(range(1, bounds.max_size + 1), repeat=ndim):
            for args in _ARGUMENTS[str(op)](shape, bounds):
                yield ViewCall(op, shape, args)


def sources_of(ndim: int, mesh: Mesh) -> list[Layout]:
    """Every layout of R and S(d), but for the one that is all replicated."""
    return list(itertools.product([R, *map(shard, range(ndim))], repeat=len(mesh)))[1:]


def _weights(op: schemas.Overload, bounds: Bounds, meshes: Sequence[Mesh]) -> Iterator[int]:
    """Numbers that add up to the op's cases. The order of a shape's sizes changes no count."""
    for ndim in range(1, bounds.max_dims + 1):
        sources = sum((ndim + 1) ** len(mesh) - 1 for mesh in meshes)
        for shape in itertools.combinations_with_replacement(range(1, bounds.max_size + 1), ndim):
            orders = math.factorial(ndim) // math.prod(map(math.factorial, Counter(shape).values()))
            for _ in _ARGUMENTS[str(op)](shape, bounds):
                yield orders * sources


def count_cases(ops: Sequence[schemas.Overload], bounds: Bounds, meshes: Sequence[Mesh]) -> int:
    """How many cases a request has. One that is too large is refused."""
    advice = "Lower max_dims or max_size, or ask for fewer ops or meshes."
    shapes = min(bounds.max_size, 10**9) ** min(bounds.max_dims, 20)
    if shapes > MAX_CASES or bounds.max_dims > 20:
        raise ExploreError(
            f"This request has at least {shapes:,} shapes of {bounds.max_dims} dims, and so more "
            f"cases than the limit of {MAX_CASES:,}. {advice}"
        )
    count, whole = 0, True
    weights = itertools.chain.from_iterable(_weights(op, bounds, meshes) for op in ops)
    for counted, weight in enumerate(weights):
        count += weight
        if count > MAX_CASES and counted > _MOST_CALLS_COUNTED:
            whole = False
            break
    if count > MAX_CASES:
        raise ExploreError(
            f"This request has {'' if whole else 'at least '}{count:,} cases, past the limit of "
            f"{MAX_CASES:,}. {advice}"
        )
    return count


class DimGroup(NamedTuple):
    """Input dims and output dims that hold the same elements, outermost first.

    A group with two inputs and one output is a merge, and the reverse is a split. Dims of size 1
    are in no group.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def dim_groups(indices_in: Array, indices_out: Array) -> dict[int, DimGroup]:
    """The group of each input dim, read off the indices before and after the view."""
    spans = []  # (step of the index along a dim, that times the dim's size, side, dim)
    for side, indices in enumerate((indices_in, indices_out)):
        for dim, size in enumerate(indices.shape):
            step = int(indices.take(1, dim).flat[0]) if size > 1 else 0
            if step:
                spans.append((step, step * size, side, dim))
    groups: list[tuple[list[int], list[int]]] = []
    reach = 0
    for step, end, side, dim in sorted(spans):
        if step >= reach:
            groups.append(([], []))
        groups[-1][side].insert(0, dim)
        reach = max(reach, end)
    return {dim: DimGroup(tuple(ins), tuple(outs)) for ins, outs in groups for dim in ins}


@dataclass(frozen=True, slots=True, eq=False)
class ViewCase:
    """One call with one source, on one mesh."""

    call: ViewCall
    source: Layout
    mesh: Mesh
    output_shape: Shape
    groups: dict[int, DimGroup]  # by input dim
    free_output: Layout | None  # a layout that is right with no move, if there is one
    lines_up: bool  # whether some layout asks of each rank only elements that it holds
    usual_spelling: ViewCall | None = None  # if `call` is that call with negative numbers

    @property
    def size(self) -> tuple[int, ...]:
        """Lowest for the simplest case."""
        shape, sharded = self.call.shape, sum(p.is_shard for p in self.source)
        elements = math.prod(shape) + math.prod(self.output_shape)
        return elements, len(shape) + len(self.output_shape), sharded

    def respelled(self) -> "ViewCase":
        """The same case with negative arguments, if it can be written so and is not already."""
        call = self.call if self.usual_spelling else self.call.respelled()
        return self if call == self.call else replace(self, call=call, usual_spelling=self.call)

    def __str__(self) -> str:
        """The input's shape, the arguments and the source, as in `[6, 4], [2, 12] from S(1)`."""
        calls = [self.call, self.usual_spelling] if self.usual_spelling else [self.call]
        given = [", ".join(map(str, [list(call.shape), *call.listed_args])) for call in calls]
        return " = ".join(f"{text} from {show_layout(self.source)}" for text in given)


class ViewTruth:
    """Which rules are true of one call."""

    def __init__(self, call: ViewCall) -> None:
        self._call = call
        self.input = index_array(call.shape)
        self.output = call.apply(torch.from_numpy(self.input)).numpy()
        self.groups = dim_groups(self.input, self.output)

    def _local_results(
        self, source: Layout, output: Layout, mesh: Mesh
    ) -> Iterator[tuple[Array, Array]]:
        """For each rank, what the op makes of its piece, and its piece of the output."""
        call = self._call
        wanted = split(self.output, output, mesh)
        for piece, own in zip(split(self.input, source, mesh), wanted, strict=True):
            if call.size_argument is not None:  # a rank is told the sizes of its own piece
                first = call.args[0] if call.size_argument else 0  # unflatten names only some
                sizes = own.shape[first : first + len(call.args[-1])]
                call = call._replace(args=(*call.args[:-1], sizes))
            yield call.apply(torch.from_numpy(piece)).numpy(), own

    def holds(self, source: Layout, output: Layout, mesh: Mesh, shapes_too: bool = False) -> bool:
        """Whether each rank gets the right indices, in order.

        Their shape may still be off: `squeeze()` on a piece also drops a dim that has size 1 only
        there. DTensor can mend that without a move, and a run shows whether it does.
        """
        for layout, array in ((source, self.input), (output, self.output)):
            if not all(p == R or (p.is_shard and 0 <= p.dim < array.ndim) for p in layout):
                return False
        try:
            return all(
                np.array_equal(got, want) if shapes_too else np.array_equal(got.flat, want.flat)
                for got, want in self._local_results(source, output, mesh)
            )
        except RuntimeError:  # the sizes do not suit a piece
            return False

    def output_without_a_move(self, source: Layout, mesh: Mesh) -> Layout | None:
        """An output layout that is right as the ranks' pieces stand, a plain one if possible."""
        for output in layouts_needing_no_move(self.input, self.output, source, mesh):
            if self.holds(source, output, mesh, shapes_too=True):
                return output
        return None
