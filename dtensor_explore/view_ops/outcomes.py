"""What DTensor does with each case of a view op: predicted from its claim, or seen in a run."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..calls import user
from ..calls.sample import Sample
from ..calls.trace import Trace, record
from ..engine.budget import WORK_PER_OPINFO_SAMPLE
from ..engine.fitting import MalformedRule
from ..engine.options import Options
from ..engine.pipeline import explore_samples
from ..engine.real_run import RealRun
from ..engine.records import CaseData
from ..engine.sample_requests import SampleRequest
from ..errors import Refused
from ..placements.at_hand import layouts_at_hand, numbered
from ..placements.notation import Layout, Mesh, Topology
from ..ranks.world import World
from ..table.view_classes import OUTCOMES, UNKNOWN
from ..torchapi import registry, schemas, sites
from ..torchapi.claims import Propagation
from ..torchapi.real_meta import without_fake_tensors
from ..truth.judge import GroundTruth
from ..truth.trials import OWN_VALUES
from .calls import ViewCall, sources_of
from .cases import ViewCase
from .truth import ViewTruth


class Claimed(NamedTuple):
    """What DTensor's rule says of one source. Without a result, only a run can tell."""

    target: Layout | None = None
    result: Layout | None = None
    refuses: bool = False


def _numbered(call: ViewCall) -> torch.Tensor:
    return torch.from_numpy(numbered(call.shape)).float()


def _claims(call: ViewCall, sources: Sequence[Layout], mesh: Mesh) -> list[Claimed]:
    tensor = _numbered(call)
    op, args = call.op, (tensor, *call.listed_args)
    kwargs: dict[str, Any] = {}
    if schemas.is_composite(op):  # DTensor sees only what it turns into
        inner = record(lambda: op(*args), [tensor], Trace()).calls
        if len(inner) != 1:
            return [Claimed()] * len(sources)
        op, (args, kwargs) = inner[0].op, inner[0].given
    if registry.path_of(op) == "handler":
        return [Claimed()] * len(sources)
    propagation, claims = Propagation(op, args, kwargs, Topology(mesh)), []
    with without_fake_tensors():
        for source in sources:
            answer = propagation.ask((source,))
            if answer.picked:
                claims.append(Claimed(answer.picked.inputs[0], answer.picked.outputs[0]))
            else:  # an exception in the user's own rule is a fault, and no refusal
                error = answer.error
                crashes = error and (isinstance(error, MalformedRule) or sites.in_users_rule(error))
                claims.append(Claimed(refuses=not crashes))
    return claims


def _predicted(claim: Claimed, source: Layout, truth: ViewTruth, mesh: Mesh) -> str:
    if claim.refuses:
        return "refuses"
    if not (claim.target and claim.result and truth.holds(claim.target, claim.result, mesh)):
        return UNKNOWN  # only a run can tell whether DTensor makes up for a false claim
    return "passes" if claim.target == source else "gathers"


def case_of(call: ViewCall, truth: ViewTruth, source: Layout, mesh: Mesh) -> ViewCase:
    free = truth.output_without_a_move(source, mesh)
    lines_up = bool(free) or any(layouts_at_hand(truth.input, truth.output, source, mesh))
    return ViewCase(call, source, mesh, truth.output.shape, truth.groups, free, lines_up)


def predict(call: ViewCall, mesh: Mesh) -> Iterator[tuple[ViewCase, str]]:
    """Each case of the call with the outcome that DTensor's claim implies.

    The call is also asked about with negative arguments, which is a case of its own only where
    the claim then differs.
    """
    truth, sources = ViewTruth(call), sources_of(len(call.shape), mesh)
    claims, respelled = _claims(call, sources, mesh), call.respelled()
    other_claims = claims if respelled == call else _claims(respelled, sources, mesh)
    for source, claim, other in zip(sources, claims, other_claims, strict=True):
        case = case_of(call, truth, source, mesh)
        yield case, _predicted(claim, source, truth, mesh)
        if other != claim:
            yield case.respelled(), _predicted(other, source, truth, mesh)


def _sample(call: ViewCall) -> Sample:
    return user.from_call(call.op, (_numbered(call), *call.listed_args), {}, "cpu", None, False)[0]


def run(case: ViewCase, world: World) -> str:
    """The outcome of DTensor's real run on a tensor of indices."""
    sample, source = _sample(case.call), (case.source,)
    trial_data = GroundTruth(sample, case.mesh, 0, [OWN_VALUES]).trial_data(OWN_VALUES.name, source)
    if isinstance(trial_data, Refused):
        return UNKNOWN
    ended = RealRun(sample, world).run(source, trial_data)
    if ended.dispatch == "ok":
        return "gathers" if ended.moved else "passes"
    if ended.dispatch == "raises":
        return "refuses"
    return ended.dispatch if ended.dispatch in OUTCOMES else UNKNOWN


def explored(cases: Sequence[ViewCase]) -> list[list[CaseData]]:
    """The rows that `explore` gives each of these cases, which share an op and a mesh."""
    requests = [
        SampleRequest(i, _sample(case.call), (case.source,)) for i, case in enumerate(cases)
    ]
    options = Options(mesh=cases[0].mesh, infer=False)
    name = str(cases[0].call.op)
    rows: list[list[CaseData]] = [[] for _ in cases]
    for row in explore_samples(name, requests, len(cases), options, WORK_PER_OPINFO_SAMPLE).cases:
        rows[row.sample_info.sample_id].append(row)
    return rows
