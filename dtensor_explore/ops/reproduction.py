"""What a repro sets out to show, and the data that show it. `repro/` only writes those down."""

import dataclasses
from typing import NamedTuple

from ..capture.facts import coarsest
from ..capture.program import Program
from ..capture.sample import Sample
from ..compare.arrays import bulk
from ..errors import ExploreError
from ..placements.pieces import to_array
from .evidence import Evidence
from .records import CaseData
from .run import NUMBER, Fault, StrideMismatch
from .shrink import shrink
from .truth.draw import Draw, Witness

_SHRUNK = "The data below are simpler than the sample's, and show the same."


class Aim(NamedTuple):
    """What one repro is to show."""

    real: bool  # whether it runs DTensor, and not the op on plain pieces
    fails: bool  # whether its last assertion fails
    fault: Fault | None = None  # the fault of the real run that it shows
    strides: StrideMismatch | None = None  # or the mismatch of strides


def _fault_to_show(case: CaseData) -> Fault | None:
    """A function that stops on DTensors has no rule to refute, so its repro shows it stopping.
    Its valid rows, though, keep their proof."""
    sample = case.study.sample
    is_function = not sample.single and not case.row.valid
    stops = case.finding.dispatch in ("raises", "diverges")
    if stops and (sample.has_reference or sample.traits.compiles or is_function):
        return case.finding.run.fault
    return case.run_fault


def aim_for_row(case: CaseData) -> Aim:
    """To bear out the row's verdict."""
    row, finding, fault = case.row, case.finding, _fault_to_show(case)
    is_false = row.verdict in ("incorrect", "invalid")
    if case.study.overrides and row.claimed and not row.valid and finding.run.earlier is None:
        return Aim(real=False, fails=True)  # the rule on trial is gone in a fresh process
    if fault:
        return Aim(real=True, fails=True, fault=fault)
    picked = row.output == finding.result
    if picked and not is_false and finding.run.stride_mismatch:
        return Aim(real=True, fails=True, strides=finding.run.stride_mismatch)
    # A false rule can be correct only through DTensor's extra work.
    return Aim(real=picked and row.verdict == "correct" and not row.valid, fails=is_false)


def aim_for_test(case: CaseData) -> Aim:
    """To run the row's source on DTensor, and so to meet its fault whatever the row's output."""
    fault = _fault_to_show(case)
    goes_wrong = case.finding.dispatch in ("wrong", "diverges", "raises")
    if case.row.verdict == "missing":
        return Aim(real=True, fails=True, fault=fault)
    if case.row.verdict == "incorrect" and not fault:
        raise ExploreError(
            "DTensor offers this false rule but picks another here, so no call of it goes wrong. "
            "repro() shows on plain pieces that the rule is false."
        )
    return Aim(real=True, fails=goes_wrong, fault=fault or case.finding.run.fault)


class RunData(NamedTuple):
    """A real run to write down."""

    sample: Sample
    program: Program | None  # its torch calls; None where only the function's own source will do
    witness: Witness
    fault: Fault | None  # as it shows on these data
    eps: float  # of the coarsest dtype
    scale: float  # the size of a typical value
    note: str  # for the reader, about the data


def data_for_run(evidence: Evidence, aim: Aim, may_shrink: bool) -> RunData:
    sample, witness, fault, note = evidence.sample, evidence.witness, aim.fault, ""
    eps = coarsest((tensor.dtype for tensor in witness.tensors), default=1e-16)
    scale = bulk(map(to_array, witness.tensors))
    needs_source = not aim.strides and _needs_source(evidence)
    try:
        small, draw = evidence, evidence.draw
        if may_shrink and not aim.strides and not needs_source:
            small, draw = shrink(evidence)
        eps = max(eps, small.sample.traits.eps)
        scale = bulk(expected.array for expected in draw.expected) or scale
        if draw is not evidence.draw:
            sample, witness, note = small.sample, draw.witness(evidence.source), _SHRUNK
            fault = fault and (small.run(draw).fault or fault)
    except ExploreError as error:  # a loaded row whose op this process lacks
        note = f"The data are not shrunk: {error}"
    program = None if needs_source else sample.program_for(witness.tensors)
    return RunData(sample, program, witness, fault, eps, scale, note)


def _needs_source(evidence: Evidence) -> bool:
    """Whether the fault needs the function itself, and does not show in its torch calls alone."""
    sample, fault = evidence.sample, evidence.fault
    if sample.has_reference:
        return True
    if sample.function is None:
        return False
    if sample.traits.compiles or (fault and fault.where == NUMBER):
        return True
    if fault and (evidence.finding.run.differentiated or sample.autograd):
        program = sample.program_for(evidence.draw.tensors)
        calls_alone = evidence.for_sample(
            dataclasses.replace(sample, function=None, program=program)
        )
        calls_are_right = calls_alone.run(calls_alone.draw).dispatch == "ok"
        if calls_are_right and evidence.run(evidence.draw).dispatch != "ok":
            raise ExploreError(
                "The function's torch calls alone do not go wrong, so the fault lies in a custom "
                "backward or a hook, which cannot be written out. Explore that code as a function of "
                "its own; case.steps() shows where it goes wrong."
            )
    return False


def data_for_pieces(evidence: Evidence, may_shrink: bool) -> tuple[Evidence, Draw, str]:
    """The row and the data for a check on plain pieces, and a note about them."""
    small, draw = shrink(evidence) if may_shrink else (evidence, evidence.draw)
    valid = evidence.row.valid
    if (small.refutation(draw) is None) != valid:  # a repro must never contradict its row
        raise ExploreError(
            f"The call no longer shows that this rule is {str(valid).lower()}. A saved table "
            "holds a function's calls with the sizes that it read from the whole tensors, which "
            "may not suit the pieces. Explore the function again."
        )
    return small, draw, "" if draw is evidence.draw else _SHRUNK
