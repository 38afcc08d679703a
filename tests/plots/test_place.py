"""Pictures of one redistribution."""

import itertools

import pytest
import torch

import dtensor_explore as dx

from ..helpers import values
from .test_plots import words

COLLECTIVES = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all")


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


@pytest.mark.parametrize(
    ("move", "mesh", "collectives", "size"),
    [
        ("S(0) -> R", 4, ["all_gather"], 2 * 8 * 4),
        ("S(0) -> S(1)", 8, ["all_to_all"], 8 * 4),
        ("P(max) -> R", 2, ["all_reduce"], 8 * 8 * 4),
        ("P(sum) -> S(1)", 4, ["reduce_scatter"], 8 * 8 * 4),
        ("R -> S(0)", 2, [], 0),
        ("S(0)P(sum) -> S(0)R", (2, 2), ["all_reduce"], 4 * 8 * 4),
    ],
)
def test_place_names_the_collectives_and_their_bytes(move, mesh, collectives, size):
    shown = texts(dx.place(values(8, 8), move, mesh))
    assert [text for text in shown if text in COLLECTIVES] == collectives
    assert f"f32[8,8]; a rank hands {size} bytes to collectives." in shown


@pytest.mark.slow
def test_each_pair_of_placements_keeps_the_tensor():
    x = values(5, 3)
    whole = {
        "R": lambda pieces: pieces[-1],
        "S(0)": torch.cat,
        "S(1)": lambda pieces: torch.cat(pieces, 1),
        "P(sum)": sum,
        "P(max)": lambda pieces: torch.stack(pieces).amax(0),
    }
    for before, after in itertools.product(whole, whole):
        figure = dx.place(x, f"{before} -> {after}", 4)
        assert torch.equal(whole[after](figure.locals), x), (before, after)
        assert not any("wrong" in text for text in texts(figure))


def test_uneven_shards_on_a_mesh_of_eight():
    x = values(5, 3)
    figure = dx.place(x, "S(0)P(sum) -> S(1)S(0)", {"dp": 2, "tp": 4})
    assert all(map(torch.equal, figure.locals, dx.place(x, "S(1)S(0)", (2, 4)).locals))
    shown = " ".join(words(figure))
    assert all(each in shown for each in ("rank 7 at (1, 3)", "empty", "padding"))


def test_a_detour_leaves_alone_the_partial_that_stays():
    assert "all_reduce" not in texts(dx.place(values(4, 4), "P(sum)S(0) -> P(sum)P(sum)", (2, 2)))


def test_a_move_that_dtensor_lacks_is_refused():
    with pytest.raises(dx.ExploreError, match=r"cannot redistribute R to P\(product\)"):
        dx.place(values(4), "R -> P(product)")
    with pytest.raises(dx.ExploreError, match="definite"):
        dx.place(values(4), "R -> *")
