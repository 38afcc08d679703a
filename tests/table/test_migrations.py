"""Files and pickles of each format. They were made on torch 2.13.0."""

import math
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import dtensor_explore as dx
from dtensor_explore.table.case import with_all_columns

from ..helpers import python

DATA = Path(__file__).parent.parent / "data"
STORED = [f"format-{number}.{kind}" for number in (1, 2, 3, 4) for kind in ("parquet", "pickle.gz")]


def opened(name):
    if "pickle" in name:  # pandas opens no pickle of a later pandas
        pytest.importorskip("pandas", "3")
    return dx.load(DATA / name) if name.endswith("parquet") else pd.read_pickle(DATA / name)


@pytest.mark.parametrize("name", STORED)
def test_the_cases_still_say_what_the_columns_say(name, tmp_path):
    table = opened(name)
    stored = [*table.columns[: table.columns.get_loc("case")]] if "-1" in name else table.columns
    rebuilt = with_all_columns(table[["case"]])
    for column in stored:
        assert rebuilt[column].tolist() == table[column].tolist(), column
    table.dx.save(tmp_path / "again.parquet")
    again = dx.load(tmp_path / "again.parquet")
    assert again["case"].tolist() == table["case"].tolist()
    assert again.dx.summary() == table.dx.summary()
    assert table.dx.browse().table.faults


@pytest.mark.parametrize("name", STORED)
def test_an_old_fault_is_explained_drawn_and_reproduced(name):
    case = opened(name).dx.filter(op="aten.threshold.default", verdict="incorrect")["case"].iloc[0]
    assert "DTensor has a bug" in case.explain()
    assert case.steps()["first_wrong"].any()
    assert case.plot().axes
    assert "Seen with torch 2.13.0" in case.repro()
    with pytest.raises(AssertionError, match="not close"):
        exec(case.repro(), {})


def test_formats_can_be_stacked_and_a_solvers_counterexample_is_kept():
    old, new = opened("format-3.pickle.gz"), opened("format-4.parquet")
    assert not opened("format-3.parquet")["proved"].any()
    assert len(pd.concat([old, new]).dx.filter(proved=False)) == len(old) + (~new["proved"]).sum()
    assert "drew the same numbers" in new.dx.filter(reason="same random")["case"].item().repro()
    assert "3.30" in new.dx.filter(refuted_by="solver")["case"].iloc[0].explain()


@pytest.mark.slow
def test_each_kind_of_fault_in_format_2_is_kept():
    table = opened("format-2.parquet")
    assert (table.attrs["format"], table.attrs["torch"]) == (2, ["2.13.0+cpu"])
    faults = table.dx.faults()
    assert set(faults["kind"]) == {"values", "raises", "lost write", "cache key"}
    assert len(faults) == 7
    for case in faults["case"]:
        assert case.rule in case.explain()
        assert case.plot().axes
        compile(case.repro(), "repro", "exec")


@pytest.mark.slow
def test_an_old_pickle_opens_before_the_package_is_imported():
    pytest.importorskip("pandas", "3")  # which made the pickles
    paths = [DATA / name for name in STORED if "pickle" in name]
    result = python("import sys, pandas; [*map(pandas.read_pickle, sys.argv[1:])]", *paths)
    assert result.returncode == 0, result.stderr


def test_an_old_file_that_another_tool_sorted_or_filtered(tmp_path):
    stored, path = pq.read_table(DATA / "format-2.parquet"), tmp_path / "x.parquet"
    pq.write_table(stored.sort_by("output"), path)
    loaded = dx.load(path)
    assert loaded["verdict"].tolist() == [case.row.verdict for case in loaded["case"]]
    assert loaded["op"].tolist() == [case.sample_info.sample.name for case in loaded["case"]]
    pq.write_table(stored.slice(1), path)
    with pytest.raises(dx.ExploreError, match="Rows were removed"):
        dx.load(path)


def test_the_infinities_of_format_3_are_read():
    table = opened("format-3-infinite.parquet")
    assert table.attrs["options"][0]["max_sources"] == math.inf
    assert "-torch.inf" in table.iloc[0].case.repro()


@pytest.mark.parametrize("criterion", [{"mesh": "2"}, {"proved": False}])
def test_a_filter_finds_the_old_rows_of_a_stacked_table(criterion):
    tables = [opened("format-1.pickle.gz"), opened("format-4.parquet")]
    apart = [len(table.dx.filter(**criterion)) for table in tables]
    assert all(apart) and len(pd.concat(tables).dx.filter(**criterion)) == sum(apart)
