"""The memos only save time."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import dtensor_explore as dx
from dtensor_explore.torchapi import memo

from ..helpers import values

X = values(4, 6)
CALLS = {
    "single-dim rule": lambda: dx.explore(torch.mm, X, X.t(), mesh=(2, 2), max_sources=24),
    "decomposition": lambda: dx.explore(F.mse_loss, values(5), values(5, seed=1), backward=True),
    "mask": lambda: dx.explore(F.embedding, torch.tensor([0, 3, 1]), X, max_sources=16),
    "cache key": lambda: dx.explore(torch.topk, samples=[(X, 2), (X, 3)]),
    "1 and 1.0": lambda: dx.explore(torch.mul, samples=[(X.long(), 1), (X.long(), 1.0)]),
    "empty shards": lambda: dx.explore(torch.add, values(2, 1), values(2), mesh=3),
}


@pytest.mark.parametrize("name", CALLS)
def test_tables_are_equal_with_the_memos_off(name, monkeypatch):
    remembered, patches = CALLS[name](), memo.patches
    # This one is no memo: it keeps the user's own cache of DTensor's out of it.
    own_cache = "propagate_op_sharding"
    monkeypatch.setattr(memo, "patches", lambda: [p for p in patches() if p[1] == own_cache])
    assert len(patches()) > len(memo.patches())
    pd.testing.assert_frame_equal(CALLS[name](), remembered)
