"""Trains a model."""

from __future__ import annotations

import functools
from typing import Any

from ortlab.api.callbacks import Callbacks
from ortlab.api.model import Model
from ortlab.api.session_control import ControlMethods
from ortlab.api.session_inspection import InspectionMethods
from ortlab.api.session_storage import StorageMethods
from ortlab.base.errors import UsageError, whole_number
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import Data, Inputs, Metrics, Outputs, Rates, Targets
from ortlab.losses.base import Loss, LossLike
from ortlab.optim.base import Optimizer, OptimizerLike
from ortlab.optim.choosing import as_optimizer
from ortlab.optim.rules import AdamW
from ortlab.runtime.api import thread_count
from ortlab.runtime.devices import Device
from ortlab.training import evaluation
from ortlab.training.core import SessionCore
from ortlab.training.engine import Engine
from ortlab.training.history import History
from ortlab.training.loop import Loop
from ortlab.training.sources import as_source


@guarded
class Session(ControlMethods, InspectionMethods, StorageMethods):
    """Trains a model in place, with a loss and an optimizer.

    Changes to the model, such as `freeze`, `unfreeze` or an assigned value, apply from the next step on.
    A step happens whole or not at all: after an error or an interrupt, the session goes on working.

    Args:
        model: The result of `ortlab.load` or `ortlab.from_torch`.
        loss: What training makes small: "cross_entropy", "bce", "causal_lm", "mse", "l1", "huber", a loss
            from `ortlab.losses`, an `onnxblock` loss, or a torch function. A list, or a dict by output name,
            is summed. By default, the graph's scalar output if it has one, and otherwise cross-entropy.
        optimizer: The rule that updates the weights, from `ortlab.optim`. By default `AdamW()`.
        metrics: Functions `(output, target)` that `evaluate` and validation report beside the loss.
            A classifier's accuracy is always reported.
        accumulate: Update the weights only at every this many steps, by the mean of their gradients.
        seed: Decides the order of the data and all noise, such as Dropout's.
        threads: How many threads the runtime uses. By default it chooses.
        device: Where the steps run: "cpu", "webgpu", "cuda" or "cuda:N".

    Example:
        >>> data = ortlab.toys.points("blobs")
        >>> session = ortlab.Session(ortlab.toys.mlp([2, 8, 2]), "cross_entropy", ortlab.optim.SGD(0.1))
        >>> history = session.fit(data, epochs=3)
        >>> session.evaluate(data)["accuracy"] > 0.95
        True
    """

    def __init__(
        self,
        model: Model,
        loss: LossLike | None = None,
        optimizer: OptimizerLike | None = None,
        metrics: Metrics | None = None,
        accumulate: int = 1,
        seed: int = 0,
        threads: int | None = None,
        *,
        device: str = "cpu",
    ) -> None:
        if not isinstance(model, Model):
            raise UsageError(
                f"A session takes the result of ortlab.load or ortlab.from_torch, not {type(model).__name__}."
            )
        measures = evaluation.as_metrics(metrics)
        engine = Engine(
            model.core,
            loss,
            AdamW() if optimizer is None else as_optimizer(optimizer),
            whole_number("accumulate", accumulate),
            whole_number("seed", seed, least=0),
            thread_count(threads),
            Device.named(device),
        )
        engine.check_patterns(engine.optimizer)
        self._model, self.core = model, SessionCore(engine, measures)

    @property
    def model(self) -> Model:
        """The model that is being trained."""
        return self._model

    @property
    def history(self) -> History:
        """The losses and results of every step since the session began or was reset."""
        return self.core.engine.progress.history

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer. Assign another at any time; one of the same kind takes over its state."""
        return self.core.engine.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: OptimizerLike) -> None:
        self.core.engine.check_patterns(optimizer := as_optimizer(optimizer))
        self.core.engine.optimizer = optimizer
        self.core.events.emit("optimizer")

    @property
    def lr(self) -> Rates:
        """The learning rate: a number, a schedule, or a dict of those by glob. Assign it at any time."""
        return self.optimizer.lr

    @lr.setter
    def lr(self, lr: Rates) -> None:
        self.optimizer = self.optimizer.replace(lr=lr)

    @property
    def loss(self) -> Loss | list[Loss]:
        """The loss in use, or a list of several. Assign whatever `Session` takes, at any time."""
        losses = self.core.engine.objective.losses
        return losses[0] if len(losses) == 1 else list(losses)

    @loss.setter
    def loss(self, loss: LossLike) -> None:
        self.core.engine.set_loss(loss)
        self.core.events.emit("loss")

    @property
    def accumulate(self) -> int:
        """How many steps' gradients go into one update. Assign it at any time."""
        return self.core.engine.accumulate

    @accumulate.setter
    def accumulate(self, steps: int) -> None:
        self.core.engine.accumulate = whole_number("accumulate", steps)
        self.core.events.emit("optimizer")

    @property
    def device(self) -> str:
        """Where the steps run. To move, save the session and load it with another `device`."""
        return str(self.core.engine.device)

    def step(self, inputs: Inputs, target: Targets | None = None) -> float:
        """Train on one batch: compute the loss and its gradients, and update the weights.

        Args:
            inputs: An array, a DataFrame, a tuple in the graph's order, or a dict by input name.
            target: The right answers: an array, text labels, or a dict by output name. Leave it out if the
                loss is in the graph, or if `inputs` is a dict with `labels`.

        Returns:
            The batch's loss before the update.

        Raises:
            DataError: The batch does not fit the model or the loss.
            DivergedError: The loss, a gradient or the update is not finite. Nothing has changed.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> x, y = [[0, 1], [1, 0]], ["up", "right"]
            >>> first, second = session.step(x, y), session.step(x, y)
            >>> second < first
            True
        """
        if self.core.control is not None and self.core.control.status == "running":
            raise UsageError("The session is training already. Pause or stop it before taking a step.")
        loss = self.core.engine.step(self.core.engine.batch(inputs, target, learn=True))
        assert loss is not None
        self.core.alarm.note(self.core.engine, loss)
        self.core.events.emit("step")
        return loss

    def evaluate(self, data: Data, batch_size: int = 32) -> dict[str, float]:
        """Measure the model on some data, without training. Dropout and BatchNorm act as in inference.

        Args:
            data: A pair `(inputs, target)`, a data set or a loader, as for `fit`.
            batch_size: How many samples run at a time. The results do not depend on it.

        Returns:
            The mean `loss`, a classifier's `accuracy`, and each of the session's metrics, by name.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> list(session.evaluate(ortlab.toys.points("blobs")))
            ['loss', 'accuracy']
        """
        return evaluation.evaluate(
            self.core.engine, as_source(self.core.engine, data, batch_size), self.core.metrics
        )

    def predict(self, inputs: Inputs | Data) -> Outputs:
        """Run the model with its current weights. Dropout and BatchNorm act as in inference.

        Many rows run in pieces, if the graph shows that the samples do not affect each other.

        Args:
            inputs: An array, a DataFrame, a tuple in the graph's order, or a dict by input name. A loader
                or a data set serves too, and its targets are ignored.

        Returns:
            The graph's output as a NumPy array, or a dict by name if it has several.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 3]))
            >>> session.predict([[0.0, 1.0]]).shape  # One sample, with a score for each class.
            (1, 3)
        """
        return self.core.engine.forward.predict(inputs)

    def fit(
        self,
        data: Data,
        validation: Data | None = None,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        *,
        callbacks: Callbacks | None = None,
        progress: bool = True,
        cache_mb: float = 1024,
    ) -> History:
        """Train for `epochs` more epochs. An epoch is one pass over the data.

        An epoch that was interrupted is finished first if the data is the same, and counts as one.

        Args:
            data: What to learn from. Usually a pair `(inputs, target)` of whole arrays, frames, memory maps
                or sparse matrices. It may also be a dict of arrays with `labels`, a torch or Hugging Face
                `Dataset`, or any iterable of batches, such as a `DataLoader`.
            validation: Data of the same kinds that is not trained on, and is evaluated after each epoch.
            epochs: How many passes to make over `data`.
            batch_size: The number of samples in a step, unless `data` gives its own batches.
            shuffle: Whether each epoch takes the samples in a new order.
            callbacks: `ortlab.Callback` objects, or functions to call with the session after each epoch.
            progress: Whether to show a live curve in a notebook, or a bar elsewhere.
            cache_mb: The megabytes for caching a frozen backbone's features for each sample, so that it
                runs only once. This applies to whole arrays, and 0 turns it off.

        Returns:
            `session.history`, which includes earlier calls.

        Example:
            >>> x, y = ortlab.toys.points("blobs")
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> history = session.fit((x[:300], y[:300]), validation=(x[300:], y[300:]), epochs=2)
            >>> len(history.epochs), "val_accuracy" in history.epochs[-1]
            (2, True)
        """
        loop = functools.partial(
            Loop, self, data, validation, epochs, batch_size, shuffle, callbacks, cache_mb
        )
        with (control := self.core.new_control(paused=False)).claim:
            control.run(functools.partial(self.core.begin(control, loop).run, self, control, progress))
        return self.history

    def start(
        self,
        data: Data,
        validation: Data | None = None,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        *,
        callbacks: Callbacks | None = None,
        paused: bool = False,
        cache_mb: float = 1024,
    ) -> None:
        """Begin `fit` in the background, so that cells and widgets stay usable. `wait` raises its errors.

        While every weight is frozen, the run waits, and its status is "paused".

        Args:
            data: What to learn from: a pair `(inputs, target)`, a data set or a loader, as for `fit`.
            validation: Data of the same kinds that is not trained on, and is evaluated after each epoch.
            epochs: How many passes to make over `data`.
            batch_size: The number of samples in a step, unless `data` gives its own batches.
            shuffle: Whether each epoch takes the samples in a new order.
            callbacks: `ortlab.Callback` objects, or functions to call with the session after each epoch.
            paused: Whether to wait before the first step, for `advance` or `resume`.
            cache_mb: The megabytes for caching a frozen backbone's features, as for `fit`.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"), epochs=2)
            >>> len(session.wait().epochs)
            2
        """
        loop = functools.partial(
            Loop, self, data, validation, epochs, batch_size, shuffle, callbacks, cache_mb
        )
        with (control := self.core.new_control(paused)).claim, self.core.starting:
            self.model.core.step_lock.delays_fork = True
            control.start(functools.partial(self.core.begin(control, loop).run, self, control))

    def reset(self) -> None:
        """Stop any run, and go back to the session's first weights, with no optimizer state or history.

        It does not undo `freeze`, `replace_head` or `add_lora`.

        Example:
            >>> session, data = ortlab.Session(ortlab.toys.mlp([2, 2])), ortlab.toys.points("blobs")
            >>> before = session.evaluate(data)
            >>> history = session.fit(data)
            >>> session.reset()
            >>> session.evaluate(data) == before
            True
        """
        with self.core.starting:
            self.stop()
            self.core.engine.reset()
            if self.core.control is not None and not self.core.control.active:
                self.core.control = self.core.loop = None
        self.core.events.emit("reset")

    def __repr__(self) -> str:
        waiting = ", since nothing is trainable" if self.core.control and self.core.control.waiting else ""
        return f"Session({self.optimizer!r}, {len(self.history.loss)} steps, {self.status}{waiting})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError(
            "A Session holds compiled graphs, and cannot be pickled or copied. Use session.save(path) and "
            "ortlab.Session.load(path); or pickle session.model."
        )
