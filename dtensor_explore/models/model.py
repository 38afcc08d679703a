"""A checked model in tables and in words."""

import html
import itertools
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ..placements.notation import Placement, R, show_mesh
from .comparison import CHANGED, OK, UNCHECKED, WRONG, ZERO, Compared
from .examination import Examination
from .training import (
    BUFFER,
    GRADIENT,
    INPUT,
    INPUT_GRADIENT,
    LOSS,
    OUTPUT,
    OUTPUT_GRADIENT,
    PARAMETER,
    USED_GRADIENT,
    Key,
)


def _module(name: str) -> str:
    return f"`{name}`" if name else "the root module"


def _worst(found: Sequence[Compared]) -> Compared | None:
    order = (OK, UNCHECKED, WRONG)
    return max(
        found,
        key=lambda c: (order.index(c.status), 0 if math.isnan(c.error) else c.error),
        default=None,
    )


def _grouped(found: Sequence[Compared]) -> dict[tuple[str, str], Compared | None]:
    groups: dict[tuple[str, str], list[Compared]] = {}
    for each in found:
        groups.setdefault((each.key.what, each.key.name), []).append(each)
    return {key: _worst(own) for key, own in groups.items()}


def _cells(found: Compared | None, prefix: str = "") -> dict[str, Any]:
    cells = {"placement": "", "error": math.nan, "allowed": math.nan, "status": UNCHECKED}
    return {prefix + name: getattr(found, name) if found else none for name, none in cells.items()}


def _reason(*found: Compared | None) -> str:
    return next((each.difference.text for each in found if each and each.difference.text), "")


def collectives_table(done: Examination) -> pd.DataFrame:
    """Those of rank 0, with the bytes of the rank that hands over the most."""
    names = [[each.collective.name for each in own] for own in done.sent]
    alike = [own for own, called in zip(done.sent, names, strict=True) if called == names[0]]
    rows = []
    for ranks in zip(*alike, strict=True):
        step, module, phase, (name, _, members, _) = ranks[0]
        rows.append(
            (
                step,
                phase,
                module,
                name,
                ", ".join(map(str, members)),
                max(each.collective.size for each in ranks),
            )
        )
    return pd.DataFrame(
        rows, columns=["step", "phase", "module", "collective", "ranks", "comm_bytes"]
    )


def modules_table(done: Examination) -> pd.DataFrame:
    worst, sent = _grouped(done.compared), collectives_table(done)
    sizes = sent[sent["phase"] != "parallelize"].groupby("module")["comm_bytes"].sum()
    rows = []
    for name, kind in done.types.items():
        output, gradient = worst.get((OUTPUT, name)), worst.get((OUTPUT_GRADIENT, name))
        why = _reason(output, gradient) if output else done.reason or "it was not called"
        first = done.blame.phase if done.blame and done.blame.module == name else ""
        cells = {
            **_cells(output),
            **_cells(gradient, "grad_"),
            "comm_bytes": int(sizes.get(name, 0)),
        }
        rows.append({"module": name, "type": kind, **cells, "first_wrong": first, "reason": why})
    return pd.DataFrame(rows)


def parameters_table(done: Examination) -> pd.DataFrame:
    worst, rows = _grouped(done.compared), []
    for start in done.starts:
        name = start.key.name
        gradient, stepped = worst.get((GRADIENT, name)), worst.get((PARAMETER, name))
        used = worst.get((USED_GRADIENT, name))
        overall = _worst([each for each in (gradient, used, stepped) if each])
        *cells, _ = _cells(gradient).values()
        ending = (
            (overall.status, _reason(start, gradient, used, stepped))
            if overall
            else (UNCHECKED, "it gets no gradient")
        )
        rows.append(
            (
                name,
                list(start.shape),
                start.placement,
                start.local_bytes,
                *cells,
                stepped.error if stepped else math.nan,
                *ending,
            )
        )
    columns = "parameter shape placement local_bytes grad_placement grad_error grad_allowed "
    columns += "step_error status reason"
    return pd.DataFrame(rows, columns=columns.split())


def subject(key: Key) -> str:
    where = _module(key.name) + (f" (call {key.call + 1})" if key.call else "")
    nth = f" {key.position}" if key.position else ""
    return {
        INPUT: f"input{nth} that {where} is given",
        OUTPUT: f"output{nth} of {where}",
        LOSS: "loss",
        BUFFER: f"buffer `{key.name}`",
        OUTPUT_GRADIENT: f"gradient that comes back to the output{nth} of {where}",
        INPUT_GRADIENT: f"gradient that {where} passes back for its input{nth}",
        GRADIENT: f"gradient of `{key.name}`",
        USED_GRADIENT: f"gradient of `{key.name}` as the optimizer's step leaves it",
        PARAMETER: f"parameter `{key.name}` after the optimizer's step",
    }[key.what]


