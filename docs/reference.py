"""Makes docs/reference.md from the docstrings of the public calls.

python docs/reference.py
"""

import ast
import functools
import importlib
import inspect
import itertools
import pkgutil
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import ortlab
import ortlab.typing

PAGE = Path(__file__).with_suffix(".md")
MODULES = (
    ortlab,
    ortlab.optim,
    ortlab.losses,
    ortlab.schedules,
    ortlab.extensions,
    ortlab.toys,
    ortlab.widgets,
)
# The classes that calls return. Users never make one, so these have attributes and no arguments.
RESULTS = {
    "data.splitting": "Split",
    "data.preprocessor": "Preprocessor",
    "drawing.selection": "Selection",
    "experiments.rates": "RateSearch",
    "experiments.results": "Sweep Trial",
    "api.comparison": "ComparisonTable",
    "api.timing": "Timing",
    "inspection.gradient_check": "GradientReport Comparison",
    "inspection.explanation": "Explanation",
    "inspection.health": "Health Layer Problem",
    "inspection.inside": "Profile",
    "inspection.report": "Report",
    "inspection.summary": "Summary Row",
    "base.installation": "InstallationReport",
    "model.diagnosis": "Diagnosis Blocker",
    "model.parameter": "Parameters",
    "runtime.libraries": "Library",
}
# What a class and its subclasses offer only to ortlab's other layers. It may change in any release.
INTERNAL = {
    "Answering": "answered",
    "Block": "as_rule graph",
    "History": "add",
    "Host": "set_state",
    "Loss": "samples_meet",
    "Model": "core",
    "Optimizer": "bounds by_pattern cannot_overflow rates_at recipe settings_for state_kind",
    "Preprocessor": "as_json copy forget_outputs kept_if_valid of parse restore write_into",
    "Session": "core",
    "View": "children open model_id send hold_sync",
}
OPENING = """# Reference

Every public call, as Shift-Tab and `help()` show it. `python docs/reference.py` makes this page.
What is not on it is internal, and may change in any release.

Each example runs as a test, in an empty folder, after `import ortlab`. Most use `ortlab.toys.mlp`, a small
network with the layers `hidden1` and `head`, and `ortlab.toys.points`, a pair of points and their classes.
"""
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)


class Entry(NamedTuple):
    """`name` is what a user types. A method or a property has its class as `owner`."""

    name: str
    value: object
    owner: type | None = None
    is_result: bool = False

    @property
    def is_property(self):
        return isinstance(self.value, property | functools.cached_property)

    @property
    def is_call(self):
        is_error = isinstance(self.value, type) and issubclass(self.value, Exception)
        return not (self.is_property or self.is_result or is_error)

    @property
    def signature(self):
        if self.is_property:
            getter = self.value.fget if isinstance(self.value, property) else self.value.func
            return inspect.Signature(return_annotation=inspect.signature(getter).return_annotation)
        found = inspect.signature(self.value)
        return found.replace(parameters=[each for each in found.parameters.values() if each.name != "self"])

    @property
    def sections(self):
        """The docstring's sections by title. The text before the first has the title ""."""
        opening, *rest = _SECTION.split(inspect.getdoc(self.value) or "")
        bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
        return {"": opening.strip(), **dict(zip(rest[::2], bodies, strict=True))}

    def listed(self, title):
        """The text for each name in a section such as Args."""
        items = re.findall(r"^(\w+): (.*(?:\n +.*)*)", self.sections.get(title, ""), re.MULTILINE)
        return {name: " ".join(text.split()) for name, text in items}


def internal_names(kind):
    return {name for base in kind.__mro__ for name in INTERNAL.get(base.__name__, "").split()}


