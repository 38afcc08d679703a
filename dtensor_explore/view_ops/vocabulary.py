"""The questions about dims, sizes and the mesh from which the words for a class are chosen."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..placements.notation import Mesh
from ..placements.pieces import Shape, local_shapes
from ..strategies.learner import ExampleClass, Predicate
from .cases import DimGroup, ViewCase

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


def _is_expanded(d: ShardedDim) -> bool:
    grows = math.prod(d.case.output_shape) > math.prod(d.case.call.shape)
    return grows and d.size_from_the_end > d.size


def _has_plain_output(case: ViewCase) -> bool:
    return case.free_output is not None and all(p.kind != "_S" for p in case.free_output)


def _shard_order(case: ViewCase) -> list[int]:
    return [placement.dim for placement in case.source if placement.is_shard]


def _shares_a_group(case: ViewCase) -> bool:
    groups = [d.group for d in sharded_dims(case) if d.is_merged]
    return len(set(groups)) < len(groups)


# Each question is keyed by its words for yes and for no, and by how late a person would ask it.
_OF_A_SHARDED_DIM: dict[tuple[str, str, float], Callable[[ShardedDim], bool]] = {
    ("has size 1", "is longer than 1", 1): lambda d: d.size == 1,
    ("has uneven shards", "has even shards", 1): lambda d: d.size % d.ranks > 0,
    ("is flattened with other dims", "is not flattened with other dims", 1): lambda d: d.is_merged,
    ("becomes several dims", "does not become several dims", 1): lambda d: d.is_split,
    ("is expanded", "is not expanded", 1): _is_expanded,
    ("has size 1 and is dropped", "is not dropped", 1.1): lambda d: d.is_dropped,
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
        "each rank holds all of some shard of the output",
        "each shard of the output needs another rank's data",
        1.5,
    ): (lambda c: c.lines_up),
    ("each shard is one slice of the output", "the shards are not slices of the output", 1.7): (
        _has_plain_output
    ),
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


def predicates(mesh: Mesh) -> list[Predicate]:
    """All the questions that can be asked of the cases on this mesh."""
    found = []
    for (yes, no, cost), test in _OF_A_SHARDED_DIM.items():
        if len(mesh) == 1:
            words, opposite = f"the sharded dim {yes}", f"the sharded dim {no}"
        else:
            words, opposite = f"a sharded dim {yes}", f"no sharded dim {yes}"
        found.append(Predicate(words, _of_any_sharded_dim(test), cost, opposite))
    of_a_case = _OF_A_CASE if len(mesh) == 1 else _OF_A_CASE | _OF_SEVERAL_MESH_DIMS
    return found + [Predicate(yes, test, cost, no) for (yes, no, cost), test in of_a_case.items()]


def _of_any_sharded_dim(test: Callable[[ShardedDim], bool]) -> Callable[[ViewCase], bool]:
    return lambda case: any(map(test, sharded_dims(case)))


def in_words(found: ExampleClass, members: Sequence[ViewCase]) -> str:
    """The class's guard as one phrase, which names the sharded dim once."""
    guard = sorted(found.guard, key=lambda predicate: not predicate.words.startswith(_SUBJECT))
    # Other words may imply this, but nobody would guess it from them.
    for twice in (each for each in predicates(members[0].mesh) if each.words == SHARDED_TWICE):
        if all(map(twice.test, members)):
            guard = [twice, *(each for each in guard if each.words != SHARDED_TWICE)]
    first, named, rest = found._replace(guard=tuple(guard)).words.partition(_SUBJECT)
    return first + named + rest.replace(_SUBJECT, "")


def is_true_of(words: str, case: ViewCase) -> bool:
    """Whether a class's words describe the case."""
    true = {"always", "in some cases"}
    for predicate in predicates(case.mesh):
        said = predicate.words if predicate.test(case) else predicate.opposite
        true |= {said, said.removeprefix(_SUBJECT)}
    return all(part.removeprefix("and ") in true for part in words.split(", "))
