"""Comparing each tensor that the ranks noted with the whole module's."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..compare.agree import largest
from ..placements.pieces import Array, to_array, to_tensor
from .differences import Difference, difference
from .noise import Noise
from .on_ranks import Ranks
from .plan import Plan
from .readings import Pieces, Reading, Tolerance
from .training import (
    BUFFER,
    GRADIENT,
    INPUT_GRADIENT,
    LOSS,
    OUTPUT,
    OUTPUT_GRADIENT,
    PARAMETER,
    USED_GRADIENT,
    Key,
)

OK, WRONG, UNCHECKED = "ok", "wrong", "unchecked"
_OF_PARAMETERS = (GRADIENT, USED_GRADIENT, PARAMETER)
CHANGED = "parallelize changes its values"
ZERO = "its gradient is zero, so a missing reduction would not show"
_NONE = Difference("")


@dataclass(frozen=True)
class Compared:
    step: int
    key: Key
    status: str
    shape: tuple[int, ...] = ()
    placement: str = ""
    error: float = math.nan  # the largest difference, against the largest value
    allowed: float = math.nan  # in the same measure
    difference: Difference = _NONE  # or why it is unchecked
    reading: Reading | None = None
    tolerance: Tolerance | None = None
    local_bytes: int = 0
    random: bool = False  # it is wrong only in the run that kept its randomness

    @property
    def is_result(self) -> bool:
        """Whether it leaves the model. The tensors inside only tell where a wrong one began."""
        return self.key.what in (LOSS, BUFFER, *_OF_PARAMETERS) or (
            self.key.what in (OUTPUT, INPUT_GRADIENT) and not self.key.name
        )

    def but(self, status: str, why: str) -> "Compared":
        return dataclasses.replace(self, status=status, difference=Difference(why))


def _order(got: Array, want: Array) -> Array | None:
    """If `got` is `want` reordered: each element's flat position in that, or -1 where values repeat."""
    ours, theirs = np.argsort(got, None), np.argsort(want, None)
    values, counts = np.unique(got, return_counts=True)
    if not np.array_equal(got.ravel()[ours], want.ravel()[theirs]) or len(values) < 0.9 * got.size:
        return None
    order = np.empty(got.size, dtype=int)
    order[ours] = theirs
    return np.where(np.isin(got, values[counts > 1]), -1, order.reshape(want.shape))


