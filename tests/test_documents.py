"""The notebooks and the README run, and an installed copy works."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch

import dtensor_explore as dx

from .helpers import python

ROOT = Path(__file__).parent.parent
FINDINGS = (ROOT / "docs" / "findings.md").read_text()
SITES = re.findall(r"`([\w/.]+):(\d+)`( †)?", FINDINGS)
CALLS = re.findall(r"`(dx\.explore.*?)`", FINDINGS)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=600)
    assert notebook.cells[-1].source.startswith(("Next: [", "That was the last"))
    for cell in notebook.cells:
        printed = [out.get("text", "") for out in cell.get("outputs", ())]
        assert not any("Warning" in text for text in printed), (cell.source, printed)
        if re.search(r"(\.plot\w*|dx\.place)\(.*\)$", cell.source):
            pictures = [out for out in cell.outputs if "image/png" in out.get("data", {})]
            assert len(pictures) == 1, cell.source


@pytest.mark.slow
def test_the_readme_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    for block in blocks:
        exec(block, names)
    assert len(names["df"]) > 100


@pytest.mark.parametrize("page", ["table", "verdicts", "strategies", "check"])
def test_a_pages_first_example_prints_what_it_shows(page, capsys):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    code, shown = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", text, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out == shown


def test_the_files_that_the_manual_names_exist():
    for page in (ROOT / "docs").glob("*.md"):
        for name in re.findall(r"`((?:[a-z_]+/)+[a-z_]+\.py)`", page.read_text()):
            assert (ROOT / name).exists() or (ROOT / "dtensor_explore" / name).exists(), (
                page,
                name,
            )


def test_the_findings_are_counted():
    counted = FINDINGS.partition("## Not counted")[0].splitlines()
    assert f"**{sum('`dx.explore(' in line for line in counted)}** in all" in FINDINGS


@pytest.mark.slow
@pytest.mark.parametrize(("site", "call"), list(zip(SITES, CALLS, strict=True)))
def test_each_listed_finding_is_found(site, call):
    """The lines are those of torch 2.16. On 2.13 a fault is in the same file, or is marked."""
    file, line, only_in_2_16 = site
    names = {
        "dx": dx,
        "torch": torch,
        "F": torch.nn.functional,
        "T": torch.tensor,
        "r": torch.randn,
        "aten": torch.ops.aten,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        found = eval(call, names).dx.faults()["site"]
    if torch.__version__.startswith("2.16."):
        assert found.str.endswith(f"{file}:{line}").any()
    else:
        assert found.str.contains(file, regex=False).any() != bool(only_in_2_16)


@pytest.mark.slow
def test_a_wheel_works_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    assert (tmp_path / "dtensor_explore" / "py.typed").exists()
    first = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    result = python(
        f"import dtensor_explore; print(dtensor_explore.__file__)\n{first}", cwd=tmp_path
    )
    assert result.stdout.startswith(str(tmp_path)), result.stderr
    assert "is incorrect" in result.stdout and "def check(mesh)" in result.stdout, result.stderr
