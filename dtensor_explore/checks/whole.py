"""Running the whole module beside the ranks' logs, step by step. It has a process of its own.

Its optimizer gets the ranks' gradients once those have been found right, and its next step starts
from their parameters. So rounding does not pile up, and each step is judged on its own.
"""

import dataclasses
import functools
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..compare.arrays import Expected, largest_value, typical_magnitude
from ..compare.noise import NoiseMeter
from ..compare.pieces import compare_replicas
from ..errors import ExploreError, describe
from ..placements.pieces import to_array, to_tensor
from ..text import quote_site
from ..torchapi.modes import unwatched
from ..torchapi.portable import InFloat32
from ..torchapi.sites import line_of_error
from .comparing import (
    Comparer,
    ParameterMatch,
    ParameterMatcher,
    Saved,
    can_be_joined,
    pieces_of,
    with_status,
)
from .on_ranks import RankLog, half_precision_on_ranks
from .plan import Plan, PlanChanges
from .records import OK, UNCHECKED, WRONG, Compared, Difference
from .training import (
    AT_MODULES,
    GRADIENT,
    LOSS,
    OUTPUT,
    PARAMETER,
    START,
    USED_GRADIENT,
    Key,
    ModuleCall,
    Training,
)

Tensors = dict[str, torch.Tensor]  # by the name of a parameter or buffer


class WholeComparison(NamedTuple):
    """One run of the ranks, compared with the whole module."""

    compared: list[Compared]  # in the order of events
    parameters: dict[str, ParameterMatch]
    callers: dict[ModuleCall, ModuleCall]
    ties: set[tuple[str, str]]  # the whole module's pairs of names for one parameter
    taken_from: dict[str, Any]  # for each weight on the meta device, the ranks and their reading
    zero_parameters: list[str]  # those that start as all zeros
    # The weights taken from equal shards, and whether those are DTensors.
    equal_shards: dict[str, bool]


@contextmanager
def _running_whole(plan: Plan) -> Iterator[None]:
    """Around the user's code, where it runs without `parallelize`."""
    try:
        with InFloat32() if plan.in_float32 else nullcontext():
            yield
    except ExploreError:
        raise
    except Exception as error:
        what = "step, with mesh=None," if plan.step else "loss"
        raise ExploreError(
            f"The module, the {what} and the optimizer must also run without parallelize, for the "
            f"result to compare with, but there they raise {describe(error)}"
            f"{quote_site(line_of_error(error))}"
        ) from error


def _whole_training(plan: Plan) -> Training:
    """Tensors on the meta device become zeros."""
    torch.compiler.set_stance("force_eager")
    with _running_whole(plan):
        module = plan.new_module()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_meta:
            zeros = torch.zeros(tensor.shape, dtype=tensor.dtype, device=plan.device)
            if isinstance(tensor, nn.Parameter):
                zeros = nn.Parameter(zeros, tensor.requires_grad)
            vars(zeros).update(vars(tensor))
            torch.utils.swap_tensors(tensor, zeros)  # in place, so that ties stay
    return Training(plan, module, lambda tensor: tensor.detach().to_dense().clone())


def first_pass(plan: Plan) -> PlanChanges:
    """The fields of the plan that only running the module can tell."""
    training = _whole_training(plan)
    before = _generator_states()
    with _running_whole(plan):
        noted = training.run_passes(plan.inputs_of(None))
        draws = before != _generator_states()
        training.new_optimizer()
    if not plan.step and not any(key.kind in (OUTPUT, LOSS) and not key.name for key in noted):
        raise ExploreError(
            "The module returns no tensor that could be compared. Give loss= to make one."
        )
    return {"output_sizes": training.output_sizes, "without_randomness": draws}


def _generator_states() -> list[Any]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ()
    _, words, *rest = np.random.get_state()
    states = [*(tensor.numpy() for tensor in (torch.get_rng_state(), *on_gpus)), np.asarray(words)]
    return [random.getstate(), rest, *(state.tobytes() for state in states)]


