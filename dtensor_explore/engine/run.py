"""What a real run leaves behind: plain, immutable data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ..calls.program import Program
from ..placements.notation import Layout, Layouts
from ..truth.trial_data import SplitInputs

DISPATCHES = ("ok", "wrong", "raises", "diverges", "skipped")
# The groups of tensors that a run compares, in order.
OUTPUT, NUMBER, WRITTEN, GRADIENT, GATHERED = "output", "number", "written", "gradient", "gathered"
RULE_RAISES = "rule raises"  # the kind of a fault that is an exception in the user's own rule
SAME_DRAWS = "same draws"  # the kind of a fault in which shards repeat each other's random numbers
STALE_KEY = "cache key"  # the pattern of a fault that needs an earlier call
LABELS = {
    OUTPUT: "output",
    NUMBER: "returned number",
    WRITTEN: "in-place input",
    GRADIENT: "gradient of input",
    GATHERED: "full_tensor() of output",
}


@dataclass(frozen=True, slots=True)
class Fault:
    """What goes wrong in a real run, and where in the source."""

    kind: str  # a Comparison's kind, "raises", or "diverges" where some rank does not raise
    where: str  # a group; or "forward", "backward" or "gathered" for a run that stops there
    site: str = ""  # path:line; "" if no step could be blamed
    gap: float = math.inf  # the largest difference in values
    # The rest tells causes apart.
    op: str = ""  # the aten call that first goes wrong
    home: str = ""  # of the code behind the site, which may serve many ops
    pattern: str = ""  # the kinds of placement that the call works on and gives
    empty_shard: bool = False
    users: bool = False  # each of DTensor's calls is right, so the mistake is in the function

    @property
    def in_backward(self) -> bool:
        return self.where in (GRADIENT, "backward")


@dataclass(frozen=True, slots=True)
class StrideMismatch:
    """A DTensor reports an order of strides that its local tensor does not have."""

    where: str  # input, result, or step for an intermediate
    text: str


@dataclass(frozen=True, slots=True, eq=False)
class Run:
    """The outcome of one source's real run."""

    dispatch: str = "skipped"  # one of DISPATCHES
    reason: str = ""
    fault: Fault | None = None
    target: Layouts | None = None  # None, as is `result`, unless every rank got its outputs
    result: Layouts | None = None
    moved: bool = False  # whether DTensor redistributes anything, inputs or intermediates
    collectives: tuple[str, ...] = ()
    comm_bytes: int | None = None  # what the busiest rank hands to those collectives
    strides: str = "skipped"  # or "ok" or "mismatch"
    stride_mismatch: StrideMismatch | None = None
    differentiated: tuple[int, ...] = ()  # the inputs whose gradients were compared
    gradients: tuple[Layout | None, ...] = ()  # for each input, where its gradient ends up
    split_inputs: SplitInputs | None = None  # the data on which it failed
    earlier: Program | None = None  # the call that leaves a stale rule in DTensor's cache
    earlier_source: Layouts | None = None  # of that call, if it is not the row's own
    inferred: bool = False  # put together from other runs, which between them did all its work


def pattern_of(inputs: Iterable[Layout], outputs: Iterable[Layout]) -> str:
    """The kinds of placement that a call works on and gives, as in "S+sum>sum"."""

    def kinds(layouts: Iterable[Layout]) -> str:
        alike = {"min": "max", "avg": "sum"}
        found = {"S" if p.is_shard else alike.get(p.op, p.op or p.kind) for x in layouts for p in x}
        return "+".join(sorted(found - {"R"})) or "R"

    return f"{kinds(inputs)}>{kinds(outputs)}"
