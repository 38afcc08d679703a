"""Watching for the mistakes that a program makes on plain tensors, which no placement would show.

Copies of a parameter may part, gradients may be scaled by a factor of the rank's own, the result of a
collective may be used before its wait, and a shard may be taken for the full tensor. Each has a
watcher that takes notes on one rank. What they find is only a doubt, since it may be meant.
"""

import functools
import gc
import itertools
import math
import re
import traceback
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..calls.copies import raw_bytes, storage_span
from ..calls.facts import facts_of
from ..interrupts import importing
from ..text import quote_site
from ..torchapi import schemas
from ..torchapi.convert import is_dtensor, raw_local, storage_of
from ..torchapi.modes import in_backward, unwatched
from ..torchapi.private import patched
from ..torchapi.schemas import Overload
from ..torchapi.sites import OUR_FOLDER, TORCH_FOLDER, current_line
from ..torchapi.trees import Args, Kwargs, Tree, tensors_in
from .training import has_values

_END = -1  # in place of a number of steps, for a checksum taken when the program is over
_UNNAMED = "unnamed."  # and a number, for a parameter that no module holds
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@dataclass
class History:
    """What one rank's copy of one parameter held."""

    name: str
    line: str  # of its first step, or of its first backward pass
    coordinate: tuple[int, ...]  # on its mesh, for a DTensor whose mesh leaves some ranks out
    is_unwrapped: bool  # DDP or FSDP keeps other parameters of the program in step, but not it
    requires_grad: bool
    steps: int = 0  # of an optimizer
    writes: int = 0  # autograd's count of writes to it, after the latest step
    gets_gradients: bool = False  # at some step
    checksums: dict[int, int] = field(default_factory=dict)  # by the number of steps before
    # Those of its gradient, by the number of the step, unless all of it is one value.
    gradients: dict[int, int] = field(default_factory=dict)


class ParameterLog(NamedTuple):
    """All that one rank has seen of its plain parameters."""

    stepped: list[History]  # of those that an optimizer steps
    leaves: list[History]  # of those that a backward pass reaches, at the start and the end
    saved: dict[tuple[int, str], int]  # checksums of plain tensors, by checkpoint and key


class _Leaf(NamedTuple):
    """A tensor that a backward pass gives a gradient to. The program may update it by hand."""

    tensor: torch.Tensor
    shape: torch.Size  # at first, as FSDP1 swaps a shard for the whole
    history: History


