"""`df.dx.draft()`: a strategy for the true rules of an op, checked before it is returned."""

import ast
import builtins
import functools
import itertools
import math
import random
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from ..calls import kernels
from ..calls.call import as_comment, literal, refs_in
from ..calls.sample import Sample, as_aten_call
from ..engine.records import VARIED, CaseData
from ..errors import ExploreError, describe
from ..placements.notation import ORDINARY, R, partial, show
from ..progress import Progress
from ..samples.changes import (
    MOST_ELEMENTS,
    call_of,
    is_quantity,
    is_resizable,
    numbers_beside,
    resize_call,
    testable_sample,
)
from ..text import Code
from ..torchapi import registry, schemas
from ..torchapi.imports import imports_for, names_in, with_what_it_needs
from ..torchapi.sandbox import sandbox, with_python_warnings
from ..torchapi.schemas import Overload
from ..torchapi.trees import leaves
from . import source
from .clauses import DraftClause, Examples, choose_clauses, find_guards, splits_keyword_tensor
from .learner import Guard
from .probe import DraftProbe, NearbyCalls, Offer, Probe, Rule, run_in_dtensor, uses_rare_placement
from .try_rule import require_usable, try_rule
from .vocabulary import Vocabulary, arguments_scope, variable


class AuthorsGuard:
    """A Python expression in the arguments of one op. Only calls that meet it get rules."""

    def __init__(self, text: object, op: schemas.Overload, sees_mesh: bool) -> None:
        if not isinstance(text, str):
            raise ExploreError(
                f'when is a Python expression in a string, such as "min != max", not {text!r}.'
            )
        try:
            tree = ast.parse(f"({text.strip()}\n)", mode="eval")
        except (SyntaxError, ValueError) as error:
            raise ExploreError(
                f"when={text!r} is no Python expression: {describe(error)}"
            ) from error
        self._op, self._text = op, text
        arguments = [p.name for p in schemas.parameters(op)]
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        known = {*arguments, "torch", "math", *vars(builtins), *(["world_size"] * sees_mesh)}
        known |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
        self.names = {variable(node.id) for node in names if node.id in arguments}
        for node in names:
            if node.id not in known:
                raise ExploreError(
                    f"when={text!r} uses `{node.id}`, which {op} does not have. "
                    f"Its arguments are {', '.join(arguments)}."
                )
            node.id = variable(node.id) if node.id in arguments else node.id
        self.code = ast.unparse(tree)
        self._compiled = compile(self.code, "<when>", "eval")
        constants = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
        numbers = [sign * n for n in constants if isinstance(n, (int, float)) for sign in (1, -1)]
        self._edges = [*constants, *numbers, *(near for n in numbers for near in numbers_beside(n))]

    def admits(self, probe: Probe) -> bool:
        try:
            return bool(eval(self._compiled, arguments_scope(probe)))
        except Exception as error:
            raise ExploreError(
                f"when={self._text!r} raises on the call {self._op}{probe}: {describe(error)}. "
                "Of a tensor, it may read `shape`, `ndim` and `dtype`."
            ) from error

    def boundary_arguments(self, probe: Probe) -> list[dict[str, object]]:
        """Changes that put each argument that it names at each of its constants, and beside it."""
        named = [p.name for p in probe.call.plain_parameters if variable(p.name) in self.names]
        return [{name: value} for name in named for value in dict.fromkeys(self._edges)]

    def require_enough(
        self, clauses: Mapping[DraftClause, Sequence[Guard]], examples: Examples
    ) -> None:
        """Raise if a rule needs more of the numbers, or of any argument that the author named.

        Which dim is sharded, even shards, dtypes, and other flags and modes are left to the draft.
        """
        plain = {variable(p.name): p for p in examples.vocabulary.plain}
        authors = {name for name, p in plain.items() if name in self.names or is_quantity(p)}
        for clause, guards in clauses.items():
            for guard in guards:
                added = [
                    p for p in guard if names_in(p.code) & authors and "d" not in names_in(p.code)
                ]
                why = self._refutation(clause, tuple(p for p in guard if p not in added), examples)
                if why:
                    raise ExploreError(
                        f"when={self._text!r} is refuted by {why}. No call refuted it together "
                        f"with `{' and '.join(p.code for p in added)}`."
                    )

    def why_left_out(
        self, clauses: Mapping[DraftClause, Sequence[Guard]], examples: Examples
    ) -> str:
        """A call that refutes the guard for a clause that got none. It raises if none got any."""
        for clause in (clause for clause, guards in clauses.items() if not guards):
            why = self._refutation(clause, (), examples)
            if why and not any(clauses.values()):
                raise ExploreError(f"when={self._text!r} is refuted by {why}.")
            if why:
                return f"your guard is refuted by {why}"
        return ""

    def _refutation(self, clause: DraftClause, guard: Guard, examples: Examples) -> str:
        outcomes = examples.outcomes(clause)
        for n, point in examples.at(examples.passing(clause, [guard])[0] & outcomes.bad):
            if n in outcomes.rules:
                return f"the call {self._op}{point.probe}, which meets it: {outcomes.rules[n]} is false there"
        return ""


