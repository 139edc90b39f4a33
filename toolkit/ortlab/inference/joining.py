"""Joins the outputs of several runs along their sample axes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ortlab.base.errors import DataError
from ortlab.data.encoder import Encoder, Feeds
from ortlab.data.rows import Index

Outputs = dict[str, Any]
Axes = Mapping[str, int | None]


def in_batches(
    run: Callable[[Feeds], Outputs], encoder: Encoder, feeds: Feeds, axes: Axes | None = None
) -> Outputs:
    """For a graph with one batch size, and inputs that are checked already."""
    count, size = encoder.rows(feeds), encoder.only_batch or 1
    return in_pieces(lambda rows: run(encoder.take(feeds, rows)), count, size, True, axes or {})


def in_pieces(run: Callable[[Index], Outputs], count: int, size: int, fill: bool, axes: Axes) -> Outputs:
    """Runs `count` rows, `size` at a time, into outputs that are allocated once.

    With `fill`, the graph takes no other size. A last short batch then gets repeats, whose results go.
    """
    outputs: Outputs = {}
    for start in range(0, count, size):
        real = min(size, count - start)
        given = size if fill else real
        rows = slice(start, start + real) if given == real else np.minimum(start + np.arange(size), count - 1)
        for name, part in run(rows).items():
            axis = axes.get(name, 0)
            shape = (len(part),) if isinstance(part, list) else np.shape(part)
            if axis is None or len(shape) <= axis or shape[axis] % given:
                raise _cannot_join(name, size, count, fill)
            width = shape[axis] // given  # An output can have several adjacent entries for each sample.
            if isinstance(part, list):
                outputs.setdefault(name, []).extend(part[: real * width])
                continue
            whole, before = (*shape[:axis], count * width, *shape[axis + 1 :]), (slice(None),) * axis
            if name not in outputs:
                outputs[name] = np.empty(whole, part.dtype)
            if outputs[name].shape != whole:
                raise _cannot_join(name, size, count, fill)
            outputs[name][*before, start * width : (start + real) * width] = part[*before, : real * width]
    if not outputs:
        raise DataError(f"This graph takes batches of {size} only. Give it {size} rows, not {count}.")
    return outputs


def _cannot_join(name: str, size: int, count: int, fixed: bool) -> DataError:
    rule = f"This graph takes batches of {size} only" if fixed else f"The rows run {size} at a time"
    return DataError(
        f"{rule}, and its outputs cannot be joined: '{name}' has no equal share for each sample. Give it "
        f"{size} rows, not {count}."
    )


def joined(batches: list[Outputs], axes: Axes) -> Outputs:
    """An output without samples gives a list by batch, and one whose other sizes vary a list by sample."""
    if not batches:
        raise DataError("The data is empty: it gave no batch.")
    return {name: _join([batch[name] for batch in batches], axes.get(name)) for name in batches[0]}


def _join(parts: list[Any], axis: int | None) -> Any:
    if axis is None:
        return parts
    if isinstance(parts[0], list):
        return [entry for part in parts for entry in part]
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
        return [sample for part in parts for sample in np.moveaxis(part, axis, 0)]
    return np.concatenate(parts, axis)