class ParameterWatcher:
    """Takes a checksum of each plain parameter at first, after 1, 2, 4, 8... steps, and at last;
    and of each plain tensor that goes into a distributed checkpoint."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[weakref.ref[torch.Tensor], History]] = {}  # by `id`
        self._histories: list[History] = []
        self._stepping: Optimizer | None = None  # the outermost, as one may wrap another
        self._leaves: dict[int, _Leaf] = {}  # by `id`
        self._unwritten: dict[object, _Leaf] = {}  # by storage
        self._backward_passes = 0
        self._saved: dict[tuple[int, str], int] = {}
        self._checkpoints = itertools.count()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with importing():  # here, since the process that starts the ranks has no use for it
            from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan
        original_plan = DefaultSavePlanner.create_local_plan
        original_backward = torch.autograd.backward
        note_leaves = torch.compiler.disable(self._note_leaves)

        def create_local_plan(planner: DefaultSavePlanner) -> SavePlan:
            self._note_checkpoint(planner.state_dict)
            return original_plan(planner)

        def backward(tensors: Tree, *args: Any, **kwargs: Any) -> None:
            if self._backward_passes < 2 and not in_backward():  # two, as a GAN has
                self._backward_passes += 1
                note_leaves(tensors_in(tensors))
            original_backward(tensors, *args, **kwargs)

        with (
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
            patched(DefaultSavePlanner, "create_local_plan", create_local_plan),
            patched(torch.autograd, "backward", functools.wraps(original_backward)(backward)),
        ):
            yield

    def note_call(self, op: Overload, args: Args, kwargs: Kwargs) -> None:
        """The first write to a leaf is its update, and so its gradient is ready."""
        if self._unwritten and facts_of(op).written:
            for tensor in schemas.written_tensors(op, args, kwargs):
                leaf = self._unwritten.get(storage_of(tensor))
                if leaf is not None and leaf.tensor.grad is not None:
                    del self._unwritten[storage_of(tensor)]
                    leaf.history.gets_gradients = True
                    _note_gradient(leaf.tensor, leaf.history, 1)

    def finish(self) -> ParameterLog:
        for reference, history in self._watched.values():
            parameter = reference()
            # One rank alone may have gone on to load other weights, so as to evaluate them.
            if parameter is not None and schemas.write_count(parameter) == history.writes:
                _note_values(parameter, history, _END)
        for tensor, shape, history in self._leaves.values():
            if tensor.shape == shape:
                _note_values(tensor, history, _END)
            stepped = self._history_of(tensor)
            history.steps = stepped.steps if stepped else 0
        leaves = [leaf.history for leaf in self._leaves.values()]
        return ParameterLog(self._histories, leaves, self._saved)

    def _note_checkpoint(self, state: Mapping[str, object]) -> None:
        number = next(self._checkpoints)
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and not is_dtensor(value) and has_values(value):
                self._saved[number, key] = _checksum(value)

    def _note_leaves(self, outputs: Sequence[torch.Tensor]) -> None:
        tensors = [t for t in _leaves_behind(outputs) if id(t) not in self._leaves]
        new = [tensor for tensor in tensors if _is_plain(tensor) and has_values(tensor)]
        for tensor, history in zip(new, _new_histories(new, len(self._leaves)), strict=True):
            self._leaves[id(tensor)] = leaf = _Leaf(tensor, tensor.shape, history)
            if storage_of(tensor) is not None:
                self._unwritten[storage_of(tensor)] = leaf

    def _history_of(self, parameter: torch.Tensor) -> History | None:
        reference, history = self._watched.get(id(parameter), (None, None))
        return history if reference and reference() is parameter else None

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping = self._stepping or optimizer
        parameters = _plain_parameters(self._stepping)
        new = [p for p in parameters if self._history_of(p) is None]
        for parameter, history in zip(new, _new_histories(new, len(self._histories)), strict=True):
            self._watched[id(parameter)] = weakref.ref(parameter), history
            self._histories.append(history)
        for parameter in parameters:
            if parameter.grad is not None:  # which the step itself may drop
                self._watched[id(parameter)][1].gets_gradients = True

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer is not self._stepping:
            return
        self._stepping = None
        for parameter in _plain_parameters(optimizer):
            history = self._history_of(parameter)
            if history is not None:
                history.steps += 1
                history.writes = schemas.write_count(parameter)
                history.gets_gradients |= parameter.grad is not None
                if history.steps.bit_count() == 1:
                    _note_values(parameter, history, history.steps)
                    _note_gradient(parameter, history, history.steps)


def _is_plain(parameter: Any) -> bool:
    """Whether it is no DTensor, or one of which other ranks hold a DTensor of their own."""
    return not is_dtensor(parameter) or parameter.device_mesh.size() < dist.get_world_size()


def _plain_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if _is_plain(p)]


def _leaves_behind(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that a backward pass from these gives gradients to."""
    nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:  # it grows meanwhile
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]  # type: ignore[attr-defined]


def _new_histories(parameters: Sequence[Any], count_before: int) -> list[History]:
    from torch.distributed.fsdp import FSDPModule  # which only the ranks have imported

    if not parameters:
        return []
    modules = _live_modules()
    line = current_line()
    names = _names_in_modules(parameters, modules)
    wrappers = [each for each in modules if isinstance(each, (DistributedDataParallel, FSDPModule))]
    wrapped = {id(p) for wrapper in wrappers for p in wrapper.parameters()}
    histories = []
    for number, parameter in enumerate(parameters, count_before):
        name = names.get(id(parameter), f"{_UNNAMED}{number}")
        coordinate = parameter.device_mesh.get_coordinate() if is_dtensor(parameter) else None
        is_unwrapped = (
            bool(wrappers) and isinstance(parameter, nn.Parameter) and id(parameter) not in wrapped
        )
        histories.append(
            History(name, line, tuple(coordinate or ()), is_unwrapped, parameter.requires_grad)
        )
        _note_values(parameter, histories[-1], 0)
    return histories


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (raw_local(tensor) if is_dtensor(tensor) else tensor).detach().to_dense()


def _checksum(tensor: torch.Tensor) -> int:
    with unwatched():
        return zlib.crc32(raw_bytes(_local(tensor)).data)


def _note_gradient(parameter: torch.Tensor, history: History, step: int) -> None:
    if parameter.grad is not None and has_values(parameter):
        with unwatched():
            values = _local(parameter.grad).flatten()
            if (values != values[:1]).any():
                history.gradients[step] = _checksum(values)