def checked_on_line(probes: Sequence[Probe]) -> str:
    ranks = sorted({probe.call.ndim for probe in probes})
    longest = max(n for probe in probes for shape in probe.shapes for n in (1, *shape))
    worlds = sorted({probe.mesh[0] for probe in probes})
    return (
        f"Drafted from samples, and checked on {len(probes)} calls: {_span(ranks)} dims, "
        f"sizes up to {longest}, {_span(worlds)} ranks."
    )


def _span(numbers: Sequence[int]) -> str:
    return f"{numbers[0]} to {numbers[-1]}" if len(numbers) > 1 else str(numbers[0])


def _listed(texts: Iterable[str], most: int) -> str:
    distinct = list(dict.fromkeys(texts))
    more = f"; and {len(distinct) - most} more" if len(distinct) > most else ""
    return "; ".join(distinct[:most]) + more


def gains_and_losses(
    offers: Collection[Offer], today: Mapping[Probe, Sequence[Rule]], lost_on_2x2: Sequence[Offer]
) -> list[str]:
    """`today` has the true rules that DTensor claims, for the calls on which it was asked."""
    gained = [rule for probe, rule in offers if probe in today and rule not in today[probe]]
    gained.sort(key=lambda rule: (bool(rule.reduce_ops), str(rule)))
    lost = [(p, rule) for p, rules in today.items() for rule in rules if (p, rule) not in offers]
    lost = lost or list(lost_on_2x2)
    gains = f"Against today's DTensor, it gains {_listed(map(str, gained), 3) or 'nothing'}."
    if not lost:
        return [f"{gains} It loses nothing."]
    return [
        gains,
        f"It loses {_listed((str(rule) for _, rule in lost), 12)}. The first is for {lost[0][0]}.",
    ]


def left_out_lines(offers: Sequence[Offer], reason: str) -> list[str]:
    if not offers:
        return []
    rules = _listed((str(rule) for _, rule in offers), 3)
    return [f"Left out, as {reason}: {rules}. The first holds for {offers[0][0]}."]


def without_a_rule_lines(samples: Sequence[str], reason: str) -> list[str]:
    """`samples` are the texts of calls."""
    if not samples:
        return []
    return [f"{len(samples)} sample(s) get no clause, as {reason}: {_listed(samples, 2)}."]


def einsum_lines(probe: Probe, rules: Collection[Rule]) -> list[str]:
    """A call's rules as an einsum, such as `mk,kn->mn`, if the op sums over a dim of two inputs."""
    shapes = [*probe.shapes, *(meta.shape for meta in probe.sample.traits.outputs)]
    letters = [["_"] * len(shape) for shape in shapes]
    free, summed = iter("bmnijpqrsacdefgh"), iter("kluvwxyz")
    rows = [
        [layout[0] for layout in (*rule.source, *rule.output)]
        for rule in rules
        if not rule.reduce_ops
    ]
    count = len(probe.shapes)
    if count < 2 or len(rows) > 8:
        return []
    for row in sorted(rows, key=lambda layout: [(p == R, p.dim) for p in layout]):
        if not all(p.is_shard or p == partial("sum") for p in row[count:]):
            return []
        letter = next(free if all(p.is_shard for p in row[count:]) else summed)
        for own, placement in zip(letters, row, strict=True):
            if placement.is_shard and own[placement.dim] != "_":
                return []
            if placement.is_shard:
                own[placement.dim] = letter
    words = ["".join(own) for own in letters]
    inputs, outputs = ",".join(words[:count]), ",".join(words[count:])
    explains = "k" in inputs and "_" not in inputs and len(set(words[:count])) > 1
    return [f"In factors, for {probe}: {inputs}->{outputs}."] if explains else []


