"""Putting the candidate outputs of one source to the trials of one stack."""

import itertools
from collections.abc import Hashable

import numpy as np

from ..compare.arrays import NON_FINITE, Comparison, difference
from ..compare.pieces import compare_shapes, screen_rows
from ..placements.notation import Layout, Layouts
from .judgement import Refutation, Tally
from .local_call import LocalCalls, LocalResults
from .stack import Stack
from .trial_data import has_partials

# The calls pause after so many rows. Most false rules have fallen by then, and need no more.
_PAUSES = (1, 5)


class SourceTrials:
    """Enters in a tally what each row of a stack shows about one source."""

    def __init__(
        self, calls: LocalCalls, stack: Stack, source: Layouts, tally: Tally, first_order: int
    ) -> None:
        """`first_order` is the place of the stack's first trial among all the trials."""
        self._calls, self._stack, self._source = calls, stack, source
        self._tally, self._first_order = tally, first_order

    def run(self) -> None:
        tally, count = self._tally, len(self._stack.rows)
        for start, stop in itertools.pairwise([0, *_PAUSES, count]):
            rows = range(start, min(stop, count))
            if not rows or not all(tally.standing):
                return
            trials = list(map(self._stack.trial_data, rows))
            by_plan: dict[Hashable, LocalResults] = {}
            for k, layouts in enumerate(tally.standing):
                refutations = {}
                for layout in layouts:
                    plan = self._calls.plan(layout)
                    if plan not in by_plan:
                        by_plan[plan] = self._calls.results(trials, self._source, plan)
                    refutation = self._judge(start, by_plan[plan], k, layout)
                    if refutation:
                        refutations[layout] = refutation
                tally.refute(k, refutations)

    def _judge(
        self, start: int, results: LocalResults, k: int, layout: Layout
    ) -> Refutation | None:
        """Count the rows in which output `k` has this layout, up to the first in which it has not."""
        for at in self._rows_in_doubt(start, results, k, layout):
            trial_data = self._stack.trial_data(start + at)
            found = trial_data.compare(self._source, k, results.pieces(at, k), layout)
            if found.differs:
                return self._refutation(start + at, found)
            if found.agrees:
                self._tally.agreed[k, layout] += int(self._stack.informative[start + at])
            elif found.kind != NON_FINITE:  # data outside the op's domain say nothing either way
                self._tally.open.setdefault((k, layout), []).append(found.text)
        if results.failure is not None:
            return self._refutation(start + results.count, results.failure)
        return None

    def _rows_in_doubt(
        self, start: int, results: LocalResults, k: int, layout: Layout
    ) -> list[int]:
        """Count the rows that plainly agree, all at once. The others need their noise measured."""
        stack, rows = self._stack, slice(start, start + results.count)
        pieces = results.stacked(k) if results.count > 1 else None
        if pieces is None or stack.outputs is None:
            return list(range(results.count))
        want, dtype = stack.outputs[k][rows], stack.rows[0].outputs[k].dtype
        shapes = tuple([piece.shape[1:] for piece in pieces])
        if compare_shapes(shapes, want.shape[1:], layout, stack.mesh).differs:
            return [0]
        screened = screen_rows(pieces, layout, stack.mesh, want, dtype, has_partials(self._source))
        agreeing = screened.agrees & stack.informative[rows]
        self._tally.agreed[k, layout] += int(np.count_nonzero(agreeing))
        return list(screened.may_differ.nonzero()[0])

    def _refutation(self, row: int, found: Comparison) -> Refutation:
        if found.gaps is not None:  # as large as the output, and not worth keeping
            found = difference(found.kind, found.text)
        return Refutation(self._first_order + row, self._stack.rows[row].trial.name, found)
