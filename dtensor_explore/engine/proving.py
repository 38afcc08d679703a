"""Which of a sample's valid rules go to the solver, and what becomes of its answers."""

import itertools
from collections.abc import Callable, Iterable

from ..placements.notation import Layout, Layouts
from ..truth.judgement import Judgement
from ..truth.proofs import Prover

_MOST_OUTPUTS = 256  # of one source that are looked at


def with_proofs(
    prover: Prover,
    source: Layouts,
    judged: Judgement,
    is_wanted: Callable[[Judgement, Layouts], bool],
) -> Judgement:
    """The judgement, once the solver has seen each valid output that is wanted.

    A rule that falls may leave another worth adding, which it had implied.
    """
    while not judged.untested:
        wanted = [
            o
            for o in itertools.islice(itertools.product(*judged.standing), _MOST_OUTPUTS)
            if is_wanted(judged, o)
        ]
        waiting: Iterable[tuple[int, Layout]] = dict.fromkeys(
            pair for output in wanted for pair in enumerate(output) if pair not in judged.solved
        )
        if not waiting:
            break
        for k, layout in waiting:
            judged = judged.after_solving(k, layout, prover.decide(source, k, layout))
    return judged
