"""`case.repro()`: code that checks one row with torch alone."""

import functools
import math
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..calls.call import Call, Program, Transcript, comment, literal
from ..calls.guards import Guarded, UnsafeCall
from ..calls.sample import Sample
from ..calls.stand_ins import STAND_IN
from ..compare.arrays import bulk_magnitude, tolerances_literal
from ..engine.case_replay import CaseReplay, replay_of
from ..engine.records import CaseData
from ..engine.reproduction import (
    Aim,
    RunData,
    aim_for_row,
    aim_for_test,
    can_register_rule,
    data_for_pieces,
    data_for_run,
)
from ..errors import ExploreError, Refused, attempt, describe
from ..placements.notation import Layout, Mesh, Placement
from ..placements.pieces import local_shapes, replica_pairs, shard_indices, to_array
from ..text import Code, shorten
from ..torchapi.imports import with_what_it_needs
from ..truth.trial_data import TrialData
from . import distributed
from .distributed import CheckLines
from .source import custom_names, function_source, placements_literal, tensor_literal, user_code

_OPERATORS = {"sum": "+", "avg": "+", "product": "*", "band": "&", "bor": "|", "bxor": "^"}


def inputs_literal(tensors: Sequence[torch.Tensor], autograd: Sequence[str]) -> list[str]:
    suffix = {"leaf": ".requires_grad_()", "inner": ".requires_grad_().clone()"}
    kinds = autograd or [""] * len(tensors)
    return [
        tensor_literal(t) + suffix.get(kind, "") for t, kind in zip(tensors, kinds, strict=True)
    ]


def _local_source(replay: CaseReplay, pieces: Sequence[torch.Tensor], rank: int, name: str) -> str:
    """What this rank calls, found by watching it: sizes and masks differ from rank to rank."""
    sample, function = replay.sample, replay.local_function(rank)
    if function is sample.program and not sample.traits.guarded:
        return function_source(sample.program, len(pieces), name)
    inputs = sample.prepare([piece.detach() for piece in pieces])
    transcript, note, unsafe = Transcript(inputs), "", False
    try:
        with Guarded():
            result = sample.call(inputs, functools.partial(transcript.watch, function))
        outputs = sample.outputs_of(result, inputs)
    except Exception as error:
        outputs, note = [], f"raise RuntimeError({describe(error)!r})"
        unsafe = isinstance(error, UnsafeCall)
    program = transcript.writer.finish(outputs)
    if program.is_opaque:
        program = Program((), ()) if note else sample.with_tensors(pieces).program
    source = function_source(program, len(pieces), name)
    if unsafe:  # do not hand the user a crash
        source = source.partition("\n")[0] + "\n    return []\n"
    return source.removesuffix("return []\n") + f"{note}\n" if note else source


def definitions(replay: CaseReplay, trial_data: TrialData) -> tuple[list[str], list[str]]:
    """The functions that the check needs, and the call that each rank makes."""
    sample = replay.sample
    whole = function_source(sample.program_for(trial_data.tensors), len(sample.tensors), "op")
    names, calls = {whole: "op"}, []
    failure = replay.refutation(trial_data)
    raises = failure is not None and failure.kind == "raises"
    for rank, pieces in enumerate(trial_data.by_rank(replay.source)):
        name = names.setdefault(_local_source(replay, pieces, rank, "op"), f"op_on_rank_{rank}")
        arguments = ", ".join(inputs_literal(pieces, sample.autograd))
        calls.append(f"run_local({name}, {arguments})" if raises else f"{name}({arguments})")
    sources = [source.replace("def op(", f"def {name}(", 1) for source, name in names.items()]
    return sources, calls


def _joined(parts: list[str], placement: Placement, sizes: list[int]) -> str:
    listed = f"[{', '.join(parts)}]"
    if placement.kind == "R":
        return parts[0]
    if placement.is_shard:
        joined = f"torch.cat({listed}, {placement.dim})"
        if placement.kind == "S":
            return joined
        order = np.argsort(np.concatenate(shard_indices(sum(sizes), placement, len(parts))))
        return f"{joined}[{':, ' * placement.dim}{order.tolist()}]"
    if placement.kind == "_NormP":
        return (
            f"(torch.stack({listed}) ** {placement.factor:g}).sum(0) ** (1 / {placement.factor:g})"
        )
    if placement.op in ("min", "max"):
        return f"torch.stack({listed}).a{placement.op}(0)"
    total = f"({f' {_OPERATORS[placement.op]} '.join(parts)})"
    return f"({total} / {len(parts)})" if placement.op == "avg" else total


