"""A model's graph, to explore and to choose what learns."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.base import files
from ortlab.base.errors import Error, UsageError
from ortlab.base.files import PathLike
from ortlab.base.tables import bytes_text
from ortlab.base.typing import Inputs, Targets
from ortlab.drawing import graph_picture, overlays
from ortlab.drawing.marks import causes_of
from ortlab.drawing.properties import properties_of
from ortlab.drawing.tensor_details import as_npy, link_to
from ortlab.graph import walking
from ortlab.graph.signature import Array
from ortlab.inspection.inside import Profile
from ortlab.model import presets
from ortlab.widgets.graph_state import THE_MODEL, GraphState
from ortlab.widgets.view import script, style

_MOST_FOUND, _LARGEST_DOWNLOAD = 50, 200e6


class GraphView(GraphState):
    """Shows a model's graph by its modules. Open them, look at values, and tick what learns.

    Args:
        model: A model; a session, whose loss the training graph then has; or an `ORTModule` that has run.
        overlay: What to paint on the boxes: "kinds", "parameters", "gradients", "moved", "time", a profile,
            or your own numbers by name.
        training: Whether to show the graph of a training step, with the loss and the backward pass.
        inputs: An example batch, for the values of tensors and for times.
        target: The example's target. With a session it gives gradients, and the times of the backward pass.

    Attributes:
        selection: A `Selection`, or None. To follow it, use `view.observe(function, "selection")`.
        svg: The picture on the page, as text.
        error: The message that the widget shows after a click has failed, or nothing.

    Example:
        >>> view = ortlab.widgets.GraphView(ortlab.toys.mlp([2, 4, 2]), overlay="parameters")
        >>> view.select("head").selection.parameters
        ('head.weight', 'head.bias')
    """

    _esm = script("tickets", "viewport", "graph_search", "graph_details", "graph_view")
    _css = style("graph_view") + graph_picture.STYLE

    def __init__(
        self,
        model: Model | Session,
        *,
        overlay: str | Mapping[str, float] | None = None,
        training: bool = False,
        inputs: Inputs | None = None,
        target: Targets | None = None,
    ) -> None:
        super().__init__(model)
        self._tensors.inputs, self._tensors.target = inputs, target
        self._show(training, False)
        self.overlay = overlay
        self._attach()

    @property
    def overlay(self) -> str | Mapping[str, float] | None:
        """What is painted on the boxes, or None. Assign anything that the argument `overlay` takes."""
        return self._overlay

    @overlay.setter
    def overlay(self, given: str | Mapping[str, float] | None) -> None:
        given = dict(given.items()) if hasattr(given, "items") and not isinstance(given, Profile) else given  # type: ignore[union-attr]
        overlays.check(self._explorer, given)
        self._profile = self._timed() if given == "time" else None
        self._overlay = given
        self._own_numbers = given if isinstance(given, Mapping) else self._own_numbers
        self._want_norms(given == "gradients")
        self._paint()

    @property
    def inputs(self) -> Inputs | None:
        """The example batch, or None. Assign another at any time."""
        return self._tensors.inputs

    @inputs.setter
    def inputs(self, example: Inputs | None) -> None:
        self._tensors.inputs = example
        self._example_changed()

    @property
    def target(self) -> Targets | None:
        """The example's target, or None. Assign another at any time."""
        return self._tensors.target

    @target.setter
    def target(self, example: Targets | None) -> None:
        self._tensors.target = example
        self._example_changed()

    @property
    def training(self) -> bool:
        """Whether the graph of a training step shows: forward pass, loss and backward pass. Assignable."""
        return self._explorer.training

    @training.setter
    def training(self, shown: bool) -> None:
        self._show(bool(shown), self.shape_nodes)
        self._retime()

    @property
    def shape_nodes(self) -> bool:
        """Whether the nodes that only compute shapes, or only prepare weights, show. Assignable."""
        return self._explorer.shape_nodes

    @shape_nodes.setter
    def shape_nodes(self, shown: bool) -> None:
        self._show(self.training, bool(shown))

    @property
    def flat(self) -> bool:
        """Whether the nodes show without their modules, as far as 250 boxes allow. Assignable."""
        return self._explorer.flat

    @flat.setter
    def flat(self, flat: bool) -> None:
        with self._lock:
            self._explorer.set_flat(bool(flat))
            self._draw()

    @property
    def properties(self) -> dict[str, object]:
        """The file's producer, IR version, opsets, description and metadata, and a count of its operators."""
        return properties_of(self._model)

    def expand(self, *names: str) -> GraphView:
        """Open modules, and those around them, to show what is inside.

        Args:
            names: The modules' names. With none, all are opened, as far as 250 boxes allow.

        Returns:
            The view itself.

        Example:
            >>> view = ortlab.widgets.GraphView(ortlab.toys.mlp([2, 4, 2]))
            >>> "Tanh" in view.expand("hidden1").svg
            True
        """
        with self._lock:
            items = [item for name in names for item in self._explorer.counterparts(name)]
            if not names:
                self._explorer.open_all()
            return self._set_open([each for item in items for each in (*self._around(item), item)], True)

    def collapse(self, *names: str) -> GraphView:
        """Close modules, so that each is one box.

        Args:
            names: The modules' names. With none, all are closed.

        Returns:
            The view itself.

        Example:
            >>> view = ortlab.widgets.GraphView(ortlab.toys.mlp([2, 4, 2]))
            >>> view.collapse().expand("hidden1")
            GraphView()
        """
        with self._lock:
            items = [item for name in names for item in self._explorer.counterparts(name)]
            return self._set_open(items or self._explorer.outline.items[1:], False)

    def select(self, name: str | None) -> GraphView:
        """Select a node or a module, as a click does, and show its details.

        Args:
            name: Its name or title. A tensor's or a weight's name finds its node. None selects nothing.

        Returns:
            The view itself.

        Example:
            >>> view = ortlab.widgets.GraphView(ortlab.toys.mlp([2, 4, 2]))
            >>> view.select("/hidden1/Tanh").selection.op
            'Tanh'
        """
        item = None if name is None else self._explorer.find(name)
        return self._select(item, self._around(item) if item else [])

    def select_tensor(self, name: str) -> GraphView:
        """Select a tensor, as a click on its edge does, and show its values.

        Args:
            name: The name of a weight, a constant, or anything that a node computes.

        Returns:
            The view itself.

        Example:
            >>> view = ortlab.widgets.GraphView(ortlab.toys.mlp([2, 4, 2]))
            >>> view.select_tensor("head.weight").selection.name
            'head.weight'
        """
        self._tensors.require(name)
        return self._select(name, [])

    def values(self, name: str) -> Array:
        """Read a tensor's values.

        Args:
            name: The name of a weight or a constant. If the view has `inputs`, also that of anything that a
                node computes, which is read as in inference.

        Returns:
            A copy, as a NumPy array.

        Example:
            >>> view = ortlab.widgets.GraphView(ortlab.toys.mlp([2, 4, 2]), inputs=[[0.0, 1.0]])
            >>> view.values("hidden1.output").shape
            (1, 4)
        """
        self._tensors.forget()  # The weights may have changed a moment ago.
        array = self._tensors.values(name)
        with self._model.core.lock:
            return np.array(array)

    def search(self, text: str) -> list[str]:
        """Find boxes, as the search field does.

        Args:
            text: Words or a glob, in any letter case, to find in a name, an operator, a tensor or a weight.

        Returns:
            The names of the boxes that match, best first.

        Example:
            >>> view = ortlab.widgets.GraphView(ortlab.toys.mlp([2, 4, 2]))
            >>> view.search("tanh")
            ['/hidden1/Tanh']
        """
        return [item.name for item in self._explorer.search(str(text))]

    def mark(self, notes: Mapping[str, str]) -> GraphView:
        """Put badges on boxes, and on the closed modules around them. Earlier badges are removed.

        Args:
            notes: Text by the name of a node, module, tensor or weight. What precedes a colon goes on the
                badge, and the details show all of it.

        Returns:
            The view itself.

        Example:
            >>> view = ortlab.widgets.GraphView(ortlab.toys.mlp([2, 4, 2]))
            >>> "slow" in view.mark({"head": "slow: takes half of the time"}).svg
            True
        """
        if not isinstance(notes, Mapping):
            raise UsageError(f"Marks are text by name, not {notes!r:.60}.")
        folded = {walking.label(node) for node in self._model.core.contents.without_weights.graph.node}
        for name in notes.keys() - folded:
            if name not in self._model.parameters and name not in self._explorer.own.aliases:
                self._explorer.outline.find(name)
        with self._lock:
            self._picture.notes = {name: str(text) for name, text in notes.items()}
            self._draw()
        return self

    def save_svg(self, path: PathLike) -> None:
        """Write the picture as it is now, in light colours and with a legend.

        Args:
            path: The SVG file.

        Example:
            >>> ortlab.widgets.GraphView(ortlab.toys.mlp([2, 4, 2])).save_svg("graph.svg")
        """
        _write(path, self._standalone().encode())

    def save_png(self, path: PathLike) -> None:
        """Write the picture of `save_svg` as pixels, at twice its size on the page.

        Args:
            path: The PNG file.

        Example:
            >>> ortlab.widgets.GraphView(ortlab.toys.mlp([2, 4, 2])).save_png("graph.png")
        """
        _write(path, self._png())

    def save_npy(self, name: str, path: PathLike) -> None:
        """Write a tensor's values to a file for `numpy.load`.

        Args:
            name: The tensor, as for `values`.
            path: The `.npy` file.

        Example:
            >>> ortlab.widgets.GraphView(ortlab.toys.mlp([2, 4, 2])).save_npy("head.weight", "weight.npy")
        """
        _write(path, as_npy(self.values(name)))

    def _timed(self) -> Profile:
        session, inputs, target = self._explorer.session, self.inputs, self.target
        if self.training and session and inputs is not None and target is not None:
            return session.profile(inputs, target, runs=3)
        return self._model.profile(inputs, runs=3)

    def _retime(self) -> None:
        if self._overlay == "time":
            self.overlay = "time"

    def _example_changed(self) -> None:
        self._tensors.forget()
        self._describe()
        self._retime()

    def _on_open(self, key: int) -> None:
        item = self._explorer.item(key)
        self._set_open([item], not self._explorer.is_open(item))

    def _on_open_all(self, opened: bool) -> None:
        self.expand() if opened else self.collapse()

    def _on_select(self, key: int | None) -> None:
        self.select(None if key is None else self._explorer.item(key).name)

    def _on_select_tensor(self, keys: list[int]) -> None:
        with self._lock:
            self._tensors.forget()
            self._selected, self._beside = self._explorer.tensor_keys.names[keys[0]], keys[1:_MOST_FOUND]
            self._describe()

    def _on_properties(self) -> None:
        self._select(None if self._selected is THE_MODEL else THE_MODEL, [])

    def _on_all_weights(self) -> None:
        self._all_weights = True
        self._describe()

    def _on_toggle(self, key: int) -> None:
        item = self._explorer.item(key)
        if able := self._explorer.able(item):
            self._on_set(able, not self._model.core.trainable.issuperset(able))
        else:  # No weight here can learn, so go to the node that blocks the gradient.
            self.select([*causes_of(self._explorer, item), item][0].name)

    def _on_from_here(self, key: int) -> None:
        names = presets.from_here([self._explorer.item(key)]).intersection(self._model.diagnose().learnable)
        if not names:
            raise Error("Nothing from here on can learn.")
        self._model.train_only(*names)

    def _on_undo(self) -> None:
        self._choices.undo()

    def _on_search(self, text: str) -> None:
        found = self._explorer.search(text)
        rows = [link_to(self._explorer, item) for item in found[:_MOST_FOUND]]
        self.send({"found": rows, "count": len(found), "text": text})

    def _on_switch(self, name: str, value: Any) -> None:
        if name in ("overlay", "training", "shape_nodes", "flat"):
            setattr(self, name, self._own_numbers if value == "own" else value or None)

    def _on_export(self, form: str, request: float, tensor: int | None = None) -> None:
        """Every page that shows this view gets the answer. The one that made `request` saves it."""
        if tensor is None:
            stem, content = "graph", self._png() if form == "png" else self._standalone().encode()
        else:
            name = self._explorer.tensor_keys.names[tensor]
            if (size := self._tensors.values(name).nbytes) > _LARGEST_DOWNLOAD:
                raise Error(
                    f"At {bytes_text(size)} this is too large for the page. Use view.save_npy(name, path)."
                )
            stem, content = (
                re.sub(r"[^\w.-]+", "_", name).strip("_.")[-100:] or "tensor",
                as_npy(self.values(name)),
            )
        self.send({"file": f"{stem}.{form}", "request": request}, [content])


def _write(path: PathLike, content: bytes) -> None:
    with files.replacing(path) as file:
        file.write(content)
