"""One case of a view op, and what becomes of its sharded dims."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..placements.notation import Layout, Mesh, show_layout
from ..placements.pieces import Array, Shape
from .calls import ViewCall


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
