"""torch's and Hugging Face's data sets, which give one sample at a time, and how samples become a batch."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ortlab.base.arrays import Array, as_array
from ortlab.base.errors import DataError
from ortlab.data.encoder import Encoder, Feeds
from ortlab.data.frames import is_frame
from ortlab.data.items import Example, Wanted, split_item, transposed
from ortlab.data.loader import Indexed, row_numbers
from ortlab.data.rows import EpochSeed, Index, SampleList, as_objects, is_ragged

_IGNORED = -100  # The label of padding, as in torch and transformers.
_FRAME_FORMATS = ("pandas", "polars", "arrow")


def is_dataset(data: Any) -> bool:
    """Whether it is one of theirs, or has only `__len__` and `__getitem__`, as torch allows."""
    kinds = [
        getattr(sys.modules[module], name)
        for module, name in (("torch.utils.data", "Dataset"), ("datasets", "IterableDataset"))
        if hasattr(sys.modules.get(module), name)
    ]
    if isinstance(data, tuple(kinds)):
        return True
    if is_frame(data):
        return False
    indexed = (
        _is_indexed(data)
        and not isinstance(data, Sequence | Mapping | SampleList)
        and not hasattr(data, "dtype")
    )
    return indexed and (hasattr(data, "column_names") or not isinstance(data, Iterable))


def _is_indexed(data: Any) -> bool:
    streams = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not streams


def open_dataset(dataset: Any) -> Indexed | Iterable[Any]:
    """In the form that a `Loader` reads."""
    return _IndexedDataset(dataset) if _is_indexed(dataset) else _StreamedDataset(dataset)


class _IndexedDataset(Indexed):
    def __init__(self, dataset: Any) -> None:
        self.dataset, self._count = dataset, len(dataset)
        formatted = getattr(dataset, "format", None)
        self._gives_frames = isinstance(formatted, dict) and formatted.get("type") in _FRAME_FORMATS

    def __len__(self) -> int:
        return self._count

    def take(self, rows: Index, seed: EpochSeed | None = None) -> list[Any]:
        dataset, numbers = self.dataset, row_numbers(rows).tolist()
        if self._gives_frames:
            return _rows_of_frame(dataset[numbers])
        if getattr(dataset, "__getitems__", None):
            return list(dataset.__getitems__(numbers))
        return [_copied(dataset[row]) for row in numbers]


class _StreamedDataset:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        formatted = hasattr(self.dataset, "with_format")
        for item in self.dataset:
            yield from _rows_of_frame(item) if formatted and hasattr(item, "columns") else [_copied(item)]


class Collator:
    """Stacks samples into a batch. `run` gives the graph's outputs, to see whether padding changes them."""

    def __init__(self, encoder: Encoder, wanted: Wanted, run: Callable[[Feeds], Mapping[str, Any]]) -> None:
        self._encoder, self._wanted, self._run = encoder, wanted, run
        self._padding_tried = False
        self._ragged = set[
            Any
        ]()  # Parts of the target that had unequal shapes. They stay lists from then on.

    def is_batch(self, item: Any) -> bool:
        """Some data sets give whole batches. Those have all the axes that the graph takes."""
        if self._raw([item]) is not None:
            return False
        inputs = self._sample(item).inputs
        for name, given in self._by_name(inputs[0] if self._wanted.pairs else inputs).items():
            if name in self._encoder.axes and (declared := self._encoder.ports[name].shape) is not None:
                return as_array(given, f"The input '{name}'").ndim == len(declared)
        return False

    def collate(self, group: list[Any]) -> Example:
        if (raw := self._raw(group)) is not None:
            return raw
        inputs, targets, weights = map(list, zip(*map(self._sample, group), strict=True))
        weight = None if weights[0] is None else _stack(weights, 0, "sample_weight")
        if self._wanted.pairs:
            columns = [self._inputs(list(column))[0] for column in zip(*inputs, strict=True)]
            return Example(tuple(columns), None, weight)
        feeds, lengths = self._inputs(inputs)
        if not self._wanted.outputs:
            return Example(feeds, None, weight)
        if lengths and self._encoder.causal and targets[0] is None:
            return Example(feeds, np.where(feeds["attention_mask"], feeds["input_ids"], _IGNORED), weight)
        return Example(feeds, self._targets(targets, lengths), weight)

    def _sample(self, item: Any) -> Example:
        pair = item if isinstance(item, tuple | list | Mapping) else (item,)
        return split_item(pair, self._encoder, self._wanted, "a sample")

    def _raw(self, group: list[Any]) -> Example | None:
        """The batch as lists, if its samples are texts, pictures or rows that the model knows to prepare."""
        encoder, first = self._encoder, group[0]
        if encoder.preprocessor.preparation is None:
            return None
        if isinstance(first, Mapping | tuple | list):
            example = split_item(transposed(group), encoder, self._wanted, "a sample")
        else:
            example = Example(group)
        return (
            example if encoder.is_raw(example.inputs[0] if self._wanted.pairs else example.inputs) else None
        )

    def _by_name(self, inputs: Any) -> Mapping[str, Any]:
        if "input_ids" in self._encoder.ports and not isinstance(inputs, tuple | Mapping):
            inputs = {"input_ids": inputs}
        tokens = isinstance(inputs, Mapping) and "input_ids" in inputs  # The batch completes the others.
        return inputs if tokens else self._encoder.by_name(inputs)

    def _inputs(self, given: list[Any]) -> tuple[Feeds, list[int]]:
        """Also the length of each text, if they had to be padded."""
        encoder, samples = self._encoder, list(map(self._by_name, given))
        lengths = [len(each["input_ids"]) for each in samples] if self._needs_padding(samples) else []
        if lengths:
            samples = [{"attention_mask": np.ones(len(each["input_ids"]), int), **each} for each in samples]
        feeds = dict(samples[0])
        for name in samples[0]:
            if name in encoder.axes or name not in encoder.ports:
                parts = [as_array(each[name], f"The input '{name}'") for each in samples]
                parts = _pad(parts, _IGNORED if name == "labels" else 0) if lengths else parts
                feeds[name] = _stack(parts, encoder.axes.get(name, 0), f"The input '{name}'")
        if lengths and not self._padding_tried and not encoder.causal:
            self._try_padding(feeds, lengths)
        return feeds, lengths

    def _targets(self, targets: list[Any], lengths: list[int]) -> Any:
        first, wanted = targets[0], self._wanted
        if isinstance(first, Mapping) and wanted.ragged and not set(first).issubset(wanted.outputs):
            return as_objects(targets)  # A detector's boxes and labels, say.
        if isinstance(first, Mapping):
            return {name: self._target(name, [each[name] for each in targets], lengths) for name in first}
        if isinstance(first, tuple):
            columns = enumerate(zip(*targets, strict=True))
            return tuple(self._target(at, list(parts), lengths) for at, parts in columns)
        return None if first is None else self._target(None, targets, lengths)

    def _target(self, key: Any, given: list[Any], lengths: list[int]) -> Array:
        parts = [as_array(part, "The target") for part in given]
        if [part.shape for part in parts] == [(length,) for length in lengths] and parts[
            0
        ].dtype.kind in "iu":
            parts = _pad(parts, _IGNORED)
        names = parts[0].ndim == 1 and any(part.dtype.kind in "UO" for part in parts)  # Several labels each.
        if key in self._ragged or ((self._wanted.ragged or names) and is_ragged(parts)):
            self._ragged.add(key)
            return as_objects(given)
        return _stack(parts, self._wanted.axis, "The target")

    def _needs_padding(self, samples: list[Mapping[str, Any]]) -> bool:
        hidden = "attention_mask" in self._encoder.ports or self._encoder.causal
        shapes = {np.shape(each.get("input_ids", ())) for each in samples} if hidden else set()
        return len(shapes) > 1 and all(len(shape) == 1 for shape in shapes)

    def _try_padding(self, inputs: Feeds, lengths: list[int]) -> None:
        """Some models find a text's end by its pad id, which only the tokenizer knows."""
        encoder, shortest = self._encoder, int(np.argmin(lengths))
        rows = np.full(encoder.only_batch or 1, shortest)
        padded = encoder.take(encoder.clean(inputs, any_length=True), rows)
        short = {
            name: array[:, : lengths[shortest]].copy() if array.shape[1:] == (max(lengths),) else array
            for name, array in padded.items()
        }
        for long, right in zip(*(self._run(feeds).values() for feeds in (padded, short)), strict=True):
            if isinstance(right, np.ndarray) and right.dtype.kind == "f":
                scale = 1e-2 * float(np.abs(right).max(initial=0))
                if not np.allclose(long[tuple(map(slice, right.shape))], right, atol=scale, equal_nan=True):
                    raise DataError(
                        "The texts have unequal lengths, and padding them with id 0 changes this model's "
                        "output. Pad them with the tokenizer, or pass a DataLoader with its collator."
                    )
        self._padding_tried = True


