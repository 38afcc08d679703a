"""A rule that reads an argument which its cache key leaves out fails on the second call."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import dtensor_explore as dx

from ..helpers import values


@pytest.mark.filterwarnings("ignore:Once registered")
def test_a_rule_on_trial_that_reads_a_list_of_dims():
    def rule(x, dims):
        return [([Replicate()], [Replicate()]), ([Shard(0)], [Shard(1 - dims[0])])]

    mean, x = torch.ops.aten.mean.dim, values(4, 4)
    with dx.try_rule(mean, rule):
        table = dx.explore(mean, samples=[(x, [0]), (x, [1])], inputs="S(1)")
    assert list(table.dx.faults()["kind"]) == ["cache key"]
