"""The course as a text: its order, its links, and where it explains its words. nbval runs its code."""

import re
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
INDEX, *LESSONS = sorted(FOLDER.glob("*.ipynb"))
BOLD = re.compile(r"\*\*(.+?)\*\*")
NOT_WORDS = re.compile(
    r"(?<=\])\(.*?\)|random_state"
)  # A link's address, and scikit-learn's name for a seed.
# The manual's words that the course does without. One that a lesson needs moves to the glossary.
UNEXPLAINED = (
    "autodiff autograd backprop backpropagation batchnorm converge decoder derivative dimension dropout "
    "dtype initializer moment perceptron provider regularization scalar sigmoid softmax"
).split()


def cells(path, kind=None):
    return [cell for cell in nbformat.read(path, 4).cells if kind in (None, cell.cell_type)]


def prose(path):
    return "\n".join(cell.source for cell in cells(path, "markdown"))


def reading(path):
    """All that a reader meets on a page before the glossary, in order: text, code and printed results."""
    parts = []
    for cell in cells(path):
        parts.append(cell.source)
        for output in cell.get("outputs", ()):
            printed = output.get("text") or output.get("data", {}).get("text/plain", "")
            is_a_stand_in = re.fullmatch(r"<.*>|\w+\(.*\)", printed)  # For a picture or a widget.
            parts.append("" if is_a_stand_in else printed)
    return NOT_WORDS.sub("", "\n".join(parts).partition("## Glossary")[0])


def glossary():
    """Each entry's forms, and the page that the glossary says explains it."""
    table = prose(INDEX).partition("## Glossary")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.+?) \| .+ \| (?:Above|\[\d+\]\((.+)\)) \|$", table, re.MULTILINE)
    return {tuple(forms.lower().split(", ")): page or INDEX.name for forms, page in rows}


def uses(text, entries):
    """Also in a name such as `val_loss`. The longest form wins: "confusion matrix" is no use of "matrix"."""
    entry_of = {form: entry for entry in entries for form in entry}
    forms = "|".join(map(re.escape, sorted(entry_of, key=len, reverse=True)))
    for found in re.finditer(rf"(?<![a-z])({forms})(?:e?s|e?d|ing)?(?![a-z])", text.lower()):
        yield entry_of[found[1]], found


def first_uses(pages, entries):
    """For each entry: the page of its first use, whether that is in bold, and the words around it."""
    first = {}
    for name, text in pages.items():
        bold = [range(*found.span()) for found in BOLD.finditer(text)]
        for entry, found in uses(text, entries):
            around = text[max(found.start() - 40, 0) : found.end() + 40]
            first.setdefault(entry, (name, any(found.start() in span for span in bold), around))
    return first


def test_each_word_is_first_used_where_it_is_explained():
    entries = glossary()
    first = first_uses({path.name: reading(path) for path in (INDEX, *LESSONS)}, entries)
    assert len(entries) > 100
    early = [
        f"{entry}: {first[entry]}" for entry, page in entries.items() if first[entry][:2] != (page, True)
    ]
    assert not early, "\n".join(early)


def test_a_word_that_comes_before_its_explanation_is_noticed():
    pages = {"one": "print(val_losses)", "two": "The **loss** is a number. An **epoch** is a round."}
    found = first_uses(pages, [("loss",), ("epoch",)])
    assert [found[entry][:2] for entry in [("loss",), ("epoch",)]] == [("one", False), ("two", True)]


def test_each_bold_word_is_in_the_glossary_and_no_other_jargon_is_used():
    entries = glossary()
    for path in (INDEX, *LESSONS):
        text = prose(path)
        for word in BOLD.findall(text):
            assert [found[0] for _, found in uses(word, entries)] == [word.lower()], f"{path.name}: {word}"
        assert [found[0] for _, found in uses(text, [(word,) for word in UNEXPLAINED])] == [], path.name


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_is_numbered_and_leads_on(path):
    number = LESSONS.index(path) + 1
    title, footer = prose(path).split("\n")[0].removeprefix("# "), cells(path)[-1].source
    assert path.name.startswith(f"{number:02}_") and title.startswith(f"{number}. ")
    assert f"[{title}]({path.name})" in prose(INDEX) and f"({INDEX.name})" in footer
    assert all(f"({following.name})" in footer for following in LESSONS[number : number + 1])


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_shows_its_results_and_hides_its_checks(path):
    for cell in cells(path, "code"):
        assert cell.execution_count and not re.search(r"assert|NBVAL", cell.source)
    everything = cells(path)
    (start,) = [at for at, cell in enumerate(everything) if cell.source.startswith("## Try\n")]
    for cell in everything[start:-1]:
        assert cell.source.count("<summary>Solution</summary>") == cell.source.count("```python") == 1


def test_links_lead_somewhere():
    for path in (INDEX, *LESSONS):
        for target in re.findall(r"\]\((?!http)([^)#]+)", prose(path)):
            assert (FOLDER / target).exists(), f"{path.name}: {target}"