def _copied(item: Any) -> Any:
    """A data set may refill one buffer for each sample."""
    if isinstance(item, Mapping):
        return {key: _copied(part) for key, part in item.items()}
    if isinstance(item, tuple):
        return item._make(map(_copied, item)) if hasattr(item, "_make") else tuple(map(_copied, item))
    if isinstance(item, list):
        return list(map(_copied, item)) if item and hasattr(item[0], "shape") else list(item)
    return as_array(item, "A sample").copy() if hasattr(item, "dtype") else item


def _pad(parts: list[Array], filling: int) -> list[Array]:
    if any(part.ndim != 1 for part in parts):
        return parts
    longest = max(map(len, parts))
    parts = [part.astype(np.int64) if part.dtype.kind == "u" else part for part in parts]
    return [np.pad(part, (0, longest - len(part)), constant_values=filling) for part in parts]


def _stack(given: list[Any], axis: int, what: str) -> Array:
    parts = [as_array(part, what) for part in given]
    if other := next((part.shape for part in parts if part.shape != parts[0].shape), None):
        raise DataError(
            f"{what} has shape {list(parts[0].shape)} in one sample and {list(other)} in another. Pad or "
            "resize them, or pass a DataLoader with a collator."
        )
    return np.stack(parts, min(axis, parts[0].ndim))


def _rows_of_frame(frame: Any) -> list[dict[str, Any]]:
    """A Hugging Face data set in the format of a frame library gives its samples as a frame."""
    import narwhals

    return list(narwhals.from_native(frame, eager_only=True).rows(named=True))
