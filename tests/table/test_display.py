"""How tables print."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import dtensor_explore as dx

from ..helpers import labelled, values


@pytest.fixture(scope="module")
def add():
    return dx.explore("add", max_samples=6)


@pytest.fixture(autouse=True)
def terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_each_kind_of_table_shows_the_answer_in_80_columns(add):
    faulty = dx.explore(F.threshold, values(4), 0.0, 9.0)
    wide = dx.explore(torch.addmm, *[values(4, 4)] * 3, mesh=(2, 2), max_sources=12)
    with dx.try_rule(F.threshold, ["S(0) -> S(0)"]):
        mended = dx.explore(F.threshold, values(4), 0.0, 9.0)
    tables = [add[add["verdict"] == "missing"], add.head(3), add.dx.rules(recheck=False), wide[:9]]
    for table in [*tables, faulty.dx.faults(), dx.diff(faulty, mended)]:
        text, first = repr(table), table.iloc[0]
        assert max(map(len, text.splitlines())) <= 80
        for shown in (text, table._repr_html_().replace("&gt;", ">")):
            wanted = (first["op"], first["rule"], "verdict", "target", "dispatch", "columns")
            assert [word for word in wanted if word not in shown] == []


def test_a_long_table_shows_its_telling_rows_unless_it_was_sorted(add):
    text = repr(add)
    assert all(rule in text for rule in add.loc[add["verdict"] == "missing", "rule"])
    assert "f32[]" not in text
    assert f"{(add['verdict'] == 'invalid').sum():,} invalid" in " ".join(text.split())
    backwards = add.sort_values("rule", ascending=False)
    for table in (backwards, backwards.reset_index(drop=True)):
        assert backwards["rule"].iloc[0] in repr(table).splitlines()[2]


def test_the_users_own_columns_are_shown(add):
    picked = add[["rule", "path"]].head()
    assert repr(picked) == repr(pd.DataFrame(picked))
    assert "my note" in repr(add.head().assign(note="my note"))


def test_steps_show_their_moves():
    table = dx.explore(lambda x: (x * 2).relu(), values(4), inputs="P(sum)")
    text = repr(table["case"][0].steps())
    assert "aten.relu.default" in text
    assert "P(sum)" in text and "..." not in text


def test_text_stays_text():
    html = dx.explore(labelled, values(2), "<script>")._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
