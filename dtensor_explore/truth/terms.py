"""Expressions over the real numbers, and asking z3 whether two of them can differ.

Each is known by a number, so that a tensor can hold them, and equal ones get one number. Sums and
small products are multiplied out and put in order, so the two sides of most true rules come out as
the same term, and need no solver. The solver's work is counted and not timed, so answers repeat.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

Term = int
Number = int | Fraction
Linear = tuple[Number, tuple[tuple[Term, Number], ...]]  # a constant, and terms with their factors

ZERO = 0  # so that an op which pads with zeros may run on a tensor of terms
_MOST_TERMS = 40_000
_MOST_PRODUCTS = 36  # a product of longer sums is not multiplied out


class NotModelledError(Exception):
    """The call does something that terms cannot stand for. Its rules then rest on the trials."""


class Function(NamedTuple):
    """A function of which the solver knows little or nothing, but which can be computed."""

    name: str
    compute: Callable[..., Any]
    slope: int = 0  # 1 if it never falls anywhere, -1 if it never rises


class Terms:
    """All the terms of one sample. A node is a kind and its parts, as in ("max", (3, 4))."""

    def __init__(self, tidy: bool = True) -> None:
        """Without `tidy`, terms keep the form in which they were built, for people to read."""
        self.nodes: list[tuple[Any, ...]] = []
        self.functions: dict[Hashable, Function] = {}
        self._numbers: dict[tuple[Any, ...], Term] = {}
        self._tidy = tidy
        self.constant(0)
        self.one = self.constant(1)

    def node(self, *node: Any) -> Term:
        term = self._numbers.get(node)
        if term is None:
            if len(self.nodes) > _MOST_TERMS:
                raise NotModelledError("the call is too large")
            term = self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return term

    def variable(self, name: Hashable, sort: str) -> Term:
        """`sort` is "real", "int" or "bool"."""
        return self.node("variable", name, sort)

    def constant(self, value: Any) -> Term:
        if isinstance(value, complex) or not math.isfinite(value):
            return self.node("special", str(value))
        return self.node("sum", _exact(value), ())

    def value_of(self, term: Term) -> Number | None:
        """None unless the term is a constant."""
        node = self.nodes[term]
        return node[1] if node[0] == "sum" and not node[2] else None

    def _linear(self, term: Term) -> Linear:
        node = self.nodes[term]
        if node[0] == "sum" and (self._tidy or not node[2]):
            return node[1], node[2]
        return 0, ((term, 1),)

    def weighted_sum(self, parts: Iterable[tuple[Term, Number]]) -> Term:
        total: Number = 0
        factors: dict[Term, Number] = {}
        for term, weight in parts:
            node = self.nodes[term]
            if node[0] != "sum" or (node[2] and not self._tidy):
                factors[term] = factors[term] + weight if term in factors else weight
                continue
            if node[1]:
                total += node[1] * weight
            for item, factor in node[2]:
                if weight != 1:  # arithmetic on fractions is slow, so ones are passed over
                    factor = weight if factor == 1 else factor * weight
                factors[item] = factors[item] + factor if item in factors else factor
        # An infinity does not cancel itself.
        kept = [item for item in factors.items() if item[1] or self.nodes[item[0]][0] == "special"]
        if not total and len(kept) == 1 and kept[0][1] == 1:
            return kept[0][0]
        return self.node("sum", total, tuple(sorted(kept) if self._tidy else kept))

    def add(self, *terms: Term) -> Term:
        return self.weighted_sum([(term, 1) for term in terms])

    def sub(self, a: Term, b: Term) -> Term:
        return self.weighted_sum([(a, 1), (b, -1)])

    def mean(self, *terms: Term) -> Term:
        if not terms:
            return self.constant(math.nan)
        return self.weighted_sum([(self.add(*terms), Fraction(1, len(terms)))])

    def mul(self, *terms: Term) -> Term:
        return functools.reduce(self._times, terms) if terms else self.one

    def _times(self, a: Term, b: Term) -> Term:
        if self.nodes[a][0] != "sum" and self.nodes[b][0] != "sum":
            return self._monomial(a, b)
        (c, left), (d, right) = self._linear(a), self._linear(b)
        if not left or not right:
            return self.weighted_sum([(b, c)] if not left else [(a, d)])
        if len(left) * len(right) > _MOST_PRODUCTS:
            return self._monomial(a, b)
        parts = [(self._monomial(x, y), p * q) for x, p in left for y, q in right]
        if c or d:
            parts += [(a, d), (b, c), (self.one, -c * d)]
        return self.weighted_sum(parts)

    def _monomial(self, a: Term, b: Term) -> Term:
        factors = self._flat("mul", (a, b))
        return self.node("mul", tuple(sorted(factors) if self._tidy else factors))

    def _flat(self, kind: str, terms: Sequence[Term]) -> list[Term]:
        flat: list[Term] = []
        for term in terms:
            node = self.nodes[term]
            flat += node[1] if node[0] == kind and self._tidy else [term]
        return flat

    def div(self, a: Term, b: Term) -> Term:
        value = self.value_of(b)
        return self.mul(
            a, self.constant(1 / Fraction(value)) if value else self.node("inverse", (b,))
        )

    def _extreme(self, kind: str, terms: Sequence[Term]) -> Term:
        idle = self.constant(-math.inf if kind == "max" else math.inf)
        distinct = [term for term in dict.fromkeys(self._flat(kind, terms)) if term != idle]
        if len(distinct) <= 1:
            return distinct[0] if distinct else idle
        return self.node(kind, tuple(sorted(distinct) if self._tidy else distinct))

    def max(self, *terms: Term) -> Term:
        return self._extreme("max", terms)

    def min(self, *terms: Term) -> Term:
        return self._extreme("min", terms)

    def less(self, a: Term, b: Term) -> Term:
        """1 or 0, as is every answer to a question."""
        return self.node("<", (a, b))

    def equal(self, a: Term, b: Term) -> Term:
        return self.node("=", (a, b))

    def logical_not(self, a: Term) -> Term:
        return self.equal(a, ZERO)

    def is_nonzero(self, a: Term) -> Term:
        node = self.nodes[a]
        is_answer = node[0] in ("<", "=") or node[-1] == "bool" or a in (ZERO, self.one)
        return a if is_answer else self.logical_not(self.logical_not(a))

    def where(self, condition: Term, a: Term, b: Term) -> Term:
        value = self.value_of(condition)
        if value is not None or a == b:
            return a if value else b
        return self.node("where", (condition, a, b))

    def floor(self, a: Term) -> Term:
        return self.node("floor", (a,))

    def parts(self, term: Term) -> Sequence[Term]:
        node = self.nodes[term]
        if node[0] == "sum":
            return [item for item, _ in node[2]]
        return () if node[0] in ("variable", "special") else node[1]

    def reachable(self, roots: Iterable[Term], known: Collection[Term] = ()) -> list[Term]:
        """These terms and all their parts but the `known` ones, each after its own parts."""
        found: set[Term] = set()
        new = {term for term in roots if term not in known}
        while new:
            found |= new
            new = {part for term in new for part in self.parts(term) if part not in known} - found
        return sorted(found)

    def evaluate(self, roots: Sequence[Term], values: dict[Term, Any]) -> list[Any]:
        """The terms' values in floats. `values` has those of the variables, and gains the others."""
        for term in self.reachable(roots, values):
            node = self.nodes[term]
            kind = node[0]
            if kind == "sum":
                total = float(node[1])
                for item, factor in node[2]:
                    total += values[item] * float(factor)
                values[term] = total
            elif kind == "special":
                values[term] = complex(node[1]) if "j" in node[1] else float(node[1])
            elif kind == "item":
                values[term] = values[node[1][0]][node[2]]
            else:
                compute = self.functions[node[2]].compute if kind == "call" else _COMPUTE[kind]
                values[term] = compute(*[values[part] for part in node[1]])
        return [values[root] for root in roots]

    def show(self, term: Term, names: dict[Term, str], inside: bool = False) -> str:
        """As people write it. Variables that `names` lacks get the next letters."""
        kind, *rest = self.nodes[term]
        if kind == "variable":
            return names.setdefault(term, chr(ord("a") + len(names) % 26))
        if kind == "special":
            return str(rest[0])
        is_call = kind not in ("sum", "mul", "inverse", "<", "=")
        parts = [self.show(part, names, not is_call) for part in self.parts(term)]
        if is_call:
            return f"{self.functions[rest[1]].name if kind == 'call' else kind}({', '.join(parts)})"
        if kind == "sum":
            parts = [_times_text(text, f) for text, (_, f) in zip(parts, rest[1], strict=True)]
            parts += [f"{float(rest[0]):g}"] if rest[0] or not parts else []
        if kind == "inverse":
            return f"1/{parts[0]}"
        sign = {"sum": " + ", "mul": "*", "<": " < ", "=": " == "}[kind]
        text = sign.join(parts).replace("+ -", "- ").replace("*1/", "/")
        return f"({text})" if inside and len(parts) > 1 and kind != "mul" else text


