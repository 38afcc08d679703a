"""`case.repro()`: code that checks one row with torch alone, on plain pieces or on gloo ranks."""

import ast
import functools
import json
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..calls.call import Call, Program, Transcript, as_comment, dotted_name, literal
from ..calls.facts import is_inexact
from ..calls.kernels import STAND_IN, CheckedKernels, UnsafeCall
from ..calls.sample import Sample
from ..compare.arrays import bulk_magnitude, tolerances_literal
from ..engine.case_replay import CaseReplay, replay_of
from ..engine.real_run import cotangent
from ..engine.records import GATHERED, OUTPUT, SAME_DRAWS, WRITTEN, CaseData, StrideMismatch
from ..engine.reproduction import (
    ReproGoal,
    RunData,
    can_register_rule,
    data_for_pieces,
    data_for_run,
    goal_for_row,
    goal_for_test,
)
from ..errors import ExploreError, Refused, attempt, describe
from ..placements.notation import Layout, Layouts, Mesh, Placement, R, Topology
from ..placements.pieces import local_shapes, replica_pairs, shard_indices, to_array
from ..text import Code, shorten
from ..torchapi.imports import with_what_it_needs
from ..truth.trial_data import SplitInputs, TrialData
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
    if function is sample.program and not sample.traits.has_unsafe_kernel:
        return function_source(sample.program, len(pieces), name)
    inputs = sample.prepare([piece.detach() for piece in pieces])
    transcript = Transcript(inputs)
    note = ""
    unsafe = False
    try:
        with CheckedKernels():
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


def _functions_for_plain_pieces(
    replay: CaseReplay, trial_data: TrialData
) -> tuple[list[str], list[str]]:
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


def _joining_expression(parts: list[str], placement: Placement, sizes: list[int]) -> str:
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


def _assembling_lines(k: int, shape: tuple[int, ...], layout: Layout, mesh: Mesh) -> str:
    parts = [f"local[{rank}][{k}]" for rank in range(int(np.prod(mesh)))]
    for level in reversed(range(len(mesh))):
        placement, count = layout[level], mesh[level]
        held = local_shapes(shape, layout[: level + 1], mesh[: level + 1]) or ()
        sizes = [s[placement.dim] if placement.is_shard else 0 for s in held]
        parts = [
            _joining_expression(parts[i : i + count], placement, sizes[i : i + count])
            for i in range(0, len(parts), count)
        ]
    return parts[0]


def _opening_lines(replay: CaseReplay, trial_data: TrialData) -> list[str]:
    arguments = ", ".join(inputs_literal(trial_data.tensors, replay.sample.autograd))
    return [f"expected = op({arguments})"]


def _tolerances_for_output(replay: CaseReplay, trial_data: TrialData, k: int) -> str:
    want, eps = trial_data.expected[k].array, replay.sample.traits.eps
    if trial_data.trial.in_float32:
        eps = torch.finfo(torch.float32).eps
    if want.dtype.kind not in "fc":
        return "rtol=0, atol=0"
    if replay.row.valid:
        # The result may be what is left when larger values cancel, so their size counts too. It
        # is divided by 16, the factor by which `tolerances_literal` widens a true rule's tolerance.
        input_pieces = [
            to_array(piece) for pieces in trial_data.by_rank(replay.source) for piece in pieces
        ]
        return tolerances_literal(
            eps, max(bulk_magnitude([want]), bulk_magnitude(input_pieces) / 16), None
        )
    return tolerances_literal(eps, bulk_magnitude([want]), replay.refutation(trial_data))


def in_one_process(replay: CaseReplay, trial_data: TrialData, calls: list[str]) -> list[str]:
    mesh, output = replay.mesh, replay.row.output
    lines = [*_opening_lines(replay, trial_data), "local = ["]
    lines += [textwrap.indent(f"{call},  # rank {rank}", "    ") for rank, call in enumerate(calls)]
    lines += [
        "]",
        f"assert all(len(outputs) == len(expected) == {len(output)} for outputs in local)",
    ]
    for k, (layout, expected) in enumerate(zip(output, trial_data.expected, strict=False)):
        shape, close = (
            expected.array.shape,
            f"{_tolerances_for_output(replay, trial_data, k)}, equal_nan=True",
        )
        wanted = local_shapes(shape, layout, mesh)
        lines.append(f"shapes = [tuple(outputs[{k}].shape) for outputs in local]")
        lines.append(
            f'assert shapes == {wanted and list(wanted)}, f"the ranks hold shapes {{shapes}}"'
        )
        if wanted is None:
            break
        for a, b in replica_pairs(layout, mesh):
            lines.append(f"torch.testing.assert_close(local[{b}][{k}], local[{a}][{k}], {close})")
        lines.append(f"combined = {_assembling_lines(k, shape, layout, mesh)}")
        lines.append(f"torch.testing.assert_close(combined, expected[{k}], {close})")
    return lines


