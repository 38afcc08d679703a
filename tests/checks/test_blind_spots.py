"""Data that cannot show a mistake earn no ok, and advice that is followed mends the plan."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel

import dtensor_explore as dx

from ..helpers import noise
from .test_check import seeded

X = noise(4, 8)


def around(middle):
    return seeded(lambda: nn.Sequential(nn.Linear(8, 16, False), middle(), nn.Linear(16, 8, False)))


def tp(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def fsdp(model, mesh):
    return fully_shard(model, mesh=mesh)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [torch.ones(4, 8), X[:2].repeat(2, 1)])
def test_a_batch_that_repeats_itself_is_varied(batch):
    report = dx.check(around(nn.Tanh), lambda model, mesh: model, batch, split=0)
    assert report.outcome == "wrong" and "varied inputs" in report.explain()
    dx.check(around(nn.Tanh), fsdp, batch, split=0).assert_ok()


def test_an_empty_batch_is_refused():
    with pytest.raises(dx.ExploreError, match="empty"):
        dx.check(around(nn.Tanh), tp, X[:0])


@pytest.mark.slow
@pytest.mark.parametrize("middle, outcome", [(nn.Tanh(), "ok"), (nn.Softmax(-1), "wrong")])
def test_shards_from_one_seed_are_varied(middle, outcome):
    class MeanOfSquares(nn.Module):
        def forward(self, x):
            return middle(x) * x.size(-1) if outcome == "wrong" else middle(x)

    def build():
        with torch.device("meta"):
            return around(MeanOfSquares)()

    def plan(model, mesh):
        tp(model, mesh).to_empty(device="cpu")
        torch.manual_seed(1)
        for parameter in model.parameters():
            parameter.detach().to_local().uniform_(-1, 1)

    report = dx.check(build, plan, X)
    assert report.outcome == outcome and "shards that start out equal" in report.explain()


def test_an_optimizer_takes_two_steps():
    report = dx.check(around(nn.Tanh), fsdp, X, split=0, optimizer=torch.optim.AdamW)
    assert report.outcome == "ok" and "each of 2 steps" in report.explain()


def test_ranks_that_never_drop_are_not_ok():
    class Drop(nn.Module):
        def forward(self, x):
            return x * (torch.rand(len(x), 1) > 0.2) if self.training else x

    report = dx.check(around(Drop), lambda model, mesh: fsdp(model.eval(), mesh), X, split=0)
    assert report.outcome == "inconclusive" and "in `1`" in report.explain()


class Attention(nn.Module):
    def __init__(self, values=8, backend=SDPBackend.FLASH_ATTENTION, **options):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, size, False) for size in (8, 8, values))
        self.o, self.backend, self.options = nn.Linear(values, 8, False), backend, options

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (4, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        with sdpa_kernel(self.backend):
            heads = F.scaled_dot_product_attention(q, k, v, **self.options)
        return self.o(heads.transpose(1, 2).flatten(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"dropout_p": 0.25},
        {"values": 16, "backend": SDPBackend.EFFICIENT_ATTENTION, "is_causal": True},
        {"backend": SDPBackend.EFFICIENT_ATTENTION, "dropout_p": 0.25},
    ],
)
def test_attention_runs_as_on_gpus(options):
    def plan(model, mesh):
        layers = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
        parallelize_module(model, mesh, {**layers, "o": RowwiseParallel()})

    dx.check(seeded(lambda: Attention(**options)), plan, noise(2, 6, 8)).assert_ok()


@pytest.mark.slow
def test_a_plan_that_loads_its_own_weights_in_bfloat16():
    def load():
        model = around(nn.Tanh)()
        for parameter in model.parameters():  # as from a file, with no cast that could be undone
            parameter.data = parameter.detach().view(torch.bfloat16)[:, 1::2].clone()
        return model

    dx.check(load, lambda _, mesh: tp(load(), mesh), X.bfloat16()).assert_ok()


def test_the_advice_for_a_softmax_over_a_slice_mends_it():
    def gathering(model, mesh):
        whole = {"output_layouts": Replicate()}, {"input_layouts": Replicate()}
        layers = {"0": ColwiseParallel(**whole[0]), "2": RowwiseParallel(**whole[1])}
        return parallelize_module(model, mesh, layers)

    build = around(lambda: nn.Softmax(-1))
    assert "output_layouts=Replicate()" in dx.check(build, tp, X).explain()
    dx.check(build, gathering, X).assert_ok()


@pytest.mark.slow
def test_the_advice_for_a_weight_that_is_left_whole_mends_it():
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(16))

        def forward(self, x):
            weight = self.weight.to_local() if hasattr(self.weight, "to_local") else self.weight
            return x * weight[: x.size(-1)]

    def sharding_it(model, mesh):
        model[1].weight = nn.Parameter(distribute_tensor(model[1].weight, mesh, [Shard(0)]))
        return tp(model, mesh)

    assert "holds all of `1.weight`" in dx.check(around(Gain), tp, X).explain()
    dx.check(around(Gain), sharding_it, X).assert_ok()


@pytest.mark.slow
def test_the_advice_for_uneven_counts_of_labels_mends_it():
    class WithLoss(nn.Linear):
        by_mean_count = False

        def forward(self, x, labels):
            count = (labels >= 0).sum().float()
            if self.by_mean_count:
                dist.all_reduce(count, dist.ReduceOp.AVG)
            return F.cross_entropy(super().forward(x), labels, reduction="sum") / count

    def mended(model, mesh):
        model.by_mean_count = True
        return fsdp(model, mesh)

    build, labels = seeded(lambda: WithLoss(8, 3)), torch.tensor([0, -100, 1, 2])
    assert "divide it by the mean count" in dx.check(build, fsdp, X, labels, split=0).explain()
    dx.check(build, mended, X, labels, split=0).assert_ok()


@pytest.mark.slow
def test_seeds_of_their_own_are_advised_only_where_replicas_draw_nothing():
    def seeded_by(seed):
        def plan(model, mesh):
            tp(model, mesh)
            torch.manual_seed(seed(mesh))

        return plan

    build, batch = around(lambda: nn.Dropout(0.5)), noise(16, 8)
    alike, own = seeded_by(lambda mesh: 0), seeded_by(lambda mesh: mesh.get_rank())
    assert "seeds of their own" in dx.check(build, alike, batch).explain()
    dx.check(build, own, batch).assert_ok()
    also_on_replicas = lambda: build().append(nn.Dropout(0.5))  # noqa: E731
    report = dx.check(also_on_replicas, alike, batch)
    assert report.outcome == "ok" and "seeds of their own" not in report.explain()
