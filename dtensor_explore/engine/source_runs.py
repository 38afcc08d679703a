"""Which real runs a source gets, on which data, and which of them its record keeps.

A run that would only repeat what others have shown is inferred from them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from ..calls.copies import same_values
from ..calls.sample import Sample
from ..compare.arrays import Expected
from ..compare.pieces import (
    LocalPiece,
    compare_local_pieces,
    compare_local_replicas,
    compare_shapes,
)
from ..errors import Refused, attempt
from ..placements.notation import Layout, Layouts, Mesh, R, Rule
from ..placements.pieces import split, to_array
from ..ranks.matching import Collective
from ..ranks.observer import ObservedRun
from ..ranks.world import World
from ..torchapi import registry
from ..torchapi.trees import leaves
from ..truth.judge import GroundTruth, Judgement, Refutation
from ..truth.trial_data import SplitInputs, TrialData
from ..truth.trials import FRESH, OWN_VALUES, SECOND_OPINIONS, Trial, in_float32
from .claims import Claims
from .options import Options
from .real_run import RealRun, RunOptions, with_collectives
from .records import OUTPUT, SAME_DRAWS, Claim, Fault, Run, SourceResult, pattern_of
from .steps import locate_fault


def can_infer_runs(sample: Sample, path: str, options: Options) -> bool:
    """Infer only for torch's single-dim and decomposition rules, which cannot depend on the rank.
    Writes, gradients and odd strides depend on more than the pieces' values."""
    if path not in ("single_dim", "decomposition"):
        return False
    each_input_is_used_once = sorted(sample.slots) == list(range(len(sample.tensors)))
    return (
        options.infer
        and not (options.backward or sample.mutated or registry.active)
        and not any(map(registry.has_users_rule, sample.traits.ops))
        and (path == "single_dim" or not registry.any_users_rule())
        and each_input_is_used_once
        and all(tensor.is_contiguous() for tensor in sample.tensors)
    )


class RunsKnownRight:
    """The moves and the targets that real runs of one sample have shown to be right."""

    def __init__(self, sample: Sample, mesh: Mesh) -> None:
        self._sample, self._mesh = sample, mesh
        # By an input's position and its layouts before and after: each rank's collectives.
        self._moves: dict[tuple[int, Layout, Layout], list[Sequence[Collective]]] = {}
        self._targets: dict[Layouts, Run] = {}

    def learn(
        self, source: Layouts, trial_data: TrialData, claim: Claim, run: Run, observed: ObservedRun
    ) -> None:
        as_claimed = (run.target, run.result) == (claim.target, claim.result)
        if not (run.dispatch == run.strides == "ok" and as_claimed and run.target):
            return
        for i, (layout, after) in enumerate(zip(source, run.target, strict=True)):
            if layout == after or (i, layout, after) in self._moves:
                continue
            moves = [report.moves[i] for report in observed.reports if i in report.moves]
            pieces = [move.after for move in moves]
            if (
                len(moves) == len(observed.reports)
                and all(piece.local.is_contiguous() for piece in pieces)
                and compare_local_pieces(pieces, Expected(trial_data.tensors[i]), self._mesh).agrees
            ):
                self._moves[i, layout, after] = [move.collectives for move in moves]
        only_the_moves_communicated = all(
            len(report.collectives) == sum(len(m.collectives) for m in report.moves.values())
            for report in observed.reports
        )
        if only_the_moves_communicated:
            self._targets.setdefault(run.target, run)

    def infer(self, source: Layouts, claim: Claim) -> Run | None:
        target = claim.target
        known = self._targets.get(target) if target and claim.moved else None
        if target is None or known is None or known.result != claim.result:
            return None
        keys = [(i, source[i], target[i]) for i in self._sample.slots if source[i] != target[i]]
        if not all(key in self._moves for key in keys):
            return None
        ranks = [
            list(itertools.chain(*each))
            for each in zip(*(self._moves[key] for key in keys), strict=True)
        ]
        return with_collectives(dataclasses.replace(known, moved=True, inferred=True), ranks)


_SEVERITY = ("skipped", "ok", "raises", "diverges", "wrong")


