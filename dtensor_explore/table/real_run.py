"""The real run: DTensor's own dispatcher on every rank, judged against the unsplit call."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import describe
from ..internals import dispatch
from ..internals.dispatch import Held, Report, Stage
from ..internals.world import World
from ..placements.notation import Layouts, Mesh, R
from ..placements.pieces import split, to_array, to_tensor
from ..samples.sample import Sample, Tensors, with_autograd
from ..samples.traits import is_inexact
from ..truth.compare import Expected, Failure, compare, tolerance
from ..truth.draw import Draw

OUTPUT, WRITTEN, GRADIENT = "output", "in-place input", "gradient of input"
Reference = dict[str, dict[int, Expected | None]]  # by group, then by position


@dataclass(frozen=True)
class Outcome:
    dispatch: str
    reason: str = ""
    fault: str = ""  # the kind of failure, such as "output values"
    target: Layouts | None = None
    result: Layouts | None = None
    moved: bool = False
    collectives: tuple[str, ...] = ()
    stride_note: str = ""


def cotangent(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Small, uneven weights for a gradient check, and 1 for a scalar; the same in a repro."""
    count = torch.Size(shape).numel()
    return (
        (torch.arange(1, count + 1, device=like.device) * 3 % 7 - 2).reshape(shape).to(like.dtype)
    )


def _gradients(
    outputs: Tensors, weights: Tensors, inputs: Tensors
) -> Sequence[torch.Tensor | None]:
    pairs = [
        (out, weight) for out, weight in zip(outputs, weights, strict=False) if out.requires_grad
    ]
    if not pairs:
        raise RuntimeError("no output has a gradient")
    return torch.autograd.grad(
        [p[0] for p in pairs], inputs, [p[1] for p in pairs], allow_unused=True
    )


def compare_held(
    ranks: Sequence[Held], expected: Expected, mesh: Mesh, relative: float
) -> Failure | None:
    """Whether the ranks' views of one DTensor amount to the expected tensor."""
    shape = expected.array.shape
    for rank, held in enumerate(ranks):
        if held.layout != ranks[0].layout:
            return Failure("placement", f"ranks 0 and {rank} disagree about its placement")
        if held.shape != shape:
            return Failure("shape", f"its shape is {list(held.shape)}, not {list(shape)}")
        if wrong := {held.dtype, held.local.dtype} - {expected.dtype}:
            return Failure("dtype", f"rank {rank} has dtype {wrong.pop()}, not {expected.dtype}")
    pieces = [to_array(held.local) for held in ranks]
    return compare(pieces, ranks[0].layout, mesh, expected, relative)


def _stride_note(reports: Sequence[Report]) -> str:
    for rank, report in enumerate(reports):
        groups: dict[str, Sequence[Held | None]] = {"input": report.inputs, **report.groups}
        groups |= {f"output of {step.call.op}, number": step.outputs or [] for step in report.steps}
        for group, tensors in groups.items():
            for i, held in enumerate(tensors):
                if held is not None and _order_differs(held):
                    return (
                        f"{group} {i} reports strides {held.stride}, but its local tensor on "
                        f"rank {rank} has strides {held.local_stride}"
                    )
    return ""


def _order_differs(held: Held) -> bool:
    if held.stride == held.local_stride or len(held.stride) != len(held.local_stride):
        return False
    dims = [d for d, size in enumerate(held.local.shape) if size > 1] if held.local.numel() else []
    return any(
        (held.stride[a] - held.stride[b]) * (held.local_stride[a] - held.local_stride[b]) < 0
        for a, b in itertools.combinations(dims, 2)
    )


