"""The phrases and guards that a draft is built from, for calls of one op with the same tensors."""

import keyword
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..capture.facts import names_dims
from ..capture.sample import Sample
from ..placements.notation import Placement, R, shard
from ..torchapi import schemas
from ..torchapi.trees import tensors_in
from .terms import Scope, Term, as_term, formula, length, name

Arguments = dict[str, Any]
_TAKEN = {"d", "k", "ndim", "rules", "tensors", "broadcast", "fills_ranks", "world", "op", "max"}
_TAKEN |= {"len", "range", "sum", "isinstance", "hasattr", "torch", "tuple"}
D, NDIM, WORLD = name("d"), name("ndim"), name("world")


class Guard(NamedTuple):
    test: Term
    words: str
    cost: float = 1  # higher for guards that a person would reach for later
    picks_dims: bool = False  # its words go on from "every dim"


@dataclass(frozen=True)
class Phrase:
    """A tensor's placement: a constant one, or a shard of the dim that `term` finds."""

    term: Term
    constant: Placement | None = None
    broadcasts: bool = False


class Definition(NamedTuple):
    lines: list[str]
    value: Callable[[Scope], Any]
    names: tuple[str, ...] = ()  # the definitions that it needs


def variable(text: str) -> str:
    return f"{text}_" if keyword.iskeyword(text) or text in _TAKEN else text


def constant(placement: Placement) -> Phrase:
    source = "Replicate()" if placement.kind == "R" else f'Partial("{placement.op}")'
    return Phrase(Term(source, lambda _: placement), placement)


def arguments_of(sample: Sample) -> Arguments:
    return schemas.named_arguments(sample.op, *sample.aten_arguments())


def tensor_terms(arguments: Arguments) -> tuple[Term, ...]:
    terms = []
    for key, value in arguments.items():
        if isinstance(value, torch.Tensor):
            terms.append(name(variable(key)))
        elif tensors_in(value):
            terms += [name(variable(key))[i] for i, t in enumerate(value) if t is not None]
    return tuple(terms)


def _broadcast(scope: Scope) -> Callable[[Any, int], Placement]:
    def broadcast(tensor: Any, d: int) -> Placement:
        ndim = scope["ndim"]
        size = max(t.shape[d - ndim] for t in scope["tensors"] if t.ndim >= ndim - d)
        k = d - ndim + tensor.ndim
        return shard(k) if k >= 0 and tensor.shape[k] == size else R

    return broadcast