def _note_values(parameter: torch.Tensor, history: History, steps: int) -> None:
    if has_values(parameter):
        history.checksums[steps] = _checksum(parameter)


def _live_modules() -> list[nn.Module]:
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # or the collector would hide what a forked rank has inherited
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    if was_frozen:
        gc.freeze()
    return [module for module in modules if "_parameters" in vars(module)]


def _names_in_modules(
    parameters: Sequence[torch.Tensor], modules: Sequence[nn.Module]
) -> dict[int, str]:
    """By `id`, each one's name in the outermost module that holds it."""
    wanted = set(map(id, parameters))
    names: dict[int, str] = {}
    for module in modules:
        if isinstance(module, DistributedDataParallel):
            continue
        for name, parameter in module.named_parameters():
            if id(parameter) in wanted:
                names[id(parameter)] = max(
                    _WRAPPERS.sub("", name), names.get(id(parameter), ""), key=len
                )
    return names


def untrained_parameters(by_rank: Sequence[ParameterLog]) -> dict[str, str]:
    """By name, what to say of each parameter that an optimizer holds in vain."""
    reasons = {}
    stepped = [history for log in by_rank for history in log.stepped]
    trained = {history.name for history in stepped if history.gets_gradients}
    for history in stepped:
        if history.name not in trained and history.requires_grad:
            advice = "Unless it is meant to be unused, look for a detach() or a collective after it"
            if history.name.startswith(_UNNAMED):
                advice = "It is in no module. Make the optimizer after parallelising the model"
            reasons[history.name] = (
                f"it has no gradient on any rank in any step{quote_site(history.line)}. {advice}"
            )
    return reasons


def parted_parameters(
    by_rank: Sequence[ParameterLog], ranks_exchange_tensors: bool
) -> dict[str, str]:
    """By name, how the ranks' copies of each parameter are out of step."""
    parted: dict[str, str] = {}
    for ranks, ours, theirs in _pairs_of_copies([log.stepped for log in by_rank]):
        how = _how_starts_differ(ours, theirs, ranks_exchange_tensors)
        how = how + quote_site(ours.line) if how else _how_steps_differ(ours, theirs)
        if how:
            parted.setdefault(ours.name, f"{ranks} {how}")
    for ranks, ours, theirs in _pairs_of_copies([log.leaves for log in by_rank]):
        if ours.steps and theirs.steps:
            continue  # compared above, and more closely
        how = ""
        if ours.gets_gradients and theirs.gets_gradients:
            how = _how_starts_differ(ours, theirs, ranks_exchange_tensors)
        ends = {ours.checksums.get(_END), theirs.checksums.get(_END)} - {None}
        if ours.checksums[0] == theirs.checksums[0] and len(ends) > 1:
            how = f"end with different values of {_parameter_in_words(ours)}, but held equal ones"
        if how:
            parted.setdefault(ours.name, f"{ranks} {how}{quote_site(ours.line)}")
    return parted


def _pairs_of_copies(
    by_rank: Sequence[Sequence[History]],
) -> Iterator[tuple[str, History, History]]:
    """Each two copies of one parameter, after the names of their ranks."""
    copies: dict[Hashable, list[tuple[int, History]]] = {}
    for rank, histories in enumerate(by_rank):
        namesakes: Counter[str] = Counter()  # as two models have
        for history in histories:
            namesakes[history.name] += 1
            if 0 in history.checksums:
                key = (history.name, namesakes[history.name], history.coordinate)
                copies.setdefault(key, []).append((rank, history))
    for own in copies.values():
        for (rank, ours), (other, theirs) in itertools.combinations(own, 2):
            yield f"ranks {rank} and {other}", ours, theirs


def _parameter_in_words(history: History) -> str:
    return (
        "this DTensor, each on a mesh of its own" if history.coordinate else "this plain parameter"
    )


def _how_starts_differ(ours: History, theirs: History, ranks_exchange_tensors: bool) -> str:
    """Different values are what shards and experts have, so it takes a further sign of a mistake."""
    what = _parameter_in_words(ours)
    if ours.checksums[0] == theirs.checksums[0]:
        return ""
    if 1 in ours.gradients and ours.gradients[1] == theirs.gradients.get(1):
        return f"share the gradient of {what}, but start with different values of it"
    if ours.is_unwrapped and theirs.is_unwrapped:
        return f"start with different values of {what}, which neither DDP nor FSDP wraps"
    if not ranks_exchange_tensors:
        return f"send each other only a few numbers, and start with different values of {what}"
    return ""


