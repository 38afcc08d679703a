"""Passing many trials of a rule at once, where the ranks' results plainly agree.

The screen never refutes a rule. A row that it does not pass gets the plain call and the full
comparison. So it may use `torch.vmap`, which can pick other kernels than a rank would.
"""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from ..calls.facts import facts_of
from ..calls.sample import Function, Sample, Tensors
from ..compare.pieces import Screened, compare_shapes, screen_rows
from ..errors import Refused, attempt
from ..placements.notation import Layout, Layouts
from ..placements.pieces import Array, to_array
from ..torchapi.batching import for_each_row
from .local_call import LocalCalls
from .stack import Stack
from .trial_data import has_partials


def takes_stacks(sample: Sample) -> bool:
    """Whether one call under `torch.vmap` may stand for the calls on each row."""
    traits = sample.traits
    if sample.mutated or sample.autograd or sample.outside or traits.guarded or traits.compiles:
        return False
    return not sample.program.reads_values and all(facts_of(op).batches for op in traits.ops)


class Screen:
    """Screens the rules of one source on some rows of a stack."""

    def __init__(
        self,
        calls: LocalCalls,
        stack: Stack,
        rows: slice,
        source: Layouts,
        batched: bool,
    ) -> None:
        self._sample, self._mesh, self._calls = stack.sample, stack.mesh, calls
        self._stack, self._rows, self._source, self._batched = stack, rows, source, batched
        self._results: dict[Hashable, list[list[Array]] | None] = {}

    def screen(self, k: int, layout: Layout, plan: Hashable) -> Screened:
        """In which rows output `k` plainly has this layout, and in which it may not."""
        count = self._rows.stop - self._rows.start
        nothing = Screened(np.zeros(count, bool), np.ones(count, bool))
        if self._stack.outputs is None:
            return nothing
        if plan not in self._results:
            self._results[plan] = self._results_by_rank(plan)
        by_rank = self._results[plan]
        if by_rank is None:
            return nothing
        pieces, want = [outputs[k] for outputs in by_rank], self._stack.outputs[k][self._rows]
        shapes = tuple([piece.shape[1:] for piece in pieces])
        if compare_shapes(shapes, want.shape[1:], layout, self._mesh).differs:
            return nothing
        dtype = self._stack.rows[0].outputs[k].dtype
        return screen_rows(pieces, layout, self._mesh, want, dtype, has_partials(self._source))

    def _results_by_rank(self, plan: Hashable) -> list[list[Array]] | None:
        """Each rank's outputs, stacked. None leaves whatever went wrong to the plain calls."""
        splits, rows = self._stack.splits, self._rows
        if plan is None and all(p.kind == "R" for layout in self._source for p in layout):
            return [[stack[rows] for stack in self._stack.outputs or ()]] * math.prod(self._mesh)
        inputs: list[Sequence[torch.Tensor | Tensors]] = []
        for i, layout in enumerate(self._source):
            inputs.append(
                splits.stacked(i, layout) if self._batched else splits.of_rows(rows, i, layout)
            )
        run: Callable[..., list[torch.Tensor]] = (
            self._at_once if self._batched else self._row_by_row
        )
        dtypes = [output.dtype for output in self._stack.rows[0].outputs]
        known: dict[Hashable, list[Array]] = {}
        by_rank = []
        for rank, pieces in enumerate(zip(*inputs, strict=True)):
            # Ranks that hold the same pieces share one call.
            key = tuple(map(id, pieces)) if plan is None else rank
            if key not in known:
                outputs = attempt(run, self._calls.function(self._source, plan, rank), pieces)
                if isinstance(outputs, Refused) or [t.dtype for t in outputs] != dtypes:
                    return None
                known[key] = list(map(to_array, outputs))
            by_rank.append(known[key])
        return by_rank

    def _at_once(self, function: Function, stacks: Tensors) -> list[torch.Tensor]:
        return for_each_row(
            lambda pieces: self._sample.run(pieces, function),
            [stack[self._rows] for stack in stacks],
        )

    def _row_by_row(self, function: Function, pieces: Sequence[Tensors]) -> list[torch.Tensor]:
        by_row = [self._sample.run(row, function) for row in zip(*pieces, strict=True)]
        return [torch.stack(outputs) for outputs in zip(*by_row, strict=True)]
