"""`filter` takes input as people really give it."""

import io

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import dtensor_explore as dx

from ..helpers import A

aten = torch.ops.aten


@pytest.fixture(scope="module")
def table():
    return pd.concat([dx.explore(F.softplus, A), dx.explore(torch.rand_like, A)])


@pytest.mark.parametrize(
    "op", ["softplus", "F.softplus", "aten::softplus", F.softplus, aten.softplus]
)
def test_filter_takes_each_spelling_of_an_op(table, op):
    assert set(table.dx.filter(op=op)["op"]) == {"aten.softplus.default"}


def test_filter_takes_what_pandas_gives(table):
    assert len(table.dx.filter(source=table["source"].unique())) == len(table)
    assert set(table.dx.filter(valid=pd.NA)["verdict"]) == {"untested"}


def test_a_table_from_csv_is_filtered_and_gets_advice_for_the_rest(table):
    read = pd.read_csv(io.StringIO(table.to_csv(index=False)))
    assert len(read.dx.filter(verdict="correct")) == (table["verdict"] == "correct").sum()
    with pytest.raises(dx.ExploreError, match="save"):
        read.dx.rules()
