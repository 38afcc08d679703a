"""Asking DTensor's sharding propagation about one source at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import describe
from ..placements.notation import Layout, Layouts, Mesh
from . import registry, schemas
from .convert import device_mesh, our_layout, torch_layout
from .private import expecting_known_api, private
from .sandbox import patched
from .trees import leaves, replace, tensors_in

Rule = tuple[Layouts, tuple[Layout | None, ...]]  # inputs, and outputs with None for a non-tensor


@dataclass(frozen=True)
class Reply:
    path: str
    picked: Rule | None = None
    offered: Sequence[Rule] = ()  # every rule that DTensor weighed, for any inputs
    error: str = ""


class Claims:
    """DTensor's answers for one aten call. Tensors count in the order of the call's arguments."""

    def __init__(self, op: schemas.Overload, args: Any, kwargs: Any, mesh: Mesh) -> None:
        self._op, self._call = op, (args, kwargs)
        self._tensors = tensors_in(self._call)
        self._mesh = device_mesh(mesh, self._tensors[0].device.type, 0)
        self._path = registry.path_of(op)
        self._layouts: dict[Any, Layout] = {}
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

    def ask(self, source: Layouts) -> Reply:
        schema = self.cache_key(source)
        weighed: list[Any] = []

        def select(strategy: Any, asked: Any = None) -> Any:
            if asked is schema:  # not the ops inside a decomposition
                weighed.extend(strategy.strategies)
            return private.select_strategy(strategy, asked)

        try:
            for layout in source:
                private.check_partials(torch_layout(layout))
            # As in the dispatcher, autograd is off; with it on, decompositions trace other ops.
            with (
                torch._C._AutoDispatchBelowADInplaceOrView(),
                patched(private.sharding_prop, "_select_min_cost_strategy", select),
            ):
                sharding = private.propagate(schema)
        except Exception as error:
            return self._refusal(error)
        with expecting_known_api():
            moved = sharding.redistribute_schema if sharding.needs_redistribute else None
            target = self._inputs((moved or schema).args_spec, source)
            picked = (target, self._outputs(sharding.output_spec))
            offered = [
                (
                    self._inputs(each.input_specs or [each.output_spec] * len(source), source),
                    self._outputs(each.output_specs),
                )
                for each in weighed
            ]
        return Reply(self._path, picked, offered)

    def _refusal(self, error: Exception) -> Reply:
        if self._path in ("none", "decomposition") and isinstance(error, NotImplementedError):
            return Reply("none", error=f"DTensor has no rule for {self._op}: {describe(error)}")
        if schemas.lacks_fake_kernel(self._op):
            return Reply(self._path, error=registry.fake_kernel_advice(self._op))
        return Reply(self._path, error=f"DTensor's rule raises {describe(error)}")

    def _layout(self, spec: Any, ndim: int) -> Layout:
        key = (spec.placements, ndim)
        if (layout := self._layouts.get(key)) is None:
            layout = self._layouts[key] = our_layout(*key)
        return layout

    def _inputs(self, specs: Sequence[Any], source: Layouts) -> Layouts:
        given = [spec for spec in specs if spec is not None]
        named = [self._layout(s, t.ndim) for s, t in zip(given, self._tensors, strict=False)]
        return (*named, *source[len(named) :])  # DTensor leaves keyword tensors where they are

    def _outputs(self, specs: Any) -> tuple[Layout | None, ...]:
        return tuple(
            spec and self._layout(spec, len(spec.tensor_meta.shape) if spec.tensor_meta else 0)
            for spec in leaves(specs)
        )
