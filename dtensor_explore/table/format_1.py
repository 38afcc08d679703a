"""Reading the findings of format 1, which held a claim and a run in one, and faults as words."""

from typing import Any

from ..ops.records import Claim, Finding
from ..ops.run import GRADIENT, OUTPUT, WRITTEN, Fault, Run, StrideMismatch

_GROUPS = {"output": OUTPUT, "in-place input": WRITTEN, "gradient of input": GRADIENT}


def _fault(words: str, dispatch: str, reason: str) -> Fault | None:
    group, _, kind = words.rpartition(" ")
    if group:
        return Fault(kind, _GROUPS[group])
    kind = "raises" if "every rank raises" in reason else dispatch
    return Fault(kind, "backward" if words == "backward" else "forward") if words else None


def _stride_mismatch(note: str) -> StrideMismatch | None:
    where = (
        "step"
        if note.startswith("output of")
        else "input"
        if note.startswith("input")
        else "result"
    )
    return StrideMismatch(where, note) if note else None


def finding_of_format_1(**old: Any) -> Finding:
    target, result, moved, reason = old["target"], old["result"], old["moved"], old["reason"]
    refused = (
        result is None
        and old["path"] not in ("handler", "composite")
        and old["dispatch"] != "diverges"
    )
    outputs = () if result is None or moved else (result,)
    run = Run(
        old["dispatch"],
        reason,
        _fault(old["fault"], old["dispatch"], reason),
        collectives=tuple(name.partition("(")[0] for name in old["collectives"]),
        strides=old["strides"],
        stride_mismatch=_stride_mismatch(old["stride_note"]),
        differentiated=old["gradients"],
        witness=old["witness"],
        earlier=old["earlier"],
    )
    claim = Claim(old["path"], target, result, outputs, moved, reason if refused else "")
    return Finding(old["source"], claim, run)
