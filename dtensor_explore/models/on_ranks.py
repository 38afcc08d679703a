"""Training the parallel module on the simulated ranks."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..cluster.observer import Observed, Stage, Watch, observe
from ..cluster.wires import Collective
from ..cluster.world import open_world
from ..compare.held import Held
from ..errors import ExploreError
from ..torchapi import compiler
from ..torchapi.settings import process_settings
from .plan import Plan
from .training import GRADIENT, START, Key, Training


class Sent(NamedTuple):
    step: int
    module: str
    phase: str
    collective: Collective


@dataclass
class Diary:
    """One rank's."""

    steps: list[dict[Key, Held | None]] = field(default_factory=list)
    sent: list[Sent] = field(default_factory=list)
    where: tuple[str, str] = ("", "parallelize")  # the module and the phase that it got to
    refusal: ExploreError | None = None
    ties: set[tuple[str, str]] = field(default_factory=set)


class Ranks(NamedTuple):
    diaries: list[Diary]
    seen: Observed
    compiled: bool  # whether they met torch.compile

    def held(self, step: int, key: Key) -> list[Held | None]:
        return [diary.steps[step].get(key) for diary in self.diaries]


def _job(
    plan: Plan, counts: Sequence[float], steady: bool, diaries: dict[int, Diary], stage: Stage
) -> None:
    diary = diaries[stage.rank] = Diary()
    stage.watching = stage.watch.detailed

    def moved_on(module: str, phase: str) -> None:
        step = max(0, len(diary.steps) - 1)
        diary.sent += [Sent(step, *diary.where, each) for each in stage.log[len(diary.sent) :]]
        diary.where = (module, phase)

    def keep(key: Key, tensor: torch.Tensor) -> Held:
        # Without an optimizer nothing changes these again, and they are the bulk of the memory.
        return stage.hold(
            tensor, copy=plan.optimizer is not None or key.what not in (START, GRADIENT)
        )

    try:
        training = Training(
            plan,
            plan.build(),
            keep,
            lambda module: plan.parallelize(module, stage.mesh),
            moved_on=moved_on,
        )
        training.counts = [count / plan.batches for count in counts]
        training.note_state(START)
        diary.ties = training.ties()
        for step in range(plan.steps):
            diary.steps.append({} if step else training.noted)
            diary.steps[-1] |= training.forward_and_backward(plan.inputs_of(stage.rank), steady)
            diary.steps[-1] |= training.step()
    except ExploreError as error:
        diary.refusal = error
        raise
    finally:
        moved_on(*diary.where)


def train_on_ranks(
    plan: Plan, device: str, counts: Sequence[float], steady: bool, detailed: bool = False
) -> Ranks:
    diaries: dict[int, Diary] = {}
    job = functools.partial(_job, plan, counts, steady, diaries)
    watch = Watch(detailed=detailed, compiles=plan.compiles, settings=process_settings())
    with open_world(plan.topology) as world, compiler.watching() as compiled:
        seen = observe(world, job, device, watch)
    ordered = [diaries.get(rank, Diary()) for rank in range(len(seen.reports))]
    if all(diary.refusal for diary in ordered) and (refusal := ordered[0].refusal):
        raise refusal
    return Ranks(ordered, seen, plan.compiles and bool(compiled))
