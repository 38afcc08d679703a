"""What DTensor claims for each source of a sample, and how a user's own rule is fitted to a call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..calls.sample import Sample
from ..errors import ExploreError, describe
from ..placements.notation import (
    Layout,
    Layouts,
    Placement,
    R,
    Rule,
    Topology,
    replicated,
    without_masks,
)
from ..ranks.observer import Step
from ..torchapi import registry, schemas, sites
from ..torchapi.convert import is_placement, is_tensor_description, torch_placement
from ..torchapi.registry import Answer, Offer, Propagation
from ..torchapi.schemas import Overload
from ..torchapi.trees import leaves
from .records import Claim


class GivenRule(NamedTuple):
    """One rule as the user gave it, with our placements or torch's."""

    text: str
    outputs: list[Any]
    inputs: list[Any]


class Fitted(NamedTuple):
    """What a user's strategy gives for one call."""

    rules: list[tuple[list[Any], list[Any]]]  # outputs and inputs, the all-replicated rule included
    misfits: list[str]  # why each of the other rules does not fit
    mended: list[str]  # what was put right here, and would fail under `register_sharding`


class MalformedRule(ExploreError):
    """What a rule returned is no list of placements."""


def fixed_output_count(op: Overload) -> int | None:
    types = schemas.return_types(op)
    return None if any("List" in kind for kind in types) else len(types)


def fit_rule(op: Overload, rule: Any, single_dim: bool, args: Any, kwargs: Any) -> Fitted:
    """`rule` is a function or a list of `GivenRule`, and the arguments are as a rule gets them."""
    inputs = []
    for name, value in schemas.named_arguments(op, args, kwargs).items():
        is_list = isinstance(value, (list, tuple)) and not is_tensor_description(value)
        tensors = filter(is_tensor_description, value if is_list else [value])
        inputs += [(f"`{name}`", len(tensor.shape)) for tensor in tensors]
    ndims = registry.output_ndims(op, args, kwargs)
    if schemas.returns_list(op) and not single_dim:
        ndims = ndims[:1]  # one placement serves them all
    outputs = [(f"output {k}", ndim or 0) for k, ndim in enumerate(ndims)]
    found, given = Fitted([], [], []), rule
    if callable(rule):
        returned = rule(op, args, kwargs) if single_dim else rule(*args, **kwargs)
        given, is_plain = _read(op, returned, single_dim, len(inputs))
        if not is_plain:
            found.mended.append("gives placements in tuples or nested lists, not in two flat lists")
    for text, outs, ins in given:
        misfit = _why_rule_does_not_fit(op, text, ins, inputs, "input") or _why_rule_does_not_fit(
            op, text, outs, outputs, "output"
        )
        if misfit:
            found.misfits.append(misfit)
        else:
            found.rules.append((_torch_placements(outs, outputs), _torch_placements(ins, inputs)))
    replicate = torch_placement(R)
    whole = [replicate] * len(inputs)
    if not any(ins == whole for _, ins in found.rules):
        found.rules.insert(0, ([None if ndim is None else replicate for ndim in ndims], whole))
        found.mended.append("lacks the all-replicated rule")
    return found


def _read(
    op: Overload, returned: Any, single_dim: bool, inputs: int
) -> tuple[list[GivenRule], bool]:
    """The rules that a function returned, and whether `register_sharding` can read them too."""
    pairs, is_plain = [], True
    try:
        for each in returned:
            if single_dim:
                cut = fixed_output_count(op) or len(each) - inputs
                pairs.append((list(each[:cut]), list(each[cut:])))
            else:
                outs, ins = each
                flat = list(leaves(list(ins)))
                is_plain = is_plain and type(outs) is type(ins) and flat == list(ins)
                pairs.append((list(outs), [p for p in flat if p is not None]))
        if not all(p is None or is_placement(p) for p in leaves(pairs)):
            raise TypeError("not a placement")
    except (TypeError, ValueError) as error:
        form = "[*outputs, *inputs] lists" if single_dim else "(outputs, inputs) pairs of lists"
        raise MalformedRule(
            f"The rule returned {returned!r}. Return a list of {form} of placements."
        ) from error
    return [
        GivenRule(f"{', '.join(map(str, ins))} -> {', '.join(map(str, outs))}", outs, ins)
        for outs, ins in pairs
    ], is_plain


