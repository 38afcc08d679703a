"""From the name that people type to calls of the op, and the choice among those.

The calls come from torch's OpInfo database, or from what torch does with those. An op's foreach,
in-place, `out=` and scalar forms get calls that are adapted from its other overloads.
"""

import dataclasses
import difflib
import fnmatch
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ..calls import kernels
from ..calls.call import Call, name_of, refs_in
from ..calls.copies import is_dense, same_values, snapshot
from ..calls.facts import facts_of, names_dims
from ..calls.sample import Sample, as_aten_call, capture_sample, refused_sample, show_arguments
from ..calls.trace import Trace, record_trace
from ..errors import ExploreError, Refused, attempt, describe
from ..progress import Progress
from ..torchapi import opinfo, schemas
from ..torchapi.opinfo import OpInfo
from ..torchapi.schemas import Overload, Parameter
from ..torchapi.trees import Kwargs, leaves, replace, tensors_in


class NamedOp:
    """What a name, a torch function, a packet or an overload stands for.

    Each part is looked up when it is first read, since loading OpInfo takes seconds.
    """

    def __init__(self, op: Any) -> None:
        self._given = schemas.unwrap_custom_op(op)

    @functools.cached_property
    def name(self) -> str:
        """As it was typed; for a function, the name under which OpInfo may know it."""
        op = self._given
        if isinstance(op, str) or schemas.is_operator(op):
            return str(op).strip()
        for info in opinfo.database():
            if op is info.op or op is info.method_variant:
                return str(info.name)
        if not name_of(op).startswith("torch.") or isinstance(op, torch.nn.Module):
            raise ExploreError(
                f"OpInfo has no samples for {getattr(op, '__name__', type(op).__name__)}. Pass its "
                "arguments, as in explore(op, x, y), or several calls with samples=[(x, y), ...]."
            )
        return re.sub(r"^torch\._C\.(_nn\.)?", "", name_of(op))

    @functools.cached_property
    def _plain(self) -> str:
        op = self._given
        return tidy_name(op if isinstance(op, str) else name_of(op))

    @functools.cached_property
    def _spelled_out(self) -> Any:
        """The operator, if the name has its namespace, as `aten.add` does."""
        if schemas.is_operator(self._given):
            return self._given
        return schemas.find_operator(self._plain)

    @functools.cached_property
    def operator(self) -> Any:
        """The packet or overload that is spelled out, or the aten op of this name, or None."""
        stem = self._plain.removeprefix("nn.functional.").replace(".", "_")
        return self._spelled_out or schemas.find_operator(f"aten.{stem}")

    @functools.cached_property
    def opinfos(self) -> tuple[list[OpInfo], bool]:
        """The OpInfos of this name, and whether their in-place form is meant. An operator that is
        spelled out has none. It raises for a name that stands for nothing at all."""
        if self._spelled_out is not None and self.name not in _tables()[0]:
            return [], False
        infos = infos_named(self.name)
        if infos:
            return infos, False
        infos = _in_place_infos(self.name)
        if not infos and self.operator is None:
            raise _unknown_name_error(self.name)
        return infos, bool(infos)

    @functools.cached_property
    def function(self) -> Any:
        """What to call with the user's own arguments."""
        if not isinstance(self._given, str):
            return self._given
        if self._spelled_out is not None:
            return self._spelled_out
        homes = (
            [torch.Tensor] if "Tensor." in self.name else [torch, torch.nn.functional, torch.Tensor]
        )
        for home in homes:
            found: Any = home
            for part in self._plain.split("."):
                found = getattr(found, part, None)
            if not callable(found) or isinstance(found, type):
                continue
            if home is torch.Tensor or schemas.is_native_function(found):
                return found
            if infos_named(self._plain) or _in_place_infos(self._plain):
                return found
        if self.operator is not None:
            return self.operator
        info = self.opinfos[0][0]
        return info.op if info.name == self._plain else NamedOp(info.name).function


