"""`case.repro()`: choosing the check, and putting the file together."""

import dataclasses
import math
import re
from collections.abc import Sequence

import torch

from ..errors import ExploreError
from ..pysource import comment
from ..samples.traits import is_inexact
from ..table.case import Case
from ..table.evidence import Evidence
from ..text import Code
from ..truth.compare import tolerance
from ..truth.draw import Draw, Witness
from . import distributed, plain
from .literals import custom_names, function_source
from .shrink import shrink

FORMS = ("cell", "torchrun", "pytest")
_SHRUNK = "The data below are simpler than the sample's, and show the same."
_DT = "torch.distributed.tensor"
# What the code must import if it uses the word, in groups.
_IMPORTS = (
    {
        "deepcopy": "import copy",
        "sys": "import sys",
        "threading": "import threading",
        "ExitStack": "from contextlib import ExitStack",
        "timedelta": "from datetime import timedelta",
        "patch": "from unittest.mock import patch",
    },
    {
        "torch": "import torch",
        "init_process_group": "import torch.distributed as dist",
        "init_device_mesh": "from torch.distributed.device_mesh import init_device_mesh",
        "DTensor": f"from {_DT} import DTensor, Partial, Replicate, Shard, distribute_tensor",
        "_NormPartial": f"from {_DT}._ops._math_ops import _NormPartial",
        "_gen_transform_infos": f"from {_DT}._redistribute import _gen_transform_infos",
        "ShardingPropagator": f"from {_DT}._sharding_prop import ShardingPropagator",
        "implicit_replication": f"from {_DT}.experimental import implicit_replication",
        "_StridedShard": f"from {_DT}.placement_types import _StridedShard",
        "threaded": "from torch.testing._internal.distributed import multi_threaded_pg as threaded",
        "TorchDispatchMode": "from torch.utils._python_dispatch import TorchDispatchMode",
    },
)


def _block(heading: str, lines: Sequence[str]) -> str:
    return heading + "".join(f"\n    {line}" for line in lines) + "\n"


def _header(case: Case, form: str, real: bool, strides: bool, notes: list[str]) -> str:
    study, finding, row = case.study, case.finding, case.row
    sample = study.sample
    saw = finding.stride_note if strides else row.reason if real else ""
    if not real and row.refuted_by:
        saw = f'the trial "{row.refuted_by}" refutes the rule'
    fails = strides or row.verdict in ("incorrect", "invalid")
    called = ", ".join(filter(None, (sample.shapes, sample.args)))
    lines = [
        f"{case.rule} is {row.verdict} for {sample.name}({called})" + (f": {saw}." if saw else "."),
        f"This runs {'real DTensor' if real else 'the op on plain pieces'}; the check "
        + ("fails." if fails else "passes."),
        *notes,
    ]
    if custom := custom_names(sample.program):
        lines.append(f"Run the definition of {', '.join(custom)} first.")
    if real and study.own_rule:
        lines.append("Register the sharding rule that was in use first, too.")
    if form == "torchrun":
        lines.append(
            f"Run with: torchrun --standalone --nproc-per-node {math.prod(study.mesh)} repro.py"
        )
    elif real and "send" in finding.collectives:
        lines.append('Threads cannot send and receive as this op does: prefer repro("torchrun").')
    # Python reads "coding:" in the first two lines as a declaration, so those hold no names.
    first = comment(f"Seen with torch {study.torch_version} on a mesh of shape {study.mesh}.")
    return "\n".join([first, "#", *map(comment, lines)])


def _assert_same(witness: Witness, eps: float, slack: float) -> str:
    own = [torch.finfo(t.dtype).eps for t in witness.tensors if is_inexact(t.dtype)]
    return distributed.ASSERT_SAME.format(relative=slack * tolerance(max(eps, *own, 1e-16)))


def _check_calls_suffice(evidence: Evidence) -> None:
    """A repro holds the function's torch calls, and a fault may lie in what those leave out."""
    sample = evidence.sample
    differentiates = evidence.finding.gradients or sample.autograd
    if not (differentiates and evidence.run_at_fault and sample.function):
        return
    written = dataclasses.replace(
        sample, function=None, program=sample.program_for(evidence.draw.tensors)
    )
    bare = Evidence(
        dataclasses.replace(evidence.study, sample=written), evidence.finding, evidence.row
    )
    if bare.outcome(bare.draw).dispatch == "ok" != evidence.outcome(evidence.draw).dispatch:
        raise ExploreError(
            "The function's torch calls alone do not go wrong, so the fault lies in a custom "
            "backward or a hook, which cannot be written out. Explore that code as a function of "
            "its own; case.steps() shows where it goes wrong."
        )


