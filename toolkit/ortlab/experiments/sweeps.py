"""Trains a grid of optimizers, trainable sets and seeds."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ortlab.api.callbacks import Callbacks, as_callbacks, sign_of
from ortlab.api.model import Model
from ortlab.base import display
from ortlab.base.config import code_of
from ortlab.base.errors import DataError, UsageError, listing, suggestion, warn, whole_number
from ortlab.base.resource_errors import guarded
from ortlab.base.typing import Data, Metrics
from ortlab.experiments import executors
from ortlab.experiments.job import Job, Outcome, Setting, Trained
from ortlab.experiments.results import Sweep, Trial
from ortlab.losses.base import LossLike
from ortlab.model.presets import PRESETS
from ortlab.optim.base import Optimizer, OptimizerLike
from ortlab.optim.choosing import NamedOptimizer, as_optimizer
from ortlab.training.history import History
from ortlab.training.loop import Loop
from ortlab.training.state import Run
from ortlab.training.trainer import Trainer

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from distributed import Client

MOST_TRIALS = 10_000


@guarded
def sweep(
    model: Model,
    data: Data,
    validation: Data | None = None,
    *,
    optimizers: OptimizerLike | Sequence[OptimizerLike] | Mapping[str, OptimizerLike] = "AdamW",
    trainable: Sequence[str | Sequence[str]] | Mapping[str, str | Sequence[str]] | None = None,
    seeds: int | Sequence[int] = 1,
    loss: LossLike | None = None,
    metrics: Metrics | None = None,
    epochs: int = 1,
    batch_size: int = 32,
    callbacks: Callbacks | None = None,
    threads: int | None = None,
    executor: Executor | Client | None = None,
    progress: bool = True,
    keep_best: bool | str = False,
    mode: str | None = None,
) -> Sweep:
    """Train a copy of `model` for each combination of an optimizer, a trainable set and a seed.

    Every copy starts from the model's present weights. A trial that fails is reported, and the rest go on.

    Args:
        model: The model to copy. It stays as it is.
        data: The training data, as for `Session.fit`. An iterator will not do, since each trial reads it.
        validation: Data in the same form, to score each trial on after every epoch.
        optimizers: A list of optimizers, or a dict of them by names of your choice.
        trainable: A list or a dict of the sets of weights to train. Each is a preset, a glob or a list of
            globs. None trains what the model trains now.
        seeds: A list of seeds, or how many to use. A seed decides the data's order and the dropout.
        loss: What to minimize, as for `Session`.
        metrics: Further results to report, as for `Session`.
        epochs: The passes that each trial makes over the data.
        batch_size: The samples in one step.
        callbacks: Callbacks such as `EarlyStopping`. Each trial gets its own copy.
        threads: How many threads each trial may use.
        executor: None for this process, a `concurrent.futures.Executor`, or a Dask client.
        progress: Whether to show a count of the finished trials.
        keep_best: Keep the best trial's weights, as `best_model` of the result. True judges by `val_loss`,
            or by `loss` without validation data. A name such as "val_accuracy" judges by that result, and
            ranks the table by it too.
        mode: "min" or "max", for a `keep_best` result that is neither a loss nor an accuracy.

    Returns:
        A `Sweep`, which shows as a table with the best choice first.

    Example:
        >>> model, data = ortlab.toys.mlp([2, 2]), ortlab.toys.points("blobs")
        >>> choices = {"still": ortlab.optim.SGD(0), "moving": ortlab.optim.SGD(0.1)}
        >>> ortlab.sweep(model, data, optimizers=choices, keep_best=True, progress=False).best.optimizer
        'moving'
    """
    if not isinstance(model, Model):
        raise UsageError(f"sweep takes an ortlab.Model, not {type(model).__name__}.")
    if any(isinstance(each, Iterator) for each in (data, validation)):
        raise DataError("An iterator gives its batches once, so it cannot serve several trials. Pass a list.")
    base = model.copy()
    best = _Best(keep_best, mode, validation is not None) if keep_best else None
    axes = _optimizers(optimizers), _trainable_sets(base, trainable), _seeds(seeds)
    if not 0 < (count := len(axes[0]) * len(axes[1]) * len(axes[2])) <= MOST_TRIALS:
        raise UsageError(f"A sweep has 1 to {MOST_TRIALS:,} trials, not {count:,}.")
    shared = {"loss": loss, "metrics": metrics, "threads": threads}
    # A fault that every trial would meet is raised here.
    as_callbacks(callbacks)
    trainer = Trainer(base.core, loss, None, metrics, threads=threads)
    Loop(trainer, Run(data, validation, epochs, batch_size, True, callbacks, 0))
    del trainer
    job = Job.of(
        base,
        shared,
        {
            "data": data,
            "validation": validation,
            "epochs": epochs,
            "batch_size": batch_size,
            "callbacks": callbacks,
        },
        returns_weights=best is not None,
    )
    grid = list(itertools.product(*axes))
    settings = [
        Setting(axes[0][optimizer], axes[1][names], seed, at)
        for at, (optimizer, names, seed) in enumerate(grid)
    ]
    found = [Outcome(History(), "The sweep was interrupted.", 0.0)] * count
    running = executors.outcomes(job, settings, executor)
    with (
        contextlib.closing(running),
        contextlib.suppress(KeyboardInterrupt),
        _counting(count, progress) as advance,
    ):
        for at, outcome in running:
            if best is not None and outcome.trained is not None:
                best.consider(at, outcome.trained)
            found[at] = outcome._replace(trained=None)
            advance()
    labels = {name: _named(name, optimizer) for name, optimizer in axes[0].items()}
    trials = [
        Trial(labels[optimizer], names, seed, outcome.history, outcome.error, outcome.seconds)
        for (optimizer, names, seed), outcome in zip(grid, found, strict=True)
    ]
    result = Sweep(trials, criterion=(best.monitor, best.sign) if best else None)
    if best is not None and best.trained is not None:
        result.best = result.trials[best.number]
        result.best_model = base.train_only(*settings[best.number].trainable)
        base.core.assign({base.core.by_any_name[name]: array for name, array in best.trained.weights.items()})
        base.core.preprocessor.restore(best.trained.preprocessor)
    if result.failed:
        warn(f"{len(result.failed)} of {count} trials failed. The first: {result.failed[0].error}")
    return result


class _Best:
    """Holds one trial's weights only. A tie goes to the earlier in the grid, whichever finished first."""

    def __init__(self, choice: bool | str, mode: str | None, validated: bool) -> None:
        self.monitor = choice if isinstance(choice, str) else "val_loss" if validated else "loss"
        self.sign = sign_of(self.monitor, mode)
        self._value, self.number = math.inf, 0
        self.trained: Trained | None = None

    def consider(self, number: int, trained: Trained) -> None:
        if self.monitor not in trained.results:
            raise UsageError(
                f"There is no '{self.monitor}' to judge by. Did sweep get validation data? "
                f"{suggestion(self.monitor, trained.results)}"
            )
        if ((value := self.sign * trained.results[self.monitor]), number) < (self._value, self.number):
            self._value, self.number, self.trained = value, number, trained


