"""Other front ends than JupyterLab, each on a server of its own on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat

from jupyterlab_driver import KERNEL


@contextlib.contextmanager
def serving(folder, module, *arguments, packages=None):
    """Runs `python -m module`, and gives its address. Those in the folder `packages` come first."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    home = folder.parent / f"{folder.name}-home"
    home.mkdir()
    paths = [*([str(packages)] if packages else []), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),  # matplotlib is slow to list the fonts again.
        "MARIMO_SERVER_SKIP_UPDATE_CHECK": "1",
        "PYTHONPATH": os.pathsep.join(paths),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    if packages:
        environment["JUPYTER_PATH"] = str(packages / "share/jupyter")
    command = [sys.executable, "-m", module, *arguments, f"--port={port}"]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/"
    finally:
        server.terminate()
        server.wait(60)


def voila(folder, code, packages=None):
    cells = [nbformat.v4.new_code_cell(code)]
    nbformat.write(nbformat.v4.new_notebook(metadata=KERNEL, cells=cells), folder / "app.ipynb")
    return serving(
        folder,
        "voila",
        "app.ipynb",
        "--no-browser",
        "--Voila.ip=127.0.0.1",
        "--show_tracebacks=True",
        packages=packages,
    )


def marimo(folder, *cells):
    """Each cell is lines of code. What they define is seen by the later ones."""
    bodies = ("@app.cell\ndef _():\n" + "".join(f"    {line}\n" for line in cell) for cell in cells)
    (folder / "app.py").write_text("import marimo\n\napp = marimo.App()\n\n" + "\n".join(bodies))
    return serving(folder, "marimo", "run", "app.py", "--headless", "--host=127.0.0.1")
