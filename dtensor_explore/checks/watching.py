"""Watching the DTensor calls that one rank makes, and keeping their real values within a budget.

No rank tells another what it keeps. Each decides by the call alone, so that all decide alike.
"""

import functools
import io
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from ..calls.call import Call
from ..calls.copies import is_dense, raw_bytes
from ..calls.facts import facts_of
from ..calls.sample import show_arguments, show_tensor
from ..compare.pieces import LocalPiece, local_piece_of, local_piece_of_spec
from ..errors import ExploreError
from ..placements.notation import Mesh, replicated, show
from ..placements.pieces import Array
from ..ranks.observer import Step
from ..text import quote_site
from ..torchapi import hooks, schemas
from ..torchapi.carry import Pickler
from ..torchapi.convert import (
    DTensorSpec,
    has_dtensor,
    is_dtensor,
    our_layout,
    raw_local,
    spec_of,
    storage_of,
)
from ..torchapi.modes import ModeBesideCompiler, in_backward, is_symbolic, unwatched
from ..torchapi.private import patched, private
from ..torchapi.sandbox import under_loss_parallel
from ..torchapi.schemas import Overload
from ..torchapi.sites import current_line, users_stack
from ..torchapi.trees import Args, Kwargs, Tree, numbers_in, replace, tensors_in
from .pieces import append_to_file, ranks_of
from .rank_process import RankProcess
from .training import has_values

# The budget, in bytes of whole tensors. What is kept goes to a file, and not to memory.
BYTES_FOR_FIRST_CALLS = 2**30
BYTES_FOR_REPEATS = 2**26  # the 2nd, 4th, 8th time and so on, and those with new floats
BYTES_FOR_THE_REST = 2**24  # all the other times, so that a short program is judged in full
BYTES_FOR_ONE_CALL = 2**28
_LEAST_BYTES = 2**17  # that a call is charged, so that tiny ones cannot come without end
_MOST_FLOATS = (
    8  # sets of float arguments that count as new; an optimizer has new ones in each step
)

# In place of an op's name, for a move that the code asks for.
REDISTRIBUTE, FULL_TENSOR = "redistribute", "full_tensor"
OVER_BUDGET = "it is past the budget of bytes"

Stack = tuple[tuple[str, int], ...]  # the files and lines of the user's frames
AfterCall = Callable[[Overload, Args, Kwargs, Tree], None]  # hears of each aten call and its result


class CallSite(NamedTuple):
    """Where in a program an op is called. It is equal on all the ranks that make those calls."""

    op: str
    ranks: tuple[int, ...]  # of the DTensors' mesh
    mesh: Mesh
    stack: Stack
    phase: str


class Variant(NamedTuple):
    """What tells the calls of one op apart, beside their float arguments."""

    shapes: str
    source: str
    args: str


@dataclass
class Occurrences:
    """How often one rank made one variant of a call at one place, and which of those it kept."""

    count: int = 0
    comm_bytes: int = 0
    floats: set[Hashable] = field(default_factory=set)
    kept: list[int] = field(default_factory=list)  # their numbers among the calls at that place
    budget: str = ""  # which the latest of those was charged to
    why_not_kept: str = ""
    lost_write: str = ""  # how a write went astray, if this view made a copy


@dataclass
class CallsAtSite:
    """All that one rank has seen at one place."""

    line: str
    on_main_thread: bool
    moment: float = field(default_factory=time.time)
    count: int = 0
    variants: dict[Variant, Occurrences] = field(default_factory=dict)
    offsets: dict[int, int] = field(default_factory=dict)  # in the file, by the call's number


def steps_path(folder: str, rank: int) -> str:
    return os.path.join(folder, f"steps{rank}")


class _Watched(NamedTuple):
    """One call that is under way."""

    calls: CallsAtSite
    occurrences: Occurrences
    number: int
    step: Step | None  # None unless its values are kept
    tensors: list[torch.Tensor]


