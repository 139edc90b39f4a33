"""Checked batches for a trainer: a `Loader` gives them raw, and a `BatchEncoder` does the rest."""

from collections.abc import Iterable, Mapping
from typing import Any

from ortlab.base.errors import DataError
from ortlab.data.datasets import is_dataset
from ortlab.data.items import as_whole
from ortlab.data.loader import DEFAULT_BATCH, EVERYTHING, Share
from ortlab.training.sources.base import Consumer, Source
from ortlab.training.sources.streams import StreamSource
from ortlab.training.sources.whole import WholeSource

__all__ = ["Source", "StreamSource", "WholeSource", "as_source"]


def as_source(
    trainer: Consumer,
    data: Any,
    batch_size: int = DEFAULT_BATCH,
    shuffle: bool = False,
    learn: bool = False,
    share: Share = EVERYTHING,
) -> Source:
    """With a `share`, the ranks' batches of one step together are one batch of `batch_size`."""
    if isinstance(data, Mapping) and any(map(is_dataset, data.values())):
        raise DataError(f"The data has several splits. Pass one of them, such as data[{next(iter(data))!r}].")
    if is_dataset(data):
        return StreamSource(trainer, data, batch_size, shuffle, learn, share)
    if (whole := as_whole(data, trainer.forward.encoder)) is not None:
        return WholeSource(trainer, whole, batch_size, shuffle, learn, share)
    if not isinstance(data, Iterable) or isinstance(data, str | bytes) or hasattr(data, "shape"):
        raise DataError(
            f"Data is a tuple (inputs, target), a data set or an iterable of batches, not "
            f"{type(data).__name__}. Put inputs and target in one tuple: fit((x, y)), evaluate((x, y))."
        )
    return StreamSource(trainer, data, batch_size, shuffle, learn, share)
