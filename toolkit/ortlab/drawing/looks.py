"""The colours and strokes of a graph picture, by class.

The live view gets them as CSS on JupyterLab's theme. A file gets them as plain attributes, which every
program that reads SVG knows.
"""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

Palette = Mapping[str, str]

KIND_COLOURS = {
    "layer": "#3f7fd1",
    "activation": "#d6453d",
    "normalization": "#2e9d5b",
    "pooling": "#17a2a8",
    "arithmetic": "#d9a012",
    "rearranging": "#8d7b68",
    "control": "#9c4dcc",
    "other": "#8a8a8a",
}
_FIXED = {"back": "#d96c06", "green": "#2e9d5b", "purple": "#9c4dcc", "red": "#d32f2f", "amber": "#b35900"}
_FIXED |= {"white": "#ffffff", "grey": "#808080", "none": "none", **KIND_COLOURS}
LIGHT = _FIXED | {
    **{"paper": "#ffffff", "ink": "#212121", "faint": "#616161", "line": "#9e9e9e", "accent": "#1976d2"},
    **{"well": "#eeeeee", "accent_tint": "#dfecf9", "back_tint": "#faeadc", "green_tint": "#e2f1e8"},
}
DARK = _FIXED | {
    **{"paper": "#111111", "ink": "#e8e8e8", "faint": "#b0b0b0", "line": "#757575", "accent": "#2196f3"},
    **{"well": "#383838", "accent_tint": "#132c40", "back_tint": "#3a220f", "green_tint": "#172e20"},
}
THEMED = _FIXED | {
    "paper": "var(--jp-layout-color1, #fff)",
    "ink": "var(--jp-ui-font-color1, #212121)",
    "faint": "var(--jp-ui-font-color2, #616161)",
    "line": "var(--jp-border-color0, #9e9e9e)",
    "accent": "var(--jp-brand-color1, #1976d2)",
    "well": "var(--jp-layout-color2, #eee)",
}
THEMED |= {
    f"{name}_tint": f"color-mix(in srgb, {THEMED[name]} 14%, {THEMED['paper']})"
    for name in ("accent", "back", "green")
}
FONT = "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif"
LABEL_SIZE = 11


def _text(colour: str, size: float, anchor: str = "middle") -> dict[str, object]:
    return {"fill": colour, "stroke": "none", "font-size": size, "text-anchor": anchor}


def _solid(fill: str, stroke: str, width: float = 1) -> dict[str, object]:
    return {"fill": fill, "stroke": stroke, "stroke-width": width, "stroke-dasharray": "none"}


# A later class overrides an earlier one. Shapes inherit from their group.
_LOOKS: dict[str, dict[str, object]] = {
    "paper": _solid("paper", "none"),
    "node": _solid("paper", "line"),
    "scope": _solid("paper", "line", 2),
    "port": _solid("well", "none"),
    **dict.fromkeys(["trainable", "mixed"], {"fill": "accent_tint", "stroke": "accent"}),
    **dict.fromkeys(["frozen", "blocked"], {"stroke-dasharray": "4 3"}),
    "backward": {"fill": "back_tint", "stroke": "back"},
    "loss": {"fill": "green_tint", "stroke": "green"},
    "frame": _solid("grey", "line"),
    "shade": {"fill-opacity": 0.05, "stroke-opacity": 0.6},
    "echo": _solid("well", "none"),
    "name": _text("ink", 13),
    "heading": _text("faint", 12, "start") | {"font-weight": "bold"},
    "detail": _text("faint", LABEL_SIZE),
    "shape": _text("faint", LABEL_SIZE),
    "caption": _text("faint", LABEL_SIZE, "start"),
    "number": _text("white", LABEL_SIZE),
    "word": _text("white", LABEL_SIZE),
    "veil": _solid("paper", "none") | {"fill-opacity": 0.7},
    "edge": _solid("faint", "faint"),
    "flow": _solid("accent", "accent", 2.5),
    "returning": _solid("back", "back", 2),
    "kept": {"stroke-dasharray": "2 3", "fill": "line", "stroke": "line"},
    "line": {"fill": "none"},
    "arrow": {"stroke": "none"},
    "tick": _solid("paper", "faint"),
    "on": _solid("accent", "accent"),
    "check": _solid("none", "white", 2),
    "cross": _solid("none", "red", 2),
    "chevron": _solid("none", "ink", 1.6),
    "hot": _solid("grey", "none") | {"fill-opacity": 0},
    "overlay": _solid("purple", "none"),
    "flagged": _solid("amber", "none"),
    "cause": _solid("red", "none"),
    **{f"of-{kind}": _solid(kind, "none") for kind in KIND_COLOURS},
    "wash": {"fill-opacity": 0.25},
}


def _resolved(look: Mapping[str, object], palette: Palette) -> dict[str, str]:
    return {
        name: palette[str(each)] if name in ("fill", "stroke") else str(each) for name, each in look.items()
    }


def css(palette: Palette, within: str = "") -> str:
    def declared(look: Mapping[str, object]) -> str:
        pairs = _resolved(look, palette).items()
        return "; ".join(f"{name}: {value}{'px' * (name == 'font-size')}" for name, value in pairs)

    return "\n".join(f"{within} .{name} {{ {declared(look)} }}" for name, look in _LOOKS.items())


def write_into(root: Element, palette: Palette) -> None:
    """Gives each element the attributes of its classes."""
    order = {name: at for at, name in enumerate(_LOOKS)}
    for element in root.iter():
        for name in sorted(order.keys() & element.get("class", "").split(), key=order.__getitem__):
            element.attrib |= _resolved(_LOOKS[name], palette)
