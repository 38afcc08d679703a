"""The ways in which a call can be changed: its sizes, ranks, broadcasts, arguments and dtypes.

No op is known by name. The guesses come from the schema, and many are no valid calls.
"""

import dataclasses
import itertools
import math
import random
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from ..calls import kernels
from ..calls.call import Call, refs_in
from ..calls.facts import is_inexact, names_a_choice, names_dims
from ..calls.sample import Sample, show_arguments, with_only_results
from ..errors import Refused, attempt
from ..torchapi import schemas
from ..torchapi.schemas import Parameter
from ..torchapi.trees import leaves, replace

Shape = Sequence[int]
MOST_ELEMENTS = 20_000  # of a call that is made larger


def call_of(sample: Sample) -> Call:
    """The sample's call, ready to be changed: the aten call, if the sample is one."""
    program = sample.program
    if sample.has_reference:
        call = Call(None, (), {})
    elif (
        len(program.calls) == 1
        and schemas.is_overload(program.calls[0].function)
        and not (sample.state or program.constants)
    ):
        call = Call(program.calls[0].function, program.calls[0].args, program.calls[0].kwargs)
    elif isinstance(sample.function, Call):
        call = sample.function
    else:
        call = Call(None, (), {})
    return python_call_of(sample, dataclasses.replace(call, tensors=sample.tensors))


def python_call_of(sample: Sample, call: Call) -> Call:
    """The call that made the sample, ready to be changed. With other shapes, a Python function
    may turn into other aten calls than the sample's."""
    roles = sample.traits.roles
    if [t.shape for t in call.tensors] != [t.shape for t in sample.tensors]:
        roles = tuple("data" if is_inexact(t.dtype) else "index" for t in call.tensors)
    return dataclasses.replace(call, parent=sample, roles=roles)


def is_resizable(call: Call) -> bool:
    """False if an input holds values, such as pivots, that are safe only with its own shapes."""
    assert call.parent is not None
    if schemas.is_overload(call.callee):  # such an input may have been optional, and be gone
        return {"fixed", "unchecked"}.isdisjoint(call.roles)
    return call.parent.traits.resizable


def tensor_of_shape(
    tensor: torch.Tensor, shape: Shape, role: str, rng: random.Random
) -> torch.Tensor:
    """A tensor of another shape whose values lie within this one's range."""
    shape = tuple(shape)
    if shape == tensor.shape:
        return tensor
    generator = torch.Generator().manual_seed(rng.getrandbits(31))
    flat = tensor.detach().cpu().flatten()
    if not len(flat):
        flat = torch.tensor([0, 0 if role == "index" else 1]).to(flat.dtype)
    made = flat[torch.randint(len(flat), shape, generator=generator)]
    if tensor.is_floating_point() and flat.isfinite().all():
        low, high = float(flat.min()), float(flat.max())
        steps = torch.randint(33, shape, generator=generator).double()
        made = (steps / 32 * (high - low) + low).to(flat.dtype)
        if _is_square(tensor.shape) and _is_square(shape) and torch.equal(tensor, tensor.mT):
            # The op may need a symmetric matrix, or even a positive definite one.
            diagonal = 2 * shape[-1] * max(-low, high, 1)
            made = made + made.mT + diagonal * torch.eye(shape[-1], dtype=made.dtype)
    if role == "sorted" and made.ndim:
        made = made.sort(-1).values
    return made.to(tensor.device)


def _is_square(shape: Shape) -> bool:
    return len(shape) > 1 and shape[-1] == shape[-2]


def with_shapes(call: Call, shapes: Sequence[Shape], rng: random.Random) -> Call:
    """Indices are kept below the smallest size that changed. Huge shapes change nothing."""
    old = call.shapes
    if sum(map(math.prod, shapes)) > max(MOST_ELEMENTS, sum(map(math.prod, old))):
        return call
    new_sizes = [n for was, now in zip(old, shapes, strict=True) for n in set(now) - set(was)]
    changed = {}
    for i, (tensor, shape, role) in enumerate(zip(call.tensors, shapes, call.roles, strict=True)):
        changed[i] = tensor_of_shape(tensor, shape, role, rng)
        if role == "index" and new_sizes:
            changed[i] = changed[i].fmod(max(1, min(new_sizes)))
    return call.with_tensors(changed)


