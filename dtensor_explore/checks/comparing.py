"""Matching the tensors that the ranks saved with the whole module's, and comparing each.

Most parameters are matched by name. A renamed, fused, padded or reordered one is matched by its
elements: the plan is applied to a module whose parameters hold their own indices.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..compare.arrays import (
    Comparison,
    Expected,
    best_factor,
    is_corrected_by,
    is_reordered,
    largest_value,
    plain_tolerance,
)
from ..compare.noise import NoiseMeter, distances, is_half_precision
from ..compare.pieces import compare_replicas, compare_with_enough_probes
from ..placements.notation import R
from ..placements.pieces import Array, to_array, to_tensor
from .on_ranks import RankLog, half_precision_on_ranks
from .pieces import AVERAGE, SUM, Pieces, Reading, SavedPiece
from .plan import Plan
from .portable import indices_in
from .processes import listed_ranks
from .records import OK, UNCHECKED, WRONG, Compared, Difference
from .training import (
    AT_MODULES,
    BUFFER,
    GRADIENT,
    INPUT_GRADIENT,
    LOSS,
    OUTPUT,
    OUTPUT_GRADIENT,
    PARAMETER,
    PHASES,
    START,
    USED_GRADIENT,
    WRITTEN_INPUT,
    Key,
    ModuleCall,
)

Saved = Mapping[Key, SavedPiece | None]  # what one rank saved


class ParameterMatch(NamedTuple):
    """How the ranks hold one of the whole module's parameters."""

    shape: tuple[int, ...]
    # "name"; "changed" if by name but with other values; "elements"; or "" if it was not found
    found_by: str
    placement: str = ""
    local_bytes: int = 0
    free_placements: Mapping[int | None, object] = {}  # by mesh dim, where no DTensor speaks
    offset: int = 0  # if found by its elements: the index of the first one,
    holders: Sequence[str] = ()  # and the ranks' parameters that hold them


def pieces_of(
    saved: Sequence[Saved], key: Key, plan: Plan, ranks: Sequence[int] | None = None
) -> Pieces | None:
    """The pieces on those of `ranks` that have one; by default, of all ranks."""
    found = {}
    for rank in range(len(saved)) if ranks is None else ranks:
        piece = saved[rank].get(key)
        if piece is not None:
            found[rank] = [piece]
    return Pieces(found, plan.topology.mesh, plan.split) if found else None


def _exact_reading(pieces: Pieces, whole: torch.Tensor) -> Reading | None:
    want = to_array(whole.detach().to(pieces.first.dtype))
    for reading in pieces.readings(whole.shape):
        if pieces.largest_gap(reading, want) == 0:
            return reading
    return None