class RealRun:
    def __init__(self, sample: Sample, world: World, backward: bool = False) -> None:
        self.sample, self.world, self.mesh = sample, world, world.mesh
        self._references: dict[tuple[Draw, bool], Reference] = {}
        self._cold = True
        self.no_gradient = ""
        self.differentiable = self._differentiable() if backward else ()

    def _differentiable(self) -> tuple[int, ...]:
        """The inputs that plain autograd can differentiate with respect to."""
        found = []
        self.no_gradient = "no input is floating-point"
        for i, tensor in enumerate(self.sample.tensors):
            if is_inexact(tensor.dtype):
                try:
                    self._plain(self.sample.tensors, (i,))
                    found.append(i)
                except Exception as error:
                    self.no_gradient = describe(error, 120)
        self.no_gradient = "" if found else f"gradients were not compared: {self.no_gradient}"
        return tuple(found)

    def _inputs(self, tensors: Tensors, wanted: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """The call's inputs, and the leaves among or behind them that `wanted` names."""
        own = self.sample.autograd or [""] * len(tensors)
        kinds = ["leaf" if i in wanted else kind for i, kind in enumerate(own)]
        leaves = with_autograd(tensors, kinds)
        written = set(wanted) & set(self.sample.mutated)
        inputs = [t.clone() if i in written else t for i, t in enumerate(leaves)]
        return inputs, [leaves[i] for i in wanted]

    def _plain(self, tensors: Tensors, wanted: Sequence[int]) -> Reference:
        inputs, leaves = self._inputs(self.sample.prepare(tensors), wanted)
        outputs = self.sample.invoke(inputs)
        reference: Reference = {
            OUTPUT: dict(enumerate(map(Expected, outputs))),
            WRITTEN: {i: Expected(inputs[i]) for i in self.sample.mutated},
        }
        if wanted:
            found = _gradients(outputs, [cotangent(o.shape, o) for o in outputs], leaves)
            reference[GRADIENT] = {
                i: grad if grad is None else Expected(grad)
                for i, grad in zip(wanted, found, strict=True)
            }
        return reference

    def reference(self, draw: Draw, backward: bool) -> Reference:
        if (draw, backward) not in self._references:
            wanted = self.differentiable if backward else ()
            with (draw.wide or nullcontext)():
                self._references[draw, backward] = self._plain(draw.tensors, wanted)
        return self._references[draw, backward]

    def _job(self, source: Layouts, draw: Draw, backward: bool, stage: Stage) -> None:
        pieces = [draw.pieces(i, layout)[stage.rank] for i, layout in enumerate(source)]
        wrapped = list(map(stage.wrap, pieces, source, draw.tensors))
        inputs, leaves = self._inputs(wrapped, self.differentiable if backward else ())
        stage.begin(inputs, source)
        # Ranks must not share state that the function changes; the program copies its constants.
        stateful = self.sample.outside and not self.sample.program.reads_values
        outputs = self.sample.invoke(inputs, self.sample.program if stateful else None)
        stage.deliver(OUTPUT, outputs)
        stage.deliver(WRITTEN, [inputs[i] for i in self.sample.mutated])
        if backward:
            held = stage.report.groups[OUTPUT]
            weights = [self._weight(stage, h, out) for h, out in zip(held, outputs, strict=True)]
            stage.deliver(GRADIENT, _gradients(outputs, weights, leaves))

    def _weight(self, stage: Stage, held: Any, output: torch.Tensor) -> torch.Tensor:
        """The cotangent as `full_tensor().backward()` would hand it over: never partial."""
        whole = cotangent(held.shape, held.local)
        if type(output) is torch.Tensor or not output.requires_grad:
            return whole
        layout = tuple(p if p.is_shard else R for p in held.layout)
        piece = split(to_array(whole), layout, self.mesh, lambda *_: [])[stage.rank]
        return stage.wrap(to_tensor(piece, whole), layout, whole)

    def reports(
        self,
        source: Layouts,
        draw: Draw,
        backward: bool = False,
        cold: bool = False,
        after: "tuple[RealRun, Draw] | None" = None,
        **how: Any,
    ) -> tuple[list[Report], str]:
        """`after` is a call to make first, whose cached rules this one then meets."""
        sample = self.sample
        if after:
            earlier, data = after
            earlier.reports(source, (data.twin if draw.wide else None) or data, cold=True)
            cold = self._cold = False
        draw.by_rank(source)  # split here, not in the ranks' threads
        cold, self._cold = cold or self._cold, False
        return dispatch.run(
            self.world,
            functools.partial(self._job, source, draw, backward),
            sample.tensors[0].device.type,
            cold=cold,
            watch_steps=not sample.single,
            replicate_plain=bool(sample.program.constants),
            guarded=sample.traits.guarded,
            wide=draw.wide,
            **how,
        )

    def _first_fault(
        self, reports: Sequence[Report], reference: Reference, relative: float
    ) -> tuple[str, int, Failure] | None:
        for group, wanted in reference.items():
            if not all(group in report.groups for report in reports):
                break
            for report in reports:
                if (count := len(report.groups[group])) != len(wanted):
                    return group, 0, Failure("count", f"there are {count}, not {len(wanted)}")
            for k, (i, expected) in enumerate(wanted.items()):
                ranks = [held for r in reports if (held := r.groups[group][k]) is not None]
                if expected is None or len(ranks) < len(reports):
                    if expected is not None and expected.array.any():
                        return group, i, Failure("missing", "it is None")
                elif failure := compare_held(ranks, expected, self.mesh, relative):
                    return group, i, failure
        return None

    def outcome(self, source: Layouts, draw: Draw, backward: bool = False, **how: Any) -> Outcome:
        backward = backward and bool(self.differentiable)
        try:
            reference = self.reference(draw, backward)
        except Exception as error:
            return Outcome("skipped", f"the unsplit call raises {describe(error)}")
        warm = not (self._cold or how)
        reports, clash = self.reports(source, draw, backward, **how)
        relative = tolerance(self.sample.traits.eps)
        fault = self._first_fault(reports, reference, relative)
        if fault and warm:
            # It must fail on its own, and not through what an earlier source left in the cache.
            return self.outcome(source, draw, fault[0] == GRADIENT, cold=True)
        first = reports[0]
        finished = all(OUTPUT in report.groups for report in reports)
        seen = Outcome(
            "ok",
            target=tuple(first.target) if finished else None,
            result=tuple(h.layout for h in first.groups[OUTPUT] if h) if finished else None,
            moved=any(report.moved for report in reports),
            collectives=tuple(first.collectives),
            stride_note=_stride_note(reports),
        )
        if fault:
            seen = self._weigh(seen, fault, source, draw, backward, how)
        if seen.dispatch == "ok" and any(r.error or r.stranded for r in reports):
            kind, reason = _failure_to_finish(reports, clash)
            where = "backward" if finished else ""
            reason = f"in the backward pass, {reason}" if finished else reason
            return dataclasses.replace(seen, dispatch=kind, reason=reason, fault=where or kind)
        return seen

    def _weigh(
        self,
        seen: Outcome,
        fault: tuple[str, int, Failure],
        source: Layouts,
        draw: Draw,
        backward: bool,
        how: dict[str, Any],
    ) -> Outcome:
        group, i, failure = fault

        def retry(twin: Draw, relative: float) -> Failure | None:
            try:
                reference = self.reference(twin, backward)
            except Exception as error:
                return Failure("raises", describe(error))
            reports = self.reports(source, twin, backward, **how)[0]
            finished = all(group in report.groups for report in reports)
            if not finished or tuple(reports[0].target) != seen.target:
                return failure  # DTensor took another way, which says nothing about this one
            again = self._first_fault(reports, reference, relative)
            return again[2] if again else None

        if failure.kind in ("values", "replicas"):
            expected = self.reference(draw, backward)[group][i]
            if expected and draw.is_rounding(failure, source, expected.scale, retry, careful=True):
                return seen
            if draw.unstable:
                why = "these values leave the answer open: it changes with precision or layout"
                return dataclasses.replace(seen, dispatch="skipped", reason=why)
        text = failure.text
        if failure.kind == "values":
            text = "its values differ" + (
                f" by up to {failure.gap:.3g}" if failure.gap < 1e300 else ""
            )
        if failure.kind in ("values", "replicas") and draw.no_twin_because:
            text += f" (not tried again in float64: {draw.no_twin_because})"
        lead = f"{group} {i}"
        if group != OUTPUT and i >= self.sample.placed:
            lead += f" (the module's {self.sample.state[i - self.sample.placed]})"
        lead += " is not updated as it should be" if group == WRITTEN else " is wrong"
        reason = f"in the real run, {lead}: {text}"
        return dataclasses.replace(
            seen, dispatch="wrong", reason=reason, fault=f"{group} {failure.kind}"
        )


def _failure_to_finish(reports: Sequence[Report], clash: str) -> tuple[str, str]:
    if limited := [report.error for report in reports if report.our_limit]:
        return "skipped", f"the simulated ranks cannot run this: {limited[0]}"
    if clash:
        return "diverges", clash
    if all(report.error for report in reports):
        # One error everywhere is a refusal. Different ones mean that the ranks have parted ways.
        first, *others = dict.fromkeys(re.sub("0x[0-9a-f]+", "0x", r.error) for r in reports)
        if others:
            return "diverges", f"every rank raises, but not alike: {first}, against {others[0]}"
        return "raises", f"DTensor raises {first}"
    rank, report = max(enumerate(reports), key=lambda r: (bool(r[1].error), bool(r[1].stranded)))
    if not report.error:
        return "diverges", f"rank {rank} waits forever in {report.stranded}"
    waiting = next((f"waits in {r.stranded}" for r in reports if r.stranded), "carries on")
    return "diverges", f"while another rank {waiting}, rank {rank} raises {report.error}"
