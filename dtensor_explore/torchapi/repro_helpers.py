"""What repros need. They get these definitions as source, so nothing here may use the package."""

import sys
import threading
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _set_thread_isolation_mode  # type: ignore[attr-defined]
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor._redistribute import _gen_transform_infos
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed import multi_threaded_pg as threaded
from torch.utils._python_dispatch import TorchDispatchMode


def assert_same(got: Any, want: Any, rtol: float, atol: float) -> None:
    want = want.detach()
    assert got is not None and got.shape == want.shape, f"expected the shape {want.shape}"
    if isinstance(got, DTensor):
        # Check the local shape first: gathering pieces of the wrong shape can hang.
        shards = [Replicate() if p.is_partial() else p for p in got.placements]
        assert all(getattr(p, "dim", -1) < want.ndim for p in shards), f"no such dim: {shards}"
        mine = distribute_tensor(want, got.device_mesh, shards, src_data_rank=None).to_local()
        local = got.to_local()
        assert local.shape == mine.shape, f"{got.placements} needs {mine.shape}, not {local.shape}"
        assert got.dtype == local.dtype == want.dtype, f"dtypes {got.dtype} and {local.dtype}"
        got = got.full_tensor()
    if not (want.is_floating_point() or want.is_complex()):
        rtol = atol = 0
    torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


def assert_strides(tensor: Any) -> None:
    if isinstance(tensor, DTensor) and tensor.to_local().numel():
        local = tensor.to_local()
        ours, theirs = tensor.stride(), local.stride()
        dims = [d for d, size in enumerate(local.shape) if size > 1]
        agree = all((ours[a] - ours[b]) * (theirs[a] - theirs[b]) >= 0 for a in dims for b in dims)
        assert agree, f"the DTensor reports strides {ours}, but its local tensor has {theirs}"


class KeepResults(TorchDispatchMode):
    """Collects what each aten call returns."""

    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self.results = results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.results += result if isinstance(result, (list, tuple)) else [result]
        return result


def gradients(outputs: Any, inputs: Any) -> Any:
    outputs, weights = [output for output in outputs if output.requires_grad], []
    for output in outputs:
        weight = torch.arange(1, output.numel() + 1, device=output.device) * 3 % 7 - 2
        weight = weight.reshape(output.shape).to(output.dtype)
        if isinstance(output, DTensor):
            shards = [Replicate() if p.is_partial() else p for p in output.placements]
            weight = distribute_tensor(weight, output.device_mesh, shards, src_data_rank=None)
        weights.append(weight)
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


def tensors_of(result: Any) -> list[Any]:
    """What a call returns, in the order of its keys: the tensors, then each number as one."""

    def parts(item: Any) -> list[Any]:
        if isinstance(item, (torch.Tensor, int, float)):
            return [item]
        item = item if isinstance(item, (list, tuple, dict)) else getattr(item, "__dict__", ())
        inner = [item[key] for key in sorted(item, key=str)] if isinstance(item, dict) else item
        return [part for each in inner for part in parts(each)]

    numbers = [torch.tensor(float(n)) for n in parts(result) if not isinstance(n, torch.Tensor)]
    return [t for t in parts(result) if isinstance(t, torch.Tensor)] + numbers


def restored(kind: Any, attributes: dict[str, Any]) -> Any:
    made = kind.__new__(kind)
    if isinstance(made, torch.nn.Module):
        torch.nn.Module.__init__(made)
    vars(made).update(attributes)
    return made


def run_local(function: Any, *pieces: Any) -> Any:
    try:
        return function(*pieces)
    except Exception as error:
        raise AssertionError(f"the op fails on a rank's pieces: {error!r}") from error


def run_ranks(check: Any, device: str, shape: Any, names: Any = None) -> list[str]:
    """Run `check` on each rank of a mesh, as threads of this process, and return their errors."""
    errors, store, size = [], dist.HashStore(), torch.Size(shape).numel()

    def main(rank: int) -> None:
        try:
            dist.init_process_group("threaded", rank=rank, world_size=size, store=store)
            check(init_device_mesh(device, shape, mesh_dim_names=names))
        except BaseException as error:
            errors.append(f"rank {rank}: {error!r}")
            threaded.ProcessLocalGroup.exception_handle(error)

    def reduce_scatter(group: Any, output: Any, tensor: Any, opts: Any) -> Any:
        whole = tensor.clone()
        work = group.allreduce([whole], opts)  # its own knows only sum and avg
        output.copy_(whole.chunk(group.size())[group.rank()])
        return work

    with ExitStack() as undo:
        undo.enter_context(patch.object(sys, "excepthook", sys.excepthook))
        undo.enter_context(
            patch.object(dist.distributed_c10d, "_world", threaded.ThreadLocalWorld())
        )
        undo.enter_context(patch.object(ShardingPropagator, "_fake_mode_lock", threading.RLock()))
        undo.enter_context(
            patch.object(threaded.ProcessLocalGroup, "reduce_scatter_single", reduce_scatter)
        )
        undo.callback(threaded.ProcessLocalGroup.reset)
        undo.callback(_gen_transform_infos.cache_clear)
        undo.callback(_set_thread_isolation_mode, False)
        _set_thread_isolation_mode(True)
        threads = [threading.Thread(target=main, args=(r,), daemon=True) for r in range(size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(60)
    return errors + ["a rank hangs" for thread in threads if thread.is_alive()]
