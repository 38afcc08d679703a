"""Finding ops from what people type."""

import difflib
import fnmatch
import functools
import re
from collections import defaultdict
from typing import Any

import torch

from ..capture.program import name_of
from ..errors import ExploreError
from ..torchapi import opinfo, schemas
from ..torchapi.opinfo import OpInfo

_PREFIXES = re.compile(r"^(torch\.)?(ops\.)?(Tensor\.)?")


def full_name(info: OpInfo) -> str:
    return str(info.name) + (f".{info.variant_test_name}" if info.variant_test_name else "")


@functools.cache
def _tables() -> list[dict[str, list[OpInfo]]]:
    """OpInfos by name, from the most exact kind of name to the loosest."""
    tables: list[dict[str, list[OpInfo]]] = [defaultdict(list) for _ in range(5)]
    for info in opinfo.database():
        aliases = [alias.name for alias in info.aliases]
        kinds = [
            [info.name],
            [full_name(info), *aliases],
            [info.name.removeprefix("nn.functional.")],
            [info.aten_name],
            [name.rpartition(".")[2] for name in (info.name, *aliases)],
        ]
        for table, names in zip(tables, kinds, strict=True):
            for name in set(names) - {None}:
                table[name].append(info)
    return tables


def tidy(name: str) -> str:
    name = _PREFIXES.sub("", name.strip().replace("::", "."))
    return re.sub(r"^(F|functional)\.", "nn.functional.", name)


def infos_named(name: str) -> list[OpInfo]:
    plain = tidy(name)
    for spelling in (name, plain, plain.removeprefix("nn.functional.")):
        for table in _tables():
            if found := table.get(spelling):
                names = sorted({info.name for info in found})
                if len(names) > 1 and table is _tables()[-1]:
                    raise ExploreError(f"{name!r} is ambiguous. Did you mean {', '.join(names)}?")
                return found
    return []


@functools.cache
def _by_stem() -> dict[str, list[OpInfo]]:
    table = defaultdict(list)
    for info in opinfo.database():
        plain = info.name.removeprefix("nn.functional.").replace(".", "_")
        for stem in {plain, info.aten_name, *(a.name.replace(".", "_") for a in info.aliases)}:
            table[stem].append(info)
    return dict(table)


def infos_for_stem(stem: str) -> list[OpInfo]:
    """The OpInfos named after an aten op."""
    return _by_stem().get(stem, [])


def in_place_infos(name: str) -> list[OpInfo]:
    name = tidy(name).removeprefix("nn.functional.")
    found = infos_for_stem(name[:-1]) if re.search("[^_]_$", name) else []
    return [info for info in found if info.inplace_variant is not None]


def unknown(name: str) -> ExploreError:
    plain = tidy(name)
    operator = schemas.find_operator(plain.rpartition(".")[0])
    if operator is not None:
        overloads = ", ".join(map(str, schemas.overloads_of(operator)))
        return ExploreError(f"Unknown overload {name!r}. Did you mean {overloads}?")
    word = plain.removeprefix("aten.").lower()
    by_spelling = {key.lower(): found[0].name for t in _tables() for key, found in t.items()}
    close = difflib.get_close_matches(word, by_spelling, n=8, cutoff=0.7)
    inside = sorted((key for key in by_spelling if word and word in key), key=len)
    near = list(dict.fromkeys(by_spelling[key] for key in close + inside))[:8]
    advice = f"Did you mean {', '.join(near)}?" if near else "Try a name such as 'add' or 'F.relu'."
    return ExploreError(f"Unknown op {name!r}. {advice}")


def operator_named(name: str) -> Any:
    return schemas.find_operator(tidy(name))


def aten_packet_for(name: str) -> Any:
    """The aten op with a torch function's name, or None."""
    return operator_named("aten." + tidy(name).removeprefix("nn.functional.").replace(".", "_"))


def function_named(name: str) -> Any:
    """The function to call with the user's own arguments."""
    if (operator := operator_named(name)) is not None:
        return operator
    plain = tidy(name)
    homes = (torch.Tensor,) if "Tensor." in name else (torch, torch.nn.functional, torch.Tensor)
    for home in homes:
        found: Any = home
        for part in plain.split("."):
            found = getattr(found, part, None) if part else None
        is_function = callable(found) and not isinstance(found, type)
        is_op = home is torch.Tensor or schemas.is_native_function(found)  # without loading OpInfo
        if is_function and (is_op or infos_named(plain) or in_place_infos(plain)):
            return found
    if (operator := aten_packet_for(plain)) is not None:
        return operator
    if infos := infos_named(name):
        return function_named(infos[0].name) if infos[0].name != plain else infos[0].op
    raise unknown(name)


def name_of_function(function: Any) -> str:
    """The name under which OpInfo may know a torch function."""
    for info in opinfo.database():
        if function is info.op or function is info.method_variant:
            return str(info.name)
    name = name_of(function)
    if not name.startswith("torch.") or isinstance(function, torch.nn.Module):
        label = getattr(function, "__name__", type(function).__name__)
        raise ExploreError(
            f"OpInfo has no samples for {label}. Pass its arguments, as in "
            "explore(op, x, y), or several calls with samples=[(x, y), ...]."
        )
    return re.sub(r"^torch\._C\._nn\.|^torch\._C\.", "", name)


def all_names() -> list[str]:
    return sorted(_tables()[0])


def matching(pattern: str) -> list[str]:
    """The OpInfo names that a glob matches."""
    plain = tidy(pattern).removeprefix("aten.")
    return fnmatch.filter(all_names(), plain) or fnmatch.filter(all_names(), f"*.{plain}")