def tidy_name(name: str) -> str:
    """The name without `torch.`, `ops.` or `Tensor.`, and with `F.` spelled out."""
    name = re.sub(r"^(torch\.)?(ops\.)?(Tensor\.)?", "", name.strip().replace("::", "."))
    return re.sub(r"^(F|functional)\.", "nn.functional.", name)


@functools.cache
def _tables() -> list[dict[str, list[OpInfo]]]:
    """OpInfos by name, from the most exact kind of name to the loosest."""
    tables: list[dict[str, list[OpInfo]]] = [defaultdict(list) for _ in range(5)]
    for info in opinfo.database():
        aliases = [alias.name for alias in info.aliases]
        kinds = [
            [info.name],
            [".".join(filter(None, [info.name, info.variant_test_name])), *aliases],
            [info.name.removeprefix("nn.functional.")],
            [info.aten_name],
            [name.rpartition(".")[2] for name in (info.name, *aliases)],
        ]
        for table, names in zip(tables, kinds, strict=True):
            for name in set(names) - {None}:
                table[name].append(info)
    return tables


def infos_named(name: str) -> list[OpInfo]:
    plain = tidy_name(name)
    for spelling in (name, plain, plain.removeprefix("nn.functional.")):
        for table in _tables():
            found = table.get(spelling, [])
            names = sorted({info.name for info in found})
            if len(names) > 1 and table is _tables()[-1]:
                raise ExploreError(f"{name!r} is ambiguous. Did you mean {', '.join(names)}?")
            if found:
                return found
    return []


@functools.cache
def _by_stem() -> dict[str, list[OpInfo]]:
    table = defaultdict(list)
    for info in opinfo.database():
        plain = info.name.removeprefix("nn.functional.").replace(".", "_")
        for stem in {plain, info.aten_name, *(a.name.replace(".", "_") for a in info.aliases)}:
            table[stem].append(info)
    return dict(table)


def _in_place_infos(name: str) -> list[OpInfo]:
    name = tidy_name(name).removeprefix("nn.functional.")
    found = _by_stem().get(name[:-1], []) if re.search("[^_]_$", name) else []
    return [info for info in found if info.inplace_variant is not None]


def infos_for_stem(stem: str) -> tuple[list[OpInfo], bool]:
    """The OpInfos that are named after an aten op, and whether their in-place form is meant."""
    in_place = _in_place_infos(stem)
    bare = stem.strip("_").removesuffix("_forward")
    return in_place or _by_stem().get(stem) or _by_stem().get(bare, []), bool(in_place)


def _unknown_name_error(name: str) -> ExploreError:
    plain = tidy_name(name)
    operator = schemas.find_operator(plain.rpartition(".")[0])
    if operator is not None:
        overloads = ", ".join(map(str, schemas.overloads_of(operator)))
        return ExploreError(f"Unknown overload {name!r}. Did you mean {overloads}?")
    word = plain.removeprefix("aten.").lower()
    by_spelling = {key.lower(): found[0].name for t in _tables() for key, found in t.items()}
    close = difflib.get_close_matches(word, by_spelling, n=8, cutoff=0.7)
    inside = sorted((key for key in by_spelling if word and word in key), key=len)
    near = list(dict.fromkeys(by_spelling[key] for key in close + inside))[:8]
    advice = f"Did you mean {', '.join(near)}?" if near else "Try a name such as 'add' or 'F.relu'."
    return ExploreError(f"Unknown op {name!r}. {advice}")


def all_names() -> list[str]:
    return sorted(_tables()[0])


def names_matching(pattern: str) -> list[str]:
    """The OpInfo names that a glob matches."""
    plain = tidy_name(pattern).removeprefix("aten.")
    return fnmatch.filter(all_names(), plain) or fnmatch.filter(all_names(), f"*.{plain}")


Dtype = torch.dtype | None  # None for float32, or the nearest that the op takes
_SCANNED = 40  # samples of each OpInfo that are traced to learn which aten ops it reaches
_USUAL = (torch.float32, torch.int64, torch.complex64, torch.float64, torch.int32, torch.bool)