def _real_check(evidence: Evidence, strides: bool, shrunk: bool, notes: list[str]) -> list[str]:
    sample, finding, witness, eps = evidence.sample, evidence.finding, evidence.witness, 0.0
    if not strides:
        _check_calls_suffice(evidence)
        try:
            small, draw = shrink(evidence, notes) if shrunk else (evidence, evidence.draw)
            sample, witness = small.sample, draw.witness(evidence.source)
            eps = sample.traits.eps
            notes += [_SHRUNK] * (draw is not evidence.draw)
        except ExploreError as error:  # a loaded row whose op this process lacks
            notes.append(f"The data are not shrunk: {error}")
    count = len(sample.tensors)
    body = distributed.check_body(sample, finding, witness, strides)
    # Replicas that differ by the tolerance may each be half of it from the right value.
    slack = 16 if not evidence.run_at_fault else 0.5 if finding.fault.endswith("replicas") else 1
    helpers = {
        "earlier_call": finding.earlier and function_source(finding.earlier, count, "earlier_call"),
        "gradients": distributed.GRADIENTS,
        "KeepResults": distributed.KEEP_STEPS,
        "assert_strides": distributed.ASSERT_STRIDES,
        "assert_same": _assert_same(witness, eps, slack),
    }
    used = [source for name, source in helpers.items() if source and f"{name}(" in "".join(body)]
    op = function_source(sample.program_for(witness.tensors), count, "op", checked=True)
    return [op, *used, _block("def check(mesh):", body)]


def _check_still_shows(evidence: Evidence, draw: Draw) -> None:
    """A repro must never assert the opposite of its row."""
    row = evidence.row
    if (evidence.refutation(draw) is None) != row.valid:
        raise ExploreError(
            f"The call no longer shows that this rule is {str(row.valid).lower()}. A saved table "
            "holds a function's calls with the sizes that it read from the whole tensors, which "
            "may not suit the pieces. Explore the function again."
        )


def repro(case: Case, form: str, shrunk: bool = True) -> Code:
    if form not in FORMS:
        raise ExploreError(f"A repro's form is one of {', '.join(FORMS)}, not {form!r}.")
    finding, row, mesh = case.finding, case.row, case.study.mesh
    if row.verdict == "untested":
        raise ExploreError(f"This row is untested, so there is nothing to reproduce: {row.reason}.")
    device = case.study.sample.tensors[0].device.type
    notes: list[str] = []
    with case.evidence() as evidence:
        picked = row.output == finding.result
        strides = (
            picked and finding.strides == "mismatch" and row.verdict not in ("incorrect", "invalid")
        )
        real = (
            strides
            or evidence.run_at_fault
            or (picked and row.verdict == "correct" and not row.valid)
        )
        if case.study.overrides and row.claimed and not row.valid and finding.earlier is None:
            real = evidence.run_at_fault = False  # the rule on trial is gone in a fresh process
        if real:
            blocks = _real_check(evidence, strides, shrunk, notes)
            ending = ["errors = run_ranks(check)", "assert not errors, errors[0]"]
            if form != "torchrun":
                blocks.append(distributed.threads_launcher(mesh, device, finding))
        else:
            small, draw = shrink(evidence, notes) if shrunk else (evidence, evidence.draw)
            _check_still_shows(small, draw)
            notes += [_SHRUNK] * (draw is not evidence.draw)
            blocks, calls = plain.definitions(small, draw)
            ending = plain.in_one_process(small, draw, calls)
            if form == "torchrun":
                slack = 16 if row.valid else 1
                blocks.append(
                    _assert_same(draw.witness(small.source), small.sample.traits.eps, slack)
                )
                blocks.append(_block("def check(mesh):", plain.on_each_rank(small, draw, calls)))
    if form == "torchrun":
        blocks.append(distributed.torchrun_launcher(mesh, device))
    elif form == "pytest":
        words = re.findall(
            "[a-z0-9]+", f"{case.study.sample.name} {case.rule}".replace("->", "to").lower()
        )
        blocks.append(_block(f"def test_{'_'.join(words)}():", ending))
    else:
        blocks.append("\n".join(ending) + "\n")
    code = "\n\n".join(blocks)
    words = re.findall(r"\w+", code)
    imports = [
        "\n".join(line for word, line in group.items() if word in words) for group in _IMPORTS
    ]
    header = _header(case, form, real, strides, notes)
    return Code(header + "\n" + "\n\n".join(filter(None, imports)) + "\n\n\n" + code)
