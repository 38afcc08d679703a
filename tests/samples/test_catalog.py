"""Where the samples of an op come from."""

import pytest

import dtensor_explore as dx


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "made_by"),
    [
        ("aten.mse_loss_backward.default", "autograd"),
        ("aten._foreach_mul.Scalar", "sibling aten.mul.Tensor"),
        ("aten.exp.out", "sibling aten.exp.default"),
        ("aten._fused_adam_.default", "torch.optim"),
        ("aten._scaled_dot_product_flash_attention.default", "stand-in"),
    ],
)
def test_an_op_without_samples_of_its_own_gets_some(name, made_by):
    table = dx.explore(name, max_samples=1, max_sources=4)
    assert set(table["op"]) == {name}
    assert set(table["made_by"]) == {made_by}
    assert "correct" in set(table["verdict"])
