"""Whether one of DTensor's own rules is behind a wrong model, and the `explore` call that shows it."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..capture import user
from ..capture.facts import coarsest
from ..capture.program import Ref, name_of
from ..capture.pysource import dotted, literal
from ..cluster.observer import Step
from ..compare.held import wholes
from ..errors import attempt
from ..ops.options import Options
from ..ops.steps import check_steps
from ..ops.subjects import Subject, explore_subjects
from ..placements.notation import Mesh, show
from ..placements.pieces import to_tensor
from ..torchapi.trees import replace
from .on_ranks import train_on_ranks
from .plan import Plan

MOST_HELD = 2**24  # elements on all ranks, past which the calls are not examined one by one


def _explore_call(ranks: Sequence[Step], mesh: Mesh) -> str:
    """Empty unless exploring the step's call by itself shows a fault too."""
    step = ranks[0]
    assert step.call is not None
    own = next((held.submesh.shape for held in step.inputs if held.submesh), mesh)
    source = show(
        tuple(h.submesh.layout if h.submesh else h.layout[: len(own)] for h in step.inputs)
    )
    tensors, texts = [], []
    for pieces in zip(*(each.inputs for each in ranks), strict=True):
        like = pieces[0]
        kind = "" if like.dtype == torch.float32 else f", dtype={like.dtype}"
        if like.dtype.is_floating_point:
            tensors.append(torch.randn(like.shape, dtype=like.dtype))
            texts.append(f"torch.randn({list(like.shape)}{kind})")
        else:
            tensors.append(to_tensor((wholes(pieces, mesh) or [])[0], like.local).cpu())
            texts.append(f"torch.tensor({tensors[-1].tolist()}{kind})")
    args, kwargs = replace((step.call.args, step.call.kwargs), Ref, lambda ref: tensors[ref.number])
    subject = Subject(0, *user.from_call(step.call.op, args, kwargs, "cpu", None, False))
    blocks = explore_subjects(
        str(step.call.op), [subject], 1, Options(own, source), math.inf
    ).blocks
    if not any(row.verdict == "incorrect" for block in blocks for row in block.rows):
        return ""

    def written(value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(written, value))}]"
        return texts[value.number] if isinstance(value, Ref) else literal(value)

    words = [dotted(name_of(step.call.op)), *map(written, step.call.args)]
    if step.call.kwargs:
        words.append(
            f"kwargs={{{', '.join(f'{k!r}: {written(v)}' for k, v in step.call.kwargs.items())}}}"
        )
    return f"dx.explore({', '.join(words)}, inputs={source!r}, mesh={own})"


def dtensors_part(plan: Plan, device: str, counts: Sequence[float], eps: float) -> tuple[str, str]:
    """What was seen of DTensor's own calls, and the `explore` call if one of them is at fault."""
    # With its randomness, as the mode that takes that out would hide the calls from the observer.
    ranks = train_on_ranks(plan, device, counts, steady=False, detailed=True)
    steps = ranks.seen.reports[0].steps  # an optimizer may round more coarsely than the passes do
    eps = max(eps, coarsest({held.dtype for step in steps for held in step.inputs}, default=eps))
    checked = check_steps(ranks.seen, plan.topology.mesh)
    bad = [each for each in checked if each.status == "wrong"]
    for each in bad[:4]:
        if each.ranks[0].call and (call := attempt(_explore_call, each.ranks, plan.topology.mesh)):
            return f"DTensor's own {each.ranks[0].call.op} is at fault: {each.reason}.", call
    if bad and eps < 1e-4:  # in half precision, one call cannot tell a fault from rounding
        first = bad[0].ranks[0].call
        return (
            f"DTensor's own {first.op if first else 'redistribution'} goes wrong: {bad[0].reason}.",
            "",
        )
    right = sum(each.status == "ok" for each in checked)
    rest = (
        ""
        if right == len(checked)
        else f", and the other {len(checked) - right:,} could not be checked"
    )
    return (
        f"Of DTensor's own calls, {right:,} are right for the inputs that they got{rest}."
        if checked
        else "",
        "",
    )