def _how_steps_differ(ours: History, theirs: History) -> str:
    if ours.checksums[0] != theirs.checksums[0]:
        return ""
    what = _parameter_in_words(ours)
    where = quote_site(ours.line)
    for step, checksum in ours.checksums.items():
        gradients = [
            history.gradients[step] for history in (ours, theirs) if step in history.gradients
        ]
        if theirs.checksums.get(step, checksum) != checksum:
            when = "the last step" if step == _END else f"step {step}"
            how = f"start with equal values of {what}, and differ after {when}{where}"
            if len(gradients) == 2 and gradients[0] == gradients[1]:
                how += (
                    ". They share its gradient, so compare the state and settings of the optimizers"
                )
            return how
        if len(set(gradients)) > 1:
            return f"hold equal values of {what}, but other gradients in step {step}{where}"
    return ""


def parted_in_checkpoints(by_rank: Sequence[Mapping[tuple[int, str], int]]) -> dict[str, str]:
    """By key, the plain tensors of which a distributed checkpoint keeps one copy, though they differ."""
    parted = {}
    for (rank, ours), (other, theirs) in itertools.combinations(enumerate(by_rank), 2):
        for (number, key), checksum in ours.items():
            if theirs.get((number, key), checksum) != checksum:
                parted[key] = (
                    f"ranks {rank} and {other} save different plain tensors under one key, and the "
                    "checkpoint keeps only one of them"
                )
    return parted


_MULTIPLYING = ("mul", "mul_", "_foreach_mul", "_foreach_mul_")
_DIVIDING = ("div", "div_", "_foreach_div", "_foreach_div_")
_NORMS = ("linalg_vector_norm", "_foreach_norm", "norm")
_MOST_STEPS = 1000  # whose factors are kept
_TOLERANCE = 1e-4  # of a factor that each rank computes for itself from the same numbers


class Factor(NamedTuple):
    """One number by which a gradient was multiplied, between the backward pass and the step."""

    value: float
    op: str
    line: str
    follows_a_norm: bool  # so that it may clip, and is no weight for a sum over ranks


FactorsByStep = Mapping[int, set[Factor]]


class FactorWatcher:
    """Notes by which numbers the gradients are scaled, before each step of an optimizer."""

    def __init__(self) -> None:
        self.by_step: dict[int, set[Factor]] = {}
        # The factors since the last step.
        self._by_storage = weakref.WeakKeyDictionary[torch.UntypedStorage, set[Factor]]()
        self._steps = 0  # those of several optimizers count as one, with no backward pass between
        self._follows_backward = False
        self._follows_a_norm = False
        self._is_between_steps = False  # from the first backward pass on

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
        ):
            yield

    def note_call(self, op: Overload, args: Args, result: Tree) -> None:
        if in_backward():
            self._follows_backward = self._is_between_steps = True
            self._follows_a_norm = False
            return
        if not self._is_between_steps:
            return
        stem = schemas.stem(op)
        if stem in _NORMS or (stem == "sqrt" and args[0].numel() == 1):
            self._follows_a_norm = True
        elif stem in _MULTIPLYING + _DIVIDING:
            self._note_scaling(op, args[0], args[1], result)
        elif stem == "copy_":
            self._set_factors(args[0], self._factors_of(args[1]))
        elif op.namespace == "c10d" and "reduce" in stem:
            for tensor in tensors_in(args[0]):  # its factors may be the rank's weight in the sum
                self._set_factors(
                    tensor, {factor for factor in self._factors_of(tensor) if factor.follows_a_norm}
                )

    def _note_scaling(self, op: Overload, scaled: Tree, by: Tree, result: Tree) -> None:
        if schemas.stem(op) == "mul" and isinstance(by, torch.Tensor) and by.dim() > scaled.dim():
            scaled, by = by, scaled
        inputs = tensors_in(scaled)
        if not inputs or inputs[0].requires_grad:  # as in a forward pass
            return
        value = _as_number(by)
        if value is None:
            return
        if schemas.stem(op) in _DIVIDING:
            value = 1 / value if value else math.inf
        factor = Factor(value, str(op), current_line(), self._follows_a_norm)
        for given, made in zip(inputs, tensors_in(result) or inputs, strict=True):
            self._set_factors(made, {*self._factors_of(given), factor})

    def _factors_of(self, tensor: torch.Tensor) -> set[Factor]:
        storage = storage_of(tensor)
        return set() if storage is None else self._by_storage.get(storage, set())

    def _set_factors(self, tensor: torch.Tensor, factors: set[Factor]) -> None:
        if storage_of(tensor) is not None:
            # A program with no optimizer never clears them, so only some are kept.
            self._by_storage[storage_of(tensor)] = set(itertools.islice(factors, 64))

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._is_between_steps = False
        if self._follows_backward:
            self._follows_backward = False
            self._steps += 1
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        gradients = [each for each in gradients if each is not None]
        if gradients and self._steps <= _MOST_STEPS:
            self.by_step.setdefault(self._steps, set()).update(*map(self._factors_of, gradients))
        for gradient in gradients:
            self._set_factors(gradient, set())

    def _after_step(self, *_: object) -> None:
        self._is_between_steps = True


