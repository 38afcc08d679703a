"""Running a call on terms in place of numbers.

A few tables say what aten ops compute, and torch's decompositions lead most others to those. The
call runs on real tensors, and each storage that depends on the inputs has a shadow with a term for
each element. So views, strides and writes need no model of their own.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..calls.call import VALUE_READS, Call, refs_in
from ..calls.copies import is_dense, keep_strides
from ..calls.facts import facts_of, is_inexact
from ..errors import Refused, attempt
from ..placements.pieces import Array, to_array
from ..torchapi import schemas
from ..torchapi.modes import Mode, unwatched
from ..torchapi.schemas import Overload
from ..torchapi.trees import Args, Kwargs, tensors_in
from .terms import ZERO, Function, NotModelledError, Term, Terms

Model = Callable[..., Term]  # gets the Terms, and a term or None for each of the op's arguments


_MOST_PRODUCTS = 5000


def _neg(terms: Terms, a: Term) -> Term:
    return terms.sub(ZERO, a)


def _clamp(terms: Terms, a: Term, low: Term | None, high: Term | None) -> Term:
    a = a if low is None else terms.max(a, low)
    return a if high is None else terms.min(a, high)


def trunc(terms: Terms, a: Term) -> Term:
    return terms.where(
        terms.less(a, ZERO), _neg(terms, terms.floor(_neg(terms, a))), terms.floor(a)
    )


_POINTWISE: dict[str, Model] = {
    "add": lambda t, a, b, alpha=None: t.add(a, b if alpha in (None, t.one) else t.mul(alpha, b)),
    "sub": lambda t, a, b, alpha=None: t.sub(a, b if alpha in (None, t.one) else t.mul(alpha, b)),
    "mul": Terms.mul,
    "div": Terms.div,
    "reciprocal": lambda t, a: t.div(t.one, a),
    "neg": _neg,
    "abs": lambda t, a: t.max(a, _neg(t, a)),
    "relu": lambda t, a: t.max(a, ZERO),
    "sign": lambda t, a: t.sub(t.less(ZERO, a), t.less(a, ZERO)),
    "floor": Terms.floor,
    "ceil": lambda t, a: _neg(t, t.floor(_neg(t, a))),
    "trunc": trunc,
    **dict.fromkeys(("maximum", "fmax", "clamp_min"), Terms.max),
    **dict.fromkeys(("minimum", "fmin", "clamp_max"), Terms.min),
    "clamp": _clamp,
    "where": Terms.where,
    "masked_fill": lambda t, a, mask, value: t.where(mask, value, a),
    "lt": Terms.less,
    "gt": lambda t, a, b: t.less(b, a),
    "le": lambda t, a, b: t.logical_not(t.less(b, a)),
    "ge": lambda t, a, b: t.logical_not(t.less(a, b)),
    "eq": Terms.equal,
    "ne": lambda t, a, b: t.logical_not(t.equal(a, b)),
    "logical_not": Terms.logical_not,
    "logical_and": lambda t, a, b: t.min(t.is_nonzero(a), t.is_nonzero(b)),
    "logical_or": lambda t, a, b: t.max(t.is_nonzero(a), t.is_nonzero(b)),
}
_REDUCTIONS: dict[str, Model] = {
    "sum": Terms.add,
    "mean": Terms.mean,
    "prod": Terms.mul,
    **dict.fromkeys(("amax", "max"), Terms.max),
    **dict.fromkeys(("amin", "min"), Terms.min),
    "any": lambda t, *line: t.max(ZERO, *map(t.is_nonzero, line)),
    "all": lambda t, *line: t.min(t.one, *map(t.is_nonzero, line)),
}
_RUNNING = {"cumsum": "sum", "cumprod": "prod", "cummax": "max", "cummin": "min"}
# Functions that keep their direction over all the reals.
_SLOPES = dict.fromkeys(
    [
        "sigmoid",
        "tanh",
        "exp",
        "exp2",
        "expm1",
        "erf",
        "atan",
        "asinh",
        "sinh",
        "round",
        "special_ndtr",
    ],
    1,
) | {"erfc": -1}
# These treat each line along their `dim` by itself, in a way that the solver is not told.
_ALONG_DIMS = re.compile(
    "sort|topk|arg(max|min)|max|min|(nan)?median|mode|kthvalue|cum(max|min)|logcumsumexp|logsumexp"
    "|_(log_|safe_)?softmax|(var|std)(_mean)?|linalg_vector_norm|_fft_...|aminmax"
)
_ON_MATRICES = re.compile(
    "_?linalg_(det|slogdet|inv_ex|cholesky_ex|qr|svd|eig|eigh|eigvals|lu|lu_factor_ex|solve_ex|pinv"
    "|matrix_exp|solve_triangular|lu_solve|householder_product)|cholesky(_solve|_inverse)?|geqrf"
)
_ON_IMAGES = re.compile(
    r"_?(?:(?:adaptive_)?(?:max|avg)_pool|upsample_[a-z_]*?)(\d)d(?!.*backward).*"
)
# These only move elements and fill with zeros, so they run on a tensor of terms as they are.
MOVES = re.compile(
    "clone|cat|stack|flip|roll|rot90|repeat|tri[lu]|diag_embed|block_diag|\\w+_copy|_unsafe_view|im2col"
    "|(slice|select|diagonal|as_strided)_scatter|(reflection|replication)_pad\\dd|pixel_(un)?shuffle"
    "|channel_shuffle|(select|slice|diagonal)_backward|index|index_select|gather|embedding|take|rev"
)


def is_pointwise(op: schemas.Overload) -> bool:
    """By torch's tag, which the prims lack and the aten ops of their names have."""
    packet = schemas.find_operator(f"aten.{schemas.stem(op)}") if op.namespace == "prims" else None
    relatives = schemas.overloads_of(packet) if packet else [op] if op.namespace == "aten" else []
    return any(schemas.has_tag(each, "pointwise") for each in relatives)


