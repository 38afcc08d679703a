"""The simulated torch.distributed, and the repros of code that uses it, against gloo on loopback."""

import functools
import subprocess
import sys
from datetime import timedelta

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import dtensor_explore as dx
from dtensor_explore.placements.notation import Topology
from dtensor_explore.ranks.observer import ObserveOptions, how_it_ended, observe
from dtensor_explore.ranks.world import open_world
from dtensor_explore.torchapi.sandbox import sandbox

from ..helpers import loopback_env, row, values

SHAPE, NAMES = (2, 2), ("dp", "tp")


def mine(count=4):
    return torch.arange(float(count)) + 10 * dist.get_rank() + 1


def slots(count=4):
    return [torch.zeros(count) for _ in range(4)]


def reductions(mesh):
    found = []
    for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        found.append(mine().long())
        dist.all_reduce(found[-1], getattr(dist.ReduceOp, op))
    dist.reduce(to_one := mine(), dst=2)
    dist.reduce_scatter_tensor(part := torch.zeros(2), mine(8))
    dist.reduce_scatter(listed := torch.zeros(2), list(mine(8).chunk(4)))
    return [*found, part, listed, to_one if dist.get_rank() == 2 else None]


def gathers_and_scatters(mesh):
    rank = dist.get_rank()
    dist.all_gather(everywhere := slots(), mine())
    dist.all_gather_into_tensor(joined := torch.zeros(16), mine())
    dist.gather(mine(), at_one := slots() if rank == 1 else None, dst=1)
    dist.scatter(part := torch.zeros(2), list(mine(8).chunk(4)) if rank == 3 else None, src=3)
    dist.broadcast(spread := mine(), src=2)
    dist.all_gather_object(objects := [None] * 4, {"rank": "x" * rank})
    dist.barrier()
    return everywhere, joined, at_one, part, spread, objects


def all_to_all(mesh):
    rank = dist.get_rank()
    dist.all_to_all_single(even := torch.zeros(8), mine(8))
    uneven = torch.zeros(4 * (rank + 1))
    dist.all_to_all_single(uneven, mine(10), [rank + 1] * 4, [1, 2, 3, 4])
    return even, uneven


def point_to_point(mesh):
    rank, (ring, tagged, other, unknown) = dist.get_rank(), slots()
    ops = [
        dist.P2POp(dist.isend, mine(), (rank + 1) % 4),
        dist.P2POp(dist.irecv, ring, (rank - 1) % 4),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    sender = None
    if rank == 0:
        for work in [dist.isend(mine(), 1, tag=5), dist.isend(-mine(), 1, tag=6)]:
            work.wait()
    elif rank == 1:
        dist.recv(tagged, 0, tag=6)
        dist.recv(other, 0, tag=5)
    elif rank == 2:
        dist.send(mine(), 3, tag=7)
    else:
        sender = dist.recv(unknown, tag=7)
    return ring, tagged, other, unknown, sender


def opposite_orders(mesh):
    """Asynchronous work on two groups may start in any order."""
    tensors = {"dp": mine(), "tp": mine()}
    order = NAMES if dist.get_rank() in (0, 3) else NAMES[::-1]
    for work in [
        dist.all_reduce(tensors[n], group=mesh.get_group(n), async_op=True) for n in order
    ]:
        work.wait()
    return tensors


def new_groups(mesh):
    group, total, spread = dist.new_group([0, 2, 3]), mine(), mine()
    if dist.get_rank() != 1:
        dist.all_reduce(total, group=group)
        dist.broadcast(spread, src=3, group=group)
    return total, spread, dist.get_rank(group), dist.get_world_size(group)


def meshes(mesh):
    cube = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "b", "c"))
    found = []
    for each in (mesh["dp"], mesh["tp"], cube["c"], cube["a", "c"]._flatten()):
        cut = distribute_tensor(mine(5), each, [Shard(0)])
        total = DTensor.from_local(mine(), each, [Partial()]).full_tensor()
        found.append((each.get_local_rank(), cut.to_local(), cut.full_tensor(), total))
    return found


PROGRAMS = [
    reductions,
    gathers_and_scatters,
    all_to_all,
    point_to_point,
    opposite_orders,
    new_groups,
    meshes,
]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value


def simulated(program):
    results = {}

    def job(observer):
        results[observer.rank] = plain(program(observer.mesh))

    with sandbox(), open_world(Topology(SHAPE, NAMES)) as world:
        return observe(world, job, "cpu", ObserveOptions()), [
            results.get(rank) for rank in range(4)
        ]


def scaled_rows(grad_placements):
    def parallel(scale, rows):
        local = scale.to_local(grad_placements=grad_placements) * rows.to_local()
        return DTensor.from_local(local, rows.device_mesh, [Shard(0)])

    options = {"reference": torch.mul, "inputs": "R, S(0)", "mesh": 4, "backward": True}
    table = dx.explore(parallel, values(3), values(8, 3), **options)
    return row(table, "R, S(0) -> S(0)")


def total_of_rows(x):
    dist.all_reduce(total := x.to_local().sum(0), dist.ReduceOp.MAX)
    return DTensor.from_local(total, x.device_mesh, [Replicate()])


def wrong_total():
    options = {"reference": lambda x: x.sum(0), "inputs": "S(0)", "mesh": 4}
    return row(dx.explore(total_of_rows, values(8, 3), **options), "S(0) -> R")


