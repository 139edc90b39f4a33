"""What reading data needs to know of a model, and the shapes and labels that follow from it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto

from ortlab.data.preprocessor import Preprocessor
from ortlab.data.table.cells import folded
from ortlab.data.table.table import are_whole
from ortlab.graph.signature import FLOATS, Array, Port, inputs_of

TARGET_NAMES = ("target", "targets", "label", "labels", "class", "y")


class Interface(NamedTuple):
    """A model as its data sees it.

    Attributes:
        output: The name of its main output, or "" if it has no float one.
        width: How many numbers that output has for each sample, if it is one row of them.
        imputes: Whether the graph fills gaps.
        names_its_classes: Whether the graph itself turns the best score into a label.
    """

    inputs: list[Port]
    output: str
    width: int | None
    imputes: bool
    names_its_classes: bool
    record: Preprocessor

    @classmethod
    def of(cls, graph: GraphProto, types: Mapping[str, Any], record: Preprocessor) -> "Interface":
        """`types` has the proved type of each value."""
        floats = [port for port in map(Port.of, graph.output) if port.dtype in FLOATS]
        main = next((port for port in floats if port.name == "logits"), next(iter(floats), Port("", 0, None)))
        operators = {node.op_type for node in graph.node}
        return cls(
            [Port.of(entry) for entry in inputs_of(graph)],
            main.name,
            _row_width(main.shape) or _row_width(getattr(types.get(main.name), "shape", None)),
            not operators.isdisjoint(("Imputer", "IsNaN")),
            not operators.isdisjoint(("ZipMap", "ArrayFeatureExtractor")),
            record,
        )

    @property
    def classes(self) -> list[str]:
        return next(iter(self.record.classes.values()), [])


def _row_width(shape: Sequence[Any] | None) -> int | None:
    sizes = [size for size in (shape or ())[1:] if size != 1]
    return math.prod(sizes) if shape and len(sizes) < 2 and all(isinstance(n, int) for n in sizes) else None


def width_of(port: Port) -> int | None:
    """How many values an input takes for each sample."""
    sizes = (port.shape or (None, None))[1:]
    return math.prod(sizes) if all(isinstance(size, int) for size in sizes) else None  # type: ignore[arg-type]


def named_target(names: Sequence[str]) -> str | None:
    return next((name for usual in TARGET_NAMES for name in names if folded(name) == usual), None)


def arranged(array: Array, port: Port) -> Array:
    """With the axes that `port` takes, where that needs no guess. What still does not fit, `fit` names."""
    if array.dtype.kind == "f" and array.dtype != np.float32 and port.dtype in FLOATS:
        with np.errstate(over="ignore"):
            narrow = array.astype(np.float32)
        array = narrow if np.isinf(narrow).sum() == np.isinf(array).sum() else array
    if not port.shape:
        return array
    wanted, given = port.shape[1:], array.shape[1:]

    def fits(shape: tuple[int, ...]) -> bool:
        pairs = zip(shape, wanted, strict=False)
        return len(shape) == len(wanted) and all(a == b or not isinstance(b, int) for a, b in pairs)

    if fits(given):
        return array
    if array.ndim == 4:
        for moved in (np.moveaxis(array, -1, 1), np.moveaxis(array, 1, -1)):
            if fits(moved.shape[1:]):
                return np.ascontiguousarray(moved)
    for shape in ((1, *given), (*given, 1)):
        if fits(shape):
            return array.reshape(len(array), *shape)
    if width_of(port) == math.prod(given) and min(len(given), len(wanted)) <= 1:
        return array.reshape(len(array), *wanted)
    return array


def as_labels(target: Array, model: Interface) -> Array:
    """Whole numbers are classes, unless the model gives one number for each sample.

    Numbers that are not column indices, such as 1 to 3 for three classes, become the classes' names. Once a
    model has classes, those decide, and not which of them this target happens to hold.
    """
    width, known, decided = model.width, model.classes, model.record.target
    if target.dtype.kind in "SU":
        return target.astype(str).astype(object)
    if target.ndim > 1 or target.dtype.kind not in "biuf" or not np.isfinite(target).all():
        return target
    if not are_whole(target):
        return target.astype(np.float32)
    labels = target.astype(np.int64)
    if any(name.lstrip("-").isdecimal() for name in known) and known != [str(at) for at in range(len(known))]:
        return labels.astype(str).astype(object)
    if width == 1:
        return target.astype(np.float32)
    counted = np.unique(labels[labels != -100])
    if not width or not counted.size or (counted[0] >= 0 and counted[-1] < width):
        return labels
    if len(counted) > width and (counted[-1] == len(counted) - 1 or len(counted) > len(labels) / 4):
        return labels  # Indices for a larger head, or counts to regress on.
    if model.names_its_classes or (decided is not None and not known and len(counted) <= width):
        return labels  # It learned from indices, so `fit` refuses these.
    return labels.astype(str).astype(object)
