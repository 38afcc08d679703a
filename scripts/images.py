"""Make the README's pictures: python -m scripts.images"""

import tempfile
from pathlib import Path

import torch

import dtensor_explore as dx
from scripts.lab import command, jupyter_lab

IMAGES = Path(__file__).parent.parent / "docs" / "images"
CELL = """import torch, torch.nn.functional as F, dtensor_explore as dx
dx.explore(F.threshold, torch.arange(6.0).reshape(2, 3), 0.0, 9.0).dx.browse()"""


def main():
    IMAGES.mkdir(exist_ok=True)
    figure = dx.explore(torch.abs, torch.ones(2, 3)).dx.plot_denoising()
    figure.savefig(IMAGES / "denoising.png", dpi=90)
    with tempfile.TemporaryDirectory() as folder, jupyter_lab(Path(folder), 2200) as lab:
        page = lab.run("widget.ipynb", CELL)
        command(page, "application:toggle-left-area")
        page.get_by_label("correct (").last.check()
        page.locator(".dx-table tr.dx-correct").first.wait_for()
        page.locator(".dx-table tbody tr").first.click()
        page.locator(".dx-repro").wait_for()
        page.locator("summary", has_text="repro").click()
        page.locator(".jp-OutputArea-output .widget-vbox").screenshot(path=IMAGES / "browser.png")


if __name__ == "__main__":
    main()