class ParameterMatcher:
    """Matches the parameters of one run of the ranks with those of the whole module."""

    def __init__(
        self,
        plan: Plan,
        logs: Sequence[RankLog],
        whole: Mapping[str, torch.Tensor],
        offsets: Mapping[str, int],
        indices: Sequence[Saved] | None,
    ) -> None:
        """`offsets` are the index of each parameter's first element. `indices` are the ranks'
        parameters in a module that held indices, if that has been run."""
        self._plan = plan
        self._starts = [log.start for log in logs]
        self._whole = whole
        self._offsets, self._indices = offsets, indices
        self._count = max((offsets[n] + whole[n].numel() for n in whole), default=0)
        self.matches = {name: self._match_by_name(name) for name in whole}
        on_ranks = dict.fromkeys(name for log in logs for name in log.parameter_names)
        self.only_on_ranks = [name for name in on_ranks if name not in whole]
        # For each of the whole's parameters, the ranks' that hold some of its elements.
        self.holders: dict[str, list[str]] = {name: [] for name in whole}
        if indices is not None:
            self._match_by_elements(list(on_ranks))

    @property
    def needs_indices(self) -> bool:
        unmatched = any(match.found_by != "name" for match in self.matches.values())
        return self._indices is None and bool(unmatched or self.only_on_ranks)

    def _match_by_name(self, name: str) -> ParameterMatch:
        whole, pieces = self._whole[name], pieces_of(self._starts, Key(START, name), self._plan)
        shape = tuple(whole.shape)
        if pieces is None or not pieces.readings(shape):
            return ParameterMatch(shape, "")
        exact = _exact_reading(pieces, whole)
        reading = exact or pieces.readings(shape)[0]
        free = pieces.free_placements(reading)
        found_by = "name" if exact else "changed"
        return ParameterMatch(shape, found_by, pieces.shown(reading), pieces.first.nbytes, free)

    def _match_by_elements(self, names_on_ranks: list[str]) -> None:
        flat = np.concatenate([np.zeros(0), *map(_flat_values, self._unique_parameters())])
        covered = np.zeros(self._count, bool)
        reordered = set()
        for held in names_on_ranks:
            used = self._elements_held(held, flat)
            covered[used] = True
            for name, whole in self._whole.items():
                start = self._offsets[name]
                first, last = np.searchsorted(used, [start, start + whole.numel()])
                if last > first:
                    self.holders[name].append(held)
            if held in self._whole and not self._keeps_its_order(held):
                reordered.add(held)
        for name, whole in self._whole.items():
            start, holders = self._offsets[name], self.holders[name]
            is_fused = any(held in self.only_on_ranks for held in holders)
            if self.matches[name].found_by == "name" and name not in reordered and not is_fused:
                continue
            if covered[start : start + whole.numel()].all():
                match = ParameterMatch(
                    tuple(whole.shape), "elements", f"in {', '.join(holders[:3])}"
                )
                self.matches[name] = match._replace(offset=start, holders=holders)

    def _elements_held(self, held: str, flat: Array) -> Array:
        """The sorted indices of the whole module's elements that one parameter of the ranks holds.
        There are none unless it really has the values that its indices promise."""
        key = Key(START, held)
        none = np.zeros(0, int)
        values = self._seen_by_each_rank(self._starts, key)
        origins = self._origins(held)
        pieces = pieces_of(self._starts, key, self._plan)
        if pieces is None or origins.keys() != values.keys():
            return none
        if not all(
            _has_values_of_its_indices(values[r], origins[r], flat, pieces.first.dtype)
            for r in origins
        ):
            return none
        return np.unique(np.concatenate([none, *(each[each >= 0] for each in origins.values())]))

    def _unique_parameters(self) -> list[torch.Tensor]:
        by_offset = {self._offsets[name]: p for name, p in self._whole.items() if p.numel()}
        return [by_offset[offset] for offset in sorted(by_offset)]

    def _keeps_its_order(self, name: str) -> bool:
        """Equal values, as in a bias of zeros, cannot show this."""
        assert self._indices is not None
        pieces, whole = pieces_of(self._indices, Key(START, name), self._plan), self._whole[name]
        in_order = torch.arange(whole.numel()).view(whole.shape) + self._offsets[name]
        return pieces is not None and any(
            torch.equal(indices_in(torch.tensor(pieces.whole(reading)), self._count), in_order)
            for reading in pieces.readings(whole.shape)
        )

    def _seen_by_each_rank(self, saved: Sequence[Saved], key: Key) -> dict[int, Array]:
        """Each rank's own tensor, a DTensor made whole."""
        found = {}
        for rank, own in enumerate(saved):
            piece = own.get(key)
            if piece is not None:
                pieces = pieces_of(saved, key, self._plan, piece.ranks)
                if pieces is not None and pieces.whole_shape(pieces.as_replicas.layout) is not None:
                    found[rank] = pieces.whole(pieces.as_replicas, rank)
        return found

    def _origins(self, held: str) -> dict[int, Array]:
        """By rank, the index in the whole module of each element of one of its parameters."""
        assert self._indices is not None
        arrays = self._seen_by_each_rank(self._indices, Key(START, held))
        return {r: indices_in(torch.tensor(a), self._count).numpy() for r, a in arrays.items()}

    def gather_by_elements(
        self, saved: Sequence[Saved], key: Key, want: Array
    ) -> tuple[Pieces | None, list[int]]:
        """A gradient or a value of a parameter that was found by its elements, as if each rank had
        all of it: what one lacks comes from another. Also the ranks that hold it but have none."""
        start, holding = self._offsets[key.name], set()
        arrays: dict[int, list[tuple[Array, Array]]] = {}  # by rank, flat positions and values
        for held in self.holders[key.name]:
            values = self._seen_by_each_rank(saved, key._replace(name=held))
            for rank, origins in self._origins(held).items():
                own = (origins >= start) & (origins < start + want.size)
                holding |= {rank} if own.any() else set()
                if own.any() and rank in values and values[rank].shape == origins.shape:
                    arrays.setdefault(rank, []).append((origins[own] - start, values[rank][own]))
        common, covered = np.zeros(want.size, want.dtype), np.zeros(want.size, bool)
        for parts in reversed(arrays.values()):
            for at, values_there in parts:
                common[at], covered[at] = values_there, True
        if not covered.all():
            return None, sorted(holding - arrays.keys())
        wholes = {}
        for rank, parts in arrays.items():
            at, given = (np.concatenate(each) for each in zip(*parts, strict=True))
            # Of a rank's several copies of an element, the worst is written last, and so stays.
            order = np.argsort(distances(given, want.ravel()[at]))
            wholes[rank] = common.copy()
            wholes[rank][at[order]] = given[order]
        dtype = self._whole[key.name].dtype
        described = {rank: [SavedPiece("", 0, want.shape, dtype, (rank,))] for rank in wholes}
        pieces = Pieces(described, self._plan.topology.mesh, self._plan.split)
        pieces.arrays = [wholes[rank].reshape(want.shape) for rank in pieces.ranks]
        return pieces, sorted(holding - arrays.keys())

    def replicas_that_part(self, saved: Sequence[Saved], key: Key) -> tuple[int, int] | None:
        """Two ranks that start with the same values of a parameter, but differ in this tensor."""
        starts = self._seen_by_each_rank(self._starts, Key(START, key.name))
        now = self._seen_by_each_rank(saved, key)
        first_with: dict[object, int] = {}
        for rank in sorted(starts.keys() & now.keys()):
            # A constant, such as a bias of zeros, may be cut by hand and still look alike.
            place = self._plan.non_batch_coordinates(rank)
            is_constant = len(np.unique(starts[rank])) <= 1
            mark = (starts[rank].tobytes(), place if is_constant else ())
            first = first_with.setdefault(mark, rank)
            if compare_replicas([now[first], now[rank]], torch.float32).differs:
                return first, rank
        return None


