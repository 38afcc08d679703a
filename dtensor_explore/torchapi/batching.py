"""`torch.vmap` over dim 0, without its walk over the arguments or its slow first import."""

from collections.abc import Callable, Sequence

import torch

_functorch = torch._C._functorch


def for_each_row(
    function: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]],
    stacks: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """What the function gives for each row of the stacks, stacked again, in one call."""
    rows = len(stacks[0])
    level = _functorch._vmap_increment_nesting(rows, "error")
    try:
        outputs = function([_functorch._add_batch_dim(stack, 0, level) for stack in stacks])
        return [_functorch._remove_batch_dim(output, level, rows, 0) for output in outputs]
    finally:
        _functorch._vmap_decrement_nesting()
