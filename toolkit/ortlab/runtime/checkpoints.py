"""ORT's checkpoint files."""

import contextlib
import importlib
import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import flatbuffers
import numpy as np
from onnx import helper

from ortlab.base import files
from ortlab.base.errors import FileError
from ortlab.graph.signature import Array
from ortlab.runtime import api

_IDENTIFIER, _VERSION = b"ODTC", 2
_MOST_INSIDE = 1800 * 2**20  # Bytes. A FlatBuffer ends at 2 GB, so more goes into a file beside it.


class Checkpoint(NamedTuple):
    trainable: dict[str, Array]
    frozen: dict[str, Array]
    # These three are there only if the optimizer's state was saved.
    moments: dict[str, list[Array]]
    step: int
    rate: float | None


def _table(name: str) -> Any:
    """The runtime's own code for one of the format's tables. Its package imports torch, so only on demand."""
    return importlib.import_module(f"{api.ort.__name__}.tools.ort_format_model.ort_flatbuffers_py.fbs.{name}")


def write(
    folder: Path, name: str, trainable: Mapping[str, Array], frozen: Mapping[str, Array], nominal: bool
) -> None:
    """A nominal checkpoint has the names and types alone."""
    builder, root, module = flatbuffers.Builder(), _table("Checkpoint"), _table("ModuleState")
    size = sum(array.nbytes for group in (trainable, frozen) for array in group.values())
    apart = size > _MOST_INSIDE and not nominal
    with files.replacing(folder / f"{name}.data") if apart else contextlib.nullcontext() as data_file:
        vectors = []
        for group in (trainable, frozen):
            tensors = [_write_tensor(builder, *each, nominal, data_file) for each in group.items()]
            builder.StartVector(4, len(tensors), 4)
            for tensor in reversed(tensors):
                builder.PrependUOffsetTRelative(tensor)
            vectors.append(builder.EndVector())
    module.Start(builder)
    module.AddRequiresGradParams(builder, vectors[0])
    module.AddFrozenParams(builder, vectors[1])
    module.AddIsNominalState(builder, nominal)
    module.AddHasExternalData(builder, apart)
    state = module.End(builder)
    root.Start(builder)
    root.AddVersion(builder, _VERSION)
    root.AddModuleState(builder, state)
    builder.Finish(root.End(builder), _IDENTIFIER)
    with files.replacing(folder / name) as file:
        file.write(builder.Output())


def _write_tensor(builder: Any, name: str, array: Array, nominal: bool, data_file: BinaryIO | None) -> int:
    tensor, label = _table("Tensor"), builder.CreateString(name)
    dims = builder.CreateNumpyVector(np.array(() if nominal else array.shape, np.int64))
    data = None if data_file else builder.CreateByteVector(b"" if nominal else array.tobytes())
    tensor.Start(builder)
    tensor.AddName(builder, label)
    tensor.AddDims(builder, dims)
    tensor.AddDataType(builder, helper.np_dtype_to_tensor_dtype(array.dtype))
    if data_file:
        tensor.AddExternalDataOffset(builder, data_file.tell())
        data_file.write(array.tobytes())
    else:
        tensor.AddRawData(builder, data)
    return int(tensor.End(builder))


def read(path: Path) -> Checkpoint:
    """Reads the FlatBuffer in Python: the runtime's own reader hides the moments, and trusts offsets."""
    with files.reading(path) as file:
        data = file.read()
    if data[4:8] != _IDENTIFIER:
        raise FileError(f"'{path}' is not an ONNX Runtime checkpoint.")
    try:
        root = _table("Checkpoint").Checkpoint.GetRootAs(data, 0)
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
