"""The results of a call on whole tensors, ready to be compared with what ranks make of pieces."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import torch

from ..calls.facts import is_inexact
from ..errors import Refused, attempt
from ..placements.notation import Layout, Mesh, partial
from ..placements.pieces import assemble, local_shapes, to_array, to_tensor
from .arrays import Comparison, Expected, typical_magnitude
from .noise import PROBES, NoiseMeter, Results, is_half_precision

Tensors = Sequence[torch.Tensor]
Summands = Mapping[int, torch.Tensor]  # `largest_summands` of each input that is held as a sum


def largest_summands(
    pieces: Tensors, layout: Layout, mesh: Mesh, whole: torch.Tensor
) -> torch.Tensor | None:
    """For a tensor that is held as a sum, the largest piece of each element; else None."""
    if not any(p.op in ("sum", "avg") for p in layout) or whole.dtype == torch.bool:
        return None
    if local_shapes(whole.shape, layout, mesh) != tuple(piece.shape for piece in pieces):
        return None
    arrays = list(map(to_array, pieces))
    lowest, highest = (
        assemble(arrays, tuple(partial(op) if p.is_partial else p for p in layout), mesh)
        for op in ("min", "max")
    )
    return to_tensor(np.where(np.abs(lowest) > np.abs(highest), lowest, highest), whole)


def _size(tensor: torch.Tensor) -> float:
    return 0.0 if tensor.dtype == torch.bool else typical_magnitude(to_array(tensor))


class Reference:
    """What a call gives on whole tensors. Noise is measured when a comparison needs it."""

    def __init__(
        self,
        call: Callable[[Tensors], Results],
        tensors: Tensors,
        results: Results,
        probes: int = PROBES,
        of_long_sums: bool = False,
    ) -> None:
        """`results` is what `call(tensors)` gives. The call must leave its tensors as they are."""
        self._call, self._tensors, self._results, self._probes = call, tensors, results, probes
        self._of_long_sums = of_long_sums
        self._size = functools.cache(_size)  # which also keeps each tensor's `id` its own
        self._meter = self._meter_on(tensors, results)
        self.expected = self._expected(tensors, None)
        self._beside_summands: dict[Hashable, dict[Hashable, Expected]] = {}

    def _meter_on(self, tensors: Tensors, results: Results) -> NoiseMeter:
        # Some answers, such as an eigenvector's sign, change with the memory layout too.
        call = self._call
        return NoiseMeter(lambda: call([t.contiguous() for t in tensors]), results, self._probes)

    def _expected(self, tensors: Tensors, other: NoiseMeter | None) -> dict[Hashable, Expected]:
        size = self._size

        def scale() -> float:
            # Large inputs must not lift the ceiling of a result that is bounded, as a cosine is.
            return min(max(map(size, tensors), default=0.0), 1.0)

        return {
            key: Expected(
                tensor, self._meter, key, scale, other_meter=other, of_long_sums=self._of_long_sums
            )
            for key, tensor in self._results.items()
        }

    def compare(
        self,
        key: Hashable,
        compare: Callable[[Expected], Comparison],
        summands: Callable[[], Summands],
    ) -> Comparison:
        """Compare the ranks' version of one result by means of `compare`.

        Ranks that work on the pieces of a sum round at the size of those pieces, which can dwarf
        the whole. A difference that this might explain is weighed again, with the noise that the
        reference has on values of that size.
        """
        found = compare(self.expected[key])
        if found.agrees or found.kind not in ("values", "replicas"):
            return found
        largest = summands() if is_inexact(self.expected[key].dtype) else {}
        if not largest:
            return found
        if found.differs and not found.slight and self.is_gross(found.gap, key, largest):
            return found
        return compare(self._expected_beside(largest)[key])

    def is_gross(self, gap: float, key: Hashable, summands: Summands, added: float = 0.0) -> bool:
        """Whether a gap is beyond doubt, however the ranks round at the size of their pieces.
        `added` is the total size of the result's own pieces, if those were added up."""
        expected = self.expected[key]
        bound = expected.gross_bound(gap, added)
        if not bound < gap < math.inf:
            return False
        noise, eps = expected.rough_noise
        for i, largest in summands.items():
            size = self._size(largest)
            if gap <= bound * size / max(self._size(self._tensors[i]), 1e-300):
                return False
            if not noise and gap <= math.sqrt(eps) * size:  # the whole is exact by chance
                return False
        return True

    def _expected_beside(self, summands: Summands) -> dict[Hashable, Expected]:
        name = tuple([(i, id(tensor)) for i, tensor in summands.items()])
        if name not in self._beside_summands:
            tensors = [summands.get(i, whole) for i, whole in enumerate(self._tensors)]
            results = attempt(self._call, tensors)
            if isinstance(results, Refused):  # then no rank can have worked on such pieces
                return self.expected
            meter = self._meter_on(tensors, results)
            self._beside_summands[name] = self._expected(tensors, meter)
        return self._beside_summands[name]


_FEW_PROBES, _MANY_PROBES = 2, 3 * PROBES


def compare_with_enough_probes(
    compare: Callable[[], Comparison], expected: Expected, meter: NoiseMeter, may_jump: bool
) -> Comparison:
    """A few probes are enough to see agreement. `may_jump` says that rounding may have crossed a
    kink of relu, or sent a token to another expert, which only some of many probes repeat."""
    meter.probes = _FEW_PROBES
    found = compare()
    meter.probes = PROBES
    if not found.agrees:
        found = compare()
    if may_jump and found.differs and found.kind == "values":
        is_half = is_half_precision(expected.noise(1).eps)
        if is_half or found.gap < expected.largest / 4:
            expected.measure_again(_MANY_PROBES)
            found = compare()
    return found