def compare_with_whole(
    plan: Plan, logs: Sequence[RankLog], indices: Sequence[Saved] | None, may_ask: bool
) -> WholeComparison | None:
    """None asks for `indices`, which some parameter needs to be found by."""
    warnings.simplefilter("ignore")  # the first pass has given the user's; the rest are of probes
    lockstep = _Lockstep(plan, logs)
    whole = lockstep.whole
    offsets, count = {}, 0
    for parameter in whole.module.parameters():
        offsets[id(parameter)], count = count, count + parameter.numel()
    by_name = {name: offsets[id(parameter)] for name, parameter in whole.parameters.items()}

    compared = lockstep.take_weights(
        [n for n in whole.parameters | whole.buffers if n in plan.on_meta]
    )
    matcher = ParameterMatcher(plan, logs, whole.parameters, by_name, indices)
    if matcher.needs_indices and may_ask and not plan.on_meta:
        return None
    if plan.fills_zeros:  # the plan may have set them to zero again
        for name, match in matcher.matches.items():
            pieces = pieces_of([log.start for log in logs], Key(START, name), plan)
            if match.found_by == "changed" and pieces and not any(a.any() for a in pieces.arrays):
                whole.parameters[name].detach().zero_()
    zeros = [name for name, p in whole.parameters.items() if p.numel() and not p.any()]

    for step in range(plan.steps):
        if any(item.is_result and item.status == WRONG for item in compared):
            break  # later steps start from other parameters
        if any(item.key.kind == START for item in compared):
            unrun = Compared(0, Key(OUTPUT, ""), True, OK)
            compared.append(with_status(unrun, UNCHECKED, "the whole module could not be run"))
            break
        compared += lockstep.compare_step(
            Comparer(plan, logs, matcher, step, whole.callers), matcher, step
        )
    compared += _draws_that_ranks_lack(whole, logs)
    return WholeComparison(
        compared,
        matcher.matches,
        whole.callers,
        whole.ties(),
        lockstep.taken_from,
        zeros,
        lockstep.equal_shards,
    )


def _draws_that_ranks_lack(whole: Training, logs: Sequence[RankLog]) -> list[Compared]:
    """With its randomness taken out, a module may agree with one that never drops anything."""
    drawing = {name for log in logs for name in log.drawing_modules}
    called = {"", *(name for log in logs for name, count in log.steps[0].calls.items() if count)}
    lacking = (whole.drawing_modules & called) - drawing
    if not lacking:
        return []
    innermost = max(sorted(lacking), key=len)
    where = f" in `{innermost}`" if innermost else ""
    why = f"the whole module draws random numbers{where}, as dropout does, and no rank does"
    return [with_status(Compared(0, Key(OUTPUT, ""), True, OK), UNCHECKED, why)]


