"""Measuring how far rounding alone can move each result of a reference.

The reference runs again as if every op had rounded in another way.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..calls.copies import is_dense, overlaps
from ..calls.facts import facts_of, is_inexact
from ..errors import Refused, attempt
from ..placements.pieces import Array, to_array, wide_dtype
from ..torchapi import schemas
from ..torchapi.convert import has_dtensor
from ..torchapi.modes import Mode, is_symbolic
from ..torchapi.schemas import Overload
from ..torchapi.trees import Args, Kwargs, Tree, leaves, replace, tensors_in

# Float64 has nothing wider in which to see its own rounding, so it counts as 64 times as coarse.
_FINEST_EPS = 64 * torch.finfo(torch.float64).eps
_COLLECTIVES = ("c10d", "_c10d_functional", "_dtensor", "fsdp")
MASK_FILL = -1000.0  # a tensor's lowest value is taken for a mask's, if it is below this
PROBES = 8  # the margins of a comparison are safe from this many on

Results = Mapping[Any, torch.Tensor]  # by any key that can be hashed


@functools.cache
def eps_of(dtype: torch.dtype) -> float:
    """The relative size of one rounding step in this dtype, but at least `_FINEST_EPS`; 0 for an
    exact dtype."""
    if not is_inexact(dtype):
        return 0.0
    return max(torch.finfo(dtype).eps, _FINEST_EPS)


def _holds_floats(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if not is_inexact(value.dtype) or value.dtype.itemsize == 1:  # float8 has no arithmetic
        return False
    return is_dense(value) and value.numel() > 0 and not is_symbolic(value)


def _real_parts(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor


def _is_integer_valued(tensor: torch.Tensor) -> bool:
    return not _real_parts(tensor).frac().nan_to_num_(0).any()


def _narrows(output: torch.Tensor, floats: Sequence[torch.Tensor]) -> bool:
    """Whether the output has a coarser dtype than its inputs, and may have been rounded to fit.
    Whole numbers fit as long as they are small."""
    eps = eps_of(output.dtype)
    if eps <= min((eps_of(t.dtype) for t in floats), default=1.0):
        return False
    sizes = _magnitudes(output)
    return not all(map(_is_integer_valued, [output, *floats])) or bool((sizes >= 2 / eps).any())


def _written_by(op: schemas.Overload, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    names = facts_of(op).written
    if not names:
        return []
    named = schemas.named_arguments(op, args, kwargs)
    return tensors_in([named[name] for name in names])


def _only_copies(op: schemas.Overload, given: Sequence[torch.Tensor], kwargs: Kwargs) -> bool:
    """Whether it copies without changing the dtype. `_needs_no_rounding` would find that too, but
    slowly on a model's weights."""
    dtypes = {tensor.dtype for tensor in given} | ({kwargs.get("dtype")} - {None})
    copies = facts_of(op).copies or op is torch.ops.aten.copy_.default
    return copies and len(dtypes) == 1


def _counts_exactly(
    op: schemas.Overload, floats: Sequence[torch.Tensor], numbers: Sequence[float], result: Tree
) -> bool:
    """Whether the call is arithmetic on whole numbers, such as `1 - mask` or `mask.cumsum(1)`."""
    adds_up = facts_of(op).adds_up
    if not (adds_up or facts_of(op).pointwise or facts_of(op).copies):
        return False
    if any(number % 1 > 0 for number in numbers) or not all(
        map(_is_integer_valued, [result, *floats])
    ):
        return False
    return not adds_up or all(t.abs().sum() * eps_of(result.dtype) < 1 for t in floats)


def _needs_no_rounding(
    result: torch.Tensor, given: Sequence[torch.Tensor], numbers: Sequence[float]
) -> bool:
    """Whether each element is a whole number, or is one of the call's values but for its sign."""
    sizes = _magnitudes(result)
    sizes = sizes[np.isfinite(sizes)]
    sizes = sizes[(np.floor(sizes) != sizes) | (sizes > 2**24)]
    if not sizes.size:
        return True
    known = np.concatenate([*map(_magnitudes, given), np.abs(numbers)])
    # One element gives nearly every computed result away, and spares the search.
    return bool((known == sizes[0]).any() and np.isin(sizes, known).all())


def _magnitudes(tensor: torch.Tensor) -> Array:
    return np.abs(to_array(_real_parts(tensor))).ravel()


