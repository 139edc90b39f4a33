"""All that a sweep's trials share, in a form that can go to another process or machine."""

import copy
import hashlib
import importlib.util
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto

from ortlab.api.callbacks import FolderCallback, as_callbacks
from ortlab.api.model import Model
from ortlab.api.session import Session
from ortlab.base import files
from ortlab.data.preprocessor import Preprocessor
from ortlab.graph.signature import Array
from ortlab.losses.choosing import as_losses
from ortlab.losses.term import detached, tensors_of
from ortlab.model import custom_ops
from ortlab.model.contents import Contents
from ortlab.model.tensor import Tensor
from ortlab.optim.base import Optimizer
from ortlab.runtime import libraries, op_support, python_ops
from ortlab.training.history import History


class Setting(NamedTuple):
    optimizer: Optimizer
    trainable: tuple[str, ...]
    seed: int
    number: int


class Trained(NamedTuple):
    """`weights` are those that changed."""

    results: dict[str, float]
    weights: dict[str, Array]
    preprocessor: Preprocessor


class Outcome(NamedTuple):
    """A trial that failed keeps the history of the steps that it took."""

    history: History
    error: str | None
    seconds: float
    trained: Trained | None = None


class Extensions:
    """What a graph needs of the extensions that are registered here. A library goes as its file's bytes."""

    def __init__(self, graph: ModelProto) -> None:
        used = set(op_support.foreign_operators(graph))
        self._forwards = {key: function for key, function in python_ops.FORWARDS.items() if key in used}
        self._backwards = {key: function for key, function in python_ops.BACKWARDS.items() if key in used}
        self._libraries = [
            (each, None if _is_package(each.name) else Path(each.path).read_bytes())
            for each in op_support.libraries_for(graph)
        ]

    def register(self) -> None:
        for library, content in self._libraries:
            if all(each.operators != library.operators for each in libraries.REGISTERED.values()):
                custom_ops.register(
                    library.name if content is None else _local_copy(Path(library.path).name, content)
                )
        for key, forward in self._forwards.items():
            backward = self._backwards.get(key)
            if python_ops.FORWARDS.get(key) is not forward or python_ops.BACKWARDS.get(key) is not backward:
                custom_ops.define(key[1], forward, backward)
        for (domain, name), backward in self._backwards.items():
            if python_ops.BACKWARDS.get((domain, name)) is not backward:
                custom_ops.define_gradient(name, backward, domain=domain)


def _is_package(name: str) -> bool:
    return name.isidentifier() and importlib.util.find_spec(name) is not None


@cache
def _own_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="ortlab", ignore_cleanup_errors=True)


def _local_copy(name: str, content: bytes) -> Path:
    path = Path(_own_folder().name) / hashlib.sha256(content).hexdigest()[:16] / name
    files.make_folder(path.parent)
    with files.replacing(path) as file:
        file.write(content)
    return path


@dataclass(repr=False)
class Job:
    """`session` and `fit` hold the other arguments of those calls."""

    graph: bytes
    tensors: list[Tensor]
    preprocessor: Preprocessor
    extensions: Extensions
    session: dict[str, Any]
    fit: dict[str, Any]
    returns_weights: bool

    @classmethod
    def of(cls, model: Model, session: dict[str, Any], fit: dict[str, Any], returns_weights: bool) -> "Job":
        """`model` must be a copy, since its tensors are taken as they are."""
        contents = model.core.contents
        for tensor in contents.tensors:
            tensor.read()
        return cls(
            contents.without_floats.SerializeToString(),
            contents.tensors,
            model.core.preprocessor,
            Extensions(contents.without_weights),
            session,
            fit,
            returns_weights,
        )


def run_trial(job: Job, setting: Setting) -> Outcome:
    started, history, failure, trained = time.perf_counter(), History(), None, None
    try:
        job.extensions.register()
        contents = Contents(ModelProto.FromString(job.graph), [tensor.copy() for tensor in job.tensors])
        model = Model(contents, setting.trainable)
        model.core.preprocessor.restore(job.preprocessor)
        given = job.session["loss"]  # One with parameters of its own must not share them between trials.
        losses: Any = [detached(loss) for loss in as_losses(given)] if _has_parameters(given) else given
        session = Session(
            model, optimizer=setting.optimizer, seed=setting.seed, **dict(job.session, loss=losses)
        )
        history = session.history
        callbacks: Any = as_callbacks(copy.deepcopy(job.fit["callbacks"]))
        for callback in callbacks:
            if isinstance(callback, FolderCallback):
                callback.folder /= f"trial-{setting.number}"
        session.fit(**dict(job.fit, callbacks=callbacks), progress=False)
        if callbacks and history.epochs and (validation := job.fit["validation"]) is not None:
            # A callback may have stopped in mid-epoch, or written weights.
            scores = session.evaluate(validation, job.fit["batch_size"])
            final = history.results | {f"val_{name}": value for name, value in scores.items()}
            if final != history.results:
                history.kept = final
        if job.returns_weights and history.epochs:
            moved = session.core.first_values.values.keys() & set(contents.tensors)
            changed = {tensor.name: tensor.array for tensor in moved}
            trained = Trained(history.results, changed, model.core.preprocessor)
    except Exception as error:
        failure = described(error)
    return Outcome(history, failure, time.perf_counter() - started, trained)


def _has_parameters(loss: Any) -> bool:
    return not isinstance(loss, str | None) and any(tensors_of(each) for each in as_losses(loss))


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
