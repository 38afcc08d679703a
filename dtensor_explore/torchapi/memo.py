"""Remembering the pure parts of sharding propagation for the length of one sandbox.

Every source of a sample repeats the same fake-tensor pass, redistribution costs and
decomposition traces. The keys here hold every argument, unlike DTensor's own. Ranks share the
answers whose keys hold no mesh: an output's shape, and the placements that a decomposition gives.
"""

from collections.abc import Callable, Hashable
from types import NoneType
from typing import Any

import torch

from .expansion_memo import remembering_expansions
from .private import private
from .trees import leaves


def _frozen(value: Any) -> Any:
    """A key for arguments that leaves out placements, and tells 1 from 1.0 and True."""
    kind = type(value)
    if kind is private.DTensorSpec:
        return (value.tensor_meta, value.mesh.device_type)
    if kind is private.OpStrategy:
        return _frozen(value.strategies[0].output_spec)
    if kind is private.TupleStrategy:
        return _frozen(value.children)
    if isinstance(value, (list, tuple)):
        return tuple(map(_frozen, value))
    return (kind, id(value) if kind.__hash__ is None else value)


def _call_key(schema: Any) -> Hashable:
    return (schema.op, _frozen(schema.args_schema), _frozen(list(schema.kwargs_schema.items())))


def _remember(function: Callable[..., Any], key: Callable[..., Hashable]) -> Callable[..., Any]:
    """The function, with its results and exceptions kept under `key` of its arguments."""
    answers: dict[Hashable, tuple[Any, Exception | None]] = {}

    def remembered(*args: Any, **kwargs: Any) -> Any:
        question = key(*args, **kwargs)
        if torch.compiler.is_compiling():  # sizes may be symbols, and tracing must see the calls
            return function(*args, **kwargs)
        known = answers.get(question)
        if known is None:
            try:
                known = (function(*args, **kwargs), None)
            except Exception as error:
                known = (None, error)
            holds_a_mask = any(hasattr(leaf, "mask_buffer") for leaf in leaves(known[0]))
            if not holds_a_mask:  # a mask belongs to one rank and one call
                answers[question] = known
        if known[1] is not None:
            raise known[1].with_traceback(None)
        return known[0]

    return remembered


def _cost_key(current: Any, target: Any) -> Hashable:
    return (
        current.mesh,
        target.mesh,
        current.tensor_meta,
        current.placements,
        current.shard_order,
        target.placements,
        target.shard_order,
    )


def _shardable_key(shape: Any, spec: Any, *args: Any, **kwargs: Any) -> Hashable:
    return (tuple(shape), spec.mesh, spec.placements, args, *kwargs.items())


def _decomposition_keys() -> Callable[..., Hashable]:
    """One schema is asked about for each combination of placements in turn."""
    numbers: dict[Hashable, int] = {}
    last: list[Any] = [None, 0]

    def key(schema: Any, placements: Any, *_: Any) -> Hashable:
        if last[0] is not schema:
            last[:] = schema, numbers.setdefault(_call_key(schema), len(numbers))
        return (last[1], placements)

    return key


def _quick_spec_init() -> Callable[..., None]:
    """Each spec works out its shard order from its placements, and checks every field that is
    set. A spec with placements that were seen before copies that work."""
    init = private.DTensorSpec.__init__
    known: dict[Any, dict[str, Any]] = {}

    def quick(
        self: Any, mesh: Any, placements: Any, tensor_meta: Any = None, *a: Any, **k: Any
    ) -> None:
        usual = type(placements) is tuple and type(tensor_meta) in (private.TensorMeta, NoneType)
        if not usual or torch.compiler.is_compiling():
            init(self, mesh, placements, tensor_meta, *a, **k)
            return
        key = (placements, a, *k.items())
        if key in known:
            vars(self).update(known[key], mesh=mesh, placements=placements, tensor_meta=tensor_meta)
        else:
            init(self, mesh, placements, tensor_meta, *a, **k)
            known[key] = vars(self) | {"mesh": None, "tensor_meta": None}

    return quick


def patches() -> list[tuple[Any, str, Any]]:
    """(owner, attribute, replacement). A helper that torch no longer has is only a lost speed-up."""
    pure: list[tuple[Any, str, Callable[..., Hashable]]] = [
        (private.propagator, "_propagate_tensor_meta_non_cached", _call_key),
        (private.decompositions, "_propagate_through_decomp", _decomposition_keys()),
        (private.strategy_utils, "redistribute_cost", _cost_key),
        (private.strategy_utils, "is_tensor_shardable", _shardable_key),
    ]
    found = [
        (private.DTensorSpec, "__init__", _quick_spec_init()),
        (private.propagator, "propagate_op_sharding", private.LocalLRUCache(private.propagate)),
    ]
    for owner, name, key in pure:
        if hasattr(owner, name):
            found.append((owner, name, _remember(getattr(owner, name), key)))
    owner, name = private.sharding_prop, "_expand_single_dim_strategy_to_mesh"
    if hasattr(owner, name):
        found.append((owner, name, remembering_expansions(getattr(owner, name), _call_key)))
    return found
