"""`df.dx.draft()`: a strategy for the true rules of an op, checked before it is returned."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..capture import stand_ins
from ..capture.call import refs_in
from ..capture.pysource import comment, literal
from ..capture.sample import Sample, as_aten_call
from ..errors import ExploreError
from ..ops.records import VARIED, CaseData
from ..placements.notation import R, show
from ..placements.options import ORDINARY
from ..progress import Progress
from ..samples.edits import MOST_ELEMENTS, call_of, is_resizable, resized, testable_sample
from ..samples.guesses import is_quantity
from ..text import Code
from ..torchapi import registry, schemas
from ..torchapi.imports import imports_for, with_what_it_needs
from ..torchapi.sandbox import quietly, sandbox
from ..torchapi.schemas import Overload
from ..torchapi.trees import leaves
from . import header, source
from .clauses import DraftClause, choose_clauses, splits_keyword_tensor
from .guards import Examples, find_guards
from .header import Offer
from .learner import Guard
from .neighbours import Neighbours
from .probe import DraftProbe, Probe, Rule, run_in_dtensor, uses_rare_placement
from .try_rule import require_usable, try_rule
from .vocabulary import Vocabulary, variable
from .when import When

FORMS = ("register_sharding", "single_dim")
_MOST_SEEDS = 32  # samples whose rules are searched
_MOST_TO_ASK = 16  # kinds of call whose partial rules are searched, and DTensor's own asked for
_MOST_ELEMENTS = 1000  # of a sample that is searched as it is, and not made smaller first
_VARIED_TO_LEARN_FROM, _CALLS_AT_RANDOM = 15, 150
_SOURCES_TO_RUN = 12  # for each sample that runs through DTensor
Clauses = dict[DraftClause, list[Guard]]


class Request(NamedTuple):
    """What the author asked of `draft`."""

    single_dim: bool
    when: str | None
    partials: list[str] | None  # None for sum and those that DTensor keeps today


def draft(table: Sequence[CaseData], form: str, when: str | None, partials: Any) -> Code:
    if form not in FORMS:
        raise ExploreError(f"A draft's form is {' or '.join(map(repr, FORMS))}, not {form!r}.")
    request = Request(form == "single_dim", when, _reduce_ops(partials))
    studies = dict.fromkeys(case.study for case in table)
    samples = list(dict.fromkeys(study.sample for study in studies if study.made_by != VARIED))
    with sandbox():
        by_op: dict[Overload, list[Sample]] = {}
        for sample in samples:
            if sample.single:
                by_op.setdefault(sample.op, []).append(sample)
        chains = [sample for sample in samples if not sample.single and sample.traits.ops]
        inner = ", ".join(dict.fromkeys(str(op) for sample in chains for op in sample.traits.ops))
        if not by_op:
            why = f"its calls are made of several ops. Explore one of them: {inner}"
            raise ExploreError(
                "A strategy belongs to one op, and this table gives none: "
                f"{why if chains else 'it has no tested rows'}."
            )
        parts, refusals = [], []
        with Progress("Drafting", len(by_op)) as progress:
            for op, own in by_op.items():
                why = _why_no_draft(op, own)
                if why:
                    refusals.append(why)
                else:
                    parts.append(quietly(functools.partial(_draft_op, op, own, request)))
                progress.advance(1)
    if not parts:
        raise ExploreError(refusals[0])
    if chains:
        refusals.append(f"Not drafted: {len(chains)} sample(s) that turn into {inner}.")
    return Code(with_what_it_needs([*parts, *(f"{comment(why)}\n" for why in refusals)]))


def _reduce_ops(partials: Any) -> list[str] | None:
    if partials is None:
        return None
    given = partials.split(",") if isinstance(partials, str) else partials
    if isinstance(given, (list, tuple, set, frozenset)):
        names = {str(each).strip().lower().removeprefix("p(").removesuffix(")") for each in given}
        if names <= set(ORDINARY):
            return [name for name in ORDINARY if name in names]
    raise ExploreError(f"partials is a list of some of {list(ORDINARY)}, not {partials!r}.")


def _why_no_draft(op: Overload, samples: Sequence[Sample]) -> str:
    if schemas.stem(op).startswith("_foreach"):
        return f"DTensor applies the rule of {op} to one tensor at a time: draft the plain op."
    if set(schemas.return_types(op)) != {"Tensor"} and not schemas.returns_list(op):
        return f"{op} returns neither tensors nor a list of them, which a draft needs."
    stand_ins.provide([op])
    reasons = [_why_unusable(as_aten_call(sample, every_output=True)) for sample in samples]
    return f"{op} gets no draft, as {reasons[0]}." if all(reasons) else ""


def _why_unusable(sample: Sample) -> str:
    count = len(schemas.return_types(sample.op))
    if not schemas.returns_list(sample.op) and len(sample.traits.outputs) != count:
        return sample.traits.untestable or "an output is None"
    return sample.traits.untestable


def _draft_op(op: Overload, table: Sequence[Sample], request: Request) -> str:
    """From one op's samples to its strategy, with the header and the lines that register it."""
    require_usable(op)
    single_dim = request.single_dim and not schemas.returns_list(op)
    when = None if request.when is None else When(request.when, op, sees_mesh=not single_dim)
    table = [as_aten_call(sample, every_output=True) for sample in table]
    samples = [DraftProbe(call_of(each), each, (2,)) for each in table if not _why_unusable(each)]

    def admits(probe: Probe) -> bool:
        has_outputs = probe.sample.single and _why_unusable(probe.sample) != "an output is None"
        return has_outputs and (when is None or when.admits(probe))

    seeds = _seeds(samples)
    neighbours = Neighbours(seeds[:8], 0, admits)
    kinds = _other_kinds(seeds, neighbours, when)
    wanted, today = _wanted_rules(seeds, kinds, request.partials, admits)
    taught = [*filter(admits, seeds), *kinds, *neighbours.varied(_VARIED_TO_LEARN_FROM)]
    if not taught:
        raise ExploreError(f"No sample of {op} meets when={request.when!r}, nor any call near one.")
    others = [probe for probe in samples if probe not in seeds and admits(probe)]

    examples = Examples(Vocabulary(taught + others, sees_mesh=not single_dim), taught)
    for points in choose_clauses(wanted, examples).values():
        # Only other ranks show whether a clause should count dims from the left or broadcast.
        examples.add(neighbours.other_ranks(examples.points[points[0]].probe))
    required = choose_clauses(wanted, examples)
    examples.add(others)
    found = find_guards(required, examples, neighbours, _CALLS_AT_RANDOM)
    if when:
        when.require_enough(found, examples)
    clauses = _without_needless_guards(found, examples)
    unguarded = [offer for offer in wanted if offer not in _offers(clauses, examples)]
    notes = _left_out(unguarded, found, examples, when, any(clauses))
    exits = _exits(examples, when)
    while True:
        code = source.function_source(op, examples.vocabulary, clauses, exits, single_dim)
        guilty, trouble = _trouble_in_dtensor(op, code, clauses, examples, seeds[0])
        notes += trouble
        if not guilty:
            break
        clauses = {clause: guards for clause, guards in clauses.items() if clause not in guilty}

    offers = _offers(clauses, examples)
    lines = [header.checked_on(examples.probes), *header.gains_and_losses(offers, today), *notes]
    lines += _samples_without_a_clause(table, samples, offers, wanted, admits)
    lines += header.in_factors(seeds[0], [rule for probe, rule in offers if probe is seeds[0]])
    if single_dim != request.single_dim:
        lines.append(
            "Not every torch takes a list of outputs in single-dim form, so this is the other."
        )
    return "\n".join(
        [*map(comment, dict.fromkeys(lines)), source.registration(op, code, single_dim)]
    )