def calls_for(op: Any, device: str, dtype: Dtype) -> list[Call]:
    """Every call that OpInfo has for a name, a torch function, a packet or an overload."""
    named = NamedOp(op)
    infos, in_place = named.opinfos
    if not infos:
        return _operator_calls(named.operator, device, dtype)
    _require_dtype(infos, device, dtype)
    return _opinfo_calls(infos, device, dtype, in_place)


def aten_ops_of(op: Any) -> list[list[Overload]]:
    """For each of the op's first samples, the aten ops that it turns into."""
    calls = calls_for(op, "cpu", None)[:_SCANNED]
    return [[each.op for each in aten_calls(call)[0]] for call in calls]


def _dtype_for(info: OpInfo, device: str, dtype: Dtype) -> Dtype:
    wanted = (dtype,) if dtype else _USUAL
    return next((each for each in wanted if opinfo.supports(info, device, each)), None)


def _require_dtype(infos: Sequence[OpInfo], device: str, dtype: Dtype) -> None:
    if infos and not any(_dtype_for(info, device, dtype) for info in infos):
        dtypes = {d for info in infos for d in info.supported_dtypes(torch.device(device).type)}
        known = ", ".join(sorted(str(each).removeprefix("torch.") for each in dtypes))
        raise ExploreError(
            f"OpInfo has no {dtype or 'float32'} samples of {infos[0].name} on {device}. "
            f"Its dtypes there: {known or 'none'}."
        )


def _calls_of_info(info: OpInfo, device: str, dtype: Dtype, in_place: bool) -> Iterator[Call]:
    name, callee = (info.name + "_", info.inplace_variant) if in_place else (info.name, info.op)
    dtype = _dtype_for(info, device, dtype)
    try:
        if dtype:
            for args, kwargs in opinfo.calls(info, device, dtype):
                yield Call.of(callee, args, kwargs, name=name)
    except Exception as error:
        problem = f"OpInfo could not make its samples: {describe(error)}"
        yield Call.of(callee, name=name, problem=problem)


def _opinfo_calls(
    infos: Sequence[OpInfo], device: str, dtype: Dtype, in_place: bool = False
) -> list[Call]:
    calls = [call for info in infos for call in _calls_of_info(info, device, dtype, in_place)]
    if infos and not calls:
        return [Call.of(None, name=infos[0].name, problem="OpInfo has no samples for it")]
    return calls


def _operator_calls(operator: Any, device: str, dtype: Dtype) -> list[Call]:
    """From the OpInfos of its name, else from any that reach it, else derived."""
    ops = schemas.overloads_of(operator)
    stem = schemas.stem(operator)
    namespace = str(operator).partition(".")[0]
    found: list[Call] = []
    if namespace == "aten":
        infos, in_place = infos_for_stem(stem)
        _require_dtype(infos, device, dtype)
        calls = _opinfo_calls(infos, device, dtype, in_place)
        found = inner_calls(calls, ops)
        if not found and all(map(schemas.is_composite, ops)):
            found = calls  # no trace can show an op that torch turns into others first
        # OpInfo never passes out=, nor calls a foreach op, so there is no use in searching it.
        unreached = all(map(schemas.writes_out, ops)) or re.match("_foreach|_fused", stem)
        if not found and not unreached:
            _require_dtype(_calls_reaching(ops), device, dtype)
            found = inner_calls(_opinfo_calls(_calls_reaching(ops), device, dtype), ops)
    if not found and namespace in ("aten", "prims"):
        wanted = [op for op in ops if not schemas.writes_out(op)] or ops
        found = [call for op in wanted for call in derived_calls(op, device, dtype)]
    if not found:
        raise ExploreError(
            f"OpInfo has no samples that call {operator}, and none could be derived. Pass its "
            "arguments, as in explore(op, x, y), or several calls with samples=[(x, y), ...]."
        )
    return found


