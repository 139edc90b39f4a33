"""The methods of `Session` that write and read files."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from ortlab.api.checkpoint import session_file_at
from ortlab.api.model import Model
from ortlab.base.errors import UsageError
from ortlab.base.files import PathLike
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import Setting
from ortlab.export import device_export, device_import, session_file, step_export, step_state
from ortlab.training.core import SessionCore

if TYPE_CHECKING:
    from ortlab.api.session import Session


def _maker(kind: type[Session]) -> Callable[..., Session]:
    return lambda state, **arguments: kind(Model(state), **arguments)


@guarded
class StorageMethods:
    core: SessionCore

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
        with self.core.engine.model.lock:
            if self.core.loop is not None:
                self.core.loop.identify_data()
            session_file.save(self.core.engine, self.core.metrics, path)

    @classmethod
    def load(cls, path: PathLike, **functions: Setting) -> Session:
        """Open a session that `save` or a `Checkpoint` wrote.

        Args:
            path: The file; or a `Checkpoint`'s folder, whose latest file is opened.
            functions: Python code is never stored. If the session used any, the error says which of `loss=`,
                `schedule=`, `optimizer=` and `metrics=` to pass. `threads=` and `device=` may be set too.

        Returns:
            A session with a model of its own, ready to go on training.

        Example:
            >>> ortlab.Session(ortlab.toys.mlp([2, 2]), optimizer=ortlab.optim.SGD(0.1)).save("run.ortlab")
            >>> ortlab.Session.load("run.ortlab").lr
            0.1
        """
        return session_file.load(_maker(cast("type[Session]", cls)), session_file_at(path), functions)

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
        step_export.export(self.core.engine, folder)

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
        step_state.import_step(self.core.engine, folder)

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
        device_export.export(self.core.engine, folder, ort_format, nominal_checkpoint)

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
        return device_import.load(_maker(cast("type[Session]", cls)), folder, settings)
