"""One call on one mesh, with what ground truth and DTensor say of rules for it.

The search for clauses and guards reaches the engine through this file alone.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from ..calls.call import Call
from ..calls.sample import Sample
from ..engine.claims import Claims
from ..engine.options import Options
from ..engine.pipeline import explore_samples
from ..engine.records import CaseData
from ..engine.sample_requests import SampleRequest
from ..engine.sources import rule_fits_sample
from ..engine.verdicts import trivial_rules
from ..placements.notation import (
    Layouts,
    Mesh,
    R,
    Topology,
    dtype_allows,
    is_rare_placement,
    layouts_for,
    partial,
    shard,
    show,
    show_mesh,
)
from ..samples import changes
from ..samples.changes import LONG, call_of, is_resizable, python_call_of, resize_call, with_shapes
from ..samples.vary import SmallCalls, round_robin
from ..torchapi import schemas
from ..truth.judge import GroundTruth, Judgement, Refutation, as_candidates, trials_for
from ..truth.proofs import Prover
from ..truth.trials import OWN_VALUES

_MOST_SOURCES = 200  # of each kind, in the search for a call's rules
_FIRST_TRIALS = 4  # these refute most false rules, so every call gets them
_MOST_KEPT = 500  # elements
_MOST_OUTPUTS = 8  # for each source


class Rule(NamedTuple):
    """The layouts of a call's inputs, and those of its outputs."""

    source: Layouts
    output: Layouts

    def __str__(self) -> str:
        return f"{show(self.source)} -> {show(self.output)}"

    @property
    def reduce_ops(self) -> set[str]:
        """Those of its partial inputs."""
        return {p.op for layout in self.source for p in layout if p.is_partial}


class Probe:
    """A call on a mesh. It remembers which rules ground truth has found true or false there."""

    def __init__(
        self, call: Call, sample: Sample, mesh: Mesh, seed: int = 0, share: slice = slice(None)
    ) -> None:
        """`share` picks from the later trials. Many calls that each take a few meet them all."""
        self.call, self.sample, self.mesh = call, sample, mesh
        self._seed, self._share = seed, share
        self.shapes = tuple(tuple(t.shape) for t in sample.tensors)
        self._searched: dict[Layouts, Judgement] = {}  # for every ordinary output
        self._kept: GroundTruth | None = None
        self._prover: Prover | None = None
        self._holds: dict[Rule, bool | None] = {}

    def __str__(self) -> str:
        mesh = "" if self.mesh == (2,) else f" on {show_mesh(self.mesh)} ranks"
        return f"({self.sample.arguments_text}){mesh}"

    def _truth(self) -> GroundTruth:
        if self._kept:
            return self._kept
        every = trials_for(self.sample)
        chosen = [*every[:_FIRST_TRIALS], *every[_FIRST_TRIALS:][self._share], OWN_VALUES]
        truth = GroundTruth(
            self._judged_sample(), self.mesh, self._seed, list(dict.fromkeys(chosen))
        )
        # The few calls that face every trial are judged again and again, so their data are kept.
        if len(chosen) > len(every) and sum(map(math.prod, self.shapes)) < _MOST_KEPT:
            self._kept = truth
        return truth

    def _judged_sample(self) -> Sample:
        return self.sample

    def holds(self, rule: Rule) -> bool | None:
        """Of a rule that has been judged; None if the trials could not decide."""
        return self._holds[rule]

    def judge(self, rules: Iterable[Rule]) -> None:
        """Put the rules to the trials, all at once."""
        new = [rule for rule in rules if rule not in self._holds]
        if self.sample.traits.untestable:  # no rule may be offered for a random result
            self._holds.update(dict.fromkeys(new, False))
            return
        candidates = as_candidates(rule for rule in new if rule.source not in self._searched)
        judged = self._truth().judge(candidates) if candidates else {}
        for rule in new:
            judgement = judged.get(rule.source) or self._searched[rule.source]
            if judgement.untested:
                self._holds[rule] = None
            elif judgement.refutation(rule.output):
                self._holds[rule] = False
            else:
                self._holds[rule] = judgement.holds(rule.output) or None
            if self._holds[rule] and self._kept and rule.reduce_ops:
                self._holds[rule] = not self._is_refuted_by_the_solver(rule)

    def _is_refuted_by_the_solver(self, rule: Rule) -> bool:
        self._prover = self._prover or Prover(self._truth())
        answers = (self._prover.decide(rule.source, *each) for each in enumerate(rule.output))
        return any(isinstance(answer, Refutation) for answer in answers)


