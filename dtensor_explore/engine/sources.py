"""Which sources to explore within the budget, and which outputs to try for each."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from ..calls.sample import OutputMeta, Sample, show_tensor
from ..errors import ExploreError
from ..placements.notation import (
    Layout,
    Layouts,
    Mesh,
    Pattern,
    Placement,
    R,
    Rule,
    dtype_allows,
    fit_layout,
    is_rare_placement,
    layouts_for,
    parse_pattern,
    partial,
    placements_for,
    replicated,
    shard,
    show_layout,
    without_masks,
)
from ..truth.judge import output_indices, strided_output
from .claims import Claims
from .options import Options
from .records import SourceResult

_OTHERS_WITH_ALL_CALLS = 3  # sources beside those with a rule, under vary="all"
_SOURCES_OF_A_VARIED_CALL = 32  # on a 1-D mesh

Choices = list[list[Layout]]  # for each input, the layouts that it may have
Offered = Callable[[Layouts], Iterable[Layouts]]  # the inputs of the rules that DTensor weighs


def patterns_for(inputs: tuple[str, ...] | str, count: int, mesh: Mesh) -> list[Pattern]:
    """A list is one source if it has an entry for each tensor, and otherwise several sources."""
    texts = (inputs,) if isinstance(inputs, str) else inputs
    items = [parse_pattern(text, len(mesh)) for text in texts]
    joined = tuple(layout for item in items for layout in item)
    if len(items) == len(joined) == count:
        return [joined]
    if (
        count == 1
        and len(joined) == len(mesh)
        and all(layout and len(layout) == 1 for layout in joined)
    ):
        return [(tuple(layout[0] for layout in joined if layout),)]
    if joined == (None,):
        return [(None,) * count]
    if all(len(item) == count for item in items):
        return items
    given = len(joined)
    if len(items) != len(joined):
        given = next(len(item) for item in items if len(item) != count)
    raise ExploreError(
        f"inputs gives {given} placement(s), but the call has {count} tensor(s). "
        "Give one for each tensor, with * for any."
    )


def fit_pattern(pattern: Pattern, fixed: Pattern, sample: Sample, mesh: Mesh) -> Pattern:
    """The asked pattern, checked against the tensors and merged with DTensor arguments' own."""
    fitted: list[Layout | None] = []
    for i, tensor in enumerate(sample.tensors[: sample.placed_count]):
        what = f"input {i} ({show_tensor(tensor.dtype, tensor.shape)})"
        asked, own = (
            layout and fit_layout(layout, tensor.ndim, mesh, what)
            for layout in (pattern[i], fixed[i])
        )
        if asked and own and asked != own:
            raise ExploreError(
                f"inputs asks for {show_layout(asked)}, but {what} is a DTensor placed "
                f"{show_layout(own)}. Pass a plain tensor, or * for it."
            )
        for placement in asked or ():
            if not dtype_allows(tensor.dtype, placement):
                raise ExploreError(f"{placement} does not suit the dtype of {what}: pick another.")
        fitted.append(asked or own)
    return tuple(fitted)


def choices_for(
    pattern: Pattern, sample: Sample, mesh: Mesh, extra: Sequence[Iterable[Placement]]
) -> Choices:
    return [
        [layout] if layout else layouts_for(tensor.ndim, tensor.dtype, mesh, more)
        for layout, tensor, more in zip(pattern, sample.tensors, extra, strict=True)
    ]


def _aligned_sources(sample: Sample, mesh: Mesh) -> Iterator[Layouts]:
    """Every tensor sharded along matching dims, or partial in the same way."""
    tensors = sample.tensors
    columns: list[tuple[Placement, ...]] = [(R,) * len(tensors)]
    for anchor in tensors:
        for d, size in enumerate(anchor.shape):
            from_left = [d] * len(tensors)
            from_right = [d - anchor.ndim + t.ndim for t in tensors]
            by_size = [t.shape.index(size) if size in t.shape else -1 for t in tensors]
            for dims in (from_right, from_left, by_size):
                pairs = zip(dims, tensors, strict=True)
                columns.append(
                    tuple(
                        shard(k) if 0 <= k < t.ndim and t.shape[k] == size else R for k, t in pairs
                    )
                )
    for placement in map(partial, ("sum", "avg", "max", "min")):
        columns.append(
            tuple(placement if placement in placements_for(0, t.dtype) else R for t in tensors)
        )
    for picked in itertools.product(dict.fromkeys(columns), repeat=len(mesh)):
        yield tuple(zip(*picked, strict=True))