class _Lockstep:
    """The whole module and its optimizer, and a second copy on which rounding is measured."""

    def __init__(self, plan: Plan, logs: Sequence[RankLog]) -> None:
        self._plan, self._logs = plan, logs
        self.whole = _whole_training(plan)
        with _running_whole(plan):
            self._optimizer = self.whole.new_optimizer()
        # For each step so far, the state that it began with and the optimizer's gradients.
        self._history: list[tuple[Tensors, Tensors]] = []
        self.taken_from: dict[str, Any] = {}
        self.equal_shards: dict[str, bool] = {}
        self._coarsest = half_precision_on_ranks(logs) or torch.float64

    @functools.cached_property
    def _second(self) -> Training:
        with unwatched():  # it is first needed inside a probe, which must not disturb `build`
            return _whole_training(self._plan)

    def take_weights(self, names: Sequence[str]) -> list[Compared]:
        """Give the whole module the ranks' weights. Returns those that it cannot take."""
        plan, failed, state = self._plan, [], self.whole.parameters | self.whole.buffers
        for name in names:
            key, tensor = Key(START, name), state[name]
            users = [r for r, log in enumerate(self._logs) if log.steps[0].calls[key.module]]
            starts = [log.start for log in self._logs]
            pieces = pieces_of(starts, key, plan, users if plan.step and users else None)
            blank = Compared(0, key, True, OK, shape=tuple(tensor.shape))
            readings = pieces.readings(tensor.shape) if pieces else []
            if pieces is None or not readings:
                why = "the ranks' pieces do not make it up, so the whole module has no weights"
                failed.append(with_status(blank, UNCHECKED, why))
                continue
            taken = to_tensor(pieces.whole(readings[0]), tensor)
            comparison = pieces.compare(readings[0], Expected(taken))
            if comparison.differs:
                first, second = (pieces.ranks[index] for index in comparison.pair or (0, 0))
                why = f"ranks {first} and {second} should hold replicas, but disagree"
                mend = "Draw or load the same values on the ranks that hold replicas."
                if pieces.first.mesh:
                    mend += (
                        " If DTensor's own random ops drew them, only a CPU mesh has this fault: "
                        "on GPUs, DTensor keeps the ranks' generators in step."
                    )
                how = Difference(why, mend, "replicas")
                failed.append(
                    dataclasses.replace(blank, status=WRONG, difference=how, ranks=(first, second))
                )
            if name in self.whole.parameters and pieces.has_equal_shards(readings[0]):
                self.equal_shards[name] = any(p.is_shard for p in pieces.first.layout)
            tensor.detach().copy_(taken)
            self.taken_from[name] = (pieces.ranks, pieces.free_placements(readings[0]))
        return failed

    def compare_step(
        self, comparer: Comparer, matcher: ParameterMatcher, step: int
    ) -> list[Compared]:
        state = {key.name: tensor for key, tensor in self.whole.note_start().items()}
        noted = self._passes(self.whole)
        meter = self._meter(lambda: self._passes(self._second, state), noted)
        own = self._compare_all(comparer, noted, meter, self.whole.unchanged)
        for key in self._only_on_ranks(step, noted, matcher):
            own[key] = comparer.compare(key, None, meter)
        for path, kind in self.whole.unreadable.items():
            key = Key(LOSS if self._plan.step else OUTPUT, "", path)
            own[key] = with_status(Compared(step, key, True, OK), UNCHECKED, f"it is a {kind}")
        if self._optimizer is not None:
            gradients = self._gradients_of_ranks(comparer, own)
            self._history.append((state, gradients))
            del meter, noted
            own |= self._compare_optimizer(comparer, own)
        for key, compared in own.items():
            if key.kind == PARAMETER and compared:
                parameter = self.whole.parameters[key.name].detach()
                theirs = comparer.as_ranks_have_it(compared, parameter)
                if theirs is not None:
                    parameter.copy_(theirs)
        return [item for item in own.values() if item is not None]

    def _passes(self, training: Training, state: Tensors | None = None) -> dict[Key, Any]:
        if state is not None:
            _load(training, state)
        inputs = self._plan.inputs_of(None)
        with _running_whole(self._plan):
            noted = training.run_passes(inputs)
        return _with_calls_joined(noted) if self._plan.step else noted

    def _meter(self, run: Any, noted: Mapping[Key, Any]) -> NoiseMeter:
        present: Any = {key: tensor for key, tensor in noted.items() if tensor is not None}
        return NoiseMeter(run, present, coarsest=self._coarsest)

    def _compare_all(
        self, comparer: Comparer, noted: Mapping[Key, Any], meter: NoiseMeter, unchanged: set[Key]
    ) -> dict[Key, Compared | None]:
        # A gradient that is zero but for rounding, as a key's bias has, is weighed against these.
        of_kind: dict[str, list[float]] = {GRADIENT: [], USED_GRADIENT: []}
        for key, tensor in noted.items():
            if key.kind in of_kind and tensor is not None:
                of_kind[key.kind].append(typical_magnitude(to_array(tensor.flatten()[:4096])))
        found = {}
        for key, tensor in noted.items():
            scale = float(np.median(of_kind.get(key.kind) or [0]))
            expected = None
            if tensor is not None:
                # A step's update may be far smaller than a typical parameter.
                is_computed = key.kind in (*AT_MODULES, GRADIENT, USED_GRADIENT)
                expected = Expected(tensor, meter, key, scale, of_long_sums=is_computed)
            found[key] = comparer.compare(key, expected, meter, key in unchanged)
        return found

    def _only_on_ranks(
        self, step: int, noted: Mapping[Key, Any], matcher: ParameterMatcher
    ) -> list[Key]:
        """The results that the whole module lacks: further outputs, and new parameters' gradients."""
        holders = {held for names in matcher.holders.values() for held in names}
        keys = [Key(GRADIENT, name) for name in matcher.only_on_ranks if name not in holders]
        returned = LOSS if self._plan.step else OUTPUT
        for log in self._logs:
            keys += [k for k in log.steps[step].pieces if k.kind == returned and not k.name]
        return [key for key in dict.fromkeys(keys) if key not in noted]

    def _gradients_of_ranks(
        self, comparer: Comparer, own: Mapping[Key, Compared | None]
    ) -> Tensors:
        gradients = {}
        for name, parameter in self.whole.parameters.items():
            compared = own.get(Key(GRADIENT, name))
            if compared is None or parameter.grad is None:
                continue
            theirs = comparer.as_ranks_have_it(compared, parameter)
            if theirs is not None and parameter.grad.is_sparse:
                gradients[name] = theirs.sparse_mask(parameter.grad.coalesce())
            elif theirs is not None:
                gradients[name] = theirs
        return gradients

    def _optimizer_step(
        self, training: Training, optimizer: torch.optim.Optimizer, gradients: Tensors
    ) -> Any:
        for name, gradient in gradients.items():
            training.parameters[name].grad = gradient.clone()
        with _running_whole(self._plan):
            return training.run_optimizer(optimizer)

    def _replay_optimizer(self) -> dict[Key, Any]:
        """The last step again, with a new optimizer that is first taken through the earlier ones."""
        with _running_whole(self._plan):
            optimizer = self._second.new_optimizer()
        for number, (state, gradients) in enumerate(self._history, 1):
            with unwatched() if number < len(self._history) else nullcontext():
                _load(self._second, state)
                for name, parameter in self._second.parameters.items():
                    parameter.grad = None
                    if parameter.requires_grad and name not in gradients:
                        self._passes(self._second)
                        break
                noted: dict[Key, Any] = self._optimizer_step(self._second, optimizer, gradients)
        return noted

    def _compare_optimizer(
        self, comparer: Comparer, of_passes: Mapping[Key, Compared | None]
    ) -> dict[Key, Compared | None]:
        noted = self._optimizer_step(self.whole, self._optimizer, self._history[-1][1])
        present: Any = {key: tensor for key, tensor in noted.items() if tensor is not None}
        stored = (log.start.get(Key(START, n)) for log in self._logs for n in log.parameter_names)
        coarsest = self._coarsest if any(p and p.dtype == self._coarsest for p in stored) else None
        meter = NoiseMeter(self._replay_optimizer, present, coarsest=coarsest or torch.float64)
        found: dict[Key, Compared | None] = {}
        for key, now in self._compare_all(comparer, noted, meter, set()).items():
            gradient = key._replace(kind=GRADIENT)
            before = of_passes.get(gradient)
            if key.kind == PARAMETER:
                found[key] = now
            elif before and now and (before.status, now.status) == (WRONG, OK):
                found[gradient] = dataclasses.replace(now, key=gradient)  # the optimizer reduces it
            elif before and now and (before.status, now.status) == (OK, WRONG):
                found[key] = now  # such as a wrong clip, which Adam's scaling would hide
        return found


