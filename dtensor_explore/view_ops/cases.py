"""The small cases of each view op, the exact truth about them, and the words that describe them.

The input holds each element's own index. A rule is then true for all data exactly if the op, on
each rank's piece, gives that rank's piece of the output. DTensor is never consulted.
"""

import functools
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
from ..placements.pieces import (
    Array,
    Shape,
    index_array,
    layouts_needing_no_move,
    local_shapes,
    split,
)
from ..samples import catalog
from ..strategies.learner import ExampleClass, Predicate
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
    needs_only_own_elements: (
        bool  # whether some layout asks of each rank only elements that it holds
    )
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
        self, layout: Layout, output: Layout, mesh: Mesh
    ) -> Iterator[tuple[Array, Array]]:
        """For each rank, what the op makes of its piece, and its piece of the output."""
        call = self._call
        wanted = split(self.output, output, mesh)
        for piece, own in zip(split(self.input, layout, mesh), wanted, strict=True):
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

    def output_without_a_move(self, layout: Layout, mesh: Mesh) -> Layout | None:
        """An output layout that is right as the ranks' pieces stand, a plain one if possible."""
        for output in layouts_needing_no_move(self.input, self.output, layout, mesh):
            if self.holds(layout, output, mesh, shapes_too=True):
                return output
        return None


SHARDED_TWICE = "a dim is sharded twice"
_SUBJECT = "the sharded dim "
_NO_GROUP = DimGroup((), ())


class ShardedDim(NamedTuple):
    """What is known of one input dim that the source shards."""

    case: ViewCase
    dim: int
    size: int
    cuts: list[int]  # the sizes of the mesh dims that shard it
    group: DimGroup

    @property
    def ranks(self) -> int:
        return math.prod(self.cuts)

    @property
    def local_sizes(self) -> set[int]:
        shapes = local_shapes(self.case.call.shape, self.case.source, self.case.mesh)
        return {shape[self.dim] for shape in shapes or ()}

    @property
    def is_merged(self) -> bool:
        return len(self.group.inputs) > 1

    @property
    def is_split(self) -> bool:
        return len(self.group.outputs) > 1

    @property
    def has_outer(self) -> bool:
        return self.dim in self.group.inputs[1:]

    @property
    def has_inner(self) -> bool:
        return self.dim in self.group.inputs[:-1]

    def is_split_unevenly(self, ranks: int) -> bool:
        """Whether it is split, and so many ranks do not divide the outermost of the new dims."""
        return self.is_split and self.case.output_shape[self.group.outputs[0]] % ranks > 0

    @property
    def named_dims(self) -> list[int]:
        """The dims that the call's arguments name."""
        call = self.case.usual_spelling or self.case.call
        dims: list[int] = []
        for position, arg in enumerate(call.args):
            if position != call.size_argument:
                dims += arg if isinstance(arg, tuple) else [arg]
        return dims

    @property
    def is_dropped(self) -> bool:
        """Whether it has size 1, and a new shape has no dim of size 1 left in its place."""
        shape, output = self.case.call.shape, self.case.output_shape
        if self.size > 1 or not self.case.call.reshapes:
            return False
        outer = math.prod(shape[: self.dim])

        def ones_in_its_place(sizes: Shape) -> int:
            return sum(size == 1 and math.prod(sizes[:k]) == outer for k, size in enumerate(sizes))

        return ones_in_its_place(shape[: self.dim + 1]) > ones_in_its_place(output)

    @property
    def size_from_the_end(self) -> int:
        """The size of the output dim that is as far from the end as this one."""
        from_end = len(self.case.call.shape) - self.dim
        shape = self.case.output_shape
        return shape[-from_end] if from_end <= len(shape) else 0


@functools.lru_cache(maxsize=1)  # all the questions are asked of one case in turn
def sharded_dims(case: ViewCase) -> list[ShardedDim]:
    cuts: dict[int, list[int]] = {}
    for placement, ranks in zip(case.source, case.mesh, strict=True):
        if placement.is_shard:
            cuts.setdefault(placement.dim, []).append(ranks)
    return [
        ShardedDim(case, dim, case.call.shape[dim], own, case.groups.get(dim, _NO_GROUP))
        for dim, own in cuts.items()
    ]


