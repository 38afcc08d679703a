"""What a guard may say about a call: Python expressions in the op's arguments, each with words.

The expressions are run as they are written, so a draft holds the very code that was checked.
"""

import builtins
import functools
import itertools
import keyword
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..calls.call import Ref, literal, refs_in
from ..calls.facts import names_a_choice, names_dims
from ..placements.notation import R, partial, shard
from ..samples.changes import is_guessable, is_quantity, numbers_beside
from ..torchapi import schemas
from ..torchapi.schemas import Parameter
from ..torchapi.trees import replace
from .learner import Predicate
from .probe import Probe

# What generated code defines. An argument with such a name gets an underscore.
_OWN_NAMES = (
    "d i t op ndim rules operands extents broadcast from_end world_size fills_ranks reduce_op"
)
_BUILTINS = ("abs", "all", "any", "hasattr", "len", "max", "range", "sum", "tuple")
_OPPOSITES = {"==": "!=", "<": ">=", ">": "<="}
_MOST_CHOICES = 6  # of which every subset is a predicate
_compiled = functools.lru_cache(maxsize=4096)(compile)


class TensorInfo(NamedTuple):
    """All that a guard can know of a tensor."""

    shape: tuple[int, ...]
    ndim: int
    dtype: torch.dtype


class Point(NamedTuple):
    """What predicates are asked of: a call, and in a loop over dims, one value of `d`."""

    probe: Probe
    d: int | None
    scope: dict[str, Any]  # the variables that the draft's function would have for this call

    def evaluate(self, code: str) -> Any:
        """The value of an expression, or None if a draft would raise there."""
        self.scope["d"] = self.d
        try:
            return eval(_compiled(code, "<guard>", "eval"), self.scope)
        except (TypeError, AttributeError, LookupError, ValueError, ArithmeticError):
            return None


class Boundary(NamedTuple):
    """A predicate with an arbitrary constant, and those that hold just outside it. It may be used
    only where a rule is seen to fail at each of them."""

    predicate: Predicate
    outside: list[Predicate]


def variable(name: str) -> str:
    if not name.isidentifier():
        return f"argument_{name.encode().hex()}"
    return f"{name}_" if keyword.iskeyword(name) or name in _OWN_NAMES.split() else name


@functools.lru_cache(maxsize=4096)
def code_predicate(code: str, words: str, cost: float) -> Predicate:
    question = f"not not ({code})"
    return Predicate(words, lambda point: point.evaluate(question), cost, code=code)


