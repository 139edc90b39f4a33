"""From an empty Workbench to a saved file, by clicks alone; and the faults that users met on the way."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image
from playwright.sync_api import expect

import ortlab
from support import assert_same, graph, mlp_graph, normal, points, run_plain, weights
from workbench_driver import Bench


@pytest.fixture(scope="module")
def shared(lab):
    with lab.notebook(viewport={"width": 1280, "height": 1800}) as notebook:
        notebook.run("from support import *\nfrom ortlab.widgets import *\nimport time")
        yield notebook


@pytest.fixture
def notebook(shared):
    yield shared
    shared.run("bench.session.stop(); bench.close()")
    shared.command("notebook:clear-all-cell-outputs")
    assert not shared.errors


def opened(notebook, arguments="points(), epochs=2", before="", model="mlp()"):
    code = f"model = {model}\nsession = ortlab.Session(model)\n{before}\n"
    return Bench(notebook.run(f"{code}bench = Workbench(session, {arguments})\nbench"))


def weights_from_script(path):
    """In a new process, and in another folder than the notebook's."""
    code = f"import runpy; runpy.run_path({str(path)!r})['model'].save('again.onnx')"
    subprocess.run([sys.executable, "-c", code], cwd=path.parent, check=True, timeout=120)
    return weights(ortlab.load(path.parent / "again.onnx"))


def test_from_a_csv_file(notebook, lab, tmp_path):
    (x, y), names = points(200), np.array(["<b>ash</b>", "elm", "oak"])
    rows = [
        ";".join([name, *(f"{value:.6f}".replace(".", ",") for value in row)])
        for row, name in zip(x, names[y], strict=True)
    ]
    (lab.folder / "trees.csv").write_text("\n".join(["Survey", "tree;a;b;c;d", *rows]))
    onnx.save(mlp_graph(), tmp_path / "net.onnx")
    bench = Bench(notebook.run("bench = Workbench()\nbench"))
    bench.find("input[type=file]").set_input_files(tmp_path / "net.onnx")
    bench.button("trees.csv").click()
    expect(bench.field("Target")).to_have_value("tree")
    expect(bench.find(".summary")).to_contain_text("3 classes: <b>ash</b>")
    bench.field("Held out").fill("25")
    bench.button("Use this data").click()
    expect(bench.find(".ortlab-loss")).to_contain_text("150 samples, and 50 held out")
    bench.train()
    bench.button("Reset").click()
    bench.button("Find a rate").click()
    bench.button(re.compile(r"Use \d")).click()
    expect(bench.field("lr")).not_to_have_value("0.001")
    bench.train()
    expect(bench.find(".earlier path.training").first).to_be_attached()
    bench.button("Return to run 1").click()
    expect(bench.find(".ortlab-controls")).to_contain_text("has the weights of run 1")
    bench.enter("Name of run 2", "found rate")
    bench.button("Return to found rate").click()
    expect(bench.find(".ortlab-controls")).to_contain_text("has the weights of found rate")

    bench.tab("Results")
    expect(bench.find("[data-side=before]")).to_contain_text("Before training")
    count = (cell := bench.button("True elm, predicted elm")).inner_text()
    cell.click()
    expect(bench.find("[data-side=now]")).to_contain_text(
        re.compile(f"True elm, predicted elm: (24 of )?{count}")
    )
    expect(bench.find("[data-side=now] .samples tr").first).to_contain_text(re.compile("elm → elma .*, d "))

    bench.tab("Save")
    (lab.folder / "tuned.onnx").write_text("precious")
    for name in ("Session", "History"):
        bench.field(name).check()
    bench.button("Save").click()
    expect(bench.button("Overwrite")).to_be_visible()
    assert (lab.folder / "tuned.onnx").read_text() == "precious" and not (
        lab.folder / "tuned.ortlab"
    ).exists()
    bench.button("Overwrite").click()
    expect(bench.find(".ortlab-save")).to_contain_text("tuned-history.csv, of found rate")
    assert np.mean(run_plain(lab.folder / "tuned.onnx", x=x)[0].argmax(1) == y) > 0.9
    bench.download_script(tmp_path / "training.py")
    assert_same(
        weights_from_script(tmp_path / "training.py"), weights(ortlab.load(lab.folder / "tuned.onnx"))
    )

    bench.button("Change the model").click()
    bench.button("Use a model file").click()
    bench.button("tuned.ortlab").click()
    bench.button("Use this data").click()
    bench.tab("Results")
    expect(bench.find(".scores").last).to_contain_text(re.compile(r"accuracy (9|100)"))


