"""What a check or a run leaves behind, as plain data, and which module it blames."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..placements.notation import Placement
from ..ranks.matching import Announced
from .judging import CheckedCall
from .plan import PlanChanges
from .training import (
    INPUT,
    INPUT_GRADIENT,
    LOSS,
    OUTPUT,
    OUTPUT_GRADIENT,
    PHASES,
    RESULT,
    ROOT,
    WRITTEN_INPUT,
    Key,
    ModuleCall,
    Position,
)

OK, WRONG, UNCHECKED = "ok", "wrong", "unchecked"


class Difference(NamedTuple):
    """How a tensor is wrong, or why it is unchecked, in words."""

    text: str = ""
    fix: str = ""
    kind: str = ""  # shape, replicas, shares, multiple, order, values, missing, undecided and so on


@dataclass(frozen=True)
class Compared:
    """One tensor of the ranks, compared with the whole module's."""

    step: int
    key: Key
    is_result: bool  # it leaves the model; other tensors only tell where a wrong one began
    status: str  # OK, WRONG or UNCHECKED
    difference: Difference = Difference()  # noqa: RUF009  (it is immutable)
    shape: tuple[int, ...] = ()
    placement: str = ""
    error: float = math.nan  # the largest difference, over the largest value
    allowed: float = math.nan  # in the same measure
    largest: float = 0.0  # the largest value of the whole module's tensor
    # How the pieces were read: along each mesh dim that no DTensor speaks for, and by what factor.
    free_placements: Mapping[int | None, Placement] = field(default_factory=dict)
    scale: float = 1.0
    ranks: Sequence[int] = ()  # whose pieces were read

    @property
    def name(self) -> str:
        """What `assert_ok(allow=...)` calls it: "0.weight", "output.logits", "loss", "input.0"."""
        key = self.key
        if key.kind in (WRITTEN_INPUT, INPUT_GRADIENT):
            return f"input.{key.path}"
        if key.kind in (OUTPUT, LOSS, RESULT):
            return f"{key.kind}.{key.path}".rstrip(".")
        return key.name


class Blame(NamedTuple):
    """Where a wrong model goes wrong first."""

    module: str
    phase: str
    first: Compared  # where the values first part
    result: Compared  # the first result of the model that this spoils


@dataclass(frozen=True)
class Record:
    """What `check` or `run` saw."""

    outcome: str  # ok, wrong, inconclusive, raises or diverges
    collectives: Sequence[Sequence[Announced]]  # by rank, in order
    output: Sequence[str]  # what each rank printed
    reason: str = ""  # why the ranks did not finish, or nothing could be compared
    stops: Sequence[Position | None] = ()  # how far each rank got, if they did not finish
    compared: Sequence[Compared] = ()  # in the order of events
    calls: Sequence[CheckedCall] = ()  # DTensor's own, where they were checked
    notes: Sequence[str] = ()  # sentences on what else was seen or done
    uses_gpu_attention: bool = False  # the GPU's attention ops stood in for the CPU's

    # Only of `check`.
    blame: Blame | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)  # a ParameterMatch for each name
    # For each weight on the meta device, the ranks that it was taken from, and how they cut it.
    taken_from: Mapping[str, Any] = field(default_factory=dict)
    ties: Sequence[tuple[str, str]] = ()  # the whole module's pairs of names for one parameter
    untied: Sequence[tuple[str, str]] = ()  # those of them that are two on the ranks
    changes: PlanChanges = field(default_factory=dict)  # to the plan, in the run that is told
    keeps_randomness: bool = False  # it is wrong only in the run that kept its random draws

    # Only of `run`.
    results: Sequence[Any] = ()  # what each rank returned

    @property
    def uncompared(self) -> list[Compared]:
        return [
            compared
            for compared in self.compared
            if compared.is_result and compared.status == UNCHECKED
        ]


def outcome_of(compared: Sequence[Compared]) -> str:
    """`ok` only if there are results, and every one was compared and agrees."""
    statuses = {item.status for item in compared if item.is_result}
    if WRONG in statuses:
        return "wrong"
    return "ok" if statuses == {OK} else "inconclusive"


_PHASES_IN_ORDER = ("forward", "backward", "step")
_FORWARD_OF = {OUTPUT_GRADIENT: OUTPUT, INPUT_GRADIENT: INPUT}


def find_blame(
    compared: Sequence[Compared],
    callers: Mapping[ModuleCall, ModuleCall],
    by_replicas: bool = False,
) -> Blame | None:
    """`compared` is in the order of events. `by_replicas` says that only replicas were compared,
    which a later reduction makes alike again, so that a right output excuses nothing."""
    spoilt = [item for item in compared if item.is_result and item.status == WRONG]
    if not spoilt:
        return None
    result = min(
        spoilt,
        key=lambda compared: (compared.step, _PHASES_IN_ORDER.index(PHASES[compared.key.kind])),
    )
    by_key = {item.key: item for item in compared if item.step == result.step}
    outputs: dict[ModuleCall, set[str]] = {}
    for key, each in by_key.items():
        if key.kind == OUTPUT:
            outputs.setdefault((key.name, key.call), set()).add(each.status)
    losses = {compared.status for key, compared in by_key.items() if key.kind == LOSS}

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

    first = next(compared for compared in by_key.values() if is_cause(compared))
    phase = PHASES[first.key.kind]
    if first.key.kind not in (INPUT, OUTPUT_GRADIENT):
        return Blame(first.key.module, phase, first, result)
    call = callers.get((first.key.name, first.key.call), ROOT)
    entering = {
        (key.name, key.call)
        for key, compared in by_key.items()
        if key.kind == OUTPUT_GRADIENT and compared.status == WRONG
    }
    while phase == "backward" and call != ROOT and call in entering:  # one tensor leaves them both
        call = callers.get(call, ROOT)
    return Blame(call[0], phase, first, result)
