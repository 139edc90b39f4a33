"""Puts weights back into a skeleton, for a file or for the runtime."""

import contextlib
import hashlib
import mmap
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto

from ortlab.base import files
from ortlab.base.errors import ModelError
from ortlab.graph import coefficients, walking
from ortlab.graph.external import External
from ortlab.graph.modes import copy_of
from ortlab.graph.reading import OLDEST_OPSET, PROTOBUF_LIMIT, float_tensors, holds_floats
from ortlab.graph.signature import Array, inputs_of

RUNTIME_IR = 10
RUNTIME_OPSET = 21
RUNTIME_ML_OPSET = 4
SEED = "ortlab~seed"  # The input of a training graph that decides its noise.
EXTERNAL_ABOVE = PROTOBUF_LIMIT - 2**24
_REDUCING_IN_STEPS = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")
_CHECKED_FORMS = ("MaxPool", "AveragePool", "LpPool", "Conv", "ScatterND", *_REDUCING_IN_STEPS)
_SMALL = 1024  # Shape inference must be able to read small tensors, so they stay in the graph.


def filled(skeleton: ModelProto, tensors: Mapping[str, Array]) -> ModelProto:
    model = copy_of(skeleton)
    for name, tensor in float_tensors(model):
        if name in tensors:
            tensor.raw_data = tensors[name].tobytes()
    coefficients.put_back(model, tensors)
    return model


def with_integers(skeleton: ModelProto, unread: Mapping[str, External]) -> ModelProto:
    if skeleton.ByteSize() + sum(each.nbytes for each in unread.values()) > EXTERNAL_ABOVE:
        raise ModelError(
            "This model has over 2 GB of integer weights. It can be inspected, but not trained or saved."
        )
    model = copy_of(skeleton)
    for tensor in model.graph.initializer:
        if tensor.name in unread:
            tensor.raw_data = unread[tensor.name].raw().tobytes()
    return model


def write(skeleton: ModelProto, tensors: Mapping[str, Array], path: files.PathLike) -> None:
    """Write one file, or past protobuf's 2 GB a graph file with a data file beside it."""
    target = Path(os.path.realpath(files.as_path(path)))
    earlier = _own_data_files(target)
    if skeleton.ByteSize() + sum(array.nbytes for array in tensors.values()) <= EXTERNAL_ABOVE:
        model = filled(skeleton, tensors)
    else:
        model = _with_data_file(skeleton, tensors, target)
    with files.replacing(path) as file:
        file.write(model.SerializeToString())
    for name in earlier and earlier - _data_files_of(model):
        with contextlib.suppress(OSError):  # The save itself is done. Windows keeps a file that is open.
            target.with_name(name).unlink()


def _own_data_files(path: Path) -> set[str]:
    """The names of the data files that an earlier `write` to this path made, and no other graph there reads.

    A graph that was copied or renamed within the folder still names its data.
    """
    own = re.compile(re.escape(path.name) + r"\.[0-9a-f]{12}\.data")
    try:
        names = {each.name for each in path.parent.iterdir() if own.fullmatch(each.name)}
        others = [each for each in path.parent.iterdir() if each != path and each.is_file()] if names else []
        for other in others:
            if ".onnx" in other.suffixes and other.suffix != ".data" and other.stat().st_size:
                with other.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
                    names = {name for name in names if view.find(name.encode()) < 0}
    except OSError:  # Writing reports what is wrong with the folder.
        return set()
    return names


def _data_files_of(model: ModelProto) -> set[str]:
    entries = (entry for _, tensor in float_tensors(model) for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


def _with_data_file(skeleton: ModelProto, tensors: Mapping[str, Array], path: Path) -> ModelProto:
    model = filled(skeleton, {name: array for name, array in tensors.items() if array.size <= _SMALL})
    large = [(tensors[name], tensor) for name, tensor in float_tensors(model) if tensors[name].size > _SMALL]
    digest = hashlib.sha256()
    for array, _ in large:
        digest.update(_bytes_of(array))
    # Named by its content, so that an earlier graph file keeps its own data until it is replaced.
    location = f"{path.name}.{digest.hexdigest()[:12]}.data"
    with files.replacing(path.with_name(location)) as file:
        for array, tensor in large:
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": location, "offset": file.tell(), "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(_bytes_of(array))
    return model


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view("u1").data


def runs_as_it_is(skeleton: ModelProto, any_floats: bool = False) -> bool:
    """Whether the runtime reads this graph's opsets, and has sound kernels for its types and forms."""
    versions = [walking.opsets(owner).get("", 0) for owner in (skeleton, *skeleton.functions)]
    types = {tensor.data_type for _, tensor in float_tensors(skeleton)}
    types |= {entry.type.tensor_type.elem_type for entry in skeleton.graph.input}
    others = {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}
    misread = any(_runtime_gets_wrong(node) for owner in walking.owners(skeleton) for node in owner.node)
    readable = OLDEST_OPSET <= max(versions) <= RUNTIME_OPSET or not max(versions)
    return readable and (any_floats or not types & others) and not misread


def _runtime_gets_wrong(node: onnx.NodeProto) -> bool:
    if coefficients.is_lifted(node):
        return True
    if node.op_type in _CHECKED_FORMS and any(entry.ref_attr_name for entry in node.attribute):
        return True  # Its function's caller decides on the form.
    if walking.attribute(node, "noop_with_empty_axes"):  # It fails with no axes, or skips too much.
        return node.op_type in _REDUCING_IN_STEPS or not any(node.input[1:])
    if node.op_type in ("MaxPool", "AveragePool", "LpPool"):
        return bool(walking.attribute(node, "ceil_mode")) or b"SAME" in walking.attribute(
            node, "auto_pad", b""
        )
    if node.op_type == "Conv":
        return (
            b"SAME" in walking.attribute(node, "auto_pad", b"")
            and max(walking.attribute(node, "dilations", [1]), default=1) > 1
        )
    if node.op_type == "ScatterND":
        return bool(walking.attribute(node, "reduction", b"none") != b"none")
    return node.op_type in ("ReverseSequence", "MaxUnpool", "Mish")


def with_weights_as_inputs(
    skeleton: ModelProto, tensors: Mapping[str, Array], fed: Collection[str]
) -> ModelProto:
    """The graph for the runtime. `fed` tensors are inputs. Declared shapes, often stale, are gone."""
    model = filled(skeleton, {name: array for name, array in tensors.items() if name not in fed})
    graph = model.graph
    inputs = inputs_of(graph)
    for entry in inputs:
        for dim in entry.type.tensor_type.shape.dim:
            if dim.dim_value <= 0:
                dim.Clear()  # The runtime shares buffers between dimensions that have one name.
    inputs += [
        onnx.helper.make_tensor_value_info(name, TensorProto.FLOAT, tensors[name].shape) for name in fed
    ]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    nodes = [node for node in graph.node if not (holds_floats(node) and node.output[0] in fed)]
    stored = [tensor for tensor in graph.initializer if tensor.name not in fed]
    result = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "model", inputs, graph.output, stored),
        opset_imports=model.opset_import,
        functions=model.functions,
        ir_version=RUNTIME_IR,
    )
    for at, node in enumerate(result.graph.node):  # For the runtime's errors.
        node.name, node.doc_string = f"{walking.label(node)}#{at}", "forward"
    for body in walking.graphs(result.graph):
        del body.value_info[:]
    for entry in result.opset_import:
        if entry.domain == "ai.onnx.ml":
            entry.version = min(entry.version, RUNTIME_ML_OPSET)
    return result
