"""The user's kernel stays as it was."""

import _thread
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, _sharding_prop, debug
from torch.distributed.tensor.debug import CommDebugMode

import dtensor_explore as dx

from .helpers import python, row, rules, values


def state(registries):
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        {name: dict(table) for name, table in registries.items()},
        dict(vars(DTensor._op_dispatcher.sharding_propagator)),
        dict(vars(_sharding_prop)),
        debug._get_python_sharding_prop_cache_info(),
        debug._get_fast_path_sharding_prop_cache_stats(),
        dist.distributed_c10d._world,
        dist.is_initialized(),
        {thread for thread in threading.enumerate() if thread.name.startswith("dx")},
    )


def test_nothing_is_left_behind(registries):
    before = state(registries)
    dx.explore("mse_loss", max_samples=2, max_sources=8, backward=True).iloc[0].case.steps()
    dx.explore(F.dropout, values(4))
    assert state(registries) == before


@pytest.mark.slow
def test_importing_is_light_and_opinfo_changes_no_flag():
    result = python("""
import os, sys, torch, dtensor_explore as dx
heavy = ("matplotlib", "ipywidgets", "anywidget", "torch.testing._internal.common_methods")
assert not [name for name in sys.modules if name.startswith(heavy)]
table = dx.explore(torch.abs, torch.ones(2))
table.dx.browse(), table.dx.plot(), table.dx.summary(), table.iloc[0].case.repro()
above = ("strategies", "view_ops", "sweeps", "checks")
assert not [name for name in above if f"dtensor_explore.{name}" in sys.modules]
torch.manual_seed(7)
def flags():
    mkldnn = torch.backends.mkldnn
    return torch.initial_seed(), torch.backends.flags_frozen(), mkldnn.enabled, dict(os.environ)
before = flags()
dx.explore("abs", max_samples=1)
assert flags() == before
torch.backends.cudnn.benchmark = True
""")
    assert result.returncode == 0, result.stderr


def test_the_users_tensors_modules_and_generators_are_untouched():
    x, norm, generator = values(4, 3), torch.nn.BatchNorm1d(3), torch.Generator()
    seed = generator.get_state()
    found = dx.explore(torch.Tensor.mul_, x, 2)
    dx.explore(norm, x, max_sources=2)
    dx.explore(lambda x: norm(x), x, max_sources=2, backward=True)
    dx.explore(torch.Tensor.normal_, x, kwargs={"generator": generator})
    assert torch.equal(x, values(4, 3))
    assert not norm.running_mean.any()
    assert (norm.num_batches_tracked, norm.weight.grad) == (0, None)
    assert torch.equal(generator.get_state(), seed)
    x.zero_()
    found.iloc[0].case.inputs[0].zero_()
    assert torch.equal(found.iloc[0].case.inputs[0], values(4, 3))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_users_modes_change_no_verdict(mode):
    with mode():
        found = dx.explore(torch.mm, values(2, 4), values(4, 2), inputs="S(1), S(0)", backward=True)
    assert rules(found, "correct") == {"S(1), S(0) -> P(sum)"}


def test_dtensor_arguments_beside_the_users_group():
    dist.init_process_group("fake", rank=1, world_size=4)
    try:
        group, mesh = dist.group.WORLD, init_device_mesh("cpu", (4,))
        x = DTensor.from_local(values(2, 6), mesh, [Shard(0)])
        with CommDebugMode() as collectives:
            found = dx.explore(torch.mm, x, values(6, 4))
        assert not collectives.get_total_counts()
        assert set(found["shapes"]) == {"f32[8,6], f32[6,4]"}
        assert all(source.startswith("S(0), ") for source in found["source"])
        assert len(row(found, "S(0), R -> S(0)").case.local_inputs) == 4
        assert set(found["dispatch"]) == {"ok"}
        assert (dist.group.WORLD, dist.get_rank()) == (group, 1)
        assert (x + x).redistribute(placements=[Replicate()]).shape == (8, 6)
        with pytest.raises(dx.ExploreError, match="DTensor from outside"):
            dx.explore(lambda y: x.sum() * y, values(2))
        with pytest.raises(dx.ExploreError, match="mesh"):
            dx.explore(torch.abs, x, mesh=2)
    finally:
        dist.destroy_process_group()


@pytest.fixture
def interruptible():
    """A background job inherits an ignored SIGINT, and then `interrupt_main` does nothing."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_an_interrupt_in_the_real_run_leaves_the_kernel_usable(registries, interruptible):
    def stuck(x):
        if isinstance(x, DTensor):
            _thread.interrupt_main()
            while True:
                time.sleep(0.01)
        return x + 1

    before = state(registries)
    with pytest.raises(KeyboardInterrupt):
        dx.explore(stuck, values(4))
    assert state(registries) == before
    assert set(dx.explore(torch.abs, values(4))["dispatch"]) == {"ok"}


@pytest.mark.parametrize(
    "owner, name",
    [
        (_sharding_prop, "_select_min_cost_strategy"),
        (torch._C._functorch, "is_functorch_wrapped_tensor"),
        (torch._C, "_dispatch_has_kernel"),
    ],
)
def test_a_torch_that_has_moved_is_named(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(dx.ExploreError, match="private API has moved") as raised:
        dx.explore(lambda x: x.abs() + 1, values(4))
    assert torch.__version__ in str(raised.value)


@pytest.mark.slow
def test_a_torch_without_distributed_is_named():
    result = python("""
import torch
torch.distributed.is_available = lambda: False
import dtensor_explore as dx
dx.explore("add")
""")
    assert f"torch {torch.__version__}: it was built without torch.distributed" in result.stderr


STOP_DURING_IMPORTS = """
import signal, sys, torch, dtensor_explore as dx
signal.signal(signal.SIGINT, signal.default_int_handler)
stop_at = []
def press_stop(event, arguments):
    if event == "import" and stop_at and arguments[0].startswith(stop_at[0]):
        stop_at.clear()
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(press_stop)
x = torch.ones(4)
for module, call in [
    ("torch.distributed.tensor._ops._m", lambda: dx.explore(torch.abs, x)),
    ("torch.testing._internal.opinfo.definitions", lambda: dx.explore("abs", max_samples=1)),
    ("matplotlib.a", lambda: dx.place(x, "S(0)")),
    ("ipywidgets.widgets.widget_", lambda: dx.explore(torch.abs, x).dx.browse()),
]:
    stop_at.append(module)
    try:
        call()
    except KeyboardInterrupt:
        call()
    else:
        sys.exit(f"the interrupt in {module} was lost")
"""


@pytest.mark.slow
def test_an_interrupt_during_the_first_imports_leaves_the_kernel_usable():
    result = python(STOP_DURING_IMPORTS)
    assert result.returncode == 0, result.stderr
