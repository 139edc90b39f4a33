import itertools
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

from support import run_plain

pytestmark = pytest.mark.slow

IMPORTS = "import ipywidgets, numpy as np, ortlab\nfrom ortlab.widgets import Playground\n"


@pytest.fixture(scope="module")
def opened(lab):
    with lab.notebook() as notebook:
        yield notebook


@pytest.fixture
def notebook(opened):
    """One kernel serves all tests, since it takes longer to start than most of them take to run."""
    opened.run(IMPORTS)
    yield opened
    opened.command("notebook:clear-all-cell-outputs")
    errors, opened.errors[:] = list(opened.errors), []
    assert not errors


def field(shown, label):
    return shown.get_by_label(label, exact=True)


def button(shown, name):
    return shown.get_by_role("button", name=name, exact=True)


def enter(field, text):
    field.fill(text), field.press("Enter")


def stroke(shown, *places):
    """Places are shares of the picture's side, from its top left. A single one is a click."""
    sheet, mouse = shown.get_by_role("img", name="Decision surface"), shown.page.mouse
    sheet.scroll_into_view_if_needed()
    box = sheet.bounding_box()
    for at, (across, down) in enumerate(places):
        mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
        if not at:
            mouse.down()
    mouse.up()


def downloaded(control):
    with control.page.expect_download() as download:
        control.click()
    return download.value.path()


def train_until(shown, accuracy):
    button(shown, "Start").click()
    expect(shown.locator(".score")).to_have_attribute("data-accuracy", re.compile(accuracy), timeout=90_000)
    button(shown, "Stop").click()
    expect(shown.get_by_role("status")).to_contain_text("stopped")


def test_a_data_set_is_drawn_from_nothing_learned_and_exported(notebook, tmp_path):
    shown = notebook.run("drawn = Playground('empty', speed=1000)\ndrawn")
    dots = shown.locator(".points circle")
    expect(button(shown, "Start")).to_be_disabled()
    button(shown, "Draw orange").click()  # It is in hand already, and stays so.
    for at in range(8):
        stroke(shown, (0.1 + at / 10, 0.03))
    expect(dots).to_have_count(8)

    button(shown, "Eraser").click()
    stroke(shown, (0.1, 0.03), (0.32, 0.03))
    expect(dots).to_have_count(5)
    button(shown, "Clear").click()
    expect(dots).to_have_count(0)
    button(shown, "Undo").click()
    expect(dots).to_have_count(5)
    notebook.page.keyboard.press("Control+z")
    expect(dots).to_have_count(8)

    for colour, top in (("orange", 0.05), ("blue", 0.4), ("green", 0.75)):
        if colour != "orange":  # Clear has taken up the first pen again.
            button(shown, f"Draw {colour}").click()
        for down in np.linspace(top, top + 0.2, 4):
            stroke(shown, (0.02, down), (0.98, down + 0.01), (0.02, down + 0.02), (0.98, down + 0.03))
    expect(shown.locator(".fresh > *")).to_have_count(0)
    count = dots.count()
    assert count > 1100

    field(shown, "data").select_option("moons")
    expect(dots).to_have_count(500)
    stroke(shown, (0.5, 0.5))
    expect(field(shown, "data")).to_have_value("own 2")
    field(shown, "data").select_option("own")
    expect(dots).to_have_count(count)

    train_until(shown, r"^(1|0\.9[89])")
    network = tmp_path / "clicked.onnx"
    network.write_bytes(downloaded(button(shown, "Download ONNX")).read_bytes())
    shown.get_by_text("Code", exact=True).click()
    expect(shown.get_by_label("Python")).to_contain_text("session.stop()")
    script = downloaded(button(shown, "Download")).read_text()
    (tmp_path / "script.py").write_text(f"{script}model.save('scripted.onnx')\nnp.save('x.npy', x)")
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    x = np.load(tmp_path / "x.npy")
    assert len(x) == count
    np.testing.assert_array_equal(run_plain(tmp_path / "scripted.onnx", x=x), run_plain(network, x=x))
    assert run_plain(network, x=np.float32([[0, 2.2], [0, 0], [0, -2.2]]))[0].argmax(1).tolist() == [0, 1, 2]


