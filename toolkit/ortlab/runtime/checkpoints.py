"""ORT's checkpoint files."""

import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from ortlab import files
from ortlab.errors import FileError
from ortlab.graph.signature import Array
from ortlab.runtime import api


class Checkpoint(NamedTuple):
    trainable: dict[str, Array]
    frozen: dict[str, Array]
    # These three are there only if the optimizer's state was saved.
    moments: dict[str, list[Array]]
    step: int
    rate: float | None


def write(
    folder: Path, name: str, trainable: Mapping[str, Array], frozen: Mapping[str, Array], nominal: bool
) -> None:
    groups = (
        [numpy_helper.from_array(a, key).SerializeToString() for key, a in group.items()]
        for group in (trainable, frozen)
    )
    try:
        api.native.save_checkpoint(*groups, str(folder / name), nominal)
    except api.FAILURES as error:
        raise FileError(f"The runtime could not write the checkpoint: {api.explain(error)}") from error


def read(path: Path) -> Checkpoint:
    """Reads the FlatBuffer in Python: the runtime's own reader hides the moments, and trusts offsets."""
    from onnxruntime.tools.ort_format_model.ort_flatbuffers_py.fbs.Checkpoint import Checkpoint as Root

    with files.reading(path) as file:
        data = file.read()
    if data[4:8] != b"ODTC":
        raise FileError(f"'{path}' is not an ONNX Runtime checkpoint.")
    try:
        root = Root.GetRootAs(data, 0)
        state = root.ModuleState()
        if state.IsNominalState():
            raise FileError(f"'{path}' is a nominal checkpoint, which holds no weights.")
        trainable = dict(_tensor(each, path) for each in _vector(state, "RequiresGradParams", len(data)))
        frozen = dict(_tensor(each, path) for each in _vector(state, "FrozenParams", len(data)))
        moments, step, rate = {}, 0, None
        for group in _vector(root, "OptimizerGroups", len(data)):
            step, rate = group.Step(), float(str(np.float32(group.InitialLearningRate())))
            for entry in _vector(group, "OptimizerStates", len(data)):
                named = dict(_tensor(each, path) for each in _vector(entry, "Momentums", len(data)))
                moments[entry.ParamName().decode()] = [named[key] for key in sorted(named)]
    except (
        struct.error,
        IndexError,
        TypeError,
        ValueError,
        AttributeError,
        KeyError,
        OverflowError,
    ) as error:
        raise FileError(f"The checkpoint '{path}' is damaged or was cut short.") from error
    return Checkpoint(trainable, frozen, moments, step, rate)


def _vector(table: Any, field: str, file_size: int) -> Iterator[Any]:
    length = getattr(table, f"{field}Length")()
    if length > file_size // 4:
        raise ValueError("a vector is longer than the file")
    return (getattr(table, field)(at) for at in range(length))


def _tensor(table: Any, path: Path) -> tuple[str, Array]:
    shape = list(_vector(table, "Dims", 256))
    dtype = helper.tensor_dtype_to_np_dtype(table.DataType())
    if table.ExternalDataOffset() < 0:
        data = table.RawDataAsNumpy().tobytes() if table.RawDataLength() else b""
    else:
        with files.reading(path.with_name(path.name + ".data")) as file:
            file.seek(table.ExternalDataOffset())
            data = file.read(min(math.prod(shape) * dtype.itemsize, Path(file.name).stat().st_size))
    return table.Name().decode(), np.frombuffer(data, dtype).reshape(shape).copy()
