import json
import os
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import dtensor_explore as dx

from .helpers import labelled, python, row, values

DATA = Path(__file__).parent / "data"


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
    assert (loaded.attrs["format"], loaded.attrs["torch"]) == (2, [torch.__version__])
    assert [options["mesh"] for options in loaded.attrs["options"]][:2] == [[2], [2, 2]]
    assert loaded.dx.summary() == table.dx.summary()
    for before, after in zip(table["case"][::9], loaded["case"][::9], strict=True):
        assert after.explain() == before.explain()
    loaded.iloc[:0].dx.save(saved)
    assert list(dx.load(saved).columns) == list(table.columns)


@pytest.mark.parametrize("number", [1, 2])
def test_the_fixture_of_each_format_opens_and_reproduces(number):
    loaded = dx.load(DATA / f"format-{number}.parquet")
    assert loaded.attrs["format"] == number
    assert set(loaded["mesh"]) == ({"2"} if number == 2 else {""})
    assert loaded.attrs["torch"] == ["2.13.0+cpu"]
    faults = loaded.dx.filter(verdict="incorrect")
    assert set(faults["op"]) == {
        "aten.threshold.default",
        "aten.mse_loss.default",
        "aten.nll_loss_forward.default",
    }
    for found in faults.itertuples():
        assert "DTensor has a bug" in found.case.explain()
        assert "Seen with torch 2.13.0" in found.case.repro()
    with pytest.raises(AssertionError, match="not close"):
        exec(faults.iloc[0].case.repro(), {})


def test_a_pickled_table_of_format_1_opens_whole(tmp_path):
    table = pd.read_pickle(DATA / "format-1.pickle.gz")
    for found in table.itertuples():
        assert found.case.row.verdict == found.verdict
        assert found.rule in found.case.rule
    case = table.dx.faults()["case"][0]
    assert "DTensor has a bug" in case.explain()
    assert case.steps()["first_wrong"].any()
    with pytest.raises(AssertionError, match="not close"):
        exec(case.repro(), {})
    assert table.dx.browse().table.faults
    assert "incorrect" in table.dx.summary()
    pd.testing.assert_frame_equal(reloaded(table, tmp_path)[table.columns], table)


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
    column = [text and change(text) for text in stored["case.study.json"].to_pylist()]
    position = stored.column_names.index("case.study.json")
    pq.write_table(stored.set_column(position, "case.study.json", [column]), path)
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
    newer = {**stored.schema.metadata, b"dtensor_explore": json.dumps({"format": 3})}
    writers = {
        "truncated or damaged": lambda: saved.write_bytes(data[: len(data) // 2]),
        "damaged": lambda: saved.write_bytes(data[:40] + bytes(8) + data[48:]),
        "columns are not": lambda: saved.write_bytes(data.replace(b"refuted_by", b"refuted_bx", 2)),
        "not a Parquet file": lambda: saved.write_text("op,rule\n"),
        "not one written by": lambda: pd.DataFrame({"a": [1]}).to_parquet(saved),
        "format version 3": lambda: pq.write_table(stored.replace_schema_metadata(newer), saved),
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
