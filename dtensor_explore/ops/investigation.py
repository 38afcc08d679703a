"""Asking the three questions about one sample: claims, the real run, ground truth."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

from ..capture.sample import Sample
from ..cluster.world import World
from ..errors import Refused
from ..placements.notation import Layout, Layouts, Placement, replicated
from ..placements.options import is_rare, layouts_for
from .claims import Claims
from .inference import Precedents, is_open_to_inference
from .locate import located
from .options import Options
from .real_run import How, RealRun
from .records import Finding
from .run import OUTPUT, Run
from .truth.draw import Draw
from .truth.judge import Truth
from .truth.judgement import Judgement
from .truth.trials import FRESH, OWN_VALUES, SECOND_OPINIONS, Trial, in_float32
from .truth.view_indices import output_indices, strided_output

_SEVERITY = ("skipped", "ok", "raises", "diverges", "wrong")
Rule = tuple[Layouts, Layouts]


class Investigation:
    def __init__(
        self, sample: Sample, options: Options, world: World, run_all: bool = False
    ) -> None:
        """`run_all` is for sources that were chosen for their real runs, claimed or not."""
        self._run_all = run_all
        self.sample, self.options, self.mesh, self._world = sample, options, options.mesh, world
        self.claims = Claims(sample, options.topology)
        self._rare_outputs: list[set[Placement]] = [set() for _ in sample.traits.outputs]
        self._choices: dict[frozenset[Placement], list[list[Layout]]] = {}
        self.findings: dict[Layouts, Finding] = {}
        self.judgements: dict[Layouts, Judgement] = {}
        # For a claimed rule that ground truth refutes: what DTensor makes of the counterexample.
        self.confirmations: dict[Rule, Run] = {}
        self.also: dict[Layouts, list[Layouts]] = {}  # outputs that get a row, claimed or not

    @functools.cached_property
    def truth(self) -> Truth:
        return Truth(self.sample, self.mesh, self.options.seed)

    @functools.cached_property
    def real(self) -> RealRun:
        return RealRun(self.sample, self._world, self.options.backward)

    @functools.cached_property
    def _second_data(self) -> list[Trial]:
        """Trials for what a run on the sample's own values, or in half precision, could hide."""
        trials = self.truth.drawer.domain.beyond_own_values
        if self.truth.has_float32_copy:
            return [*trials, *map(in_float32, trials or [OWN_VALUES])]
        return trials

    def forget_data(self) -> None:
        for name in ("truth", "real"):
            vars(self).pop(name, None)
        self.claims.forget()

    def run(
        self, chosen: Sequence[Layouts], tick: Callable[[float], None], also: Iterable[Rule] = ()
    ) -> None:
        for source in chosen:
            self.findings[source] = Finding(source, self.claims.claim(source))
            tick(0.2 / len(chosen))
        if self.sample.traits.untestable:
            return
        for source, output in also:
            self.also.setdefault(source, []).append(output)
        self._propose_strided_outputs()
        inferred = self._run_sources(tick)
        self.judgements = self.truth.judge(self._candidates(), tick=lambda share: tick(0.3 * share))
        for source, run in inferred.items():
            judged = self.judgements.get(run.target or ())
            if judged and not judged.untested and judged.holds(run.result or ()):
                self.findings[source] = Finding(source, self.findings[source].claim, run)
            else:  # a rule that is false may fail on this source's pieces, though not on others
                self._run_own_values(source, None)
        for source in chosen:
            self._confirm(source)

    def _propose_strided_outputs(self) -> None:
        """A view may pass a shard on as `_S`, which is not among the usual candidates."""
        if self.options.incorrect_only or len(self.sample.traits.outputs) != 1:
            return
        indices = output_indices(self.sample)
        if indices is None:
            return
        for source in self.findings:
            layout = strided_output(self.sample, indices, source[0], self.mesh)
            if layout is not None:
                self.also.setdefault(source, []).append((layout,))

    def _run_sources(self, tick: Callable[[float], None]) -> dict[Layouts, Run]:
        """Returns the runs that follow from others, if their rules prove true."""
        options, by_rule = self.options, self.claims.by_rule
        if by_rule and not options.dispatch:
            return {}
        wanted = [
            finding
            for finding in self.findings.values()
            if finding.claim.outputs or not by_rule or not options.incorrect_only or self._run_all
        ]
        open_to_it = by_rule and is_open_to_inference(self.sample, self.claims.path, options)
        precedents = Precedents(self.sample, self.mesh) if open_to_it else None
        inferred = {}
        for finding in sorted(wanted, key=lambda f: f.claim.moved) if precedents else wanted:
            if run := precedents and precedents.infer(finding.source, finding.claim):
                inferred[finding.source] = run
            else:
                self._run_own_values(finding.source, precedents)
            tick(0.5 / len(wanted))
        return inferred

    def _run_own_values(self, source: Layouts, precedents: Precedents | None) -> None:
        claim, draw = self.findings[source].claim, self.truth.draw(OWN_VALUES.name, source)
        if isinstance(draw, Refused):
            why = f"the op rejects the sample's values here: {draw.why}"
            self.findings[source] = Finding(source, claim, Run(reason=why))
            return
        how = How(self.options.backward)
        run, seen = self.real.run_and_observe(source, draw, how)
        if precedents and seen:
            precedents.learn(source, draw, claim, run, seen)
        # Ground truth finds data against a rule, but not against the rest of what a run does.
        if self.options.dispatch and (
            not self.claims.by_rule or how.backward or self.sample.mutated
        ):
            run, draw = self._press(run, draw, source, self._second_data, how)
        elif run.dispatch == "skipped" and run.result is not None:  # the values left it open
            run, draw = self._press(run, draw, source, [FRESH], how)
        if not self.claims.by_rule and run.result is not None:
            outputs = () if run.moved else (run.result,)
            claim = dataclasses.replace(
                claim, target=run.target, result=run.result, outputs=outputs, moved=run.moved
            )
        self.findings[source] = Finding(source, claim)
        if self.options.dispatch or run.dispatch == "wrong":
            self.record(source, run, draw, how)
        else:
            self.findings[source] = Finding(source, claim, Run(reason=run.reason))

    def _press(
        self, run: Run, draw: Draw, source: Layouts, trials: Sequence[Trial], how: How
    ) -> tuple[Run, Draw]:
        """Run a source on more data, unless it failed. The first wrong run counts, if any is."""
        finished = run.dispatch in ("ok", "skipped") and run.result is not None
        for trial in trials if finished else ():
            other = self.truth.draw(trial.name, source)
            if other and (again := self.real.run(source, other, how)).dispatch == "wrong":
                return again, other
        return run, draw

    def record(self, source: Layouts, run: Run, draw: Draw, how: How) -> None:
        """Make this the source's run. What only an earlier one got far enough to show is kept."""
        claim, earlier = self.findings[source].claim, self.findings[source].run
        if run.dispatch == "raises" and not claim.outputs:  # a refusal, and no fault
            run = dataclasses.replace(run, witness=None)
        elif how.after is None:
            run = located(self.real, source, draw, how, run)
        if run.result is None and earlier.result is not None:
            run = dataclasses.replace(
                run, target=earlier.target, result=earlier.result, moved=earlier.moved
            )
        if earlier.stride_mismatch:
            run = dataclasses.replace(
                run, strides="mismatch", stride_mismatch=earlier.stride_mismatch
            )
        if earlier.gradients and not run.gradients:
            run = dataclasses.replace(run, gradients=earlier.gradients)
        self.findings[source] = Finding(source, claim, run)

    def named_outputs(self, source: Layouts) -> list[Layouts]:
        """Those that get a row whatever the options."""
        finding = self.findings[source]
        named = [*finding.claim.outputs, *self.also.get(source, ())]
        if finding.result is not None:
            return [*named, finding.result]
        whole = (replicated(self.mesh),) * len(self.sample.traits.outputs)
        return [*named, whole] if finding.parts_ways or finding.rule_crash else named

    def _candidates(self) -> dict[Layouts, list[list[Layout]]]:
        """For each source and each target, the layouts to test for each output."""
        named: dict[Layouts, list[Layouts]] = {}
        for source, finding in self.findings.items():
            named.setdefault(source, []).extend(self.named_outputs(source))
            if finding.result is not None and finding.target is not None and self.claims.by_rule:
                named.setdefault(finding.target, []).append(finding.result)
        metas = self.sample.traits.outputs
        of_dtensor = {f.result or () for f in self.findings.values()}
        of_dtensor.update(output for f in self.findings.values() for output in f.claim.outputs)
        for output in of_dtensor:
            for rare, layout in zip(self._rare_outputs, output, strict=False):
                rare.update(p for p in layout if p.kind not in ("R", "S"))
        candidates = {}
        for source, outputs in named.items():
            everything = source in self.findings and not self.options.incorrect_only
            usual = self.output_choices(source) if everything else [[] for _ in metas]
            fitting = [output for output in outputs if len(output) == len(metas)]
            if fitting or everything:
                candidates[source] = [
                    list(dict.fromkeys([*layouts, *(output[k] for output in fitting)]))
                    for k, layouts in enumerate(usual)
                ]
        return candidates

    def output_choices(self, source: Layouts) -> list[list[Layout]]:
        carried = frozenset(p for layout in source for p in layout if is_rare(p))
        if carried not in self._choices:
            self._choices[carried] = [
                layouts_for(
                    len(shape),
                    dtype,
                    self.mesh,
                    rare
                    | carried
                    | {p._replace(dim=d) for p in carried if p.is_shard for d in range(len(shape))},
                )
                for (shape, dtype), rare in zip(
                    self.sample.traits.outputs, self._rare_outputs, strict=True
                )
            ]
        return self._choices[carried]

    def _confirm(self, source: Layouts) -> None:
        """Hand DTensor the counterexample of each false rule that it offers or picks."""
        finding = self.findings[source]
        claimed, result = finding.claim.outputs, finding.result
        suspects = [(output, self.judgements.get(source)) for output in claimed]
        if (
            result is not None
            and finding.moved
            and finding.dispatch in ("ok", "skipped")
            and self.options.dispatch
        ):
            used = finding.target if self.claims.by_rule and finding.target else source
            suspects.append((result, self.judgements.get(used)))
        for output, judged in suspects:
            refutation = judged.refutation(output) if judged and not judged.untested else None
            draw = refutation and self.truth.draw(refutation.trial, source)
            so_far, picked = self.findings[source].run, output == result
            if not draw or (
                picked
                and so_far.dispatch == "wrong"
                and so_far.fault
                and so_far.fault.where == OUTPUT
            ):
                continue
            how = How() if picked else How(cold=True, prefer=self.claims.forcing(source, output))
            run = self.real.run(source, draw, how)
            if output in claimed:  # only runs stand between this false rule and `correct`
                run, draw = self._press(run, draw, source, SECOND_OPINIONS, how)
            self.confirmations.setdefault((source, output), run)
            worse = _SEVERITY.index(run.dispatch) > _SEVERITY.index(so_far.dispatch)
            if picked and (worse or run.dispatch == "wrong"):
                self.record(source, run, draw, how)
