"""The phrases that a draft is built from. Each is Python source, which is also how it is tested."""

import keyword
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..internals import schemas
from ..internals.trees import tensors_in
from ..placements.notation import Placement
from .probes import Arguments, is_varied, names_dims

_TAKEN = {"d", "k", "ndim", "rules", "tensors", "broadcast", "fills_ranks", "world", "op", "max"}
_TAKEN |= {"len", "range", "sum", "isinstance", "hasattr", "torch", "tuple"}


class Guard(NamedTuple):
    test: str
    words: str
    cost: float = 1  # higher for guards that a person would reach for later


def variable(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) or name in _TAKEN else name


def constant(placement: Placement) -> str:
    return "Replicate()" if placement.kind == "R" else f'Partial("{placement.op}")'


def tensor_names(arguments: Arguments) -> tuple[str, ...]:
    """An expression for each tensor of a call."""
    names = []
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            names.append(variable(name))
        elif tensors_in(value):
            names += [f"{variable(name)}[{i}]" for i, t in enumerate(value) if t is not None]
    return tuple(names)


@dataclass
class Vocabulary:
    """For calls of one op that have the same tensors."""

    op: schemas.Overload
    calls: Sequence[Arguments]
    has_mesh: bool  # register_sharding's arguments know their mesh; single-dim ones do not

    def __post_init__(self) -> None:
        self.tensors = tensor_names(self.calls[0])
        self.plain = [
            p for p in schemas.parameters(self.op) if not tensors_in(self.calls[0][p.name])
        ]
        dims = [p for p in self.plain if names_dims(p)]
        self.one_dim = [variable(p.name) for p in dims if "List" not in p.type]
        self.dim_lists = [variable(p.name) for p in dims if "List" in p.type]
        self.flags = [variable(p.name) for p in self.plain if p.type in ("bool", "Optional[bool]")]

    def ndim(self, tensor: str) -> str:
        return f"{tensor}.ndim" if self.has_mesh else f"len({tensor}.shape)"

    def values(self, name: str) -> list[Any]:
        return list({repr(call[name]): call[name] for call in self.calls}.values())

    def unvaried(self) -> list[schemas.Parameter]:
        """Arguments whose other values could not be guessed."""
        return [
            p
            for p in self.plain
            if "Tensor" not in p.type and not is_varied(p, self.values(p.name))
        ]

    def definitions(self) -> dict[str, list[str]]:
        """Source lines that define each name that phrases use, in an order that works."""
        ndims = [self.ndim(tensor) for tensor in self.tensors]
        found = {
            "ndim": [f"ndim = max({', '.join(ndims)})" if len(ndims) > 1 else f"ndim = {ndims[0]}"]
        }
        for parameter in filter(names_dims, self.plain):
            name = variable(parameter.name)
            if "List" in parameter.type:
                found[name] = [f"{name} = [k % max(ndim, 1) for k in {name} or range(ndim)]"]
                continue
            # An op that adds a dim, as unsqueeze does, counts negative dims from one further.
            adds = any(
                (call[parameter.name] or 0) >= max(1, *(t.ndim for t in tensors_in(call)))
                for call in self.calls
            )
            wrapped = f"{name} % {'(ndim + 1)' if adds else 'max(ndim, 1)'}"
            optional = f"None if {name} is None else " * parameter.type.startswith("Optional")
            found[name] = [f"{name} = {optional}{wrapped}"]
        found["broadcast"] = [
            "",
            "def broadcast(tensor, d):",
            '    """Shard the dim that lines up with d from the right, unless it is broadcast."""',
            f"    size = max(t.shape[d - ndim] for t in tensors if {self.ndim('t')} >= ndim - d)",
            f"    k = d - ndim + {self.ndim('tensor')}",
            "    return Shard(k) if k >= 0 and tensor.shape[k] == size else Replicate()",
            "",
        ]
        if self.has_mesh:
            found["fills_ranks"] = [
                "",
                "def fills_ranks(size):",
                '    """Whether no rank is left with an empty shard."""',
                "    return (world - 1) * -(-size // world) < size",
                "",
            ]
            found["world"] = [f"world = {self.tensors[0]}.mesh.size()"]
        return found

    def shards(self, tensor: str | None) -> list[str]:
        """Ways to name a sharded dim of an input, or of an output, the most natural first."""
        dims = ["d"]
        keep = [f"d if {flag} else " for flag in self.flags if "keep" in flag] + [""]
        for name in self.one_dim:
            dims += [*(f"{k}d - (d > {name})" for k in keep), f"d + (d >= {name})", name]
        for name in self.dim_lists:
            dims += [*(f"{k}d - sum(k < d for k in {name})" for k in keep), f"{name}.index(d)"]
        if len(self.one_dim) == 2:
            a, b = self.one_dim
            dims.append(f"{{{a}: {b}, {b}: {a}}}.get(d, d)")
        last = self.ndim(tensor) if tensor else "ndim"
        dims += [f"{last} - 1", f"{last} - 2", "0", "1", "2", "d - 1", "d + 1", "ndim - 1 - d"]
        if tensor is None:
            dims += ["ndim", *(self.ndim(t) + less for t in self.tensors for less in ("", " - 1"))]
        phrases = [f"Shard({dim})" for dim in dims]
        aligned = [f"broadcast({tensor}, d)"] if tensor and len(self.tensors) > 1 else []
        return phrases[:1] + aligned + phrases[1:]

    def guards(self) -> list[Guard]:
        found = []
        for name in self.one_dim:
            found += [
                Guard(f"d != {name}", f"but `{name}`", 0.5),
                Guard(f"d == {name}", f"that is `{name}`", 1.5),
                Guard(f"d < {name}", f"before `{name}`"),
                Guard(f"d > {name}", f"after `{name}`"),
                Guard(f"{name} is not None", f"if `{name}` is given"),
                Guard(f"{name} is None", f"if `{name}` is None"),
            ]
        for name in self.dim_lists:
            found += [
                Guard(f"d not in {name}", f"outside `{name}`", 0.5),
                Guard(f"d in {name}", f"in `{name}`", 0.5),
            ]
        found += [
            Guard("d < ndim - 1", "but the last", 0.6),
            Guard("d < ndim - 2", "but the last two", 0.6),
            Guard("d < ndim - 3", "but the last three"),
            Guard("d > 0", "but the first"),
            Guard("d != 1", "but dim 1"),
            Guard("d > 1", "but the first two"),
            Guard("d < 2", "among the first two", 1.5),
        ]
        for tensor in self.tensors:
            found += self._tensor_guards(tensor)
        for parameter in self.plain:
            if not names_dims(parameter):
                found += self._argument_guards(parameter)
        return found

    def _tensor_guards(self, tensor: str) -> list[Guard]:
        ndim = self.ndim(tensor)
        dtype = f"{tensor}.tensor_meta.dtype" if self.has_mesh else f"{tensor}.dtype"
        found = [
            Guard(f"d < ndim - {ndim}", f"before those of `{tensor}`"),
            Guard(f"d >= ndim - {ndim}", f"that `{tensor}` has"),
            Guard(f"d < {ndim}", f"of `{tensor}`"),
            Guard(f"{ndim} == ndim", f"if `{tensor}` has the most dims", 1.5),
            Guard(f"{dtype}.is_floating_point", f"if `{tensor}` is floating-point", 1.5),
            Guard(f"not {dtype}.is_floating_point", f"unless `{tensor}` is floating-point", 1.5),
            *(
                Guard(f"{ndim} > {n}", f"if `{tensor}` has more than {n} dim(s)", 1.2)
                for n in range(3)
            ),
            *(Guard(f"{ndim} == {n}", f"if `{tensor}` has {n} dim(s)", 2) for n in range(6)),
        ]
        for dim in ("d", "-1", "-2", "0", *self.one_dim):
            size = f"{tensor}.shape[{dim}]"
            found.append(Guard(f"{size} > 1", "unless that is broadcast", 2.5))
            found.append(Guard(f"{size} == 1", "where that is broadcast", 2.5))
            if self.has_mesh:
                found.append(Guard(f"fills_ranks({size})", "if no shard is empty", 1.8))
                found.append(Guard(f"{size} % world == 0", "if the shards are even", 2))
        for other in self.tensors:
            if other > tensor:
                words = f"if `{tensor}` and `{other}` agree in size"
                found.append(Guard(f"{tensor}.shape[d] == {other}.shape[d]", words, 2))
        return found

    def _argument_guards(self, parameter: schemas.Parameter) -> list[Guard]:
        name, values = variable(parameter.name), self.values(parameter.name)
        if name in self.flags:
            return [Guard(name, f"if `{name}`", 0.7), Guard(f"not {name}", f"unless `{name}`", 0.7)]
        if "List[int]" in parameter.type:
            return [Guard(f"d < ndim - len({name})", f"before those that `{name}` covers", 0.5)]
        tests = [f"{name} is None", f"{name} is not None"] * (None in values)
        if any(type(value) in (int, float) for value in values):
            tests += [f"{name} {relation} 0" for relation in (">", "<", ">=")]
        found = [Guard(test, f"if {test}") for test in tests]
        for value in values if len(values) > 1 else ():
            if type(value) in (int, float, str):
                text = 'float("inf")' if value == float("inf") else repr(value)
                found += [
                    Guard(f"{name} {r} {text}", f"if {name} {r} {text}", 1.6) for r in ("==", "!=")
                ]
        return found
