"""Putting the candidate outputs of one source to the trials of one stack."""

import itertools
from collections.abc import Hashable

import numpy as np

from ..compare.arrays import NON_FINITE, Comparison, difference
from ..placements.notation import Layout, Layouts
from .judgement import Refutation, Tally
from .local_call import LocalCalls, LocalResults
from .screen import Screen
from .stack import Stack

_EARLY_ROWS = 5  # most false rules fall to these, so calls that go row by row pause after them


class SourceTrials:
    """Enters in a tally what each row of a stack shows about one source."""

    def __init__(
        self, calls: LocalCalls, stack: Stack, source: Layouts, tally: Tally, first_order: int
    ) -> None:
        """`first_order` is the place of the stack's first trial among all the trials."""
        self._calls, self._stack, self._source = calls, stack, source
        self._tally, self._first_order = tally, first_order
        self._results: dict[tuple[int, Hashable], LocalResults] = {}  # by row and plan

    def run(self, batched: bool) -> None:
        """`batched` lets one call under `torch.vmap` screen all the rows after the first."""
        count = len(self._stack.rows)
        if not count:
            return
        # The first row always gets the plain call, which checks the pieces' shapes as a rank would.
        for k, layouts in enumerate(self._tally.standing):
            self._judge_row(0, k, layouts)
        cuts = [1, count] if batched else [1, min(_EARLY_ROWS, count), count]
        for start, stop in itertools.pairwise(cuts):
            if start < stop and all(self._tally.standing):
                self._judge_rows(slice(start, stop), batched)

    def _judge_rows(self, rows: slice, batched: bool) -> None:
        screen = Screen(self._calls, self._stack, rows, self._source, batched)
        informative = self._stack.informative[rows]
        for k, layout in self._tally.candidates():
            agrees, may_differ = screen.screen(k, layout, self._calls.plan(layout))
            self._tally.agreed[k, layout] += int(np.count_nonzero(agrees & informative))
            for at in may_differ.nonzero()[0].tolist():
                self._judge_row(rows.start + at, k, [layout])
                if layout in self._tally.refuted[k]:
                    break

    def _judge_row(self, number: int, k: int, layouts: list[Layout]) -> None:
        """The plain call and the full comparison, for some layouts of output `k`."""
        trial_data, tally = self._stack.trial_data(number), self._tally
        refutations: dict[Layout, Refutation] = {}
        for layout in layouts:
            plan = self._calls.plan(layout)
            if (number, plan) not in self._results:
                self._results[number, plan] = self._calls.results(trial_data, self._source, plan)
            found = self._results[number, plan]
            if not isinstance(found, Comparison):
                found = trial_data.compare(self._source, k, found[k], layout)
            if found.differs:
                if found.gaps is not None:  # as large as the output, and not worth keeping
                    found = difference(found.kind, found.text)
                refutations[layout] = Refutation(
                    self._first_order + number, trial_data.trial.name, found
                )
            elif found.agrees:
                tally.agreed[k, layout] += int(self._stack.informative[number])
            elif found.kind != NON_FINITE:  # data outside the op's domain say nothing either way
                tally.open.setdefault((k, layout), []).append(found.text)
        if refutations:
            tally.refute(k, refutations)
