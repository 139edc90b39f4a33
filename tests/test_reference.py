"""Every public call explains itself at Shift-Tab, and its example runs."""

import builtins
import dataclasses
import doctest
import inspect
import re
import runpy
from pathlib import Path

import pytest
from IPython.core.oinspect import Inspector

import ortlab

reference = runpy.run_path(Path(__file__).parents[1] / "docs/reference.py")
ENTRIES = [entry for entries in reference["groups"]().values() for entry in entries]
CALLS = [entry for entry in ENTRIES if entry.is_call]
CLASSES = [entry for entry in ENTRIES if isinstance(entry.value, type)]
# From Python and other packages; and ortlab's own, where the argument's text explains it.
FAMILIAR = set(
    "Callable Iterable Mapping Sequence Literal Path Self Executor Client DataFrame Figure ModelProto Module "
    "Tensor PreTrainedModel Builder Value Loss Kind Status Contents ModelState".split()
)


def assert_none_has(entries, fault):
    faults = "\n".join(f"{entry.name}: {found}" for entry in entries if (found := fault(entry)))
    assert not faults, faults


def test_shift_tab_shows_each_docstring_and_no_inherited_internal_one():
    def fault(entry):
        shown = Inspector(theme_name="nocolor").info(entry.value)
        if not entry.sections[""] or entry.sections[""] not in shown["docstring"]:
            return "no docstring"
        if isinstance(entry.value, type) and vars(entry.value)["__doc__"] is None:
            return "only its base's docstring"
        return entry.is_call and re.search(r"`_\w+|Public constructor", shown["init_docstring"] or "")

    assert_none_has(ENTRIES, fault)


def test_every_argument_is_explained_and_no_other():
    def fault(entry):
        named, arguments = set(entry.listed("Args")), set(entry.signature.parameters)
        return arguments - named - set(entry.listed("Attributes")) | named - arguments

    assert_none_has(CALLS, fault)


def test_every_result_is_explained():
    def fault(entry):
        returns = not isinstance(entry.value, type) and str(entry.signature.return_annotation) != "None"
        return returns != ("Returns" in entry.sections)

    assert_none_has(CALLS, fault)


def test_every_public_attribute_is_explained():
    def fault(entry):
        ours = [base for base in entry.value.__mro__ if base.__module__.startswith("ortlab.")]
        names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
        if dataclasses.is_dataclass(entry.value) and entry.is_call:  # Its arguments are its attributes.
            names -= {field.name for field in dataclasses.fields(entry.value)}
        names -= {*reference["members"](entry.value), *re.findall(r"\w+", inspect.getdoc(entry.value))}
        return {name for name in names - reference["internal_names"](entry.value) if not name.startswith("_")}

    assert_none_has(CLASSES, fault)


def test_signatures_name_types_that_the_reference_explains():
    known = {*FAMILIAR, *dir(builtins), *reference["type_names"](), *(e.value.__name__ for e in CLASSES)}

    def fault(entry):
        annotations = [each.annotation for each in entry.signature.parameters.values()]
        annotations += [entry.signature.return_annotation] * (not isinstance(entry.value, type))
        if not all(isinstance(each, str | None) for each in annotations):
            return "it lacks an annotation, or its file `from __future__ import annotations`"
        return set(re.findall(r"\b[A-Z]\w+", " ".join(filter(None, annotations)))) - known

    assert "Any" not in known
    assert_none_has([entry for entry in ENTRIES if entry.is_call or entry.is_property], fault)


def test_optimizers_and_losses_give_their_formula_and_compare_with_torch():
    def fault(entry):
        return not (re.search(r"\n    (w|loss) = ", entry.sections[""]) and "torch" in entry.sections[""])

    formulas = [
        entry
        for entry in CLASSES
        if re.fullmatch(r"ortlab\.(optim\.(?!Optimizer|Block|Torch)|losses\.)\w+", entry.name)
    ]
    assert len(formulas) > 10
    assert_none_has(formulas, fault)


def case(entry):
    is_slow = "export_generator" in entry.sections.get("Example", "")
    return pytest.param(entry, id=entry.name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "entry", [case(each) for each in ENTRIES if each.is_call or "Example" in each.sections]
)
def test_the_example_runs(entry, in_empty_folder, undoing_registrations):
    text, report = entry.sections.get("Example", ""), []
    names = {"__name__": "__main__", "ortlab": ortlab}
    example = doctest.DocTestParser().get_doctest(text, names, entry.name, None, None)
    assert example.examples and "+SKIP" not in text
    assert not doctest.DocTestRunner(verbose=False).run(example, out=report.append).failed, "".join(report)


def test_the_page_is_current():
    assert reference["PAGE"].read_text("utf-8") == reference["page"](), "Run: python docs/reference.py"
