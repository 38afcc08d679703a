"""Every private name of torch that we import, in one table that is resolved on first use; and the
way to replace one for the length of a block.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import interrupts
from ..errors import ExploreError, describe

# Names for torch's private types, which annotations cannot import.
OpSchema = Any
CollectiveOptions = Any  # c10d's AllreduceOptions and its like

_DT = "torch.distributed.tensor"
_PROPAGATOR = f"{_DT}:DTensor._op_dispatcher.sharding_propagator"
_NAMES = {
    "DTensor": f"{_DT}:DTensor",
    "DeviceMesh": f"{_DT}:DeviceMesh",
    "placement_types": f"{_DT}.placement_types:",
    "StridedShard": f"{_DT}.placement_types:_StridedShard",
    "NormPartial": f"{_DT}._ops._math_ops:_NormPartial",
    "DTensorSpec": f"{_DT}._dtensor_spec:DTensorSpec",
    "TensorMeta": f"{_DT}._dtensor_spec:TensorMeta",
    "check_partials": f"{_DT}._utils:assert_no_mixed_partial_types",
    "OpSchema": f"{_DT}._op_schema:OpSchema",
    "OpSpec": f"{_DT}._op_schema:OpSpec",
    "OpStrategy": f"{_DT}._op_schema:OpStrategy",
    "TupleStrategy": f"{_DT}._op_schema:TupleStrategy",
    "RuntimeSchemaInfo": f"{_DT}._op_schema:RuntimeSchemaInfo",
    "register_sharding": f"{_DT}.experimental:register_sharding",
    "register_single_dim": f"{_DT}._ops.single_dim_strategy:register_single_dim_strategy",
    "ShardingPlaceholder": f"{_DT}._ops.single_dim_strategy:_ShardingPlaceholder",
    "clear_fast_cache": "torch._C:_clear_DTensor_sharding_propagator_cache",
    "sharding_prop": f"{_DT}._sharding_prop:",
    "select_strategy": f"{_DT}._sharding_prop:_select_min_cost_strategy",
    "LocalLRUCache": f"{_DT}._sharding_prop:LocalLRUCache",
    "strategy_utils": f"{_DT}._ops.utils:",
    "dispatch": f"{_DT}._dispatch:",
    "redistribute": f"{_DT}._redistribute:",
    "redistribute_local": f"{_DT}._redistribute:redistribute_local_tensor",
    "dispatcher": f"{_DT}:DTensor._op_dispatcher",
    "finish_dispatch": f"{_DT}:DTensor._op_dispatcher._dispatch_fast_path_python_tail",
    "handlers": f"{_DT}:DTensor._op_dispatcher._custom_op_handlers",
    "propagator": _PROPAGATOR,
    "propagate": f"{_PROPAGATOR}.propagate_op_sharding_non_cached",
    "decompositions": f"{_PROPAGATOR}.decomp_strategy",
    "single_dim_rules": f"{_PROPAGATOR}.op_single_dim_strategy_funcs",
    "op_strategies": f"{_PROPAGATOR}.op_strategy_funcs",
    "prop_rules": f"{_PROPAGATOR}.op_to_rules",
    "schema_infos": f"{_PROPAGATOR}.op_to_schema_info",
    "single_dim_schema_infos": f"{_PROPAGATOR}.op_to_schema_info_for_single_dim_strategy",
    "decomposition_table": "torch._decomp:decomposition_table",
    "c10d": "torch.distributed.distributed_c10d:",
    "register_group": "torch._C._distributed_c10d:_register_process_group",
    "unregister_group": "torch._C._distributed_c10d:_unregister_process_group",
    "collective_utils": f"{_DT}._collective_utils:",
    "api": f"{_DT}._api:",
    "random": f"{_DT}._random:",
    "MaskPartial": f"{_DT}.placement_types:_MaskPartial",
    "random_ops": f"{_DT}:DTensor._op_dispatcher._random_ops",
    "DeviceContext": "torch.utils._device:DeviceContext",
    "OutputGraph": "torch._dynamo.output_graph:OutputGraph",
    "bindings": "torch._C:",
    "python_dispatch": "torch.utils._python_dispatch:",
    "below_autograd": "torch._C:_AutoDispatchBelowADInplaceOrView",
    "without_autocast": "torch._C:_DisableAutocast",
    "current_graph_task": "torch._C:_current_graph_task_id",
    "schemas_for_operator": "torch._C:_jit_get_schemas_for_operator",
    "has_kernel_for_key": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "has_computed_kernel_for_key": "torch._C:_dispatch_has_computed_kernel_for_dispatch_key",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "all_op_names": "torch._C:_dispatch_get_all_op_names",
    "is_functorch_wrapped": "torch._C:_functorch.is_functorch_wrapped_tensor",
    "native_functions": "torch._C:_VariableFunctions",
    "native_nn_functions": "torch._C:_nn",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "set_version_counter": "torch._C:_autograd._unsafe_set_version_counter",
    "set_is_in_mode": "torch._C:_dynamo.guards.set_is_in_mode_without_ignore_compile_internals",
    "reset_compiled_code": "torch._C:_dynamo.eval_frame.reset_code",
    "is_functional_tensor": "torch:_is_functional_tensor",
    "custom_ops": "torch._library.custom_ops:OPDEFS",
    "FakeTensorMode": "torch._subclasses:FakeTensorMode",
    "without_dispatch_modes": "torch._C:_DisableTorchDispatch",
    "set_deterministic": "torch._C:_set_deterministic_algorithms",
    "get_sdp_priority": "torch._C:_get_sdp_priority_order",
    "set_sdp_priority": "torch._C:_set_sdp_priority_order",
    "get_overrideable_sdp": "torch._C:_get_overrideable_sdp_enabled",
    "set_overrideable_sdp": "torch._C:_set_sdp_use_overrideable",
    "get_mkldnn": "torch._C:_get_mkldnn_enabled",
    "set_mkldnn": "torch._C:_set_mkldnn_enabled",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "OpOverload": "torch._ops:OpOverload",
    "eval_frame": "torch._dynamo.eval_frame:",
    "dynamo_config": "torch._dynamo.config:",
    "dynamo_counters": "torch._dynamo.utils:counters",
}


def unsupported(detail: str) -> ExploreError:
    return ExploreError(
        f"dtensor_explore cannot work with torch {torch.__version__}: {detail}. "
        "It is tested with the standard builds of torch 2.13.0 and 2.16.0."
    )


@contextmanager
def expecting_known_api() -> Iterator[None]:
    """Around our own use of private API, where these errors mean that it has moved."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise unsupported(f"a private API has moved ({describe(error)})") from error


def _look_up(place: str) -> Any:
    """`place` is a module, a colon, and the attributes that lead on from it."""
    module, path = place.split(":")
    found = importlib.import_module(module)
    for attribute in filter(None, path.split(".")):
        found = getattr(found, attribute)
    return found


class _Private:
    """Gives each name of the table as an attribute, and imports it when first asked for."""

    def __getattr__(self, name: str) -> Any:
        place = _NAMES.get(name)
        if place is None:
            raise AttributeError(name)
        if not torch.distributed.is_available():
            raise unsupported("it was built without torch.distributed")
        with interrupts.importing(), expecting_known_api():
            setattr(self, name, _look_up(place))
        return vars(self)[name]

    def resolve(self) -> None:
        """Look every name up before the user's code runs, which would get the blame for a lost one."""
        self.eval_frame, self.DTensor  # noqa: B018  (the slow imports, with the collector paused)
        with expecting_known_api():
            for name, place in _NAMES.items():
                setattr(self, name, _look_up(place))


private = _Private()


_ABSENT = object()


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if before is not _ABSENT:
            setattr(owner, name, before)
        elif name in vars(owner):
            delattr(owner, name)
