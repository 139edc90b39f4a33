"""`Session.save` and `Session.load`."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import helper

from ortlab import files
from ortlab.arrays import as_array
from ortlab.errors import Error, ExtensionError, FileError, UsageError, listing
from ortlab.graph import reading
from ortlab.model.contents import Contents
from ortlab.model.model import Model
from ortlab.model.tensor import Tensor
from ortlab.runtime import op_support
from ortlab.step.updates import State
from ortlab.storage import container, settings
from ortlab.training.engine import Cursor, Engine, Progress
from ortlab.training.history import History

if TYPE_CHECKING:
    from ortlab.training.session import Session

_ARGUMENTS = ("loss", "schedule", "optimizer", "metrics", "threads")


def save(engine: Engine, metrics: Mapping[str, Any], path: files.PathLike) -> None:
    model = engine.model
    with model.core.lock:
        engine.follow_graph()
        progress, state, first = engine.progress, engine.progress.state, engine.first_values.values
        history = progress.history
        # Lists of pairs, not objects: a name from a model must never be taken for one of our keys.
        slots = [
            [name, [[key, _storable(value)] for key, value in slot.items()]]
            for name, slot in state.slots.items()
        ]
        document = {
            "graph": model.core.contents.without_floats.SerializeToString(),
            "tensors": [
                _record(tensor) | {"first": first.get(tensor)} for tensor in model.core.contents.tensors
            ],
            "trainable": model.trainable,
            "libraries": [
                library.name for library in op_support.libraries_for(model.core.contents.without_floats)
            ],
            "loss": [settings.encode(loss, "loss") for loss in engine.objective.losses],
            "optimizer": settings.encode(engine.optimizer, "optimizer"),
            "metrics": [{"kind": "code", "argument": "metrics", "name": ", ".join(metrics)}]
            if metrics
            else [],
            "accumulate": engine.accumulate,
            "seed": engine.seed,
            "threads": engine.threads,
            "steps": progress.steps,
            "epochs": progress.epochs,
            "cursor": dataclasses.asdict(progress.cursor),
            "pending": list(progress.pending.items()),
            "state": {
                "kind": state.kind,
                "moment_scale": state.moment_scale,
                "updates": state.updates,
                "slots": slots,
            },
            "history": {
                "loss": np.array(history.loss),
                "lr": np.array(history.lr),
                "epochs": history.epochs,
                "marks": history.marks,
            },
        }
        container.write(path, document)


def load(make: type["Session"], path: files.PathLike, code: Mapping[str, Any]) -> "Session":
    if unknown := code.keys() - set(_ARGUMENTS):
        raise UsageError(f"Session.load takes {listing(_ARGUMENTS)}, not {listing(sorted(unknown))}.")
    document = container.read(path)
    try:
        return _restore(make, document, code, str(path))
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, DecodeError) as error:
        raise FileError(f"'{path}' is not a valid session file: {type(error).__name__} {error}") from error


def _restore(make: type["Session"], document: Any, code: Mapping[str, Any], path: str) -> "Session":
    stored = {name: document[name] for name in ("loss", "optimizer", "metrics") if name not in code}
    if missing := {
        argument: name for argument, name in settings.missing_code(stored).items() if argument not in code
    }:
        call = ", ".join(f"{argument}=..." for argument in missing)
        wanted = " and ".join(f"the {argument} '{name}'" for argument, name in missing.items())
        raise UsageError(
            f"'{path}' was saved with {wanted}. Python code is not stored, so pass it again: "
            f"Session.load(path, {call})."
        )
    tensors = {_tensor(record): record["first"] for record in document["tensors"]}
    contents = Contents(reading.parse(document["graph"], f"The graph in '{path}'"), list(tensors))
    for absent in op_support.missing_operators(
        contents.without_floats
    ):  # A file never gets to load native code.
        raise ExtensionError(
            f"'{path}' was saved with the op libraries {listing(document.get('libraries', ()))}. {absent}"
        )
    chosen = {name: settings.decode(data, code) for name, data in stored.items()}
    arguments = {name: document[name] for name in ("accumulate", "seed", "threads")} | chosen
    session = make(
        Model(contents, document["trainable"]),
        **arguments | {name: code[name] for name in code if name != "schedule"},
    )
    session.core.engine.first_values.values.update(
        {tensor: first for tensor, first in tensors.items() if first is not None}
    )
    state, history = document["state"], document["history"]
    slots = {name: dict(pairs) for name, pairs in state["slots"]}
    for name, slot in slots.items():  # The optimizer kernel takes the shapes on trust.
        moments = [value for key, value in slot.items() if key.endswith("_order_moments")]
        if any(
            each.shape != session.model.parameters[name].shape or each.dtype != np.float32 for each in moments
        ):
            raise ValueError(f"the moments of '{name}' do not fit it")
    session.core.engine.progress = Progress(
        document["steps"],
        document["epochs"],
        Cursor(**document["cursor"]),
        History(
            history["loss"].tolist(),
            history["lr"].tolist(),
            history["epochs"],
            [(step, text) for step, text in history["marks"]],
        ),
        State(**state | {"slots": slots}),
        dict(document["pending"]),
    )
    return session


def _record(tensor: Tensor) -> dict[str, Any]:
    original = tensor.original
    typed = (
        None if original is None else [helper.np_dtype_to_tensor_dtype(original.dtype), original.tobytes()]
    )
    plain = {
        key: getattr(tensor, key) for key in ("name", "initializer", "kind", "reason", "array", "embedded")
    }
    return plain | {"original": typed, "copies": list(tensor.copies.items())}


def _tensor(record: dict[str, Any]) -> Tensor:
    stored = array = record["array"]
    if array.dtype != np.float32:
        raise ValueError(f"'{record['name']}' is not float32")
    if typed := record["original"]:
        stored = np.frombuffer(typed[1], helper.tensor_dtype_to_np_dtype(typed[0])).reshape(array.shape)
    name, initializer, kind, reason = (record[key] for key in ("name", "initializer", "kind", "reason"))
    tensor = Tensor(name, initializer, kind, reason, stored, dict(record["copies"]), record["embedded"])
    tensor.array = array
    return tensor


def _storable(value: Any) -> Any:
    if hasattr(value, "shape"):
        return as_array(value, "The optimizer's state")
    if not isinstance(value, int | float | str | None):
        raise UsageError(
            f"The optimizer keeps a {type(value).__name__} in its state, which cannot be stored."
        )
    return value
