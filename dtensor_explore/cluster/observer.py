"""The one observer on the ranks: it runs a job on each, and notes what DTensor does there."""

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from ..capture import guards
from ..capture.facts import facts_of
from ..capture.program import Ref
from ..capture.trace import AtenCall
from ..compare.held import Held, hold, hold_piece
from ..errors import describe
from ..placements.notation import Layout
from ..torchapi import compiler, hooks, schemas, sites
from ..torchapi.convert import (
    from_piece,
    has_dtensor,
    is_dtensor,
    masks_of,
    our_layout,
    raw_local,
    spec_of,
)
from ..torchapi.modes import Mode, ModeBesideCompiler, in_backward, is_symbolic
from ..torchapi.sandbox import quietly
from ..torchapi.settings import Setting, under_loss_parallel
from ..torchapi.trees import leaves, numbers_in, replace, tensors_in
from .wires import BeyondSimulation, Collective
from .world import Member, World

_Result = TypeVar("_Result")
# What torch says when it meets a collective or a group feature that our ranks do not have.
_OUR_LIMITS = ("No backend type associated", "SimpleNamespace", "Backend simulated does not")


class Watch(NamedTuple):
    """How a job is run and watched."""

    steps: bool = False  # note each aten call on DTensors
    detailed: bool = False  # and keep its values, its local calls and what it writes
    cold: bool = False  # first empty DTensor's caches, which belong to each rank's thread
    replicate_plain: bool = False  # treat tensors from outside the call as replicated
    guarded: bool = False
    compiles: bool = False
    # An op, and the output of an offered rule to use in place of DTensor's pick.
    prefer: tuple[Any, tuple[Layout | None, ...]] | None = None
    settings: Sequence[Setting] = ()  # of which each rank gets its own values


class Move(NamedTuple):
    """The redistribution of one input."""

    after: Held
    collectives: Sequence[Collective]


@dataclass
class Step:
    """One aten call on DTensors, or one redistribution that the code asks for, on one rank."""

    call: AtenCall | None  # with a Ref for each tensor; None for a redistribution
    inputs: list[Held]
    target: list[Layout]
    backward: bool
    outputs: list[Held] | None = None  # None if it did not finish
    fused: bool = False  # loss_parallel has one backward call do the work of the next too
    numbers: list[Any] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    moves: dict[int, Move] = field(default_factory=dict)
    # Its inputs and outputs. Tensors are numbered in the order of first sight.
    given: list[int] = field(default_factory=list)
    made: list[int] = field(default_factory=list)
    # The rest only in a detailed run.
    local_calls: list[AtenCall] = field(default_factory=list)
    afterwards: dict[int, Held] = field(default_factory=dict)  # its inputs, and views of those


