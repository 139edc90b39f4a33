"""A graph as two runs, forward and backward, so that torch can work in between."""

import threading
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ortlab.autodiff import emitting, rules
from ortlab.autodiff.blocked.rewriting import Blocking
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.values import Node, Value
from ortlab.base.locking import Uninterrupted
from ortlab.graph.signature import Array
from ortlab.model.contents import Contents
from ortlab.model.pull_back import pull_back
from ortlab.model.traced import Traced
from ortlab.runtime import api
from ortlab.runtime.executable import Executable


class Split:
    """`learning` names the inputs and parameters that need a gradient.

    The forward run returns the values that the backward run reads. The caller keeps them, so any number
    of forward runs can wait for their backward ones.
    """

    def __init__(self, contents: Contents, learning: Collection[str], empty_inputs: bool) -> None:
        traced = self._traced = Traced(
            contents.without_floats, contents, learning, api.cpu_target(), empty_inputs=empty_inputs
        )
        self._g, self._blocking = traced.g, Blocking(traced.g)
        self._nodes: list[Node] = []  # As rewritten, so that what is kept stays in its blocks.
        self._rewritten = 0
        self._rewrite()
        forward = list(self._nodes)
        self._leaves = traced.inputs | {tensor.name: value for tensor, value in traced.weights.items()}
        outputs = list(traced.outputs.values())
        self.differentiable = [output.active for output in outputs]
        self._arriving = [self._g.value(Type(output.dtype, output.shape)) for output in outputs]
        early = {output.name for node in forward for output in node.outputs}
        gradients = self._differentiate(self.differentiable)
        later = emitting.needed(self._nodes, gradients.values(), early)
        # A backward node that wants only a shape runs early, so that the tensor need not be kept.
        sizes = [node for node in later if node.op in ("Shape", "Size") and node.reads[0].name in early]
        read = {value.name for node in later if node not in sizes for value in node.reads}
        sources = [
            node
            for node in forward
            if node.op in rules.RANDOM or any(out.name in read for out in node.outputs)
        ]
        self._kept = (
            [output for node in (*sources, *sizes) for output in node.outputs]
            if any(self.differentiable)
            else []
        )
        statistics = {
            tensor.name: self._g.updates[value]
            for tensor, value in traced.weights.items()
            if value in self._g.updates
        }
        self.statistics, self._building = list(statistics), threading.Lock()
        self._kept_names = [value.name for value in self._kept]
        self._forward = self._graph([], [*outputs, *statistics.values(), *self._kept], ())
        self.draws = self._forward.draws
        self._backwards: dict[tuple[bool, ...], tuple[list[str], Executable]] = {}

    def forward(
        self, leaves: Mapping[str, Array], seed: int
    ) -> tuple[list[Array], list[Array], dict[str, Array]]:
        """The outputs, the new BatchNorm statistics, and what `backward` needs."""
        results = self._forward.call(self._feeds(leaves), seed=(seed, 0))
        outputs, kept = len(self._arriving), len(self._arriving) + len(self.statistics)
        saved = dict(zip(self._kept_names, results[kept:], strict=True))
        return [result.copy() for result in results[:outputs]], results[outputs:kept], saved

    def backward(
        self, leaves: Mapping[str, Array], kept: dict[str, Array], arriving: Sequence[Array | None]
    ) -> dict[str, Array]:
        """The gradient of each leaf that the used outputs depend on."""
        used = tuple([gradient is not None for gradient in arriving])
        if used not in self._backwards:
            with self._building, Uninterrupted():  # The builder and its rewritten nodes must stay in step.
                gradients = self._differentiate(used)
                given = [value for value, present in zip(self._arriving, used, strict=True) if present]
                graph = self._graph([*self._kept, *given], list(gradients.values()), set(self._kept_names))
                self._backwards[used] = list(gradients), graph
        names, graph = self._backwards[used]
        feeds = (
            self._feeds(leaves)
            | kept
            | {
                value.name: array
                for value, array in zip(self._arriving, arriving, strict=True)
                if array is not None
            }
        )
        return dict(zip(names, graph.call(feeds), strict=True))

    def _feeds(self, leaves: Mapping[str, Array]) -> dict[str, Array]:
        return {value.name: np.asarray(leaves[name], order="C") for name, value in self._leaves.items()}

    def _rewrite(self) -> None:
        self._nodes += self._blocking.rewritten(self._g.nodes[self._rewritten :])
        self._rewritten = len(self._g.nodes)

    def _differentiate(self, used: Sequence[bool]) -> dict[str, Value]:
        pairs = zip(self._traced.outputs.values(), self._arriving, used, strict=True)
        gradients = pull_back(self._traced, [(y, dy) for y, dy, present in pairs if present])
        self._rewrite()
        return {name: gradients[value] for name, value in self._leaves.items() if value in gradients}

    def _graph(self, inputs: list[Value], outputs: list[Value], given: Collection[str]) -> Executable:
        named = {f"ortlab~result{at}": value for at, value in enumerate(outputs)}
        inputs = [*self._leaves.values(), *inputs]
        return Executable(emitting.to_model(self._g, inputs, named, given, self._nodes), {})
