"""Helpers that we use and that generated code gets as source, so they may not use the package."""

import threading
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def for_each_output(strategy_of: Any) -> Any:
    """register_sharding places one output. This gives every output of a list that placement."""

    def strategy(op_schema: Any) -> Any:
        args = [
            torch.empty(a.shape, device="meta") if hasattr(a, "shape") else a
            for a in op_schema.args_meta
        ]
        count = len(op_schema.op(*args, **op_schema.kwargs_schema))
        found = strategy_of(op_schema)
        for each in found.strategies:
            each.output_specs = (each.output_specs,) * count
        return found

    return strategy


class WithoutRandomness(TorchDispatchMode):
    """Dropout keeps every element, and other random draws are constants."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__.strip("_")
        if name == "native_dropout" and args[2] is not False and args[1] < 1:
            return args[0] / (1 - args[1]), result[1].fill_(True)
        if name == "bernoulli":
            return result.fill_(1)
        if name in ("rand", "randn", "rand_like", "randn_like", "normal", "uniform", "exponential"):
            return result.fill_(0.5)
        if name in ("randint", "randint_like"):  # its lowest value
            bounds = [each for each in args if type(each) is int]
            return result.fill_(bounds[0] if len(bounds) > 1 else 0)
        if name == "randperm":
            return result.copy_(result.sort().values)
        if name == "multinomial" and args[1] <= args[0].size(-1):
            return result.copy_(args[0].topk(args[1]).indices)
        return result


class InFloat32(TorchDispatchMode):
    """Whatever asks for half precision gets float32."""

    def __init__(self) -> None:
        super().__init__()
        # FSDP2 asks through this attribute, which no op sees. The patch lasts for the process.
        own = vars(torch._C.TensorBase)["grad_dtype"]
        wider = {torch.bfloat16: torch.float32, torch.float16: torch.float32}
        torch.Tensor.grad_dtype = property(  # type: ignore[assignment]
            own.__get__, lambda tensor, dtype: own.__set__(tensor, wider.get(dtype, dtype))
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("dtype") in (torch.bfloat16, torch.float16):
            kwargs = {**kwargs, "dtype": torch.float32}
        return op(*args, **(kwargs or {}))


def intercept_collectives(observe: Any = None) -> None:
    """Give gloo NCCL's PREMUL_SUM. `observe(op, arguments)` is called before each collective."""
    library = torch.library.Library("c10d", "IMPL")
    below = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    factors = threading.local()

    def remembering_the_factor(method: Any) -> Any:
        """The op below gets the reduction in a form that hides its factor."""

        def call(*args: Any, **kwargs: Any) -> Any:
            for argument in (*args, *kwargs.values()):
                reduction = getattr(argument, "reduceOp", argument)
                if isinstance(reduction, dist.ReduceOp):
                    factors.last = reduction.__getstate__()[1]  # type: ignore[index]
            return method(*args, **kwargs)

        return call

    for name, method in list(vars(dist.ProcessGroup).items()):
        if "reduce" in name and not name.startswith("__"):
            setattr(dist.ProcessGroup, name, remembering_the_factor(method))

    def intercept(op: Any) -> None:
        names = [argument.name for argument in op._schema.arguments]
        defaults = [argument.default_value for argument in op._schema.arguments]

        def kernel(keys: Any, *args: Any) -> Any:
            arguments = dict(zip(names, [*args, *defaults[len(args) :]], strict=True))
            if keys.has(torch._C.DispatchKey.Meta):
                return op.redispatch(keys - below, *args)
            if observe is not None:
                observe(op, arguments)
            reduction = arguments.get("reduce_op")
            factor = vars(factors).pop("last", None)
            if factor is not None and reduction is not None:
                inputs = names[names.index("process_group") - 1]
                scale = torch.Tensor.mul_ if inputs == names[0] else torch.Tensor.mul
                arguments[inputs] = tree_map_only(
                    torch.Tensor, lambda tensor: scale(tensor.data, factor), arguments[inputs]
                )
                arguments["reduce_op"] = torch.classes.c10d.ReduceOp()  # a sum
            return op.redispatch(keys - below, *arguments.values())

        library.impl(op, kernel, "BackendSelect", with_keyset=True)

    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and name != "c10d::check_for_nan":
            intercept(getattr(torch.ops.c10d, name.removeprefix("c10d::")).default)
    vars(intercept_collectives)["library"] = library  # the kernels last as long as it does


