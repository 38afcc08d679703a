"""The verdict on one rule: a pure function of what DTensor claims, what it did, and the truth.

`rows.py` then changes two kinds: an undecided run of a function with a reference is `untested`, and
a missing rule that holds only in a trivial case is `implied`.
"""

from collections.abc import Callable

from ..placements.notation import Layouts, R
from ..truth.judgement import Judgement
from .records import Row, SourceResult
from .run import Run


def _of_false_claim(
    source_result: SourceResult, output: Layouts, why: str, run: Run | None
) -> tuple[str, str]:
    """The verdict and reason for a claimed rule that the trials refute, after `run` on their data."""
    if run is None or run.dispatch == "skipped":
        detail = run.reason if run else source_result.reason
        return (
            "untested",
            f"the claimed rule looks false ({why}), but no run could confirm it: {detail}",
        )
    if run.dispatch == "ok":
        reason = (
            "the bare op on the pieces would be wrong, but DTensor gets the counterexample right"
        )
        if source_result.claim.path == "handler":
            reason += ": it has a handler for this op"
        if run.collectives:
            reason += f", with {', '.join(dict.fromkeys(run.collectives))}"
        return "correct", reason
    if output != source_result.result:
        return "incorrect", f"DTensor offers this rule, though it picks another here, and {why}"
    return "incorrect", f"DTensor claims this rule, but {why}; {run.reason}"


def verdict(
    source_result: SourceResult,
    judged: Judgement | None,
    output: Layouts,
    confirmation: Run | None,
    implied: Callable[[SourceResult, Judgement, Layouts], str | None],
) -> Row:
    """`confirmation` is DTensor's run on the rule's counterexample. `implied` is asked of a valid
    rule that is not claimed: it gives None if that is worth adding, else a reason or ""."""
    why_untested = judged.why_untested(output) if judged else ""
    known = judged is not None and not why_untested
    refutation = judged.refutation(output) if judged and known else None
    valid = refutation is None if known else None
    claimed, run = output in source_result.claim.outputs, source_result.run
    why = refutation.failure.text if refutation else ""
    reason = source_result.reason or why
    if (run.dispatch == "wrong" or run.earlier is not None) and output == source_result.result:
        found = "incorrect"
    elif source_result.rule_crash and all(p == R for layout in output for p in layout):
        found = "incorrect"  # there is no result, so the replicated one stands for the source
    elif valid is None:
        found, reason = "untested", why_untested or reason
    elif claimed and not valid:
        found, reason = _of_false_claim(source_result, output, why, confirmation)
    elif claimed or not valid:
        found = "correct" if claimed else "invalid"
    else:
        assert judged is not None
        why_implied = implied(source_result, judged, output)
        found, reason = "missing" if why_implied is None else "implied", why_implied or reason
    proved = bool(valid and judged and judged.is_proved(output))
    return Row(
        output, valid, refutation.trial if refutation else "", claimed, found, reason, proved
    )
