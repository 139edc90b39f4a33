"""The trainer of one rank in a distributed run. All ranks take each step together, and so stay equal."""

import contextlib
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ortlab.base.arrays import sum_of_squares
from ortlab.base.locking import Uninterrupted
from ortlab.data.loader import Share
from ortlab.losses.targets import Target
from ortlab.runtime.executable import Seed
from ortlab.step.objective import Batch
from ortlab.step.programs import TrainingProgram
from ortlab.step.reducing import Piece, added, has_labels
from ortlab.training.distributed.ranks import fingerprint, join, threads_per_rank
from ortlab.training.trainer import Computed, Trainer

_SAME_SCRIPT = "Every rank must set up the same model and session. To go on from a file, all must read it."
_SEED_STRIDE = 0x9E3779B1  # Between the ranks' noise. With 1, they would repeat the runs of nearby seeds.


class Joint(NamedTuple):
    """What the ranks have for one step.

    Attributes:
        batch: This rank's. Where it has none, one without samples stands in.
        denominators: Of each term, in all ranks' batches together.
        ended: Whether every rank's data has ended.
        stopping: Whether any rank was told to stop.
    """

    batch: Batch
    denominators: tuple[float, ...]
    ended: bool
    stopping: bool


class Replica(Trainer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.ranks = join()
        with self.ranks.sharing_errors():
            super().__init__(*arguments, **options)
        self.share = Share(self.ranks.rank, self.ranks.size)
        self.threads = self.threads or threads_per_rank()
        self._allocate()
        self._assigned = True  # Whether weights were set by other means than a step, since the last copy.
        self._flat = np.empty(0, np.float32)
        self._trainable: tuple[object, int] = None, 0
        self.model.events.subscribe(self._note)

    def ready(self) -> None:
        self.synchronize("making a session")

    def _note(self, kind: str) -> None:
        self._assigned = self._assigned or kind in ("values", "graph")

    def set_loss(self, loss: Any) -> None:
        super().set_loss(loss)
        self._assigned = self._assigned or bool(self._loss_tensors)

    def batch(self, inputs: Any, target: Any, learn: bool = False) -> Batch:
        """One to `learn` from is for a step, at which the other ranks wait."""
        with self.ranks.sharing_errors() if learn else contextlib.nullcontext():
            return super().batch(inputs, target, learn)

    def synchronize(self, doing: str, own: Any = None) -> list[Any]:
        """Refuses ranks that differ, and gives all rank 0's weights if any were assigned.

        Returns every rank's `own`.
        """
        with self.model.step_lock:
            replies = self.ranks.exchange(doing, [self._assigned, self._settings_to_compare(), own])
            if any(assigned for assigned, _, _ in replies):
                self._copy_from_first()
            self.ranks.require_same([settings for _, settings, _ in replies], _SAME_SCRIPT)
        return [own for _, _, own in replies]

    def agree(self, batch: Batch | None, stopping: bool = False, ended: bool = False) -> Joint:
        batch = batch or self._empty_batch()
        terms = fingerprint([(type(term.loss).__name__, term.heads[0].name) for term in batch.terms])
        own = batch.denominators if has_labels(batch, batch.denominators) else [0] * len(batch.terms)
        replies = self.synchronize("taking a step", [terms, own, ended, stopping])
        self.ranks.require_same(
            [{"their losses, or the outputs with a target": r[0]} for r in replies], _SAME_SCRIPT
        )
        _, denominators, endings, stops = zip(*replies, strict=True)
        return Joint(batch, added(denominators), all(endings), any(stops))

    def step(
        self,
        batch: Batch,
        cancelled: Callable[[], bool] = bool,
        done: Callable[[list[float]], None] | None = None,
        whole: tuple[float, ...] | None = None,
    ) -> float | None:
        """It is never `cancelled`, since one rank cannot drop a step that the others take."""
        with self.model.step_lock:
            whole = whole or self.agree(batch).denominators
            with self.ranks.sharing_errors():
                return super().step(batch, bool, done, whole)

    def _noise_seed(self) -> Seed:
        seed, step = super()._noise_seed()
        return seed + _SEED_STRIDE * self.ranks.rank, step

    def _compute(self, program: TrainingProgram, batch: Batch, whole: tuple[float, ...]) -> Computed:
        """The program's buffers end up with the joint batch's gradients, and the mean of the statistics."""
        piece, weighted = Piece.of(batch, whole), None
        if has_labels(batch, batch.denominators):
            loss, parts, _ = self._run(program, piece.batch)
            weighted = piece.weighted(loss, parts)
        results = list(filter(None, self.ranks.exchange("adding up gradients", weighted)))
        loss, *parts = added(results)
        tensors, memory = [*program.tensors, *program.statistics], self.memory
        buffers = [*program.gradients.values(), *program.statistics.values()]
        factors = [piece.factor] * len(program.tensors) + [1 / len(results)] * len(program.statistics)
        ends = np.cumsum([tensor.size for tensor in tensors])
        if len(self._flat) != ends[-1]:
            self._flat = np.empty(ends[-1], np.float32)
        views = [
            each.reshape(t.shape) for each, t in zip(np.split(self._flat, ends[:-1]), tensors, strict=True)
        ]
        if weighted is None:
            self._flat.fill(0)
        else:
            for view, buffer, factor in zip(views, buffers, factors, strict=True):
                np.multiply(memory.read(buffer), factor, out=view)
        self.ranks.add_up(self._flat)
        for view, buffer in zip(views, buffers, strict=True):
            memory.copy(view, buffer)
        return loss, parts, math.sqrt(sum_of_squares(self._flat[: ends[len(program.tensors) - 1]]))

    def _empty_batch(self) -> Batch:
        terms, forms = self.usual_loss()
        return Batch({}, terms, tuple(Target((), form, 0.0) for form in forms))

    def _settings_to_compare(self) -> Mapping[str, Any]:
        trainable, state = self.model.trainable, self.state
        if self._trainable[0] is not trainable:
            self._trainable = trainable, fingerprint(sorted(trainable))
        optimizer = self.optimizer.state_kind(), self.optimizer.rates_at(state.optimizer.updates)
        return {
            "which weights are trainable": self._trainable[1],
            "the number of steps taken": state.steps,
            "their optimizer or its rate": fingerprint(optimizer, self.optimizer.clip_norm),
            "accumulate": self.accumulate,
            "the names of their classes": fingerprint(self.model.preprocessor.classes),
        }

    def _copy_from_first(self) -> None:
        model, tensors = self.model, self.tensors()
        model.catch_up()
        graph = model.contents.without_floats.graph
        structure = fingerprint(
            [(node.op_type, *node.input, *node.output) for node in graph.node],
            [(name, tensor.shape) for name, tensor in tensors.items()],
            [zlib.crc32(each.SerializeToString()) for node in graph.node for each in node.attribute],
            [zlib.crc32(each.raw_data) for each in graph.initializer],
        )
        checksums = [zlib.crc32(np.ascontiguousarray(tensor.array)) for tensor in tensors.values()]
        replies = self.ranks.exchange("copying rank 0's weights", [structure, self.seed, checksums])
        self.ranks.require_same([{"their models": reply[0]} for reply in replies], _SAME_SCRIPT)
        self.seed = replies[0][1]
        for at, tensor in enumerate(tensors.values()):
            if any(reply[2][at] != replies[0][2][at] for reply in replies):  # Most are from one file.
                self.ranks.copy_from_first(first := tensor.array.copy())
                with Uninterrupted():
                    model.write({tensor: first})
        self._assigned = False
