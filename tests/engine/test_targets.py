"""A chain of ops shows where it moves its inputs, also when it moves only a view of one."""

import pytest
import torch
import torch.nn.functional as F

import dtensor_explore as dx

from ..helpers import values


@pytest.mark.parametrize(
    ("op", "shapes", "source", "target"),
    [
        (F.linear, [(4, 6), (8, 6)], "P(max), P(max)", "R, R"),
        (F.linear, [(4, 6), (8, 6)], "S(1), R", "S(1), S(1)"),
        (torch.matmul, [(2, 4, 6), (2, 6, 8)], "S(0), R", "S(0), S(0)"),
        (lambda x, y: x.view(2, 4) + y, [(8,), (2, 4)], "R, S(1)", "_S(0, 2), S(1)"),
        (lambda x, y: x.expand(4, 6) * y, [(6,), (4, 6)], "R, S(0)", "R, S(0)"),
    ],
)
def test_the_target_is_told_in_the_dims_of_the_input(op, shapes, source, target):
    table = dx.explore(op, *(values(*shape) for shape in shapes), inputs=source)
    assert set(table["target"]) == {target}


def test_a_source_that_needs_a_collective_is_never_its_own_target():
    table = dx.explore(F.linear, values(4, 6), values(8, 6))
    moved = table[table["collectives"] != ""]
    assert len(moved) and (moved["target"] != moved["source"]).all()
