"""The check of what DTensor really does, and the launchers that give it ranks."""

import math
from collections.abc import Sequence

from ..placements.notation import Layout, Mesh, R
from ..samples.sample import Sample
from ..table.real_run import WRITTEN
from ..table.records import Finding
from ..truth.draw import Witness
from .literals import placements_literal, tensor_literal

ASSERT_SAME = """\
def assert_same(got, want):
    want = want.detach()
    assert got is not None and got.shape == want.shape, f"expected the shape {{want.shape}}"
    if isinstance(got, DTensor):
        # Check the local shape first: gathering pieces of the wrong shape can hang.
        shards = [Replicate() if p.is_partial() else p for p in got.placements]
        assert all(getattr(p, "dim", -1) < want.ndim for p in shards), f"no such dim: {{shards}}"
        mine = distribute_tensor(want, got.device_mesh, shards, src_data_rank=None).to_local()
        local = got.to_local()
        assert local.shape == mine.shape, f"{{got.placements}} needs {{mine.shape}}, not {{local.shape}}"
        assert got.dtype == local.dtype == want.dtype, f"dtypes {{got.dtype}} and {{local.dtype}}"
        got = got.full_tensor()
    inexact = (want.is_floating_point() or want.is_complex()) and want.numel()
    atol = {relative:.2g} * want.abs().nan_to_num(0, 0, 0).max().item() if inexact else 0
    torch.testing.assert_close(got, want, rtol=0, atol=atol, equal_nan=True)
"""

ASSERT_STRIDES = """\
def assert_strides(tensor):
    if isinstance(tensor, DTensor) and tensor.to_local().numel():
        local = tensor.to_local()
        ours, theirs = tensor.stride(), local.stride()
        dims = [d for d, size in enumerate(local.shape) if size > 1]
        agree = all((ours[a] - ours[b]) * (theirs[a] - theirs[b]) >= 0 for a in dims for b in dims)
        assert agree, f"the DTensor reports strides {ours}, but its local tensor has {theirs}"
"""

KEEP_STEPS = '''\
class KeepResults(TorchDispatchMode):
    """Collects what each aten call returns."""

    def __init__(self, results):
        super().__init__()
        self.results = results

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.results += result if isinstance(result, (list, tuple)) else [result]
        return result
'''

GRADIENTS = """\
def gradients(outputs, inputs):
    outputs, weights = [output for output in outputs if output.requires_grad], []
    for output in outputs:
        weight = torch.arange(1, output.numel() + 1, device=output.device) * 3 % 7 - 2
        weight = weight.reshape(output.shape).to(output.dtype)
        if isinstance(output, DTensor):
            shards = [Replicate() if p.is_partial() else p for p in output.placements]
            weight = distribute_tensor(weight, output.device_mesh, shards, src_data_rank=None)
        weights.append(weight)
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
"""

_THREADS = '''\
def run_ranks(check):
    """Run `check` on {ranks} ranks, as threads of this process, and return their errors."""
    errors, store = [], dist.HashStore()

    def main(rank):
        try:
            dist.init_process_group("threaded", rank=rank, world_size={ranks}, store=store)
            check(init_device_mesh({device!r}, {mesh}))
        except BaseException as error:
            errors.append(f"rank {{rank}}: {{error!r}}")
            threaded.ProcessLocalGroup.exception_handle(error)
{extra}
    with ExitStack() as undo:
        undo.enter_context(patch.object(sys, "excepthook", sys.excepthook))
        undo.enter_context(patch.object(dist.distributed_c10d, "_world", threaded.ThreadLocalWorld()))
        undo.enter_context(patch.object(ShardingPropagator, "_fake_mode_lock", threading.RLock())){patches}
        undo.callback(threaded.ProcessLocalGroup.reset)
        undo.callback(_gen_transform_infos.cache_clear)
        undo.callback(torch._C._distributed_c10d._set_thread_isolation_mode, False)
        torch._C._distributed_c10d._set_thread_isolation_mode(True)
        threads = [threading.Thread(target=main, args=(r,), daemon=True) for r in range({ranks})]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(60)
    return errors + ["a rank hangs" for thread in threads if thread.is_alive()]
'''

_REDUCE_SCATTER = """
    def reduce_scatter(group, output, tensor, opts):  # torch's threads only know sum and avg
        work = group.allreduce([whole := tensor.clone()], opts)
        output.copy_(whole.chunk(group.size())[group.rank()])
        return work
"""
_PATCH_REDUCE_SCATTER = """
        group = threaded.ProcessLocalGroup
        undo.enter_context(patch.object(group, "reduce_scatter_single", reduce_scatter))"""

