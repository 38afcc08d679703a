"""The one observer on the ranks: it runs a job on each, and notes what DTensor does there."""

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from ..calls import kernels
from ..calls.call import Call
from ..calls.facts import facts_of
from ..compare.pieces import LocalPiece, compare_move, local_piece_of, local_piece_of_spec
from ..errors import ExploreError, describe
from ..placements.notation import Layout, Mesh, R, Topology, show_layout
from ..torchapi import compiler, hooks, schemas, sites
from ..torchapi.convert import (
    DTensorSpec,
    from_piece,
    has_dtensor,
    is_dtensor,
    masks_of,
    our_layout,
    raw_local,
    spec_of,
)
from ..torchapi.modes import Mode, ModeBesideCompiler, in_backward, is_symbolic
from ..torchapi.sandbox import Setting, sandbox, under_loss_parallel, with_python_warnings
from ..torchapi.schemas import Overload
from ..torchapi.trees import Args, Kwargs, Tree, numbers_in, tensors_in
from .collectives import BeyondSimulation
from .matching import Collective
from .world import SimulatedRank, World, open_world


class Move(NamedTuple):
    """The redistribution of one input, on one rank."""

    after: LocalPiece
    collectives: Sequence[Collective]


@dataclass
class Step:
    """One aten call on DTensors, or one redistribution that the code asks for, on one rank."""

    call: Call | None  # without its tensors; None for a redistribution
    inputs: list[LocalPiece]
    target: list[Layout]  # where DTensor moves each input
    backward: bool
    outputs: list[LocalPiece] | None = None  # None if it did not finish
    fused: bool = False  # loss_parallel has one backward call do the work of the next too
    returned_numbers: list[Any] = field(default_factory=list)  # what a call without outputs returns
    collectives: list[Collective] = field(default_factory=list)
    # Its inputs and outputs. Tensors are numbered in the order of first sight.
    input_ids: list[int] = field(default_factory=list)
    output_ids: list[int] = field(default_factory=list)
    # The rest is kept only in a detailed run.
    moves: dict[int, Move] = field(default_factory=dict)  # by input
    local_calls: list[Call] = field(default_factory=list)  # what it runs on local tensors
    # Its inputs, and views of those.
    pieces_afterwards: dict[int, LocalPiece] = field(default_factory=dict)


