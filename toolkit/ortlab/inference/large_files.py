"""Opens a model that is too large to pass to the runtime as bytes."""

from pathlib import Path
from typing import Any

from onnx import ModelProto

from ortlab.base.errors import ModelError
from ortlab.graph import reading, walking
from ortlab.graph.writing import RUNTIME_IR
from ortlab.runtime.serving import Server


def open_by_path(path: Path, skeleton: ModelProto, settings: tuple[Any, ...]) -> Server:
    """`reading.read` must have passed the file, which confines its data files to its folder."""
    try:
        return Server(str(path), skeleton, *settings)
    except ModelError:
        if skeleton.ir_version <= RUNTIME_IR:
            raise
    # The runtime refuses a newer IR version by its number alone.
    # Bytes have no folder, so each data file needs its full path.
    model = reading.parse_file(path)
    model.ir_version = RUNTIME_IR
    for graph in walking.graphs(model.graph):
        for tensor in (*graph.initializer, *(entry.t for node in graph.node for entry in node.attribute)):
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = str(path.absolute().parent / entry.value)
    return Server(model.SerializeToString(), skeleton, *settings)
