"""A real JupyterLab on loopback with Chromium in front of it, for tests and screenshots."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


def find_chromium():
    return os.environ.get("DX_CHROMIUM") or shutil.which("chromium")


class Lab:
    def __init__(self, folder, url, token, context):
        self.folder, self.url, self.token, self.context = folder, url, token, context
        self.foreign_requests = []
        context.route(lambda address: not address.startswith(url), self._refuse)

    def _refuse(self, route):
        self.foreign_requests.append(route.request.url)
        route.abort()

    def open(self, name):
        page = self.context.new_page()
        page.set_default_timeout(120_000)
        page.goto(f"{self.url}lab/workspaces/{Path(name).stem}/tree/{name}?token={self.token}")
        page.wait_for_selector(".jp-Notebook .jp-Cell")
        return page

    def run(self, name, *cells):
        """Open a new notebook with these cells, and run them."""
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.folder / name)
        page = self.open(name)
        page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        command(page, "notebook:run-all-cells")
        return page


def command(page, name, **arguments):
    page.evaluate(
        "([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments]
    )


@contextmanager
def jupyter_lab(folder, height=1500):
    token, runtime = secrets.token_hex(16), folder / "runtime"
    settings = folder / "settings" / "@jupyterlab"
    for name, values in {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        (settings / name).parent.mkdir(parents=True)
        (settings / f"{name}.jupyterlab-settings").write_text(json.dumps(values))
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "JUPYTER_RUNTIME_DIR": str(runtime),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTERLAB_SETTINGS_DIR": str(settings.parent),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
    }
    options = [
        "--no-browser",
        "--ip=127.0.0.1",
        f"--IdentityProvider.token={token}",
        "--expose-app-in-browser",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        *["--allow-root"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    with open(folder / "lab.log", "w") as log:
        launch = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(launch, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in (folder / "lab.log").read_text():
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError((folder / "lab.log").read_text())
            time.sleep(0.2)
        port = json.loads(next(runtime.glob("jpserver-*.json")).read_text())["port"]
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=find_chromium(), args=QUIET)
            context = browser.new_context(
                viewport={"width": 1500, "height": height},
                permissions=["clipboard-read", "clipboard-write"],
            )
            yield Lab(folder, f"http://127.0.0.1:{port}/", token, context)
            browser.close()
    finally:
        server.terminate()
        server.wait(60)