class Vocabulary:
    def __init__(self, samples: Sequence[Sample], single_dim: bool) -> None:
        """A single-dim rule cannot see the mesh, and has its own name for a shard."""
        self.op, self._samples, self.has_mesh = samples[0].op, samples, not single_dim
        self._shard = "_ShardingPlaceholder" if single_dim else "Shard"
        self.calls = list(map(arguments_of, samples))
        self.tensors = tensor_terms(self.calls[0])
        self.plain = [
            p for p in schemas.parameters(self.op) if not tensors_in(self.calls[0][p.name])
        ]
        dims = [p for p in self.plain if names_dims(p)]
        self._one_dim = [name(variable(p.name)) for p in dims if "List" not in p.type]
        self._dim_lists = [name(variable(p.name)) for p in dims if "List" in p.type]
        self._flags = [
            name(variable(p.name)) for p in self.plain if p.type in ("bool", "Optional[bool]")
        ]
        self.definitions = self._definitions()

    def ndim(self, tensor: Term) -> Term:
        return tensor.dot("ndim") if self.has_mesh else length(tensor.dot("shape"))

    def values(self, key: str) -> list[Any]:
        return list({repr(call[key]): call[key] for call in self.calls}.values())

    def pinned(self) -> list[schemas.Parameter]:
        """Arguments that may have values which cannot be guessed, or of which no other was taken."""
        return [
            p
            for p in self.plain
            if "Tensor" not in p.type
            and ("str" in p.type or (len(self.values(p.name)) == 1 and not names_dims(p)))
        ]

    def scope(self, sample: Sample, world: int) -> dict[str, Any]:
        """What the draft's function would see for this call."""
        scope = {variable(key): value for key, value in arguments_of(sample).items()}
        scope |= {"tensors": sample.tensors, "world": world}
        for key, definition in self.definitions.items():
            scope[key] = definition.value(scope)
        return scope

    def _definitions(self) -> dict[str, Definition]:
        """Of each name that terms use, in an order that works."""
        ndims = list(map(self.ndim, self.tensors))
        most = (
            formula(f"max({', '.join(['{}'] * len(ndims))})", max, *ndims)
            if ndims[1:]
            else ndims[0]
        )
        found = {"ndim": Definition([f"ndim = {most}"], most.value)}
        for parameter in filter(names_dims, self.plain):
            term = self._normal_dims(parameter)
            found[variable(parameter.name)] = Definition(
                [f"{variable(parameter.name)} = {term}"], term.value, ("ndim",)
            )
        found["broadcast"] = Definition(
            [
                "",
                "def broadcast(tensor, d):",
                '    """Shard the dim that lines up with d from the right, unless it is broadcast."""',
                f"    size = max(t.shape[d - ndim] for t in tensors if {self.ndim(name('t'))} >= ndim - d)",
                f"    k = d - ndim + {self.ndim(name('tensor'))}",
                f"    return {self._shard}(k) if k >= 0 and tensor.shape[k] == size else Replicate()",
                "",
            ],
            _broadcast,
            ("ndim",),
        )
        if self.has_mesh:
            found["world"] = Definition([f"world = {self.tensors[0]}.mesh.size()"], WORLD.value)
            found["fills_ranks"] = Definition(
                [
                    "",
                    "def fills_ranks(size):",
                    '    """Whether no rank is left with an empty shard."""',
                    "    return (world - 1) * -(-size // world) < size",
                    "",
                ],
                lambda scope: lambda size: (scope["world"] - 1) * -(-size // scope["world"]) < size,
                ("world",),
            )
        return found

    def _normal_dims(self, parameter: schemas.Parameter) -> Term:
        """The argument with its dims counted from the left."""
        given, pairs = (
            name(variable(parameter.name)),
            list(zip(self.calls, self._samples, strict=True)),
        )
        count = formula("max({}, 1)", lambda n: max(n, 1), NDIM)
        absent = given.op("is", None)
        if "List" in parameter.type:
            every = formula("range({})", range, NDIM)
            # To most reductions an empty list means every dim, but to some it means none.
            none = any(
                call[parameter.name] in ([], ())
                and s.tensors[0].numel() > 1
                and s.tensors[0].shape == s.traits.outputs[0].shape
                for call, s in pairs
            )
            dims = formula("({} or {})", lambda a, b: a or b, given, every)
            if none:
                dims = (
                    formula("({})", lambda x: x, absent.chooses(every, given))
                    if "Optional" in parameter.type
                    else given
                )
            return formula("[k % {} for k in {}]", lambda n, ks: [k % n for k in ks], count, dims)
        # An op that adds a dim, as unsqueeze does, counts negative dims from one further.
        adds = any(
            (call[parameter.name] or 0) >= max(1, *(t.ndim for t in s.tensors)) for call, s in pairs
        )
        wrapped = given.op("%", NDIM + 1 if adds else count)
        return absent.chooses(as_term(None), wrapped) if "Optional" in parameter.type else wrapped

    def shards(self, tensor: Term | None) -> list[Phrase]:
        """Ways to name a sharded dim of an input, or of an output, the most natural first."""
        keeping = [flag for flag in self._flags if "keep" in flag.source]

        def dropping(term: Term) -> list[Term]:
            return [*(flag.chooses(D, term) for flag in keeping), term]

        dims = [D]
        for dim in self._one_dim:
            dims += [*dropping(D - D.op(">", dim)), D + D.op(">=", dim), dim]
        for listed in self._dim_lists:
            before = formula(
                "sum(k < {} for k in {})", lambda d, ks: sum(k < d for k in ks), D, listed
            )
            dims += [*dropping(D - before), formula("{}.index({})", list.index, listed, D)]
        if len(self._one_dim) == 2:
            swap = "{{{0}: {1}, {1}: {0}}}.get({2}, {2})"
            dims.append(formula(swap, lambda a, b, d: {a: b, b: a}.get(d, d), *self._one_dim, D))
        last = self.ndim(tensor) if tensor else NDIM
        dims += [last - 1, last - 2, *map(as_term, range(3)), D - 1, D + 1, NDIM - 1 - D]
        if tensor is None:
            dims += [NDIM, *(n for t in self.tensors for n in (self.ndim(t), self.ndim(t) - 1))]
            dims += [
                D + self.ndim(t) - less
                for t in self.tensors[:2]
                if self.tensors[1:]
                for less in (0, 1)
            ]
        phrases = [
            Phrase(formula(f"{self._shard}({{}})", lambda d: shard(int(d)), dim)) for dim in dims
        ]
        if tensor and self.tensors[1:]:
            aligned = formula("{}({}, {})", lambda f, t, d: f(t, d), name("broadcast"), tensor, D)
            phrases.insert(1, Phrase(aligned, broadcasts=True))
        return phrases

    def guards(self) -> list[Guard]:
        dims = [
            (D.op("<", NDIM - 1), "but the last", 0.6),
            (D.op("<", NDIM - 2), "but the last two", 0.6),
            (D.op("<", NDIM - 3), "but the last three", 1),
            (D.op(">", 0), "but the first", 1),
            (D.op("!=", 1), "but dim 1", 1),
            (D.op(">", 1), "but the first two", 1),
            (D.op("<", 2), "among the first two", 1.5),
        ]
        found = []
        for dim in self._one_dim:
            dims += [
                (D.op("!=", dim), f"but `{dim}`", 0.5),
                (D.op("==", dim), f"that is `{dim}`", 1.5),
            ]
            dims += [(D.op("<", dim), f"before `{dim}`", 1), (D.op(">", dim), f"after `{dim}`", 1)]
            found += [
                Guard(dim.op("is not", None), f"if `{dim}` is given"),
                Guard(dim.op("is", None), f"if `{dim}` is None"),
            ]
            found += [Guard(dim.op("==", n), f"if `{dim}` is {n}", 3) for n in range(3)]
        for listed in self._dim_lists:
            dims += [
                (D.op("not in", listed), f"outside `{listed}`", 0.5),
                (D.op("in", listed), f"in `{listed}`", 0.5),
            ]
        for tensor in self.tensors:
            ndim = self.ndim(tensor)
            dims += [
                (D.op("<", NDIM - ndim), f"before those of `{tensor}`", 1),
                (D.op(">=", NDIM - ndim), f"that `{tensor}` has", 1),
            ]
            dims.append((D.op("<", ndim), f"of `{tensor}`", 1))
            found += self._tensor_guards(tensor)
        for parameter in self.plain:
            found += [] if names_dims(parameter) else self._argument_guards(parameter)
        return [*(Guard(*each, picks_dims=True) for each in dims), *found, *self._joint_guards()]

    def _dtype(self, tensor: Term) -> Term:
        path = "tensor_meta.dtype" if self.has_mesh else "dtype"
        return formula(f"{{}}.{path}", lambda t: t.dtype, tensor)

    def _joint_guards(self) -> list[Guard]:
        """Those that speak of every tensor at once."""
        if not self.tensors[1:]:
            return []
        each, every = name("t"), name("tensors")

        def distinct(term: Term) -> Term:
            template = f"len({{{{{term} for t in {{}}}}}})"
            return formula(
                template, lambda tensors: len({term.value({"t": t}) for t in tensors}), every
            )

        inexact = self._dtype(each).dot("is_floating_point")
        return [
            Guard(
                formula(
                    f"all({inexact} for t in {{}})",
                    lambda ts: all(t.is_floating_point() for t in ts),
                    every,
                ),
                "if all are floating-point",
                1.4,
            ),
            Guard(distinct(self._dtype(each)).op("==", 1), "if the dtypes are the same", 1.6),
            Guard(distinct(self.ndim(each)).op("==", 1), "if all have as many dims", 1.6),
            Guard(
                formula(
                    "len({{t.shape[{}] for t in {}}})",
                    lambda d, ts: len({t.shape[d] for t in ts}),
                    D,
                    every,
                ).op("==", 1),
                "if all agree in its size",
                1.8,
            ),
        ]

    def _tensor_guards(self, tensor: Term) -> list[Guard]:
        ndim, shape = self.ndim(tensor), tensor.dot("shape")
        inexact = self._dtype(tensor).dot("is_floating_point")
        found = [
            Guard(ndim.op("==", NDIM), f"if `{tensor}` has the most dims", 1.5),
            Guard(inexact, f"if `{tensor}` is floating-point", 1.5),
            Guard(inexact.negated(), f"unless `{tensor}` is floating-point", 1.5),
            Guard(self._dtype(tensor).op("!=", torch.bool), f"unless `{tensor}` is bool", 1.5),
            Guard(self._dtype(tensor).op("==", torch.bool), f"if `{tensor}` is bool", 1.5),
            *(
                Guard(ndim.op(">", n), f"if `{tensor}` has more than {n} dim(s)", 1.2)
                for n in range(3)
            ),
            *(Guard(ndim.op("==", n), f"if `{tensor}` has {n} dim(s)", 2) for n in range(6)),
        ]
        for dim in (D, -1, -2, 0, *self._one_dim):
            size = shape[dim]
            found.append(Guard(size.op(">", 1), f"unless {size} is 1", 2.5))
            found.append(Guard(size.op("==", 1), f"if {size} is 1", 2.5))
            if self.has_mesh:
                fills = formula("{}({})", lambda f, n: f(n), name("fills_ranks"), size)
                found.append(Guard(fills, "if no shard is empty", 1.8))
                found.append(Guard(size.op("%", WORLD).op("==", 0), "if the shards are even", 2))
        for other in self.tensors[self.tensors.index(tensor) + 1 :]:
            words = f"if `{tensor}` and `{other}` agree in size"
            found.append(Guard(shape[D].op("==", other.dot("shape")[D]), words, 2))
        return found

    def _argument_guards(self, parameter: schemas.Parameter) -> list[Guard]:
        given, values = name(variable(parameter.name)), self.values(parameter.name)
        if given in self._flags:
            return [
                Guard(given, f"if `{given}`", 0.7),
                Guard(given.negated(), f"unless `{given}`", 0.7),
            ]
        tests = [(given.op(word, None), 1.0) for word in ("is", "is not") if None in values]
        found = []
        if "List[int]" in parameter.type:
            for covered in (length(given), length(given).op("//", 2)):
                found.append(
                    Guard(
                        D.op("<", NDIM - covered), f"before those that `{given}` covers", 0.5, True
                    )
                )
            tests += [
                (given[D - NDIM].op("==", 1), 2),
                (length(given).op("==", NDIM), 2),
                (given.op("==", values[0]), 6),
            ]
        elif any(type(value) in (int, float) for value in values):
            tests += [(given.op(relation, 0), 1) for relation in (">", "<", ">=")]
            tests.append((formula("abs({})", abs, given).op("!=", math.inf), 1.2))
        for value in values[:12] if values[1:] else ():
            if type(value) in (int, float, str):
                tests += [(given.op(relation, value), 1.6) for relation in ("==", "!=")]
        return found + [Guard(test, f"if {test}", cost) for test, cost in tests]
