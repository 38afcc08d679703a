"""The comment above a draft: what it was checked on, and what it gains, loses and leaves out."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from ..placements.notation import R, partial
from .probe import Offer, Probe, Rule


def checked_on(probes: Sequence[Probe]) -> str:
    ranks = sorted({probe.call.ndim for probe in probes})
    longest = max(n for probe in probes for shape in probe.shapes for n in (1, *shape))
    worlds = sorted({probe.mesh[0] for probe in probes})
    return (
        f"Drafted from samples, and checked on {len(probes)} calls: {_span(ranks)} dims, "
        f"sizes up to {longest}, {_span(worlds)} ranks."
    )


def _span(numbers: Sequence[int]) -> str:
    return f"{numbers[0]} to {numbers[-1]}" if len(numbers) > 1 else str(numbers[0])


def _listed(texts: Iterable[str], most: int) -> str:
    distinct = list(dict.fromkeys(texts))
    more = f"; and {len(distinct) - most} more" if len(distinct) > most else ""
    return "; ".join(distinct[:most]) + more


def gains_and_losses(
    offers: Collection[Offer], today: Mapping[Probe, Sequence[Rule]], lost_on_2x2: Sequence[Offer]
) -> list[str]:
    """`today` has the true rules that DTensor claims, for the calls on which it was asked."""
    gained = [rule for probe, rule in offers if probe in today and rule not in today[probe]]
    gained.sort(key=lambda rule: (bool(rule.reduce_ops), str(rule)))
    lost = [(p, rule) for p, rules in today.items() for rule in rules if (p, rule) not in offers]
    lost = lost or list(lost_on_2x2)
    gains = f"Against today's DTensor, it gains {_listed(map(str, gained), 3) or 'nothing'}."
    if not lost:
        return [f"{gains} It loses nothing."]
    return [
        gains,
        f"It loses {_listed((str(rule) for _, rule in lost), 12)}. The first is for {lost[0][0]}.",
    ]


def left_out(offers: Sequence[Offer], reason: str) -> list[str]:
    if not offers:
        return []
    rules = _listed((str(rule) for _, rule in offers), 3)
    return [f"Left out, as {reason}: {rules}. The first holds for {offers[0][0]}."]


def without_a_rule(samples: Sequence[str], reason: str) -> list[str]:
    """`samples` are the texts of calls."""
    if not samples:
        return []
    return [f"{len(samples)} sample(s) get no clause, as {reason}: {_listed(samples, 2)}."]


def in_factors(probe: Probe, rules: Collection[Rule]) -> list[str]:
    """A call's rules as an einsum, such as `mk,kn->mn`, if the op sums over a dim of two inputs."""
    shapes = [*probe.shapes, *(meta.shape for meta in probe.sample.traits.outputs)]
    letters = [["_"] * len(shape) for shape in shapes]
    free, summed = iter("bmnijpqrsacdefgh"), iter("kluvwxyz")
    rows = [
        [layout[0] for layout in (*rule.source, *rule.output)]
        for rule in rules
        if not rule.reduce_ops
    ]
    count = len(probe.shapes)
    if count < 2 or len(rows) > 8:
        return []
    for row in sorted(rows, key=lambda row: [(p == R, p.dim) for p in row]):
        if not all(p.is_shard or p == partial("sum") for p in row[count:]):
            return []
        letter = next(free if all(p.is_shard for p in row[count:]) else summed)
        for own, placement in zip(letters, row, strict=True):
            if placement.is_shard and own[placement.dim] != "_":
                return []
            if placement.is_shard:
                own[placement.dim] = letter
    words = ["".join(own) for own in letters]
    inputs, outputs = ",".join(words[:count]), ",".join(words[count:])
    explains = "k" in inputs and "_" not in inputs and len(set(words[:count])) > 1
    return [f"In factors, for {probe}: {inputs}->{outputs}."] if explains else []
