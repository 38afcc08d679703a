"""From the tensors that are wrong to the module at fault.

A wrong value that leaves a module is that module's fault; one that enters is its caller's.
"""

from collections.abc import Mapping, Sequence

from .records import OK, WRONG, Blame, Compared
from .training import (
    INPUT,
    INPUT_GRADIENT,
    LOSS,
    OUTPUT,
    OUTPUT_GRADIENT,
    PHASES,
    ROOT,
    Key,
    ModuleCall,
)

_PHASES_IN_ORDER = ("forward", "backward", "step")
_FORWARD_OF = {OUTPUT_GRADIENT: OUTPUT, INPUT_GRADIENT: INPUT}


def find_blame(
    compared: Sequence[Compared],
    callers: Mapping[ModuleCall, ModuleCall],
    by_replicas: bool = False,
) -> Blame | None:
    """`compared` is in the order of events. `by_replicas` says that only replicas were compared,
    which a later reduction makes alike again, so that a right output excuses nothing."""
    spoilt = [each for each in compared if each.is_result and each.status == WRONG]
    if not spoilt:
        return None
    result = min(spoilt, key=lambda c: (c.step, _PHASES_IN_ORDER.index(PHASES[c.key.kind])))
    by_key = {each.key: each for each in compared if each.step == result.step}
    outputs: dict[ModuleCall, set[str]] = {}
    for key, each in by_key.items():
        if key.kind == OUTPUT:
            outputs.setdefault((key.name, key.call), set()).add(each.status)
    losses = {each.status for key, each in by_key.items() if key.kind == LOSS}

    def is_harmless(key: Key) -> bool:
        """Whether a tensor that looks wrong is only laid out in a way that we cannot read."""
        if key.kind in _FORWARD_OF:
            forward = by_key.get(key._replace(kind=_FORWARD_OF[key.kind]))
            return forward is None or forward.status != OK
        call: ModuleCall | None = (key.name, key.call)
        while call is not None and outputs.get(call) != {OK}:
            call = callers.get(call)
        loss_is_right = losses == {OK} and PHASES[result.key.kind] != "forward"
        return (call is not None or loss_is_right) and not by_replicas

    def is_cause(each: Compared) -> bool:
        if each.status != WRONG:
            return False
        if each.is_result:
            return PHASES[each.key.kind] == PHASES[result.key.kind]
        comes_in_time = PHASES[result.key.kind] in ("backward", PHASES[each.key.kind])
        return comes_in_time and not is_harmless(each.key)

    first = next(each for each in by_key.values() if is_cause(each))
    phase = PHASES[first.key.kind]
    if first.key.kind not in (INPUT, OUTPUT_GRADIENT):
        return Blame(first.key.module, phase, first, result)
    call = callers.get((first.key.name, first.key.call), ROOT)
    entering = {
        (key.name, key.call)
        for key, each in by_key.items()
        if key.kind == OUTPUT_GRADIENT and each.status == WRONG
    }
    while phase == "backward" and call != ROOT and call in entering:  # one tensor leaves them both
        call = callers.get(call, ROOT)
    return Blame(call[0], phase, first, result)
