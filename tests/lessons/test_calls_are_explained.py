"""A lesson names each of ortlab's and NumPy's calls in its text before its code makes one."""

import ast
import re
import runpy
from pathlib import Path

import nbformat
import numpy as np

ROOT = Path(__file__).parents[2]
# What belongs to these is neither ortlab's nor NumPy's, whatever it is called.
OTHERS = set(
    "GRAPH Image json name nn onnx onnxruntime origin panel piece plain plt shutil step torch".split()
)
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


def public_calls():
    groups = runpy.run_path(ROOT / "docs/reference.py")["groups"]()
    return {entry.name.split(".")[-1] for entries in groups.values() for entry in entries}


def calls_in(code, known):
    tree = ast.parse(code)
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        callees = (
            node.bases
            if isinstance(node, ast.ClassDef)
            else [node.func]
            if isinstance(node, ast.Call)
            else []
        )
        for callee in callees:
            first, *rest = names = re.findall(r"\w+", ast.unparse(callee))
            if (
                rest
                and first not in OTHERS
                and (first == "np" or rest[-1] in known or hasattr(np.ndarray, rest[-1]))
            ):
                yield rest[-1]
            elif names == [first] and first in known - own and first[0].isupper():
                yield first


def unexplained(pages, known):
    """`pages` has each lesson's cells in order, by name. A call is named in backticks or in bold."""
    named, found = set(), []
    for page, cells in pages.items():
        for cell in cells:
            parts = ["", cell.source] if cell.cell_type == "code" else BLOCK.split(cell.source)
            for at, part in enumerate(parts):
                if at % 2:
                    found += [f"{page}: {name}" for name in sorted(set(calls_in(part, known)) - named)]
                else:
                    named.update(re.findall(r"\w+", " ".join(re.findall(r"`.+?`|\*\*.+?\*\*", part))))
    return found


def test_no_call_comes_before_its_explanation():
    pages = {path.stem: nbformat.read(path, 4).cells for path in sorted(ROOT.glob("notebooks/*.ipynb"))}
    assert unexplained(pages, public_calls()) == []


def test_calls_that_no_text_has_named_are_listed():
    code, text = nbformat.v4.new_code_cell, nbformat.v4.new_markdown_cell
    cells = [
        text("`fit` trains."),
        code("Session(model).fit(np.roll(x, 1).argmax()); plt.plot(x)"),
        text("Now `roll`.\n```python\nnp.roll(session.report(x))\n```\nThat was `report`."),
    ]
    found = unexplained({"one": cells}, {"Session", "fit", "plot", "report"})
    assert found == ["one: Session", "one: argmax", "one: roll", "one: report"]