def test_the_spiral_is_separated_and_a_new_network_disturbs_nothing(notebook):
    shown = notebook.run("playground = Playground(hide=['seed'], speed=1000)\nplayground")
    field(shown, "data").select_option("spiral")
    expect(shown.get_by_label("seed")).to_have_count(0)
    shown.get_by_text("Code", exact=True).click()
    enter(field(shown, "layers"), "3")
    expect(shown.get_by_label("Python")).to_contain_text("ortlab.toys.mlp([2, 6, 6, 6, 2]")
    expect(shown.get_by_label("Python")).to_be_visible()
    expect(field(shown, "layers")).to_be_focused()

    surface = shown.locator(".surface canvas")
    before = surface.evaluate("canvas => canvas.toDataURL()")
    field(shown, "width").fill("8")  # With no Enter: the click on Start both ends the typing and starts.
    train_until(shown, r"^(1|0\.9[89])")
    expect(shown.locator(".neuron")).to_have_count(3 * 8)
    assert surface.evaluate("canvas => canvas.toDataURL()") != before
    fresh = "ortlab.toys.points('spiral', seed=9)"
    assert float(notebook.value(f"playground.session.evaluate({fresh})['accuracy']")) > 0.95
    network = onnx.load(downloaded(button(shown, "Download ONNX")), "protobuf")
    assert [node.op_type for node in network.graph.node].count("Gemm") == 4


def test_each_control_acts_and_explains_itself(notebook):
    shown = notebook.run("playground = Playground(layers=1, width=2)\nplayground")
    for name in ("Feature x1*x2", "Feature x1", "Add a neuron to layer 1"):
        button(shown, name).click()
    expect(field(shown, "width")).to_have_value("3")
    for label, text in (("width", "1, 3"), ("L1", "0.01"), ("L2", "1e-3"), ("held-out share", "0.5")):
        enter(field(shown, label), text)
    expect(shown.locator(".points .held-out")).to_have_count(250)
    field(shown, "task").select_option("regression")
    expect(shown.locator(".score")).to_contain_text("held-out error")
    expect(shown.locator(".scale")).to_have_text("-11")
    settings = "[playground.settings[name] for name in ('data', 'features', 'width', 'l1', 'l2')]"
    assert notebook.value(settings) == "['plane', ('x2', 'x1*x2'), (1, 3), 0.01, 0.001]"

    weight = float(notebook.value("playground.session.model.parameters['hidden2.weight'].value[1, 0]"))
    shown.locator(".network").scroll_into_view_if_needed()
    left, right = (shown.locator(".neuron").nth(at).bounding_box() for at in (0, 2))
    notebook.page.mouse.move((left["x"] + left["width"] + right["x"]) / 2, left["y"] + left["height"] / 2)
    expect(shown.locator(".network .tip")).to_have_text(f"hidden2.weight[1, 0] = {weight:.3g}")

    unexplained = "all => all.filter((each) => !each.closest('[data-help]')).length"
    assert not shown.locator(".ortlab-playground :is(button, input, select):visible").evaluate_all(
        unexplained
    )
    field(shown, "L2").hover()
    expect(shown.locator(".help")).to_contain_text("penalty on large weights")
    enter(field(shown, "learning rate"), "-1")
    expect(shown.locator(".ortlab-playground > .error")).to_contain_text("learning rate must")
    expect(field(shown, "learning rate")).to_have_attribute("aria-invalid", "true")


