"""From what a user passes, or from what is known of a model, to its losses."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortlab.base import config
from ortlab.base.errors import UsageError, suggestion
from ortlab.data.preprocessor import Preprocessor
from ortlab.losses.base import Loss
from ortlab.losses.classification import BCE, CrossEntropy
from ortlab.losses.graphs import Block, InGraph
from ortlab.losses.heads import Head
from ortlab.losses.language import CausalLM
from ortlab.losses.pairs import EMBEDDING, InBatchNegatives
from ortlab.losses.regression import MSE
from ortlab.losses.torch_loss import Torch
from ortlab.runtime import blocks


def as_losses(given: Any) -> list[Loss]:
    """A name, a loss, a block or a torch function; or a list of those, or a dict by output name."""
    if isinstance(given, Mapping):
        return [
            dataclasses.replace(loss, output=name) for name, each in given.items() for loss in as_losses(each)
        ]
    if isinstance(given, list | tuple):
        return [loss for each in given for loss in as_losses(each)]
    if isinstance(given, str):
        if given not in (named := config.built_in(Loss)):
            raise UsageError(
                f"There is no loss '{given}'. {suggestion(given, named)} For a loss in the graph, use "
                "ortlab.losses.InGraph(name)."
            )
        return [named[given]()]
    if isinstance(given, Loss):
        return [given]
    if blocks.is_block(given):
        return [Block(given)]
    if callable(given) and not isinstance(given, type):
        return [Torch(given)]
    raise UsageError(f"Expected a loss such as 'mse' or ortlab.losses.MSE(), not {given!r:.60}.")


def losses_for(given: Any, heads: Mapping[str, Head], record: Preprocessor, has_cache: bool) -> list[Loss]:
    """`given` may also name an output that is the loss, or be None. A decoder `has_cache`."""
    if isinstance(given, str) and given in heads and given not in config.built_in(Loss):
        return [InGraph(given)]
    losses = [_usual(heads, record, has_cache)] if given is None else as_losses(given)
    if not losses:
        raise UsageError("There must be at least one loss.")
    return losses


def _usual(heads: Mapping[str, Head], record: Preprocessor, has_cache: bool) -> Loss:
    if any(head.shape == () for head in heads.values()):
        return InGraph()
    if list(heads) == [EMBEDDING]:
        return InBatchNegatives()
    kind, spread = (record.target.kind, record.target.spread) if record.target else ("", ())
    if kind == "numbers":
        return _standardized(np.array(spread or [1.0]))
    shape = (next(iter(heads.values())).shape if len(heads) == 1 else None) or ()
    # A table's yes or no in one column, or a mask in one channel.
    masks = bool(record.target and record.target.values)
    one_score = shape[1:] in ((), (1,)) or (masks and (len(shape) == 3 or shape[1] == 1))
    if kind == "labels" or (kind == "classes" and shape and one_score):
        return BCE()
    by_token = "logits" in heads and len(heads["logits"].shape or ()) == 3 and not record.classes
    if by_token and (has_cache or getattr(record.preparation, "causal", False)):
        return CausalLM()
    return CrossEntropy()


def _standardized(spread: Any) -> Loss:
    """The squared error in units of each column's standard deviation, for an output in real units."""
    factors = 1 / np.where(spread > 0, spread, 1) ** 2
    return MSE(scale=float(factors.mean()), weight=factors / factors.mean() if len(factors) > 1 else None)
