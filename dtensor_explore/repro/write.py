"""`case.repro()`: choosing the check, and putting the file together."""

import dataclasses
import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..capture.call import OpCall
from ..capture.facts import coarsest
from ..capture.pysource import comment, literal
from ..capture.sample import Sample
from ..capture.stand_ins import STAND_IN
from ..compare.arrays import bulk
from ..errors import ExploreError
from ..ops.evidence import Evidence, evidence_for
from ..ops.records import CaseData
from ..ops.run import NUMBER, StrideMismatch
from ..ops.shrink import shrink
from ..ops.truth.draw import Draw
from ..placements.pieces import to_array
from ..text import Code
from ..torchapi.imports import with_what_it_needs
from . import distributed, plain
from .functions import user_code
from .literals import custom_names, function_source, placements_literal

FORMS = ("cell", "torchrun", "pytest", "upstream")
_SHRUNK = "The data below are simpler than the sample's, and show the same."


class _Check(NamedTuple):
    definitions: list[str]
    body: list[str]
    closeness: str = ""


def block(heading: str, lines: Sequence[str]) -> str:
    return heading + "\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def _header(case: CaseData, form: str, real: bool, fails: bool, saw: str, notes: list[str]) -> str:
    study, row, sample = case.study, case.row, case.study.sample
    lines = [
        f"{case.rule} is {row.verdict} for {sample.name}({sample.given})"
        + (f": {saw}." if saw else "."),
        f"This runs {'real DTensor' if real else 'the op on plain pieces'}; the check "
        + ("fails." if fails else "passes."),
        *notes,
    ]
    if custom := custom_names(sample.program):
        lines.append(f"Run the definition of {', '.join(custom)} first.")
    if real and study.own_rule:
        lines.append("Register the sharding rule that was in use first, too.")
    if real and study.options.devices_per_host:
        lines.append(
            f"DTensor picked its rule for hosts of {study.options.devices_per_host} devices."
        )
    if study.made_by == STAND_IN:
        lines.append(
            "The op has no CPU kernel, and was seen through a stand-in: run this on a GPU."
        )
    if form == "torchrun":
        lines.append(
            f"Run with: torchrun --standalone --nproc-per-node {math.prod(study.mesh)} repro.py"
        )
    elif real and form != "upstream" and "send" in case.finding.run.collectives:
        lines.append('Threads cannot send and receive as this op does: prefer repro("torchrun").')
    # Python reads "coding:" in the first two lines as a declaration, so those hold no names.
    first = comment(f"Seen with torch {study.torch_version} on a mesh of shape {study.mesh}.")
    return "\n".join([first, "#", *map(comment, lines)])


def _is_quoted(evidence: Evidence) -> bool:
    """Whether the fault needs the function itself, and does not show in its torch calls alone."""
    sample, fault = evidence.sample, evidence.fault
    if sample.has_reference or (
        sample.function and (sample.traits.compiles or (fault and fault.where == NUMBER))
    ):
        return True
    if not ((evidence.finding.run.differentiated or sample.autograd) and fault and sample.function):
        return False
    program = sample.program_for(evidence.draw.tensors)
    bare = evidence.for_sample(dataclasses.replace(sample, function=None, program=program))
    if bare.run(bare.draw).dispatch == "ok" != evidence.run(evidence.draw).dispatch:
        raise ExploreError(
            "The function's torch calls alone do not go wrong, so the fault lies in a custom "
            "backward or a hook, which cannot be written out. Explore that code as a function of "
            "its own; case.steps() shows where it goes wrong."
        )
    return False


def _quoted(sample: Sample) -> list[str]:
    count, found = len(sample.tensors), {"op": sample.function, "parallel_op": sample.parallel}
    calls: dict[str, Any] = {name: call for name, call in found.items() if isinstance(call, OpCall)}
    if "op" not in calls or (sample.has_reference and "parallel_op" not in calls):
        raise ExploreError(
            "This repro needs the function's source, which a table does not keep. Explore it again."
        )
    blocks = [
        user_code(
            [
                getattr(call.callee, "__wrapped__", call.callee)
                if sample.has_reference and name == "op"
                else call.callee
                for name, call in calls.items()
            ]
        )
    ]
    names = ", ".join(f"x{i}" for i in range(count))
    for n, (name, call) in enumerate(calls.items()):
        given = [
            *(literal(a, count) for a in call.args),
            *([f"**{literal(call.kwargs, count)}"] if call.kwargs else []),
        ]
        written = f" or [{', '.join(f'x{i}' for i in sample.mutated)}]" if sample.mutated else ""
        blocks.append(
            block(
                f"def {name}({names}):",
                [f"return tensors_of(user_code()[{n}]({', '.join(given)})){written}"],
            )
        )
    return blocks


