"""Made-up inputs, for questions about a graph that only a run can answer."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from ortlab.base.errors import Error, ModelError
from ortlab.graph import modes
from ortlab.graph.signature import FLOATS, Array, Port, inputs_of
from ortlab.model.contents import Contents
from ortlab.model.traced import Traced
from ortlab.runtime import op_support
from ortlab.runtime.executable import Executable

MAX_ELEMENTS = 2**28
LENGTHS = (32, 224, 512, 3, 1)  # Sizes to try for a free axis. Many graphs need some least size.


def trial_inputs(
    skeleton: ModelProto, doubled: Mapping[str, int] | None = None, length: int = LENGTHS[0]
) -> dict[str, Array]:
    """`doubled` names, by input, an axis that gets twice its size. `length` is for the free inner axes."""
    random, feeds = np.random.default_rng(0), {}
    ports = list(map(Port.of, inputs_of(skeleton.graph)))
    leading = {port.shape[0] for port in ports if port.shape} - {None}
    for port in ports:
        shape = [
            dim if isinstance(dim, int) else length if axis and dim not in leading else 2
            for axis, dim in enumerate(port.shape or ())
        ]
        if port.shape and doubled and port.name in doubled:
            shape[doubled[port.name]] *= 2
        if math.prod(shape) > MAX_ELEMENTS:
            raise ModelError(f"The input '{port.name}' is too large to try.")
        if port.dtype in FLOATS or not port.dtype:
            feeds[port.name] = np.asarray(random.random(shape), np.float32)
        elif port.dtype == TensorProto.STRING:
            feeds[port.name] = np.asarray(random.choice(["one", "two"], shape), object)
        else:  # Valid as a token, as a mask and as a label. Each row starts with a one, for any divisor.
            ones = (random.random(shape) < 0.9) | (np.arange(shape[-1]) == 0 if len(shape) > 1 else True)
            feeds[port.name] = np.asarray(ones, port.numpy_type)
    return feeds


def run_on_trial(graph: Executable, skeleton: ModelProto) -> dict[str, Any]:
    """The outputs for the first made-up inputs that suit the graph."""
    inner = [dim for port in map(Port.of, inputs_of(skeleton.graph)) for dim in (port.shape or ())[1:]]
    for length in LENGTHS[:-1] if not all(isinstance(dim, int) for dim in inner) else ():
        with contextlib.suppress(Error):
            return graph.run(trial_inputs(skeleton, length=length))
    return graph.run(trial_inputs(skeleton, length=LENGTHS[-1]))


def shape_of(contents: Contents, name: str) -> tuple[int, ...]:
    """The shape of one value, for made-up inputs."""
    traced = Traced(modes.for_inference(contents.without_floats), contents)
    graph = Executable(traced.to_model({"ortlab~seen": traced.values[name]}), contents.fed())
    return tuple(run_on_trial(graph, contents.without_weights)["ortlab~seen"].shape)


def observe_ranks(contents: Contents) -> dict[str, tuple[int, int]]:
    """The type and rank of each output of an operator that ONNX does not know, as far as it runs."""
    foreign = op_support.foreign_operators(contents.without_weights)
    traced = Traced(
        modes.for_inference(contents.without_floats if foreign else contents.without_weights), contents
    )
    unknown = {
        name: value
        for name, value in traced.values.items()
        if value.shape is None and value.node and ("::" in value.node.op or value.node.rule)
    }
    if not unknown:
        return {}
    try:
        model = traced.to_model({f"ortlab~seen{at}": value for at, value in enumerate(unknown.values())})
        graph = Executable(model, contents.fed() if foreign else {})
        # The runtime infers its own operators' ranks, and some of them crash on made-up shapes.
        if not foreign:
            return {
                name: found for name, found in zip(unknown, graph.inferred_outputs(), strict=True) if found
            }
        results = run_on_trial(graph, contents.without_weights)
    except Error:
        return {}  # The diagnosis then names each node that lacks a rank.
    arrays = {
        name: result
        for name, result in zip(unknown, results.values(), strict=True)
        if isinstance(result, np.ndarray)
    }
    return {
        name: (helper.np_dtype_to_tensor_dtype(array.dtype), array.ndim) for name, array in arrays.items()
    }
