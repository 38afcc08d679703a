"""The imports and helpers that generated code needs for the names that it uses."""

import ast
import functools
from collections.abc import Sequence
from pathlib import Path

_DT = "torch.distributed.tensor"
_HELPERS = [Path(__file__).with_name(name) for name in ("repro_helpers.py", "portable.py")]
# In groups: the standard library, then torch. A module stands alone; other names have a home.
_HOMES: tuple[dict[str, tuple[str, ...]], ...] = (
    {
        "import {}": ("builtins", "copy", "math", "random", "sys", "threading"),
        "contextlib": ("ExitStack", "nullcontext"),
        "datetime": ("timedelta",),
        "unittest.mock": ("patch",),
    },
    {
        "import {}": ("torch",),
        "import torch.distributed as {}": ("dist",),
        "torch._C._distributed_c10d": ("_set_thread_isolation_mode",),
        "torch.distributed.device_mesh": ("init_device_mesh",),
        _DT: ("DTensor", "Partial", "Replicate", "Shard", "distribute_tensor"),
        f"{_DT}._op_schema": ("RuntimeSchemaInfo",),
        f"{_DT}._ops._math_ops": ("_NormPartial",),
        f"{_DT}._ops.single_dim_strategy": ("_ShardingPlaceholder", "register_single_dim_strategy"),
        f"{_DT}._redistribute": ("_gen_transform_infos",),
        f"{_DT}._sharding_prop": ("ShardingPropagator",),
        f"{_DT}.debug": ("CommDebugMode",),
        f"{_DT}.experimental": ("implicit_replication", "register_sharding"),
        f"{_DT}.parallel": ("loss_parallel",),
        f"{_DT}.placement_types": ("_StridedShard",),
        "torch.testing._internal.common_utils": ("run_tests",),
        "from torch.testing._internal.distributed import multi_threaded_pg as {}": ("threaded",),
        "torch.testing._internal.distributed._tensor.common_dtensor": (
            "DTensorTestBase",
            "with_comms",
        ),
        "torch.utils._python_dispatch": ("TorchDispatchMode",),
        "torch.utils._pytree": ("tree_map_only",),
    },
)


def names_in(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def imports_for(code: str) -> str:
    used, groups = names_in(code) | {"torch"}, []
    for homes in _HOMES:
        lines: list[str] = []
        for home, names in homes.items():
            wanted = [name for name in names if name in used]
            if "{}" in home:
                lines += map(home.format, wanted)
            elif wanted:
                lines.append(f"from {home} import {', '.join(wanted)}")
        groups.append("\n".join(lines))
    return "\n\n".join(filter(None, groups))


@functools.cache
def _helpers() -> dict[str, str]:
    """Their source, without the annotations. Importing them would register a backend."""
    text = "\n".join(path.read_text(encoding="utf-8") for path in _HELPERS)
    found = {}
    for node in ast.parse(text).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            lines: list[str | None] = list(text.split("\n"))
            for each in (f for f in ast.walk(node) if isinstance(f, ast.FunctionDef)):
                for argument in (a for a in ast.walk(each.args) if isinstance(a, ast.arg)):
                    argument.annotation = None
                heading = f"{' ' * each.col_offset}def {each.name}({ast.unparse(each.args)}):"
                assert each.returns is not None
                lines[each.lineno - 1 : each.returns.lineno] = [
                    heading,
                    *[None] * (each.returns.lineno - each.lineno),
                ]
            kept = lines[node.lineno - 1 : node.end_lineno]
            found[node.name] = "\n".join(line for line in kept if line is not None) + "\n"
    return found


def with_what_it_needs(blocks: Sequence[str]) -> str:
    """Top-level blocks of code, after their imports and the helpers that they call."""
    used = names_in("\n".join(blocks))
    for name, source in reversed(_helpers().items()):  # a helper may call those above it
        used |= names_in(source) if name in used else set()
    code = "\n\n".join([*(source for name, source in _helpers().items() if name in used), *blocks])
    return f"{imports_for(code)}\n\n\n{code}"
