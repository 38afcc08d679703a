"""What DTensor claims for each source of a sample, in the sample's own order of tensors."""

from collections.abc import Sequence
from typing import Any

from ..capture.sample import Sample
from ..errors import describe
from ..placements.notation import Layout, Layouts, Topology, replicated, unmasked
from ..torchapi import registry, schemas, sites
from ..torchapi.claims import Answer, Propagation
from .fitting import MalformedRule
from .records import Claim


class Claims:
    def __init__(self, sample: Sample, topology: Topology) -> None:
        self._sample, self._whole = sample, replicated(topology.mesh)
        self.path = registry.path_of(sample.op) if sample.single else "composite"
        self.by_rule = self.path not in ("handler", "composite")
        ops = sample.traits.ops
        self.site = (
            sites.of_rule(ops[0]) if len(ops) == 1 and not sample.has_reference else sites.Site()
        )
        self._answers: dict[Layouts, Answer] = {}
        self._propagation = (
            Propagation(sample.op, *sample.aten_arguments(), topology) if sample.single else None
        )
        self._in_order = sample.single and sample.slots == tuple(range(len(sample.tensors)))

    def forget(self) -> None:
        self._answers.clear()

    def cache_key(self) -> Any:
        assert self._propagation is not None
        return self._propagation.cache_key((self._whole,) * len(self._sample.slots))

    def answer(self, source: Layouts) -> Answer:
        """In the aten call's order."""
        if self._propagation is None:
            return Answer(None)
        if (found := self._answers.get(source)) is None:
            found = self._answers[source] = self._propagation.ask(self._aten_source(source))
        return found

    def _aten_source(self, source: Layouts) -> Layouts:
        return source if self._in_order else tuple(source[slot] for slot in self._sample.slots)

    def own_inputs(self, aten: Layouts, source: Layouts) -> Layouts:
        if self._in_order and len(aten) == len(source):
            return aten
        changed = {i: x for i, x in zip(self._sample.slots, aten, strict=False) if x != source[i]}
        return tuple(changed.get(i, layout) for i, layout in enumerate(source))

    def own_outputs(self, aten: Sequence[Layout | None]) -> Layouts:
        spread = aten if len(aten) > 1 else list(aten) * len(self._sample.program.calls[0].results)
        kept = (spread[k] if k < len(spread) else None for k in self._sample.output_slots)
        return tuple(self._whole if layout is None else layout for layout in kept)

    def offered_inputs(self, source: Layouts) -> list[Layouts]:
        answer = self.answer(source)
        offers = answer.weighed or ([answer.picked] if answer.picked else [])
        return [
            self.own_inputs(inputs, source) for inputs in dict.fromkeys(o.inputs for o in offers)
        ]

    def offered_rules(self, source: Layouts) -> list[tuple[Layouts, Layouts]]:
        """The inputs and outputs of each rule that DTensor weighs for this source."""
        answer = self.answer(source)
        offers = answer.weighed or filter(None, [answer.picked])
        rules = ((self.own_inputs(o.inputs, source), self.own_outputs(o.outputs)) for o in offers)
        return list(dict.fromkeys(rules))

    def forcing(self, source: Layouts, output: Layouts) -> tuple[Any, tuple[Layout | None, ...]]:
        """What makes a real run use a rule that DTensor offers but does not pick."""
        offers = (offer.outputs for offer in self.answer(source).weighed)
        return self._sample.op, next((o for o in offers if self.own_outputs(o) == output), ())

    def claim(self, source: Layouts) -> Claim:
        line, home = self.site
        if not self.by_rule and not self._sample.traits.untestable:
            return Claim(self.path, site=line, home=home)
        answer = self.answer(source)
        if answer.error is not None:
            return self._refusal(answer.error)
        if answer.picked is None or not self.by_rule:
            return Claim(self.path, site=line, home=home)
        path = self.path
        decomposition_failed = path == "decomposition" and not answer.weighed
        if decomposition_failed and registry.rule_of(self._sample.op, "prop_rule"):
            path = "prop_rule"
            line, home = sites.of_rule(self._sample.op, path)
        if not all(self.own_outputs(answer.picked.outputs)):
            why = "DTensor's rule gives None as a placement of an output"
            return Claim(self.path, refusal=why, site=line, home=home)
        target = self.own_inputs(answer.picked.inputs, source)
        asked = unmasked(self._aten_source(source))
        offers = (answer.picked, *answer.weighed)
        outputs = dict.fromkeys(
            self.own_outputs(o.outputs) for o in offers if unmasked(o.inputs) == asked
        )
        moved = unmasked(target) != unmasked(source)
        result = self.own_outputs(answer.picked.outputs)
        return Claim(path, target, result, tuple(filter(all, outputs)), moved, site=line, home=home)

    def _refusal(self, error: Exception) -> Claim:
        op, path = self._sample.op, self.path
        line = self.site.line if isinstance(error, MalformedRule) else sites.in_users_rule(error)
        if line:
            why = f"your rule raises {describe(error)}"
            return Claim(path, refusal=why, site=line, home=self.site.home, rule_raises=True)
        if path in ("none", "decomposition") and isinstance(error, NotImplementedError):
            return Claim("none", refusal=f"DTensor has no rule for {op}: {describe(error)}")
        why = f"DTensor's rule raises {describe(error)}"
        why = registry.fake_kernel_advice(op) if schemas.lacks_fake_kernel(op) else why
        site = (
            self.site.line
            if registry.has_users_rule(op)
            else sites.of_error(error) or self.site.line
        )
        return Claim(path, refusal=why, site=site, home=self.site.home)
