"""The expressions of a draft: a small tree that evaluates and renders itself."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..capture.pysource import literal

Scope = Mapping[str, Any]
_CHOICE, _NOT, _COMPARISON, _SUM, _PRODUCT, _ATOM = range(6)  # how tightly each binds
_OPERATORS: dict[str, tuple[Callable[[Any, Any], Any], int]] = {
    "+": (operator.add, _SUM),
    "-": (operator.sub, _SUM),
    "%": (operator.mod, _PRODUCT),
    "//": (operator.floordiv, _PRODUCT),
    "<": (operator.lt, _COMPARISON),
    ">": (operator.gt, _COMPARISON),
    ">=": (operator.ge, _COMPARISON),
    "==": (operator.eq, _COMPARISON),
    "!=": (operator.ne, _COMPARISON),
    "is": (operator.is_, _COMPARISON),
    "is not": (operator.is_not, _COMPARISON),
    "in": (lambda item, items: item in items, _COMPARISON),
    "not in": (lambda item, items: item not in items, _COMPARISON),
}


@dataclass(frozen=True)
class Term:
    source: str
    value: Callable[[Scope], Any] = field(compare=False)
    names: frozenset[str] = field(default=frozenset(), compare=False)  # those that it reads
    binding: int = field(default=_ATOM, compare=False)

    def __str__(self) -> str:
        return self.source

    def within(self, binding: int) -> str:
        return self.source if self.binding >= binding else f"({self.source})"

    def op(self, symbol: str, other: Any) -> "Term":
        (function, binding), right = _OPERATORS[symbol], as_term(other)
        source = f"{self.within(binding + (binding == _COMPARISON))} {symbol} {right.within(binding + 1)}"
        return Term(
            source,
            lambda s: function(self.value(s), right.value(s)),
            self.names | right.names,
            binding,
        )

    def __add__(self, other: Any) -> "Term":
        return self.op("+", other)

    def __sub__(self, other: Any) -> "Term":
        return self.op("-", other)

    def __getitem__(self, index: Any) -> "Term":
        return formula("{}[{}]", operator.getitem, self, index)

    def dot(self, attribute: str) -> "Term":
        return formula(f"{{}}.{attribute}", operator.attrgetter(attribute), self)

    def negated(self) -> "Term":
        return Term(f"not {self.within(_NOT)}", lambda s: not self.value(s), self.names, _NOT)

    def chooses(self, then: "Term", otherwise: "Term") -> "Term":
        return Term(
            f"{then.within(_NOT)} if {self.within(_NOT)} else {otherwise}",
            lambda s: (then if self.value(s) else otherwise).value(s),
            self.names | then.names | otherwise.names,
            _CHOICE,
        )


def name(text: str) -> Term:
    return Term(text, operator.itemgetter(text), frozenset([text]))


def as_term(value: Any) -> Term:
    return value if isinstance(value, Term) else Term(literal(value), lambda _: value)


def formula(template: str, function: Callable[..., Any], *parts: Any) -> Term:
    """A call or a subscript: `template` is how `function` of the parts is written."""
    terms = list(map(as_term, parts))
    return Term(
        template.format(*terms),
        lambda scope: function(*[term.value(scope) for term in terms]),
        frozenset().union(*(term.names for term in terms)),
    )


def length(term: Term) -> Term:
    return formula("len({})", len, term)
