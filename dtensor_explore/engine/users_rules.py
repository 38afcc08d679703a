"""Fitting a rule that the user wrote to one call, and saying what does not fit."""

from typing import Any, NamedTuple

from ..calls.call import Call
from ..calls.sample import Sample
from ..calls.trace import Trace, record_trace
from ..errors import ExploreError, describe
from ..placements.notation import Mesh, Placement, R
from ..torchapi import registry, schemas
from ..torchapi.convert import is_placement, is_tensor_description, torch_placement
from ..torchapi.schemas import Overload
from ..torchapi.trees import Args, Kwargs, leaves


class GivenRule(NamedTuple):
    """One rule as the user gave it, with our placements or torch's."""

    text: str
    outputs: list[Any]
    inputs: list[Any]


class FittedRules(NamedTuple):
    """What a user's strategy gives for one call."""

    rules: list[tuple[list[Any], list[Any]]]  # outputs and inputs, the all-replicated rule included
    misfits: list[str]  # why each of the other rules does not fit
    mended: list[str]  # what was put right here, and would fail under `register_sharding`


class MalformedRule(ExploreError):
    """What a rule returned is no list of placements."""


def fixed_output_count(op: Overload) -> int | None:
    types = schemas.return_types(op)
    return None if any("List" in kind for kind in types) else len(types)


def fit_rule(op: Overload, rule: Any, single_dim: bool, args: Args, kwargs: Kwargs) -> FittedRules:
    """`rule` is a function or a list of `GivenRule`, and the arguments are as a rule gets them."""
    inputs = []
    for name, value in schemas.named_arguments(op, args, kwargs).items():
        is_list = isinstance(value, (list, tuple)) and not is_tensor_description(value)
        tensors = filter(is_tensor_description, value if is_list else [value])
        inputs += [(f"`{name}`", len(tensor.shape)) for tensor in tensors]
    ndims = registry.output_ndims(op, args, kwargs)
    if schemas.returns_list(op) and not single_dim:
        ndims = ndims[:1]  # one placement serves them all
    outputs = [(f"output {k}", ndim or 0) for k, ndim in enumerate(ndims)]
    fitted, given = FittedRules([], [], []), rule
    if callable(rule):
        returned = rule(op, args, kwargs) if single_dim else rule(*args, **kwargs)
        given, is_plain = _read_returned_rules(op, returned, single_dim, len(inputs))
        if not is_plain:
            fitted.mended.append(
                "gives placements in tuples or nested lists, not in two flat lists"
            )
    for text, outs, ins in given:
        misfit = _why_rule_does_not_fit(op, text, ins, inputs, "input") or _why_rule_does_not_fit(
            op, text, outs, outputs, "output"
        )
        if misfit:
            fitted.misfits.append(misfit)
        else:
            fitted.rules.append((_torch_placements(outs, outputs), _torch_placements(ins, inputs)))
    replicate = torch_placement(R)
    whole = [replicate] * len(inputs)
    if not any(ins == whole for _, ins in fitted.rules):
        fitted.rules.insert(0, ([None if ndim is None else replicate for ndim in ndims], whole))
        fitted.mended.append("lacks the all-replicated rule")
    return fitted


def _read_returned_rules(
    op: Overload, returned: Any, single_dim: bool, inputs: int
) -> tuple[list[GivenRule], bool]:
    """The rules that a function returned, and whether `register_sharding` can read them too."""
    pairs, is_plain = [], True
    try:
        for each in returned:
            if single_dim:
                cut = fixed_output_count(op) or len(each) - inputs
                pairs.append((list(each[:cut]), list(each[cut:])))
            else:
                outs, ins = each
                flat = list(leaves(list(ins)))
                is_plain = is_plain and type(outs) is type(ins) and flat == list(ins)
                pairs.append((list(outs), [p for p in flat if p is not None]))
        if not all(p is None or is_placement(p) for p in leaves(pairs)):
            raise TypeError("not a placement")
    except (TypeError, ValueError) as error:
        form = "[*outputs, *inputs] lists" if single_dim else "(outputs, inputs) pairs of lists"
        raise MalformedRule(
            f"The rule returned {returned!r}. Return a list of {form} of placements."
        ) from error
    return [
        GivenRule(f"{', '.join(map(str, ins))} -> {', '.join(map(str, outs))}", outs, ins)
        for outs, ins in pairs
    ], is_plain


