"""Putting rules to the trials: each source's local calls once, each candidate output against them."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...capture.facts import is_half
from ...capture.sample import Sample, Tensors
from ...compare.arrays import AGREEMENT, NON_FINITE, Comparison, compare_arrays, difference
from ...errors import ExploreError, Refused, describe
from ...placements.notation import Layout, Layouts, Mesh
from ...placements.pieces import Array, to_array
from .draw import Draw, norm_inputs
from .local_call import LocalCalls
from .screen import Screen, takes_stacks
from .stack import Drawer, Stack
from .trials import BY_NAME, NAIVE, OWN_VALUES, THREE_ROUNDS, Trial, in_float32, trials

_FEW_ELEMENTS = 8  # in a tensor this small, one trial sees few orderings and signs
_STACKED_ELEMENTS = 2**16  # the most that the rows of one stack hold, inputs and outputs together
_EARLY_ROWS = 5  # most false rules fall to these, so calls row by row pause after them
_MOST_UNDECIDED = 1 / 4  # a rule is untested if rounding leaves more of its trials open
_IDEMPOTENT = ("avg", "min", "max")

LocalResults = list[list[Array]] | Comparison  # by output and then by rank, or why there are none
Candidates = Mapping[Layouts, Sequence[Sequence[Layout]]]  # by source, the layouts of each output


class Refutation(NamedTuple):
    """The first trial on which an output layout fails."""

    order: int  # the trial's place among all of them
    trial: str
    failure: Comparison


@dataclass(frozen=True)
class Judgement:
    """What the trials found for one source. The first three have an entry for each output."""

    standing: Sequence[Sequence[Layout]]  # the layouts that held in enough trials, and never fell
    refuted: Sequence[Mapping[Layout, Refutation]]
    undecided: Sequence[Mapping[Layout, str]]  # why neither can be said
    untested: str = ""  # why the source was not put to the trials at all

    def refutation(self, output: Layouts) -> Refutation | None:
        if len(output) != len(self.refuted):
            text = f"the call has {len(self.refuted)} outputs, not {len(output)}"
            return Refutation(0, NAIVE.name, difference("count", text))
        if len(output) == 1:
            return self.refuted[0].get(output[0])
        pairs = zip(self.refuted, output, strict=True)
        found = [fallen[layout] for fallen, layout in pairs if layout in fallen]
        return min(found, key=lambda r: (r.order, r.failure.kind, r.failure.text), default=None)

    def holds(self, output: Layouts) -> bool:
        return all(layout in kept for layout, kept in zip(output, self.standing, strict=False))

    def why_untested(self, output: Layouts) -> str:
        """Why the rule is neither shown true nor refuted; "" if it is one of them."""
        if self.untested or self.refutation(output):
            return self.untested
        for layout, undecided in zip(output, self.undecided, strict=True):
            if layout in undecided:
                return undecided[layout]
        return ""

    def covers(self, output: Layouts) -> bool:
        """Whether this output was put to the trials."""
        if len(output) != len(self.standing):
            return False
        known = zip(output, self.standing, self.refuted, self.undecided, strict=True)
        return all(x in held or x in fallen or x in open for x, held, fallen, open in known)


class _Tally:
    """A judgement in the making. Counts are by output position and layout."""

    def __init__(self, candidates: Sequence[Sequence[Layout]]) -> None:
        self.standing = [list(layouts) for layouts in candidates]
        self.refuted: list[dict[Layout, Refutation]] = [{} for _ in candidates]
        self.agreed: collections.Counter[tuple[int, Layout]] = collections.Counter()
        self.open: dict[tuple[int, Layout], list[str]] = {}  # what each undecided trial said

    def candidates(self) -> list[tuple[int, Layout]]:
        """The output positions and layouts that still stand."""
        return [(k, layout) for k, layouts in enumerate(self.standing) for layout in layouts]

    def refute(self, k: int, layout: Layout, order: int, trial: str, found: Comparison) -> None:
        self.standing[k].remove(layout)
        if found.gaps is not None:  # as large as the output, and not worth keeping
            found = difference(found.kind, found.text)
        self.refuted[k][layout] = Refutation(order, trial, found)

    def judgement(self, why_no_result: str) -> Judgement:
        if not all(self.standing):  # every rule fell with one output, and the trials ended there
            return Judgement(self.standing, self.refuted, [{} for _ in self.standing])
        standing: list[list[Layout]] = []
        undecided: list[dict[Layout, str]] = []
        for k, layouts in enumerate(self.standing):
            reasons = {x: self._why_undecided(k, x, why_no_result) for x in layouts}
            standing.append([layout for layout, why in reasons.items() if not why])
            undecided.append({layout: why for layout, why in reasons.items() if why})
        return Judgement(standing, self.refuted, undecided)

    def _why_undecided(self, k: int, layout: Layout, why_no_result: str) -> str:
        agreed, open = self.agreed[k, layout], self.open.get((k, layout), [])
        if len(open) > _MOST_UNDECIDED * (agreed + len(open)):
            return f"{len(open)} of {agreed + len(open)} trials were undecided: {open[0]}"
        return "" if agreed else f"no trial gave a result to compare: {why_no_result}"


def trials_for(sample: Sample) -> list[Trial]:
    """Every trial that the sample's rules may be put to, in order."""
    few = min(tensor.numel() for tensor in sample.tensors) < _FEW_ELEMENTS
    own = trials(THREE_ROUNDS if few else 2, few)
    if any(is_half(tensor.dtype) for tensor in sample.tensors):
        return [*own, *map(in_float32, own)]
    return own


