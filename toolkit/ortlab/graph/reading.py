"""Reads an ONNX file into a graph without weights, and its float tensors as arrays."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from ortlab.base import files
from ortlab.base.errors import FileError, ModelError, UsageError
from ortlab.base.packing import SMALL
from ortlab.graph import walking
from ortlab.graph.external import DataFile, External
from ortlab.graph.signature import FLOATS, Array

Source = files.PathLike | bytes | ModelProto
OLDEST_OPSET = 7
READ_AT_ONCE = 2**27  # Bytes. With more external data, each tensor is read when it is first used.
PROTOBUF_LIMIT = 2**31 - 1
_DIVISORS = frozenset("strides dilations kernel_shape group blocksize num_groups num_outputs".split())
_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the real file with `git lfs pull`",
    b"<": "is an HTML or XML page. Download the raw file, not the page that shows it",
    b"PK\x03\x04": "is a zip archive. For a torch checkpoint, build the module and use "
    "ortlab.from_torch; for a saved session, use ortlab.Session.load",
    b"\x80": "is a pickle, such as a torch checkpoint. Build the module and use ortlab.from_torch",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first",
}


class Opened(NamedTuple):
    """`skeleton` keeps the name, type and shape of the other two fields' tensors, but not their data."""

    skeleton: ModelProto
    tensors: dict[str, Array | External]
    unread: dict[str, External]  # Large tensors that are not floats.