def resize_call(call: Call, sizes: Mapping[int, int], rng: random.Random, follow: bool) -> Call:
    """Every dim of one size gets another, and if `follow`, so do arguments that say that size."""
    shapes = [[sizes.get(n, n) for n in shape] for shape in call.shapes]
    changes: dict[str, Any] = {}
    if follow:
        for parameter in call.plain_parameters:
            value = call.arguments[parameter.name]
            if names_dims(parameter) or "int" not in parameter.real_type.lower():
                continue
            if type(value) is int and value > 1 and not names_a_choice(parameter):
                changes[parameter.name] = sizes.get(value, value)
            elif isinstance(value, (list, tuple)) and value:
                if re.search("stride|dilation|padding", parameter.name):
                    continue
                new = [sizes.get(n, n) for n in value]
                is_reshape = math.prod(value) == call.tensors[0].numel() != 1
                if is_reshape and math.prod(new) != math.prod(shapes[0]):
                    merged = max(value, key=lambda n: (n not in call.shapes[0], n))
                    new[value.index(merged)] = -1
                changes[parameter.name] = new
    return with_shapes(call, shapes, rng).with_arguments(changes)


def changed_sample(call: Call, fit_out: bool = True) -> Sample | Refused:
    """Run a call that was made from a sample. It is refused unless the plain op accepts it."""
    parent = call.parent
    assert parent is not None
    if not call.tensors:
        return Refused("it takes no tensor")
    function: Any = None if call.callee is None else call.function
    if (
        parent.is_one_aten_call
        and call.callee is parent.op
        and not parent.program.returns_last_result
    ):
        function = with_only_results(function, parent.output_slots)
    # Under one more mode, torch.compile would leave its function as it is.
    with nullcontext() if parent.traits.compiles else kernels.CheckedKernels(made_up=True):
        sample = attempt(parent.with_tensors, call.tensors, function)
    if isinstance(sample, Refused) or sample.traits.untestable:
        return sample
    # Torch resizes an `out=` tensor that does not fit, but has deprecated that.
    fitted = {}
    for k, i in sample.traits.out_arguments:
        shape = sample.traits.outputs[k].shape
        if shape != call.tensors[i].shape:
            fitted[i] = tensor_of_shape(call.tensors[i], shape, "data", random.Random(0))
    if fitted and fit_out:
        return changed_sample(call.with_tensors(fitted), fit_out=False)
    if fitted:
        return Refused("out= does not fit")
    if call.callee is None or sample.is_one_aten_call:
        return sample
    return dataclasses.replace(sample, args=show_arguments(call.args, call.kwargs))


def testable_sample(call: Call) -> Sample | Refused:
    """As `changed_sample`, but a call whose result cannot be compared is refused too."""
    sample = changed_sample(call)
    if sample and sample.traits.untestable:
        return Refused(sample.traits.untestable)
    return sample


Rng = random.Random
LONG = 264  # past the usual block sizes, and even on 2, 3 and 4 ranks
_SIZES = ((2, 12, 4, 6, 8), (3, 5, 7, 9))  # even and uneven; the first ones that the call lacks
_MOST_ALIKE = 4  # tensors whose shapes another one is given
_RANK_EDITS: tuple[Callable[[list[int]], list[int]], ...] = (
    lambda shape: [4, *shape],
    lambda shape: [3, *shape],
    lambda shape: [1, *shape],
    lambda shape: [2, 4, *shape],
    lambda shape: [*shape[:1], 6, *shape[1:]],
    lambda shape: [*shape, 4],
    lambda shape: shape[1:],
    lambda shape: shape[-1:],
    lambda shape: [],
)
_DTYPES = (torch.float64, torch.int64, torch.int16, torch.bool, torch.float32)
_NUMBERS = (0, 0.5, 1, 2, 3, -1, -2.5, 100, math.inf)
_WORDS = (
    "sum mean none prod amax amin max min floor trunc tanh add multiply left right L U ortho "
    "reflect constant"
)


class Change(NamedTuple):
    """One way to make one choice about a call. Changes of different choices can be combined."""

    kind: str  # size, empty, rank, shape, dtype, memory or argument, in the order they are applied
    subject: Hashable  # such as the size that changes, or the tensor
    apply: Callable[[Call], Call]

    @property
    def choice(self) -> Hashable:
        return self.kind, self.subject