FORMS = ("cell", "torchrun", "pytest", "upstream")
_LONGEST_REASON = 150


class ReproBlocks(NamedTuple):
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
    goal = goal_for_test(case) if form == "upstream" else goal_for_row(case)
    with replay_of(case):
        replay = CaseReplay(case, goal.fault)
        if form == "upstream":
            written = _upstream_test(case, replay, goal, shrunk)
        elif goal.runs_dtensor:
            written = _on_dtensor(case, replay, goal, form, shrunk)
        else:
            written = _on_plain_pieces(case, replay, form, shrunk)
    code = re.sub(r"\n{3,}", "\n\n", with_what_it_needs(written.blocks))
    return Code(f"{_header(case, form, goal, written)}\n{code}")


def block_text(heading: str, lines: Sequence[str]) -> str:
    return heading + "\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def _on_plain_pieces(case: CaseData, replay: CaseReplay, form: str, shrunk: bool) -> ReproBlocks:
    """It needs no ranks, so under torchrun each process makes the whole check."""
    small, trial_data, note = data_for_pieces(replay, shrunk)
    blocks, calls = _functions_for_plain_pieces(small, trial_data)
    return ReproBlocks(
        [*blocks, _last_block(case, form, in_one_process(small, trial_data, calls))], note
    )


def _on_dtensor(
    case: CaseData, replay: CaseReplay, goal: ReproGoal, form: str, shrunk: bool
) -> ReproBlocks:
    data = data_for_run(replay, goal, shrunk)
    lines = CheckLines(case, data, of_strides=goal.strides is not None)
    body = lines.strides(goal.strides) if goal.strides else lines.compared()
    if can_register_rule(case):
        rule: list[str] | Refused = lines_registering_row_rule(case)
    else:
        rule = attempt(lines_registering_users_rules, case)
    note = f"{data.note} {rule.why}".strip() if isinstance(rule, Refused) else data.note
    body = (rule or []) + body
    blocks = [
        *_functions_for_dtensor(case, data, lines.is_inline),
        block_text("def check(mesh):", body),
    ]
    topology, device = case.sample_info.options.topology, data.sample.tensors[0].device.type
    if form == "torchrun":
        blocks.append(under_torchrun(topology, device))
        return ReproBlocks(blocks, note, data.reason, bool(rule))
    may_hang = case.source_result.dispatch in ("diverges", "raises")
    main, start = forked_ranks(topology, device, may_hang)
    return ReproBlocks(
        [*blocks, main, _last_block(case, form, start)], note, data.reason, bool(rule)
    )


def _upstream_test(
    case: CaseData, replay: CaseReplay, goal: ReproGoal, shrunk: bool
) -> ReproBlocks:
    """It fails for an incorrect or a missing rule, and passes once that is mended or added."""
    missing = case.row.verdict == "missing" and not goal.fault
    is_another_rows_fault = goal.fails and case.row.verdict not in ("incorrect", "missing")
    data = data_for_run(replay, goal, shrunk and not is_another_rows_fault)
    mesh = mesh_literal(case.sample_info.options.topology, "self.device_type")
    check = CheckLines(case, data)
    lines = [f"mesh = {mesh}", *_functions_for_dtensor(case, data, check.is_inline)]
    lines += check.compared("CommDebugMode() as collectives" if missing else "")
    if missing:
        wanted = ", ".join(map(placements_literal, case.row.output))
        results = "[got]" if check.is_inline else "got"
        lines.append("self.assertEqual(collectives.get_total_counts(), 0)")
        lines.append(f"self.assertEqual([list(each.placements) for each in {results}], [{wanted}])")
    members = [
        block_text(
            "@property\ndef world_size(self):", [f"return {math.prod(case.sample_info.mesh)}"]
        ),
        block_text(f"@with_comms\ndef {_test_name(case)}(self):", lines),
    ]
    blocks = [
        block_text("class DTensorReproTest(DTensorTestBase):", members).rstrip() + "\n",
        block_text(
            'if __name__ == "__main__" and "__file__" in globals():  # not in a cell',
            ["run_tests()"],
        ),
    ]
    if is_another_rows_fault:
        return ReproBlocks(
            blocks, f"On this source: {case.source_result.reason}. {data.note}".strip()
        )
    return ReproBlocks(blocks, data.note, data.reason)