class CallWatcher:
    """Counts each DTensor call of one rank, and writes the values of some to a file."""

    def __init__(self, process: RankProcess, is_wanted: Callable[[], bool] = lambda: True) -> None:
        self.places: dict[CallSite, CallsAtSite] = {}
        self.copies = CopiedViews()
        self._process, self._is_wanted = process, is_wanted
        self._variants: dict[Hashable, Variant] = {}  # by a signature that is quick to make
        self._budgets = {
            "first": BYTES_FOR_FIRST_CALLS,
            "repeat": BYTES_FOR_REPEATS,
            "rest": BYTES_FOR_THE_REST,
        }
        self._open = threading.local()  # has `watched` during a call

    @contextmanager
    def watching_moves(self) -> Iterator[None]:
        """For the whole process. Each thread whose calls are to be watched also enters a `mode()`."""
        original = private.DTensor.full_tensor

        @functools.wraps(original)
        def full_tensor(dtensor: Any, **kwargs: Any) -> torch.Tensor:
            # Nothing moves if it is replicated, yet the program takes its own piece for the whole.
            if not torch.compiler.is_compiling() and all(
                p.is_replicate() for p in dtensor.placements
            ):
                local = raw_local(dtensor)
                spec = spec_of(dtensor)
                self._redistribute(FULL_TENSOR, lambda: local, local, spec, spec)
            return original(dtensor, **kwargs)

        with ExitStack() as stack:
            for patch in hooks.redistribution_patches(self._around_move):
                stack.enter_context(patch)
            stack.enter_context(patched(private.DTensor, "full_tensor", full_tensor))
            yield

    def mode(self, after_call: AfterCall = lambda *_: None) -> "_Mode":
        return _Mode(self, after_call)

    def call(self, op: Overload, args: Args, kwargs: Kwargs) -> Any:
        """Make one call on DTensors."""
        tensors = tensors_in((args, kwargs))
        if not self._is_wanted() or any(
            is_symbolic(raw_local(t)) for t in filter(is_dtensor, tensors)
        ):
            return op(*args, **kwargs)
        parts = _one_for_each_tensor(op, args, kwargs)
        stack = users_stack(sys._getframe())
        watched = [self._begin(op, part, stack) for part in parts]
        sent_before = self._process.sent_bytes
        self._open.watched = watched
        try:
            result = op(*args, **kwargs)
        finally:
            self._open.watched = None
        for i, each in enumerate(watched):
            if each is not None:
                own = result[i : i + 1] if len(parts) > 1 and result else result
                each.occurrences.comm_bytes += (self._process.sent_bytes - sent_before) // len(
                    parts
                )
                self._finish(each, op, own)
        if watched[0] and facts_of(op).aliases:
            self.copies.note_view(args[0], result, watched[0].occurrences)
        return result

    def _count(
        self, op: str, mesh: DeviceMesh, stack: Stack, variant: Variant
    ) -> tuple[CallsAtSite, Occurrences]:
        phase = "backward" if in_backward() else "forward"
        place = CallSite(op, ranks_of(mesh), tuple(mesh.shape), stack, phase)
        if place not in self.places:
            on_main_thread = threading.current_thread() is threading.main_thread()
            self.places[place] = CallsAtSite(current_line(), on_main_thread)
        calls = self.places[place]
        if variant not in calls.variants and self._budgets["first"] < _LEAST_BYTES:
            variant = Variant("", "", "")  # all the others, as there may be no end to them
        if variant not in calls.variants:
            calls.variants[variant] = Occurrences()
        calls.count += 1
        calls.variants[variant].count += 1
        return calls, calls.variants[variant]

    def _is_kept(self, occurrences: Occurrences, floats: Hashable, size: int) -> bool:
        """Whether the budget for this occurrence has room for it, and if so, it is charged."""
        is_new = floats not in occurrences.floats and len(occurrences.floats) < _MOST_FLOATS
        if is_new:
            occurrences.floats.add(floats)
        if occurrences.count == 1:
            budget = "first"
        else:
            budget = "repeat" if is_new or occurrences.count.bit_count() == 1 else "rest"
        if size > BYTES_FOR_ONE_CALL or max(size, _LEAST_BYTES) > self._budgets[budget]:
            self._budgets[budget] -= _LEAST_BYTES * (budget == "first")
            occurrences.why_not_kept = occurrences.why_not_kept or OVER_BUDGET
            return False
        self._budgets[budget] -= max(size, _LEAST_BYTES)
        occurrences.budget = budget
        return True

    def _begin(self, op: Overload, arguments: Tree, stack: Stack) -> _Watched | None:
        """None on a rank that has no part in the call."""
        tensors = tensors_in(arguments)
        meshes = [spec_of(tensor).mesh for tensor in tensors if is_dtensor(tensor)]
        if not meshes or meshes[0].get_coordinate() is None:
            return None
        floats: list[float] = []
        signature = (op, _signature(arguments, floats))
        if signature not in self._variants:
            if len(self._variants) > 4096:
                self._variants.clear()
            self._variants[signature] = _variant_of(arguments, tuple(meshes[0].shape))
        calls, occurrences = self._count(str(op), meshes[0], stack, self._variants[signature])
        step = None
        if self._is_kept(occurrences, tuple(floats), sum(map(_whole_bytes, tensors))):
            if any(
                ranks_of(mesh) != ranks_of(meshes[0]) or mesh.shape != meshes[0].shape
                for mesh in meshes
            ):
                occurrences.why_not_kept = "its tensors are on different meshes"
            elif not all(map(has_values, tensors)):
                occurrences.why_not_kept = "an input has no values"
            else:
                step = self._first_half(Call.of(op, *arguments), meshes[0], occurrences)
        return _Watched(calls, occurrences, calls.count, step, tensors)

    def _first_half(self, call: Call, mesh: DeviceMesh, occurrences: Occurrences) -> Step | None:
        try:
            inputs = [_copy_of_piece(tensor, mesh) for tensor in call.tensors]
        except ExploreError as error:  # a placement that we cannot read
            occurrences.why_not_kept = str(error)
            return None
        step = Step(call.function, inputs, [held.layout for held in inputs], in_backward())
        step.fused = step.backward and under_loss_parallel(call.op)
        identities = list(map(id, call.tensors))
        step.input_ids = list(map(identities.index, identities))
        return step

    def _finish(self, watched: _Watched, op: Overload, result: Tree) -> None:
        step = watched.step
        if step is None or step.call is None:
            return
        mesh = next(spec_of(tensor).mesh for tensor in watched.tensors if is_dtensor(tensor))
        made = tensors_in(result)
        size = sum(map(_whole_bytes, made))
        if size > BYTES_FOR_ONE_CALL:
            watched.occurrences.why_not_kept = OVER_BUDGET
            return
        self._budgets[watched.occurrences.budget] -= size
        args, kwargs = step.call.filled_with(watched.tensors)
        written = set(map(id, schemas.written_tensors(op, args, kwargs)))
        try:
            held = {
                id(t): _copy_of_piece(t, mesh)
                for t in (*made, *watched.tensors)
                if id(t) in written
            }
            step.outputs = [held.get(id(t)) or _copy_of_piece(t, mesh) for t in made]
        except ExploreError as error:
            watched.occurrences.why_not_kept = str(error)
            return
        step.returned_numbers = [] if made else numbers_in(result)
        for number, tensor in zip(step.input_ids, watched.tensors, strict=True):
            if id(tensor) in written:
                step.pieces_afterwards[number] = held[id(tensor)]
        self._save(watched, step)

    def _save(self, watched: _Watched, step: Step) -> None:
        buffer = io.BytesIO()
        with unwatched():
            _StepPickler(buffer).dump(step)
        path = steps_path(self._process.folder, self._process.rank)
        watched.calls.offsets[watched.number] = append_to_file(path, buffer.getbuffer())
        watched.occurrences.kept.append(watched.number)

    def _around_move(
        self,
        move: Callable[[], torch.Tensor],
        local: torch.Tensor,
        before: DTensorSpec,
        after: DTensorSpec,
    ) -> torch.Tensor:
        """Inside a call, note where an input goes. Any other move is a call of its own."""
        if before.placements == after.placements or torch.compiler.is_compiling():
            return move()
        inside = getattr(self._open, "watched", None)
        if inside is None:
            return self._redistribute(REDISTRIBUTE, move, local, before, after)
        for each in inside:
            for i, tensor in enumerate(each.tensors if each and each.step else ()):
                if is_dtensor(tensor) and raw_local(tensor) is local:
                    each.step.target[i] = our_layout(after)
        return move()

    def _redistribute(
        self,
        name: str,
        move: Callable[[], torch.Tensor],
        local: torch.Tensor,
        before: DTensorSpec,
        after: DTensorSpec,
    ) -> torch.Tensor:
        if is_symbolic(local) or not self._is_wanted() or before.mesh.get_coordinate() is None:
            return move()
        variant = Variant(
            show_tensor(local.dtype, before.shape),
            _placements_text(before),
            _placements_text(after),
        )
        stack = users_stack(sys._getframe())
        calls, occurrences = self._count(name, before.mesh, stack, variant)
        size = 2 * math.prod(before.shape) * local.dtype.itemsize
        if not self._is_kept(occurrences, (), size) or "?" in variant:
            return move()
        number, piece = calls.count, local_piece_of_spec(local, before, before.mesh, True)
        result = move()
        moved = local_piece_of_spec(result, after, after.mesh, True)
        step = Step(None, [piece], [moved.layout], in_backward(), [moved])
        self._save(_Watched(calls, occurrences, number, step, []), step)
        return result


