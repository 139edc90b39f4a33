"""What several benchmarks share. Memory is read from /proc, so it needs Linux."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent


def _megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


def peak_megabytes():
    """`getrusage` would also count what the parent held before this process began."""
    return _megabytes("VmHWM")


def megabytes():
    return _megabytes("VmRSS")


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


@contextlib.contextmanager
def notebook():
    """A notebook in real JupyterLab in Chromium, whose kernel can import the benchmarks' modules."""
    sys.path.append(str(HERE.parent / "tests"))
    from jupyterlab_driver import running_lab

    with tempfile.TemporaryDirectory() as folder, running_lab(Path(folder)) as lab, lab.notebook() as opened:
        opened.run(f"import sys; sys.path.append({str(HERE)!r})\nimport ortlab\nfrom ortlab.widgets import *")
        yield opened


def in_page(notebook, action, condition):
    """The seconds from a JavaScript `action` until `condition` holds and the page has been painted."""
    return notebook.page.evaluate(
        f"""async () => {{
            const last = (selector) => [...document.querySelectorAll(selector)].at(-1);
            const frame = () => new Promise(requestAnimationFrame);
            const run = async (source) => {{
                const book = jupyterapp.shell.currentWidget.content;
                const cell = book.widgets.at(-1);
                cell.model.sharedModel.setSource(source);
                book.activeCellIndex = book.widgets.length - 1;
                cell.outputArea.model.clear();
                jupyterapp.commands.execute("notebook:run-cell");
            }};
            const output = () => last(".jp-Notebook .jp-OutputArea");
            const started = performance.now();
            {action};
            while (!({condition})) await frame();
            await frame();
            return (performance.now() - started) / 1000;
        }}"""
    )
