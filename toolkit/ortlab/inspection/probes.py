"""Questions about a batch that change nothing."""

import numpy as np

from ortlab.autodiff.values import FLOAT
from ortlab.errors import DivergedError, ModelError, whole_number
from ortlab.graph.signature import Array
from ortlab.inspection.inside import Profile
from ortlab.runtime.bound import BoundGraph
from ortlab.step.objective import Batch
from ortlab.step.programs import LossGraph, TrainingProgram
from ortlab.training.engine import Engine


def input_gradients(engine: Engine, batch: Batch) -> dict[str, Array]:
    names = [name for name, port in engine.forward.signature.ports.items() if port.dtype == FLOAT]
    if not names:
        raise ModelError("The model has no float input. Integers and text have no gradient.")
    with engine.model.core.lock:
        graph = LossGraph(engine.model, batch.terms, batch.forms, False, names)
        found = graph.pull_back()
        reached = {name: found[graph.inputs[name]] for name in names if graph.inputs[name] in found}
        outputs = {f"ortlab~result{at}": value for at, value in enumerate([graph.loss, *reached.values()])}
        feeds = batch.named([value.name for value in graph.targets])
        loss, *results = graph.bind(outputs, {}, engine.threads).run(feeds).values()
    if not all(np.isfinite(each).all() for each in (loss, *results)):
        raise DivergedError("The loss or its gradient is NaN or infinite for this batch.")
    return {name: np.zeros_like(batch.feeds[name]) for name in names} | dict(
        zip(reached, results, strict=True)
    )


def profile(engine: Engine, batch: Batch, runs: int) -> Profile:
    model, runs = engine.model, whole_number("runs", runs, most=1000)
    graph = LossGraph(
        model, batch.terms, batch.forms, True, model.core.trainable, prepack=True, profiled=True
    )
    program = TrainingProgram(graph, engine.threads)
    for _ in range(runs + 1):
        program.run(batch, 0)
    assert isinstance(program.bound, BoundGraph)
    return Profile(model, program.bound.timings())