def _why_rule_does_not_fit(
    op: Overload, text: str, placements: list[Any], tensors: list[tuple[str, int]], side: str
) -> str:
    """What does not fit on one side of a rule, or "". `tensors` are names with ranks."""
    if len(placements) != len(tensors):
        return (
            f"The rule {text!r} has {len(placements)} {side} placement(s), but this call of "
            f"{op} has {len(tensors)}: {', '.join(name for name, _ in tensors)}. Give one for each."
        )
    for placement, (name, ndim) in zip(placements, tensors, strict=True):
        if isinstance(placement, Placement):  # in our notation, dims may count from the right
            fits = not placement.is_shard or -ndim <= placement.dim < ndim
        else:
            fits = not hasattr(placement, "dim") or 0 <= placement.dim < ndim
        if not fits:
            fix = f"use a dim from 0 to {ndim - 1}" if ndim else "a scalar cannot be sharded"
            return (
                f"The rule {text!r} shards dim {placement.dim} of {name}, which is out of range "
                f"for its {ndim} dim(s): {fix}."
            )
    return ""


def _torch_placements(placements: list[Any], tensors: list[tuple[str, int]]) -> list[Any]:
    found = []
    for placement, (_, ndim) in zip(placements, tensors, strict=True):
        if isinstance(placement, Placement):
            dim = placement.dim % ndim if placement.is_shard else placement.dim
            placement = torch_placement(placement._replace(dim=dim))
        found.append(placement)
    return found


def _aten_calls(sample: Sample) -> list[Call]:
    if sample.is_one_aten_call:
        return [Call.of(sample.op, *sample.aten_arguments())]
    inputs = sample.prepare(sample.tensors)
    return record_trace(lambda: sample.call(inputs), inputs, Trace()).calls


def rules_that_do_not_fit(sample: Sample, mesh: Mesh) -> tuple[list[str], list[str]]:
    """What does not suit this sample in the rules that are on trial or registered by the user,
    and what else must be said of those rules."""
    on_trial = {
        override.op: override for override in registry.active if override.op in sample.traits.ops
    }
    rules = {op: registry.registered_function(op) for op in sample.traits.ops}
    rules |= {op: override.users_rule for op, override in on_trial.items()}
    found: list[str] = []
    remarks: list[str] = []
    if not any(rules.values()):
        return list(dict.fromkeys(found)), remarks
    for call in _aten_calls(sample):
        op, trial = call.op, on_trial.get(call.op)
        if not rules.get(op):
            continue
        single_dim = trial is not None and trial.single_dim
        args, kwargs = registry.describe_call(*call.args_and_kwargs, mesh, single_dim)
        try:
            fitted = fit_rule(op, rules[op], single_dim, args, kwargs)
        except MalformedRule as error:
            found.append(str(error))
        except Exception as error:  # no misfit: the rule may work for the sources asked for
            remarks.append(
                f"The rule of {op} was not checked for placements that do not fit the call. "
                f"With replicated inputs, the check raises {describe(error)}"
            )
        else:
            found += fitted.misfits
            if callable(rules[op]) and not single_dim:
                remarks += _differences_once_registered(op, fitted.mended, trial)
    return list(dict.fromkeys(found)), remarks


def _differences_once_registered(
    op: Overload, mended: list[str], trial: registry.Override | None
) -> list[str]:
    """How a function would fare worse under `register_sharding` than it does on trial."""
    if trial is None:
        return [
            f"The function registered for {op} {what}, so DTensor can raise." for what in mended
        ]
    lead = f"Once registered, the rule on trial for {op}"
    found = [
        f"{lead} can make DTensor raise: it {what}, which try_rule makes up for." for what in mended
    ]
    if trial.displaces == "single_dim":
        found.append(
            f"{lead} would be ignored, as torch's single-dim rule comes before register_sharding. "
            "Write it in single-dim form, or remove torch's as a draft does."
        )
    if schemas.returns_list(op):
        found.append(
            f"{lead} would place only one output of the list, where try_rule places them all. "
            "A draft has the lines that it needs."
        )
    return found
