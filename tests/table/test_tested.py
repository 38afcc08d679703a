"""A table that says nothing about DTensor never reads as clean."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import dtensor_explore as dx

from ..helpers import swiglu, values

BLIND = {
    "random": lambda: dx.explore(F.dropout, values(4)),
    "no rule": lambda: dx.explore(swiglu, values(2, 4)),
    "no rule and no run": lambda: dx.explore(swiglu, values(2, 4), dispatch=False),
    "refused": lambda: dx.explore(torch.reshape, values(3, 4), [12], inputs="S(0)"),
    "only replicas run": lambda: dx.explore(
        torch.reshape, values(3, 4), [12], inputs=["R", "S(0)"]
    ),
}


@pytest.mark.parametrize("kind", BLIND)
def test_no_all_clear_without_evidence(kind):
    table = BLIND[kind]()
    assert "No fault" not in table.dx.summary()
    assert "Nothing was checked" in table.dx.summary()
    with pytest.warns(UserWarning, match="Nothing was checked"):
        assert table.dx.faults().empty
    assert "Nothing was checked" in table.dx.browse()._repr_mimebundle_()["text/html"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dispatch", [True, False])
def test_a_checked_table_is_clean(dispatch):
    table = dx.explore(torch.abs, values(4), dispatch=dispatch)
    assert "No fault was found." in table.dx.summary()
    assert table.dx.faults().empty


def test_one_op_does_not_speak_for_another():
    text = pd.concat([dx.explore(torch.abs, values(4)), BLIND["refused"]()]).dx.summary()
    assert "No fault was found in what could be checked" in text
    assert "**Nothing was checked** of 1 op(s):\n  - `aten.view.default`" in text
    assert "1 source(s) that DTensor refuses" in text
    assert "from `S(0)`" in text


def test_a_table_indexed_by_its_ops():
    table = dx.explore(torch.abs, values(4))
    assert table.set_index("op", drop=False).dx.summary() == table.dx.summary()