def _why_rule_does_not_fit(
    op: Overload, text: str, placements: list[Any], tensors: list[tuple[str, int]], side: str
) -> str:
    """What does not fit on one side of a rule, or "". `tensors` are names with ranks."""
    if len(placements) != len(tensors):
        return (
            f"The rule {text!r} has {len(placements)} {side} placement(s), but this call of "
            f"{op} has {len(tensors)}: {', '.join(name for name, _ in tensors)}. Give one for each."
        )
    for placement, (name, ndim) in zip(placements, tensors, strict=True):
        if isinstance(placement, Placement):  # in our notation, dims may count from the right
            fits = not placement.is_shard or -ndim <= placement.dim < ndim
        else:
            fits = not hasattr(placement, "dim") or 0 <= placement.dim < ndim
        if not fits:
            fix = f"use a dim from 0 to {ndim - 1}" if ndim else "a scalar cannot be sharded"
            return (
                f"The rule {text!r} shards dim {placement.dim} of {name}, which is out of range "
                f"for its {ndim} dim(s): {fix}."
            )
    return ""


def _torch_placements(placements: list[Any], tensors: list[tuple[str, int]]) -> list[Any]:
    found = []
    for placement, (_, ndim) in zip(placements, tensors, strict=True):
        if isinstance(placement, Placement):
            dim = placement.dim % ndim if placement.is_shard else placement.dim
            placement = torch_placement(placement._replace(dim=dim))
        found.append(placement)
    return found


