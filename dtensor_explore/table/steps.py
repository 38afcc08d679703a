"""The aten calls of one real run, each checked on its own."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch

from ..errors import describe
from ..internals import schemas
from ..internals.dispatch import Held, Report, Step
from ..internals.trace import AtenCall
from ..internals.trees import replace, tensors_in
from ..placements.notation import Mesh, show
from ..placements.pieces import assemble, local_shapes, to_array, to_tensor
from ..samples.sample import show_tensor
from ..truth.compare import Expected
from .evidence import Evidence
from .real_run import Outcome, compare_held

_COLUMNS = [
    "op",
    "source",
    "target",
    "result",
    "local_call",
    "collectives",
    "status",
    "first_wrong",
    "reason",
]


class _Bare(str):
    __repr__ = str.__str__


def _show_call(call: AtenCall) -> str:
    args, kwargs = replace(
        (call.args, call.kwargs), torch.Tensor, lambda t: _Bare(show_tensor(t.dtype, t.shape))
    )
    return f"{call.op}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"


def _local_call(step: Step) -> str:
    """The op itself among all that DTensor ran on local tensors, or else the last thing."""
    calls = [call for call in step.local_calls if str(call.op).split(".")[0] != "_c10d_functional"]
    same = [call for call in calls if schemas.stem(call.op) == schemas.stem(step.call.op)]
    chosen = same or (calls if step.outputs is not None else [])
    return _show_call(chosen[-1]) if chosen else ""


def _whole(ranks: Sequence[Held], mesh: Mesh) -> torch.Tensor:
    first = ranks[0]
    if local_shapes(first.shape, first.layout, mesh) != tuple(h.local.shape for h in ranks):
        raise ValueError("an input's local shapes contradict its placement")
    return to_tensor(assemble([to_array(h.local) for h in ranks], first.layout, mesh), first.local)


def _check(ranks: Sequence[Step], mesh: Mesh, eps: float) -> tuple[str, str]:
    """Whether the step's outputs are what the plain op makes of the step's inputs."""
    call = ranks[0].call
    if "empty" in schemas.stem(call.op):
        return "ok", ""
    try:
        wholes = iter([_whole(held, mesh) for held in zip(*(s.inputs for s in ranks), strict=True)])
        args, kwargs = replace((call.args, call.kwargs), torch.Tensor, lambda _: next(wholes))
        expected = tensors_in(call.op(*args, **kwargs))
    except Exception as error:
        return "unchecked", describe(error)
    outputs = zip(*(step.outputs or () for step in ranks), strict=False)
    for k, (held, want) in enumerate(zip(outputs, expected, strict=False)):
        if failure := compare_held(held, Expected(want), mesh, math.sqrt(eps)):
            return "wrong", f"output {k}: {failure.text}"
    return "ok", ""


def _row(n: int, reports: Sequence[Report], outcome: Outcome, evidence: Evidence) -> dict[str, Any]:
    ranks = [report.steps[n] for report in reports if n < len(report.steps)]
    step = ranks[0]
    if len(ranks) == len(reports) and all(each.outputs is not None for each in ranks):
        failed = outcome.dispatch not in ("ok", "skipped")
        status, reason = (
            _check(ranks, evidence.mesh, evidence.sample.traits.eps) if failed else ("ok", "")
        )
    else:
        status = "raises" if outcome.dispatch == "raises" else "diverges"
        reason = next((report.error for report in reports if report.error), "a rank waits forever")
    return {
        "op": str(step.call.op),
        "source": show(tuple(held.layout for held in step.inputs)),
        "target": show(tuple(step.target)),
        "result": show(tuple(held.layout for held in step.outputs or ())),
        "local_call": _local_call(step),
        "collectives": ", ".join(step.collectives),
        "status": status,
        "first_wrong": False,
        "reason": reason,
    }


def _blame(rows: list[dict[str, Any]], taken: Sequence[Step], outcome: Outcome) -> None:
    """Mark the first step that goes wrong."""
    bad = [row for row in rows if row["status"] in ("wrong", "raises", "diverges")]
    if not bad and rows and outcome.dispatch == "wrong":
        # Every value is right where it is made, so a write went to a redistributed copy.
        copies = [
            row
            for row, step in zip(rows, taken, strict=True)
            if row["source"] != row["target"]
            and (schemas.is_view(step.call.op) or outcome.fault.startswith("in-place"))
        ]
        lost = "it works on a redistributed copy, so a write never reaches the original"
        bad = copies[:1] or rows[-1:]
        bad[0].update(status="wrong", reason=lost if copies else outcome.reason)
    if bad:
        bad[0]["first_wrong"] = True


def steps(evidence: Evidence) -> tuple[pd.DataFrame, str]:
    """The steps with rank 0's local calls, and a warning if the run is not the row's any more."""
    witness = evidence.finding.witness
    draw = evidence.draw_of(witness) if witness else evidence.draw
    reports = evidence.real_run(draw, detailed=True)[1]
    taken = max((report.steps for report in reports), key=len)
    outcome = evidence.outcome(draw)
    rows = [_row(n, reports, outcome, evidence) for n in range(len(taken))]
    _blame(rows, taken, outcome)
    then, warning = evidence.finding, ""
    if then.dispatch not in ("skipped", outcome.dispatch) and outcome.dispatch != "skipped":
        cause = (
            "The rule that was in use is not part of the table"
            if evidence.study.own_rule
            else f"The row is from torch {evidence.study.torch_version}, and replays saved calls"
        )
        warning = f"This run is {outcome.dispatch!r} now, and was {then.dispatch!r}. {cause}."
    return pd.DataFrame(rows, columns=_COLUMNS).rename_axis("step"), warning