def _flat_values(parameter: torch.Tensor) -> Array:
    return to_array(parameter.detach()).real.ravel()


def _has_values_of_its_indices(
    values: Array, origins: Array, flat: Array, dtype: torch.dtype
) -> bool:
    """Whether a rank's parameter really has the values that its indices promise."""
    if values.shape != origins.shape:
        return False
    promised = to_array(torch.tensor(flat[origins[origins >= 0]]).to(dtype))
    return bool(np.array_equal(values[origins >= 0], promised, equal_nan=True))


def describe_difference(
    key: Key,
    pieces: Pieces,
    reading: Reading,
    expected: Expected,
    comparison: Comparison,
    plan: Plan,
) -> Difference:
    """`comparison` is the comparison of the reading that should have held."""
    if comparison.kind == "replicas":
        shares = _as_shares(key, pieces, reading, expected, plan)
        first, second = (pieces.ranks[index] for index in comparison.pair or (0, 0))
        text = f"ranks {first} and {second} should hold replicas, but disagree"
        return shares or Difference(text, kind="replicas")
    if comparison.kind != "values":
        return Difference(comparison.text, kind=comparison.kind)
    got = pieces.whole(reading)
    multiple = _as_multiple(key, got, expected, plan)
    if multiple:
        return multiple
    if is_reordered(got, expected):
        mend = "See that the pieces are joined in the order in which they were cut."
        return Difference("it has the right values in another order", mend, "order")
    gap = pieces.largest_gap(reading, expected.array)
    if not math.isfinite(gap):
        text = "its values differ" if got.dtype.kind not in "fc" else "it differs in inf or NaN"
        return Difference(text, kind="values")
    share = gap / (largest_value(expected.array) or 1)
    return Difference(f"its largest error is {share:.2g} times its largest value", kind="values")


