"""A record in words. Each sentence says only what the record holds."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from ..placements.notation import R, show_mesh
from ..text import quote_site
from .judging import CheckedCall
from .pieces import SUM
from .plan import Plan
from .processes import listed_ranks
from .records import OK, UNCHECKED, WRONG, Blame, Compared, Record
from .training import (
    BUFFER,
    GRADIENT,
    INPUT,
    INPUT_GRADIENT,
    LOSS,
    OUTPUT,
    OUTPUT_GRADIENT,
    PARAMETER,
    RESULT,
    START,
    USED_GRADIENT,
    WRITTEN_INPUT,
    Key,
)

_OUTCOMES = {"ok": "is ok", "wrong": "is wrong", "inconclusive": "is inconclusive"}
_ADVICE_ON_PIECES = {  # by the way in which pieces contradict their placement
    "shape": "That is no fault of this call. `from_local` assumes even shards unless it gets "
    "`shape` and `stride`.",
    "replicas": "That is no fault of this call. `from_local` takes a placement on trust, as a "
    "parallel style does for a plain input, and `to_local` for a gradient unless it gets "
    "`grad_placements`. Check too that these ranks get the same batch and the same seed.",
}


def _module(name: str) -> str:
    return f"`{name}`" if name else "the root module"


def tensor_in_words(key: Key) -> str:
    """What a tensor is, to follow "the"."""
    where = _module(key.name) + (f" (call {key.call + 1})" if key.call else "")
    which = f" `{key.path}`" if key.path else ""
    return {
        INPUT: f"input{which} of {where}",
        OUTPUT: f"output{which} of {where}",
        LOSS: f"loss{which}",
        BUFFER: f"buffer `{key.name}`",
        WRITTEN_INPUT: f"input{which} as the module leaves it",
        OUTPUT_GRADIENT: f"gradient that comes back to the output{which} of {where}",
        INPUT_GRADIENT: f"gradient that {where} passes back for its input{which}",
        GRADIENT: f"gradient of `{key.name}`",
        START: f"value of `{key.name}` after parallelize",
        USED_GRADIENT: f"gradient of `{key.name}` as the optimizer's step leaves it",
        PARAMETER: f"parameter `{key.name}` after the step",
        RESULT: f"result{which}",
    }[key.kind]


def _phase_in_words(module: str, phase: str) -> str:
    if phase == "step":
        return f"the optimizer's step for {_module(module)}" if module else "the optimizer's step"
    others = {"parallelize": "build or parallelize", "loss": "the loss"}
    return others.get(phase, f"the {phase} pass of {_module(module)}")


def _first_few(items: Sequence[str]) -> str:
    more = f" and {len(items) - 3:,} more" if len(items) > 3 else ""
    return ", ".join(items[:3]) + more


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def title_of(plan: Plan) -> str:
    names = f" ({', '.join(plan.topology.names)})" if plan.topology.names else ""
    return f"{plan.module_types['']} on a mesh of {show_mesh(plan.topology.mesh)}{names}"


def headline(title: str, record: Record) -> str:
    if record.blame:
        return f"{title} is wrong, first in {_phase_in_words(record.blame.module, record.blame.phase)}."
    return f"{title} {_OUTCOMES.get(record.outcome, record.outcome)}."


def _why_unfinished(record: Record) -> str:
    text = f"{record.reason[0].upper()}{record.reason[1:].rstrip('.')}."
    if record.outcome == "diverges":
        text += " On a cluster this can hang."
    places: dict[str, list[int]] = {}
    for rank, stop in enumerate(record.stops):
        if stop is not None:
            places.setdefault(_phase_in_words(stop.module, stop.phase), []).append(rank)
    told = [f"{listed_ranks(own).capitalize()}: last in {place}." for place, own in places.items()]
    if len(places) == 1 and None not in record.stops:
        told = [f"Every rank was last in {next(iter(places))}."]
    return _paragraphs(text, " ".join([*told, "Nothing was compared."]), *record.notes)


def _not_compared(record: Record) -> list[str]:
    by_reason: dict[str, dict[str, None]] = {}
    doubts: dict[str, list[str]] = {}  # of a run: the names for `allow=`, by reason
    for compared in record.compared:
        if compared.status != UNCHECKED:
            continue
        if record.results and compared.key.kind != RESULT:
            doubts.setdefault(compared.difference.text, []).append(f"`{compared.name}`")
        elif compared.is_result or compared.key.kind == OUTPUT:
            what = "Not compared" if compared.is_result else "Passed over on the way to the results"
            tensors = by_reason.setdefault(f"{what}, as {compared.difference.text}", {})
            tensors[f"the {tensor_in_words(compared.key)}"] = None
    lines = [f"{why}: {_first_few(list(tensors))}." for why, tensors in by_reason.items()]
    lines += [f"In doubt, {_first_few(names)}: {why}." for why, names in doubts.items()]
    names = list(dict.fromkeys(item.name for item in record.uncompared))
    if record.outcome == "inconclusive" and names:
        listed = ", ".join(map(repr, names[:20])) + (", ..." if names[20:] else "")
        lines.append(f"To accept that in a test, write assert_ok(allow=[{listed}]).")
        lines.append("On the command line, give --allow for each name.")
    elif record.outcome == "inconclusive":
        lines.append("There was nothing to compare, so this says nothing of the program.")
    return lines


def _wrong_calls(record: Record) -> list[str]:
    """DTensor's own faults come first, as they leave pieces that later calls find wrong too."""
    wrong = [call for call in record.calls if call.outcome.status == "wrong"]
    wrong.sort(key=lambda call: (call.outcome.is_users_mistake, call.moment))
    first_of_each = list(
        {(call.op, call.outcome.is_users_mistake): call for call in reversed(wrong)}.values()
    )
    shown = [call for call in wrong if any(call is each for each in first_of_each)][:3]
    kinds = dict.fromkeys(call.outcome.kind for call in shown if call.outcome.is_users_mistake)
    return [*map(_wrong_call, shown), *(_ADVICE_ON_PIECES[kind] for kind in kinds)]


