"""Letting sharding propagation learn a result's shape from a real call, for tiny tensors."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from .patch import patched
from .private import private
from .trees import replace

_METHOD = "_propagate_tensor_meta_non_cached"


def without_fake_tensors() -> AbstractContextManager[Any]:
    """DTensor calls an op on fake tensors, which takes two thirds of a view's propagation.

    Inside this block it calls the op on real zeros, so use it only for small, harmless calls.
    """

    def zeros(spec: Any) -> torch.Tensor:
        meta = spec.tensor_meta
        return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="cpu").zero_()

    def meta_of(tensor: torch.Tensor) -> Any:
        return private.TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)

    def propagate_meta(schema: Any) -> Any:
        arguments = (schema.args_schema, schema.kwargs_schema)
        args, kwargs = replace(arguments, private.DTensorSpec, zeros)
        return replace(schema.op(*args, **kwargs), torch.Tensor, meta_of)

    return patched(private.propagator, _METHOD, propagate_meta)