def _as_shares(
    key: Key, pieces: Pieces, reading: Reading, expected: Expected, plan: Plan
) -> Difference | None:
    """Whether what passes for replicas adds up, or averages, to the right tensor."""
    replicated = [k for k, p in enumerate(reading.layout) if p == R and pieces.mesh[k] > 1]
    for placement, verb in ((SUM, "sum"), (AVERAGE, "average")):
        for k in replicated:
            layout = (*reading.layout[:k], placement, *reading.layout[k + 1 :])
            if pieces.compare(reading._replace(layout=layout), expected).differs:
                continue
            name = plan.dim_name(pieces.dims[k])
            if key.kind != GRADIENT:
                mend = f"Reduce it over {name}." if key.kind == OUTPUT else ""
            elif pieces.dims[k] in plan.split and plan.step:
                mend = (
                    f"This gradient is not reduced over {name}. If it is under fully_shard or "
                    "DistributedDataParallel there, see that the last backward pass runs outside "
                    "no_sync(), and with set_requires_gradient_sync(True)."
                )
            elif pieces.dims[k] in plan.split:
                mend = (
                    "Nothing reduces this gradient over the batch: put the parameter under "
                    f"fully_shard or DistributedDataParallel on {name}, and call it through that."
                )
            elif k >= pieces.free_count:
                mend = (
                    "Its gradient is labelled a replica. Where the parameter leaves DTensor, say that "
                    f"it is partial on {name}: to_local(grad_placements=[Partial()]), or local_map's "
                    "in_grad_placements."
                )
            else:
                mend = (
                    "No placement of the parameter covers that dim, so nothing reduces its gradient "
                    f"there: all-reduce it, or the gradient that reaches the module, over {name}."
                )
            text = f"each rank holds only its own share, and the {verb} over {name} is right"
            return Difference(text, mend, "shares")
    return None


def _as_multiple(key: Key, got: Array, expected: Expected, plan: Plan) -> Difference | None:
    if got.dtype.kind != "f":
        return None
    factor = best_factor(got, expected.array)
    if not is_corrected_by(np.asarray(got / factor), got, expected, 2):
        return None
    text = f"it is {factor:.4g} times what it should be" if got.size > 1 else ""
    mend = ""
    sizes = {plan.world_size: "the number of ranks"}
    sizes |= {n: f"the size of {plan.dim_name(dim)}" for dim, n in enumerate(plan.topology.mesh)}
    for size, meaning in sizes.items():
        if size > 1 and math.isclose(factor, size, rel_tol=0.02):
            text = f"it is {size} times too large, which is {meaning}"
            mend = "Something is summed that should be averaged, or that each rank holds in full."
        elif size > 1 and math.isclose(factor, 1 / size, rel_tol=0.02):
            text = f"it is {size} times too small, which is {meaning}"
    if key.kind == USED_GRADIENT:
        mend = "If the step clips by a norm, that must count each element once over all ranks."
    return Difference(text, mend, "multiple") if text else None


OF_PARAMETERS = (GRADIENT, USED_GRADIENT, PARAMETER)


