"""The real run: DTensor's own dispatcher on every rank, compared with the unsplit call."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..calls.call import Call
from ..calls.copies import same_values
from ..calls.facts import facts_of, is_inexact
from ..calls.sample import Sample, Tensors, with_autograd
from ..compare.arrays import AGREEMENT, Comparison, Expected, comparison_after_widening, difference
from ..compare.noise import Results
from ..compare.pieces import LocalPiece, Reference, compare_local_pieces, compare_move
from ..errors import ExploreError, Refused, attempt
from ..placements.notation import Layout, Layouts, Placement, R, shard, show_layout
from ..placements.pieces import Shape, index_array, split, to_array, to_tensor
from ..ranks.collectives import most_bytes
from ..ranks.matching import Collective
from ..ranks.observer import (
    ObservedRun,
    ObserveOptions,
    RankObserver,
    RankReport,
    errors_are_ours,
    how_it_ended,
    observe,
)
from ..ranks.world import World
from ..torchapi.convert import from_piece, full_tensor, is_dtensor, masks_of, spec_of
from ..torchapi.sandbox import mode_flags, process_settings
from ..torchapi.schemas import Overload
from ..torchapi.trees import Tree, in_name_order, numbers_in, tensors_in
from ..truth.trial_data import TrialData, has_partials
from .records import (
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

_COPIES = (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)


class _View(NamedTuple):
    """A tensor that holds the elements of one input, perhaps in another arrangement."""

    input: int
    calls: tuple[tuple[Call, int], ...]  # those that lead to it, each with its output's position


def targets_of(report: RankReport) -> Layouts:
    """For each input, the layout that the last redistribution of it, or of a view of it, gives."""
    targets = list(report.target)
    views = {number: _View(i, ()) for i, number in enumerate(report.input_ids)}
    for step in report.steps:
        if step.backward or step.call is None:
            continue
        for number, piece, layout in zip(step.input_ids, step.inputs, step.target, strict=True):
            if number in views and layout != piece.layout:
                view = views[number]
                targets[view.input] = _layout_in_input_dims(
                    layout, view, report.inputs[view.input].shape
                )
        if len(step.input_ids) != 1 or step.input_ids[0] not in views:
            continue
        view, facts = views[step.input_ids[0]], facts_of(step.call.op)
        for k, number in enumerate(step.output_ids):
            if step.call.op in _COPIES:
                views[number] = view
            elif facts.rearranges and step.inputs[0].dtype == (step.outputs or ())[k].dtype:
                views[number] = _View(view.input, (*view.calls, (step.call, k)))
    return tuple(targets)


def _layout_in_input_dims(layout: Layout, view: _View, shape: Shape) -> Layout:
    if not view.calls or not any(placement.is_shard for placement in layout):
        return layout
    indices = torch.from_numpy(index_array(shape))
    for call, k in view.calls:
        indices = tensors_in(call([indices.clone(memory_format=torch.contiguous_format)]))[k]
    return tuple(_shard_in_input_dims(p, indices, shape) if p.is_shard else p for p in layout)


def _shard_in_input_dims(
    placement: Placement, indices: torch.Tensor, shape: Sequence[int]
) -> Placement:
    """A shard of merged dims is named by the outermost, and one of a broadcast dim cuts nothing."""
    if not indices.numel() or not shape:
        return R
    line = indices.movedim(placement.dim, -1)[(0,) * (indices.ndim - 1)].abs().numpy()
    for dim, along in enumerate(np.unravel_index(line, shape)):
        distinct = np.unique(along)
        if len(distinct) > 1:
            # The inner part of a split dim covers only one of several blocks.
            span = len(distinct) * int(distinct[1] - distinct[0])
            blocks = int(placement.factor) * (shape[dim] // span if shape[dim] % span == 0 else 1)
            return shard(dim) if blocks == 1 else Placement("_S", dim, factor=blocks)
    return R


def cotangent(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Small, uneven weights for a gradient check, and 1 for a scalar; the same in a repro."""
    count = torch.Size(shape).numel()
    weights = torch.arange(1, count + 1, device=like.device) * 3 % 7 - 2
    return weights.reshape(shape).to(like.dtype)


