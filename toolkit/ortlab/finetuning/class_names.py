"""The names of a model's classes: in its record, in its publisher's metadata, and across a new head."""

import ast
import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeGuard

import numpy as np
from onnx import ModelProto

from ortlab.base.errors import UsageError, listing
from ortlab.finetuning import adapters
from ortlab.finetuning.dequantizing import dequantized
from ortlab.finetuning.detectors import DetectorHead
from ortlab.finetuning.graft import Graft
from ortlab.finetuning.last_layer import last_layer
from ortlab.finetuning.new_head import NewHead
from ortlab.graph import coefficients, editing, metadata, modes, walking
from ortlab.graph.reading import Opened
from ortlab.graph.signature import Array
from ortlab.model import trials
from ortlab.model.contents import Contents
from ortlab.model.quantized import quantized_tensors
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.runtime.executable import Executable

_ULTRALYTICS = "names"  # The text of a Python dict from number to name.
_OTHER_KEYS = ("character", "class_names", "classes", "id2label", "labels")  # RapidOCR has the first.


def are_names(classes: Any) -> TypeGuard[Iterable[Any]]:
    return isinstance(classes, Iterable) and getattr(classes, "ndim", 1) > 0


def checked(given: Any) -> list[str]:
    """Whole numbers count as names too, since a table's labels are often those."""
    if not are_names(given) or isinstance(given, str | bytes | Mapping):
        raise UsageError(f"The classes must be a list of names, such as ['cat', 'dog'], not {given!r:.60}.")
    items = list(given)
    for item in items:
        if not isinstance(item, str | int | np.integer | np.bool_):
            raise UsageError(f"The name of a class must be a string, not {item!r:.60}.")
    names = [str(item) for item in (sorted(items, key=str) if isinstance(given, Set) else items)]
    if not names:
        raise UsageError("The list of classes is empty.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"Each class needs a name of its own, but the list repeats {listing(repeated)}.")
    return names


def assign(model: ModelState, given: Iterable[str] | None) -> None:
    """Name the columns of the main output. A single column scores the second of two classes."""
    if given is None:
        model.preprocessor.classes = {}
        return
    names, record = checked(given), model.preprocessor
    graft = Graft(model.contents, next(iter(record.classes), None))
    output = graft.name if graft.port else next(iter(model.outputs))
    shape = graft.search.traced.scores(graft.name).shape
    if shape is not None and len(shape) == 2 and isinstance(shape[1], int):
        sizes = [shape[1]]
    else:  # The classes of tokens lie last, and those of pixels second.
        sizes = [graft.width(graft.name, axis) for axis in range(1, len(graft.shape(graft.name)))] or [1]
    if len(names) not in sizes and (len(names) != 2 or 1 not in sizes):
        count = sizes[0] if len(sizes) == 1 else sizes[graft.channel_axis(graft.name) - 1]
        raise UsageError(
            f"There are {len(names)} names, but the output '{output}' has {count} classes. "
            "model.replace_head(names) makes a head for them."
        )
    record.classes = record.classes | {output: names}


def clear_metadata(skeleton: ModelProto) -> None:
    """After a new head. Ultralytics' key stays, with no names, so that saving knows to fill it."""
    for key in _OTHER_KEYS:
        metadata.write(skeleton, key, "")
    metadata.write(skeleton, _ULTRALYTICS, "{}" if metadata.read(skeleton, _ULTRALYTICS) else "")


def update_metadata(skeleton: ModelProto, names: list[str]) -> None:
    """Ultralytics reads a file's classes from its own key."""
    stored = metadata.read(skeleton, _ULTRALYTICS)
    if stored == "{}" or (names and stored.startswith("{")):
        metadata.write(skeleton, _ULTRALYTICS, repr(dict(enumerate(names))) if names else "")


def before(model: ModelState, head: NewHead | DetectorHead) -> list[str]:
    """The classes that a new head replaces. A detector's are no columns, so only its metadata lists them."""
    names = model.preprocessor.classes.get(head.name, [])
    if not names and isinstance(head, DetectorHead):
        with contextlib.suppress(
            ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError
        ):
            listed = ast.literal_eval(metadata.read(head.old.without_weights, _ULTRALYTICS)[:1_000_000])
            names = [str(listed[number]) for number in range(len(listed))]
    return names


def keep_learned_rows(head: NewHead | DetectorHead, old_names: list[str], names: list[str]) -> None:
    """Give each class that keeps its name the weights and the bias that the old layer had for it."""
    places = {name: at for at, name in reversed(list(enumerate(old_names)))}
    kept = {at: places[name] for at, name in enumerate(names) if name in places}
    if isinstance(head, DetectorHead):
        for tensor, old_rows in zip(head.added, head.old_rows(), strict=True):
            if len(old_rows) == len(old_names):
                tensor.array[list(kept)] = old_rows[list(kept.values())]
        return
    if not kept or head.layer is None:
        return
    rows, biases = _old_rows(head.old, head.name)
    weight, bias = (tensor.array for tensor in head.added)
    if len(rows) == 1 and len(old_names) == 2:  # A single logit speaks for the second class.
        rows, biases = np.concatenate([-rows, rows]), np.concatenate([-biases, biases])
    new_rows = weight.swapaxes(0, 1) if head.layer.op == "ConvTranspose" else weight
    for new, old in kept.items():
        if old < len(rows):
            new_rows[new], bias[new] = rows[old], biases[old]


def _old_rows(contents: Contents, output: str) -> tuple[Array, Array]:
    """The last layer's weights and bias, with the classes first and every factor multiplied in."""
    if quantized_tensors(contents):
        stored = Opened(contents.without_weights, dict(contents.as_stored()), dict(contents.unread))
        contents = Contents.of_top_graph(dequantized(stored))
    layer = last_layer(contents, output)
    assert layer is not None
    node, data = layer.node, contents.uses.from_inputs
    operands = [next(name for name in each.input if name not in data) for each in layer.affine]
    values = _constants(contents, [*filter(None, node.input[1:3]), *operands])
    rows = values[node.input[1]]
    if layer.op != "Conv" and not coefficients.is_linear(node) and not walking.attribute(node, "transB", 0):
        rows = rows.swapaxes(0, 1) if rows.ndim > 1 else rows[None]
    rows = rows * walking.attribute(node, "alpha", 1.0)
    behind = editing.needed_for(contents.without_weights.graph, [node.input[1]])
    for each in adapters.found_in(contents):
        if each.beside and each.base.initializer in behind:
            rows = rows + each.change().T
    bias = np.zeros(len(rows), np.float32)
    if any(node.input[2:3]):
        bias += values[node.input[2]].ravel() * walking.attribute(node, "beta", 1.0)
    for after, name in zip(layer.affine, operands, strict=True):
        if after.op_type == "Add":
            bias += values[name].ravel()
        else:
            factor = values[name].item() ** (1 if after.op_type == "Mul" else -1)
            rows, bias = rows * factor, bias * factor
    return rows, bias


def _constants(contents: Contents, names: list[str]) -> dict[str, Array]:
    """The current values of tensors that are made from weights alone."""
    traced = Traced(modes.for_inference(contents.without_floats), contents)
    wanted = {f"ortlab~seen{at}": traced.values[name] for at, name in enumerate(names)}
    found = trials.run_on_trial(Executable(traced.to_model(wanted), contents.fed()), contents.without_weights)
    return {name: np.array(found[key]) for name, key in zip(names, wanted, strict=True)}
