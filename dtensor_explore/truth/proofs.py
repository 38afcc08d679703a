"""Deciding a rule for all real values of a sample's shapes: proved, refuted, or neither.

The call runs on terms, once whole and once for each rank. A proof counts only if those terms give
what the real op gives on the trials' data, and a counterexample only if the real op confirms it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import torch

from ..calls.copies import keep_strides
from ..calls.sample import Function, Tensors
from ..compare.arrays import model_agrees
from ..compare.pieces import replica_groups
from ..errors import Refused, attempt
from ..placements.notation import Layout, Layouts, Placement, R
from ..placements.pieces import Array, assemble, combine, coordinates, split, to_array, to_tensor
from .judge import GroundTruth, Refutation
from .symbolic import Symbolic, elementwise
from .terms import NotModelledError, Term, Terms, Values, find_differences
from .trial_data import SplitInputs, TrialData
from .trials import FRESH, OWN_VALUES, SOLVER

MOST_ELEMENTS = 1500  # of the inputs and outputs together
_MOST_QUESTIONS = 200  # elements of one rule that are put to the solver
_CHECKED_ON = (OWN_VALUES.name, "ties", "near the arguments")  # trials, beside the one it runs on
_BITS = (6, 12, 18, 21)  # to which a counterexample is rounded, so that its pieces add up exactly
_ROUNDINGS: tuple[Callable[[float], int], ...] = (round, math.ceil, math.floor)
_LONGEST_IDENTITY = 90


class Prover:
    """Proves or refutes the rules of one sample that its trials have left standing."""

    def __init__(
        self, truth: GroundTruth, tidy: bool = True, most_elements: int = MOST_ELEMENTS
    ) -> None:
        self._most_elements = most_elements
        self._truth, self._sample, self._mesh = truth, truth.sample, truth.mesh
        self._terms = Terms(tidy)
        self._inputs: dict[tuple[int, Layout], tuple[Array, list[Array]]] = {}
        self._values = functools.lru_cache(maxsize=1)(self._new_values)
        self._variables = functools.cache(self._new_variables)
        self._outputs: dict[Hashable, list[Array]] = {}  # by the call's plan and its inputs' terms

    def decide(self, source: Layouts, k: int, layout: Layout) -> bool | Refutation:
        """True if output `k` is proved to have this layout, and False if there is no telling."""
        if not self._is_modelled:
            return False
        return attempt(self._decide, source, k, layout) or False

    def identity(self, source: Layouts, layout: Layout) -> str:
        """What a rule says of one element of the first output; "" if that is long. It needs a
        prover that does not tidy its terms."""
        names: dict[Term, str] = {}
        pairs = attempt(lambda: list(self._pairs(source, 0, layout))) or []
        for got, want in sorted(pairs, key=lambda pair: pair[0] == pair[1])[:1]:
            text = f"{self._terms.show(want, names)} = {self._terms.show(got, names)}"
            return text if len(text) <= _LONGEST_IDENTITY and "item(" not in text else ""
        return ""

    @functools.cached_property
    def _is_modelled(self) -> bool:
        """Whether the call can run on terms at all, and those give what it gives."""
        sample, traits = self._sample, self._sample.traits
        shapes = [t.shape for t in sample.tensors] + [meta.shape for meta in traits.outputs]
        if (
            sum(map(math.prod, shapes)) > self._most_elements
            or sample.outside
            or traits.compiles
            or traits.casts_to_half
            or traits.fails_kernel_check
        ):
            return False
        whole = ((R,) * len(self._mesh),) * len(sample.tensors)
        outputs = attempt(self._whole_outputs, whole)
        if outputs:
            for name in _CHECKED_ON:
                trial_data = self._truth.trial_data(name, whole)
                arrays = [self._input(i, layout)[0] for i, layout in enumerate(whole)]
                if trial_data and outputs:
                    values = _values_of(arrays, trial_data.tensors)
                    if not attempt(self._terms_give_outputs, outputs, values, trial_data.outputs):
                        return False
        return bool(outputs)

    def _data(self, source: Layouts) -> TrialData:
        trial_data = self._truth.trial_data(FRESH.name, source)
        if isinstance(trial_data, Refused):
            raise NotModelledError(trial_data.why)
        return trial_data

    def _input(self, i: int, layout: Layout) -> tuple[Array, list[Array]]:
        """The terms of a whole input, and those of each rank's piece, which are variables."""
        if (i, layout) not in self._inputs:
            tensor = self._sample.tensors[i]
            shards = tuple(p if p.is_shard else R for p in layout)
            pieces = []
            for rank, at in enumerate(coordinates(self._mesh)):
                part = tuple(n for n, p in zip(at, layout, strict=True) if p.is_partial)
                pieces.append(split(self._variables(i, part), shards, self._mesh)[rank])
            self._inputs[i, layout] = self._full_terms(pieces, layout, tensor.dtype)[0], pieces
        return self._inputs[i, layout]

    def _new_variables(self, i: int, part: tuple[int, ...]) -> Array:
        """One for each element of input `i`; `part` says for which piece of a partial, if any."""
        tensor = self._sample.tensors[i]
        if tensor.is_complex():
            raise NotModelledError("an input is complex")
        sort = "real" if tensor.is_floating_point() else "int"
        sort = "bool" if tensor.dtype == torch.bool else sort
        names = [self._terms.variable((i, n, part), sort) for n in range(tensor.numel())]
        return np.array(names, np.int64).reshape(tensor.shape)

    def _full_terms(
        self, pieces: Sequence[Array], layout: Layout, dtype: torch.dtype
    ) -> list[Array]:
        """The tensor that each group of replicas holds."""
        terms = self._terms
        reducers = {
            "sum": terms.add,
            "avg": terms.mean,
            "max": terms.max,
            "min": terms.min,
            "product": terms.mul,
        }

        def joined(parts: Sequence[Array], placement: Placement) -> Array:
            if not placement.is_partial:
                return combine(parts, placement)
            if placement.kind != "P" or placement.op not in reducers:
                raise NotModelledError(f"there is no model of {placement}")
            if dtype == torch.bool and placement.op not in ("max", "min"):
                raise NotModelledError(f"there is no model of {placement} on booleans")
            return elementwise(reducers[placement.op], *parts)

        groups = replica_groups(layout, self._mesh)
        return [
            assemble([pieces[rank] for rank in group], layout, self._mesh, joined)
            for group in groups
        ]

    def _run(
        self,
        function: Function | None,
        plan: Hashable,
        arrays: Sequence[Array],
        tensors: Tensors,
        values: Values,
    ) -> list[Array]:
        """The terms of the outputs, checked against the real call on these tensors."""
        key = (plan, *[(array.shape, array.tobytes()) for array in arrays])
        if key not in self._outputs:
            call = functools.partial(self._sample.run, function=function)
            outputs = Symbolic(self._terms).run(call, tensors, arrays)
            if not self._terms_give_outputs(outputs, values, call(tensors)):
                raise NotModelledError("the model of the call does not give what the call gives")
            self._outputs[key] = outputs
        return self._outputs[key]

    def _terms_give_outputs(self, outputs: Sequence[Array], values: Values, real: Tensors) -> bool:
        for array, tensor in zip(outputs, real, strict=True):
            computed = np.array(self._terms.evaluate(array.ravel().tolist(), values))
            if array.shape != tensor.shape or not model_agrees(
                computed.reshape(array.shape), tensor
            ):
                return False
        return True

    def _new_values(self, source: Layouts) -> Values:
        """Of the source's variables in one trial. Those of other terms join them as they are computed."""
        trial_data, values = self._data(source), {}
        for i, layout in enumerate(source):
            values.update(_values_of(self._input(i, layout)[1], trial_data.pieces(i, layout)))
        return values

    def _whole_outputs(self, source: Layouts) -> list[Array]:
        arrays = [self._input(i, layout)[0] for i, layout in enumerate(source)]
        return self._run(None, "whole", arrays, self._data(source).tensors, self._values(source))

    def _pairs(self, source: Layouts, k: int, layout: Layout) -> Iterator[tuple[Term, Term]]:
        """For each element of output `k`: what the ranks make of it, and what the whole call does."""
        calls, values = self._truth.calls, self._values(source)
        want = self._whole_outputs(source)[k]
        plan = calls.plan(layout)
        pieces = []
        for rank, tensors in enumerate(self._data(source).by_rank(source)):
            arrays = [self._input(i, layout)[1][rank] for i, layout in enumerate(source)]
            own_plan = "whole" if plan is None and not calls.is_rewritten else (plan, plan and rank)
            pieces.append(
                self._run(calls.function(source, plan, rank), own_plan, arrays, tensors, values)[k]
            )
        for got in self._full_terms(pieces, layout, self._sample.traits.outputs[k].dtype):
            if got.shape != want.shape:
                raise NotModelledError("the pieces do not make up the whole")
            yield from zip(got.ravel().tolist(), want.ravel().tolist(), strict=True)

    def _decide(self, source: Layouts, k: int, layout: Layout) -> bool | Refutation:
        open_pairs = [
            pair for pair in dict.fromkeys(self._pairs(source, k, layout)) if pair[0] != pair[1]
        ]
        for got, want in open_pairs[:_MOST_QUESTIONS]:
            for values in find_differences(self._terms, got, want):
                refutation = self._confirmed_refutation(source, k, layout, values)
                if refutation:
                    return refutation
        return len(open_pairs) <= _MOST_QUESTIONS

    def _confirmed_refutation(
        self, source: Layouts, k: int, layout: Layout, values: Values
    ) -> Refutation | None:
        """The solver's values are exact and often on an edge, so floats on either side are tried."""
        largest = max(map(abs, values.values()), default=0) or 1
        for bits, rounded in itertools.product(_BITS, _ROUNDINGS):
            step = 2.0 ** (math.frexp(largest)[1] - bits)
            near = {term: rounded(value / step) * step for term, value in values.items()}
            split_inputs = self._split_inputs(source, self._values(source) | near)
            if split_inputs is None:
                continue
            trial_data = attempt(TrialData.of, self._sample, self._mesh, split_inputs)
            if not trial_data or not all(
                np.isfinite(expected.array).all() for expected in trial_data.expected
            ):
                continue
            results = self._truth.calls.results(
                [trial_data], source, self._truth.calls.plan(layout)
            )
            if results.count and all(np.isfinite(piece).all() for piece in results.pieces(0, k)):
                comparison = trial_data.compare(source, k, results.pieces(0, k), layout)
                if comparison.differs:
                    return Refutation(
                        math.inf, SOLVER.name, comparison._replace(gaps=None), split_inputs
                    )
        return None

    def _split_inputs(self, source: Layouts, values: Values) -> SplitInputs | None:
        """None unless the dtypes hold these values, and the whole of their pieces, exactly."""
        tensors, pieces = [], []
        for i, (layout, like) in enumerate(zip(source, self._sample.tensors, strict=True)):
            arrays = [
                np.vectorize(values.get, otypes=[float])(a) for a in self._input(i, layout)[1]
            ]
            arrays.append(assemble(arrays, layout, self._mesh))
            made = [to_tensor(array, like) for array in arrays]
            if not all(np.array_equal(to_array(a), b) for a, b in zip(made, arrays, strict=True)):
                return None
            # The solver does not know of an op's domain, in which an index stays and a boundary is sorted.
            is_changed = not all(map(torch.equal, made, self._data(source).pieces(i, layout)))
            if is_changed and self._sample.traits.roles[i] not in ("data", "index"):
                return None
            tensors.append(keep_strides(made.pop(), like))
            pieces.append(tuple(made))
        return SplitInputs(SOLVER.name, tuple(tensors), tuple(pieces))


def _values_of(arrays: Sequence[Array], tensors: Tensors) -> Values:
    values: Values = {}
    for array, tensor in zip(arrays, tensors, strict=True):
        values.update(
            zip(
                array.ravel().tolist(), to_array(tensor).astype(float).ravel().tolist(), strict=True
            )
        )
    return values
