"""Running a call on terms in place of numbers.

The call runs on real tensors, and each storage that depends on the inputs has a shadow with a term
for each element. So views, strides and writes need no model of their own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..calls.call import Call, refs_in
from ..calls.copies import is_dense, keep_strides
from ..calls.facts import facts_of, is_inexact
from ..calls.program import READS
from ..errors import Refused, attempt
from ..placements.pieces import Array, to_array
from ..torchapi import schemas
from ..torchapi.modes import Mode, unwatched
from ..torchapi.trees import tensors_in
from . import op_models
from .op_models import elementwise
from .terms import NotModelledError, Terms

_CASTS = ("_to_copy", "convert_element_type", "copy")
_MOST_DEPTH = 8  # of decompositions inside decompositions


class _NoReading(TorchFunctionMode):
    """Refuses code that takes values where no dispatch mode can follow them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in READS or name in ("data_ptr", "__dlpack__", "untyped_storage", "__contains__"):
            raise NotModelledError(f"the call reads values with {name}")
        return func(*args, **(kwargs or {}))


class Symbolic(Mode):
    """Follows each aten call with the terms of its results."""

    def __init__(self, terms: Terms) -> None:
        super().__init__()
        self._terms, self._depth = terms, 0
        self._shadows: dict[Any, Array] = {}  # by the storage, which this keeps alive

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

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, facts, stem = Call.of(op, args, kwargs), facts_of(op), schemas.stem(op)
        if facts.allocates:
            result = op(*args, **(kwargs or {}))
            unknown = self._terms.constant(float("nan"))
            self._write(result, np.full(result.shape, unknown))
            return result
        reads_no_values = facts.aliases or stem.endswith("_like") or stem.startswith("new_")
        if reads_no_values or not any(map(self._is_symbolic, call.tensors)):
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
        args, kwargs = call.given
        with self:
            made = packet(*args, **kwargs).to(target.dtype)
        self._write(target, self._read(made), is_new=False)
        return target.copy_(made)

    def _new_results(self, call: Call) -> Any:
        op, t, stem = call.op, self._terms, schemas.stem(call.op)
        args, kwargs = call.given
        if op.namespace not in ("aten", "prims"):
            return self._inside(schemas.python_kernel(op, "cpu"), call)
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
        elif op_models.MOVES.fullmatch(stem):
            made = self._moved(call, arrays, results)
        elif is_plain and not self._casts_to_integers(call):  # narrow integers wrap
            made = op_models.exact_model(t, call, arrays, results)
        decomposition = schemas.decomposition_of(op)
        if made is None and decomposition and is_plain and not op_models.has_opaque_model(op):
            if not op_models.is_pointwise(op):
                return self._inside(decomposition, call)
            decomposed = attempt(self._inside, decomposition, call)
            if not isinstance(decomposed, Refused):
                return decomposed
        made = made or op_models.opaque_model(t, call, arrays, results)
        if made is None and schemas.is_composite(op):  # a decomposition may call one
            with self:
                return op.decompose(*args, **kwargs)
        if made is None:
            raise NotModelledError(f"there is no model of {op}")
        for tensor, array in zip(results, made, strict=True):
            self._write(
                tensor, elementwise(t.truth, array) if tensor.dtype == torch.bool else array
            )
        return result

    def _casts_to_integers(self, call: Call) -> bool:
        dtype = call.arguments.get("dtype")
        return (
            isinstance(dtype, torch.dtype)
            and not is_inexact(dtype)
            and is_inexact(call.tensors[0].dtype)
        )

    def _inside(self, function: Callable[..., Any] | None, call: Call) -> Any:
        """Follow a decomposition, or the Python kernel of a custom op."""
        if function is None or self._depth > _MOST_DEPTH:
            raise NotModelledError(f"there is no model of {call.op}")
        self._depth += 1
        try:
            with _NoReading(), self:
                result = function(*call.given[0], **call.given[1])
        finally:
            self._depth -= 1
        if result is NotImplemented:
            raise NotModelledError(f"there is no model of {call.op}")
        return result

    def _cast(self, array: Array, source: torch.dtype, target: torch.dtype) -> Array:
        if is_inexact(target) and target.is_complex >= source.is_complex:
            return array
        if (
            source.is_complex
            or (target != torch.bool and target.itemsize < min(source.itemsize, 4))
            or (target == torch.uint8 and source == torch.int8)
        ):
            raise NotModelledError(f"a cast from {source} to {target} loses more than digits")
        if is_inexact(source) and target != torch.bool:
            return elementwise(lambda term: op_models.trunc(self._terms, term), array)
        return array

    def _moved(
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
            return [op_models.looked_up(self._terms, call, arrays, results[0])]
        numbers = [
            tensor if index else keep_strides(torch.from_numpy(array).double(), tensor)
            for (tensor, index), array in zip(pairs, arrays, strict=True)
        ]
        return [each.long().numpy() for each in tensors_in(call(numbers))]
