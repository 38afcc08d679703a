"""The sample: a call that has been run once, what that run revealed, and a way to make the call on
other tensors.
"""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..text import stable_text
from ..torchapi import schemas
from ..torchapi.modes import Mode
from ..torchapi.schemas import Overload, python_kernel
from ..torchapi.trees import (
    Args,
    Kwargs,
    Tree,
    leaves,
    outputs_in,
    replace,
    result_leaves,
    tensors_in,
    unreadable_in,
)
from . import kernels
from .call import Call, Program, ProgramWriter, Ref, Transcript, refs_in
from .copies import is_dense, same_values, snapshot, widened
from .facts import ROLES, coarsest_eps, facts_of, is_half, is_inexact, role_of, size_parameter
from .kernels import CheckedKernels
from .trace import (
    MAX_OUTPUT_ELEMENTS,
    OutsideState,
    OutsideWatcher,
    Trace,
    calls_inside,
    record_trace,
    too_large_error,
)


class OutputMeta(NamedTuple):
    """The shape and dtype of one output."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Traits:
    """What one run of a call reveals about it, and so which trials it can take."""

    outputs: tuple[OutputMeta, ...] = ()
    roles: tuple[str, ...] = ()  # what each input holds: one of `facts.ROLES`
    scalars: tuple[float, ...] = ()  # numbers in the arguments, where behaviour may change
    ignored_indices: tuple[int, ...] = ()  # an index that stands for none, as `ignore_index` does
    out_arguments: tuple[
        tuple[int, int], ...
    ] = ()  # each output that is an `out=` input, and which
    written_outputs: tuple[tuple[int, int], ...] = ()  # the same for the inputs of in-place ops too
    eps: float = 0.0  # of the coarsest floating-point type that the call touches
    casts_to_half: bool = False  # whether it asks for half precision itself
    ops: tuple[schemas.Overload, ...] = ()  # its aten calls, in order
    takes_non_finite: bool = False  # whether its kernels are of kinds that are safe on NaN and inf
    ends_in_sizes: bool = False  # whether only its last aten call is told the output's shape
    has_unsafe_kernel: bool = False  # whether a kernel needs its inputs checked first
    fails_kernel_check: bool = False  # whether even the sample's own call fails a general check
    compiles: bool = False  # whether it calls a function under torch.compile
    unreadable_results: tuple[str, ...] = ()  # the types of the results that cannot be compared
    random: bool = False  # whether it draws random numbers
    untestable: str = ""  # why there is nothing to compare, if so

    @property
    def resizable(self) -> bool:
        """False if an input holds values that are only safe with the sample's own shapes."""
        return not {"fixed", "unchecked"} & set(self.roles)


def _takes_sizes(call: Call) -> bool:
    result = call.result
    return isinstance(result, torch.Tensor) and bool(
        size_parameter(call.op, call.args, call.kwargs, result.shape)
    )


def _roles(calls: Sequence[Call], inputs: Sequence[torch.Tensor]) -> tuple[str, ...]:
    roles = ["data"] * len(inputs)
    origins = {id(tensor): {i} for i, tensor in enumerate(inputs)}
    for call in calls:
        feeding: set[int] = set()
        for name, value in call.arguments_with_tensors.items():
            for tensor in tensors_in(value):
                role = role_of(call.op, name, tensor)
                for i in origins.get(id(tensor), ()):
                    if role == "data":
                        feeding.add(i)
                    roles[i] = max(roles[i], role, key=ROLES.index)
        # Follow a tensor through views and integer arithmetic, but not into argmax and its like.
        if facts_of(call.op).copies:
            carried = feeding
        elif schemas.has_tag(call.op, "pointwise"):
            carried = {i for i in feeding if not is_inexact(inputs[i].dtype)}
        else:
            carried = set()
        for tensor in tensors_in(call.result):
            origins.setdefault(id(tensor), set()).update(
                i for i in carried if is_inexact(inputs[i].dtype) == is_inexact(tensor.dtype)
            )
    pairs = zip(roles, inputs, strict=True)
    return tuple("data" if tensor.dtype == torch.bool else role for role, tensor in pairs)