def _load(training: Training, state: Tensors) -> None:
    for name, tensor in (training.parameters | training.buffers).items():
        if name in state and state[name].shape == tensor.shape:
            tensor.detach().copy_(state[name])


def _with_calls_joined(noted: Mapping[Key, Any]) -> dict[Key, Any]:
    """The tensors of a module's several calls as one, along dim 0, as if there were one batch."""
    calls: dict[Key, dict[int, Any]] = {}
    for key, tensor in noted.items():
        calls.setdefault(key._replace(call=0), {})[key.call] = tensor
    joined = {}
    for key, by_number in calls.items():
        tensors = [by_number[number] for number in sorted(by_number)]
        if len(tensors) == 1:
            joined[key] = tensors[0]
        elif can_be_joined([tensor.shape for tensor in tensors]):
            joined[key] = torch.cat(tensors)
    return joined


def replicas_with_randomness(
    plan: Plan, compared: Sequence[Compared], logs: Sequence[RankLog]
) -> list[Compared]:
    """Ranks that held replicas without randomness must still do so in a run that keeps it."""
    checked = []
    for item in compared:
        saved = [log.steps[item.step].pieces for log in logs]
        pieces = pieces_of(saved, item.key, plan, item.ranks) if item.status == OK else None
        reading = pieces and pieces.reading_with(item.free_placements)
        if pieces and reading and pieces.whole_shape(reading.layout) is not None:
            replicas = pieces.replicas(reading)
            # Each replica may lie on its own side of the right value, and the values are new.
            drift = 4 * item.allowed * max(item.largest, largest_value(replicas[0]))
            comparison = compare_replicas(replicas, pieces.first.dtype, drift)
            if comparison.differs:
                why = "ranks that should hold replicas disagree, as they draw different random numbers"
                mend = "Where ranks hold the same activations, their generators must be in the same state."
                how, error = Difference(why, mend, "replicas"), comparison.gap / (item.largest or 1)
                item = dataclasses.replace(item, status=WRONG, difference=how, error=error)
        checked.append(item)
    return checked
