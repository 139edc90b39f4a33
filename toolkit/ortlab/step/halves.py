"""Runs a step's graph in two halves, with a loss in torch between them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from ortlab.autodiff import emitting
from ortlab.autodiff.blocked.rewriting import Blocking
from ortlab.autodiff.builder import Builder
from ortlab.autodiff.shapes import Type
from ortlab.autodiff.values import FLOAT, Value
from ortlab.losses.torch_loss import TorchCall
from ortlab.runtime.executable import Executable, Seed
from ortlab.runtime.profiling import Timed

_LOOKS_AT_SHAPE = ("Shape", "Size")


class Handover(NamedTuple):
    """A node that torch runs. It makes the `loss`, and a gradient for each of `reads`."""

    call: TorchCall
    reads: list[Value]
    targets: list[Value]
    loss: Value
    gradients: list[Value]

    @classmethod
    def add(cls, g: Builder, call: TorchCall, reads: list[Value], targets: list[Value]) -> "Handover":
        types = [Type(FLOAT, ()), *(Type(FLOAT, value.shape) for value in reads)]
        with g.tracked(False):
            loss, *gradients = g.emit("ortlab::Torch", [*reads, *targets], {}, len(types), types)
        return cls(call, reads, targets, loss, gradients)

    def differentiable(self, g: Builder) -> Value:
        """The loss, as a value whose gradient reaches `reads`."""
        return g.as_one(lambda: self.loss, self.reads, lambda dy: [each * dy for each in self.gradients])


class Halves:
    """Stands in for the `Executable` of the whole graph. No node runs twice.

    `opened` makes an `Executable` of a graph, and is told whether that is the last half.
    """

    def __init__(
        self,
        g: Builder,
        handovers: Sequence[Handover],
        inputs: Sequence[Value],
        outputs: Mapping[str, Value],
        given: Collection[str],
        opened: Callable[[ModelProto, bool], Executable],
    ) -> None:
        handed = {value.name: value for each in handovers for value in each.reads}
        nodes = Blocking(g).rewritten(emitting.needed(g.nodes, [*handed.values(), *outputs.values()], given))
        early = emitting.needed(nodes, handed.values(), given)
        # An Identity costs nothing, and keeping both its input and its output would.
        made = {value.name: value for node in early if node.op != "Identity" for value in node.outputs}
        for node in nodes:  # These run early too, so that a tensor is not kept only for its shape.
            if node.op in _LOOKS_AT_SHAPE and node.reads[0].name in made:
                made[node.outputs[0].name] = node.outputs[0]
        by_torch = {value.name: value for each in handovers for value in (each.loss, *each.gradients)}
        late = emitting.needed(nodes, outputs.values(), {*made, *by_torch, *given})
        read = {value.name for value in (*outputs.values(), *(v for node in late for v in node.operands))}
        kept, from_torch = ({name: own[name] for name in own if name in read} for own in (made, by_torch))
        self._raw = {each.targets[0].name for each in handovers}  # The runtime could not take these.
        inputs = [value for value in inputs if value.name not in self._raw]
        passed = {f"ortlab~half{at}": value for at, value in enumerate((handed | kept).values())}
        self._first = opened(emitting.to_model(g, inputs, passed, given, nodes), False)
        later = [*inputs, *kept.values(), *from_torch.values()]
        self._second = opened(emitting.to_model(g, later, outputs, {*kept, *by_torch, *given}, nodes), True)
        self._handovers, self._passed = handovers, list(handed | kept)
        self._wanted = {*kept, *from_torch}
        # On a GPU, what torch does not read stays there.
        self._resident = [name for name, value in passed.items() if g.target.gpu and value.name not in handed]
        self.draws = self._first.draws or self._second.draws

    def run(self, feeds: Mapping[str, Any], seed: Seed = (0, 0)) -> dict[str, Any]:
        own = {name: array for name, array in feeds.items() if name not in self._raw}
        results = self._first.call(own, resident=self._resident, seed=seed)
        found = dict(zip(self._passed, results, strict=True))
        for call, reads, targets, loss, gradients in self._handovers:
            target, weights, *_ = *(feeds[value.name] for value in targets), None
            differentiate = not self._wanted.isdisjoint([value.name for value in gradients])
            number, slopes = call([found[value.name] for value in reads], target, weights, differentiate)
            found[loss.name] = np.array(number, np.float32)
            found.update(zip([value.name for value in gradients], slopes, strict=False))
        return self._second.run(own | {name: found[name] for name in self._wanted}, seed)

    def timings(self) -> list[Timed]:
        return [*self._first.timings(), *self._second.timings()]
