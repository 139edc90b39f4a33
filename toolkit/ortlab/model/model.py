"""An ONNX graph with the weights that it owns."""

import threading
import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ortlab import collector, display, files, tables
from ortlab.errors import ModelError, listing
from ortlab.events import Events
from ortlab.graph import modes, reading, writing
from ortlab.graph.signature import Array, Port, inputs_of, shape_text
from ortlab.locking import FairLock, Uninterrupted
from ortlab.model import adapters, custom_ops, inspection, presets, surgery
from ortlab.model.contents import Contents
from ortlab.model.diagnosis import UNREACHED, Diagnosis, diagnose
from ortlab.model.parameter import Parameter, Parameters
from ortlab.model.runnable import Runnable, make_runnable
from ortlab.model.snapshot import Watcher
from ortlab.model.summary import Summary
from ortlab.model.survey import Survey
from ortlab.model.tensor import Tensor
from ortlab.runtime import needs


def load(source: reading.Source) -> "Model":
    """Open an ONNX model from a path, from bytes or from a `ModelProto`, which is left as it is.

    Every weight that a gradient can reach starts out trainable.
    """
    with collector.paused():
        model = Model(Contents.of(reading.read(source)))
    warn_of_blockers(model)
    return model


def warn_of_blockers(model: "Model") -> None:
    diagnosis = model.diagnose()
    if blocked := [name for name, reason in diagnosis.stuck.items() if reason != UNREACHED]:
        cause = str(diagnosis.blockers[0]) if diagnosis.blockers else diagnosis.notes[0]
        warnings.warn(
            f"{cause} These weights start frozen: {listing(blocked)}. See model.diagnose().", stacklevel=3
        )


class Reading(NamedTuple):
    """The norms of a weight's gradient, of its update, and of the weight before that."""

    gradient: float
    update: float
    weight: float


