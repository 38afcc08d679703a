"""Which of a user's rules fit a call. DTensor would drop the others, or fail obscurely."""

from typing import Any, NamedTuple

from ..errors import ExploreError
from ..placements.notation import Placement, R
from ..torchapi import registry, schemas
from ..torchapi.convert import is_placement, is_tensor_description, torch_placement
from ..torchapi.schemas import Overload
from ..torchapi.trees import leaves

Given = list[tuple[str, list[Any], list[Any]]]  # each rule's text, outputs and inputs


class Fitted(NamedTuple):
    rules: list[tuple[list[Any], list[Any]]]  # outputs and inputs; the first is all replicated
    misfits: list[str]


class MalformedRule(ExploreError):
    """What a rule returned is no list of placements."""


def fixed_output_count(op: Overload) -> int | None:
    types = schemas.return_types(op)
    return None if any("List" in kind for kind in types) else len(types)


def _returned(
    op: Overload, rule: Any, single_dim: bool, args: Any, kwargs: Any, inputs: int
) -> Given:
    returned = rule(op, args, kwargs) if single_dim else rule(*args, **kwargs)
    try:
        if single_dim:
            cuts = ((r, fixed_output_count(op) or len(r) - inputs) for r in returned)
            pairs = [(list(r[:cut]), list(r[cut:])) for r, cut in cuts]
        else:
            pairs = [
                (list(outputs), [p for p in leaves(list(ins)) if p is not None])
                for outputs, ins in returned
            ]
        if not all(p is None or is_placement(p) for pair in pairs for side in pair for p in side):
            raise TypeError("not a placement")
    except (TypeError, ValueError) as error:
        form = "[*outputs, *inputs] lists" if single_dim else "(outputs, inputs) pairs of lists"
        raise MalformedRule(
            f"The rule returned {returned!r}. Return a list of {form} of placements."
        ) from error
    return [
        (f"{', '.join(map(str, ins))} -> {', '.join(map(str, outs))}", outs, ins)
        for outs, ins in pairs
    ]


def _fit_side(
    op: Overload, text: str, placements: list[Any], tensors: list[tuple[str, int]], side: str
) -> list[Any] | str:
    """Torch's placements, or what does not fit."""
    if len(placements) != len(tensors):
        return (
            f"The rule {text!r} has {len(placements)} {side} placement(s), but this call of "
            f"{op} has {len(tensors)}: {', '.join(name for name, _ in tensors)}. Give one for each."
        )
    fitted = []
    for placement, (name, ndim) in zip(placements, tensors, strict=True):
        ours = isinstance(placement, Placement)
        dim = placement.dim if (placement.is_shard if ours else hasattr(placement, "dim")) else None
        if dim is not None and not (-ndim if ours else 0) <= dim < ndim:
            fix = f"use a dim from 0 to {ndim - 1}" if ndim else "a scalar cannot be sharded"
            return (
                f"The rule {text!r} shards dim {dim} of {name}, which is out of range for its "
                f"{ndim} dim(s): {fix}."
            )
        if ours:
            placement = torch_placement(
                placement if dim is None else placement._replace(dim=dim % ndim)
            )
        fitted.append(placement)
    return fitted


def fit(op: Overload, rule: Any, single_dim: bool, args: Any, kwargs: Any) -> Fitted:
    """`rule` is a function or a `Given`, and the arguments are as a rule gets them."""
    inputs = [
        (f"`{name}`", len(tensor.shape))
        for name, value in schemas.named_arguments(op, args, kwargs).items()
        for tensor in (
            value
            if isinstance(value, (list, tuple)) and not is_tensor_description(value)
            else [value]
        )
        if is_tensor_description(tensor)
    ]
    ndims = registry.output_ndims(op, args, kwargs)
    ndims = ndims[:1] if schemas.returns_list(op) and not single_dim else ndims  # one for all
    outputs = [(f"output {k}", ndim or 0) for k, ndim in enumerate(ndims)]
    replicate = torch_placement(R)
    found = Fitted(
        [([None if ndim is None else replicate for ndim in ndims], [replicate] * len(inputs))], []
    )
    given = _returned(op, rule, single_dim, args, kwargs, len(inputs)) if callable(rule) else rule
    for text, outs, ins in given:
        fitted_inputs = _fit_side(op, text, ins, inputs, "input")
        fitted_outputs = _fit_side(op, text, outs, outputs, "output")
        if isinstance(fitted_inputs, str) or isinstance(fitted_outputs, str):
            found.misfits.append(
                str(fitted_inputs if isinstance(fitted_inputs, str) else fitted_outputs)
            )
        elif (fitted_outputs, fitted_inputs) not in found.rules:
            found.rules.append((fitted_outputs, fitted_inputs))
    return found
