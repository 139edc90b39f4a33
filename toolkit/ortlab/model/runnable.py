"""The form of a model's graph that runs, and the batch sizes that it takes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import ModelProto, NodeProto, helper

from ortlab.analysis import batch, sample_axes
from ortlab.analysis.axis_flow import AxisFlow, follow_samples
from ortlab.analysis.sample_axes import Axes, declared
from ortlab.analysis.subscripts import BATCH
from ortlab.autodiff.rules import LOWERINGS
from ortlab.base import gc_pause
from ortlab.base.errors import DataError, Error, ModelError
from ortlab.graph import modes, walking, writing
from ortlab.graph.signature import Port, inputs_of
from ortlab.model.contents import Contents
from ortlab.model.traced import Traced
from ortlab.model.trials import trial_inputs
from ortlab.runtime import api
from ortlab.runtime.executable import Executable

T = TypeVar("T")


class Runnable(NamedTuple):
    """A graph, and where its samples lie.

    Attributes:
        only_batch: The one number of samples that the graph takes, if it takes no other.
        input_axes: The sample axis of each input. None for one that goes to every batch whole.
        output_axes: The same for each output. That axis may hold several adjacent entries for each sample.
        apart: Whether it is proved that no sample's outputs depend on the other samples of its batch.
        conflict: Why the axes are only a guess, if the file's signs conflict.
    """

    skeleton: ModelProto
    only_batch: int | None
    input_axes: Mapping[str, int | None]
    output_axes: Mapping[str, int | None]
    apart: bool = False
    conflict: str = ""

    @property
    def inputs(self) -> list[Port]:
        return [Port.of(entry) for entry in inputs_of(self.skeleton.graph)]

    def require_axes(self) -> None:
        """Call before cutting, shuffling or joining samples. One whole batch runs without the axes."""
        if self.conflict:
            raise ModelError(self.conflict)


class Samples:
    """Finds where a model's samples lie, and whether they stay apart."""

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

    def as_written(self) -> Runnable:
        return self._layout(self._skeleton, self._traced)

    def freed(self) -> Iterator[Runnable]:
        """For a graph with a fixed batch size: the forms of it that are proved to take any."""
        free = batch.with_batch(self._skeleton, self._axes, None)
        reshaped = batch.with_free_reshapes(free, self._traced.values, self._flow(self._traced))
        for skeleton in (free, reshaped) if reshaped != free else (free,):
            layout = self._layout(skeleton, Traced(modes.for_inference(skeleton), self._contents))
            if layout.apart and None not in layout.output_axes.values():
                yield layout

    def sizes_in_reshapes(self) -> list[int]:
        return batch.sizes_in_reshapes(self._traced.g.nodes, self._flow(self._traced))

    def _flow(self, traced: Traced) -> AxisFlow:
        axes = {value: self._axes[name] for name, value in traced.inputs.items()}
        return follow_samples(traced.g.symbols, axes, traced.g.nodes, list(traced.outputs.values()))

    def _layout(self, skeleton: ModelProto, traced: Traced) -> Runnable:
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
        return Runnable(skeleton, size, self._axes, outputs, apart and not self._conflict, self._conflict)


def as_written(skeleton: ModelProto, contents: Contents) -> Runnable:
    """`skeleton` is the model's graph in any form. A fixed batch size stays fixed."""
    try:
        return Samples(skeleton, contents).as_written()
    except ModelError:  # A graph that cannot be traced may still run. Otherwise its fault comes up again.
        return on_first_axes(skeleton)


def on_first_axes(skeleton: ModelProto) -> Runnable:
    """Without a look at the nodes: axis 0, or what the user said."""
    ports = list(map(Port.of, inputs_of(skeleton.graph)))
    first = next((port.shape[0] for port in ports if port.shape), None)
    inputs: Axes = {
        port.name: 0
        if port.dtype
        and port.shape != ()
        and (not port.shape or not isinstance(port.shape[0], int) or port.shape[0] == first)
        else None
        for port in ports
    }
    inputs |= declared(skeleton)
    outputs = {port.name: None if port.shape == () else 0 for port in map(Port.of, skeleton.graph.output)}
    return Runnable(skeleton, batch.fixed_batch(skeleton, inputs), inputs, outputs)


@gc_pause.paused()
def make_runnable(contents: Contents) -> Runnable:
    """Frees a fixed batch size, if it is proved that each sample's outputs stay what the file gives."""
    try:
        samples = Samples(contents.without_floats, contents)
    except ModelError:
        return on_first_axes(contents.without_floats)
    written = samples.as_written()
    if written.apart or has_unchecked_kernels(written.skeleton):
        return written
    with contextlib.suppress(ModelError):
        if written.only_batch is None:
            if (fixed := _with_true_batch(written, samples, contents)) is None:
                return written
            samples = Samples(fixed, contents)
            written = samples.as_written()
        for freed in samples.freed():
            if not _refuted(freed, written, contents):
                return freed
    return written


