"""Running a call through DTensor's own dispatcher on every rank, and watching what it does."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import describe
from ..placements.notation import Layout, Layouts, replicated
from .convert import device_mesh, is_dtensor, local_part, our_layout, torch_layout
from .guards import Guarded
from .private import private
from .sandbox import patched, quietly
from .scheduler import current
from .trace import BOOKKEEPING, AtenCall
from .trees import leaves, tensors_in
from .widen import Widening
from .world import World

# What torch says when it meets a collective or a group feature that our ranks do not have.
_OUR_LIMITS = ("No backend type associated", "SimpleNamespace")


@dataclass(frozen=True)
class Held:
    """One rank's view of one tensor."""

    local: torch.Tensor
    layout: Layout
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    local_stride: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class Step:
    """One aten call on DTensors, as one rank saw it."""

    call: AtenCall
    inputs: list[Held]
    target: list[Layout]
    outputs: list[Held] | None = None  # None if it did not finish
    collectives: list[str] = field(default_factory=list)
    local_calls: list[AtenCall] = field(default_factory=list)


@dataclass
class Report:
    """What one rank did. `groups` fills as the job goes, so it survives an exception."""

    inputs: list[Held] = field(default_factory=list)
    target: list[Layout] = field(default_factory=list)
    groups: dict[str, list[Held | None]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    moved: bool = False  # whether anything was redistributed before the outputs were there
    collectives: list[str] = field(default_factory=list)
    error: str = ""
    stranded: str = ""
    our_limit: bool = False


def _stays(before: Any, after: Any) -> bool:
    """Whether two specs place the data alike. Masking an index moves nothing."""
    pairs = zip(before.placements, after.placements, strict=True)
    return all(old == new or hasattr(new, "mask_buffer") for old, new in pairs)


class Stage:
    """What a job can do on its rank."""

    def __init__(self, world: World, rank: int, device_type: str, detailed: bool) -> None:
        self.report, self.rank, self.detailed = Report(), rank, detailed
        self._world = world
        self._mesh = device_mesh(world.mesh, device_type, rank)
        self._inputs: list[Any] = []
        self.step: tuple[Step, list[torch.Tensor]] | None = None
        self.masked = False

    @property
    def log(self) -> list[str]:
        log: list[str] = self._world.wires.log[self.rank]
        return log

    def wrap(self, local: torch.Tensor, layout: Layout, like: torch.Tensor) -> torch.Tensor:
        """As `distribute_tensor` makes it: a contiguous piece under the global strides."""
        local = local.detach().clone(memory_format=torch.contiguous_format)
        wrapped: torch.Tensor = private.DTensor.from_local(
            local, self._mesh, torch_layout(layout), shape=like.shape, stride=like.stride()
        )
        return wrapped

    def begin(self, inputs: list[torch.Tensor], source: Layouts) -> None:
        self._inputs = inputs
        self.report.inputs = [self.hold(tensor) for tensor in inputs]
        self.report.target = list(source)

    def hold(self, tensor: Any) -> Held:
        if not is_dtensor(tensor):
            layout, local = replicated(self._world.mesh), tensor
        else:
            layout, local = our_layout(tensor.placements, tensor.ndim), local_part(tensor)
        stride = local.stride() if local.layout == torch.strided else ()
        values = local.detach().clone() if self.detailed else local.detach()
        for placement in getattr(tensor, "placements", ()):
            if hasattr(placement, "mask_buffer"):
                self.masked = True
                if placement.mask_buffer.data is not None:
                    values = values.clone()
                    placement.mask_buffer.apply_mask(values)
        return Held(values, layout, tuple(tensor.shape), tensor.stride(), stride, tensor.dtype)

    def deliver(self, group: str, tensors: Sequence[torch.Tensor | None]) -> None:
        if not self.report.groups:
            self.report.collectives = list(self.log)
        self.report.groups[group] = [t if t is None else self.hold(t) for t in tensors]

    def saw_redistribution(self, local: torch.Tensor, before: Any, after: Any) -> None:
        if before.placements == after.placements:
            return
        layout = our_layout(after.placements, after.ndim)
        watchers = [] if self.step is None else [(self.step[0].target, self.step[1])]
        if not self.report.groups:
            watchers.append((self.report.target, self._inputs))
            self.report.moved |= not _stays(before, after)
        for target, tensors in watchers:
            for i, tensor in enumerate(tensors):
                if is_dtensor(tensor) and tensor._local_tensor is local:  # type: ignore[attr-defined]
                    target[i] = layout


class _LocalCalls(TorchDispatchMode):
    """Steps aside for DTensor, and so sees what it runs on the local tensors."""

    def __init__(self, calls: list[AtenCall]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private.DTensor in types:
            return NotImplemented
        tensors = tensors_in((args, kwargs))
        if tensors and not any(t.is_meta or hasattr(t, "fake_mode") for t in tensors):
            self.calls.append(AtenCall(op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


class _Steps(TorchDispatchMode):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stage, kwargs = self.stage, kwargs or {}
        if private.DTensor not in types or str(op) in BOOKKEEPING:
            return op(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        inputs = [stage.hold(tensor) for tensor in tensors]
        step = Step(AtenCall(op, args, kwargs), inputs, [held.layout for held in inputs])
        stage.report.steps.append(step)
        stage.step, seen = (step, tensors), len(stage.log)
        try:
            with _LocalCalls(step.local_calls) if stage.detailed else nullcontext():
                result = op(*args, **kwargs)
        finally:
            stage.step, step.collectives = None, stage.log[seen:]
        step.outputs = [stage.hold(tensor) for tensor in tensors_in(result)]
        return result


def _redistribute(local: torch.Tensor, before: Any, after: Any, *args: Any, **kwargs: Any) -> Any:
    if stage := getattr(current, "stage", None):
        stage.saw_redistribution(local, before, after)
    return private.redistribute_local(local, before, after, *args, **kwargs)


def _selector(op: Any, output: tuple[Layout | None, ...]) -> Callable[..., Any]:
    """Makes DTensor pick the offer with this output that moves nothing, where it has one."""

    def select(strategy: Any, schema: Any = None) -> Any:
        if schema is not None and schema.op is op:
            for offer in strategy.strategies:
                layouts = [s and our_layout(s.placements) for s in leaves(offer.output_specs)]
                free = not any(map(any, offer.redistribute_cost or ()))
                pairs = zip(offer.input_specs or (), schema.args_spec, strict=False)
                if free and tuple(layouts) == output and all(_stays(b, a) for a, b in pairs):
                    return offer
        return private.select_strategy(strategy, schema)

    return select


def run(
    world: World,
    job: Callable[[Stage], None],
    device_type: str,
    *,
    cold: bool,
    watch_steps: bool = False,
    detailed: bool = False,
    replicate_plain: bool = False,
    guarded: bool = False,
    wide: Widening = None,
    prefer: tuple[Any, tuple[Layout | None, ...]] | None = None,
) -> tuple[list[Report], str]:
    """Each rank's report, and how their collectives clashed if they did.

    DTensor's caches belong to each rank's thread; `cold` empties them first. `replicate_plain`
    treats tensors from outside the call as replicated. `prefer` is an op and the output of an
    offered rule to use in place of DTensor's pick.
    """
    stages: dict[int, Stage] = {}
    select = _selector(*prefer) if prefer else private.select_strategy

    def perform(rank: int) -> None:
        stage = current.stage = stages[rank] = Stage(world, rank, device_type, detailed)
        if cold:
            private.clear_caches()
        private.dispatcher._allow_implicit_replication = replicate_plain
        with ExitStack() as stack:
            # A mask lives in the cached placement, and would clash with the next run's.
            stack.push(
                lambda failed, *_: (
                    private.clear_caches() if failed or stage.masked or prefer else None
                )
            )
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if guarded:  # first, since the modes above it must see DTensors
                stack.enter_context(Guarded())
            if watch_steps or detailed:
                stack.enter_context(_Steps(stage))
            if wide:
                stack.enter_context(wide())
            job(stage)

    with (
        patched(private.dispatch, "redistribute_local_tensor", _redistribute),
        patched(private.redistribute, "redistribute_local_tensor", _redistribute),
        patched(private.sharding_prop, "_select_min_cost_strategy", select),
    ):
        ranks = world.run(lambda rank: quietly(lambda: perform(rank)))
    for rank in ranks:
        report = stages[rank.number].report
        report.stranded = rank.stranded
        if isinstance(rank.error, (KeyboardInterrupt, SystemExit)):
            raise rank.error
        if rank.error is not None and not rank.stranded:
            report.error = describe(rank.error)
            report.our_limit = any(limit in report.error for limit in _OUR_LIMITS)
    return [stages[rank.number].report for rank in ranks], world.wires.mismatch
