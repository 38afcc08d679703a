"""Calls near the user's samples: other ranks, sizes, arguments and dtypes, for a draft to face."""

import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..errors import describe
from ..internals import schemas
from ..internals.trees import replace, tensors_in
from ..samples.sample import Sample, of_aten_call
from ..samples.traits import is_inexact

Arguments = dict[str, Any]
_MOST_ELEMENTS = 20_000
_LONG = 264  # past the usual block sizes, and even on 2, 3 and 4 ranks


def arguments_of(sample: Sample) -> Arguments:
    return schemas.named_arguments(sample.op, *sample.aten_arguments())


def names_dims(parameter: schemas.Parameter) -> bool:
    return "int" in parameter.type and bool(
        re.fullmatch(r"(\w+_)?(d|dims?|axis|axes)\d?", parameter.name)
    )


def _other_values(
    parameter: schemas.Parameter, value: Any, ndim: int, rng: random.Random
) -> list[Any]:
    """What else the argument might be. A draft only trusts the seen values of any other kind."""
    kind, optional = parameter.type, [None] * parameter.type.startswith("Optional")
    if names_dims(parameter) and "List" in kind:
        picks = [rng.sample(range(ndim), rng.randint(1, ndim)) for _ in range(4 * bool(ndim))]
        signed = [[d - ndim * rng.randint(0, 1) for d in dims] for dims in picks]
        return [*signed, rng.sample(range(ndim), ndim), [], *optional]
    if names_dims(parameter):
        return [*range(-ndim - 1, ndim + 1), *optional]
    if "List" in kind or (value is None and not re.search("bool|float|number", kind)):
        return []
    if "bool" in kind:
        return [True, False, *optional]
    if re.search("float|number", kind) or type(value) is float:
        return [0, 0.5, 1, 2, 3, -1, -2.5, 100, float("inf"), *optional]
    if type(value) is int and not re.search("dtype|layout|format", parameter.name):
        return [0, 1, 2, 3, -1, value + 1, 2 * value]
    return []


def is_varied(parameter: schemas.Parameter, values: Sequence[Any]) -> bool:
    return all(_other_values(parameter, value, 1, random.Random(0)) for value in values)