def _seeds(samples: Sequence[Probe]) -> list[Probe]:
    """The calls whose rules are searched, those with the most dims to shard first: the samples,
    and for each kind of them one with small, even sizes, on which the most rules hold."""
    distinct: dict[Any, Probe] = {}
    for probe in samples:
        distinct.setdefault((probe.shapes, probe.sample.args), probe)
    ranked = sorted(distinct.values(), key=lambda probe: -probe.sample.long_dims)
    seeds, kinds = [], set()
    for probe in ranked[:_MOST_SEEDS]:
        kind = _kind(probe)
        is_large = max(map(math.prod, probe.shapes)) > _MOST_ELEMENTS
        is_odd = any(n % 2 and n > 1 for shape in probe.shapes for n in shape)
        even = _with_even_sizes(probe) if is_large or (is_odd and kind not in kinds) else []
        kinds.add(kind)
        seeds += even if even and is_large else [*even, probe]
    first = seeds[0]
    if 1 in leaves(first.shapes):  # a batch of 1 shows no batch rule
        seeds = _resized(first, [{1: 2}]) + seeds
    return seeds


def _kind(probe: Probe) -> str:
    """Equal for calls that differ only in sizes above 1 and in numbers other than 0."""
    call = probe.call
    numbers = list(filter(is_quantity, call.plain_parameters))
    modes = [call.arguments[p.name] for p in call.parameters if p not in numbers]
    zeros = [call.arguments[p.name] == 0 for p in numbers]
    return repr(([[n > 1 for n in shape] for shape in probe.shapes], modes, zeros))


