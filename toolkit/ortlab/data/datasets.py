"""Cuts torch's and Hugging Face's data sets, which give one sample at a time, into batches."""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ortlab.base.arrays import Array, as_array
from ortlab.base.errors import DataError
from ortlab.data.encoder import Feeds
from ortlab.data.items import split_item

if TYPE_CHECKING:
    from ortlab.inference.forward import Forward

Sample = tuple[Mapping[str, Any], Any]
_IGNORED = -100  # The label of padding, as in torch and transformers.


def is_dataset(data: Any) -> bool:
    """Whether it is one of theirs, or has only `__len__` and `__getitem__`, as torch allows."""
    kinds = [
        getattr(sys.modules[module], name)
        for module, name in (("torch.utils.data", "Dataset"), ("datasets", "IterableDataset"))
        if hasattr(sys.modules.get(module), name)
    ]
    if isinstance(data, tuple(kinds)):
        return True
    indexed = _is_indexed(data) and not isinstance(data, Sequence | Mapping) and not hasattr(data, "dtype")
    return indexed and (hasattr(data, "column_names") or not isinstance(data, Iterable))


def _is_indexed(data: Any) -> bool:
    streams = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not streams


class Samples:
    """`outputs` are those that take a target."""

    def __init__(self, forward: "Forward", dataset: Any, outputs: Collection[str]) -> None:
        self._forward, self._encoder = forward, forward.encoder
        self._dataset, self._outputs = dataset, outputs
        self.count = len(dataset) if _is_indexed(dataset) else None
        self._padding_tried = False

    def groups(self, size: int, order: Array | None = None) -> Iterator[list[Any]]:
        """The items, `size` at a time."""
        dataset = self._dataset
        if self.count is None:
            stream = iter(dataset)
            while group := list(map(_copied, itertools.islice(stream, size))):
                yield group
            return
        order = np.arange(self.count) if order is None else order
        for start in range(0, self.count, size):
            rows = order[start : start + size].tolist()
            if getattr(dataset, "__getitems__", None):
                yield dataset.__getitems__(rows)
            else:
                yield [_copied(dataset[row]) for row in rows]

    def is_batch(self, item: Any) -> bool:
        """Some data sets give whole batches. Those have all the axes that the graph takes."""
        inputs, _ = self._sample(item)
        for name, given in inputs.items():
            if name in self._encoder.axes and (declared := self._encoder.ports[name].shape) is not None:
                return as_array(given, f"The input '{name}'").ndim == len(declared)
        return False

    def collate(self, group: list[Any]) -> tuple[Feeds, Any]:
        samples, encoder = list(map(self._sample, group)), self._encoder
        inputs = dict(samples[0][0])
        if padded := self._needs_padding(samples):
            samples = [
                ({"attention_mask": np.ones(len(each["input_ids"]), int), **each}, t) for each, t in samples
            ]
        for name in samples[0][0]:
            if name in encoder.axes or name not in encoder.ports:
                parts = [as_array(each[name], f"The input '{name}'") for each, _ in samples]
                parts = _pad(parts, _IGNORED if name == "labels" else 0) if padded else parts
                inputs[name] = _stack(parts, encoder.axes.get(name, 0), f"The input '{name}'")
        if padded and encoder.causal and samples[0][1] is None and self._outputs:
            return inputs, np.where(inputs["attention_mask"], inputs["input_ids"], _IGNORED)
        if padded and not self._padding_tried and not encoder.causal:
            self._try_padding(inputs, [len(each["input_ids"]) for each, _ in samples])
        axis = min((self._forward.output_axes.get(name) or 0 for name in self._outputs), default=0)

        def by_token(parts: list[Array]) -> bool:
            lengths = [(len(each["input_ids"]),) for each, _ in samples]
            return [part.shape for part in parts] == lengths and parts[0].dtype.kind in "iu"

        def stacked(given: list[Any]) -> Array:
            parts = [as_array(part, "The target") for part in given]
            return _stack(_pad(parts, _IGNORED) if padded and by_token(parts) else parts, axis, "The target")

        return inputs, _zipped(stacked, [target for _, target in samples])

    def _sample(self, item: Any) -> Sample:
        pair = item if isinstance(item, tuple | list | Mapping) else (item,)
        inputs, target = split_item(pair, self._encoder, self._outputs, "a sample")
        ports = self._encoder.ports
        if "input_ids" in ports and not isinstance(inputs, tuple | Mapping):
            inputs = {"input_ids": inputs}
        if not isinstance(inputs, Mapping) or "input_ids" not in inputs:  # Others are completed by the batch.
            inputs = self._encoder.by_name(inputs)
        return inputs, target if self._outputs else None

    def _needs_padding(self, samples: list[Sample]) -> bool:
        hidden = "attention_mask" in self._encoder.ports or self._encoder.causal
        shapes = {np.shape(each.get("input_ids", ())) for each, _ in samples} if hidden else set()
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
        for long, right in zip(
            *(self._forward.run(feeds).values() for feeds in (padded, short)), strict=True
        ):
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


def _stack(parts: list[Array], axis: int, what: str) -> Array:
    if other := next((part.shape for part in parts if part.shape != parts[0].shape), None):
        raise DataError(
            f"{what} has shape {list(parts[0].shape)} in one sample and {list(other)} in another. Pad or "
            "resize them, or pass a DataLoader with a collator."
        )
    return np.stack(parts, min(axis, parts[0].ndim))


def _zipped(join: Callable[[list[Any]], Array], targets: list[Any]) -> Any:
    first = targets[0]
    if isinstance(first, Mapping):
        return {name: join([target[name] for target in targets]) for name in first}
    if isinstance(first, tuple):
        return tuple(join(list(parts)) for parts in zip(*targets, strict=True))
    return None if first is None else join(targets)
