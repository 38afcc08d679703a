"""The body of `check(mesh)`, which shows what DTensor really does, and what gives it ranks."""

import ast
import json
import math
import textwrap
from collections.abc import Iterable, Sequence

from ..calls.call import dotted_name
from ..calls.facts import is_inexact
from ..compare.arrays import tolerances_literal
from ..engine.real_run import cotangent
from ..engine.records import GATHERED, OUTPUT, SAME_DRAWS, WRITTEN, CaseData, StrideMismatch
from ..engine.reproduction import RunData
from ..placements.notation import Layout, Layouts, R, Topology
from ..truth.trial_data import SplitInputs
from .source import function_source, placements_literal, tensor_literal, user_code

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
    main = indented_block("def main(rank, folder)", ["torch.set_num_threads(1)", *each])
    start = f'torch.multiprocessing.start_processes(main, (folder,), {count}, start_method="fork")'
    lines = indented_block("try", [start])
    lines += indented_block(
        "except torch.multiprocessing.ProcessRaisedException as error",
        ["raise AssertionError(error) from None"],
    )
    return "\n".join(main) + "\n", indented_block(
        "with tempfile.TemporaryDirectory() as folder", lines
    )


def under_torchrun(topology: Topology, device: str) -> str:
    lines = [*_on_gloo(topology, device, [_TIMEOUT]), "torch.distributed.destroy_process_group()"]
    return "\n".join(indented_block('if __name__ == "__main__"', lines)) + "\n"


def indented_block(heading: str, lines: Sequence[str]) -> list[str]:
    return [f"{heading}:", *(textwrap.indent(line, "    ") for line in lines)]


def rule_on_trial(case: CaseData) -> list[str]:
    """Lines that register just the rule that the row is about, for the one op of its call."""
    sample, source = case.sample_info.sample, case.rule_inputs
    inputs, op = [source[slot] for slot in sample.slots], dotted_name(f"torch.ops.{sample.op}")
    rules = dict.fromkeys(
        f"({placements_literal(outs)}, {placements_literal(ins)})"
        for outs, ins in zip(
            zip(*case.row.output, strict=True), zip(*inputs, strict=True), strict=True
        )
    )
    lines = [f"register_sharding({op})(lambda *args, **kwargs: [{', '.join(rules)}])"]
    if any(each.displaces == "single_dim" for each in case.sample_info.overrides):
        lines.append(_without_single_dim_rule(op))
    return lines


def _without_single_dim_rule(op: str) -> str:
    return f"{_PROPAGATOR}.op_single_dim_strategy_funcs.pop({op}, None)  # or it would win"


def whole_rules_on_trial(case: CaseData) -> list[str]:
    """Lines that register all that was on trial for the call's ops, as the user wrote it. It raises
    if that cannot be written down."""
    lines = []
    for each in case.sample_info.overrides:
        if each.op not in case.sample_info.sample.traits.ops:
            continue
        op = dotted_name(f"torch.ops.{each.op}")
        if callable(each.given):
            lines.append(user_code([each.given], "rule_on_trial"))
            rule = "rule_on_trial()[0]"
        else:
            listed = [(given.outputs, given.inputs) for given in each.given]
            listed.insert(0, ([R] * len(listed[0][0]), [R] * len(listed[0][1])))
            pairs = [f"({placements_literal(a)}, {placements_literal(b)})" for a, b in listed]
            rule = f"lambda *args, **kwargs: [{', '.join(pairs)}]"
        if each.single_dim:
            lines.append(f"register_single_dim_strategy({op}, {each.schema_info})({rule})")
            continue
        lines.append(f"register_sharding({op})({rule})")
        if each.schema_info is not None:
            lines.append(f"{_PROPAGATOR}.op_to_schema_info[{op}] = {each.schema_info}")
        if each.displaces == "single_dim":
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
        # One aten call with one result reads best where it is used, and needs no function.
        self.is_inline = (
            self._sample.single
            and not (of_strides or self._where == WRITTEN)
            and not (
                self._differentiated and (self._sample.mutated or kind in ("shape", "missing"))
            )
            and not (self._differentiated and not data.outputs)
            and self._sample.program.returns_last_result
            and not self._sample.program.calls[0].returns_many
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
        for i, (was, now) in enumerate(zip(source, self._case.source_result.source, strict=True)):
            # Not `clone`, which may change the placement and with it the cache key.
            same = f"copy.deepcopy(d{i})" if self._sample.mutated else f"d{i}"
            given.append(same if was == now else f"distribute_tensor(x{i}, mesh)")
        return [f"earlier_call({', '.join(given)})  # it leaves its rule in DTensor's cache"]

    def _distributed_call(self, context: str = "") -> list[str]:
        sample, run = self._sample, self._case.source_result.run
        lines = [f"got = {self._call('parallel_op' if sample.has_reference else 'op', 'd')}"]
        if context:
            lines = indented_block(f"with {context}", lines)
        if run.earlier is not None:
            lines[:0] = self._earlier_call(run.earlier_source or self._case.source_result.source)
        lines += self._gradients("got", "d")
        if self._case.sample_info.loss_parallel:
            lines = indented_block("with loss_parallel()", lines)
        if sample.program.constants and not sample.has_reference:
            lines = indented_block("with implicit_replication()", lines)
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
        return lines + indented_block(loop, self._assertions("ours", "theirs"))

    def _assertions(self, got: str, want: str) -> list[str]:
        """Only as many as the fault needs, unless some results may be no DTensors."""
        fault, tolerances = self._data.fault, self._tolerances()
        if not (self._sample.single and self._where in (OUTPUT, GATHERED, WRITTEN, "forward")):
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
            output, inputs = self._call("op", prefix) + whole, _names(prefix, self._differentiated)
            grad = f"torch.autograd.grad({output}, [{inputs}], weight, materialize_grads=True)"
            lines.append(f"{name} = {grad}")
        if self._case.sample_info.loss_parallel:
            lines[-1:] = indented_block("with loss_parallel()", lines[-1:])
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
                indented_block("with KeepResults(seen)", call) if mismatch.where == "step" else call
            )
            lines.append("seen += got")
        return [*lines, "for tensor in seen:", "    assert_strides(tensor)"]
