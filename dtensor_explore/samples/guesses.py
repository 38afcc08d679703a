"""Guesses at the neighbours of a call. Each function changes one thing, in several ways.

No op is known by name. The guesses come from the schema, and many are no valid calls.
"""

import itertools
import math
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..calls.call import Call, refs_in
from ..calls.facts import is_inexact, names_a_choice, names_dims
from ..torchapi import schemas
from ..torchapi.schemas import Parameter
from .edits import is_resizable, refilled, resized, with_shapes

Rng = random.Random
Sizes = Sequence[int]  # those that a dim may be given
_DTYPES = (torch.float64, torch.int64, torch.int16, torch.bool, torch.float32)
_NUMBERS = (0, 0.5, 1, 2, 3, -1, -2.5, 100, math.inf)
_WORDS = (
    "sum mean none prod amax amin max min floor trunc tanh add multiply left right L U ortho "
    "reflect constant"
)


def other_sizes(call: Call, rng: Rng, choices: Sizes) -> Iterator[Call]:
    """Sizes that are equal may have to stay so, and some must remain multiples of others."""
    sizes = sorted({n for shape in call.shapes for n in shape})
    for size in rng.sample(sizes, len(sizes)):
        for new in rng.sample(choices, 3):
            yield resized(call, {size: new}, rng, follow=rng.random() < 0.7)
    scale = rng.choice([2, 3])
    yield resized(call, {n: n * scale for n in sizes if n > 1}, rng, follow=True)
    yield resized(call, {n: rng.choice(choices) for n in sizes if n > 1}, rng, follow=True)


def parted_sizes(call: Call, rng: Rng, choices: Sizes) -> Iterator[Call]:
    """One dim alone, or at one place in every tensor: broadcasts, and sizes equal by chance."""
    places = [(i, d) for i, shape in enumerate(call.shapes) for d in range(len(shape))]
    for i, d in rng.sample(places, len(places)):
        size, from_right = call.shapes[i][d], d - len(call.shapes[i])
        near = [size + 1, size + 2, max(2, size - 1), max(2, size - 2), rng.choice(choices)]
        for new in (1, rng.choice(near)):
            shapes = call.shapes
            for shape in shapes if rng.random() < 0.3 else [shapes[i]]:
                if len(shape) >= -from_right and shape[from_right] == size:
                    shape[from_right] = new
            yield with_shapes(call, shapes, rng)


def other_ranks(call: Call, rng: Rng, choices: Sizes) -> Iterator[Call]:
    """A dim more or fewer: in every tensor, in those with the most dims, and in each alone."""
    everyone = range(len(call.tensors))
    longest = [i for i in everyone if call.tensors[i].ndim == call.ndim]
    for which in (everyone, longest, *([i] for i in everyone)):
        size, at = rng.choice(choices), rng.randint(0, call.ndim)
        for edit in range(4):
            shapes = call.shapes
            for i in which:
                s = shapes[i]
                shortest = s[-1:] if len(s) > 2 else []
                shapes[i] = ([size, *s], [*s[:at], size, *s[at:]], s[1:], shortest)[edit]
            yield with_shapes(call, shapes, rng)


def squeezed(call: Call, rng: Rng, _: Sizes = ()) -> Iterator[Call]:
    """One size becomes 1 everywhere, and one tensor then does without that dim."""
    for size in sorted({n for shape in call.shapes for n in shape}):
        for i in (i for i, shape in enumerate(call.shapes) if size in shape):
            shapes = [[1 if n == size else n for n in shape] for shape in call.shapes]
            shapes[i] = [n for n in call.shapes[i] if n != size]
            yield with_shapes(call, shapes, rng)


def one_shape(call: Call, rng: Rng) -> Iterator[Call]:
    """Every tensor in the shape of one of them, and the same with a batch dim in front."""
    for shape, batch in itertools.product(call.shapes, ([], [4])):
        yield with_shapes(call, [batch + shape] * len(call.tensors), rng)


def batched(call: Call) -> Call:
    """Four copies of each tensor along a new dim. Pivots and the like still fit their data."""
    return call.with_tensors({i: torch.stack([t] * 4) for i, t in enumerate(call.tensors)})


def other_arguments(call: Call, rng: Rng, _: Sizes = ()) -> Iterator[Call]:
    """Each value that an argument might have, taking the arguments in turn."""
    streams = []
    for parameter in call.parameters:
        values: list[Any] = []
        if parameter not in call.plain_parameters:
            values = [None] if parameter.type == "Optional[Tensor]" else []
        elif is_resizable(call) or "bool" in parameter.type:
            values = other_values(parameter, call, rng)
        streams.append([{parameter.name: value} for value in rng.sample(values, len(values))])
    rng.shuffle(streams)
    for changes in filter(None, itertools.chain(*itertools.zip_longest(*streams))):
        yield _with_arguments(call, changes)