def _with_true_batch(written: Runnable, samples: Samples, contents: Contents) -> ModelProto | None:
    """For a file that declares a free batch size, and then reshapes to one size: the graph that says so.

    A trial must refute the file's claim: its graph runs on that many samples, and not on twice as many.
    """
    axes = {name: at for name, at in written.input_axes.items() if at is not None}
    for size in () if written.conflict else samples.sizes_in_reshapes():
        fixed = batch.with_batch(written.skeleton, axes, size)
        original = inference_graph(written.skeleton, contents, threads=1)
        with contextlib.suppress(Error):
            original.run(trial_inputs(fixed))
            try:
                original.run(trial_inputs(fixed, axes))
            except DataError:
                return fixed
    return None


def _refuted(freed: Runnable, written: Runnable, contents: Contents) -> bool:
    """A guard on the proof. Made-up data that does not suit the file's own graph shows nothing."""
    size, axes = written.only_batch or 1, written.input_axes
    try:
        feeds = trial_inputs(written.skeleton, {name: at for name, at in axes.items() if at is not None})
        original = inference_graph(written.skeleton, contents, threads=1)
        first, second = (
            original.run(
                {
                    name: array if (at := axes[name]) is None else array.take(rows, at)
                    for name, array in feeds.items()
                }
            )
            for rows in (range(size), range(size, 2 * size))
        )
    except Error:
        return False
    try:
        both = inference_graph(freed.skeleton, contents, threads=1).run(feeds)
    except Error:
        return True
    return not all(
        _joins(first[name], second[name], both[name], freed.output_axes[name] or 0) for name in both
    )


def has_unchecked_kernels(skeleton: ModelProto) -> bool:
    """Outside ONNX's own operators, a kernel may crash on a shape that its author did not expect."""
    local = {(function.domain, function.name) for function in skeleton.functions}
    owners = walking.owners(skeleton)
    used = {(walking.domain_of(node), node.op_type) for owner in owners for node in owner.node} - local
    return any(domain not in ("", "ai.onnx.ml") and f"{domain}::{op}" not in LOWERINGS for domain, op in used)


def runs_as_it_is(skeleton: ModelProto, any_floats: bool = False) -> bool:
    nodes = [node for owner in walking.owners(skeleton) for node in owner.node]
    if api.TRAINING_WHEEL and (  # It gets empty tensors wrong: see `autodiff/empty.py`.
        any(node.op_type in ("NonZero", "Compress") for node in nodes)
        or any(0 in tensor.dims and len(tensor.dims) > 1 for tensor in skeleton.graph.initializer)
    ):
        return False
    return writing.runs_as_it_is(skeleton, any_floats) and not any(map(has_faulty_kernel, nodes))


def has_faulty_kernel(node: NodeProto) -> bool:
    """The training wheel's MultiHeadAttention misreads several forms of its mask and its bias, and its own
    causal mask unless there are as many keys as queries."""
    return (
        api.TRAINING_WHEEL
        and node.op_type == "MultiHeadAttention"
        and (any(node.input[4:6]) or bool(walking.attribute(node, "unidirectional")))
    )


def inference_graph(
    skeleton: ModelProto, contents: Contents, threads: int | None = None, profiled: bool = False
) -> Executable:
    # The runtime renames the nodes of a function, so a profile needs the restated graph.
    own = not (profiled and skeleton.functions)
    return first_that_opens(
        skeleton,
        contents,
        lambda model: Executable(model, contents.fed(), threads=threads, profiled=profiled),
        own,
    )


def first_that_opens(
    skeleton: ModelProto, contents: Contents, opened: Callable[[ModelProto], T], own: bool = True
) -> T:
    """The user's own nodes, or else the same graph restated: some forms have a rule but no kernel."""
    skeleton = modes.for_inference(skeleton)
    if own and runs_as_it_is(skeleton):
        with contextlib.suppress(ModelError):  # A real fault comes up again.
            return opened(_own_graph(skeleton, contents))
    traced = Traced(skeleton, contents)
    return opened(traced.to_model(traced.outputs))


def _own_graph(skeleton: ModelProto, contents: Contents) -> ModelProto:
    copies = {
        name: (tensor, transposed)
        for tensor in contents.tensors
        for name, transposed in tensor.copies.items()
    }
    model = writing.with_weights_as_inputs(
        skeleton, contents.as_stored(), contents.fed().keys() | copies.keys()
    )
    graph = model.graph
    for at in reversed(range(len(graph.input))):
        if (name := graph.input[at].name) in copies:
            owner, transposed = copies[name]
            del graph.input[at]
            graph.node.insert(
                0, helper.make_node("Transpose" if transposed else "Identity", [owner.initializer], [name])
            )
    return model


def _joins(first: Any, second: Any, both: Any, axis: int) -> bool:
    if isinstance(both, list):
        return len(both) == len(first) + len(second)
    if first.shape != second.shape or first.ndim <= axis:
        return False
    joined = np.concatenate([first, second], axis)
    if joined.shape != both.shape or joined.dtype.kind != "f":
        return bool(np.array_equal(joined, both))
    scale = np.abs(joined[np.isfinite(joined)]).max(initial=0)
    return bool(np.allclose(joined, both, rtol=1e-3, atol=1e-3 * scale, equal_nan=True))