def _is_expanded(sharded: ShardedDim) -> bool:
    grows = math.prod(sharded.case.output_shape) > math.prod(sharded.case.call.shape)
    return grows and sharded.size_from_the_end > sharded.size


def _has_plain_output(case: ViewCase) -> bool:
    return case.free_output is not None and all(p.kind != "_S" for p in case.free_output)


def _shard_order(case: ViewCase) -> list[int]:
    return [placement.dim for placement in case.source if placement.is_shard]


def _shares_a_group(case: ViewCase) -> bool:
    groups = [sharded.group for sharded in sharded_dims(case) if sharded.is_merged]
    return len(set(groups)) < len(groups)


# Each question is keyed by its words for yes and for no, and by how late a person would ask it.
_OF_A_SHARDED_DIM: dict[tuple[str, str, float], Callable[[ShardedDim], bool]] = {
    ("has size 1", "is longer than 1", 1): lambda d: d.size == 1,
    ("has uneven shards", "has even shards", 1): lambda d: d.size % d.ranks > 0,
    ("is flattened with other dims", "is not flattened with other dims", 1): lambda d: d.is_merged,
    ("becomes several dims", "does not become several dims", 1): lambda d: d.is_split,
    ("is expanded", "is not expanded", 1): _is_expanded,
    ("has size 1 and is squeezed away", "is not squeezed away", 1.1): lambda d: d.is_dropped,
    (
        "becomes several dims whose first has uneven shards",
        "does not become several dims whose first has uneven shards",
        1.1,
    ): lambda d: d.is_split_unevenly(d.ranks),
    (
        "becomes several dims whose first has even shards",
        "does not become several dims whose first has even shards",
        1.2,
    ): (lambda d: d.is_split and not d.is_split_unevenly(d.ranks)),
    ("is flattened with a dim before it", "is flattened with no dim before it", 1.1): lambda d: (
        d.has_outer
    ),
    ("is flattened with a dim after it", "is flattened with no dim after it", 1.1): lambda d: (
        d.has_inner
    ),
    ("is reshaped", "stays one dim", 1.2): lambda d: d.is_merged or d.is_split,
    ("is named by an argument", "is named by no argument", 1.2): lambda d: d.dim in d.named_dims,
    ("follows a named dim of size 1", "follows no named dim of size 1", 1.6): (
        lambda d: any(k < d.dim and d.case.call.shape[k] == 1 for k in d.named_dims)
    ),
    ("leaves a rank one element", "leaves no rank one element", 1.2): lambda d: 1 in d.local_sizes,
    ("leaves a rank empty", "leaves no rank empty", 1.2): lambda d: 0 in d.local_sizes,
    ("moves", "stays in its position", 1.5): lambda d: d.group.outputs[:1] not in [(), (d.dim,)],
    ("is the first dim", "is not the first dim", 1.6): lambda d: d.dim == 0,
    ("is dim 1", "is not dim 1", 2): lambda d: d.dim == 1,
    ("is the last dim", "is not the last dim", 1.7): lambda d: d.dim == len(d.case.call.shape) - 1,
}
_OF_A_CASE: dict[tuple[str, str, float], Callable[[ViewCase], bool]] = {
    ("an argument is negative", "no argument is negative", 1): lambda c: bool(c.usual_spelling),
    ("the shape stays", "the shape changes", 1.2): lambda c: c.output_shape == c.call.shape,
    (
        "each rank already has the elements of one shard of the output",
        "each shard of the output needs another rank's data",
        1.5,
    ): (lambda c: c.needs_only_own_elements),
    (
        "the output can be a plain Shard with no move",
        "no plain Shard fits the output without a move",
        1.7,
    ): (_has_plain_output),
    ("an output dim has size 1", "no output dim has size 1", 1.9): lambda c: 1 in c.output_shape,
    ("an input dim has size 1", "no input dim has size 1", 1.9): lambda c: 1 in c.call.shape,
    ("the output is a scalar", "the output is no scalar", 2): lambda c: not c.output_shape,
    ("the input is 1-D", "the input has several dims", 2): lambda c: len(c.call.shape) == 1,
    ("the input is 2-D", "the input is not 2-D", 2.2): lambda c: len(c.call.shape) == 2,
    ("the input is 3-D", "the input is not 3-D", 2.2): lambda c: len(c.call.shape) == 3,
}
_OF_SEVERAL_MESH_DIMS: dict[tuple[str, str, float], Callable[[ViewCase], bool]] = {
    ("several mesh dims shard", "one mesh dim shards", 1): lambda c: len(_shard_order(c)) > 1,
    (SHARDED_TWICE, "no dim is sharded twice", 1): lambda c: any(
        len(d.cuts) > 1 for d in sharded_dims(c)
    ),
    (
        "two sharded dims are flattened together",
        "no two sharded dims are flattened together",
        1.2,
    ): _shares_a_group,
    ("a later mesh dim shards an earlier dim", "the mesh dims shard in order", 1.3): (
        lambda c: _shard_order(c) != sorted(_shard_order(c))
    ),
    (
        "the first mesh dim to shard a dim does not divide it",
        "the first mesh dim to shard a dim divides it",
        1.4,
    ): (lambda c: any(d.size % d.cuts[0] for d in sharded_dims(c))),
    (
        "the first mesh dim to shard a dim does not divide the first dim that it becomes",
        "the first mesh dim to shard a dim divides the first dim that it becomes",
        1.5,
    ): (lambda c: any(d.is_split_unevenly(d.cuts[0]) for d in sharded_dims(c))),
    (
        "uneven shards are flattened with a dim after them",
        "no uneven shards are flattened with a dim after them",
        1.3,
    ): (lambda c: any(d.has_inner and d.size % d.ranks for d in sharded_dims(c))),
}