def _assembled(k: int, shape: tuple[int, ...], layout: Layout, mesh: Mesh) -> str:
    parts = [f"local[{rank}][{k}]" for rank in range(int(np.prod(mesh)))]
    for level in reversed(range(len(mesh))):
        placement, count = layout[level], mesh[level]
        held = local_shapes(shape, layout[: level + 1], mesh[: level + 1]) or ()
        sizes = [s[placement.dim] if placement.is_shard else 0 for s in held]
        parts = [
            _joined(parts[i : i + count], placement, sizes[i : i + count])
            for i in range(0, len(parts), count)
        ]
    return parts[0]


def _opening(replay: CaseReplay, trial_data: TrialData) -> list[str]:
    arguments = ", ".join(inputs_literal(trial_data.tensors, replay.sample.autograd))
    return [f"expected = op({arguments})"]


def _closeness(replay: CaseReplay, trial_data: TrialData, k: int) -> str:
    want, eps = trial_data.expected[k].array, replay.sample.traits.eps
    if trial_data.trial.in_float32:
        eps = torch.finfo(torch.float32).eps
    if want.dtype.kind not in "fc":
        return "rtol=0, atol=0"
    if replay.row.valid:  # the result may be what is left when larger values cancel
        met = [to_array(piece) for pieces in trial_data.by_rank(replay.source) for piece in pieces]
        return tolerances_literal(eps, max(bulk_magnitude([want]), bulk_magnitude(met) / 16), None)
    return tolerances_literal(eps, bulk_magnitude([want]), replay.refutation(trial_data))


def in_one_process(replay: CaseReplay, trial_data: TrialData, calls: list[str]) -> list[str]:
    mesh, output = replay.mesh, replay.row.output
    lines = [*_opening(replay, trial_data), "local = ["]
    lines += [textwrap.indent(f"{call},  # rank {rank}", "    ") for rank, call in enumerate(calls)]
    lines += [
        "]",
        f"assert all(len(outputs) == len(expected) == {len(output)} for outputs in local)",
    ]
    for k, (layout, expected) in enumerate(zip(output, trial_data.expected, strict=False)):
        shape, close = expected.array.shape, f"{_closeness(replay, trial_data, k)}, equal_nan=True"
        wanted = local_shapes(shape, layout, mesh)
        lines.append(f"shapes = [tuple(outputs[{k}].shape) for outputs in local]")
        lines.append(
            f'assert shapes == {wanted and list(wanted)}, f"the ranks hold shapes {{shapes}}"'
        )
        if wanted is None:
            break
        for a, b in replica_pairs(layout, mesh):
            lines.append(f"torch.testing.assert_close(local[{b}][{k}], local[{a}][{k}], {close})")
        lines.append(f"combined = {_assembled(k, shape, layout, mesh)}")
        lines.append(f"torch.testing.assert_close(combined, expected[{k}], {close})")
    return lines


FORMS = ("cell", "torchrun", "pytest", "upstream")
_LONGEST_REASON = 150


class Written(NamedTuple):
    """Top-level blocks of code, and what the header should say of their data."""

    blocks: list[str]
    note: str
    reason: str = ""  # in place of the row's
    has_the_rule: bool = False  # whether it registers the rule that was on trial


def repro(case: CaseData, form: str, shrunk: bool = True) -> Code:
    if form not in FORMS:
        raise ExploreError(f"A repro's form is one of {', '.join(FORMS)}, not {form!r}.")
    if case.row.verdict == "untested":
        reason = case.row.reason
        raise ExploreError(f"This row is untested, so there is nothing to reproduce: {reason}.")
    aim = aim_for_test(case) if form == "upstream" else aim_for_row(case)
    with replay_of(case):
        replay = CaseReplay(case, aim.fault)
        if form == "upstream":
            written = _upstream_test(case, replay, aim, shrunk)
        elif aim.real:
            written = _on_dtensor(case, replay, aim, form, shrunk)
        else:
            written = _on_plain_pieces(case, replay, form, shrunk)
    code = re.sub(r"\n{3,}", "\n\n", with_what_it_needs(written.blocks))
    return Code(f"{_header(case, form, aim, written)}\n{code}")


