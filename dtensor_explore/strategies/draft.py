"""`df.dx.draft()`: a strategy for the true rules of an op, checked before it is returned."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from ..calls import stand_ins
from ..calls.call import refs_in
from ..calls.pysource import comment, literal
from ..calls.sample import Sample, as_aten_call
from ..engine.records import VARIED, CaseData
from ..errors import ExploreError
from ..placements.notation import R, show
from ..placements.options import ORDINARY
from ..progress import Progress
from ..samples.edits import call_of, is_resizable
from ..text import Code
from ..torchapi import registry, schemas
from ..torchapi.imports import imports_for, with_what_it_needs
from ..torchapi.sandbox import quietly, sandbox
from ..torchapi.schemas import Overload
from . import header, source
from .clauses import DraftClause, choose_clauses, splits_keyword_tensor
from .examples import Examples
from .guards import find_guards
from .learner import Guard
from .neighbours import Neighbours
from .probe import DraftProbe, Offer, Probe, Rule, run_in_dtensor
from .seeds import other_kinds, seeds_of, wanted_rules, with_sizes
from .try_rule import require_usable, try_rule
from .vocabulary import Vocabulary, variable
from .when import When

FORMS = ("register_sharding", "single_dim")
_VARIED_TO_LEARN_FROM, _CALLS_AT_RANDOM = 15, 40
_SOURCES_ON_2X2 = 50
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
    sample_infos = dict.fromkeys(case.sample_info for case in table)
    samples = list(
        dict.fromkeys(
            sample_info.sample for sample_info in sample_infos if sample_info.made_by != VARIED
        )
    )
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


def _has_every_output(sample: Sample) -> bool:
    count = len(schemas.return_types(sample.op))
    return schemas.returns_list(sample.op) or len(sample.traits.outputs) == count


def _why_unusable(sample: Sample) -> str:
    if not all(tensor.numel() for tensor in sample.tensors):
        return "an input is empty, and then most rules hold"
    return sample.traits.untestable or ("" if _has_every_output(sample) else "an output is None")


def _draft_op(op: Overload, table: Sequence[Sample], request: Request) -> str:
    """From one op's samples to its strategy, with the header and the lines that register it."""
    require_usable(op)
    single_dim = request.single_dim and not schemas.returns_list(op)
    when = None if request.when is None else When(request.when, op, sees_mesh=not single_dim)
    table = [as_aten_call(sample, every_output=True) for sample in table]
    samples = [DraftProbe(call_of(each), each, (2,)) for each in table if not _why_unusable(each)]

    def admits(probe: Probe) -> bool:
        is_usable = probe.sample.single and _has_every_output(probe.sample)
        return is_usable and (when is None or when.admits(probe))

    seeds = seeds_of(samples)
    neighbours = Neighbours(seeds[:8], 0, admits)
    kinds = other_kinds(seeds, neighbours, when)
    wanted, today = wanted_rules(seeds, kinds, request.partials, admits)
    taught = [*filter(admits, seeds), *kinds, *neighbours.varied(_VARIED_TO_LEARN_FROM)]
    if not taught:
        raise ExploreError(f"No sample of {op} meets when={request.when!r}, nor any call near one.")
    others = [probe for probe in samples if probe not in seeds and admits(probe)]

    examples = Examples(Vocabulary(taught + others, sees_mesh=not single_dim), taught)
    found = _guarded_clauses(wanted, examples, others, neighbours)
    if when:
        when.require_enough(found, examples)
    clauses = _without_needless_guards(found, examples)
    offers = _offers(clauses, examples)
    why = when.why_left_out(found, examples) if when else ""
    why = why or f"no sound guard was found{' without the mesh' if single_dim else ''}"
    notes = header.left_out([offer for offer in wanted if offer not in offers], why)
    exits = _exits(examples, when)
    while True:
        code = source.function_source(op, examples.vocabulary, clauses, exits, single_dim)
        guilty, trouble = _trouble_in_dtensor(op, code, clauses, examples, seeds[0])
        notes += trouble
        if not guilty:
            break
        clauses = {clause: guards for clause, guards in clauses.items() if clause not in guilty}

    offers = _offers(clauses, examples)
    lines = [
        header.checked_on(examples.probes),
        *header.gains_and_losses(offers, today, _lost_on_2x2(op, code, seeds[0], today)),
        *notes,
    ]
    lines += _samples_without_a_clause(table, samples, offers, wanted, admits)
    lines += header.in_factors(seeds[0], [rule for probe, rule in offers if probe is seeds[0]])
    if single_dim != request.single_dim:
        lines.append("Not every torch takes a list of outputs in single-dim form.")
    comments = map(comment, dict.fromkeys(lines))
    return "\n".join([*comments, source.registration(op, code, single_dim)])


