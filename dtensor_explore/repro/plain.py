"""The check of a rule on plain tensors."""

import functools
import textwrap
from collections.abc import Sequence

import numpy as np
import torch

from ..calls.guards import Guarded
from ..calls.isolate import UnsafeCall
from ..calls.program import Program, Transcript
from ..compare.arrays import bulk, closeness
from ..engine.case_replay import CaseReplay
from ..errors import describe
from ..placements.notation import Layout, Mesh, Placement
from ..placements.pieces import local_shapes, replica_pairs, shard_indices, to_array
from ..truth.trial_data import TrialData
from .literals import function_source, tensor_literal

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
        return closeness(eps, max(bulk([want]), bulk(met) / 16), None)
    return closeness(eps, bulk([want]), replay.refutation(trial_data))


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
