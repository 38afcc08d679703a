"""`coverage`: how each op is registered with DTensor."""

import functools

import pandas as pd

from ..errors import public_function
from ..progress import Progress
from ..samples import catalog
from ..torchapi import registry, schemas
from ..torchapi.sandbox import quietly, sandbox

REGISTRATIONS = ("prop_rule", "op_strategy", "single_dim", "handler", "decomposition")


def registrations() -> pd.DataFrame:
    """The columns of `coverage` that need no samples."""
    with sandbox():
        tables = registry.registered_ops()
        ops = sorted(set(schemas.aten_overloads()).union(*tables.values()), key=str)
    precedence = ("handler", "single_dim", "op_strategy", "decomposition", "prop_rule")
    paths = [next((path for path in precedence if op in tables[path]), "none") for op in ops]
    # As torch's validator counts them, an op that has a rule is not among the decompositions.
    tables["decomposition"] -= tables["prop_rule"] | tables["op_strategy"] | tables["single_dim"]
    return pd.DataFrame(
        {
            "op": [str(op) for op in ops],
            "path": paths,
            **{path: [op in tables[path] for op in ops] for path in REGISTRATIONS},
            "composite": [schemas.is_overload(op) and schemas.is_composite(op) for op in ops],
        }
    )


def _derived(op: schemas.Overload | None) -> tuple[str, str]:
    """Where the op's samples come from, or why it has none."""
    if op is None:
        return "", "it is no operator of the dispatcher"
    calls = catalog.derived_calls(op, "cpu", None)
    if calls:
        return calls[0].made_by or "OpInfo", ""
    if not schemas.has_cpu_kernel(op):
        return "", "it has no CPU kernel and no stand-in"
    return "", "OpInfo does not reach it, and it takes no call of a relative"


def _with_rule() -> list[schemas.Overload]:
    tables = registry.registered_ops()
    ops = set().union(*(tables[path] for path in tables.keys() - {"decomposition"}))
    return sorted((op for op in ops if schemas.is_overload(op)), key=str)


def _reached_by_opinfo(op: schemas.Overload) -> bool:
    named = (
        op.namespace == "aten"
        and schemas.is_composite(op)
        and catalog.infos_for_stem(schemas.stem(op))[0]
    )
    return op in catalog.reached_ops() or bool(named)


def derived_names() -> list[str]:
    """The overloads with a rule that OpInfo's own samples do not reach."""
    return [str(op) for op in _with_rule() if not _reached_by_opinfo(op)]


@public_function
def coverage() -> pd.DataFrame:
    """One row for each aten overload, and for any other op in DTensor's or torch's tables.

    `path` is the registration that DTensor uses, and a column for each kind says which exist.
    `composite` ops become others before DTensor sees them. `opinfo` says whether OpInfo's samples
    reach the op, `samples` where `explore` gets its samples, and `why_none` why it gets none.
    It takes about half a minute, to make the samples of every op that has a rule.
    """
    table = registrations()
    with sandbox():
        operators = map(schemas.find_operator, table["op"])
        opinfo = [schemas.is_overload(op) and _reached_by_opinfo(op) for op in operators]
        # An op's foreach and in-place forms come right after it, while its samples are at hand.
        wanted = sorted(
            derived_names(), key=lambda n: n.replace("_foreach_", "").replace("_.", ".")
        )
        origins = {op: ("OpInfo", "") for op, has in zip(table["op"], opinfo, strict=True) if has}
        with Progress("Deriving samples", len(wanted)) as progress:
            for name in wanted:
                origins[name] = quietly(functools.partial(_derived, schemas.find_operator(name)))
                progress.advance(1)
    unsought = ("", "it has no rule of its own, so samples are derived only when it is explored")
    samples, why_none = zip(*(origins.get(op, unsought) for op in table["op"]), strict=True)
    return table.assign(opinfo=opinfo, samples=samples, why_none=why_none)
