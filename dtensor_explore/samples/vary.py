"""The one generator of calls: valid neighbours of any call, for search, shrinking and drafts.

It knows no op by name. It guesses from the schema, and the plain op says which guesses are calls.
"""

import itertools
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..capture.facts import facts_of, is_inexact, names_a_choice, names_dims
from ..capture.sample import Sample
from ..errors import Refused
from ..placements.notation import Mesh
from ..torchapi.schemas import Parameter
from .edits import MOST_ELEMENTS, Recipe, refilled

_MOST_DIMS = 5
_MOST_OF_A_PARENT = 500  # elements; or ever larger calls would crowd out the rest
_SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 5, 6, 7, 8, 12)  # even, uneven, and too small for every rank
_LONG = 264  # past the usual block sizes, and even on 2, 3 and 4 ranks
_MESHES: tuple[Mesh, ...] = (
    (2,),
    (2,),
    (3,),
    (2,),
    (2,),
    (4,),
    (2,),
    (2,),
    (3,),
    (2,),
    (2,),
    (2, 2),
)
_DTYPES = (torch.float64, torch.int64, torch.int16, torch.bool, torch.float32)
_NUMBERS = (0, 0.5, 1, 2, 3, -1, -2.5, 100, math.inf)
_WORDS = (
    "sum mean none prod amax amin max min floor trunc tanh add multiply left right L U ortho "
    "reflect constant"
)
_TRIES = 120  # guesses in a row that give no new call, after which none is left


def other_values(parameter: Parameter, value: Any, recipe: Recipe, rng: random.Random) -> list[Any]:
    """What else an argument that holds no tensor might be."""
    kind, ndim = parameter.real_type, recipe.ndim
    optional = [None] if kind.startswith("Optional") else []
    if re.search("Layout|Device|Generator|object", kind) or parameter.name == "pin_memory":
        return []
    if "MemoryFormat" in kind:
        return [torch.contiguous_format, torch.preserve_format, torch.channels_last, *optional]
    if "ScalarType" in kind:
        return [*_DTYPES, *optional]
    if "Tensor" in kind and value is None:
        shapes = dict.fromkeys(
            [
                *(t.shape for t in recipe.tensors),
                *((n,) for t in recipe.tensors for n in t.shape),
                (),
            ]
        )
        like = next((t for t in recipe.tensors if t.is_floating_point()), recipe.tensors[0])
        weights = torch.tensor([0.5, 4.0]).to(like)
        return [] if "List" in kind else [refilled(weights, shape, "data", rng) for shape in shapes]
    if names_dims(parameter) and "List" in kind:
        picks = [rng.sample(range(ndim), rng.randint(1, ndim)) for _ in range(4 if ndim else 0)]
        signed = [[d - ndim * rng.randint(0, 1) for d in dims] for dims in picks]
        return [*signed, *([d] for d in range(ndim)), rng.sample(range(ndim), ndim), [], *optional]
    if names_dims(parameter):
        return [*range(-ndim - 1, ndim + 1), *optional]
    if "List" in kind:
        return _other_lists(value, recipe, rng) + optional
    if "bool" in kind:
        return [True, False, *optional]
    if "str" in kind:
        return [*_WORDS.split(), *optional]
    if re.search("float|number|Tensor", kind):
        return [*_NUMBERS, *optional]
    if names_a_choice(parameter):
        return [0, 1, 2]
    if "int" in kind.lower():
        near = [value + 1, 2 * value] if type(value) is int and abs(value) < 1000 else []
        return [0, 1, 2, 3, -1, *near, *optional]
    return []


def _other_lists(value: Any, recipe: Recipe, rng: random.Random) -> list[Any]:
    if not value or not isinstance(value, (list, tuple)):
        return []
    items, k = list(value), rng.randrange(len(value))
    if all(type(item) is bool for item in items):
        return [[*items[:k], not items[k], *items[k + 1 :]]]
    if not all(type(item) is int for item in items):
        return []
    found = [[*items[:k], n, *items[k + 1 :]] for n in (0, 1, 2, -1, items[k] + 1)]
    found += [items[::-1], items[1:], [1, *items], [n + 1 for n in items]]
    for _ in range(4):  # other ways to write the first tensor's size
        rest = recipe.tensors[0].numel()
        sizes: list[int] = []
        while rest > 1 and len(sizes) < 2:
            sizes.append(rng.choice([n for n in range(1, min(rest, 300) + 1) if rest % n == 0]))
            rest //= sizes[-1]
        found.append([*sizes, rest] if rng.random() < 0.5 else [*sizes[:1], -1])
    return found


