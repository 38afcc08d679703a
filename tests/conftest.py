import os

import pytest
import torch
from hypothesis import settings
from torch.distributed.tensor import DTensor, debug

from dtensor_explore.torchapi.sandbox import start_autograd

os.environ.setdefault("TQDM_DISABLE", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
start_autograd()  # before any test's own fake tensors


@pytest.fixture
def registries():
    """DTensor's tables by name. Whatever a test registers is undone."""
    propagator = DTensor._op_dispatcher.sharding_propagator
    tables = {name: table for name, table in vars(propagator).items() if isinstance(table, dict)}
    before = {name: dict(table) for name, table in tables.items()}
    yield tables
    for name, table in tables.items():
        table.clear()
        table.update(before[name])
    debug._clear_sharding_prop_cache()