class _Mode(ModeBesideCompiler):
    """Hands one thread's aten calls to the watcher."""

    supports_higher_order_operators = True

    def __init__(self, watcher: CallWatcher, after_call: AfterCall) -> None:
        super().__init__()
        self._watcher, self._after_call = watcher, after_call

    def __torch_dispatch__(
        self, op: Overload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, copies = kwargs or {}, self._watcher.copies
        if not schemas.is_overload(op):
            return op(*args, **kwargs)
        if copies:
            copies.note_call(op, args, kwargs)
        if has_dtensor(types) and not facts_of(op).bookkeeping:
            result = self._watcher.call(op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        self._after_call(op, args, kwargs, result)
        return result


class CopiedViews:
    """The views for which DTensor made a redistributed copy. It is false while there are none.

    Such a copy is harmless until one of the two tensors is written to and the other is read.
    """

    def __init__(self) -> None:
        # By a storage: the others that should be the same memory, each with the view that parted them.
        self._twins: Any = weakref.WeakKeyDictionary()
        # By a storage: that view, and the write's line.
        self._stale: Any = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._twins)

    def note_view(self, base: torch.Tensor, result: Tree, view: Occurrences) -> None:
        original = storage_of(base)
        for copy in map(storage_of, tensors_in(result)):
            if original is not None and copy is not None and copy is not original:
                self._twins.setdefault(original, weakref.WeakKeyDictionary())[copy] = view
                self._twins.setdefault(copy, weakref.WeakKeyDictionary())[original] = view

    def note_call(self, op: Overload, args: Args, kwargs: Kwargs) -> None:
        facts = facts_of(op)
        tensors = tensors_in((args, kwargs))
        if facts.aliases:
            return
        if self._stale:
            self.note_reads(tensors[1:] if facts.overwrites else tensors)
        if facts.written:
            for tensor in schemas.written_tensors(op, args, kwargs):
                storage = storage_of(tensor)
                if storage is not None and storage in self._twins:
                    for twin, view in self._twins[storage].items():
                        self._stale[twin] = view, current_line()

    def note_reads(self, tensors: list[torch.Tensor]) -> None:
        for storage in map(storage_of, tensors):
            if storage is not None and storage in self._stale:
                view, line = self._stale.pop(storage)
                view.lost_write = view.lost_write or (
                    "it makes a redistributed copy in place of a view, so the write"
                    f"{quote_site(line)} reaches only one of the two tensors, and the other is then used"
                )


class _StepPickler(Pickler):
    """Writes a tensor as its bytes, since torch's own way fails on the newer dtypes."""

    def reducer_override(self, value: object) -> Any:
        if type(value) is not torch.Tensor or not is_dense(value) or not value.numel():
            return super().reducer_override(value)
        return _from_bytes, (raw_bytes(value), value.dtype, value.shape)


def _from_bytes(raw: Array, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape)


def _copy_of_piece(tensor: torch.Tensor, mesh: DeviceMesh) -> LocalPiece:
    return local_piece_of(tensor, spec_of(tensor).mesh if is_dtensor(tensor) else mesh, copy=True)


def _whole_bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize


def _signature(value: object, floats: list[float]) -> Hashable:
    """Equal for calls that differ only in their floats, which are added to the list."""
    if isinstance(value, (list, tuple)):
        return tuple([_signature(item, floats) for item in value])
    if isinstance(value, dict):
        return tuple([(name, _signature(item, floats)) for name, item in value.items()])
    if is_dtensor(value):
        return spec_of(value)
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, float):
        floats.append(value)
        return float
    return repr(value)


def _placements_text(spec: DTensorSpec) -> str:
    """The placements as the table writes them, or "?" for ones that we cannot read."""
    try:
        return show((our_layout(spec),))
    except ExploreError:  # the reason is noted when the call's values are held
        return "?"


def _variant_of(arguments: Tree, mesh: Mesh) -> Variant:
    tensors = tensors_in(arguments)
    whole = show((replicated(mesh),))
    return Variant(
        ", ".join(show_tensor(t.dtype, t.shape) for t in tensors),
        ", ".join(_placements_text(spec_of(t)) if is_dtensor(t) else whole for t in tensors),
        show_arguments(*replace(arguments, float, lambda _: ...)),
    )


def _one_for_each_tensor(op: Overload, args: Args, kwargs: Kwargs) -> list[tuple[Args, Kwargs]]:
    """An optimizer's op on lists of tensors stands for one call on each of them."""
    if not schemas.stem(op).startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach")):
        return [(args, kwargs)]
    return [
        (tuple(arg[i : i + 1] if isinstance(arg, list) else arg for arg in args), kwargs)
        for i in range(len(args[0]))
    ]