def gradients(outputs: Tensors, weights: Tensors, inputs: Tensors) -> Sequence[torch.Tensor | None]:
    tracked = [k for k, output in enumerate(outputs) if output.requires_grad]
    if not tracked:
        raise RuntimeError("no output has a gradient")
    return torch.autograd.grad(
        [outputs[k] for k in tracked], inputs, [weights[k] for k in tracked], allow_unused=True
    )


def returned_numbers(result: Tree) -> list[torch.Tensor]:
    """The Python numbers in what a call returns, each as a tensor of full width."""
    tensors = []
    if not isinstance(result, torch.Tensor):
        for number in numbers_in(result):
            if isinstance(number, complex):
                tensors.append(torch.tensor(number, dtype=torch.complex128))
            else:
                tensors.append(torch.tensor(float(number), dtype=torch.float64))
    return tensors


def tracked_inputs(
    sample: Sample, tensors: Tensors, wanted: Sequence[int]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The call's inputs, and the leaves among or behind them whose gradients are `wanted`."""
    own = sample.autograd or [""] * len(tensors)
    kinds = ["leaf" if i in wanted else kind for i, kind in enumerate(own)]
    leaves = with_autograd(tensors, kinds)
    written = set(wanted) & set(sample.mutated)  # autograd lets no op write to a leaf
    inputs = [leaf.clone() if i in written else leaf for i, leaf in enumerate(leaves)]
    return inputs, [leaves[i] for i in wanted]


def unsplit_results(sample: Sample, wanted: Sequence[int], tensors: Tensors) -> Results:
    """All that the call gives, by group and position. An unused input's gradient is zero."""
    with sample.kernel_checks():
        inputs, leaves = tracked_inputs(sample, sample.prepare(tensors), wanted)
        result = sample.call(inputs)
        outputs = sample.outputs_of(result, inputs)
        found: Sequence[torch.Tensor | None] = ()
        if wanted:
            found = gradients(outputs, [cotangent(t.shape, t) for t in outputs], leaves)
    results: dict[Hashable, torch.Tensor] = {}
    for group, members in (
        (OUTPUT, outputs),
        (NUMBER, returned_numbers(result)),
        (WRITTEN, inputs),
    ):
        for position, tensor in enumerate(members):
            results[group, position] = tensor
    for i, gradient in zip(wanted, found, strict=True):
        results[GRADIENT, i] = torch.zeros_like(tensors[i]) if gradient is None else gradient
    return results


def differentiable_inputs(sample: Sample) -> tuple[tuple[int, ...], str]:
    """The inputs that plain autograd can differentiate with respect to; or none, and why."""
    found, why = [], "no input is floating-point"
    for i, tensor in enumerate(sample.tensors):
        if not is_inexact(tensor.dtype):
            continue
        results = attempt(unsplit_results, sample, (i,), sample.tensors)
        if isinstance(results, Refused):
            why = results.why[:120]
        else:
            found.append(i)
    return tuple(found), "" if found else f"gradients were not compared: {why}"


# A run that differs is called a bug, so its reference is measured more closely than a trial's.
_PROBES = 16
_ROUNDS_OTHERWISE = "it loses more digits than its reference, and agrees with it in a wider dtype"

ExpectedGroups = dict[str, dict[int, Expected]]  # by group, then by position


class RunOptions(NamedTuple):
    """The ways in which one run may differ from the usual."""

    backward: bool = False
    clears_caches: bool = False  # empty DTensor's caches first
    # A call, with its data and its source, whose cached rules this one then meets.
    earlier_call: "tuple[RealRun, TrialData, Layouts] | None" = None
    # An op, and the output of a rule that DTensor offers for it, to use in place of its pick.
    preferred_rule: tuple[Overload, tuple[Layout | None, ...]] | None = None
    detailed: bool = False  # keep every step's values


_USUAL = RunOptions()


class _Compared(NamedTuple):
    """How one result of the ranks compares with the unsplit call's."""

    group: str
    position: int
    comparison: Comparison


def expected_groups(reference: Reference) -> ExpectedGroups:
    """The results of `unsplit_results`, in the order in which the ranks deliver theirs."""
    groups: ExpectedGroups = {OUTPUT: {}, NUMBER: {}, WRITTEN: {}}
    key: Any
    for key, expected in reference.expected.items():
        group, position = key
        groups.setdefault(group, {})[position] = expected
    return groups | {GATHERED: groups[OUTPUT]}


def with_collectives(run: Run, by_rank: Sequence[Sequence[Collective]]) -> Run:
    """The run, with all that it records about what the ranks send."""
    names = tuple(collective.name for collective in by_rank[0])
    return dataclasses.replace(run, collectives=names, comm_bytes=most_bytes(by_rank))


def _stride_mismatch(reports: Sequence[RankReport]) -> StrideMismatch | None:
    for rank, report in enumerate(reports):
        groups: list[tuple[str, str, Sequence[LocalPiece | None]]] = [
            ("input", "input", report.inputs)
        ]
        groups += [("result", LABELS[group], pieces) for group, pieces in report.results.items()]
        for step in report.steps:
            if step.call:
                groups.append(("step", f"output of {step.call.op}, number", step.outputs or []))
        for where, label, tensors in groups:
            for i, piece in enumerate(tensors):
                if piece is not None and piece.order_differs:
                    return StrideMismatch(
                        where,
                        f"{label} {i} reports strides {piece.stride}, but its local tensor on "
                        f"rank {rank} has strides {piece.local_stride}",
                    )
    return None


def _is_untouched(
    pieces: Sequence[LocalPiece | None],
    unsplit: Expected,
    i: int,
    source: Layouts,
    trial_data: TrialData,
) -> bool:
    """Whether neither the unsplit call nor any rank has changed input `i`."""
    for local_piece, piece in zip(pieces, trial_data.pieces(i, source[i]), strict=True):
        if local_piece is None or not same_values(local_piece.local, piece):
            return False
    return unsplit.tensor is trial_data.tensors[i] or same_values(
        unsplit.tensor, trial_data.tensors[i]
    )


class RealRun:
    """Runs one sample on the ranks of a world, for any source and any trial's data."""

    def __init__(self, sample: Sample, world: World, backward: bool = False) -> None:
        if sample.has_reference and sample.parallel is None:
            raise ExploreError(
                f"{sample.name} needs DTensors, and a saved table holds only the calls of its "
                "reference. Explore the function again."
            )
        self.sample, self.world, self.mesh = sample, world, world.mesh
        self._references: dict[tuple[TrialData, bool], Reference | Refused] = {}
        self._gathered: set[Layouts] = set()  # results that full_tensor() was seen to get right
        self._cold = True  # whether the next run empties DTensor's caches
        # One aten call changes no setting, so only the flags of our own modes need swapping.
        self._settings = mode_flags()
        if not sample.is_one_aten_call or sample.outside or sample.traits.random:
            self._settings = [*process_settings(), *sample.outside.settings]
        self.differentiable: tuple[int, ...] = ()
        self._why_no_gradient = ""
        if backward:
            self.differentiable, self._why_no_gradient = differentiable_inputs(sample)

    def run(self, source: Layouts, trial_data: TrialData, run_options: RunOptions = _USUAL) -> Run:
        return self.run_and_observe(source, trial_data, run_options)[0]

    def run_and_observe(
        self, source: Layouts, trial_data: TrialData, run_options: RunOptions
    ) -> tuple[Run, ObservedRun | None]:
        """The outcome of one run, and what the ranks did, if the unsplit call let them start."""
        run_options = run_options._replace(
            backward=run_options.backward and bool(self.differentiable)
        )
        reference = self.reference(trial_data, run_options.backward)
        if isinstance(reference, Refused):
            return Run(reason=f"the unsplit call raises {reference.why}"), None
        warm = not (self._cold or run_options.clears_caches or run_options.earlier_call)
        observed = self.observe(source, trial_data, run_options)
        run = self.as_observed(observed.reports)
        undecided = None
        for compared in self._comparisons(observed.reports, reference, source, trial_data):
            if compared.comparison.slight and self.sample.has_reference:
                compared = self._in_wider_dtypes(compared, source, trial_data, run_options)
                if compared.comparison.agrees:
                    run = dataclasses.replace(run, reason=run.reason or _ROUNDS_OTHERWISE)
            if compared.comparison.differs and warm:
                # It must fail on its own, and not through what an earlier source cached.
                return self.run_and_observe(
                    source, trial_data, run_options._replace(clears_caches=True)
                )
            if compared.comparison.differs:
                self._cold = True  # faults come in rows, and a warm run of the next would repeat
                return self._with_fault(run, compared, source, trial_data), observed
            if compared.comparison.is_undecided:
                undecided = undecided or compared
        if observed.unfinished:
            return self.unfinished_run(run, observed, source, trial_data, run_options), observed
        if undecided:
            why = (
                f"these values leave the answer open for {self._label(undecided)}: "
                f"{undecided.comparison.text}"
            )
            return dataclasses.replace(run, dispatch="skipped", reason=why), observed
        if run.result and GATHERED in observed.reports[0].results:
            self._gathered.add(run.result)
        return run, observed

    def _in_wider_dtypes(
        self, narrow: _Compared, source: Layouts, trial_data: TrialData, run_options: RunOptions
    ) -> _Compared:
        """A slight difference, weighed again after a run on the same values in wider dtypes."""
        split_inputs = trial_data.split_inputs(source).widened()
        if split_inputs is None:
            return narrow._replace(comparison=comparison_after_widening(narrow.comparison, None))
        wide = attempt(TrialData.of, self.sample, self.mesh, split_inputs)
        if isinstance(wide, Refused):
            return narrow
        reference = self.reference(wide, run_options.backward)
        if isinstance(reference, Refused):
            return narrow
        observed = self.observe(source, wide, run_options._replace(detailed=False))
        for group, position, comparison in self._comparisons(
            observed.reports, reference, source, wide
        ):
            if (group, position) == (narrow.group, narrow.position):
                return narrow._replace(
                    comparison=comparison_after_widening(narrow.comparison, comparison)
                )
        return narrow

    def reference(self, trial_data: TrialData, backward: bool) -> Reference | Refused:
        if (trial_data, backward) not in self._references:
            wanted = self.differentiable if backward else ()
            call = functools.partial(unsplit_results, self.sample, wanted)
            results = attempt(call, trial_data.tensors)
            self._references[trial_data, backward] = (
                results
                if isinstance(results, Refused)
                else Reference(call, trial_data.tensors, results, _PROBES)
            )
        return self._references[trial_data, backward]

    def observe(
        self, source: Layouts, trial_data: TrialData, run_options: RunOptions
    ) -> ObservedRun:
        sample, cold = self.sample, run_options.clears_caches or self._cold
        if run_options.earlier_call:
            earlier, earlier_data, earlier_source = run_options.earlier_call
            earlier.observe(earlier_source, earlier_data, RunOptions(clears_caches=True))
            cold = False
        self._cold = False
        trial_data.by_rank(source)  # split here, not in the ranks' threads
        observe_options = ObserveOptions(
            steps=not sample.is_one_aten_call,
            detailed=run_options.detailed,
            clears_caches=cold,
            replicate_plain=bool(sample.program.constants) and not sample.has_reference,
            checks_kernels=sample.traits.has_unsafe_kernel or run_options.backward,
            compiles=sample.traits.compiles or sample.has_reference,
            preferred_rule=run_options.preferred_rule,
            settings=self._settings,
        )
        job = functools.partial(
            self._job, source, trial_data, run_options.backward and bool(self.differentiable)
        )
        return observe(self.world, job, sample.tensors[0].device.type, observe_options)

    def _job(
        self, source: Layouts, trial_data: TrialData, backward: bool, observer: RankObserver
    ) -> None:
        """What each rank does."""
        sample = self.sample
        pieces = [trial_data.pieces(i, layout)[observer.rank] for i, layout in enumerate(source)]
        inputs = list(map(observer.make_dtensor, pieces, source, trial_data.tensors))
        if backward or sample.autograd:
            inputs, leaves = tracked_inputs(sample, inputs, self.differentiable if backward else ())
        observer.record_inputs(inputs, source)
        result = (sample.parallel or sample.function or sample.program)(inputs)
        if sample.has_reference:
            result = in_name_order(result)
        outputs = sample.outputs_of(result, inputs)
        held: Any = [observer.local_piece(t, copy=bool(sample.outside)) for t in outputs]
        observer.report.results[OUTPUT] = held
        observer.record_results(NUMBER, errors_are_ours(returned_numbers)(result))
        observer.record_results(WRITTEN, inputs)
        if backward:
            weights = [
                self._cotangent_piece(observer, h, out)
                for h, out in zip(held, outputs, strict=True)
            ]
            observer.record_results(GRADIENT, gradients(outputs, weights, leaves))
        observer.stop_watching()
        if self._worth_gathering(outputs, held):
            observer.record_results(GATHERED, list(map(full_tensor, outputs)))

    def _worth_gathering(self, outputs: Tensors, pieces: Sequence[LocalPiece]) -> bool:
        """Once for each result; a mask, though, depends on how the result came about."""
        layouts = tuple(piece.layout for piece in pieces)
        if all(p == R for layout in layouts for p in layout):
            return False
        masked = any(masks_of(spec_of(t)) for t in outputs if is_dtensor(t))
        return masked or layouts not in self._gathered

    @errors_are_ours
    def _cotangent_piece(
        self, observer: RankObserver, local_piece: LocalPiece, output: torch.Tensor
    ) -> torch.Tensor:
        """The cotangent as `full_tensor().backward()` would hand it over: never partial."""
        whole = cotangent(local_piece.shape, local_piece.local)
        if not is_dtensor(output) or not output.requires_grad:
            return whole
        sizes, ranks, placed = local_piece.submesh or (self.mesh, None, local_piece.layout)
        layout = tuple(p if p.is_shard else R for p in placed)
        pieces = split(to_array(whole), layout, sizes)
        piece = to_tensor(pieces[ranks.index(observer.rank) if ranks else observer.rank], whole)
        return from_piece(piece, spec_of(output).mesh, layout, whole)

    def _comparisons(
        self,
        reports: Sequence[RankReport],
        reference: Reference,
        source: Layouts,
        trial_data: TrialData,
    ) -> Iterator[_Compared]:
        """Of each result that every rank got as far as delivering."""
        for group, wanted in expected_groups(reference).items():
            if not all(group in report.results for report in reports):
                return
            for report in reports:
                count = len(report.results[group])
                if count != len(wanted):
                    text = f"there are {count}, not {len(wanted)}"
                    yield _Compared(group, 0, difference("count", text))
                    return
            for k, position in enumerate(wanted):
                pieces = [report.results[group][k] for report in reports]
                unwritten = group == WRITTEN and position not in self.sample.mutated
                if unwritten and _is_untouched(
                    pieces, wanted[position], position, source, trial_data
                ):
                    continue
                if group == GATHERED:
                    before: Any = [report.results[OUTPUT][k] for report in reports]
                    comparison = compare_move(before, list(filter(None, pieces)), self.mesh)
                    yield _Compared(group, position, comparison)
                    continue
                key = (group, position)
                compare = functools.partial(self._compare, pieces, source)
                comparison = reference.compare(key, compare, lambda: trial_data.summands(source))
                yield _Compared(group, position, comparison)

    def _compare(
        self, pieces: Sequence[LocalPiece | None], source: Layouts, expected: Expected
    ) -> Comparison:
        present = [piece for piece in pieces if piece is not None]
        if len(present) == len(pieces):
            return compare_local_pieces(present, expected, self.mesh, has_partials(source))
        # A gradient of None stands for zeros.
        return difference("missing", "it is None") if expected.array.any() else AGREEMENT

    def as_observed(self, reports: Sequence[RankReport]) -> Run:
        """The run as it would be recorded if every result agreed."""
        first = reports[0]
        target = result = None
        if all(OUTPUT in report.results for report in reports):
            target = targets_of(first)
            result = tuple(piece.layout for piece in first.results[OUTPUT] if piece)
        layouts: list[Layout | None] = []
        if GRADIENT in first.results:
            layouts = [None] * len(self.sample.tensors)
            for i, local_piece in zip(self.differentiable, first.results[GRADIENT], strict=True):
                layouts[i] = local_piece.layout if local_piece else None
        mismatch = _stride_mismatch(reports)
        run = Run(
            "ok",
            self._why_no_gradient,
            target=target,
            result=result,
            moved=any(report.moved for report in reports),
            strides="mismatch" if mismatch else "ok",
            stride_mismatch=mismatch,
            differentiated=self.differentiable,
            gradients=tuple(layouts),
        )
        return with_collectives(run, [report.collectives for report in reports])

    def _label(self, compared: _Compared) -> str:
        group, i, _ = compared
        label = f"{LABELS[group]} {i}"
        if group == WRITTEN and i not in self.sample.mutated:
            label = f"input {i}"
        if group in (WRITTEN, GRADIENT) and i >= self.sample.placed_count:
            label += f" (the module's {self.sample.state[i - self.sample.placed_count]})"
        return label

    def _with_fault(
        self, run: Run, compared: _Compared, source: Layouts, trial_data: TrialData
    ) -> Run:
        group, i, comparison = compared
        what = "is wrong"
        if group == WRITTEN and i in self.sample.mutated:
            what = "is not updated as it should be"
        elif group == WRITTEN:
            what = "is written to, which the unsplit call does not do"
        where = "in the real run"
        if trial_data.trial.in_float32:
            where += " on a float32 copy"
        return dataclasses.replace(
            run,
            dispatch="wrong",
            reason=f"{where}, {self._label(compared)} {what}: {comparison.text}",
            fault=Fault(comparison.kind, group, gap=comparison.gap),
            split_inputs=trial_data.split_inputs(source),
        )

    def unfinished_run(
        self,
        run: Run,
        observed: ObservedRun,
        source: Layouts,
        trial_data: TrialData,
        run_options: RunOptions,
    ) -> Run:
        who = "every rank" if self.sample.has_reference else "DTensor"
        dispatch, reason = how_it_ended(observed, who)
        if dispatch == "skipped":
            return dataclasses.replace(run, dispatch=dispatch, reason=reason)
        last = GRADIENT if run_options.backward else WRITTEN
        where = "backward" if run_options.backward and run.result is not None else "forward"
        stopped = any(report.error or report.stranded for report in observed.reports)
        if stopped and all(last in report.results for report in observed.reports):
            where, results = GATHERED, ", ".join(map(show_layout, run.result or ()))
            reason = f"full_tensor() fails on the result, {results}: {reason}"
            if not set(run.result or ()) <= set(source):  # else it was no better before the op
                dispatch = "wrong"
        elif where == "backward":
            reason = f"in the backward pass, {reason}"
        kind = "diverges"
        if all(report.error for report in observed.reports) and not observed.collective_mismatch:
            kind = RULE_RAISES if all(report.rule_site for report in observed.reports) else "raises"
        site = next((report.error_site for report in observed.reports if report.error), "")
        fault = Fault(kind, where, site)
        return dataclasses.replace(
            run,
            dispatch=dispatch,
            reason=reason,
            fault=fault,
            split_inputs=trial_data.split_inputs(source),
        )
