"""From the answers about one source to its rows and their verdicts."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..placements.notation import Layout, Layouts, R, shard
from ..truth.judge import Judgement
from .investigation import Answers, Investigation
from .real_run import Outcome

VERDICTS = ("incorrect", "missing", "correct", "implied", "invalid", "untested")
SYMBOLS = dict(zip(VERDICTS, "✗+✓○·?", strict=True))  # so that colour never stands alone
MAX_MIXED = 256  # valid mixed rows for one source of a call with several outputs


class Row(NamedTuple):
    output: Layouts
    valid: bool | None
    refuted_by: str
    claimed: bool | None
    verdict: str
    reason: str


def simpler(layout: Layout) -> Iterator[Layout]:
    """Layouts that, if they hold, make this one old news."""
    for k, p in enumerate(layout):
        if p.kind == "_S" or (p.kind == "P" and p.op in ("avg", "min", "max")):
            yield (*layout[:k], shard(p.dim) if p.is_shard else R, *layout[k + 1 :])


def _is_implied(study: Investigation, source: Layouts, output: Layouts, judged: Judgement) -> bool:
    sample, mesh = study.sample, study.mesh
    shapes = [t.shape for t in sample.tensors] + [meta.shape for meta in sample.traits.outputs]
    placed = list(zip((*source, *output), shapes, strict=False))
    idle = [n == 1 or all(layout[k] == R for layout in source) for k, n in enumerate(mesh)]
    return (
        all(idle)
        or any(idle[k] and p != R for layout, _ in placed for k, p in enumerate(layout))
        or any(p.is_shard and shape[p.dim] <= 1 for layout, shape in placed for p in layout)
        or any(source[i] != output[k] for k, i in sample.traits.overwritten)
        or any(0 in shape and set(layout) != {R} for layout, shape in placed if len(output) > 1)
        or any(
            plainer in standing
            for layout, standing in zip(output, judged.standing, strict=True)
            for plainer in simpler(layout)
        )
    )


def _outputs(study: Investigation, answers: Answers) -> tuple[list[Layouts], int]:
    """The outputs that get a row, and how many valid mixed ones were left out."""
    finding, judged = answers.finding, answers.judgement
    named = [*answers.claimed, *([finding.result] if finding.result is not None else [])]
    if study.options.incorrect_only:
        failed = finding.dispatch == "wrong"
        return list(dict.fromkeys(named if failed else answers.claimed)), 0
    first, *rest = study.output_choices(finding.source)
    shared = set(first).intersection(*rest)
    agreeing = [(layout,) * (1 + len(rest)) for layout in first if layout in shared]
    mixed: list[Layouts] = []
    left_out = 0
    if rest and judged and not judged.untested:
        standing = judged.standing
        if (count := math.prod(map(len, standing))) > MAX_MIXED:
            standing = [
                [x for x in kept if not any(s in kept for s in simpler(x))] for kept in standing
            ]
        mixed = list(itertools.islice(itertools.product(*standing), MAX_MIXED))
        left_out = count - len({*mixed, *filter(judged.holds, agreeing + named)})
    return list(dict.fromkeys(agreeing + mixed + named)), max(0, left_out)


def _extra_work(path: str, outcome: Outcome) -> str:
    if path == "handler":
        using = (
            f" with {', '.join(dict.fromkeys(outcome.collectives))}" if outcome.collectives else ""
        )
        return f"its handler does extra work{using}"
    if path == "composite":
        return "it runs each aten call with the global shapes in mind"
    return "it rewrites the arguments for each rank"


def _judge_false_claim(answers: Answers, output: Layouts, why: str) -> tuple[str, str]:
    finding = answers.finding
    outcome = answers.confirmations.get(output)
    if outcome is None or outcome.dispatch == "skipped":
        detail = outcome.reason if outcome else finding.reason
        return (
            "untested",
            f"the claimed rule looks false ({why}), but no run could confirm it: {detail}",
        )
    if outcome.dispatch == "ok":
        return "correct", (
            f"the bare op on the pieces would be wrong, but DTensor gets the counterexample right: "
            f"{_extra_work(finding.path, outcome)}"
        )
    if output != finding.result:
        return "incorrect", f"DTensor offers this rule, though it picks another here, and {why}"
    return "incorrect", f"DTensor claims this rule, but {why}; {outcome.reason}"


def rows_of(study: Investigation, answers: Answers) -> Iterator[Row]:
    finding, judged = answers.finding, answers.judgement
    if untestable := study.sample.traits.untestable:
        claimed = bool(answers.claimed) if finding.result is not None else None
        yield Row(finding.result or (), None, "", claimed, "untested", untestable)
        return
    outputs, left_out = _outputs(study, answers)
    broken = finding.dispatch == "wrong" or finding.earlier is not None
    for output in outputs:
        known = judged is not None and not judged.untested
        refutation = judged.refutation(output) if judged and known else None
        valid = refutation is None if known else None
        claimed = output in answers.claimed
        why = refutation.failure.text if refutation else ""
        reason = finding.reason or why
        if broken and output == finding.result:
            verdict = "incorrect"
        elif judged is None or valid is None:
            verdict, reason = "untested", judged.untested if judged else reason
        elif claimed and not valid:
            verdict, reason = _judge_false_claim(answers, output, why)
        elif claimed or not valid:
            verdict = "correct" if claimed else "invalid"
        else:
            implied = _is_implied(study, finding.source, output, judged)
            verdict = "implied" if implied else "missing"
        if left_out and valid and not reason:
            reason = f"{left_out:,} more valid mixes of this source's outputs have no row"
        trial = refutation.trial if refutation else ""
        yield Row(output, valid, trial, claimed, verdict, reason)