def block(heading: str, lines: Sequence[str]) -> str:
    return heading + "\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def _on_plain_pieces(case: CaseData, replay: CaseReplay, form: str, shrunk: bool) -> Written:
    """It needs no ranks, so under torchrun each process makes the whole check."""
    small, trial_data, note = data_for_pieces(replay, shrunk)
    blocks, calls = definitions(small, trial_data)
    return Written(
        [*blocks, _last_block(case, form, in_one_process(small, trial_data, calls))], note
    )


def _on_dtensor(case: CaseData, replay: CaseReplay, aim: Aim, form: str, shrunk: bool) -> Written:
    data = data_for_run(replay, aim, shrunk)
    lines = CheckLines(case, data, of_strides=aim.strides is not None)
    body = lines.strides(aim.strides) if aim.strides else lines.compared()
    if can_register_rule(case):
        rule: list[str] | Refused = distributed.rule_on_trial(case)
    else:
        rule = attempt(distributed.whole_rules_on_trial, case)
    note = f"{data.note} {rule.why}".strip() if isinstance(rule, Refused) else data.note
    body = (rule or []) + body
    blocks = [*_definitions(case, data, lines.is_inline), block("def check(mesh):", body)]
    topology, device = case.sample_info.options.topology, data.sample.tensors[0].device.type
    if form == "torchrun":
        blocks.append(distributed.under_torchrun(topology, device))
        return Written(blocks, note, data.reason, bool(rule))
    may_hang = case.source_result.dispatch in ("diverges", "raises")
    main, start = distributed.forked_ranks(topology, device, may_hang)
    return Written([*blocks, main, _last_block(case, form, start)], note, data.reason, bool(rule))


def _upstream_test(case: CaseData, replay: CaseReplay, aim: Aim, shrunk: bool) -> Written:
    """It fails for an incorrect or a missing rule, and passes once that is mended or added."""
    missing = case.row.verdict == "missing" and not aim.fault
    is_another_rows_fault = aim.fails and case.row.verdict not in ("incorrect", "missing")
    data = data_for_run(replay, aim, shrunk and not is_another_rows_fault)
    mesh = distributed.mesh_literal(case.sample_info.options.topology, "self.device_type")
    check = CheckLines(case, data)
    lines = [f"mesh = {mesh}", *_definitions(case, data, check.is_inline)]
    lines += check.compared("CommDebugMode() as collectives" if missing else "")
    if missing:
        wanted = ", ".join(map(placements_literal, case.row.output))
        results = "[got]" if check.is_inline else "got"
        lines.append("self.assertEqual(collectives.get_total_counts(), 0)")
        lines.append(f"self.assertEqual([list(each.placements) for each in {results}], [{wanted}])")
    members = [
        block("@property\ndef world_size(self):", [f"return {math.prod(case.sample_info.mesh)}"]),
        block(f"@with_comms\ndef {_test_name(case)}(self):", lines),
    ]
    blocks = [
        block("class DTensorReproTest(DTensorTestBase):", members).rstrip() + "\n",
        block(
            'if __name__ == "__main__" and "__file__" in globals():  # not in a cell',
            ["run_tests()"],
        ),
    ]
    if is_another_rows_fault:
        return Written(blocks, f"On this source: {case.source_result.reason}. {data.note}".strip())
    return Written(blocks, data.note, data.reason)


def _test_name(case: CaseData) -> str:
    text = f"{case.sample_info.sample.name} {case.rule}".replace("->", "to").lower()
    return "_".join(["test", *re.findall("[a-z0-9]+", text)])


def _last_block(case: CaseData, form: str, lines: Sequence[str]) -> str:
    """What starts the check. `lines` do so in one process."""
    if form == "pytest":
        return block(f"def {_test_name(case)}():", lines)
    return "\n".join(lines) + "\n"


