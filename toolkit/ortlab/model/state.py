"""A model's changing state: the interface that the layers above use. It is not public."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ortlab.base.errors import ModelError, UnknownNameError, UsageError, suggestion
from ortlab.base.events import Events
from ortlab.base.locking import FairLock, Uninterrupted
from ortlab.data.preprocessor import Preprocessor
from ortlab.graph.signature import Array, Port, inputs_of
from ortlab.model import custom_ops
from ortlab.model.contents import Contents
from ortlab.model.diagnosis import Diagnosis, diagnose
from ortlab.model.graph_info import GraphInfo
from ortlab.model.quantized import quantized_tensors
from ortlab.model.runnable import Runnable, make_runnable
from ortlab.model.snapshot import Snapshot, Watcher
from ortlab.model.tensor import Tensor

Shape = tuple[int | str | None, ...]


class UpdateNorms(NamedTuple):
    """The norms of a weight's gradient, of its update, and of the weight before that."""

    gradient: float
    update: float
    weight: float


class ModelState:
    """Other layers read these attributes, and change them through the methods."""

    def __init__(self, contents: Contents, trainable: Iterable[str] | None) -> None:
        self.events = Events()
        self.step_lock = FairLock()  # Held while weights are read or written, so for a whole step.
        # A session on a GPU leaves the newest weights there. This then brings them back.
        self.newer_elsewhere: Callable[[], None] | None = None
        self.last_writer: object = None  # The device copy that is known to be current, if any.
        self.first_values: Callable[[], Snapshot | None] = lambda: None  # The latest session's, held weakly.
        self.preprocessor = Preprocessor.of(contents.without_weights)
        self.toggling = threading.RLock()  # A toggle does not wait for a step.
        self.revision = 0  # Counts the changes that make built graphs stale.
        self.operations: list[tuple[str, frozenset[str]]] = []  # Each call, and what learned before it.
        self.runs = weakref.WeakSet[Any]()
        self.head = frozenset[str]()  # The weights that `replace_head` made.
        # A session measures its updates while a view wants them.
        self.norm_readers, self.update_norms = weakref.WeakSet[object](), dict[str, UpdateNorms]()
        self._watchers = weakref.WeakSet[Watcher]()
        self._preserved: object = None
        self._diagnosis: Diagnosis | None
        self._runnable: Runnable | None
        self._info: GraphInfo | None
        self._take(contents)
        self.trainable = frozenset(self.diagnose().learnable if trainable is None else trainable)
        # Frozen only for want of a gradient. They learn as soon as an extension gives them one.
        self._waiting = set(self.diagnose().stuck) if trainable is None else set()
        custom_ops.EVENTS.subscribe(self._extensions_changed)

    @property
    def lock(self) -> FairLock:
        """`step_lock`, for all who read or write the host's arrays, which this brings up to date."""
        if self.newer_elsewhere is not None:
            self.catch_up()
        return self.step_lock

    @property
    def inputs(self) -> dict[str, Shape | None]:
        return {
            port.name: port.shape for port in map(Port.of, inputs_of(self.contents.without_weights.graph))
        }

    @property
    def outputs(self) -> dict[str, Shape | None]:
        return {port.name: port.shape for port in map(Port.of, self.contents.without_weights.graph.output)}

    def in_layer_order(self, names: Collection[str]) -> list[str]:
        return [tensor.name for tensor in self.contents.tensors if tensor.name in names]

    def catch_up(self) -> None:
        if self.newer_elsewhere is not None:
            with self.step_lock, Uninterrupted():
                if self.newer_elsewhere is not None:  # Another thread may have been first.
                    self.newer_elsewhere()
                self.newer_elsewhere = None

    def copy(self) -> "ModelState":
        with self.lock:
            twin = ModelState(self.contents.copy(), self.trainable)
        twin._diagnosis, twin._runnable, twin._waiting = self._diagnosis, self._runnable, set(self._waiting)
        twin.head = self.head
        twin.preprocessor.restore(self.preprocessor)
        return twin

    def adopt(self, contents: Contents, trainable: Collection[str], call: str) -> None:
        """Become another graph. `call` is the public call that did this, as code."""
        self.operations.append((call, self.trainable))
        self._take(contents)
        self.revision += 1
        self.trainable = frozenset(self.diagnose().learnable).intersection(trainable)
        self._waiting &= self.by_any_name.keys()
        self.update_norms = {}

    def diagnose(self) -> Diagnosis:
        if self._diagnosis is None:
            tensors = self.contents.tensors
            names = {each.name for each in tensors if each.kind != "buffer" and not each.embedded}
            self._diagnosis = diagnose(self.contents, names)
        return self._diagnosis

    def graph_info(self) -> GraphInfo:
        if (info := self._info) is None:
            self.diagnose()  # It finds the shapes.
            info = self._info = GraphInfo(self.contents)
        return info

    def runnable(self) -> Runnable:
        if (runnable := self._runnable) is not None:  # Without waiting for a step.
            return runnable
        with self.lock:
            self.diagnose()  # It finds the ranks that only a run shows.
            if self._runnable is None:
                self._runnable = make_runnable(self.contents)
            return self._runnable

    def matching(self, pattern: str) -> list[Tensor]:
        """The tensor with exactly this name, or else the weights that match it as a glob."""
        if not isinstance(pattern, str):
            raise UsageError(f"A pattern is a string, not {pattern!r:.60}. Unpack a list with *.")
        if pattern in self.by_any_name:
            return [self.by_any_name[pattern]]
        named = self.by_any_name.items()
        found = {each: None for alias, each in named if each.kind == "weight" and fnmatchcase(alias, pattern)}
        if not found:
            weights = list({each.name: None for each in self.by_any_name.values() if each.kind == "weight"})
            is_scope = any(name.startswith(pattern + ".") for name in weights)
            hint = f"Did you mean '{pattern}.*'?" if is_scope else suggestion(pattern, weights)
            raise UnknownNameError(f"The pattern '{pattern}' matches no weight. {hint}")
        return list(found)

    def able(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those of `tensors` that can learn. Raises if none can."""
        first = tensors[0]
        if first.kind == "buffer":
            raise ModelError(f"'{first.name}' cannot learn: it is {first.reason}.")
        stuck = (diagnose(self.contents, {first.name}) if first.embedded else self.diagnose()).stuck
        if able := [each for each in tensors if each.name not in stuck]:
            return able
        raise ModelError(f"'{first.name}' cannot learn: {stuck[first.name]}. See model.diagnose().")

    def freeze(self, *patterns: str) -> None:
        with self.toggling:
            chosen = {each.name for pattern in patterns for each in self.matching(pattern)}
            self._waiting = self._waiting - chosen if patterns else set()
            self._set_trainable(self.trainable - chosen if patterns else frozenset())

    def unfreeze(self, *patterns: str) -> None:
        with self.toggling:
            if patterns:
                self._set_trainable(self.trainable | self._enabled(patterns))
                return
            weights = {name for name in self.diagnose().learnable if self.by_any_name[name].kind == "weight"}
            self._set_trainable(self.trainable | weights)

    def train_only(self, *patterns: str) -> None:
        with self.toggling:
            self._set_trainable(self._enabled(patterns))
            self._waiting = set()

    def watch(self, watcher: Watcher) -> None:
        with self.step_lock:
            self.catch_up()
            self._preserved = None
            self._watchers.add(watcher)

    def preserve(self, tensors: Collection[Tensor]) -> None:
        """Call before changing `tensors`. Given the same collection as last time, it costs nothing."""
        if tensors is not self._preserved:
            self.catch_up()
            for watcher in self._watchers:
                watcher.before_change(tensors)
            self._preserved = tensors

    def assign(self, values: Mapping[Tensor, Array]) -> None:
        self.write(values)
        self.events.emit("values")

    def write(self, values: Mapping[Tensor, Array]) -> None:
        """`assign` without the announcement, for a caller that holds the lock."""
        with self.step_lock, Uninterrupted():
            self.preserve(list(values))
            self.last_writer = None
            for tensor, array in values.items():
                tensor.array[...] = array
                self.revision += tensor.embedded

    def _take(self, contents: Contents) -> None:
        self.by_any_name = {
            alias: tensor
            for tensor in (*contents.tensors, *quantized_tensors(contents))
            for alias in (tensor.name, tensor.initializer, *tensor.copies)
        }
        self.contents = contents
        self._diagnosis = self._runnable = self._info = None

    def _enabled(self, patterns: Iterable[str]) -> frozenset[str]:
        """The names that match and can learn. A constant among them stops being part of the graph."""
        chosen = [each for pattern in patterns for each in self.able(self.matching(pattern))]
        for tensor in chosen:
            if tensor.embedded:
                with self.lock, Uninterrupted():
                    tensor.embedded = False
                    self._diagnosis = self._info = None
                    self.revision += 1
        return frozenset(each.name for each in chosen)

    def _set_trainable(self, names: frozenset[str]) -> None:
        if names != self.trainable:
            self.trainable = names
            self.events.emit("trainable")

    def _extensions_changed(self, kind: str) -> None:
        if not custom_ops.concerns(self.contents.without_weights):
            return
        with self.toggling, self.lock, Uninterrupted():
            self.contents.observed = {}
            self._take(self.contents)
            self.revision += 1
            freed = self._waiting.intersection(self.diagnose().learnable)
            self._waiting -= freed
            self.trainable |= freed
        self.events.emit("trainable")
