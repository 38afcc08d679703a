"""`case.steps()`: the checked calls of one real run, as a table."""

from typing import Any

import pandas as pd

from ..calls.call import Call
from ..calls.sample import show_tensor
from ..engine.case_replay import replay_of
from ..engine.records import CaseData
from ..engine.steps import CheckedStep
from ..placements.notation import show
from ..ranks.rank_report import Step
from ..ranks.wires import most_bytes
from ..torchapi import schemas

_COLUMNS = [
    *("op", "source", "target", "result", "local_call", "collectives", "status", "first_wrong"),
    *("reason", "phase", "comm_bytes"),
]


class _Unquoted(str):
    """Text that prints without quotes inside a list."""

    __repr__ = str.__str__


def _show_call(call: Call) -> str:
    args, kwargs = call.filled_with(
        [_Unquoted(show_tensor(t.dtype, t.shape)) for t in call.tensors]
    )
    given = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{call.op}({', '.join(given)})"


def _local_call(step: Step) -> str:
    """The op itself among all that DTensor ran on local tensors, or else the last thing it ran."""
    calls = [c for c in step.local_calls if c.op.namespace not in ("_c10d_functional", "_dtensor")]
    for call in reversed(calls):
        if step.call and schemas.stem(call.op) == schemas.stem(step.call.op):
            return _show_call(call)
    return _show_call(calls[-1]) if calls and step.outputs is not None else ""


def _row(checked: CheckedStep, first_wrong: bool) -> dict[str, Any]:
    step = checked.ranks[0]
    return {
        "op": str(step.call.op) if step.call else "redistribute",
        "source": show(tuple(held.layout for held in step.inputs)),
        "target": show(tuple(step.target)),
        "result": show(tuple(held.layout for held in step.outputs or ())),
        "local_call": _local_call(step),
        "collectives": ", ".join(each.name for each in step.collectives),
        "status": checked.status,
        "first_wrong": first_wrong,
        "reason": checked.reason,
        "phase": "backward" if step.backward else "forward",
        "comm_bytes": most_bytes(own.collectives for own in checked.ranks),
    }


def steps_table(case: CaseData) -> tuple[pd.DataFrame, str]:
    """The steps with rank 0's local calls, and a warning if they do not tell the row's story."""
    with replay_of(case) as replay:
        run, checked = replay.steps()
        compiles = replay.sample.traits.compiles
    first = next((each for each in checked if each.is_bad), None)
    table = pd.DataFrame([_row(each, each is first) for each in checked], columns=_COLUMNS)
    then, warning = case.source_result.dispatch, ""
    if then != run.dispatch and "skipped" not in (then, run.dispatch):
        cause = f"The row is from torch {case.sample_info.torch_version}, and replays saved calls"
        if case.sample_info.own_rule:
            cause = "The rule that was in use is not part of the table"
        warning = f"This run is {run.dispatch!r} now, and was {then!r}. {cause}."
    elif compiles:
        warning = "The calls inside a compiled function are not among the steps."
    elif run.fault and first is None:
        warning = (
            f"No call on DTensors goes wrong, so the cause lies outside these steps: {run.reason}"
        )
    return table.astype({"first_wrong": bool}).rename_axis("step"), warning