class SourceRunner:
    """Runs the sources of one sample. Each method returns new records, and changes none."""

    def __init__(self, truth: GroundTruth, claims: Claims, options: Options, world: World) -> None:
        self.truth, self._claims, self._options, self._world = truth, claims, options, world
        self._sample = truth.sample

    @functools.cached_property
    def real_run(self) -> RealRun:
        return RealRun(self._sample, self._world, self._options.backward)

    def run_or_infer(
        self, source_results: Sequence[SourceResult], tick: Callable[[float], None]
    ) -> tuple[dict[Layouts, SourceResult], dict[Layouts, Run]]:
        """The sources that were run, and the runs that follow from those if their rules are true."""
        precedents = None
        if source_results and can_infer_runs(self._sample, self._claims.path, self._options):
            precedents = RunsKnownRight(self._sample, self._options.mesh)
            source_results = sorted(
                source_results, key=lambda source_result: source_result.claim.moved
            )
        ran, inferred = {}, {}
        for source_result in source_results:
            run = (
                precedents.infer(source_result.source, source_result.claim) if precedents else None
            )
            if run is None:
                ran[source_result.source] = self._run_own_values(source_result, precedents)
            else:
                inferred[source_result.source] = run
            tick(1 / len(source_results))
        return ran, inferred

    def settle_inferred(
        self, source_result: SourceResult, run: Run, judgements: Mapping[Layouts, Judgement]
    ) -> SourceResult:
        """A rule that is false may fail on this source's pieces, though it did not on others."""
        judgement = judgements.get(run.target or ())
        if judgement and not judgement.untested and judgement.holds(run.result or ()):
            return dataclasses.replace(source_result, run=run)
        return self._run_own_values(source_result, None)

    def _run_own_values(
        self, source_result: SourceResult, precedents: RunsKnownRight | None
    ) -> SourceResult:
        source, claim, by_rule = source_result.source, source_result.claim, self._claims.by_rule
        trial_data = self.truth.trial_data(OWN_VALUES.name, source)
        if isinstance(trial_data, Refused):
            why = f"the op rejects the sample's values here: {trial_data.why}"
            return SourceResult(source, claim, Run(reason=why))
        run_options = RunOptions(self._options.backward)
        run, observed = self.real_run.run_and_observe(source, trial_data, run_options)
        if precedents and observed:
            precedents.learn(source, trial_data, claim, run, observed)
        # The trials find data against a rule, but not against the rest of what a run does.
        beyond_a_rule = not by_rule or run_options.backward or self._sample.mutated
        if self._options.dispatch and beyond_a_rule:
            run, trial_data = self._run_on_more(
                run, trial_data, source, self._further_trials, run_options
            )
        if run.dispatch == "skipped":  # the sample's values may have left the answer open
            run, trial_data = self._run_on_more(run, trial_data, source, [FRESH], run_options)
        if not by_rule and run.result is not None:
            outputs = () if run.moved else (run.result,)
            claim = dataclasses.replace(
                claim, target=run.target, result=run.result, outputs=outputs, moved=run.moved
            )
        if self._options.dispatch or run.dispatch == "wrong":
            return self.with_run(SourceResult(source, claim), run, trial_data, run_options)
        return SourceResult(source, claim, Run(reason="" if run.dispatch == "ok" else run.reason))

    @functools.cached_property
    def _further_trials(self) -> list[Trial]:
        """Trials for what a run on the sample's own values, or in half precision, could hide."""
        trials = self.truth.maker.domain.beyond_own_values
        if self.truth.has_float32_copy:
            return [*trials, *map(in_float32, trials or [OWN_VALUES])]
        return trials

    def _run_on_more(
        self,
        run: Run,
        trial_data: TrialData,
        source: Layouts,
        trials: Sequence[Trial],
        run_options: RunOptions,
    ) -> tuple[Run, TrialData]:
        """Unless the run failed, the first wrong one on these trials' data takes its place."""
        if run.dispatch not in ("ok", "skipped") or run.result is None:
            return run, trial_data
        for trial in trials:
            other = self.truth.trial_data(trial.name, source)
            if other:
                again = self.real_run.run(source, other, run_options)
                if again.dispatch == "wrong":
                    return again, other
        return run, trial_data

    def confirm_false_rules(
        self, source_result: SourceResult, judgements: Mapping[Layouts, Judgement]
    ) -> tuple[SourceResult, dict[Rule, Run]]:
        """Hand DTensor the counterexample of each false rule that it offers or picks."""
        source, result = source_result.source, source_result.result
        confirmations: dict[Rule, Run] = {}
        for output, refutation in self._false_rules(source_result, judgements):
            is_picked, fault = output == result, source_result.run.fault
            if is_picked and source_result.dispatch == "wrong" and fault and fault.where == OUTPUT:
                continue  # the run has shown it already
            if refutation.split_inputs is None:
                trial_data = self.truth.trial_data(refutation.trial, source)
            else:
                trial_data = TrialData.of(self._sample, self._options.mesh, refutation.split_inputs)
            if isinstance(trial_data, Refused):
                continue
            run_options = RunOptions()
            if not is_picked:
                run_options = RunOptions(
                    clears_caches=True, preferred_rule=self._claims.preference_for(source, output)
                )
            run = self.real_run.run(source, trial_data, run_options)
            # Only runs stand between a claimed false rule and `correct`.
            if output in source_result.claim.outputs:
                run, trial_data = self._run_on_more(
                    run, trial_data, source, SECOND_OPINIONS, run_options
                )
            confirmations.setdefault((source, output), run)
            if is_picked and _should_replace_run(run, source_result):
                source_result = self.with_run(source_result, run, trial_data, run_options)
        return source_result, confirmations

    def _false_rules(
        self, source_result: SourceResult, judgements: Mapping[Layouts, Judgement]
    ) -> list[tuple[Layouts, Refutation]]:
        """The outputs that DTensor gives this source by a false rule, each with its refutation."""
        source, result = source_result.source, source_result.result
        rules = [(source, output) for output in source_result.claim.outputs]
        has_passed = self._options.dispatch and source_result.dispatch in ("ok", "skipped")
        if has_passed and result is not None and source_result.moved:
            # After a move the rule is that of the target, unless a chain has several.
            target = source_result.target if self._claims.by_rule else None
            rules.append((target or source, result))
        found = []
        for inputs, output in rules:
            judgement = judgements.get(inputs)
            refutation = (
                judgement.refutation(output) if judgement and not judgement.untested else None
            )
            if refutation and (inputs == source or refutation.split_inputs is None):
                found.append((output, refutation))
        return found

    def with_run(
        self, source_result: SourceResult, run: Run, trial_data: TrialData, run_options: RunOptions
    ) -> SourceResult:
        """The source's record with this run in it, and with the line of its fault."""
        if run.dispatch == "raises" and not source_result.claim.outputs:  # a refusal, and no fault
            run = dataclasses.replace(run, split_inputs=None)
        elif run_options.earlier_call is None:
            run = locate_fault(self.real_run, source_result.source, trial_data, run_options, run)
        return dataclasses.replace(source_result, run=_merge_runs(source_result.run, run))


