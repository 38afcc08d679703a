"""The guard that an author gives to `draft(when=...)`."""

import ast
import builtins
from collections.abc import Mapping, Sequence

from ..errors import ExploreError, describe
from ..samples.changes import is_quantity, numbers_beside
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
        numbers = [sign * n for n in constants if isinstance(n, (int, float)) for sign in (1, -1)]
        self._edges = [*constants, *numbers, *(near for n in numbers for near in numbers_beside(n))]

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
            for guard in guards:
                added = [
                    p for p in guard if names_in(p.code) & authors and "d" not in names_in(p.code)
                ]
                why = self._refutation(clause, tuple(p for p in guard if p not in added), examples)
                if why:
                    raise ExploreError(
                        f"when={self._text!r} is refuted by {why}. No call refuted it together "
                        f"with `{' and '.join(p.code for p in added)}`."
                    )

    def why_left_out(
        self, clauses: Mapping[DraftClause, Sequence[Guard]], examples: Examples
    ) -> str:
        """A call that refutes the guard for a clause that got none. It raises if none got any."""
        for clause in (clause for clause, guards in clauses.items() if not guards):
            why = self._refutation(clause, (), examples)
            if why and not any(clauses.values()):
                raise ExploreError(f"when={self._text!r} is refuted by {why}.")
            if why:
                return f"your guard is refuted by {why}"
        return ""

    def _refutation(self, clause: DraftClause, guard: Guard, examples: Examples) -> str:
        outcomes = examples.outcomes(clause)
        for n, point in examples.at(examples.passing(clause, [guard])[0] & outcomes.bad):
            if n in outcomes.rules:
                return f"the call {self._op}{point.probe}, which meets it: {outcomes.rules[n]} is false there"
        return ""
