"""Remembering how a single-dim rule expands to the whole mesh, for the length of one sandbox.

DTensor builds every offer of such a rule anew for each source, though only the costs differ. Each
rank keeps its own offers, since its mesh is part of the key, so nothing passes between ranks.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from . import schemas
from .private import private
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

    def _costs_of(self, i: int, spec: Any) -> list[float]:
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


def _is_plain(spec: Any) -> bool:
    """False for strided shards and for masks, whose specs DTensor changes after the expansion."""
    for placement in spec.placements if spec else ():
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

    def remembered(mesh: Any, schema: Any, rule: Any, output_meta: Any) -> Any:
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