class Truth:
    """Ground truth for one sample on one mesh. DTensor has no say in it."""

    def __init__(
        self, sample: Sample, mesh: Mesh, seed: int, chosen: Sequence[Trial] | None = None
    ) -> None:
        """`chosen` takes the place of the usual trials."""
        self.sample, self.mesh = sample, mesh
        self.drawer = Drawer(sample, mesh, seed)
        self.calls = LocalCalls(sample, mesh)
        self._chosen = chosen or trials_for(sample)
        self._batched = takes_stacks(sample)
        self._stacks: dict[tuple[str, tuple[int, ...]], Stack] = {}  # by first trial and norms

    @functools.cached_property
    def has_float32_copy(self) -> bool:
        """Whether the sample is in half precision, and means the same in float32."""
        if not any(is_half(tensor.dtype) for tensor in self.sample.tensors):
            return False
        own, wide = self._stack([OWN_VALUES], ()), self._stack([in_float32(OWN_VALUES)], ())
        if not (own.rows and wide.rows):
            return False
        for expected, output in zip(own.draw(0).expected, wide.rows[0].outputs, strict=True):
            if output.shape != expected.tensor.shape:
                return False
            if compare_arrays(to_array(output.to(expected.dtype)), expected).differs:
                return False
        return True

    @functools.cached_property
    def _groups(self) -> list[list[Trial]]:
        """The trials, cut into those that share a stack."""
        sample = self.sample
        elements = sum(tensor.numel() for tensor in sample.tensors)
        elements += sum(math.prod(meta.shape) for meta in sample.traits.outputs)
        most = _STACKED_ELEMENTS // elements
        groups: dict[Hashable, list[Trial]] = {}
        stacked = 0
        for trial in self._chosen:
            if trial.in_float32 and not self.has_float32_copy:
                continue
            if most < _EARLY_ROWS:
                groups[trial.name] = [trial]
            else:
                groups.setdefault((trial.in_float32, stacked // most), []).append(trial)
                stacked += 1
        return list(groups.values())

    def _stack(self, group: Sequence[Trial], norms: tuple[int, ...], keep: bool = True) -> Stack:
        stack = self._stacks.get((group[0].name, norms)) or self.drawer.stack(group, norms)
        if keep:
            self._stacks[group[0].name, norms] = stack
        return stack

    def draw(self, trial: str, source: Layouts) -> Draw | Refused:
        """The data that the named trial uses for this source."""
        group = [BY_NAME[trial]]
        for candidate in self._groups:
            if any(each.name == trial for each in candidate):
                group = candidate
        return self._stack(group, norm_inputs(source)).draw_of(BY_NAME[trial])

    def unsafe(self, source: Layouts) -> str:
        """Why no pieces can be made for this source, or ""."""
        for i, (role, layout) in enumerate(zip(self.sample.traits.roles, source, strict=True)):
            if self.sample.tensors[i].is_complex() and {p.op for p in layout} & {"min", "max"}:
                return f"input {i} is complex, so its pieces have no order"
            if role == "fixed" and any(placement.is_partial for placement in layout):
                return (
                    f"input {i} holds pivots, offsets or lengths; partial pieces of those are "
                    "outside the op's domain and can crash its kernel"
                )
        return ""

    def judge(
        self, candidates: Candidates, tick: Callable[[float], None] = lambda _: None
    ) -> dict[Layouts, Judgement]:
        """Put each source's candidates to every trial. `tick` hears of each share that is done."""
        judgements = {}
        by_norms: dict[tuple[int, ...], dict[Layouts, _Tally]] = {}
        for source, outputs in candidates.items():
            why = self.unsafe(source)
            if why:
                judgements[source] = Judgement(outputs, [{} for _ in outputs], [], why)
            else:
                by_norms.setdefault(norm_inputs(source), {})[source] = _Tally(outputs)
        for norms, tallies in by_norms.items():
            why_no_result = "the output is always empty or NaN"
            first_order = 0
            for group in self._groups:
                alive = {source: tally for source, tally in tallies.items() if all(tally.standing)}
                if not alive:
                    break
                stack = self._stack(group, norms, keep=len(self._groups) <= 4)
                for source, tally in alive.items():
                    self._judge_on_stack(stack, first_order, source, tally)
                for refusal in stack.refusals.values():
                    why_no_result = refusal.why or why_no_result
                first_order += len(group)
                tick(1 / len(self._groups) / len(by_norms))
            for source, tally in tallies.items():
                judgements[source] = tally.judgement(why_no_result)
        return {source: judgements[source] for source in candidates}

    def _judge_on_stack(self, stack: Stack, order: int, source: Layouts, tally: _Tally) -> None:
        """`order` is the place of the stack's first trial among all of them."""
        results: dict[tuple[int, Hashable], LocalResults] = {}

        def survives(number: int, k: int, layout: Layout) -> bool:
            """The plain call and the full comparison, on one row."""
            draw, plan = stack.draw(number), self._plan(layout)
            if (number, plan) not in results:
                results[number, plan] = self.local_results(draw, source, plan)
            found = self._compare(draw, source, results[number, plan], k, layout)
            if found.differs:
                tally.refute(k, layout, order + number, draw.trial.name, found)
            elif found.agrees:
                tally.agreed[k, layout] += int(stack.informative[number])
            elif found.kind != NON_FINITE:  # data outside the op's domain say nothing either way
                tally.open.setdefault((k, layout), []).append(found.text)
            return not found.differs

        # The first row always gets the plain call, which checks the pieces' shapes as a rank would.
        count = len(stack.rows)
        for k, layout in tally.candidates() if count else ():
            survives(0, k, layout)
        cuts = [1, count] if self._batched else [1, min(_EARLY_ROWS, count), count]
        for start, stop in itertools.pairwise(cuts):
            if start >= stop or not all(tally.standing):
                continue
            rows = slice(start, stop)
            screen = Screen(self.sample, self.mesh, self.calls, stack, rows, source, self._batched)
            for k, layout in tally.candidates():
                agrees, may_differ = screen.screen(k, layout, self._plan(layout))
                tally.agreed[k, layout] += np.count_nonzero(agrees & stack.informative[rows])
                for at in may_differ.nonzero()[0].tolist():
                    if not survives(start + at, k, layout):
                        break

    def refute(self, draw: Draw, source: Layouts, output: Layouts) -> Comparison | None:
        """How one rule fails on one draw, if it does."""
        if len(output) != len(draw.outputs):
            text = f"the call has {len(draw.outputs)} outputs, not {len(output)}"
            return difference("count", text)
        results = self.local_results(draw, source, self._plan(output[0]))
        found = [self._compare(draw, source, results, k, x) for k, x in enumerate(output)]
        differing = [comparison for comparison in found if comparison.differs]
        return min(differing, key=lambda each: (each.kind, each.text), default=None)

    def _plan(self, layout: Layout) -> Hashable:
        return self.calls.plan(layout) if len(self.sample.traits.outputs) == 1 else None

    def _compare(
        self, draw: Draw, source: Layouts, results: LocalResults, k: int, layout: Layout
    ) -> Comparison:
        if isinstance(results, Comparison):
            return results
        pieces = results[k]
        if all(piece is draw.expected[k].array for piece in pieces) and all(
            p.kind == "R" or (p.kind == "P" and p.op in _IDEMPOTENT) for p in layout
        ):
            return AGREEMENT
        return draw.compare(source, k, pieces, layout)

    def local_results(self, draw: Draw, source: Layouts, plan: Hashable) -> LocalResults:
        """What each rank computes. Ranks that hold the same pieces share one call."""
        known: dict[Hashable, list[Array] | Comparison] = {}
        if plan is None:
            known[tuple(map(id, draw.tensors))] = [each.array for each in draw.expected]
        by_rank = []
        for rank, pieces in enumerate(draw.by_rank(source)):
            key = tuple(map(id, pieces)) if plan is None else rank
            if key not in known:
                known[key] = self._run(draw, source, plan, rank, pieces)
            outputs = known[key]
            if isinstance(outputs, Comparison):
                return outputs
            by_rank.append(outputs)
        return [list(pieces) for pieces in zip(*by_rank, strict=True)]

    def _run(
        self, draw: Draw, source: Layouts, plan: Hashable, rank: int, pieces: Tensors
    ) -> list[Array] | Comparison:
        try:
            outputs = self.sample.run(pieces, self.calls.function(source, plan, rank))
        except ExploreError:
            raise  # ours, and no verdict on the pieces
        except Exception as error:
            text = f"the call on rank {rank}'s pieces raises {describe(error)}"
            return difference("raises", text)
        if len(outputs) != len(draw.outputs):
            text = f"rank {rank} gets {len(outputs)} outputs, not {len(draw.outputs)}"
            return difference("count", text)
        for output, wanted in zip(outputs, draw.outputs, strict=True):
            if output.dtype != wanted.dtype:
                return difference("dtype", f"rank {rank} gets {output.dtype}, not {wanted.dtype}")
        return [to_array(output) for output in outputs]


def as_candidates(rules: Iterable[tuple[Layouts, Layouts]]) -> dict[Layouts, list[list[Layout]]]:
    """Rules, each a source and an output, in the form that `judge` takes."""
    outputs: dict[Layouts, list[Layouts]] = {}
    for source, output in rules:
        outputs.setdefault(source, []).append(output)
    return {
        source: [list(dict.fromkeys(column)) for column in zip(*each, strict=True)]
        for source, each in outputs.items()
    }
