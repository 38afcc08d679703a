"""Which real runs a source gets, on which data, and which of them its record keeps."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from ..cluster.world import World
from ..errors import Refused
from ..placements.notation import Layouts, Rule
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

_SEVERITY = ("skipped", "ok", "raises", "diverges", "wrong")


class SourceRunner:
    """Runs the sources of one sample. Each method returns new records, and changes none."""

    def __init__(self, truth: Truth, claims: Claims, options: Options, world: World) -> None:
        self.truth, self._claims, self._options, self._world = truth, claims, options, world
        self._sample = truth.sample

    @functools.cached_property
    def real(self) -> RealRun:
        return RealRun(self._sample, self._world, self._options.backward)

    def run_or_infer(
        self, findings: Sequence[Finding], tick: Callable[[float], None]
    ) -> tuple[dict[Layouts, Finding], dict[Layouts, Run]]:
        """The sources that were run, and the runs that follow from those if their rules are true."""
        precedents = None
        if findings and is_open_to_inference(self._sample, self._claims.path, self._options):
            precedents = Precedents(self._sample, self._options.mesh)
            findings = sorted(findings, key=lambda finding: finding.claim.moved)
        ran, inferred = {}, {}
        for finding in findings:
            run = precedents.infer(finding.source, finding.claim) if precedents else None
            if run is None:
                ran[finding.source] = self._run_own_values(finding, precedents)
            else:
                inferred[finding.source] = run
            tick(1 / len(findings))
        return ran, inferred

    def settle_inferred(
        self, finding: Finding, run: Run, judgements: Mapping[Layouts, Judgement]
    ) -> Finding:
        """A rule that is false may fail on this source's pieces, though it did not on others."""
        judged = judgements.get(run.target or ())
        if judged and not judged.untested and judged.holds(run.result or ()):
            return dataclasses.replace(finding, run=run)
        return self._run_own_values(finding, None)

    def _run_own_values(self, finding: Finding, precedents: Precedents | None) -> Finding:
        source, claim, by_rule = finding.source, finding.claim, self._claims.by_rule
        draw = self.truth.draw(OWN_VALUES.name, source)
        if isinstance(draw, Refused):
            why = f"the op rejects the sample's values here: {draw.why}"
            return Finding(source, claim, Run(reason=why))
        how = How(self._options.backward)
        run, seen = self.real.run_and_observe(source, draw, how)
        if precedents and seen:
            precedents.learn(source, draw, claim, run, seen)
        # The trials find data against a rule, but not against the rest of what a run does.
        beyond_a_rule = not by_rule or how.backward or self._sample.mutated
        if self._options.dispatch and beyond_a_rule:
            run, draw = self._run_on_more(run, draw, source, self._second_data, how)
        if run.dispatch == "skipped":  # the sample's values may have left the answer open
            run, draw = self._run_on_more(run, draw, source, [FRESH], how)
        if not by_rule and run.result is not None:
            outputs = () if run.moved else (run.result,)
            claim = dataclasses.replace(
                claim, target=run.target, result=run.result, outputs=outputs, moved=run.moved
            )
        if self._options.dispatch or run.dispatch == "wrong":
            return self.with_run(Finding(source, claim), run, draw, how)
        return Finding(source, claim, Run(reason="" if run.dispatch == "ok" else run.reason))

    @functools.cached_property
    def _second_data(self) -> list[Trial]:
        """Trials for what a run on the sample's own values, or in half precision, could hide."""
        trials = self.truth.drawer.domain.beyond_own_values
        if self.truth.has_float32_copy:
            return [*trials, *map(in_float32, trials or [OWN_VALUES])]
        return trials

    def _run_on_more(
        self, run: Run, draw: Draw, source: Layouts, trials: Sequence[Trial], how: How
    ) -> tuple[Run, Draw]:
        """Unless the run failed, the first wrong one on these trials' data takes its place."""
        if run.dispatch not in ("ok", "skipped") or run.result is None:
            return run, draw
        for trial in trials:
            other = self.truth.draw(trial.name, source)
            if other:
                again = self.real.run(source, other, how)
                if again.dispatch == "wrong":
                    return again, other
        return run, draw

    def confirm_false_rules(
        self, finding: Finding, judgements: Mapping[Layouts, Judgement]
    ) -> tuple[Finding, dict[Rule, Run]]:
        """Hand DTensor the counterexample of each false rule that it offers or picks."""
        source, claimed, result = finding.source, finding.claim.outputs, finding.result
        suspects = [(output, judgements.get(source)) for output in claimed]
        passed = self._options.dispatch and finding.dispatch in ("ok", "skipped")
        if passed and result is not None and finding.moved:
            used = finding.target if self._claims.by_rule and finding.target else source
            suspects.append((result, judgements.get(used)))
        confirmations: dict[Rule, Run] = {}
        for output, judged in suspects:
            refutation = judged.refutation(output) if judged and not judged.untested else None
            picked, fault = output == result, finding.run.fault
            shown = picked and finding.dispatch == "wrong" and fault and fault.where == OUTPUT
            if refutation is None or shown:
                continue
            draw = self.truth.draw(refutation.trial, source)
            if isinstance(draw, Refused):
                continue
            how = How() if picked else How(cold=True, prefer=self._claims.forcing(source, output))
            run = self.real.run(source, draw, how)
            if output in claimed:  # only runs stand between this false rule and `correct`
                run, draw = self._run_on_more(run, draw, source, SECOND_OPINIONS, how)
            confirmations.setdefault((source, output), run)
            worse = _SEVERITY.index(run.dispatch) > _SEVERITY.index(finding.dispatch)
            if run.dispatch == "ok" and finding.is_undecided:
                worse = False  # other data do not settle what the sample's own left open
            if picked and (worse or run.dispatch == "wrong"):
                finding = self.with_run(finding, run, draw, how)
        return finding, confirmations

    def with_run(self, finding: Finding, run: Run, draw: Draw, how: How) -> Finding:
        """The source's record with this run in it, and with the line of its fault."""
        if run.dispatch == "raises" and not finding.claim.outputs:  # a refusal, and no fault
            run = dataclasses.replace(run, witness=None)
        elif how.after is None:
            run = located(self.real, finding.source, draw, how, run)
        return dataclasses.replace(finding, run=_merged(finding.run, run))


def _merged(earlier: Run, later: Run) -> Run:
    """The later run, and what only the earlier one got far enough to show."""
    kept: dict[str, object] = {}
    if later.result is None and earlier.result is not None:
        kept.update(target=earlier.target, result=earlier.result, moved=earlier.moved)
    if earlier.stride_mismatch:
        kept.update(strides="mismatch", stride_mismatch=earlier.stride_mismatch)
    if earlier.gradients and not later.gradients:
        kept.update(gradients=earlier.gradients)
    return dataclasses.replace(later, **kept) if kept else later  # type: ignore[arg-type]
