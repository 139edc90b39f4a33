"""Real keys and clicks on the graph and the table, all in one page."""

import io
import re

import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import expect

SET_UP = """from support import *
from ortlab.widgets import *
source = graph(
    "g (float[n, 4] v0) => (float[n, 4] v5) {"
    + "".join(f"m{n} = MatMul(v{n}, w{n})  a{n} = Add(m{n}, b{n})  v{n + 1} = Tanh(a{n})  "
              for n in range(5)) + "}",
    **{f"w{n}": normal(4, 4, seed=n) for n in range(5)}, **{f"b{n}": normal(4, seed=n) for n in range(5)},
)
for at, node in enumerate(source.graph.node):
    node.name = f"/layer{at // 3}/{['query/MatMul', 'query/Add', 'Tanh'][at % 3]}"
for tensor in source.graph.initializer:
    node = source.graph.node[3 * int(tensor.name[1]) + (tensor.name[0] == "b")]
    role = 'bias' if tensor.name[0] == 'b' else 'weight'
    tensor.name = node.input[1] = f"layer{tensor.name[1]}.query.{role}"
model = ortlab.load(source)
view = GraphView(model, inputs=normal(6, 4))
view"""


@pytest.fixture(scope="module")
def opened(lab):
    with lab.notebook() as notebook:
        view = notebook.run(SET_UP).locator(".ortlab-graph-view")
        table = notebook.run("ParameterTable(model)").locator(".ortlab-table")
        yield notebook, view, table
        assert not notebook.errors


@pytest.fixture
def page(opened):
    notebook, view, _ = opened
    notebook.run("model.unfreeze(); view.select(None).collapse();")
    expect(view.locator(".frame, .selected, .frozen")).to_have_count(0)
    view.get_by_role("button", name="Fit").click()
    return opened


def box(view, title):
    return view.locator("[data-key]").filter(
        has=view.page.locator(".name", has_text=re.compile(f"^{title}$"))
    )


def test_keys_stay_in_the_widgets_and_the_focus_outlasts_a_redraw(page):
    notebook, view, table = page
    cells, keyboard = notebook.page.locator(".jp-Notebook .jp-Cell"), notebook.page.keyboard
    count, preset = cells.count(), table.get_by_role("button", name="Preset…")
    for place in (view.locator(".stage"), view.locator(".legend"), table.locator("h4")):
        place.click(position={"x": 4, "y": 4})
        keyboard.type("xaddm")
    preset.focus()
    for key in ("ArrowDown", "b", "Enter", "Tab", "Tab"):
        keyboard.press(key)
    expect(table.get_by_role("button", name="Biases")).to_be_visible()
    assert notebook.value("len(model.trainable)") == "10"  # Nothing is chosen yet.
    count += 1
    table.get_by_role("button", name="Biases").press("Enter")
    expect(box(view, "layer0")).to_have_class(re.compile("mixed"))

    overlay = view.get_by_label("Overlay")
    overlay.focus()
    keyboard.press("ArrowDown")
    expect(view.locator(".legend")).to_contain_text("activation")
    expect(overlay).to_be_focused()
    keyboard.press("ArrowUp")

    box(view, "layer1").locator(".body").click()
    view.get_by_role("button", name="Unfreeze").click()
    expect(view.get_by_role("button", name="Freeze", exact=True)).to_be_focused()
    keyboard.press("Enter")
    expect(view.get_by_role("button", name="Unfreeze")).to_be_focused()
    view.get_by_label("Close details").click()
    expect(view).to_be_focused()
    keyboard.press("x")
    assert cells.count() == count and notebook.page.locator(".jp-MarkdownCell").count() == 0

    view.get_by_role("button", name="Keys").click()
    expect(view.locator(".keys")).to_contain_text("freeze, unfreeze")
    view.get_by_role("button", name="Keys").click()
    keyboard.press("Escape")
    keyboard.press("b")  # Escape has handed the keys back.
    expect(cells).to_have_count(count + 1)
    notebook.command("notebook:delete-cell")  # The other tests find the table by its cell's place.
    expect(cells).to_have_count(count)


@pytest.mark.parametrize("slowly", [False, True])
def test_a_double_click_opens_the_scope_under_it(page, slowly):
    notebook, view, _ = page
    target, mouse = box(view, "layer2"), notebook.page.mouse
    before = target.bounding_box()
    mouse.move(before["x"] + before["width"] / 2, before["y"] + 8)
    mouse.down(), mouse.up()
    if slowly:
        expect(view.get_by_label("Details", exact=True)).to_be_visible()
        after = target.bounding_box()
        assert (
            after["y"] == pytest.approx(before["y"], abs=2) and before["x"] - after["x"] < before["width"] / 2
        )
    mouse.down(click_count=2), mouse.up(click_count=2)
    expect(view.locator(".heading")).to_have_text(["layer2"])


