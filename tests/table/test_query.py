import pandas as pd
import pytest
import torch
from torch.distributed.tensor import Shard

import dtensor_explore as dx

from ..helpers import values


@pytest.fixture(scope="module")
def both():
    means = [dx.explore(torch.mean, values(rows, 2), 0) for rows in (4, 5)]
    return pd.concat([*means, dx.explore(torch.mm, values(4, 6), values(6, 8))])


@pytest.mark.parametrize(
    ("criteria", "expected"),
    [
        (
            {"source": "shard", "output": "partial", "valid": True},
            {"S(0) -> P(avg)", "S(1), S(0) -> P(sum)"},
        ),
        ({"source": "partial", "verdict": "missing"}, {"P(sum) -> P(sum)"}),
        ({"source": "replicate", "claimed": True}, {"R -> R", "R, R -> R"}),
        (
            {"source": Shard(1), "op": torch.mm, "valid": True},
            {"R, S(1) -> S(1)", "S(1), S(0) -> P(sum)"},
        ),
        ({"source": "S0, *", "verdict": ["correct", "missing"]}, {"S(0), R -> S(0)"}),
        ({"rule": "s(1),Shard(0) → P"}, {"S(1), S(0) -> P(sum)"}),
        ({"text": "s(1) -> s(0)", "op": "mean"}, {"S(1) -> S(0)"}),
        ({"redistributes": True, "valid": True}, {"P(sum) -> P(sum)"}),
    ],
)
def test_filter(both, criteria, expected):
    assert set(both.dx.filter(**criteria)["rule"]) == expected


@pytest.mark.parametrize(
    "criteria",
    [{"colour": 1}, {"verdict": "wrong"}, {"source": "sharp"}, {"rule": "R"}, {"source": "S(-1)"}],
)
def test_a_bad_filter_is_refused(both, criteria):
    with pytest.raises(dx.ExploreError):
        both.dx.filter(**criteria)


def test_text_needs_every_word_and_ignores_the_spacing_of_rules():
    table = dx.explore(torch.mm, values(2, 2), values(2, 2), dispatch=False)
    assert table.dx.filter(text="MM S(1),S(0)→P(sum)")["rule"].tolist() == ["S(1), S(0) -> P(sum)"]
    assert table.dx.filter(text="mm nowhere").empty


@pytest.mark.slow
def test_rules_count_samples_across_tables(both):
    found = both.dx.rules().set_index("rule")
    assert found.index.is_unique
    assert found.loc["S(0) -> P(avg)", ["verdict", "holds", "samples"]].tolist() == [
        "correct",
        1,
        2,
    ]
    assert found.iloc[0].verdict == "missing"
    assert pd.concat([both, both]).dx.rules().equals(both.dx.rules())


def test_summary(both):
    text = both.dx.summary()
    assert "3 sample(s), 427 rows" in text
    assert "`aten.mean.dim: P(sum) -> P(sum)` (holds in 2 of 2 samples)" in text
    assert "0 missing" in both.dx.filter(op="mm").dx.summary()


def test_empty_and_foreign_frames(both):
    assert both.iloc[:0].dx.rules().empty
    assert both.iloc[:0].dx.filter(source="shard", text="x").empty
    assert "no rows" in both.iloc[:0].dx.summary()
    with pytest.raises(dx.ExploreError, match="lacks"):
        pd.DataFrame({"a": [1]}).dx.summary()