def _strided(tensor: torch.Tensor, rng: random.Random) -> torch.Tensor:
    """The same values with the dims in another order in memory, or with gaps."""
    if tensor.ndim > 1 and rng.random() < 0.8:
        order = rng.sample(range(tensor.ndim), tensor.ndim)
        return (
            tensor.permute(order).contiguous().permute([order.index(d) for d in range(tensor.ndim)])
        )
    return torch.stack([tensor, tensor], -1)[..., 0]


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.is_complex() or is_inexact(dtype) or not tensor.is_floating_point():
        return tensor if tensor.is_complex() else tensor.to(dtype)
    return (
        tensor > 0
        if dtype == torch.bool
        else (tensor * 3).nan_to_num(0).clamp(-20, 20).ceil().to(dtype)
    )


def _misleads_a_kernel(recipe: Recipe) -> bool:
    """A backward kernel trusts autograd to keep a gradient in its saved tensor's shape, so it is
    no sign of a valid call that it takes two shapes where the sample has one."""
    origin = recipe.origin
    if not origin.single or min(len(origin.tensors), len(recipe.tensors)) < 2:
        return False
    facts = facts_of(origin.op)
    was, now = (each.tensors[0].shape == each.tensors[1].shape for each in (origin, recipe))
    return facts.backward_kernel and not facts.elementwise and was and not now