def test_many_points_in_real_units_are_shown_and_learned_until_the_run_diverges(notebook):
    shown = notebook.run(
        """y = np.arange(4000) % 2
x = (np.random.default_rng(0).normal(size=(4000, 2)) + 9 * y[:, None]) * [2000, 1e-3] + [50_000, 0]
Playground((x, y), activation="linear", optimizer="SGD", lr=0.1, batch_size=400)"""
    )
    expect(shown.locator(".score")).to_contain_text("2,000 shown of 4,000 points")
    fills = shown.locator(".points circle").evaluate_all("all => all.map((each) => each.style.fill)")
    assert np.unique(fills, return_counts=True)[1].tolist() == [1000, 1000]
    expect(shown.locator(".tick.across", has_text="60000")).to_be_visible()
    train_until(shown, "^1")

    shown.locator(".lines").hover()
    for width in (800, 950, 1100, 1280):
        notebook.page.set_viewport_size({"width": width, "height": 1300})
        notebook.page.evaluate(
            "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )
        boxes = shown.locator(".help, .score > *, .scale, .tools, .surface, .network").evaluate_all(
            "all => all.map((each) => each.getBoundingClientRect().toJSON())"
        )
        for a, b in itertools.combinations(boxes, 2):
            assert (
                max(a["x"] - b["right"], b["x"] - a["right"], a["y"] - b["bottom"], b["y"] - a["bottom"]) >= 0
            )

    enter(field(shown, "learning rate"), "1e30")
    button(shown, "Start").click()
    expect(shown.locator(".ortlab-controls")).to_contain_text("Lower the learning rate, and Reset")
    expect(shown.locator(".score")).to_have_text(re.compile("points ?diverged$"))
    button(shown, "Reset").click()
    expect(shown.locator(".score")).to_contain_text("held-out accuracy")


def test_a_run_that_diverged_before_it_was_shown_says_so(notebook):
    shown = notebook.run("Playground(activation='linear', optimizer='SGD', lr=1e30).start()")
    expect(shown.locator(".score")).to_contain_text("diverged")
    notebook.value("1")  # By now the kernel has heard that the page shows it.
    expect(shown.locator(".ortlab-controls")).to_contain_text("Training diverged")


def test_playgrounds_in_a_box_stop_when_their_cell_runs_again_or_is_cleared(notebook):
    # One small step a second, so that a busy machine's browser keeps up with three runs.
    notebook.run("slow = dict(layers=0, speed=1, batch_size=500, hide=['curves', 'neurons', 'settings'])")
    other = notebook.run("made = [Playground(**slow).start()]\nmade[0]")
    shown = notebook.run("made += [Playground(**slow).start() for _ in 'ab']\nipywidgets.HBox(made[-2:])")
    cell, statuses = notebook.page.locator(".jp-Cell").count() - 1, "*[each.session.status for each in made]"
    expect(shown.get_by_role("status")).to_contain_text(["running"] * 2)
    notebook.rerun(cell)
    assert notebook.value(statuses) == "running stopped stopped running running"
    expect(shown.get_by_role("status")).to_contain_text(["running"] * 2)
    notebook.page.evaluate("(at) => { jupyterapp.shell.currentWidget.content.activeCellIndex = at; }", cell)
    notebook.command("notebook:clear-cell-output")
    expect(shown.get_by_role("status")).to_have_count(0)
    notebook.run("[each.session.wait(30) for each in made[1:]];")
    assert notebook.value(statuses) == "running stopped stopped stopped stopped"
    expect(other.get_by_role("status")).to_contain_text("running")


def test_a_sweeps_table_sorts_at_a_click(notebook):
    shown = notebook.run(
        """choices = dict(zip(["wild", "<b>still", "good"], map(ortlab.optim.SGD, [1e38, 0, 0.5])))
model, data = ortlab.toys.mlp([2, 4, 2], "linear"), ortlab.toys.points("blobs")
ortlab.sweep(model, data, optimizers=choices, seeds=3, progress=False)"""
    )
    names = shown.locator("tbody td:first-child")
    expect(names).to_have_text(["good (best)", "<b>still", "wild"])
    expect(shown).to_contain_text("beyond the seeds' spread")
    shown.locator("th", has_text="loss").click()
    expect(names).to_have_text(["<b>still", "good (best)", "wild"])
    shown.locator("th", has_text="Choice").click()
    expect(names).to_have_text(["wild", "<b>still", "good (best)"])


def test_nothing_can_be_drawn_after_a_restart(notebook):
    shown = notebook.run("Playground('empty')")
    expect(shown.locator(".invitation")).to_be_visible()
    box = shown.locator(".surface").bounding_box()
    notebook.restart()
    expect(shown.locator(".ortlab-controls")).to_contain_text("Run the cell again")
    notebook.page.mouse.click(box["x"] + 150, box["y"] + 150)
    expect(shown.locator(".fresh circle")).to_have_count(0)


def test_a_setup_is_chosen_and_features_stay_without_the_neurons(notebook):
    shown = notebook.run("Playground(hide=['neurons', 'L2'])")
    field(shown, "setup").select_option("good features")
    expect(shown.locator(".lesson")).to_contain_text("two squares")
    expect(field(shown, "layers")).to_have_value("0")
    button(shown, "Feature x1").click()
    expect(button(shown, "Feature x1")).to_have_attribute("aria-pressed", "true")
    expect(shown.locator(".lesson")).to_contain_text("two squares")
    expect(shown.locator(".neuron, [name=l2]")).to_have_count(0)
