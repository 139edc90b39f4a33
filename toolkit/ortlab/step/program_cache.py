"""A session's compiled programs, by what they were compiled from."""

from typing import Any

from ortlab.model.state import ModelState
from ortlab.step.compiling import NothingToReuse, StepGraph, StepSpec
from ortlab.step.memory import Memory
from ortlab.step.objective import Batch
from ortlab.step.programs import EvalProgram, TrainingProgram
from ortlab.training.sources import Reuse

_MOST = 4  # Of each kind. Steps may alternate between heads, and each program has gradients of its own.


class ProgramCache:
    """A program is None where a feature cache was asked for and would not pay."""

    def __init__(self, model: ModelState, memory: Memory, threads: int | None) -> None:
        self._model, self._memory, self._threads = model, memory, threads
        self._training: dict[StepSpec, TrainingProgram | None] = {}
        self._evaluation: dict[StepSpec, EvalProgram | None] = {}
        self._prepacks = self._on_host = memory.device.kind == "cpu"
        self._built_for: object = None
        self._last: tuple[object, TrainingProgram] | None = None

    def training(self, batch: Batch, learning: frozenset[str]) -> TrainingProgram:
        """It has a feature cache if the batch allows one, and if that pays."""
        reuse = batch.reuse if self._on_host else None
        # Most steps are like the last. Comparing with that is quicker than making a spec and hashing it.
        asked = self._model.revision, batch.terms, batch.forms, learning, reuse and reuse.key
        if self._last is not None and asked == self._last[0] and not self._last[1].prepacked.stale:
            return self._last[1]
        self._last = None
        spec = self._spec(batch, learning, reuse, training=True)
        program = self._training.get(spec)
        if program is not None and program.prepacked.stale:
            # A frozen weight was assigned. That may happen in every step, so none is built in again.
            self._prepacks, program = False, None
            self._training.clear()
            return self.training(batch, learning)
        if program is None and spec not in self._training:
            program = self._build(self._training, TrainingProgram, spec, reuse)
        program = program or self.training(batch._replace(reuse=None), learning)
        self._last = asked, program
        return program

    def evaluation(self, batch: Batch) -> EvalProgram:
        reuse = batch.reuse if self._on_host else None
        spec = self._spec(batch, frozenset(), reuse, training=False)
        if spec not in self._evaluation:
            self._build(self._evaluation, EvalProgram, spec, reuse)
        return self._evaluation[spec] or self.evaluation(batch._replace(reuse=None))

    def _spec(self, batch: Batch, learning: frozenset[str], reuse: Reuse | None, training: bool) -> StepSpec:
        core, target = self._model, self._memory.device.target
        cache = reuse and (reuse.key, core.trainable)
        prepack = training and self._prepacks
        return StepSpec(
            core.revision, batch.terms, batch.forms, learning, training, target, True, prepack, cache
        )

    def _build(self, kept: dict[StepSpec, Any], kind: Any, spec: StepSpec, reuse: Reuse | None) -> Any:
        core = self._model
        if self._built_for != (now := (core.revision, core.trainable)):  # Free all that is stale first.
            self._built_for, self._last = now, None
            self._training.clear()
            for stale in [each for each in self._evaluation if each.revision != core.revision or each.cache]:
                del self._evaluation[stale]
        for other in [each for each in kept if spec.cache and each.cache and each.cache != spec.cache]:
            del kept[other]  # Its features are another data set's.
        while len(kept) >= _MOST:
            del kept[next(iter(kept))]
        program = None
        if not reuse or not core.trainable.issuperset(
            t.name for t in core.contents.tensors if t.kind == "weight"
        ):
            try:
                program = kind(StepGraph(self._model, spec, reuse), self._threads, self._memory)
            except NothingToReuse:
                program = None
        kept[spec] = program
        return program
