"""One tensor: where it comes from, where it goes, and what it holds."""

import io
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortlab.analysis.items import Item
from ortlab.base.errors import Error, UnknownNameError, UsageError, listing, suggestion
from ortlab.base.tables import shown
from ortlab.base.typing import Inputs, Targets
from ortlab.drawing.explorer import Explorer
from ortlab.drawing.statistics import statistics
from ortlab.drawing.training_outline import TrainingOutline
from ortlab.graph import walking
from ortlab.graph.signature import Array
from ortlab.model.contents import Contents
from ortlab.model.graph_info import Described

_MOST_LINKS, _MOST_PRINTED = 50, 400


class Tensors:
    """The values of the tensors that an explorer shows. Those that are computed need an example."""

    def __init__(self, explorer: Explorer) -> None:
        self.explorer = explorer
        self.inputs: Inputs | None = None
        self.target: Targets | None = None
        self._last: tuple[object, Array] | None = None
        self._constants: tuple[Contents, dict[str, TensorProto | NodeProto]] | None = None

    def forget(self) -> None:
        """Call when the weights or the example have changed."""
        self._last = None

    def require(self, name: str) -> None:
        known = (self.explorer.model.parameters, self.explorer.values, self._in_file())
        leaves = self.explorer.outline.root.leaves()
        if not isinstance(name, str) or not (
            any(name in each for each in known)
            or any(
                name in leaf.outputs or any(link.value == name for link in leaf.incoming) for leaf in leaves
            )
        ):
            hint = suggestion(str(name), [*self.explorer.model.parameters, *self.explorer.values][:5000])
            raise UnknownNameError(f"The graph has no tensor {name!r}. {hint}")

    def stored(self, name: str) -> Array | None:
        """A weight or a constant, not copied. It takes no lock, so that a click does not wait for a step."""
        model, outline = self.explorer.model, self.explorer.outline
        if name in model.parameters:
            tensor = model.core.by_any_name[name]
            unread = tensor.unread
            array = unread.glance() if unread else tensor.array
            return array.T if tensor.copies.get(name) else array
        if name in model.core.contents.unread:
            return model.core.contents.unread[name].glance()
        if isinstance(found := self._in_file().get(name), NodeProto):
            value = helper.get_attribute_value(found.attribute[0])
            if not isinstance(value, TensorProto):
                return np.array(value, np.float32 if "float" in found.attribute[0].name else None)
            found = value
        if found is not None:
            return numpy_helper.to_array(found)
        return outline.constants.get(name) if isinstance(outline, TrainingOutline) else None

    def values(self, name: str) -> Array:
        self.require(name)
        if (array := self.stored(name)) is not None:
            return array
        key, last = (name, self.explorer.model.core.contents), self._last
        if last is None or last[0] != key:
            last = self._last = key, self._computed(name)
        return last[1]

    def details(self, name: str) -> dict[str, Any]:
        """Plain data for the page."""
        explorer, parameters = self.explorer, self.explorer.model.parameters
        parameter = parameters[name] if name in parameters else None  # noqa: SIM401 `get` would look for a near name.
        leaves = list(explorer.outline.root.leaves())
        readers = [
            leaf
            for leaf in leaves
            if any(link.value == name for link in leaf.incoming)
            or (leaf.node and name in leaf.node.input)
            or (parameter and parameter.name in leaf.weights)
        ]
        makers = [leaf for leaf in leaves if name in leaf.outputs]
        described = Described("float32", parameter.shape) if parameter else ""
        return {
            "tensor": explorer.tensor_keys.of(name),
            "title": shown(parameter.name if parameter else name),
            "kind": parameter.kind if parameter else "constant" if name in self._in_file() else "tensor",
            "file_name": shown(parameter.initializer)
            if parameter and parameter.initializer != parameter.name
            else "",
            "type": str(explorer.values.get(parameter.initializer if parameter else name, described)),
            "reason": parameter.reason if parameter else _labels_note(explorer.zip_maps.get(name)),
            "made_by": [link_to(explorer, item) for item in makers],
            "read_by": [link_to(explorer, item) for item in readers[:_MOST_LINKS]],
            "values": self.contents(name),
        }

    def contents(self, name: str) -> dict[str, Any]:
        from ortlab.drawing.tensor_pictures import picture_of  # matplotlib is slow to import.

        try:
            array = self.values(name)
        except Error as error:
            return {"note": str(error)}
        model = self.explorer.model
        text = np.array2string(array, 60, precision=4, separator=", ", threshold=_MOST_PRINTED, edgeitems=3)
        is_weight = name in model.parameters or name.removeprefix("gradient of ") in model.parameters
        return {
            "tensor": self.explorer.tensor_keys.of(name),
            "shape": Described("", array.shape).shape_text,
            "text": "\n".join(shown(line) for line in text.splitlines()[:200]),
            **(statistics(array) if array.size > 1 else {}),
            **picture_of(array, is_weight, name in model.inputs),
        }

    def _computed(self, name: str) -> Array:
        model, session = self.explorer.model, self.explorer.session
        weight = name.removeprefix("gradient of ")
        of_model = name in self.explorer.own.aliases or name in model.core.graph_info().values
        if self.explorer.training and not of_model:
            if weight not in model.trainable:
                raise UsageError(f"{name!r} exists only within a step, and cannot be read.")
            if session is None or self.inputs is None or self.target is None:
                raise UsageError(
                    "A gradient needs a session and an example: GraphView(session, inputs=x, target=y)."
                )
            return session.gradients(self.inputs, self.target)[weight]
        if self.inputs is None:
            raise UsageError("To see the values, give the view an example: GraphView(model, inputs=x).")
        source = self.explorer.zip_maps[name].input[0] if name in self.explorer.zip_maps else name
        found = model.intermediates(self.inputs, source).get(source)
        if not isinstance(found, np.ndarray):
            raise UsageError(f"{name!r} is no tensor in inference.")
        return found

    def _in_file(self) -> dict[str, TensorProto | NodeProto]:
        """The initializers and Constant nodes, also those in bodies."""
        contents = self.explorer.model.core.contents
        if self._constants is None or self._constants[0] is not contents:
            found: dict[str, TensorProto | NodeProto] = {}
            for graph in walking.graphs(contents.without_weights.graph):
                found |= {tensor.name: tensor for tensor in graph.initializer}
                found |= {
                    node.output[0]: node
                    for node in graph.node
                    if node.op_type == "Constant" and node.output and node.attribute
                    if node.attribute[0].name != "sparse_value"
                }
            self._constants = contents, found
        return self._constants[1]


def _labels_note(zip_map: NodeProto | None) -> str:
    if zip_map is None:
        return ""
    labels = [each for own in zip_map.attribute for each in helper.get_attribute_value(own)]
    names = [each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in labels]
    return f"The file gives each row as a dict, with the keys {listing(names, 12)}."


def link_to(explorer: Explorer, item: Item) -> dict[str, Any]:
    return {"key": explorer.key(item), "name": shown(item.name), "kind": shown(item.op or item.role, 40)}


def as_npy(array: Array) -> bytes:
    """Text and the narrow number types get a type that NumPy can read back on its own."""
    if array.dtype.kind == "O":
        array = np.array(
            [each.decode(errors="replace") if isinstance(each, bytes) else each for each in array.flat], str
        ).reshape(array.shape)
    elif array.dtype.isbuiltin == 2:
        array = array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()
