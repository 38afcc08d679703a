"""The widget in Chromium, against a real JupyterLab."""

import os
import sys

import nbclient
import nbformat
import pytest
from playwright.sync_api import expect

from scripts.lab import command, find_chromium, jupyter_lab

pytestmark = pytest.mark.skipif(
    not find_chromium() and not os.environ.get("DX_REQUIRE_BROWSER"),
    reason="Chromium is not installed, so the widget is not tested in a browser",
)
expect.set_options(timeout=120_000)

ATTACK = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1>"
CELL = f"""
import pandas as pd, torch, torch.nn.functional as F, dtensor_explore as dx
x = torch.arange(6.0).reshape(2, 3)
def tagged(x, tag): return x.neg().exp()
tables = [dx.explore(F.threshold, x, 0.0, 9.0), dx.explore(torch.sum, x)]
tables += [dx.explore(tagged, x, {ATTACK!r})]
browser = pd.concat(tables).dx.browse()
browser
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    assert find_chromium(), "DX_REQUIRE_BROWSER is set, but Chromium is not installed"
    with jupyter_lab(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.mark.slow
def test_a_visit(lab):
    page = lab.run("visit.ipynb", CELL, "print('open:', browser.selected)")
    rows, status = page.locator(".dx-table tbody tr"), page.locator(".dx-status")
    expect(rows.first).to_contain_text("✗ incorrect")
    expect(page.locator("[class^=dx-static]")).to_be_hidden()

    rows.first.click()
    expect(page.locator(".dx-explanation")).to_contain_text("P(min) -> P(min) is incorrect")
    expect(page.locator(".dx-steps")).to_contain_text("first to go wrong")
    assert page.locator(".dx-details img").evaluate("image => image.naturalWidth") > 100
    page.locator(".dx-copy").click()
    expect(page.locator(".dx-copy")).to_have_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == page.locator(".dx-repro").text_content()
    with pytest.raises(AssertionError, match="not close"):
        exec(copied, {})

    page.get_by_label("invalid (").check()
    expect(status).to_contain_text("1–15 of")
    page.get_by_label("Next page").click()
    expect(status).to_contain_text("16–30 of")
    page.get_by_label("show mesh").check()
    expect(page.get_by_role("button", name="mesh", exact=True)).to_be_visible()
    expect(status).to_contain_text("16–30 of")
    page.get_by_role("button", name="op", exact=True).click()
    expect(rows.first).to_contain_text("aten.sum")
    page.get_by_role("button", name="op ▲").press("Enter")
    expect(rows.first).to_contain_text("tagged")

    rows.first.press("PageDown")
    expect(status).to_contain_text("16–30 of")
    expect(rows.first).to_be_focused()
    for key in ("ArrowRight",) * 3 + ("ArrowLeft",) * 2:  # faster than Python answers
        page.keyboard.press(key)
    expect(status).to_contain_text("31–45 of")
    page.wait_for_timeout(1000)
    page.keyboard.press("PageUp")
    expect(status).to_contain_text("16–30 of")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(rows.nth(1)).to_have_attribute("aria-selected", "true")
    expect(page.locator(".dx-explanation")).to_contain_text(ATTACK)
    rule = rows.nth(1).locator("td").nth(2).text_content()
    page.locator(".jp-Cell").nth(1).locator(".jp-InputPrompt").click()
    command(page, "notebook:run-cell")
    expect(page.locator(".jp-Cell").nth(1)).to_contain_text(f"open: <Case {rule}>")

    page.get_by_role("button", name="rows", exact=True).click()
    page.get_by_label("source", exact=True).select_option("Partial(max)")
    expect(rows.first).to_contain_text("P(max) -> ")
    expect(rows.first).to_contain_text(ATTACK)
    page.get_by_placeholder("search any text").fill("no such words")
    expect(status).to_contain_text("No rows match")
    assert page.evaluate("window.hacked") is None
    assert lab.foreign_requests == []

    light = rows.page.locator(".dx-browser").evaluate("e => getComputedStyle(e).color")
    command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(page.locator(".dx-browser")).not_to_have_css("color", light)

    command(page, "docmanager:save")
    page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty")
    saved = nbformat.read(lab.folder / "visit.ipynb", 4)
    nbformat.write(saved, lab.folder / "saved.ipynb")
    expect(lab.open("saved.ipynb").get_by_role("cell", name="P(min) -> P(min)")).to_be_visible()


NARROW = """
import torch, dtensor_explore as dx
table = dx.explore(torch.nn.functional.threshold, torch.arange(6.0).reshape(2, 3), 0.0, 9.0)
table.dx.browse()
"""


@pytest.mark.slow
def test_a_narrow_window_and_a_kernel_that_ends(lab):
    page = lab.run("narrow.ipynb", NARROW)
    page.set_viewport_size({"width": 900, "height": 1400})
    expect(page.locator(".dx-faults")).to_contain_text("_pointwise_ops.py")
    page.get_by_label("show reason").check()
    expect(page.locator(".dx-table")).to_contain_text("in the real run")
    cut_off = (
        """nodes => nodes.filter(n => n.scrollWidth > n.clientWidth + 1).map(n => n.innerText)"""
    )
    assert (
        page.locator(".dx-table td, .dx-controls, .dx-controls label").evaluate_all(cut_off) == []
    )
    chosen = "menus => menus.map(menu => menu.selectedOptions[0]?.text)"
    assert set(page.locator(".dx-controls select").evaluate_all(chosen)) == {"any"}

    page.locator(".dx-faults button").first.click()
    expect(page.locator(".dx-explanation")).to_contain_text("is incorrect")
    page.screenshot(path=lab.folder / "narrow.png")
    page.get_by_label("incorrect (").uncheck()
    expect(page.locator(".dx-explanation")).to_have_count(0)
    page.get_by_label("incorrect (").check()
    expect(page.locator(".dx-table")).to_contain_text("✗ incorrect")

    waiting = page.get_by_text("The kernel is busy")
    expect(waiting).to_be_hidden()
    page.evaluate(
        "void jupyterapp.shell.currentWidget.sessionContext.session.kernel"
        ".requestExecute({code: 'import time; time.sleep(4)'})"
    )
    expect(waiting).to_be_visible()
    page.wait_for_timeout(800)
    page.screenshot(path=lab.folder / "busy.png")
    expect(waiting).to_be_hidden()

    command(page, "kernelmenu:shutdown")
    expect(page.get_by_text("The kernel is gone")).to_be_visible(timeout=30_000)
    expect(page.get_by_label("incorrect (")).to_be_disabled()
    expect(page.locator(".dx-table")).to_contain_text("✗ incorrect")
    expect(page.get_by_text("Click a row")).to_have_count(0)
    expect(page.locator(".dx-table tbody tr").first).not_to_have_css("cursor", "pointer")
    page.screenshot(path=lab.folder / "dead.png")


READING = [
    "import torch, dtensor_explore as dx\n"
    "add = dx.explore(torch.add, samples=[(torch.ones(4), torch.ones(4))] * 2, kwargs={'alpha': 2})\n"
    "add",
    "dx.explore(torch.nn.functional.threshold, torch.ones(2), 0, 9).dx.faults().case[0].explain()",
    "from dtensor_explore.text import Text; Text('a `quoted` name')",
    "classes = dx.views('reshape', max_dims=2, max_size=4); classes",
    "classes.dx.browse()",
]
BROKEN_WORDS = """pre => {
    const walker = document.createTreeWalker(pre, NodeFilter.SHOW_TEXT), broken = [];
    while (walker.nextNode()) {
        for (const word of walker.currentNode.data.matchAll(/[a-z]{2,}/g)) {
            const range = new Range();
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            if (range.getClientRects().length > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""


@pytest.mark.slow
def test_tables_and_explanations_can_be_read(lab):
    page = lab.run("reading.ipynb", *READING)
    page.set_viewport_size({"width": 1250, "height": 2600})
    outputs = page.locator(".jp-Cell .jp-OutputArea")
    expect(page.locator(".dx-table")).to_contain_text("the sharded dim")

    table = outputs.nth(0).locator("table")
    expect(table).to_contain_text("dispatch")
    assert table.evaluate("table => table.offsetWidth <= table.parentNode.offsetWidth")
    heights = table.locator("tbody tr").evaluate_all("rows => rows.map(row => row.offsetHeight)")
    assert max(heights) < 1.5 * min(heights)
    assert outputs.nth(1).locator("pre").evaluate(BROKEN_WORDS) == []
    expect(outputs.nth(2).locator("code")).to_have_text("`quoted`")

    page.get_by_label("only false negatives").check()
    page.get_by_label("refuses (").uncheck()
    expect(page.locator(".dx-status")).to_contain_text("1–1 of 1 classes")
    page.locator(".dx-table tbody tr").first.click()
    expect(page.locator(".dx-explanation")).to_contain_text("can pass, as _S(")
    page.screenshot(path=lab.folder / "reading.png")


@pytest.mark.slow
def test_progress_and_errors_leave_little_behind(lab):
    cells = [
        "import torch, dtensor_explore as dx; table = dx.explore('where')",
        "code = dx.explore(torch.flip, torch.ones(4, 6), [0]).dx.draft()",
        "dx.explore(torch.mm, torch.randn(2, 3), torch.randn(2, 3))",
    ]
    page = lab.run("bars.ipynb", *cells)
    last = page.locator(".jp-Cell").nth(2).locator(".jp-OutputArea")
    expect(last).to_contain_text("ExploreError")
    assert len(last.inner_text().splitlines()) < 15, last.inner_text()
    command(page, "docmanager:save")
    page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty")
    for cell in nbformat.read(lab.folder / "bars.ipynb", 4).cells[:2]:
        assert not any(any(out.get("data", out).values()) for out in cell.outputs), cell.outputs


@pytest.mark.slow
def test_a_widget_from_a_saved_notebook_says_that_it_has_no_kernel(lab, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")
    page = lab.run("stateful.ipynb", NARROW)
    expect(page.locator(".dx-table")).to_contain_text("✗ incorrect")
    page.wait_for_timeout(4000)
    expect(page.locator(".dx-notice")).to_be_hidden()
    page.screenshot(path=lab.folder / "live.png")

    notebook = nbformat.read(lab.folder / "stateful.ipynb", 4)
    nbformat.write(nbclient.execute(notebook), lab.folder / "restored.ipynb")  # with its widgets
    page = lab.open("restored.ipynb")
    command(page, "notebook:trust")
    page.get_by_role("button", name="Trust").last.click()
    expect(page.locator(".dx-notice")).to_be_visible()
    expect(page.get_by_label("invalid (")).to_be_disabled()
    page.screenshot(path=lab.folder / "restored.png")
