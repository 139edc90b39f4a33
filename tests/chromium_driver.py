"""Chromium from PATH, and a folder served to it on loopback."""

import contextlib
import functools
import http.server
import os
import shutil
import subprocess
import tarfile
import threading

import pytest
from playwright.sync_api import sync_playwright

_QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
_open = []


def program(*names):
    """The first of these on PATH. Without one, the test is skipped, except in CI."""
    found = next(filter(None, map(shutil.which, names)), None)
    return found or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH.")


@contextlib.contextmanager
def browser():
    """A thread can have only one Playwright, so a browser that is open already is shared."""
    if _open:
        yield _open[0]
        return
    path = program("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        _open.append(playwright.chromium.launch(executable_path=path, args=_QUIET.split()))
        try:
            yield _open[0]
        finally:
            _open.pop().close()


@contextlib.contextmanager
def served(folder):
    """Gives an empty page, and the folder's address."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with (
        browser() as chromium,
        chromium.new_page() as page,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield page, f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def unpack_from_npm(package, folder):
    """Into `folder / "package"`."""
    subprocess.run([program("npm"), "pack", "--silent", package], cwd=folder, check=True, timeout=300)
    with tarfile.open(next(folder.glob("*.tgz"))) as archive:
        archive.extractall(folder, filter="data")
