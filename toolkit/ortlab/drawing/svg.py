"""Small parts of an SVG picture. Paths use only absolute M, L, C and Z, which `raster` can read."""

import functools
import unicodedata
from xml.etree.ElementTree import Element

NAMESPACE = "http://www.w3.org/2000/svg"
_TICKS = {"trainable": "M3 7L6 10L11 4", "mixed": "M3.5 7L10.5 7", "blocked": "M4 4L10 10M10 4L4 10"}
_WIDTHS = {
    **dict.fromkeys(" .,·:;'|!ijlI/()[]ftr-", 0.38),
    **dict.fromkeys("mwMW%@+\N{MULTIPLICATION SIGN}…", 0.88),
}


def add(parent: Element | None, tag: str, classes: str = "", text: str = "", **attributes: object) -> Element:
    values = {
        name: f"{each:.1f}" if isinstance(each, float) else str(each) for name, each in attributes.items()
    }
    element = Element(tag, values | ({"class": " ".join(classes.split())} if classes else {}))
    element.text = text
    if parent is not None:
        parent.append(element)
    return element


def group_at(parent: Element, classes: str, x: float, y: float) -> Element:
    return add(parent, "g", classes, transform=f"translate({x:.1f} {y:.1f})")


def tick(parent: Element, state: str, x: float, y: float) -> Element:
    """A box of 14 by 14, which says whether something learns."""
    group = group_at(parent, "tick on" if state in ("trainable", "mixed") else "tick", x, y)
    add(group, "rect", width=14, height=14, rx=3)
    if state in _TICKS:
        add(group, "path", "cross" if state == "blocked" else "check", d=_TICKS[state])
    return group


@functools.lru_cache(maxsize=4096)
def text_width(text: str, size: float) -> float:
    """On the generous side, since the reader's font is unknown."""
    return size * sum(
        _WIDTHS.get(each)
        or (1.0 if unicodedata.east_asian_width(each) in "WF" else 0.7 if each.isupper() else 0.63)
        for each in text
    )
