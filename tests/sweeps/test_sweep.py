"""Sweeps, coverage and the command line."""

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster
from torch.distributed.tensor._ops import strategy_validation

import dtensor_explore as dx
from dtensor_explore import cli
from dtensor_explore.sweeps import resolve_ops

from ..helpers import python

SMALL = {"max_samples": 1, "max_sources": 6}


def explored(*names):
    return pd.concat([dx.explore(name, **SMALL) for name in names], ignore_index=True)


def test_names_and_globs():
    assert resolve_ops("relu, fft.i?fft,aten.mm,relu") == [
        "nn.functional.relu",
        "fft.ihfft",
        "fft.irfft",
        "aten.mm",
    ]
    assert set(strategy_validation.get_registered_op_names()) <= set(resolve_ops("registered"))
    assert len(resolve_ops("all")) > 500
    for ops, options in [
        ("nope*", {}),
        ("ad", {}),
        ([], {}),
        ("add", {"workers": 0}),
        ("add", {"msh": 2}),
    ]:
        with pytest.raises(dx.ExploreError):
            dx.sweep(ops, **options)


@pytest.mark.slow
def test_a_crash_a_hang_and_a_blow_up_each_cost_one_op():
    def sabotage():
        import ctypes

        from torch.distributed.tensor import DTensor

        hoard = []

        def blow_up(*_):
            while len(hoard) < 60:
                hoard.append(b"x" * 2**26)
                time.sleep(0.02)

        rules = DTensor._op_dispatcher.sharding_propagator.op_single_dim_strategy_funcs
        rules[torch.ops.aten.sin.default].func = lambda *_: ctypes.string_at(0)
        rules[torch.ops.aten.cos.default].func = lambda *_: time.sleep(600)
        rules[torch.ops.aten.tan.default].func = blow_up

    found = dx.sweep(
        "sin,cos,tan,abs,neg", workers=2, timeout=25, max_memory=2, setup=sabotage, **SMALL
    )
    lost = found[found["verdict"] == "untested"].set_index("op")["reason"]
    assert list(lost.index) == ["sin", "cos", "tan"]
    assert ("SIGSEGV" in lost["sin"], "25 s" in lost["cos"], "2 GB" in lost["tan"]) == (True,) * 3
    pd.testing.assert_frame_equal(found.iloc[3:].reset_index(drop=True), explored("abs", "neg"))


@pytest.mark.slow
def test_on_a_dask_cluster():
    local = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": None}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster,
        Client(cluster) as client,
    ):
        found = dx.sweep(["abs", torch.mm], executor=client.get_executor(), **SMALL)
    pd.testing.assert_frame_equal(found, explored("abs", "mm"))


@pytest.mark.slow
def test_a_killed_sweep_resumes(tmp_path, monkeypatch):
    out, names = tmp_path / "sweep.parquet", ["T", "t", "abs", "neg"]
    dx.sweep("neg", out=out, **SMALL)
    script = f"""
import threading, dtensor_explore as dx
from concurrent.futures import ThreadPoolExecutor
class Stalling(ThreadPoolExecutor):
    def submit(self, work, task):
        return super().submit(*([threading.Event().wait] if task.name == "abs" else [work, task]))
dx.sweep({names}, out={str(out)!r}, executor=Stalling(1), **{SMALL})
"""
    process = subprocess.Popen([sys.executable, "-c", script])
    while len(list(tmp_path.glob("*.parts/*.parquet"))) < 2 and process.poll() is None:
        time.sleep(0.1)
    process.kill()
    process.wait()
    assert set(dx.load(out)["op"]) == set(explored("T", "t", "neg")["op"])
    with pytest.raises(dx.ExploreError, match="seed was 0 and is now 1"):
        dx.sweep(names, out=out, seed=1, **SMALL)
    found = dx.sweep(names, out=out, workers=1, **SMALL)
    pd.testing.assert_frame_equal(found, explored(*names))
    assert list(tmp_path.iterdir()) == [out]
    # Nothing is left to do, so an executor that takes no work does no harm; and no op is lost.
    with ThreadPoolExecutor() as closed:
        pass
    assert len(dx.sweep("neg", out=out, executor=closed, **SMALL)) == len(explored("neg"))
    assert len(dx.load(out)) == len(found)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.raises(dx.ExploreError, match="torch was"):
        dx.sweep(names, out=out, **SMALL)


