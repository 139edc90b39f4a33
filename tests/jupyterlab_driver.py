"""Real JupyterLab on loopback, driven in Chromium."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import nbformat
from playwright.sync_api import expect

from chromium_driver import browser

KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
expect.set_options(timeout=30_000)


class Notebook:
    def __init__(self, page):
        self.page, self.errors = page, []
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: self.errors.append(error))

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, given]) => { jupyterapp.commands.execute(name, given); }", [name, arguments]
        )

    def begin(self, code):
        """`run`, without waiting for the cell to end."""
        return self.run(code, wait=False)

    def run(self, code, wait=True):
        """Runs `code` in a new last cell, and returns that cell's output area."""
        self.page.evaluate(
            """async ([source, wait]) => {
                const panel = jupyterapp.shell.currentWidget, notebook = panel.content;
                notebook.model.sharedModel.addCell({cell_type: "code", source, metadata: {trusted: true}});
                notebook.activeCellIndex = notebook.widgets.length - 1;
                await notebook.activeCell.ready;
                const running = jupyterapp.commands.execute("notebook:run-cell");
                if (wait) await running;
            }""",
            [code, wait],
        )
        cells = self.page.locator(".jp-Notebook .jp-Cell")
        return cells.nth(cells.count() - 1).locator(".jp-OutputArea")

    def rerun(self, index):
        self.page.evaluate(
            """async (index) => {
                jupyterapp.shell.currentWidget.content.activeCellIndex = index;
                await jupyterapp.commands.execute("notebook:run-cell");
            }""",
            index,
        )

    def value(self, expression):
        output = self.run(f"print({expression})")
        expect(output).not_to_be_empty()
        return output.inner_text().strip()

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def restart(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    def reopen(self):
        self.page.reload()
        self.page.wait_for_function(IDLE)

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


class Lab:
    def __init__(self, folder, browser, url, token):
        self.folder, self._browser, self._url, self._token = folder, browser, url, token

    def offline_page(self):
        return self._browser.new_page(offline=True)

    def address_of(self, route, code):
        """That of a page of this server, such as "notebooks", on a new notebook with one cell."""
        name, cells = f"{secrets.token_hex(4)}.ipynb", [nbformat.v4.new_code_cell(code)]
        nbformat.write(nbformat.v4.new_notebook(metadata=KERNEL, cells=cells), self.folder / name)
        return f"{self._url}{route}/{name}?token={self._token}"

    @contextlib.contextmanager
    def notebook(self, source=None, **view):
        name = f"{secrets.token_hex(4)}.ipynb"
        nbformat.write(
            nbformat.read(source, 4) if source else nbformat.v4.new_notebook(metadata=KERNEL),
            self.folder / name,
        )
        page = self._browser.new_page(**{"viewport": {"width": 1280, "height": 1300}} | view)
        notebook = Notebook(page)
        page.goto(f"{self._url}lab/workspaces/{name[:8]}/tree/{name}?token={self._token}")
        page.wait_for_function(IDLE)
        try:
            yield notebook
        finally:
            page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
            page.close()


@contextlib.contextmanager
def running_lab(folder):
    home, token = folder / ".jupyter", secrets.token_hex(16)
    for name, values in SETTINGS.items():
        path = home / "settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    places = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTER_CONFIG_DIR": "config",
        "IPYTHONDIR": "ipython",
    }
    environment = os.environ | {name: str(home / place) for name, place in places.items()}
    environment |= {
        "JUPYTER_TOKEN": token,
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        "--LabApp.extension_manager=readonly",
    ]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
        )
    try:
        deadline = time.monotonic() + 120
        while not (found := [path for path in home.glob("runtime/jpserver-*.json") if path.stat().st_size]):
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        with browser() as chromium:
            yield Lab(folder, chromium, json.loads(found[0].read_text())["url"], token)
    finally:
        server.terminate()
        server.wait(60)
