import re

from playwright.sync_api import expect

SET_UP = """from support import *
model = mlp()
first = weights(model)
session = ortlab.Session(model)
"""


def test_the_main_job(lab):
    with lab.notebook() as notebook:
        bench = notebook.run(SET_UP + "ortlab.widgets.Workbench(session, points(), points(), epochs=10**6)")
        button, plot = (
            (lambda name: bench.get_by_role("button", name=name, exact=True)),
            bench.locator(".panels"),
        )
        bench.get_by_role("checkbox", name="w1", exact=True).uncheck()
        expect(bench.locator(".ortlab-graph .mixed")).to_have_count(1)
        bench.get_by_label("Optimizer").select_option("SGD")
        expect(bench.locator("code")).to_have_text("session.optimizer = ortlab.optim.SGD(lr=0.001)")

        button("Start").click()
        expect(plot).not_to_have_attribute("data-steps", "0")
        steps, curve = int(plot.get_attribute("data-steps")), plot.locator("path.training").first
        drawn = curve.get_attribute("d")
        assert notebook.value("1 + 1, session.status") == "2 running"
        expect(bench.locator(".ortlab-plot")).to_contain_text("of 2,000,000")
        expect(curve).not_to_have_attribute("d", drawn)
        assert int(plot.get_attribute("data-steps")) > steps
        button("Stop").click()
        expect(bench.locator(".ortlab-controls").get_by_role("status")).to_contain_text("stopped")
        moved = "[name for name, value in weights(model).items() if (value != first[name]).any()]"
        assert notebook.value(f"type(session.optimizer).__name__, {moved}") == "SGD ['b1', 'w2', 'b2']"

        button("Reset").click()
        expect(plot).to_have_attribute("data-steps", "0")
        for count in ("1 step", "2 steps"):
            button("Step").click()
            expect(bench.locator(".ortlab-controls").get_by_role("status")).to_have_text(
                re.compile(f"paused.*{count}")
            )
        button("Resume").click()
        button("Pause").click()
        expect(bench.locator(".ortlab-controls").get_by_role("status")).to_contain_text("paused")

        notebook.run("model.unfreeze().freeze('?2')")
        expect(bench.get_by_role("checkbox", name="w1", exact=True)).to_be_checked()
        bench.locator(".ortlab-graph .frozen .tick").click()
        expect(bench.get_by_role("checkbox", name="w2", exact=True)).to_be_checked()
        assert not notebook.errors


def test_the_picker_flags_a_bad_value_and_previews_a_schedule(lab):
    with lab.notebook() as notebook:
        picker = notebook.run(SET_UP + "ortlab.widgets.OptimizerPicker(session)")
        betas = picker.get_by_label("betas")
        betas.fill("0.9, 2"), betas.press("Enter")
        expect(betas).to_have_attribute("aria-invalid", "true")
        expect(picker).to_contain_text("betas must be a number of at least 0 and below 1")
        assert notebook.value("session.optimizer.betas") == "(0.9, 0.999)"
        betas.fill("0.5, 0.6"), betas.press("Enter")
        expect(betas).to_have_attribute("aria-invalid", "false")
        picker.get_by_label("Schedule", exact=True).select_option("Cosine")
        expect(picker.get_by_role("img", name="Schedule preview")).to_be_visible()
        code = picker.locator("code").inner_text().removeprefix("session.optimizer = ")
        assert "Cosine" in code and notebook.value(f"session.optimizer == {code}") == "True"


def test_names_stay_text_and_errors_show_in_place(lab):
    name = '<img src=x onerror="window.ran=1">\\N $x$ 重み'
    with lab.notebook() as notebook:
        bench = notebook.run(
            f"""from support import *
source = mlp_graph()
source.graph.initializer[0].name = source.graph.node[0].input[1] = {name!r}
source.graph.node[0].name = '/' + {name!r} + '/Gemm'
session = ortlab.Session(ortlab.load(source))
ortlab.widgets.Workbench(session, [(points()[0], points()[1] + 5)])"""
        )
        expect(bench.locator("td label").first).to_have_text(name)
        expect(bench.locator(".ortlab-graph")).to_contain_text("<img src=x")
        bench.get_by_role("button", name="Start").click()
        expect(bench.locator(".ortlab-controls").get_by_role("alert")).to_contain_text("has 3 classes")
        expect(notebook.run("session.model")).to_contain_text(name)
        assert notebook.page.evaluate("window.ran") is None


def test_fit_draws_a_live_curve(lab):
    with lab.notebook() as notebook:
        output = notebook.run(SET_UP + "print('mine'); session.fit(points(), points(), epochs=20);")
        expect(output.locator(".panels")).to_have_attribute("data-steps", "40")
        expect(output.locator("figcaption")).to_have_count(2)
        expect(output).to_contain_text("mine")


def test_registering_a_library_through_the_widget_unblocks_training(lab, build_library):
    with lab.notebook() as notebook:
        bench = notebook.run(
            """from support import *
text = "g (float[n, 4] x) => (float[n, 3] y) { c = ortlab.test.Cube(x)  y = MatMul(c, w) }"
session = ortlab.Session(ortlab.load(graph(text, w=normal(4, 3))))
ortlab.widgets.Workbench(session, points(), epochs=5)"""
        )
        manager, register = (
            bench.locator(".ortlab-extensions"),
            bench.get_by_role("button", name="Register", exact=True),
        )
        expect(manager).to_contain_text("Missing: Cube in ortlab.test")
        manager.get_by_label("Library").fill(str(build_library("crashing", "CRASH")))
        register.click()
        expect(manager.get_by_role("alert")).to_contain_text("crashed")
        manager.get_by_label("Library").fill(str(build_library("cube")))
        register.click()
        expect(manager).to_contain_text("has every operator")
        manager.get_by_role("button", name="Register onnxruntime_extensions").click()
        expect(manager.locator(".library")).to_have_count(2)
        bench.get_by_role("button", name="Start").click()
        expect(bench.locator(".ortlab-controls").get_by_role("status")).to_have_text(
            "finished · 5 epochs · 10 steps"
        )
