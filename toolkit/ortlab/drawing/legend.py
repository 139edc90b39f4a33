"""What the marks in a graph picture mean."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, tostring

from ortlab.drawing import looks, svg

_MEANINGS = {
    "flow": "a gradient flows back",
    "kept": "kept for the backward pass",
    "returning": "gradients",
    "trainable": "learns",
    "mixed": "partly",
    "frozen": "frozen",
    "blocked": "no gradient reaches it",
    **{f"of-{kind}": kind for kind in looks.KIND_COLOURS},
}
_SWATCH, _LINE = 22, 18


def entries(pictures: Iterable[Element], notes: Iterable[str]) -> list[tuple[str, str]]:
    """A class and its meaning, for each mark that the pictures have. A note has no class."""
    used = {name for picture in pictures for each in picture.iter() for name in each.get("class", "").split()}
    return [*(pair for pair in _MEANINGS.items() if pair[0] in used), *(("", note) for note in notes if note)]


def swatch_svg(kind: str) -> str:
    root = svg.add(None, "svg", "ortlab-key", xmlns=svg.NAMESPACE, width=18, height=16, viewBox="0 -1 18 16")
    _swatch(root, kind)
    return tostring(root, encoding="unicode") if kind else ""


def draw(root: Element, listed: list[tuple[str, str]], top: float, width: float) -> float:
    """Wraps the entries to `width`, and returns their height."""
    legend, x, y = svg.add(root, "g", "legend"), 0.0, 0
    for kind, meaning in listed:
        for text in _wrapped(meaning, width):
            wide = _SWATCH * bool(kind) + svg.text_width(text, looks.LABEL_SIZE)
            x, y = (0, y + _LINE) if x and (x + wide > width or not kind) else (x, y)
            entry = svg.group_at(legend, "", x, top + y)
            _swatch(entry, kind)
            svg.add(entry, "text", "caption", text, x=_SWATCH * bool(kind), y=11)
            x += wide + 10
    return y + _LINE if listed else 0


def _wrapped(text: str, width: float) -> list[str]:
    lines = [""]
    for word in text.split():
        if lines[-1] and svg.text_width(f"{lines[-1]} {word}", looks.LABEL_SIZE) > width:
            lines.append("")
        lines[-1] = f"{lines[-1]} {word}".lstrip()
    return lines


def _swatch(parent: Element, kind: str) -> None:
    if kind in ("flow", "kept", "returning"):
        svg.add(svg.add(parent, "g", f"edge {kind}"), "path", "line", d="M0 7L17 7")
    elif kind.startswith("of-"):
        svg.add(parent, "rect", kind, x=3, y=1, width=13, height=13, rx=3)
    elif kind:
        svg.tick(parent, kind, 3, 0)