class Model:
    """Made by `ortlab.load` or `ortlab.from_torch`. A `Session` trains it in place."""

    def __init__(self, contents: Contents, trainable: Iterable[str] | None = None) -> None:
        self._contents = contents
        self._parameters = Parameters(self, contents.tensors)
        self._events = Events()
        self._lock = FairLock()  # Held while weights are read or written, so for a whole step.
        self._toggling = threading.RLock()  # A toggle does not wait for a step.
        self._revision = 0  # Counts the changes that make built graphs stale.
        self._watchers = weakref.WeakSet[Watcher]()
        self._preserved: object = None
        self._operations: list[tuple[str, frozenset[str]]] = []  # Each call, and what learned before it.
        self._runs = weakref.WeakSet[Any]()
        self._head = frozenset[str]()  # The weights that `replace_head` made.
        self._diagnosis: Diagnosis | None = None
        self._runnable: Runnable | None = None
        self._surveyed: Survey | None = None
        # A session takes readings while a view wants them.
        self._readers, self._readings = weakref.WeakSet[object](), dict[str, Reading]()
        self._trainable = frozenset(self.diagnose().learnable if trainable is None else trainable)
        # Frozen only for want of a gradient. They learn as soon as an extension gives them one.
        self._waiting = set(self.diagnose().stuck) if trainable is None else set()
        if needs.foreign_operators(contents.bare):
            custom_ops.EVENTS.subscribe(self._extensions_changed)

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    @property
    def trainable(self) -> list[str]:
        """The names of the parameters that will learn."""
        trainable = self._trainable
        return [name for name in self._parameters if name in trainable]

    @property
    def inputs(self) -> dict[str, tuple[int | str | None, ...] | None]:
        """Each input's name and declared shape."""
        return {port.name: port.shape for port in map(Port.of, inputs_of(self._contents.bare.graph))}

    @property
    def outputs(self) -> dict[str, tuple[int | str | None, ...] | None]:
        """Each output's name and declared shape."""
        return {port.name: port.shape for port in map(Port.of, self._contents.bare.graph.output)}

    def freeze(self, *patterns: str) -> "Model":
        """Stop the weights that match any glob from learning; with no pattern, all of them."""
        with self._toggling:
            chosen = {each.name for pattern in patterns for each in self._parameters._select(pattern)}
            self._waiting = self._waiting - chosen if patterns else set()
            self._set_trainable(self._trainable - chosen if patterns else frozenset())
        return self

    def unfreeze(self, *patterns: str) -> "Model":
        """Let the weights that match any glob learn; with no pattern, all that can.

        An exact name also unfreezes a tensor that was judged a constant.
        """
        with self._toggling:
            if not patterns:
                weights = {
                    name for name in self.diagnose().learnable if self._parameters[name].kind == "weight"
                }
                self._set_trainable(self._trainable | weights)
                return self
            self._set_trainable(self._trainable | self._enabled(patterns))
        return self

    def train_only(self, *patterns: str) -> "Model":
        """Unfreeze these and freeze all others, at once, so that no step sees one without the other."""
        with self._toggling:
            self._set_trainable(self._enabled(patterns))
            self._waiting = set()
        return self

    def preset(self, name: str, blocks: int = 1) -> "Model":
        """Train only "all", "none", "head", "biases", "norms", or from the last `blocks` "blocks" on."""
        return self.train_only(*presets.chosen_by(self, name, blocks))

    def summary(self, inputs: Any = None, *, depth: int | None = None) -> Summary:
        """Shapes, weights, multiply-adds and memory by module, for an example batch or else one sample."""
        return Summary(self, inputs, depth)

    def intermediates(self, inputs: Any, *names: str) -> dict[str, Any]:
        """What the named tensors, nodes or modules give for a batch, as in inference. Names may be globs."""
        return inspection.intermediates(self, inputs, names)

    def profile(self, inputs: Any = None, *, runs: int = 10) -> inspection.Profile:
        """Each node's time in inference, from the runtime's profiler. Without `inputs`, on made-up ones."""
        return inspection.profile(self, inputs, runs)

    def diagnose(self) -> Diagnosis:
        """What blocks training, node by node, and which weights can still learn."""
        if self._diagnosis is None:
            names = {
                each.name for each in self._contents.tensors if each.kind != "buffer" and not each.embedded
            }
            self._diagnosis = diagnose(self._contents, names)
        return self._diagnosis

    def copy(self) -> "Model":
        """An independent model with the same weights and the same trainable set."""
        with self._lock:
            twin = Model(self._contents.copy(), self._trainable)
        twin._diagnosis, twin._runnable, twin._waiting = self._diagnosis, self._runnable, set(self._waiting)
        twin._head = self._head
        return twin

    def save(self, path: files.PathLike) -> None:
        """Write the graph as it was loaded, with the current weights, and with Dropout and BatchNorm
        set for inference. Adapters are merged into their weights."""
        with self._lock:
            skeleton, tensors = adapters.merged(self._contents)
            writing.write(modes.for_inference(skeleton), tensors, path)

    def replace_head(self, classes: int, *, output: str | None = None, seed: int = 0) -> "Model":
        """Swap the last layer for a new, trainable one. An encoder that has none gets mean pooling, which
        follows a text model's attention mask, and a layer `head` with the output `logits`."""
        surgery.replace_head(self, classes, output, seed)
        return self

    def add_lora(self, *patterns: str, rank: int = 8, seed: int = 0) -> "Model":
        """Give the MatMul and Gemm weights that match any glob, or else all, a low-rank adapter.

        No output changes at first. Only adapters learn afterwards, and a head from `replace_head`.
        """
        surgery.add_lora(self, patterns, rank, seed)
        return self

    def __deepcopy__(self, memo: Any) -> "Model":
        return self.copy()

    __copy__ = copy

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name} {shape_text(shape)}" for name, shape in ports.items())
            for ports in (self.inputs, self.outputs)
        )
        return f"Model({tables.shown(inputs)} -> {tables.shown(outputs)})\n\n{self.summary()!r}"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return dict(display.presenter().model_bundle(self))

    def _enabled(self, patterns: Iterable[str]) -> frozenset[str]:
        """The names that match and can learn. A constant among them stops being part of the graph."""
        chosen = [each for pattern in patterns for each in self._able(self._parameters._select(pattern))]
        for parameter in chosen:
            if parameter._tensor.embedded:
                with self._lock:
                    parameter._tensor.embedded = False
                    self._diagnosis = self._surveyed = None
                    self._revision += 1
        return frozenset(each.name for each in chosen)

    def _survey(self) -> Survey:
        if (survey := self._surveyed) is None:
            self.diagnose()  # It finds the shapes.
            survey = self._surveyed = Survey(self._contents)
        return survey

    def _able(self, parameters: list[Parameter]) -> list[Parameter]:
        """Those of `parameters` that can learn. Raises if none can."""
        first = parameters[0]
        if first.kind == "buffer":
            raise ModelError(f"'{first.name}' cannot learn: it is {first.reason}.")
        stuck = (diagnose(self._contents, {first.name}) if first._tensor.embedded else self.diagnose()).stuck
        if able := [each for each in parameters if each.name not in stuck]:
            return able
        raise ModelError(f"'{first.name}' cannot learn: {stuck[first.name]}. See model.diagnose().")

    def _extensions_changed(self, kind: str) -> None:
        with self._toggling, self._lock:
            self._contents.observed = {}
            self._diagnosis = self._runnable = self._surveyed = None
            self._revision += 1
            freed = self._waiting.intersection(self.diagnose().learnable)
            self._waiting -= freed
            self._trainable |= freed
        self._events.emit("trainable")

    def _set_trainable(self, names: frozenset[str]) -> None:
        if names != self._trainable:
            self._trainable = names
            self._events.emit("trainable")

    def _watch(self, watcher: Watcher) -> None:
        with self._lock:
            self._watchers.add(watcher)
            self._preserved = None

    def _preserve(self, tensors: Collection[Tensor]) -> None:
        """Call before changing `tensors`. Given the same collection as last time, it costs nothing."""
        if tensors is not self._preserved:
            for watcher in self._watchers:
                watcher.before_change(tensors)
            self._preserved = tensors

    def _assign(self, values: Mapping[Tensor, Array]) -> None:
        self._write(values)
        self._events.emit("values")

    def _write(self, values: Mapping[Tensor, Array]) -> None:
        with self._lock, Uninterrupted():
            self._preserve(list(values))
            for tensor, array in values.items():
                tensor.array[...] = array
                self._revision += tensor.embedded

    def _to_run(self) -> Runnable:
        if (runnable := self._runnable) is not None:  # Without waiting for a step.
            return runnable
        with self._lock:
            self.diagnose()  # It finds the ranks that only a run shows.
            if self._runnable is None:
                self._runnable = make_runnable(self._contents)
            return self._runnable