class Claims:
    """Asks DTensor's sharding propagation about one sample, once for each source.

    The aten call may take the sample's tensors in another order, or twice, and may have outputs
    that the sample drops. An `Answer` is in the aten call's terms, and all else in the sample's.
    """

    def __init__(self, sample: Sample, topology: Topology) -> None:
        self._sample, self._whole = sample, replicated(topology.mesh)
        self.path = registry.path_of(sample.op) if sample.single else "composite"
        self.by_rule = self.path not in ("handler", "composite")  # else only a run can tell
        self._site = sites.Site()
        if len(sample.traits.ops) == 1 and not sample.has_reference:
            self._site = sites.of_rule(sample.traits.ops[0])
        self._answers: dict[Layouts, Answer] = {}
        self._propagation = None
        if sample.single:
            args, kwargs = sample.aten_arguments()
            self._propagation = Propagation(sample.op, args, kwargs, topology)
        self._same_order = sample.single and sample.slots == tuple(range(len(sample.tensors)))

    def claim(self, source: Layouts) -> Claim:
        path, (line, home) = self.path, self._site
        if not self.by_rule and not self._sample.traits.untestable:
            return Claim(path, site=line, home=home)
        answer = self.answer(source)
        if answer.error is not None:
            return self._refusal(answer.error)
        if answer.picked is None or not self.by_rule:
            return Claim(path, site=line, home=home)
        decomposition_failed = path == "decomposition" and not answer.weighed
        if decomposition_failed and registry.rule_of(self._sample.op, "prop_rule"):
            path = "prop_rule"
            line, home = sites.of_rule(self._sample.op, path)
        target, result = self.as_rule(answer.picked, source)
        if not all(result):
            why = "DTensor's rule gives None as a placement of an output"
            return Claim(path, refusal=why, site=line, home=home)
        asked = without_masks(self._in_aten_order(source))
        unmoved = (o for o in (answer.picked, *answer.weighed) if without_masks(o.inputs) == asked)
        outputs = dict.fromkeys(self._outputs(offer.outputs) for offer in unmoved)
        moved = without_masks(target) != without_masks(source)
        return Claim(path, target, result, tuple(filter(all, outputs)), moved, site=line, home=home)

    def answer(self, source: Layouts) -> Answer:
        if self._propagation is None:
            return Answer(None)
        if source not in self._answers:
            self._answers[source] = self._propagation.ask(self._in_aten_order(source))
        return self._answers[source]

    def forget(self) -> None:
        """Free the answers, of which a large table has many."""
        self._answers.clear()

    def cache_key(self, source: Layouts | None = None) -> Any:
        """Equal for two calls that DTensor's cache cannot tell apart. By default all is replicated."""
        assert self._propagation is not None
        source = source or (self._whole,) * len(self._sample.tensors)
        return self._propagation.cache_key(self._in_aten_order(source))

    def offers(self, source: Layouts) -> Sequence[Offer]:
        """The rules that DTensor weighs for this source, or else the one that it gives."""
        answer = self.answer(source)
        return answer.weighed or list(filter(None, [answer.picked]))

    def offered_inputs(self, source: Layouts) -> list[Layouts]:
        distinct = dict.fromkeys(offer.inputs for offer in self.offers(source))
        return [self._inputs(inputs, source) for inputs in distinct]

    def as_rule(self, offer: Offer, source: Layouts) -> Rule:
        return self._inputs(offer.inputs, source), self._outputs(offer.outputs)

    def forcing(self, source: Layouts, output: Layouts) -> tuple[Any, tuple[Layout | None, ...]]:
        """What makes a real run use a rule that DTensor offers but does not pick."""
        offered = (offer.outputs for offer in self.answer(source).weighed)
        return self._sample.op, next((o for o in offered if self._outputs(o) == output), ())

    def _in_aten_order(self, source: Layouts) -> Layouts:
        return source if self._same_order else tuple(source[slot] for slot in self._sample.slots)

    def _inputs(self, aten: Layouts, source: Layouts) -> Layouts:
        if self._same_order and len(aten) == len(source):
            return aten
        changed = {i: x for i, x in zip(self._sample.slots, aten, strict=False) if x != source[i]}
        return tuple(changed.get(i, layout) for i, layout in enumerate(source))

    def _outputs(self, aten: Sequence[Layout | None]) -> Layouts:
        if len(aten) == 1:  # one layout may stand for a whole list of results
            aten = list(aten) * len(self._sample.program.calls[0].results)
        kept = (aten[k] if k < len(aten) else None for k in self._sample.output_slots)
        return tuple(self._whole if layout is None else layout for layout in kept)

    def _refusal(self, error: Exception) -> Claim:
        op, (line, home) = self._sample.op, self._site
        in_users_rule = line if isinstance(error, MalformedRule) else sites.in_users_rule(error)
        if in_users_rule:
            why = f"your rule raises {describe(error)}"
            return Claim(self.path, refusal=why, site=in_users_rule, home=home, rule_raises=True)
        if self.path in ("none", "decomposition") and isinstance(error, NotImplementedError):
            return Claim("none", refusal=f"DTensor has no rule for {op}: {describe(error)}")
        why = f"DTensor's rule raises {describe(error)}"
        if schemas.lacks_fake_kernel(op):
            why = registry.fake_kernel_advice(op)
        if not registry.has_users_rule(op):
            line = sites.of_error(error) or line
        return Claim(self.path, refusal=why, site=line, home=home)


def answer_for_step(step: Step, topology: Topology) -> Answer:
    """What DTensor weighs for one call of a real run. A handler weighs nothing, and a call on a
    submesh cannot be asked about."""
    call = step.call
    if call is None or registry.path_of(call.op) == "handler" or step.inputs[0].submesh is not None:
        return Answer(None)
    wholes = [h.local.new_empty_strided(h.shape, h.stride, dtype=h.dtype) for h in step.inputs]
    source = tuple(held.layout for held in step.inputs)
    args, kwargs = call.filled_with(wholes)
    return Propagation(call.op, args, kwargs, topology).ask(source)
