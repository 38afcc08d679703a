"""The one learner: short descriptions of sets of examples, made of named predicates.

It knows nothing of ops. Drafts and conditions ask it for a guard that keeps the calls on which a
rule holds and none on which it fails. Views ask it to sort cases into classes of one outcome each.
A set of examples is an integer whose bit `i` stands for example `i`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

_PRICE = 0.03  # a predicate of cost 1 must be worth this share of the wanted examples
_SPLITS_TO_WEIGH = 8  # at each node of the tree of classes


class Predicate(NamedTuple):
    """A named question about an example."""

    words: str
    test: Callable[[Any], Any]  # returns None for an example of which it cannot be asked
    cost: float = 1  # higher for what a person would think of later
    opposite: str = ""  # the words for a false answer; without them it is never negated
    code: str = ""  # the same question as a Python expression, for generated code


Guard = tuple[Predicate, ...]  # all of them must hold, and they are asked in this order


class ExampleClass(NamedTuple):
    """Examples that have one label, and the guard that describes them."""

    label: Any
    members: list[int]  # positions among the examples
    guard: Guard
    exact: bool  # False if the guard also holds for examples of another class

    @property
    def words(self) -> str:
        if self.exact:
            return in_words(self.guard)
        return f"{in_words(self.guard)}, in some cases" if self.guard else "in some cases"


def in_words(guard: Guard) -> str:
    words = [predicate.words for predicate in guard]
    if len(words) > 1:
        words[-1] = f"and {words[-1]}"
    return ", ".join(words) or "always"


def bits_of(flags: Iterable[object]) -> int:
    """The set of the positions whose flag is true."""
    packed = np.packbits(np.fromiter(map(bool, flags), dtype=bool), bitorder="little")
    return int.from_bytes(packed.tobytes(), "little")


class Answers(NamedTuple):
    """What one predicate says of all the examples."""

    predicate: Predicate
    true: int
    undefined: int = 0


def ask(predicate: Predicate, examples: Sequence[object]) -> Answers:
    values = list(map(predicate.test, examples))
    return Answers(predicate, bits_of(values), bits_of(value is None for value in values))


def best_guard(
    answers: Sequence[Answers], wanted: int, bad: int, among: int, longest: int = 3
) -> tuple[Guard, int] | None:
    """The guard that lets no `bad` example pass and keeps the most `wanted` ones for its cost,
    with the examples that pass it. None if every such guard loses all that are wanted.

    The guard can be asked of every example in `among`.
    """
    # Of the predicates that part these examples alike, only the cheapest can be in the best guard.
    distinct: dict[tuple[int, int], Answers] = {}
    for answer in sorted(answers, key=lambda each: each.predicate.cost):
        distinct.setdefault((answer.true & among, answer.undefined & among), answer)
    usable = sorted(distinct.values(), key=lambda each: -(each.true & wanted).bit_count())
    price = max(1, wanted.bit_count() * _PRICE)
    best: tuple[Guard, int] | None = None
    best_score = -math.inf

    def extend(chosen: list[Answers], passing: int, options: list[Answers]) -> None:
        nonlocal best, best_score
        kept = (passing & wanted).bit_count()
        if not kept or kept - price * _cost(chosen) <= best_score:
            return
        if not passing & bad:
            ordered = _in_safe_order(chosen, among, passing, usable)
            if ordered is not None and kept - price * _cost(ordered) > best_score:
                best = (tuple(each.predicate for each in ordered), passing)
                best_score = kept - price * _cost(ordered)
        elif len(chosen) < longest:
            # Some predicate must shut out each bad example. One that many let pass leaves the
            # fewest to try.
            hardest = passing & bad
            for answer in options:
                if hardest & answer.true:
                    hardest &= answer.true
            hardest = _lowest_bit(hardest)
            others = list(options)
            for answer in options:
                if not hardest & answer.true:
                    others.remove(answer)
                    extend([*chosen, answer], passing & answer.true, others)

    extend([], among, usable)
    return best


def _lowest_bit(examples: int) -> int:
    return examples & -examples


def _cost(chosen: Sequence[Answers]) -> float:
    return sum(answer.predicate.cost for answer in chosen)


def _in_safe_order(
    chosen: Sequence[Answers], among: int, passing: int, spare: Sequence[Answers]
) -> list[Answers] | None:
    """The predicates in an order in which each can be asked of all that pass those before it.
    It may take one more, as `n > 0` takes `n is not None`."""
    waiting = sorted(chosen, key=lambda answer: answer.predicate.cost)
    ordered = []
    while waiting:
        ready = [answer for answer in waiting if not among & answer.undefined]
        if ready:
            waiting.remove(ready[0])
        else:
            unsafe = among & waiting[0].undefined
            for each in sorted(spare, key=lambda answer: answer.predicate.cost):
                keeps_the_passing = not passing & ~each.true
                shuts_out_the_unsafe = not unsafe & each.true
                can_be_asked = not among & each.undefined
                if keeps_the_passing and shuts_out_the_unsafe and can_be_asked:
                    ready.append(each)
            if not ready:
                return None
        ordered.append(ready[0])
        among &= ready[0].true
    return ordered


def classify(
    predicates: Sequence[Predicate], examples: Sequence[object], labels: Sequence[Hashable]
) -> list[ExampleClass]:
    """Sort the examples into few classes, each with one label and a short guard, largest first."""
    # Examples that agree in every answer and in their label are one row to the search.
    rows: dict[tuple[tuple[bool, ...], Hashable], list[int]] = {}
    for i, (example, label) in enumerate(zip(examples, labels, strict=True)):
        said = tuple(bool(predicate.test(example)) for predicate in predicates)
        rows.setdefault((said, label), []).append(i)
    everything = (1 << len(rows)) - 1
    by_label = {label: bits_of(own == label for _, own in rows) for label in dict.fromkeys(labels)}
    answers = []
    for k, predicate in enumerate(predicates):
        true = bits_of(said[k] for said, _ in rows)
        answers.append(Answers(predicate, true))
        if predicate.opposite:
            answers.append(Answers(_negated(predicate), everything & ~true))
    answers.sort(key=lambda answer: answer.predicate.cost)

    leaves = _Tree(answers, list(by_label.values())).leaves(everything) if rows else []
    classes = []
    for label, labelled in by_label.items():
        for group in _merged([leaf for leaf in leaves if leaf & labelled], labelled, answers):
            inside = (own for n, own in enumerate(rows.values()) if (group & labelled) >> n & 1)
            members = sorted(itertools.chain(*inside))
            guard = _description(group, everything, answers)
            classes.append(ExampleClass(label, members, guard, exact=not group & ~labelled))
    return sorted(classes, key=lambda example_class: -len(example_class.members))


def _negated(predicate: Predicate) -> Predicate:
    return Predicate(
        predicate.opposite,
        lambda example: not predicate.test(example),
        predicate.cost,
        predicate.words,
    )


class _Tree:
    """A decision tree with few leaves. Each leaf has one label, or no predicate can split it."""

    def __init__(self, answers: Sequence[Answers], by_label: Sequence[int]) -> None:
        self._answers, self._by_label = answers, by_label
        self._splits = functools.cache(self._promising_splits)
        self._size = functools.cache(self._greedy_size)

    def leaves(self, rows: int) -> list[int]:
        splits = self._splits(rows)
        if not splits:
            return [rows]
        part, _ = min(splits, key=lambda split: self._size_after(rows, *split))
        return self.leaves(part) + self.leaves(rows & ~part)

    def _greedy_size(self, rows: int) -> float:
        """How many leaves it takes to follow the most promising split each time."""
        splits = self._splits(rows)
        if not splits:
            return 1
        return self._size_after(rows, *splits[0])

    def _size_after(self, rows: int, part: int, cost: float) -> float:
        """The leaves on both sides of one split. The cost of its words only breaks ties."""
        return self._size(part) + self._size(rows & ~part) + cost / 100

    def _disorder(self, rows: int) -> float:
        counts = [(rows & labelled).bit_count() for labelled in self._by_label]
        return -sum(count * math.log(count / sum(counts)) for count in counts if count)

    def _promising_splits(self, rows: int) -> list[tuple[int, float]]:
        """One side of each split, with its cost. Both sides must have words."""
        if not self._disorder(rows):
            return []
        costs: dict[int, float] = {}
        for answer in self._answers:
            costs.setdefault(rows & answer.true, answer.predicate.cost)
        splits = []
        for part, cost in costs.items():
            rest = rows & ~part
            # Each split comes twice, mirrored. The side that is the smaller number stands for it.
            if part and rest in costs and part < rest:
                splits.append((part, max(cost, costs[rest])))
        splits.sort(key=lambda s: (self._disorder(s[0]) + self._disorder(rows & ~s[0]), s[1]))
        return splits[:_SPLITS_TO_WEIGH]


def _closure(rows: int, answers: Sequence[Answers]) -> int:
    """The rows of which everything is true that is true of all of these."""
    closure = -1
    for answer in answers:
        if not rows & ~answer.true:
            closure &= answer.true
    return closure


def _merged(leaves: list[int], labelled: int, answers: Sequence[Answers]) -> list[int]:
    """The leaves of one label, with those joined that one guard can describe together."""
    for a, b in itertools.combinations(leaves, 2):
        closure = _closure(a | b, answers)
        inside = [leaf for leaf in leaves if not leaf & ~closure]
        union = functools.reduce(operator.or_, inside)
        if union == closure and not closure & ~labelled:
            rest = [leaf for leaf in leaves if leaf not in inside]
            return _merged([closure, *rest], labelled, answers)
    return leaves


def _description(rows: int, everything: int, answers: Sequence[Answers]) -> Guard:
    """The cheapest short guard that holds for exactly these rows, or else a long one."""
    true_of_all = [answer for answer in answers if not rows & ~answer.true]
    found = best_guard(true_of_all, rows, everything & ~rows, everything, longest=4)
    if found:
        return found[0]
    for each in reversed(true_of_all.copy()):
        others = [other for other in true_of_all if other is not each]
        if _closure(rows, others) & everything == rows:
            true_of_all = others
    return tuple(answer.predicate for answer in true_of_all)
