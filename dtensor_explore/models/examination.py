"""One whole check, from the plan to its record."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..capture.facts import coarsest
from ..cluster.observer import how_it_ended
from ..errors import ExploreError
from .blame import Blame, blame
from .comparison import OK, UNCHECKED, WRONG, Compared, Comparer
from .lockstep import Lockstep
from .noise import Noise
from .on_ranks import Ranks, Sent, train_on_ranks
from .plan import Plan
from .suspects import MOST_HELD, dtensors_part
from .training import GRADIENT, INPUT_GRADIENT, LOSS, OUTPUT, START, Key


@dataclass(frozen=True)
class Examination:
    plan: Plan
    types: dict[str, str]  # of the modules
    device: str
    random: bool
    counts: Sequence[float]  # for the default loss
    sent: Sequence[Sequence[Sent]]  # by rank
    outcome: str = "ok"
    reason: str = ""  # why the ranks did not finish
    stops: Sequence[tuple[str, str]] = ()  # and the module and phase that each got to
    compared: Sequence[Compared] = ()  # in the order of events
    starts: Sequence[Compared] = ()
    blame: Blame | None = None
    reordered: Sequence[str] = ()  # the parameters whose values parallelize puts in another order
    dtensors_part: tuple[str, str] = ("", "")
    untied: Sequence[tuple[str, str]] = ()  # pairs of parameters that are one only when whole
    unread: Sequence[str] = ()  # the types of the results that cannot be compared
    reduced_in: torch.dtype | None = None  # if gradients travel in a coarser dtype
    caveat: str = ""  # about the tolerances
    without_compiler: str = ""  # the outcome of a second run, if the first was compiled and wrong


def _coarsest(*noted: Mapping[Key, Any]) -> float:
    """Mixed precision may make the ranks round more coarsely than the whole module does."""
    return coarsest({each.dtype for own in noted for each in own.values() if each is not None})


def _half_precision(dtypes: Iterable[torch.dtype], eps: float) -> torch.dtype | None:
    """The coarsest of them, if it is coarser than `eps` and than float32."""
    coarser = [d for d in dtypes if d.is_floating_point and torch.finfo(d).eps > max(eps, 1e-4)]
    return max(coarser, key=lambda d: torch.finfo(d).eps, default=None)


def _unfinished(made: Examination, ranks: Ranks) -> Examination:
    outcome, reason = how_it_ended(ranks.seen, "every rank")
    site = next((report.error_site for report in ranks.seen.reports if report.error), "")
    stops = [diary.where for diary in ranks.diaries]
    return dataclasses.replace(
        made, outcome=outcome, reason=f"{reason} (at {site})" if site else reason, stops=stops
    )


def examine(plan: Plan) -> Examination:
    module = plan.built_alike()
    device = next((t.device.type for t in (*module.parameters(), *module.buffers())), "cpu")
    types = {name: type(part).__name__ for name, part in module.named_modules()}
    lockstep = Lockstep(plan, module)
    if Key(OUTPUT, "") not in lockstep.wanted and lockstep.wanted[Key(LOSS, "")] is None:
        raise ExploreError(
            "The module returns no tensor that could be compared. Give loss= to make one."
        )
    counts, steady = lockstep.whole.counts, lockstep.steady
    ranks = train_on_ranks(plan, device, counts, steady)
    made = Examination(plan, types, device, steady, counts, [diary.sent for diary in ranks.diaries])
    if ranks.seen.unfinished:
        return _unfinished(made, ranks)
    first = ranks.diaries[0].steps[0]
    eps = _coarsest(first, lockstep.wanted)
    sent = (each for diary in ranks.diaries for each in diary.sent if each.phase == "backward")
    reduced_in = _half_precision({d for each in sent for d in each.collective.dtypes}, eps)
    cast_to = _half_precision({h.dtype for h in first.values() if h}, _coarsest(lockstep.wanted))
    noise = Noise(
        eps,
        torch.finfo(reduced_in).eps if reduced_in else eps,
        _coarsest({k: v for k, v in first.items() if k.what == START}, lockstep.start),
    )
    comparer = Comparer(plan, ranks, noise, lockstep.start)
    lockstep.start.clear()
    found = lockstep.compare(comparer, noise, cast_to)
    if steady and not blame(found, lockstep.whole.callers):
        if (drawn := train_on_ranks(plan, device, counts, steady=False)).seen.unfinished:
            return _unfinished(made, drawn)
        found = [comparer.with_randomness(each, drawn) for each in found]
    made = dataclasses.replace(
        made,
        starts=list(comparer.starts.values()),
        reordered=list(comparer.orders),
        reduced_in=reduced_in,
        caveat=lockstep.caveat,
        unread=lockstep.whole.unread,
        untied=sorted(lockstep.whole.ties() - ranks.diaries[0].ties),
    )
    if (at_fault := blame(found, lockstep.whole.callers)) is None:
        unread = "the ranks lay it out in a way that cannot be read, though the results are right"
        found = [c.but(UNCHECKED, unread) if c.status == WRONG else c for c in found]
        # The default loss passes over NaN, and so agrees even where nothing else could be compared.
        telling = (OUTPUT, GRADIENT, INPUT_GRADIENT, *([LOSS] if plan.loss else []))
        results = [each for each in found if each.is_result and each.key.what in telling]
        if not any(each.status == OK for each in results):
            why = results[0].difference.text if results else "it has none"
            return dataclasses.replace(
                made, outcome="skipped", reason=f"none of its results could be compared, as {why}"
            )
        return dataclasses.replace(made, compared=found)
    if ranks.compiled:  # no module can be seen inside a compiled graph
        del ranks, comparer, lockstep, first, module
        eager = examine(dataclasses.replace(plan, compiles=False))
        compiled = dataclasses.replace(made, outcome="wrong", compared=found, blame=at_fault)
        return dataclasses.replace(
            eager if eager.blame else compiled, without_compiler=eager.outcome
        )
    held = sum(
        each.local.numel() for diary in ranks.diaries for each in diary.steps[0].values() if each
    )
    if at_fault.result.random:
        part = ("", "")
    elif held > MOST_HELD:
        part = ("At this size, DTensor's own calls were not checked one by one.", "")
    else:
        part = dtensors_part(
            dataclasses.replace(plan, steps=at_fault.result.step + 1), device, counts, eps
        )
    return dataclasses.replace(
        made, outcome="wrong", compared=found, blame=at_fault, dtensors_part=part
    )