_MOST_SEEDS = 32  # samples whose rules are searched
_MOST_TO_ASK = 16  # kinds of call whose partial rules are searched, and DTensor's own asked for
_MOST_ELEMENTS = 1000  # of a sample that is searched as it is, and not made smaller first


def seeds_of(samples: Sequence[DraftProbe]) -> list[DraftProbe]:
    """The calls whose rules are searched, those with the most dims to shard first: the samples,
    and for each kind of them one with small, even sizes, on which the most rules hold."""
    distinct: dict[Hashable, DraftProbe] = {}
    for probe in samples:
        distinct.setdefault((probe.shapes, probe.sample.args), probe)
    ranked = sorted(distinct.values(), key=lambda probe: -probe.sample.shardable_dims)
    seeds, kinds = [], set()
    for probe in ranked[:_MOST_SEEDS]:
        kind = _kind_of_call(probe)
        is_large = max(map(math.prod, probe.shapes)) > _MOST_ELEMENTS
        is_odd = any(n % 2 and n > 1 for shape in probe.shapes for n in shape)
        even = _with_even_sizes(probe) if is_large or (is_odd and kind not in kinds) else []
        kinds.add(kind)
        seeds += even if even and is_large else [*even, probe]
    first = seeds[0]
    if 1 in leaves(first.shapes):  # a batch of 1 shows no batch rule
        seeds = with_sizes(first, [{1: 2}]) + seeds
    return seeds


def _kind_of_call(probe: DraftProbe) -> str:
    """Equal for calls that differ only in sizes above 1 and in numbers other than 0."""
    call = probe.call
    numbers = list(filter(is_quantity, call.plain_parameters))
    modes = [call.arguments[p.name] for p in call.parameters if p not in numbers]
    zeros = [call.arguments[p.name] == 0 for p in numbers]
    return repr(([[n > 1 for n in shape] for shape in probe.shapes], modes, zeros))


def _with_even_sizes(probe: DraftProbe) -> list[DraftProbe]:
    """The call with small, even sizes that are still unlike each other, if the op takes it."""
    sizes = sorted({n for shape in probe.shapes for n in shape if n > 2})
    choices = [
        {n: 4 + 2 * i for i, n in enumerate(sizes)},
        {n: 2 ** (2 + i) for i, n in enumerate(sizes)},
        {n: 2 * n for n in sizes},
    ]
    return with_sizes(probe, choices)


def with_sizes(probe: DraftProbe, choices: Sequence[dict[int, int]]) -> list[DraftProbe]:
    """The call with the first of these changes of sizes that the op takes, if it takes any."""
    if is_resizable(probe.call):
        for new in choices:
            sample = testable_sample(resize_call(probe.call, new, random.Random(0), follow=True))
            if (
                sample
                and sample.is_one_aten_call
                and max(t.numel() for t in sample.tensors) < MOST_ELEMENTS
            ):
                return [DraftProbe(call_of(sample), sample, probe.mesh)]
    return []


def other_kinds(
    seeds: Sequence[DraftProbe], neighbours: NearbyCalls[DraftProbe], when: AuthorsGuard | None
) -> list[DraftProbe]:
    """Calls that the samples may lack, such as the one with the default arguments."""
    probes = neighbours.other_kinds(seeds[0])
    resizable = [probe for probe in (seeds[0], *probes, *seeds) if is_resizable(probe.call)]
    for probe in seeds:
        probes += [] if is_resizable(probe.call) else neighbours.other_ranks(probe)
    for probe in resizable[:1]:
        probes += neighbours.other_kinds(probe) + neighbours.other_ranks(probe)
        if when:
            edges = map(probe.call.with_arguments, when.boundary_arguments(probe))
            probes += neighbours.valid_probes(edges, probe.mesh)
    return probes


