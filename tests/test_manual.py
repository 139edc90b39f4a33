"""The README and the manual describe the product as it is."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import ortlab

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_CODE = re.compile(r"```(\w*)\n(.*?)```|`([^`\n]+)`", re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", _CODE.sub(lambda m: m[3] or "", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def snippets(page):
    """Each block or span of code that is Python, parsed."""
    for language, block, span in _CODE.findall(page.read_text("utf-8")):
        if language == "python":
            yield ast.parse(block)
        elif span:
            try:
                yield ast.parse(span)
            except SyntaxError:  # A shell command, a glob or the like.
                continue


def test_links_to_sections_lead_to_a_heading():
    known = {page: anchors(page) for page in PAGES}
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text("utf-8")):
            assert anchor in known[(page.parent / name).resolve() if name else page], f"{page.name}: {anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", [each for each in PAGES if each.stem != "reference"], ids=lambda p: p.stem)
def test_the_calls_and_keywords_that_a_page_names_exist(page):
    model = ortlab.toys.mlp([2, 2])
    usual = {"ortlab": ortlab, "model": model, "session": ortlab.Session(model), "history": ortlab.History()}

    def value(node):
        if isinstance(node, ast.Attribute) and node.attr not in ("onnx", "py"):  # Those are files.
            return None if (owner := value(node.value)) is None else getattr(owner, node.attr)
        return usual.get(node.id) if isinstance(node, ast.Name) else None

    for node in (node for tree in snippets(page) for node in ast.walk(tree)):
        if isinstance(node, ast.Call) and (function := value(node.func)):
            inspect.signature(function).bind_partial(**{each.arg: 0 for each in node.keywords if each.arg})
