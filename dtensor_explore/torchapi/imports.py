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
        "import {}": ("builtins", "copy", "dataclasses", "math", "random", "sys", "tempfile"),
        "collections.abc": ("Mapping",),
        "contextlib": ("ExitStack", "nullcontext"),
        "datetime": ("timedelta",),
        "types": ("MappingProxyType", "ModuleType"),
    },
    {
        "import numpy as {}": ("np",),
        "import {}": ("torch",),
        "import torch.distributed as {}": ("dist",),
        _DT: ("DTensor", "Partial", "Replicate", "Shard", "distribute_tensor", "init_device_mesh"),
        f"{_DT}._op_schema": ("RuntimeSchemaInfo",),
        f"{_DT}._ops._math_ops": ("_NormPartial",),
        f"{_DT}._ops.single_dim_strategy": ("_ShardingPlaceholder", "register_single_dim_strategy"),
        f"{_DT}.debug": ("CommDebugMode",),
        f"{_DT}.experimental": ("implicit_replication", "register_sharding"),
        f"{_DT}.parallel": ("loss_parallel",),
        f"{_DT}.placement_types": ("_StridedShard",),
        "torch.testing._internal.common_utils": ("run_tests",),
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
    return "\n".join(filter(None, groups))


@functools.cache
def _helpers_in(path: Path) -> dict[str, str]:
    """The source of each definition in a file, by name. Importing it might register a backend."""
    text = path.read_text(encoding="utf-8")
    definitions = (ast.FunctionDef, ast.ClassDef)
    nodes = [node for node in ast.parse(text).body if isinstance(node, definitions)]
    return {node.name: _without_annotations(node, text.split("\n")) for node in nodes}


def _without_annotations(definition: ast.FunctionDef | ast.ClassDef, lines: list[str]) -> str:
    """The definition's own lines, comments included, with each function's heading written anew."""
    kept = {n: lines[n - 1] for n in range(definition.lineno, (definition.end_lineno or 0) + 1)}
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef) and node.returns is not None:
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            kept[node.lineno] = f"{' ' * node.col_offset}def {node.name}({ast.unparse(node.args)}):"
            for number in range(node.lineno + 1, node.returns.lineno + 1):
                del kept[number]
    return "\n".join(line.partition("  # type: ignore")[0] for line in kept.values()) + "\n"


def with_what_it_needs(blocks: Sequence[str], more_helpers: Sequence[Path] = ()) -> str:
    """Top-level blocks of code, after their imports and the helpers that they call."""
    helpers: dict[str, str] = {}
    for path in (*_HELPERS, *more_helpers):
        helpers |= _helpers_in(path)
    used = names_in("\n".join(blocks))
    for name, source in reversed(helpers.items()):  # a helper may call those above it
        if name in used:
            used |= names_in(source)
    code = "\n\n".join([*(source for name, source in helpers.items() if name in used), *blocks])
    return f"{imports_for(code)}\n\n\n{code}"