def _wrong_call(call: CheckedCall) -> str:
    what = f"{call.op}{quote_site(call.line)}"
    reason = call.outcome.reason.rstrip(".")
    if call.row["phase"].iloc[0] == "backward":
        what = f"{call.op}, in the backward pass{quote_site(call.line)},"
    if call.outcome.is_users_mistake:
        return f"The pieces in {what} are not what their placements say: {reason}."
    text = f"DTensor's own {what} differs from the same call on whole tensors: {reason}."
    if call.op == "aten._local_scalar_dense.default":
        text += " `item()` reads the rank's own piece, so call `full_tensor()` first."
    if call.cause:
        text += f" {call.cause}."
    site = call.row["site"].iloc[0]
    text += f" The code behind it is at {site}." if site else ""
    return f"{text} To see the rule:\n  {call.code}" if call.code else text


def _counted_calls(record: Record) -> str:
    counts = Counter(call.outcome.status for call in record.calls)
    text = f"{counts['ok']:,} right"
    text += f", {counts['wrong']:,} wrong" if counts["wrong"] else ""
    return text + (f", {counts['untested']:,} untested" if counts["untested"] else "")


def explain_run(title: str, record: Record) -> str:
    if record.reason:
        return _paragraphs(headline(title, record), _why_unfinished(record))
    wrong = [compared for compared in record.compared if compared.status == WRONG]
    wrong.sort(key=lambda item: -math.inf if math.isnan(item.error) else -item.error)
    differences = [
        f"On rank {compared.ranks[0]}, the {tensor_in_words(compared.key)} is wrong: "
        f"{compared.difference.text}."
        for compared in wrong[:3]
    ]
    if wrong[3:]:
        differences.append(f"In all, {len(wrong):,} results of the ranks are wrong.")
    matched = (
        "The ranks' collectives match" if any(record.collectives) else "No rank makes a collective"
    )
    lines = [f"{matched}. No op is called on DTensors."]
    if record.calls:
        made = sum(call.count_made for call in record.calls)
        compared = sum(call.count_compared for call in record.calls)
        lines = [
            f"Distinct DTensor calls, judged on their real values: {_counted_calls(record)}.",
            f"They were made {made:,} times, of which {compared:,} were compared.",
        ]
    untested = list(
        dict.fromkeys(call.op for call in record.calls if call.outcome.status == "untested")
    )
    if untested:
        lines.append(f"Untested, with the reasons in report.calls: {', '.join(untested[:6])}.")
    if any(compared.difference.kind == "replicas" for compared in wrong):
        lines.append(
            "`from_local` takes a placement on trust, and unseeded ranks draw their own values."
        )
    elif count := sum(compared.status != UNCHECKED for compared in record.compared):
        lines.append(f"Compared with the reference: {count:,} results of the ranks.")
    elif record.outcome != "inconclusive":
        lines.append("No result was compared, as there is no reference=.")
    if any(compared.key.kind == PARAMETER for compared in record.uncompared):
        lines.append(
            "Some parameters are out of step between ranks. Allow one only if each rank is meant to "
            "hold its own, as of an expert, a pipeline stage or a shard. Copies need equal starts, "
            "equal optimizers and equal gradients. Gradients differ after a last backward pass under "
            "`no_sync`, without an all-reduce of their own, or if a later layer that is sharded by "
            "hand does not all-reduce the gradient of its input."
        )
    lines += [*record.notes, *_not_compared(record)]
    return _paragraphs(
        headline(title, record),
        *_wrong_calls(record),
        "\n".join(differences),
        "\n".join(lines),
        "\n".join(_most_bytes(record)),
    )


