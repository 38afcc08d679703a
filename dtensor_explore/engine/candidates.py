"""Which outputs are put to the trials for each source of a sample."""

from collections.abc import Mapping, Sequence

from ..calls.sample import Sample
from ..placements.notation import Layout, Layouts, Placement, Rule, replicated
from ..placements.options import is_rare, layouts_for
from ..truth.view_indices import output_indices, strided_output
from .options import Options
from .records import SourceResult


class Candidates:
    """The usual outputs, those that DTensor names, and those that were asked for."""

    def __init__(
        self,
        sample: Sample,
        options: Options,
        source_results: Mapping[Layouts, SourceResult],
        extra_rules: Sequence[Rule],
    ) -> None:
        self._sample, self._options, self._source_results = sample, options, source_results
        self._usual: dict[frozenset[Placement], list[list[Layout]]] = {}
        self.extra: dict[Layouts, list[Layouts]] = {}  # by source; they get a row, claimed or not
        for source, output in [*extra_rules, *self._strided_rules()]:
            self.extra.setdefault(source, []).append(output)
        # For each output, the placements such as _NormP that DTensor gives it for some source.
        self._rare: list[set[Placement]] = [set() for _ in sample.traits.outputs]
        named = {x for f in source_results.values() for x in (*f.claim.outputs, f.result or ())}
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
        for source in self._source_results:
            layout = strided_output(sample, indices, source[0], self._options.mesh)
            if layout is not None:
                rules.append((source, (layout,)))
        return rules

    def named(self, source_result: SourceResult) -> list[Layouts]:
        """The outputs that get a row whatever the options."""
        named = [*source_result.claim.outputs, *self.extra.get(source_result.source, ())]
        if source_result.result is not None:
            named.append(source_result.result)
        elif (
            source_result.parts_ways or source_result.rule_crash
        ):  # a fault needs a row to stand on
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
        for source, source_result in self._source_results.items():
            named.setdefault(source, []).extend(self.named(source_result))
            if by_rule and source_result.target is not None and source_result.result is not None:
                named.setdefault(source_result.target, []).append(source_result.result)
        count = len(self._sample.traits.outputs)
        candidates = {}
        for source, outputs in named.items():
            layouts: list[list[Layout]] = [[] for _ in range(count)]
            if source in self._source_results and not self._options.incorrect_only:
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
