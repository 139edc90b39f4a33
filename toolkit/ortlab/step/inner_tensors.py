"""Losses on tensors that are no output of the graph."""

from collections.abc import Iterable

from ortlab.autodiff.values import FLOAT
from ortlab.base.errors import UsageError, suggestion
from ortlab.data.encoder import Feeds
from ortlab.graph import modes, walking
from ortlab.losses.heads import Head, head_of
from ortlab.model.state import ModelState
from ortlab.model.traced import Traced
from ortlab.runtime.executable import Executable


class InnerTensors:
    def __init__(self, model: ModelState) -> None:
        self._core = model
        self.heads: dict[str, Head] = {}
        self._graph: tuple[int, Executable] | None = None

    def add(self, name: str, outputs: Iterable[str]) -> None:
        traced = self._trace()
        made = [key for key, value in traced.values.items() if value.node and value.dtype in (FLOAT, 0)]
        if name not in made:
            nodes = {
                walking.label(node): node.output[0] for node in self._core.contents.without_weights.graph.node
            }
            hint = (
                f"That node makes '{nodes[name]}'."
                if nodes.get(name) in made
                else suggestion(str(name), [*outputs, *made[:5000]])
            )
            raise UsageError(f"The model has no float output {name!r}, and no such tensor inside. {hint}")
        self._graph = None  # First, so that an interrupt cannot leave a graph without the new tensor.
        self.heads[name] = head_of(traced, name)

    def shapes(self, feeds: Feeds) -> dict[str, tuple[int, ...]]:
        """Seen in one run."""
        if not self.heads:
            return {}
        core = self._core
        with core.lock:
            if self._graph is None or self._graph[0] != core.revision:
                traced = self._trace()
                sizes = {
                    f"ortlab~shape{at}": traced.g.Shape(traced.scores(name))
                    for at, name in enumerate(self.heads)
                }
                self._graph = (
                    core.revision,
                    Executable(traced.to_model(sizes), core.contents.fed(), threads=1),
                )
            found = self._graph[1].run(feeds).values()
        return {name: tuple(shape.tolist()) for name, shape in zip(self.heads, found, strict=True)}

    def _trace(self) -> Traced:
        return Traced(modes.for_inference(self._core.runnable().skeleton), self._core.contents)