CONVOLUTIONS = """g (float[n, 3, 8, 8] x) => (float[n, 2] logits) {
    c = Conv(x, conv, shift)  r = Relu(c)  p = GlobalAveragePool(r)
    f = Flatten(p)  logits = Gemm(f, w, b) }"""


def convolutional():
    return graph(CONVOLUTIONS, conv=normal(8, 3, 3, 3) / 5, shift=normal(8) / 9, w=normal(8, 2), b=normal(2))


def test_from_a_folder_of_images(notebook, lab, tmp_path):
    random, colours = np.random.default_rng(0), {"blue": 2, "green": 1, "red": 0}
    for name, channel in colours.items():
        (folder := lab.folder / "photos" / name).mkdir(parents=True)
        for at in range(10):
            pixels = random.integers(90, size=(12 + at, 16, 3)) + 160 * np.eye(3)[channel]
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{at}.jpg")
    onnx.save(convolutional(), lab.folder / "vision.onnx")
    bench = Bench(notebook.run("bench = Workbench()\nbench"))
    bench.button("vision.onnx").click()
    bench.button("Use the images in photos").click()
    expect(bench.find(".gallery img")).to_have_count(10)
    bench.field("Normalizing").select_option("-1..1")
    bench.button("Use this data").click()
    expect(bench.find(".ortlab-loss")).to_contain_text("The target has 3 classes, but the model gives 2")
    bench.button("Give it a new head for 3 classes").click()
    expect(bench.find(".ortlab-loss .misfit")).to_be_hidden()
    bench.field("lr").fill("0.05")
    bench.train()
    bench.tab("Results")
    expect(bench.find("[data-side=now]")).to_contain_text("accuracy 100%")
    expect(bench.find("[data-side=now] .gallery img")).to_have_count(6)
    bench.tab("Save")
    bench.field("name").fill("out/colours")
    bench.button("Save").click()
    expect(bench.find(".ortlab-save")).to_contain_text("✓ Saved")
    pure = np.broadcast_to(np.eye(3, dtype=np.float32)[::-1, :, None, None] * 1.3 - 0.65, (3, 3, 8, 8))
    saved = lab.folder / "out/colours.onnx"
    assert run_plain(saved, x=pure.copy())[0].argmax(1).tolist() == [
        0,
        1,
        2,
    ]
    bench.download_script(tmp_path / "training.py")
    assert_same(weights_from_script(tmp_path / "training.py"), weights(ortlab.load(saved)))
    bench.button("Change the data").click()
    expect(bench.field("Normalizing")).to_have_value("-1..1")


def test_variables_a_regression_and_a_dead_layer(notebook):
    bench = Bench(
        notebook.run(
            """net = ortlab.toys.mlp([4, 20, 1], "relu")
net.parameters["hidden1.bias"].value -= 50
rows, prices = normal(60, 4), normal(60)
bench = Workbench()
bench"""
        )
    )
    for name in ("net", "rows", "Use this data"):
        bench.button(name).click()
    expect(bench.field("Loss")).to_have_value("mse")
    bench.field("Loss").select_option("huber")
    bench.train()
    assert notebook.value("type(bench.session.loss).__name__") == "Huber"
    bench.tab("Results")
    expect(bench.find("[data-side=now] .scatter circle")).to_have_count(12)
    bench.tab("Health")
    expect(bench.find(".problem")).to_contain_text("'/hidden1/Relu', after '/hidden1/Gemm', is dead")
    expect(bench.find(".ortlab-graph .flagged")).to_contain_text("dead")


def test_too_few_classes_lead_to_the_new_head(notebook):
    bench = opened(notebook, "(points()[0], np.arange(48) % 10), epochs=1")
    expect(bench.find(".ortlab-loss")).to_contain_text("The target has 10 classes, but the model gives 3")
    bench.button("Replace the head").click()
    bench.train()
    bench.button("Bring back the original model").click()
    expect(bench.button("Give it a new head for 10 classes")).to_be_visible()


