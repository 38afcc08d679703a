"""Making any aten call on the CPU without taking the process down.

On pieces that do not fit together, a kernel that trusts its caller reads or writes out of bounds.
So such a call is first put to the op's meta kernel and, for a backward op, to its forward op. One
that they reject is refused, or made in a child process where its true outcome matters. One that
they cannot judge is tried in a child process first.

An op that torch runs only on GPUs gets a stand-in, which computes what the op means in the shapes
that its meta kernel gives. Outputs that only the GPU kernel reads, such as its random state, are zero.
"""

import faulthandler
import functools
import io
import math
import os
import re
import select
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import Refused, attempt, describe
from ..torchapi import schemas
from ..torchapi.convert import has_dtensor
from ..torchapi.modes import Mode, is_symbolic, unwatched
from ..torchapi.portable import attention, attention_backward, stand_in_kernel
from ..torchapi.sandbox import lend_cpu_kernel
from ..torchapi.schemas import Overload
from ..torchapi.trees import Args, Kwargs, Tree, replace, tensors_in
from .copies import is_dense
from .facts import facts_of

_PATIENCE_SECONDS = 60


class UnsafeCall(RuntimeError):
    """Raised in place of a call that could crash the process, or that crashed a child."""


def answer_of_child(function: Callable[[], bytes]) -> bytes:
    """What the function returns in a fork of this process; empty if it raises, crashes or hangs."""
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Python's, about forking beside threads
        child = os.fork()
    if not child:
        try:
            for crash in (signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, signal.SIGBUS):
                signal.signal(crash, signal.SIG_DFL)
            faulthandler.disable()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            torch.set_num_threads(1)  # the parent's thread pool did not come along
            with open(writing, "wb") as file:
                file.write(function())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as file:
        try:
            return file.read() if select.select([file], [], [], _PATIENCE_SECONDS)[0] else b""
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _saved_outcome(op: schemas.Overload, args: Args, kwargs: Kwargs) -> bytes:
    try:
        outcome = [op(*args, **kwargs), schemas.written_tensors(op, args, kwargs), ""]
    except Exception as error:
        outcome = [None, [], describe(error)]
    buffer = io.BytesIO()
    torch.save(outcome, buffer)
    return buffer.getvalue()


def survives_in_child(op: schemas.Overload, args: Args, kwargs: Kwargs) -> bool:
    return bool(answer_of_child(lambda: _saved_outcome(op, args, kwargs)))


def call_in_child(op: schemas.Overload, args: Args, kwargs: Kwargs) -> Tree:
    data = answer_of_child(lambda: _saved_outcome(op, args, kwargs))
    if not data:
        raise UnsafeCall(f"{op} crashes its process")
    result, written, error = torch.load(io.BytesIO(data), weights_only=True)
    if error:
        raise RuntimeError(error.removeprefix("RuntimeError: "))
    ours = dict(zip(map(id, written), schemas.written_tensors(op, args, kwargs), strict=True))
    for tensor in written:
        ours[id(tensor)].resize_as_(tensor).copy_(tensor)
    return replace(result, torch.Tensor, lambda tensor: ours.get(id(tensor), tensor))