def _place(module: str, phase: str) -> str:
    others = {"parallelize": "build or parallelize", "loss": "the loss"}
    if phase == "step":
        return f"the optimizer's step for {_module(module)}" if module else "the optimizer's step"
    return others.get(phase, f"the {phase} pass of {_module(module)}")


def _where_ranks_stop(done: Examination) -> str:
    ranks: dict[tuple[str, str], list[str]] = {}
    for rank, stop in enumerate(done.stops):
        ranks.setdefault(stop, []).append(str(rank))
    if len(ranks) == 1:
        return f"Every rank was last in {_place(*done.stops[0])}."
    return " ".join(
        f"Rank {', '.join(own[:8])}{' and more' if own[8:] else ''}: last in {_place(*stop)}."
        for stop, own in ranks.items()
    )


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return f"the {', the '.join(names[:3])}{more}"


def _what_was_compared(done: Examination) -> list[str]:
    first = [each.key.what for each in done.compared if each.status != UNCHECKED and not each.step]
    words = {
        OUTPUT: "module outputs",
        GRADIENT: "parameters' gradients",
        PARAMETER: "stepped parameters",
    }
    listed = ", ".join(
        f"{first.count(what):,} {text}" for what, text in words.items() if what in first
    )
    steps = 1 + max(each.step for each in done.compared)
    lines = [
        f"Compared with the whole module: {listed or 'the loss'}"
        + (f", in each of {steps} steps." if steps > 1 else ".")
    ]
    if not any(each.key.what == GRADIENT for each in done.compared):
        lines.append("No gradient was compared, as the loss gives no parameter one.")
    if done.caveat:
        lines.append(done.caveat)
    if done.reduced_in:
        lines.append(
            f"The backward pass sends {done.reduced_in}, so gradients may differ by its rounding."
        )
    if len(done.sent) > 1 and not any(done.sent):
        lines.append("The ranks made no collective at all. Does the plan name modules that exist?")
    if done.random:
        lines.append(
            "The module draws random numbers, so its values were compared with that taken out."
        )
        if not done.blame or done.blame.result.random:
            lines[-1] += " A second run kept it, to see that replicas still agree."
    for each in done.compared:
        if each.key == Key(OUTPUT, "") and not each.step and _left_in_pieces(done, each):
            lines.append(
                f"Each rank's output is only a piece of the whole, read as {each.placement[:-1]}."
            )
    unchecked: dict[str, dict[str, None]] = {}
    for each in done.compared:
        if each.status == UNCHECKED and (each.is_result or each.key.what == OUTPUT):
            unchecked.setdefault(each.difference.text, {})[subject(each.key)] = None
    lines += [f"Not compared, as {why}: {_some(list(names))}." for why, names in unchecked.items()]
    gradients = [each for each in done.compared if each.key.what == GRADIENT]
    telling = {each.key for each in gradients if each.difference.text != ZERO}
    if zeros := [subject(c.key) for c in gradients if not c.step and c.key not in telling]:
        lines.append(
            f"All zeros, so a missing reduction would not show: {_some(zeros)}. If some weights "
            "start at zero, take a second step."
        )
    if done.unread:
        lines.append(f"Not compared: the {' and '.join(done.unread)} that the module also returns.")
    return lines


def _left_in_pieces(done: Examination, found: Compared) -> list[Placement]:
    """How a plain tensor is cut over the mesh dims that do not cut the batch."""
    free = found.reading.free if found.reading and found.status == OK else ()
    return [p for dim, p in free if p != R and dim not in done.plan.split]


def _shares_before(done: Examination, first: Compared, kinds: Sequence[str]) -> list[Compared]:
    """The tensors just before `first` that are right only as a sum over ranks, the latest first."""
    earlier = list(itertools.takewhile(lambda each: each is not first, done.compared))
    return list(
        itertools.takewhile(
            lambda each: any(p.is_partial for p in _left_in_pieces(done, each)),
            (each for each in reversed(earlier) if each.key.what in kinds),
        )
    )


