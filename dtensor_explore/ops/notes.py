"""What the user should be told about a sample, beyond its rows."""

from ..capture.sample import Sample
from ..capture.trace import Trace, record
from ..errors import describe
from ..placements.notation import Mesh, replicated
from ..torchapi import registry, schemas
from .fitting import MalformedRule, fit
from .investigation import Investigation


def _aten_calls(
    sample: Sample,
) -> list[tuple[schemas.Overload, tuple[object, ...], dict[str, object]]]:
    if sample.single:
        return [(sample.op, *sample.aten_arguments())]
    inputs = sample.prepare(sample.tensors)
    return [
        (c.op, c.args, c.kwargs) for c in record(lambda: sample.call(inputs), inputs, Trace()).calls
    ]


def misfits(sample: Sample, mesh: Mesh) -> tuple[list[str], list[str]]:
    """What does not suit this sample in the rules that are on trial or registered by the user,
    and why any of them could not be checked."""
    users = {
        op: (rule, False) for op in sample.traits.ops if (rule := registry.registered_function(op))
    }
    users |= {
        each.op: (each.given, each.single_dim)
        for each in registry.active
        if each.op in sample.traits.ops
    }
    found: list[str] = []
    unchecked: list[str] = []
    for op, args, kwargs in _aten_calls(sample) if users else ():
        if op in users:
            rule, single_dim = users[op]
            try:
                found += fit(
                    op, rule, single_dim, *registry.describe_call(args, kwargs, mesh, single_dim)
                ).misfits
            except MalformedRule as error:
                found.append(str(error))
            except Exception as error:  # no misfit: the rule may work for the sources asked for
                unchecked.append(
                    f"The rule of {op} was not checked for placements that do not fit the call. "
                    f"With replicated inputs, the check raises {describe(error)}"
                )
    return list(dict.fromkeys(found)), unchecked


def warnings_about(found: Investigation) -> list[str]:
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
    refuses = all(finding.claim.refusal for finding in found.findings.values())
    if refuses and found.claims.path not in ("none", "decomposition"):
        whole = (replicated(found.mesh),) * len(sample.tensors)
        if why := found.claims.claim(whole).refusal:
            notes.append(f"The rule of {sample.op} fails for every source: {why}")
    return [text for text in notes if text]
