import re

import matplotlib
import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

import dtensor_explore as dx

from ..helpers import labelled, row, values


def words(figure):
    """All the text of a figure, after checking that it renders and that none of it is cut off."""
    assert isinstance(figure, Figure)
    assert figure._repr_png_().startswith(b"\x89PNG")
    figure.draw_without_rendering()
    texts = figure.axes[0].texts
    assert all(figure.bbox.contains(*t.get_window_extent().max) for t in texts)
    assert figure.get_figwidth() <= 11.5, "a notebook would shrink it"
    assert min(text.get_fontsize() for text in texts) >= 8
    return [text.get_text() for text in texts]


@pytest.fixture(autouse=True)
def matplotlib_is_left_alone():
    before = matplotlib.rcParams.copy()
    yield
    assert dict.__eq__(matplotlib.rcParams, before)
    assert not plt.get_fignums()


def test_place_shows_values_shapes_and_strides():
    shown = words(dx.place(torch.tensor([[1.5, torch.nan, -torch.inf]]).t(), "S(0)", mesh=4))
    assert {"1.5", "nan", "-inf", "empty", "rank 3", "shape [1, 1]\nstrides (1, 1)"} <= set(shown)


@pytest.mark.parametrize(
    "tensor",
    [torch.tensor(2.0), torch.zeros(0, 3), torch.tensor([True]), values(2, 2, dtype=torch.cfloat)],
)
def test_odd_tensors_draw(tensor):
    assert "rank 1" in words(dx.place(tensor, "R"))


def test_truncation_is_visible():
    shown = " ".join(words(dx.place(values(9, 3, 40, 40), "S(0)S(2)", mesh=(2, 2))))
    assert "of 43,200 values" in shown
    assert "more slices" in shown


def test_a_false_rule_shows_its_counterexample():
    case = row(dx.explore(torch.abs, values(2, 3)), "P(sum) -> P(sum)").case
    count = (sum(case.local_outputs) != case.expected).sum()
    assert f"✗ {count} of 6 values differ (boxed)." in words(case.plot())


@pytest.mark.slow
def test_every_row_draws():
    table = dx.explore(torch.amax, values(1, 3), 0).drop_duplicates(["verdict", "reason"])
    for found in table.itertuples():
        mark = "✓" if found.valid else "✗"
        assert any(text.startswith(mark) for text in words(found.case.plot()))


def test_a_wrong_gradient_is_what_is_drawn():
    found = dx.explore(F.mse_loss, values(4), values(4, seed=1), inputs="S(0), S(0)", backward=True)
    assert "expected gradient of input 0" in words(row(found, "S(0), S(0) -> P(avg)").case.plot())


def test_denoising():
    table = dx.explore(torch.abs, values(2, 3))
    shown = words(table.dx.plot_denoising())
    assert any(text.startswith("13 partial rules look valid") for text in shown)
    assert "✗ P(sum) -> P(sum)\n✗ P(avg) -> P(avg)" in shown
    assert "aten.abs.default: P(sum) -> P(sum)" in shown
    assert sum(text.startswith("✓") for text in shown) == 1
    assert "aten.abs.default: P(max) -> R" in words(table.dx.plot_denoising("P(max) -> R"))
    with pytest.raises(dx.ExploreError, match="holds"):
        table.dx.plot_denoising("S(0) -> S(0)")


def test_the_verdict_map_says_what_it_leaves_out():
    shown = words(dx.explore(torch.mm, values(4, 6), values(6, 8), dispatch=False).dx.plot())
    assert shown.count("✓") == 8 + 1  # one is in the legend
    assert "41 more sources are not drawn; 41 of them have only invalid rules." in shown


def test_text_stays_text():
    case = dx.explore(labelled, values(2), r"$\frac{$").iloc[0].case
    assert any(r"frac{$" in text for text in words(case.plot()))


@pytest.mark.slow
def test_the_denoising_of_larger_tensors_stays_legible():
    assert words(dx.explore(torch.add, values(5, 10) / 3, values(5, 10)).dx.plot_denoising())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "shapes", "source"),
    [
        (F.linear, [(4, 6), (8, 6)], "P(max), P(max)"),
        (torch.matmul, [(2, 4, 6), (2, 6, 8)], "S(1), S(1)"),
        (lambda x, w: (x @ w).relu().cumsum(0), [(4, 6), (6, 4)], "S(1), S(0)"),
    ],
)
def test_every_move_of_a_chain_is_drawn(op, shapes, source):
    found = dx.explore(op, *(values(*shape) for shape in shapes), inputs=source).iloc[0]
    shown = "\n".join(words(found.case.plot()))
    assert sum(map(int, re.findall(r"(\d+) bytes from a rank", shown))) == found.comm_bytes > 0


def test_boxed_values_get_the_digits_that_tell_them_apart():
    def on_ranks(x):
        return x * 1.000213

    table = dx.explore(on_ranks, torch.ones(2), reference=lambda x: x * 1.00001, inputs="S(0)")
    assert "1.0002" in words(table.dx.faults()["case"][0].plot())