def _optimizers(given: Any) -> dict[str, Optimizer]:
    if isinstance(given, Mapping):
        return {str(name): as_optimizer(each) for name, each in given.items()}
    found = [as_optimizer(each) for each in (given if isinstance(given, list | tuple) else [given])]
    names = [code_of(each).replace("ortlab.optim.", "").replace("ortlab.schedules.", "") for each in found]
    return dict(zip(_distinct(names, "optimizers"), found, strict=True))


def _named(name: str, optimizer: Optimizer) -> NamedOptimizer:
    label = NamedOptimizer(name)
    label.optimizer = optimizer
    return label


def _trainable_sets(model: Model, given: Any) -> dict[str, tuple[str, ...]]:
    if given is None:
        return {"as set": tuple(model.trainable)}
    if not isinstance(given, Mapping):
        sets = given if isinstance(given, list | tuple) else [given]
        names = [", ".join(map(str, each)) if isinstance(each, list | tuple) else str(each) for each in sets]
        given = dict(zip(_distinct(names, "trainable"), sets, strict=True))

    def names_of(choice: Any) -> tuple[str, ...]:
        if isinstance(choice, str) and choice in PRESETS and choice not in model.parameters:
            return tuple(model.preset(choice).trainable)
        return tuple(model.train_only(*(choice if isinstance(choice, list | tuple) else [choice])).trainable)

    return {str(name): names_of(choice) for name, choice in given.items()}


def _seeds(given: Any) -> list[int]:
    if not hasattr(given, "__len__"):
        return list(range(whole_number("seeds", given, most=MOST_TRIALS)))
    return _distinct(
        [whole_number("A seed", seed, least=0) for seed in itertools.islice(given, MOST_TRIALS + 1)], "seeds"
    )


def _distinct(names: list[Any], what: str) -> list[Any]:
    if len(set(names)) < len(names):
        raise UsageError(
            f"Two of the {what} are the same: {listing(names)}. A dict gives them names of their own."
        )
    return names


@contextlib.contextmanager
def _counting(count: int, shown: bool) -> Iterator[Any]:
    if shown and display.in_notebook():
        with display.presenter().counter(count, "trials") as advance:
            yield advance
        return
    from tqdm import tqdm

    with tqdm(total=count, unit="trial", disable=None if shown else True) as bar:
        yield bar.update