def with_comparison(
    blank: Compared, comparison: Comparison, want: Array, gap: float, dtype: torch.dtype
) -> Compared:
    """Fills in what the comparison found. `gap` is the largest difference."""
    largest = largest_value(want)
    allowed = max(
        comparison.allowed / (largest or 1), 0 if comparison.differs else plain_tolerance(dtype)[0]
    )
    compared = dataclasses.replace(
        blank, error=gap / (largest or 1), allowed=allowed, largest=largest
    )
    if comparison.differs:
        return with_status(compared, WRONG, comparison.text, comparison.kind)
    if comparison.is_undecided:
        return with_status(compared, UNCHECKED, comparison.text, "undecided")
    if want.size and want.dtype.kind in "fc" and np.isnan(want).all():
        return with_status(compared, UNCHECKED, "it is NaN in the reference too")
    return compared


def with_status(compared: Compared, status: str, why: str, kind: str = "") -> Compared:
    return dataclasses.replace(compared, status=status, difference=Difference(why, kind=kind))


class Comparer:
    """Compares the tensors of one step."""

    def __init__(
        self,
        plan: Plan,
        logs: Sequence[RankLog],
        matcher: ParameterMatcher,
        step: int,
        callers: Mapping[ModuleCall, ModuleCall],
    ) -> None:
        """`callers` are the whole module's, in the order of its calls."""
        self._plan, self._matcher, self._step, self._callers = plan, matcher, step, callers
        self._logs = [log.steps[step] for log in logs]
        self._saved = [log.pieces for log in self._logs]
        self._in_half_precision = half_precision_on_ranks(logs) is not None
        self._is_wrong = False  # whether some result so far is

    def is_result(self, key: Key) -> bool:
        if key.kind not in AT_MODULES:
            return True
        # What the root returns to the user's own step is that step's affair.
        at_root = (INPUT_GRADIENT,) if self._plan.step else (INPUT_GRADIENT, OUTPUT)
        return not key.name and key.kind in at_root

    def compare(
        self, key: Key, expected: Expected | None, meter: NoiseMeter, is_unchanged: bool = False
    ) -> Compared | None:
        """None where there is nothing to compare. `is_unchanged` says that the whole module left
        this buffer, input or parameter alone."""
        blank = Compared(self._step, key, self.is_result(key), OK)
        if expected is None:
            return self._compare_only_on_ranks(blank)
        blank = dataclasses.replace(blank, shape=tuple(expected.tensor.shape))
        match = self._matcher.matches[key.name] if key.kind in OF_PARAMETERS else None
        written_on_ranks = any(key in log.pieces and key not in log.unchanged for log in self._logs)
        is_idle = is_unchanged and not written_on_ranks
        if is_unchanged and key.kind != BUFFER and (is_idle or self._may_cut_in_place(key)):
            return None
        if match and not match.found_by:
            return self._compare_unmatched(blank)
        pieces, lacking = self._pieces(key, expected)
        if is_idle and not (
            pieces and pieces.whole_shape(pieces.as_replicas.layout) == blank.shape
        ):
            return None  # a plan may cut or drop a constant, and the outputs show if that is right
        if lacking or pieces is None:
            return self._compare_missing(blank, expected, lacking)
        compared = self._compare_pieces(blank, pieces, expected, meter)
        # Under the user's own step the root's output is no result, but in float32 it is as telling.
        is_telling = compared.is_result or (key == Key(OUTPUT, "") and not self._in_half_precision)
        self._is_wrong = self._is_wrong or (is_telling and compared.status == WRONG)
        return None if is_idle and self._plan.step and compared.status != OK else compared

    def _may_cut_in_place(self, key: Key) -> bool:
        """Context parallelism does so with the inputs that a step hands to it."""
        return key.kind == WRITTEN_INPUT and self._plan.step is not None

    def _ranks_that_count(self, key: Key) -> list[int]:
        """Under the user's own step, as in a pipeline, a rank need not use every module."""
        everyone = range(self._plan.world_size)
        if key.kind in (*OF_PARAMETERS, BUFFER):
            holders = [rank for rank in everyone if key in self._saved[rank]]
        else:
            holders = list(everyone)
        if not self._plan.step:
            return holders
        if key.kind in OF_PARAMETERS:
            gradient = key._replace(kind=GRADIENT)
            users = [r for r in holders if self._saved[r].get(gradient) or self._calls(r, key)]
        elif key.kind == BUFFER:
            users = [rank for rank in holders if self._calls(rank, key)]
        elif key.kind == WRITTEN_INPUT:
            users = [rank for rank in holders if key not in self._logs[rank].unchanged]
        else:
            users = [rank for rank in holders if self._saved[rank].get(key)]
        # Ranks that differ only in their part of the batch are meant to do the same.
        places = set(map(self._plan.non_batch_coordinates, users))
        return [r for r in holders if self._plan.non_batch_coordinates(r) in places] or holders

    def _calls(self, rank: int, key: Key) -> int:
        return self._logs[rank].calls[key.module]

    def _pieces(self, key: Key, expected: Expected) -> tuple[Pieces | None, list[int]]:
        """The pieces, and the ranks that should have one but do not."""
        if key.kind in OF_PARAMETERS and self._matcher.matches[key.name].found_by == "elements":
            pieces, lacking = self._matcher.gather_by_elements(self._saved, key, expected.array)
            return pieces, [] if pieces and self._plan.step else lacking
        ranks = self._ranks_that_count(key)
        lacking = [rank for rank in ranks if self._saved[rank].get(key) is None]
        if self._plan.step and not self.is_result(key):
            return self._joined_calls(key, expected.tensor.shape), []
        if not self.is_result(key):
            lacking = []  # as for an expert that only some ranks call
        return pieces_of(self._saved, key, self._plan, ranks), lacking

    def _joined_calls(self, key: Key, shape: Sequence[int]) -> Pieces | None:
        """A step may call a module once for each microbatch, and before that to learn shapes. So
        the last calls are joined along dim 0, as many as make up the whole."""
        calls: dict[int, list[SavedPiece]] = {}
        for rank in self._ranks_of_end_stage(key):
            log = self._logs[rank]
            for number in range(log.calls[key.name]):
                piece = log.pieces.get(key._replace(call=number))
                if piece is not None:
                    calls.setdefault(rank, []).append(piece)
        for count in range(max(map(len, calls.values()), default=0), 0, -1):
            last = {rank: pieces[-count:] for rank, pieces in calls.items()}
            if all(can_be_joined([piece.shape for piece in pieces]) for pieces in last.values()):
                pieces = Pieces(last, self._plan.topology.mesh, self._plan.split)
                if pieces.readings(shape):
                    return pieces
        return None

    def _ranks_of_end_stage(self, key: Key) -> list[int]:
        """Each stage of a pipeline may call the same module, with only its own layers inside. Its
        input is then that of the first stage, and its output that of the last."""
        inside = [name for (name, _), caller in self._callers.items() if caller[0] == key.name]
        everyone = list(range(self._plan.world_size))
        if not inside:
            return everyone
        end = inside[-1] if key.kind in (OUTPUT, OUTPUT_GRADIENT) else inside[0]
        return [rank for rank in everyone if self._logs[rank].calls[end]] or everyone

    def _readings(self, key: Key, pieces: Pieces, expected: Expected) -> list[Reading]:
        shape = expected.tensor.shape
        # A result that adds up over the ranks lacks a reduction, unless it is a loss or a metric.
        is_scalar = key.kind in (OUTPUT, LOSS) and shape.numel() == 1
        readings = pieces.readings(shape, with_sums=is_scalar or not self.is_result(key))
        if key.kind in OF_PARAMETERS:
            at_start = self._matcher.matches[key.name].free_placements
            return [
                reading
                for reading in readings
                if all(at_start.get(d, p) == p for d, p in pieces.free_placements(reading).items())
            ]
        if key.kind not in (OUTPUT_GRADIENT, INPUT_GRADIENT):
            return readings
        if self._plan.step and not self.is_result(key):  # each microbatch has a loss of its own
            sizes = [np.linalg.norm(pieces.whole(reading)) for reading in readings]
            wanted = np.linalg.norm(expected.array)
            scales = [best_factor(np.array(wanted), np.array(size)) for size in sizes]
            return [
                Reading(reading.layout, scale)
                for reading, scale in zip(readings, scales, strict=True)
            ]
        # A rank's loss is a mean over its own part of the batch, so its gradients are larger.
        scales = list(dict.fromkeys((1 / self._plan.batch_parts, 1.0)))
        return [Reading(reading.layout, scale) for reading in readings for scale in scales]

    def _compare_pieces(
        self, blank: Compared, pieces: Pieces, expected: Expected, meter: NoiseMeter
    ) -> Compared:
        key, want = blank.key, expected.array
        readings = self._readings(key, pieces, expected)
        if not readings:
            why = (
                f"rank {pieces.ranks[0]} holds the shape {list(pieces.first.shape)}, and no way to "
                f"put the ranks' pieces together gives {list(want.shape)}"
            )
            shown = pieces.shown(None)
            compared = dataclasses.replace(
                blank, placement=shown, error=math.inf, ranks=pieces.ranks
            )
            return with_status(compared, WRONG, why, "shape")
        gaps = {reading: pieces.largest_gap(reading, want) for reading in readings}

        def compare() -> Comparison:
            return pieces.compare(reading, expected)

        # In float32, only a gradient is likely to jump. Once a result is wrong, doubt is moot.
        is_jumpy = PHASES[key.kind] == "backward" or self._in_half_precision
        may_jump = blank.is_result and is_jumpy and not self._is_wrong
        # An average is nearer than the replicas that it is made of, so a sum must be much nearer.
        reading = min(
            readings, key=lambda reading: gaps[reading] * 16 ** len(pieces.summed_dims(reading))
        )
        comparison = compare_with_enough_probes(compare, expected, meter, may_jump)
        if comparison.differs and min(gaps.values()) < gaps[reading]:
            reading = min(readings, key=gaps.__getitem__)
            comparison = compare_with_enough_probes(compare, expected, meter, may_jump)
        may_be_reordered = self._plan.step and not blank.is_result  # by load balancing, say
        if comparison.differs and may_be_reordered:
            for other in readings:
                if is_reordered(pieces.whole(other), expected):
                    compared = dataclasses.replace(blank, placement=pieces.shown(other))
                    return with_status(
                        compared, OK, "it has the right values in another order", "order"
                    )
        if comparison.differs:
            # The loss is a share along the batch's dims; anything else is whole or a slice.
            shares = set(self._plan.split if key.kind == LOSS or not want.ndim else ())
            meant = [
                reading for reading in readings if shares.issuperset(pieces.summed_dims(reading))
            ]
            nearest = min(meant or readings, key=gaps.__getitem__)
            if not blank.is_result and gaps[reading] < gaps[nearest] / 4:
                nearest = reading  # it is a partial sum, though a wrong one
            again = pieces.compare(nearest, expected)
            reading, comparison = (nearest, again) if again.differs else (reading, comparison)
        compared = dataclasses.replace(
            with_comparison(blank, comparison, want, gaps[reading], expected.dtype),
            placement=pieces.shown(reading),
            free_placements=pieces.free_placements(reading),
            scale=reading.scale,
            ranks=pieces.ranks,
        )
        if comparison.is_undecided and is_half_precision(expected.noise().eps):
            return with_status(compared, UNCHECKED, comparison.text, "half precision")
        if comparison.differs:
            how = describe_difference(key, pieces, reading, expected, comparison, self._plan)
            return dataclasses.replace(compared, difference=how)
        return compared

    def _compare_missing(
        self, blank: Compared, expected: Expected, lacking: list[int]
    ) -> Compared | None:
        key = blank.key
        if not blank.is_result:
            why = "it is compiled, or the ranks call it otherwise than the whole module does"
            return with_status(blank, UNCHECKED, why) if key.kind == OUTPUT else None
        if key.kind == BUFFER:
            return with_status(blank, UNCHECKED, "the ranks have no buffer of this name")
        if key.kind == LOSS and len(lacking) == self._plan.world_size:
            return with_status(blank, UNCHECKED, "no rank returns it")
        is_gradient = key.kind in (GRADIENT, USED_GRADIENT, INPUT_GRADIENT)
        if is_gradient and not expected.tensor.any():
            pieces = pieces_of(self._saved, key, self._plan)
            if pieces is None or not any(array.any() for array in pieces.arrays):
                return blank  # no gradient is as good as zeros
        why = f"there is none on {listed_ranks(lacking) if lacking else 'the ranks'}"
        if key.kind == GRADIENT and lacking:
            idle = [rank for rank in lacking if not self._calls(rank, key)]
            module = f"`{key.module}`"
            if not key.module or not any(self._logs[rank].calls for rank in lacking):
                module = ""  # the root has no hook, nor has a compiled module
            if module and not idle:
                why += f", though {module} was called there"
            elif module:
                why += f", and {listed_ranks(idle)} never called {module}"
        return with_status(
            dataclasses.replace(blank, error=math.inf, ranks=lacking), WRONG, why, "missing"
        )

    def _compare_only_on_ranks(self, blank: Compared) -> Compared | None:
        key, names = blank.key, [blank.key.name]
        if key.kind in OF_PARAMETERS and key.name in self._matcher.matches:
            if self._matcher.matches[key.name].found_by == "elements":
                zeros = np.zeros(self._matcher.matches[key.name].shape)
                pieces, _ = self._matcher.gather_by_elements(self._saved, key, zeros)
                arrays, names = pieces.arrays if pieces else [], []
                if not any(array.any() for array in arrays):
                    return None
        elif key.kind in OF_PARAMETERS:
            return (
                self._compare_unmatched(blank) if pieces_of(self._saved, key, self._plan) else None
            )
        elif key.kind in (OUTPUT, LOSS):
            return with_status(blank, UNCHECKED, "only the ranks return it")
        held = (saved.get(key) for saved in self._saved)
        if names and not any(piece is not None and piece.load().any() for piece in held):
            return None
        return with_status(blank, WRONG, "the whole module has none, but the ranks do", "missing")

    def _compare_unmatched(self, blank: Compared) -> Compared:
        """With nothing to compare it with, its replicas must at least agree."""
        pair = self._matcher.replicas_that_part(self._saved, blank.key)
        if pair:
            why = f"ranks {pair[0]} and {pair[1]} start with the same values, but disagree on this"
            return with_status(dataclasses.replace(blank, ranks=pair), WRONG, why, "replicas")
        if blank.key.name in self._matcher.matches:
            return with_status(blank, UNCHECKED, "the ranks' parameters do not hold its elements")
        return with_status(blank, UNCHECKED, "the whole module has no such parameter")

    def as_ranks_have_it(self, compared: Compared, like: torch.Tensor) -> torch.Tensor | None:
        """A gradient or a parameter that is not wrong, as the whole module would hold it."""
        if compared.status == WRONG or not compared.ranks:
            return None
        expected = Expected(like.detach())
        pieces, _ = self._pieces(compared.key, expected)
        assert pieces is not None
        return to_tensor(pieces.whole(pieces.reading_with(compared.free_placements)), like)


def can_be_joined(shapes: Sequence[Sequence[int]]) -> bool:
    """Whether tensors of these shapes can be concatenated along dim 0."""
    return len(shapes) == 1 or all(len(s) and s[1:] == shapes[0][1:] for s in shapes)
