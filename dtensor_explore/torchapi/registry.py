"""DTensor's rules: reading their registries, swapping one op's rule for a while, and asking the
sharding propagation about one source at a time.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..placements.notation import Layout, Layouts, Mesh, R, Topology, replicated
from . import hooks, schemas
from .convert import DTensorSpec, device_mesh, our_layout, torch_layout, with_costs_of
from .portable import for_each_output
from .private import expecting_known_api, private
from .schemas import Overload
from .trees import Args, Kwargs, leaves, replace, tensors_in


@dataclass(eq=False)
class Override:
    """A rule that `try_rule` puts in place of DTensor's."""

    op: Overload
    rule: Callable[..., Any]  # the function to register
    single_dim: bool  # whether that is in torch's single-dim form, or in register_sharding's
    schema_info: Any = None  # the RuntimeSchemaInfo that the user gave
    site: str = ""  # of the user's function, or of the call of try_rule
    users_rule: Any = None  # the rule as the user wrote it
    displaces: str = ""  # the path that DTensor took for the op before


active: list[Override] = []  # those whose block is open, the innermost last
_last_scan: list[list[Any]] = [[], []]  # all the registries' entries, and the user's among them


def _tables() -> dict[str, dict[Overload, Any]]:
    """The registries that users can add a rule to, by the name of their path."""
    return {
        "single_dim": private.single_dim_rules,
        "op_strategy": private.op_strategies,
        "prop_rule": private.prop_rules,
    }


def registered_ops() -> dict[str, set[Overload]]:
    return {
        **{path: set(table) for path, table in _tables().items()},
        "handler": set(private.handlers),
        "decomposition": set(private.decomposition_table),
    }


def path_of(op: Overload) -> str:
    """Where DTensor first finds something for the op, in the order in which it looks."""
    if op in private.handlers:
        return "handler"
    if op in private.single_dim_rules:
        return "single_dim"
    if op in private.op_strategies:
        return "op_strategy"
    if private.decompositions.has_decomp(op):
        return "decomposition"
    return "prop_rule" if op in private.prop_rules else "none"


def rule_of(op: Overload, path: str = "") -> Any:
    """The function on that path, by default on the one that DTensor takes; or None."""
    tables = {
        **_tables(),
        "handler": private.handlers,
        "decomposition": private.decomposition_table,
        "none": {},
    }
    return tables[path or path_of(op)].get(op)


def registered_function(op: Overload) -> Any:
    """The function that the user gave to `register_sharding`, if DTensor uses it for this op."""
    rule = rule_of(op)
    module = getattr(getattr(rule, "func", None), "__module__", None)  # None after a bare exec
    wrapped = (module or "").endswith("_register_sharding")
    return rule.args[0] if wrapped else None


def describe_call(args: Args, kwargs: Kwargs, mesh: Mesh, single_dim: bool) -> tuple[Any, Any]:
    """A call's arguments as a rule gets them, with every tensor replicated."""
    device = device_mesh(Topology(mesh), "cpu", 0)

    def described(tensor: torch.Tensor) -> Any:
        meta = private.TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
        layout = torch_layout(replicated(mesh))
        return meta if single_dim else private.DTensorSpec(device, layout, tensor_meta=meta)

    return replace(tuple(args), torch.Tensor, described), replace(kwargs, torch.Tensor, described)


def schema_info(op: Overload) -> Any:
    return private.schema_infos.get(op) or private.single_dim_schema_infos.get(op)


def full_schema_info(op: Overload) -> Any:
    """A cache key that holds every argument."""
    keywords = [p.name for p in schemas.parameters(op) if p.keyword_only]
    return private.RuntimeSchemaInfo(0, keywords or None, needs_pytree=True)


def offsets_the_generator(op: Overload) -> bool:
    """Whether DTensor takes the op for a random one, and on GPUs gives each shard its own numbers."""
    return op in private.random_ops


def output_ndims(op: Overload, args: Args, kwargs: Kwargs) -> list[int | None]:
    """For a rule's arguments, the rank of each output, or None for one that is no tensor."""
    mesh = device_mesh(Topology((1,)), "cpu", 0)

    def spec(meta: Any) -> Any:
        return private.DTensorSpec(mesh, torch_layout((R,)), tensor_meta=meta)

    schema = private.OpSchema(op, *replace((tuple(args), kwargs), private.TensorMeta, spec))
    metas = private.propagator._propagate_tensor_meta_non_cached(schema)
    listed = [metas] if isinstance(metas, private.TensorMeta) else metas or []
    return [meta and len(meta.shape) for meta in listed]


