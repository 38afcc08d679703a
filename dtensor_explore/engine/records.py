"""What the rows of a table are made of: a sample, DTensor's claim and run for a source, and a
verdict. All of it is immutable, and shared where it can be.
"""

import functools
import hashlib
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..calls.call import Program
from ..calls.sample import Sample
from ..placements.notation import Layout, Layouts, Mesh, show
from ..placements.pieces import to_array
from ..torchapi.registry import Override
from ..truth.trial_data import SplitInputs
from .options import Options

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
    rule_function: str = ""  # of the code behind the site, which may serve many ops
    pattern: str = ""  # the kinds of placement that the call works on and gives
    empty_shard: bool = False
    is_users_mistake: bool = (
        False  # each of DTensor's calls is right, so the mistake is in the function
    )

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
        found = {
            "S" if p.is_shard else alike.get(p.op, p.op or p.kind)
            for layout in layouts
            for p in layout
        }
        return "+".join(sorted(found - {"R"})) or "R"

    return f"{kinds(inputs)}>{kinds(outputs)}"


VERDICTS = ("incorrect", "missing", "correct", "implied", "invalid", "untested")
SYMBOLS = dict(zip(VERDICTS, "✗+✓○·?", strict=True))  # so that colour never stands alone
VARIED = "vary"  # `made_by` of a generated call
NO_RUN = Run()


@dataclass(frozen=True, eq=False)
class SampleInfo:
    """One explored sample, and the circumstances that all its rows share."""

    sample: Sample
    origin: str  # what the user asked for, such as an OpInfo name
    sample_id: int
    options: Options
    samples: tuple[int, int] = (1, 1)  # how many of the origin's were explored, and how many exist
    sources: tuple[int, int] = (0, 0)  # the same for this sample's sources
    torch_version: str = str(torch.__version__)
    own_rule: bool = False  # whether a rule of the user's took part
    overrides: tuple[Override, ...] = ()  # the rules that were on trial; they are not saved
    rules_are_listed: bool = False  # whether those were a list, in which each rule stands alone
    loss_parallel: bool = False  # whether it was explored inside that context
    made_by: str = ""  # where the sample comes from, if not from the user or straight from OpInfo

    @property
    def mesh(self) -> Mesh:
        return self.options.mesh

    @functools.cached_property
    def key(self) -> tuple[Hashable, ...]:
        """Equal for the same call explored again, in any process."""
        sample, digest = self.sample, hashlib.sha1(usedforsecurity=False)
        refused = sample.known_traits is not None and sample.known_traits.untestable
        if not refused:
            for tensor in sample.tensors:
                digest.update(to_array(tensor).tobytes())
        calls = tuple(call.name for call in sample.program.calls)
        described = (self.origin, self.sample_id, sample.shapes, sample.args, calls)
        return (*described, self.mesh, digest.hexdigest())


@dataclass(frozen=True, slots=True, eq=False)
class Claim:
    """What DTensor says of one source. For a handler or a chain of ops, only a run can tell."""

    path: str  # the kind of rule, such as single_dim or decomposition
    target: Layouts | None = None  # where it redistributes the inputs
    result: Layouts | None = None  # and the outputs' placements after that
    outputs: tuple[Layouts, ...] = ()  # all that it offers without moving data
    moved: bool = False  # whether the target is another than the source
    refusal: str = ""  # why it has no answer
    site: str = ""  # the rule's line, as path:line
    rule_function: str = ""  # of the code behind the site, which may serve many ops
    rule_raises: bool = False  # whether the refusal is an exception in the user's own rule


@dataclass(frozen=True, slots=True, eq=False)
class SourceResult:
    """DTensor's claim for one source, and the outcome of running it. Where they differ, the run counts."""

    source: Layouts
    claim: Claim
    run: Run = NO_RUN
    # The solver's, each with the output that it refutes.
    counterexamples: tuple[tuple[Layouts, SplitInputs], ...] = ()

    @property
    def target(self) -> Layouts | None:
        return self.claim.target if self.run.result is None else self.run.target

    @property
    def result(self) -> Layouts | None:
        return self.claim.result if self.run.result is None else self.run.result

    @property
    def moved(self) -> bool:
        return self.claim.moved if self.run.result is None else self.run.moved

    @property
    def dispatch(self) -> str:
        return self.run.dispatch

    @property
    def reason(self) -> str:
        if self.claim.refusal and (self.run.dispatch == "raises" or not self.run.reason):
            return self.claim.refusal
        return self.run.reason

    @property
    def site(self) -> str:
        fault = self.run.fault
        return fault.site if fault and fault.site and not self.claim.refusal else self.claim.site

    @property
    def rule_crash(self) -> Fault | None:
        """The fault, if a rule that the user wrote raises for this source."""
        if self.claim.rule_raises:
            return Fault(RULE_RAISES, "forward", self.claim.site)
        fault = self.run.fault
        return fault if fault and fault.kind == RULE_RAISES else None

    @property
    def is_undecided(self) -> bool:
        """Whether a run was made or tried, and showed neither right nor wrong."""
        return self.dispatch == "skipped" and bool(self.run.reason)

    @property
    def has_fault(self) -> bool:
        """Whether its run shows a bug, as a refusal does not."""
        failed = self.dispatch == "wrong" or self.ranks_diverge
        return bool(failed or self.run.earlier or self.rule_crash)

    @property
    def ranks_diverge(self) -> bool:
        """Whether some rank goes on or waits while another does not, which hangs a cluster."""
        return self.dispatch == "diverges" and bool(
            self.run.fault and self.run.fault.kind == "diverges"
        )


class Row(NamedTuple):
    """The verdict on one output of a source. The fields are the table's columns of those names."""

    output: Layouts
    valid: bool | None
    refuted_by: str
    claimed: bool | None
    verdict: str
    reason: str
    proved: bool = False


class CaseData:
    """The three records behind one row."""

    __slots__ = ("row", "sample_info", "source_result")

    def __init__(self, sample_info: SampleInfo, source_result: SourceResult, row: Row) -> None:
        self.sample_info, self.source_result, self.row = sample_info, source_result, row

    @property
    def source(self) -> Layouts:
        return self.source_result.source[: self.sample_info.sample.placed_count]

    @property
    def target(self) -> Layouts:
        return (self.source_result.target or ())[: self.sample_info.sample.placed_count]

    @property
    def rule(self) -> str:
        return f"{show(self.source)} -> {show(self.row.output)}"

    @property
    def rule_inputs(self) -> Layouts:
        """The inputs of the rule behind the row: for DTensor's pick, those that it redistributes to."""
        source_result = self.source_result
        if self.row.output == source_result.result and source_result.target:
            return source_result.target
        return source_result.source

    @property
    def run_fault(self) -> Fault | None:
        """The fault, if the row stands for what DTensor's run does wrong."""
        source_result, row = self.source_result, self.row
        if row.verdict == "incorrect" and source_result.rule_crash:
            return source_result.rule_crash
        if row.verdict == "incorrect" and row.output == source_result.result:
            return source_result.run.fault
        if source_result.ranks_diverge and source_result.result in (None, row.output):
            return source_result.run.fault
        return None