def _should_replace_run(run: Run, so_far: SourceResult) -> bool:
    """Whether a run on a counterexample should take the place of the source's own."""
    if run.dispatch == "ok" and so_far.is_undecided:
        return False  # other data do not settle what the sample's own left open
    is_graver = _SEVERITY.index(run.dispatch) > _SEVERITY.index(so_far.dispatch)
    return is_graver or run.dispatch == "wrong"


def _merge_runs(earlier: Run, later: Run) -> Run:
    """The later run, and what only the earlier one got far enough to show."""
    kept: dict[str, object] = {}
    if later.result is None and earlier.result is not None:
        kept.update(target=earlier.target, result=earlier.result, moved=earlier.moved)
    if earlier.stride_mismatch:
        kept.update(strides="mismatch", stride_mismatch=earlier.stride_mismatch)
    if earlier.gradients and not later.gradients:
        kept.update(gradients=earlier.gradients)
    return dataclasses.replace(later, **kept) if kept else later  # type: ignore[arg-type]


_SEEDS = 12  # under each of which shards must repeat each other; chance does that once in 10**7


def can_run_randomly(sample: Sample) -> bool:
    """Whether it is one random op that draws from the CPU's default generator."""
    if not (sample.traits.random and sample.is_one_aten_call):
        return False
    has_its_own = any(isinstance(each, torch.Generator) for each in leaves(sample.aten_arguments()))
    return not has_its_own and all(tensor.is_cpu and tensor.numel() for tensor in sample.tensors)


