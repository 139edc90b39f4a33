"""The Try tab gives what the public calls give, for each kind of sample."""

import io
import runpy

import numpy as np
import onnx
import pandas
import pytest
from PIL import Image

import ortlab
from ortlab.widgets import Workbench
from text_models import encoder_folder, language_folder, reviews
from widgets.clicking import click, part
from widgets.test_whole_job_in_browser import convolutional

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("in_empty_folder")]


def trained(data, pretrained=None):
    bench = Workbench(epochs=2)
    assert not click(part(bench, "setup"), "choose", path=data)
    assert not click(part(bench, "setup"), "use", pretrained=pretrained)
    first = bench.session.model.copy()
    assert not click(part(bench, "controls"), "start")
    bench.session.wait()
    return bench, first


def tried(bench, action, *buffers, **details):
    view = part(bench, "try")
    click(view, action, *buffers, **details)
    view.wait()
    assert not view.error
    return view


def test_a_row_gives_a_number_in_real_units():
    area = np.linspace(30, 200, 60).round()
    pandas.DataFrame({"area": area, "town": ["Oslo", "Bodø"] * 30, "price": area * 4000}).to_csv(
        "homes.csv", index=False
    )
    (bench, first), row = trained("homes.csv"), {"area": "100", "town": "Oslo"}
    assert tried(bench, "another").sample["row"].keys() == row.keys()
    view = tried(bench, "row", row=row)
    shown = [float(each["value"].replace(",", "")) for each in view.state["answers"]]
    expected = [ortlab.Predictor(model)(row).item() for model in (first, bench.session.model)]
    assert shown == pytest.approx(expected, rel=1e-4) and "town" in view.explanation["html"]
    assert "e+" not in str(view.state)


def test_a_text_gives_a_whole_number_in_real_units_and_so_does_the_script(in_empty_folder):
    texts, labels = reviews()
    prices = [(9000 if label == "good" else 5000) + 7 * at for at, label in enumerate(labels)]
    pandas.DataFrame({"text": texts, "price": prices}).to_csv("adverts.csv", index=False)
    bench, _ = trained("adverts.csv", str(encoder_folder(in_empty_folder / "encoder")))
    found = bench.session.predict(texts)
    assert found.shape == (48, 1) and found.mean() == pytest.approx(np.mean(prices), rel=0.3)
    assert bench.session.history.epochs[-1]["loss"] < 3
    bench.save_script("again.py")
    np.testing.assert_allclose(runpy.run_path("again.py")["session"].predict(texts), found, rtol=1e-5)


def test_a_picture_gives_its_classes(in_empty_folder):
    for name in ("red", "blue", "green"):
        (folder := in_empty_folder / "photos" / name).mkdir(parents=True)
        for at in range(4):
            Image.new("RGB", (9 + at, 9), name).save(folder / f"{at}.png")
    onnx.save(convolutional(), "backbone.onnx")
    bench, _ = trained("photos", "backbone.onnx")
    assert tried(bench, "another").sample["truth"] in ("red", "blue", "green")
    (picture := Image.new("RGB", (30, 20), "teal")).save(file := io.BytesIO(), "png")
    view, (expected,) = (
        tried(bench, "picture", file.getvalue()),
        ortlab.Predictor(bench.session.model).classify([picture], top=3),
    )
    assert view.state["answers"][1]["classes"] == [[each["label"], each["score"]] for each in expected]
    assert "html" in view.explanation and "no picture" in click(view, "picture", b"text")


def test_a_prompt_is_continued(in_empty_folder):
    language_folder(in_empty_folder / "model")
    bench = Workbench(ortlab.Session(ortlab.load("model")), ["the cat sat on a mat ."] * 4)
    (answer,) = tried(bench, "text", text="the cat").state["answers"]
    assert answer["text"] == ortlab.Generator(bench.session.model).generate("the cat", max_new_tokens=40)