def changes_of(call: Call, seed: int, long_dims: bool = False) -> list[Change]:
    """Every change to one choice, in the order in which several are applied."""
    changes: list[Change] = []

    def offer(kind: str, subject: Hashable, function: Callable[..., Call], *args: Any) -> None:
        changes.append(Change(kind, subject, lambda call: function(call, Rng(seed), *args)))

    everyone = range(len(call.tensors))
    if is_resizable(call):
        sizes = sorted({n for shape in call.shapes for n in shape})
        for size in sizes:
            for new, follow in itertools.product(_sizes_for(call, size, long_dims), (True, False)):
                offer("size", size, _with_size, size, new, follow)
            offer("empty", size, _with_size, size, 0, True)
        longest = [i for i in everyone if call.tensors[i].ndim == call.ndim]
        for which, edit in itertools.product((everyone, longest), _RANK_EDITS):
            offer("rank", None, _with_rank_changed, which, edit)
        for size, i in itertools.product(sizes, everyone):
            offer("rank", None, _with_dim_squeezed, size, i)
        for back, step in itertools.product(range(1, call.ndim + 1), (0, 1, -1)):
            offer("rank", None, _with_dim_changed, everyone, back, step)
        if len(everyone) > 1:
            for i in everyone:
                for back, step in itertools.product(range(1, call.tensors[i].ndim + 1), (0, 1, -1)):
                    offer("shape", i, _with_dim_changed, [i], back, step)
                for edit in _RANK_EDITS:
                    offer("shape", i, _with_rank_changed, [i], edit)
                for j in everyone[:_MOST_ALIKE]:
                    offer("shape", i, _with_batch_dim, i, j)
                    for ndim in range(call.tensors[j].ndim + 1):
                        for one in range(-1, ndim):
                            offer("shape", i, _with_broadcast_shape, i, j, ndim, one)
        for which, dtype in _other_dtypes(call):
            offer("dtype", None, _in_dtype, which, dtype)
    for which in (everyone, *([i] for i in everyone)):
        offer("memory", None, _with_storage, which, _strided)
    offer("memory", None, _with_storage, everyone, _with_gaps)
    offer(
        "memory", None, _with_storage, [i for i in everyone if call.roles[i] == "data"], _with_ties
    )
    for parameter in call.parameters:
        for n in range(len(_values_for(parameter, call, Rng(seed)))):
            offer("argument", parameter.name, _with_value, parameter, n)
    return changes