def end_with_parent() -> None:
    """From now on, this process ends soon after its parent, even if that is killed."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


Named = dict[str, Any]  # a call's arguments, by the names in its schema


class KernelRequirement(NamedTuple):
    """What a kernel needs of its arguments, and does not check."""

    is_met: Callable[[str, Named], bool]  # gets the op's name too
    text: str


def _is_in_range(tensor: torch.Tensor, low: int, high: int) -> bool:
    return not tensor.numel() or bool(low <= tensor.min() and tensor.max() <= high)


def _one_value_for_each_channel(name: str, a: Named) -> bool:
    data = a["input"]
    vectors = [v for k, v in a.items() if re.match("weight|bias|running|save", k) and v is not None]
    sizes = {v.numel() for v in vectors} - ({0} if "backward" in name else set())
    whole = [v.shape for k, v in a.items() if k.startswith("grad_out")]
    return data.ndim > 1 and sizes <= {data.shape[1]} and all(s == data.shape for s in whole)


def _heads_agree(name: str, a: Named) -> bool:
    q = a["query"].shape
    k = a["key"].shape
    v = a["value"].shape
    mask = a.get("attn_mask")
    if 0 in (*q, *k, *v) or k[:-1] != v[:-1] or q[0] != k[0] or q[-1] != k[-1] or q[1] % k[1]:
        return False
    sizes = zip(
        reversed(() if mask is None else mask.shape), (k[-2], *reversed(q[:-1])), strict=False
    )
    saved = [a[key].shape[:3] for key in ("grad_out", "out", "logsumexp") if key in a]
    return all(size in (1, full) for size, full in sizes) and all(s == q[:3] for s in saved)


def _pivots_fit(name: str, a: Named) -> bool:
    factors, pivots = a["LD"], a["pivots"]
    if factors.ndim < 2 or a["B"].ndim < 2:
        return True  # the op itself refuses
    batch = torch.broadcast_shapes(factors.shape[:-2], a["B"].shape[:-2])
    paired = bool(((pivots < 0).sum(-1) % 2 == 0).all())
    same_batch = math.prod(batch) == math.prod(pivots.shape[:-1])
    return same_batch and paired and _is_in_range(pivots.abs(), 1, factors.shape[-1])


def _row_swaps_fit(name: str, a: Named) -> bool:
    factors, pivots = a["LU_data"], a["LU_pivots"]
    if factors.ndim < 2 or not a["unpack_pivots"]:
        return True
    shape = (*factors.shape[:-2], min(factors.shape[-2:]))
    return pivots.shape == shape and _is_in_range(pivots, 1, factors.shape[-2])


def _segments_fit(name: str, a: Named) -> bool:
    data = a["data"]
    lengths = a.get("lengths")
    offsets = a.get("offsets")
    ends = offsets if lengths is None else lengths.cumsum(-1)
    if ends is None or not 0 < ends.ndim <= data.ndim:
        return True
    size = data.shape[ends.ndim - 1]
    rising = _is_in_range(ends.diff(), 0, size)
    return ends.shape[:-1] == data.shape[: ends.ndim - 1] and rising and _is_in_range(ends, 0, size)


def _positions_fit(name: str, a: Named) -> bool:
    pooled_dims = 3 if "3d" in name else 2
    planes = {a[key].shape[:-pooled_dims] for key in ("grad_output", "self", "indices")}
    size = math.prod(a["self"].shape[-pooled_dims:])
    return len(planes) == 1 and _is_in_range(a["indices"], 0, size - 1)


def _labels_fit(name: str, a: Named) -> bool:
    return _is_in_range(a["targets"], 0, a["log_probs"].shape[-1])


def _has_a_right_hand_side(name: str, a: Named) -> bool:
    return a["driver"] != "gelss" or a["b"].numel() > 0


def _bags_fit(name: str, a: Named) -> bool:
    weight, indices, offsets = a["weight"], a["indices"], a["offsets"]
    if offsets.ndim != 1 or weight.ndim != 2:
        return True  # the op itself refuses
    rising = _is_in_range(offsets.diff(), 0, indices.numel()) and _is_in_range(
        offsets, 0, indices.numel()
    )
    bags = offsets.numel() - bool(a["include_last_offset"])
    return (
        rising and (bags > 0 or not indices.numel()) and _is_in_range(indices, 0, len(weight) - 1)
    )


def _states_match(name: str, a: Named) -> bool:
    lists = [v for k, v in a.items() if isinstance(v, (list, tuple)) and v and k != "state_steps"]
    return len({tuple((t.shape, t.dtype) for t in each) for each in lists}) <= 1


_REQUIREMENTS: dict[str, tuple[Callable[[str, Named], bool], str]] = {
    "_?(native_)?batch_norm(_legit.*|_(with|no)_update.*|_backward)?": (
        _one_value_for_each_channel,
        "its weights and statistics must have one value for each channel",
    ),
    "_scaled_dot_product_flash_attention_for_cpu.*": (
        _heads_agree,
        "query, key, value and mask must be non-empty and agree in size",
    ),
    "linalg_ldl_solve": (_pivots_fit, "the pivots must be those of the given factors"),
    "linalg_lstsq": (_has_a_right_hand_side, "the driver gelss needs a right-hand side"),
    "lu_unpack": (_row_swaps_fit, "the pivots must be those of the given factors"),
    "_?segment_reduce.*": (_segments_fit, "the segments must lie within the data"),
    r".*max_pool\dd.*backward": (_positions_fit, "the indices must lie within the input"),
    "_embedding_bag(_forward_only)?": (_bags_fit, "each index must lie in a bag and in the table"),
    "_fused_(adamw?|sgd|adagrad)_?": (_states_match, "each state must match its parameter"),
    "_ctc_loss.*": (_labels_fit, "the targets must be classes of log_probs"),
}


@functools.lru_cache(maxsize=4096)
def value_check_of(op: schemas.Overload) -> KernelRequirement | None:
    for names, (is_met, text) in _REQUIREMENTS.items():
        if op.namespace == "aten" and re.fullmatch(names, schemas.stem(op)):
            return KernelRequirement(is_met, text)
    return None


class _ShapeAndDtype(NamedTuple):
    """Stands for a tensor in a cache key."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def _hashable_argument(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return _ShapeAndDtype(tuple(value.shape), value.dtype)
    return tuple(map(_hashable_argument, value)) if isinstance(value, (list, tuple)) else value