class Vocabulary:
    """The variables and predicates for calls of one op, fitted to the arguments that were seen."""

    def __init__(self, probes: Sequence[Probe], sees_mesh: bool = True) -> None:
        """A rule in torch's single-dim form cannot see the mesh."""
        self._probes, self.sees_mesh = probes, sees_mesh
        self.parameters = probes[0].call.parameters
        self.tensors = [p for p in self.parameters if any(map(refs_in, self.values(p)))]
        self.plain = [p for p in self.parameters if p not in self.tensors and is_guessable(p)]
        self.dims = [p for p in self.plain if names_dims(p)]
        self.definitions = self._definitions()
        self._preamble = self.unshadowed("\n".join(self.definitions.values()))
        self._predicates = functools.cache(self._make_predicates)

    def values(self, parameter: Parameter, probes: Sequence[Probe] = ()) -> list[Any]:
        """The distinct values of an argument."""
        seen = (probe.call.arguments[parameter.name] for probe in probes or self._probes)
        return list({repr(value): value for value in seen}.values())

    def covers(self, probe: Probe) -> bool:
        """Whether the call has tensors only where some call that was seen has them."""
        plain = probe.call.plain_parameters
        return all(p in plain or p in self.tensors for p in probe.call.parameters)

    def may_be_absent(self, parameter: Parameter) -> bool:
        """Whether None or a number may stand in the place of one of its tensors."""
        return "Optional" in parameter.type or variable(parameter.name) in self.definitions

    def unshadowed(self, code: str) -> str:
        """The code with `builtins.max(` for `max(` and so on, if an argument has that name."""
        for name in {p.name for p in self.parameters}.intersection(_BUILTINS):
            code = re.sub(rf"(?<![\w.]){name}\(", f"builtins.{name}(", code)
        return code

    def scope(self, probe: Probe) -> dict[str, Any]:
        scope = arguments_scope(probe)
        exec(_compiled(self._preamble, "<draft>", "exec"), scope)
        return scope

    def _definitions(self) -> dict[str, str]:
        """The source that defines each variable, in an order that works."""
        found = {}
        for parameter in self.tensors:
            name = variable(parameter.name)
            if any(isinstance(value, (int, float, complex)) for value in self.values(parameter)):
                found[name] = f'{name} = {name} if hasattr({name}, "shape") else None  # a number'
        found["ndim"] = "ndim = max(t.ndim for t in operands)"
        if self.has_one_tensor:
            found["ndim"] = f"ndim = {variable(self.tensors[0].name)}.ndim"
        for parameter in self.dims:
            name = variable(parameter.name)
            found[name] = f"{name} = {self._counted_from_the_left(parameter)}"
        found["extents"] = (
            "extents = [max(t.shape[i] for t in operands if t.ndim >= -i) for i in range(-ndim, 0)]"
        )
        found["broadcast"] = (
            "\ndef broadcast(t, d):  # shards the dim that lines up with d, unless it is broadcast\n"
            "    i = d - ndim + t.ndim\n"
            "    return Shard(i) if i >= 0 and t.shape[i] == extents[d] else Replicate()\n"
        )
        found["from_end"] = (
            "\ndef from_end(t, i):  # shards the dim with this negative index, unless it is broadcast\n"
            "    return Shard(t.ndim + i) if t.ndim >= -i and t.shape[i] > 1 else Replicate()\n"
        )
        found["fills_ranks"] = (
            "\ndef fills_ranks(size):  # whether no rank gets an empty shard\n"
            "    return (world_size - 1) * -(-size // world_size) < size\n"
        )
        return found

    @property
    def has_one_tensor(self) -> bool:
        return [p.type for p in self.parameters if "Tensor" in p.type] == ["Tensor"]

    def _counted_from_the_left(self, parameter: Parameter) -> str:
        name, optional = variable(parameter.name), "Optional" in parameter.type
        seen = [(probe.call.arguments[parameter.name], probe) for probe in self._probes]
        if "List" in parameter.type:
            # To most reductions an empty list means every dim, but to some ops it means none.
            dims = f"{name} or range(ndim)"
            for value, probe in seen:
                shape = probe.shapes[0]
                unchanged = math.prod(shape) > 1 and shape == probe.sample.traits.outputs[0].shape
                if value in ([], ()) and unchanged:
                    dims = f"(range(ndim) if {name} is None else {name})" if optional else name
            return f"[i % (ndim or 1) for i in {dims}]"
        # An op that adds a dim, as unsqueeze does, counts negative dims from one further.
        adds = any((value or 0) >= max(1, probe.call.ndim) for value, probe in seen)
        wrapped = f"{name} % (ndim + 1)" if adds else f"{name} % (ndim or 1)"
        return f"None if {name} is None else {wrapped}" if optional else wrapped

    def predicates(self, dims: tuple[str, ...]) -> list[Predicate]:
        """`dims` are expressions for the sharded dims: ("d",) in a loop, or numbers, or none."""
        return self._predicates(dims)

    def _make_predicates(self, dims: tuple[str, ...]) -> list[Predicate]:
        found = [*self._about_tensors(), *self._about_arguments()]
        if dims:
            for template, words, cost in self._about_the_sharded_dim():
                found.append((" and ".join(template.replace("@", d) for d in dims), words, cost))
        return [code_predicate(self.unshadowed(code), words, cost) for code, words, cost in found]

    def _tensor_names(self) -> dict[str, str]:
        """The expression and the words for each tensor that is no member of a list."""
        if not schemas.is_overload(self._probes[0].call.callee):
            return {
                f"operands[{i}]": f"input {i}" for i in range(min(4, len(self._probes[0].shapes)))
            }
        return {variable(p.name): f"`{p.name}`" for p in self.tensors if "List" not in p.type}

    def _about_the_sharded_dim(self) -> Iterator[tuple[str, str, float]]:
        """With `@` for the dim."""
        yield "@ < ndim - 1", "the last dim is not sharded", 0.6
        yield "@ < ndim - 2", "the last two dims are not sharded", 0.6
        yield "@ < ndim - 3", "the last three dims are not sharded", 1
        yield "@ == ndim - 1", "the sharded dim is the last", 1.2
        yield "@ != ndim - 2", "the second last dim is not sharded", 1.2
        yield "@ > 0", "dim 0 is not sharded", 1
        yield "@ != 1", "dim 1 is not sharded", 1
        yield "@ > 1", "dims 0 and 1 are not sharded", 1
        yield "@ < 2", "the sharded dim is 0 or 1", 1.5
        for parameter in self.plain:
            name = variable(parameter.name)
            words = label(parameter)
            if parameter in self.dims and "List" in parameter.type:
                yield f"@ not in {name}", f"{words} is not sharded", 0.5
                yield f"@ in {name}", f"{words} is sharded", 0.5
            elif parameter in self.dims:
                yield f"@ != {name}", f"{words} is not sharded", 0.5
                yield f"@ == {name}", f"{words} is sharded", 1
                yield f"@ < {name}", f"{words} comes after the sharded dim", 1
                yield f"@ > {name}", f"{words} comes before the sharded dim", 1
            elif "List[int]" in parameter.type:
                before = f"the sharded dim comes before those that {words} covers"
                yield f"@ < ndim - len({name})", before, 0.7
                yield f"@ < ndim - len({name}) // 2", f"{before} in pairs", 0.7
                yield f"{name}[@ - ndim] == 1", f"{words} is 1 for the sharded dim", 2
                pair = f"{name}[2 * (ndim - 1 - @) :][:2]"
                yield f"not any({pair})", f"{words} is 0 at both ends of the sharded dim", 2
        tensors = self._tensor_names()
        if len(tensors) > 1:
            for name, words in tensors.items():
                yield f"@ < ndim - {name}.ndim", f"{words} lacks the sharded dim", 1
                yield f"@ >= ndim - {name}.ndim", f"{words} has the sharded dim", 1
                yield f"@ < {name}.ndim", f"{words} has a dim of that number", 1.1
                yield (
                    f"@ < {name}.ndim - 1",
                    f"the sharded dim comes before the last of {words}",
                    1.1,
                )
                yield (
                    f"{name}.shape[@ - ndim] == 1",
                    f"{words} is broadcast along the sharded dim",
                    2,
                )
        if not self.has_one_tensor:
            sizes = "len({t.shape[@] for t in operands}) == 1"
            yield sizes, "the inputs agree in the size of the sharded dim", 1.6
        for (a, first), (b, second) in itertools.combinations(tensors.items(), 2):
            words = f"{first} and {second} agree in the size of the sharded dim"
            yield f"{a}.shape[@] == {b}.shape[@]", words, 1.7

    def _about_tensors(self) -> Iterator[tuple[str, str, float]]:
        tensors = self._tensor_names()
        if not self.has_one_tensor:
            yield "all(t.dtype.is_floating_point for t in operands)", "floating-point inputs", 1.25
            yield "all(t.dtype != torch.bool for t in operands)", "no input is bool", 1.2
            yield "len({t.dtype for t in operands}) == 1", "inputs of one dtype", 1.6
            yield "len({t.ndim for t in operands}) == 1", "inputs with as many dims", 1.6
            yield "len({t.shape for t in operands}) == 1", "inputs of one shape", 1.6
        for name, words in tensors.items():
            yield f"{name} is None", f"{words} is not given", 0.7
            yield f"{name} is not None", f"{words} is given", 0.7
            yield f"{name}.dtype.is_floating_point", f"{words} is floating-point", 1.3
            yield f"not {name}.dtype.is_floating_point", f"{words} is not floating-point", 1.5
            yield f"{name}.dtype != torch.bool", f"{words} is not bool", 1.3
            yield f"{name}.dtype == torch.bool", f"{words} is bool", 1.5
            yield f"{name}.ndim == ndim", f"{words} has the most dims", 1.5
            yield f"{name}.ndim < ndim", f"{words} has fewer dims than another input", 1.7
            for n in range(3):
                yield f"{name}.ndim > {n}", f"{words} has more than {n} dim(s)", 1.2
            for n in range(6):
                yield f"{name}.ndim == {n}", f"{words} has {n} dim(s)", 1.5 if n < 2 else 2
            one_dim = [variable(p.name) for p in self.dims if "List" not in p.type]
            for dim in ("-1", "-2", "0", *one_dim):
                yield f"{name}.shape[{dim}] > 1", f"dim {dim} of {words} is longer than 1", 2.5
                yield f"{name}.shape[{dim}] == 1", f"dim {dim} of {words} has size 1", 2.5
            for relation, shape in (("==", "square"), (">=", "not wide"), ("<=", "not tall")):
                yield f"{name}.shape[-2] {relation} {name}.shape[-1]", f"{words} is {shape}", 2.5
        for (a, first), (b, second) in itertools.combinations(tensors.items(), 2):
            both = f"{first} and {second}"
            yield f"{a}.shape == {b}.shape", f"{both} have one shape", 1.7
            yield f"{a}.ndim == {b}.ndim", f"{both} have as many dims", 1.5
            yield f"{a}.ndim < {b}.ndim", f"{first} has fewer dims than {second}", 1.8
            yield f"{a}.ndim > {b}.ndim", f"{first} has more dims than {second}", 1.8
            for dim in ("0", "-1"):
                yield f"{a}.shape[{dim}] == {b}.shape[{dim}]", f"{both} agree in dim {dim}", 2.2

    def _about_arguments(self) -> Iterator[tuple[str, str, float]]:
        for parameter in self.plain:
            name = variable(parameter.name)
            words = label(parameter)
            values = self.values(parameter)
            if None in values:
                yield f"{name} is None", f"{words} is None", 0.8
                yield f"{name} is not None", f"{words} is given", 0.8
            if parameter.type in ("bool", "Optional[bool]"):
                yield name, f"{words} is True", 0.7
                yield f"not {name}", f"{words} is False", 0.7
            elif is_choice(parameter):
                yield from _about_a_choice(name, words, values)
            elif "List" in parameter.type:
                yield f"len({name}) == ndim", f"{words} covers every dim", 2
                yield f"len({name}) == 1", f"{words} has one entry", 2
                yield f"not any({name})", f"{words} is all 0", 2
                yield f"all(i == 1 for i in {name})", f"{words} is all 1", 2
                yield f"all(i >= 0 for i in {name})", f"{words} has no negative entry", 1.5
                yield f"all(i <= 0 for i in {name})", f"{words} has no positive entry", 2
                if parameter in self.dims:
                    yield f"0 not in {name}", f"{words} leaves out dim 0", 1.5
            elif parameter in self.dims:
                for dim, which in (("0", "dim 0"), ("1", "dim 1"), ("ndim - 1", "the last dim")):
                    yield f"{name} == {dim}", f"{words} is {which}", 2
                    yield f"{name} != {dim}", f"{words} is not {which}", 2
            elif is_quantity(parameter):
                yield f"abs({name}) != torch.inf", f"{words} is finite", 1.2
                for constant in _plain_constants(parameter):
                    for relation in (*_OPPOSITES, *_OPPOSITES.values()):
                        cost = (1 if constant == 0 else 1.5) + (0.3 if relation == "==" else 0)
                        yield _comparison(parameter, relation, constant, cost)
        for a, b in itertools.combinations(self.plain, 2):
            alike = (is_quantity(a) and is_quantity(b)) or (a in self.dims and b in self.dims)
            if alike and ("List" in a.type) == ("List" in b.type):
                every = (*_OPPOSITES, *_OPPOSITES.values())
                for relation in ("==", "!=") if "List" in a.type else every:
                    code = f"{variable(a.name)} {relation} {variable(b.name)}"
                    yield code, f"{label(a)} {relation} {label(b)}", 1 if relation == "!=" else 1.1

    def boundaries(self, probe: Probe) -> Iterator[Boundary]:
        """Comparisons with this call's own numbers."""
        for parameter in filter(is_quantity, self.plain):
            value = probe.call.arguments[parameter.name]
            if type(value) not in (int, float) or value in _plain_constants(parameter):
                continue
            outside = [
                code_predicate(*_comparison(parameter, "==", n, 0)) for n in numbers_beside(value)
            ]
            sides = {"==": outside, ">=": outside[:1], "<=": outside[1:]}
            if math.isinf(value):  # it has no number beside it, and it is no arbitrary one
                sides = {"==": []}
            for relation, beyond in sides.items():
                yield Boundary(
                    code_predicate(*_comparison(parameter, relation, value, 2.5)), beyond
                )


