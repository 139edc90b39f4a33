import re
import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect

from workbench_driver import Bench

SHOWN = """from support import *
import ipywidgets
from ortlab.widgets import *
session = ortlab.Session(model := mlp())
display(Workbench(session, points(), epochs=3))
ipywidgets.HBox([ParameterTable(model), OptimizerPicker(session)])"""
LATER = "model.freeze('w1')\nsession.lr = 0.25\nsession.fit(points(), epochs=2);"


def expect_the_last_pictures(page, steps):
    pictures = page.locator(".ortlab-still")
    expect(pictures.nth(0).get_by_text(f"{steps} steps")).to_be_visible()
    expect(pictures.nth(1)).to_contain_text(re.compile(r"w1\s*frozen.*lr=0.25", re.S))
    for at in (0, 2):
        expect(pictures.nth(at).locator("img")).to_be_visible()
        assert pictures.nth(at).locator("img").evaluate("image => image.naturalWidth") > 100


def test_a_saved_notebook_shows_the_last_pictures_after_a_restart(lab):
    with lab.notebook() as notebook:
        bench, page = Bench(notebook.run(SHOWN)), notebook.page
        notebook.run(LATER)
        bench.train("5 epochs")
        expect(page.locator(".ortlab-still").first).to_contain_text("10 steps")
        expect(page.locator(".ortlab-still:visible")).to_have_count(0)
        notebook.save()
        bench.field("epochs").fill("10000000")
        bench.train("running")
        notebook.restart()
        expect(bench.status).to_contain_text("no kernel")
        expect(bench.button("Stop")).to_be_disabled()
        page.on("dialog", lambda dialog: dialog.accept())
        notebook.reopen()
        expect(page.get_by_text("Error displaying widget")).to_have_count(3)
        expect_the_last_pictures(page, 10)
        assert "widget" not in "".join(page.locator(".jp-OutputArea").all_inner_texts())


@pytest.mark.slow
def test_nbconverts_page_shows_them_with_no_network(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    cells = [nbformat.v4.new_code_cell(code) for code in (SHOWN, LATER)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "a.ipynb")
    command = [sys.executable, "-m", "nbconvert", "--to", "html", "--execute", "a.ipynb"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=180)
    with lab.offline_page() as page:
        page.goto((tmp_path / "a.html").as_uri())
        expect_the_last_pictures(page, 4)


def test_the_picture_follows_a_run_and_outlasts_a_reload(lab):
    with lab.notebook() as notebook:
        bench, page = Bench(notebook.run(SHOWN)), notebook.page
        picture = page.locator(".ortlab-still").first
        bench.train("3 epochs")
        expect(picture).to_contain_text("6 steps")
        notebook.save()
        notebook.reopen()
        bench.field("epochs").fill("10000000")
        bench.train("running")
        expect(picture).to_contain_text(re.compile(r"\d\d+ steps"), timeout=12_000)
        notebook.save()
        bench.button("Stop").click()
        path = lab.folder / page.evaluate("jupyterapp.shell.currentWidget.context.path")
        stored = nbformat.read(path, 4).cells[-1].outputs[0].data["text/html"]
        assert re.search(r"\d\d+ steps.*<img", stored, re.S)


def test_results_say_that_they_wait_while_a_cell_runs(lab):
    with lab.notebook() as notebook:
        bench = Bench(notebook.run(SHOWN))
        notebook.begin("import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)")
        bench.tab("Results")
        expect(bench.find(".ortlab-results")).to_contain_text("once no cell is running")
        (lab.folder / "go").touch()
        expect(bench.find(".scores")).to_contain_text("accuracy")