def _scalars(calls: Sequence[Call]) -> tuple[float, ...]:
    found: set[float] = set()
    for call in calls:
        named = call.arguments_with_tensors
        for parameter in schemas.parameters(call.op):
            if re.search("number|float|Tensor", parameter.type):
                found.update(v for v in leaves(named[parameter.name]) if type(v) in (int, float))
    return tuple(sorted(v for v in found if math.isfinite(v) and v not in (0, 1))[:16])


def _ignored_indices(calls: Sequence[Call]) -> tuple[int, ...]:
    named = [call.arguments_with_tensors for call in calls]
    found = {each["ignore_index"] for each in named if "ignore_index" in each}
    found |= {each["padding_idx"] for each in named if (each.get("padding_idx") or -1) >= 0}
    # Any other index of the call would be out of range with such a value.
    return tuple(found) if len(found) == 1 else ()


def _out_arguments(
    calls: Sequence[Call], inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> tuple[tuple[int, int], ...]:
    buffers = {
        id(t) for call in calls if schemas.writes_out(call.op) for t in tensors_in(call.result)
    }
    pairs = itertools.product(enumerate(outputs), enumerate(inputs))
    return tuple((k, i) for (k, made), (i, given) in pairs if made is given and id(made) in buffers)


def _written_outputs(
    calls: Sequence[Call], inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> tuple[tuple[int, int], ...]:
    """An op that only changes a view, such as `t_`, may change the placement with it."""
    writing = [
        call for call in calls if facts_of(call.op).written and not facts_of(call.op).aliases
    ]
    written = {
        id(t) for call in writing for t in schemas.written_tensors(call.op, *call.args_and_kwargs)
    }
    pairs = itertools.product(enumerate(outputs), enumerate(inputs))
    return tuple((k, i) for (k, made), (i, given) in pairs if made is given and id(made) in written)


def _casts_to_integer(call: Call) -> bool:
    """Which is undefined for NaN and inf."""
    dtype = call.kwargs.get("dtype")
    return dtype not in (None, torch.bool) and not is_inexact(dtype)


def _casts_to_half(call: Call) -> bool:
    dtypes = [leaf for leaf in leaves((call.args, call.kwargs)) if isinstance(leaf, torch.dtype)]
    return bool(refs_in(call.args)) and any(map(is_half, dtypes))


def read_traits(
    trace: Trace,
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    untestable: str,
) -> Traits:
    calls = trace.calls
    inner = calls
    if not untestable:
        inner = [each for call in calls for each in calls_inside(call)]
    both = list({id(call): call for call in (*calls, *inner)}.values())
    dtypes = {t.dtype for t in [*inputs, *tensors_in([call.result for call in both])]}
    roles = _roles(both, inputs)
    told_sizes = [] if untestable else [i for i, call in enumerate(calls) if _takes_sizes(call)]
    return Traits(
        outputs=tuple(OutputMeta(tuple(t.shape), t.dtype) for t in outputs if not t.is_nested),
        roles=roles,
        scalars=_scalars(both),
        out_arguments=_out_arguments(calls, inputs, outputs),
        written_outputs=_written_outputs(calls, inputs, outputs),
        ignored_indices=_ignored_indices(inner),
        eps=coarsest_eps(dtypes, default=0.0),
        casts_to_half=any(map(_casts_to_half, both)),
        ops=tuple(call.op for call in calls),
        takes_non_finite=all(
            facts_of(call.op).takes_non_finite and not _casts_to_integer(call) for call in inner
        ),
        ends_in_sizes=len(outputs) == 1 and told_sizes == [len(calls) - 1],
        has_unsafe_kernel=any(kernels.needs_checking(call.op) for call in calls)
        or any(map(kernels.on_accelerator, inputs)),
        fails_kernel_check=trace.fails_kernel_check,
        compiles=trace.compiles,
        unreadable_results=tuple(unreadable_in(trace.result)),
        random=bool(trace.random),
        untestable=untestable,
    )


Tensors = Sequence[torch.Tensor]
Function = Callable[[Tensors], Tree]

_NOTHING = OutsideState()
_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "complex": "c", "uint": "u", "int": "i"}


def show_tensor(dtype: torch.dtype, shape: Sequence[int]) -> str:
    name = str(dtype).removeprefix("torch.")
    for long, short in _SHORT_DTYPES.items():
        name = name.replace(long, short)
    return f"{name}[{','.join(map(str, shape))}]"


@dataclass(frozen=True, eq=False)
class Sample:
    """A call that has been run once: its tensors, and a way to make it again on others."""

    name: str  # of the aten op, or else of the function
    args: str  # the non-tensor arguments, as text
    tensors: tuple[torch.Tensor, ...]  # never handed to the op or to the user
    program: Program  # the torch calls that it makes
    is_one_aten_call: bool = False  # the program is one aten call, whose tensors are all inputs
    autograd: tuple[str, ...] = ()  # for each input "", "leaf" or "inner"; empty if none needs it
    mutated: tuple[int, ...] = ()  # the inputs that the call writes to
    # The names of the last inputs, which are a module's own: replicated, and not in the table.
    state: tuple[str, ...] = ()
    function: Function | None = None  # the user's own call, which the program only imitates
    outside: OutsideState = _NOTHING  # what `function` changes though it is no input
    has_reference: bool = False  # whether `function` only says what `parallel` is meant to do
    parallel: Function | None = None  # the call that the ranks make, if it needs DTensors
    known_traits: Traits | None = None  # None in an old saved table, which has to run it again

    @functools.cached_property
    def traits(self) -> Traits:
        return self.known_traits or capture_sample(self.program, self.tensors, self.autograd).traits

    @property
    def placed_count(self) -> int:
        """How many inputs the table gives placements for."""
        return len(self.tensors) - len(self.state)

    @property
    def arguments_text(self) -> str:
        """The tensors and the other arguments, as between a call's brackets."""
        return ", ".join(filter(None, (self.shapes, self.args)))

    @property
    def shardable_dims(self) -> int:
        """How many dims a shard could cut. Samples with more show more rules."""
        return sum(n > 1 for tensor in self.tensors for n in tensor.shape)

    @functools.cached_property
    def shapes(self) -> str:
        tensors = self.tensors[: self.placed_count]
        return ", ".join(show_tensor(t.dtype, () if t.is_nested else t.shape) for t in tensors)

    @property
    def is_random(self) -> bool:
        """It runs nothing, so it can be asked of a loaded sample whose op this process lacks."""
        return self.known_traits is not None and self.known_traits.random

    @property
    def op(self) -> schemas.Overload:
        """Of a sample that is one aten call, as are `slots` and `output_slots`."""
        return self.program.calls[0].function

    @functools.cached_property
    def slots(self) -> tuple[int, ...]:
        """For each tensor argument of the aten call, which input it is."""
        call = self.program.calls[0]
        return tuple(ref.number for ref in leaves((call.args, call.kwargs)) if isinstance(ref, Ref))

    @functools.cached_property
    def output_slots(self) -> tuple[int, ...]:
        """For each output, which of the aten call's results it is."""
        return tuple(map(self.program.calls[0].results.index, self.program.outputs))

    def aten_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        call = self.program.calls[0]
        arguments: tuple[Any, Any] = (call.args, call.kwargs)
        arguments = replace(arguments, Ref, lambda ref: self.tensors[ref.number])
        return arguments

    def prepare(self, tensors: Tensors) -> list[torch.Tensor]:
        """Inputs that the call is free to write to and to differentiate."""
        if self._is_one_builtin_op and not self.mutated:
            return list(tensors)
        # A function may write only on some values or shapes, as `cov` does on one observation.
        own = [t.clone() if t.is_contiguous() else snapshot(t) for t in tensors]
        return with_autograd(own, self.autograd)

    @functools.cached_property
    def _is_one_builtin_op(self) -> bool:
        return self.is_one_aten_call and self.program.calls[0].name.startswith("torch.ops.aten.")

    def call(self, prepared: Tensors, function: Function | None = None) -> Tree:
        """What the call returns on plain tensors."""
        if not self.outside:
            return (function or self.function or self.program)(prepared)
        try:
            result = (function or self.function or self.program)(prepared)
            # Restoring the state must not change a result that is a view of it.
            if result is None:
                return None
            return replace(result_leaves(result), torch.Tensor, torch.clone)
        finally:
            self.outside.restore()

    def outputs_of(self, result: Tree, inputs: Tensors) -> list[torch.Tensor]:
        return _outputs(result, inputs, self.mutated)

    def kernel_checks(self) -> AbstractContextManager[object]:
        return (
            CheckedKernels(self.traits.fails_kernel_check)
            if self.traits.has_unsafe_kernel
            else nullcontext()
        )

    def run(self, tensors: Tensors, function: Function | None = None) -> list[torch.Tensor]:
        """The outputs of the call on plain tensors, which stay as they are."""
        prepared = self.prepare(tensors)
        function = function or (self.program if self.is_one_aten_call else None)
        if not self.traits.has_unsafe_kernel:
            return self.outputs_of(self.call(prepared, function), prepared)
        with self.kernel_checks():
            return self.outputs_of(self.call(prepared, function), prepared)

    def program_for(self, tensors: Tensors) -> Program:
        """The calls that the function makes on other values of the same shapes."""
        same = not self.program.reads_values or all(map(same_values, tensors, self.tensors))
        return self.program if same else self.with_tensors(tensors).program

    def with_tensors(self, tensors: Tensors, function: Function | None = None) -> "Sample":
        """The same call, or this function in its place, captured anew on other tensors."""
        function = function or (
            self.program if self.is_one_aten_call else self.function or self.program
        )
        autograd = [
            kind if is_inexact(t.dtype) else ""
            for kind, t in zip(self.autograd, tensors, strict=False)
        ]
        sample = capture_sample(
            function,
            tensors,
            autograd,
            self.name,
            self.args,
            strict=not self.traits.fails_kernel_check,
            whole=self.has_reference,
        )
        return dataclasses.replace(
            sample, state=self.state, has_reference=self.has_reference, parallel=self.parallel
        )


def with_autograd(tensors: Tensors, autograd: Sequence[str]) -> list[torch.Tensor]:
    made = list(tensors)
    for i, kind in enumerate(autograd):
        if kind:
            made[i] = made[i].detach().requires_grad_()
        if kind == "inner":
            made[i] = made[i].clone()
    return made


def show_arguments(args: Args, kwargs: Kwargs) -> str:
    def is_plain(value: object) -> bool:
        return not any(isinstance(leaf, (Ref, torch.Tensor)) for leaf in leaves(value))

    named = [f"{name}={value!r}" for name, value in kwargs.items() if is_plain(value)]
    text = ", ".join([*(repr(value) for value in args if is_plain(value)), *named])
    return stable_text(text)


def _why_untestable(first: Trace, inputs: Tensors, outputs: Tensors, repeats: bool) -> str:
    if not inputs:
        return "the call takes no tensor, so there is nothing to place"
    if not outputs:
        returned = [*result_leaves(first.result), first.result][0]
        return f"the call returns {type(returned).__name__}, not a tensor"
    if not all(map(is_dense, [*inputs, *outputs])):
        return "sparse, nested and quantized tensors have no placements"
    if first.random:
        return f"the result is random ({first.random}), so there is nothing to compare with"
    dynamic = any(schemas.has_tag(call.op, "dynamic_output_shape") for call in first.calls)
    if not dynamic and all(t.numel() == 0 for t in outputs):
        empty = "an input" if any(t.numel() == 0 for t in inputs) else "the output"
        return f"{empty} is empty, so every placement looks alike"
    if not repeats and first.uninitialised:
        return f"the result is uninitialised memory ({first.uninitialised})"
    return "" if repeats else "two runs give different results, so the op is random or has state"


def _random_op_for_other_values(trace: Trace) -> str:
    """An op that drew no random number for these values may for others, as rrelu does below zero."""
    for call in trace.calls:
        if not call.args or not schemas.has_tag(call.op, "nondeterministic_seeded"):
            continue
        (first, *others), kwargs = call.args_and_kwargs
        if not (isinstance(first, torch.Tensor) and first.is_floating_point() and first.numel()):
            continue
        negative = -1 - first.detach().abs()
        args, kwargs = replace((others, kwargs), torch.Tensor, snapshot)
        again = record_trace(
            functools.partial(call.op, negative, *args, **kwargs), [negative], Trace()
        )
        if again.random:
            return again.random
    return ""


def _aten_program(trace: Trace, inputs: Tensors, outputs: Tensors) -> Program:
    writer = ProgramWriter(inputs)
    for call in trace.calls:
        writer.add(call.op, writer.refer(call.args_and_kwargs), call.result)
    return writer.finish(outputs)


def _one_aten_call(trace: Trace, inputs: Tensors, outputs: Tensors) -> Program | None:
    if len(trace.calls) != 1 or not outputs:
        return None
    call, program = trace.calls[0], _aten_program(trace, inputs, outputs)
    is_clean = set(program.outputs) <= set(program.calls[0].results) and not program.constants
    return program if is_clean and call.tensors else None


def _first_run(
    function: Function, inputs: list[torch.Tensor], strict: bool
) -> tuple[Trace, OutsideState]:
    watcher = OutsideWatcher(inputs)
    trace = Trace(watcher=watcher, strict=strict)
    try:
        with watcher.watching_gradients_and_steps():
            record_trace(lambda: function(inputs), inputs, trace)
    finally:
        outside = watcher.changed_state()
        outside.restore()
    return trace, outside


def _second_run(
    function: Function,
    fresh: Callable[[], list[torch.Tensor]],
    mutated: Sequence[int],
    outside: OutsideState,
) -> tuple[list[torch.Tensor], Program | None]:
    """The outputs again, with other values in fresh memory; and the torch calls that give them,
    if those can be written down."""
    inputs = fresh()
    try:
        transcript = Transcript(inputs)
        result = record_trace(
            lambda: transcript.watch(function, inputs), inputs, Trace(), poison=1
        ).result
        outputs = _outputs(result, inputs, mutated)
        return outputs, transcript.writer.finish(outputs)
    except TypeError:  # a transform; or a list of tensors that torch misreads under a watcher
        outside.restore()
        inputs = fresh()
        result = record_trace(lambda: function(inputs), inputs, Trace(), poison=1).result
        return _outputs(result, inputs, mutated), None
    finally:
        outside.restore()


def _outputs(result: Tree, inputs: Tensors, mutated: Sequence[int]) -> list[torch.Tensor]:
    """A call that returns nothing gives the inputs that it writes to."""
    return [inputs[i] for i in mutated] if result is None else outputs_in(result)


def capture_sample(
    function: Function,
    tensors: Tensors,
    autograd: Sequence[str] = (),
    name: str = "",
    args: str = "",
    *,
    strict: bool = False,
    whole: bool = False,
) -> Sample:
    """Run the call twice to learn what it is. Whatever it raises reaches the caller.

    `strict` refuses a call that might crash, and `whole` keeps it a function even if it makes
    just one aten call.
    """
    tensors = tuple(map(snapshot, tensors))

    def fresh() -> list[torch.Tensor]:
        return with_autograd(list(map(snapshot, tensors)), autograd)

    inputs = fresh()
    writes = [schemas.write_count(t) for t in inputs]
    first, outside = _first_run(function, inputs, strict)
    # An op on a list of tensors counts no write, and may leave these values as they were.
    declared = {
        id(t)
        for call in first.calls
        for t in schemas.written_tensors(call.op, *call.args_and_kwargs)
    }
    mutated = tuple(
        i
        for i, t in enumerate(inputs)
        if id(t) in declared
        or schemas.write_count(t) != writes[i]
        or not same_values(t, tensors[i])
    )
    outputs = _outputs(first.result, inputs, mutated)
    count = sum(t.numel() for t in outputs if is_dense(t))
    if count > MAX_OUTPUT_ELEMENTS:
        raise too_large_error(f"The output of {name or 'the call'}", count, MAX_OUTPUT_ELEMENTS)
    repeated, written = _second_run(function, fresh, mutated, outside)
    whole = whole or first.compiles
    aten = None
    if not whole and not (written and written.reads_values):  # or its arguments depend on the data
        aten = _one_aten_call(first, inputs, outputs)
    # A call that takes a function cannot be saved, and then the aten calls serve.
    program = aten or (written if written and not written.is_opaque else None)
    first.random = first.random or _random_op_for_other_values(first)
    repeats = len(repeated) == len(outputs) and all(map(same_values, outputs, repeated))
    traits = read_traits(first, inputs, outputs, _why_untestable(first, tensors, outputs, repeats))
    if len(first.calls) == 1 and not whole and not (program and program.reads_values):
        name = str(first.calls[0].op)
    if aten:
        call = aten.calls[0]
        names = [parameter.name for parameter in schemas.parameters(call.function)]
        args = show_arguments((), {**dict(zip(names, call.args, strict=False)), **call.kwargs})
    return Sample(
        name,
        args,
        tensors,
        program or _aten_program(first, inputs, outputs),
        is_one_aten_call=aten is not None,
        autograd=tuple(autograd) if any(autograd) and not aten else (),
        mutated=mutated,
        function=function,
        outside=outside,
        known_traits=traits,
    )


def refused_sample(name: str, args: str, tensors: Tensors, reason: str) -> Sample:
    """A call that could not be captured, kept so that the table can say why."""
    kept = tuple(map(snapshot, tensors))
    return Sample(name, args, kept, Program((), ()), known_traits=Traits(untestable=reason))


def as_aten_call(sample: Sample, every_output: bool = False) -> Sample:
    """For a sample that is one aten call: the same with that call's own tensors, in its order."""
    call = sample.program.calls[0]
    if sample.slots == tuple(range(len(sample.tensors))) and (
        sample.program.returns_last_result or not every_output
    ):
        return dataclasses.replace(sample, function=None)
    kept = None if every_output else sample.output_slots
    return sample_of_aten_call(Call.of(call.function, *sample.aten_arguments()), kept)


def sample_of_aten_call(call: Call, kept: Sequence[int] | None = None) -> Sample:
    """The sample of a call of an overload. `kept` are the positions of the results that count."""
    function: Function = call.function if kept is None else with_only_results(call.function, kept)
    return capture_sample(function, call.tensors, name=str(call.callee))


def with_only_results(function: Function, kept: Sequence[int]) -> Function:
    def call(tensors: Tensors) -> list[Any]:
        results = list(leaves(function(tensors)))
        return [results[k] for k in kept]

    return call


class _InFloat32(Mode):
    """Gives each aten call float32 in the place of half precision."""

    def __torch_dispatch__(
        self, op: Overload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        args, kwargs = widened((args, kwargs or {}), torch.float32)
        tensors = tensors_in((args, kwargs))
        kernel = python_kernel(op, tensors[0].device.type) if tensors else None
        if kernel is None:
            return op(*args, **kwargs)
        with self:  # a custom op has casts of its own
            return kernel(*args, **kwargs)


class _WideSample(Sample):
    """A sample whose plain calls run under `_InFloat32`."""

    def run(self, tensors: Tensors, function: Function | None = None) -> list[torch.Tensor]:
        with _InFloat32():
            return super().run(widened(tensors, torch.float32), function)


def without_half_precision(sample: Sample) -> Sample | None:
    """None unless the call casts to half precision, which wider inputs would not change."""
    if isinstance(sample, _WideSample) or not sample.traits.casts_to_half or sample.outside:
        return None
    fields = {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    return _WideSample(**fields)
