"""Trains a model."""

import functools
from typing import TYPE_CHECKING, Any

from ortlab import files
from ortlab.data.batches import as_source
from ortlab.errors import UsageError, whole_number
from ortlab.exhaustion import guarded
from ortlab.graph.signature import Array
from ortlab.inspection import gradient_check, probes
from ortlab.inspection.inside import Profile
from ortlab.model.model import Model
from ortlab.runtime.api import thread_count
from ortlab.runtime.devices import Device
from ortlab.step.optimizers.base import Optimizer
from ortlab.step.optimizers.choosing import as_optimizer
from ortlab.step.optimizers.rules import AdamW, Rates
from ortlab.storage import device_export, device_import, session_file, step_export, step_state
from ortlab.training import evaluation
from ortlab.training.checkpoint import session_file_at
from ortlab.training.control import Status
from ortlab.training.core import SessionCore
from ortlab.training.engine import Engine
from ortlab.training.history import History
from ortlab.training.loop import Loop

if TYPE_CHECKING:
    from ortlab.inspection.health import Health
    from ortlab.inspection.report import Report


@guarded
class Session:
    """Trains `model` in place. It follows `freeze`, `unfreeze` and assigned values.

    `loss` is a name, an `ortlab.losses` object, an onnxblock or a torch function; a dict by output name
    or a list sums several. By default it is the graph's own scalar output, or else cross-entropy.
    `metrics` are functions `(output, target)`. With `accumulate=k`, every k-th step updates the weights,
    by the mean of k gradients. `seed` decides the data order and all noise. `device` is "cpu",
    "webgpu", "cuda" or "cuda:N".

    `core` is for ortlab's own layers, and may change in any release.
    """

    def __init__(
        self,
        model: Model,
        loss: Any = None,
        optimizer: Any = None,
        metrics: Any = None,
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
            model,
            loss,
            AdamW() if optimizer is None else as_optimizer(optimizer),
            whole_number("accumulate", accumulate),
            whole_number("seed", seed, least=0),
            thread_count(threads),
            Device.named(device),
        )
        engine.check_patterns(engine.optimizer)
        self.core = SessionCore(engine, measures)

    @property
    def model(self) -> Model:
        return self.core.engine.model

    @property
    def history(self) -> History:
        """Every step since the session began or was reset."""
        return self.core.engine.progress.history

    @property
    def status(self) -> Status:
        """ "idle", or that of the latest run: "running", "paused", "finished", "stopped" or "failed"."""
        return self.core.control.status if self.core.control else "idle"

    @property
    def optimizer(self) -> Optimizer:
        """Assignable at any time. Moments are kept if the kind of optimizer stays the same."""
        return self.core.engine.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self.core.engine.check_patterns(optimizer := as_optimizer(optimizer))
        self.core.engine.optimizer = optimizer
        self.core.events.emit("optimizer")

    @property
    def lr(self) -> Rates:
        """The optimizer's rate: a number, a schedule, or a dict of those by pattern. Assignable."""
        return self.optimizer.lr

    @lr.setter
    def lr(self, lr: Rates) -> None:
        self.optimizer = self.optimizer.replace(lr=lr)

    @property
    def loss(self) -> Any:
        """The loss in use, or a list of several. Assign whatever `Session` takes, at any time."""
        losses = self.core.engine.objective.losses
        return losses[0] if len(losses) == 1 else list(losses)

    @loss.setter
    def loss(self, loss: Any) -> None:
        self.core.engine.set_loss(loss)
        self.core.events.emit("loss")

    @property
    def accumulate(self) -> int:
        """How many steps' gradients go into one update. Assignable at any time."""
        return self.core.engine.accumulate

    @accumulate.setter
    def accumulate(self, steps: int) -> None:
        self.core.engine.accumulate = whole_number("accumulate", steps)
        self.core.events.emit("optimizer")

    @property
    def device(self) -> str:
        """Where the steps run. To move, save the session and load it with another `device`."""
        return str(self.core.engine.device)

    def step(self, inputs: Any, target: Any = None) -> float:
        """One update. Returns the loss before it. A step that fails changes nothing.

        Args:
            inputs: An array, a DataFrame, a tuple in the graph's order, or a dict by input name.
            target: An array, text labels, or a dict by output name. Leave it out if the loss is in the
                graph, or if `inputs` is a dict with `labels`.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.step([[0, 1], [1, 0]], ["up", "right"]) > 0
            True
        """
        if self.core.control is not None and self.core.control.status == "running":
            raise UsageError("The session is training already. Pause or stop it before taking a step.")
        loss = self.core.engine.step(self.core.engine.batch(inputs, target, learn=True))
        assert loss is not None
        self.core.alarm.note(self.core.engine, loss)
        self.core.events.emit("step")
        return loss

    def gradients(self, inputs: Any, target: Any = None) -> dict[str, Array]:
        """The gradient that the next step would get, for each trainable parameter. Changes nothing."""
        return self.core.engine.gradients(self.core.engine.batch(inputs, target))

    def input_gradients(self, inputs: Any, target: Any = None) -> dict[str, Array]:
        """The loss' gradient for each float input, with Dropout and BatchNorm as in inference."""
        return probes.input_gradients(self.core.engine, self.core.engine.batch(inputs, target))

    def profile(self, inputs: Any, target: Any = None, *, runs: int = 10) -> Profile:
        """Each node's time in the forward and the backward pass. Changes nothing."""
        return probes.profile(self.core.engine, self.core.engine.batch(inputs, target), runs)

    def report(self, data: Any, batch_size: int = 32) -> "Report":
        """Predictions and losses by sample, with Dropout and BatchNorm off. It shows as a picture.

        Args:
            data: As for `evaluate`.
            batch_size: How many samples run at a time.

        Example:
            >>> data = ortlab.toys.points("blobs")
            >>> ortlab.Session(ortlab.toys.mlp([2, 2])).report(data).confusion.shape
            (2, 2)
        """
        from ortlab.inspection.report import report

        return report(self.core.engine, data, batch_size)

    def health(self, inputs: Any, target: Any = None) -> "Health":
        """Activations, gradients and the next update by layer, and `problems` in words. Changes nothing.

        Args:
            inputs: One batch, as for `step`.
            target: Its target.

        Example:
            >>> ortlab.Session(ortlab.toys.mlp([2, 8, 2])).health(*ortlab.toys.points("xor")).problems
            []
        """
        from ortlab.inspection.health import examine

        return examine(self.core.engine, self.core.engine.batch(inputs, target))

    def check_gradients(self, inputs: Any, target: Any = None) -> gradient_check.GradientReport:
        """Compare each gradient with finite differences of the model's own graph. Use a small batch."""
        return gradient_check.check(self.core.engine, self.core.engine.batch(inputs, target))

    def evaluate(self, data: Any, batch_size: int = 32) -> dict[str, float]:
        """The mean loss, accuracy for a classifier, and each metric, with Dropout and BatchNorm off.

        Args:
            data: As for `fit`.
            batch_size: How many samples run at a time.

        Example:
            >>> list(ortlab.Session(ortlab.toys.mlp([2, 2])).evaluate(ortlab.toys.points("blobs")))
            ['loss', 'accuracy']
        """
        return evaluation.evaluate(
            self.core.engine, as_source(self.core.engine, data, batch_size), self.core.metrics
        )

    def predict(self, inputs: Any) -> Any:
        """What the model's graph returns with the current weights: an array, or a dict for several.

        Many rows run in pieces, wherever the samples are proved not to affect each other.

        Args:
            inputs: As for `step`; or a loader or a data set, whose targets are ignored.

        Example:
            >>> ortlab.Session(ortlab.toys.mlp([2, 3])).predict([[0, 1]]).shape
            (1, 3)
        """
        return self.core.engine.forward.predict(inputs)

    def fit(
        self,
        data: Any,
        validation: Any = None,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        *,
        callbacks: Any = None,
        progress: bool = True,
        cache_mb: float = 1024,
    ) -> History:
        """Train for `epochs` more epochs. One that was broken off on the same data is finished first.

        Args:
            data: A tuple `(inputs, target)` of whole arrays, frames, memory maps or sparse matrices; a torch
                or Hugging Face `Dataset`; or any iterable of batches, such as a `DataLoader`.
            validation: Data of the same kinds, to evaluate after each epoch.
            epochs: How many passes to make over `data`.
            batch_size: The samples of one step, unless `data` gives its own batches.
            shuffle: Whether each epoch takes the samples in a new order.
            callbacks: `ortlab.Callback` objects, or functions to call with the session after each epoch.
            progress: Whether to show a live curve or a bar.
            cache_mb: The memory for caching a frozen backbone's features for each sample of whole arrays.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> len(session.fit(ortlab.toys.points("blobs"), epochs=2, progress=False).epochs)
            2
        """
        loop = functools.partial(
            Loop, self, data, validation, epochs, batch_size, shuffle, callbacks, cache_mb
        )
        with (control := self.core.new_control(paused=False)).claim:
            control.run(functools.partial(self.core.begin(control, loop).run, self, control, progress))
        return self.history

    def start(
        self,
        data: Any,
        validation: Any = None,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        *,
        callbacks: Any = None,
        paused: bool = False,
        cache_mb: float = 1024,
    ) -> None:
        """`fit` in the background. `wait` raises any error that it meets.

        While everything is frozen, the run waits, and its status is "paused".

        Args:
            data: As for `fit`, and so are `validation`, `epochs`, `batch_size`, `shuffle`, `callbacks`
                and `cache_mb`.
            paused: Whether to wait before the first step, for `advance` or `resume`.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"))
            >>> len(session.wait().epochs)
            1
        """
        loop = functools.partial(
            Loop, self, data, validation, epochs, batch_size, shuffle, callbacks, cache_mb
        )
        with (control := self.core.new_control(paused)).claim, self.core.starting:
            self.model.core.step_lock.delays_fork = True
            control.start(functools.partial(self.core.begin(control, loop).run, self, control))

    def pause(self, *, wait: bool = True) -> None:
        """Hold the run after its current step. With no run, this and `resume` and `stop` do nothing."""
        if control := self.core.control:
            control.pause(wait)

    def resume(self) -> None:
        if control := self.core.control:
            control.resume()

    def advance(self, steps: int = 1, *, wait: bool = True) -> None:
        """Take steps of a paused run."""
        if (control := self.core.control) is None:
            raise UsageError("advance takes steps of a paused run. Begin one with start(..., paused=True).")
        control.advance(whole_number("steps", steps), wait)
        if wait and control.error is not None:
            raise control.error

    def stop(self, *, wait: bool = True) -> None:
        """End the run before its next update."""
        if control := self.core.control:
            control.stop(wait)

    def wait(self, timeout: float | None = None) -> History:
        """Block until the run ends, or for `timeout` seconds. An interrupt stops the run."""
        if control := self.core.control:
            try:
                control.join(timeout)
            except KeyboardInterrupt:
                control.stop(wait=True)
                raise
            if control.error is not None:
                raise control.error
        return self.history

    def reset(self) -> None:
        """Stop, and go back to the first weights, with a fresh optimizer state and history."""
        with self.core.starting:
            self.stop()
            self.core.engine.reset()
            if self.core.control is not None and not self.core.control.active:
                self.core.control = self.core.loop = None
        self.core.events.emit("reset")

    def save(self, path: files.PathLike) -> None:
        """Write one file with all that is needed to go on exactly where the session is."""
        with self.model.core.lock:
            if self.core.loop is not None:
                self.core.loop.identify_data()
            session_file.save(self.core.engine, self.core.metrics, path)

    @classmethod
    def load(cls, path: files.PathLike, **functions: Any) -> "Session":
        """Open what `save` wrote, or the latest file in a `Checkpoint`'s folder.

        Args:
            path: The file or the folder.
            functions: Python code is not stored. If the session used any, the error says which of `loss=`,
                `schedule=`, `optimizer=` and `metrics=` to pass. `threads=` and `device=` may be set too.
        """
        return session_file.load(cls, session_file_at(path), functions)

    def export_step(self, folder: files.PathLike) -> None:
        """Write the training step as one graph of standard operators, which trains in any browser or app.

        Args:
            folder: Gets `step.onnx`, `state.safetensors`, `predict.onnx`, `trainer.js` and a README.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 8, 2]))
            >>> session.export_step("web")
        """
        step_export.export(self.core.engine, folder)

    def import_step(self, folder: files.PathLike) -> None:
        """Take over the weights and moments that a loop over an exported step has reached.

        Args:
            folder: Holds the `state.safetensors` that the loop wrote. It may also be that file.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 8, 2]))
            >>> session.export_step("web")
            >>> session.import_step("web")
        """
        if self.status in ("running", "paused"):
            raise UsageError("The weights cannot be replaced during a run. Stop the session first.")
        step_state.import_step(self.core.engine, folder)

    def export_artifacts(
        self, folder: files.PathLike, *, ort_format: bool = False, nominal_checkpoint: bool = False
    ) -> None:
        """Write the training, eval and optimizer graphs and the checkpoint for ORT's on-device APIs."""
        device_export.export(self.core.engine, folder, ort_format, nominal_checkpoint)

    @classmethod
    def from_artifacts(cls, folder: files.PathLike, **settings: Any) -> "Session":
        """Open ORT's four files, whoever wrote them. `settings` are `Session`'s arguments."""
        return device_import.load(cls, folder, settings)

    def __repr__(self) -> str:
        waiting = ", since nothing is trainable" if self.core.control and self.core.control.waiting else ""
        return f"Session({self.optimizer!r}, {len(self.history.loss)} steps, {self.status}{waiting})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError(
            "A Session holds compiled graphs, and cannot be pickled or copied. Use session.save(path) and "
            "ortlab.Session.load(path); or pickle session.model."
        )
