"""Finding each of the whole module's parameters among the ranks', whatever the plan did to it.

Most are found by name. A renamed, fused, padded or reordered one is found by its elements: the
plan is applied to a module whose parameters hold their own indices.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..compare.noise import distances
from ..compare.pieces import compare_replicas
from ..placements.pieces import Array, to_array
from .on_ranks import RankLog
from .pieces import Pieces, Reading, SavedPiece
from .plan import Plan
from .portable import indices_in
from .training import START, Key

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
        self._plan, self._starts, self._whole = plan, [log.start for log in logs], whole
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
        covered, reordered = np.zeros(self._count, bool), set()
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
        key, none = Key(START, held), np.zeros(0, int)
        values, origins = self._seen_by_each_rank(self._starts, key), self._origins(held)
        pieces = pieces_of(self._starts, key, self._plan)
        if pieces is None or origins.keys() != values.keys():
            return none
        if not all(_holds(values[r], origins[r], flat, pieces.first.dtype) for r in origins):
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
            place = self._plan.place_beside_the_batch(rank)
            is_constant = len(np.unique(starts[rank])) <= 1
            mark = (starts[rank].tobytes(), place if is_constant else ())
            first = first_with.setdefault(mark, rank)
            if compare_replicas([now[first], now[rank]], torch.float32).differs:
                return first, rank
        return None


def _flat_values(parameter: torch.Tensor) -> Array:
    return to_array(parameter.detach()).real.ravel()


def _holds(values: Array, origins: Array, flat: Array, dtype: torch.dtype) -> bool:
    """Whether a rank's parameter really has the values that its indices promise."""
    if values.shape != origins.shape:
        return False
    promised = to_array(torch.tensor(flat[origins[origins >= 0]]).to(dtype))
    return bool(np.array_equal(values[origins >= 0], promised, equal_nan=True))
