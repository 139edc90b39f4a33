"""Prepares a file or a model for an `Executable`."""

from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto, TensorProto, helper

from ortlab.base.errors import ModelError
from ortlab.graph import modes, reading, walking, writing
from ortlab.graph.external import External
from ortlab.graph.signature import Array, Port
from ortlab.model.contents import Contents
from ortlab.model.runnable import Runnable, as_written, first_that_opens, on_first_axes, runs_as_it_is
from ortlab.model.state import ModelState
from ortlab.runtime import op_support
from ortlab.runtime.executable import Executable

# The runtime's Python API has no arrays of these. float32 holds each of their values exactly.
CARRIED = frozenset({TensorProto.BFLOAT16, *range(TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2FNUZ + 1)})


class Served(NamedTuple):
    """`inputs` are the server's, without the `weights` that go with each call."""

    server: Executable
    inputs: list[Port]
    weights: dict[str, Array]
    only_batch: int | None
    output_types: dict[str, Any]  # The server's, for the outputs that are tensors.
    declared: list[Port]  # The outputs as the user's graph has them.
    runnable: Runnable


def serve_file(opened: reading.Opened, path: Path | None, settings: tuple[Any, ...]) -> Served:
    """The file as it is, with its weights built in and every type its own."""
    skeleton, tensors, unread = opened
    if not runs_as_it_is(skeleton, any_floats=True) or op_support.calls_python(skeleton):
        raise ModelError(
            "The runtime cannot run this graph as it is: it needs opset 21 or lower, and no Python op."
        )
    runnable = on_first_axes(skeleton)
    if _may_need_cutting(runnable):
        runnable = as_written(skeleton, Contents.of_top_graph(opened))
    graph = _with_plain_ports(writing.with_weights_as_inputs(modes.for_inference(skeleton), {}, ()))
    size = sum(each.nbytes for each in (*tensors.values(), *unread.values()))
    if size > writing.EXTERNAL_ABOVE and path is not None:
        server = _open_by_path(path, skeleton, settings)  # Too large to pass as bytes.
    else:
        arrays = {name: each.read() if isinstance(each, External) else each for name, each in tensors.items()}
        whole = writing.filled(writing.with_integers(graph, unread), arrays)
        server = Executable.for_serving(whole.SerializeToString(), graph, *settings)
    return _served(server, graph, runnable, {})


def _open_by_path(path: Path, skeleton: ModelProto, settings: tuple[Any, ...]) -> Executable:
    """`reading.read` must have passed the file, which confines its data files to its folder."""
    try:
        return Executable.for_serving(str(path), skeleton, *settings)
    except ModelError:
        if skeleton.ir_version <= writing.RUNTIME_IR:
            raise
    # The runtime refuses a newer IR version by its number alone.
    # Bytes have no folder, so each data file needs its full path.
    model = reading.parse_file(path)
    model.ir_version = writing.RUNTIME_IR
    for graph in walking.graphs(model.graph):
        for tensor in (*graph.initializer, *(entry.t for node in graph.node for entry in node.attribute)):
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = str(path.absolute().parent / entry.value)
    return Executable.for_serving(model.SerializeToString(), skeleton, *settings)


def _may_need_cutting(runnable: Runnable) -> bool:
    """Whether the graph may have a fixed batch size. Finding its axes takes as long as opening it."""
    ops = {node.op_type for owner in walking.owners(runnable.skeleton) for node in owner.node}
    return runnable.only_batch is not None or not ops.isdisjoint(("RNN", "GRU", "LSTM", "Scan", "Loop"))


def serve_model(model: ModelState, settings: tuple[Any, ...]) -> Served:
    """The weights are inputs, so that they are read where the model keeps them."""
    runnable = model.runnable()

    def serve(proto: ModelProto) -> Served:
        graph = _with_plain_ports(proto)
        return _served(
            Executable.for_serving(graph.SerializeToString(), graph, *settings),
            graph,
            runnable,
            model.contents.fed(),
        )

    return first_that_opens(runnable.skeleton, model.contents, serve)


def _served(server: Executable, graph: ModelProto, runnable: Runnable, weights: dict[str, Array]) -> Served:
    types = {entry.name: entry.type.tensor_type.elem_type for entry in graph.graph.input}
    inputs = [port._replace(dtype=types[port.name]) for port in runnable.inputs]
    outputs = {port.name: port.numpy_type for port in map(Port.of, graph.graph.output) if port.dtype}
    return Served(
        server,
        inputs,
        weights,
        runnable.only_batch,
        outputs,
        list(map(Port.of, runnable.skeleton.graph.output)),
        runnable,
    )


def _with_plain_ports(model: ModelProto) -> ModelProto:
    graph = model.graph
    for ports, inwards in ((graph.input, True), (graph.output, False)):
        for port in ports:
            if (kind := port.type.tensor_type.elem_type) not in CARRIED:
                continue
            inner = f"{port.name}~own type"
            for node in (node for body in walking.graphs(graph) for node in body.node):
                for names in (node.input, node.output):
                    names[:] = [inner if name == port.name else name for name in names]
            ends, to = ([port.name, inner], kind) if inwards else ([inner, port.name], TensorProto.FLOAT)
            graph.node.append(helper.make_node("Cast", ends[:1], ends[1:], to=to))
            port.type.tensor_type.elem_type = TensorProto.FLOAT
    return model
