"""The verdict on one rule: a pure function of what DTensor claims, what it did, and the truth.

`pipeline.py` then changes two kinds: an undecided run of a function with a reference is `untested`,
and a missing rule that holds only in a trivial case is `implied`.
"""

from collections.abc import Callable, Iterable, Iterator

import torch

from ..calls.copies import same_values
from ..calls.sample import Sample
from ..errors import attempt
from ..placements.notation import (
    Layouts,
    Mesh,
    R,
    Rule,
    collectives_between,
    implying_layouts,
    show,
)
from ..samples import vary
from ..samples.changes import call_of, changed_sample, is_quantity
from ..torchapi.convert import torch_forbids
from ..truth.judge import GroundTruth, Judgement, as_candidates
from .records import Row, Run, SourceResult

_DRAWS = 8  # on which a call must do nothing, as one of few elements may by chance


def saved_collectives(source_result: SourceResult, output: Layouts) -> list[str] | None:
    """What DTensor sends today to get from the source to this output; None if it cannot."""
    run, target, result = source_result.run, source_result.target, source_result.result
    if result is None or target is None:
        return None
    seen = run.comm_bytes is not None and not run.differentiated
    on_the_way = (
        list(run.collectives) if seen else collectives_between(source_result.source, target)
    )
    if source_result.claim.path in ("handler", "composite") and source_result.moved and not seen:
        on_the_way = on_the_way or ["a redistribution inside"]
    return on_the_way or collectives_between(result, output)


class RuleWorth:
    """Tells the `missing` rules of one sample from the `implied` ones."""

    def __init__(self, sample: Sample, mesh: Mesh) -> None:
        self._sample, self._mesh = sample, mesh
        self._shapes = [each.shape for each in (*sample.tensors, *sample.traits.outputs)]  # type: ignore[attr-defined]

    def why_implied(
        self, source_result: SourceResult, judgement: Judgement, output: Layouts
    ) -> str | None:
        """None if the rule is worth adding. Otherwise why not, or "" where that is plain to see."""
        source = source_result.source
        if self._says_nothing_new(source, judgement, output):
            return ""
        if not all(tensor.numel() for tensor in self._sample.tensors):
            return "an input is empty, and then most rules hold"
        if any(source[i] != output[k] for k, i in self._sample.traits.written_outputs):
            return "it would change the placement of a tensor that the op writes to, which DTensor forbids"
        for layout in filter(torch_forbids, (*source, *output)):
            return f"torch forbids the layout {show((layout,))}, which mixes kinds of partial"
        if (
            source_result.dispatch in ("ok", "skipped")
            and saved_collectives(source_result, output) == []
        ):
            return "DTensor already reaches this output without a collective"
        return None

    def is_worth_adding(
        self, source_result: SourceResult, judgement: Judgement, output: Layouts
    ) -> bool:
        return self.why_implied(source_result, judgement, output) is None

    def _says_nothing_new(self, source: Layouts, judgement: Judgement, output: Layouts) -> bool:
        mesh = self._mesh
        unsplit = [n == 1 or all(layout[k] == R for layout in source) for k, n in enumerate(mesh)]
        for layout, shape in zip((*source, *output), self._shapes, strict=False):
            for is_unsplit, placement in zip(unsplit, layout, strict=True):
                cuts_nothing = placement.is_shard and shape[placement.dim] <= 1
                is_empty_output = 0 in shape and len(output) > 1
                if placement != R and (is_unsplit or cuts_nothing or is_empty_output):
                    return True
        if all(unsplit) or any(
            source[i] != output[k] for k, i in self._sample.traits.out_arguments
        ):
            return True
        pairs = zip(output, judgement.valid_layouts, strict=True)
        return any(
            plainer in standing
            for layout, standing in pairs
            for plainer in implying_layouts(layout)
        )


def trivial_rules(sample: Sample, mesh: Mesh, seed: int, rules: Iterable[Rule]) -> dict[Rule, str]:
    """Of these true rules, those that hold only as the op has nothing to do, each with why."""
    waiting = list(rules)
    found: dict[Rule, str] = {}
    if not waiting:
        return found
    for others, why in _calls_with_more_to_do(sample):
        false = waiting
        for other in others:
            # No rule that splits anything holds for a random op.
            if not other.traits.untestable:
                judged = GroundTruth(other, mesh, seed).judge(as_candidates(false))
                false = [
                    r for r in false if not judged[r[0]].untested and judged[r[0]].refutation(r[1])
                ]
        found.update(dict.fromkeys(false, why))
        waiting = [rule for rule in waiting if rule not in found]
        if not waiting:
            break
    return found


