"""The questions about dims, sizes and the mesh from which the words for a class are chosen."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ...placements.notation import Mesh
from ...placements.pieces import Shape
from ..learner import Predicate
from .cases import DimGroup, ViewCase

_NO_GROUP = DimGroup((), ())


class ShardedDim(NamedTuple):
    """What is known of one input dim that the source shards."""

    case: ViewCase
    dim: int
    size: int
    ranks: int  # how many shards it is cut into, by all mesh dims together
    group: DimGroup

    @property
    def is_merged(self) -> bool:
        return len(self.group.inputs) > 1

    @property
    def is_split(self) -> bool:
        return len(self.group.outputs) > 1

    @property
    def is_inner(self) -> bool:
        return self.dim in self.group.inputs[1:]

    @property
    def has_inner(self) -> bool:
        return self.dim in self.group.inputs[:-1]

    @property
    def is_split_unevenly(self) -> bool:
        """Whether it is split, and its ranks do not divide the outermost of the new dims."""
        return self.is_split and self.case.output_shape[self.group.outputs[0]] % self.ranks > 0

    @property
    def is_named(self) -> bool:
        """Whether an argument of the call is this dim."""
        call = self.case.usual_spelling or self.case.call
        for position, arg in enumerate(call.args):
            dims = arg if isinstance(arg, tuple) else (arg,)
            if position != call.size_argument and self.dim in dims:
                return True
        return False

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


def sharded_dims(case: ViewCase) -> list[ShardedDim]:
    ranks: dict[int, int] = {}
    for placement, count in zip(case.source, case.mesh, strict=True):
        if placement.is_shard:
            ranks[placement.dim] = ranks.get(placement.dim, 1) * count
    return [
        ShardedDim(case, dim, case.call.shape[dim], count, case.groups.get(dim, _NO_GROUP))
        for dim, count in ranks.items()
    ]


def _is_expanded(d: ShardedDim) -> bool:
    grows = math.prod(d.case.output_shape) > math.prod(d.case.call.shape)
    return grows and d.size_from_the_end > d.size


# What is said of a sharded dim, the opposite, the test, and how late a person would think of it.
_OF_A_DIM: list[tuple[str, str, Callable[[ShardedDim], bool], float]] = [
    ("has size 1", "is longer than 1", lambda d: d.size == 1, 1),
    ("has uneven shards", "has even shards", lambda d: d.size % d.ranks > 0, 1),
    ("is shorter than its ranks", "is as long as its ranks", lambda d: d.size < d.ranks, 1.5),
    ("is merged", "is not merged", lambda d: d.is_merged, 1),
    ("is split", "is not split", lambda d: d.is_split, 1),
    ("is merged or split", "is neither merged nor split", lambda d: d.is_merged or d.is_split, 1.2),
    ("is merged into an outer dim", "is not merged into an outer dim", lambda d: d.is_inner, 1.1),
    ("is merged with an inner dim", "is merged with no inner dim", lambda d: d.has_inner, 1.1),
    ("is split unevenly", "is not split unevenly", lambda d: d.is_split_unevenly, 1.1),
    ("is dropped", "is not dropped", lambda d: d.is_dropped, 1.1),
    ("is expanded", "is not expanded", _is_expanded, 1),
    ("is named in the arguments", "is not named in the arguments", lambda d: d.is_named, 1.2),
    (
        "changes its position",
        "keeps its position",
        lambda d: bool(d.group.outputs) and d.group.outputs[0] != d.dim,
        1.5,
    ),
    ("has one element on a rank", "has several elements on a rank", lambda d: d.size <= d.ranks, 2),
    ("is the first dim", "is not the first dim", lambda d: d.dim == 0, 1.6),
    ("is the last dim", "is not the last dim", lambda d: d.dim == len(d.case.call.shape) - 1, 1.7),
    (
        "comes after a dim longer than 1",
        "comes after no dim longer than 1",
        lambda d: math.prod(d.case.call.shape[: d.dim]) > 1,
        1.8,
    ),
    (
        "comes before a dim longer than 1",
        "comes before no dim longer than 1",
        lambda d: math.prod(d.case.call.shape[d.dim + 1 :]) > 1,
        1.8,
    ),
]


def _has_plain_output(case: ViewCase) -> bool:
    return case.free_output is not None and all(p.kind != "_S" for p in case.free_output)


_OF_A_CASE = [
    Predicate(
        "the shards line up with the output's dims",
        lambda c: c.free_output is not None,
        1.5,
        "the shards cut across the output's dims",
    ),
    Predicate(
        "each shard is a whole slice of the output",
        _has_plain_output,
        1.7,
        "the shards are no whole slices of the output",
    ),
    Predicate(
        "an argument is negative", lambda c: c.usual_spelling is not None, 1, "no argument is negative"
    ),
    Predicate("the shape stays", lambda c: c.output_shape == c.call.shape, 1.5, "the shape changes"),
    Predicate(
        "the output has a dim of size 1",
        lambda c: 1 in c.output_shape,
        1.9,
        "the output has no dim of size 1",
    ),
    Predicate(
        "the input has a dim of size 1",
        lambda c: 1 in c.call.shape,
        1.9,
        "the input has no dim of size 1",
    ),
    Predicate("the output is a scalar", lambda c: not c.output_shape, 2, "the output is no scalar"),
    Predicate(
        "the tensor has one element",
        lambda c: math.prod(c.call.shape) == 1,
        2,
        "the tensor has several elements",
    ),
]


def _shard_order(case: ViewCase) -> list[int]:
    return [placement.dim for placement in case.source if placement.is_shard]


def _shares_a_group(case: ViewCase) -> bool:
    groups = [d.group for d in sharded_dims(case) if d.is_merged]
    return len(set(groups)) < len(groups)


_OF_SEVERAL_MESH_DIMS = [
    Predicate(
        "several mesh dims shard", lambda c: len(_shard_order(c)) > 1, 1, "one mesh dim shards"
    ),
    Predicate(
        "a dim is sharded twice",
        lambda c: len(set(_shard_order(c))) < len(_shard_order(c)),
        1,
        "no dim is sharded twice",
    ),
    Predicate(
        "two sharded dims are merged together",
        _shares_a_group,
        1.2,
        "no two sharded dims are merged together",
    ),
    Predicate(
        "a later mesh dim shards an earlier dim",
        lambda c: _shard_order(c) != sorted(_shard_order(c)),
        1.3,
        "the mesh dims shard the dims in order",
    ),
]


def predicates(mesh: Mesh, max_dims: int) -> list[Predicate]:
    """All the questions that can be asked of the cases on this mesh."""
    found = list(_OF_A_CASE)
    for words, opposite, test, cost in _OF_A_DIM:
        if len(mesh) == 1:
            yes, no = f"the sharded dim {words}", f"the sharded dim {opposite}"
        else:
            yes, no = f"a sharded dim {words}", f"no sharded dim {words}"
        found.append(Predicate(yes, _of_any_sharded_dim(test), cost, no))
    if len(mesh) > 1:
        found += _OF_SEVERAL_MESH_DIMS
    for ndim in range(1, max_dims + 1):
        found.append(_input_has_dims(ndim))
    return found


def _of_any_sharded_dim(test: Callable[[ShardedDim], bool]) -> Callable[[ViewCase], bool]:
    return lambda case: any(map(test, sharded_dims(case)))


def _input_has_dims(ndim: int) -> Predicate:
    return Predicate(
        f"the input is {ndim}-D",
        lambda case: len(case.call.shape) == ndim,
        2.2,
        f"the input is not {ndim}-D",
    )