def _test_name(case: CaseData) -> str:
    text = f"{case.sample_info.sample.name} {case.rule}".replace("->", "to").lower()
    return "_".join(["test", *re.findall("[a-z0-9]+", text)])


def _last_block(case: CaseData, form: str, lines: Sequence[str]) -> str:
    """What starts the check. `lines` do so in one process."""
    if form == "pytest":
        return block_text(f"def {_test_name(case)}():", lines)
    return "\n".join(lines) + "\n"


def _functions_for_dtensor(case: CaseData, data: RunData, is_inline: bool) -> list[str]:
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
    count = len(sample.tensors)
    blocks = [user_code(functions)]
    parameters = ", ".join(f"x{i}" for i in range(count))
    written = f" or [{', '.join(f'x{i}' for i in sample.mutated)}]" if sample.mutated else ""
    for n, (name, call) in enumerate(calls.items()):
        given = [literal(arg, count) for arg in call.args]
        if call.kwargs:
            given.append(f"**{literal(call.kwargs, count)}")
        result = f"return tensors_of(user_code()[{n}]({', '.join(given)})){written}"
        blocks.append(block_text(f"def {name}({parameters}):", [result]))
    return blocks


def _what_was_seen(case: CaseData, goal: ReproGoal) -> str:
    if goal.strides:
        return goal.strides.text
    if goal.runs_dtensor:
        return case.row.reason
    return f'the trial "{case.row.refuted_by}" refutes the rule' if case.row.refuted_by else ""


def _prerequisites(case: CaseData, goal: ReproGoal, written: ReproBlocks) -> list[str]:
    """What the reader must do or know before the code will show it."""
    sample_info, lines = case.sample_info, []
    custom = custom_names(sample_info.sample.program)
    if custom:
        lines.append(f"Run the definition of {', '.join(custom)} first.")
    if goal.runs_dtensor and sample_info.own_rule and not written.has_the_rule:
        lines.append("Register the sharding rule that was in use first, too.")
    if goal.runs_dtensor and sample_info.options.devices_per_host:
        devices = sample_info.options.devices_per_host
        lines.append(f"DTensor picked its rule for hosts of {devices} devices.")
    if sample_info.made_by == STAND_IN:
        lines.append(
            "The op has no CPU kernel, and was seen through a stand-in: run this on a GPU."
        )
    return lines


def _header(case: CaseData, form: str, goal: ReproGoal, written: ReproBlocks) -> str:
    sample_info = case.sample_info
    sample = case.sample_info.sample
    seen = _what_was_seen(case, goal)
    how_to_run = {
        "upstream": ["Save this as test_repro.py, and run it with: python test_repro.py"],
        "torchrun": [
            "Save this as repro.py, and run it with: "
            f"torchrun --standalone --nproc-per-node {math.prod(sample_info.mesh)} repro.py"
        ],
    }
    runs = "real DTensor" if goal.runs_dtensor else "the op on plain pieces"
    claim = f"{case.rule} is {case.row.verdict} for {sample.name}"
    seen, note = (written.reason or seen).removeprefix("in the real run, "), written.note
    seen = shorten(seen.rstrip("."), _LONGEST_REASON * (3 if case.source_result.run.earlier else 1))
    lines = [
        *how_to_run.get(form, []),
        f"Seen with torch {sample_info.torch_version}. This runs {runs}; the check "
        f"{'fails' if goal.fails else 'passes'}.",
        f"{claim}: {seen}. {note}".replace("….", "…") if seen else f"{claim}. {note}",
        *_prerequisites(case, goal, written),
    ]
    # Python reads "coding:" in the first two lines as a declaration.
    return re.sub(r"coding([:=])", r"coding \1", "\n".join(map(as_comment, lines)))


_PROPAGATOR = "DTensor._op_dispatcher.sharding_propagator"
_TIMEOUT = "timeout=timedelta(seconds=60)"


def mesh_literal(topology: Topology, device: str) -> str:
    """`device` is source code."""
    names = f", mesh_dim_names={topology.names}" if topology.names else ""
    return f"init_device_mesh({device}, {topology.mesh}{names})"