@dataclass
class RankReport:
    """What one rank computed and sent. It fills as the job goes, so it survives an exception."""

    inputs: list[LocalPiece] = field(default_factory=list)
    input_ids: list[int] = field(default_factory=list)  # as the steps number their tensors
    target: list[Layout] = field(default_factory=list)  # where each input itself was last moved
    moves: dict[int, Move] = field(default_factory=dict)  # those moves, for one aten call
    # The results, by kind.
    results: dict[str, list[LocalPiece | None]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    moved: bool = False  # whether anything was redistributed before the outputs were there
    collectives: list[Collective] = field(default_factory=list)
    error: str = ""  # what it raised
    error_site: str = ""  # the line behind that, in DTensor or in the user's rule
    rule_site: str = ""  # the line of the user's own rule, if that raised the error
    stranded: str = ""  # the collective in which it waits forever
    is_beyond_simulation: bool = False  # whether the error comes from what simulated ranks lack


class ObservedRun(NamedTuple):
    """One run, on all the ranks."""

    reports: list[RankReport]
    collective_mismatch: str  # how the ranks' collectives failed to match, if they did

    @property
    def unfinished(self) -> bool:
        return bool(self.collective_mismatch) or any(
            report.error or report.stranded for report in self.reports
        )


_Result = TypeVar("_Result")
# How torch's C++ refuses a collective that our process group does not define.
_NO_SUCH_COLLECTIVE = re.compile("No backend type associated with|Backend simulated does not")


class ObserveOptions(NamedTuple):
    """How a job is run and watched."""

    steps: bool = False  # note each aten call on DTensors
    detailed: bool = False  # and keep its values, its local calls and what it writes
    clears_caches: bool = False  # first empty DTensor's caches, which belong to each rank's thread
    replicate_plain: bool = False  # treat tensors from outside the call as replicated
    checks_kernels: bool = False  # check calls that could crash the process
    compiles: bool = False  # let torch.compile work, with a cache for each rank
    # An op, and the output of an offered rule to use in place of DTensor's pick.
    preferred_rule: tuple[Overload, tuple[Layout | None, ...]] | None = None
    settings: Sequence[Setting] = ()  # of which each rank gets its own values


def errors_are_ours(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Our own work on a rank, whose exceptions must not pass for DTensor's."""

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> _Result:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            raise BeyondSimulation(describe(error)) from error

    return guarded


class RankObserver:
    """Watches one rank during one run, and is what the job hands its tensors to."""

    def __init__(
        self,
        member: SimulatedRank,
        log: list[Collective],
        device_type: str,
        options: ObserveOptions,
    ) -> None:
        self.report = RankReport()
        self.rank = member.rank.number
        self.options = options
        self.mesh, self.log = member.mesh(device_type), log
        self.masked = False  # whether a tensor has had a MaskP placement
        self.watching = True  # until the job turns to checks of our own
        self._inputs: list[torch.Tensor] = []
        self._step: tuple[Step, list[torch.Tensor]] | None = None
        self._ids: dict[int, tuple[int, weakref.ref[torch.Tensor]]] = {}  # numbers, by `id`
        self._roots: list[int] = []  # for each tensor's number, that of the one it is a view of

    def make_dtensor(self, local: torch.Tensor, layout: Layout, like: torch.Tensor) -> torch.Tensor:
        """As `distribute_tensor` makes it: a contiguous piece under the global strides."""
        local = local.detach().clone(memory_format=torch.contiguous_format)
        return from_piece(local, self.mesh, layout, like)

    def record_inputs(self, inputs: list[torch.Tensor], source: Sequence[Layout]) -> None:
        self._inputs = inputs
        self.report.inputs = [self.local_piece(tensor) for tensor in inputs]
        self.report.input_ids = list(map(self._tensor_id, inputs))
        self.report.target = list(source)

    @errors_are_ours
    def local_piece(self, tensor: torch.Tensor, copy: bool = False) -> LocalPiece:
        self.masked = self.masked or (is_dtensor(tensor) and bool(masks_of(spec_of(tensor))))
        return local_piece_of(tensor, self.mesh, copy or self.options.detailed)

    def record_results(self, group: str, tensors: Sequence[torch.Tensor | None]) -> None:
        self.report.results[group] = [t if t is None else self.local_piece(t) for t in tensors]

    def stop_watching(self) -> None:
        if self.watching:
            self.watching, self.report.collectives = False, list(self.log)

    def watch_move(
        self,
        move: Callable[[], torch.Tensor],
        local: torch.Tensor,
        before: DTensorSpec,
        after: DTensorSpec,
    ) -> torch.Tensor:
        """Make one redistribution, between two specs, and note it where it belongs."""
        if before.placements == after.placements or not self.watching:
            return move()
        if not self.report.results and not hooks.keeps_placements(before, after):
            self.report.moved = True
        if is_symbolic(local):
            return move()
        layout = our_layout(after)
        if after.mesh is not self.mesh:
            layout = self._piece(local, after).layout
        owners = self._inputs_holding(local)
        for record, i in owners:
            record.target[i] = layout
        own_step = None
        if self._step is None and self.options.detailed:  # the code asks for it, and no aten call
            own_step = Step(None, [self._piece(local, before)], [layout], in_backward())
            self.report.steps.append(own_step)
        sent_before = len(self.log)
        result = move()
        keeps_moves = (self.options.detailed or not self.options.steps) and not masks_of(after)
        if own_step or (owners and keeps_moves):
            done = Move(self._piece(result, after), self.log[sent_before:])
            for record, i in owners:
                record.moves[i] = done
            if own_step:
                own_step.outputs, own_step.collectives = [done.after], list(done.collectives)
        return result

    def _inputs_holding(self, local: torch.Tensor) -> list[tuple[Step | RankReport, int]]:
        """Each input of the open step, or of the whole call, that has this local tensor."""
        records: list[tuple[Step | RankReport, list[torch.Tensor]]] = (
            [self._step] if self._step else []
        )
        if not self.report.results:
            records.append((self.report, self._inputs))
        found = []
        for record, tensors in records:
            for i, tensor in enumerate(tensors):
                if is_dtensor(tensor) and raw_local(tensor) is local:
                    found.append((record, i))
        return found

    @errors_are_ours
    def _piece(self, local: torch.Tensor, spec: DTensorSpec) -> LocalPiece:
        return local_piece_of_spec(local, spec, self.mesh, self.options.detailed)

    def _tensor_id(self, tensor: torch.Tensor, root: int | None = None) -> int:
        """The tensor's number. `root` is that of the tensor which it is a view of."""
        known = self._ids.get(id(tensor))
        if known is None or known[1]() is not tensor:
            known = self._ids[id(tensor)] = (len(self._roots), weakref.ref(tensor))
            self._roots.append(known[0] if root is None else self._roots[root])
        return known[0]

    @errors_are_ours
    def open_step(self, op: Overload, args: Args, kwargs: Kwargs) -> Step:
        tensors = tensors_in((args, kwargs))
        inputs = [self.local_piece(t) for t in tensors]
        call = Call.of(op, args, kwargs).function
        step = Step(call, inputs, [piece.layout for piece in inputs], in_backward())
        step.fused = step.backward and under_loss_parallel(op)
        step.input_ids = list(map(self._tensor_id, tensors))
        self.report.steps.append(step)
        self._step = (step, tensors)
        return step

    @errors_are_ours
    def close_step(self, step: Step, op: Overload, result: Tree) -> None:
        made = tensors_in(result)
        step.outputs = [self.local_piece(tensor) for tensor in made]
        step.returned_numbers = [] if made else numbers_in(result)
        root = step.input_ids[0] if schemas.is_view(op) else None
        step.output_ids = [self._tensor_id(tensor, root) for tensor in made]
        if not self.options.detailed:
            return
        writes = any(parameter.written for parameter in schemas.parameters(op))
        roots = {self._roots[number] for number in step.input_ids} if writes else ()
        for number, ref in self._ids.values():
            tensor = ref()
            if tensor is not None and (number in step.input_ids or self._roots[number] in roots):
                step.pieces_afterwards[number] = self.local_piece(tensor)

    def step(self, op: Overload, args: Args, kwargs: Kwargs) -> Any:
        step = self.open_step(op, args, kwargs)
        seen = len(self.log)
        try:
            with _LocalCalls(step.local_calls) if self.options.detailed else nullcontext():
                result = op(*args, **kwargs)
        finally:
            self._step, step.collectives = None, self.log[seen:]
        self.close_step(step, op, result)
        return result


class _LocalCalls(Mode):
    """Steps aside for DTensor, and so sees what it runs on the local tensors."""

    def __init__(self, calls: list[Call]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(
        self, op: Overload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if has_dtensor(types):
            return NotImplemented
        tensors = tensors_in((args, kwargs))
        if tensors and not any(map(is_symbolic, tensors)):
            self.calls.append(Call.of(op, args, kwargs))
        return op(*args, **(kwargs or {}))


class _Steps(ModeBesideCompiler):
    """Makes a step of each aten call on DTensors."""

    def __init__(self, observer: RankObserver) -> None:
        super().__init__()
        self.observer = observer

    def __torch_dispatch__(
        self, op: Overload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if has_dtensor(types) and self.observer.watching and not facts_of(op).bookkeeping:
            return self.observer.step(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


def observe(
    world: World, job: Callable[[RankObserver], None], device_type: str, options: ObserveOptions
) -> ObservedRun:
    """Run the job on every rank, and collect what each did."""
    observers: dict[int, RankObserver] = {}

    def perform(member: SimulatedRank) -> None:
        number = member.rank.number
        observer = observers[number] = errors_are_ours(RankObserver)(
            member, world.wires.log[number], device_type, options
        )
        if options.clears_caches:
            hooks.clear_caches()
        hooks.replicate_plain_tensors(options.replicate_plain)
        failed, member.observer = True, observer
        try:
            with ExitStack() as stack:
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(compiling())
                # This mode comes first, so that those above it see DTensors.
                if options.checks_kernels and not options.compiles:
                    stack.enter_context(kernels.CheckedKernels(isolate=True))
                if options.steps or options.detailed:
                    stack.enter_context(_Steps(observer))
                job(observer)
            failed = False
        finally:
            member.observer = None
            observer.stop_watching()
            if (
                failed or observer.masked or options.preferred_rule
            ):  # a mask lives in the cached placement
                hooks.clear_caches()

    with (
        hooks.strategy_selection_patch(hooks.rule_picker(*options.preferred_rule))
        if options.preferred_rule
        else nullcontext(),
        compiler.for_one_run() if options.compiles else nullcontext(nullcontext) as compiling,
    ):
        ranks = world.run(
            lambda member: with_python_warnings(lambda: perform(member)), options.settings
        )
    reports = [
        observers[rank.number].report if rank.number in observers else RankReport()
        for rank in ranks
    ]
    for rank, report in zip(ranks, reports, strict=True):
        report.stranded, error, rank.error = rank.stranded, rank.error, None
        if isinstance(error, (KeyboardInterrupt, SystemExit)):
            raise error
        if error is not None and not rank.stranded:
            _note_error(report, error)
    clash = world.wires.matcher.mismatch
    if not clash and not any(report.error or report.stranded for report in reports):
        left = [
            f"rank {announced.rank} starts {announced}" for announced in world.wires.unanswered()
        ]
        if left:
            clash = f"{' and '.join(left[:4])}, which no other rank answers"
    return ObservedRun(reports, clash)


def _note_error(report: RankReport, error: BaseException) -> None:
    report.error = str(error) if isinstance(error, BeyondSimulation) else describe(error)
    report.rule_site = sites.in_users_rule(error)
    report.error_site = report.rule_site or sites.of_error(error)
    lacks_attribute = isinstance(error, AttributeError) and isinstance(
        error.obj, hooks.PartialStandIn
    )
    lacks_collective = isinstance(error, RuntimeError) and _NO_SUCH_COLLECTIVE.match(str(error))
    report.is_beyond_simulation = bool(
        isinstance(error, BeyondSimulation) or lacks_attribute or lacks_collective
    )


def simulate_redistribution(
    whole: torch.Tensor, pieces: Sequence[torch.Tensor], layout: Layout, target: Layout, mesh: Mesh
) -> tuple[list[Move], str]:
    """Each rank's part in it, and a remark if it is out of the ordinary."""

    def through(*stops: Layout) -> ObservedRun:
        def job(observer: RankObserver) -> None:
            tensor = observer.make_dtensor(
                pieces[observer.rank], layout, whole.detach().contiguous()
            )
            observer.record_inputs([tensor], [layout])
            for stop in stops:
                tensor = hooks.redistribute(tensor, stop)
            observer.record_results("after", [tensor])

        return observe(world, job, whole.device.type, ObserveOptions())

    move, remarks = f"{show_layout(layout)} to {show_layout(target)}", []
    with sandbox(), open_world(Topology(mesh)) as world:
        observed = through(target)
        if observed.unfinished:
            stop = tuple(
                R if new.is_partial and new != old else new
                for old, new in zip(layout, target, strict=True)
            )
            remarks.append(
                f"DTensor has no direct way from {move}; this goes through {show_layout(stop)}."
            )
            observed = through(stop, target)
        if observed.unfinished:
            raise ExploreError(f"DTensor cannot redistribute {move}: {how_it_ended(observed)[1]}")
        moves = [
            Move(piece, report.collectives)
            for report in observed.reports
            for piece in report.results["after"]
            if piece
        ]
        before = [report.inputs[0] for report in observed.reports]
        comparison = compare_move(before, [move.after for move in moves], mesh)
        if comparison.differs:
            remarks.append(f"DTensor gets this move wrong: {comparison.text}.")
    return moves, "\n".join(remarks)


def how_it_ended(observed: ObservedRun, who: str = "DTensor") -> tuple[str, str]:
    """For a run that some rank did not finish: its outcome, and the reason."""
    reports = observed.reports
    if (
        observed.collective_mismatch
    ):  # first, as its error may surface in our own code, which waits for a tensor
        return "diverges", observed.collective_mismatch
    for report in reports:
        if report.is_beyond_simulation:
            return "skipped", f"the simulated ranks cannot run this: {report.error}"
    if all(report.error for report in reports):
        # One error everywhere is a refusal. Different ones mean that the ranks have parted ways.
        first, *others = dict.fromkeys(
            re.sub("0x[0-9a-f]+", "0x", report.error) for report in reports
        )
        if others:
            return "diverges", f"every rank raises, but not alike: {first}, against {others[0]}"
        return "raises", f"{who} raises {first}"
    for rank, report in enumerate(reports):
        if report.error:
            other = next(
                (f"waits in {report.stranded}" for report in reports if report.stranded),
                "carries on",
            )
            return "diverges", f"while another rank {other}, rank {rank} raises {report.error}"
    return "diverges", _who_waits(reports)


def _who_waits(reports: Sequence[RankReport]) -> str:
    ranks_by_wait: dict[str, list[str]] = {}
    for rank, report in enumerate(reports):
        ranks_by_wait.setdefault(report.stranded, []).append(str(rank))
    parts = []
    for collective, ranks in sorted(ranks_by_wait.items(), reverse=True):
        named = " and ".join([*ranks[:8], "more"] if len(ranks) > 8 else ranks)
        fate = f"waits forever in {collective}" if collective else "has finished"
        parts.append(f"rank {named} {fate}")
    return "; ".join(parts)
