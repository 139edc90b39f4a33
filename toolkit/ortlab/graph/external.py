"""Tensors whose data lies in a file beside the graph."""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto

from ortlab.base import files
from ortlab.base.errors import FileError
from ortlab.graph.signature import Array

_MOST_HELD = 32  # Some models have a file for each tensor.
_HUB_FOLDERS = ("models--", "datasets--", "spaces--")
_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


class DataFile:
    """One that is `held` open can be read even after it was moved, replaced or deleted."""

    def __init__(self, path: Path, held: bool) -> None:
        self._path, self._lock = path.absolute(), threading.Lock()
        self._held: BinaryIO | None = None
        with files.reading(path) as file:
            self.size, self._time = _stamp(file)
            if held:
                self._held = os.fdopen(os.dup(file.fileno()), "rb")
                weakref.finalize(self, self._held.close)

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with (
            self._lock,
            contextlib.nullcontext(self._held) if self._held else files.reading(self._path) as file,
        ):
            self._check(file)
            yield file
            self._check(file)

    def _check(self, file: BinaryIO) -> None:
        if _stamp(file) != (self.size, self._time):
            raise FileError(
                f"'{self._path}' was overwritten before its weights were read. Load the model again."
            )


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class External:
    """Where a tensor's data is. Making it checks that the data is there, and reads none."""

    def __init__(self, tensor: TensorProto, folder: Path | None, opened: dict[Path, DataFile]) -> None:
        where = {entry.key: str(entry.value) for entry in tensor.external_data}
        location = where.get("location", "")
        what = f"The tensor '{tensor.name}' keeps its data in {location!r}"
        if folder is None:
            raise FileError(f"{what}. Load the model by its path, so that this file can be found.")
        path = folder / location
        if "\0" in location or not _lies_within(path, folder):
            raise FileError(f"{what}, which is outside the model's folder.")
        if not os.path.isfile(path):
            raise FileError(f"{what}, which is missing. Put that file beside the model.")
        if not all(where.get(key, "0").isdecimal() for key in ("offset", "length")):
            raise FileError(f"{what}, at an offset or length that is no number.")
        self.data_type, self.shape = tensor.data_type, tuple(tensor.dims)
        self.size = math.prod(self.shape)
        try:
            self.dtype: np.dtype[Any] = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        except KeyError as error:
            raise FileError(f"The tensor '{tensor.name}' has no known element type.") from error
        bits = _BITS.get(TensorProto.DataType.Name(tensor.data_type), 8 * self.dtype.itemsize)
        self.nbytes, self._offset = -(-self.size * bits // 8), int(where.get("offset", 0))
        self._data = opened[path] = opened.get(path) or DataFile(path, held=len(opened) < _MOST_HELD)
        length = int(where.get("length", self.nbytes))
        if length > self._data.size - self._offset:
            raise FileError(f"{what}, which was cut short.")
        if length != self.nbytes or min(self.shape, default=0) < 0:
            raise FileError(f"The data of '{tensor.name}' does not fit its shape {list(self.shape)}.")

    def raw(self) -> Array:
        with self._data.opened() as file:
            file.seek(self._offset)
            return np.fromfile(file, np.uint8, self.nbytes)

    def read(self) -> Array:
        return self.raw().view(self.dtype).reshape(self.shape)

    def glance(self) -> Array:
        """A view for a brief look, which reads only the pages that it touches. It must not be kept: a
        mapped file that is cut short kills the process."""
        with self._data.opened() as file:
            return np.asarray(np.memmap(file, self.dtype, "r", self._offset, self.shape))


def glance(stored: Array | External) -> Array:
    return stored.glance() if isinstance(stored, External) else stored


def _lies_within(path: Path, folder: Path) -> bool:
    if not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder)):
        return False
    real, home = Path(os.path.realpath(path)), Path(os.path.realpath(folder))
    # Hugging Face's cache links each file in <repo>/snapshots/ to one in <repo>/blobs/.
    # That may be a link in turn, to <cache>/blobs/xx/, which all repositories share.
    repos = [parent.parent for parent in home.parents if parent.name == "snapshots"]
    return real.is_relative_to(home) or any(
        real.parent == repo / "blobs"
        or (repo.name.startswith(_HUB_FOLDERS) and real.parent.parent == repo.parent / "blobs")
        for repo in repos
    )
