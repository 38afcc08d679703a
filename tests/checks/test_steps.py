"""Keyword inputs, the user's own step, builds on the meta device, and stand-ins for the GPU."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dtensor_explore as dx

from .test_check import Block, X, fsdp, own_seeds, seeded, stack, tp


class Scaled(Block):
    def forward(self, x, *, scale):
        return super().forward(x) * scale


scaled = seeded(Scaled)


def on_meta():
    with torch.device("meta"):
        return nn.Sequential(Block())


def drawn_after_sharding(model, mesh):
    fully_shard(model, mesh=mesh).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().normal_()


def drawn_by_each_rank(model, mesh):
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().normal_()


def test_new_weights_for_a_module_that_was_not_on_meta_get_advice():
    assert 'torch.device("meta")' in dx.check(stack(1), drawn_after_sharding, X, split=0).explain()


def mean_square(output, target=None):
    return output.square().mean()


def own_stage(model, mesh):
    return model[mesh.get_local_rank()]


def pipeline(model, mesh, x, scale=True):
    if mesh is None:
        loss = mean_square(model(x))
        loss.backward()
        return loss
    rank, losses = mesh.get_local_rank(), []
    part = model[rank] if isinstance(model, nn.Sequential) else model
    stage = PipelineStage(part, rank, 2, torch.device("cpu"), group=mesh.get_group())
    schedule = Schedule1F1B(stage, 2, mean_square, scale_grads=scale)
    if rank == 0:
        return schedule.step(x)
    schedule.step(target=x, losses=losses)
    return sum(losses) / 2


@pytest.mark.slow
def test_a_fault_in_a_pipeline_is_located_to_its_module():
    def faulty(model, mesh):
        model[1].up.register_forward_hook(lambda _, __, y: y * 1.01)

    report = dx.check(stack(), faulty, X, step=pipeline)
    assert report.first_wrong == ("1.up", "forward")


def test_stages_that_are_the_root_without_the_other_layers_are_not_taken_for_replicas():
    def only_own_layers(model, mesh):
        del model._modules[str(1 - mesh.get_local_rank())]
        return nn.ModuleList([model])

    def unscaled(model, mesh, x):
        pipeline(model if mesh is None else nn.Sequential(*model, *model), mesh, x, scale=False)

    report = dx.check(stack(), only_own_layers, X, step=unscaled)
    assert report.first_wrong == ("1.down", "backward")
    assert "Of 12 gradients, 12 are wrong" in report.explain()


def test_some_rank_must_use_each_parameter():
    def first_stage_only(model, mesh, x):
        mean_square((model if mesh is None else model[0])(x)).backward()

    assert dx.check(stack(), lambda m, mesh: m, X, step=first_stage_only).outcome == "wrong"


def accumulate(model, mesh, x, synced=1):
    for number, part in enumerate(x.chunk(2)):
        if mesh is not None:
            model.set_requires_gradient_sync(number == synced)
        (mean_square(model(part)) / 2).backward()


def test_accumulation():
    report = dx.check(stack(1), fsdp, X, split=0, step=accumulate, optimizer=torch.optim.AdamW)
    assert set(report.modules["status"]) == {report.outcome} == {"ok"}
    early = functools.partial(accumulate, synced=0)
    assert dx.check(stack(1), fsdp, X, split=0, step=early).first_wrong == ("0.down", "backward")


def test_a_step_with_its_own_optimizer_has_its_parameters_compared():
    def step(model, mesh, x):
        mean_square(model(x)).backward()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.step()
        optimizer.zero_grad()

    dx.check(stack(1), fsdp, X, split=0, step=step, steps=2).assert_ok()
    assert dx.check(stack(1), lambda m, _: m, X, split=0, step=step).first_wrong[1] == "step"


def test_a_step_that_leaves_nothing_to_compare_is_inconclusive():
    report = dx.check(stack(1), tp, X, step=lambda model, mesh, x: None)
    assert report.outcome == "inconclusive"
    with pytest.raises(AssertionError):
        report.assert_ok(allow="*")


class Attention(nn.Module):
    def __init__(self, masked=False):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(8, 8) for _ in range(4))
        self.masked = masked

    def forward(self, x):
        heads = (w(x).unflatten(-1, (-1, 4)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        q, k, v = heads
        options = {"is_causal": True}
        if self.masked:
            options = {"attn_mask": (q.detach() @ k.detach().mT).tanh()}
        attended = F.scaled_dot_product_attention(q, k, v, **options)
        return self.wo(attended.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("masked", [False, True])
def test_attention_takes_dtensors_as_on_gpus(masked):
    def plan(model, mesh):
        columns = ColwiseParallel(use_local_output=False, output_layouts=Shard(-1))
        parallelize_module(model, mesh, {"w[qkv]": columns, "wo": RowwiseParallel()})

    report = dx.check(seeded(lambda: Attention(masked)), plan, X)
    report.assert_ok()
    assert "all_gather" not in set(report.collectives["collective"])
    assert "attention_as_on_gpus()" in report.repro()


@pytest.mark.slow
def test_load_balanced_context_parallelism():
    def step(model, mesh, x, ring=True):
        if mesh is None:
            return mean_square(model(x)).backward()
        if not ring:  # each rank attends only to its own tokens
            return mean_square(model(x.chunk(2, 1)[mesh.get_local_rank()])).backward()
        with context_parallel(mesh, buffers=[x], buffer_seq_dims=[1], no_restore_buffers={x}):
            mean_square(model(x)).backward()

    def plan(model, mesh):
        return fully_shard(model, mesh=mesh)

    x = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    build = seeded(lambda: nn.Sequential(Block(), Attention()))
    dx.check(build, plan, x, step=step).assert_ok()
    report = dx.check(build, plan, x, step=functools.partial(step, ring=False))
    assert report.first_wrong == ("1", "forward")


@pytest.mark.parametrize("factor, outcome", [(2, "ok"), (3, "wrong")])
def test_premul_sum_works_as_on_nccl(factor, outcome):
    def plan(model, mesh):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda p: dist.all_reduce(p.grad, dist.ReduceOp.PREMUL_SUM(1 / factor))
            )

    assert dx.check(stack(1), plan, X, split=0).outcome == outcome


def test_a_divide_factor_of_fsdp():
    def plan(model, mesh):
        fully_shard(model, mesh=mesh).set_gradient_divide_factor(4)

    assert "2 times too small" in dx.check(stack(1), plan, X, split=0).explain()


@pytest.mark.slow
def test_shards_that_drew_one_dropout_mask_are_named():
    build = stack(1, drop=0.5)
    assert "In `0.drop`, ranks 0 and 1 drew the same" in dx.check(build, fsdp, X, split=0).explain()
    assert "drew the same" not in dx.check(build, own_seeds(fsdp), X, split=0).explain()
    assert "drew the same" not in dx.check(build, tp, X).explain()