def wanted_rules(
    seeds: Sequence[DraftProbe],
    kinds: Sequence[DraftProbe],
    partials: list[str] | None,
    admits: Callable[[Probe], bool],
) -> tuple[list[Offer], dict[Probe, list[Rule]]]:
    """The rules that the draft should give, and the true ones that DTensor claims today."""
    # Other calls with new scalars, or dims of size 1, would bring rules that hold only for those.
    scalars = seeds[0].shapes.count(())
    full = [p for p in kinds if p.shapes.count(()) <= scalars and 1 not in leaves(p.shapes)]
    probes = [probe for probe in (*seeds, *full) if not probe.sample.traits.untestable]
    by_kind = {(_kind_of_call(probe), admits(probe)): probe for probe in reversed(probes)}
    typical = [probe for probe in probes if probe in by_kind.values()]
    has_rule = registry.path_of(seeds[0].sample.op) != "none"
    valid: dict[Probe, list[Rule]] = {}
    today: dict[Probe, list[Rule]] = {}
    for probe in probes:
        sources = probe.sharded_sources() if probe in typical or probe in seeds else []
        if probe in typical[:_MOST_TO_ASK]:
            sources += probe.partial_sources(ORDINARY if has_rule else partials or ["sum"])
        valid[probe] = probe.valid_rules(sources)
        if probe in typical[:_MOST_TO_ASK] or not has_rule:
            today[probe] = probe.claimed_rules([rule.source for rule in valid[probe]])
    asked_for = {"sum"} if partials is None else set(partials)
    wanted: list[Offer] = []
    for probe in filter(admits, probes):
        rules = [rule for rule in valid[probe] if rule.reduce_ops <= asked_for]
        rules += [
            rule
            for rule in today.get(probe, ())
            if partials is None or rule.reduce_ops <= asked_for
        ]
        usable = [
            rule
            for rule in rules
            if not (uses_rare_placement(rule) or splits_keyword_tensor(probe, rule.source))
        ]
        trivial = probe.trivial_rules(usable)
        wanted += [(probe, rule) for rule in dict.fromkeys(usable) if rule not in trivial]
    return wanted, today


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


def draft(table: Sequence[CaseData], form: str, when: str | None, partials: object) -> Code:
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
            if sample.is_one_aten_call:
                by_op.setdefault(sample.op, []).append(sample)
        chains = [sample for sample in samples if not sample.is_one_aten_call and sample.traits.ops]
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
                    parts.append(
                        with_python_warnings(functools.partial(_draft_op, op, own, request))
                    )
                progress.advance(1)
    if not parts:
        raise ExploreError(refusals[0])
    if chains:
        refusals.append(f"Not drafted: {len(chains)} sample(s) that turn into {inner}.")
    return Code(with_what_it_needs([*parts, *(f"{as_comment(why)}\n" for why in refusals)]))


def _reduce_ops(partials: object) -> list[str] | None:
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
    kernels.provide_stand_ins([op])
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
    when = (
        None if request.when is None else AuthorsGuard(request.when, op, sees_mesh=not single_dim)
    )
    table = [as_aten_call(sample, every_output=True) for sample in table]
    samples = [
        DraftProbe(call_of(sample), sample, (2,)) for sample in table if not _why_unusable(sample)
    ]

    def admits(probe: Probe) -> bool:
        is_usable = probe.sample.is_one_aten_call and _has_every_output(probe.sample)
        return is_usable and (when is None or when.admits(probe))

    seeds = seeds_of(samples)
    neighbours = NearbyCalls(seeds[:8], 0, admits)
    kinds = other_kinds(seeds, neighbours, when)
    wanted, today = wanted_rules(seeds, kinds, request.partials, admits)
    taught = [*filter(admits, seeds), *kinds, *neighbours.varied(_VARIED_TO_LEARN_FROM)]
    if not taught:
        raise ExploreError(f"No sample of {op} meets when={request.when!r}, nor any call near one.")
    others = [probe for probe in samples if probe not in seeds and admits(probe)]

    examples = Examples(Vocabulary(taught + others, sees_mesh=not single_dim), taught)
    # If DTensor can use no rule for the op, this raises before the long search.
    without_clauses = source.function_source(op, examples.vocabulary, {}, [], single_dim)
    _clauses_failing_in_dtensor(op, without_clauses, {}, examples, seeds[0])
    found = _guarded_clauses(wanted, examples, others, neighbours)
    if when:
        when.require_enough(found, examples)
    clauses = _without_needless_guards(found, examples)
    offers = _offers(clauses, examples)
    why = when.why_left_out(found, examples) if when else ""
    why = why or f"no sound guard was found{' without the mesh' if single_dim else ''}"
    notes = left_out_lines([offer for offer in wanted if offer not in offers], why)
    exits = _early_returns(examples, when)
    while True:
        code = source.function_source(op, examples.vocabulary, clauses, exits, single_dim)
        guilty, trouble = _clauses_failing_in_dtensor(op, code, clauses, examples, seeds[0])
        notes += trouble
        if not guilty:
            break
        clauses = {clause: guards for clause, guards in clauses.items() if clause not in guilty}

    offers = _offers(clauses, examples)
    lines = [
        checked_on_line(examples.probes),
        *gains_and_losses(offers, today, _lost_on_2x2(op, code, seeds[0], today)),
        *notes,
    ]
    lines += _samples_without_a_clause(table, samples, offers, wanted, admits)
    lines += einsum_lines(seeds[0], [rule for probe, rule in offers if probe is seeds[0]])
    if single_dim != request.single_dim:
        lines.append("Not every torch takes a list of outputs in single-dim form.")
    comments = map(as_comment, dict.fromkeys(lines))
    return "\n".join([*comments, source.registration(op, code, single_dim)])


