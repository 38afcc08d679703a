"""The pieces of a partial reduce to their whole, in every dtype and up to its limits."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dtensor_explore.calls.sample import capture_sample
from dtensor_explore.placements.notation import R, dtype_allows, partial
from dtensor_explore.truth.judge import GroundTruth
from dtensor_explore.truth.trials import trials

from ..helpers import noise

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2]


REDUCE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, which explore turns off
@settings(max_examples=300)
@given(
    dtype=st.sampled_from(FLOATS),
    scale=st.sampled_from(["smallest_normal", "eps", "one", "max"]),
    mesh=st.sampled_from([(2,), (3,), (8,), (2, 2), (2, 3)]),
    op=st.sampled_from(list(REDUCE)),
    trial=st.one_of(st.just("sample values"), st.sampled_from([t.name for t in trials(2)])),
    seed=st.integers(0, 9),
    data=st.data(),
)
def test_pieces_add_up_to_their_input(dtype, scale, mesh, op, trial, seed, data):
    assume(dtype_allows(dtype, partial(op)))
    limits = torch.finfo(dtype)
    size = getattr(limits, scale, 1.0)
    tensor = (noise(3, 4, seed=seed, dtype=torch.float64).clamp(-1, 1) * size).to(dtype)
    layout = (partial(op), *(data.draw(st.sampled_from([R, partial(op)])) for _ in mesh[1:]))
    sample = capture_sample(lambda tensors: tensors[0].clone(), [tensor])
    draw = GroundTruth(sample, mesh, seed).trial_data(trial, (layout,))
    assume(draw)
    pieces = draw.pieces(0, layout)
    assert {piece.dtype for piece in pieces} == {dtype}
    whole = torch.stack([piece.double() for piece in pieces]).reshape(*mesh, 3, 4)
    # A sixteenth leaves room for the sum inside a mean at the end of float64's range.
    shrink = 16 if scale == "max" else 1
    whole = whole / shrink
    for placement in layout:
        whole = whole[0] if placement == R else REDUCE[op](whole, 0)
    wanted = draw.tensors[0].double() / shrink
    torch.testing.assert_close(whole, wanted, rtol=1e-15, atol=0, equal_nan=True)
