"""The calls that a draft starts from, and the rules that it should give for them."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

from ..placements.options import ORDINARY
from ..samples.edits import MOST_ELEMENTS, call_of, is_resizable, resized, testable_sample
from ..samples.guesses import is_quantity
from ..torchapi import registry
from ..torchapi.trees import leaves
from .clauses import splits_keyword_tensor
from .neighbours import Neighbours
from .probe import DraftProbe, Offer, Probe, Rule, uses_rare_placement
from .when import When

_MOST_SEEDS = 32  # samples whose rules are searched
_MOST_TO_ASK = 16  # kinds of call whose partial rules are searched, and DTensor's own asked for
_MOST_ELEMENTS = 1000  # of a sample that is searched as it is, and not made smaller first


def seeds_of(samples: Sequence[DraftProbe]) -> list[DraftProbe]:
    """The calls whose rules are searched, those with the most dims to shard first: the samples,
    and for each kind of them one with small, even sizes, on which the most rules hold."""
    distinct: dict[Any, DraftProbe] = {}
    for probe in samples:
        distinct.setdefault((probe.shapes, probe.sample.args), probe)
    ranked = sorted(distinct.values(), key=lambda probe: -probe.sample.long_dims)
    seeds, kinds = [], set()
    for probe in ranked[:_MOST_SEEDS]:
        kind = _kind(probe)
        is_large = max(map(math.prod, probe.shapes)) > _MOST_ELEMENTS
        is_odd = any(n % 2 and n > 1 for shape in probe.shapes for n in shape)
        even = _with_even_sizes(probe) if is_large or (is_odd and kind not in kinds) else []
        kinds.add(kind)
        seeds += even if even and is_large else [*even, probe]
    first = seeds[0]
    if 1 in leaves(first.shapes):  # a batch of 1 shows no batch rule
        seeds = with_sizes(first, [{1: 2}]) + seeds
    return seeds


def _kind(probe: DraftProbe) -> str:
    """Equal for calls that differ only in sizes above 1 and in numbers other than 0."""
    call = probe.call
    numbers = list(filter(is_quantity, call.plain_parameters))
    modes = [call.arguments[p.name] for p in call.parameters if p not in numbers]
    zeros = [call.arguments[p.name] == 0 for p in numbers]
    return repr(([[n > 1 for n in shape] for shape in probe.shapes], modes, zeros))


def _with_even_sizes(probe: DraftProbe) -> list[DraftProbe]:
    """The call with small, even sizes that are still unlike each other, if the op takes it."""
    sizes = sorted({n for shape in probe.shapes for n in shape if n > 2})
    choices = [
        {n: 4 + 2 * i for i, n in enumerate(sizes)},
        {n: 2 ** (2 + i) for i, n in enumerate(sizes)},
        {n: 2 * n for n in sizes},
    ]
    return with_sizes(probe, choices)


def with_sizes(probe: DraftProbe, choices: Sequence[dict[int, int]]) -> list[DraftProbe]:
    """The call with the first of these changes of sizes that the op takes, if it takes any."""
    for new in choices if is_resizable(probe.call) else ():
        sample = testable_sample(resized(probe.call, new, random.Random(0), follow=True))
        if sample and sample.single and max(t.numel() for t in sample.tensors) < MOST_ELEMENTS:
            return [DraftProbe(call_of(sample), sample, probe.mesh)]
    return []


def other_kinds(
    seeds: Sequence[DraftProbe], neighbours: Neighbours[DraftProbe], when: When | None
) -> list[DraftProbe]:
    """Calls that the samples may lack, such as the one with the default arguments."""
    found = neighbours.other_kinds(seeds[0])
    resizable = [probe for probe in (seeds[0], *found, *seeds) if is_resizable(probe.call)]
    for probe in seeds:
        found += [] if is_resizable(probe.call) else neighbours.other_ranks(probe)
    for probe in resizable[:1]:
        found += neighbours.other_kinds(probe) + neighbours.other_ranks(probe)
        if when:
            edges = map(probe.call.with_arguments, when.boundary_arguments(probe))
            found += neighbours.accepted(edges, probe.mesh)
    return found


def wanted_rules(
    seeds: Sequence[DraftProbe],
    kinds: Sequence[DraftProbe],
    partials: list[str] | None,
    admits: Callable[[Probe], bool],
) -> tuple[list[Offer], dict[Probe, list[Rule]]]:
    """The rules that the draft should give, and the true ones that DTensor claims today."""
    # Other calls with new scalars, or dims of size 1, would bring rules that hold only for those.
    scalars = seeds[0].shapes.count(())
    full = [p for p in kinds if p.shapes.count(()) <= scalars and 1 not in leaves(p.shapes)]
    probes = [probe for probe in (*seeds, *full) if not probe.sample.traits.untestable]
    by_kind = {(_kind(probe), admits(probe)): probe for probe in reversed(probes)}
    typical = [probe for probe in probes if probe in by_kind.values()]
    has_rule = registry.path_of(seeds[0].sample.op) != "none"
    valid: dict[Probe, list[Rule]] = {}
    today: dict[Probe, list[Rule]] = {}
    for probe in probes:
        sources = probe.sharded_sources() if probe in typical or probe in seeds else []
        if probe in typical[:_MOST_TO_ASK]:
            sources += probe.partial_sources(ORDINARY if has_rule else partials or ["sum"])
        valid[probe] = probe.valid_rules(sources)
        if probe in typical[:_MOST_TO_ASK] or not has_rule:
            today[probe] = probe.claimed_rules([rule.source for rule in valid[probe]])
    asked_for = {"sum"} if partials is None else set(partials)
    wanted: list[Offer] = []
    for probe in filter(admits, probes):
        rules = [rule for rule in valid[probe] if rule.reduce_ops <= asked_for]
        rules += [r for r in today.get(probe, ()) if partials is None or r.reduce_ops <= asked_for]
        usable = [
            r
            for r in rules
            if not (uses_rare_placement(r) or splits_keyword_tensor(probe, r.source))
        ]
        trivial = probe.trivial_rules(usable)
        wanted += [(probe, rule) for rule in dict.fromkeys(usable) if rule not in trivial]
    return wanted, today
