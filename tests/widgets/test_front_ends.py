"""Training by clicks outside JupyterLab in Chromium: other servers, another browser, and older ipywidgets."""

import contextlib
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import ortlab
import server_driver
from chromium_driver import browser
from firefox_driver import firefox
from jupyterlab_driver import IDLE
from widgets.clicking import write_points
from workbench_driver import Bench

pytestmark = pytest.mark.slow
EMPTY = "import ortlab\nortlab.widgets.Workbench()"


@contextlib.contextmanager
def page_at(address):
    with browser() as chromium, chromium.new_page(viewport={"width": 1100, "height": 1300}) as page:
        page.set_default_timeout(90_000)
        page.goto(address)
        yield page


def train_the_digits(page):
    bench = Bench(page.locator(".ortlab-workbench"))
    bench.button("Try the digits example").click()
    bench.button("Use this data").click()
    bench.enter("epochs", "3")
    bench.train("finished · 3 epochs")
    expect(bench.find(".panels path.training").first).to_be_attached()
    bench.tab("Results")
    expect(bench.find(".ortlab-results")).to_contain_text("accuracy 9", timeout=90_000)
    expect(page.locator(".ortlab-still:visible")).to_have_count(0)


def test_notebook_7(lab):
    pytest.importorskip("notebook")
    with page_at(lab.address_of("notebooks", EMPTY)) as page:
        page.get_by_text("Python 3 (ipykernel)").first.wait_for()
        page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]").wait_for(state="attached")
        page.locator(".jp-Cell .cm-content").press("Shift+Enter")
        train_the_digits(page)


def test_a_visitor_of_voila_stays_inside_its_folder(tmp_path):
    served, private = tmp_path / "served", tmp_path / "private"
    served.mkdir(), private.mkdir(), write_points(served)
    (private / "pay.csv").write_text("name,salary\nann,123456\nbob,200\n")
    (served / "link").symlink_to(private)
    code = f"import ortlab\nsalaries = ortlab.toys.points('blobs')\n{EMPTY}"
    with server_driver.voila(served, code) as address, page_at(address) as page:
        bench = Bench(page.locator(".ortlab-workbench"))
        expect(bench.field("Files").get_by_role("button")).to_have_text(
            ["narrow.onnx", "points.csv", "wide.onnx"], timeout=90_000
        )
        expect(bench.field("Variables")).to_have_count(0)
        for path in (str(private / "pay.csv"), "../private/pay.csv", "link/pay.csv"):
            bench.enter("Path", path)
            expect(bench.find(".ortlab-setup").get_by_role("alert")).to_contain_text(f"'{path[:40]}")
            expect(bench.find(".ortlab-setup").get_by_role("alert")).to_contain_text("is outside")
        for name in ("points.csv", "Make a model for this table"):
            bench.button(name).click()
        bench.train()
        bench.tab("Save")
        for name, answer in (
            ("../private/x", "is outside"),
            ("link/x", "link/x.onnx' is outside"),
            ("wide", "replaces no file"),
            ("mine", "✓ Saved"),
        ):
            bench.field("name").fill(name)
            bench.button("Save").click()
            expect(bench.find(".ortlab-save")).to_contain_text(answer)
        assert "123456" not in page.content()
    assert ortlab.load(served / "mine.onnx").classes == ["a", "b", "c"]
    assert [path.name for path in private.iterdir()] == ["pay.csv"]


def test_marimo(tmp_path):
    cells = ["import ortlab"], ["ortlab.widgets.Workbench()"], ["ortlab.widgets.Playground('blobs')"]
    with server_driver.marimo(tmp_path, *cells) as address, page_at(address) as page:
        train_the_digits(page)
        playground = Bench(page.locator(".ortlab-host:has(.ortlab-playground)"))
        playground.button("Step").click()
        expect(playground.status).to_contain_text("1 step")


def test_ipywidgets_7_and_a_box(tmp_path_factory):
    packages, folder = tmp_path_factory.mktemp("packages"), tmp_path_factory.mktemp("served")
    wanted = ["ipywidgets==7.7.5", "jupyterlab_widgets==1.1.11", "ipython_genutils"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", packages, *wanted], check=True
    )
    code = (
        "import ipywidgets, ortlab\ndisplay(ortlab.widgets.Playground())\n"
        "ipywidgets.HBox([ipywidgets.Label(ipywidgets.__version__), ortlab.widgets.Workbench()])"
    )
    with server_driver.voila(folder, code, packages) as address, page_at(address) as page:
        train_the_digits(page)
        expect(page.get_by_text("7.7.5")).to_be_visible()
        expect(page.locator(".ortlab-playground")).to_be_visible()


def test_firefox(lab, tmp_path):
    with firefox(tmp_path) as page:
        page.goto(lab.address_of("lab/tree", EMPTY))
        page.wait_for(IDLE)
        page.wait_for("jupyterapp.commands.execute('notebook:run-all-cells').then(() => true)")
        for name in ("Try the digits example", "Use this data", "Start"):
            page.click(name)
        page.find(".ortlab-controls", "finished · 10 epochs")
        page.find(".panels path.training", "")
        page.click("Results")
        page.find(".ortlab-results [data-side=now]", "accuracy 9")