def _with_arguments(call: Call, changes: dict[str, Any]) -> Call:
    """A tensor that goes may have given the order of another, which must then be sorted itself."""
    changed = call.with_arguments(changes)
    if len(changed.tensors) == len(call.tensors):
        return changed
    roles = enumerate(zip(changed.roles, changed.tensors, strict=True))
    return changed.with_tensors(
        {i: t.sort(-1).values for i, (role, t) in roles if role == "sorted"}
    )


def other_values(parameter: Parameter, call: Call, rng: Rng) -> list[Any]:
    """What else an argument that holds no tensor might be."""
    kind, value, ndim = parameter.real_type, call.arguments[parameter.name], call.ndim
    optional = [None] if kind.startswith("Optional") else []
    if not is_guessable(parameter):
        return []
    if "MemoryFormat" in kind:
        return [torch.contiguous_format, torch.preserve_format, torch.channels_last, *optional]
    if "ScalarType" in kind:
        return [*_DTYPES, *optional]
    if "Tensor" in kind and value is None:
        return [] if "List" in kind else _optional_tensors(call, rng)
    if names_dims(parameter) and "List" in kind:
        picks = [rng.sample(range(ndim), rng.randint(1, ndim)) for _ in range(4 if ndim else 0)]
        signed = [[d - ndim * rng.randint(0, 1) for d in dims] for dims in picks]
        return [*signed, *([d] for d in range(ndim)), rng.sample(range(ndim), ndim), [], *optional]
    if names_dims(parameter):
        return [*range(-ndim - 1, ndim + 1), *optional]
    if "List" in kind:
        return _other_lists(value, call, rng) + optional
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


def is_guessable(parameter: Parameter) -> bool:
    """False for what says where a result is kept, and for objects of unknown kinds."""
    unknown = re.search("Layout|Device|Generator|object", parameter.real_type)
    return not unknown and parameter.name != "pin_memory"


def with_optional_tensors(call: Call, rng: Rng) -> Iterator[Call]:
    for parameter in call.plain_parameters:
        for tensor in _optional_tensors(call, rng) if parameter.type == "Optional[Tensor]" else ():
            yield call.with_arguments({parameter.name: tensor})


def _optional_tensors(call: Call, rng: Rng) -> list[torch.Tensor]:
    """Positive weights, in the shape of another tensor or of one of its dims."""
    shapes = [t.shape for t in call.tensors] + [(n,) for t in call.tensors for n in t.shape] + [()]
    like = next((t for t in call.tensors if t.is_floating_point()), call.tensors[0])
    weights = torch.tensor([0.5, 4.0]).to(like)
    return [refilled(weights, shape, "data", rng) for shape in dict.fromkeys(shapes)]


def _other_lists(value: Any, call: Call, rng: Rng) -> list[Any]:
    if not value or not isinstance(value, (list, tuple)):
        return []
    items, k = list(value), rng.randrange(len(value))
    if type(items[k]) is bool:
        return [[*items[:k], not items[k], *items[k + 1 :]]]
    if not all(type(item) is int for item in items):
        return []
    found = [[*items[:k], n, *items[k + 1 :]] for n in (0, 1, 2, -1, items[k] + 1)]
    found += [items[::-1], items[1:], [1, *items], [n + 1 for n in items]]
    for _ in range(4):  # other ways to write the first tensor's size
        rest = call.tensors[0].numel()
        sizes: list[int] = []
        while rest > 1 and len(sizes) < 2:
            sizes.append(rng.choice([n for n in range(1, min(rest, 300) + 1) if rest % n == 0]))
            rest //= sizes[-1]
        found.append([*sizes, rest] if rng.random() < 0.5 else [*sizes[:1], -1])
    return found


def is_quantity(parameter: Parameter) -> bool:
    """Whether the argument is a number or a list of them, and no dim, flag or enum.
    It is asked of arguments that hold no tensor, and a number may stand in for one."""
    numeric = re.search("float|number|int|^Tensor$", parameter.real_type, re.IGNORECASE)
    return bool(numeric) and not names_dims(parameter) and not names_a_choice(parameter)


def beside(number: float) -> list[float]:
    """The numbers just below and just above."""
    step = 1 if isinstance(number, int) else abs(number) / 16 or 1 / 16
    return [number - step, number + step]


