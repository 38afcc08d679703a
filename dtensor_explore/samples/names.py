"""Finding an op from what people type."""

import difflib
import fnmatch
import functools
import re
from collections import defaultdict
from typing import Any

import torch

from ..calls.program import name_of
from ..errors import ExploreError
from ..torchapi import opinfo, schemas
from ..torchapi.opinfo import OpInfo


class NamedOp:
    """What a name, a torch function, a packet or an overload stands for.

    Each part is looked up when it is first read, since loading OpInfo takes seconds.
    """

    def __init__(self, op: Any) -> None:
        self._given = schemas.unwrap_custom_op(op)

    @functools.cached_property
    def name(self) -> str:
        """As it was typed; for a function, the name under which OpInfo may know it."""
        op = self._given
        if isinstance(op, str) or schemas.is_operator(op):
            return str(op).strip()
        for info in opinfo.database():
            if op is info.op or op is info.method_variant:
                return str(info.name)
        if not name_of(op).startswith("torch.") or isinstance(op, torch.nn.Module):
            raise ExploreError(
                f"OpInfo has no samples for {getattr(op, '__name__', type(op).__name__)}. Pass its "
                "arguments, as in explore(op, x, y), or several calls with samples=[(x, y), ...]."
            )
        return re.sub(r"^torch\._C\.(_nn\.)?", "", name_of(op))

    @functools.cached_property
    def _plain(self) -> str:
        op = self._given
        return tidy(op if isinstance(op, str) else name_of(op))

    @functools.cached_property
    def _spelled_out(self) -> Any:
        """The operator, if the name has its namespace, as `aten.add` does."""
        if schemas.is_operator(self._given):
            return self._given
        return schemas.find_operator(self._plain)

    @functools.cached_property
    def operator(self) -> Any:
        """The packet or overload that is spelled out, or the aten op of this name, or None."""
        stem = self._plain.removeprefix("nn.functional.").replace(".", "_")
        return self._spelled_out or schemas.find_operator(f"aten.{stem}")

    @functools.cached_property
    def opinfos(self) -> tuple[list[OpInfo], bool]:
        """The OpInfos of this name, and whether their in-place form is meant. An operator that is
        spelled out has none. It raises for a name that stands for nothing at all."""
        if self._spelled_out is not None and self.name not in _tables()[0]:
            return [], False
        infos = infos_named(self.name)
        if infos:
            return infos, False
        infos = _in_place_infos(self.name)
        if not infos and self.operator is None:
            raise _unknown(self.name)
        return infos, bool(infos)

    @functools.cached_property
    def function(self) -> Any:
        """What to call with the user's own arguments."""
        if not isinstance(self._given, str):
            return self._given
        if self._spelled_out is not None:
            return self._spelled_out
        homes = (
            [torch.Tensor] if "Tensor." in self.name else [torch, torch.nn.functional, torch.Tensor]
        )
        for home in homes:
            found: Any = home
            for part in self._plain.split("."):
                found = getattr(found, part, None)
            if not callable(found) or isinstance(found, type):
                continue
            if home is torch.Tensor or schemas.is_native_function(found):
                return found
            if infos_named(self._plain) or _in_place_infos(self._plain):
                return found
        if self.operator is not None:
            return self.operator
        info = self.opinfos[0][0]
        return info.op if info.name == self._plain else NamedOp(info.name).function


def tidy(name: str) -> str:
    """The name without `torch.`, `ops.` or `Tensor.`, and with `F.` spelled out."""
    name = re.sub(r"^(torch\.)?(ops\.)?(Tensor\.)?", "", name.strip().replace("::", "."))
    return re.sub(r"^(F|functional)\.", "nn.functional.", name)


@functools.cache
def _tables() -> list[dict[str, list[OpInfo]]]:
    """OpInfos by name, from the most exact kind of name to the loosest."""
    tables: list[dict[str, list[OpInfo]]] = [defaultdict(list) for _ in range(5)]
    for info in opinfo.database():
        aliases = [alias.name for alias in info.aliases]
        kinds = [
            [info.name],
            [".".join(filter(None, [info.name, info.variant_test_name])), *aliases],
            [info.name.removeprefix("nn.functional.")],
            [info.aten_name],
            [name.rpartition(".")[2] for name in (info.name, *aliases)],
        ]
        for table, names in zip(tables, kinds, strict=True):
            for name in set(names) - {None}:
                table[name].append(info)
    return tables


def infos_named(name: str) -> list[OpInfo]:
    plain = tidy(name)
    for spelling in (name, plain, plain.removeprefix("nn.functional.")):
        for table in _tables():
            found = table.get(spelling, [])
            names = sorted({info.name for info in found})
            if len(names) > 1 and table is _tables()[-1]:
                raise ExploreError(f"{name!r} is ambiguous. Did you mean {', '.join(names)}?")
            if found:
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


def _in_place_infos(name: str) -> list[OpInfo]:
    name = tidy(name).removeprefix("nn.functional.")
    found = _by_stem().get(name[:-1], []) if re.search("[^_]_$", name) else []
    return [info for info in found if info.inplace_variant is not None]


def infos_for_stem(stem: str) -> tuple[list[OpInfo], bool]:
    """The OpInfos that are named after an aten op, and whether their in-place form is meant."""
    in_place = _in_place_infos(stem)
    bare = stem.strip("_").removesuffix("_forward")
    return in_place or _by_stem().get(stem) or _by_stem().get(bare, []), bool(in_place)


def _unknown(name: str) -> ExploreError:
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


def all_names() -> list[str]:
    return sorted(_tables()[0])


def matching(pattern: str) -> list[str]:
    """The OpInfo names that a glob matches."""
    plain = tidy(pattern).removeprefix("aten.")
    return fnmatch.filter(all_names(), plain) or fnmatch.filter(all_names(), f"*.{plain}")
