"""Whether a valid rule that DTensor lacks is worth adding."""

from collections.abc import Iterable

from ..placements.notation import Layouts, R, show, transfers
from ..placements.options import simpler
from ..samples import vary
from ..torchapi.convert import forbids
from .investigation import Investigation, Rule
from .records import Finding
from .truth.judge import Truth, as_candidates


def saved_collectives(finding: Finding, output: Layouts) -> list[str] | None:
    """What DTensor sends today to get from the source to this output; None if it cannot."""
    run, target, result = finding.run, finding.target, finding.result
    if result is None or target is None:
        return None
    seen = run.comm_bytes is not None and not run.differentiated
    on_the_way = list(run.collectives) if seen else transfers(finding.source, target)
    if finding.claim.path in ("handler", "composite") and finding.moved and not seen:
        on_the_way = on_the_way or ["a redistribution inside"]
    return on_the_way or transfers(result, output)


class Worth:
    def __init__(self, investigation: Investigation) -> None:
        self._found, self._sample = investigation, investigation.sample
        self._shapes = [t.shape for t in self._sample.tensors] + [
            m.shape for m in self._sample.traits.outputs
        ]

    def _says_nothing_new(self, source: Layouts, output: Layouts) -> bool:
        mesh, judged = self._found.mesh, self._found.judgements[source]
        placed = list(zip((*source, *output), self._shapes, strict=False))
        idle = [n == 1 or all(layout[k] == R for layout in source) for k, n in enumerate(mesh)]
        return (
            all(idle)
            or any(idle[k] and p != R for layout, _ in placed for k, p in enumerate(layout))
            or any(p.is_shard and shape[p.dim] <= 1 for layout, shape in placed for p in layout)
            or any(source[i] != output[k] for k, i in self._sample.traits.overwritten)
            or any(0 in shape and set(layout) != {R} for layout, shape in placed if len(output) > 1)
            or any(
                plainer in standing
                for layout, standing in zip(output, judged.standing, strict=True)
                for plainer in simpler(layout)
            )
        )

    def implied(self, source: Layouts, output: Layouts) -> str | None:
        if self._says_nothing_new(source, output):
            return ""
        if forbidden := [layout for layout in (*source, *output) if forbids(layout)]:
            return f"torch forbids the layout {show(tuple(forbidden[:1]))}, which mixes kinds of partial"
        finding = self._found.findings[source]
        if finding.dispatch in ("ok", "skipped") and saved_collectives(finding, output) == []:
            return "DTensor already reaches this output without a collective"
        return None

    def idle(self, rules: Iterable[Rule]) -> dict[Rule, str]:
        """Of these rules, those that hold only as the op has nothing to do on a single element."""
        waiting, found = list(rules), {}
        for larger in vary.grown(self._sample) if waiting else ():
            if len(larger.tensors) != len(self._sample.tensors) or len(
                larger.traits.outputs
            ) != len(self._sample.traits.outputs):
                continue
            judged = Truth(larger, self._found.mesh, self._found.options.seed).judge(
                as_candidates(waiting)
            )
            for source, output in waiting:
                if not judged[source].untested and judged[source].refutation(output):
                    found[source, output] = (
                        "it holds only because the op has nothing to do on a single element: "
                        f"it is false for {larger.shapes}"
                    )
            if not (waiting := [rule for rule in waiting if rule not in found]):
                break
        return found