class Comparer:
    def __init__(
        self, plan: Plan, ranks: Ranks, noise: Noise, start: Mapping[Key, torch.Tensor]
    ) -> None:
        self._plan, self._ranks, self._noise = plan, ranks, noise
        self.orders: dict[str, Array] = {}  # of the parameters that parallelize has reordered
        self.starts = {key.name: self._start(key, tensor) for key, tensor in start.items()}

    def _pieces(self, step: int, key: Key, ranks: Ranks | None = None) -> Pieces | None:
        held = [
            h
            for h in (ranks or self._ranks).held(step, key)
            if h and h.local.layout == torch.strided
        ]
        complete = len(held) == len(self._ranks.diaries)
        return Pieces(held, self._plan.topology.mesh, self._plan.split) if complete else None

    def _start(self, key: Key, tensor: torch.Tensor) -> Compared:
        """A parameter's first values tell how the ranks share it."""
        pieces, made = self._pieces(0, key), Compared(0, key, OK, tuple(tensor.shape))
        if pieces is None:
            return made.but(UNCHECKED, "not every rank has a parameter of this name")
        want, dtype = to_array(tensor), pieces.first.dtype
        same = Tolerance(torch.finfo(dtype).eps if dtype.is_floating_point else 0, 0)
        plain = [reading for reading in pieces.readings(made.shape) if reading.is_plain]
        reading = next((each for each in plain if not pieces.failure(each, want, same)), None)
        for each in plain if reading is None else ():
            if (order := _order(pieces.whole(each), want)) is not None:
                reading, self.orders[key.name] = each, order
                break
        if reading is None and plain and (pieces.first.placed or pieces.first.shape == made.shape):
            # Other values are no reason to look away from a DTensor or a replica.
            reading, made = plain[0], made.but(OK, CHANGED)
        made = dataclasses.replace(
            made,
            placement=pieces.shown(reading),
            reading=reading,
            local_bytes=pieces.first.local.nbytes,
        )
        return (
            made
            if reading
            else made.but(
                UNCHECKED, "the ranks' pieces do not make up the whole module's parameter"
            )
        )

    def _readings(self, key: Key, pieces: Pieces, shape: Sequence[int]) -> list[Reading]:
        # A rank's loss is a mean over its own part of the batch, so its gradients are larger.
        batches = self._plan.batches if key.what in (OUTPUT_GRADIENT, INPUT_GRADIENT) else 1
        readings = pieces.readings(shape, list(dict.fromkeys((1 / batches, 1))))
        if key.what in _OF_PARAMETERS and (start := self.starts[key.name].reading):
            own = dict(start.free)
            return [
                r for r in readings if r.is_plain and all(own.get(dim, p) == p for dim, p in r.free)
            ]
        if key.what == BUFFER or (key.what == INPUT_GRADIENT and not key.name):
            return [reading for reading in readings if reading.is_plain]
        return readings

    def compare(self, step: int, key: Key, tensor: torch.Tensor | None) -> Compared | None:
        """None where there is nothing to compare on either side."""
        if key.what in _OF_PARAMETERS and self.starts[key.name].status != OK:
            return dataclasses.replace(self.starts[key.name], step=step, key=key)
        if tensor is not None and tensor.layout != torch.strided:
            return Compared(step, key, UNCHECKED, difference=Difference("it is sparse"))
        if (pieces := self._pieces(step, key)) is None or tensor is None:
            return self._absent(step, key, tensor)
        want = to_array(tensor)
        tolerance, readings = (
            self._noise.tolerance(step, key, want),
            self._readings(key, pieces, want.shape),
        )
        if (
            key.what in _OF_PARAMETERS
            and readings
            and (order := self.orders.get(key.name)) is not None
        ):
            want = np.where(order < 0, pieces.whole(readings[0]), want.ravel()[order])
        size = largest(want)
        allowed = tolerance.relative + (tolerance.noise / size if size else 0)
        made = Compared(step, key, OK, want.shape, allowed=allowed, tolerance=tolerance)
        if reading := next((r for r in readings if not pieces.failure(r, want, tolerance)), None):
            made = dataclasses.replace(
                made,
                placement=pieces.shown(reading),
                error=pieces.error(reading, want),
                reading=reading,
            )
            if want.size and want.dtype.kind == "f" and np.isnan(want).all():
                return made.but(UNCHECKED, "it is NaN in the whole module too")
            if key.what == GRADIENT and want.size and not want.any():
                return made.but(OK, ZERO)
            swamped = size and tolerance.noise > size / 2
            return (
                made.but(UNCHECKED, "rounding alone changes it as much as a fault would")
                if swamped
                else made
            )
        # The loss is a share along the batch's dims; anything else is meant to be whole or a slice.
        shares = self._plan.split if key.what == LOSS else ()
        meant = [r for r in readings if all(not p.is_partial or dim in shares for dim, p in r.free)]
        nearest = min(meant or readings, key=lambda r: pieces.error(r, want), default=None)
        failure = nearest and pieces.failure(nearest, want, tolerance)
        error = failure.gap / (size or 1) if failure else math.inf
        how = difference(key, pieces, nearest, want, tolerance, self._plan)
        return dataclasses.replace(
            made,
            status=WRONG,
            placement=pieces.shown(nearest),
            error=error,
            difference=how,
            reading=nearest,
        )

    def _absent(self, step: int, key: Key, tensor: torch.Tensor | None) -> Compared | None:
        held = self._ranks.held(step, key)
        made = Compared(step, key, WRONG, () if tensor is None else tuple(tensor.shape))
        if tensor is None:
            some = any(each is not None and each.local.any() for each in held)
            return made.but(WRONG, "the whole module has none, but the ranks do") if some else None
        if key.what == BUFFER:
            return made.but(UNCHECKED, "some rank has no buffer of this name")
        if made.is_result and None in held and tensor.any():
            return dataclasses.replace(
                made.but(WRONG, f"rank {held.index(None)} has none"), error=math.inf
            )
        return (
            made.but(UNCHECKED, "it is not called, or is compiled, on some rank")
            if key.what == OUTPUT
            else None
        )

    def assembled(self, found: Compared, like: torch.Tensor) -> torch.Tensor | None:
        """The ranks' gradient as the whole module would hold it."""
        pieces = self._pieces(found.step, found.key)
        if (
            pieces is None
            or found.reading is None
            or found.status == WRONG
            or found.key.name in self.orders
        ):
            return None
        return to_tensor(pieces.whole(found.reading), like)

    def with_randomness(self, found: Compared, ranks: Ranks) -> Compared:
        """Ranks that held replicas without randomness must still hold replicas with it."""
        pieces, reading = self._pieces(found.step, found.key, ranks), found.reading
        if not (pieces and reading and found.tolerance and found.status == OK):
            return found
        if reading._replace(scale=1) not in pieces.readings(found.shape):
            return found
        whole = pieces.whole(reading)
        failure = pieces.failure(reading, whole, found.tolerance)
        if not (failure and failure.kind == "replicas"):
            return found
        how = Difference(
            "ranks that should hold replicas disagree, as they draw different random numbers",
            "Where ranks hold the same activations, their generators must be in the same state.",
        )
        return dataclasses.replace(
            found,
            status=WRONG,
            difference=how,
            random=True,
            error=failure.gap / (largest(whole) or 1),
        )
