"""A record in tables."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from ..table import frame
from .plan import Plan
from .records import OK, UNCHECKED, WRONG, Compared, Record
from .training import GRADIENT, OUTPUT, OUTPUT_GRADIENT, PARAMETER, USED_GRADIENT, Position


def _worst(found: Iterable[Compared | None]) -> Compared | None:
    def badness(each: Compared) -> tuple[int, float]:
        return (OK, UNCHECKED, WRONG).index(each.status), 0 if math.isnan(
            each.error
        ) else each.error

    return max(filter(None, found), key=badness, default=None)


def _worst_by_kind_and_name(record: Record) -> dict[tuple[str, str], Compared | None]:
    worst: dict[tuple[str, str], Compared | None] = {}
    for each in record.compared:
        key = (each.key.kind, each.key.name)
        worst[key] = _worst([worst.get(key), each])
    return worst


def _cells(found: Compared | None, prefix: str = "") -> dict[str, Any]:
    empty = {"placement": "", "error": math.nan, "allowed": math.nan, "status": UNCHECKED}
    return {prefix + name: getattr(found, name) if found else none for name, none in empty.items()}


def _reason(*found: Compared | None) -> str:
    return next((each.difference.text for each in found if each and each.difference.text), "")


def collectives_table(record: Record) -> pd.DataFrame:
    """Those of rank 0, with the bytes of the rank that hands over the most."""
    names = [[each.call.name for each in own] for own in record.collectives]
    alike = [own for own, made in zip(record.collectives, names, strict=True) if made == names[0]]
    rows = []
    for on_ranks in zip(*alike, strict=True):
        _, call, line, position = on_ranks[0]
        step, module, phase = position if isinstance(position, Position) else (0, "", "")
        most = max(each.call.sent_bytes for each in on_ranks)
        rows.append((step, phase, module, call.name, ", ".join(map(str, call.members)), most, line))
    columns = ["step", "phase", "module", "collective", "ranks", "comm_bytes", "line"]
    return pd.DataFrame(rows, columns=columns)


def modules_table(plan: Plan, record: Record) -> pd.DataFrame:
    worst, sent = _worst_by_kind_and_name(record), collectives_table(record)
    sizes = sent[sent["phase"] != "parallelize"].groupby("module")["comm_bytes"].sum()
    rows = []
    for name, kind in plan.module_types.items():
        output, gradient = worst.get((OUTPUT, name)), worst.get((OUTPUT_GRADIENT, name))
        row = {"module": name, "type": kind, **_cells(output), **_cells(gradient, "grad_")}
        row["comm_bytes"] = int(sizes.get(name, 0))
        row["first_wrong"] = (
            record.blame.phase if record.blame and record.blame.module == name else ""
        )
        row["reason"] = (
            _reason(output, gradient) if output else record.reason or "it was not called"
        )
        rows.append(row)
    return pd.DataFrame(rows)


def parameters_table(record: Record) -> pd.DataFrame:
    worst, rows = _worst_by_kind_and_name(record), []
    for name, match in record.parameters.items():
        gradient, used, stepped = (
            worst.get((k, name)) for k in (GRADIENT, USED_GRADIENT, PARAMETER)
        )
        overall = _worst([gradient, used, stepped])
        row = {"parameter": name, "shape": list(match.shape), "placement": match.placement}
        row |= {"local_bytes": match.local_bytes, **_cells(gradient, "grad_")}
        row["step_error"] = stepped.error if stepped else math.nan
        row["status"] = overall.status if overall else UNCHECKED
        row["reason"] = _reason(gradient, used, stepped) if overall else "it gets no gradient"
        rows.append(row)
    columns = ["parameter", "shape", "placement", "local_bytes", "grad_placement", "grad_error"]
    return pd.DataFrame(rows, columns=[*columns, "grad_allowed", "step_error", "status", "reason"])


def calls_table(record: Record) -> pd.DataFrame:
    if not record.calls:
        return frame.build([]).assign(
            line="", phase="", count=0, compared=0, total_comm_bytes=0, resized=False
        )
    table = pd.concat([call.row for call in record.calls], ignore_index=True)
    # Which rank checked a call is a matter of chance, so the rows get an order of their own.
    order = ["phase", "line", "op", "shapes", "args", "source"]
    table = table.sort_values(order, ascending=[False] + [True] * 5, ignore_index=True)
    return table.assign(sample_id=table.groupby("op").cumcount())
