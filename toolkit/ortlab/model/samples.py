"""Where a model's samples lie, and whether they stay apart."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import ModelProto

from ortlab.analysis import batch, sample_axes
from ortlab.analysis.axis_flow import AxisFlow, follow_samples
from ortlab.analysis.sample_axes import Axes
from ortlab.analysis.subscripts import BATCH
from ortlab.graph import modes
from ortlab.graph.signature import Port, inputs_of
from ortlab.model.contents import Contents
from ortlab.model.traced import Traced


class Layout(NamedTuple):
    """The fields of a `Runnable`."""

    skeleton: ModelProto
    only_batch: int | None
    input_axes: Axes
    output_axes: Axes
    apart: bool
    conflict: str


class Samples:
    def __init__(self, skeleton: ModelProto, contents: Contents) -> None:
        self._skeleton, self._contents = skeleton, contents
        self._traced = traced = Traced(modes.for_inference(skeleton), contents)
        ports, outputs = list(map(Port.of, inputs_of(skeleton.graph))), list(traced.outputs.values())
        flow = AxisFlow(traced.g.symbols)
        for port in ports:
            for axis in range(len(port.shape or ())):
                flow.follow((port.name, axis), traced.inputs[port.name], axis)
        flow.run(list(traced.inputs.values()), traced.g.nodes, outputs)
        self._axes, self._conflict = sample_axes.choose(ports, flow, outputs, sample_axes.declared(skeleton))

    def as_written(self) -> Layout:
        return self._layout(self._skeleton, self._traced)

    def freed(self) -> Iterator[Layout]:
        """For a graph with a fixed batch size: the forms of it that are proved to take any."""
        free = batch.with_free_batch(self._skeleton, self._axes)
        reshaped = batch.with_free_reshapes(free, self._traced.values, self._flow(self._traced))
        for skeleton in (free, reshaped) if reshaped != free else (free,):
            layout = self._layout(skeleton, Traced(modes.for_inference(skeleton), self._contents))
            if layout.apart and None not in layout.output_axes.values():
                yield layout

    def _flow(self, traced: Traced) -> AxisFlow:
        axes = {value: self._axes[name] for name, value in traced.inputs.items()}
        return follow_samples(traced.g.symbols, axes, traced.g.nodes, list(traced.outputs.values()))

    def _layout(self, skeleton: ModelProto, traced: Traced) -> Layout:
        flow, size = self._flow(traced), None if self._conflict else batch.fixed_batch(skeleton, self._axes)
        inputs = [(port, self._axes[port.name]) for port in map(Port.of, inputs_of(skeleton.graph))]
        batched = {port: axis for port, axis in inputs if axis is not None}
        outputs = {
            port.name: sample_axes.output_axis(port, traced.outputs[port.name], flow, batched)
            for port in map(Port.of, skeleton.graph.output)
        }
        places = [flow.places(value).get(BATCH) for value in traced.outputs.values()]
        # With a fixed size, a sample's axis cannot be told from any other of that size.
        apart = any(port.shape for port in batched) and size is None and not flow.mixed and not flow.lost
        apart = apart and all(place is None or place.outer == 1 for place in places)
        return Layout(skeleton, size, self._axes, outputs, apart and not self._conflict, self._conflict)