def test_the_script_of_a_cells_fit_runs_with_its_library(notebook, lab, build_library, tmp_path):
    text = "g (float[n, 4] x) => (float[n, 3] y) { c = ortlab.test.Cube(x)  y = MatMul(c, w) }"
    register = f"library = ortlab.extensions.register({str(build_library('cube'))!r})\nx, y = points()"
    notebook.run(register)
    bench = opened(
        notebook, "(x, y), validation=points(9)", model=f"ortlab.load(graph({text!r}, w=normal(4, 3)))"
    )
    notebook.run("session.reset()\nsession.fit((x, y), (x[:5], y[:5]), epochs=12)\nmodel.save('cubes.onnx')")
    bench.download_script(script := tmp_path / "training.py")
    expect(bench.field("Python")).to_contain_text("session.fit(data, validation_2, epochs=12")
    notebook.run("ortlab.extensions.remove(library)")
    script.write_text(script.read_text() + "model.save('again.onnx')")
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "again.onnx").read_bytes() == (lab.folder / "cubes.onnx").read_bytes()


def test_a_clicked_schedule_starts_now_and_spans_each_run(notebook):
    bench = opened(notebook, "points(), epochs=20", "session.fit(points(), epochs=645, progress=False)")
    bench.field("Schedule").select_option("Cosine")
    expect(bench.find(".preview")).to_contain_text("Now at update 1,290. Peak 0.001, and 0 at 1,330")
    for steps in ("1,330", "1,370"):
        bench.train(f"{steps} steps")
        assert notebook.value("session.history.lr[-40], 0 < session.history.lr[-1] < 1e-5") == "0.001 True"
    bench.button("Reset").click()
    expect(bench.field("start")).to_have_value("0")


def test_divergence_a_second_run_of_the_cell_and_errors_that_go(notebook):
    notebook.run("model = mlp()\nfirst = weights(model)")
    bench = opened(
        notebook, "points(), epochs=50", "session.optimizer = ortlab.optim.SGD(1e9)", model="model"
    )
    cell = notebook.page.locator(".jp-Notebook .jp-Cell").count() - 1
    bench.train("failed")
    expect(bench.error).to_contain_text("diverged")
    notebook.rerun(cell)
    expect(bench.find(".ortlab-controls")).to_contain_text("The last run diverged")
    bench.button("Reset").click()
    expect(bench.button("Reset")).to_be_disabled()
    assert notebook.value("assert_same(weights(model), first)") == "None"
    bench.train("failed")
    bench.button("Reset").click()
    expect(bench.error).to_be_empty()

    bench.enter("lr", "0.01")
    bench.button("None").click()
    bench.button("Start").click()
    expect(bench.error).to_contain_text("Nothing is trainable")
    bench.button("All").click()
    expect(bench.error).to_be_empty()
    bench.button("Start").dblclick()
    expect(bench.status).to_contain_text("finished")
    assert notebook.value("len(session.wait().epochs)") == "50"
    expect(bench.error).to_be_empty()


def test_a_missing_operator_and_a_very_long_library_name(notebook, build_library):
    text = "g (float[n, 4] x) => (float[n, 3] y) { c = ortlab.test.Cube(x)  y = MatMul(c, w) }"
    bench = opened(notebook, model=f"ortlab.load(graph({text!r}, w=normal(4, 3)))")
    bench.button("Start").click()
    expect(bench.error).to_contain_text("Cube")
    bench.enter("Library", "x" * 5000)
    expect(bench.find(".ortlab-extensions").get_by_role("alert")).to_contain_text("There is no file")
    bench.enter("Library", str(build_library("cube")))
    expect(bench.error).to_be_empty()
    bench.button(re.compile("Remove .*cube")).click()
    expect(bench.find(".ortlab-extensions")).to_contain_text("Missing")


def test_the_buttons_rest_while_a_cell_trains(notebook, lab):
    bench = opened(notebook, before="session.fit(points(), progress=False)")
    waiting = "import pathlib\ndef until(name):\n    while not pathlib.Path(name).exists(): time.sleep(0.05)"
    notebook.run(waiting)
    expect(bench.button("Reset")).to_be_enabled()
    notebook.begin(
        "until('clicked')\nsession.fit(points(), callbacks=lambda _: until('seen'), progress=False);"
    )
    bench.button("Reset").click()
    (lab.folder / "clicked").touch()
    expect(bench.find(".ortlab-controls")).to_contain_text("interrupt the kernel")
    for name in ("Start", "Pause", "Step", "Stop", "Reset"):
        expect(bench.button(name)).to_be_disabled()
    (lab.folder / "seen").touch()
    expect(bench.find(".ortlab-controls")).to_contain_text("so it was left out")
    assert notebook.value("len(session.history.epochs)") == "2"