def _forward_clue(done: Examination, first: Compared) -> str:
    key, split = first.key, done.plan.batches > 1
    for start in done.starts:
        if start.difference.text == CHANGED and start.key.name.rpartition(".")[0] == key.name:
            return (
                f"After parallelize, `{start.key.name}` no longer has the values that build gave."
            )
    if shares := _shares_before(done, first, [OUTPUT]):
        return f"Just before, the {subject(shares[0].key)} is right only as a sum over the ranks."
    if split and key.what == OUTPUT and "BatchNorm" in done.types[key.name]:
        return "Each rank takes the statistics of its own part of the batch, not of the whole."
    if split and (key.what, key.name) == (OUTPUT, "") and not first.shape:
        return (
            "Each rank computes it from its own part of the batch, and neither the mean nor the "
            "sum of those is the whole batch's. If it is meant to stay a rank's own, as a logged "
            "metric may be, leave it out of what the module returns here."
        )
    if split and key.what == LOSS and done.plan.loss and not first.difference.mend:
        return (
            "Each rank takes the loss of its own part of the batch, and neither the mean nor the "
            "sum of those is the whole batch's. Do the parts count different numbers of tokens?"
        )
    return ""


def _advice(done: Examination, first: Compared, result: Compared) -> str:
    """What else was seen that fits the first wrong tensor, and what would mend it."""
    key, mend = first.key, first.difference.mend or result.difference.mend
    if key.what in (INPUT, OUTPUT, LOSS):
        return f"{_forward_clue(done, first)} {mend}".strip()
    if key.what != GRADIENT:
        return mend
    if pair := next((pair for pair in done.untied if key.name in pair), None):
        return (
            "`{}` and `{}` are one parameter in the whole module, but two on the ranks, so each "
            "gets only a part of the gradient. Tie them again after parallelising."
        ).format(*pair)
    if shares := _shares_before(done, first, [OUTPUT_GRADIENT, INPUT_GRADIENT]):
        return f"{mend} The {subject(shares[-1].key)} is already only a share on each rank.".strip()
    return mend


def headline(done: Examination) -> str:
    topology = done.plan.topology
    names = f" ({', '.join(topology.names)})" if topology.names else ""
    what = f"{done.types['']} on a mesh of {show_mesh(topology.mesh)}{names}"
    if done.blame:
        return f"{what} is wrong, first in {_place(done.blame.module, done.blame.phase)}."
    return f"{what} { {OK: 'is ok', 'skipped': 'was skipped'}.get(done.outcome, done.outcome) }."


def explain(done: Examination) -> str:
    paragraphs = [headline(done)]
    if done.reason:
        hang = " On a cluster this can hang." if done.outcome == "diverges" else ""
        paragraphs.append(f"{done.reason[0].upper()}{done.reason[1:].rstrip('.')}.{hang}")
        if "_for_cpu" in done.reason:
            paragraphs.append(
                "That kernel is the CPU's own, and a GPU takes another. To check the rest of the "
                "plan, hand the op local tensors, as use_local_output=True does."
            )
        if done.stops:
            paragraphs.append(f"{_where_ranks_stop(done)} Nothing was compared.")
        return "\n\n".join(paragraphs)
    if done.blame:
        module, _, first, result = done.blame
        when = f"In step {first.step + 1}, the" if first.step else "The"
        lines = [f"{when} {subject(first.key)} is wrong: {first.difference.text}."]
        if first.key.what == INPUT:
            lines.append(
                f"Nothing before it is, so look at the code of {_module(module)} between its submodules."
            )
        if result is not first:
            lines.append(f"That spoils the {subject(result.key)}: {result.difference.text}.")
        if done.without_compiler == WRONG:
            lines.append("This was located without torch.compile, where the model is wrong too.")
        elif done.without_compiler:
            lines.append(f"Without torch.compile the outcome is {done.without_compiler}.")
        note, call = done.dtensors_part
        mend = "" if call else _advice(done, first, result)
        paragraphs += [
            " ".join(lines),
            mend,
            f"{note} To see the rule:\n  {call}" if call else note,
        ]
    return "\n\n".join(filter(None, [*paragraphs, "\n".join(_what_was_compared(done))]))


def as_html(done: Examination, most_rows: int = 30) -> str:
    colour = "#2f7fc1" if done.outcome == OK else "#e0433f"
    title, _, rest = explain(done).partition("\n\n")
    parts = [
        f'<p style="border-left: 5px solid {colour}; padding-left: 8px"><b>{html.escape(title)}</b></p>',
        f'<pre style="white-space: pre-wrap; word-break: normal">{html.escape(rest)}</pre>',
    ]
    tables = {
        "modules": modules_table,
        "parameters": parameters_table,
        "collectives": collectives_table,
    }
    for name, make in tables.items():
        table = make(done)
        shown = table.to_html(
            max_rows=most_rows, index=False, na_rep="", float_format="{:.1e}".format
        )
        parts.append(f"<details><summary>{name} ({len(table):,})</summary>")
        parts.append(f'<div style="overflow-x: auto">{shown}</div></details>')
    return f'<div class="tex2jax_ignore">{"".join(parts)}</div>'
