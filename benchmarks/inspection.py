"""How soon pictures and tables show in real JupyterLab, beside opening the file in an InferenceSession.

python benchmarks/inspection.py
"""

import json
import statistics
import tempfile
from pathlib import Path

import onnx
from graphs import nameless_transformer
from huggingface_hub import hf_hub_download
from measuring import in_page, notebook

RUNS = 5
PEER = "print(onnxruntime.InferenceSession(path, options) is not None)"
SHOWS = {"GraphView": ".ortlab-graph .body", "ParameterTable": ".ortlab-table td"}


def cell(opened, code, condition):
    times = []
    for _ in range(RUNS):
        opened.run("pass")
        times.append(in_page(opened, f"run({json.dumps(code)})", condition))
    return statistics.median(times)


def report(opened, name, path, widget):
    opened.run(f"path = {str(path)!r}\nmodel = ortlab.load(path)")
    shown = f"output().querySelector('{SHOWS[widget]}')"
    peer = cell(opened, PEER, "output().textContent.includes('True')")
    whole = cell(opened, f"{widget}(ortlab.load(path))", shown)
    loaded = cell(opened, f"{widget}(model.copy())", shown)
    opening = []
    for _ in range(3 * (widget == "GraphView")):
        click = "const count = () => output().querySelectorAll('.frame').length, before = count();"
        click += "const door = [...output().querySelectorAll('.scope .door')].at(-1);"
        click += "door.dispatchEvent(new MouseEvent('click', {bubbles: true}))"
        opening.append(in_page(opened, click, "count() > before"))
    scope = f"{max(opening):.2f} s" if opening else ""
    print(f"| {name} | {loaded:.2f} s | {whole:.2f} s | {whole / peer:.1f} | {scope} |", flush=True)


def report_large(opened, path):
    opened.run(f"model = ortlab.load({str(path)!r})")
    for name, code, selector in [
        ("`repr(model)` of 10,030 nodes", "print(repr(model.copy()))", "pre"),
        ("Training graph of 10,030 nodes", "GraphView(model.copy(), training=True)", SHOWS["GraphView"]),
    ]:
        seconds = cell(opened, code, f"output().querySelector('{selector}')")
        print(f"| {name} | {seconds:.2f} s | | | |", flush=True)


if __name__ == "__main__":
    print("| View | From a model | From the file | Times an InferenceSession's start | Opening a scope |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as place, notebook() as opened:
        opened.run(
            "import onnxruntime\noptions = onnxruntime.SessionOptions()\noptions.log_severity_level = 3"
        )
        report(
            opened,
            "Graph of MiniLM",
            hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
            "GraphView",
        )
        for name, nodes, widget in [
            ("Graph of 10,030 nodes", 10_030, "GraphView"),
            ("Table of 2,004 parameters", 167 * 34, "ParameterTable"),
        ]:
            onnx.save(nameless_transformer(nodes), Path(place) / "m.onnx")
            report(opened, name, Path(place) / "m.onnx", widget)
            if widget == "GraphView":
                report_large(opened, Path(place) / "m.onnx")
