"""The job of each rank process in a check: parallelise the module, train it, and save its tensors."""

import functools
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..torchapi import gloo
from ..torchapi.convert import has_dtensor
from ..torchapi.modes import ModeBesideCompiler, is_symbolic
from ..torchapi.portable import InFloat32
from ..torchapi.schemas import Overload
from ..torchapi.trees import Args, Kwargs
from . import portable
from .judging import CheckedCall, judge_calls
from .pieces import PieceWriter, SavedPiece
from .plan import Plan
from .processes import Launcher, ProcessRun, listed_ranks
from .rank_process import RankProcess
from .training import AT_MODULES, GRADIENT, Key, Position, Training
from .watching import CallWatcher


class DropoutMask(NamedTuple):
    """One dropout mask that a rank drew."""

    module: str
    mask: int  # a checksum of it
    values: int  # a checksum of the values that it was drawn for
    of_dtensor: bool


class MaskRecorder(ModeBesideCompiler):
    """Notes each dropout mask. On the CPU, dropout fills `empty_like(values)` with `bernoulli_`."""

    def __init__(self, process: RankProcess, masks: list[DropoutMask]) -> None:
        super().__init__()
        self._process, self._masks = process, masks
        self._values: Any = None
        self._of_dtensor = False

    def __torch_dispatch__(
        self, op: Overload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name = op.overloadpacket.__name__
        draws = name in ("bernoulli_", "native_dropout")
        if has_dtensor(types):
            self._of_dtensor = draws
            return NotImplemented  # DTensor then makes the call on its local tensors
        result = op(*args, **(kwargs or {}))
        if name in ("empty_like", "native_dropout"):
            self._values = args[0]
        if draws and self._values is not None and not is_symbolic(args[0]):
            mask = (result[1] if name == "native_dropout" else result).bool()
            # A mask with few zeros or few ones may be equal to another by chance.
            is_telling = min(int(mask.sum()), int((~mask).sum())) >= 4
            sums = (_checksum(mask) if is_telling else self._process.rank, _checksum(self._values))
            self._masks.append(DropoutMask(self._process.position.module, *sums, self._of_dtensor))
        return result


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().to("cpu", torch.float32).contiguous().numpy().tobytes())


def shards_with_one_mask(by_rank: Sequence[Sequence[DropoutMask]]) -> list[str]:
    """Ranks that drop the same positions of different values train with less randomness."""
    modules: dict[str, None] = {}
    ranks, on_dtensors = set(), True
    pairs: list[tuple[int, int]] = []  # of ranks that drew one mask for different values
    seeds = list(range(len(by_rank)))  # equal for ranks that must draw alike, as they hold replicas
    for masks in zip(*by_rank, strict=False):
        first_with: dict[int, int] = {}
        holder_of: dict[int, int] = {}
        for rank, mask in enumerate(masks):
            first = first_with.setdefault(mask.mask, rank)
            twin = holder_of.setdefault(mask.values, rank)
            seeds = [seeds[twin] if seed == seeds[rank] else seed for seed in seeds]
            if masks[first].values != mask.values:
                pairs.append((first, rank))
                modules[f"`{mask.module}`" if mask.module else "the root module"] = None
                ranks |= {first, rank}
                on_dtensors = on_dtensors and mask.of_dtensor
    if not modules:
        return []
    note = (
        f"In {', '.join(list(modules)[:3])}{' and more' if len(modules) > 3 else ''}, "
        f"{listed_ranks(sorted(ranks))} drew the same dropout mask for different shards."
    )
    if on_dtensors:
        return [f"{note} Only a CPU mesh does so: on GPUs, DTensor gives each shard its own."]
    if any(seeds[a] == seeds[b] for a, b in pairs):
        return [
            f"{note} Keep their seeds alike, since they also draw for replicas elsewhere: those "
            "layers would need a generator of their own."
        ]
    groups = [
        [rank for rank, own in enumerate(seeds) if own == seed] for seed in sorted(set(seeds))
    ]
    if len(groups) == len(seeds):
        return [f"{note} Give the ranks seeds of their own."]
    listed = "; ".join(map(listed_ranks, groups[:4])) + ("; and so on" if groups[4:] else "")
    return [f"{note} Give each of these groups, which hold replicas, a seed of its own: {listed}."]


@dataclass
class StepLog:
    """What one rank computed in one training step."""

    pieces: dict[Key, SavedPiece | None]
    unchanged: set[Key]  # the buffers, inputs and parameters that the passes left alone
    calls: Counter[str]  # of each module