def _most_bytes(record: Record) -> list[str]:
    by_line: Counter[str] = Counter()
    for announced in record.collectives[0]:
        by_line[f"{announced.call.name}{quote_site(announced.line)}"] += announced.call.sent_bytes
    by_call: Counter[str] = Counter()
    for call in record.calls:
        by_call[f"{call.op}{quote_site(call.line)}"] += call.comm_bytes
    lines = []
    for heading, sizes in (
        ("DTensor calls that move", by_call),
        ("Collectives that move", by_line),
    ):
        most = [f"  {size:,} bytes: {what}" for what, size in sizes.most_common(3) if size]
        lines += [f"{heading} the most on a rank:", *most] if most else []
    return lines


def explain_check(plan: Plan, record: Record) -> str:
    title = headline(title_of(plan), record)
    if record.reason:
        hint = ""
        in_a_pass = any(stop and stop.phase in ("forward", "loss") for stop in record.stops)
        if record.outcome == "raises" and plan.batch_parts > 1 and in_a_pass:
            hint = f"Note that split= cuts dim 0 of every input into {plan.batch_parts} parts."
        return _paragraphs(title, _why_unfinished(record), hint)
    paragraphs = []
    if record.blame:
        faults = _wrong_calls(record)
        paragraphs = [
            _what_is_wrong(record.blame),
            *(faults or [_advice(plan, record, record.blame)]),
        ]
        if record.calls and not faults:
            paragraphs.append(f"DTensor's own calls there, one by one: {_counted_calls(record)}.")
    lines = [*_what_was_compared(plan, record), *record.notes, *_not_compared(record)]
    return _paragraphs(title, *paragraphs, "\n".join(lines))


def _what_is_wrong(blame: Blame) -> str:
    module, _, first, result = blame
    when = f"In step {first.step + 1}, the" if first.step else "The"
    lines = [f"{when} {tensor_in_words(first.key)} is wrong: {first.difference.text}."]
    if first.key.kind == INPUT:
        lines.append(
            f"Nothing before it is, so look at the code of {_module(module)} between its submodules."
        )
    if result.key != first.key:
        lines.append(f"That spoils the {tensor_in_words(result.key)}: {result.difference.text}.")
    return " ".join(lines)


