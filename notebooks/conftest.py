"""Adds two kinds of cell to nbval's run of a lesson: its folded solutions, and the checks of what it claims.

tests/lessons/claims/LESSON.py has a function for each claim, whose arguments are variables of the lesson.
`try_N` is called after solution N, and all others after the lesson's last cell.
"""

import ast
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
from nbformat.v4 import new_code_cell
from nbval.plugin import IPyNbCell, IPyNbFile

HERE = Path(__file__).parent
CLAIMS = HERE.parent / "tests/lessons/claims"
SOLUTION = re.compile(r"<summary>Solution</summary>.*?```python\n(.*?)```", re.DOTALL)
QUICK = ("01", "03")  # The lessons that `python lab.py test` runs without `--all`.

# A reader may skip a Try, so no solution may see the names that another made. What they do to the
# lesson's own widgets and models stays, as it does for a reader who takes them in order.
KEEP_NAMES = "_lesson = dict(globals())"
RESTORE_NAMES = """
for _name in [name for name in globals() if name not in _lesson and not name.startswith("_")]:
    del globals()[_name]
globals().update({name: value for name, value in _lesson.items() if not name.startswith("_")})
"""


def claims_of(lesson: Path) -> dict[str, str]:
    """By name, the code that checks a claim in the lesson's kernel."""
    path = CLAIMS / f"{lesson.stem}.py"
    return {
        claim.name: f"__import__('runpy').run_path({str(path)!r})[{claim.name!r}]"
        f"({', '.join(argument.arg for argument in claim.args.args)})"
        for claim in ast.parse(path.read_text("utf-8")).body
        if isinstance(claim, ast.FunctionDef)
    }


def further_cells(lesson: IPyNbFile) -> dict[str, str]:
    claims = claims_of(lesson.path)
    text = "\n".join(cell.source for cell in lesson.nb.cells if cell.cell_type == "markdown")
    tries = {}
    for number, solution in enumerate(SOLUTION.findall(text), 1):
        tries[f"solution {number}"] = f"{RESTORE_NAMES if tries else KEEP_NAMES}\n{solution}"
        tries[f"answer {number}"] = claims.pop(f"try_{number}")
    own_folder = f"output/{lesson.path.stem}/"
    stays_in_its_folder = (
        "from pathlib import Path\n"
        "written = {path.as_posix() for path in Path().rglob('*') if path.is_file()} - set(_given)\n"
        f"assert all(path.startswith({own_folder!r}) for path in written), written"
    )
    return claims | tries | {"writes only to its own folder": stays_in_its_folder}


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if isinstance(collector, IPyNbFile) and report.result:
        if not collector.path.name.startswith(QUICK):
            collector.add_marker(pytest.mark.slow)
        report.result += [
            IPyNbCell.from_parent(
                collector, name=name, cell_num=number, cell=new_code_cell(code), options=defaultdict(bool)
            )
            for number, (name, code) in enumerate(further_cells(collector).items(), len(report.result))
        ]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Runs each lesson in a folder of its own, so that the tests spare what a reader has saved."""
    if isinstance(item, IPyNbCell) and item.cell_num == 0:
        folder = Path(tempfile.mkdtemp(prefix="lesson-"))
        item.parent.addfinalizer(lambda: shutil.rmtree(folder, ignore_errors=True))
        given = [Path(shutil.copy(page, folder)).name for page in HERE.glob("*.html")]
        kernel = item.parent.kernel
        sent = kernel.execute_cell_input(f"__import__('os').chdir({str(folder)!r}); _given = {given!r}")
        kernel.await_reply(sent, timeout=60)
    return (yield)