@functools.cache
def reached_ops() -> dict[Overload, list[OpInfo]]:
    """For each aten op, the OpInfos whose first samples call it. This takes some seconds."""
    reached: dict[Overload, list[OpInfo]] = defaultdict(list)
    with Progress("Searching OpInfo", len(opinfo.database())) as progress:
        for info in opinfo.database():
            calls = list(itertools.islice(_calls_of_info(info, "cpu", None, False), _SCANNED))
            if info.inplace_variant is not None:
                calls += itertools.islice(_calls_of_info(info, "cpu", None, True), 4)
            for op in {each.op for call in calls for each in aten_calls(call)[0]}:
                reached[op].append(info)
            progress.advance(1)
    return dict(reached)


def _calls_reaching(ops: Iterable[Overload]) -> list[OpInfo]:
    return [info for op in sorted(ops, key=str) for info in reached_ops().get(op, ())][:8]


def derived_calls(op: Overload, device: str, dtype: Dtype) -> list[Call]:
    """Calls of an overload that OpInfo's samples do not reach. Each says where it comes from."""
    calls = _made_by_torch(op, device, dtype, False)
    can_guess = not facts_of(op).trusts_its_caller and not kernels.stand_in_for(op)
    for search in (False, True):  # a search of all of OpInfo is slow, so it comes last
        for sibling in relatives_of(op):
            calls = calls or adapt_calls(op, _made_by_torch(sibling, device, dtype, search))
        if can_guess and (search or schemas.has_tag(op, "pointwise")):
            calls = calls or calls_from_schema(op, device, dtype)
    return calls


@functools.lru_cache(maxsize=64)
def _made_by_torch(op: Overload, device: str, dtype: Dtype, search: bool) -> list[Call]:
    """Calls of this very overload that torch's own code makes."""
    stem = schemas.stem(op)
    if op.namespace != "aten" or schemas.writes_out(op) or kernels.stand_in_for(op):
        return []
    calls = _from_optimizers(op, device)
    if not calls:
        infos, in_place = (_calls_reaching([op]), False) if search else infos_for_stem(stem)
        calls = _calls_inside(_opinfo_calls(infos, device, dtype, in_place), op)
    if not calls and "_backward" in stem and not search:
        calls = _from_autograd(op, device, dtype)
    return calls


def _calls_inside(calls: Sequence[Call], op: Overload) -> list[Call]:
    chosen = [calls[i] for i in most_varied_calls(calls, 2 * _SCANNED)]
    return [call for call in inner_calls(chosen, {op}) if not call.problem]


def _from_autograd(op: Overload, device: str, dtype: Dtype) -> list[Call]:
    """The calls of a backward op that autograd makes for samples of its forward op."""

    @functools.cache
    def with_backward(callee: Callable[..., Any]) -> Any:
        return functools.partial(_forward_and_backward, callee)

    def from_infos(infos: Sequence[OpInfo]) -> list[Call]:
        differentiated = [
            dataclasses.replace(call, callee=with_backward(call.callee), made_by="autograd")
            for call in _opinfo_calls(infos, device, dtype)
            if not call.problem
        ]
        return _calls_inside(differentiated, op)

    stem = re.sub("(_dense)?_backward.*", "", schemas.stem(op))
    packets = filter(None, (NamedOp(name).operator for name in (stem, f"{stem}_forward")))
    forward = [each for packet in packets for each in schemas.overloads_of(packet)]
    calls = from_infos(infos_for_stem(stem)[0]) or from_infos(_calls_reaching(forward))
    return [call.with_tensors(dict(enumerate(t.detach() for t in call.tensors))) for call in calls]