def _with_even_sizes(probe: Probe) -> list[Probe]:
    """The call with small, even sizes that are still unlike each other, if the op takes it."""
    sizes = sorted({n for shape in probe.shapes for n in shape if n > 2})
    choices = [
        {n: 4 + 2 * i for i, n in enumerate(sizes)},
        {n: 2 ** (2 + i) for i, n in enumerate(sizes)},
        {n: 2 * n for n in sizes},
    ]
    return _resized(probe, choices)


def _resized(probe: Probe, choices: Sequence[dict[int, int]]) -> list[Probe]:
    """The call with the first of these changes of sizes that the op takes, if it takes any."""
    for new in choices if is_resizable(probe.call) else ():
        sample = testable_sample(resized(probe.call, new, random.Random(0), follow=True))
        if sample and sample.single and max(t.numel() for t in sample.tensors) < MOST_ELEMENTS:
            return [DraftProbe(call_of(sample), sample, probe.mesh)]
    return []


def _other_kinds(seeds: Sequence[Probe], neighbours: Neighbours, when: When | None) -> list[Probe]:
    """Calls that the samples may lack, such as the one with the default arguments."""
    found = neighbours.other_kinds(seeds[0])
    resizable = [probe for probe in (seeds[0], *found, *seeds) if is_resizable(probe.call)]
    for probe in seeds:
        found += [] if is_resizable(probe.call) else neighbours.other_ranks(probe)
    for probe in resizable[:1]:
        found += neighbours.other_kinds(probe) + neighbours.other_ranks(probe)
        if when:
            edges = map(probe.call.with_arguments, when.boundary_arguments(probe))
            found += neighbours.accepted(edges, probe.mesh)
    return found


