"""The real run: DTensor's own dispatcher on every rank, judged against the unsplit call."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from ..capture.facts import is_inexact
from ..capture.sample import Sample, Tensors, with_autograd
from ..cluster.observer import Observed, Report, Stage, Watch, how_it_ended, observe, ours
from ..cluster.wires import most_bytes
from ..cluster.world import World
from ..compare.agree import Expected, Failure, tolerance
from ..compare.held import Held, compare_held
from ..compare.rounding import TWIN_TOLERANCE, is_within_own_error, vanishes
from ..errors import ExploreError, Refused, attempt
from ..placements.notation import Layout, Layouts, R, show_layout
from ..placements.pieces import split, to_array, to_tensor
from ..torchapi.convert import from_piece, gathered, is_dtensor, masks_of, spec_of
from ..torchapi.settings import mode_flags, process_settings
from ..torchapi.trees import in_name_order, numbers_in
from .run import (
    GATHERED,
    GRADIENT,
    LABELS,
    NUMBER,
    OUTPUT,
    RULE_RAISES,
    WRITTEN,
    Fault,
    Run,
    StrideMismatch,
)
from .truth.draw import Draw

Reference = dict[str, dict[int, Expected | None]]  # by group, then by position


class How(NamedTuple):
    backward: bool = False
    cold: bool = False
    after: "tuple[RealRun, Draw] | None" = None  # a call whose cached rules this one then meets
    prefer: tuple[Any, tuple[Layout | None, ...]] | None = None
    detailed: bool = False


class Mismatch(NamedTuple):
    group: str
    position: int
    failure: Failure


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


def _as_tensors(numbers: Sequence[Any]) -> list[torch.Tensor]:
    return [
        torch.tensor(
            complex(n) if isinstance(n, complex) else float(n),
            dtype=torch.complex128 if isinstance(n, complex) else torch.float64,
        )
        for n in numbers
    ]


def _stride_mismatch(reports: Sequence[Report]) -> StrideMismatch | None:
    for rank, report in enumerate(reports):
        groups: list[tuple[str, str, Sequence[Held | None]]] = [("input", "input", report.inputs)]
        groups += [("result", LABELS[group], held) for group, held in report.groups.items()]
        groups += [
            ("step", f"output of {step.call.op}, number", step.outputs or [])
            for step in report.steps
            if step.call
        ]
        for where, label, tensors in groups:
            for i, held in enumerate(tensors):
                if held is not None and held.order_differs:
                    return StrideMismatch(
                        where,
                        f"{label} {i} reports strides {held.stride}, but its local tensor on "
                        f"rank {rank} has strides {held.local_stride}",
                    )
    return None


class RealRun:
    def __init__(self, sample: Sample, world: World, backward: bool = False) -> None:
        if sample.has_reference and sample.parallel is None:
            raise ExploreError(
                f"{sample.name} needs DTensors, and a saved table holds only the calls of its "
                "reference. Explore the function again."
            )
        self.sample, self.world, self.mesh = sample, world, world.mesh
        self._references: dict[tuple[Draw, bool], Reference | Refused] = {}
        self._gathered: set[Layouts] = set()  # results that full_tensor() was seen to get right
        self._cold = True
        self._relative = tolerance(sample.traits.eps)
        # One aten call changes no setting, so only the flags of our own modes need swapping.
        self._settings = (
            [*process_settings(), *sample.outside.settings]
            if not sample.single or sample.outside
            else mode_flags()
        )
        self.differentiable, self._no_gradient = self._differentiable() if backward else ((), "")

    def _differentiable(self) -> tuple[tuple[int, ...], str]:
        """The inputs that plain autograd can differentiate with respect to, or why none."""
        tensors = self.sample.tensors
        tried = {
            i: attempt(self._plain, tensors, (i,))
            for i, t in enumerate(tensors)
            if is_inexact(t.dtype)
        }
        if found := tuple(i for i, made in tried.items() if made):
            return found, ""
        why = [made.why[:120] for made in tried.values() if isinstance(made, Refused)]
        return (
            (),
            f"gradients were not compared: {why[-1] if why else 'no input is floating-point'}",
        )

    def _inputs(self, tensors: Tensors, wanted: Sequence[int]) -> tuple[list[Any], list[Any]]:
        """The call's inputs, and the leaves among or behind them that `wanted` names."""
        own = self.sample.autograd or [""] * len(tensors)
        kinds = ["leaf" if i in wanted else kind for i, kind in enumerate(own)]
        leaves = with_autograd(tensors, kinds)
        written = set(wanted) & set(self.sample.mutated)
        inputs = [t.clone() if i in written else t for i, t in enumerate(leaves)]
        return inputs, [leaves[i] for i in wanted]

    def _numbers(self, result: Any) -> list[torch.Tensor]:
        return [] if isinstance(result, torch.Tensor) else _as_tensors(numbers_in(result))

    def _plain(self, tensors: Tensors, wanted: Sequence[int], wide: Any = None) -> Reference:
        sample = self.sample
        with sample.guard(), (wide or nullcontext)():
            inputs, leaves = self._inputs(sample.prepare(tensors), wanted)
            result = sample.call(inputs)
            outputs = sample.outputs_of(result, inputs)
            found = (
                _gradients(outputs, [cotangent(o.shape, o) for o in outputs], leaves)
                if wanted
                else ()
            )
        reference: Reference = {
            OUTPUT: dict(enumerate(map(Expected, outputs))),
            NUMBER: dict(enumerate(map(Expected, self._numbers(result)))),
            WRITTEN: {i: Expected(inputs[i]) for i in sample.mutated},
        }
        if wanted:
            reference[GRADIENT] = {
                i: grad if grad is None else Expected(grad)
                for i, grad in zip(wanted, found, strict=True)
            }
        return reference | {GATHERED: reference[OUTPUT]}

    def reference(self, draw: Draw, backward: bool) -> Reference | Refused:
        if (draw, backward) not in self._references:
            wanted = self.differentiable if backward else ()
            self._references[draw, backward] = attempt(self._plain, draw.tensors, wanted, draw.wide)
        return self._references[draw, backward]

    def _job(self, source: Layouts, draw: Draw, backward: bool, stage: Stage) -> None:
        sample = self.sample
        pieces = [draw.pieces(i, layout)[stage.rank] for i, layout in enumerate(source)]
        inputs = list(map(stage.wrap, pieces, source, draw.tensors))
        if backward or sample.autograd:
            inputs, leaves = self._inputs(inputs, self.differentiable if backward else ())
        stage.begin(inputs, source)
        result = (sample.parallel or sample.function or sample.program)(inputs)
        result = in_name_order(result) if sample.has_reference else result
        outputs = sample.outputs_of(result, inputs)
        held: Any = [stage.hold(t, copy=bool(sample.outside)) for t in outputs]
        stage.report.groups[OUTPUT] = held
        stage.deliver(NUMBER, ours(self._numbers)(result))
        stage.deliver(WRITTEN, [inputs[i] for i in sample.mutated])
        if backward:
            weights = [self._weight(stage, h, out) for h, out in zip(held, outputs, strict=True)]
            stage.deliver(GRADIENT, _gradients(outputs, weights, leaves))
        stage.stop_watching()
        if self._worth_gathering(outputs, held):
            stage.deliver(GATHERED, list(map(gathered, outputs)))

    def _worth_gathering(self, outputs: Tensors, held: Sequence[Held]) -> bool:
        """Once for each result; a mask, though, depends on how the result came about."""
        layouts = tuple(each.layout for each in held)
        if all(p == R for layout in layouts for p in layout):
            return False
        masked = any(masks_of(spec_of(t)) for t in outputs if is_dtensor(t))
        return masked or layouts not in self._gathered

    @ours
    def _weight(self, stage: Stage, held: Held, output: torch.Tensor) -> torch.Tensor:
        """The cotangent as `full_tensor().backward()` would hand it over: never partial."""
        whole = cotangent(held.shape, held.local)
        if not is_dtensor(output) or not output.requires_grad:
            return whole
        sizes, ranks, placed = held.submesh or (self.mesh, None, held.layout)
        layout = tuple(p if p.is_shard else R for p in placed)
        pieces = split(to_array(whole), layout, sizes, lambda *_: [])
        piece = to_tensor(pieces[ranks.index(stage.rank) if ranks else stage.rank], whole)
        return from_piece(piece, spec_of(output).mesh, layout, whole)

    def observe(self, source: Layouts, draw: Draw, how: How) -> Observed:
        sample, cold = self.sample, how.cold or self._cold
        if how.after:
            earlier, data = how.after
            earlier.observe(source, (data.twin if draw.wide else None) or data, How(cold=True))
            cold = False
        self._cold = False
        draw.by_rank(source)  # split here, not in the ranks' threads
        watch = Watch(
            steps=not sample.single,
            detailed=how.detailed,
            cold=cold,
            replicate_plain=bool(sample.program.constants) and not sample.has_reference,
            guarded=sample.traits.guarded or how.backward,
            compiles=sample.traits.compiles or sample.has_reference,
            wide=draw.wide,
            prefer=how.prefer,
            settings=self._settings,
        )
        job = functools.partial(self._job, source, draw, how.backward and bool(self.differentiable))
        return observe(self.world, job, sample.tensors[0].device.type, watch)

    def _mismatches(
        self, reports: Sequence[Report], reference: Reference, relative: float
    ) -> Iterator[Mismatch]:
        for group, wanted in reference.items():
            if not all(group in report.groups for report in reports):
                return
            for report in reports:
                if (count := len(report.groups[group])) != len(wanted):
                    yield Mismatch(
                        group, 0, Failure("count", f"there are {count}, not {len(wanted)}")
                    )
                    return
            for k, (i, expected) in enumerate(wanted.items()):
                ranks = [held for r in reports if (held := r.groups[group][k]) is not None]
                if expected is None or len(ranks) < len(reports):
                    if expected is not None and expected.array.any():
                        yield Mismatch(group, i, Failure("missing", "it is None"))
                elif failure := compare_held(ranks, expected, self.mesh, relative):
                    yield Mismatch(group, i, failure)

    def run(self, source: Layouts, draw: Draw, how: How = How()) -> Run:  # noqa: B008 (immutable)
        return self.run_and_observe(source, draw, how)[0]

    def run_and_observe(self, source: Layouts, draw: Draw, how: How) -> tuple[Run, Observed | None]:
        how = how._replace(backward=how.backward and bool(self.differentiable))
        reference = self.reference(draw, how.backward)
        if isinstance(reference, Refused):
            return Run(reason=f"the unsplit call raises {reference.why}"), None
        warm = not (self._cold or how.cold or how.after)
        seen = self.observe(source, draw, how)
        run = self._summed_up(seen.reports, how.backward)
        second = functools.cache(lambda: self._in_float64(source, draw, how, run))
        for mismatch in self._mismatches(seen.reports, reference, self._relative):
            if self._is_rounding(mismatch, source, draw, how, second):
                continue
            if mismatch.failure.gaps is not None and draw.unstable:
                why = "these values leave the answer open: it changes with precision or layout"
                return dataclasses.replace(run, dispatch="skipped", reason=why), seen
            if warm:  # it must fail on its own, not through what an earlier source cached
                return self.run_and_observe(source, draw, how._replace(cold=True))
            self._cold = True  # faults come in rows, and a warm run of the next would be repeated
            return self._wrong(run, mismatch, source, draw), seen
        if seen.unfinished:
            return self._unfinished(run, seen, source, draw, how), seen
        if run.result and GATHERED in seen.reports[0].groups:
            self._gathered.add(run.result)
        return run, seen

    def _summed_up(self, reports: Sequence[Report], backward: bool) -> Run:
        first = reports[0]
        finished = all(OUTPUT in report.groups for report in reports)
        found = dict(zip(self.differentiable, first.groups.get(GRADIENT, ()), strict=False))
        gradients = [found.get(i) for i in range(len(self.sample.tensors))] if found else []
        mismatch = _stride_mismatch(reports)
        return Run(
            "ok",
            self._no_gradient,
            target=tuple(first.target) if finished else None,
            result=tuple(h.layout for h in first.groups[OUTPUT] if h) if finished else None,
            moved=any(report.moved for report in reports),
            collectives=tuple(each.name for each in first.collectives),
            comm_bytes=most_bytes(report.collectives for report in reports),
            strides="mismatch" if mismatch else "ok",
            stride_mismatch=mismatch,
            differentiated=self.differentiable,
            gradients=tuple(held.layout if held else None for held in gradients),
        )

    def _in_float64(
        self, source: Layouts, draw: Draw, how: How, run: Run
    ) -> tuple[Observed, dict[tuple[str, int], Failure]] | None:
        """The same run on the draw's twin, unless DTensor takes another way there."""
        twin = draw.twin
        if isinstance(twin, Refused) or isinstance(
            reference := self.reference(twin, how.backward), Refused
        ):
            return None
        seen = self.observe(source, twin, how._replace(detailed=False))
        if tuple(seen.reports[0].target) != run.target:
            return None
        found = self._mismatches(seen.reports, reference, TWIN_TOLERANCE)
        return seen, {(each.group, each.position): each.failure for each in found}

    def _is_rounding(
        self, mismatch: Mismatch, source: Layouts, draw: Draw, how: How, second: Any
    ) -> bool:
        group, i, failure = mismatch
        if failure.gaps is None or not self.sample.traits.eps:
            return False
        eps, reference = self.sample.traits.eps, self.reference(draw, how.backward)
        if (wide := second()) and all(group in report.groups for report in wide[0].reports):
            if vanishes(failure, wide[1].get((group, i))):
                return True
            # Among mixed dtypes, a result in float64 rounds no less in the twin.
            want = None if isinstance(reference, Refused) else reference[group].get(i)
            if not want or want.dtype not in (torch.float64, torch.complex128):
                return False
            eps = torch.finfo(want.dtype).eps

        def expected(data: Draw | Refused) -> Any:
            reference = data if isinstance(data, Refused) else self.reference(data, how.backward)
            found = None if isinstance(reference, Refused) else reference[group].get(i)
            return found and found.array

        narrow = None if draw.twin else expected(draw.other_precision)
        return is_within_own_error(
            failure, expected(draw), eps, lambda: draw.arrays(source), narrow
        )

    def _wrong(self, run: Run, mismatch: Mismatch, source: Layouts, draw: Draw) -> Run:
        group, i, failure = mismatch
        text = failure.text
        if failure.kind == "values":
            text = "its values differ" + (
                f" by up to {failure.gap:.3g}" if failure.gap < 1e300 else ""
            )
        if failure.gaps is not None and isinstance(draw.twin, Refused) and draw.twin.why:
            text += f" (not tried again in float64: {draw.twin.why})"
        lead = f"{LABELS[group]} {i}"
        if group in (WRITTEN, GRADIENT) and i >= self.sample.placed:
            lead += f" (the module's {self.sample.state[i - self.sample.placed]})"
        lead += " is not updated as it should be" if group == WRITTEN else " is wrong"
        return dataclasses.replace(
            run,
            dispatch="wrong",
            reason=f"in the real run, {lead}: {text}",
            fault=Fault(failure.kind, group, gap=failure.gap),
            witness=draw.witness(source),
        )

    def _unfinished(self, run: Run, seen: Observed, source: Layouts, draw: Draw, how: How) -> Run:
        dispatch, reason = how_it_ended(
            seen, "every rank" if self.sample.has_reference else "DTensor"
        )
        if dispatch == "skipped":
            return dataclasses.replace(run, dispatch=dispatch, reason=reason)
        last = GRADIENT if how.backward else WRITTEN
        where = "backward" if how.backward and run.result is not None else "forward"
        stopped = any(report.error or report.stranded for report in seen.reports)
        if stopped and all(last in report.groups for report in seen.reports):
            where, results = GATHERED, ", ".join(map(show_layout, run.result or ()))
            reason = f"full_tensor() fails on the result, {results}: {reason}"
            if not set(run.result or ()) <= set(source):  # else it was no better before the op
                dispatch = "wrong"
        elif where == "backward":
            reason = f"in the backward pass, {reason}"
        everyone = all(report.error for report in seen.reports) and not seen.clash
        site = next((report.error_site for report in seen.reports if report.error), "")
        kind = RULE_RAISES if all(report.rule_site for report in seen.reports) else "raises"
        fault = Fault(kind if everyone else "diverges", where, site)
        return dataclasses.replace(
            run, dispatch=dispatch, reason=reason, fault=fault, witness=draw.witness(source)
        )