@dataclass
class Report:
    """What one rank did. `groups` fills as the job goes, so it survives an exception."""

    inputs: list[Held] = field(default_factory=list)
    input_numbers: list[int] = field(default_factory=list)  # as the steps number their tensors
    target: list[Layout] = field(default_factory=list)
    moves: dict[int, Move] = field(default_factory=dict)
    groups: dict[str, list[Held | None]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    moved: bool = False  # whether anything was redistributed before the outputs were there
    collectives: list[Collective] = field(default_factory=list)
    error: str = ""
    error_site: str = ""
    rule_site: str = ""  # the line of the user's own rule, if that raised the error
    stranded: str = ""
    our_limit: bool = False


class Observed(NamedTuple):
    reports: list[Report]
    clash: str  # how the ranks' collectives failed to match, if they did

    @property
    def unfinished(self) -> bool:
        return bool(self.clash) or any(r.error or r.stranded for r in self.reports)


def ours(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Our own work on a rank, whose exceptions must not pass for DTensor's."""

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> _Result:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            raise BeyondSimulation(describe(error)) from error

    return guarded


def _stays(before: Any, after: Any) -> bool:
    """Whether two specs place the data alike. Masking an index moves nothing."""
    pairs = zip(before.placements, after.placements, strict=True)
    return all(old == new or hasattr(new, "mask_buffer") for old, new in pairs)


class Stage:
    """What a job can do on its rank."""

    def __init__(
        self, member: Member, log: list[Collective], device_type: str, watch: Watch
    ) -> None:
        self.report, self.rank, self.watch = Report(), member.rank.number, watch
        self.mesh, self.log = member.mesh(device_type), log
        self.masked = False
        self.watching = True  # until the job turns to checks of our own
        self._inputs: list[torch.Tensor] = []
        self._step: tuple[Step, list[torch.Tensor]] | None = None
        self._seen: dict[int, tuple[int, weakref.ref[torch.Tensor]]] = {}
        self._roots: list[int] = []  # for each tensor's number, that of the one it is a view of

    def wrap(self, local: torch.Tensor, layout: Layout, like: torch.Tensor) -> torch.Tensor:
        """As `distribute_tensor` makes it: a contiguous piece under the global strides."""
        local = local.detach().clone(memory_format=torch.contiguous_format)
        return from_piece(local, self.mesh, layout, like)

    def begin(self, inputs: list[torch.Tensor], source: Sequence[Layout]) -> None:
        self._inputs = inputs
        self.report.inputs = [self.hold(tensor) for tensor in inputs]
        self.report.input_numbers = list(map(self._number, inputs))
        self.report.target = list(source)

    @ours
    def hold(self, tensor: torch.Tensor, copy: bool = False) -> Held:
        self.masked = self.masked or (is_dtensor(tensor) and bool(masks_of(spec_of(tensor))))
        return hold(tensor, self.mesh, copy or self.watch.detailed)

    def deliver(self, group: str, tensors: Sequence[torch.Tensor | None]) -> None:
        self.report.groups[group] = [t if t is None else self.hold(t) for t in tensors]

    def stop_watching(self) -> None:
        if self.watching:
            self.watching, self.report.collectives = False, list(self.log)

    def watch_move(self, move: Callable[[], Any], local: Any, before: Any, after: Any) -> Any:
        if before.placements == after.placements or not self.watching:
            return move()
        self.report.moved |= not self.report.groups and not _stays(before, after)
        if is_symbolic(local):
            return move()
        target, seen = our_layout(after.placements, after.ndim), len(self.log)
        watchers = [(self._step[0], self._step[1])] if self._step else []
        watchers += [] if self.report.groups else [(self.report, self._inputs)]  # type: ignore[list-item]
        moved = [
            (record, i)
            for record, tensors in watchers
            for i, tensor in enumerate(tensors)
            if is_dtensor(tensor) and raw_local(tensor) is local
        ]
        for record, i in moved:
            record.target[i] = (
                target if after.mesh is self.mesh else self._piece(local, after).layout
            )
        own = None
        if self._step is None and self.watch.detailed:
            own = Step(
                None,
                [self._piece(local, before)],
                [self._piece(local, after).layout],
                in_backward(),
            )
            self.report.steps.append(own)
        result = move()
        if own or (moved and not masks_of(after) and (self.watch.detailed or not self.watch.steps)):
            done = Move(self._piece(result, after), self.log[seen:])
            for record, i in moved:
                record.moves[i] = done
            if own:
                own.outputs, own.collectives = [done.after], list(done.collectives)
        return result

    @ours
    def _piece(self, local: torch.Tensor, spec: Any) -> Held:
        return hold_piece(local, spec, self.mesh, self.watch.detailed)

    def _number(self, tensor: torch.Tensor, root: int | None = None) -> int:
        known = self._seen.get(id(tensor))
        if known is None or known[1]() is not tensor:
            known = self._seen[id(tensor)] = (len(self._roots), weakref.ref(tensor))
            self._roots.append(known[0] if root is None else self._roots[root])
        return known[0]

    @ours
    def open_step(self, op: Any, args: Any, kwargs: Any) -> Step:
        tensors = tensors_in((args, kwargs))
        inputs, refs = [self.hold(t) for t in tensors], map(Ref, range(len(tensors)))
        call = AtenCall(op, *replace((args, kwargs), torch.Tensor, lambda _: next(refs)))
        step = Step(call, inputs, [held.layout for held in inputs], in_backward())
        step.fused = step.backward and under_loss_parallel(op)
        step.given = list(map(self._number, tensors))
        self.report.steps.append(step)
        self._step = (step, tensors)
        return step

    @ours
    def close_step(self, step: Step, op: Any, result: Any) -> None:
        made = tensors_in(result)
        step.outputs, step.numbers = (
            [self.hold(t) for t in made],
            [] if made else numbers_in(result),
        )
        root = step.given[0] if schemas.is_view(op) else None
        step.made = [self._number(tensor, root) for tensor in made]
        if not self.watch.detailed:
            return
        writes = any(parameter.written for parameter in schemas.parameters(op))
        roots = {self._roots[number] for number in step.given} if writes else ()
        for number, ref in self._seen.values():
            related = number in step.given or self._roots[number] in roots
            if related and (tensor := ref()) is not None:
                step.afterwards[number] = self.hold(tensor)

    def step(self, op: Any, args: Any, kwargs: Any) -> Any:
        step, seen = self.open_step(op, args, kwargs), len(self.log)
        try:
            with _LocalCalls(step.local_calls) if self.watch.detailed else nullcontext():
                result = op(*args, **kwargs)
        finally:
            self._step, step.collectives = None, self.log[seen:]
        self.close_step(step, op, result)
        return result


class _LocalCalls(Mode):
    """Steps aside for DTensor, and so sees what it runs on the local tensors."""

    def __init__(self, calls: list[AtenCall]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_dtensor(types):
            return NotImplemented
        tensors = tensors_in((args, kwargs))
        if tensors and not any(map(is_symbolic, tensors)):
            self.calls.append(AtenCall(op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


class _Steps(ModeBesideCompiler):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_dtensor(types) and self.stage.watching and not facts_of(op).bookkeeping:
            return self.stage.step(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


def _preferring(op: Any, output: tuple[Layout | None, ...]) -> Callable[..., Any]:
    """Picks the offer with this output that moves nothing, where there is one."""

    def select(strategy: Any, schema: Any) -> Any:
        for offer in strategy.strategies if schema is not None and schema.op is op else ():
            layouts = [s and our_layout(s.placements) for s in leaves(offer.output_specs)]
            free = not any(map(any, offer.redistribute_cost or ()))
            pairs = zip(offer.input_specs or (), schema.args_spec, strict=False)
            if free and tuple(layouts) == output and all(_stays(b, a) for a, b in pairs):
                return offer
        return None

    return select


def observe(world: World, job: Callable[[Stage], None], device_type: str, watch: Watch) -> Observed:
    stages: dict[int, Stage] = {}

    def perform(member: Member) -> None:
        number = member.rank.number
        stage = stages[number] = ours(Stage)(member, world.wires.log[number], device_type, watch)
        if watch.cold:
            hooks.clear_caches()
        hooks.replicate_plain_tensors(watch.replicate_plain)
        failed, member.stage = True, stage
        try:
            with ExitStack() as stack:
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.enter_context(compiling())
                if watch.guarded and not watch.compiles:  # first: the modes above it see DTensors
                    stack.enter_context(guards.Guarded(isolate=True))
                if watch.steps or watch.detailed:
                    stack.enter_context(_Steps(stage))
                job(stage)
            failed = False
        finally:
            member.stage = None
            stage.stop_watching()
            if failed or stage.masked or watch.prefer:  # a mask lives in the cached placement
                hooks.clear_caches()

    with (
        hooks.selecting(_preferring(*watch.prefer)) if watch.prefer else nullcontext(),
        compiler.for_one_run() if watch.compiles else nullcontext(nullcontext) as compiling,
    ):
        ranks = world.run(lambda member: quietly(lambda: perform(member)), watch.settings)
    reports = [stages[r.number].report if r.number in stages else Report() for r in ranks]
    for rank, report in zip(ranks, reports, strict=True):
        report.stranded, error, rank.error = rank.stranded, rank.error, None
        if isinstance(error, (KeyboardInterrupt, SystemExit)):
            raise error
        if error is not None and not rank.stranded:
            mine = isinstance(error, BeyondSimulation)
            report.error = str(error) if mine else describe(error)
            report.rule_site = sites.in_users_rule(error)
            report.error_site = report.rule_site or sites.of_error(error)
            report.our_limit = mine or any(limit in report.error for limit in _OUR_LIMITS)
    clash = world.wires.mismatch
    if not clash and not any(r.error or r.stranded for r in reports):
        left = [f"rank {t.rank} starts {t.what}" for t in world.wires.unanswered()]
        clash = f"{' and '.join(left[:4])}, which no other rank answers" if left else ""
    return Observed(reports, clash)


def how_it_ended(seen: Observed, who: str = "DTensor") -> tuple[str, str]:
    """For a run that some rank did not finish: its outcome, and the reason."""
    reports = seen.reports
    if seen.clash:  # first, as its error may surface in our own code, which waits for a tensor
        return "diverges", seen.clash
    if limited := [report.error for report in reports if report.our_limit]:
        return "skipped", f"the simulated ranks cannot run this: {limited[0]}"
    if all(report.error for report in reports):
        # One error everywhere is a refusal. Different ones mean that the ranks have parted ways.
        first, *others = dict.fromkeys(re.sub("0x[0-9a-f]+", "0x", r.error) for r in reports)
        if others:
            return "diverges", f"every rank raises, but not alike: {first}, against {others[0]}"
        return "raises", f"{who} raises {first}"
    if raising := [(rank, r.error) for rank, r in enumerate(reports) if r.error]:
        waiting = next((f"waits in {r.stranded}" for r in reports if r.stranded), "carries on")
        return "diverges", "while another rank {}, rank {} raises {}".format(waiting, *raising[0])
    fates: dict[str, list[str]] = {}
    for rank, report in enumerate(reports):
        fate = f"forever in {report.stranded}" if report.stranded else ""
        fates.setdefault(fate, []).append(str(rank))
    return "diverges", "; ".join(
        f"rank {' and '.join(ranks[:8])}{' and more' if ranks[8:] else ''} "
        + (f"waits {fate}" if fate else "has finished")
        for fate, ranks in sorted(fates.items(), reverse=True)
    )
