"""Running the trials: each source's local calls once, every candidate output against them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import ExploreError, describe
from ..placements.notation import Layout, Layouts, Mesh
from ..placements.pieces import Array, to_array
from ..samples.sample import Sample
from .compare import Failure, compare, tolerance
from .draw import Draw, Drawer, norm_inputs
from .local_call import LocalCalls
from .trials import THREE_ROUNDS, Trial, trial_named, trials

_FEW_ELEMENTS = 8  # in a tensor this small, one trial sees few orderings and signs
_MEMO_ELEMENTS = 2**23
_IDEMPOTENT = ("", "avg", "min", "max")

Results = list[list[Array]] | Failure  # by output, then by rank


class Refutation(NamedTuple):
    order: int
    trial: str
    failure: Failure


@dataclass
class Judgement:
    """For each output of one source, the layouts that stand and those that fell."""

    standing: list[list[Layout]]
    refuted: list[dict[Layout, Refutation]] = field(default_factory=list)
    untested: str = ""

    def refutation(self, output: Layouts) -> Refutation | None:
        if len(output) != len(self.refuted):
            text = f"the call has {len(self.refuted)} outputs, not {len(output)}"
            return Refutation(0, trials(0)[0].name, Failure("count", text))
        found = [r for fell, o in zip(self.refuted, output, strict=True) if (r := fell.get(o))]
        return min(found) if found else None

    def holds(self, output: Layouts) -> bool:
        return all(layout in kept for layout, kept in zip(output, self.standing, strict=False))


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
        self._kept: dict[tuple[str, tuple[int, ...]], Draw | None] = {}

    def draw(self, trial: str, source: Layouts) -> Draw | None:
        """The data that the named trial uses for this source."""
        key = (trial, norm_inputs(source))
        if key not in self._kept:
            self._kept[key] = self.drawer.draw(trial_named(trial), key[1])
        return self._kept[key]

    def judge(
        self,
        candidates: Mapping[Layouts, Sequence[Sequence[Layout]]],
        chosen: Sequence[Trial] | None = None,
        tick: Callable[[float], None] = lambda _: None,
    ) -> dict[Layouts, Judgement]:
        """`candidates` gives each source the layouts to test for each output."""
        judgements = {
            source: Judgement([list(each) for each in outputs], [{} for _ in outputs])
            for source, outputs in candidates.items()
        }
        groups: dict[tuple[int, ...], dict[Layouts, Judgement]] = {}
        for source, judgement in judgements.items():
            judgement.untested = self.unsafe(source)
            if not judgement.untested:
                groups.setdefault(norm_inputs(source), {})[source] = judgement
        chosen = chosen or self.trials
        for norms, undecided in groups.items():
            informative = False
            for order, trial in enumerate(chosen):
                if undecided and (draw := self.drawer.draw(trial, norms)):
                    informative = informative or any(e.array.size for e in draw.expected)
                    memo: dict[Hashable, Any] = {}
                    for source, judgement in undecided.items():
                        self._try(draw, order, source, judgement, memo)
                    undecided = {s: j for s, j in undecided.items() if all(j.standing)}
                tick(1 / len(chosen) / len(groups))
            for judgement in () if informative else undecided.values():
                why = self.drawer.domain.last_refusal or "the output is always empty"
                judgement.untested = f"no trial gave a result to compare: {why}"
        return judgements

    def refute(self, draw: Draw, source: Layouts, output: Layouts) -> Failure | None:
        """How one rule fails on one draw, if it does."""
        count = len(draw.expected)
        judgement = Judgement([[layout] for layout in output[:count]], [{} for _ in range(count)])
        self._try(draw, 0, source, judgement, {})
        refutation = judgement.refutation(output)
        return refutation.failure if refutation else None

    def unsafe(self, source: Layouts) -> str:
        for i, (role, layout) in enumerate(zip(self.sample.traits.roles, source, strict=True)):
            if role == "fixed" and any(placement.is_partial for placement in layout):
                return (
                    f"input {i} holds pivots, offsets or lengths; partial pieces of those are "
                    "outside the op's domain and can crash its kernel"
                )
        return ""

    def _try(
        self,
        draw: Draw,
        order: int,
        source: Layouts,
        judgement: Judgement,
        memo: dict[Hashable, Any],
    ) -> None:
        by_plan: dict[Hashable, Results] = {}
        many = len(judgement.standing) > 1
        for k, layouts in enumerate(judgement.standing):
            standing = []
            for layout in layouts:
                plan = None if many else self.calls.plan(layout)
                if plan not in by_plan:
                    by_plan[plan] = self.results(draw, source, plan, memo)
                failure = self._check(draw, by_plan[plan], k, layout, self._relative)
                if failure and failure.kind in ("values", "replicas"):
                    failure = self._unless_noise(failure, draw, source, plan, k, layout, memo)
                if failure:
                    judgement.refuted[k][layout] = Refutation(order, draw.name, failure)
                else:
                    standing.append(layout)
            judgement.standing[k] = standing

    def _unless_noise(
        self,
        failure: Failure,
        draw: Draw,
        source: Layouts,
        plan: Hashable,
        k: int,
        layout: Layout,
        memo: dict[Hashable, Any],
    ) -> Failure | None:
        def retry(twin: Draw, relative: float) -> Failure | None:
            return self._check(twin, self.results(twin, source, plan, memo), k, layout, relative)

        noise = draw.unstable or draw.is_rounding(failure, source, draw.expected[k].scale, retry)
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
        return compare(pieces, layout, self.mesh, expected, relative)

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
