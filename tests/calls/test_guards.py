"""Kernels that check nothing do not end the process."""

import pytest
import torch
import torch.nn.functional as F

import dtensor_explore as dx

from ..helpers import python, values


@pytest.mark.slow
def test_kernels_that_check_nothing_do_not_end_the_process():
    """The first gets pieces that do not fit, and the second a varied call with scalars."""
    script = """
import torch, dtensor_explore as dx
r, aten = torch.ones, torch.ops.aten
pooling = ([3, 3], [3, 3], [0, 0], False, True, None)
print(len(dx.explore(aten.avg_pool2d_backward.default, r(2, 4, 2, 2), r(2, 4, 6, 6), *pooling)))
print(len(dx.explore(torch._chunk_cat, [r(1), r(1)], 0, 2, inputs="R, R", vary=30)))
"""
    result = python(script)
    assert result.returncode == 0, result.stderr
    assert min(map(int, result.stdout.split())) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["aten._fused_adam_", "aten.adaptive_max_pool2d_backward.grad_input"]
)
def test_kernels_that_trust_their_callers_do_not_end_the_process(name):
    script = f"import dtensor_explore as dx; print(*dx.explore({name!r}, max_samples=2).verdict)"
    result = python(script)
    assert (result.returncode, "invalid" in result.stdout) == (0, True), result.stderr[-500:]


def table(op, *args, **options):
    return dx.explore(op, *args, dispatch=False, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("linalg.ldl_solve", {}),
        ("lu_unpack", {"max_samples": 4}),
        ("_segment_reduce", {"max_samples": 4}),
        ("native_batch_norm", {"max_sources": 40}),
    ],
)
def test_kernels_that_trust_their_callers_do_not_crash(name, options):
    found = table(name, **{"max_samples": 1, **options})
    assert found["valid"].any()


def test_attention_on_empty_shards_does_not_crash():
    heads = [values(2, 1, 3, 4, seed=seed) for seed in range(3)]
    found = table(F.scaled_dot_product_attention, *heads, inputs=["R, S(1), S(1)", "S(0), R, R"])
    assert not found["valid"].any()


def test_bad_pivots_are_refused():
    with pytest.raises(dx.ExploreError, match="pivots"):
        dx.explore(
            torch.linalg.ldl_solve, torch.eye(3), torch.tensor([9, 0, 1]).int(), values(3, 2)
        )


def test_an_empty_shard_does_not_crash_least_squares():
    table = dx.explore(
        torch.linalg.lstsq,
        values(3, 3),
        values(3, 2),
        kwargs={"driver": "gelss"},
        inputs="R, S(1)",
        mesh=3,
    )
    assert set(table["refuted_by"]) == {"equal split"}
