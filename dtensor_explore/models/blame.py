"""From the tensors that are wrong to the module at fault.

A wrong value that leaves a module is that module's fault; one that enters is its caller's.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .comparison import OK, WRONG, Compared
from .differences import REORDERED
from .training import (
    BUFFER,
    GRADIENT,
    INPUT,
    INPUT_GRADIENT,
    LOSS,
    OUTPUT,
    OUTPUT_GRADIENT,
    PARAMETER,
    ROOT,
    USED_GRADIENT,
    Call,
    Key,
)

PHASES = dict.fromkeys((INPUT, OUTPUT, LOSS, BUFFER), "forward")
PHASES |= dict.fromkeys((OUTPUT_GRADIENT, INPUT_GRADIENT, GRADIENT), "backward")
PHASES |= dict.fromkeys((USED_GRADIENT, PARAMETER), "step")
_FORWARD_OF = {OUTPUT_GRADIENT: OUTPUT, INPUT_GRADIENT: INPUT}


class Blame(NamedTuple):
    module: str
    phase: str
    first: Compared  # where the values first part
    result: Compared  # the first result of the model that this spoils


def _owner(key: Key) -> str:
    of_state = key.what in (GRADIENT, USED_GRADIENT, PARAMETER, BUFFER)
    return key.name.rpartition(".")[0] if of_state else key.name


def _may_go_unseen(found: Compared) -> bool:
    """Whether a wrong value in the forward pass can leave its results looking right: a reduction
    makes replicas of different masks again, and half precision's tolerance is wide."""
    coarse = found.tolerance is not None and found.tolerance.relative > 1e-4
    return found.random or (coarse and found.reading is not None and found.difference != REORDERED)


def blame(found: Sequence[Compared], callers: Mapping[Call, Call]) -> Blame | None:
    """`found` is in the order of events."""
    spoilt = [each for each in found if each.is_result and each.status == WRONG]
    if not spoilt:
        return None
    result = min(
        spoilt, key=lambda c: (c.step, ("forward", "backward", "step").index(PHASES[c.key.what]))
    )
    phase, by_key = PHASES[result.key.what], {c.key: c for c in found if c.step == result.step}
    outputs: dict[Call, set[str]] = {}
    for key, each in by_key.items():
        if key.what == OUTPUT:
            outputs.setdefault((key.name, key.call), set()).add(each.status)

    def is_harmless(key: Key) -> bool:
        """Whether it is only laid out in a way that we cannot read."""
        if key.what in _FORWARD_OF:
            forward = by_key.get(key._replace(what=_FORWARD_OF[key.what]))
            return forward is None or forward.status != OK
        call = (key.name, key.call) if key.what == INPUT else callers.get((key.name, key.call))
        while call and outputs.get(call) != {OK}:
            call = callers.get(call)
        return call is not None

    def is_cause(each: Compared) -> bool:
        if PHASES[each.key.what] == phase:
            return each.is_result or not is_harmless(each.key)
        return phase == "backward" and each.key.what in (INPUT, OUTPUT) and _may_go_unseen(each)

    first = next(each for each in by_key.values() if each.status == WRONG and is_cause(each))
    phase = PHASES[first.key.what]
    if first.key.what not in (INPUT, OUTPUT_GRADIENT):
        return Blame(_owner(first.key), phase, first, result)
    call = callers.get((first.key.name, first.key.call), ROOT)
    entering = {
        (k.name, k.call)
        for k, c in by_key.items()
        if k.what == OUTPUT_GRADIENT and c.status == WRONG
    }
    while phase == "backward" and call != ROOT and call in entering:  # one tensor leaves them both
        call = callers.get(call, ROOT)
    return Blame(call[0], phase, first, result)
