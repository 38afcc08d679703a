"""The simulated ranks against real gloo processes on loopback."""

import functools
import math
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard

import dtensor_explore as dx

from ..engine.test_real_run import CALLS
from ..helpers import loopback_env, values

SPREAD = [
    (torch.add, values(5, 4), values(4, seed=1)),
    (torch.mm, values(5, 4), values(4, 3)),
    (torch.mean, values(5, 4), 0),
    (torch.softmax, values(5, 4), 1),
    (torch.sort, values(5, 4)),
    (torch.argmax, values(5, 4), 0),
    (torch.flatten, values(4, 3)),
    (F.threshold, values(5, 4), 0.0, 5.0),
    (F.mse_loss, values(5, 4), values(5, 4, seed=1)),
    (lambda x: x.t().cumsum(0).amax(1), values(5, 4)),
]
COMBINE = {"sum": torch.add, "avg": torch.add, "min": torch.minimum, "max": torch.maximum}


def torch_placements(layout):
    made = {"R": lambda p: Replicate(), "S": lambda p: Shard(p.dim), "P": lambda p: Partial(p.op)}
    return [made[p.kind](p) for p in layout]


def gathered(locals_, placements, shape, mesh):
    """The whole tensor, or None if the pieces contradict their placements."""
    if not mesh:
        return locals_[0] if locals_[0].shape == shape else None
    first, step = placements[0], len(locals_) // mesh[0]
    shapes = [shape] * mesh[0]
    if hasattr(first, "dim"):
        positions = torch.arange(shape[first.dim]).view(
            [-1 if d == first.dim else 1 for d in range(len(shape))]
        )
        held = first._split_tensor(positions.expand(shape), mesh[0], with_padding=False)[0]
        shapes = [part.shape for part in held]
    parts = [
        gathered(locals_[i * step :][:step], placements[1:], shapes[i], mesh[1:])
        for i in range(mesh[0])
    ]
    if any(part is None for part in parts):
        return None
    if hasattr(first, "dim"):
        return torch.zeros(shape, dtype=parts[0].dtype).scatter(
            first.dim, torch.cat(held, first.dim), torch.cat(parts, first.dim)
        )
    if first.is_replicate():
        return parts[0] if all(torch.equal(part, parts[0]) for part in parts) else None
    total = functools.reduce(COMBINE[first.reduce_op], parts)
    return total / len(parts) if first.reduce_op == "avg" else total


def classified(ranks, expected, mesh):
    errors = [seen for seen in ranks if isinstance(seen, str)]
    if errors:
        return "raises" if errors == [errors[0]] * len(ranks) else "diverges"
    for k, want in enumerate(expected if isinstance(expected, tuple) else [expected]):
        placements, shape, _ = ranks[0][k]
        got = gathered([seen[k][2] for seen in ranks], placements, shape, mesh)
        if got is None or (got.shape, got.dtype) != (want.shape, want.dtype):
            return "wrong"
        if not torch.allclose(got, want, atol=1e-4):
            return "wrong"
    return "ok"


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [(2,), (3,), (2, 2)], ids=str)
def test_gloo_agrees(mesh, tmp_path):
    calls = [(call, None) for call in SPREAD] + [
        entry[:2] for entry in CALLS.values() if len(mesh) == 1
    ]
    rows, jobs = [], []
    for (function, *args), source in calls:
        table = dx.explore(function, *args, mesh=mesh, inputs=source, max_sources=20)
        table = table.sort_values("verdict", key=lambda v: v != "incorrect", kind="stable")
        picked = table[(table["output"] == table["result"]) | (table["result"] == "")]
        for found in picked.drop_duplicates("source").itertuples():
            case, rest = found.case, [a for a in args if not isinstance(a, torch.Tensor)]
            tensors = [
                t.requires_grad_(a.requires_grad) for t, a in zip(case.inputs, args, strict=False)
            ]
            bound = functools.partial(lambda f, rest, *tensors: f(*tensors, *rest), function, rest)
            jobs.append(
                (
                    bound,
                    tensors,
                    case.local_inputs,
                    list(map(torch_placements, case.source_result.source)),
                )
            )
            rows.append(found)
    (tmp_path / "jobs").write_bytes(cloudpickle.dumps((mesh, jobs)))
    command = [sys.executable, "-m", "tests.ranks.gloo_ranks", tmp_path]
    root = Path(__file__).parents[2]
    ranks = [
        subprocess.Popen([*command, str(rank)], cwd=root, env=loopback_env())
        for rank in range(math.prod(mesh))
    ]
    try:
        assert [rank.wait(400) for rank in ranks] == [0] * len(ranks)
    finally:
        for rank in ranks:
            rank.kill()
    seen = [cloudpickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(len(ranks))]
    for found, on_ranks in zip(rows, zip(*seen, strict=True), strict=True):
        assert classified(on_ranks, found.case.expected, mesh) == found.dispatch, (
            found.op,
            found.rule,
        )
        if found.result:
            assert ", ".join("".join(map(str, out[0])) for out in on_ranks[0]) == found.result
    assert len(rows) > 100
    assert {"ok", "wrong"} <= {found.dispatch for found in rows}