def fake_kernel_advice(op: Overload) -> str:
    return (
        f"{op} has no fake kernel, which DTensor needs to find the output's shape: "
        "add one with `@your_op.register_fake` or `torch.library.register_fake`"
    )


def _is_users(rule: object) -> bool:
    function = getattr(rule, "func", rule)
    module = getattr(function, "__module__", None) or ""
    return module.endswith("_register_sharding") or not module.startswith("torch.")


def has_users_rule(op: Overload) -> bool:
    return any(op in table and _is_users(table[op]) for table in _tables().values())


def ignored_registration(op: Overload) -> str:
    """Why DTensor passes over a rule that the user registered for this op, if it does."""
    path = "composite" if schemas.is_composite(op) else path_of(op)
    for name, table in _tables().items():
        if name != path and op in table and _is_users(table[op]):
            why = {
                "handler": "the op has a handler, which bypasses rules",
                "composite": "torch turns the op into others first; give those a rule",
                "decomposition": "a prop_rule serves only where the op's decomposition fails; "
                "use register_sharding, which comes before both",
            }.get(path, f"its {path} rule comes first; use dx.try_rule to replace that")
            return f"DTensor ignores the rule registered for {op}: {why}"
    return ""


def other_overloads_warning(op: Overload) -> str:
    """A warning if a rule is on trial for other overloads of this op, but not for this one."""
    tried = [override.op for override in active if override.op.overloadpacket is op.overloadpacket]
    if not tried or op in tried:
        return ""
    return (
        f"The rule on trial is for {', '.join(map(str, tried))}, and this call is {op}, which keeps "
        "DTensor's own. Give try_rule that overload, and a placement for each of its tensors."
    )


def is_schema_info(value: object) -> bool:
    return isinstance(value, private.RuntimeSchemaInfo)


def _restore(table: dict[Overload, Any], op: Overload, entry: Any) -> None:
    if entry is None:
        table.pop(op, None)
    else:
        table[op] = entry


@contextmanager
def overridden(overrides: Sequence[Override]) -> Iterator[None]:
    with ExitStack() as stack:
        for override in overrides:
            op = override.op
            inherited = schema_info(op)
            stack.callback(hooks.clear_caches)
            infos = (private.schema_infos, private.single_dim_schema_infos)
            for table in (*_tables().values(), *infos):
                stack.callback(_restore, table, op, table.get(op))
                table.pop(op, None)
            if override.single_dim:
                private.register_single_dim(op, override.schema_info or inherited)(override.rule)
            else:
                private.register_sharding(op)(override.rule)
                if schemas.returns_list(op):
                    private.op_strategies[op] = for_each_output(private.op_strategies[op])
                if override.schema_info:
                    private.schema_infos[op] = override.schema_info
            hooks.clear_caches()
            active.append(override)
            stack.callback(active.remove, override)
        yield


def users_rules() -> list[Any]:
    """The registries' entries that do not come from torch, those on trial included."""
    entries = [rule for table in _tables().values() for rule in table.values()]
    if entries != _last_scan[0]:  # comparing them is far quicker than asking each where it is from
        _last_scan[:] = entries, list(filter(_is_users, entries))
    return _last_scan[1]


def any_users_rule() -> bool:
    return bool(users_rules())


class Offer(NamedTuple):
    """One rule that DTensor weighs: where it wants the inputs, and what it then gives."""

    inputs: Layouts
    # None for a non-tensor, () where the rule gives no placement.
    outputs: tuple[Layout | None, ...]
    cost: float | None = None  # DTensor's own, of getting the source there


class PropagationAnswer(NamedTuple):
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
        self._reuses_offers = path_of(op) == "single_dim"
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
            return private.OpSchema(self._op, args, kwargs, schema_info=schema_info(self._op))

    def ask(self, source: Layouts) -> PropagationAnswer:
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
                hooks.strategy_selection_patch(listen),
                with_costs_of(self._topology),
            ):
                sharding = private.propagate(schema)
        except Exception as error:
            return PropagationAnswer(None, error=error)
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
            return PropagationAnswer(
                picked, offers, None, behind_the_pick, [m.shape for m in metas if m]
            )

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