class DisturbRounding(Mode):
    """Disturbs the result of each aten call that rounds, and notes which dtypes reach which
    tensors."""

    supports_higher_order_operators = True

    def __init__(self, seed: int, coarsest: torch.dtype = torch.float64) -> None:
        """Every op rounds at least as coarsely as it would in the dtype `coarsest`."""
        super().__init__()
        self._least_eps = eps_of(coarsest)
        self._generator = torch.Generator().manual_seed(seed)
        self._eps_by_storage: dict[int, float] = {}
        self._eps_of_numbers = 0.0  # of values that were read into Python, and may go anywhere
        self.roundings = 0  # how many results have been disturbed
        self.coarsest_eps = 0.0  # the coarsest rounding step among them

    def _eps(self, tensor: torch.Tensor) -> float:
        return max(eps_of(tensor.dtype), self._least_eps)

    def eps_reaching(self, tensor: torch.Tensor) -> float:
        """The coarsest rounding step on the way to this tensor, or 0 if nothing was rounded."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not is_dense(tensor):
            return self.coarsest_eps
        own = self._eps_by_storage.get(tensor.untyped_storage().data_ptr(), 0.0)
        return max(own, self._eps_of_numbers)

    def __torch_dispatch__(
        self, op: Overload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if has_dtensor(types):
            return NotImplemented  # DTensor then makes the call on its local tensors
        if types or not schemas.is_overload(op) or facts_of(op).aliases:
            return op(*args, **kwargs)
        if op.namespace in _COLLECTIVES:  # they must not be made twice
            return op(*args, **kwargs)
        given = tensors_in((args, kwargs))
        inherited = max(map(self.eps_reaching, given), default=0.0)
        is_exact = facts_of(op).never_rounds or _only_copies(op, given, kwargs)
        rounded: dict[int, float] = {}
        if not given or facts_of(op).allocates or is_exact:
            result = op(*args, **kwargs)
        else:
            result, rounded = self._call(op, args, kwargs, given)
        made = [*tensors_in(result), *_written_by(op, args, kwargs)]
        for tensor in made:
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense(tensor):
                eps = max(inherited, rounded.get(id(tensor), 0.0))
                self._eps_by_storage[tensor.untyped_storage().data_ptr()] = eps
        if not made:
            self._eps_of_numbers = max(self._eps_of_numbers, inherited)
        return result

    def _call(
        self, op: schemas.Overload, args: Args, kwargs: Kwargs, given: Sequence[torch.Tensor]
    ) -> tuple[Tree, dict[int, float]]:
        """The result, and by the `id` of each tensor in it the rounding step that it got."""
        kernel = schemas.python_kernel(op, given[0].device.type)
        if kernel is not None:  # a custom op has casts and constants of its own
            before = self.roundings
            with self:
                result = kernel(*args, **kwargs)
            if self.roundings > before:
                return result, {id(t): self.eps_reaching(t) for t in tensors_in(result)}

        # The call may write to its inputs, so they are copied first.
        originals = replace((args, kwargs), torch.Tensor, self._copy_if_written(op, args, kwargs))
        may_draw = schemas.has_tag(op, "nondeterministic_seeded")
        state = torch.get_rng_state() if may_draw else None
        result = op(*args, **kwargs)
        if state is not None and not torch.equal(state, torch.get_rng_state()):
            return result, {}
        if may_draw and (kwargs.get("generator") or not given[0].is_cpu):
            return result, {}
        outputs = [*tensors_in(result), *_written_by(op, args, kwargs)]
        if not any(map(_holds_floats, outputs)):
            return result, {}
        return result, self._disturb_outputs(op, originals, outputs)

    def _copy_if_written(
        self, op: schemas.Overload, args: Args, kwargs: Kwargs
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        written = set(map(id, _written_by(op, args, kwargs)))
        return lambda tensor: tensor.clone() if id(tensor) in written else tensor

    def _disturb_outputs(
        self, op: schemas.Overload, arguments: Tree, outputs: Sequence[torch.Tensor]
    ) -> dict[int, float]:
        floats = list(filter(_holds_floats, tensors_in(arguments)))
        numbers = [leaf for leaf in leaves(arguments) if type(leaf) is float]
        is_exact = len(outputs) == 1 and _counts_exactly(op, floats, numbers, outputs[0])
        if is_exact and not _narrows(outputs[0], floats):
            return {}
        disturbed_inputs, others = self._call_on_disturbed_inputs(op, arguments)
        rounded: dict[int, float] = {}
        for output, other in zip(outputs, others, strict=False):
            if not _holds_floats(output) or id(output) in rounded or overlaps(output):
                continue
            if other.shape != output.shape:  # as for `unique`, which only selects
                continue
            eps = self._eps(output)
            if not _narrows(output, floats) and _needs_no_rounding(
                other, disturbed_inputs, numbers
            ):
                continue
            plain = output.to(wide_dtype(output.dtype))
            other = other.to(plain.dtype)
            if facts_of(op).pointwise and len(outputs) <= 2:
                other = _without_jumps(other, plain, floats, eps)
            other = other * self._factors(plain, eps / 2)
            # Beside the largest float, a step up is no news.
            overflows = ~other.to(output.dtype).isfinite() & output.isfinite()
            output.copy_(torch.where(overflows, plain, other))
            rounded[id(output)] = eps
            self.roundings += 1
            self.coarsest_eps = max(self.coarsest_eps, eps)
        return rounded

    def _call_on_disturbed_inputs(
        self, op: schemas.Overload, arguments: Tree
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The disturbed inputs, and the outputs that they give."""
        if op.namespace == "aten":
            try:
                args, kwargs = replace(arguments, (torch.Tensor, torch.dtype), self._disturbed_wide)
                return self._outputs(op, args, kwargs)
            except (RuntimeError, TypeError):
                pass  # The op has no float64 kernel. If that was not the cause, it raises again.
        args, kwargs = replace(arguments, torch.Tensor, self._disturbed_in_own_dtype)
        return self._outputs(op, args, kwargs)

    def _outputs(
        self, op: schemas.Overload, args: Args, kwargs: Kwargs
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        kept = replace((args, kwargs), torch.Tensor, self._copy_if_written(op, args, kwargs))
        result = op(*args, **kwargs)
        outputs = [*tensors_in(result), *_written_by(op, args, kwargs)]
        return list(filter(_holds_floats, tensors_in(kept))), outputs

    def _disturbed_wide(self, value: torch.Tensor | torch.dtype) -> torch.Tensor | torch.dtype:
        if isinstance(value, torch.dtype):
            return wide_dtype(value)
        if not _holds_floats(value):
            return value.to(wide_dtype(value.dtype))
        return self._disturbed(value, self._eps(value) / 2)

    def _disturbed_in_own_dtype(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _holds_floats(tensor):
            return tensor
        moved = self._disturbed(tensor, 2 * self._eps(tensor)).to(tensor.dtype)
        return torch.where(moved.isfinite(), moved, tensor)

    def _disturbed(self, tensor: torch.Tensor, reach: float) -> torch.Tensor:
        wide = tensor.to(wide_dtype(tensor.dtype))
        moved = (wide * self._factors(wide, reach)).contiguous()
        if wide.is_complex():
            return moved
        # A probability or a cosine must stay in its op's domain.
        return torch.where(wide.abs() <= 1, moved.clamp(-1, 1), moved)

    def _factors(self, tensor: torch.Tensor, reach: float) -> torch.Tensor:
        """Random numbers within `reach` of 1, and exactly 1 where a mask's fill stands."""
        factors = torch.empty(tensor.shape, dtype=torch.float64)
        factors = factors.uniform_(1 - reach, 1 + reach, generator=self._generator)
        factors = factors.to(tensor.device)
        if tensor.is_complex():
            return factors * torch.exp(1j * (factors.flatten().flip(0).view(tensor.shape) - 1))
        lowest = float(tensor.min())
        if lowest < MASK_FILL and tensor.numel() > 1:
            factors[tensor == lowest] = 1
        return factors


def _without_jumps(
    other: torch.Tensor, plain: torch.Tensor, inputs: Sequence[torch.Tensor], eps: float
) -> torch.Tensor:
    """A pointwise op rounds at the size of the numbers that it meets. A larger change is a jump,
    as of `remainder`, which equal inputs do not make."""
    size = plain.abs()
    for tensor in inputs:
        pairs = zip(reversed(tensor.shape), reversed(plain.shape), strict=False)
        if tensor.ndim <= plain.ndim and all(own in (1, whole) for own, whole in pairs):
            size = torch.maximum(size, tensor.abs().to(size))
    change = other - plain
    within = change * (2 * eps * size / change.abs()).clamp(max=1)
    return torch.where(within.isfinite(), plain + within, plain)


@dataclass(frozen=True)
class Noise:
    """How one result of the reference moves when its ops round in other ways."""

    rms_change: Array  # by element; inf where there is no telling
    eps: float  # the coarsest rounding step on the way to it; 0 if nothing rounds
    rms_scale_error: float  # of the change in its overall scale, as a fraction
    unmeasured: str = ""  # why no element can be judged, if the disturbed reference failed


def ordinary_elements(values: Array) -> Array:
    """By element, whether it is finite, not zero, and not as large as the fill of a mask."""
    sizes = np.abs(values)
    usable = np.asarray(np.isfinite(sizes) & (sizes > 0))
    if not usable.any():
        return usable
    return np.asarray(usable & (sizes / 2**10 <= np.quantile(sizes[usable], 0.25)))


def scale_error(got: Array, want: Array) -> float:
    """By what fraction `got` is larger than `want` overall. Rounding has no such bias."""
    if want.dtype.kind not in "fc":
        return 0.0
    usable = ordinary_elements(want) & np.isfinite(got)
    if not usable.any():
        return 0.0
    unit = np.abs(want[usable]).max()
    want, got = want[usable] / unit, got[usable] / unit
    return float(np.vdot(want, got - want).real / np.vdot(want, want).real)


class NoiseMeter:
    """Reruns a reference under `DisturbRounding`, when a comparison first needs to know its noise.

    `run` repeats the reference from its start and returns its results. `reference` holds the same
    results from an undisturbed run. The code under test plays no part. `coarsest` is for code
    under test that is meant to compute in a lower precision than the reference does.
    """

    def __init__(
        self,
        run: Callable[[], Results],
        reference: Results,
        probes: int = PROBES,
        coarsest: torch.dtype = torch.float64,
    ) -> None:
        self._run, self._reference, self._coarsest = run, reference, coarsest
        self.probes = probes  # raise it to measure more closely
        self._probes_made = 0
        self._changes: dict[
            Hashable, Array
        ] = {}  # roots of sums of squares, as are the scale errors
        self._scale_errors: dict[Hashable, float] = {}
        self._eps: dict[Hashable, float] = {}
        self._unmeasured: dict[Hashable, str] = {}
        self._any_op_rounds = False

    def noise(self, key: Hashable, probes: int | None = None) -> Noise:
        """The noise of one result, from at least `probes` disturbed runs."""
        self._probe_up_to(probes or self.probes)
        eps = self._eps.get(key, 0.0)
        if key in self._unmeasured:
            moved = np.full(self._reference[key].shape, math.inf)
            return Noise(moved, eps, math.inf, self._unmeasured[key])
        root = math.sqrt(self._probes_made)
        return Noise(
            np.asarray(self._changes[key] / root, np.float64), eps, self._scale_errors[key] / root
        )

    def _probe_up_to(self, count: int) -> None:
        # Where the first run rounds nothing, the others would be the same.
        while self._probes_made < count and (self._any_op_rounds or not self._probes_made):
            self._probe()
            self._probes_made += 1

    def _probe(self) -> None:
        mode = DisturbRounding(self._probes_made, self._coarsest)
        with mode:
            results = attempt(self._run)
        if isinstance(results, Refused):  # as where an op's domain ends at these values
            why = f"within a rounding error of these values, the reference raises {results.why}"
            self._unmeasured = dict.fromkeys(self._reference, why)
            self._any_op_rounds = True
            return
        self._any_op_rounds = self._any_op_rounds or mode.roundings > 0
        for key, plain in self._reference.items():
            disturbed = results.get(key)
            if disturbed is None or disturbed.shape != plain.shape:
                self._unmeasured[key] = "the result's shape changes with rounding"
                continue
            moved, undisturbed = to_array(disturbed), to_array(plain)
            eps = mode.eps_reaching(disturbed)
            if not eps and distances(moved, undisturbed).any():  # by way of NumPy or a list
                eps = mode.coarsest_eps
            self._eps[key] = max(self._eps.get(key, 0.0), eps)
            self._add(key, moved, undisturbed)

    def _add(self, key: Hashable, disturbed: Array, plain: Array) -> None:
        change = distances(disturbed, plain)
        if self._reference[key].dtype not in (torch.float64, torch.complex128):
            change = np.minimum(change, 1e38, where=np.isfinite(change), out=change)
            change = change.astype(np.float32)  # a model's gradients are large
        with np.errstate(over="ignore"):
            self._changes[key] = np.hypot(self._changes.get(key, 0.0), change)
        tilt = scale_error(disturbed, plain) if is_half_precision(self._eps[key]) else 0.0
        self._scale_errors[key] = math.hypot(self._scale_errors.get(key, 0.0), tilt)


def is_half_precision(eps: float) -> bool:
    return eps > 1e-4


def distances(got: Array, want: Array) -> Array:
    """By element: 0 where they are the same, NaN included, and inf where no number says."""
    if want.dtype.kind not in "fc":
        return np.where(got == want, 0.0, math.inf)
    with np.errstate(all="ignore"):
        gaps = np.asarray(np.abs(got - want))
    if math.isfinite(gaps.max(initial=0)):
        return gaps
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0.0, np.nan_to_num(gaps, nan=math.inf, posinf=math.inf))
