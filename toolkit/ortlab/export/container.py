"""A file of JSON and arrays under one checksum. `docs/session-file.md` gives the layout."""

import hashlib
import json
import math
import struct
from typing import Any

import numpy as np

from ortlab.base import files
from ortlab.base.errors import FileError
from ortlab.graph.signature import Array

MAGIC, VERSION = b"\x89ORTLAB\n", 3
_HEADER = struct.Struct("<8sIQ")
_DIGEST = 32
_TYPES = frozenset("|b1 |u1 |i1 <i2 <i4 <i8 <u2 <f2 <f4 <f8".split())


def write(path: files.PathLike, document: Any) -> None:
    """`document` is JSON data that may hold arrays and bytes."""
    arrays: list[Array] = []
    size = 0

    def place(item: Any) -> Any:
        nonlocal size
        if isinstance(item, np.generic):
            return item.item()
        array = np.frombuffer(item, np.uint8) if isinstance(item, bytes) else item
        arrays.append(array)
        size += array.nbytes
        return {
            "$data": [
                size - array.nbytes,
                "bytes" if isinstance(item, bytes) else array.dtype.str,
                array.shape,
            ]
        }

    text = json.dumps(document, default=place).encode()
    digest = hashlib.sha256()
    with files.replacing(path) as file:
        views = [array.reshape(-1).view(np.uint8).data for array in arrays]
        for data in (memoryview(_HEADER.pack(MAGIC, VERSION, len(text)) + text), *views):
            digest.update(data)
            file.write(data)
        file.write(digest.digest())


def read(path: files.PathLike) -> Any:
    with files.reading(files.as_path(path)) as file:
        header = file.read(_HEADER.size)
        if not header or not MAGIC.startswith(header[: len(MAGIC)]):
            raise FileError(
                f"'{path}' is {'not a saved ortlab session' if header else 'empty'}. For an ONNX model, use "
                "ortlab.load."
            )
        rest = memoryview(file.read())
    digest = hashlib.sha256(header)
    digest.update(rest[:-_DIGEST])
    whole = digest.digest() == rest[-_DIGEST:]
    _, version, length = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if version > VERSION:
        doubt = "" if whole else ", or is damaged"
        raise FileError(
            f"'{path}' is from a newer ortlab (format {version}; this one reads {VERSION}){doubt}. Upgrade "
            "ortlab."
        )
    if not whole:
        raise FileError(f"'{path}' is damaged: it was truncated or altered, and its checksum does not match.")
    data, taken = rest[length:-_DIGEST], 0

    def fetch(entry: dict[str, Any]) -> Any:
        nonlocal taken
        if entry.keys() != {"$data"}:
            return entry
        offset, kind, shape = entry["$data"]
        # Arrays lie end to end, so a small file cannot stand for a large one.
        if offset != taken or (kind != "bytes" and kind not in _TYPES) or min(shape, default=0) < 0:
            raise ValueError(f"bad array entry {entry}")
        array = np.frombuffer(data, np.uint8 if kind == "bytes" else kind, math.prod(shape), offset)
        taken += array.nbytes
        return array.tobytes() if kind == "bytes" else array.reshape(shape).copy()

    try:
        return json.loads(bytes(rest[:length]), object_hook=fetch)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise FileError(f"'{path}' is not a valid session file: {error}") from error