@pytest.mark.slow
def test_a_stopped_op_is_retried_with_more_time_but_not_with_another_setup(tmp_path):
    def sweep(rule, **limits):
        return dx.sweep("abs", out=f"{tmp_path}/new/", setup=lambda: rule(), **limits, **SMALL)

    assert sweep(lambda: 1, timeout=1e-9)["verdict"].tolist() == ["untested"]
    pd.testing.assert_frame_equal(sweep(lambda: 1), explored("abs"))
    assert (tmp_path / "new" / "sweep.parquet").is_file()
    with pytest.raises(dx.ExploreError, match="setup was"):
        sweep(lambda: 2)


@pytest.mark.slow
def test_coverage_agrees_with_the_validator(capsys):
    strategy_validation.report_registrations()
    counts = [int(n) for n in re.findall(r":\s+(\d+)$", capsys.readouterr().out, re.MULTILINE)]
    table = dx.coverage()
    kinds = ["prop_rule", "op_strategy", "single_dim"]
    direct = table[kinds].any(axis=1)
    assert [*table[kinds].sum(), direct.sum(), table["decomposition"].sum()] == counts
    table = table.set_index("op")
    assert table.loc["aten.convolution.default", ["path", "opinfo"]].tolist() == ["handler", True]
    assert table.loc["aten._cudnn_rnn.default", ["path", "opinfo"]].tolist() == ["none", False]


def test_the_command_line(tmp_path, capsys):
    saved = str(tmp_path / "run.parquet")
    flags = [
        "--op",
        "threshold,sum,outer,bernoulli",
        "--max-samples",
        "2",
        "--workers",
        "1",
        "--out",
        saved,
    ]
    assert cli.main([*flags, "--show-repro"]) == 1
    printed = capsys.readouterr().out
    for expected in (
        "incorrect:",
        "P(avg) -> P(avg)",
        "import torch",
        "--allow-composite",
        "bernoulli",
        "total",
    ):
        assert expected in printed
    assert cli.main([*flags, "--baseline", saved]) == 0
    printed = capsys.readouterr().out
    assert "0 new fault(s), 0 new incorrect" in printed and printed.count("Against the base") == 1
    assert cli.main([*flags, "--world-size", "3"]) == 2
    assert "mesh was" in capsys.readouterr().err


@pytest.mark.slow
def test_claimed_rules_only_of_a_composite_and_its_ops(tmp_path):
    flags = ["--op", "outer", "--allow-composite", "--incorrect-only", "--out", str(tmp_path)]
    assert cli.main([*flags, "--workers", "1", "--dtype", "float64"]) == 0
    found = dx.load(tmp_path)
    assert {"outer", "aten.mul.Tensor"} <= set(found["op"])
    assert set(found["verdict"]) == {"correct"}


@pytest.mark.slow
def test_an_op_without_a_rule_is_not_dropped_from_claimed_rules_only():
    found = dx.sweep("addbmm", incorrect_only=True, workers=1, **SMALL)
    assert found["reason"].str.contains("no rule").tolist() == [True]


@pytest.mark.parametrize(
    "flags", [["--op", "nope"], ["--dtype", "x"], ["--world-size", "0"], ["--baseline", "none"]]
)
def test_bad_usage(flags, capsys):
    assert cli.main(flags) == 2
    assert capsys.readouterr().err.startswith("dtensor-explore: ")


@pytest.mark.slow
def test_the_module_runs():
    report = python("", "-m", "dtensor_explore", "--report-full")
    assert report.returncode == 0
    assert "aten.mm.default" in report.stdout


@pytest.mark.slow
def test_max_samples_0_means_all_and_a_pipe_gets_no_progress_bar(tmp_path):
    flags = ["--op", "trace,flip", "--max-samples", "0", "--incorrect-only", "--workers", "1"]
    done = python("", "-m", "dtensor_explore", *flags, "--out", tmp_path)
    assert "%|" not in done.stdout + done.stderr
    found = dx.load(tmp_path)
    for case in found["case"]:
        taken, available = case.sample_info.samples
        assert taken == available
    assert found["sample_id"].nunique() > 4


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly():
    command = [sys.executable, "-m", "dtensor_explore", "--report-full"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == 141


@pytest.mark.slow
def test_the_exit_status_is_not_clean_when_nothing_was_checked(capsys):
    assert cli.main(["--op", "bernoulli,addbmm", "--max-samples", "1", "--workers", "1"]) == 3
    assert "Nothing was checked of 2 op(s)" in capsys.readouterr().out
