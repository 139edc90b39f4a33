"""Makes the generated files again: the operator table, the reference, and the lessons' stored outputs.

python docs/refresh.py [operators | reference | notebooks/<lesson>.ipynb ...]
"""

import os
import runpy
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from ortlab.autodiff import rules

ROOT = Path(__file__).resolve().parents[1]
OPERATORS = """# Operators

Made from the rule table by `python docs/refresh.py operators`.

A weight can learn only if a gradient can cross every operator between it and the loss. It crosses those
below, with any attributes unless a note says otherwise. Other operators still run, but the weights before
them stay frozen, and [`diagnose`](models.md#what-blocks-training) names them.

An operator has a *gradient rule* of its own, or is *rewritten* as other operators that have one, or is
replaced by the *function body* that ONNX defines for it.

{table}

These are locally constant, so their gradient is zero: {flat}.

Rounding to integer codes passes the gradient straight through, except where it saturates.
These block a gradient: {quantizing}.
"""


def operators() -> str:
    lines = ["| Operator | How | Note |", "|---|---|---|"]
    for op in sorted({*rules.LOWERINGS, *rules.GRADIENTS, *rules.EXPANDED} - rules.FLAT):
        found = [table[op] for table in (rules.GRADIENTS, rules.LOWERINGS) if op in table]
        how = "gradient rule" if op in rules.GRADIENTS else "rewritten" if found else "ONNX's function body"
        lines.append(f"| {op} | {how} | {' '.join(rule.note for rule in found).strip()} |")
    flat, quantizing = (
        ", ".join(sorted(group)) for group in (rules.FLAT, rules.QUANTIZING - {*rules.LOWERINGS})
    )
    return OPERATORS.format(table="\n".join(lines), flat=flat, quantizing=quantizing)


def run_lesson(path: Path) -> None:
    """Stores each widget's picture without the widget, which would be dead when the file is opened."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # A first download would leave empty bars behind.
    lesson = nbformat.read(path, 4)
    where = {"metadata": {"path": str(path.parent)}}
    NotebookClient(lesson, resources=where, store_widget_state=False, record_timing=False).execute()
    for cell in lesson.cells:
        for output in cell.get("outputs", ()):
            if output.get("name") == "stderr":  # Warnings hold local paths.
                sys.exit(f"{path.name} printed a warning: {output.text}")
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    lesson.metadata.pop("language_info", None)
    nbformat.write(lesson, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["operators", "reference", *map(str, sorted(ROOT.glob("notebooks/*.ipynb")))]:
        if name == "operators":
            (ROOT / "docs/operators.md").write_text(operators())
        elif name == "reference":
            runpy.run_path(str(ROOT / "docs/reference.py"), run_name="__main__")
        else:
            run_lesson(Path(name).resolve())