Offer = tuple[Probe, Rule]  # a rule for one call


class DraftProbe(Probe):
    """A call of one aten op on a 1-D mesh, whose true rules can be searched for."""

    def _judged_sample(self) -> Sample:
        """For one aten call, ground truth fits arguments such as squeeze's dims to each rank.
        DTensor does not do that for a draft, so the call is judged as a function is."""
        return dataclasses.replace(
            self.sample, is_one_aten_call=False, function=self.sample.program
        )

    def valid_rules(self, sources: Sequence[Layouts]) -> list[Rule]:
        """The true rules from these sources, but for those that a plainer one implies."""
        metas = self.sample.traits.outputs
        every = [layouts_for(len(meta.shape), meta.dtype, self.mesh) for meta in metas]
        new = {source: every for source in sources if source not in self._searched}
        if new:
            self._searched.update(self._truth().judge(new))
        rules = []
        for source in sources:
            judgement = self._searched[source]
            # An output that is replicated may be a partial too, if it is all zero.
            plainest = [[(R,)] if (R,) in kept else kept for kept in judgement.valid_layouts]
            if schemas.returns_list(self.sample.op):  # a strategy gives them all one placement
                outputs = [(layout,) * len(metas) for layout in plainest[0]]
            else:
                outputs = list(itertools.islice(itertools.product(*plainest), _MOST_OUTPUTS))
            rules += [Rule(source, output) for output in outputs]
        self.judge(rules)
        return [rule for rule in rules if self.holds(rule)]

    def sharded_sources(self) -> list[Layouts]:
        """The sources of shards and replicas that could have a rule: dims that are
        cut together must be multiples of each other, or where those are too many, equal."""
        ranks = self.mesh[0]
        sizes = sorted({n for shape in self.shapes for n in shape if n >= ranks})
        found: dict[Layouts, None] = {}
        for size in sizes:
            for fits in (lambda n, size=size: n % size == 0, size.__eq__):
                choices = [
                    [*((shard(d),) for d, n in enumerate(shape) if fits(n)), (R,)]
                    for shape in self.shapes
                ]
                if math.prod(map(len, choices)) <= _MOST_SOURCES:
                    break
            found |= dict.fromkeys(itertools.islice(itertools.product(*choices), _MOST_SOURCES))
        return [source for source in found if set(source) != {(R,)}]

    def partial_sources(self, reduce_ops: Iterable[str]) -> list[Layouts]:
        """The sources in which some data are partials of one kind."""
        found: list[Layouts] = []
        for placement in map(partial, reduce_ops):
            choices = [
                [(R,), (placement,)]
                if role == "data" and dtype_allows(t.dtype, placement)
                else [(R,)]
                for t, role in zip(self.sample.tensors, self.sample.traits.roles, strict=True)
            ]
            found += itertools.islice(itertools.product(*choices), 1, _MOST_SOURCES // 4)
        return found

    def trivial_rules(self, rules: Sequence[Rule]) -> set[Rule]:
        """Those that hold only as the op has nothing to do on this call."""
        return set(
            itertools.starmap(Rule, trivial_rules(self.sample, self.mesh, self._seed, rules))
        )

    def claimed_rules(self, sources: Sequence[Layouts]) -> list[Rule]:
        """The true rules that DTensor claims now, from these sources and any that it names."""
        claims = Claims(self.sample, Topology(self.mesh))
        if claims.path == "none":
            return []
        offered: dict[Rule, None] = {}
        for source in sources:
            if all(rule.source != source for rule in offered):  # one answer may serve for many
                offered |= {
                    Rule(*claims.as_rule(offer, source)): None for offer in claims.offers(source)
                }
        rules = [
            rule
            for rule in offered
            if set(rule.source) != {(R,)} and rule_fits_sample(rule, self.sample, self.mesh)
        ]
        for rule in filter(uses_rare_placement, rules):
            self._searched.pop(rule.source, None)  # the search did not try these outputs
        self.judge(rules)
        return [rule for rule in rules if self.holds(rule)]


def uses_rare_placement(rule: Rule) -> bool:
    return any(is_rare_placement(p) for layout in (*rule.source, *rule.output) for p in layout)


def run_in_dtensor(samples: Sequence[Sample], most_sources: int) -> list[CaseData]:
    """The samples' rows on a mesh of two ranks, with the real run."""
    requests = [SampleRequest(i, sample) for i, sample in enumerate(samples)]
    options = Options(max_sources=most_sources)
    return explore_samples(samples[0].name, requests, len(requests), options, 400).cases


# Sizes for a sharded dim, each with its numbers of ranks. Shards then end inside a window or a
# stride, are uneven, are empty or are long, with all else as it was, which chance seldom does.
_LADDER = {2: [2], 3: [2, 3], 4: [2, 4], 5: [2, 4], 6: [2, 3, 4], 7: [3], 8: [2], 9: [3, 4]}
_LADDER |= {10: [2], 12: [2, 4], LONG: [2], LONG + 1: [2]}
_FULLY_TRIED, _SHARES = 70, 7  # after so many calls, each faces one of so many shares of the trials
_LARGE = 4000  # elements; such a call is there for its sizes, and faces only the first trials
_MOST_OF_A_KIND = 24  # calls with other arguments around one call
_Probe = TypeVar("_Probe", bound=Probe)


class NearbyCalls(Generic[_Probe]):
    """Makes probes near some calls of one op. It gives no call twice on one mesh."""

    def __init__(
        self,
        seeds: Sequence[_Probe],
        seed: int,
        admits: Callable[[Probe], bool] = lambda _: True,
    ) -> None:
        """Only a 1-D mesh is varied. `admits` says which probes are of interest."""
        calls, mesh = [probe.call for probe in seeds], seeds[0].mesh
        self._kind_of_probe = type(seeds[0])
        self._mesh, self._seed, self._admits = mesh, seed, admits
        self._meshes = itertools.cycle([mesh, mesh, (3,), mesh, (4,)] if len(mesh) == 1 else [mesh])
        self._small_calls = SmallCalls(calls, seed, long_dims=True, random_too=True)
        self._is_aten = calls[0].callee is None or schemas.is_overload(calls[0].callee)
        self._numbers = itertools.count()
        self._streams = [
            round_robin(list(map(self._small_calls.one_change, calls))),
            self._small_calls.some(0),
        ]
        self._done: set[tuple[Probe, int | str]] = set()  # what has been made of which probe

    def varied(self, count: int) -> list[_Probe]:
        """Calls that are one change away and several, in turn. The op may take fewer."""
        samples = itertools.islice(round_robin(self._streams), 10 * count)
        probes = filter(self._admits, map(self._probe, samples, self._meshes))
        return list(itertools.islice(probes, count))

    def small_calls(self) -> list[_Probe]:
        """The rest of the list of small calls like the first seed."""
        samples = self._small_calls.every(seeds=1)
        return list(filter(self._admits, map(self._probe, samples, self._meshes)))

    def valid_probes(
        self, calls: Iterable[Call], mesh: Mesh, most: int | None = None
    ) -> list[_Probe]:
        """The guesses that are valid calls, and new."""
        samples = filter(None, map(self._small_calls.accept, calls))
        probes = filter(self._admits, (self._probe(sample, mesh) for sample in samples))
        return list(itertools.islice(probes, most))

    def other_kinds(self, probe: Probe) -> list[_Probe]:
        """The call with its defaults, and with other flags, modes, dims and optional tensors."""
        kinds = changes.calls_of_other_kinds(probe.call, self._small_calls.rng)
        return self.valid_probes(kinds, probe.mesh, _MOST_OF_A_KIND)

    def other_ranks(self, probe: Probe) -> list[_Probe]:
        """The call with dims or tensors more or fewer, and with single dims that broadcast."""
        if not self._is_first(probe, "ranks"):
            return []
        if not is_resizable(probe.call):
            return self.valid_probes([changes.batched_call(probe.call)], probe.mesh)
        return self._one_change(probe, ["rank", "shape"], 3 * _MOST_OF_A_KIND)

    def _one_change(self, probe: Probe, kinds: Sequence[str], most: int) -> list[_Probe]:
        samples = self._small_calls.one_change(probe.call, kinds)
        probes = filter(self._admits, (self._probe(sample, probe.mesh) for sample in samples))
        return list(itertools.islice(probes, most))

    def one_change_away(self, probe: Probe) -> list[_Probe]:
        """The call with one thing changed: a rank, an argument, its strides or a dtype."""
        call, mesh = probe.call, probe.mesh
        found = self.other_ranks(probe)
        if self._is_first(probe, "arguments"):
            found += self.valid_probes(changes.edge_arguments(call), mesh, 2 * _MOST_OF_A_KIND)
            found += self._one_change(probe, ["argument"], _MOST_OF_A_KIND)
            found += self._one_change(probe, ["memory", "dtype"], _MOST_OF_A_KIND)
        return found

    def other_sizes(self, probe: Probe, sizes: Iterable[int]) -> list[_Probe]:
        """The call with each of these sizes in turn at each step of the ladder, and changed in
        one tensor alone."""
        found: list[_Probe] = []
        for size in sorted(sizes):
            if is_resizable(probe.call) and self._is_first(probe, size):
                found += self._ladder(probe.call, size)
        return found

    def mixtures_of(self, passing: Probe, failing: Probe) -> list[_Probe]:
        """Calls that have some of each of two. They show which difference makes a rule fail, so
        that no guard shuts the failure out by chance."""
        good, bad = passing.call, failing.call
        found = self._on_meshes(failing.sample, {passing.mesh} - {failing.mesh})
        if not (is_resizable(good) and is_resizable(bad)):
            return found
        shared = [p.name for p in good.plain_parameters if p in bad.plain_parameters]
        differing = [name for name in shared if good.arguments[name] != bad.arguments[name]]
        mixed = [good.with_arguments({name: bad.arguments[name] for name in differing})]
        for name in differing:
            mixed.append(good.with_arguments({name: bad.arguments[name]}))
            mixed.append(bad.with_arguments({name: good.arguments[name]}))
        ranks, rng = math.prod(failing.mesh), self._small_calls.rng
        sizes = {n for shape in failing.shapes for n in shape}
        even = resize_call(bad, {n: n * ranks for n in sizes if n > 1}, rng, follow=True)
        no_ones = resize_call(bad, {1: 2 * ranks}, rng, follow=True)
        found += self.valid_probes([even, no_ones], failing.mesh)
        return found + self.valid_probes(mixed, passing.mesh)

    def _is_first(self, probe: Probe, change: int | str) -> bool:
        is_first = (probe, change) not in self._done
        self._done.add((probe, change))
        return is_first

    def _ladder(self, call: Call, size: int) -> Iterator[_Probe]:
        for i, new in itertools.product(range(len(call.tensors)), (size - 2, size + 2)):
            shapes = call.shapes
            shapes[i] = [max(2, new) if n == size else n for n in shapes[i]]
            yield from self.valid_probes(
                [with_shapes(call, shapes, self._small_calls.rng)], self._mesh
            )
        for new, ranks in {size + 1: [2], size + 2: [2], **_LADDER}.items():
            sample = call.parent if new == size else self._resized(call, {size: new})
            if sample:
                meshes = [(n,) for n in ranks] if len(self._mesh) == 1 else [self._mesh]
                yield from self._on_meshes(sample, meshes)

    def _resized(self, call: Call, sizes: dict[int, int]) -> Sample | None:
        """Arguments that say one of the sizes change with it, if the op needs that."""
        accept, rng = self._small_calls.accept, self._small_calls.rng
        return accept(resize_call(call, sizes, rng, False)) or accept(
            resize_call(call, sizes, rng, True)
        )

    def _on_meshes(self, sample: Sample, meshes: Iterable[Mesh]) -> list[_Probe]:
        return list(filter(self._admits, (self._probe(sample, mesh) for mesh in meshes)))

    def _probe(self, sample: Sample, mesh: Mesh) -> _Probe:
        if self._is_aten or not isinstance(sample.function, Call):
            call = call_of(sample)
        else:
            call = python_call_of(
                sample, dataclasses.replace(sample.function, tensors=sample.tensors)
            )
        number = next(self._numbers)
        step = 1 if number < _FULLY_TRIED else _SHARES
        elements = sum(t.numel() for t in sample.tensors)
        elements += sum(math.prod(meta.shape) for meta in sample.traits.outputs)
        share = slice(number % step, None, step) if elements < _LARGE else slice(0)
        return self._kind_of_probe(call, sample, mesh, self._seed, share)
