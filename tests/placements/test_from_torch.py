"""Torch's placements are read by what they are, and not by how they print."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta

import dtensor_explore as dx


class LogSumExp(Partial):
    pass


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=4, store=dist.HashStore())
    yield init_device_mesh("cpu", (2, 2))
    dist.destroy_process_group()


def test_a_subclass_of_partial_is_not_taken_for_a_sum(mesh):
    x = DTensor.from_local(torch.ones(4), mesh, [LogSumExp(), Shard(0)])
    with pytest.raises(dx.ExploreError, match="LogSumExp"):
        dx.explore(torch.neg, x)
    with pytest.raises(dx.ExploreError, match="LogSumExp"):
        dx.explore(torch.neg, torch.ones(4), inputs=[LogSumExp()])


def test_shards_in_another_order(mesh):
    def backwards(size):
        meta, order = (
            TensorMeta(torch.Size([size]), (1,), torch.float32),
            ShardOrderEntry(0, (1, 0)),
        )
        spec = DTensorSpec(mesh, (Shard(0), Shard(0)), meta, shard_order=(order,))
        return DTensor(torch.ones(2), spec, requires_grad=False)

    case = dx.explore(torch.neg, backwards(8)).query("valid").iloc[0].case
    whole = case.inputs[0]
    # The second mesh dim cuts first, so its second rank starts in the second half.
    assert torch.equal(case.local_inputs[1][0], whole[4:6])
    with pytest.raises(dx.ExploreError, match="unevenly"):
        dx.explore(torch.neg, backwards(7))