def _guarded_clauses(
    wanted: Sequence[Offer],
    examples: Examples,
    other_samples: Sequence[Probe],
    neighbours: NearbyCalls[DraftProbe],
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
    offers = {
        (draft_clause, g): examples.offers(draft_clause, [g])
        for draft_clause, guards in clauses.items()
        for g in guards
    }
    for key in sorted(offers, key=lambda key: len(offers[key])):
        own = offers.pop(key)
        if not own <= set().union(*offers.values()):
            offers[key] = own
    kept = {
        draft_clause: [g for g in guards if (draft_clause, g) in offers]
        for draft_clause, guards in clauses.items()
    }
    return {clause: guards for clause, guards in kept.items() if guards}


def _early_returns(examples: Examples, when: AuthorsGuard | None) -> list[tuple[str, str]]:
    """The kinds of call that get only the replicated rule, as conditions with their reasons."""
    vocabulary, probes = examples.vocabulary, examples.probes
    varied = [probe for probe in probes if is_resizable(probe.call)]
    unchecked = []
    for parameter in vocabulary.parameters:
        name = variable(parameter.name)
        values = vocabulary.values(parameter, probes)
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


def _try_draft(op: Overload, code: str) -> AbstractContextManager[None]:
    return try_rule(op, f"{imports_for(code)}\n{code}")


def _lost_on_2x2(
    op: Overload, code: str, first: DraftProbe, today: Mapping[Probe, list[Rule]]
) -> list[Offer]:
    """The true rules that DTensor claims for the first call on that mesh, and the draft does not."""
    sources = dict.fromkeys(
        [((R,),) * len(first.shapes), *(rule.source for rule in today.get(first, ()))]
    )
    pairs = itertools.islice(itertools.product(sources, repeat=2), 1, _SOURCES_ON_2X2)
    nested = [tuple(a + b for a, b in zip(*pair, strict=True)) for pair in pairs]
    # No rank of four should get an empty shard, which torch's kinds of rule treat differently.
    first = [*with_sizes(first, [{2: 16, 3: 20}]), first][0]
    probe = DraftProbe(first.call, first.sample, (2, 2), share=slice(0, None, 4))
    before = probe.claimed_rules(nested)
    with _try_draft(op, code):
        after = probe.claimed_rules([rule.source for rule in before])
    return [(probe, rule) for rule in before if rule not in after]


def _clauses_failing_in_dtensor(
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
    with _try_draft(op, code):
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
            by_reason.setdefault(_why_unusable(sample), []).append(f"({sample.arguments_text})")
    for probe in samples:
        if probe not in accounted and probe.sharded_sources():
            reason = (
                "no rule worth having holds there"
                if admits(probe)
                else "they do not meet the guard"
            )
            by_reason.setdefault(reason, []).append(str(probe))
    return [line for why, own in by_reason.items() for line in without_a_rule_lines(own, why)]
