"""Helpers that we use and that generated code gets as source, so they may not use the package."""

import threading
from collections.abc import Sequence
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

    draws = 0  # how many it has met

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        name, kwargs = op.overloadpacket.__name__.strip("_"), kwargs or {}
        names = [each.name for each in op._schema.arguments][: len(args)]
        if name.startswith("scaled_dot") and "dropout_p" in names:  # a fused kernel
            at = names.index("dropout_p")
            kept, args = 1 - args[at], (*args[:at], 0.0, *args[at + 1 :])
            self.draws += kept < 1
            if name.endswith("backward"):
                unscaled = [a * kept if n == "out" else a for n, a in zip(names, args, strict=True)]
                return op(args[0] / kept, *unscaled[1:], **kwargs)
            output, *others = op(*args, **kwargs)
            return output.div_(kept), *others
        result = op(*args, **kwargs)
        self.draws += torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name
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

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs and kwargs.get("dtype") in (torch.bfloat16, torch.float16):
            kwargs = {**kwargs, "dtype": torch.float32}
        return op(*args, **(kwargs or {}))


def intercept_collectives(observe: Any = None) -> None:
    """Give gloo NCCL's PREMUL_SUM. `observe(op, arguments, factor)` is called before each collective."""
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
            reduction = arguments.get("reduce_op")
            factor = vars(factors).pop("last", None)
            if observe is not None:
                observe(op, arguments, factor)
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


def attention_scores(a: Any, seed: Any) -> Any:
    """For the named arguments of a GPU's attention op: the masked scores, what dropout
    multiplies them by, and the query, key and value with as many heads each."""
    wide = torch.promote_types(a["query"].dtype, torch.float32)
    query, key, value = (a[name].to(wide) for name in ("query", "key", "value"))
    groups = query.size(1) // key.size(1) if key.size(1) and "attn_bias" not in a else 1
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if query.shape[:2] != key.shape[:2] or key.shape[:-1] != value.shape[:-1]:
        raise RuntimeError("query, key and value must agree in their batches and heads")
    scores = query @ key.mT * (a["scale"] or (query.size(-1) or 1) ** -0.5)
    if a.get("attn_bias") is not None:
        scores += a["attn_bias"]
    if a["is_causal"]:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    kept = torch.ones(())
    if a["dropout_p"]:
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
        kept = (draws >= a["dropout_p"]) / (1 - a["dropout_p"])
    return scores, kept, query, key, value


def attention(a: Any) -> Any:
    """The output, the logsumexp, and the seed of the dropout for the backward op."""
    seed = torch.randint(2**31, ()) if a["dropout_p"] else None
    scores, kept, _, _, value = attention_scores(a, seed)
    weights = scores.softmax(-1).masked_fill_((scores == -torch.inf).all(-1, keepdim=True), 0)
    sizes = [None] * 4 if "return_debug_mask" in a else []  # flash attention returns those first
    return [weights * kept @ value, scores.logsumexp(-1), *sizes, seed]


def attention_backward(a: Any) -> Any:
    seed = a["philox_seed"].long().flatten()[0] if a["dropout_p"] else None
    scores, kept, query, key, value = attention_scores(a, seed)
    # Ring attention passes the output and the logsumexp of more keys than these.
    logsumexp = a["logsumexp"].flatten(2)[..., : query.size(2), None]
    weights = (scores - logsumexp).exp().masked_fill_(scores == -torch.inf, 0)
    grad, scale = (
        next(iter(a.values())).to(query.dtype),
        a["scale"] or (query.size(-1) or 1) ** -0.5,
    )
    back = grad @ value.mT * kept
    scores = weights * (back - (grad * a["out"]).sum(-1, keepdim=True))
    of_key, of_value = (
        each.unflatten(1, (a["key"].size(1), -1)).sum(2) if each.numel() else None
        for each in (scores.mT @ query * scale, (weights * kept).mT @ grad)
    )
    bias = None if a.get("attn_bias") is None else scores.sum_to_size(a["attn_bias"].shape)
    return [scores @ key * scale, of_key, of_value, bias]


def stand_in_kernel(op: Any, meaning: Any, *args: Any, **kwargs: Any) -> Any:
    """What `meaning` makes of the named arguments, in the shapes that the op's meta kernel gives."""
    named = {each.name: each.default_value for each in op._schema.arguments}
    named |= dict(zip(named, args, strict=False)) | kwargs
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
    made = tree_map_only(
        torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), op(*meta_args, **meta_kwargs)
    )
    for output, values in zip(made, meaning(named), strict=False):
        if output is not None and values is not None and output.numel():
            padded = output.squeeze(-1) if output.ndim > values.ndim else output
            (padded[..., : values.size(-1)] if values.ndim else padded).copy_(values)
    return tuple(made)


def attention_as_on_gpus(on_use: Any = None) -> None:
    """DTensor has rules only for the GPU's attention ops. So give those ops CPU kernels, and send
    attention on DTensors to the one that a GPU would pick."""
    from torch.distributed.tensor import DTensor

    aten, library, flags = (
        torch.ops.aten,
        torch.library.Library("aten", "IMPL"),
        torch.backends.cuda,
    )
    whole_op = aten.scaled_dot_product_attention.default

    def pick(
        q: Any,
        k: Any,
        v: Any,
        mask: Any = None,
        p: float = 0.0,
        causal: bool = False,
        **options: Any,
    ) -> Any:
        fuses = (
            {q.ndim, k.ndim, v.ndim} == {4} and q.size(0) == k.size(0) and q.numel() and k.numel()
        )
        kernel = ""
        if fuses and flags.flash_sdp_enabled() and mask is None and q.size(3) == v.size(3):
            kernel = "flash" if q.size(1) == k.size(1) or options.get("enable_gqa") else ""
        elif (
            fuses
            and q.size(1) == k.size(1)
            and (flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled())
        ):
            kernel = "efficient"
        if not (kernel and isinstance(q, DTensor)):
            has_math = flags.math_sdp_enabled()
            flags.enable_math_sdp(
                has_math or bool(kernel)
            )  # it serves where the CPU has no such kernel
            try:
                composite = torch._C.DispatchKey.CompositeImplicitAutograd
                return whole_op._op_dk(composite, q, k, v, mask, p, causal, **options)
            finally:
                flags.enable_math_sdp(has_math)
        if on_use is not None:
            on_use()
        scale = options.get("scale")
        if kernel == "flash":
            return aten._scaled_dot_product_flash_attention(q, k, v, p, causal, scale=scale)[0]
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
        mask = None if mask is None else mask.expand(*q.shape[:-1], k.size(2))
        return aten._scaled_dot_product_efficient_attention(
            q, k, v, mask, True, p, causal, scale=scale
        )[0]

    for name in ("flash", "efficient"):
        for suffix, meaning in (("", attention), ("_backward", attention_backward)):
            op = getattr(aten, f"_scaled_dot_product_{name}_attention{suffix}").default
            library.impl(
                op,
                lambda *a, op=op, meaning=meaning, **k: stand_in_kernel(op, meaning, *a, **k),
                "CPU",
            )
    library.impl(whole_op, pick, "AutogradCPU")
    handlers = vars(DTensor._op_dispatcher)["_custom_op_handlers"]  # for inference mode
    handlers[whole_op] = lambda op, args, kwargs: pick(*args, **kwargs)
    vars(attention_as_on_gpus)["library"] = library  # the kernels last as long as it does