_TORCHRUN = """\
if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    check(init_device_mesh({device!r}, {mesh}))
    dist.barrier()
    dist.destroy_process_group()
"""


def threads_launcher(mesh: Mesh, device: str, finding: Finding) -> str:
    seen = f"{finding.collectives} {finding.gradients and (finding.source, finding.result)}"
    beyond_sum = any(op in seen for op in ("min", "max", "product"))
    return _THREADS.format(
        ranks=math.prod(mesh),
        mesh=mesh,
        device=device,
        extra=_REDUCE_SCATTER * beyond_sum,
        patches=_PATCH_REDUCE_SCATTER * beyond_sum,
    )


def torchrun_launcher(mesh: Mesh, device: str) -> str:
    return _TORCHRUN.format(mesh=mesh, device=device)


def _distributed(i: int, layout: Layout, witness: Witness) -> list[str]:
    layout = tuple(R if p.kind == "MaskP" else p for p in layout)
    placements = placements_literal(layout)
    if all(p.kind in ("R", "S") for p in layout):
        if witness.tensors[i].is_contiguous():
            return [
                f"d{i} = distribute_tensor(x{i}.clone(), mesh, {placements}, src_data_rank=None)"
            ]
        return [f"d{i} = distribute_tensor(x{i}, mesh, {placements})"]
    return [
        "piece = [",
        *(f"    {tensor_literal(piece.contiguous())}," for piece in witness.pieces[i]),
        "][mesh.get_rank()]",
        f"d{i} = DTensor.from_local(piece, mesh, {placements}, shape=x{i}.shape, stride=x{i}.stride())",
    ]


def check_body(sample: Sample, finding: Finding, witness: Witness, strides: bool) -> list[str]:
    """The body of `check(mesh)`."""
    count = len(witness.tensors)
    lines = [f"x{i} = {tensor_literal(tensor)}" for i, tensor in enumerate(witness.tensors)]
    for i, layout in enumerate(finding.source):
        lines += _distributed(i, layout, witness)
    backward = finding.fault.startswith(("gradient", "backward")) or strides
    wanted = finding.gradients if backward else ()
    tracked = [i for i in range(count) if i in wanted or (sample.autograd and sample.autograd[i])]
    lines += [f"x{i}.requires_grad_(), d{i}.requires_grad_()" for i in tracked]
    # An op may write to a copy of a leaf, but not to the leaf.
    copied = [i for i in tracked if i in wanted or sample.autograd[i] == "inner"]
    writes = bool(sample.mutated)

    def names(prefix: str, which: Sequence[int] = range(count), copy: bool = False) -> str:
        return ", ".join(f"{prefix}{int(i)}" + ".clone()" * (copy and i in copied) for i in which)

    run = [f"got = op({names('d', copy=writes)})"]
    if finding.earlier is not None:
        # Not `clone`, which may change the placement and with it the cache key.
        given = (f"copy.deepcopy(d{i})" if writes else f"d{i}" for i in range(count))
        run.insert(0, f"earlier_call({', '.join(given)})")
    if wanted:
        run.append(f"got += gradients(got, [{names('d', wanted)}])")
    if sample.program.constants:
        run = ["with implicit_replication():", *(f"    {line}" for line in run)]
    if strides:
        if finding.stride_note.startswith("output of"):
            run = ["with KeepResults(seen):", *(f"    {line}" for line in run)]
        if finding.stride_note.startswith("input"):
            return [*lines, f"for tensor in [{names('d')}]:", "    assert_strides(tensor)"]
        return [
            *lines,
            f"seen = [{names('d')}]",
            *run,
            "for tensor in seen + got:",
            "    assert_strides(tensor)",
        ]
    lines.append(f"want = op({names('x', copy=writes)})")
    if wanted:
        lines.append(f"want += gradients(want, [{names('x', wanted)}])")
    lines += run
    if finding.fault.startswith(WRITTEN):
        lines.append(f"got, want = [*got, {names('d')}], [*want, {names('x')}]  # written in place")
    return [
        *lines,
        'assert len(got) == len(want), f"{len(got)} outputs, not {len(want)}"',
        "for ours, theirs in zip(got, want):",
        "    if theirs is not None:",
        "        assert_same(ours, theirs)",
    ]
