"""Decides which columns or arrays are a model's inputs, and gives labels the form that it takes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto

from ortlab.base.errors import DataError, listing, warn
from ortlab.data.table_files import Table, folded
from ortlab.graph.signature import FLOATS, Array, Port, inputs_of, shape_text

if TYPE_CHECKING:
    from ortlab.api.model import Model

TARGET_NAMES = ("target", "targets", "label", "labels", "class", "y")
_ROW_NAMES = ("id", "index", "unnamed0", "row")


def input_ports(model: "Model") -> list[Port]:
    return [Port.of(entry) for entry in inputs_of(model.core.contents.without_weights.graph)]


def output_width(model: "Model") -> int | None:
    """How many numbers the main output has for each sample, if it is one row of them."""
    contents = model.core.contents
    ports = [port for port in map(Port.of, contents.without_weights.graph.output) if port.dtype in FLOATS]
    if not ports:
        return None
    port = next((each for each in ports if each.name == "logits"), ports[0])
    for shape in (port.shape, getattr(contents.types.get(port.name), "shape", None)):
        sizes = [size for size in (shape or ())[1:] if size != 1]
        if shape and len(sizes) < 2 and all(isinstance(size, int) for size in sizes):
            return math.prod(sizes)  # type: ignore[arg-type]
    return None


def named_target(names: Sequence[str]) -> str | None:
    return next((name for usual in TARGET_NAMES for name in names if folded(name) == usual), None)


def usual_target(table: Table, model: "Model") -> str:
    """A column with a telling name; or else the only one that no input can take; or else the last."""
    ports = input_ports(model)
    taken = {folded(port.name) for port in ports}
    names = [name for name in table.columns if folded(name) not in taken] or list(table.columns)
    if named := named_target(names):
        return named
    if any(port.dtype == TensorProto.STRING for port in ports) or not (texts := _texts(table, names)):
        return names[-1]
    if len(texts) > 1 and texts[-1] == names[-1] and len(names) - len(texts) == _width(ports[0]):
        raise DataError(
            f"{table.source} has several columns of text, {listing(texts)}. Say which is the target."
        )
    spare = len(names) - len(texts) == _width(ports[0]) and folded(texts[0]) not in _ROW_NAMES
    if len(texts) > 1 or not spare or texts[0] == names[-1]:
        return names[-1]
    warn(f"The target is taken to be '{texts[0]}', the only column of text. To choose another, give target=.")
    return texts[0]


def _texts(table: Table, names: list[str]) -> list[str]:
    return [name for name in names if not table.is_numeric(name)]


def table_inputs(
    table: Table, names: list[str], model: "Model", chosen: bool
) -> tuple[dict[str, Array], list[str]]:
    """The inputs by name, and the columns that went into them. `chosen` columns must all be used."""
    ports, graph = input_ports(model), model.core.contents.without_weights.graph
    imputes = any(node.op_type in ("Imputer", "IsNaN") for node in graph.node)
    by_name = {folded(name): name for name in names}
    if len(ports) > 1 or (not chosen and _width(ports[0]) in (1, None) and folded(ports[0].name) in by_name):
        if lacking := [port.name for port in ports if folded(port.name) not in by_name]:
            raise DataError(
                f"{table.source} has no column for the input {listing(lacking)}. It has {listing(names)}."
            )
        used = [by_name[folded(port.name)] for port in ports]
        pairs = zip(ports, used, strict=True)
        return {port.name: _joined(table, [name], port, imputes) for port, name in pairs}, used
    (port,), used = ports, names
    if not chosen and port.dtype == TensorProto.STRING and len(names) != (_width(port) or 1):
        used = _texts(table, names)
    if not chosen and len(used) != _width(port):
        used = [name for name in used if folded(name) not in _ROW_NAMES]
    if not chosen and port.dtype != TensorProto.STRING and len(used) != _width(port):
        numeric = [name for name in used if table.is_numeric(name)]
        used = numeric if len(numeric) == _width(port) else used
    if not used:
        raise DataError(f"{table.source} has no column for the input '{port.name}', besides the target.")
    return {port.name: _joined(table, used, port, imputes)}, used


def _joined(table: Table, names: list[str], port: Port, imputes: bool) -> Array:
    if port.dtype == TensorProto.STRING:
        joined = np.column_stack([table.texts(name, missing_ok=True) for name in names])
    else:
        joined = np.column_stack([table.numbers(name, imputes) for name in names])
    if _width(port) not in (None, joined.shape[1]):
        raise DataError(
            f"{table.source} has {joined.shape[1]} values in each row besides the target, in "
            f"{listing(names)}. But the input '{port.name}' takes {_width(port)}: {shape_text(port.shape)}. "
            "Choose the columns, or another model."
        )
    return arranged(joined, port)


def arranged(array: Array, port: Port) -> Array:
    """With the axes that `port` takes, where that needs no guess. What still does not fit, `fit` names."""
    if array.dtype.kind == "f" and port.dtype in FLOATS:
        with np.errstate(over="ignore"):
            narrow = array.astype(np.float32, copy=False)
        array = narrow if np.isinf(narrow).sum() == np.isinf(array).sum() else array
    if port.shape is None or not port.shape:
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
    if _width(port) == math.prod(given) and min(len(given), len(wanted)) <= 1:
        return array.reshape(len(array), *wanted)
    return array


def as_labels(target: Array, model: "Model") -> Array:
    """Whole numbers are classes, unless the model gives one number for each sample.

    Numbers that are not column indices, such as 1 to 3 for three classes, become the classes' names.
    """
    width = output_width(model)
    if target.dtype.kind in "SU":
        return target.astype(str).astype(object)
    if target.ndim > 1 or target.dtype.kind not in "biuf" or not np.isfinite(target).all():
        return target
    if width == 1 or (target.dtype.kind == "f" and ((target % 1).any() or np.abs(target).max() > 2**53)):
        return target.astype(np.float32)
    labels = target.astype(np.int64)
    counted = np.unique(labels[labels != -100])
    if not width or not counted.size or (counted[0] >= 0 and counted[-1] < width):
        return labels
    if len(counted) > width and (counted[-1] == len(counted) - 1 or len(counted) > len(labels) / 4):
        return labels  # Indices for a larger head, or counts to regress on.
    nodes = model.core.contents.without_weights.graph.node
    names_its_classes = any(node.op_type in ("ZipMap", "ArrayFeatureExtractor") for node in nodes)
    return labels if names_its_classes else labels.astype(str).astype(object)


def _width(port: Port) -> int | None:
    sizes = (port.shape or (None, None))[1:]
    return math.prod(sizes) if all(isinstance(size, int) for size in sizes) else None  # type: ignore[arg-type]
