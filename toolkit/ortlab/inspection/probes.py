"""Questions about a batch that change nothing."""

import contextlib

import numpy as np

from ortlab.autodiff.values import FLOAT
from ortlab.base.errors import DivergedError, ModelError, whole_number
from ortlab.graph.signature import Array
from ortlab.inspection.inside import Profile
from ortlab.runtime.devices import CPU
from ortlab.step.compiling import StepGraph, StepSpec
from ortlab.step.feature_cache import FeatureCache
from ortlab.step.objective import Batch
from ortlab.step.programs import TrainingProgram, numbered
from ortlab.training.trainer import Trainer


def input_gradients(trainer: Trainer, batch: Batch) -> dict[str, Array]:
    names = [name for name, port in trainer.forward.encoder.ports.items() if port.dtype == FLOAT]
    if not names:
        raise ModelError("The model has no float input. Integers and text have no gradient.")
    with trainer.model.lock:
        spec = StepSpec.of(trainer.model, batch.terms, batch.forms, learning=frozenset(names), training=False)
        graph = StepGraph(trainer.model, spec)
        reached = graph.input_gradients
        outputs = numbered([graph.loss, *reached.values()])
        feeds = batch.named([value.name for value in graph.targets])
        loss, *results = graph.bind(outputs, {}, trainer.threads).run(feeds).values()
    if not all(np.isfinite(each).all() for each in (loss, *results)):
        raise DivergedError("The loss or its gradient is NaN or infinite for this batch.")
    return {name: np.zeros_like(batch.feeds[name]) for name in names} | dict(
        zip(reached, results, strict=True)
    )


def profile(trainer: Trainer, batch: Batch, runs: int) -> Profile:
    model, runs = trainer.model, whole_number("runs", runs, most=1000)
    on_host = trainer.device == CPU
    spec = StepSpec.of(model, batch.terms, batch.forms, target=trainer.device.target, tuned=True)
    # A time does not depend on the weights' values. But a device's buffers are not for two threads at once.
    with contextlib.nullcontext() if on_host else model.step_lock:
        program = TrainingProgram(StepGraph(model, spec), trainer.threads, trainer.memory, profiled=True)
        for _ in range(runs + 1):
            program.run(batch)
    assert not isinstance(program.bound, FeatureCache)
    return Profile(model, program.bound.timings(), on_gpu=not on_host)
