import json
import math
import os
import pickle
import pickletools

import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import dtensor_explore as dx
from dtensor_explore.table.encoding import FORMAT

from ..helpers import labelled, python, row, values


@pytest.fixture(scope="module")
def table():
    tables = [
        dx.explore(F.threshold, values(4, 2).t().bfloat16(), 0.0, 9.0),
        dx.explore(
            lambda x: x[..., 1:].sum(dtype=torch.float64), values(4, 2), mesh=(2, 2), max_sources=5
        ),
        dx.explore(labelled, values(2), "é\n\0"),
        dx.explore(F.dropout, values(2)),
        dx.explore("sparse.mm", max_samples=1),
    ]
    return pd.concat(tables).assign(note=1.5)


@pytest.fixture
def saved(table, tmp_path):
    table.dx.save(tmp_path / "x.parquet")
    return tmp_path / "x.parquet"


def test_a_round_trip(table, saved):
    loaded = dx.load(saved)
    pd.testing.assert_frame_equal(loaded, table)
    assert (loaded.attrs["format"], loaded.attrs["torch"]) == (FORMAT, [torch.__version__])
    assert [options["mesh"] for options in loaded.attrs["options"]][:2] == [[2], [2, 2]]
    assert loaded.dx.summary() == table.dx.summary()
    for before, after in zip(table["case"][::9], loaded["case"][::9], strict=True):
        assert after.explain() == before.explain()
    loaded.iloc[:0].dx.save(saved)
    assert list(dx.load(saved).columns) == list(table.columns)


@pytest.mark.slow
def test_a_fault_of_an_undefined_op_still_explains_itself(tmp_path, registries):
    registries["op_to_rules"][torch.ops.dx_tests.labelled.default] = lambda schema: (
        torch.distributed.tensor._op_schema.OutputSharding(schema.args_schema[0])
    )
    dx.explore(labelled, values(4), "a", inputs="P(sum)").dx.save(tmp_path / "x.parquet")
    script = "import dtensor_explore as dx; c = dx.load('x.parquet').query('claimed').case.iloc[0]"
    result = python(f"{script}; print(c.explain(), c.repro())", cwd=tmp_path)
    assert "P(sum) -> P(sum) is incorrect" in result.stdout, result.stderr
    assert "definition of torch.ops.dx_tests.labelled" in result.stdout


def reloaded(table, folder):
    table.dx.save(folder / "x.parquet")
    return dx.load(folder / "x.parquet")


def test_a_loaded_fault_through_item_reproduces(tmp_path):
    table = dx.explore(lambda x: x / x.max().item(), values(4, 2), inputs="S(0)")
    with pytest.raises(AssertionError, match="not close"):
        exec(row(reloaded(table, tmp_path), "S(0) -> S(0)").case.repro(), {})


@pytest.mark.parametrize("op", [lambda x: x + torch.ones(x.shape), lambda x: x * x[0].item()])
def test_a_loaded_repro_never_contradicts_its_row(op, tmp_path):
    loaded = reloaded(dx.explore(op, values(4)), tmp_path)
    with pytest.raises(dx.ExploreError, match="Explore the function again"):
        row(loaded, "S(0) -> S(0)").case.repro()


def test_a_loaded_repro_raises_what_its_row_says(tmp_path):
    loaded = reloaded(dx.explore(lambda x: x * x.tolist()[0], values(4)), tmp_path)
    found = row(loaded, "S(0) -> S(0)")
    assert found.dispatch == "raises" and "tolist() is not supported" in found.reason
    with pytest.raises(AssertionError, match=r"tolist\(\) is not supported"):
        exec(found.case.repro(), {})


def test_steps_without_the_rule_that_was_on_trial(tmp_path):
    with dx.try_rule(F.relu, ["P(sum) -> P(sum)"]):
        table = dx.explore(F.relu, values(4))
    with pytest.warns(UserWarning, match="not part of the table"):
        steps = row(reloaded(table, tmp_path), "P(sum) -> P(sum)").case.steps()
    assert steps["status"].tolist() == ["ok"]


def rewritten(path, change):
    stored = pq.read_table(path)
    column = list(map(change, stored["case.sample"].to_pylist()))
    position = stored.column_names.index("case.sample")
    pq.write_table(stored.set_column(position, "case.sample", [column]), path)
    return dx.load(path)


@pytest.mark.parametrize(
    "name",
    ["os.system", "torch.save", "torch.load", "torch.ops.aten.save.default", "torch.from_file"],
)
def test_a_file_cannot_name_code_to_run(saved, name):
    loaded = rewritten(saved, lambda text: text.replace("torch.ops.aten.threshold.default", name))
    with pytest.raises(dx.ExploreError, match="not a tensor function"):
        loaded.iloc[0].case.steps()


