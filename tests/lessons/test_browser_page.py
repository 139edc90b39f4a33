"""Lesson 15's page, as its steps say. The runtime that it fetches is served from npm's package."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import ortlab
from chromium_driver import served, unpack_from_npm
from support import assert_close, weights

PAGE = Path(__file__).parents[2] / "notebooks/train_in_browser.html"


@pytest.mark.slow
def test_the_page_trains_as_a_session_does_and_its_state_comes_back(tmp_path):
    address, package = re.search(r'"(https://.*/(onnxruntime-web@[\d.]+)/)', PAGE.read_text()).groups()
    unpack_from_npm(package, tmp_path)

    def from_the_package(route):
        path = tmp_path / "package" / route.request.url.removeprefix(address)
        route.fulfill(path=path, headers={"Access-Control-Allow-Origin": "*"})

    (x, y), web = ortlab.toys.digits(), tmp_path / "web"
    model, optimizer = ortlab.toys.mlp([64, 64, 10], "relu").train_only("head.*"), ortlab.optim.SGD(0.02, 0.9)
    session, twin = (ortlab.Session(model.copy(), optimizer=optimizer) for _ in range(2))
    session.export_step(web)
    shutil.copy(PAGE, web / "index.html")
    (web / "digits.json").write_text(json.dumps({"x": x.tolist(), "y": y.tolist()}))

    with served(web) as (page, home):
        page.route(f"{address}**", from_the_package)
        page.goto(home)
        page.get_by_role("button", name="Train").click()
        log = page.get_by_role("log")
        expect(log).to_contain_text(re.compile("Epoch 3|failed"), timeout=300_000)
        assert "failed" not in log.inner_text()
        with page.expect_download() as download:
            page.get_by_role("button", name="Save the state").click()
        download.value.save_as(web / download.value.suggested_filename)

    session.import_step(web)
    twin.fit((x, y), epochs=3, shuffle=False, progress=False)
    assert_close(weights(session.model), weights(twin.model), 1e-4)