def _as_number(value: Any) -> float | None:
    """None for anything but one real number that this rank holds whole."""
    if isinstance(value, (int, float)):
        return value
    if is_dtensor(value) and all(placement.is_replicate() for placement in value.placements):
        value = raw_local(value)
    if not isinstance(value, torch.Tensor) or is_dtensor(value) or storage_of(value) is None:
        return None
    return float(value.detach()) if value.numel() == 1 and not value.is_complex() else None


def factors_that_differ(by_rank: Sequence[FactorsByStep]) -> dict[str, str]:
    """By the name of an op, how it scales the gradients of one rank unlike those of another."""
    reasons: dict[str, str] = {}
    for (rank, ours), (other, theirs) in itertools.permutations(enumerate(by_rank), 2):
        for step in sorted(ours.keys() & theirs.keys()):
            others = [1.0, *(factor.value for factor in theirs[step])]
            for value, op, line, _ in sorted(ours[step]):
                is_shared = any(math.isclose(value, each, rel_tol=_TOLERANCE) for each in others)
                if is_shared or not math.isfinite(value):
                    continue
                at_line = [factor.value for factor in theirs[step] if factor.line == line]
                reasons.setdefault(
                    op,
                    f"in step {step}, rank {rank} scales its gradients by {value:.5g} and rank {other} "
                    f"by {min(at_line, default=1):.5g}{quote_site(line)}. If that clips them, they "
                    "must be reduced first, and the norm must cover the shards or stages of all ranks",
                )
    return reasons


class _Pending(NamedTuple):
    """The memory that an asynchronous collective is to fill."""

    span: range  # of bytes in its storage
    op: str
    line: str


class CollectiveWatcher:
    """Notes the program's own collectives that cut a gradient off, or are not waited for.

    Whether an early use sees the old values or the new is a matter of timing, so a run that computes
    the right numbers proves nothing. Any wait counts for all collectives, as on NCCL's stream.
    """

    def __init__(self) -> None:
        self.misuses: dict[str, str] = {}  # in words, by the name of the collective's op
        self._pending = weakref.WeakKeyDictionary[torch.UntypedStorage, list[_Pending]]()

    @contextmanager
    def watching(self) -> Iterator[None]:
        def counting_as_a_wait(method: Callable[..., Any]) -> Callable[..., Any]:
            def wait(*args: Any, **kwargs: Any) -> Any:
                self._pending.clear()
                return method(*args, **kwargs)

            return wait

        with ExitStack() as stack:
            for name in ("wait", "is_completed", "get_future"):
                stack.enter_context(
                    patched(dist.Work, name, counting_as_a_wait(getattr(dist.Work, name)))
                )
            yield

    def note_call(self, op: Overload, args: Args, kwargs: Kwargs) -> None:
        if op.namespace == "c10d":
            if schemas.stem(op) != "send" and _is_called_by_the_program():
                self._note_lost_gradient(op, args)
                for tensor in tensors_in(args[0]):
                    if storage_of(tensor) is not None:
                        pending = _Pending(_span(tensor), str(op), current_line())
                        self._pending.setdefault(storage_of(tensor), []).append(pending)
        elif self._pending and not facts_of(op).aliases and not facts_of(op).reads_no_values:
            for tensor in tensors_in((args, kwargs)):
                self._note_use(tensor)

    def _note_lost_gradient(self, op: Overload, args: Args) -> None:
        """Autograd does not follow a collective from its input, the second argument, to its output."""
        is_out_of_place = re.search("gather|alltoall|scatter", schemas.stem(op))
        inputs = tensors_in(args[1]) if is_out_of_place and torch.is_grad_enabled() else []
        if any(tensor.grad_fn is not None and tensor.numel() > 1 for tensor in inputs):
            self.misuses.setdefault(
                str(op),
                f"the collective{quote_site(current_line())} passes no gradient back to its input, "
                "which needs one. Use that of torch.distributed.nn.functional, or detach() the input",
            )

    def _note_use(self, tensor: torch.Tensor) -> None:
        storage = storage_of(tensor)
        if storage is None or storage not in self._pending:
            return
        used = _span(raw_local(tensor) if is_dtensor(tensor) else tensor)
        for span, op, line in self._pending[storage]:
            if max(span.start, used.start) < min(span.stop, used.stop):
                self.misuses.setdefault(
                    op,
                    f"the result of the collective{quote_site(line)} is used"
                    f"{quote_site(current_line())} before any wait(), so its values depend on timing",
                )


