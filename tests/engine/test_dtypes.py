"""Any dtype meets any partial, also beside another dtype, and the answer is a table."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dtensor_explore as dx
from dtensor_explore.placements.notation import REDUCE_OPS, dtype_allows, partial

from ..helpers import row, values

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.complex64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
CALLS = {
    "cat": lambda a, b: (torch.cat, [a, b]),
    "stack": lambda a, b: (torch.stack, [a, b]),
    "copy_": lambda a, b: (torch.Tensor.copy_, a, b),
    "mul": lambda a, b: (torch.mul, a, b),
}


def of_dtype(dtype, seed):
    return (values(4, seed=seed) * 4).abs().to(dtype)


@pytest.mark.parametrize("name", ["cat", "stack", "copy_"])
def test_a_mask_beside_floats(name):
    table = dx.explore(*CALLS[name](values(4), values(4) > 0))
    assert row(table, "R, R -> R").verdict == "correct"
    assert "P(avg), R" in set(table["source"])


@given(
    st.sampled_from(list(CALLS)),
    st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
    st.sampled_from(REDUCE_OPS),
    st.sampled_from([2, 3]),
)
def test_every_dtype_with_every_partial(name, dtypes, op, mesh):
    call, inputs = CALLS[name](*map(of_dtype, dtypes, (0, 1))), [f"P({op})", "*"]
    if not dtype_allows(dtypes[0], partial(op)):
        with pytest.raises(dx.ExploreError, match="does not suit the dtype"):
            dx.explore(*call, inputs=inputs, mesh=mesh)
        return
    table = dx.explore(*call, inputs=inputs, mesh=mesh)
    assert f"P({op}), R" in set(table["source"])
    assert table["reason"][table["verdict"] == "untested"].all()