def predicates_for(mesh: Mesh) -> list[Predicate]:
    """All the questions that can be asked of the cases on this mesh."""
    predicates = []
    for (yes, no, cost), test in _OF_A_SHARDED_DIM.items():
        if len(mesh) == 1:
            words, opposite = f"the sharded dim {yes}", f"the sharded dim {no}"
        else:
            words, opposite = f"a sharded dim {yes}", f"no sharded dim {yes}"
        predicates.append(Predicate(words, _of_any_sharded_dim(test), cost, opposite))
    of_a_case = _OF_A_CASE if len(mesh) == 1 else _OF_A_CASE | _OF_SEVERAL_MESH_DIMS
    return predicates + [
        Predicate(yes, test, cost, no) for (yes, no, cost), test in of_a_case.items()
    ]


def _of_any_sharded_dim(test: Callable[[ShardedDim], bool]) -> Callable[[ViewCase], bool]:
    return lambda case: any(map(test, sharded_dims(case)))


def in_words(example_class: ExampleClass, members: Sequence[ViewCase]) -> str:
    """The class's guard as one phrase, which names the sharded dim once."""
    guard = sorted(
        example_class.guard, key=lambda predicate: not predicate.words.startswith(_SUBJECT)
    )
    # Other words may imply this, but nobody would guess it from them.
    for twice in (
        predicate
        for predicate in predicates_for(members[0].mesh)
        if predicate.words == SHARDED_TWICE
    ):
        if all(map(twice.test, members)):
            guard = [twice, *(predicate for predicate in guard if predicate.words != SHARDED_TWICE)]
    first, named, rest = example_class._replace(guard=tuple(guard)).words.partition(_SUBJECT)
    return first + named + rest.replace(_SUBJECT, "")


def is_true_of(words: str, case: ViewCase) -> bool:
    """Whether a class's words describe the case."""
    true = {"always", "in some cases"}
    for predicate in predicates_for(case.mesh):
        said = predicate.words if predicate.test(case) else predicate.opposite
        true |= {said, said.removeprefix(_SUBJECT)}
    return all(part.removeprefix("and ") in true for part in words.split(", "))