def edge_arguments(call: Call) -> Iterator[Call]:
    """Numbers where a guard is likely to be wrong: equal, swapped, zero, negated, or just beside."""
    given = {p.name: call.arguments[p.name] for p in call.plain_parameters if is_quantity(p)}
    if not is_resizable(call):
        return
    numbers = {name: value for name, value in given.items() if type(value) in (int, float)}
    for (a, x), (b, y) in itertools.combinations(numbers.items(), 2):
        for first, second in ((x, x), (y, y), (y, x), (0, 0), (-x, -y), (-y, -x), (-y, -y)):
            yield call.with_arguments({a: first, b: second})
    for name, value in given.items():
        if name in numbers:
            values = [0, 1, -value, *beside(value)]
        elif isinstance(value, (list, tuple)):
            values = [[0] * len(value), [1] * len(value), [-n for n in value], value[::-1]]
            values += [value[:1], [n + 1 for n in value], [n - 1 for n in value]]
        else:
            continue
        yield from (call.with_arguments({name: each}) for each in values)


def other_kinds(call: Call, rng: Rng) -> Iterator[Call]:
    """Calls that may need other rules: with the defaults, with each flag, mode and dim, and with
    a tensor more or fewer."""
    defaults = {p.name: p.default for p in call.parameters if p.default is not schemas.REQUIRED}
    if is_resizable(call):
        yield _with_arguments(call, defaults)
    for parameter in call.parameters:
        value = call.arguments[parameter.name]
        values: list[Any] = []
        if parameter in call.plain_parameters:
            is_kind = not is_quantity(parameter) and "ScalarType" not in parameter.real_type
            if "bool" in parameter.type or (is_kind and is_resizable(call)):
                values = other_values(parameter, call, rng)
        elif parameter.type == "List[Tensor]":
            values = [value[1:], [*value, call.tensors[refs_in(value)[0].number].clone()]]
        elif parameter.type == "Optional[Tensor]":
            values = [None]
        elif parameter.type == "Tensor" and schemas.has_tag(call.callee, "pointwise"):
            values = [2.5]  # some take a number for a tensor
        yield from (_with_arguments(call, {parameter.name: each}) for each in values)


def other_dtypes(call: Call, rng: Rng, _: Sizes = ()) -> Iterator[Call]:
    """Integers for floats or floats for integers, in all the data and in each tensor alone."""
    data = [i for i, role in enumerate(call.roles) if role in ("data", "sorted")]
    inexact = [i for i in data if is_inexact(call.tensors[i].dtype)]
    group, other = (inexact, torch.int64) if inexact else (data, torch.float32)
    alone = [([i], dtype) for i in group for dtype in (other, torch.float64)]
    lone_masks = [([i], torch.bool) for i in group if len(group) > 1]
    for which, dtype in [(group, other), *alone, (group, torch.bool), *lone_masks]:
        yield call.with_tensors({i: _cast(call.tensors[i], dtype) for i in which})


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.is_complex():
        return tensor
    if is_inexact(dtype) or not tensor.is_floating_point():
        return tensor.to(dtype)
    if dtype == torch.bool:
        return tensor > 0
    return (tensor * 3).nan_to_num(0).clamp(-20, 20).ceil().to(dtype)


def other_data(call: Call, rng: Rng, _: Sizes = ()) -> Iterator[Call]:
    """Other layouts in memory, and ties."""
    yield call.with_tensors({i: _strided(t, rng) for i, t in enumerate(call.tensors)})
    tied = {
        i: t.flatten()[:2][torch.tensor(rng.choices(range(2), k=t.numel()))].reshape(t.shape)
        for i, t in enumerate(call.tensors)
        if call.roles[i] == "data" and t.numel() > 2
    }
    yield call.with_tensors(tied)
    i = rng.randrange(len(call.tensors))
    yield call.with_tensors({i: _strided(call.tensors[i], rng)})
    yield call.with_tensors(dict(enumerate(map(_with_gaps, call.tensors))))


def _strided(tensor: torch.Tensor, rng: Rng) -> torch.Tensor:
    """The same values with the dims in another order in memory, or with gaps."""
    if tensor.ndim > 1 and rng.random() < 0.8:
        order = rng.sample(range(tensor.ndim), tensor.ndim)
        back = [order.index(d) for d in range(tensor.ndim)]
        return tensor.permute(order).contiguous().permute(back)
    return _with_gaps(tensor)


def _with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    return torch.stack([tensor, tensor], -1)[..., 0]
