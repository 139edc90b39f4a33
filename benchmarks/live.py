"""How JupyterLab responds during a run, and what an open Workbench costs.

python benchmarks/live.py [responses throughput million]
"""

import json
import statistics
import sys
import time

from measuring import in_page, notebook

# The batch is sized so that a step takes about `wanted` seconds.
SET_UP = """import time, numpy as np
from measuring import seconds, megabytes
def sized(widths, rows, wanted):
    session = ortlab.Session(ortlab.toys.mlp(widths, "relu"), optimizer=ortlab.optim.SGD(1e-3))
    for _ in range(4):
        data = np.random.default_rng(0).standard_normal((rows, widths[0]), np.float32), np.arange(rows) % 10
        count = 4 if wanted > 0.1 else 50
        taken = np.median([seconds(lambda: session.step(*data)) for _ in range(count)][1:])
        rows = max(round(rows * wanted / taken), 1)
    session.reset()
    return session, data, taken"""
STATUS = "last('.ortlab-controls [role=status]').textContent"


def spread(times):
    return f"{statistics.median(times):.3f} s, at worst {max(times):.3f} s"


def responses(opened):
    def sum_and_click():
        sums, clicks = [], []
        for at in range(10):
            time.sleep(0.13 * at % 1)
            sums.append(in_page(opened, "run('1 + 1')", "output().textContent.endsWith('2')"))
            change = (
                f"const field = last('.ortlab-picker input[placeholder=off]'); field.value = {next(numbers)}"
            )
            done = "last('.ortlab-picker code').textContent.includes(`clip_norm=${field.value}`)"
            clicks.append(in_page(opened, f"{change}; field.dispatchEvent(new Event('change'))", done))
        return sums, clicks

    numbers = iter(range(100, 200))
    opened.run(
        "session, data, taken = sized([1024] * 9 + [10], 1024, 1.0)\nWorkbench(session, data, "
        "epochs=10**6, batch_size=10**6)"
    )
    print(f"Steps of {float(opened.value('taken')):.2f} s.")
    opened.run("pass")
    idle = sum_and_click()
    in_page(opened, "last('button.start').click()", f"{STATUS}.includes('2 steps')")
    for name, before, during in zip(
        ("`1 + 1` in another cell", "A change in the form"), idle, sum_and_click(), strict=True
    ):
        print(
            f"{name}: {spread(during)}; {statistics.median(during) / statistics.median(before):.1f} times "
            "the idle kernel's."
        )
    opened.run(
        "stop = session.stop\nsession.stop = lambda **how: "
        "(globals().update(at=len(session.history.loss)), stop(**how))"
    )
    stop = in_page(opened, "last('button.stop').click()", f"{STATUS}.includes('stop')")
    print(f"Stop answers in {stop:.3f} s. Updates after it: {opened.value('len(session.wait().loss) - at')}.")


def throughput(opened):
    opened.run(
        "session, data, taken = sized([256, 256, 256, 10], 64, 1e-3)\nrows = len(data[1])\ndata = "
        "tuple(np.concatenate([each] * 100) for each in data)"
    )
    timed = (
        "session.reset(); session.start(data, epochs=10**6, batch_size=rows); time.sleep(2.5); first = "
        "len(session.history.loss); time.sleep(3); count = len(session.history.loss) - first; "
        "session.stop()"
    )
    ratios = {"Curves": [], "Results": [], "Health": []}
    for tab in list(ratios) * 5:
        opened.command("notebook:clear-all-cell-outputs")
        opened.run(timed)
        alone = int(opened.value("count"))
        bench = opened.run("bench = Workbench(session, data, batch_size=rows)\nbench")
        bench.get_by_role("tab", name=tab).click()
        opened.run(timed)
        ratios[tab].append(int(opened.value("count")) / alone)
        opened.run("bench.close()")
    print(f"At steps of {3000 / alone:.1f} ms, an open Workbench leaves of the throughput, by open tab:")
    for tab, own in ratios.items():
        print(f"{tab}: {statistics.median(own):.0%} ({min(own):.0%} to {max(own):.0%})")


def million(opened):
    fill = (
        "before = megabytes()\nfor at in range(10**6):\n    add(float(np.sin(at / 3000)) + 2)\ngrown = "
        "megabytes() - before"
    )
    opened.run(f"plain = []\nadd = plain.append\n{fill}")
    plain = float(opened.value("grown"))
    opened.run("plot = LossPlot()\nplot").locator("figure").wait_for()
    opened.run(f"add = lambda loss: plot.log(loss=loss)\n{fill}")
    print(
        f"A million points take {float(opened.value('grown')):.0f} MB in a plot, and {plain:.0f} MB in a "
        "plain list."
    )
    opened.run("pass")
    line = "last('.ortlab-plot path.training').getAttribute('d')"
    redraws, zooms = [], []
    for at in range(1, 8):
        slide = (
            f"const was = {line}, slider = last('input[type=range]'); slider.value = 0.{at}; "
            "slider.dispatchEvent(new Event('input'))"
        )
        redraws.append(in_page(opened, slide, f"{line} !== was"))
        zooms.append(
            in_page(
                opened,
                f"const was = {line}; run({json.dumps(f'plot.zoom({at}0_000, 900_000);')})",
                f"{line} !== was",
            )
        )
    print(f"With them, a redraw takes {spread(redraws)}; a zoom from a cell {spread(zooms)}.")


if __name__ == "__main__":
    for part in [globals()[name] for name in sys.argv[1:]] or (responses, throughput, million):
        with notebook() as opened:
            opened.run(SET_UP)
            part(opened)
