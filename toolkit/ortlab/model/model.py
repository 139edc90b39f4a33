"""An ONNX graph with the weights that it owns."""

import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from ortlab import display, files
from ortlab.errors import ModelError, listing
from ortlab.events import Events
from ortlab.graph import modes, reading, writing
from ortlab.graph.signature import Array, Port, inputs_of, shape_text
from ortlab.locking import FairLock, Uninterrupted
from ortlab.model import custom_ops
from ortlab.model.contents import Contents, Tensor
from ortlab.model.diagnosis import UNREACHED, Diagnosis, diagnose
from ortlab.model.parameter import Parameter, Parameters
from ortlab.model.runnable import Runnable, make_runnable
from ortlab.runtime import needs


def load(source: reading.Source) -> "Model":
    """Open an ONNX model from a path, from bytes or from a `ModelProto`, which is left as it is.

    Every weight that a gradient can reach starts out trainable.
    """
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


class Snapshot:
    """A model's values at one moment. Each is copied only when it is about to change."""

    def __init__(self, model: "Model") -> None:
        self.values: dict[Tensor, Array] = {}
        self._model = model
        with model._lock:
            model._snapshots.add(self)
            model._preserved = None

    def restore(self) -> None:
        self._model._assign(self.values)


class Model:
    """Made by `ortlab.load` or `ortlab.from_torch`. A `Session` trains it in place."""

    def __init__(self, contents: Contents, trainable: Iterable[str] | None = None) -> None:
        self._contents = contents
        self._parameters = Parameters(self, contents.tensors)
        self._events = Events()
        self._lock = FairLock()  # Held while weights are read or written, so for a whole step.
        self._toggling = threading.RLock()  # A toggle does not wait for a step.
        self._revision = 0  # Counts the changes that make built graphs stale.
        self._snapshots = weakref.WeakSet[Snapshot]()
        self._preserved: object = None
        self._diagnosis: Diagnosis | None = None
        self._runnable: Runnable | None = None
        self._trainable = frozenset(self.diagnose().learnable if trainable is None else trainable)
        # Frozen only for want of a gradient. They learn as soon as an extension gives them one.
        self._waiting = set(self.diagnose().stuck) if trainable is None else set()
        if needs.foreign_operators(contents.skeleton):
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
        return {port.name: port.shape for port in map(Port.of, inputs_of(self._contents.skeleton.graph))}

    @property
    def outputs(self) -> dict[str, tuple[int | str | None, ...] | None]:
        """Each output's name and declared shape."""
        return {port.name: port.shape for port in map(Port.of, self._contents.skeleton.graph.output)}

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
            chosen = [each for pattern in patterns for each in self._able(self._parameters._select(pattern))]
            for parameter in chosen:
                if parameter._tensor.embedded:
                    with self._lock:
                        parameter._tensor.embedded = False
                        self._diagnosis = None
                        self._revision += 1
            self._set_trainable(self._trainable | {each.name for each in chosen})
        return self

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
        return twin

    def save(self, path: files.PathLike) -> None:
        """Write the graph as it was loaded, with the current weights, and with Dropout and BatchNorm
        set for inference."""
        with self._lock:
            writing.write(modes.for_inference(self._contents.skeleton), self._contents.as_stored(), path)

    def __deepcopy__(self, memo: Any) -> "Model":
        return self.copy()

    __copy__ = copy

    def __repr__(self) -> str:
        sizes = {
            name: each.size
            for name, each in self._parameters.items()
            if each.kind == "weight" or each.trainable
        }
        inputs, outputs = (
            ", ".join(f"{name} {shape_text(shape)}" for name, shape in ports.items())
            for ports in (self.inputs, self.outputs)
        )
        learning = sum(sizes[name] for name in self._trainable)
        return f"Model({inputs} -> {outputs}; {sum(sizes.values()):,} weights, {learning:,} trainable)"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return dict(display.presenter().model_bundle(self))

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
            self._contents.observed, self._diagnosis, self._runnable = {}, None, None
            self._revision += 1
            freed = self._waiting.intersection(self.diagnose().learnable)
            self._waiting -= freed
            self._trainable |= freed
        self._events.emit("trainable")

    def _set_trainable(self, names: frozenset[str]) -> None:
        if names != self._trainable:
            self._trainable = names
            self._events.emit("trainable")

    def _preserve(self, tensors: Iterable[Tensor]) -> None:
        """Call before changing `tensors`. Given the same collection as last time, it costs nothing."""
        if tensors is not self._preserved:
            for snapshot in self._snapshots:
                snapshot.values.update(
                    {each: each.array.copy() for each in tensors if each not in snapshot.values}
                )
            self._preserved = tensors

    def _assign(self, values: Mapping[Tensor, Array]) -> None:
        with self._lock, Uninterrupted():
            self._preserve(list(values))
            for tensor, array in values.items():
                tensor.array[...] = array
                self._revision += tensor.embedded
        self._events.emit("values")

    def _to_run(self) -> Runnable:
        with self._lock:
            self.diagnose()  # It finds the ranks that only a run shows.
            if self._runnable is None:
                self._runnable = make_runnable(self._contents)
            return self._runnable
