"""`coverage`: how each op is registered with DTensor."""

import pandas as pd

from ..internals import registry, schemas
from ..internals.sandbox import sandbox
from ..samples import catalog, names

REGISTRATIONS = ("prop_rule", "op_strategy", "single_dim", "handler", "decomposition")


def registrations() -> pd.DataFrame:
    with sandbox():
        tables = registry.registered_ops()
        ops = sorted(set(schemas.aten_overloads()).union(*tables.values()), key=str)
    direct = tables["prop_rule"] | tables["op_strategy"] | tables["single_dim"]
    tables["decomposition"] -= direct
    precedence = ("handler", "single_dim", "op_strategy", "prop_rule", "decomposition")
    return pd.DataFrame(
        {
            "op": [str(op) for op in ops],
            "path": [next((p for p in precedence if op in tables[p]), "none") for op in ops],
            **{path: [op in tables[path] for op in ops] for path in REGISTRATIONS},
            "composite": [schemas.is_overload(op) and schemas.is_composite(op) for op in ops],
        }
    )


def coverage() -> pd.DataFrame:
    """One row for each aten overload, and for any other op in DTensor's or torch's tables.

    `path` is the registration that DTensor uses, and a column for each kind says which exist.
    `composite` ops become others before DTensor sees them. `opinfo` says whether `explore` finds
    samples for the op. The first call takes some seconds, to trace OpInfo's samples.
    """
    table = registrations()
    with sandbox():
        reached = set(map(str, catalog.reached_ops()))
        named = table["op"].map(lambda op: bool(names.infos_for_stem(schemas.stem(op))))
    by_name = table["composite"] & named & table["op"].str.startswith("aten.")
    return table.assign(opinfo=table["op"].isin(reached) | by_name)
