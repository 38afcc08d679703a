"""The one generator of calls: valid neighbours of any call, for search, shrinking and drafts.

It draws from `guesses`, and the plain op says which of those are calls.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..calls.call import Call
from ..calls.facts import facts_of
from ..calls.sample import Sample
from ..errors import Refused
from ..placements.notation import Mesh
from . import guesses
from .edits import (
    MOST_ELEMENTS,
    call_of,
    changed_sample,
    is_resizable,
    resized,
    testable_sample,
    with_shapes,
)

LONG = 264  # past the usual block sizes, and even on 2, 3 and 4 ranks
_SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 5, 6, 7, 8, 12)  # even, uneven, and too small for every rank
_MOST_DIMS = 5
_MOST_OUTPUTS = 16
_MOST_OF_A_PARENT = 500  # elements; or ever larger calls would crowd out the rest
_TRIES = 120  # guesses in a row that give no new call, after which none is left


class Varier:
    """Makes valid calls from a few seeds, by seeded changes. It gives no call twice, nor a seed."""

    def __init__(
        self,
        seeds: Sequence[Call],
        seed: int = 0,
        long_dims: bool = False,
        random_too: bool = False,
    ) -> None:
        """`random_too` keeps calls whose result is random, though they cannot be tested."""
        self.rng = random.Random(seed)
        self.refusals: list[str] = []  # the latest
        self._seeds, self._parents = list(seeds), list(seeds)
        self._sizes = (*_SIZES, LONG, LONG + 1) if long_dims else _SIZES
        self._random_too = random_too
        self._seen = set(map(_outline, seeds))

    def calls(self, count: int, spare: int = 1) -> Iterator[Sample]:
        """Half of `count` one change away, then others, up to `spare` times `count` in all."""
        near = itertools.islice(self.one_change(), (count + 1) // 2)
        return itertools.islice(itertools.chain(near, self.at_random()), count * spare)

    def one_change(self) -> Iterator[Sample]:
        """Calls that differ from a seed in one way, each kind of change in turn."""
        streams = [
            filter(None, map(self.accept, change(call, self.rng, self._sizes)))
            for call in self._seeds
            for change in dict.fromkeys(_changes_for(call))
        ]
        self.rng.shuffle(streams)
        return in_turn(streams)

    def at_random(self) -> Iterator[Sample]:
        """Calls several changes away. It ends when valid ones have become rare."""
        rng, misses = self.rng, 0
        while misses < _TRIES:
            call = rng.choice(self._parents if rng.random() < 0.7 else self._seeds)
            for _ in range(rng.choice([1, 2, 2, 3])):
                if call.tensors:
                    stream = rng.choice(_changes_for(call))(call, rng, self._sizes)
                    skipped = rng.choice([0, 0, 1, 1, 2, 3, 5, 7])
                    call = next(itertools.islice(stream, skipped, None), call)
            made = self.accept(call)
            misses = 0 if made else misses + 1
            if made:
                yield made

    def accept(self, call: Call) -> Sample | None:
        """The sample of a guess, if that is a valid call, a new one, and of a modest size."""
        if not call.tensors or call.ndim > _MOST_DIMS or _misleads_a_kernel(call):
            return None
        outline = _outline(call)
        if outline in self._seen:
            return None
        self._seen.add(outline)
        made = changed_sample(call)
        if isinstance(made, Refused):
            self.refusals[:] = [made.why]
            return None
        sizes = _output_sizes(made)
        if made.traits.untestable:
            self.refusals[:] = [made.traits.untestable]
            is_empty = not any(sizes) or not all(t.numel() for t in made.tensors)
            return made if self._random_too and not is_empty else None
        if call.shapes != [list(t.shape) for t in made.tensors]:  # an `out=` was made to fit
            return self.accept(call.with_tensors(dict(enumerate(made.tensors))))
        assert call.parent is not None
        limit = max(4 * MOST_ELEMENTS, sum(_output_sizes(call.parent)))
        if len(sizes) > _MOST_OUTPUTS or sum(sizes) > limit:
            return None
        if sum(t.numel() for t in call.tensors) <= _MOST_OF_A_PARENT:
            self._parents.append(call)
        return made


def in_turn(streams: Sequence[Iterator[Any]]) -> Iterator[Any]:
    """One item of each stream, then the next of each, until all have ended."""
    waiting = list(streams)
    while waiting:
        for stream in list(waiting):
            item = next(stream, None)
            if item is None:
                waiting.remove(stream)
            else:
                yield item


def _changes_for(call: Call) -> list[Callable[..., Iterator[Call]]]:
    """The kinds of change, each as often as it should come."""
    if not is_resizable(call):
        return [guesses.other_arguments, guesses.other_data]
    sizes = [guesses.other_sizes, guesses.parted_sizes]
    arguments = [guesses.other_arguments] * min(3, len(call.parameters))
    return [
        *sizes,
        guesses.other_ranks,
        *arguments,
        *sizes,
        guesses.other_dtypes,
        guesses.other_data,
    ]


def _outline(call: Call) -> str:
    """Equal for calls that differ only in their values, unless one of them is full of ties."""
    tensors = []
    for t in call.tensors:
        has_ties = not t.is_complex() and t.numel() < 64 and len(set(t.flatten().tolist())) < 3
        tensors.append((t.shape, t.dtype, t.stride(), has_ties and t.flatten()[:8].tolist()))
    return repr((call.callee, call.arguments, tensors))


def _output_sizes(sample: Sample) -> list[int]:
    return [math.prod(meta.shape) for meta in sample.traits.outputs]


def _misleads_a_kernel(call: Call) -> bool:
    """A backward kernel trusts autograd to keep a gradient in its saved tensor's shape, so it is
    no sign of a valid call that it takes two shapes where the sample has one."""
    parent = call.parent
    if not (parent and parent.single) or min(len(parent.tensors), len(call.tensors)) < 2:
        return False
    facts = facts_of(parent.op)
    was_equal = parent.tensors[0].shape == parent.tensors[1].shape
    is_equal = call.tensors[0].shape == call.tensors[1].shape
    return facts.backward_kernel and not facts.elementwise and was_equal and not is_equal


def meshes(mesh: Mesh) -> Iterator[Mesh]:
    """One for each varied call. Only the default of two ranks is varied."""
    if mesh != (2,):
        return itertools.repeat(mesh)
    return itertools.cycle([*((n,) for n in (2, 2, 3, 2, 2, 4, 2, 2, 3, 2, 2)), (2, 2)])


def with_size(sample: Sample, size: int, new: int) -> Iterator[Sample]:
    """The call with every dim of one size changed, if the op takes that."""
    call, rng = call_of(sample), random.Random(0)
    for follow in (False, True):
        made = testable_sample(resized(call, {size: new}, rng, follow))
        if made:
            yield made
            return


def grown(sample: Sample) -> Iterator[Sample]:
    """The call with more elements where it has just one, and with as many dims in its results.

    The new size is unlike any other, so a dim that is broadcast cannot take it. One that is
    squeezed cannot either, as the result would have another rank.
    """
    shapes = [list(t.shape) for t in sample.tensors]
    ones = [(i, d) for i, shape in enumerate(shapes) for d, n in enumerate(shape) if n == 1]
    if not sample.traits.resizable or (any(shapes) and not ones):
        return
    call, rng = call_of(sample), random.Random(0)
    sizes = {n for shape in [*shapes, *(m.shape for m in sample.traits.outputs)] for n in shape}
    new = next((n for n in (4, 6, 8, 10, 14, 22, 26) if n not in sizes), 34)

    if all(math.prod(shape) == 1 for shape in shapes) and not all(shapes):
        # Scalars become vectors. A tensor that goes with an index may have to keep one element.
        everyone = range(len(shapes))
        for longer in (everyone, *([i] for i in everyone)):
            for others in (shapes, [[1]] * len(shapes)):
                larger = [[new] if i in longer else others[i] for i in everyone]
                made = testable_sample(with_shapes(call, larger, rng))
                if made:
                    yield made
                    break
    if not ones:
        return

    def grown_at(places: Sequence[tuple[int, int]]) -> Call:
        larger = call.shapes
        for i, d in places:
            larger[i][d] = new
        return with_shapes(call, larger, rng)

    columns: dict[int, list[tuple[int, int]]] = {}  # by position from the right
    for i, d in ones:
        columns.setdefault(d - len(shapes[i]), []).append((i, d))
    everywhere = [grown_at(ones), resized(call, {1: new}, rng, follow=True)]
    somewhere = [grown_at(columns[position]) for position in sorted(columns)]
    if len(ones) > len(columns):
        somewhere += [grown_at([place]) for place in ones[:4]]
    for guess in everywhere + somewhere:
        made = testable_sample(guess)
        if made and _output_ranks(made) == _output_ranks(sample):
            yield made
            if guess in everywhere:
                return


def _output_ranks(sample: Sample) -> list[int]:
    return [len(meta.shape) for meta in sample.traits.outputs]