def _guarded_clauses(
    wanted: Sequence[Offer],
    examples: Examples,
    other_samples: Sequence[Probe],
    neighbours: Neighbours[DraftProbe],
) -> Clauses:
    for points in choose_clauses(wanted, examples).values():
        # Only other ranks show whether a clause should count dims from the left or broadcast.
        examples.add(neighbours.other_ranks(examples.points[points[0]].probe))
    required = choose_clauses(wanted, examples)
    examples.add([*other_samples, *neighbours.small_calls()])
    return find_guards(required, examples, neighbours, _CALLS_AT_RANDOM)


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


def _in_use(op: Overload, code: str) -> AbstractContextManager[None]:
    names: dict[str, Any] = {}
    exec(f"{imports_for(code)}\n{code}", names)
    return try_rule(op, names[source.function_name(op)], schema_info=registry.full_schema_info(op))


def _lost_on_2x2(
    op: Overload, code: str, first: DraftProbe, today: Mapping[Probe, list[Rule]]
) -> list[Offer]:
    """The true rules that DTensor claims for the first call on that mesh, and the draft does not."""
    sources = dict.fromkeys(
        [((R,),) * len(first.shapes), *(r.source for r in today.get(first, ()))]
    )
    pairs = itertools.islice(itertools.product(sources, repeat=2), 1, _SOURCES_ON_2X2)
    nested = [tuple(a + b for a, b in zip(*pair, strict=True)) for pair in pairs]
    # No rank of four should get an empty shard, which torch's kinds of rule treat differently.
    first = [*with_sizes(first, [{2: 16, 3: 20}]), first][0]
    probe = DraftProbe(first.call, first.sample, (2, 2), share=slice(0, None, 4))
    before = probe.claimed_rules(nested)
    with _in_use(op, code):
        after = probe.claimed_rules([rule.source for rule in before])
    return [(probe, rule) for rule in before if rule not in after]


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
    with _in_use(op, code):
        cases = run_in_dtensor(list(probes), _SOURCES_TO_RUN)
    guilty: set[DraftClause] = set()
    notes: dict[frozenset[DraftClause], str] = {}
    for case in cases:
        source_result, probe = case.source_result, probes[case.sample_info.sample]
        is_whole = set(source_result.source) == {(R,)}
        is_refused = splits_keyword_tensor(probe, source_result.source)
        if source_result.result is None and (is_whole or not (probe.sample.mutated or is_refused)):
            raise ExploreError(f"DTensor cannot use a draft for {op}: {source_result.reason}")
        stops = source_result.dispatch in ("raises", "diverges") and not source_result.moved
        if source_result.result is not None and (source_result.dispatch == "wrong" or stops):
            used = Rule(source_result.target or source_result.source, source_result.result)
            culprits = frozenset(clause for clause, own in offers.items() if (probe, used) in own)
            lead = f"Left out {used}, since" if culprits else "Whatever the rule,"
            start = show(source_result.source)
            note = f"{lead} DTensor fails from {start} for {probe}: {source_result.reason}."
            if splits_keyword_tensor(probe, used.source):
                note = "DTensor never redistributes a keyword tensor, so that must come replicated."
            notes.setdefault(culprits, note)
            guilty |= culprits
    return guilty, [note for culprits, note in notes.items() if culprits or not guilty]


def _samples_without_a_clause(
    table: Sequence[Sample],
    samples: Sequence[DraftProbe],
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