class RandomRunner:
    """Runs the sources of one call of a random aten op, whose values cannot be compared.

    Ranks that are seeded alike must still not raise, must agree on replicas, and must differ on shards.
    """

    def __init__(self, sample: Sample, world: World) -> None:
        self._real, self._mesh = RealRun(sample, world), world.mesh
        self._truth = GroundTruth(sample, world.mesh, 0, [OWN_VALUES])

    @functools.cached_property
    def _constant(self) -> GroundTruth | None:
        """On inputs of one value each, whose shards differ only in the numbers that they draw."""
        sample = self._truth.sample
        plain = [torch.full_like(t, t.flatten()[0].item()) for t in sample.tensors]
        constant = attempt(sample.with_tensors, plain)
        return GroundTruth(constant, self._mesh, 0, [OWN_VALUES]) if constant else None

    def with_run(self, source_result: SourceResult) -> SourceResult:
        source, claim = source_result.source, source_result.claim
        trial_data = self._truth.trial_data(OWN_VALUES.name, source)
        if isinstance(trial_data, Refused):
            return source_result
        observed = self._real.observe(source, trial_data, RunOptions())
        run = self._real.as_observed(observed.reports)
        if observed.unfinished:
            run = self._real.unfinished_run(run, observed, source, trial_data, RunOptions())
            return dataclasses.replace(source_result, run=run)
        outputs: list[Sequence[LocalPiece]] = list(
            zip(*(filter(None, report.results[OUTPUT]) for report in observed.reports), strict=True)
        )
        kind, why = self._fault_in(outputs, trial_data)
        has_shards = any(p.is_shard for layout in run.result or () for p in layout)
        if has_shards and not kind and registry.offsets_the_generator(self._real.sample.op):
            why = "it runs, but only on GPUs does DTensor give each shard its own random numbers"
            run = dataclasses.replace(run, dispatch="skipped", reason=why)
        elif has_shards and not kind and self._shards_draw_alike(source):
            kind = SAME_DRAWS
            why = "all shards draw the same random numbers, as DTensor does not know that the op draws any"
        if kind:
            op, pattern = self._real.sample.name, pattern_of(source, run.result or ())
            fault = Fault(
                kind, OUTPUT, claim.site, op=op, rule_function=claim.rule_function, pattern=pattern
            )
            run = dataclasses.replace(
                run, dispatch="wrong", reason=f"in the real run, {why}", fault=fault
            )
            run = dataclasses.replace(run, split_inputs=self._data_for(kind, source))
        return dataclasses.replace(source_result, run=run)

    def _data_for(self, kind: str, source: Layouts) -> SplitInputs | None:
        truth = self._constant if kind == SAME_DRAWS and self._constant else self._truth
        trial_data = truth.trial_data(OWN_VALUES.name, source)
        return trial_data.split_inputs(source) if trial_data else None

    def _fault_in(
        self, outputs: Sequence[Sequence[LocalPiece]], trial_data: TrialData
    ) -> tuple[str, str]:
        """The kind of the first fault and its words; empty if there is none."""
        for k, (pieces, whole) in enumerate(zip(outputs, trial_data.outputs, strict=True)):
            shapes = tuple(tuple(piece.local.shape) for piece in pieces)
            comparison = compare_shapes(shapes, tuple(whole.shape), pieces[0].layout, self._mesh)
            comparison = (
                comparison if comparison.differs else compare_local_replicas(pieces, self._mesh)
            )
            if comparison.differs:
                return comparison.kind, f"output {k} is wrong: {comparison.text}"
        return "", ""

    def _shards_draw_alike(self, source: Layouts) -> bool:
        """Whether the ranks get one result under each seed, where the unsplit call's shards never do."""
        trial_data = self._constant and self._constant.trial_data(OWN_VALUES.name, source)
        if not trial_data or any(p.is_partial for layout in source for p in layout):
            return False
        for seed in range(_SEEDS):
            torch.default_generator.manual_seed(seed)
            reports = self._real.observe(source, trial_data, RunOptions()).reports
            first, last = (
                report.results.get(OUTPUT, [None])[0] for report in (reports[0], reports[-1])
            )
            if first is None or last is None or not same_values(first.local, last.local):
                return False
            whole = to_array(trial_data.sample.run(trial_data.tensors)[0])
            shards = split(whole, tuple(p if p.is_shard else R for p in first.layout), self._mesh)
            if np.array_equal(shards[0], shards[-1]):
                return False
        return True