@dataclass
class RankLog:
    """What one rank computed, step by step."""

    start: dict[Key, SavedPiece | None]  # its parameters and buffers after parallelize
    parameter_names: list[str]
    ties: set[tuple[str, str]]  # the pairs of names that stand for one parameter
    steps: list[StepLog] = field(default_factory=list)
    sent_dtypes: set[torch.dtype] = field(default_factory=set)  # in the passes' collectives
    drawing_modules: set[str] = field(default_factory=set)  # those in which it drew random numbers
    compiled: bool = False  # whether torch.compile traced anything
    swapped_parameters: bool = False  # whether the optimizer's are no longer the module's
    masks: list[DropoutMask] = field(default_factory=list)  # if they were watched
    checked_calls: list[CheckedCall] = field(default_factory=list)  # if they were watched


def half_precision_on_ranks(logs: Sequence[RankLog]) -> torch.dtype | None:
    """The coarsest dtype that the ranks compute or send in, if it is coarser than float32."""
    dtypes = {dtype for log in logs for dtype in log.sent_dtypes}
    for log in logs:
        computed = (p for k, p in log.steps[0].pieces.items() if k.kind in (*AT_MODULES, GRADIENT))
        dtypes |= {piece.dtype for piece in computed if piece is not None}
    return next((half for half in (torch.bfloat16, torch.float16) if half in dtypes), None)


def train_on_ranks(
    launcher: Launcher,
    plan: Plan,
    watch_masks: bool = False,
    calls_in: Collection[tuple[str, str]] = (),
) -> ProcessRun:
    """Each rank returns a RankLog. DTensor's calls are checked in the (module, phase)s `calls_in`."""
    job = functools.partial(_train, plan, watch_masks, calls_in)
    return launcher.run_ranks(job, plan.world_size)


def parallelize_indices(launcher: Launcher, plan: Plan) -> ProcessRun:
    """Each rank returns the pieces of its parameters, made of a module that holds indices."""

    def job(process: RankProcess) -> dict[Key, SavedPiece | None]:
        mesh = _start_rank(plan)
        writer = PieceWriter(process.folder, process.rank)
        with InFloat32():
            module = plan.build()
            portable.cast_half_to_float32(module)
            portable.fill_with_indices(module)
            return Training(plan, module, writer.save, mesh).note_start()

    return launcher.run_ranks(job, plan.world_size)


def _start_rank(plan: Plan) -> DeviceMesh:
    dist.init_process_group()
    if plan.device != "cpu":  # all ranks share the device that the module is on
        torch.empty(1, device=plan.device)
    if plan.in_float32 or plan.without_randomness or not plan.compiles:
        torch.compiler.set_stance("force_eager")
    return init_device_mesh(plan.device, plan.topology.mesh, mesh_dim_names=plan.topology.names)


def _train(
    plan: Plan, watch_masks: bool, calls_in: Collection[tuple[str, str]], process: RankProcess
) -> RankLog:
    step = 0

    def moved_on(module: str, phase: str) -> None:
        process.position = Position(step, module, phase)

    moved_on("", "parallelize")
    mesh = _start_rank(plan)
    writer = PieceWriter(process.folder, process.rank)
    watcher = CallWatcher(process, lambda: process.position[1:] in calls_in)
    traced_before = gloo.compiled_frames()
    with ExitStack() as modes:
        modes.enter_context(InFloat32() if plan.in_float32 else nullcontext())
        training = Training(plan, plan.new_module(), writer.save, mesh, moved_on)
        if plan.fills_zeros and plan.on_meta:  # those that parallelize has made
            portable.fill_zero_parameters(training.parameters.values())
        if plan.varies_shards:
            portable.vary_shards(dict.fromkeys(training.parameters.values()))
        log = RankLog(training.note_start(), list(training.parameters), training.ties())
        optimizer = training.new_optimizer()
        optimized = list(training.parameters.values())
        process.sent_dtypes.clear()
        modes.enter_context(MaskRecorder(process, log.masks) if watch_masks else nullcontext())
        if calls_in:
            modes.enter_context(watcher.watching_moves())
            modes.enter_context(watcher.mode())
        for step in range(plan.steps):  # noqa: B007  (moved_on reads it)
            pieces = training.run_passes(plan.inputs_of(process.rank))
            if optimizer is not None:
                pieces |= training.run_optimizer(optimizer)
            log.steps.append(StepLog(pieces, training.unchanged, training.calls))
    log.sent_dtypes, log.drawing_modules = process.sent_dtypes, training.drawing_modules
    log.compiled = gloo.compiled_frames() > traced_before
    log.swapped_parameters = list(map(id, optimized)) != list(map(id, training.parameters.values()))
    log.checked_calls = judge_calls(process, watcher.places) if calls_in else []
    return log