def _forward_and_backward(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    leaves = [t for t in tensors_in((args, kwargs)) if t.is_floating_point() and t.is_leaf]
    for leaf in leaves:
        leaf.requires_grad_()
    outputs = [t for t in tensors_in(callee(*args, **kwargs)) if t.requires_grad]
    torch.autograd.grad(outputs, leaves, list(map(torch.randn_like, outputs)), allow_unused=True)


def _from_optimizers(op: Overload, device: str) -> list[Call]:
    """The calls of a fused op that its optimizer makes."""

    def two_steps(kind: Any, options: dict[str, Any], value: torch.Tensor) -> None:
        parameter = torch.nn.Parameter(value)
        optimizer = kind([parameter], fused=True, **options)
        for _ in range(2):  # the second has a state
            parameter.grad = torch.randn_like(parameter)
            optimizer.step()

    choices = (
        {"lr": 0.5},
        {"lr": torch.tensor(0.5), "weight_decay": 0.25},
        {"lr": 0.5, "amsgrad": True},
    )
    calls = [
        Call.of(two_steps, (kind, each, torch.randn(4, 6, device=device)), made_by="torch.optim")
        for name, kind in vars(torch.optim).items()
        if schemas.stem(op) == f"_fused_{name.lower()}_"
        for each in choices
    ]
    return [call for call in inner_calls(calls, {op}) if not call.problem]


LARGE = 2**14  # elements; such samples come last
_MOST_RANKED = 128  # samples; choosing more by novelty is slow, and gains little


def sample_of(call: Call) -> Sample:
    """Run the call. One that cannot be used gives an untestable sample, which says why."""
    text = show_arguments(call.args, call.kwargs)
    if call.problem or not all(map(is_dense, call.tensors)):
        why = call.problem or "sparse, nested and quantized tensors have no placements"
        return refused_sample(call.name, text, call.tensors, why)
    try:
        sample = capture_sample(call.function, call.tensors, name=call.name, args=text)
        if sample.is_one_aten_call:
            return as_aten_call(sample)
        return sample if sample.traits.untestable else _without_wrapper(sample)
    except Exception as error:
        return refused_sample(
            call.name, text, call.tensors, f"the op rejects it: {describe(error)}"
        )


def _without_wrapper(sample: Sample) -> Sample:
    """Prefer the bare torch calls to OpInfo's wrappers, which reseed and are slow."""
    if sample.program.reads_values:
        return sample
    bare = dataclasses.replace(sample, function=None)
    wrapped = sample.run(sample.tensors)
    plain = bare.run(sample.tensors)
    faithful = len(wrapped) == len(plain) and all(map(same_values, wrapped, plain))
    return bare if faithful else sample


def aten_calls(call: Call) -> tuple[list[Call], str]:
    """What the call turns into, and why it stopped early if it did."""
    if call.problem:
        return [], call.problem
    trace = Trace()
    tensors = list(map(snapshot, call.tensors))
    try:
        record_trace(lambda: call(tensors), tensors, trace, copy_arguments=True)
    except Exception as error:
        return trace.calls, f"the op rejects it: {describe(error)}"
    return trace.calls, ""


def inner_calls(calls: Sequence[Call], ops: Collection[Overload] | None = None) -> list[Call]:
    """The aten calls inside these calls, each distinct one once; only those of `ops` if given.
    If there are any, a call that raises stays among them, so that the table says why."""
    found: dict[str, Call] = {}
    failed: dict[str, Call] = {}
    for call in calls:
        traced, problem = aten_calls(call)
        if problem:
            failed.setdefault(problem, dataclasses.replace(call, problem=problem))
        for each in traced:
            if ops is not None and each.op not in ops:
                continue
            inner = dataclasses.replace(each, result=None, name=str(each.op), made_by=call.made_by)
            if inner.tensors:
                found.setdefault(inner.key, inner)
    return [*found.values(), *failed.values()] if found else []


def _features(call: Call) -> set[Hashable]:
    """What sets a call apart from others: its ranks, odd sizes and arguments."""
    tensors = list(filter(is_dense, call.tensors))
    found: set[Hashable] = {call.callee, tuple(t.ndim for t in tensors)}
    for i, tensor in enumerate(tensors):
        found |= {(i, "unit", 1 in tensor.shape), (i, "odd", any(n % 2 for n in tensor.shape))}
    for key, value in [*enumerate(call.args), *call.kwargs.items()]:
        if not refs_in(value):
            found.add((key, repr([v for v in leaves(value) if not callable(v)])[:40]))
    return found


def _preference_for(call: Call) -> float:
    """Empty and large calls are the last resort, and those of single elements show little."""
    sizes = [t.numel() for t in call.tensors if is_dense(t)]
    if not sizes or not all(0 < size <= LARGE for size in sizes):
        return 0.001
    return 1 if max(sizes) > 1 else 0.2


def most_varied_calls(calls: Sequence[Call], count: int) -> list[int]:
    """The positions of `count` calls that differ the most in ranks, sizes and arguments,
    the most telling first."""
    features, weights = list(map(_features, calls)), list(map(_preference_for, calls))
    seen: Counter[Hashable] = Counter()
    waiting, chosen = list(range(len(calls))), []
    for _ in range(min(count, _MOST_RANKED, len(calls))):
        best = max(waiting, key=lambda i: weights[i] * sum(0.25 ** seen[f] for f in features[i]))
        waiting.remove(best)
        chosen.append(best)
        seen.update(features[best])
    return (chosen + waiting)[:count]


_MOST_CALLS = 12
# Torch names these ops' relatives, or their arguments, otherwise.
_RENAMED_OPS = (
    (r"^_foreach_|_functional$|_no_training$|^_fused_(?=rms)", ""),
    (r"^__i?(.*shift)__$", r"bitwise_\1"),
    (r"^__i?(and|or|xor)__$", r"bitwise_\1"),
    (r"_lshift", "_left_shift"),
    (r"_rshift", "_right_shift"),
    (r"^(_upsample_)(bicubic|lanczos)(2d_aa)", r"\1bilinear\3"),
    (r"(flash|efficient|cudnn)_attention", "flash_attention_for_cpu"),
    (r"^rms_norm_backward", "native_layer_norm_backward"),
)
_RENAMED_ARGUMENTS = {"attn_bias": "attn_mask", "grad_out_": "grad_out"}
_USUAL_VALUES = {
    "bool": True,
    "float": 0.5,
    "ScalarType": torch.float64,
    "List[int]": [0],
    "List[bool]": [True] * 4,
}


def relatives_of(op: Overload) -> list[Overload]:
    """The op's relatives. Those with the most arguments in common come first."""
    stem = plain = schemas.stem(op)
    for pattern, text in _RENAMED_OPS:
        plain = re.sub(pattern, text, plain)
    bare = plain.removesuffix("_")
    unbounded = bare.removesuffix("_max").removesuffix("_min")
    stems = [stem, stem.removesuffix("_"), bare, f"{bare}_", f"special_{bare}", unbounded]
    packets = filter(None, (schemas.find_operator(f"aten.{each}") for each in dict.fromkeys(stems)))
    found = [
        each
        for packet in packets
        for each in schemas.overloads_of(packet)
        if each is not op and not schemas.writes_out(each) and not _is_foreach(each)
    ]
    own = {(p.name, p.type) for p in _inputs(op)}
    return sorted(found, key=lambda each: len(own ^ {(p.name, p.type) for p in _inputs(each)}))


def adapt_calls(op: Overload, calls: Sequence[Call]) -> list[Call]:
    """Calls of the op, from those of one relative."""
    found: list[Call] = []
    for i in most_varied_calls(calls, 3 * _MOST_CALLS):
        if not all(is_dense(t) and 0 < t.numel() < LARGE for t in calls[i].tensors):
            continue
        for theirs in aten_calls(calls[i])[0][:1]:
            list_length = 1 + len(found) % 2 if _is_foreach(op) else 0
            call = attempt(_adapt_call, op, theirs, list_length)
            if call:
                found.append(call)
        if len(found) == _MOST_CALLS:
            break
    return found


def calls_from_schema(op: Overload, device: str, dtype: torch.dtype | None) -> list[Call]:
    """Calls from the schema alone, for an op whose kernel checks its arguments."""
    calls: list[Call] = []
    for each in [dtype] if dtype else [torch.float32, torch.int64]:
        for shape in ((4, 6), (5, 2, 3)):
            scattered = torch.arange(torch.Size(shape).numel(), device=device) * 7 % 11
            like = (scattered // 2 + 1).reshape(shape).to(each)
            length = int(_is_foreach(op))
            named = {
                p.name: _convert_argument(_guessed_argument(p, like), p, length, like)
                for p in _inputs(op)
            }
            calls += filter(None, [_if_accepted(op, named, [like], "schema")])
        if calls:
            break
    return calls


def _is_foreach(op: Overload) -> bool:
    return schemas.stem(op).startswith("_foreach")


def _inputs(op: Overload) -> list[Parameter]:
    return [p for p in schemas.parameters(op) if not (p.written and p.keyword_only)]


def _adapt_call(op: Overload, call: Call, list_length: int) -> Call | None:
    """Arguments go over by name, then those that are left in their order. The rest are guessed."""
    theirs = call.arguments_with_tensors
    like = tensors_in(theirs)[0]
    parameters = _inputs(op)
    stood_in = kernels.stand_in_for(op) is not None
    spare = [name for name in theirs if name not in {p.name for p in parameters} and not stood_in]
    named = {}
    for parameter in parameters:
        name = _RENAMED_ARGUMENTS.get(parameter.name, parameter.name)
        if name in theirs:
            value = theirs[name]
        elif spare and parameter.default is schemas.REQUIRED:
            value = theirs[spare.pop(0)]
        elif stood_in and parameter.type == "Tensor":
            value = torch.zeros((), dtype=torch.int64)  # state that only the GPU's kernel reads
        else:
            value = _guessed_argument(parameter, like)
        if value is None and not parameter.type.startswith("Optional") and not stood_in:
            value = _guessed_argument(parameter, like)
        named[parameter.name] = _convert_argument(value, parameter, list_length, like)
    made_by = kernels.STAND_IN if stood_in else f"sibling {call.op}"
    return _if_accepted(op, named, tensors_in(call.result) or [like], made_by)


def _guessed_argument(parameter: Parameter, like: torch.Tensor) -> object:
    """A value for an argument that the relative lacks."""
    kind = parameter.real_type
    if parameter.default is not schemas.REQUIRED:
        return parameter.default
    if kind.startswith("Optional"):
        return None
    if names_dims(parameter):
        return [0] if "List" in kind else 0
    return like.flip(-1) if "Tensor" in kind else _USUAL_VALUES.get(kind, 2)


def _convert_argument(
    value: Any, parameter: Parameter, list_length: int, like: torch.Tensor
) -> Any:
    """The value in the parameter's type. `list_length` is 0 unless the op is a foreach op."""
    kind, is_tensor = parameter.type, isinstance(value, torch.Tensor)
    if value is None or (isinstance(value, (list, tuple)) and "List" in kind):
        return value
    if "Tensor" in kind and parameter.name == "scalars":
        return torch.full((list_length,), float(2 if is_tensor else value))
    if "Tensor" in kind and not is_tensor:
        value = like.new_full(like.shape if "List" in kind else (), value)
    elif "Tensor" not in kind and is_tensor:
        value = 2
    elif kind == "Tensor" and list_length and parameter.name != "self":
        value = value.flatten()[0]
    if "List" not in kind:
        return value
    second = replace(value, torch.Tensor, lambda t: t.flip(-1) if t.ndim else t.clone())
    return [value, second][: list_length or 1]


def _if_accepted(
    op: Overload, named: Kwargs, results: Sequence[torch.Tensor], made_by: str
) -> Call | None:
    """The call, with a buffer of the right size for each `out=`, if the op takes it."""
    outs = [p for p in schemas.parameters(op) if p.written and p.keyword_only]
    if not tensors_in(named) or any("List" in p.type for p in outs):
        return None
    for k, parameter in enumerate(outs):
        # Not an empty one: some kernels write to a buffer without resizing it.
        named[parameter.name] = torch.zeros_like(results[min(k, len(results) - 1)])
    args, kwargs = replace(schemas.from_names(op, named), torch.Tensor, torch.clone)
    tensors = tensors_in((args, kwargs))
    if isinstance(
        attempt(record_trace, lambda: op(*args, **kwargs), tensors, Trace(strict=True)), Refused
    ):
        return None
    named |= {p.name: torch.zeros_like(kwargs[p.name]) for p in outs}
    return Call.of(op, *schemas.from_names(op, named), name=str(op), made_by=made_by)