def _real_check(
    evidence: Evidence,
    strides: StrideMismatch | None,
    shrunk: bool,
    notes: list[str],
    around: str = "",
) -> _Check:
    sample, finding, witness, fault = (
        evidence.sample,
        evidence.finding,
        evidence.witness,
        evidence.fault,
    )
    eps = coarsest((t.dtype for t in witness.tensors), default=1e-16)
    scale, quoted = bulk(map(to_array, witness.tensors)), not strides and _is_quoted(evidence)
    try:
        small, draw = (
            shrink(evidence) if shrunk and not (strides or quoted) else (evidence, evidence.draw)
        )
        eps, scale = (
            max(eps, small.sample.traits.eps),
            bulk(e.array for e in draw.expected) or scale,
        )
        if draw is not evidence.draw:
            sample, witness = small.sample, draw.witness(evidence.source)
            fault = fault and (small.run(draw).fault or fault)
            notes.append(_SHRUNK)
    except ExploreError as error:  # a loaded row whose op this process lacks
        notes.append(f"The data are not shrunk: {error}")
    count = len(sample.tensors)
    blocks = (
        _quoted(sample)
        if quoted
        else [function_source(sample.program_for(witness.tensors), count, "op", checked=True)]
    )
    if finding.run.earlier:
        blocks.append(function_source(finding.run.earlier, count, "earlier_call"))
    body = distributed.check_body(
        sample, finding, witness, fault, strides, around, evidence.study.loss_parallel
    )
    return _Check(blocks, body, plain.closeness(eps, scale, fault.gap if fault else None))


def _comparison(check: _Check) -> list[str]:
    return [
        'assert len(got) == len(want), f"{len(got)} outputs, not {len(want)}"',
        "for ours, theirs in zip(got, want):",
        "    if theirs is not None:",
        f"        assert_same(ours, theirs, {check.closeness})",
    ]


def _check_still_shows(evidence: Evidence, draw: Draw) -> None:
    """A repro must never assert the opposite of its row."""
    row = evidence.row
    if (evidence.refutation(draw) is None) != row.valid:
        raise ExploreError(
            f"The call no longer shows that this rule is {str(row.valid).lower()}. A saved table "
            "holds a function's calls with the sizes that it read from the whole tensors, which "
            "may not suit the pieces. Explore the function again."
        )


def _test_name(case: CaseData) -> str:
    words = re.findall(
        "[a-z0-9]+", f"{case.study.sample.name} {case.rule}".replace("->", "to").lower()
    )
    return f"test_{'_'.join(words)}"


def _upstream(case: CaseData, evidence: Evidence, shrunk: bool, notes: list[str]) -> list[str]:
    """It fails for an incorrect or a missing rule, and passes once that is mended or added."""
    row, missing = case.row, case.row.verdict == "missing" and not evidence.fault
    if row.verdict == "incorrect" and not evidence.fault:
        raise ExploreError(
            "DTensor offers this false rule but picks another here, so no call of it goes wrong. "
            "repro() shows on plain pieces that the rule is false."
        )
    check = _real_check(
        evidence, None, shrunk, notes, "CommDebugMode() as collectives" if missing else ""
    )
    lines = [
        f"mesh = {distributed.mesh_literal(case.study.options.topology, 'self.device_type')}",
        "",
    ]
    lines += [*check.definitions, *check.body]
    if missing:
        wanted = ", ".join(map(placements_literal, row.output))
        lines += [
            "self.assertEqual(collectives.get_total_counts(), 0)",
            f"self.assertEqual([list(each.placements) for each in got], [{wanted}])",
        ]
    lines += [
        "self.assertEqual(len(got), len(want))",
        "for ours, theirs in zip(got, want):",
        "    if isinstance(ours, DTensor) and theirs is not None:",
        "        # Gathering pieces of the wrong shape can hang, so the shapes come first.",
        "        self.assertEqual(ours.shape, theirs.shape)",
        "        shards = [Replicate() if p.is_partial() else p for p in ours.placements]",
        "        mine = distribute_tensor(",
        "            theirs.detach(), ours.device_mesh, shards, src_data_rank=None",
        "        )",
        "        self.assertEqual(ours.to_local().shape, mine.to_local().shape)",
        "        self.assertEqual((ours.dtype, ours.to_local().dtype), (theirs.dtype,) * 2)",
        "        ours = ours.full_tensor()",
        "    if theirs is not None:",
        f"        self.assertEqual(ours, theirs, {check.closeness})",
    ]
    members = [
        block("@property\ndef world_size(self):", [f"return {math.prod(case.study.mesh)}"]),
        block(f"@with_comms\ndef {_test_name(case)}(self):", lines),
    ]
    return [
        block("class DTensorReproTest(DTensorTestBase):", members).rstrip() + "\n",
        block('if __name__ == "__main__":', ["run_tests()"]),
    ]