def _calls_with_more_to_do(sample: Sample) -> Iterator[tuple[list[Sample], str]]:
    """Groups of calls like the sample's, with what to say of a rule that all of a group refute."""

    def is_alike(other: Sample) -> bool:
        pairs = ((other.tensors, sample.tensors), (other.traits.outputs, sample.traits.outputs))
        return all(len(a) == len(b) for a, b in pairs)

    for larger in filter(is_alike, vary.larger_samples(sample)):
        why = "it holds only because the op has nothing to do on a single element"
        yield [larger], f"{why}: it is false for {larger.shapes}"
    call = call_of(sample)
    unusual = [
        p.name
        for p in call.plain_parameters
        if is_quantity(p) and call.arguments[p.name] not in (p.default, None)
    ]
    idle = _ways_of_doing_nothing(sample) if unusual and sample.traits.resizable else set()
    if idle:
        for name in unusual:
            value, busier = call.arguments[name], []
            for number in (2, -1, 0.5):  # to either side of 0 and 1, and between them
                new = [number] * len(value) if isinstance(value, (list, tuple)) else number
                other = changed_sample(call.with_arguments({name: new}))
                if other and is_alike(other) and _ways_of_doing_nothing(other) < idle:
                    busier.append(other)
            if busier:
                what = min(idle - _ways_of_doing_nothing(busier[0]))
                yield busier, f"it needs {name}={value}, with which the op {what}"


def _ways_of_doing_nothing(sample: Sample) -> set[str]:
    """The ways in which the call does next to nothing, on each of a few draws of data."""
    if sample.traits.untestable:
        return set()
    generator = torch.Generator().manual_seed(0)

    def redrawn(tensor: torch.Tensor) -> torch.Tensor:
        steps = torch.randint(-500, 500, tensor.shape, generator=generator)
        return (steps / 64 if tensor.is_floating_point() else steps).to(tensor)

    roles = enumerate(zip(sample.traits.roles, sample.tensors, strict=True))
    data = [i for i, (role, tensor) in roles if role == "data" and tensor.dtype != torch.bool]
    returned, ignored = set(data), set(data)
    for _ in range(_DRAWS):
        inputs = [redrawn(t) if i in data else t for i, t in enumerate(sample.tensors)]
        outputs = attempt(sample.run, inputs)
        if not outputs or not (returned or ignored):
            return set()
        returned = {i for i in returned if same_values(outputs[0], inputs[i])}
        for i in sorted(ignored):
            again = attempt(sample.run, [*inputs[:i], redrawn(inputs[i]), *inputs[i + 1 :]])
            if not (again and all(map(same_values, outputs, again))):
                ignored.remove(i)
    return {f"returns input {i} as it is" for i in returned} | {
        f"ignores input {i}" for i in ignored
    }


def _verdict_of_false_claim(
    source_result: SourceResult, output: Layouts, why: str, run: Run | None
) -> tuple[str, str]:
    """The verdict and reason for a claimed rule that the trials refute, after `run` on their data."""
    if run is None or run.dispatch == "skipped":
        detail = run.reason if run else source_result.reason
        return (
            "untested",
            f"the claimed rule looks false ({why}), but no run could confirm it: {detail}",
        )
    if run.dispatch == "ok":
        reason = (
            "the bare op on the pieces would be wrong, but DTensor gets the counterexample right"
        )
        if source_result.claim.path == "handler":
            reason += ": it has a handler for this op"
        if run.collectives:
            reason += f", with {', '.join(dict.fromkeys(run.collectives))}"
        return "correct", reason
    if output != source_result.result:
        return "incorrect", f"DTensor offers this rule, though it picks another here, and {why}"
    return "incorrect", f"DTensor claims this rule, but {why}; {run.reason}"


def verdict(
    source_result: SourceResult,
    judgement: Judgement | None,
    output: Layouts,
    confirmation: Run | None,
    implied: Callable[[SourceResult, Judgement, Layouts], str | None],
) -> Row:
    """`confirmation` is DTensor's run on the rule's counterexample. `implied` is asked of a valid
    rule that is not claimed: it gives None if that is worth adding, else a reason or ""."""
    why_untested = judgement.why_untested(output) if judgement else ""
    known = judgement is not None and not why_untested
    refutation = judgement.refutation(output) if judgement and known else None
    valid = refutation is None if known else None
    claimed, run = output in source_result.claim.outputs, source_result.run
    why = refutation.failure.text if refutation else ""
    reason = source_result.reason or why
    if (run.dispatch == "wrong" or run.earlier is not None) and output == source_result.result:
        found = "incorrect"
    elif source_result.rule_crash and all(p == R for layout in output for p in layout):
        found = "incorrect"  # there is no result, so the replicated one stands for the source
    elif valid is None:
        found, reason = "untested", why_untested or reason
    elif claimed and not valid:
        found, reason = _verdict_of_false_claim(source_result, output, why, confirmation)
    elif claimed or not valid:
        found = "correct" if claimed else "invalid"
    else:
        assert judgement is not None
        why_implied = implied(source_result, judgement, output)
        found, reason = "missing" if why_implied is None else "implied", why_implied or reason
    proved = bool(valid and judgement and judgement.is_proved(output))
    return Row(
        output, valid, refutation.trial if refutation else "", claimed, found, reason, proved
    )
