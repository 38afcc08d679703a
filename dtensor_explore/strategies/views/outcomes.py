"""What DTensor does with each case of a view op: predicted from its claim, or seen in a run."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...capture import user
from ...capture.sample import Sample
from ...capture.trace import Trace, record
from ...cluster.world import World
from ...errors import Refused
from ...ops.budget import WORK_PER_OPINFO_SAMPLE
from ...ops.options import Options
from ...ops.pipeline import explore_subjects
from ...ops.real_run import RealRun
from ...ops.records import Block
from ...ops.requests import Subject
from ...ops.truth.judge import Truth
from ...ops.truth.trials import OWN_VALUES
from ...placements.notation import Layout, Mesh, Topology
from ...torchapi import registry, schemas
from ...torchapi.claims import Propagation
from ...torchapi.real_meta import without_fake_tensors
from .calls import ViewCall, sources_of
from .cases import ViewCase, dim_groups
from .truth import ViewTruth

UNKNOWN = "untested"  # of a case that needs a run and has none, or whose run decided nothing
OUTCOMES = ("wrong", "diverges", "refuses", "gathers", "passes", UNKNOWN)  # the gravest first


class Claimed(NamedTuple):
    """What DTensor's rule says of one source."""

    target: Layout | None  # None if the rule raises
    result: Layout | None


def _numbered(call: ViewCall) -> torch.Tensor:
    return torch.arange(float(torch.Size(call.shape).numel())).reshape(call.shape)


def _claims(call: ViewCall, sources: Sequence[Layout], mesh: Mesh) -> list[Claimed] | None:
    """DTensor's claim for each source, or None if no one rule decides the call."""
    tensor = _numbered(call)
    op, args, kwargs = call.op, (tensor, *call.listed_args), {}
    if schemas.is_composite(op):
        inner = record(lambda: op(*args), [tensor], Trace()).calls
        if len(inner) != 1:
            return None
        op, args, kwargs = inner[0].op, inner[0].args, inner[0].kwargs
    if registry.path_of(op) == "handler":
        return None
    propagation = Propagation(op, args, kwargs, Topology(mesh))
    claims = []
    for source in sources:
        with without_fake_tensors():
            picked = propagation.ask((source,)).picked
        claims.append(
            Claimed(picked.inputs[0], picked.outputs[0]) if picked else Claimed(None, None)
        )
    return claims


def _predicted(claim: Claimed, source: Layout, truth: ViewTruth, mesh: Mesh) -> str:
    if claim.target is None:
        return "refuses"
    if claim.result is None or not truth.holds(claim.target, claim.result, mesh):
        return UNKNOWN  # only a run can tell whether DTensor makes up for a false claim
    return "passes" if claim.target == source else "gathers"


def predict(call: ViewCall, mesh: Mesh) -> Iterator[tuple[ViewCase, str]]:
    """Each case of the call with the outcome that DTensor's claim implies.

    The call is also asked about with negative arguments, which is a case of its own only where
    the claim then differs.
    """
    truth, sources = ViewTruth(call), sources_of(len(call.shape), mesh)
    make_case = functools.partial(
        ViewCase,
        mesh=mesh,
        output_shape=truth.output.shape,
        groups=dim_groups(truth.input, truth.output),
    )
    claims, respelled = _claims(call, sources, mesh), call.respelled()
    other_claims = claims if respelled == call else _claims(respelled, sources, mesh)
    for i, source in enumerate(sources):
        free = truth.output_without_a_move(source, mesh)
        outcome = _predicted(claims[i], source, truth, mesh) if claims else UNKNOWN
        yield make_case(call, source, free_output=free), outcome
        if claims and other_claims and other_claims[i] != claims[i]:
            case = make_case(respelled, source, free_output=free, usual_spelling=call)
            yield case, _predicted(other_claims[i], source, truth, mesh)


def _sample(call: ViewCall) -> Sample:
    return user.from_call(call.op, (_numbered(call), *call.listed_args), {}, "cpu", None, False)[0]


def run(case: ViewCase, world: World) -> str:
    """The outcome of DTensor's real run on a tensor of indices."""
    sample, source = _sample(case.call), (case.source,)
    draw = Truth(sample, case.mesh, 0, [OWN_VALUES]).draw(OWN_VALUES.name, source)
    if isinstance(draw, Refused):
        return UNKNOWN
    ended = RealRun(sample, world).run(source, draw)
    if ended.dispatch == "ok":
        return "gathers" if ended.moved else "passes"
    if ended.dispatch == "raises":
        return "refuses"
    return ended.dispatch if ended.dispatch in OUTCOMES else UNKNOWN


def explored(cases: Sequence[ViewCase]) -> list[Block]:
    """The rows that `explore` gives each of these cases, which share an op and a mesh."""
    subjects = [Subject(i, _sample(case.call), (case.source,)) for i, case in enumerate(cases)]
    options = Options(mesh=cases[0].mesh, infer=False)
    name = str(cases[0].call.op)
    return explore_subjects(name, subjects, len(cases), options, WORK_PER_OPINFO_SAMPLE).blocks
