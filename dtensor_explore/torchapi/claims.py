"""Asking DTensor's sharding propagation about one source at a time."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..placements.notation import Layout, Layouts, Topology
from . import hooks, registry, schemas
from .convert import device_mesh, our_layout, torch_layout, with_costs_of
from .private import DTensorSpec, expecting_known_api, private
from .trees import Args, Kwargs, leaves, replace, tensors_in


class Offer(NamedTuple):
    """One rule that DTensor weighs: where it wants the inputs, and what it then gives."""

    inputs: Layouts
    outputs: tuple[
        Layout | None, ...
    ]  # None for a non-tensor, () where the rule gives no placement
    cost: float | None = None  # DTensor's own, of getting the source there


class Answer(NamedTuple):
    """What DTensor's propagation says about one source."""

    picked: Offer | None  # None if it raises `error`
    weighed: Sequence[Offer] = ()
    error: Exception | None = None
    chosen: Offer | None = None  # the weighed offer behind `picked`
    shapes: Sequence[tuple[int, ...]] = ()  # of the outputs, as propagation has them


_mesh_of_rank_0 = functools.lru_cache(maxsize=64)(device_mesh)


class Propagation:
    """DTensor's answers for one aten call. Tensors count in the order of the call's arguments."""

    def __init__(
        self, op: schemas.Overload, args: Args, kwargs: Kwargs, topology: Topology
    ) -> None:
        self._op, self._call, self._topology = op, (args, kwargs), topology
        self._tensors = tensors_in(self._call)
        self._mesh = _mesh_of_rank_0(topology, self._tensors[0].device.type, 0)
        self._layouts: dict[Any, Layout] = {}
        # Offers recur from source to source. Each entry holds its specs, so that the id stays theirs.
        self._offered: dict[int, tuple[Any, Layouts, tuple[Layout | None, ...]]] = {}
        self._reuses_offers = registry.path_of(op) == "single_dim"
        with expecting_known_api():
            self._metas = [private.TensorMeta(t.shape, t.stride(), t.dtype) for t in self._tensors]

    def cache_key(self, source: Layouts) -> Any:
        """Equal for two calls that DTensor's cache cannot tell apart."""
        with expecting_known_api():
            specs = (
                private.DTensorSpec(self._mesh, torch_layout(layout), tensor_meta=meta)
                for layout, meta in zip(source, self._metas, strict=True)
            )
            args, kwargs = replace(self._call, torch.Tensor, lambda _: next(specs))
            return private.OpSchema(
                self._op, args, kwargs, schema_info=registry.schema_info(self._op)
            )

    def ask(self, source: Layouts) -> Answer:
        schema = self.cache_key(source)
        weighed: list[Any] = []
        chosen: list[Any] = []

        def listen(strategy: Any, asked: Any) -> Any:
            if asked is not schema:  # an op inside a decomposition
                return None
            weighed.extend(strategy.strategies)
            chosen.append(private.select_strategy(strategy, asked))
            return chosen[-1]

        try:
            for layout in source:
                private.check_partials(torch_layout(layout))
            # As in the dispatcher, autograd is off; with it on, decompositions trace other ops.
            with (
                private.below_autograd(),
                hooks.selecting(listen),
                with_costs_of(self._topology),
            ):
                sharding = private.propagate(schema)
        except Exception as error:
            return Answer(None, error=error)
        with expecting_known_api():
            moved = sharding.redistribute_schema if sharding.needs_redistribute else None
            # Not `args_spec`, which skips the lists of a schema that has no `schema_info`.
            specs = [
                x
                for x in leaves((moved or schema).args_schema)
                if isinstance(x, private.DTensorSpec)
            ]
            picked = Offer(self._inputs(specs, source), self._outputs(sharding.output_spec))
            offers = [self._offer(each, source) for each in weighed]
            pairs = zip(offers, weighed, strict=True)
            behind_the_pick = next((o for o, w in pairs if w is chosen[-1]), None)
            metas = [spec.tensor_meta for spec in leaves(sharding.output_spec) if spec]
            return Answer(picked, offers, None, behind_the_pick, [m.shape for m in metas if m])

    def _offer(self, each: Any, source: Layouts) -> Offer:
        known = self._offered.get(id(each.input_specs))
        if known is not None and known[0].output_specs is each.output_specs:
            _, inputs, outputs = known
        else:
            inputs = self._inputs(each.input_specs or [each.output_spec] * len(source), source)
            outputs = self._outputs(each.output_specs)
            if self._reuses_offers and len(each.input_specs or ()) == len(source):
                self._offered[id(each.input_specs)] = (each, inputs, outputs)
        costs = each.redistribute_cost
        return Offer(inputs, outputs, None if costs is None else sum(map(sum, costs)))

    def _layout(self, spec: DTensorSpec) -> Layout:
        key = (spec.placements, spec.shard_order, spec.tensor_meta and len(spec.tensor_meta.shape))
        if key not in self._layouts:
            self._layouts[key] = our_layout(spec)
        return self._layouts[key]

    def _inputs(self, specs: Sequence[Any], source: Layouts) -> Layouts:
        named = tuple(self._layout(spec) for spec in specs if spec is not None)[: len(source)]
        return named + source[len(named) :]  # DTensor leaves keyword tensors where they are

    def _outputs(self, specs: Any) -> tuple[Layout | None, ...]:
        layouts: list[Layout | None] = []
        for spec in leaves(specs):
            if spec is None:
                layouts.append(None)
            elif any(placement is None for placement in spec.placements):
                layouts.append(())
            else:
                layouts.append(self._layout(spec))
        return tuple(layouts)
