"""The one list of small calls like a given one, for `vary=`, drafts and conditions.

It combines the changes of `changes.py`, and the plain op says which of those are calls.
"""

import itertools
import math
import random
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from ..calls.call import Call
from ..calls.facts import facts_of
from ..calls.sample import Sample
from ..errors import Refused
from ..placements.notation import Mesh
from .changes import (
    MOST_ELEMENTS,
    Change,
    call_of,
    changed_sample,
    changes_of,
    resize_call,
    testable_sample,
    with_shapes,
)

MOST_COMBINATIONS = 500  # past so many, `vary="all"` covers the pairs of changes
_MOST_CHANGES = 4  # in one call; more would leave most calls degenerate
_MOST_DIMS = 5
_MOST_OUTPUTS = 16
_TRIES = 120  # guesses in a row that give no new call, after which none is left


class SmallCalls:
    """Lists the valid calls near a few seeds. It gives no call twice, nor a seed.

    A call of the list is a seed with one change, or with several changes to different choices.
    """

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
        self._seeds, self._seed = list(seeds), seed
        self._long_dims, self._random_too = long_dims, random_too
        # Of each call that was tried.
        self._is_valid = dict.fromkeys(map(_key_with_ties, seeds), True)
        self._choices: dict[int, list[list[Change]]] = {}  # by the seed's position

    def some(self, count: int) -> Iterator[Sample]:
        """The whole list, in an order that has half of the first `count` one change away."""
        near = round_robin([self.one_change(call) for call in self._seeds])
        yield from itertools.islice(near, (count + 1) // 2)
        yield from round_robin(list(map(self._at_random, self._seeds)))
        yield from near

    def every(self, seeds: int | None = None) -> Iterator[Sample]:
        """For the first so many seeds, each combination of changes, or each pair of them if the
        combinations are too many."""
        for n, call in enumerate(self._seeds[:seeds]):
            yield from self.one_change(call)
            if self._count_combinations(n) > MOST_COMBINATIONS:
                yield from self._pairs(n)
                continue
            for picks in itertools.product(
                *([None, *changes] for changes in self._valid_choices(n))
            ):
                yield from filter(None, [self.accept(_changed(call, filter(None, picks)))])

    @property
    def covers_only_pairs(self) -> bool:
        return any(self._count_combinations(n) > MOST_COMBINATIONS for n in range(len(self._seeds)))

    def one_change(self, call: Call, kinds: Sequence[str] = ()) -> Iterator[Sample]:
        """The calls that differ from this one in one choice, taking the choices in turn."""
        streams = []
        for changes in self._by_choice(call):
            if not kinds or changes[0].kind in kinds:
                calls = (change.apply(call) for change in self.rng.sample(changes, len(changes)))
                streams.append(filter(None, map(self.accept, calls)))
        self.rng.shuffle(streams)
        return round_robin(streams)

    def _by_choice(self, call: Call) -> list[list[Change]]:
        choices: dict[Hashable, list[Change]] = {}
        for change in changes_of(call, self._seed, self._long_dims):
            choices.setdefault(change.choice, []).append(change)
        return list(choices.values())

    def _valid_choices(self, n: int) -> list[list[Change]]:
        """For each choice about a seed, the distinct changes that are valid by themselves.
        An empty input is not combined, since it would hide what the other changes do."""
        if n not in self._choices:
            call, self._choices[n] = self._seeds[n], []
            seen = {_key_with_ties(call)}
            for changes in self._by_choice(call):
                valid = []
                for change in changes if changes[0].kind != "empty" else ():
                    changed = change.apply(call)
                    if _key_with_ties(changed) not in seen and self._would_accept(changed):
                        seen.add(_key_with_ties(changed))
                        valid.append(change)
                self._choices[n] += [valid] if valid else []
        return self._choices[n]

    def _count_combinations(self, n: int) -> int:
        return math.prod(len(changes) + 1 for changes in self._valid_choices(n))

    def _pairs(self, n: int) -> Iterator[Sample]:
        """Each pair of changes that the op takes together, with several pairs in one call."""
        changes = list(itertools.chain(*self._valid_choices(n)))
        numbers = range(len(changes))
        pairs = [
            (a, b)
            for a, b in itertools.combinations(numbers, 2)
            if changes[a].choice != changes[b].choice
        ]
        self.rng.shuffle(pairs)
        waiting = set(pairs)
        for pair in (pair for pair in pairs if pair in waiting):
            picked = list(pair)
            for other in self.rng.sample(numbers, len(numbers)):
                is_new = all((min(k, other), max(k, other)) in waiting for k in picked)
                if is_new and len(picked) < _MOST_CHANGES:
                    picked.append(other)
            waiting.remove(pair)
            for count in range(len(picked), 1, -1):
                own = sorted(picked[:count])
                call = _changed(self._seeds[n], [changes[k] for k in own])
                sample = self.accept(call)
                if self._is_valid.get(_key_with_ties(call)):
                    waiting -= set(itertools.combinations(own, 2))
                    yield from filter(None, [sample])
                    break

    def _at_random(self, call: Call) -> Iterator[Sample]:
        """Combinations of changes. It ends when new and valid calls have become rare."""
        choices = [changes for changes in self._by_choice(call) if changes[0].kind != "empty"]
        misses = 0
        while misses < _TRIES:
            count = min(len(choices), self.rng.randint(2, _MOST_CHANGES))
            picked = sorted(self.rng.sample(range(len(choices)), count))
            sample = self.accept(_changed(call, [self.rng.choice(choices[k]) for k in picked]))
            misses = 0 if sample else misses + 1
            if sample:
                yield sample

    def _would_accept(self, call: Call) -> bool:
        known = self._is_valid.get(_key_with_ties(call))
        return self._sample_of(call) is not None if known is None else known

    def accept(self, call: Call) -> Sample | None:
        """The sample of a guess, if that is a valid call, a new one, and of a modest size."""
        key = _key_with_ties(call)
        if key in self._is_valid:
            return None
        sample = self._sample_of(call)
        self._is_valid[key] = sample is not None
        if sample and call.shapes != [
            list(t.shape) for t in sample.tensors
        ]:  # `out=` was made to fit
            return self.accept(call.with_tensors(dict(enumerate(sample.tensors))))
        return sample

    def _sample_of(self, call: Call) -> Sample | None:
        if not call.tensors or call.ndim > _MOST_DIMS or _misleads_a_kernel(call):
            return None
        sample = changed_sample(call)
        if isinstance(sample, Refused):
            self.refusals[:] = [sample.why]
            return None
        sizes = _output_sizes(sample)
        if sample.traits.untestable:
            self.refusals[:] = [sample.traits.untestable]
            is_empty = not any(sizes) or not all(t.numel() for t in sample.tensors)
            return sample if self._random_too and not is_empty else None
        assert call.parent is not None
        limit = max(4 * MOST_ELEMENTS, sum(_output_sizes(call.parent)))
        return sample if len(sizes) <= _MOST_OUTPUTS and sum(sizes) <= limit else None


def _changed(call: Call, changes: Iterable[Change]) -> Call:
    for change in changes:
        call = change.apply(call)
    return call


def round_robin(streams: Sequence[Iterator[Any]]) -> Iterator[Any]:
    """One item of each stream, then the next of each, until all have ended."""
    waiting = list(streams)
    while waiting:
        for stream in list(waiting):
            item = next(stream, None)
            if item is None:
                waiting.remove(stream)
            else:
                yield item


def _key_with_ties(call: Call) -> Hashable:
    """A tensor that is full of ties makes another call, though only its values are new."""
    small = [t.flatten().tolist() for t in call.tensors if not t.is_complex() and t.numel() < 64]
    return call.key, repr([len(set(values)) < 3 and values[:8] for values in small])


def _output_sizes(sample: Sample) -> list[int]:
    return [math.prod(meta.shape) for meta in sample.traits.outputs]


def _misleads_a_kernel(call: Call) -> bool:
    """A backward kernel trusts autograd to keep a gradient in its saved tensor's shape, so it is
    no sign of a valid call that it takes two shapes where the sample has one."""
    parent = call.parent
    if not (parent and parent.is_one_aten_call) or min(len(parent.tensors), len(call.tensors)) < 2:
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


def resized_samples(sample: Sample, size: int, new: int) -> Iterator[Sample]:
    """The call with every dim of one size changed, if the op takes that."""
    call = call_of(sample)
    rng = random.Random(0)
    for follow in (False, True):
        made = testable_sample(resize_call(call, {size: new}, rng, follow))
        if made:
            yield made
            return


def larger_samples(sample: Sample) -> Iterator[Sample]:
    """The call with more elements where it has just one, and with as many dims in its results.

    The new size is unlike any other, so a dim that is broadcast cannot take it. One that is
    squeezed cannot either, as the result would have another rank.
    """
    shapes = [list(t.shape) for t in sample.tensors]
    ones = [(i, d) for i, shape in enumerate(shapes) for d, n in enumerate(shape) if n == 1]
    if not sample.traits.resizable or (any(shapes) and not ones):
        return
    call = call_of(sample)
    rng = random.Random(0)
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
    everywhere = [grown_at(ones), resize_call(call, {1: new}, rng, follow=True)]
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
