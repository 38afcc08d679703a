"""A call's rules in factor form, such as `mk,kn->mn`, where they have one."""

from collections.abc import Collection, Sequence

from ..placements.notation import R, partial
from .probe import Rule

_SUM = partial("sum")


def _linearity(rules: Collection[Rule], names: Sequence[str]) -> str:
    linear = sorted(
        [i for i, p in enumerate(source) if p == _SUM]
        for source, output in rules
        if set(output) == {_SUM} and set(source) - {R} == {_SUM}
    )
    if len(names) > 1 and linear == [[i] for i in range(len(names))]:
        return ", linear in each"
    groups = [
        " and ".join(f"`{names[i]}`" for i in group) + (" together" if group[1:] else "")
        for group in linear
    ]
    return f", linear in {', and in '.join(groups)}" if groups else ""


def factor_form(rules: Collection[Rule], ndims: Sequence[int], names: Sequence[str]) -> str:
    """`ndims` are those of the inputs, then the outputs. "" if the rules have no such form."""
    letters: list[list[str]] = [[""] * ndim for ndim in ndims]
    free, summed, batch = iter("mnijpqrs"), iter("kluvwxyz"), iter("bcdefgha")
    sharding = [
        (*s, *o)
        for s, o in rules
        if any(p.is_shard for p in s) and not any(p.is_partial for p in s)
    ]
    sharding.sort(key=lambda row: [p.dim if p.is_shard else 99 for p in row])
    if not 0 < len(sharding) <= 8:
        return ""
    for row in sharding:
        outputs = row[len(names) :]
        if not all(p.is_shard or p == _SUM for p in outputs):
            return ""
        shared = len(names) > 1 and all(p.is_shard for p in row)
        letter = next(summed if _SUM in outputs else batch if shared else free)
        for own, p in zip(letters, row, strict=True):
            if p.is_shard and own[p.dim]:
                return ""
            if p.is_shard:
                own[p.dim] = letter
    words = ["".join(letter or "_" for letter in own) for own in letters]
    form = f"{','.join(words[: len(names)])}->{','.join(words[len(names) :])}"
    whole = " (_ stays whole)" if "_" in form else ""
    return f"{form}{whole}{_linearity(rules, names)}"