def members(kind):
    """The public methods and properties that ortlab gives a class, from its own to its bases'."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ortlab.")]
    names = dict.fromkeys(name for base in ours for name in vars(base) if name not in internal_names(kind))
    found = {name: getattr(kind, name) for name in names if not name.startswith("_") or name == "__call__"}
    return {
        name: value
        for name, value in found.items()
        if inspect.isroutine(value) or isinstance(value, property | functools.cached_property)
    }


def groups():
    """The entries of each module, and then the results. A docstring that classes share stands once."""
    named = {
        module.__name__: [
            Entry(f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__
        ]
        for module in MODULES
    }
    named["Results"] = [
        Entry(name, pkgutil.resolve_name(f"ortlab.{module}:{name}"), is_result=True)
        for module, names in RESULTS.items()
        for name in names.split()
    ]
    found, seen = {}, set()
    for title, entries in named.items():
        found[title] = []
        for entry in sorted((each for each in entries if not inspect.ismodule(each.value)), key=_place):
            found[title].append(entry)
            for name, value in members(entry.value).items() if isinstance(entry.value, type) else ():
                source = next((base for base in entry.value.__mro__ if _documents(base, name)), entry.value)
                if (source, name) not in seen:
                    seen.add((source, name))
                    found[title].append(Entry(f"{entry.value.__name__}.{name}", value, entry.value))
    return found


def type_names():
    """What each name in `ortlab.typing` stands for."""
    found = {"PathLike": "A path, as a string or a `pathlib.Path`."}
    imports = [n for n in ast.parse(inspect.getsource(ortlab.typing)).body if isinstance(n, ast.ImportFrom)]
    for home in (inspect.getsource(importlib.import_module(each.module)) for each in imports):
        for node, following in itertools.pairwise(ast.parse(home).body):
            if isinstance(node, ast.ClassDef) and node.name in ortlab.typing.__all__:
                found[node.name] = ast.get_docstring(node)
            elif isinstance(node, ast.AnnAssign) and node.target.id in set(ortlab.typing.__all__) - {
                "PathLike"
            }:
                found[node.target.id] = following.value.value
    return {name: " ".join(found[name].split()) for name in sorted(found)}


def page():
    parts, contents = [], ["| Module | Names |", "|---|---|"]
    for title, entries in groups().items():
        links = (f"[{each.name.split('.')[-1]}](#{_anchor(each.name)})" for each in entries if not each.owner)
        contents.append(f"| [{title}](#{_anchor(title)}) | {', '.join(links)} |")
        module = next((each for each in MODULES if each.__name__ == title), None)
        parts += [f"## {title}", inspect.getdoc(module) if module else "The objects that calls return."]
        parts += [_markdown(each, entries) for each in entries if not each.is_property]
    contents.append("| [Types](#types) | The names in the signatures |")
    parts += [
        "## Types",
        "The signatures use these names, from `ortlab.typing`.",
        _table("Type", type_names()),
    ]
    return "\n\n".join([OPENING.strip(), "\n".join(contents), *parts]) + "\n"


def _documents(kind, name):
    member = vars(kind).get(name)
    return member is not None and bool(getattr(member, "__func__", member).__doc__)


def _place(entry):
    """By name, with base classes first and errors last."""
    is_error = isinstance(entry.value, type) and issubclass(entry.value, Exception)
    is_base = entry.value in (ortlab.Error, ortlab.optim.Optimizer)
    return is_error, not is_base, entry.name.lower()


def _anchor(heading):
    return re.sub(r"[^\w-]", "", heading.lower())


def _table(heading, texts):
    rows = (f"| `{name}` | {text.replace('|', '&#124;')} |" for name, text in texts.items())
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *rows])


def _call_text(entry):
    """The signature as in the source, on several lines if it is long."""

    def plain(annotation):
        return annotation if annotation is inspect.Signature.empty else _Text(annotation)

    signature = entry.signature
    shown = signature.replace(
        parameters=[
            each.replace(annotation=plain(each.annotation)) for each in signature.parameters.values()
        ],
        return_annotation=signature.empty
        if isinstance(entry.value, type)
        else plain(signature.return_annotation),
    )
    if len(text := f"{entry.name}{shown}") <= 100:
        return text
    arguments, arrow, result = str(shown).partition(" -> ")
    each = re.split(r", (?=\*|/|\w+[:=])", arguments[1:-1])
    return f"{entry.name}(\n" + "".join(f"    {one},\n" for one in each) + f"){arrow}{result}"


class _Text(str):
    """An annotation that a signature prints without quotes."""

    __repr__ = str.__str__


def _markdown(entry, others):
    sections = entry.sections
    parts = [f"{'####' if entry.owner else '###'} {entry.name}"]
    if entry.is_call:
        parts.append(f"```\n{_call_text(entry)}\n```")
    parts.append(sections[""])
    properties = {
        each.name.split(".")[-1]: " ".join(each.sections[""].split())
        for each in others
        if each.is_property and each.owner is entry.value
    }
    tables = {
        "Argument": entry.listed("Args"),
        "Attribute": entry.listed("Attributes") | properties,
        "Raises": entry.listed("Raises"),
    }
    parts += [_table(heading, texts) for heading, texts in tables.items() if texts]
    if "Returns" in sections:
        parts.append(f"**Returns:** {' '.join(sections['Returns'].split())}")
    if "Example" in sections:
        parts.append(f"```pycon\n{sections['Example']}\n```")
    return "\n\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