_COMPUTE: dict[str, Callable[..., Any]] = {
    "mul": lambda *factors: math.prod(factors),
    "inverse": lambda a: 1 / a if a else math.inf,
    "max": max,
    "min": min,
    "<": lambda a, b: float(a < b),
    "=": lambda a, b: float(a == b),
    "where": lambda condition, a, b: a if condition else b,
    "floor": lambda a: float(math.floor(a)) if math.isfinite(a) else a,
}


@functools.lru_cache(maxsize=4096)
def _exact(value: Any) -> Number:
    """A float that is the nearest to a simple fraction, as 1 / 3 is, stands for that fraction."""
    exact = Fraction(value)
    simple = exact.limit_denominator(10**4)
    exact = simple if isinstance(value, float) and float(simple) == value else exact
    return exact.numerator if exact.denominator == 1 else exact


def _times_text(text: str, factor: Number) -> str:
    if abs(factor) == 1:
        return text if factor == 1 else f"-{text}"
    return f"{text}/{1 / factor}" if factor.numerator == 1 else f"{float(factor):g}*{text}"


_RESOURCE_LIMIT = 60_000
_MOST_NODES = 400  # of one question
_MOST_AXIOMS = 12  # calls of one function that are ordered against each other

Values = dict[Term, float]  # of the variables


