"""Running the trials: each source's local calls once, every candidate output against them."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...capture.sample import Sample
from ...compare.agree import Failure, agree, tolerance
from ...compare.rounding import TWIN_TOLERANCE, is_within_own_error, vanishes
from ...errors import ExploreError, Refused, describe
from ...placements.notation import Layout, Layouts, Mesh
from ...placements.pieces import Array, to_array
from .draw import Draw, Drawer, norm_inputs
from .local_call import LocalCalls
from .trials import BY_NAME, NAIVE, THREE_ROUNDS, Trial, trials

_FEW_ELEMENTS = 8  # in a tensor this small, one trial sees few orderings and signs
_MEMO_ELEMENTS = 2**23
_IDEMPOTENT = ("", "avg", "min", "max")

Results = list[list[Array]] | Failure  # by output, then by rank


class Refutation(NamedTuple):
    order: int
    trial: str
    failure: Failure


@dataclass(frozen=True)
class Judgement:
    """For each output of one source, the layouts that stand and those that fell."""

    standing: Sequence[Sequence[Layout]]
    refuted: Sequence[Mapping[Layout, Refutation]]
    untested: str = ""

    def refutation(self, output: Layouts) -> Refutation | None:
        if len(output) != len(self.refuted):
            text = f"the call has {len(self.refuted)} outputs, not {len(output)}"
            return Refutation(0, NAIVE.name, Failure("count", text))
        if len(output) == 1:
            return self.refuted[0].get(output[0])
        found = [r for fell, o in zip(self.refuted, output, strict=True) if (r := fell.get(o))]
        return min(found, key=lambda r: (r.order, r.failure[:2])) if found else None

    def holds(self, output: Layouts) -> bool:
        return all(layout in kept for layout, kept in zip(output, self.standing, strict=False))

    def covers(self, output: Layouts) -> bool:
        """Whether this output was put to the trials."""
        known = zip(output, self.standing, self.refuted, strict=False)
        return len(output) == len(self.standing) and all(x in a or x in b for x, a, b in known)


class _Tally(NamedTuple):
    """A judgement in the making."""

    standing: list[list[Layout]]
    refuted: list[dict[Layout, Refutation]]

    @classmethod
    def of(cls, candidates: Sequence[Sequence[Layout]]) -> "_Tally":
        return cls(list(map(list, candidates)), [{} for _ in candidates])


def trials_for(sample: Sample) -> list[Trial]:
    few = min(tensor.numel() for tensor in sample.tensors) < _FEW_ELEMENTS
    return trials(THREE_ROUNDS if few else 2, few)


class Truth:
    def __init__(self, sample: Sample, mesh: Mesh, seed: int) -> None:
        self.sample, self.mesh = sample, mesh
        self.drawer = Drawer(sample, mesh, seed)
        self.calls = LocalCalls(sample, mesh)
        self.trials = trials_for(sample)
        self._relative = tolerance(sample.traits.eps)
        self._kept: dict[tuple[str, tuple[int, ...]], Draw | Refused] = {}

    def draw(self, trial: str, source: Layouts) -> Draw | Refused:
        """The data that the named trial uses for this source."""
        key = (trial, norm_inputs(source))
        if key not in self._kept:
            self._kept[key] = self.drawer.draw(BY_NAME[trial], key[1])
        return self._kept[key]

    def judge(
        self,
        candidates: Mapping[Layouts, Sequence[Sequence[Layout]]],
        chosen: Sequence[Trial] | None = None,
        tick: Callable[[float], None] = lambda _: None,
    ) -> dict[Layouts, Judgement]:
        """`candidates` gives each source the layouts to test for each output."""
        tallies = {source: _Tally.of(outputs) for source, outputs in candidates.items()}
        untested = {source: self.unsafe(source) for source in tallies}
        groups: dict[tuple[int, ...], dict[Layouts, _Tally]] = {}
        for source, tally in tallies.items():
            if not untested[source]:
                groups.setdefault(norm_inputs(source), {})[source] = tally
        chosen = chosen or self.trials
        for norms, undecided in groups.items():
            informative, why = False, "the output is always empty"
            for order, trial in enumerate(chosen):
                if not undecided:
                    break
                draw = self._kept.get((trial.name, norms)) or self.drawer.draw(trial, norms)
                if isinstance(draw, Refused):
                    why = draw.why or why
                    continue
                informative = informative or any(e.array.size for e in draw.expected)
                memo: dict[Hashable, Any] = {}
                for source, tally in undecided.items():
                    self._try(draw, order, source, tally, memo)
                undecided = {s: tally for s, tally in undecided.items() if all(tally.standing)}
                tick(1 / len(chosen) / len(groups))
            for source in () if informative else undecided:
                untested[source] = f"no trial gave a result to compare: {why}"
        return {source: Judgement(*tally, untested[source]) for source, tally in tallies.items()}

    def refute(self, draw: Draw, source: Layouts, output: Layouts) -> Failure | None:
        """How one rule fails on one draw, if it does."""
        if len(output) != len(draw.expected):
            return Failure("count", f"the call has {len(draw.expected)} outputs, not {len(output)}")
        memo: dict[Hashable, Any] = {}
        plan = self.calls.plan(output[0]) if len(output) == 1 else None
        results = self.results(draw, source, plan, memo)
        found = (
            self._failure(draw, source, plan, results, k, x, memo) for k, x in enumerate(output)
        )
        return min(filter(None, found), key=lambda failure: failure[:2], default=None)

    def unsafe(self, source: Layouts) -> str:
        for i, (role, layout) in enumerate(zip(self.sample.traits.roles, source, strict=True)):
            if self.sample.tensors[i].is_complex() and {p.op for p in layout} & {"min", "max"}:
                return f"input {i} is complex, so its pieces have no order"
            if role == "fixed" and any(placement.is_partial for placement in layout):
                return (
                    f"input {i} holds pivots, offsets or lengths; partial pieces of those are "
                    "outside the op's domain and can crash its kernel"
                )
        return ""

    def _try(
        self, draw: Draw, order: int, source: Layouts, tally: _Tally, memo: dict[Hashable, Any]
    ) -> None:
        by_plan: dict[Hashable, Results] = {}
        many = len(tally.standing) > 1
        for k, layouts in enumerate(tally.standing):
            standing = []
            for layout in layouts:
                plan = None if many else self.calls.plan(layout)
                if plan not in by_plan:
                    by_plan[plan] = self.results(draw, source, plan, memo)
                if failure := self._failure(draw, source, plan, by_plan[plan], k, layout, memo):
                    brief = failure if failure.gaps is None else Failure(failure.kind, failure.text)
                    tally.refuted[k][layout] = Refutation(order, draw.trial.name, brief)
                else:
                    standing.append(layout)
            tally.standing[k] = standing

    def _failure(
        self,
        draw: Draw,
        source: Layouts,
        plan: Hashable,
        results: Results,
        k: int,
        layout: Layout,
        memo: dict[Hashable, Any],
    ) -> Failure | None:
        """The failure of one output, unless it is only rounding."""
        failure = self._check(draw, results, k, layout, self._relative)
        if failure is None or failure.gaps is None:
            return failure
        if draw.unstable:
            return None
        eps, expected = self.sample.traits.eps, draw.expected[k]
        if not eps or (
            eps < 1e-4
            and 0.01 * max(expected.scale, draw.magnitude(source)) < failure.gap < math.inf
        ):
            return failure
        if twin := draw.twin:
            again = self._check(
                twin, self.results(twin, source, plan, memo), k, layout, TWIN_TOLERANCE
            )
            return None if vanishes(failure, again) else failure
        narrow = other.expected[k].array if (other := draw.other_precision) else None
        noise = is_within_own_error(
            failure, expected.array, eps, lambda: draw.arrays(source), narrow
        )
        return None if noise else failure

    def _check(
        self, draw: Draw, results: Results, k: int, layout: Layout, relative: float
    ) -> Failure | None:
        if isinstance(results, Failure):
            return results
        expected, pieces = draw.expected[k], results[k]
        if all(piece is expected.array for piece in pieces) and all(
            p.kind == "R" or (p.kind == "P" and p.op in _IDEMPOTENT) for p in layout
        ):
            return None
        return agree(pieces, layout, self.mesh, expected.array, relative)

    def results(
        self, draw: Draw, source: Layouts, plan: Hashable, memo: dict[Hashable, Any]
    ) -> Results:
        """What each rank computes. Ranks that hold the same pieces share one call."""
        if id(draw) not in memo:
            memo[id(draw)] = memo[tuple(map(id, draw.tensors))] = [e.array for e in draw.expected]
        by_rank = []
        for rank, pieces in enumerate(draw.by_rank(source)):
            key: Hashable = tuple(map(id, pieces))
            key = key if plan is None else (key, plan, rank, source)
            if (outputs := memo.get(key)) is None:
                outputs = memo[key] = self._run(draw, source, plan, rank, pieces)
            if isinstance(outputs, Failure):
                return outputs
            by_rank.append(outputs)
        if len(memo) * by_rank[0][0].size > _MEMO_ELEMENTS:
            memo.clear()
        return [list(pieces) for pieces in zip(*by_rank, strict=True)]

    def _run(
        self, draw: Draw, source: Layouts, plan: Hashable, rank: int, pieces: Any
    ) -> list[Array] | Failure:
        try:
            outputs = self.sample.run(pieces, self.calls.function(source, plan, rank), draw.wide)
        except ExploreError:
            raise  # ours, and no verdict on the pieces
        except Exception as error:
            return Failure("raises", f"the call on rank {rank}'s pieces raises {describe(error)}")
        if len(outputs) != len(draw.expected):
            return Failure(
                "count", f"rank {rank} gets {len(outputs)} outputs, not {len(draw.expected)}"
            )
        for output, expected in zip(outputs, draw.expected, strict=True):
            if output.dtype != expected.dtype:
                return Failure("dtype", f"rank {rank} gets {output.dtype}, not {expected.dtype}")
        return [to_array(output) for output in outputs]


def as_candidates(rules: Iterable[tuple[Layouts, Layouts]]) -> dict[Layouts, list[list[Layout]]]:
    outputs: dict[Layouts, list[Layouts]] = {}
    for source, output in rules:
        outputs.setdefault(source, []).append(output)
    return {
        source: [list(dict.fromkeys(column)) for column in zip(*each, strict=True)]
        for source, each in outputs.items()
    }
