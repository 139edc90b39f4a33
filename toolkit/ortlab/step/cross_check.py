"""Compares a program's first run on a GPU with the CPU's. No test covers every driver and every kernel."""

import math
import warnings

from ortlab.base.errors import listing
from ortlab.model.state import ModelState
from ortlab.runtime import api
from ortlab.runtime.executable import Seed
from ortlab.step.compiling import StepGraph
from ortlab.step.memory import HostMemory
from ortlab.step.objective import Batch
from ortlab.step.programs import TrainingProgram

_TOLERANCE = 0.02  # Far above rounding, which can also move a value across a Relu's kink.


def cross_check(model: ModelState, program: TrainingProgram, loss: float, batch: Batch, seed: Seed) -> None:
    """`program` has just run on this batch. Only its gradients' norms are read."""
    memory = HostMemory(model)
    memory.prepare()
    twin = TrainingProgram(StepGraph(model, program.spec._replace(target=api.cpu_target())), None, memory)
    expected, _ = twin.run(batch, seed)
    norms = dict(zip(twin.gradients, memory.norms(list(twin.gradients.values())), strict=True))
    floor = 1e-3 * twin.norm()
    differing = [
        name
        for name, norm in program.reported_norms().items()
        if not math.isclose(norm, norms.get(name, 0), rel_tol=_TOLERANCE, abs_tol=floor)
    ]
    if differing or not math.isclose(loss, expected, rel_tol=_TOLERANCE, abs_tol=1e-4):
        what = f"The gradients of {listing(differing)} differ too. " if differing else ""
        warnings.warn(
            f"This step differs between the GPU and the CPU: the loss is {loss:.6g} against {expected:.6g}. "
            f"{what}The provider or the driver computes a node wrongly. Use device='cpu'.",
            stacklevel=2,
        )