def _sizes_for(call: Call, size: int, long_dims: bool) -> list[int]:
    """1, even and uneven, and multiples of what may be a block or a step."""
    taken = {n for shape in call.shapes for n in shape}
    even, odd = ([n for n in choices if n not in taken] for choices in _SIZES)
    numbers = leaves([call.arguments[p.name] for p in call.plain_parameters if is_quantity(p)])
    steps = [n for n in numbers if type(n) is int and n > 1 and size % n == 0][:2]
    steps += [size // 2] if size > 8 and size % 2 == 0 else []
    multiples = [step * times for step in steps for times in (1, 3, 4)]
    long = [LONG, LONG + 1] if long_dims else []
    return list(dict.fromkeys([1, *even[:2], *odd[:2], *multiples, *long]))


def _with_size(call: Call, rng: Rng, size: int, new: int, follow: bool) -> Call:
    return resize_call(call, {size: new}, rng, follow)


def _with_rank_changed(
    call: Call, rng: Rng, which: Sequence[int], edit: Callable[[Any], Any]
) -> Call:
    """Arguments that name a dim which is gone then name the last."""
    made = with_shapes(call, [edit(s) if i in which else s for i, s in enumerate(call.shapes)], rng)
    if made.ndim >= call.ndim:
        return made
    dims = {p.name: call.arguments[p.name] for p in call.plain_parameters if names_dims(p)}
    return made.with_arguments(
        replace(dims, int, lambda d: d if -made.ndim <= d < made.ndim else -1)
    )


def _with_dim_squeezed(call: Call, rng: Rng, size: int, i: int) -> Call:
    """One size becomes 1 everywhere, and tensor `i` does without that dim."""
    shapes = [[1 if n == size else n for n in shape] for shape in call.shapes]
    shapes[i] = [n for n in call.shapes[i] if n != size]
    return with_shapes(call, shapes, rng)


def _with_dim_changed(call: Call, rng: Rng, which: Sequence[int], back: int, step: int) -> Call:
    """One dim, counted from the right, grows by `step`, or becomes 1 if that is 0."""
    shapes = call.shapes
    for shape in (shapes[i] for i in which if len(shapes[i]) >= back):
        shape[-back] = max(1, shape[-back] + step) if step else 1
    return with_shapes(call, shapes, rng)


def _with_broadcast_shape(call: Call, rng: Rng, i: int, j: int, ndim: int, one: int) -> Call:
    """Tensor `i` takes the last `ndim` sizes of tensor `j`, but for a 1 at position `one`."""
    shapes = call.shapes
    last = shapes[j][-ndim:] if ndim else []
    shapes[i] = [1 if d == one else n for d, n in enumerate(last)]
    return with_shapes(call, shapes, rng)


def _with_batch_dim(call: Call, rng: Rng, i: int, j: int) -> Call:
    """Tensor `i` takes the shape of tensor `j` behind one more dim, along which `j` is broadcast."""
    shapes = call.shapes
    shapes[i] = [8, *shapes[j]]
    return with_shapes(call, shapes, rng)


def _other_dtypes(call: Call) -> list[tuple[list[int], torch.dtype]]:
    """Integers for floats or floats for integers, in all the data and in each tensor alone."""
    data = [i for i, role in enumerate(call.roles) if role in ("data", "sorted")]
    inexact = [i for i in data if is_inexact(call.tensors[i].dtype)]
    group, other = (inexact, torch.int64) if inexact else (data, torch.float32)
    alone = [([i], dtype) for i in group for dtype in (other, torch.float64, torch.bool)]
    return [(group, other), (group, torch.bool), *alone]


def _in_dtype(call: Call, _: Rng, which: Sequence[int], dtype: torch.dtype) -> Call:
    return call.with_tensors({i: _cast(call.tensors[i], dtype) for i in which})


def _with_storage(
    call: Call, rng: Rng, which: Sequence[int], store: Callable[..., torch.Tensor]
) -> Call:
    return call.with_tensors({i: store(call.tensors[i], rng) for i in which})


def _with_ties(tensor: torch.Tensor, rng: Rng) -> torch.Tensor:
    if tensor.numel() <= 2:
        return tensor
    return tensor.flatten()[rng.choices(range(2), k=tensor.numel())].reshape(tensor.shape)


def _values_for(parameter: Parameter, call: Call, rng: Rng) -> list[Any]:
    if parameter not in call.plain_parameters:
        return [None] if parameter.type == "Optional[Tensor]" else []
    is_safe = is_resizable(call) or "bool" in parameter.type
    return other_values(parameter, call, rng) if is_safe else []


def _with_value(call: Call, rng: Rng, parameter: Parameter, n: int) -> Call:
    """The values are found anew, since dims and optional tensors must fit the changed shapes."""
    values = _values_for(parameter, call, rng)[n:] if call.tensors else []
    return with_arguments(call, {parameter.name: values[0]}) if values else call


def batched_call(call: Call) -> Call:
    """Four copies of each tensor along a new dim. Pivots and the like still fit their data."""
    return call.with_tensors({i: torch.stack([t] * 4) for i, t in enumerate(call.tensors)})


def with_arguments(call: Call, changes: dict[str, Any]) -> Call:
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


def _optional_tensors(call: Call, rng: Rng) -> list[torch.Tensor]:
    """Positive weights, in the shape of another tensor or of one of its dims."""
    shapes = [t.shape for t in call.tensors] + [(n,) for t in call.tensors for n in t.shape] + [()]
    like = next((t for t in call.tensors if t.is_floating_point()), call.tensors[0])
    weights = torch.tensor([0.5, 4.0]).to(like)
    return [tensor_of_shape(weights, shape, "data", rng) for shape in dict.fromkeys(shapes)]


def _other_lists(value: object, call: Call, rng: Rng) -> list[Any]:
    if not value or not isinstance(value, (list, tuple)):
        return []
    items = list(value)
    k = rng.randrange(len(value))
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


def numbers_beside(number: float) -> list[float]:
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
            values = [0, 1, -value, *numbers_beside(value)]
        elif isinstance(value, (list, tuple)):
            values = [[0] * len(value), [1] * len(value), [-n for n in value], value[::-1]]
            values += [value[:1], [n + 1 for n in value], [n - 1 for n in value]]
        else:
            continue
        yield from (call.with_arguments({name: each}) for each in values)


def calls_of_other_kinds(call: Call, rng: Rng) -> Iterator[Call]:
    """Calls that may need other rules: with the defaults, with each flag, mode and dim, and with
    a tensor more or fewer."""
    defaults = {p.name: p.default for p in call.parameters if p.default is not schemas.REQUIRED}
    if is_resizable(call):
        yield with_arguments(call, defaults)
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
        yield from (with_arguments(call, {parameter.name: each}) for each in values)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.is_complex():
        return tensor
    if is_inexact(dtype) or not tensor.is_floating_point():
        return tensor.to(dtype)
    if dtype == torch.bool:
        return tensor > 0
    return (tensor * 3).nan_to_num(0).clamp(-20, 20).ceil().to(dtype)


def _strided(tensor: torch.Tensor, rng: Rng) -> torch.Tensor:
    """The same values with the dims in another order in memory, or with gaps."""
    if tensor.ndim > 1 and rng.random() < 0.8:
        order = rng.sample(range(tensor.ndim), tensor.ndim)
        back = [order.index(d) for d in range(tensor.ndim)]
        return tensor.permute(order).contiguous().permute(back)
    return _with_gaps(tensor, rng)


def _with_gaps(tensor: torch.Tensor, _: Rng) -> torch.Tensor:
    return torch.stack([tensor, tensor], -1)[..., 0]