class Varier:
    """Seeded. It gives no call twice, nor one of its seeds."""

    def __init__(self, seeds: Sequence[Recipe], seed: int = 0, long_dims: bool = False) -> None:
        self._seeds, self._found = list(seeds), list(seeds)
        self._rng = random.Random(seed)
        self._sizes = (*_SIZES, _LONG, _LONG + 1) if long_dims else _SIZES
        self._seen = {self._outline(recipe) for recipe in seeds}
        self.refusals: list[str] = []  # the latest

    @staticmethod
    def _outline(recipe: Recipe) -> Any:
        tensors = [
            (
                t.shape,
                t.dtype,
                t.stride(),
                t.flatten()[:8].tolist() if t.numel() < 64 and len(t.unique()) < 3 else None,
            )
            if not t.is_complex()
            else (t.shape, t.stride())
            for t in recipe.tensors
        ]
        return repr((recipe.callee, dict(recipe.arguments), tensors))

    # Each change gives its guesses for one recipe.

    def _sizes_changed(self, recipe: Recipe) -> Iterator[Recipe]:
        """Sizes that are equal may have to stay so, and some must remain multiples of others."""
        rng, sizes = self._rng, sorted({n for shape in recipe.shapes for n in shape})
        for size in rng.sample(sizes, len(sizes)):
            for new in rng.sample(self._sizes, 3):
                yield recipe.resized({size: new}, rng, follow=rng.random() < 0.7)
        scale = rng.choice([2, 3])
        yield recipe.resized({n: n * scale for n in sizes if n > 1}, rng, follow=True)
        yield recipe.resized({n: rng.choice(self._sizes) for n in sizes if n > 1}, rng, follow=True)

    def _sizes_parted(self, recipe: Recipe) -> Iterator[Recipe]:
        """One dim alone, or at one place in every tensor: broadcasts, and sizes equal by chance."""
        rng = self._rng
        places = [(i, d) for i, shape in enumerate(recipe.shapes) for d in range(len(shape))]
        for i, d in rng.sample(places, len(places)):
            size = recipe.shapes[i][d]
            for new in (
                1,
                rng.choice(
                    [
                        size + 1,
                        size + 2,
                        max(2, size - 1),
                        max(2, size - 2),
                        rng.choice(self._sizes),
                    ]
                ),
            ):
                shapes, back = recipe.shapes, d - len(recipe.shapes[i])
                for shape in shapes if rng.random() < 0.3 else [shapes[i]]:
                    if len(shape) >= -back and shape[back] == size:
                        shape[back] = new
                yield recipe.with_shapes(shapes, rng)

    def _ranks_changed(self, recipe: Recipe) -> Iterator[Recipe]:
        rng, everyone = self._rng, range(len(recipe.tensors))
        longest = [i for i in everyone if recipe.tensors[i].ndim == recipe.ndim]
        for which in (everyone, longest, *([i] for i in everyone)):
            size, at = rng.choice(self._sizes), rng.randint(0, recipe.ndim)
            edits: list[Callable[[list[int]], list[int]]] = [
                lambda s, n=size: [n, *s],  # type: ignore[misc]
                lambda s, n=size, at=at: [*s[:at], n, *s[at:]],  # type: ignore[misc]
                lambda s: s[1:],
                lambda s: s[-1:] if len(s) > 2 else s[2:],
            ]
            for edit in edits:
                yield recipe.with_shapes(
                    [edit(s) if i in which else s for i, s in enumerate(recipe.shapes)], rng
                )

    def _arguments_changed(self, recipe: Recipe) -> Iterator[Recipe]:
        rng, streams = self._rng, []
        for parameter in recipe.parameters:
            value = recipe.arguments[parameter.name]
            if parameter in recipe.plain:
                safe = recipe.origin.traits.resizable or "bool" in parameter.type
                values = other_values(parameter, value, recipe, rng) if safe else []
            else:
                values = [None] if parameter.type == "Optional[Tensor]" else []
            streams.append([{parameter.name: v} for v in rng.sample(values, len(values))])
        rng.shuffle(streams)
        for changes in filter(None, itertools.chain(*itertools.zip_longest(*streams))):
            yield recipe.with_arguments(changes)

    def _dtypes_changed(self, recipe: Recipe) -> Iterator[Recipe]:
        data = [i for i, role in enumerate(recipe.roles) if role in ("data", "sorted")]
        inexact = [i for i in data if is_inexact(recipe.tensors[i].dtype)]
        group, other = (inexact, torch.int64) if inexact else (data, torch.float32)
        guesses = [
            (group, other),
            *(([i], d) for i in group for d in (other, torch.float64)),
            (group, torch.bool),
        ]
        for which, dtype in guesses:
            yield recipe.with_tensors({i: _cast(recipe.tensors[i], dtype) for i in which})

    def _values_changed(self, recipe: Recipe) -> Iterator[Recipe]:
        """Other layouts in memory, and ties."""
        rng = self._rng
        yield recipe.with_tensors({i: _strided(t, rng) for i, t in enumerate(recipe.tensors)})
        tied = {
            i: t.flatten()[:2][torch.tensor(rng.choices(range(2), k=t.numel()))].reshape(t.shape)
            for i, t in enumerate(recipe.tensors)
            if recipe.roles[i] == "data" and t.numel() > 2
        }
        yield recipe.with_tensors(tied)
        i = rng.randrange(len(recipe.tensors))
        yield recipe.with_tensors({i: _strided(recipe.tensors[i], rng)})

    def _changes(self, recipe: Recipe) -> list[Callable[[Recipe], Iterator[Recipe]]]:
        """As often as each should come."""
        if not recipe.origin.traits.resizable:
            return [self._arguments_changed, self._values_changed]
        shapes = [self._sizes_changed, self._sizes_parted, self._ranks_changed]
        arguments = [self._arguments_changed] * min(3, len(recipe.parameters))
        return [*shapes, *arguments, *shapes[:2], self._dtypes_changed, self._values_changed]

    def _valid(self, recipe: Recipe) -> Sample | None:
        if not recipe.tensors or recipe.ndim > _MOST_DIMS or _misleads_a_kernel(recipe):
            return None
        if (outline := self._outline(recipe)) in self._seen:
            return None
        self._seen.add(outline)
        made = recipe.capture()
        if isinstance(made, Refused):
            self.refusals[:] = [made.why]
            return None
        if recipe.shapes != [list(t.shape) for t in made.tensors]:  # an `out=` was made to fit
            return self._valid(recipe.with_tensors(dict(enumerate(made.tensors))))
        outputs = made.traits.outputs
        if len(outputs) > 16 or sum(math.prod(meta.shape) for meta in outputs) > max(
            4 * MOST_ELEMENTS, sum(math.prod(m.shape) for m in recipe.origin.traits.outputs)
        ):
            return None
        if sum(t.numel() for t in recipe.tensors) <= _MOST_OF_A_PARENT:
            self._found.append(recipe)
        return made

    def one_change(self) -> Iterator[Sample]:
        """Calls that differ from a seed in one way, each kind of change in turn."""
        streams: list[Iterator[Sample]] = [
            filter(None, map(self._valid, change(recipe)))
            for recipe in self._seeds
            for change in dict.fromkeys(self._changes(recipe))
        ]
        self._rng.shuffle(streams)
        while streams:
            for stream in list(streams):
                if made := next(stream, None):
                    yield made
                else:
                    streams.remove(stream)

    def plain_changes(self) -> Iterator[Sample]:
        """What chance would often miss: no input broadcast, and each value of each argument."""
        for recipe in self._seeds:
            traits, shapes = recipe.origin.traits, recipe.shapes
            full = list(traits.outputs[0].shape)
            guesses = [
                recipe.with_shapes([*shapes[:i], full, *shapes[i + 1 :]], self._rng)
                for i in range(len(shapes) if traits.resizable else 0)
            ]
            every = itertools.chain(guesses, self._arguments_changed(recipe))
            yield from filter(None, map(self._valid, every))

    def at_random(self) -> Iterator[Sample]:
        """Calls several changes away. It ends when valid ones have become rare."""
        rng, misses = self._rng, 0
        while misses < _TRIES:
            recipe = rng.choice(self._found if rng.random() < 0.7 else self._seeds)
            for _ in range(rng.choice([1, 2, 2, 3])):
                guesses = rng.choice(self._changes(recipe))(recipe) if recipe.tensors else iter(())
                recipe = next(
                    itertools.islice(guesses, rng.choice([0, 0, 1, 1, 2, 3, 5, 7]), None), recipe
                )
            made = self._valid(recipe)
            misses = 0 if made else misses + 1
            if made:
                yield made

    def calls(self, count: int, spare: int = 1) -> Iterator[Sample]:
        """Half of `count` one change away, then others, up to `spare` times `count` in all."""
        near = itertools.islice(self.one_change(), (count + 1) // 2)
        return itertools.islice(itertools.chain(near, self.at_random()), count * spare)


def meshes(mesh: Mesh) -> Iterator[Mesh]:
    """One for each varied call. Only the default of two ranks is varied."""
    return itertools.cycle(_MESHES if mesh == (2,) else [mesh])


def _with_size(recipe: Recipe, size: int, new: int) -> Iterator[Sample]:
    rng = random.Random(0)
    for follow in (False, True):
        if made := recipe.resized({size: new}, rng, follow).capture():
            yield made
            return


def with_size(sample: Sample, size: int, new: int) -> Iterator[Sample]:
    """The call with every dim of one size changed, if the op takes that."""
    return _with_size(Recipe.of(sample), size, new)


def size_ladder(recipe: Recipe, size: int) -> Iterator[Sample]:
    """The call with one size at each small or nearby value. Shards then end inside a window or a
    stride, with all else as it was, which random calls seldom bring about."""
    steps = {*range(2, 13), size + 1, size + 2, size + 4} - {size}
    for new in sorted(steps) if recipe.origin.traits.resizable else ():
        yield from _with_size(recipe, size, new)


def lengthened(sample: Sample) -> Iterator[Sample]:
    """The call with each of its sizes in turn made long, and as even or odd as it was."""
    sizes = {n for tensor in sample.tensors for n in tensor.shape if n > 1}
    for size in sorted(sizes) if sample.traits.resizable else ():
        yield from with_size(sample, size, _LONG + size % 2)


def grown(sample: Sample) -> Iterator[Sample]:
    """The call with more elements where it has just one, and with as many dims in its results.

    The new size is unlike any other, so a dim that is broadcast cannot take it. One that is
    squeezed cannot either, as the result would have another rank.
    """
    shapes = [list(t.shape) for t in sample.tensors]
    ones = [(i, d) for i, shape in enumerate(shapes) for d, n in enumerate(shape) if n == 1]
    if not sample.traits.resizable or not (ones or not any(shapes)):
        return
    recipe, rng = Recipe.of(sample), random.Random(0)
    sizes = {n for shape in [*shapes, *(m.shape for m in sample.traits.outputs)] for n in shape}
    new = next(n for n in (4, 6, 8, 10, 14, 22, 26, 34) if n not in sizes or n == 34)
    ranks = [len(meta.shape) for meta in sample.traits.outputs]

    def at(places: Sequence[tuple[int, int]]) -> Recipe:
        larger = [
            [new if (i, d) in places else n for d, n in enumerate(s)] for i, s in enumerate(shapes)
        ]
        return recipe.with_shapes(larger, rng)

    if all(math.prod(shape) == 1 for shape in shapes):
        # Scalars become vectors. A tensor that goes with an index may have to keep one element.
        everyone = range(len(shapes))
        for longer in (everyone, *([i] for i in everyone)):
            guesses = [
                recipe.with_shapes(
                    [[new] if i in longer else other or s for i, s in enumerate(shapes)], rng
                )
                for other in ([], [1])
                if not all(shapes)
            ]
            yield from itertools.islice(filter(None, map(Recipe.capture, guesses)), 1)
    if not ones:
        return
    columns = {d - len(shapes[i]) for i, d in ones}
    guesses = [at(ones), recipe.resized({1: new}, rng, follow=True)]
    guesses += [
        at([(i, d) for i, d in ones if d - len(shapes[i]) == back]) for back in sorted(columns)
    ]
    guesses += [at([place]) for place in ones[:4]] if len(ones) > len(columns) else []
    for n, guess in enumerate(guesses):
        if (made := guess.capture()) and [len(meta.shape) for meta in made.traits.outputs] == ranks:
            yield made
            if n < 2:
                return
