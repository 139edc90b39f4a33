"""From raw data to a file that was tried and shipped, by clicks alone. Each script gives the same weights."""

import re
import runpy
import shutil

import numpy as np
import onnx
import pandas
import pytest
from PIL import Image
from playwright.sync_api import expect

import ortlab
from support import assert_same, weights
from text_models import encoder_folder
from widgets.test_whole_job_in_browser import convolutional
from workbench_driver import Bench

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def notebook(lab):
    with lab.notebook(viewport={"width": 1280, "height": 1800}) as opened:
        yield opened
        assert not opened.errors


def starting_from(notebook, path):
    notebook.command("notebook:clear-all-cell-outputs")
    bench = Bench(notebook.run("import ortlab\nortlab.widgets.Workbench()"))
    bench.find(".ortlab-setup input[type=file]").set_input_files(path)
    return bench


def ship(bench, name, *kinds):
    bench.tab("Save")
    bench.field("name").fill(name)
    for kind in kinds:
        bench.field(kind).check()
    bench.button("Save").click()
    expect(bench.find(".ortlab-save").get_by_text("✓ Saved")).to_have_count(1 + len(kinds))


def expect_the_script_to_repeat(bench, saved):
    bench.download_script("training.py")
    runpy.run_path("training.py")
    assert_same(weights(ortlab.load(saved.name)), weights(ortlab.load(saved)))


def best_class(bench):
    return bench.find(".ortlab-try [data-side=now] .score").first


def test_a_workbook_with_text_gaps_and_real_units(notebook, lab, in_empty_folder, monkeypatch, capsys):
    random = np.random.default_rng(0)
    area, town = random.uniform(30, 200, 300).round(), random.choice(["Oslo", "Tromsø", "<b>Bodø</b>"], 300)
    homes = pandas.DataFrame(
        {"id": range(300), "area": area, "town": town, "zone": random.integers(1, 4, 300)}
    )
    homes["price"] = area * 4000 + (town == "Oslo") * 300_000
    homes.loc[::17, "area"] = None
    homes.to_excel("homes.xlsx", index=False)
    bench = starting_from(notebook, "homes.xlsx")
    expect(bench.field("Target")).to_have_value("price")
    expect(bench.field("Kind of id")).to_have_value("unused")
    bench.field("Kind of zone").select_option("category")
    expect(bench.field("Columns")).to_contain_text("one-hot over 3: '1'")
    bench.button("Make a model for this table").dblclick()
    bench.field("stop early").check()
    bench.field("epochs").fill("40")
    bench.train(re.compile("finished|stopped early"))
    bench.tab("Try")
    for name, text in (("area", "100"), ("town", "Oslo")):
        bench.field(name).fill(text)
    expect(bench.find(".ortlab-try [data-side=now] .value")).to_have_text(
        re.compile(r"^(6[5-9]|7[0-4])\d,\d\d\d")
    )
    expect(bench.find(".ortlab-try .why")).to_contain_text("town")
    ship(bench, "homes", "int8 copy")
    expect(bench.field("Comparison")).to_contain_text(re.compile("float.*int8", re.S))
    expect_the_script_to_repeat(bench, lab.folder / "homes.onnx")
    capsys.readouterr()
    bench.tab("Save")
    exec(bench.field("Python that runs it").inner_text(), {})
    assert "array([" in capsys.readouterr().out


def test_a_csv_file_of_sentences(notebook, lab, in_empty_folder):
    rows = [
        f"the {animal} sat on a {place} .,{animal}"
        for animal in ("cat", "dog")
        for place in ("mat", "cat mat", "a mat") * 8
    ]
    (in_empty_folder / "pets.csv").write_text("\n".join(["sentence,label", *rows]))
    encoder_folder(lab.folder / "encoder")
    bench = starting_from(notebook, "pets.csv")
    expect(bench.field("Pretrained models")).to_contain_text("90 MB")
    bench.enter("Pretrained model", "encoder")
    bench.field("balance classes").check()
    bench.field("lr").fill("0.1")
    bench.field("epochs").fill("30")
    bench.train()
    bench.tab("Try")
    for animal in ("dog", "cat"):
        bench.field("Your text").fill(f"the {animal} sat on a mat .")
        expect(best_class(bench)).to_contain_text(animal)
    expect(bench.find(".ortlab-try .why")).to_contain_text(re.compile("the.*cat.*sat"))
    ship(bench, "pets", "Hub folder")
    expect(bench.field("JavaScript that runs it")).to_contain_text('pipeline("text-classification", "pets"')
    assert ortlab.Predictor(lab.folder / "pets").classify(["the dog sat on a mat ."])[0][0]["label"] == "dog"
    expect_the_script_to_repeat(bench, lab.folder / "pets.onnx")


def test_a_zip_of_photos(notebook, lab, in_empty_folder):
    random = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green", "blue")):
        (folder := in_empty_folder / "all/colours" / name).mkdir(parents=True)
        for at in range(10):
            pixels = random.integers(90, size=(12 + at, 16, 3)) + 160 * np.eye(3)[channel]
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{at}.jpg")
    Image.new("RGB", (300, 200), (20, 200, 30)).save("leaf.png")
    onnx.save(convolutional(), lab.folder / "backbone.onnx")
    bench = starting_from(notebook, shutil.make_archive("colours", "zip", "all"))
    expect(bench.find(".gallery img")).to_have_count(10)
    bench.field("flip").check()
    bench.enter("Pretrained model", "backbone.onnx")
    bench.field("lr").fill("0.1")
    bench.field("epochs").fill("40")
    bench.train()
    bench.tab("Try")
    bench.find(".ortlab-try input[type=file]").set_input_files("leaf.png")
    expect(bench.find(".ortlab-try header")).not_to_contain_text("The data says")
    expect(best_class(bench)).to_contain_text("green")
    expect(bench.find(".ortlab-try [data-side=before] .score")).to_have_count(3)
    expect(bench.find(".ortlab-try .why [role=img]").first).to_be_visible()
    ship(bench, "colours")
    assert ortlab.Predictor(lab.folder / "colours.onnx").classify(["leaf.png"])[0][0]["label"] == "green"
    expect_the_script_to_repeat(bench, lab.folder / "colours.onnx")
    expect(bench.field("Python")).to_contain_text("augment=['flip']")

    notebook.page.set_viewport_size({"width": 800, "height": 1800})
    bench.button("Reset").click()
    frame = bench.find(".ortlab-workbench").bounding_box()
    bench.tab("Curves")
    for element in (
        bench.button("Return to run 1"),
        bench.find(".ortlab-runs .scores"),
        bench.find(".ortlab-loss .note"),
    ):
        box = element.bounding_box()
        assert box["x"] + box["width"] <= frame["x"] + frame["width"] <= 800
