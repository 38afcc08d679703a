"""The guard that an author gives to `draft(when=...)`."""

import ast
import builtins
from collections.abc import Mapping, Sequence

from ..errors import ExploreError, describe
from ..samples.guesses import beside, is_quantity
from ..torchapi import schemas
from ..torchapi.imports import names_in
from .clauses import DraftClause
from .guards import Examples
from .learner import Guard
from .probe import Probe
from .vocabulary import arguments_scope, variable


class When:
    """A Python expression in the arguments of one op. Only calls that meet it get rules."""

    def __init__(self, text: object, op: schemas.Overload, sees_mesh: bool) -> None:
        if not isinstance(text, str):
            raise ExploreError(
                f'when is a Python expression in a string, such as "min != max", not {text!r}.'
            )
        try:
            tree = ast.parse(f"({text.strip()}\n)", mode="eval")
        except (SyntaxError, ValueError) as error:
            raise ExploreError(
                f"when={text!r} is no Python expression: {describe(error)}"
            ) from error
        self._op, self._text = op, text
        arguments = [p.name for p in schemas.parameters(op)]
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        known = {*arguments, "torch", "math", *vars(builtins), *(["world_size"] * sees_mesh)}
        known |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
        self.names = {variable(node.id) for node in names if node.id in arguments}
        for node in names:
            if node.id not in known:
                raise ExploreError(
                    f"when={text!r} uses `{node.id}`, which {op} does not have. "
                    f"Its arguments are {', '.join(arguments)}."
                )
            node.id = variable(node.id) if node.id in arguments else node.id
        self.code = ast.unparse(tree)
        self._compiled = compile(self.code, "<when>", "eval")
        constants = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        numbers = [sign * n for n in constants if type(n) in (int, float) for sign in (1, -1)]
        self._edges = [*constants, *numbers, *(near for n in numbers for near in beside(n))]

    def admits(self, probe: Probe) -> bool:
        try:
            return bool(eval(self._compiled, arguments_scope(probe)))
        except Exception as error:
            raise ExploreError(
                f"when={self._text!r} raises on the call {self._op}{probe}: {describe(error)}. "
                "Of a tensor, it may read `shape`, `ndim` and `dtype`."
            ) from error

    def boundary_arguments(self, probe: Probe) -> list[dict[str, object]]:
        """Changes that put each argument that it names at each of its constants, and beside it."""
        named = [p.name for p in probe.call.plain_parameters if variable(p.name) in self.names]
        return [{name: value} for name in named for value in dict.fromkeys(self._edges)]

    def require_enough(
        self, clauses: Mapping[DraftClause, Sequence[Guard]], examples: Examples
    ) -> None:
        """Raise if a rule needs more of the numbers, or of any argument that the author named.

        Which dim is sharded, even shards, dtypes, and other flags and modes are left to the draft.
        """
        plain = {variable(p.name): p for p in examples.vocabulary.plain}
        authors = {name for name, p in plain.items() if name in self.names or is_quantity(p)}
        for clause, guards in clauses.items():
            outcomes = examples.outcomes(clause)
            for guard in guards:
                added = [
                    p for p in guard if names_in(p.code) & authors and "d" not in names_in(p.code)
                ]
                others = tuple(p for p in guard if p not in added)
                refuting = examples.passing(clause, [others])[0] & outcomes.bad
                for n, point in examples.at(refuting):
                    if n in outcomes.rules:
                        raise ExploreError(
                            f"when={self._text!r} is refuted by the call {self._op}{point.probe}: it "
                            f"meets the guard, but {outcomes.rules[n]} is false there. No call "
                            f"refuted it with `and {' and '.join(p.code for p in added)}`."
                        )