def attention_as_on_gpus(on_use: Any = None) -> None:
    """DTensor has rules only for the GPU's attention ops. So send attention on DTensors to those
    ops, and have them compute each rank's part with the CPU's kernel."""
    from torch.distributed.tensor import DTensor

    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")
    on_cpu = aten._scaled_dot_product_flash_attention_for_cpu.default
    on_cpu_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    flash = aten._scaled_dot_product_flash_attention.default
    flash_backward = aten._scaled_dot_product_flash_attention_backward.default
    efficient = aten._scaled_dot_product_efficient_attention.default
    efficient_backward = aten._scaled_dot_product_efficient_attention_backward.default

    def forward(op: Any, args: Any, kwargs: Any) -> Any:
        (q, k, v), mask, scale = args[:3], kwargs.get("attn_mask"), kwargs.get("scale")
        if on_use is not None:
            on_use()
        if mask is None:
            return flash(*args, scale=scale)[:2]
        mask = mask.expand(*q.shape[:-1], k.size(2))
        out, logsumexp = efficient(q, k, v, mask, True, *args[3:], scale=scale)[:2]
        return out, logsumexp[:, :, : q.size(2)]

    def backward(op: Any, args: Any, kwargs: Any) -> Any:
        (grad, q, k, v, out, logsumexp, p, causal), scale = args, kwargs.get("scale")
        mesh, mask = q.device_mesh, kwargs.get("attn_mask")
        seed = DTensor.from_local(torch.zeros((), dtype=torch.long), mesh, run_check=False)
        if mask is None:
            sizes = (None, None, q.size(2), k.size(2))
            return flash_backward(*args[:6], *sizes, p, causal, seed, seed, scale=scale)
        mask = mask.expand(*q.shape[:-1], k.size(2))
        rest = (out, logsumexp, seed, seed, p, [True, True, True, False], causal)
        return efficient_backward(grad, q, k, v, mask, *rest, scale=scale)[:3]

    def flash_kernel(*args: Any, scale: Any = None) -> Any:
        out, logsumexp = on_cpu(*args[:5], scale=scale)
        state, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
        sizes = (args[0].size(2), args[1].size(2))
        return out, logsumexp.contiguous(), None, None, *sizes, state, unused, out.new_empty(0)

    def flash_backward_kernel(*args: Any, scale: Any = None) -> Any:
        return on_cpu_backward(*args[:6], *args[10:12], scale=scale)

    def efficient_kernel(*args: Any, scale: Any = None) -> Any:
        out, logsumexp = on_cpu(*args[:3], *args[5:], attn_mask=args[3], scale=scale)
        padded = torch.nn.functional.pad(logsumexp, (0, -logsumexp.size(2) % 32))
        return out, padded, torch.tensor(0), torch.tensor(0)

    def efficient_backward_kernel(*args: Any, scale: Any = None) -> Any:
        causal = len(args) > 11 and args[11]
        given = (*args[:4], *args[5:7], args[9], causal)
        return *on_cpu_backward(*given, attn_mask=args[4], scale=scale), None

    library.impl(flash, flash_kernel, "CPU")
    library.impl(flash_backward, flash_backward_kernel, "CPU")
    library.impl(efficient, efficient_kernel, "CPU")
    library.impl(efficient_backward, efficient_backward_kernel, "CPU")
    handlers = vars(DTensor._op_dispatcher)["_custom_op_handlers"]
    handlers.update({on_cpu: forward, on_cpu_backward: backward})
    vars(attention_as_on_gpus)["library"] = library  # the kernels last as long as it does
