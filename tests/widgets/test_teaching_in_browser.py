import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def test_the_plot_zooms_and_tells_values(lab):
    with lab.notebook() as notebook:
        shown = notebook.run(
            """import ortlab
plot = ortlab.widgets.LossPlot()
for step in range(1, 100_001):
    plot.log(loss=7.0 if step == 50_000 else 1.0, lr=1 / step)
plot.add(ortlab.History([2.0] * 100_000), "<b>other</b>")"""
        )
        expect(shown.locator("figcaption").last).to_have_text("learning rate")
        area, mouse = shown.locator("figure > svg").first.bounding_box(), notebook.page.mouse
        middle, y = area["x"] + 48 + (area["width"] - 62) / 2, area["y"] + 60
        mouse.move(middle - 1, y)
        expect(shown.get_by_role("tooltip")).to_contain_text("<b>other</b> 2 at step")
        mouse.move(middle - 20, y), mouse.down(), mouse.move(middle + 20, y, steps=2), mouse.up()
        expect(shown.get_by_role("button", name="Show all")).to_be_visible()
        shown.get_by_label("log scale").check()
        assert (
            notebook.value("plot.log_scale, 40_000 < plot._window[0] < 50_000 < plot._window[1] < 60_000")
            == "True True"
        )
        notebook.run("plot.zoom(49_990, 50_010);")
        expect(shown.locator("figure").first).to_contain_text("50,010")
        shown.locator("figure > svg").first.hover(position={"x": middle - area["x"], "y": 60})
        expect(shown.get_by_role("tooltip")).to_contain_text("this run 7 at step 50,000")
        assert not notebook.errors


@pytest.mark.slow
def test_running_a_cell_again_leaks_nothing(lab):
    counts = (
        "len(session.core.events._listeners), len(session.model.core.events._listeners), "
        "threads_after_timers(), "
        "len(_instances)"
    )
    with lab.notebook() as notebook:
        notebook.run(
            """from support import *
import gc, threading, time, weakref
from ipywidgets.widgets.widget import _instances
session, made = ortlab.Session(mlp()), []

def threads_after_timers():  # One that fires once is no leak. One that renews itself still counts.
    for each in threading.enumerate():
        if isinstance(each, threading.Timer):
            each.join(5)
    return threading.active_count()"""
        )
        shown = notebook.run(
            """bench = ortlab.widgets.Workbench(session, points())
made.append(weakref.ref(bench))
display(bench, ortlab.widgets.Playground().start(), ortlab.widgets.LossPlot(session))
session.fit(points());"""
        )
        pause = (
            "[each.session.pause() for each in list(_instances.values()) if hasattr(each, 'session')]; "
            "time.sleep(1.5); gc.collect();"
        )
        notebook.run(pause)
        first = notebook.value(counts)
        notebook.run("kept = bench")
        for _ in range(3):
            notebook.rerun(2)
        notebook.run(pause)
        assert notebook.value(counts) == first
        assert notebook.value("[each() is not None for each in made]") == "[True, False, False, True]"
        expect(shown.get_by_role("checkbox", name="w1", exact=True)).to_be_checked()
        again = notebook.run("session.model.freeze('w1')\nkept")
        expect(again.get_by_role("checkbox", name="w1", exact=True)).not_to_be_checked()
        again.get_by_role("checkbox", name="w1", exact=True).check()
        expect(shown.get_by_role("checkbox", name="w1", exact=True)).to_be_checked()


def test_fine_tuning_and_its_code_from_the_workbench(lab):
    with lab.notebook() as notebook:
        bench = notebook.run(
            "from support import *\nsession = ortlab.Session(mlp())\nortlab.widgets.Workbench(session, "
            "points(), epochs=2)"
        )
        bench.get_by_role("tab", name="Fine-tune").click()
        bench.get_by_label("Classes", exact=True).fill("5")
        bench.get_by_role("button", name="Replace the head").click()
        bench.get_by_role("button", name="Add adapters").click()
        expect(bench.get_by_role("checkbox", name="w1.lora_B")).to_be_checked()
        bench.get_by_role("button", name="Start").click()
        bench.get_by_role("tab", name="Code").click()
        expect(bench.get_by_label("Python")).to_have_text(
            re.compile(
                r"replace_head\(5\)\s+model.add_lora\('\*', rank=8\).*session.fit\(data, epochs=2", re.S
            )
        )
        assert notebook.value("session.predict(points()[0]).shape") == "(48, 5)"


def test_the_kernel_shuts_down_cleanly_in_mid_run(lab, tmp_path):
    """The first exit handler to be registered runs last."""
    flag = tmp_path / "left"
    with lab.notebook() as notebook:
        notebook.run(
            "import atexit, pathlib\natexit.register(lambda: "
            f"pathlib.Path({str(flag)!r}).write_text(session.status));"
        )
        bench = notebook.run(
            "from support import *\nsession = ortlab.Session(mlp())\nortlab.widgets.Workbench(session, "
            "points(), epochs=10**7)"
        )
        bench.get_by_role("button", name="Start").click()
        expect(bench.locator(".ortlab-controls")).to_contain_text(re.compile(r"steps/s · .* left"))
    assert flag.read_text() == "stopped"