def _on_gloo(topology: Topology, device: str, arguments: Sequence[str]) -> list[str]:
    """What each rank's process does."""
    given = ", ".join(['"gloo"', *arguments])
    return [
        f"torch.distributed.init_process_group({given})",
        f"check({mesh_literal(topology, json.dumps(device))})",
        "torch.distributed.barrier()",
    ]


def forked_ranks(topology: Topology, device: str, may_hang: bool) -> tuple[str, list[str]]:
    """The function that each rank runs, and the lines that start them. Forks work in a cell."""
    count = math.prod(topology.mesh)
    arguments = ['f"file://{folder}/store"', "rank=rank", f"world_size={count}"]
    each = _on_gloo(topology, device, arguments + [_TIMEOUT] * may_hang)
    main = block_lines("def main(rank, folder)", ["torch.set_num_threads(1)", *each])
    start = f'torch.multiprocessing.start_processes(main, (folder,), {count}, start_method="fork")'
    lines = block_lines("try", [start])
    lines += block_lines(
        "except torch.multiprocessing.ProcessRaisedException as error",
        ["raise AssertionError(error) from None"],
    )
    return "\n".join(main) + "\n", block_lines(
        "with tempfile.TemporaryDirectory() as folder", lines
    )


def under_torchrun(topology: Topology, device: str) -> str:
    lines = [*_on_gloo(topology, device, [_TIMEOUT]), "torch.distributed.destroy_process_group()"]
    return "\n".join(block_lines('if __name__ == "__main__"', lines)) + "\n"


def block_lines(heading: str, lines: Sequence[str]) -> list[str]:
    return [f"{heading}:", *(textwrap.indent(line, "    ") for line in lines)]


def lines_registering_row_rule(case: CaseData) -> list[str]:
    """Lines that register just the rule that the row is about, for the one op of its call."""
    sample, source = case.sample_info.sample, case.rule_inputs
    inputs = [source[slot] for slot in sample.slots]
    op = dotted_name(f"torch.ops.{sample.op}")
    rules = dict.fromkeys(
        f"({placements_literal(outs)}, {placements_literal(ins)})"
        for outs, ins in zip(
            zip(*case.row.output, strict=True), zip(*inputs, strict=True), strict=True
        )
    )
    lines = [f"register_sharding({op})(lambda *args, **kwargs: [{', '.join(rules)}])"]
    if any(override.displaces == "single_dim" for override in case.sample_info.overrides):
        lines.append(_without_single_dim_rule(op))
    return lines


def _without_single_dim_rule(op: str) -> str:
    return f"{_PROPAGATOR}.op_single_dim_strategy_funcs.pop({op}, None)  # it takes precedence"


def lines_registering_users_rules(case: CaseData) -> list[str]:
    """Lines that register all that was on trial for the call's ops, as the user wrote it. It raises
    if that cannot be written down."""
    lines = []
    for override in case.sample_info.overrides:
        if override.op not in case.sample_info.sample.traits.ops:
            continue
        op = dotted_name(f"torch.ops.{override.op}")
        if callable(override.users_rule):
            lines.append(user_code([override.users_rule], "rule_on_trial"))
            rule = "rule_on_trial()[0]"
        else:
            listed = [(given.outputs, given.inputs) for given in override.users_rule]
            listed.insert(0, ([R] * len(listed[0][0]), [R] * len(listed[0][1])))
            pairs = [f"({placements_literal(a)}, {placements_literal(b)})" for a, b in listed]
            rule = f"lambda *args, **kwargs: [{', '.join(pairs)}]"
        if override.single_dim:
            lines.append(f"register_single_dim_strategy({op}, {override.schema_info})({rule})")
            continue
        lines.append(f"register_sharding({op})({rule})")
        if override.schema_info is not None:
            lines.append(f"{_PROPAGATOR}.op_to_schema_info[{op}] = {override.schema_info}")
        if override.displaces == "single_dim":
            lines.append(_without_single_dim_rule(op))
    return lines