def test_bad_files_get_clear_errors(saved):
    data = saved.read_bytes()
    stored = pq.read_table(saved)
    newer = {**stored.schema.metadata, b"dtensor_explore": json.dumps({"format": 99})}
    writers = {
        "truncated or damaged": lambda: saved.write_bytes(data[: len(data) // 2]),
        "damaged": lambda: saved.write_bytes(data[:40] + bytes(8) + data[48:]),
        "columns are not": lambda: saved.write_bytes(data.replace(b"refuted_by", b"refuted_bx", 2)),
        "not a Parquet file": lambda: saved.write_text("op,rule\n"),
        "not one written by": lambda: pd.DataFrame({"a": [1]}).to_parquet(saved),
        "format version 99": lambda: pq.write_table(stored.replace_schema_metadata(newer), saved),
        "Cannot read": saved.unlink,
    }
    for message, write in writers.items():
        write()
        with pytest.raises(dx.ExploreError, match=message):
            dx.load(saved)


def test_a_failed_write_keeps_the_old_file(table, saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(dx.ExploreError, match="No space"):
        table.head(1).dx.save(saved)
    assert len(dx.load(saved)) == len(table)
    assert list(saved.parent.iterdir()) == [saved]


def with_arrow(change, **options):
    return lambda path: pq.write_table(change(pq.read_table(path)), path, **options)


OTHER_TOOLS = {
    "sort": with_arrow(lambda rows: rows.sort_by("output"), row_group_size=7),
    "filter": with_arrow(lambda rows: rows.filter(pc.field("verdict") != "implied").slice(3)),
    "drop a column": with_arrow(lambda rows: rows.drop_columns("note")),
    "drop the metadata": with_arrow(lambda rows: rows.slice(9), store_schema=False),
    "pandas": lambda path: pd.read_parquet(path).sort_values("rule").iloc[::3].to_parquet(path),
}


@pytest.mark.parametrize("tool", OTHER_TOOLS)
def test_each_row_keeps_its_case_through_another_tool(tool, table, saved):
    OTHER_TOOLS[tool](saved)
    loaded = dx.load(saved)
    assert len(loaded) == pq.read_metadata(saved).num_rows > 20
    cases = dict(zip(zip(table["op"], table["rule"], strict=True), table["case"], strict=True))
    for found in loaded.itertuples():
        assert found.case == cases[found.op, found.rule]


def test_a_save_wins_over_the_parts_of_an_older_sweep(table, saved):
    parts = saved.with_name("x.parquet.parts")
    parts.mkdir()
    dx.explore(torch.neg, values(2)).dx.save(parts / "neg.parquet")
    table.dx.save(saved)
    pd.testing.assert_frame_equal(dx.load(saved), table)


def test_a_save_keeps_the_mode_and_follows_a_link(table, saved):
    link = saved.with_name("link.parquet")
    link.symlink_to(saved.name)
    saved.chmod(0o600)
    table.head(2).dx.save(link)
    assert link.is_symlink()
    assert (len(dx.load(saved)), saved.stat().st_mode & 0o777) == (2, 0o600)


def test_a_save_replaces_only_a_regular_file(table, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(dx.ExploreError, match="not a regular file"):
        table.dx.save(tmp_path / "pipe")


def test_a_pickle_names_one_function(table):
    data = pickle.dumps(table)
    texts = {arg for _, arg, _ in pickletools.genops(data) if isinstance(arg, str)}
    assert {t for t in texts if t.startswith("dtensor_")} == {"dtensor_explore.table.pickling"}
    again = pickle.loads(data)
    pd.testing.assert_frame_equal(again, table)
    assert again.dx.summary() == table.dx.summary()


TWO_TABLES = """
import sys, pandas, torch, dtensor_explore as dx
x = torch.arange(4.0)
random = dx.explore(torch.Tensor.normal_, x, kwargs={"generator": torch.Generator()}, inputs="R")
refused = dx.explore(torch.reshape, x, [2, 2], mesh=(2, 2), inputs=["P(min)P(avg)", "P(max)P(sum)"])
pandas.concat([random, refused]).to_pickle(sys.argv[1])
"""


@pytest.mark.slow
def test_equal_calls_give_equal_tables_in_two_processes(tmp_path):
    for seed in "12":
        python(TWO_TABLES, tmp_path / seed, env={**os.environ, "PYTHONHASHSEED": seed})
    pd.testing.assert_frame_equal(pd.read_pickle(tmp_path / "1"), pd.read_pickle(tmp_path / "2"))


def test_a_file_holds_strict_json(tmp_path):
    call = (torch.clamp, values(4), -math.inf, 1.0)
    table = dx.explore(*call, max_sources=math.inf)
    table.dx.save(tmp_path / "x.parquet")
    stored = pq.read_table(tmp_path / "x.parquet")
    texts = [stored.schema.metadata[b"dtensor_explore"], *stored["case.sample"].to_pylist()]
    for text in texts:
        json.loads(text, parse_constant=pytest.fail)
    loaded = dx.load(tmp_path / "x.parquet")
    assert loaded.attrs["options"][0]["max_sources"] == math.inf
    assert "-torch.inf" in loaded.iloc[0].case.repro()


@pytest.mark.parametrize("name", ["t.csv", "t.CSV.gz", "t.pkl"])
def test_a_name_that_promises_another_format_is_refused(table, tmp_path, name):
    with pytest.raises(dx.ExploreError, match="saved as Parquet"):
        table.dx.save(tmp_path / name)
    assert not list(tmp_path.iterdir())