def _wanted_rules(
    seeds: Sequence[Probe],
    kinds: Sequence[Probe],
    partials: list[str] | None,
    admits: Callable[[Probe], bool],
) -> tuple[list[Offer], dict[Probe, list[Rule]]]:
    """The rules that the draft should give, and the true ones that DTensor claims today."""
    # Other calls with new scalars, or dims of size 1, would bring rules that hold only for those.
    scalars = seeds[0].shapes.count(())
    full = [p for p in kinds if p.shapes.count(()) <= scalars and 1 not in leaves(p.shapes)]
    probes = [probe for probe in (*seeds, *full) if not probe.sample.traits.untestable]
    by_kind = {(_kind(probe), admits(probe)): probe for probe in reversed(probes)}
    typical = [probe for probe in probes if probe in by_kind.values()]
    has_rule = registry.path_of(seeds[0].sample.op) != "none"
    valid, today = {}, {}
    for probe in probes:
        sources = probe.sharded_sources() if probe in typical or probe in seeds else []
        if probe in typical[:_MOST_TO_ASK]:
            sources += probe.partial_sources(ORDINARY if has_rule else partials or ["sum"])
        valid[probe] = probe.valid_rules(sources)
        if probe in typical[:_MOST_TO_ASK] or not has_rule:
            today[probe] = probe.claimed_rules([rule.source for rule in valid[probe]])
    asked_for = {"sum"} if partials is None else set(partials)
    wanted = []
    for probe in filter(admits, probes):
        rules = [rule for rule in valid[probe] if rule.reduce_ops <= asked_for]
        rules += [r for r in today.get(probe, ()) if partials is None or r.reduce_ops <= asked_for]
        usable = [
            r for r in rules if not (uses_rare_placement(r) or splits_keyword_tensor(probe, r))
        ]
        trivial = probe.trivial_rules(usable)
        wanted += [(probe, rule) for rule in dict.fromkeys(usable) if rule not in trivial]
    return wanted, today


def _offers(clauses: Clauses, examples: Examples) -> set[Offer]:
    return set().union(*(examples.offers(clause, guards) for clause, guards in clauses.items()))


def _without_needless_guards(clauses: Clauses, examples: Examples) -> Clauses:
    """Guards were widened one by one, so some may now give nothing that the others do not."""
    offers = {(c, g): examples.offers(c, [g]) for c, guards in clauses.items() for g in guards}
    for key in sorted(offers, key=lambda key: len(offers[key])):
        own = offers.pop(key)
        if not own <= set().union(*offers.values()):
            offers[key] = own
    kept = {c: [g for g in guards if (c, g) in offers] for c, guards in clauses.items()}
    return {clause: guards for clause, guards in kept.items() if guards}


def _left_out(
    unguarded: Sequence[Offer],
    found: Clauses,
    examples: Examples,
    when: When | None,
    has_rest: bool,
) -> list[str]:
    """One line on the true rules that no guarded clause gives."""
    for clause, guards in found.items() if when else ():
        outcomes = examples.outcomes(clause)
        refuted = [
            (p.probe, outcomes.rules[n])
            for n, p in examples.at(outcomes.bad)
            if n in outcomes.rules
        ]
        if refuted and not guards:
            probe, rule = refuted[-1]
            why = f"the call {probe.sample.op}{probe} meets the guard, but {rule} is false there"
            if not has_rest:
                raise ExploreError(f"when={when.code!r} is refuted: {why}.")
            return header.left_out(unguarded, why)
    if not examples.vocabulary.sees_mesh:
        return header.left_out(unguarded, "no sound guard was found without the mesh")
    return header.left_out(unguarded, "no sound guard was found")


