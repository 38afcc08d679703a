"""The three questions about one sample: what DTensor claims, what it does, and what is true."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..calls.sample import Sample
from ..placements.notation import Layout, Layouts, Mesh, Rule
from ..ranks.world import World
from ..truth.judge import GroundTruth, Judgement
from ..truth.proofs import Prover
from .claims import Claims
from .options import Options
from .records import Run, SourceResult
from .source_runs import RandomRunner, SourceRunner, can_run_randomly
from .sources import Candidates
from .verdicts import RuleWorth

_TINY = 40  # elements; varied calls are many, so only the smallest go to the solver
_MOST_OUTPUTS = 256  # of one source that are looked at


IsWanted = Callable[[SourceResult, Judgement, Layouts], bool]  # of one valid output


def _with_proofs(
    prover: Prover, source_result: SourceResult, judgement: Judgement, is_wanted: IsWanted
) -> Judgement:
    """The judgement, once the solver has seen each valid output that is wanted.

    A rule that falls may leave another worth adding, which it had implied.
    """
    while not judgement.untested:
        waiting: dict[tuple[int, Layout], None] = {}
        for output in itertools.islice(itertools.product(*judgement.valid_layouts), _MOST_OUTPUTS):
            if is_wanted(source_result, judgement, output):
                waiting |= {
                    pair: None for pair in enumerate(output) if pair not in judgement.solved
                }
        if not waiting:
            break
        for k, layout in waiting:
            judgement = judgement.after_solving(
                k, layout, prover.decide(source_result.source, k, layout)
            )
    return judgement


@dataclass(frozen=True, eq=False)
class SampleResults:
    """The answers to the three questions, for each source of one sample."""

    sample: Sample
    options: Options
    claims: Claims
    source_results: dict[Layouts, SourceResult]  # DTensor's claim and its run
    candidates: Candidates  # the outputs that were put to the trials
    judgements: dict[Layouts, Judgement]  # what the trials found; empty for an untestable sample
    # For each claimed rule that the trials refute, DTensor's run on the counterexample.
    confirmations: dict[Rule, Run]
    shows_every_source: bool = True  # or only those with a claimed rule or a fault

    @property
    def mesh(self) -> Mesh:
        return self.options.mesh


def explore_sample(
    sample: Sample,
    claims: Claims,
    sources: Sequence[Layouts],
    extra_rules: Sequence[Rule],
    options: Options,
    world: World,
    tick: Callable[[float], None],
    is_varied: bool,
) -> SampleResults:
    """Ask DTensor, run it, and put the rules to the trials and the solver.

    `extra_rules` get a row whether or not DTensor claims them. `tick` hears of each share of
    the work that is done.
    """
    run_unclaimed = is_varied or not options.incorrect_only
    source_results = {source: SourceResult(source, claims.claim(source)) for source in sources}
    tick(0.2)
    if sample.traits.untestable:
        if options.dispatch and can_run_randomly(sample):
            random_runner = RandomRunner(sample, world)
            source_results = {
                s: random_runner.with_run(source_result)
                for s, source_result in source_results.items()
            }
        candidates = Candidates(sample, options, source_results, ())
        return SampleResults(sample, options, claims, source_results, candidates, {}, {})

    truth = GroundTruth(sample, options.mesh, options.seed)
    runner = SourceRunner(truth, claims, options, world)
    to_run = []
    for source_result in source_results.values():
        # A handler or a chain of ops has no rule to ask, so there only a run tells its claim.
        if not claims.by_rule or (
            options.dispatch and (run_unclaimed or source_result.claim.outputs)
        ):
            to_run.append(source_result)
    ran, inferred = runner.run_or_infer(to_run, lambda share: tick(0.5 * share))
    source_results |= ran

    candidates = Candidates(sample, options, source_results, extra_rules)
    judgements = truth.judge(candidates.to_test(claims.by_rule), lambda share: tick(0.3 * share))

    prover = Prover(truth, most_elements=_TINY) if is_varied else Prover(truth)

    def prove(is_wanted: IsWanted) -> None:
        if options.prove:
            for source, judgement in judgements.items():
                if source in source_results:
                    judgements[source] = _with_proofs(
                        prover, source_results[source], judgement, is_wanted
                    )

    # The claimed rules come first, since one that falls gets a run, on which its worth depends.
    prove(lambda source_result, _, output: output in source_result.claim.outputs)
    for source, run in inferred.items():
        source_results[source] = runner.settle_inferred(source_results[source], run, judgements)
    confirmations: dict[Rule, Run] = {}
    for source in sources:
        source_results[source], runs = runner.confirm_false_rules(
            source_results[source], judgements
        )
        confirmations |= runs
    prove(RuleWorth(sample, options.mesh).is_worth_adding)
    claims.free_answers()
    return SampleResults(
        sample,
        options,
        claims,
        source_results,
        candidates,
        judgements,
        confirmations,
        run_unclaimed,
    )