def _what_was_compared(plan: Plan, record: Record) -> list[str]:
    kinds = Counter(
        compared.key.kind
        for compared in record.compared
        if compared.status != UNCHECKED and not compared.step
    )
    words = {
        OUTPUT: "module outputs",
        LOSS: "losses",
        GRADIENT: "parameters' gradients",
        BUFFER: "buffers",
        WRITTEN_INPUT: "written inputs",
        PARAMETER: "stepped parameters",
    }
    listed = ", ".join(f"{text} ({kinds[kind]:,})" for kind, text in words.items() if kinds[kind])
    steps = 1 + max((compared.step for compared in record.compared), default=0)
    lines = [f"Compared with the whole module: {listed or 'nothing'}."]
    if steps > 1:
        lines[0] = f"{lines[0][:-1]}, in each of {steps} steps."
    if listed and not any(compared.key.kind == GRADIENT for compared in record.compared):
        lines.append("No parameter has a gradient, in the whole module or on the ranks.")
    if record.changes.get("without_randomness") or record.keeps_randomness:
        lines.append(
            "The module draws random numbers, so its values were compared with that taken out."
        )
    for item in record.compared:
        is_cut = any(p != R and dim not in plan.split for dim, p in item.free_placements.items())
        if item.key == Key(OUTPUT, "") and not item.step and item.status == OK and is_cut:
            read_as = item.placement.rstrip("?")
            lines.append(f"Each rank's output is only a piece of the whole, read as {read_as}.")
    gradients = [
        compared
        for compared in record.compared
        if compared.key.kind == GRADIENT and compared.status == OK
    ]
    telling = {
        compared.key for compared in gradients if compared.largest or compared.difference.kind
    }
    zeros = [
        f"the {tensor_in_words(compared.key)}"
        for compared in gradients
        if not compared.step and compared.key not in telling
    ]
    if zeros:
        lines.append(f"All zeros on this batch, here and on the ranks: {_first_few(zeros)}.")
    return lines


def _summed_dims(plan: Plan, compared: Compared) -> list[int | None]:
    """The mesh dims beside the batch's along which a right tensor is right only as a sum."""
    free = compared.free_placements if compared.status == OK else {}
    return [
        dim for dim, placement in free.items() if placement.is_partial and dim not in plan.split
    ]


def _shares_before(
    plan: Plan, record: Record, first: Compared, kinds: Sequence[str]
) -> list[Compared]:
    """The tensors just before `first` that are right only as a sum over ranks, the latest first."""
    earlier = itertools.takewhile(
        lambda compared: (compared.step, compared.key) != (first.step, first.key), record.compared
    )
    of_kinds = [compared for compared in earlier if compared.key.kind in kinds]
    return list(
        itertools.takewhile(lambda compared: _summed_dims(plan, compared), reversed(of_kinds))
    )


def _advice(plan: Plan, record: Record, blame: Blame) -> str:
    """What else was seen that fits the first wrong tensor, and what would mend it."""
    first, key = blame.first, blame.first.key
    mend = first.difference.fix or blame.result.difference.fix
    for pair in record.untied:
        if key.name in pair or (
            plan.on_meta and key.module in (n.rpartition(".")[0] for n in pair)
        ):
            return (
                f"`{pair[0]}` and `{pair[1]}` are one parameter in the whole module, but two on the "
                "ranks. Tie them again after parallelising."
            )
    for pair in record.ties:
        if key.kind == GRADIENT and key.name in pair and plan.step:
            return (
                f"`{pair[0]}` and `{pair[1]}` are one parameter, whose gradient is the sum over both "
                "uses. If different ranks make those, all-reduce it between them."
            )
    for compared in record.compared:
        layout = [compared.free_placements.get(dim) for dim in plan.split]
        if compared.key.kind == LOSS and SUM in layout and first.difference.kind == "multiple":
            mend = "The loss sums over the batch, but data parallelism averages gradients: make it a mean."
    if key.kind in (INPUT, OUTPUT, LOSS) and not record.keeps_randomness:
        return _forward_advice(plan, record, first) or mend
    shares = _shares_before(plan, record, first, [OUTPUT_GRADIENT, INPUT_GRADIENT])
    if key.kind == GRADIENT and shares:
        return f"{mend} The {tensor_in_words(shares[-1].key)} is already only a share on each rank.".strip()
    if key.kind == GRADIENT:
        return f"{mend} {_how_many_gradients(plan, record, first)}".strip()
    return mend