# Each with what its failure must mention; None if it must pass.
REPROS = {
    "grad_placements": (lambda: scaled_rows([Partial()]).case.repro("torchrun"), None),
    "no grad_placements": (lambda: scaled_rows(None).case.repro("torchrun"), "not close"),
    "wrong reduction": (lambda: wrong_total().case.repro("torchrun"), "not close"),
}


def failure_of(script):
    """Runs a repro's own check, in the process group that is already there."""
    names, (definitions, _, launcher) = {}, script.partition('if __name__ == "__main__":')
    try:
        exec(definitions, names)  # a check on plain pieces is all there
        for line in filter(lambda line: "check(" in line, launcher.split("\n")):
            exec(line.strip(), names)
    except AssertionError as error:
        return str(error)
    return None


def gloo_rank(folder, scripts, rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 4, rank)
    mesh = init_device_mesh("cpu", SHAPE, mesh_dim_names=NAMES)
    seen = {program.__name__: plain(program(mesh)) for program in PROGRAMS}
    seen |= {name: failure_of(script) for name, script in scripts.items()}
    (folder / str(rank)).write_bytes(cloudpickle.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    """What each of four real processes saw. One spawn serves all the tests."""
    folder = tmp_path_factory.mktemp("gloo")
    job = functools.partial(gloo_rank, folder, {n: str(make()) for n, (make, _) in REPROS.items()})
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # so the ranks import only torch
    (folder / "job").write_bytes(cloudpickle.dumps(job))
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])
    code = "import pickle, sys; pickle.load(open('job', 'rb'))(int(sys.argv[1]))"
    ranks = [
        subprocess.Popen([sys.executable, "-c", code, str(n)], cwd=folder, env=loopback_env())
        for n in range(4)
    ]
    try:
        assert [rank.wait(400) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()
    return [cloudpickle.loads((folder / str(rank)).read_bytes()) for rank in range(4)]


@pytest.mark.slow
def test_the_ranks_get_what_gloo_gives(on_gloo):
    for program in PROGRAMS:
        seen, results = simulated(program)
        assert not seen.unfinished, (program.__name__, how_it_ended(seen))
        assert results == [rank[program.__name__] for rank in on_gloo], program.__name__


@pytest.mark.slow
def test_repros_end_on_gloo_as_they_say(on_gloo):
    for name, (_, words) in REPROS.items():
        failures = [rank[name] for rank in on_gloo if rank[name] is not None]
        assert words in failures[0] if failures and words else not failures and not words, name


def unless_rank_one(usual, instead):
    return lambda mesh: instead() if dist.get_rank() == 1 else usual()


def reduce_mine(count=4, op=dist.ReduceOp.SUM):
    dist.all_reduce(mine(count), op)


MISMATCHES = {
    "rank 1 calls barrier": unless_rank_one(reduce_mine, dist.barrier),
    "rank 1 calls all_reduce(max)": unless_rank_one(
        reduce_mine, lambda: reduce_mine(4, dist.ReduceOp.MAX)
    ),
    "rank 1 calls all_reduce(sum) of 5": unless_rank_one(reduce_mine, lambda: reduce_mine(5)),
    "rank 1 has finished": unless_rank_one(reduce_mine, lambda: None),
    "rank 1 raises ZeroDivisionError": unless_rank_one(reduce_mine, lambda: 1 / 0),
    "rank 1 calls broadcast from rank 1": lambda mesh: dist.broadcast(mine(), dist.get_rank() % 2),
    "rank 1 waits forever in recv from rank 0": lambda mesh: dist.recv(mine(), dist.get_rank() ^ 1),
    "rank 1 starts send to rank 0": unless_rank_one(lambda: None, lambda: dist.isend(mine(), 0)),
}


@pytest.mark.parametrize("words", MISMATCHES)
def test_a_mismatch_diverges_and_says_who_waits_for_what(words):
    outcome, reason = how_it_ended(simulated(MISMATCHES[words])[0])
    assert outcome == "diverges"
    assert words in reason


def test_a_users_mistake_is_not_blamed_on_dtensor():
    assert scaled_rows([Partial()])["dispatch"] == "ok"
    for found in (scaled_rows(None), wrong_total()):
        assert (found["dispatch"], found["verdict"]) == ("wrong", "incorrect")
        assert "does not compute what its reference does" in found.case.explain()
        assert "DTensor has a bug" not in found.case.explain()


def test_a_function_that_needs_dtensors_gets_advice():
    with pytest.raises(dx.ExploreError, match="reference="):
        dx.explore(total_of_rows, values(8, 3))


def strided_buffer(x):
    total = x.to_local().clone()
    for columns in total.chunk(2, 1):
        dist.all_reduce(columns)
    return DTensor.from_local(total, x.device_mesh, [Replicate()])


def another_ranks_group(x):
    vars(dist)["last_group"] = dist.new_group()
    dist.barrier()
    dist.all_reduce(total := x.to_local().clone(), group=vars(dist)["last_group"])
    return DTensor.from_local(total, x.device_mesh, [Replicate()])


@pytest.mark.parametrize(
    "function, words", [(strided_buffer, "strided buffer"), (another_ranks_group, "another rank")]
)
def test_what_threads_cannot_do_as_gloo_does_is_skipped(function, words, monkeypatch):
    monkeypatch.setattr(dist, "last_group", None, raising=False)
    table = dx.explore(function, values(4, 4), reference=lambda x: x, inputs="P(sum)")
    assert set(table["dispatch"]) == {"skipped"}
    assert table["reason"].str.contains(words).any()
