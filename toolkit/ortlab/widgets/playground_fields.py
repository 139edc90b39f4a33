"""What the Playground calls each setting, and its line of help."""

import re
from collections.abc import Iterable

from ortlab.base.errors import UsageError, suggestion

# In groups, as on the page.
FIELDS = [
    {"setup": ("setup", "Ready-made settings that each show one thing, such as overfitting.")},
    {
        "data": ("data", "The points to learn. Choose empty to draw your own. Drawings stay in this list."),
        "task": ("task", "Classification tells each point's class. Regression predicts a number for it."),
        "noise": ("noise", "How far each point is moved at random. More noise mixes the classes."),
        "holdout": (
            "held-out share",
            "The ringed points, which only test the network. The curves call them validation.",
        ),
        "seed": ("seed", "Another number gives other random points and other starting weights."),
    },
    {
        "layers": ("layers", "The number of hidden layers, from 0 to 6. Each builds on the one before it."),
        "width": (
            "width",
            "Neurons in each hidden layer, from 1 to 16: one number, or a list such as 8, 4, 2.",
        ),
        "activation": ("activation", "The bend that each neuron applies to its sum. Linear has none."),
    },
    {
        "optimizer": ("optimizer", "The rule that decides how to change each weight after a batch."),
        "lr": (
            "learning rate",
            "How far the weights move in a step. Too low is slow, and too high jumps about.",
        ),
        "batch_size": ("batch size", "How many points each step learns from. Fewer make the steps noisier."),
        "l1": ("L1", "A penalty that drives weights of little use to 0. Try 0.0003."),
        "l2": ("L2", "A penalty on large weights, which makes the picture smoother. Try 0.003."),
        "speed": ("epochs/s", "The most passes over the points in a second. Lower it to watch closely."),
    },
]
_LABELS = {name: label for group in FIELDS for name, (label, _) in group.items()}
_PARTS = ("settings", "draw", "neurons", "curves", "export")


def hidden_controls(hide: Iterable[str] | str) -> list[str]:
    """The names of what to leave out, from names or labels in any letter case."""
    known = {name: name for name in (*_LABELS, "features", *_PARTS)}
    known |= {label.casefold(): name for name, label in _LABELS.items()}
    given = map(str, hide) if isinstance(hide, Iterable) and not isinstance(hide, str) else [str(hide)]
    hidden = []
    for name in given:
        if name.casefold() not in known:
            raise UsageError(f"There is no control {name!r} to hide. {suggestion(name, known)}")
        hidden.append(known[name.casefold()])
    return [*hidden, *_LABELS, "features"] if "settings" in hidden else hidden


def with_label(message: str) -> str:
    """An error that begins with a setting's name, with the field's label in its place."""
    message = message.partition(" To number other classes")[0].replace("not ''.", "not blank.")
    return re.sub(r"^\w+", lambda first: _LABELS.get(first[0], first[0]), message)
