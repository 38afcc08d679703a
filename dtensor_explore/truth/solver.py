"""Asking z3 whether two terms can differ. Its work is counted and not timed, so answers repeat."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from .terms import NotModelledError, Number, Term, Terms

_RESOURCE_LIMIT = 60_000
_MOST_NODES = 400  # of one question
_MOST_AXIOMS = 12  # calls of one function that are ordered against each other

Values = dict[Term, float]  # of the variables


def find_differences(terms: Terms, a: Term, b: Term) -> Iterator[Values]:
    """Values at which the terms differ, those with a wide gap first; none if they never do.

    It raises NotModelledError if z3 cannot tell. What it knows of a function may be too little, so
    such values count only once the real op has confirmed them.
    """
    text, variables = _question(terms, a, b)
    found = _solve(f"{text}(assert (distinct left right))", len(variables))
    if found is None:
        return
    wide = "(assert (> (abs (- left right)) (* 0.001 (+ 1.0 (abs right)))))"
    for answer in (_solve(text + wide, len(variables)), found):
        if answer:
            yield dict(zip(variables, answer, strict=True))
    raise NotModelledError("the solver finds neither a proof nor a counterexample")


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


def _number(value: Number) -> str:
    text = f"(/ {abs(value.numerator)}.0 {value.denominator}.0)"
    return f"(- {text})" if value < 0 else text


def _question(terms: Terms, a: Term, b: Term) -> tuple[str, list[Term]]:
    """The terms in SMT-LIB, as `left` and `right`, and their variables. Names go by position, so the
    elements of a pointwise op all ask the same question."""
    order = terms.reachable([a, b])
    if len(order) > _MOST_NODES:
        raise NotModelledError("the question is too large for the solver")
    names = {term: f"t{n}" for n, term in enumerate(order)}
    lines: list[str] = []
    variables: list[Term] = []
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
        lines.append(f"(define-fun {names[term]} () Real {body})")
    for (kind, key), own in calls.items():  # type: ignore[misc]
        slope = terms.functions[key].slope if kind == "call" else 0
        for x, y in itertools.permutations(own[:_MOST_AXIOMS] if slope else (), 2):
            inputs = " ".join(names[terms.parts(each)[0]] for each in (x, y))
            lines.append(
                f"(assert (=> (<= {inputs}) ({'<=' if slope > 0 else '>='} {names[x]} {names[y]})))"
            )
    lines.append(f"(define-fun left () Real {names[a]})(define-fun right () Real {names[b]})")
    return "".join(lines), variables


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
