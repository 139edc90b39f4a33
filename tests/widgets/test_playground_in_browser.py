import re

import onnx
from playwright.sync_api import expect


def enter(field, text):
    field.fill(text), field.press("Enter")


def test_the_playground_separates_the_spiral(lab):
    with lab.notebook() as notebook:
        shown = notebook.run(
            "import ortlab\nplayground = ortlab.widgets.Playground(hide=['seed'], speed=1000)\nplayground"
        )
        shown.get_by_label("data", exact=True).select_option("spiral")
        expect(shown.locator(".neuron")).to_have_count(2 * 6)
        for name, value, neurons in (("layers", "3", 3 * 6), ("width", "8", 3 * 8)):
            enter(shown.get_by_label(name, exact=True), value)
            expect(shown.locator(".neuron")).to_have_count(neurons)
        expect(shown.get_by_label("seed")).to_have_count(0)
        surface = shown.locator(".surface canvas")
        before = surface.evaluate("canvas => canvas.toDataURL()")
        shown.get_by_role("button", name="Start").click()
        expect(shown.locator(".score")).to_have_attribute(
            "data-accuracy", re.compile(r"^(1|0\.9[89])"), timeout=90_000
        )
        shown.get_by_role("button", name="Stop").click()
        expect(shown.get_by_role("status")).to_contain_text("stopped")
        assert surface.evaluate("canvas => canvas.toDataURL()") != before
        fresh = "ortlab.toys.points('spiral', seed=9)"
        assert float(notebook.value(f"playground.session.evaluate({fresh})['accuracy']")) > 0.95

        with notebook.page.expect_download() as download:
            shown.get_by_role("button", name="Download ONNX").click()
        assert [node.op_type for node in onnx.load(download.value.path(), "protobuf").graph.node].count(
            "Gemm"
        ) == 4
        shown.get_by_text("Code", exact=True).click()
        expect(shown.get_by_label("Python")).to_contain_text("ortlab.toys.mlp([2, 8, 8, 8, 2]")

        shown.get_by_label("Draw green").click()
        shown.get_by_role("img", name="Decision surface").click(position={"x": 20, "y": 20})
        expect(shown.get_by_label("data", exact=True)).to_have_value("own")
        assert notebook.value("playground.session.model.outputs['logits'][1]") == "3" and not notebook.errors
