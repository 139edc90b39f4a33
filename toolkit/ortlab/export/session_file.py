"""`Session.save` and `Session.load`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import helper

from ortlab.base import files
from ortlab.base.arrays import Array, as_array
from ortlab.base.errors import Error, ExtensionError, FileError, UsageError, listing
from ortlab.data.preprocessor import Preprocessor
from ortlab.export import container, kernel_moments, settings
from ortlab.graph import reading
from ortlab.model.contents import Contents
from ortlab.model.snapshot import Snapshot
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor
from ortlab.runtime import op_support
from ortlab.step.state import OptimizerState
from ortlab.training.accumulation import GradientSum
from ortlab.training.history import History
from ortlab.training.running import new_trainer
from ortlab.training.state import BestEpoch, Cursor, TrainState
from ortlab.training.trainer import Trainer

_ARGUMENTS = ("loss", "schedule", "optimizer", "metrics", "threads", "device", "distributed")


def save(trainer: Trainer, path: files.PathLike) -> None:
    model, metrics = trainer.model, trainer.metrics
    with model.lock:
        trainer.identify_data()
        trainer.follow_graph()
        model.catch_up()
        progress, state, first = trainer.state, trainer.state.optimizer, trainer.first_values.values
        history = progress.history
        # Lists of pairs, not objects: a name from a model must never be taken for one of our keys.
        slots = [
            [name, [[key, _storable(value, trainer)] for key, value in slot.items()]]
            for name, slot in state.slots.items()
        ]
        document = {
            "graph": model.contents.without_floats.SerializeToString(),
            "tensors": [_record(tensor) | {"first": first.get(tensor)} for tensor in model.contents.tensors],
            "trainable": model.in_layer_order(model.trainable),
            "head": sorted(model.head),
            "schema": model.preprocessor.as_json(),
            "libraries": [
                library.name for library in op_support.libraries_for(model.contents.without_floats)
            ],
            "loss": [settings.encode(loss, "loss") for loss in trainer.objective.losses],
            "optimizer": settings.encode(trainer.optimizer, "optimizer"),
            "metrics": [{"kind": "code", "argument": "metrics", "name": ", ".join(metrics)}]
            if metrics
            else [],
            "accumulate": trainer.accumulate,
            "seed": trainer.seed,
            "threads": trainer.asked_threads,
            "steps": progress.steps,
            "epochs": progress.epochs,
            "cursor": dataclasses.asdict(progress.cursor),
            "sums": [
                [
                    s.key,
                    s.denominator,
                    s.steps,
                    [[name, trainer.memory.read(g)] for name, g in s.gradients.items()],
                ]
                for s in progress.pending
            ],
            "gathered": progress.accumulated,
            "steps_elsewhere": progress.steps_elsewhere,
            "best": [
                [key, best.epoch, best.seen, [[t.name, array] for t, array in best.weights.values.items()]]
                for key, best in progress.best.items()
            ],
            "loss_tensors": [
                [name, t.array, first.get(t)]
                for name, t in trainer.tensors().items()
                if name not in model.by_any_name
            ],
            "state": {
                "kind": state.kind,
                "updates": state.updates,
                "slots": slots,
                "missed": [[name, state.missed[name]] for name in state.slots],
            },
            "history": {
                "loss": np.array(history.loss),
                "lr": np.array(history.lr),
                "epochs": history.epochs,
                "marks": history.marks,
                "kept": history.kept,
                "rates": [[pattern, np.array(rates)] for pattern, rates in history.rates.items()],
            },
        }
        container.write(path, document)


def load(path: files.PathLike, code: Mapping[str, Any]) -> Trainer:
    if unknown := code.keys() - set(_ARGUMENTS):
        raise UsageError(f"Session.load takes {listing(_ARGUMENTS)}, not {listing(sorted(unknown))}.")
    document = container.read(path)
    try:
        return _restore(document, code, str(path))
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, DecodeError) as error:
        raise FileError(f"'{path}' is not a valid session file: {type(error).__name__} {error}") from error


def _restore(document: Any, code: Mapping[str, Any], path: str) -> Trainer:
    if isinstance(code.get("optimizer"), type) and document["optimizer"]["kind"] == "rule":
        code = {
            "rule" if name == "optimizer" else name: each for name, each in code.items()
        }  # The file has its settings.
    stored = {name: document[name] for name in ("loss", "optimizer", "metrics") if name not in code}
    if missing := {
        argument: name
        for argument, name in settings.missing_code(stored, code).items()
        if argument not in code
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
    arguments |= {name: code[name] for name in code if name in _ARGUMENTS and name != "schedule"}
    model = ModelState(contents, document["trainable"])
    model.head = frozenset(document.get("head", ()))
    if "schema" in document:
        model.preprocessor.restore(Preprocessor.parse(document["schema"]))
    trainer = new_trainer(model, **arguments)
    for name, array, first in document.get("loss_tensors", ()):
        if (own := trainer.tensors().get(name)) is not None and own.shape == array.shape:
            own.array[...], tensors[own] = array, first
    trainer.first_values.values.update(
        {tensor: first for tensor, first in tensors.items() if first is not None}
    )
    state, history = document["state"], document["history"]
    state = state if "missed" in state else kernel_moments.from_format_1(state)
    slots = {name: dict(pairs) for name, pairs in state["slots"]}
    missed = {name: int(count) for name, count in state["missed"]}
    arrays = [each for slot in slots.values() for each in slot.values()]
    # A rule's state is read by its address. `OptimizerState.fitted` checks the shapes.
    if slots.keys() != missed.keys() or (
        not state["kind"].startswith("torch") and any(each.dtype != np.float32 for each in arrays)
    ):
        raise ValueError("the optimizer's state does not fit the weights")
    trainer.state = TrainState(
        document["steps"],
        document["epochs"],
        Cursor(**document["cursor"]),
        History(
            history["loss"].tolist(),
            history["lr"].tolist(),
            history["epochs"],
            [(step, text) for step, text in history["marks"]],
            # One NaN object, so that histories compare equal.
            {
                key: [r if r == r else math.nan for r in rates.tolist()]
                for key, rates in history.get("rates", ())
            },
            history.get("kept"),
        ),
        OptimizerState(state["kind"], state["updates"], slots, missed),
        *_accumulated(document),
        document.get("steps_elsewhere", 0),
    )
    trainer.state.best = {key: _best_epoch(trainer, *rest) for key, *rest in document.get("best", ())}
    return trainer


def _accumulated(document: Any) -> tuple[list[GradientSum], int]:
    """Earlier releases added up each step's gradients as they were, whatever its denominators."""
    steps = document.get("gathered", document["steps"] % document["accumulate"])
    if "sums" in document:
        return [
            GradientSum(key, total, count, dict(own)) for key, total, count, own in document["sums"]
        ], steps
    return [GradientSum(None, steps, steps, dict(document["pending"]))] if steps else [], steps


def _best_epoch(trainer: Trainer, epoch: int, seen: int, values: list[tuple[str, Array]]) -> BestEpoch:
    tensors, weights = trainer.tensors(), Snapshot(trainer.model)
    if not 1 <= epoch <= len(trainer.state.history.epochs):
        raise ValueError(f"its best epoch, {epoch}, is not in its history")
    weights.values = {
        tensors[name]: array.reshape(tensors[name].shape) for name, array in values if name in tensors
    }
    return BestEpoch(epoch, weights, seen)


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


def _storable(value: Any, trainer: Trainer) -> Any:
    if hasattr(value, "is_tensor"):  # A buffer on a device.
        return trainer.memory.read(value)
    if hasattr(value, "shape"):
        return as_array(value, "The optimizer's state")
    if not isinstance(value, int | float | str | None):
        raise UsageError(
            f"The optimizer keeps a {type(value).__name__} in its state, which cannot be stored."
        )
    return value
