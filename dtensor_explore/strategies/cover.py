"""Finding a few tests that shut out every bad point. Sets of points are integers used as masks."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Test(NamedTuple):
    label: Any
    cost: float
    true: int
    broken: int = 0  # where it cannot be evaluated


def mask_of(flags: Iterable[Any]) -> int:
    return sum(1 << n for n, flag in enumerate(flags) if flag)


def best_tests(
    tests: Sequence[Test], points: int, gain: int, bad: int, most: int = 3
) -> tuple[float, tuple[Test, ...]] | None:
    """The tests that keep the most of `gain` for their cost and none of `bad`, with that score."""
    best: tuple[float, tuple[Test, ...]] | None = None

    def search(passing: int, chosen: tuple[Test, ...], cost: float) -> None:
        nonlocal best
        score = (passing & gain).bit_count() - cost
        if best is not None and score <= best[0]:
            return
        if not (left := passing & bad):
            best = (score, chosen)
        elif len(chosen) < most:
            for test in tests:
                if left & ~test.true and not passing & test.broken:
                    search(passing & test.true, (*chosen, test), cost + test.cost)

    search(points, (), 0)
    return best