def is_primitive(op: schemas.Overload) -> bool:
    """Whether decomposing it would only give a prim of the same name, or lose its direction."""
    return schemas.stem(op) in _SLOPES or bool(schemas.find_operator(f"prims.{schemas.stem(op)}"))


def elementwise(function: Callable[..., Term], *arrays: Any) -> Array:
    """None stays None."""
    given = np.broadcast_arrays(*map(np.asarray, arrays))
    columns = [each.ravel().tolist() for each in given]
    return np.array(list(map(function, *columns)), np.int64).reshape(given[0].shape)


def _by_line(array: Array, dims: Sequence[int]) -> Array:
    """A matrix with a row for each place along the other dims."""
    size = math.prod(array.shape[d] for d in dims)
    count = math.prod(n for d, n in enumerate(array.shape) if d not in dims)
    return np.moveaxis(array, dims, range(-len(dims), 0)).reshape(count, size)


def _from_lines(lines: Array, dims: Sequence[int], shape: Sequence[int]) -> Array:
    """The inverse of `_by_line`."""
    order = [d for d in range(len(shape)) if d not in dims] + list(dims)
    return lines.reshape([shape[d] for d in order]).transpose(np.argsort(order))


def _dims_of(call: Call) -> list[int]:
    ndim, dims = call.tensors[0].ndim, call.arguments.get("dim", call.arguments.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims
    if not ndim or (
        dims == [] and (call.op.namespace == "prims" or schemas.stem(call.op) in ("any", "all"))
    ):
        return []
    return sorted(d % ndim for d in dims or range(ndim))


def exact_model(
    terms: Terms, call: Call, arrays: Sequence[Array], results: Sequence[torch.Tensor]
) -> list[Array] | None:
    """The terms of each result; None for an op that is in no table. `arrays` are its tensors'."""
    stem = schemas.stem(call.op)
    named = schemas.named_arguments(call.op, *call.filled_with(arrays))
    if stem in ("mm", "bmm", "mv", "dot", "vdot"):
        rows, columns = arrays
        rows = rows[None] if rows.ndim == 1 else rows
        columns = columns[None] if columns.ndim == 1 else columns.swapaxes(-1, -2)
        products = elementwise(terms.mul, rows[..., :, None, :], columns[..., None, :, :])
        return [
            np.array(
                [terms.add(*line) for line in _by_line(products, [products.ndim - 1]).tolist()]
            )
        ]
    if stem == "convolution" and not named["transposed"]:
        return [_convolution(terms, named)]
    if (
        stem == "pow"
        and type(named.get("exponent")) in (int, float)
        and named["exponent"] in (1, 2, 3)
    ):
        return [elementwise(lambda a: terms.mul(*[a] * int(named["exponent"])), arrays[0])]
    is_integer_division = stem == "div" and not results[0].is_floating_point()
    if stem in _POINTWISE and not named.pop("rounding_mode", None) and not is_integer_division:
        given = [
            v if v is None or isinstance(v, np.ndarray) else terms.constant(v)
            for v in named.values()
        ]
        return [elementwise(functools.partial(_POINTWISE[stem], terms), *given)]
    if len(arrays) > 1 or (stem not in _REDUCTIONS and stem not in _RUNNING):
        return None
    dims = _dims_of(call)
    reduce = _REDUCTIONS[_RUNNING.get(stem, stem)]
    lines = _by_line(arrays[0], dims).tolist()
    if stem in _RUNNING:
        running = [
            list(itertools.accumulate(line, functools.partial(reduce, terms))) for line in lines
        ]
        values = _from_lines(np.array(running, np.int64), dims, arrays[0].shape)
    else:
        values = np.array([reduce(terms, *line) for line in lines], np.int64)
    return [values, *_opaque(terms, call, arrays, results, dims)[1:]] if results[1:] else [values]


def _convolution(terms: Terms, named: Kwargs) -> Array:
    image, weight, bias = named["input"], named["weight"], named["bias"]
    count = image.ndim - 2
    stride, padding, dilation = (
        np.broadcast_to(named[name], count).tolist() for name in ("stride", "padding", "dilation")
    )
    image = np.pad(image, [(0, 0), (0, 0), *((n, n) for n in padding)], constant_values=ZERO)
    spans = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(image, spans, range(2, image.ndim))  # type: ignore[call-overload]
    windows = windows[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]
    if windows.size * len(weight) > _MOST_PRODUCTS * named["groups"]:
        raise NotModelledError("the convolution is too large")
    channels = []
    for k, kernel in enumerate(weight):
        first = k * named["groups"] // len(weight) * len(kernel)
        lines = _by_line(
            windows[:, first : first + len(kernel)], [1, *range(2 + count, windows.ndim)]
        )
        products = elementwise(terms.mul, lines, kernel.ravel()).tolist()
        sums = [terms.add(ZERO if bias is None else int(bias[k]), *line) for line in products]
        channels.append(np.array(sums, np.int64).reshape(len(image), -1))
    return np.stack(channels, 1)


def opaque_model(
    terms: Terms, call: Call, arrays: Sequence[Array], results: Sequence[torch.Tensor]
) -> list[Array] | None:
    """For an op of which we know only which elements go into which; None if not even that."""
    stem, ndim = schemas.stem(call.op), call.tensors[0].ndim
    if is_pointwise(call.op):
        return _opaque(terms, call, np.broadcast_arrays(*arrays), results, [])
    on_images = _ON_IMAGES.fullmatch(stem)
    if len(arrays) == 1 and _ALONG_DIMS.fullmatch(stem):
        return _opaque(terms, call, arrays, results, _dims_of(call))
    if len(arrays) == 1 and on_images:
        return _opaque(terms, call, arrays, results, range(ndim - int(on_images[1]), ndim))
    batch = arrays[0].shape[:-2]
    if _ON_MATRICES.fullmatch(stem) and all(
        a.shape[: len(batch)] == batch and a.ndim <= ndim for a in arrays
    ):
        return _opaque(terms, call, arrays, results, range(len(batch), ndim))
    return None


def has_opaque_model(op: schemas.Overload) -> bool:
    """Whether that is to be preferred to the op's decomposition."""
    names = (_ALONG_DIMS, _ON_IMAGES, _ON_MATRICES)
    return any(each.fullmatch(schemas.stem(op)) for each in names) or (
        is_pointwise(op) and is_primitive(op)
    )


def _opaque(
    terms: Terms,
    call: Call,
    arrays: Sequence[Array],
    results: Sequence[torch.Tensor],
    dims: Sequence[int],
) -> list[Array]:
    """One unknown function of the elements along these dims, for each place along the others."""
    others = [d for d in range(arrays[0].ndim) if d not in dims]
    own_dims = [[d for d in range(array.ndim) if d not in others] for array in arrays]
    shapes = [
        [1 if d in others else n for d, n in enumerate(array.shape)] if dims else []
        for array in arrays
    ]
    dtypes, function = [tensor.dtype for tensor in call.tensors], call.function

    def compute(*values: Any) -> list[Any]:
        supply = iter(values)
        tensors = [
            torch.tensor(
                list(itertools.islice(supply, math.prod(shape))),
                dtype=torch.complex128 if dtype.is_complex else torch.float64,
            )
            .to(dtype)
            .view(shape)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        made = function(tensors)
        return [
            value
            for tensor in ([made] if isinstance(made, torch.Tensor) else made)
            for value in to_array(tensor).ravel().tolist()
        ]

    key = repr((call.op, call.args, call.kwargs, shapes, dtypes))
    stem = schemas.stem(call.op)
    lines = np.concatenate(list(map(_by_line, arrays, own_dims)), 1)
    if not dims and len(results) == 1:
        terms.functions[key] = Function(
            stem, lambda *values: compute(*values)[0], _SLOPES.get(stem, 0)
        )
        return [
            np.array([terms.node("call", tuple(line), key) for line in lines.tolist()], np.int64)
        ]
    terms.functions[key] = Function(stem, compute)
    calls = [terms.node("call", tuple(line), key) for line in lines.tolist()]
    made = []
    start = 0
    for result in results:
        size = result.numel() // max(1, len(calls))
        items = np.array(
            [[terms.node("item", (each,), start + n) for n in range(size)] for each in calls],
            np.int64,
        )
        keeps_its_dims = result.ndim == arrays[0].ndim and result.numel()
        made.append(_from_lines(items, dims, result.shape) if keeps_its_dims else items)
        start += size
    return made


def lookup_model(terms: Terms, call: Call, arrays: Sequence[Array], result: torch.Tensor) -> Array:
    """For `gather`, `index_select` and `embedding` with indices that are not known."""
    stem, (table, index) = schemas.stem(call.op), arrays
    if stem not in ("gather", "index_select", "embedding") or not table.ndim or not table.size:
        raise NotModelledError(f"{call.op} has indices that are not known")
    dim = call.arguments.get("dim", 0) % table.ndim
    choices = [
        call([torch.tensor(table), torch.full_like(call.tensors[1], n)]).numpy()
        for n in range(table.shape[dim])
    ]
    if stem != "gather":
        index = index.reshape(*index.shape, *[1] * (table.ndim - dim - 1))

    def pick(at: Term, *values: Term) -> Term:
        found = values[-1]
        for n, value in enumerate(values[:-1]):
            found = terms.where(terms.equal(at, terms.constant(n)), value, found)
        return found

    return elementwise(pick, index, *choices).reshape(result.shape)


_CASTS = ("_to_copy", "convert_element_type", "copy")
_MOST_DEPTH = 8  # of decompositions inside decompositions


class _NoReading(TorchFunctionMode):
    """Refuses code that takes values where no dispatch mode can follow them."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in VALUE_READS or name in (
            "data_ptr",
            "__dlpack__",
            "untyped_storage",
            "__contains__",
        ):
            raise NotModelledError(f"the call reads values with {name}")
        return func(*args, **(kwargs or {}))


class Symbolic(Mode):
    """Follows each aten call with the terms of its results."""

    def __init__(self, terms: Terms) -> None:
        super().__init__()
        self._terms, self._depth = terms, 0
        self._shadows: dict[Hashable, Array] = {}  # by the storage, which this keeps alive

    def run(
        self,
        call: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]],
        tensors: Sequence[torch.Tensor],
        arrays: Sequence[Array],
    ) -> list[Array]:
        """The terms of the call's outputs, where its tensors hold those of `arrays`."""
        tensors = [tensor.clone() for tensor in tensors]
        for tensor, array in zip(tensors, arrays, strict=True):
            self._write(tensor, array)
        with _NoReading(), self:
            outputs = call(tensors)
        return list(map(self._read, outputs))

    def _is_symbolic(self, tensor: torch.Tensor) -> bool:
        if not is_dense(tensor) or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            raise NotModelledError("a tensor is not a plain one on the CPU")
        return tensor.untyped_storage() in self._shadows

    def _shadow(self, tensor: torch.Tensor) -> Array:
        storage = tensor.untyped_storage()
        shadow = self._shadows[storage]
        if shadow.size * tensor.itemsize != storage.nbytes():
            raise NotModelledError("a tensor is resized, or read as another dtype")
        strides = [step * shadow.itemsize for step in tensor.stride()]
        return np.lib.stride_tricks.as_strided(
            shadow[tensor.storage_offset() :], tensor.shape, strides
        )

    def _read(self, tensor: torch.Tensor) -> Array:
        if self._is_symbolic(tensor):
            return self._shadow(tensor).copy()
        with unwatched():
            return elementwise(self._terms.constant, to_array(tensor))

    def _write(self, tensor: torch.Tensor, array: Array, is_new: bool = True) -> None:
        if not self._is_symbolic(tensor):
            count = tensor.untyped_storage().nbytes() // tensor.itemsize
            with unwatched():
                before = (
                    np.zeros(count, np.int64)
                    if is_new
                    else self._read(tensor.as_strided([count], [1], 0))
                )
            self._shadows[tensor.untyped_storage()] = before
        self._shadow(tensor)[...] = array.reshape(tensor.shape)

    def __torch_dispatch__(
        self, op: Overload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        call = Call.of(op, args, kwargs)
        facts = facts_of(op)
        stem = schemas.stem(op)
        if facts.allocates:
            result = op(*args, **(kwargs or {}))
            unknown = self._terms.constant(float("nan"))
            self._write(result, np.full(result.shape, unknown))
            return result
        if facts.aliases and schemas.is_composite(op):  # `to` and `reshape` may copy after all
            with self:
                return op.decompose(*args, **(kwargs or {}))
        if facts.aliases or facts.reads_no_values or not any(map(self._is_symbolic, call.tensors)):
            result = op(*args, **(kwargs or {}))
            if stem == "view" and result.dtype != args[0].dtype:
                raise NotModelledError("a tensor is read as another dtype")
            return result
        return (
            self._in_place(call)
            if facts.written and "batch_norm" not in stem
            else self._new_results(call)
        )

    def _in_place(self, call: Call) -> torch.Tensor:
        """As the op that makes a new tensor, and a write."""
        stem, target = schemas.stem(call.op), call.tensors[0]
        stem = "copy_" if stem == "copy_to" else stem
        packet = schemas.find_operator(f"aten.{stem[:-1]}") if stem.endswith("_") else None
        if (
            packet is None
            or facts_of(call.op).written not in [("self",), ("a",)]
            or "foreach" in stem
        ):
            raise NotModelledError(f"{call.op} writes to its arguments")
        args, kwargs = call.args_and_kwargs
        with self:
            made = packet(*args, **kwargs).to(target.dtype)
        self._write(target, self._read(made), is_new=False)
        return target.copy_(made)

    def _new_results(self, call: Call) -> Any:
        op = call.op
        terms = self._terms
        stem = schemas.stem(call.op)
        args, kwargs = call.args_and_kwargs
        if op.namespace not in ("aten", "prims"):
            return self._follow_inner_calls(schemas.python_kernel(op, "cpu"), call)
        arrays = list(map(self._read, call.tensors))
        result = op(*args, **kwargs)
        results = tensors_in(result)
        if not results or (schemas.has_tag(op, "dynamic_output_shape") and stem != "index"):
            raise NotModelledError(f"what {op} gives depends on the values")
        made: list[Array] | None = None
        dtypes = {tensor.dtype for tensor in (*call.tensors, *results)}
        is_plain = not any(
            d.is_complex or (not is_inexact(d) and d != torch.bool and d.itemsize < 4)
            for d in dtypes
        )
        if stem in _CASTS:
            source = call.tensors[-1]
            made = [
                self._cast(np.broadcast_to(arrays[-1], result.shape), source.dtype, result.dtype)
            ]
        elif MOVES.fullmatch(stem):
            made = self._terms_of_data_move(call, arrays, results)
        elif is_plain and not self._casts_to_integers(call):  # narrow integers wrap
            made = exact_model(terms, call, arrays, results)
        decomposition = schemas.decomposition_of(op)
        if made is None and decomposition and is_plain and not has_opaque_model(op):
            if not is_pointwise(op):
                return self._follow_inner_calls(decomposition, call)
            decomposed = attempt(self._follow_inner_calls, decomposition, call)
            if not isinstance(decomposed, Refused):
                return decomposed
        made = made or opaque_model(terms, call, arrays, results)
        if made is None and schemas.is_composite(op):  # a decomposition may call one
            with self:
                return op.decompose(*args, **kwargs)
        if made is None:
            raise NotModelledError(f"there is no model of {op}")
        for tensor, array in zip(results, made, strict=True):
            self._write(
                tensor,
                elementwise(terms.is_nonzero, array) if tensor.dtype == torch.bool else array,
            )
        return result

    def _casts_to_integers(self, call: Call) -> bool:
        dtype = call.arguments.get("dtype")
        if not isinstance(dtype, torch.dtype) or is_inexact(dtype):
            return False
        return torch.promote_types(call.tensors[0].dtype, dtype) != dtype

    def _follow_inner_calls(self, function: Callable[..., Any] | None, call: Call) -> Any:
        """Follow a decomposition, or the Python kernel of a custom op."""
        if function is None or self._depth > _MOST_DEPTH:
            raise NotModelledError(f"there is no model of {call.op}")
        self._depth += 1
        try:
            with _NoReading(), self:
                result = function(*call.args_and_kwargs[0], **call.args_and_kwargs[1])
        finally:
            self._depth -= 1
        if result is NotImplemented:
            raise NotModelledError(f"there is no model of {call.op}")
        return result

    def _cast(self, array: Array, source: torch.dtype, target: torch.dtype) -> Array:
        if is_inexact(target) and target.is_complex >= source.is_complex:
            return array
        if target == torch.bool and not source.is_complex:
            return array
        if source.is_floating_point and target == torch.int64:
            return elementwise(lambda term: trunc(self._terms, term), array)
        if is_inexact(source) or torch.promote_types(source, target) != target:
            raise NotModelledError(f"a cast from {source} to {target} can wrap")
        return array

    def _terms_of_data_move(
        self, call: Call, arrays: Sequence[Array], results: Sequence[torch.Tensor]
    ) -> list[Array]:
        """The op runs on the terms' numbers, and on the real values of its indices."""
        is_index = [False] * len(arrays)
        for name in ("index", "indices"):
            for ref in refs_in(call.arguments.get(name)):
                is_index[ref.number] = True
        pairs = list(zip(call.tensors, is_index, strict=True))
        if any(index and self._is_symbolic(tensor) for tensor, index in pairs):
            if is_index != [False, True]:
                raise NotModelledError(f"{call.op} has indices that are not known")
            return [lookup_model(self._terms, call, arrays, results[0])]
        numbers = [
            tensor if index else keep_strides(torch.from_numpy(array).double(), tensor)
            for (tensor, index), array in zip(pairs, arrays, strict=True)
        ]
        return [tensor.long().numpy() for tensor in tensors_in(call(numbers))]