def test_a_quick_enter_picks_the_latest_querys_result(page):
    notebook, view, _ = page
    search = view.get_by_label("Search the graph")
    search.fill("layer 1 query")
    expect(view.get_by_role("option").filter(has_text="layer1.query")).to_be_visible()
    # A busy kernel holds the answer back until after the Enter.
    notebook.page.evaluate(
        "jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute("
        "{code: 'import time; time.sleep(1)'}) && 0"
    )
    search.fill("layer 3 query")
    search.press("Enter")
    expect(view.locator(".selected > title")).to_contain_text("layer3.query")


def test_the_tables_filter(page):
    _, _, table = page
    field, names = table.get_by_label("Filter"), table.locator("tbody label")
    field.fill("layer2")
    table.get_by_role("button", name="Close layer2.query.*").click()
    for query, shown in [
        ("layer2 ", ["weight", "bias"]),
        ("*[2-2].*.B?as", ["bias"]),
        ("2 weight", ["weight"]),
    ]:
        field.fill(query)
        expect(names).to_have_text(["layer2.query", *shown])
    field.fill("nothing")
    expect(table).to_contain_text("No weight matches “nothing”")
    field.fill("")


def test_an_edge_shows_its_values_and_leads_on(page):
    notebook, view, _ = page
    details = view.get_by_label("Details", exact=True)
    view.locator(".label").first.click()
    expect(details.get_by_role("img", name="Rows from top")).to_be_visible()
    expect(view.locator(".edge.selected > title")).to_contain_text("v1")
    with notebook.page.expect_download() as download:
        details.get_by_role("button", name="Export .npy").click()
    assert download.value.suggested_filename == "v1.npy" and np.load(download.value.path()).shape == (6, 4)
    details.get_by_label("Go to /layer1/query/MatMul").click()
    expect(view.locator(".selected > title")).to_contain_text("/layer1/query/MatMul")
    details.get_by_label("Tensor layer1.query.weight").first.click()
    expect(details.get_by_label("Values")).to_contain_text("0.3456")
    with notebook.page.expect_download() as download:
        view.get_by_role("button", name="Export PNG").click()
    assert imread(download.value.path(), "png").shape[0] > 500
    view.get_by_role("button", name="The model's properties").click()
    expect(details).to_contain_text("ai.onnx 20")


def test_keys_stay_in_a_workbench_after_a_click_on_a_tab(page):
    notebook = page[0]
    tab = notebook.run("Workbench(ortlab.Session(mlp()), points())").get_by_role("tab").last
    cells = notebook.page.locator(".jp-Notebook .jp-Cell")
    count = cells.count()
    tab.click()
    notebook.page.keyboard.type("xbb")
    assert cells.count() == count
    expect(tab).to_be_visible()


def test_a_narrow_dark_page(page):
    notebook, view, _ = page
    notebook.page.set_viewport_size({"width": 800, "height": 700})
    notebook.theme("Dark")
    view.get_by_role("button", name="Expand all").click()
    box(view, "v0").click()
    expect(view.get_by_label("Details", exact=True)).to_be_in_viewport(ratio=0.9)
    assert min(each.bounding_box()["height"] for each in view.locator(".shape").all()) >= 9

    output = notebook.run("model")
    frame, summary = output.bounding_box(), output.locator("table").bounding_box()
    assert summary["x"] + summary["width"] <= frame["x"] + frame["width"]
    image = output.get_by_alt_text("The model's graph")
    assert np.median(imread(io.BytesIO(image.screenshot()))[..., :3]) < 0.2
    notebook.theme("Light")
    assert np.median(imread(io.BytesIO(image.screenshot()))[..., :3]) > 0.9


def test_quick_keys_act_on_the_selection_that_is_seen_while_the_kernel_is_busy(page):
    notebook, view, _ = page
    keyboard = notebook.page.keyboard
    box(view, "layer0").locator(".body").click()
    expect(view.locator("aside")).to_contain_text("layer0")
    notebook.begin("import time; time.sleep(2)")
    view.locator(".stage").focus()
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", " "):
        keyboard.press(key)
    expect(view.locator(".selected .name")).to_have_text("layer3", timeout=500)
    expect(view.locator(".busy")).to_have_text("Working…")
    expect(view.locator("aside")).to_contain_text("layer3")
    expect(view.locator(".frozen .name")).to_have_text("layer3")
    expect(view.locator(".busy")).to_have_text("")
    keyboard.press("Control+z")
    expect(view.locator(".frozen")).to_have_count(0)
