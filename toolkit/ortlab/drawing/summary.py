"""What a model shows as in a notebook."""

import base64
from html import escape

from ortlab.drawing.graph_picture import GraphPicture, shown
from ortlab.graph.signature import shape_text
from ortlab.model.model import Model
from ortlab.model.parameter import Parameter

MOST_ROWS = 16


def listed(model: Model) -> list[Parameter]:
    """Weights, buffers, and the constants that a user has unfrozen."""
    return [each for each in model.parameters.values() if not each._tensor.embedded]


def totals(model: Model) -> str:
    weights = [each for each in listed(model) if each.kind != "buffer"]
    return (
        f"{sum(each.size for each in weights if each.trainable):,} of "
        f"{sum(each.size for each in weights):,} weights learn"
    )


def model_html(model: Model, picture: GraphPicture | None = None) -> str:
    """The graph as an image, which needs no trust, beside a table of the first parameters."""
    image = base64.b64encode((picture or GraphPicture(model)).svg(standalone=True).encode()).decode()
    return (
        f'<table><tr><td><img alt="The model\'s graph" src="data:image/svg+xml;base64,{image}"></td><td '
        f'valign="top">{table_html(model)}</td></tr></table>'
    )


def table_html(model: Model) -> str:
    parameters = listed(model)
    rows = [
        [
            each.name,
            shape_text(each.shape),
            f"{each.size:,}",
            "learns" if each.trainable else each.reason or "frozen",
        ]
        for each in parameters[:MOST_ROWS]
    ]
    if len(parameters) > MOST_ROWS:
        rows.append([f"and {len(parameters) - MOST_ROWS} more", "", "", ""])
    # The class keeps MathJax from reading a name between dollar signs as a formula.
    body = "".join(
        "<tr>" + "".join(f"<td>{escape(shown(cell))}</td>" for cell in row) + "</tr>" for row in rows
    )
    return (
        '<table class="tex2jax_ignore mathjax_ignore"><tr><th '
        f'colspan="4">{totals(model)}</th></tr>{body}</table>'
    )
