"""The inputs of some data, a batch at a time, whether or not it has a target."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ortlab.data.datasets import is_dataset
from ortlab.data.encoder import LABEL_KEYS, Encoder, Feeds
from ortlab.data.items import Wanted, gives_batches, split_pair
from ortlab.data.splitting import Split
from ortlab.data.whole import open_inputs
from ortlab.inference.forward import Forward


def is_stream(encoder: Encoder, data: Any) -> bool:
    """Whether `data` is a data set or a loader, and not arrays or raw samples that are given whole."""
    return is_dataset(data) or gives_batches(data, encoder)


def is_pair(encoder: Encoder, data: Any) -> bool:
    """Whether `data` is `(inputs, target)`, and not the two inputs of a graph that takes two."""
    if isinstance(data, Split) or not isinstance(data, tuple) or len(data) != 2:
        return isinstance(data, Split)
    nested = isinstance(data[0], Mapping | tuple) or encoder.preparation_for(data[0]) is not None
    return nested or len(encoder.ports) != 2 or hasattr(data[0], "columns")


def has_target(encoder: Encoder, data: Any) -> bool:
    if isinstance(data, Mapping):
        return not data.keys().isdisjoint(LABEL_KEYS)
    return data[1] is not None if is_pair(encoder, data) else is_stream(encoder, data)


def of_whole(encoder: Encoder, data: Any, size: int, most: int | None = None) -> Iterator[Feeds]:
    """Of more than `most` samples, that many are drawn. Data may be sorted by class."""
    inputs = data[0] if is_pair(encoder, data) else data
    opened = open_inputs(encoder, split_pair(inputs, None, encoder, Wanted()).inputs)
    rows = np.arange(opened.rows)
    if most is not None and opened.rows > most:
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    return (opened.take(rows[start : start + size]) for start in range(0, len(rows), size))


def some(forward: Forward, data: Any, size: int, most: int) -> Iterator[Feeds]:
    """About `most` samples, in batches that the graph takes."""
    encoder, count = forward.encoder, 0
    wholes: Iterator[Feeds]
    if is_stream(encoder, data):
        wholes = (encoder.clean(inputs, any_length=True) for inputs in forward.batches(data) or ())
    else:
        wholes = of_whole(encoder, data, encoder.only_batch or size, most)
    for feeds in wholes:
        rows, step = encoder.rows(feeds), encoder.only_batch or size
        for start in range(0, rows, step):
            taken = np.arange(start, start + step)
            yield encoder.take(feeds, taken % rows if encoder.only_batch else taken[taken < rows])
        if (count := count + rows) >= most:
            return