def _sources_with_few_split_inputs(choices: Choices) -> Iterator[Layouts]:
    """Every source, those with the fewest non-replicated inputs first."""
    base = [layouts[0] for layouts in choices]
    free = [i for i, layouts in enumerate(choices) if len(layouts) > 1]
    for count in range(len(free) + 1):
        # Take turns among the inputs, so that a cut does not favour the first ones.
        streams = [
            zip(itertools.repeat(which), itertools.product(*(choices[i][1:] for i in which)))
            for which in itertools.islice(itertools.combinations(free, count), 100_000)
        ]
        for turn in itertools.zip_longest(*streams):
            for which, layouts in filter(None, turn):
                changed = dict(zip(which, layouts, strict=True))
                yield tuple(changed.get(i, layout) for i, layout in enumerate(base))


def select_sources(
    choices: Choices,
    sample: Sample,
    mesh: Mesh,
    limit: float,
    claimed_for: Offered,
) -> list[Layouts]:
    """Up to `limit` sources in table order."""
    if math.prod(map(len, choices)) <= limit:
        return list(itertools.product(*choices))
    order = [{layout: n for n, layout in enumerate(layouts)} for layouts in choices]

    def possible(sources: Iterable[Layouts]) -> Iterator[Layouts]:
        for source in sources:
            pinned = tuple(
                c[0] if len(c) == 1 else layout for layout, c in zip(source, choices, strict=True)
            )
            if all(layout in known for layout, known in zip(pinned, order, strict=True)):
                yield pinned

    count = int(limit)
    aligned = list(
        dict.fromkeys(itertools.islice(possible(_aligned_sources(sample, mesh)), 4 * count))
    )
    seeds = [next(possible([(replicated(mesh),) * len(choices)])), *aligned[: max(2, count // 8)]]
    claimed = list(dict.fromkeys(possible(c for seed in seeds for c in claimed_for(seed))))
    chosen: dict[Layouts, None] = {}
    ranked = (seeds[:1], claimed, aligned[: count // 2], _sources_with_few_split_inputs(choices))
    for source in itertools.chain(*ranked):
        if len(chosen) == count:
            break
        chosen[source] = None
    return sorted(
        chosen, key=lambda s: [known[layout] for layout, known in zip(s, order, strict=True)]
    )


def choose_sources(
    patterns: Sequence[Pattern], sample: Sample, mesh: Mesh, limit: float, offered_for: Offered
) -> tuple[list[Layouts], int]:
    """The sources to explore, rarer ones that DTensor names included, and how many there are."""
    chosen: dict[Layouts, None] = {}
    left_out, share = 0, max(1.0, limit / len(patterns))
    for pattern in patterns:
        choices = choices_for(pattern, sample, mesh, [()] * len(pattern))
        found = select_sources(choices, sample, mesh, share, offered_for)
        offered = {inputs for source in found for inputs in offered_for(source)}
        rare = [
            {p for layout in column for p in layout if is_rare_placement(p)}
            for column in zip(*offered, strict=True)
        ]
        if any(rare):
            choices = choices_for(pattern, sample, mesh, rare)
            found = select_sources(choices, sample, mesh, share, offered_for)
        masked = sorted(
            inputs
            for inputs in offered
            if inputs != without_masks(inputs) and _fits(inputs, pattern)
        )
        left_out += math.prod(map(len, choices)) - len(found)
        chosen.update(dict.fromkeys(found + masked))
    return list(chosen), len(chosen) + left_out


def _fits(source: Layouts, pattern: Pattern) -> bool:
    return all(layout in (None, got) for layout, got in zip(pattern, source, strict=True))


def _tensors_allow(tensors: Sequence[torch.Tensor | OutputMeta], layouts: Layouts) -> bool:
    return all(
        dtype_allows(tensor.dtype, p) and (not p.is_shard or p.dim < len(tensor.shape))
        for tensor, layout in zip(tensors, layouts, strict=True)
        for p in layout
    )


def choose_for_varied(
    patterns: Sequence[Pattern],
    sample: Sample,
    mesh: Mesh,
    limit: float,
    claims: Claims,
    is_one_of_all: bool,
) -> list[Layouts]:
    """A varied call gets few sources, since there are many such calls."""
    count = int(min(limit, _SOURCES_OF_A_VARIED_CALL / len(mesh) ** 2))
    if claims.by_rule:
        others = _OTHERS_WITH_ALL_CALLS if is_one_of_all else count
        return _sources_with_a_rule(patterns, sample, mesh, count, others, claims.offered_inputs)
    return choose_sources(patterns, sample, mesh, count, lambda _: ())[0]


def _sources_with_a_rule(
    patterns: Sequence[Pattern],
    sample: Sample,
    mesh: Mesh,
    limit: int,
    others: int,
    offered_for: Offered,
) -> list[Layouts]:
    """Where faults can be: the sources that DTensor has a rule for, the aligned ones, on which a
    rule may raise on some ranks only, and each of those with one input still replicated.

    The aligned ones do not depend on DTensor, so tables of two rules can be compared on them.
    """
    whole = replicated(mesh)
    tensors, count = sample.tensors, len(sample.tensors)
    aligned = list(dict.fromkeys(_aligned_sources(sample, mesh[:1])))
    # On several mesh dims, the same placement on each: nesting is where those go wrong.
    seeds = [tuple(layout * len(mesh) for layout in source) for source in aligned]
    offered = list(
        dict.fromkeys(
            inputs for seed in seeds[: max(2, limit // 3)] for inputs in offered_for(seed)
        )
    )
    if len(mesh) > 1:
        random.Random(0).shuffle(offered)
    waiting = [(*s[:i], whole, *s[i + 1 :]) for s in (*seeds, *offered) for i in range(count)]
    found: dict[Layouts, None] = {}
    for source in itertools.chain(seeds[:1], offered[: limit * 3 // 4], seeds, waiting, offered):
        pinned = (
            tuple(p or layout for p, layout in zip(pattern, source, strict=True))
            for pattern in patterns
        )
        for each in pinned:
            if _tensors_allow(tensors, each):
                found[each] = None
    return list(found)[: min(limit, len(offered) + others)]


def rule_fits_sample(rule: Rule, sample: Sample, mesh: Mesh) -> bool:
    """Whether the rule can be stated for this call at all."""
    source, output = rule
    metas: list[torch.Tensor | OutputMeta] = [*sample.tensors, *sample.traits.outputs]
    return (len(source), len(output), len(source[0])) == (
        len(sample.tensors),
        len(sample.traits.outputs),
        len(mesh),
    ) and _tensors_allow(metas, (*source, *output))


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

    def required_outputs(self, source_result: SourceResult) -> list[Layouts]:
        """The outputs that get a row whatever the options."""
        named = [*source_result.claim.outputs, *self.extra.get(source_result.source, ())]
        if source_result.result is not None:
            named.append(source_result.result)
        # A fault needs a row to stand on.
        elif source_result.ranks_diverge or source_result.rule_crash:
            named.append((replicated(self._options.mesh),) * len(self._sample.traits.outputs))
        return named

    def usual_layouts(self, source: Layouts) -> list[list[Layout]]:
        """For each output, every ordinary layout, and those with a rare placement of the source."""
        carried = frozenset(p for layout in source for p in layout if is_rare_placement(p))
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
            named.setdefault(source, []).extend(self.required_outputs(source_result))
            if by_rule and source_result.target is not None and source_result.result is not None:
                named.setdefault(source_result.target, []).append(source_result.result)
        count = len(self._sample.traits.outputs)
        candidates = {}
        for source, outputs in named.items():
            layouts: list[list[Layout]] = [[] for _ in range(count)]
            if source in self._source_results and not self._options.incorrect_only:
                layouts = list(map(list, self.usual_layouts(source)))
            for output in outputs:
                for known, layout in zip(
                    layouts, output if len(output) == count else (), strict=False
                ):
                    if layout not in known:
                        known.append(layout)
            if all(layouts):
                candidates[source] = layouts
        return candidates
