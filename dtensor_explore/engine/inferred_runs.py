"""Sparing real runs that would only repeat what others have shown.

A source that DTensor redistributes is a move of each input, and then the op on the target. Where
runs have shown each of those to be right, the source's outcome follows.
"""

import dataclasses
import itertools
from collections.abc import Sequence

from ..calls.sample import Sample
from ..compare.arrays import Expected
from ..compare.pieces import compare_held
from ..placements.notation import Layout, Layouts, Mesh
from ..ranks.matching import Collective
from ..ranks.rank_report import ObservedRun
from ..torchapi import registry
from ..truth.trial_data import TrialData
from .options import Options
from .real_run import with_collectives
from .records import Claim
from .run import Run


def is_open_to_inference(sample: Sample, path: str, options: Options) -> bool:
    """Infer only for torch's single-dim and decomposition rules, which cannot depend on the rank.
    Writes, gradients and odd strides depend on more than the pieces' values."""
    if path not in ("single_dim", "decomposition"):
        return False
    each_input_is_used_once = sorted(sample.slots) == list(range(len(sample.tensors)))
    return (
        options.infer
        and not (options.backward or sample.mutated or registry.active)
        and not any(map(registry.has_users_rule, sample.traits.ops))
        and (path == "single_dim" or not registry.any_users_rule())
        and each_input_is_used_once
        and all(tensor.is_contiguous() for tensor in sample.tensors)
    )


class Precedents:
    """The moves and the targets that real runs of one sample have shown to be right."""

    def __init__(self, sample: Sample, mesh: Mesh) -> None:
        self._sample, self._mesh = sample, mesh
        # By an input's position and its layouts before and after: each rank's collectives.
        self._moves: dict[tuple[int, Layout, Layout], list[Sequence[Collective]]] = {}
        self._targets: dict[Layouts, Run] = {}

    def learn(
        self, source: Layouts, trial_data: TrialData, claim: Claim, run: Run, seen: ObservedRun
    ) -> None:
        as_claimed = (run.target, run.result) == (claim.target, claim.result)
        if not (run.dispatch == run.strides == "ok" and as_claimed and run.target):
            return
        for i, (before, after) in enumerate(zip(source, run.target, strict=True)):
            if before == after or (i, before, after) in self._moves:
                continue
            moves = [report.moves[i] for report in seen.reports if i in report.moves]
            pieces = [move.after for move in moves]
            if (
                len(moves) == len(seen.reports)
                and all(held.local.is_contiguous() for held in pieces)
                and compare_held(pieces, Expected(trial_data.tensors[i]), self._mesh).agrees
            ):
                self._moves[i, before, after] = [move.collectives for move in moves]
        only_the_moves_communicated = all(
            len(r.collectives) == sum(len(m.collectives) for m in r.moves.values())
            for r in seen.reports
        )
        if only_the_moves_communicated:
            self._targets.setdefault(run.target, run)

    def infer(self, source: Layouts, claim: Claim) -> Run | None:
        target = claim.target
        known = self._targets.get(target) if target and claim.moved else None
        if target is None or known is None or known.result != claim.result:
            return None
        keys = [(i, source[i], target[i]) for i in self._sample.slots if source[i] != target[i]]
        if not all(key in self._moves for key in keys):
            return None
        ranks = [
            list(itertools.chain(*each))
            for each in zip(*(self._moves[key] for key in keys), strict=True)
        ]
        return with_collectives(dataclasses.replace(known, moved=True, inferred=True), ranks)