def _exits(examples: Examples, when: When | None) -> list[tuple[str, str]]:
    """The kinds of call that get only the replicated rule, as conditions with their reasons."""
    vocabulary, probes = examples.vocabulary, examples.probes
    varied = [probe for probe in probes if is_resizable(probe.call)]
    unchecked = []
    for parameter in vocabulary.parameters:
        name, values = variable(parameter.name), vocabulary.values(parameter, probes)
        if parameter.type == "List[Optional[Tensor]]":
            holes = {tuple(not refs_in(item) for item in value) for value in values}
            unchecked.append(f"tuple(t is None for t in {name}) not in {sorted(holes)}")
        elif "Tensor" in parameter.type:
            if parameter not in vocabulary.tensors:
                unchecked.append(
                    f'hasattr({name}, "shape")' if any(values) else f"{name} is not None"
                )
        elif parameter in vocabulary.plain and not (when and name in when.names):
            cannot_be_guessed = "str" in parameter.type or parameter.type == "List[bool]"
            is_stuck = len(values) == 1 and parameter not in vocabulary.dims
            if values == [None]:
                unchecked.append(f"{name} is not None")
            elif cannot_be_guessed or is_stuck or not (varied or "bool" in parameter.type):
                unchecked.append(f"{name} not in {literal(values)}")
    if len({probe.shapes for probe in probes}) == 1:
        unchecked.append(f"[tuple(t.shape) for t in operands] != {list(probes[0].shapes)}")
    elif not varied:
        ranks = sorted({tuple(map(len, probe.shapes)) for probe in probes})
        unchecked.append(f"tuple(t.ndim for t in operands) not in {ranks}")
    exits = [(" or ".join(unchecked), "no such call was checked")] if unchecked else []
    return [*exits, (f"not ({when.code})", "the author's guard")] if when else exits


def _trouble_in_dtensor(
    op: Overload, code: str, clauses: Clauses, examples: Examples, first: Probe
) -> tuple[set[DraftClause], list[str]]:
    """Run a call of each clause with DTensor using the draft. A true rule can still go wrong in
    its hands, as on the way to the rule's inputs. Returns those clauses, and what to say."""
    offers = {clause: examples.offers(clause, guards) for clause, guards in clauses.items()}
    probes = {first.sample: first}
    for own in offers.values():
        served = {probe for probe, _ in own if probe.mesh == (2,)}
        for probe in [p for p in examples.probes if p in served][:1]:
            probes[probe.sample] = probe
    names: dict[str, Any] = {}
    exec(f"{imports_for(code)}\n{code}", names)
    with try_rule(op, names[source.function_name(op)], schema_info=registry.full_schema_info(op)):
        cases = run_in_dtensor(list(probes), _SOURCES_TO_RUN)
    guilty: set[DraftClause] = set()
    notes: dict[frozenset[DraftClause], str] = {}
    for case in cases:
        finding, probe = case.finding, probes[case.study.sample]
        is_whole = set(finding.source) == {(R,)}
        if finding.result is None and (is_whole or not probe.sample.mutated):
            raise ExploreError(f"DTensor cannot use a draft for {op}: {finding.reason}")
        stops = finding.dispatch in ("raises", "diverges") and not finding.moved
        if finding.result is not None and (finding.dispatch == "wrong" or stops):
            used = Rule(finding.target or finding.source, finding.result)
            culprits = frozenset(clause for clause, own in offers.items() if (probe, used) in own)
            lead = f"Left out {used}, since" if culprits else "Whatever the rule,"
            note = (
                f"{lead} DTensor fails from {show(finding.source)} for {probe}: {finding.reason}."
            )
            if splits_keyword_tensor(probe, used):
                note = "DTensor never redistributes a keyword tensor, so that must come replicated."
            notes.setdefault(culprits, note)
            guilty |= culprits
    return guilty, [note for culprits, note in notes.items() if culprits or not guilty]


def _samples_without_a_clause(
    table: Sequence[Sample],
    samples: Sequence[Probe],
    offers: set[Offer],
    wanted: Sequence[Offer],
    admits: Callable[[Probe], bool],
) -> list[str]:
    """A line for each reason, but for samples whose rules the header names as left out."""
    accounted = {probe for probe, _ in [*offers, *wanted]}
    by_reason: dict[str, list[str]] = {}
    for sample in table:
        if _why_unusable(sample):
            by_reason.setdefault(_why_unusable(sample), []).append(f"({sample.given})")
    for probe in samples:
        if probe not in accounted and probe.sharded_sources():
            reason = (
                "no rule worth having holds there"
                if admits(probe)
                else "they do not meet the guard"
            )
            by_reason.setdefault(reason, []).append(str(probe))
    return [line for why, own in by_reason.items() for line in header.without_a_rule(own, why)]