def _how_many_gradients(plan: Plan, record: Record, first: Compared) -> str:
    of_step = [compared for compared in record.compared if compared.step == first.step]
    statuses = [compared.status for compared in of_step if compared.key.kind == GRADIENT]
    text = f"Of {len(statuses):,} gradients, {statuses.count(WRONG):,} are wrong."
    if statuses.count(WRONG) == 1:
        return ""
    between = {compared.status for compared in of_step if compared.key.kind == OUTPUT_GRADIENT}
    if plan.step and between == {OK} and OK not in statuses and not first.difference.fix:
        text += (
            " Those between the modules are right but for their scale, so look at how the step "
            "scales its loss, and at how it reduces, scales or clips the gradients afterwards."
        )
    return text


def _forward_advice(plan: Plan, record: Record, first: Compared) -> str:
    key = first.key
    for name, match in record.parameters.items():
        is_inside = not key.name or name.startswith(f"{key.name}.")
        if match.found_by == "changed" and is_inside:
            return (
                f"After parallelize, `{name}` no longer has the values that build gave. If it is "
                'meant to draw or load the weights, build the module under torch.device("meta"): '
                "the whole module then takes them from the ranks."
            )
    shares = _shares_before(plan, record, first, [OUTPUT])
    if shares:
        over = plan.dim_name(_summed_dims(plan, shares[-1])[0])
        return (
            f"Just before, the {tensor_in_words(shares[-1].key)} is a partial sum: it is right only once it "
            f"is added up over {over}. All-reduce it there, as RowwiseParallel does with "
            "output_layouts=Replicate(), its default."
        )
    cause = "" if first.difference.fix else _cause_among_slices(plan, record, first)
    if cause or plan.batch_parts == 1 or first.difference.fix:
        return cause
    has_a_gradient = any(
        compared.key == key._replace(kind=OUTPUT_GRADIENT) for compared in record.compared
    )
    if key.kind == LOSS or (key.kind == OUTPUT and not first.shape and has_a_gradient):
        return (
            "Each rank takes the loss of its own part of the batch, and neither the mean nor the "
            "sum of those is the whole batch's. If the parts count different numbers of tokens, as "
            "with ignored labels, sum the loss on each rank and divide it by the mean count over "
            "the ranks."
        )
    if key.kind == OUTPUT and not key.name and not first.shape:
        return (
            "Each rank computes it from its own part of the batch, and neither the mean nor the "
            "sum of those is the whole batch's. If it is meant to stay a rank's own, as a logged "
            "metric may be, leave it out of what the module returns here."
        )
    for item in record.compared:
        is_own = item.key.kind == BUFFER and item.key.module == key.name
        if is_own and item.status == WRONG and item.difference.kind in ("replicas", "shares"):
            return (
                f"Its buffer `{item.key.name}` also differs between the ranks, as when each takes "
                "the statistics of its own part of the batch."
            )
    return ""


def _cause_among_slices(plan: Plan, record: Record, first: Compared) -> str:
    """For a module that is given right slices of a plain tensor, and makes a wrong one of them."""
    module = record.blame.module if record.blame else ""
    earlier = itertools.takewhile(lambda compared: compared is not first, record.compared)
    seen = [
        compared
        for compared in earlier
        if compared.step == first.step and compared.key.kind in (INPUT, OUTPUT)
    ]
    cuts = [
        (mesh_dim, placement.dim)
        for compared in seen[-1:]
        for mesh_dim, placement in compared.free_placements.items()
        if compared.status == OK and placement.is_shard and mesh_dim not in plan.split
    ]
    if not cuts:
        return ""
    mesh_dim, dim = cuts[0]
    text = (
        f"Just before, the {tensor_in_words(seen[-1].key)} is right, but each rank holds only a slice "
        f"of it along dim {dim}, over {plan.dim_name(mesh_dim)}."
    )
    for name, match in record.parameters.items():
        if name.rpartition(".")[0] == module and match.free_placements.get(mesh_dim) == R:
            return (
                f"{text} Yet each rank holds all of `{name}`. If that has an entry for each head or "
                "feature, shard it too, so that a rank uses the entries of its own slice."
            )
    return (
        f"{text} An op along that dim, such as a chunk, a softmax or a norm, sees only the slice. "
        "Gather it first, as ColwiseParallel does with output_layouts=Replicate(), and give the "
        "next RowwiseParallel input_layouts=Replicate()."
    )
