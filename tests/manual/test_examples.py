"""Every example in the README and the manual runs.

A page's Python blocks run in order, in one namespace and an empty folder. PAGE.py beside this file may have
`given(monkeypatch)`, which writes the files that the page takes for the reader's own and returns further
names for the blocks after the first; and `check(names)`, which tests what they made.
"""

import re
import runpy
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/reference.md"})]
QUICK = {"training", "losses", "optimizers", "models"}


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=() if page.stem in QUICK else pytest.mark.slow)
        for page in PAGES
        if examples(page)
    ],
)
def test_the_examples_of_a_page_run(page, in_empty_folder, monkeypatch, undoing_registrations):
    path = HERE / f"{page.stem}.py"
    own = runpy.run_path(str(path)) if path.exists() else {}
    given = own["given"](monkeypatch) if "given" in own else None
    names = {"__name__": "__main__"}
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), names)
        if number == 1:
            names |= {name: each for name, each in (given or {}).items() if name not in names}
    if "check" in own:
        own["check"](names)