def arguments_scope(probe: Probe) -> dict[str, Any]:
    """The arguments as they are given, and what else a guard may read."""
    infos = [TensorInfo(tuple(t.shape), t.ndim, t.dtype) for t in probe.call.tensors]
    given = replace(probe.call.arguments, Ref, lambda ref: infos[ref.number])
    return {variable(name): value for name, value in given.items()} | {
        "operands": infos,
        "world_size": math.prod(probe.mesh),
        "torch": torch,
        "math": math,
        "builtins": builtins,
        "Shard": lambda dim: shard(int(dim)),
        "Partial": partial,
        "Replicate": lambda: R,
    }


def is_choice(parameter: Parameter) -> bool:
    """Whether the argument takes one of a few strings, or an enum."""
    return "str" in parameter.type or ("int" in parameter.type and names_a_choice(parameter))


def label(parameter: Parameter) -> str:
    position = parameter.name.removeprefix("arg")
    return f"argument {position}" if position.isdigit() else f"`{parameter.name}`"


def _plain_constants(parameter: Parameter) -> list[Any]:
    """The numbers that mean something for any op: 0, 1 and the default."""
    default = [parameter.default] if type(parameter.default) in (int, float) else []
    return list(dict.fromkeys([0, 1, *default]))


def _comparison(
    parameter: Parameter, relation: str, value: object, cost: float
) -> tuple[str, str, float]:
    words = {"==": "is", "!=": "is not"}.get(relation, relation)
    code = f"{variable(parameter.name)} {relation} {literal(value)}"
    return code, f"{label(parameter)} {words} {value!r}", cost


def _about_a_choice(name: str, words: str, values: list[Any]) -> Iterator[tuple[str, str, float]]:
    values = sorted(values, key=repr)
    lengths = range(1, len(values)) if len(values) <= _MOST_CHOICES else (1, len(values) - 1)
    for length in lengths:
        for some in itertools.combinations(values, length):
            code = f"{name} in {literal(some)}" if length > 1 else f"{name} == {literal(some[0])}"
            yield code, f"{words} is {' or '.join(map(repr, some))}", 0.7