def read(source: Source) -> Opened:
    folder = None
    if isinstance(source, ModelProto):
        model = ModelProto()
        model.CopyFrom(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        model = parse(bytes(source), "The data")
    elif isinstance(source, str | os.PathLike):
        path = files.as_path(source)
        model, folder = parse_file(path), path.parent
    else:
        raise UsageError(
            f"Expected a path, bytes or an onnx.ModelProto, not {type(source).__name__}. "
            "For a torch module, use ortlab.from_torch."
        )
    _check_structure(model)
    opened: dict[Path, DataFile] = {}
    tensors: dict[str, Array | External] = {}
    for name, tensor in float_tensors(model):
        tensors[name] = External(tensor, folder, opened) if _is_external(tensor) else _array(name, tensor)
        _strip(tensor)
    others = [
        (tensor, External(tensor, folder, opened)) for tensor in _all_tensors(model) if _is_external(tensor)
    ]
    external = {name: each for name, each in tensors.items() if isinstance(each, External)}
    large = sum(each.nbytes for each in (*external.values(), *(each for _, each in others))) > READ_AT_ONCE
    tensors |= {name: each.read() for name, each in external.items() if not large or each.size <= SMALL}
    top, unread = {tensor.name for tensor in model.graph.initializer}, {}
    for tensor, data in others:
        _strip(tensor)
        if large and data.size > SMALL and tensor.name in top:
            unread[tensor.name] = data
        else:
            tensor.raw_data = data.raw().tobytes()
    # Protobuf frees a cleared field only with the whole message.
    return Opened(ModelProto.FromString(model.SerializeToString()), tensors, unread)


def _is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def parse_file(path: Path) -> ModelProto:
    with files.reading(path) as file:
        if path.stat().st_size > PROTOBUF_LIMIT:
            raise FileError(f"'{path}' is over 2 GB, which no ONNX graph file can be.")
        return parse(file.read(), f"'{path}'")


def parse(data: bytes, what: str) -> ModelProto:
    if not data:
        raise FileError(f"{what} is empty.")
    if data[4:8] == b"ORTM":
        raise FileError(f"{what} is in ORT format. Open the .onnx file that it was made from.")
    head = data[:200].removeprefix(b"\xef\xbb\xbf").lstrip()
    cause = next(
        (cause for start, cause in _LOOKALIKES.items() if head.startswith(start)),
        "is not an ONNX model, or was cut short",
    )
    try:
        model: ModelProto = ModelProto.FromString(data)
    except DecodeError as error:
        raise FileError(f"{what} {cause}.") from error
    if not model.HasField("graph") or not model.opset_import or not _is_text(model):
        raise FileError(f"{what} {cause}.")
    return model


def float_tensors(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """The top graph's float initializers and Constant nodes, under the names that nodes read."""
    for tensor in model.graph.initializer:
        if tensor.data_type in FLOATS:
            yield tensor.name, tensor
    for node in model.graph.node:
        if holds_floats(node):
            yield node.output[0], node.attribute[0].t


def holds_floats(node: NodeProto) -> bool:
    return (
        node.op_type == "Constant"
        and len(node.attribute) == len(node.output) == 1
        and node.attribute[0].t.data_type in FLOATS
    )


def _is_text(model: ModelProto) -> bool:
    """Protobuf hands back bytes for a name that is not UTF-8."""
    names = [entry.domain for entry in model.opset_import]
    for graph in walking.owners(model):
        ports = (*graph.input, *graph.output, *getattr(graph, "initializer", ()))
        names += [getattr(entry, "name", entry) for entry in ports]
        for node in graph.node:
            names += [node.name, node.op_type, node.domain, *node.input[:], *node.output[:]]
            names += [entry.name for entry in node.attribute[:]]
    return all(isinstance(name, str) for name in names)


def _check_structure(model: ModelProto) -> None:
    graph, newest = model.graph, onnx.defs.onnx_opset_version()
    version = walking.opsets(model).get("", newest)
    if not OLDEST_OPSET <= version <= newest and walking.uses_standard_operators(model):
        raise ModelError(f"The model uses opset {version}. ortlab reads {OLDEST_OPSET} to {newest}.")
    if len(graph.node) > walking.MAX_NODES:
        raise ModelError(f"The graph has over {walking.MAX_NODES:,} nodes.")
    if not graph.output:
        raise ModelError("The graph has no output.")
    if graph.sparse_initializer:
        raise ModelError("The graph has sparse initializers. Export it with dense ones.")
    known = {entry.name for entry in (*graph.input, *graph.initializer)}
    if len({tensor.name for tensor in graph.initializer}) < len(graph.initializer):
        raise ModelError("The graph has two initializers with one name.")
    ordered = walking.in_order(graph)
    for owner in walking.owners(model):
        for node in owner.node:
            if node.attribute and not walking.domain_of(node):
                check_divisors(walking.label(node), {entry.name: entry for entry in node.attribute})
    for node in ordered:
        for name in walking.reads(node):
            if name not in known:
                raise ModelError(f"The node '{walking.label(node)}' reads '{name}', which nothing makes.")
        for name in filter(None, node.output[:]):
            if name in known:
                raise ModelError(f"The graph makes the value '{name}' twice.")
            known.add(name)
    for output in graph.output:
        if output.name not in known:
            raise ModelError(f"Nothing in the graph makes its output '{output.name}'.")
    if any(ours is not theirs for ours, theirs in zip(ordered, graph.node, strict=True)):
        copies = [NodeProto.FromString(node.SerializeToString()) for node in ordered]
        del graph.node[:]
        graph.node.extend(copies)


def check_divisors(node: str, attributes: Mapping[str, onnx.AttributeProto]) -> None:
    """Shape inference and the kernels divide by these, and a zero there kills the process."""
    for name, entry in attributes.items():
        if name in _DIVISORS and not entry.ref_attr_name:
            values = entry.ints if entry.type == entry.INTS else [entry.i]
            if min(values, default=1) < 1:
                raise ModelError(f"The node '{node}' has {name} {list(values)}, which must be positive.")


def _all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for owner in walking.owners(model):
        yield from getattr(owner, "initializer", ())
        yield from (entry.t for node in owner.node for entry in node.attribute if entry.HasField("t"))


def taken_out(name: str, tensor: TensorProto) -> Array:
    """The data of `tensor`, which is left without it."""
    array = _array(name, tensor)
    _strip(tensor)
    return array


def _array(name: str, tensor: TensorProto) -> Array:
    try:
        array = numpy_helper.to_array(tensor).copy()
    except (ValueError, OverflowError) as error:
        raise FileError(f"The data of '{name}' does not fit its shape {list(tensor.dims)}.") from error
    if array.shape != tuple(tensor.dims):
        raise FileError(f"The tensor '{name}' has the impossible shape {list(tensor.dims)}.")
    return array


def _strip(tensor: TensorProto) -> None:
    for field in ("raw_data", "float_data", "double_data", "int32_data", "external_data", "data_location"):
        tensor.ClearField(field)