def _definitions(case: CaseData, data: RunData, is_inline: bool) -> list[str]:
    """The functions that a check on DTensor calls."""
    count, earlier = len(data.sample.tensors), case.source_result.run.earlier
    if data.program is None:
        blocks = _users_functions(data.sample)
    else:
        blocks = [] if is_inline else [function_source(data.program, count, "op", checked=True)]
    if earlier:
        blocks.append(function_source(earlier, count, "earlier_call"))
    return blocks


def _users_functions(sample: Sample) -> list[str]:
    """`op`, and `parallel_op` beside a reference, as calls of the user's own source."""
    wanted = {"op": sample.function}
    if sample.has_reference:
        wanted["parallel_op"] = sample.parallel
    calls = {name: call for name, call in wanted.items() if isinstance(call, Call)}
    if len(calls) < len(wanted):
        raise ExploreError(
            "This repro needs the function's source, which a table does not keep. Explore it again."
        )
    functions = [call.callee for call in calls.values()]
    if sample.has_reference:  # which we have wrapped
        functions[0] = getattr(functions[0], "__wrapped__", functions[0])
    count, blocks = len(sample.tensors), [user_code(functions)]
    parameters = ", ".join(f"x{i}" for i in range(count))
    written = f" or [{', '.join(f'x{i}' for i in sample.mutated)}]" if sample.mutated else ""
    for n, (name, call) in enumerate(calls.items()):
        given = [literal(arg, count) for arg in call.args]
        if call.kwargs:
            given.append(f"**{literal(call.kwargs, count)}")
        result = f"return tensors_of(user_code()[{n}]({', '.join(given)})){written}"
        blocks.append(block(f"def {name}({parameters}):", [result]))
    return blocks


def _what_was_seen(case: CaseData, aim: Aim) -> str:
    if aim.strides:
        return aim.strides.text
    if aim.real:
        return case.row.reason
    return f'the trial "{case.row.refuted_by}" refutes the rule' if case.row.refuted_by else ""


def _prerequisites(case: CaseData, aim: Aim, written: Written) -> list[str]:
    """What the reader must do or know before the code will show it."""
    sample_info, lines = case.sample_info, []
    custom = custom_names(sample_info.sample.program)
    if custom:
        lines.append(f"Run the definition of {', '.join(custom)} first.")
    if aim.real and sample_info.own_rule and not written.has_the_rule:
        lines.append("Register the sharding rule that was in use first, too.")
    if aim.real and sample_info.options.devices_per_host:
        devices = sample_info.options.devices_per_host
        lines.append(f"DTensor picked its rule for hosts of {devices} devices.")
    if sample_info.made_by == STAND_IN:
        lines.append(
            "The op has no CPU kernel, and was seen through a stand-in: run this on a GPU."
        )
    return lines


def _header(case: CaseData, form: str, aim: Aim, written: Written) -> str:
    sample_info, sample, seen = case.sample_info, case.sample_info.sample, _what_was_seen(case, aim)
    how_to_run = {
        "upstream": ["Save this as test_repro.py, and run it with: python test_repro.py"],
        "torchrun": [
            "Save this as repro.py, and run it with: "
            f"torchrun --standalone --nproc-per-node {math.prod(sample_info.mesh)} repro.py"
        ],
    }
    runs = "real DTensor" if aim.real else "the op on plain pieces"
    claim = f"{case.rule} is {case.row.verdict} for {sample.name}"
    seen, note = (written.reason or seen).removeprefix("in the real run, "), written.note
    seen = shorten(seen.rstrip("."), _LONGEST_REASON * (3 if case.source_result.run.earlier else 1))
    lines = [
        *how_to_run.get(form, []),
        f"Seen with torch {sample_info.torch_version}. This runs {runs}; the check "
        f"{'fails' if aim.fails else 'passes'}.",
        f"{claim}: {seen}. {note}".replace("….", "…") if seen else f"{claim}. {note}",
        *_prerequisites(case, aim, written),
    ]
    # Python reads "coding:" in the first two lines as a declaration.
    return re.sub(r"coding([:=])", r"coding \1", "\n".join(map(comment, lines)))
