"""Remembering the pure parts of sharding propagation for the length of one sandbox.

Every source of a sample repeats the same fake-tensor pass, redistribution costs and
decomposition traces. The keys here hold every argument, unlike DTensor's own.
"""

from collections.abc import Callable, Hashable
from typing import Any

from .private import private


def _frozen(value: Any) -> Any:
    """A key for arguments that leaves out placements, and tells 1 from 1.0 and True."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_frozen, value))
    if isinstance(value, private.DTensorSpec):
        return (value.tensor_meta, value.mesh.device_type)
    return (type(value), value if isinstance(value, Hashable) else id(value))


def _call_key(schema: Any) -> Hashable:
    return (schema.op, _frozen(schema.args_schema), _frozen(list(schema.kwargs_schema.items())))


def _remember(function: Callable[..., Any], key: Callable[..., Hashable]) -> Callable[..., Any]:
    answers: dict[Hashable, tuple[Any, Exception | None]] = {}

    def remembered(*args: Any, **kwargs: Any) -> Any:
        question = key(*args, **kwargs)
        known = answers.get(question)
        if known is None:
            try:
                known = (function(*args, **kwargs), None)
            except Exception as error:
                known = (None, error)
            if "MaskPartial" not in repr(known[0]):  # it carries one rank's mask
                answers[question] = known
        if known[1] is not None:
            raise known[1].with_traceback(None)
        return known[0]

    return remembered


def _cost_key(current: Any, target: Any) -> Hashable:
    return (
        id(current.mesh),
        id(target.mesh),
        current.tensor_meta,
        current.placements,
        current.shard_order,
        target.placements,
        target.shard_order,
    )


def _shardable_key(shape: Any, spec: Any, *args: Any, **kwargs: Any) -> Hashable:
    return (tuple(shape), id(spec.mesh), spec.placements, args, *kwargs.items())


def _decomposition_key(schema: Any, placements: Any, *_: Any) -> Hashable:
    return (_call_key(schema), placements)


def patches() -> list[tuple[Any, str, Any]]:
    """(owner, attribute, replacement). A helper that torch no longer has is only a lost speed-up."""
    pure: list[tuple[Any, str, Callable[..., Hashable]]] = [
        (private.propagator, "_propagate_tensor_meta_non_cached", _call_key),
        (private.decompositions, "_propagate_through_decomp", _decomposition_key),
        (private.strategy_utils, "redistribute_cost", _cost_key),
        (private.strategy_utils, "is_tensor_shardable", _shardable_key),
    ]
    return [
        (private.propagator, "propagate_op_sharding", private.LocalLRUCache(private.propagate)),
        *(
            (owner, name, _remember(getattr(owner, name), key))
            for owner, name, key in pure
            if hasattr(owner, name)
        ),
    ]
