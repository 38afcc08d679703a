"""Helpers that we use and that generated code gets as source, so they may not use the package."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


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


def default_loss(outputs: list[Any], counts: list[float]) -> Any:
    """A mean over `counts` elements that each rank can take of its own piece, however it is cut."""

    def term(output: Any, count: float) -> Any:
        wide = output.to(torch.promote_types(output.dtype, torch.float32))
        if (
            not wide.ndim
        ):  # the module's own loss, or a metric: a mean stays one only if kept linear
            return wide.nan_to_num(0, 0, 0) * wide.requires_grad
        return wide.sub(1).asinh().nan_to_num(0, 0, 0).square().sum() / count

    wholes = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in outputs]
    wholes = [each.real + each.imag if each.is_complex() else each for each in wholes]
    return sum(map(term, [each for each in wholes if each.is_floating_point()], counts))