def _distribute(name: str, i: int, layout: Layout, split_inputs: SplitInputs) -> list[str]:
    """The lines that make a DTensor of the whole tensor `x{i}`."""
    layout = tuple(R if p.kind == "MaskP" else p for p in layout)
    placements, whole = placements_literal(layout), split_inputs.tensors[i]
    if any(p.kind not in ("R", "S") for p in layout):
        own = split_inputs.pieces[i]
        is_plain = whole.is_contiguous() and all(piece.shape == whole.shape for piece in own)
        like = "" if is_plain else f", shape=x{i}.shape, stride=x{i}.stride()"
        pieces = ", ".join(tensor_literal(piece.contiguous()) for piece in own)
        return [
            f"pieces = [{pieces}]",
            f"{name} = DTensor.from_local(pieces[mesh.get_rank()], mesh, {placements}{like})",
        ]
    if whole.is_contiguous():
        return [f"{name} = distribute_tensor(x{i}.clone(), mesh, {placements}, src_data_rank=None)"]
    return [f"{name} = distribute_tensor(x{i}, mesh, {placements})"]


def _names(prefix: str, positions: Iterable[int]) -> str:
    return ", ".join(f"{prefix}{int(i)}" for i in positions)


class CheckLines:
    """The parts of a check. `x0`, `x1`, ... are the whole inputs, and `d0`, `d1`, ... DTensors."""

    def __init__(self, case: CaseData, data: RunData, of_strides: bool = False) -> None:
        self._case, self._data, self._sample = case, data, data.sample
        self._positions = range(len(data.split_inputs.tensors))
        in_backward = of_strides or (data.fault and data.fault.in_backward)
        self._differentiated = case.source_result.run.differentiated if in_backward else ()
        self._autograd = data.sample.autograd or ("",) * len(self._positions)
        self._where = data.fault.where if data.fault else OUTPUT
        kind = data.fault.kind if data.fault else ""
        program = self._sample.program
        has_one_result = (
            self._sample.is_one_aten_call
            and program.returns_last_result
            and not program.calls[0].returns_many
        )
        gradients_need_a_function = bool(self._differentiated) and bool(
            self._sample.mutated or kind in ("shape", "missing") or not data.outputs
        )
        # One aten call with one result reads best where it is used, and needs no function.
        self.is_inline = has_one_result and not (
            of_strides or self._where == WRITTEN or gradients_need_a_function
        )

    def inputs(self) -> list[str]:
        split_inputs = self._data.split_inputs
        lines = [f"x{i} = {tensor_literal(t)}" for i, t in enumerate(split_inputs.tensors)]
        for i, layout in enumerate(self._case.source_result.source):
            lines += _distribute(f"d{i}", i, layout, split_inputs)
        tracked = [i for i in self._positions if i in self._differentiated or self._autograd[i]]
        if tracked:
            lines.append(", ".join(f"{name}{i}.requires_grad_()" for i in tracked for name in "xd"))
        return lines

    def _call(self, function: str, prefix: str) -> str:
        if self.is_inline:
            source = function_source(self._sample.program, len(self._positions), "op")
            returned = next(n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.List))
            for node in ast.walk(returned):
                if isinstance(node, ast.Name) and node.id != "torch":
                    node.id = node.id.replace("x", prefix)
            return ast.unparse(returned.elts[0])
        names = []
        for i in self._positions:
            # An op may write to a copy of a leaf, but not to the leaf.
            is_leaf_here = i in self._differentiated or self._autograd[i] == "inner"
            copied = is_leaf_here and self._sample.mutated
            names.append(f"{prefix}{i}.clone()" if copied else f"{prefix}{i}")
        return f"{function}({', '.join(names)})"

    def _gradients(self, result: str, prefix: str) -> list[str]:
        if not self._differentiated:
            return []
        return [f"{result} += gradients({result}, [{_names(prefix, self._differentiated)}])"]

    def _earlier_call(self, source: Layouts) -> list[str]:
        given = []
        for i, (layout, now) in enumerate(
            zip(source, self._case.source_result.source, strict=True)
        ):
            # Not `clone`, which may change the placement and with it the cache key.
            same = f"copy.deepcopy(d{i})" if self._sample.mutated else f"d{i}"
            given.append(same if layout == now else f"distribute_tensor(x{i}, mesh)")
        return [f"earlier_call({', '.join(given)})  # it leaves its rule in DTensor's cache"]

    def _distributed_call(self, context: str = "") -> list[str]:
        sample, run = self._sample, self._case.source_result.run
        lines = [f"got = {self._call('parallel_op' if sample.has_reference else 'op', 'd')}"]
        if context:
            lines = block_lines(f"with {context}", lines)
        if run.earlier is not None:
            lines[:0] = self._earlier_call(run.earlier_source or self._case.source_result.source)
        lines += self._gradients("got", "d")
        if self._case.sample_info.loss_parallel:
            lines = block_lines("with loss_parallel()", lines)
        if sample.program.constants and not sample.has_reference:
            lines = block_lines("with implicit_replication()", lines)
        return lines

    def compared(self, context: str = "") -> list[str]:
        """The whole check of values. DTensor's call is made in `context`."""
        if self._sample.is_random:
            return self._draws_compared()
        if self.is_inline and self._differentiated:
            return self._gradients_compared()
        lines = [*self.inputs(), f"want = {self._call('op', 'x')}", *self._gradients("want", "x")]
        lines += self._distributed_call(context)
        if self._where == WRITTEN:
            ours, theirs = _names("d", self._positions), _names("x", self._positions)
            lines.append(f"got, want = [*got, {ours}], [*want, {theirs}]  # written in place")
        if self.is_inline:
            return lines + self._assertions("got", "want")
        loop = "for ours, theirs in zip(got, want, strict=True)"
        return lines + block_lines(loop, self._assertions("ours", "theirs"))

    def _assertions(self, got: str, want: str) -> list[str]:
        """Only as many as the fault needs, unless some results may be no DTensors."""
        fault, tolerances = self._data.fault, self._tolerances()
        if not (
            self._sample.is_one_aten_call and self._where in (OUTPUT, GATHERED, WRITTEN, "forward")
        ):
            return [f"assert_same({got}, {want}, {tolerances})"]
        lines = []
        if fault is None or fault.kind == "shape":  # gathering pieces of a wrong shape can hang
            shards = f"[Replicate() if p.is_partial() else p for p in {got}.placements]"
            lines.append(f"piece = distribute_tensor({want}, mesh, {shards}, src_data_rank=None)")
            shapes = f"({got}.shape, {got}.to_local().shape)"
            lines.append(f"assert {shapes} == ({want}.shape, piece.to_local().shape), {shapes}")
        elif fault.kind == "dtype":
            lines.append(f"assert {got}.dtype == {got}.to_local().dtype == {want}.dtype")
        if self._data.outputs and not any(is_inexact(meta.dtype) for meta in self._data.outputs):
            tolerances = "rtol=0, atol=0"
        close = f"{got}.full_tensor(), {want}, {tolerances}, equal_nan=True"
        return [*lines, f"torch.testing.assert_close({close})"]

    def _gradients_compared(self) -> list[str]:
        shape, dtype = self._data.outputs[0]
        like = self._sample.tensors[0].new_empty((), dtype=dtype)
        lines = [*self.inputs(), f"weight = {tensor_literal(cotangent(shape, like))}"]
        for name, prefix, whole in (("want", "x", ""), ("got", "d", ".full_tensor()")):
            output = self._call("op", prefix) + whole
            inputs = _names(prefix, self._differentiated)
            grad = f"torch.autograd.grad({output}, [{inputs}], weight, materialize_grads=True)"
            lines.append(f"{name} = {grad}")
        if self._case.sample_info.loss_parallel:
            lines[-1:] = block_lines("with loss_parallel()", lines[-1:])
        close = f"[t.full_tensor() for t in got], want, {self._tolerances()}, equal_nan=True"
        return [*lines, f"torch.testing.assert_close({close})"]

    def _tolerances(self) -> str:
        data = self._data
        return tolerances_literal(data.eps, data.scale, data.fault.gap if data.fault else None)

    def _draws_compared(self) -> list[str]:
        """No plain call gives a random op's result, so the ranks are compared with each other."""
        first = "got" if self.is_inline else "got[0]"
        check = 'assert torch.equal(pieces[0], pieces[-1]), f"the replicas differ: {pieces}"'
        if self._data.fault and self._data.fault.kind == SAME_DRAWS:
            check = (
                'assert not torch.equal(pieces[0], pieces[-1]), "the shards drew the same numbers"'
            )
        return [
            *self.inputs(),
            "torch.manual_seed(0)",
            *self._distributed_call(),
            "pieces = [None] * mesh.size()",
            f"torch.distributed.all_gather_object(pieces, {first}.to_local())",
            check,
        ]

    def strides(self, mismatch: StrideMismatch) -> list[str]:
        """The check that holds DTensors' strides to those of their local tensors."""
        lines = [*self.inputs(), f"seen = [{_names('d', self._positions)}]"]
        if mismatch.where != "input":
            call = self._distributed_call()
            lines += (
                block_lines("with KeepResults(seen)", call) if mismatch.where == "step" else call
            )
            lines.append("seen += got")
        return [*lines, "for tensor in seen:", "    assert_strides(tensor)"]