def test_the_settings_of_a_run(notebook):
    stop = "callbacks=lambda session: len(session.history.epochs) == 55 and session.stop()"
    bench = opened(notebook, f"[points()], {stop}")
    expect(bench.field("batch size")).to_be_disabled()
    for text in ("0", "2.5", ""):
        bench.field("epochs").fill(text)
        bench.button("Start").click()
        expect(bench.error).to_contain_text(f"at least 1, not {text or 'nothing'}.")
    bench.field("epochs").fill("100")
    bench.field("lr").fill("fast")
    bench.button("Start").click()
    expect(bench.error).to_contain_text("Mend the optimizer's lr first")
    expect(bench.status).to_have_text("ready")
    bench.field("lr").fill("0,02")
    bench.train("stopped · 55 epochs")
    bench.train("finished · 100 epochs")
    assert notebook.value("set(session.history.lr)") == "{0.02}"


def test_a_head_and_adapters_in_either_order(notebook):
    notebook.run("from widgets.test_whole_job_in_browser import convolutional")
    bench = opened(notebook, "(normal(6, 3, 8, 8), np.arange(6) % 2)", model="ortlab.load(convolutional())")
    tuner = bench.find(".ortlab-tuner")
    bench.tab("Fine-tune")
    bench.button("Replace the head").click(), bench.button("Add adapters").click()
    expect(tuner.get_by_role("status")).to_contain_text(re.compile("A new head.*1 adapter"))
    bench.button("Bring back the original model").click()
    expect(tuner.get_by_role("status")).to_be_empty()
    bench.button("Add adapters").click()
    expect(tuner.get_by_role("status")).to_have_text("✓ 2 adapters")
    bench.button("Replace the head").click()
    expect(tuner).to_contain_text("went with the old head")
    expect(tuner.get_by_role("status")).to_contain_text("✓ 1 adapter")


def test_marks_typed_settings_patterns_and_a_narrow_page(notebook):
    bench = opened(notebook, "points(), epochs=10**7")
    notebook.begin("time.sleep(1)")  # So the answer to 5 comes while the next value is being typed.
    bench.enter("weight_decay", "0,01"), bench.enter("clip_norm", "5"), bench.field("clip_norm").fill("off")
    expect(bench.find(".ortlab-picker code")).to_contain_text("clip_norm=5")
    expect(bench.field("clip_norm")).to_have_value("off")
    bench.field("clip_norm").press("Enter")
    for at, change in enumerate(
        [
            lambda: None,
            lambda: bench.field("Optimizer").select_option("SGD"),
            lambda: bench.enter("lr", "0.1"),
        ],
        1,
    ):
        change()
        bench.button("Step").click()
        expect(bench.status).to_contain_text(f" {at} step")
    expect(bench.find(".ortlab-picker code")).to_contain_text("SGD(lr=0.1, weight_decay=0.01)")
    expect(bench.find(".changes")).to_have_text("1 SGD 0.001 (step 1)2 lr 0.001 → 0.1 (step 2)")
    bench.button("By pattern…").click()
    bench.field("New pattern for the rate").fill("?2")
    bench.enter("Rate for the new pattern", "0.01")
    expect(bench.field("Rate for ?2")).to_have_value("0.01")
    bench.button("Resume").click()
    expect(bench.find("figcaption").last).to_contain_text(re.compile(r"\?2 0.01.*\* 0.1"))
    expect(bench.find(".mark-number").first).to_have_text("1\N{EN DASH}3")
    notebook.page.set_viewport_size({"width": 800, "height": 1800})
    expect(bench.status).to_contain_text("left")
    inner, outer = bench.status.bounding_box(), bench.find(".ortlab-controls").bounding_box()
    assert inner["x"] + inner["width"] <= outer["x"] + outer["width"] <= 800
    notebook.page.set_viewport_size({"width": 1280, "height": 1800})
