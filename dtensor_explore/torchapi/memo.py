"""Remembering the pure parts of sharding propagation for the length of one sandbox.

Every source of a sample repeats the same fake-tensor pass, redistribution costs and
decomposition traces. The keys here hold every argument, unlike DTensor's own. Ranks share the
answers whose keys hold no mesh: an output's shape, and the placements that a decomposition gives.
"""

from collections.abc import Callable, Hashable, Sequence
from types import NoneType
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from . import schemas
from .convert import DTensorSpec
from .private import OpSchema, private
from .trees import leaves

_MOST_KEPT = 1024  # expansions; those of earlier samples are of no more use


class _Offers:
    """The offers of one expansion, and what it costs to get each input to them."""

    def __init__(self, strategy: Any) -> None:
        self._specs = [(offer.output_specs, offer.input_specs) for offer in strategy.strategies]
        self._costs: dict[Hashable, list[float]] = {}

    def priced(self, inputs: Sequence[Any]) -> Any:
        """The strategy that DTensor would build for inputs with these specs."""
        by_input = [self._costs_of(i, spec) for i, spec in enumerate(inputs)]
        offers = []
        for (outputs, wanted), costs in zip(self._specs, zip(*by_input, strict=True), strict=True):
            offers.append(private.OpSpec(outputs, wanted, [[cost] for cost in costs]))
        return private.OpStrategy(offers)

    def _costs_of(self, i: int, spec: DTensorSpec) -> list[float]:
        key = (i, spec.placements, spec.shard_order)
        if key not in self._costs:
            price = private.strategy_utils.redistribute_cost
            self._costs[key] = [price(spec, wanted[i]) for _, wanted in self._specs]
        return self._costs[key]


def _depends_on_placements(op: schemas.Overload, rule: Any) -> bool:
    """Whether DTensor sifts the offers by where the inputs are now."""
    if getattr(rule, "full_mesh_strategy_filter", None) or rule.different_mesh_args:
        return True
    return schemas.stem(op).endswith("_") or schemas.writes_out(op)


def _is_plain(spec: DTensorSpec) -> bool:
    """False for strided shards and for masks, whose specs DTensor changes after the expansion."""
    if spec:
        for placement in spec.placements:
            if type(placement) is private.StridedShard or hasattr(placement, "mask_buffer"):
                return False
    return True


def _is_worth_keeping(strategy: Any) -> bool:
    if type(strategy) is not private.OpStrategy:
        return False
    specs = leaves([(offer.output_specs, offer.input_specs) for offer in strategy.strategies])
    return all(map(_is_plain, specs))


def remembering_expansions(
    expand: Callable[..., Any], call_key: Callable[[Any], Hashable]
) -> Callable[..., Any]:
    """A stand-in for `_expand_single_dim_strategy_to_mesh`. `call_key` leaves out placements."""
    known: dict[Hashable, _Offers] = {}

    def remembered(mesh: DeviceMesh, schema: OpSchema, rule: Any, output_meta: Any) -> Any:
        if torch.compiler.is_compiling() or _depends_on_placements(schema.op, rule):
            return expand(mesh, schema, rule, output_meta)
        strategies = (*schema.args_strategy, *schema.kwargs_strategy)
        inputs = [strategy.strategies[0].output_spec for strategy in strategies]
        if not all(_is_plain(spec) and spec.mesh is mesh for spec in inputs):
            return expand(mesh, schema, rule, output_meta)
        # Placeholders become shards only if an input is sharded, and a rule may let an input keep
        # a placement that leaves some ranks empty.
        sharded = any(p.is_shard() for spec in inputs for p in spec.placements)
        fits = private.strategy_utils.is_tensor_shardable
        overcut = tuple([None if fits(spec.shape, spec) else spec.placements for spec in inputs])
        # Equal meshes may have other process groups. The offers keep this one's id from reuse.
        key = (id(mesh), rule.func, call_key(schema), sharded, overcut)

        def strategy_for(*call: Any) -> Any:
            if key in known:
                return known[key].priced(inputs)
            strategy = expand(mesh, schema, rule, output_meta)(*call)
            if len(known) == _MOST_KEPT:
                known.clear()
            if _is_worth_keeping(strategy):
                known[key] = _Offers(strategy)
            return strategy

        return strategy_for

    return remembered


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


def _call_key(schema: OpSchema) -> Hashable:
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

    def key(schema: OpSchema, placements: Any, *_: object) -> Hashable:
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
        self: Any, mesh: DeviceMesh, placements: Any, tensor_meta: Any = None, *a: Any, **k: Any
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
