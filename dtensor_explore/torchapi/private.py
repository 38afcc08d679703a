"""Every private name of torch that we import, in one table, resolved on first use."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import interrupts
from ..errors import ExploreError, describe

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


@contextmanager
def importing() -> Iterator[None]:
    """Around an import of torch's large modules. An interrupt takes effect when it is over.

    They make a million lasting objects, which the garbage collector would scan many times.
    """
    pause = gc.isenabled() and not gc.get_freeze_count()
    try:
        if pause:
            gc.disable()
        with interrupts.remembered(), expecting_known_api():
            yield
    finally:
        if pause:
            gc.freeze()  # with the next line, this files them as old without a scan
            gc.unfreeze()
            gc.enable()


class _Private:
    """Gives each name of the table as an attribute, and imports it when first asked for."""

    def __getattr__(self, name: str) -> Any:
        if name not in _NAMES:
            raise AttributeError(name)
        self.resolve()
        return vars(self)[name]

    def resolve(self) -> None:
        if not torch.distributed.is_available():
            raise unsupported("it was built without torch.distributed")
        with expecting_known_api() if vars(self) else importing():
            for name, place in _NAMES.items():
                module, path = place.split(":")
                found = importlib.import_module(module)
                for attribute in filter(None, path.split(".")):
                    found = getattr(found, attribute)
                setattr(self, name, found)


private = _Private()