def _span(tensor: torch.Tensor) -> range:
    start, size = int(tensor.storage_offset()), tensor.dtype.itemsize
    count = storage_span(tensor.shape, tensor.stride())
    return range(start * size, (start + count) * size)


def _is_called_by_the_program() -> bool:
    """Whether the program itself called a function of torch.distributed. DDP and others wait in C++."""
    outermost = ""
    for frame, _ in traceback.walk_stack(None):
        filename = frame.f_code.co_filename
        if filename.startswith(TORCH_FOLDER):
            outermost = filename
        elif not filename.startswith(OUR_FOLDER):
            break
    return outermost.endswith(("distributed_c10d.py", "c10d_logger.py"))


class ShardWatcher:
    """Notes the calls that take the local tensor of a feature shard for the full tensor.

    A column-parallel layer hands on such a tensor. To cut it in two, as for a fused gate, or to take
    its softmax, then gives another result than in the whole model.
    """

    def __init__(self) -> None:
        self.uses: dict[str, str] = {}  # in words, by the name of the op
        # By storage: over how many elements the sharded dim stretches, which no view changes.
        self._extents: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )

    def note_call(self, op: Overload, args: Args, kwargs: Kwargs, result: Tree) -> None:
        if is_dtensor(result):
            if not facts_of(op).aliases and not facts_of(op).written and not in_backward():
                self._note_result(result)
            return
        if not self._extents or not args or is_dtensor(args[0]):
            return
        tensor, storage = args[0], storage_of(args[0])
        if storage is None or storage not in self._extents or not tensor.requires_grad:
            return
        extent = self._extents[storage]
        if facts_of(op).pointwise:  # such as an activation
            if storage_of(result) is not None and result.stride() == tensor.stride():
                self._extents[storage_of(result)] = extent
            return
        dims = [d for d in range(tensor.ndim) if tensor.size(d) * tensor.stride(d) == extent]
        # With several, one has size 1, as for a single head, and that may be the sharded one.
        if len(dims) == 1 and dims[0] in _dims_crossed(op, args, kwargs, result):
            self.uses.setdefault(
                str(op),
                f"the call{quote_site(current_line())} works across a dim of which each rank holds only "
                "a shard. Gather that first, or for a fused layer, shard each of its parts by itself",
            )

    def _note_result(self, dtensor: Any) -> None:
        local, last = raw_local(dtensor), dtensor.ndim - 1
        is_sharded = last > 0 and any(placement.is_shard(last) for placement in dtensor.placements)
        if is_sharded and storage_of(local) is not None and local.size(-1) < dtensor.size(-1):
            self._extents[storage_of(local)] = local.size(-1) * local.stride(-1)


def _dims_crossed(op: Overload, args: Args, kwargs: Kwargs, result: Tree) -> Sequence[int]:
    """The dims of its first input that the call cuts, or normalises over."""
    stem, tensor = schemas.stem(op), args[0]
    if stem in ("native_layer_norm", "_fused_rms_norm"):
        return range(tensor.ndim - len(args[1]), tensor.ndim)
    cuts = stem in ("split", "split_with_sizes", "slice", "select", "unbind")
    normalises = stem in ("_softmax", "_log_softmax")
    if normalises or (cuts and tensors_in(result)[0].shape != tensor.shape):
        return [schemas.named_arguments(op, args, kwargs)["dim"] % tensor.ndim]
    return []