def find_differences(terms: Terms, a: Term, b: Term) -> Iterator[Values]:
    """Values at which the terms differ, those with a wide gap first; none if they never do.

    It raises NotModelledError if z3 cannot tell. What it knows of a function may be too little, so
    such values count only once the real op has confirmed them.
    """
    text, variables, comparisons = _question(terms, a, b)
    distinct = "(assert (distinct left right))"
    if _solve(text + distinct, len(variables)) is None:
        return
    wide = "(assert (> (abs (- left right)) (* 0.001 (+ 1.0 (abs right)))))"
    demands = [wide, distinct]
    if comparisons:
        demands.append(distinct + _across_an_edge(comparisons))
    for demand in demands:
        answer = _solve(text + demand, len(variables))
        if answer:
            yield dict(zip(variables, answer, strict=True))
    raise NotModelledError("the solver finds neither a proof nor a counterexample")


def _across_an_edge(comparisons: Sequence[Sequence[str]]) -> str:
    """Demands that one comparison only just holds and one only just fails. Where two branches meet,
    a function can jump by an amount that the solver cannot know, as `softplus` does."""
    holds, fails = [], []
    for low, high in comparisons:
        step = f"(* 0.000004 (+ 1.0 (abs {high})))"
        holds.append(f"(<= {step} (- {high} {low}) (* 2.0 {step}))")
        fails.append(f"(<= {step} (- {low} {high}) (* 2.0 {step}))")
    return f"(assert (or {' '.join(holds)}))(assert (or {' '.join(fails)}))"


