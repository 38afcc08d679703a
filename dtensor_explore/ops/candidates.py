"""Which outputs are put to the trials for each source of a sample."""

from collections.abc import Mapping, Sequence

from ..capture.sample import Sample
from ..placements.notation import Layout, Layouts, Placement, Rule, replicated
from ..placements.options import is_rare, layouts_for
from .options import Options
from .records import Finding
from .truth.view_indices import output_indices, strided_output


class Candidates:
    """The usual outputs, those that DTensor names, and those that were asked for."""

    def __init__(
        self,
        sample: Sample,
        options: Options,
        findings: Mapping[Layouts, Finding],
        extra_rules: Sequence[Rule],
    ) -> None:
        self._sample, self._options, self._findings = sample, options, findings
        self._usual: dict[frozenset[Placement], list[list[Layout]]] = {}
        self.extra: dict[Layouts, list[Layouts]] = {}  # by source; they get a row, claimed or not
        for source, output in [*extra_rules, *self._strided_rules()]:
            self.extra.setdefault(source, []).append(output)
        # For each output, the placements such as _NormP that DTensor gives it for some source.
        self._rare: list[set[Placement]] = [set() for _ in sample.traits.outputs]
        named = {x for f in findings.values() for x in (*f.claim.outputs, f.result or ())}
        for output in named:
            for rare, layout in zip(self._rare, output, strict=False):
                rare.update(p for p in layout if p.kind not in ("R", "S"))

    def _strided_rules(self) -> list[Rule]:
        """A view may pass a shard on as `_S`, which is not among the usual placements."""
        sample = self._sample
        if self._options.incorrect_only or sample.traits.untestable:
            return []
        indices = output_indices(sample) if len(sample.traits.outputs) == 1 else None
        if indices is None:
            return []
        rules: list[Rule] = []
        for source in self._findings:
            layout = strided_output(sample, indices, source[0], self._options.mesh)
            if layout is not None:
                rules.append((source, (layout,)))
        return rules

    def named(self, finding: Finding) -> list[Layouts]:
        """The outputs that get a row whatever the options."""
        named = [*finding.claim.outputs, *self.extra.get(finding.source, ())]
        if finding.result is not None:
            named.append(finding.result)
        elif finding.parts_ways or finding.rule_crash:  # a fault needs a row to stand on
            named.append((replicated(self._options.mesh),) * len(self._sample.traits.outputs))
        return named

    def usual(self, source: Layouts) -> list[list[Layout]]:
        """For each output, every ordinary layout, and those with a rare placement of the source."""
        carried = frozenset(p for layout in source for p in layout if is_rare(p))
        if carried not in self._usual:
            self._usual[carried] = []
            for (shape, dtype), rare in zip(self._sample.traits.outputs, self._rare, strict=True):
                dims = range(len(shape))
                strided = {p._replace(dim=d) for p in carried if p.is_shard for d in dims}
                extra = rare | carried | strided
                self._usual[carried].append(
                    layouts_for(len(shape), dtype, self._options.mesh, extra)
                )
        return self._usual[carried]

    def to_test(self, by_rule: bool) -> dict[Layouts, list[list[Layout]]]:
        """For each source, the layouts of each output. `by_rule` adds the rules that DTensor
        redistributes to, since a source's outcome rests on them."""
        named: dict[Layouts, list[Layouts]] = {}
        for source, finding in self._findings.items():
            named.setdefault(source, []).extend(self.named(finding))
            if by_rule and finding.target is not None and finding.result is not None:
                named.setdefault(finding.target, []).append(finding.result)
        count = len(self._sample.traits.outputs)
        candidates = {}
        for source, outputs in named.items():
            layouts: list[list[Layout]] = [[] for _ in range(count)]
            if source in self._findings and not self._options.incorrect_only:
                layouts = list(map(list, self.usual(source)))
            for output in outputs:
                for known, layout in zip(
                    layouts, output if len(output) == count else (), strict=False
                ):
                    if layout not in known:
                        known.append(layout)
            if all(layouts):
                candidates[source] = layouts
        return candidates
