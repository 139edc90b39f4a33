"""`Session`, the public face of a `Trainer`. Each method hands over to the layer that does the work."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ortlab.api.callbacks import Callbacks, hooks_of, showing_progress
from ortlab.api.checkpoint import session_file_at
from ortlab.api.model import Model
from ortlab.base.errors import UsageError, whole_number
from ortlab.base.files import PathLike
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import Data, Inputs, Metrics, Outputs, Rates, Setting, Targets
from ortlab.export import device_export, device_import, session_file, step_export, step_state
from ortlab.graph.signature import Array
from ortlab.inspection import gradient_check, probes
from ortlab.inspection.gradient_check import GradientReport
from ortlab.inspection.inside import Profile
from ortlab.losses.base import Loss, LossLike
from ortlab.optim.base import Optimizer, OptimizerLike
from ortlab.optim.choosing import as_optimizer
from ortlab.training import running
from ortlab.training.control import Status
from ortlab.training.distributed import ranks
from ortlab.training.history import History
from ortlab.training.state import Run
from ortlab.training.trainer import Trainer

if TYPE_CHECKING:
    from ortlab.inspection.explanation import Explanation
    from ortlab.inspection.health import Health
    from ortlab.inspection.report import Report


@guarded
class Session:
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
        accumulate: Update the weights only at every this many steps, as by their joint batch. A run
            applies what is left over when it finishes.
        seed: Decides the order of the data and all noise, such as Dropout's.
        threads: How many threads the runtime uses. By default it chooses.
        device: Where the steps run: "cpu", "webgpu", "cuda" or "cuda:N".
        distributed: Whether to make one run with the other processes that `torchrun` has started. Each takes
            its share of every batch, and only rank 0 writes files. This needs torch.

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
        distributed: bool = False,
    ) -> None:
        if not isinstance(model, Model):
            hint = " A sweep has a best_model only with keep_best=True, and if a trial finished."
            raise UsageError(
                "A session takes the result of ortlab.load or ortlab.from_torch, not "
                + (f"None.{hint}" if model is None else f"{type(model).__name__}.")
            )
        self._model = model
        self.core = running.new_trainer(
            model.core, loss, optimizer, metrics, accumulate, seed, threads, device, distributed=distributed
        )
        self.core.check_patterns(self.core.optimizer)
        self.core.ready()

    @classmethod
    def _around(cls, trainer: Trainer) -> Session:
        trainer.ready()
        session = cls.__new__(cls)
        vars(session).update(_model=Model(trainer.model), core=trainer)
        return session

    @property
    def model(self) -> Model:
        """The model that is being trained."""
        return self._model

    @property
    def history(self) -> History:
        """The losses and results of every step since the session began or was reset."""
        return self.core.state.history

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer. Assign another at any time; one of the same kind takes over its state."""
        return self.core.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: OptimizerLike) -> None:
        self.core.check_patterns(optimizer := as_optimizer(optimizer))
        self.core.optimizer = optimizer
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
        losses = self.core.objective.losses
        return losses[0] if len(losses) == 1 else list(losses)

    @loss.setter
    def loss(self, loss: LossLike) -> None:
        self.core.set_loss(loss)
        self.core.events.emit("loss")

    @property
    def accumulate(self) -> int:
        """How many steps' gradients go into one update. Assign it at any time."""
        return self.core.accumulate

    @accumulate.setter
    def accumulate(self, steps: int) -> None:
        self.core.accumulate = whole_number("accumulate", steps)
        self.core.events.emit("optimizer")

    @property
    def device(self) -> str:
        """Where the steps run. To move, save the session and load it with another `device`."""
        return str(self.core.device)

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
        loss = self.core.step(self.core.batch(inputs, target, learn=True))
        assert loss is not None
        self.core.announce_step(loss)
        return loss

    def evaluate(self, data: Data, batch_size: int = 32) -> dict[str, float]:
        """Measure the model on some data, without training. Dropout and BatchNorm act as in inference.

        Args:
            data: A pair `(inputs, target)`, a data set or a loader, as for `fit`.
            batch_size: How many samples run at a time. It matters only to a loss in which samples meet.

        Returns:
            The mean `loss`, a classifier's `accuracy`, and each of the session's metrics, by name.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> list(session.evaluate(ortlab.toys.points("blobs")))
            ['loss', 'accuracy']
        """
        return running.evaluate(self.core, data, batch_size)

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
        return self.core.forward.predict(inputs)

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
        hooks = hooks_of(callbacks, self)
        shown = functools.partial(showing_progress, self) if progress and not self.core.share.rank else None
        running.fit(
            self.core, Run(data, validation, epochs, batch_size, shuffle, callbacks, cache_mb), hooks, shown
        )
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
        hooks = hooks_of(callbacks, self)
        running.start(
            self.core, Run(data, validation, epochs, batch_size, shuffle, callbacks, cache_mb), hooks, paused
        )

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
        self.core.reset()

    @property
    def status(self) -> Status:
        """The latest run's state: "running", "paused", "finished", "stopped" or "failed"; or "idle"."""
        return self.core.control.status if self.core.control else "idle"

    def pause(self, *, wait: bool = True) -> None:
        """Hold the run after its current step. With no run, it does nothing.

        Args:
            wait: Whether to return only once the run has paused.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"), epochs=100_000)
            >>> session.pause()
            >>> session.status
            'paused'
            >>> session.stop()
        """
        if control := self.core.control:
            control.pause(wait)

    def resume(self) -> None:
        """Let a paused run go on. With no run, it does nothing.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"), paused=True)
            >>> session.resume()
            >>> len(session.wait().epochs)
            1
        """
        if control := self.core.control:
            control.resume()

    def advance(self, steps: int = 1, *, wait: bool = True) -> None:
        """Let a paused run take some steps, and then pause again.

        Args:
            steps: How many steps to take.
            wait: Whether to return only once they are taken, and raise any error that they meet.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"), paused=True)
            >>> session.advance(3)
            >>> len(session.history.loss)
            3
            >>> session.stop()
        """
        if (control := self.core.control) is None:
            raise UsageError("advance takes steps of a paused run. Begin one with start(..., paused=True).")
        control.advance(whole_number("steps", steps), wait)
        if wait and control.error is not None:
            raise control.error

    def stop(self, *, wait: bool = True) -> None:
        """End the run before its next update. A callback may call it. With no run, it does nothing.

        Args:
            wait: Whether to return only once the run has ended.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"), epochs=100_000)
            >>> session.stop()
            >>> session.status
            'stopped'
        """
        if control := self.core.control:
            control.stop(wait)

    def wait(self, timeout: float | None = None) -> History:
        """Block until the background run ends, and raise its error if it failed. An interrupt stops it.

        Args:
            timeout: Return after this many seconds, even if the run goes on.

        Returns:
            `session.history`.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.start(ortlab.toys.points("blobs"))
            >>> history = session.wait()
            >>> session.status
            'finished'
        """
        if control := self.core.control:
            try:
                control.join(timeout)
            except KeyboardInterrupt:
                control.stop(wait=True)
                raise
            if control.error is not None:
                raise control.error
        return self.core.state.history

    def gradients(self, inputs: Inputs, target: Targets | None = None) -> dict[str, Array]:
        """Compute the gradients that the next step would get from a batch, without updating anything.

        Args:
            inputs: One batch, as for `step`.
            target: Its right answers, as for `step`.

        Returns:
            An array for each trainable weight, by name, in the weight's shape.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 3]))
            >>> session.gradients([[0.0, 1.0]], [2])["head.weight"].shape
            (3, 2)
        """
        return self.core.gradients(self.core.batch(inputs, target))

    def input_gradients(self, inputs: Inputs, target: Targets | None = None) -> dict[str, Array]:
        """Compute how the loss depends on each input value, as for a saliency map.

        Dropout and BatchNorm act as in inference.

        Args:
            inputs: One batch, as for `step`.
            target: Its right answers, as for `step`.

        Returns:
            The loss's gradient for each float input, by name, in the input's shape.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 3]))
            >>> session.input_gradients([[0.0, 1.0]], [2])["x"].shape
            (1, 2)
        """
        return probes.input_gradients(self.core, self.core.batch(inputs, target))

    def profile(self, inputs: Inputs, target: Targets | None = None, *, runs: int = 10) -> Profile:
        """Time each node in the forward and the backward pass, without updating anything.

        Args:
            inputs: One batch, as for `step`.
            target: Its right answers, as for `step`.
            runs: How many runs to take the median of.

        Returns:
            A `Profile`: milliseconds by node, slowest first. It shows as a table.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 8, 2]))
            >>> "/hidden1/Gemm" in session.profile(*ortlab.toys.points("xor"))
            True
        """
        return probes.profile(self.core, self.core.batch(inputs, target), runs)

    def report(self, data: Data, batch_size: int = 32) -> Report:
        """Find what the model predicts for each sample, and where it is wrong.

        Dropout and BatchNorm act as in inference.

        Args:
            data: A pair `(inputs, target)`, a data set or a loader, as for `fit`.
            batch_size: How many samples run at a time.

        Returns:
            A `Report` with `predictions`, `losses`, `confusion` and `worst(n)`. It shows as a picture.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> session.report(ortlab.toys.points("blobs")).confusion.shape
            (2, 2)
        """
        from ortlab.inspection.report import report

        return report(self.core, data, batch_size)

    def explain(self, sample: Inputs, label: str | int | None = None) -> Explanation:
        """Find which columns, words or patches moved one prediction, by leaving each out in turn.

        Args:
            sample: One row, as a dict, a Series or a frame; one text or pair; one picture or its path; or one
                sample's array.
            label: The class, or the one of several targets, to explain. By default the predicted class.

        Returns:
            An `Explanation`. Its `scores` say what each part adds to the prediction. It shows as a picture.

        Example:
            >>> model = ortlab.toys.mlp([2, 1])
            >>> model.parameters["head.weight"].value = [[3, -1]]
            >>> ortlab.Session(model, "mse").explain([1.0, 2.0]).scores.round(3).tolist()
            [3.0, -2.0]
        """
        from ortlab.inspection.explanation import explain

        return explain(self.core, sample, label)

    def health(self, inputs: Inputs, target: Targets | None = None) -> Health:
        """Look for dead, saturated and exploding layers on one batch, without updating anything.

        Args:
            inputs: One batch, as for `step`.
            target: Its right answers, as for `step`.

        Returns:
            A `Health` with each layer's activations, gradients and next update, and `problems` in words.

        Example:
            >>> session, (x, y) = ortlab.Session(ortlab.toys.mlp([2, 8, 2])), ortlab.toys.points("xor")
            >>> session.health(x, y).problems
            []
            >>> session.health(1000 * x, y).problems[0].kind  # The inputs are not scaled.
            'saturated'
        """
        from ortlab.inspection.health import examine

        return examine(self.core, self.core.batch(inputs, target))

    def check_gradients(self, inputs: Inputs, target: Targets | None = None) -> GradientReport:
        """Check the gradients: nudge each weight a little, and see whether the loss changes as predicted.

        Args:
            inputs: One batch, as for `step`. Keep it small, since each weight takes several forward passes.
            target: Its right answers, as for `step`.

        Returns:
            A `GradientReport`, whose `ok` is the verdict.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 8, 2]))
            >>> session.check_gradients(*ortlab.toys.points("xor", 8)).ok
            True
        """
        return gradient_check.check(self.core, self.core.batch(inputs, target))

    def save(self, path: PathLike) -> None:
        """Write one file from which `Session.load` goes on exactly where the session is now.

        It holds the model, the loss, the optimizer with its state, and the history. For a file that other
        ONNX tools read, use `model.save`.

        Args:
            path: The file, usually with the suffix `.ortlab`. It is replaced atomically.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 2]))
            >>> history = session.fit(ortlab.toys.points("blobs"))
            >>> session.save("run.ortlab")
            >>> ortlab.Session.load("run.ortlab").history.loss == history.loss
            True
        """
        if not self.core.share.rank:
            session_file.save(self.core, path)

    @classmethod
    def load(cls, path: PathLike, **functions: Setting) -> Session:
        """Open a session that `save` or a `Checkpoint` wrote.

        Args:
            path: The file; or a `Checkpoint`'s folder, whose latest file is opened.
            functions: Python code is never stored. If the session used any, the error says which of `loss=`,
                `schedule=`, `optimizer=` and `metrics=` to pass. `threads=`, `device=` and
                `distributed=` may be set too.

        Returns:
            A session with a model of its own, ready to go on training.

        Example:
            >>> ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=ortlab.optim.SGD(0.1)).save("run.ortlab")
            >>> ortlab.Session.load("run.ortlab").lr
            0.1
        """
        if functions.get("distributed"):
            ranks.join().exchange("loading a session")  # Rank 0 may still be writing it.
        return cls._around(session_file.load(session_file_at(path), functions))

    def export_step(self, folder: PathLike) -> None:
        """Write the training step as one graph of standard operators, which trains in a browser or an app.

        Args:
            folder: Gets `step.onnx`, `state.safetensors`, `predict.onnx`, `trainer.js` and a README.

        Example:
            >>> import os
            >>> ortlab.Session(ortlab.toys.mlp([2, 8, 2])).export_step("web")
            >>> sorted(os.listdir("web"))
            ['README.md', 'predict.onnx', 'state.safetensors', 'step.onnx', 'trainer.js']
        """
        if not self.core.share.rank:
            step_export.export(self.core, folder)

    def import_step(self, folder: PathLike) -> None:
        """Take over the weights and the optimizer's state after training elsewhere with an exported step.

        Args:
            folder: Holds the `state.safetensors` that the training wrote. It may also be that file.

        Example:
            >>> session = ortlab.Session(ortlab.toys.mlp([2, 8, 2]))
            >>> session.export_step("web")
            >>> session.import_step("web")  # After a browser has trained, and its state is in the folder.
        """
        if self.core.control and self.core.control.status in ("running", "paused"):
            raise UsageError("The weights cannot be replaced during a run. Stop the session first.")
        step_state.import_step(self.core, folder)

    def export_artifacts(
        self, folder: PathLike, *, ort_format: bool = False, nominal_checkpoint: bool = False
    ) -> None:
        """Write the files that ONNX Runtime's own on-device training API reads, up to its version 1.19.

        For a current runtime, use `export_step`.

        Args:
            folder: Gets the training, eval and optimizer graphs, and the checkpoint.
            ort_format: Also write the graphs as `.ort` files, for minimal builds. This needs
                `onnxruntime-training`.
            nominal_checkpoint: Also write a checkpoint with names and shapes, but no weights.

        Example:
            >>> import os
            >>> ortlab.Session(ortlab.toys.mlp([2, 8, 2])).export_artifacts("device")
            >>> sorted(os.listdir("device"))
            ['checkpoint', 'eval_model.onnx', 'optimizer_model.onnx', 'training_model.onnx']
        """
        if not self.core.share.rank:
            device_export.export(self.core, folder, ort_format, nominal_checkpoint)

    @classmethod
    def from_artifacts(cls, folder: PathLike, **settings: Setting) -> Session:
        """Open the files of ONNX Runtime's on-device training API, whether ortlab wrote them or not.

        Args:
            folder: Holds `training_model.onnx`, `eval_model.onnx`, `optimizer_model.onnx` and `checkpoint`.
            settings: Arguments for `Session`, such as `metrics=` or `optimizer=`.

        Returns:
            A session with the checkpoint's weights, and with its optimizer state if it holds any.

        Example:
            >>> ortlab.Session(ortlab.toys.mlp([2, 2])).export_artifacts("device")
            >>> ortlab.Session.from_artifacts("device").model.trainable
            ['head.weight', 'head.bias']
        """
        return cls._around(device_import.load(folder, settings))

    def __repr__(self) -> str:
        waiting = ", since nothing is trainable" if self.core.control and self.core.control.waiting else ""
        return f"Session({self.optimizer!r}, {len(self.history.loss)} steps, {self.status}{waiting})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError(
            "A Session holds compiled graphs, and cannot be pickled or copied. Use session.save(path) and "
            "ortlab.Session.load(path); or pickle session.model."
        )