class Prober:
    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples, self._op = samples, samples[0].op
        self._rng = random.Random(0)
        self._values = torch.Generator().manual_seed(0)
        self._seen = {(sample.shapes, sample.args) for sample in samples}
        self.last_refusal = ""

    def _shapes(self, old: list[list[int]]) -> list[list[int]]:
        rng = self._rng
        sizes = sorted({n for shape in old for n in shape})
        # Sizes that are equal may have to stay so, and some must remain multiples of others.
        scale = rng.choice([0, 0, 2, 3])
        moved = {
            n: n if n == 1 or rng.random() < 0.25 else n * scale or rng.randint(2, 7) for n in sizes
        }
        if sizes and rng.random() < 0.25:
            moved[rng.choice(sizes)] = rng.choice([1, 1, 1, _LONG, _LONG + 1])
        shapes = [[moved[n] for n in shape] for shape in old]
        longest = [shape for shape in shapes if len(shape) == max(map(len, shapes))]
        grow = rng.random() < 0.55
        for _ in range(rng.choice([0, 0, 1, 1, 2] + [3, 4] * (not grow))):
            lead = rng.randint(2, 5)
            for shape in rng.choice([shapes, longest, longest, [rng.choice(shapes)]]):
                shape[:] = [lead, *shape] if grow else shape[1:]
        places = [(shape, d) for shape in shapes for d in range(len(shape))]
        if places and rng.random() < 0.5:  # broadcast, or part sizes that were equal by chance
            size = rng.choice([1, 1, rng.randint(2, 7)])
            for shape, d in rng.sample(places, min(len(places), rng.randint(1, 2))):
                shape[d] = size
        return shapes

    def _tensor(
        self, like: torch.Tensor, shape: list[int], role: str, dtype: torch.dtype
    ) -> torch.Tensor:
        if role != "data" or not is_inexact(dtype):
            return torch.full(shape, int(role == "data"), dtype=dtype, device=like.device)
        values = torch.rand(shape, generator=self._values) * 0.8 + 0.1
        if len(shape) > 1 and shape[-1] == shape[-2] and self._rng.random() < 0.5:
            values = values + values.mT + 2 * shape[-1] * torch.eye(shape[-1])  # positive definite
        return values.to(like.device, dtype)

    def _reshaped(self, sample: Sample, shapes: list[list[int]] | None = None) -> Arguments:
        arguments, roles = arguments_of(sample), sample.traits.roles
        if not sample.traits.resizable:
            return arguments
        recast = shapes is None and self._rng.random() < 0.12
        shapes = shapes or self._shapes([list(t.shape) for t in sample.tensors])
        if sum(torch.Size(shape).numel() for shape in shapes) > _MOST_ELEMENTS:
            shapes = self._shapes([[min(n, 2 + n % 5) for n in t.shape] for t in sample.tensors])
        made = (
            self._tensor(
                t, shape, role, _other_dtype(t.dtype) if recast and role == "data" else t.dtype
            )
            for t, shape, role in zip(sample.tensors, shapes, roles, strict=True)
        )
        changed: Arguments = replace(arguments, torch.Tensor, lambda _: next(made))
        return changed

    def _choices(self, arguments: Arguments) -> dict[str, list[Any]]:
        ndim = max(t.ndim for t in tensors_in(arguments))
        plain = [p for p in schemas.parameters(self._op) if not tensors_in(arguments[p.name])]
        found = {p.name: _other_values(p, arguments[p.name], ndim, self._rng) for p in plain}
        return {name: values for name, values in found.items() if values}

    def _captured(self, arguments: Arguments) -> Iterator[Sample]:
        keywords = {p.name for p in schemas.parameters(self._op) if p.keyword_only}
        args = tuple(value for name, value in arguments.items() if name not in keywords)
        if any(t.ndim > 5 for t in tensors_in(args)):
            return
        try:
            sample = of_aten_call(
                self._op, args, {name: arguments[name] for name in sorted(keywords)}
            )
        except Exception as error:  # most guesses are not calls that the op takes
            self.last_refusal = describe(error)
            return
        key = (sample.shapes, sample.args)
        outputs = len(self._samples[0].traits.outputs)
        usable = (
            sample.single and not sample.traits.untestable and len(sample.traits.outputs) == outputs
        )
        if usable and key not in self._seen:
            self._seen.add(key)
            yield sample

    def one_change_at_a_time(self) -> Iterator[Sample]:
        """The richest sample with one argument changed, or one tensor's rank, or one size 1 or large."""
        sample = max(self._samples, key=lambda s: max(t.ndim for t in s.tensors))
        arguments, shapes = arguments_of(sample), [list(t.shape) for t in sample.tensors]
        for i, shape in enumerate(shapes):
            shorter = [shape[d + 1 :] for d in range(len(shape))]
            broadcast = [[*shape[:d], 1, *shape[d + 1 :]] for d in range(len(shape))]
            for changed in (*shorter, *broadcast, [3, *shape]):
                yield from self._captured(
                    self._reshaped(sample, [*shapes[:i], changed, *shapes[i + 1 :]])
                )
        for cut in range(1, max(map(len, shapes)) + 1):
            yield from self._captured(self._reshaped(sample, [shape[cut:] for shape in shapes]))
        for size in sorted({n for shape in shapes for n in shape if n > 1}):
            long = [[_LONG if n == size else n for n in shape] for shape in shapes]
            yield from self._captured(self._reshaped(sample, long))
        for name, values in self._choices(arguments).items():
            for value in values:
                yield from self._captured({**arguments, name: value})

    def at_random(self, count: int) -> list[Sample]:
        found: list[Sample] = []
        for _ in range(count * 25):
            arguments = self._reshaped(self._rng.choice(self._samples))
            for name, values in self._choices(arguments).items():
                if self._rng.random() < 0.5:
                    arguments[name] = self._rng.choice(values)
            found += self._captured(arguments)
            if len(found) == count:
                break
        return found


def _other_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype.is_floating_point else torch.float32
