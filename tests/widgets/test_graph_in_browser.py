import re
from pathlib import Path
from xml.etree import ElementTree

from playwright.sync_api import expect

NAME = "<img src=x onerror=\"window_ran=1\">\\N $x$ '重み' שלום"
SET_UP = f"""from support import *
source = mlp_graph()
for node, name in zip(source.graph.node, ["/body/first/Gemm", "/body/Relu", "/" + {NAME!r} + "/Gemm"]):
    node.name = name
names = dict(w1="body.first.weight", b1="body.first.bias", w2={NAME!r})
for tensor in source.graph.initializer:
    tensor.name = names.get(tensor.name, tensor.name)
for node in source.graph.node:
    node.input[:] = [names.get(name, name) for name in node.input]
model = ortlab.load(source)
view = ortlab.widgets.GraphView(model).collapse()
view"""


def test_open_search_select_and_freeze_in_both_directions(lab):
    with lab.notebook() as notebook:
        view = notebook.run(SET_UP)
        table = notebook.run("ortlab.widgets.ParameterTable(model)")
        details, scope = (
            view.get_by_label("Details", exact=True),
            table.get_by_role("checkbox", name="body.first.*"),
        )

        view.get_by_role("button", name="Open body").click()
        expect(view.get_by_role("checkbox", name="Train first")).to_be_visible()
        notebook.run("view.collapse('body');")
        expect(view.get_by_role("checkbox", name="Train first")).to_have_count(0)

        view.get_by_label("Search the graph").fill("relu")
        view.get_by_role("option", name="/body/Relu").click()
        expect(details).to_contain_text("rectified linear")
        assert notebook.value("view.selection.name, view.selection.outputs") == "/body/Relu ('h',)"
        details.get_by_role("button", name="Train from here").click()
        expect(scope).not_to_be_checked()
        assert notebook.value("len(model.trainable)") == "2"

        notebook.run("view.select('b2'); model.unfreeze('*.bias');")
        expect(view.locator(".selected title")).to_contain_text(NAME)
        expect(details).to_contain_text(NAME)
        expect(details.get_by_role("img", name="Histogram")).to_have_count(2)
        expect(scope).to_have_js_property("indeterminate", True)
        expect(view.get_by_role("checkbox", name="Train body")).to_have_attribute("aria-checked", "mixed")
        scope.click()
        expect(view.get_by_role("checkbox", name="Train body")).to_have_attribute("aria-checked", "true")
        view.get_by_role("checkbox", name="Train body").click()
        expect(scope).not_to_be_checked()
        table.get_by_role("button", name="Preset…").click()
        table.get_by_role("button", name="Biases").click()
        expect(table.get_by_role("checkbox", name=NAME, exact=True)).not_to_be_checked()
        assert notebook.value("model.trainable") == "['body.first.bias', 'b2']"

        with notebook.page.expect_download() as download:
            view.get_by_role("button", name="Export SVG").click()
        assert NAME in "".join(ElementTree.parse(download.value.path()).getroot().itertext())
        assert notebook.page.evaluate("window.window_ran") is None and not notebook.errors


def test_keys_pointer_and_switches(lab):
    with lab.notebook() as notebook:
        view = notebook.run(SET_UP)
        stage, picture, selected = (
            view.locator(".stage"),
            view.locator(".ortlab-graph"),
            view.locator(".selected > title"),
        )
        for key, name in [
            ("ArrowDown", "x"),
            ("ArrowDown", "body"),
            ("ArrowRight", "body"),
            ("ArrowDown", "/body/first"),
        ]:
            stage.press(key)
            expect(selected).to_contain_text(name)
            if key == "ArrowRight":
                expect(view.locator(".frame")).to_have_count(1)
        stage.press(" ")
        expect(view.locator(".selected")).to_have_class(re.compile("frozen"))

        stage.press("0")
        fitted = picture.bounding_box()
        stage.press("+")
        assert picture.bounding_box()["width"] > 1.2 * fitted["width"]
        view.get_by_role("button", name="Fit").click()
        area, mouse = stage.bounding_box(), notebook.page.mouse
        (
            mouse.move(area["x"] + 10, area["y"] + 10),
            mouse.down(),
            mouse.move(area["x"] + 70, area["y"] + 10, steps=3),
            mouse.up(),
        )
        assert round(picture.bounding_box()["x"] - fitted["x"]) == 60

        view.get_by_label("training graph").check()
        expect(picture).to_contain_text("backward")
        view.get_by_label("Overlay").select_option("Weights")
        expect(view.locator(".overlay")).to_contain_text("27")
        assert notebook.value("view.training, view.overlay") == "True parameters" and not notebook.errors


def test_the_stored_lesson_shows_its_graphs_without_a_kernel(lab):
    from nbconvert import HTMLExporter

    (lesson,) = (Path(__file__).parents[2] / "notebooks").glob("*_inspecting.ipynb")
    page = lab.offline_page()
    page.set_content(HTMLExporter(template_name="basic").from_filename(str(lesson))[0])
    graphs = page.get_by_alt_text("The model's graph")
    assert graphs.count() >= 3 and all(
        each.evaluate("image => image.naturalWidth") > 100 for each in graphs.all()
    )
    page.close()