@functools.lru_cache(maxsize=4096)
def _solve(text: str, count: int) -> tuple[float, ...] | None:
    """The variables' values; None if there can be none, and () if z3 gives up."""
    import z3

    context = z3.Context()  # a new one, so that no answer depends on earlier questions
    solver = z3.SimpleSolver(ctx=context)
    solver.set(rlimit=_RESOURCE_LIMIT, ctrl_c=False)
    solver.from_string(text)
    answer = solver.check()
    if answer != z3.sat:
        return None if answer == z3.unsat else ()
    model, values = solver.model(), [0.0] * count
    for declaration in model.decls():
        if re.fullmatch(r"x\d+", declaration.name()):
            value = model[declaration]
            value = value.approx(12) if z3.is_algebraic_value(value) else value
            values[int(declaration.name()[1:])] = float(Fraction(value.as_string()))
    return tuple(values)


@functools.lru_cache(maxsize=1024)
def _number(value: Number) -> str:
    text = f"(/ {abs(value.numerator)}.0 {value.denominator}.0)"
    return f"(- {text})" if value < 0 else text


def _question(terms: Terms, a: Term, b: Term) -> tuple[str, list[Term], list[list[str]]]:
    """The terms in SMT-LIB, as `left` and `right`; their variables; and the two sides of each `<`.
    Names go by position, so the elements of a pointwise op all ask the same question."""
    order = terms.reachable([a, b])
    if len(order) > _MOST_NODES:
        raise NotModelledError("the question is too large for the solver")
    names = {term: f"t{n}" for n, term in enumerate(order)}
    lines: list[str] = []
    variables: list[Term] = []
    comparisons: list[list[str]] = []
    calls: dict[object, list[Term]] = {}  # by function
    for term in order:
        kind, *rest = terms.nodes[term]
        parts = [names[part] for part in terms.parts(term)]
        if kind == "variable":
            body = f"x{len(variables)}"
            variables.append(term)
            lines.append(f"(declare-const {body} {'Real' if rest[1] == 'real' else 'Int'})")
            lines += [f"(assert (<= 0 {body} 1))"] if rest[1] == "bool" else []
            body = body if rest[1] == "real" else f"(to_real {body})"
        elif kind in ("call", "item"):
            key = (kind, rest[1])
            if key not in calls:
                lines.append(f"(declare-fun f{len(calls)} ({'Real ' * len(parts)}) Real)")
            calls.setdefault(key, []).append(term)
            body = f"(f{list(calls).index(key)} {' '.join(parts)})"
        else:
            body = _expression(kind, rest, parts)
            comparisons += [parts] if kind == "<" else []
        lines.append(f"(define-fun {names[term]} () Real {body})")
    for (kind, key), own in calls.items():  # type: ignore[misc]
        slope = terms.functions[key].slope if kind == "call" else 0
        for x, y in itertools.permutations(own[:_MOST_AXIOMS] if slope else (), 2):
            inputs = " ".join(names[terms.parts(each)[0]] for each in (x, y))
            lines.append(
                f"(assert (=> (<= {inputs}) ({'<=' if slope > 0 else '>='} {names[x]} {names[y]})))"
            )
    lines.append(f"(define-fun left () Real {names[a]})(define-fun right () Real {names[b]})")
    return "".join(lines), variables, comparisons


def _expression(kind: str, rest: Sequence[Any], parts: list[str]) -> str:
    match kind:
        case "sum":
            scaled = [
                f"(* {_number(f)} {part})" for part, (_, f) in zip(parts, rest[1], strict=True)
            ]
            return f"(+ 0.0 {_number(rest[0])} {' '.join(scaled)})"
        case "mul":
            return f"(* {' '.join(parts)})"
        case "inverse":
            return f"(/ 1.0 {parts[0]})"
        case "max" | "min":
            sign = ">" if kind == "max" else "<"
            return functools.reduce(
                lambda x, y: f"(let ((m {x})) (ite ({sign} m {y}) m {y}))", parts
            )
        case "<" | "=":
            return f"(ite ({kind} {' '.join(parts)}) 1.0 0.0)"
        case "where":
            return f"(ite (= {parts[0]} 0.0) {parts[2]} {parts[1]})"
        case "floor":
            return f"(to_real (to_int {parts[0]}))"
    raise NotModelledError("the call meets an infinity, a NaN or a complex constant")
