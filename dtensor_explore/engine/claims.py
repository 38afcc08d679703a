"""What DTensor's sharding propagation claims for each source of a sample."""

from collections.abc import Sequence

from ..calls.sample import Sample
from ..errors import describe
from ..placements.notation import (
    Layout,
    Layouts,
    Rule,
    Topology,
    replicated,
    without_masks,
)
from ..ranks.observer import Step
from ..torchapi import registry, schemas, sites
from ..torchapi.registry import Offer, Propagation, PropagationAnswer
from ..torchapi.schemas import Overload
from .records import Claim
from .users_rules import MalformedRule


class Claims:
    """Asks DTensor's sharding propagation about one sample, once for each source.

    The aten call may take the sample's tensors in another order, or twice, and may have outputs
    that the sample drops. DTensor's answer is in the aten call's terms, and all else in the sample's.
    """

    def __init__(self, sample: Sample, topology: Topology) -> None:
        self._sample, self._whole = sample, replicated(topology.mesh)
        self.path = registry.path_of(sample.op) if sample.is_one_aten_call else "composite"
        self.by_rule = self.path not in ("handler", "composite")  # else only a run can tell
        self._site = sites.Site()
        if len(sample.traits.ops) == 1 and not sample.has_reference:
            self._site = sites.of_rule(sample.traits.ops[0])
        self._answers: dict[Layouts, PropagationAnswer] = {}
        self._propagation = None
        if sample.is_one_aten_call:
            args, kwargs = sample.aten_arguments()
            self._propagation = Propagation(sample.op, args, kwargs, topology)
        self._same_order = sample.is_one_aten_call and sample.slots == tuple(
            range(len(sample.tensors))
        )

    def claim(self, source: Layouts) -> Claim:
        path, (line, home) = self.path, self._site
        if not self.by_rule and not self._sample.traits.untestable:
            return Claim(path, site=line, rule_function=home)
        answer = self.answer(source)
        if answer.error is not None:
            return self._refusal(answer.error)
        if answer.picked is None or not self.by_rule:
            return Claim(path, site=line, rule_function=home)
        decomposition_failed = path == "decomposition" and not answer.weighed
        if decomposition_failed and registry.rule_of(self._sample.op, "prop_rule"):
            path = "prop_rule"
            line, home = sites.of_rule(self._sample.op, path)
        target, result = self.as_rule(answer.picked, source)
        if not all(result):
            why = "DTensor's rule gives None as a placement of an output"
            return Claim(path, refusal=why, site=line, rule_function=home)
        asked = without_masks(self._in_aten_order(source))
        unmoved = (o for o in (answer.picked, *answer.weighed) if without_masks(o.inputs) == asked)
        outputs = dict.fromkeys(self._outputs(offer.outputs) for offer in unmoved)
        moved = without_masks(target) != without_masks(source)
        return Claim(
            path, target, result, tuple(filter(all, outputs)), moved, site=line, rule_function=home
        )

    def answer(self, source: Layouts) -> PropagationAnswer:
        if self._propagation is None:
            return PropagationAnswer(None)
        if source not in self._answers:
            self._answers[source] = self._propagation.ask(self._in_aten_order(source))
        return self._answers[source]

    def free_answers(self) -> None:
        """Free the answers, of which a large table has many."""
        self._answers.clear()

    def cache_key(self, source: Layouts | None = None) -> object:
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

    def preference_for(
        self, source: Layouts, output: Layouts
    ) -> tuple[Overload, tuple[Layout | None, ...]]:
        """What makes a real run use a rule that DTensor offers but does not pick."""
        offered = (offer.outputs for offer in self.answer(source).weighed)
        return self._sample.op, next((o for o in offered if self._outputs(o) == output), ())

    def _in_aten_order(self, source: Layouts) -> Layouts:
        return source if self._same_order else tuple(source[slot] for slot in self._sample.slots)

    def _inputs(self, aten: Layouts, source: Layouts) -> Layouts:
        if self._same_order and len(aten) == len(source):
            return aten
        changed = {
            i: layout
            for i, layout in zip(self._sample.slots, aten, strict=False)
            if layout != source[i]
        }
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
            return Claim(
                self.path, refusal=why, site=in_users_rule, rule_function=home, rule_raises=True
            )
        if self.path in ("none", "decomposition") and isinstance(error, NotImplementedError):
            return Claim("none", refusal=f"DTensor has no rule for {op}: {describe(error)}")
        why = f"DTensor's rule raises {describe(error)}"
        if schemas.lacks_fake_kernel(op):
            why = registry.fake_kernel_advice(op)
        if not registry.has_users_rule(op):
            line = sites.of_error(error) or line
        return Claim(self.path, refusal=why, site=line, rule_function=home)


def answer_for_step(step: Step, topology: Topology) -> PropagationAnswer:
    """What DTensor weighs for one call of a real run. A handler weighs nothing, and a call on a
    submesh cannot be asked about."""
    call = step.call
    if call is None or registry.path_of(call.op) == "handler" or step.inputs[0].submesh is not None:
        return PropagationAnswer(None)
    wholes = [
        piece.local.new_empty_strided(piece.shape, piece.stride, dtype=piece.dtype)
        for piece in step.inputs
    ]
    source = tuple(piece.layout for piece in step.inputs)
    args, kwargs = call.filled_with(wholes)
    return Propagation(call.op, args, kwargs, topology).ask(source)