def _stopping_is_the_news(case: CaseData) -> bool:
    """A function has no rule of DTensor's to refute. Its valid rows, though, keep their proof."""
    sample = case.study.sample
    return case.finding.dispatch in ("raises", "diverges") and (
        sample.has_reference or sample.traits.compiles or not (sample.single or case.row.valid)
    )


def repro(case: CaseData, form: str, shrunk: bool = True) -> Code:
    if form not in FORMS:
        raise ExploreError(f"A repro's form is one of {', '.join(FORMS)}, not {form!r}.")
    finding, row, topology = case.finding, case.row, case.study.options.topology
    if row.verdict == "untested":
        raise ExploreError(f"This row is untested, so there is nothing to reproduce: {row.reason}.")
    device = case.study.sample.tensors[0].device.type
    notes: list[str] = []
    with evidence_for(case) as evidence:
        picked = row.output == finding.result
        sound = row.verdict not in ("incorrect", "invalid") and not evidence.fault
        strides = finding.run.stride_mismatch if picked and sound else None
        if _stopping_is_the_news(case):
            evidence.fault = finding.run.fault
        real = bool(
            strides or evidence.fault or (picked and row.verdict == "correct" and not row.valid)
        )
        fails = bool(strides or evidence.fault) or not sound
        if form == "upstream":
            # The test runs the source, so it meets that source's fault whatever the row's output.
            goes_wrong = finding.dispatch in ("wrong", "diverges", "raises")
            if goes_wrong and not evidence.fault and row.verdict != "missing":
                evidence.fault, shrunk = finding.run.fault, False
                notes.append(f"On this source: {finding.reason}.")
            real, strides, fails = True, None, goes_wrong or row.verdict == "missing"
            blocks = _upstream(case, evidence, shrunk, notes)
        else:
            if (
                case.study.overrides
                and row.claimed
                and not row.valid
                and finding.run.earlier is None
            ):
                real, evidence.fault = False, None  # the rule on trial is gone in a fresh process
            if real:
                check = _real_check(evidence, strides, shrunk, notes)
                body = check.body if strides else check.body + _comparison(check)
                blocks = [*check.definitions, block("def check(mesh):", body)]
                ending = distributed.threads_launcher(topology, device)
            else:
                small, draw = shrink(evidence) if shrunk else (evidence, evidence.draw)
                _check_still_shows(small, draw)
                notes += [] if draw is evidence.draw else [_SHRUNK]
                blocks, calls = plain.definitions(small, draw)
                ending = plain.in_one_process(small, draw, calls)
                if form == "torchrun":
                    blocks.append(block("def check(mesh):", plain.on_each_rank(small, draw, calls)))
            if form == "torchrun":
                blocks.append(distributed.torchrun_launcher(topology, device))
            else:
                blocks.append(
                    block(f"def {_test_name(case)}():", ending)
                    if form == "pytest"
                    else "\n".join(ending) + "\n"
                )
    saw = strides.text if strides else row.reason if real else ""
    if not real and row.refuted_by:
        saw = f'the trial "{row.refuted_by}" refutes the rule'
    return Code(_header(case, form, real, fails, saw, notes) + "\n" + with_what_it_needs(blocks))
