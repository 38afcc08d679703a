"""What the user should be told about a sample, beyond its rows."""

from ..calls.call import Call
from ..calls.sample import Sample
from ..calls.trace import Trace, record
from ..errors import describe
from ..placements.notation import Mesh, replicated
from ..torchapi import registry, schemas
from ..torchapi.schemas import Overload
from .explore_sample import SampleResults
from .fitting import MalformedRule, fit


def _aten_calls(sample: Sample) -> list[Call]:
    if sample.single:
        return [Call.of(sample.op, *sample.aten_arguments())]
    inputs = sample.prepare(sample.tensors)
    return record(lambda: sample.call(inputs), inputs, Trace()).calls


def misfits(sample: Sample, mesh: Mesh) -> tuple[list[str], list[str]]:
    """What does not suit this sample in the rules that are on trial or registered by the user,
    and what else must be said of those rules."""
    on_trial = {each.op: each for each in registry.active if each.op in sample.traits.ops}
    rules = {op: registry.registered_function(op) for op in sample.traits.ops}
    rules |= {op: each.given for op, each in on_trial.items()}
    found: list[str] = []
    remarks: list[str] = []
    for call in _aten_calls(sample) if any(rules.values()) else ():
        op, trial = call.op, on_trial.get(call.op)
        if not rules.get(op):
            continue
        single_dim = trial is not None and trial.single_dim
        args, kwargs = registry.describe_call(*call.given, mesh, single_dim)
        try:
            fitted = fit(op, rules[op], single_dim, args, kwargs)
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
                remarks += _once_registered(op, fitted.mended, trial)
    return list(dict.fromkeys(found)), remarks


def _once_registered(op: Overload, mended: list[str], trial: registry.Override | None) -> list[str]:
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


def warnings_about(found: SampleResults) -> list[str]:
    sample = found.sample
    called = [call.known for call in sample.program.calls]
    named = filter(schemas.is_overload, [*called, getattr(sample.function, "callee", None)])
    notes = [
        registry.ignored_registration(op) for op in dict.fromkeys([*sample.traits.ops, *named])
    ]
    if sample.single:
        notes.append(registry.passed_over(sample.op))
    if sample.traits.unread:
        notes.append(
            f"{sample.name} also returns {' and '.join(sample.traits.unread)}, which is not compared. "
            "Return its tensors in a tuple, a dict or a dataclass."
        )
    refuses = all(source_result.claim.refusal for source_result in found.source_results.values())
    if refuses and found.claims.path not in ("none", "decomposition"):
        whole = (replicated(found.mesh),) * len(sample.tensors)
        why = found.claims.claim(whole).refusal
        if why:
            notes.append(f"The rule of {sample.op} fails for every source: {why}")
    return [text for text in notes if text]
