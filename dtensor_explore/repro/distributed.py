"""The check of what DTensor really does, and the launchers that give it ranks."""

import textwrap
from collections.abc import Sequence

from ..capture.sample import Sample
from ..ops.records import Finding
from ..ops.run import WRITTEN, Fault, StrideMismatch
from ..ops.truth.draw import Witness
from ..placements.notation import Layout, R, Topology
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


def _distributed(i: int, layout: Layout, witness: Witness) -> list[str]:
    layout = tuple(R if p.kind == "MaskP" else p for p in layout)
    placements = placements_literal(layout)
    if all(p.kind in ("R", "S") for p in layout):
        if witness.tensors[i].is_contiguous():
            return [
                f"d{i} = distribute_tensor(x{i}.clone(), mesh, {placements}, src_data_rank=None)"
            ]
        return [f"d{i} = distribute_tensor(x{i}, mesh, {placements})"]
    return [
        "piece = [",
        *(
            textwrap.indent(f"{tensor_literal(piece.contiguous())},", "    ")
            for piece in witness.pieces[i]
        ),
        "][mesh.get_rank()]",
        f"d{i} = DTensor.from_local(piece, mesh, {placements}, shape=x{i}.shape, stride=x{i}.stride())",
    ]


def _within(manager: str, lines: Sequence[str]) -> list[str]:
    return [f"with {manager}:", *(textwrap.indent(line, "    ") for line in lines)]


def check_body(
    sample: Sample,
    finding: Finding,
    witness: Witness,
    fault: Fault | None,
    strides: StrideMismatch | None,
    around: str = "",
    loss_parallel: bool = False,
) -> list[str]:
    """The body of `check(mesh)`, up to `got` and `want`; or the whole of it for `strides`.
    `around` is a context for DTensor's call."""
    count, run = len(witness.tensors), finding.run
    lines = [f"x{i} = {tensor_literal(tensor)}" for i, tensor in enumerate(witness.tensors)]
    for i, layout in enumerate(finding.source):
        lines += _distributed(i, layout, witness)
    wanted = run.differentiated if strides or (fault and fault.in_backward) else ()
    tracked = [i for i in range(count) if i in wanted or (sample.autograd and sample.autograd[i])]
    lines += [f"x{i}.requires_grad_(), d{i}.requires_grad_()" for i in tracked]
    # An op may write to a copy of a leaf, but not to the leaf.
    copied = [i for i in tracked if i in wanted or sample.autograd[i] == "inner"]
    writes = bool(sample.mutated)

    def names(prefix: str, which: Sequence[int] = range(count), copy: bool = False) -> str:
        return ", ".join(
            f"{prefix}{int(i)}{'.clone()' if copy and i in copied else ''}" for i in which
        )

    call = [f"got = {'parallel_op' if sample.has_reference else 'op'}({names('d', copy=writes)})"]
    call = _within(around, call) if around else call
    if run.earlier is not None:
        # Not `clone`, which may change the placement and with it the cache key.
        given = (f"copy.deepcopy(d{i})" if writes else f"d{i}" for i in range(count))
        call.insert(0, f"earlier_call({', '.join(given)})")
    if wanted:
        call.append(f"got += gradients(got, [{names('d', wanted)}])")
    if loss_parallel:
        # Threads share its handlers, so no rank may leave before all are done.
        call = _within("loss_parallel()", [*call, "dist.barrier()"])
    if sample.program.constants and not sample.has_reference:
        call = _within("implicit_replication()", call)
    if strides and strides.where == "input":
        return [*lines, f"for tensor in [{names('d')}]:", "    assert_strides(tensor)"]
    if strides:
        call = _within("KeepResults(seen)", call) if strides.where == "step" else call
        return [
            *lines,
            f"seen = [{names('d')}]",
            *call,
            "for tensor in seen + got:",
            "    assert_strides(tensor)",
        ]
    lines.append(f"want = op({names('x', copy=writes)})")
    if wanted:
        lines.append(f"want += gradients(want, [{names('x', wanted)}])")
    lines += call
    if fault and fault.where == WRITTEN:
        lines.append(f"got, want = [*got, {names('d')}], [*want, {names('x')}]  # written in place")
    return lines