def _on_meta(op: schemas.Overload, named: Kwargs) -> list[torch.Tensor] | str | None:
    """The outputs; or why the meta kernel refuses; or None if it cannot tell."""
    args, kwargs = replace(
        schemas.from_names(op, named),
        _ShapeAndDtype,
        lambda outline: torch.empty(outline.shape, dtype=outline.dtype, device="meta"),
    )
    try:
        with unwatched():
            return tensors_in(op(*args, **kwargs))
    except Exception as error:
        needs_values = isinstance(error, NotImplementedError) or re.search("[Mm]eta", str(error))
        return None if needs_values else describe(error, 160)


def outputs_on_meta(op: schemas.Overload, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """None are known if the meta kernel gives none; the real one then has its say."""
    if any(t.is_nested for t in tensors_in((args, kwargs))):
        return []
    named = {
        name: _hashable_argument(value)
        for name, value in schemas.named_arguments(op, args, kwargs).items()
    }
    made = _on_meta(op, {**named, "device": torch.device("meta")})
    return made if isinstance(made, list) else []


@functools.cache
def _forward_of(op: schemas.Overload) -> schemas.Overload | None:
    """The op that a backward op is named after, if all that decides its shapes is at hand."""
    stem = schemas.stem(op)
    own = {p.name for p in schemas.parameters(op)}
    plain = re.sub("_backward.*", "", stem)
    packets = (schemas.find_operator(f"aten.{name}") for name in (f"{plain}_forward", plain))
    if plain != stem:
        for packet in packets:
            for each in schemas.overloads_of(packet) if packet is not None else ():
                others = [p for p in schemas.parameters(each) if p.name not in own]
                fillable = all(
                    _value_for_missing_argument(p) is not schemas.REQUIRED for p in others
                )
                if fillable and not schemas.writes_out(each):
                    return each
    return None


def _value_for_missing_argument(parameter: schemas.Parameter) -> object:
    """For an argument of a forward op that its backward op is not told."""
    if parameter.type == "Optional[Tensor]":
        return None
    return 0.1 if parameter.type == "float" else parameter.default


@functools.lru_cache(maxsize=4096)
def _why_unsafe(op: schemas.Overload, arguments: tuple[tuple[str, Any], ...]) -> str | None:
    """Why the shapes do not fit; "" if they were seen to; None if nothing could tell."""
    named = dict(arguments)
    refusal = _on_meta(op, named)
    if isinstance(refusal, str):
        return f"its meta kernel raises {refusal}"
    forward = _forward_of(op)
    if forward is None:
        return None
    taken = {
        p.name: named.get(p.name, _value_for_missing_argument(p))
        for p in schemas.parameters(forward)
    }
    made = _on_meta(forward, taken)
    if isinstance(made, str):
        return f"{forward} raises {made}"
    if not made:
        return None
    shapes = [tuple(t.shape) for t in made]
    for n, parameter in enumerate(schemas.parameters(op)):
        value = named[parameter.name]
        saved = (
            isinstance(value, _ShapeAndDtype)
            and parameter.name not in taken
            and not parameter.written
        )
        if saved and value.shape not in (shapes if n else shapes[:1]):
            return f"`{parameter.name}` has a shape that {forward} does not give"
    return ""


_survived: dict[object, bool] = {}


def _rehearse_in_child(op: schemas.Overload, args: Args, kwargs: Kwargs, key: object) -> None:
    """Once for each set of shapes that nothing else vouches for."""
    if key not in _survived and hasattr(os, "fork"):
        _survived[key] = survives_in_child(op, args, kwargs)
    if not _survived.get(key, True):
        raise UnsafeCall(f"{op} crashes its process")


def needs_checking(op: schemas.Overload) -> bool:
    return facts_of(op).trusts_its_caller or value_check_of(op) is not None


def on_accelerator(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


def _rehearse_on_cpu(op: schemas.Overload, args: Args, kwargs: Kwargs) -> None:
    """What is an error on the CPU, such as an index out of range, is a device assert on a GPU,
    which ends the process's use of it."""
    if schemas.has_cpu_kernel(op) and not schemas.is_view(op):
        args, kwargs = replace((args, kwargs), torch.Tensor, lambda t: t.to("cpu", copy=True))
        op(*args, **replace(kwargs, torch.device, lambda _: torch.device("cpu")))


def _why_shapes_are_unsafe(op: schemas.Overload, args: Args, kwargs: Kwargs) -> str:
    named = schemas.named_arguments(op, args, kwargs)
    tensors = tensors_in((args, kwargs))
    key = (op, tuple((name, _hashable_argument(value)) for name, value in named.items()))
    doubt = _why_unsafe(*key)
    if doubt:
        return doubt
    unsure = doubt is None or not all(tensor.numel() for tensor in tensors)
    if unsure and facts_of(op).backward_kernel and tensors[0].is_cpu:
        _rehearse_in_child(op, args, kwargs, key)
    return ""


def why_call_is_unsafe(op: schemas.Overload, args: Args, kwargs: Kwargs) -> str:
    """Why the call might crash, or "". It raises for one that is known to."""
    tensors = tensors_in((args, kwargs))
    if not tensors or any(
        is_symbolic(t) or t.layout != torch.strided or t.is_nested for t in tensors
    ):
        return ""
    demand = value_check_of(op)
    if demand and not demand.is_met(schemas.stem(op), schemas.named_arguments(op, args, kwargs)):
        raise UnsafeCall(f"{op} would corrupt memory: {demand.text}")
    doubt = _why_shapes_are_unsafe(op, args, kwargs) if facts_of(op).trusts_its_caller else ""
    if not doubt and any(map(on_accelerator, tensors)):
        _rehearse_on_cpu(op, args, kwargs)
    return doubt


def call_unsafe(
    op: schemas.Overload, args: Args, kwargs: Kwargs, doubt: str, isolate: bool
) -> Tree:
    if isolate and hasattr(os, "fork") and all(t.is_cpu for t in tensors_in((args, kwargs))):
        return call_in_child(op, args, kwargs)
    raise UnsafeCall(f"{op} could corrupt memory: {doubt}")


def checked_call(op: schemas.Overload, args: Args, kwargs: Kwargs, isolate: bool) -> Tree:
    """Make the call. One in doubt raises, or with `isolate` is made in a child process."""
    try:
        doubt = why_call_is_unsafe(op, args, kwargs)
    except UnsafeCall as known:
        if not isolate:
            raise
        doubt = str(known)  # what DTensor's call really does is for a child process to show
    if doubt:
        return call_unsafe(op, args, kwargs, doubt, isolate)
    return op(*args, **kwargs)


# By op and by the gist of its meta kernel's refusal: whether the real kernel took such a call.
_kernel_accepts: dict[tuple[schemas.Overload, str], bool] = {}


@functools.lru_cache(maxsize=4096)
def _refusal_on_meta(op: schemas.Overload, arguments: tuple[tuple[str, Any], ...]) -> str:
    made = _on_meta(op, dict(arguments))
    return made if isinstance(made, str) else ""


def _check_made_up(op: schemas.Overload, args: Args, kwargs: Kwargs) -> None:
    """On arguments that we made up, any kernel may crash. Its meta kernel is asked first, and a
    child process shows whether that is right to refuse."""
    tensors = tensors_in((args, kwargs))
    if op.namespace != "aten" or facts_of(op).elementwise or needs_checking(op):
        return
    if not tensors or not all(is_dense(tensor) and tensor.is_cpu for tensor in tensors):
        return
    named = schemas.named_arguments(op, args, kwargs)
    why = _refusal_on_meta(
        op, tuple((name, _hashable_argument(value)) for name, value in named.items())
    )
    if not why:
        return
    key = (op, re.sub(r"[-\d, ]+", " ", why))
    if key not in _kernel_accepts and hasattr(os, "fork"):
        copies = replace((args, kwargs), torch.Tensor, torch.clone)
        _kernel_accepts[key] = not isinstance(attempt(call_in_child, op, *copies), Refused)
    if not _kernel_accepts.get(key):
        raise UnsafeCall(f"{op}: {why}")


class CheckedKernels(Mode):
    """Checks every call on plain tensors, also those that DTensor makes on local ones."""

    def __init__(self, isolate: bool = False, made_up: bool = False) -> None:
        """`isolate` makes a doubted call in a child process. `made_up` doubts every kernel."""
        super().__init__()
        self._isolate, self._made_up = isolate, made_up

    def __torch_dispatch__(
        self, op: Overload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if has_dtensor(types):
            return NotImplemented
        if self._made_up and not types:
            _check_made_up(op, args, kwargs or {})
        return checked_call(op, args, kwargs or {}, self._isolate)


STAND_IN = "stand-in"


def _rms_norm_backward(a: Named) -> list[torch.Tensor | None]:
    dims = list(range(-len(a["normalized_shape"]), 0))
    if list(a["input"].shape[dims[0] :]) != list(a["normalized_shape"]):
        raise RuntimeError("the input does not end in normalized_shape")
    normal, weight = a["input"] * a["rstd"], a["weight"]
    grad = a["grad_out"] if weight is None else a["grad_out"] * weight
    of_input = (grad - normal * (grad * normal).mean(dims, keepdim=True)) * a["rstd"]
    return [of_input, (a["grad_out"] * normal).sum_to_size(a["normalized_shape"])]


_STAND_INS: dict[str, Callable[[Named], list[torch.Tensor | None]]] = {
    "_scaled_dot_product_(flash|efficient|cudnn)_attention": attention,
    "_scaled_dot_product_(flash|efficient|cudnn)_attention_backward": attention_backward,
    "_fused_rms_norm_backward": _rms_norm_backward,
}


@functools.lru_cache(maxsize=4096)
def stand_in_for(op: schemas.Overload) -> Callable[[Named], list[torch.Tensor | None]] | None:
    """What computes the op's outputs from its named arguments, if it needs a stand-in."""
    for names, meaning in _STAND_INS.items():
        if re.fullmatch(rf"aten\.({names})\.default", str(op)) and not schemas.has_cpu_kernel(op):
            return meaning
    return None


def provide_stand_ins(ops: Iterable[schemas.Overload]) -> None:
    """Give these ops their stand-ins, for as long as the sandbox is open."""
    for op in ops:
        meaning = stand_in_for(op)
        if meaning and not schemas.has_cpu_kernel(op):
            lend_cpu_kernel(op, functools.partial(stand_in_kernel, op, meaning))
