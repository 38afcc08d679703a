"""`report.repro()`: a script for torchrun that trains the model whole and on gloo ranks."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import torch

from ..calls.call import as_comment, literal
from ..placements.notation import Placement, R
from ..repro.source import user_code
from ..repro.write import block_text, under_torchrun
from ..text import Code
from ..torchapi.imports import with_what_it_needs
from .explaining import headline, tensor_in_words, title_of
from .plan import Plan
from .records import OK, WRONG, Compared, Record
from .training import GRADIENT, PARAMETER, START, USED_GRADIENT

_HELPERS = [Path(__file__).with_name("portable.py")]


def repro_check(plan: Plan, record: Record) -> Code:
    plan = dataclasses.replace(plan, **record.changes)
    if record.blame:
        asserted = _plainly_wrong(record)
        steps = record.blame.result.step + 1
        seen = f"The {tensor_in_words(asserted[0].key)} is wrong: {asserted[0].difference.text}."
    else:
        # Without the ranks' own gradients to step with, only the first step's are sure to agree.
        sound = [
            compared
            for compared in record.compared
            if compared.is_result and compared.status == OK and compared.ranks
        ]
        asserted = [
            compared
            for compared in sound
            if not compared.step and compared.key.kind != PARAMETER and not compared.difference.kind
        ]
        steps, seen = plan.steps if record.reason else 1, record.reason
    needs_whole = any(not _is_about_replicas(record, compared) for compared in asserted)
    body = _training_lines(plan, record, steps, needs_whole)
    for item in asserted:
        body += _assertion_lines(record, item)
    fails = record.outcome not in ("ok", "inconclusive")
    header = [
        headline(title_of(plan), record),
        seen,
        f"The check {'fails' if fails else 'passes, for the results that could be compared'}.",
        f"Run with: torchrun --standalone --nproc-per-node {plan.world_size} repro.py",
    ]
    comments = [
        f"# Seen with torch {torch.__version__}.",
        "#",
        *map(as_comment, filter(None, header)),
    ]
    functions = (plan.build, plan.parallelize, plan.loss, plan.context, plan.step, plan.optimizer)
    blocks = [
        user_code([*functions, plan.inputs]),
        block_text("def check(mesh):", body),
        under_torchrun(plan.topology, plan.device),
    ]
    return Code("\n".join([*comments, with_what_it_needs(blocks, _HELPERS)]))


def _plainly_wrong(record: Record) -> list[Compared]:
    """The first wrong result may be only just wrong, so the worst one is added."""
    assert record.blame is not None
    first = record.blame.result
    wrong = [
        compared
        for compared in record.compared
        if compared.is_result and (compared.status, compared.step) == (WRONG, first.step)
    ]
    worst = max(
        (compared for compared in wrong if compared.allowed > 0),
        key=lambda compared: compared.error,
        default=first,
    )
    return [first] if worst.key == first.key else [first, worst]


def _is_about_replicas(record: Record, compared: Compared) -> bool:
    """Whether the ranks were compared only with each other."""
    has_no_reference = compared.difference.kind == "replicas" and math.isnan(compared.error)
    return record.keeps_randomness or has_no_reference


def _training_lines(plan: Plan, record: Record, steps: int, needs_whole: bool) -> list[str]:
    """The lines that leave the ranks' results in `got`, and the whole module's in `want`."""
    lines = ["build, parallelize, loss, context, step, optimizer, inputs = user_code()"]
    if any("premul_sum" in announced.call.signature for announced in record.collectives[0]):
        lines.append("intercept_collectives()")
    if record.uses_gpu_attention:
        lines.append("attention_as_on_gpus()")
    lines.append("seed_everything(mesh.get_rank())")
    if plan.in_float32:
        lines.append("InFloat32().__enter__()")
    new_module = ["module = build()"]
    new_module += ["cast_half_to_float32(module)"] if plan.in_float32 else []
    new_module += ["fill_zero_parameters(module.parameters())"] if plan.fills_zeros else []
    lines += ["", block_text("def new_module():", [*new_module, "return module"])]
    parallelized = ["before, made = dict(module.named_modules()), parallelize(module, mesh)"]
    if plan.in_float32:
        parallelized += ["if isinstance(made, torch.nn.Module):", "    cast_half_to_float32(made)"]
    parallelized += ["return module if made is None else made, modules_by_whole_name(before, made)"]
    lines += [block_text("def parallelized(module):", parallelized)]

    def train(result: str, module: str, modules: str, on_ranks: bool) -> list[str]:
        parts = plan.batch_parts if on_ranks else 1
        part = f"{[plan.batch_part_of(r) for r in range(plan.world_size)]}[mesh.get_rank()]"
        own = f"lambda: copy_of_inputs(inputs, {part if parts > 1 else 0}, {parts}, {plan.in_float32})"
        sizes = {path: size / parts for path, size in plan.output_sizes.items()}
        loss = "loss" if plan.loss else f"lambda output, *_: default_loss(output, {literal(sizes)})"
        passes = f"passes_with({loss}, {'context' if on_ranks else None})"
        if plan.step:
            passes = f"passes_of_step(step, {'mesh' if on_ranks else None})"
        call = f"{result} = train({module}, {modules}, own, passes, optimizer, {steps})"
        if plan.without_randomness:
            call = block_text("with WithoutRandomness():", ["seed_everything(0)", call]).rstrip()
        return [f"own = {own}", f"passes = {passes}", call]

    whole = train("want", "whole", "dict(whole.named_modules())", False) if needs_whole else []
    lines += ["whole = new_module()"] if needs_whole else []
    lines += [] if plan.on_meta else whole  # before the plan can have touched anything
    lines += ["module, modules = parallelized(new_module())"]
    if plan.fills_zeros and plan.on_meta:
        lines.append('fill_zero_parameters(named_state(modules, "parameters").values())')
    if plan.varies_shards:
        lines.append('vary_shards(dict.fromkeys(named_state(modules, "parameters").values()))')
    if record.blame and record.blame.result.key.kind == START:
        state = 'named_state(modules, "parameters") | named_state(modules, "buffers")'
        return [*lines, f'got = {{("start", name, ""): t for name, t in ({state}).items()}}']
    if plan.on_meta and needs_whole:
        readings = {name: (list(r), _cuts(free)) for name, (r, free) in record.taken_from.items()}
        lines += [f"take_weights(whole, modules, mesh, {literal(readings)})", *whole]
    lines += train("got", "module", "modules", True)
    if any(match.found_by == "elements" for match in record.parameters.values()):
        traced = [
            "indexed = build()",
            "cast_half_to_float32(indexed)",
            "fill_with_indices(indexed)",
        ]
        traced += ['indices = named_state(parallelized(indexed)[1], "parameters")']
        lines.append(block_text("with InFloat32():", traced).rstrip())
    return lines


def _cuts(free_placements: Mapping[int | None, Placement]) -> dict[int | None, int | str]:
    return {dim: p.dim if p.is_shard else p.op for dim, p in free_placements.items() if p != R}


def _assertion_lines(record: Record, compared: Compared) -> list[str]:
    key = literal(compared.key[:3])
    share = max(compared.allowed, 2 * compared.error)
    if compared.status == WRONG:  # well above rounding, and well below what was seen
        share = math.sqrt(compared.error * max(compared.allowed, compared.error / 1e4))
    atol = f"{share * compared.largest:.2g}" if math.isfinite(share) else "1e-4"
    match = record.parameters.get(compared.key.name)
    of_parameter = compared.key.kind in (GRADIENT, USED_GRADIENT, PARAMETER)
    if of_parameter and match and match.found_by == "elements":
        got = f'got.get(({compared.key.kind!r}, name, ""))'
        check = f"assert_elements_close({key}, {got}, indices[name], want[{key}], {match.offset}, {atol})"
        return [
            block_text(
                f"for name in sorted(indices.keys() & {set(match.holders)}):", [check]
            ).rstrip()
        ]
    given = (
        f"got.get({key}), mesh, {list(compared.ranks)}, {literal(_cuts(compared.free_placements))}"
    )
    lines = [f"copies = copies_on_ranks({given})"]
    if compared.scale != 1:
        lines.append(f"copies = [each * {compared.scale:.9g} for each in copies]")
    want = "copies[0]" if _is_about_replicas(record, compared) else f"want.get({key})"
    return [*lines, f"assert_copies_close({key}, copies, {want}, {atol})"]
