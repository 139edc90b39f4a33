"""Lesson 15's page, as its steps say. The runtime that it fetches is served from npm's package."""

import functools
import http.server
import json
import os
import re
import shutil
import subprocess
import tarfile
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import ortlab
from jupyterlab_driver import QUIET
from support import assert_close, weights

PAGE = Path(__file__).parents[2] / "notebooks/train_in_browser.html"


@pytest.mark.slow
def test_the_page_trains_as_a_session_does_and_its_state_comes_back(tmp_path):
    chromium, npm = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("npm")
    if not chromium or not npm:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This needs Chromium and npm.")
    address, package = re.search(r'"(https://.*/(onnxruntime-web@[\d.]+)/)', PAGE.read_text()).groups()
    subprocess.run([npm, "pack", "--silent", package], cwd=tmp_path, check=True, timeout=300)
    with tarfile.open(next(tmp_path.glob("*.tgz"))) as archive:
        archive.extractall(tmp_path, filter="data")

    def from_the_package(route):
        path = tmp_path / "package" / route.request.url.removeprefix(address)
        route.fulfill(path=path, headers={"Access-Control-Allow-Origin": "*"})

    (x, y), web = ortlab.toys.digits(), tmp_path / "web"
    model, optimizer = ortlab.toys.mlp([64, 64, 10], "relu").train_only("head.*"), ortlab.optim.SGD(0.02, 0.9)
    session, twin = (ortlab.Session(model.copy(), optimizer=optimizer) for _ in range(2))
    session.export_step(web)
    shutil.copy(PAGE, web / "index.html")
    (web / "digits.json").write_text(json.dumps({"x": x.tolist(), "y": y.tolist()}))

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=web)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        sync_playwright() as playwright,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page = playwright.chromium.launch(executable_path=chromium, args=QUIET.split()).new_page()
            page.route(f"{address}**", from_the_package)
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            page.get_by_role("button", name="Train").click()
            log = page.get_by_role("log")
            expect(log).to_contain_text(re.compile("Epoch 3|failed"), timeout=300_000)
            assert "failed" not in log.inner_text()
            with page.expect_download() as download:
                page.get_by_role("button", name="Save the state").click()
            download.value.save_as(web / download.value.suggested_filename)
        finally:
            server.shutdown()

    session.import_step(web)
    twin.fit((x, y), epochs=3, shuffle=False, progress=False)
    assert_close(weights(session.model), weights(twin.model), 1e-4)
