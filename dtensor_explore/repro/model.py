"""`report.repro()`: a script for torchrun that trains the model whole and on gloo ranks."""

import math

import torch

from ..capture.pysource import comment, literal
from ..models.comparison import OK, WRONG, Compared
from ..models.examination import Examination
from ..models.model import headline, subject
from ..models.training import PARAMETER
from ..placements.notation import R
from ..text import Code
from ..torchapi.imports import with_what_it_needs
from .distributed import torchrun_launcher
from .functions import user_code
from .literals import placements_literal
from .write import block


def _entry(found: Compared) -> str:
    reading, (relative, noise) = found.reading, found.tolerance or (0, 0)
    free = ", ".join(
        f"{dim}: {placements_literal((p,))[1:-1]}"
        for dim, p in (reading.free if reading else ())
        if p != R
    )
    key = literal((found.key.what, found.key.name, found.key.position))
    return f"    ({key}, {{{free}}}, {reading.scale if reading else 1:.9g}, {relative:.2g}, {noise:.2g}),"


def _training(done: Examination, steps: int, drawn: bool) -> list[str]:
    """`drawn` keeps the randomness, and so leaves out the whole module."""
    plan, own_loss = done.plan, "loss"
    lines = ["build, parallelize, loss, context, optimizer, inputs = user_code()"]
    if plan.loss is None:
        default = (
            f"return default_loss(tensors_of(output), [n / parts for n in {list(done.counts)}])"
        )
        lines += ["", block("def loss(output, *inputs, parts=1):", [default])]
        own_loss = f"lambda *given: loss(*given, parts={plan.batches})"
    lines += ["whole, module = build(), build()", "parts = dict(module.named_modules())"]
    lines += ["made = parallelize(module, mesh)", "module = module if made is None else made"]
    lines += ["own = copy.deepcopy(inputs)"]
    for dim in plan.split:
        cut = f"x.detach().chunk(mesh.size({dim}))[mesh.get_local_rank({dim})]"
        cut += ".requires_grad_(x.requires_grad)"
        lines.append(f"own = tree_map_only(torch.Tensor, lambda x: {cut} if x.ndim else x, own)")
    runs = [
        f"want = train(whole, dict(whole.named_modules()), inputs, loss, nullcontext, optimizer, {steps})",
        f"got = train(module, parts, own, {own_loss}, context or nullcontext, optimizer, {steps})",
    ]
    if drawn or done.reason:
        return lines + runs[1:]
    if done.random:
        seeded = [line for run in runs for line in ("random.seed(0)", "torch.manual_seed(0)", run)]
        return [*lines, block("with WithoutRandomness():", seeded).rstrip()]
    return lines + runs


def _spoilt(done: Examination, result: Compared) -> list[Compared]:
    """The first wrong result may be only just wrong, and gloo rounds otherwise: add the worst."""
    others = [
        each
        for each in done.compared
        if each.is_result and (each.status, each.step) == (WRONG, result.step)
        if each.key.name not in done.reordered and each.allowed > 0
    ]
    worst = max(others, key=lambda each: each.error / each.allowed, default=result)
    return [result] if worst is result else [result, worst]


def repro_model(done: Examination) -> Code:
    plan, result = done.plan, done.blame.result if done.blame else None
    # Without the ranks' own gradients to step with, only the first step's are sure to agree.
    sound = [
        each
        for each in done.compared
        if each.is_result
        and each.status == OK
        and not each.step
        and each.key.what != PARAMETER
        and each.key.name not in done.reordered
    ]
    drawn = bool(result and result.random)
    body = _training(done, result.step + 1 if result else plan.steps if done.reason else 1, drawn)
    checks = ["ours = gathered(got.get(key), mesh, placements).double() * scale"]
    if drawn:
        checks += [
            "theirs = ours.clone()",
            "dist.broadcast(theirs, 0)  # every rank must hold what rank 0 does",
        ]
    else:
        checks.append(
            "theirs = torch.zeros_like(ours) if want[key] is None else want[key].cpu().double()"
        )
    checks.append(
        "torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True, "
        'msg=lambda m: f"{key}: {m}")'
    )
    if not done.reason:
        body += [
            "for key, placements, scale, rtol, atol in [",
            *map(_entry, _spoilt(done, result) if result else sound),
            block("]:", checks).rstrip(),
        ]
    saw = (
        f"The {subject(result.key)} is wrong: {result.difference.text}." if result else done.reason
    )
    launch = (
        f"Run with: torchrun --standalone --nproc-per-node {math.prod(plan.topology.mesh)} repro.py"
    )
    lines = [
        headline(done),
        saw,
        f"The check {'passes' if done.outcome == OK else 'fails'}.",
        launch,
    ]
    header = "\n".join(
        [f"# Seen with torch {torch.__version__}.", "#", *map(comment, filter(None, lines))]
    )
    blocks = [
        user_code(
            plan.build, plan.parallelize, plan.loss, plan.context, plan.optimizer, plan.inputs
        ),
        block("def check(mesh):", body),
        torchrun_launcher(plan.topology, done.device),
    ]
    return Code(f"{header}\n{with_what_it_needs(blocks)}")
