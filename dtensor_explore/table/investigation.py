"""Asking the three questions about one sample: claims, the real run, ground truth."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..internals import registry, schemas
from ..internals.claims import Claims, Reply
from ..internals.world import World
from ..placements.notation import Layout, Layouts, Pattern, Placement, R, replicated
from ..placements.options import ORDINARY, layouts_for
from ..samples.sample import Sample
from ..truth.draw import Draw
from ..truth.judge import Judgement, Truth
from ..truth.trials import OWN_VALUES, SECOND_OPINIONS, Trial
from . import sources
from .options import Options
from .real_run import Outcome, RealRun
from .records import Finding

_SEVERITY = ("skipped", "ok", "raises", "diverges", "wrong")


@dataclass
class Answers:
    """All that is known about one source."""

    finding: Finding
    claimed: list[Layouts] = field(default_factory=list)
    judgement: Judgement | None = None
    # For a claimed output that ground truth refutes: what DTensor makes of the counterexample.
    confirmations: dict[Layouts, Outcome] = field(default_factory=dict)


@functools.lru_cache(maxsize=4096)
def unmasked(layouts: Layouts) -> Layouts:
    """A rank masks its replica of an index by itself, so MaskP on an input moves no data."""
    return tuple(tuple(R if p.kind == "MaskP" else p for p in layout) for layout in layouts)


def _is_rare(placement: Placement) -> bool:
    return placement.kind not in ("R", "S") and placement.op not in ORDINARY


class Investigation:
    def __init__(self, sample: Sample, options: Options, world: World) -> None:
        self.sample, self.options, self.mesh = sample, options, options.mesh
        self.path = registry.path_of(sample.op) if sample.single else "composite"
        # Only a run shows what a handler or a chain of ops does.
        self._rule_decides = self.path not in ("handler", "composite")
        self.claims = (
            Claims(sample.op, *sample.aten_arguments(), self.mesh) if sample.single else None
        )
        self._world = world
        self._replies: dict[Layouts, Reply] = {}
        self._rare_outputs: list[set[Placement]] = [set() for _ in sample.traits.outputs]
        self.answers: dict[Layouts, Answers] = {}
        self.source_count = 0

    @functools.cached_property
    def truth(self) -> Truth:
        return Truth(self.sample, self.mesh, self.options.seed)

    @functools.cached_property
    def real(self) -> RealRun:
        return RealRun(self.sample, self._world, self.options.backward)

    def forget_data(self) -> None:
        for name in ("truth", "real"):
            vars(self).pop(name, None)
        self._replies.clear()

    # Claims

    def _reply(self, source: Layouts) -> Reply:
        if self.claims is None:
            return Reply(self.path)
        if source not in self._replies:
            self._replies[source] = self.claims.ask(self._aten_source(source))
        return self._replies[source]

    def _aten_source(self, source: Layouts) -> Layouts:
        return tuple(source[slot] for slot in self.sample.slots)

    def _own_inputs(self, aten: Layouts, source: Layouts) -> Layouts:
        """From the aten call's order of tensors to the user's."""
        changed = {i: x for i, x in zip(self.sample.slots, aten, strict=False) if x != source[i]}
        return tuple(changed.get(i, layout) for i, layout in enumerate(source))

    def _own_outputs(self, aten: Sequence[Layout | None]) -> Layouts:
        spread = aten if len(aten) > 1 else list(aten) * len(self.sample.program.calls[0].results)
        kept = (spread[k] if k < len(spread) else None for k in self.sample.output_slots)
        return tuple(layout or replicated(self.mesh) for layout in kept)

    def _offered_inputs(self, source: Layouts) -> list[Layouts]:
        offered = dict.fromkeys(inputs for inputs, _ in self._reply(source).offered)
        return [self._own_inputs(inputs, source) for inputs in offered]

    def _ask(self, source: Layouts) -> Answers:
        reply = self._reply(source)
        if reply.picked is None or not self._rule_decides:
            rule_failed = self._rule_decides or self.sample.traits.untestable
            return Answers(Finding(source, reply.path, reason=reply.error if rule_failed else ""))
        target, result = (
            self._own_inputs(reply.picked[0], source),
            self._own_outputs(reply.picked[1]),
        )
        asked = unmasked(self._aten_source(source))
        claimed = [
            self._own_outputs(outputs)
            for inputs, outputs in (reply.picked, *reply.offered)
            if unmasked(inputs) == asked
        ]
        moved = unmasked(target) != unmasked(source)
        finding = Finding(source, reply.path, target, result, moved=moved)
        return Answers(finding, list(dict.fromkeys(claimed)))

    # Sources

    def choose_sources(self, patterns: Sequence[Pattern], limit: float) -> list[Layouts]:
        chosen: dict[Layouts, None] = {}
        for pattern in patterns:
            share = max(1.0, limit / len(patterns))
            rare: list[set[Placement]] = [set() for _ in pattern]
            found, count = self._select(pattern, rare, share)
            offered = {inputs for source in found for inputs in self._offered_inputs(source)}
            for inputs in offered:
                for more, layout in zip(rare, inputs, strict=True):
                    more.update(p for p in layout if _is_rare(p))
            if any(rare):
                found, count = self._select(pattern, rare, share)
            masked = sorted(
                inputs
                for inputs in offered
                if inputs != unmasked(inputs)
                and all(want in (None, got) for want, got in zip(pattern, inputs, strict=True))
            )
            self.source_count += count - len(found)
            chosen.update(dict.fromkeys(found + masked))
        self.source_count += len(chosen)
        return list(chosen)

    def _select(
        self, pattern: Pattern, rare: Sequence[Iterable[Placement]], limit: float
    ) -> tuple[list[Layouts], int]:
        choices = sources.choices_for(pattern, self.sample, self.mesh, rare)
        found = sources.select(choices, self.sample, self.mesh, limit, self._offered_inputs)
        return found, math.prod(map(len, choices))

    # The three questions

    def run(self, chosen: Sequence[Layouts], tick: Callable[[float], None]) -> None:
        testable = not self.sample.traits.untestable
        for source in chosen:
            answers = self.answers[source] = self._ask(source)
            wanted = answers.claimed or not self.options.incorrect_only or not self._rule_decides
            if testable and wanted and (self.options.dispatch or not self._rule_decides):
                self._run_own_values(answers)
            tick(0.7 / len(chosen))
        if not testable:
            return
        judgements = self.truth.judge(self._candidates(), tick=lambda share: tick(0.3 * share))
        for answers in self.answers.values():
            answers.judgement = judgements.get(answers.finding.source)
            self._confirm(answers, judgements)

    def _run_own_values(self, answers: Answers) -> None:
        source = answers.finding.source
        draw = self.truth.draw(OWN_VALUES.name, source)
        if draw is None:
            why = (
                f"the op rejects the sample's values here: {self.truth.drawer.domain.last_refusal}"
            )
            answers.finding = dataclasses.replace(answers.finding, reason=why)
            return
        backward = self.options.backward
        outcome = self.real.outcome(source, draw, backward)
        # Ground truth finds data against a rule, but not against the rest of what a run does.
        beyond_rule = not self._rule_decides or backward or self.sample.mutated
        if beyond_rule and self.options.dispatch:
            more = self.truth.drawer.domain.beyond_own_values
            outcome, draw = self._press(outcome, draw, source, more, backward=backward)
        if outcome.result is not None:
            answers.finding = dataclasses.replace(
                answers.finding,
                target=outcome.target,
                result=outcome.result,
                moved=outcome.moved,
                collectives=outcome.collectives,
            )
            if not self._rule_decides and not outcome.moved:
                answers.claimed = [outcome.result]
        if self.options.dispatch or outcome.dispatch == "wrong":
            self.note(answers, outcome, draw)
        else:
            answers.finding = dataclasses.replace(answers.finding, reason=outcome.reason)

    def _press(
        self, outcome: Outcome, draw: Draw, source: Layouts, trials: Sequence[Trial], **how: Any
    ) -> tuple[Outcome, Draw]:
        """Run a source that was ok on more data. The first wrong run counts, if there is one."""
        for trial in trials if outcome.dispatch == "ok" else ():
            other = self.truth.draw(trial.name, source)
            if other and (again := self.real.outcome(source, other, **how)).dispatch == "wrong":
                return again, other
        return outcome, draw

    def note(self, answers: Answers, outcome: Outcome, draw: Draw) -> None:
        finding = answers.finding
        stride_note = finding.stride_note or outcome.stride_note
        refusal = outcome.dispatch == "raises" and not answers.claimed
        at_fault = outcome.dispatch in ("wrong", "raises", "diverges") and not refusal
        answers.finding = dataclasses.replace(
            finding,
            dispatch=outcome.dispatch,
            strides="mismatch" if stride_note else "ok",
            stride_note=stride_note,
            reason=finding.reason
            if finding.reason and outcome.dispatch == "raises"
            else outcome.reason or self.real.no_gradient,
            fault=outcome.fault,
            witness=draw.witness(finding.source) if at_fault else None,
            gradients=self.real.differentiable,
        )

    def _candidates(self) -> dict[Layouts, list[list[Layout]]]:
        """For each source and each target, the layouts to test for each output."""
        named: dict[Layouts, list[Layouts]] = {}
        for source, answers in self.answers.items():
            finding = answers.finding
            named.setdefault(source, []).extend(answers.claimed)
            if finding.result is not None:
                named[source].append(finding.result)
                if finding.target is not None and self._rule_decides:
                    named.setdefault(finding.target, []).append(finding.result)
        metas = self.sample.traits.outputs
        for output in {output for outputs in named.values() for output in outputs}:
            for rare, layout in zip(self._rare_outputs, output, strict=False):
                rare.update(p for p in layout if p.kind not in ("R", "S"))
        candidates = {}
        for source, outputs in named.items():
            everything = source in self.answers and not self.options.incorrect_only
            usual = self.output_choices(source) if everything else [[] for _ in metas]
            fitting = [output for output in outputs if len(output) == len(metas)]
            if fitting or everything:
                candidates[source] = [
                    list(dict.fromkeys([*layouts, *(output[k] for output in fitting)]))
                    for k, layouts in enumerate(usual)
                ]
        return candidates

    def output_choices(self, source: Layouts) -> list[list[Layout]]:
        carried = {p for layout in source for p in layout}
        return self._output_choices(frozenset(filter(_is_rare, carried)))

    @functools.cached_property
    def _output_choices(self) -> Callable[[frozenset[Placement]], list[list[Layout]]]:
        metas, rare_outputs, mesh = self.sample.traits.outputs, self._rare_outputs, self.mesh

        @functools.cache
        def choices(carried: frozenset[Placement]) -> list[list[Layout]]:
            made = []
            for (shape, dtype), rare in zip(metas, rare_outputs, strict=True):
                moved = {
                    p._replace(dim=d) for p in carried if p.is_shard for d in range(len(shape))
                }
                made.append(layouts_for(len(shape), dtype, mesh, rare | carried | moved))
            return made

        return choices

    def _confirm(self, answers: Answers, judgements: dict[Layouts, Judgement]) -> None:
        """Hand DTensor the counterexample of each false rule that it offers or picks."""
        finding, judgement = answers.finding, answers.judgement
        source, result = finding.source, finding.result
        suspects = [(output, judgement) for output in answers.claimed]
        if result is not None and finding.moved and finding.dispatch in ("ok", "skipped"):
            used = finding.target if self._rule_decides and finding.target else source
            suspects += [(result, judgements.get(used))] * self.options.dispatch
        for output, judged in suspects:
            refutation = judged.refutation(output) if judged and not judged.untested else None
            draw = refutation and self.truth.draw(refutation.trial, source)
            if not draw:
                continue
            picked = output == result
            if (
                picked
                and answers.finding.dispatch == "wrong"
                and answers.finding.fault.startswith("output")
            ):
                continue
            how = {} if picked else self._forcing(source, output)
            outcome = self.real.outcome(source, draw, **how)
            if output in answers.claimed:  # only runs stand between this false rule and `correct`
                outcome, draw = self._press(outcome, draw, source, SECOND_OPINIONS, **how)
            answers.confirmations.setdefault(output, outcome)
            worse = _SEVERITY.index(outcome.dispatch) > _SEVERITY.index(answers.finding.dispatch)
            if picked and (worse or outcome.dispatch == "wrong"):
                self.note(answers, outcome, draw)

    def _forcing(self, source: Layouts, output: Layouts) -> dict[str, Any]:
        """Options that make the real run use a rule that DTensor offers but does not pick."""
        offers = (outputs for _, outputs in self._reply(source).offered)
        aten = next((outputs for outputs in offers if self._own_outputs(outputs) == output), ())
        return {"prefer": (self.sample.op, aten), "cold": True}

    def warnings(self) -> list[str]:
        found = [registry.ignored_registration(op) for op in dict.fromkeys(self._named_ops())]
        found += [registry.passed_over(self.sample.op)] if self.sample.single else []
        if self._rule_decides and self.path not in ("none", "decomposition"):
            whole = (replicated(self.mesh),) * len(self.sample.tensors)
            errors = [self._reply(source).error for source in (whole, *self.answers)]
            if all(errors):
                found.append(f"The rule of {self.sample.op} fails for every source: {errors[0]}")
        return [text for text in found if text]

    def _named_ops(self) -> list[schemas.Overload]:
        called = [call.known for call in self.sample.program.calls]
        callee = getattr(self.sample.function, "callee", None)
        return [*self.sample.traits.ops, *filter(schemas.is_overload, [*called, callee])]
