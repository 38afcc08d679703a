"""The check of what DTensor really does, and the launchers that give it ranks."""

import textwrap
from collections.abc import Iterable, Sequence

from ..engine.records import CaseData
from ..engine.reproduction import RunData
from ..engine.run import WRITTEN, StrideMismatch
from ..placements.notation import Layout, R, Topology
from ..truth.trial_data import SplitInputs
from .literals import placements_literal, tensor_literal


def threads_launcher(topology: Topology, device: str) -> list[str]:
    names = f", {topology.names}" if topology.names else ""
    return [
        f"errors = run_ranks(check, {device!r}, {topology.mesh}{names})",
        "assert not errors, errors[0]",
    ]


def mesh_literal(topology: Topology, device: str) -> str:
    """`device` is source code."""
    names = f", mesh_dim_names={topology.names}" if topology.names else ""
    return f"init_device_mesh({device}, {topology.mesh}{names})"


def torchrun_launcher(topology: Topology, device: str) -> str:
    return f"""\
if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    check({mesh_literal(topology, repr(device))})
    dist.barrier()
    dist.destroy_process_group()
"""


def _distribute(i: int, layout: Layout, split_inputs: SplitInputs) -> list[str]:
    """The lines that make the DTensor `d{i}` of the whole tensor `x{i}`."""
    layout = tuple(R if p.kind == "MaskP" else p for p in layout)
    placements = placements_literal(layout)
    if any(p.kind not in ("R", "S") for p in layout):
        pieces = [f"{tensor_literal(piece.contiguous())}," for piece in split_inputs.pieces[i]]
        like = f"shape=x{i}.shape, stride=x{i}.stride()"
        return [
            "piece = [",
            *_indented(pieces),
            "][mesh.get_rank()]",
            f"d{i} = DTensor.from_local(piece, mesh, {placements}, {like})",
        ]
    if split_inputs.tensors[i].is_contiguous():
        return [f"d{i} = distribute_tensor(x{i}.clone(), mesh, {placements}, src_data_rank=None)"]
    return [f"d{i} = distribute_tensor(x{i}, mesh, {placements})"]


def _indented(lines: Sequence[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def _within(manager: str, lines: Sequence[str]) -> list[str]:
    return [f"with {manager}:", *_indented(lines)]


def _names(prefix: str, positions: Iterable[int]) -> str:
    return ", ".join(f"{prefix}{int(i)}" for i in positions)


class _Lines:
    """The parts of a check. `x0`, `x1`, ... are the whole inputs, and `d0`, `d1`, ... DTensors."""

    def __init__(self, case: CaseData, data: RunData, with_gradients: bool) -> None:
        self._case, self._sample, self._split_inputs = case, data.sample, data.split_inputs
        self.positions = range(len(data.split_inputs.tensors))
        self._differentiated = case.source_result.run.differentiated if with_gradients else ()
        self._autograd = data.sample.autograd or ("",) * len(self.positions)

    def inputs(self) -> list[str]:
        tensors = self._split_inputs.tensors
        lines = [f"x{i} = {tensor_literal(tensor)}" for i, tensor in enumerate(tensors)]
        for i, layout in enumerate(self._case.source_result.source):
            lines += _distribute(i, layout, self._split_inputs)
        for i in self.positions:
            if i in self._differentiated or self._autograd[i]:
                lines.append(f"x{i}.requires_grad_(), d{i}.requires_grad_()")
        return lines

    def _arguments(self, prefix: str) -> str:
        """An op may write to a copy of a leaf, but not to the leaf."""
        names = []
        for i in self.positions:
            is_leaf_here = i in self._differentiated or self._autograd[i] == "inner"
            copied = is_leaf_here and self._sample.mutated
            names.append(f"{prefix}{i}.clone()" if copied else f"{prefix}{i}")
        return ", ".join(names)

    def _gradients(self, result: str, prefix: str) -> list[str]:
        if not self._differentiated:
            return []
        return [f"{result} += gradients({result}, [{_names(prefix, self._differentiated)}])"]

    def plain_call(self) -> list[str]:
        return [f"want = op({self._arguments('x')})", *self._gradients("want", "x")]

    def distributed_call(self, context: str = "") -> list[str]:
        sample = self._sample
        lines = [f"got = {'parallel_op' if sample.has_reference else 'op'}({self._arguments('d')})"]
        if context:
            lines = _within(context, lines)
        if self._case.source_result.run.earlier is not None:
            # Not `clone`, which may change the placement and with it the cache key.
            given = (f"copy.deepcopy(d{i})" if sample.mutated else f"d{i}" for i in self.positions)
            lines.insert(0, f"earlier_call({', '.join(given)})")
        lines += self._gradients("got", "d")
        if self._case.sample_info.loss_parallel:
            # Threads share its handlers, so no rank may leave before all are done.
            lines = _within("loss_parallel()", [*lines, "dist.barrier()"])
        if sample.program.constants and not sample.has_reference:
            lines = _within("implicit_replication()", lines)
        return lines


def both_calls(case: CaseData, data: RunData, context: str = "") -> list[str]:
    """The body of `check(mesh)`, up to `got` and `want`. DTensor's call is made in `context`."""
    parts = _Lines(case, data, with_gradients=bool(data.fault and data.fault.in_backward))
    lines = [*parts.inputs(), *parts.plain_call(), *parts.distributed_call(context)]
    if data.fault and data.fault.where == WRITTEN:
        ours, theirs = _names("d", parts.positions), _names("x", parts.positions)
        lines.append(f"got, want = [*got, {ours}], [*want, {theirs}]  # written in place")
    return lines


def strides_check(case: CaseData, data: RunData, mismatch: StrideMismatch) -> list[str]:
    """The body of a `check(mesh)` that holds DTensors' strides to those of their local tensors."""
    parts = _Lines(case, data, with_gradients=True)
    lines = [*parts.inputs(), f"seen = [{_names('d', parts.positions)}]"]
    if mismatch.where != "input":
        call = parts.distributed_call()
        lines += _within("KeepResults(seen)", call) if mismatch.where == "step" else call
        lines.append("seen += got")
    return [*lines, "for tensor in seen:", "    assert_strides(tensor)"]
