"""Checks a caller's inputs against a graph's, before the runtime sees them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from ortlab.arrays import numbers, texts
from ortlab.errors import DataError, listing, suggestion
from ortlab.graph.signature import Array, Port, shape_text, working_type

Feeds = dict[str, Array]


class Signature:
    def __init__(self, ports: list[Port], only_batch: int | None, for_training: bool = True) -> None:
        """Training computes in float32, and takes no NaN, infinity or empty batch."""
        self.only_batch, self._for_training = only_batch, for_training
        self.ports = {
            port.name: port._replace(dtype=working_type(port.dtype)) if for_training else port
            for port in ports
        }
        self._types = {name: port.numpy_type for name, port in self.ports.items() if port.dtype}
        self._fixed = {
            name: [(axis, dim) for axis, dim in enumerate(port.shape or ()) if isinstance(dim, int)]
            for name, port in self.ports.items()
        }
        # The inputs that have a row for each sample. The others go to every batch whole.
        self.batched = [
            name
            for name, port in self.ports.items()
            if port.dtype
            and port.shape != ()
            and (not port.shape or not isinstance(port.shape[0], int) or port.shape[0] == self.only_batch)
        ]

    def clean(self, inputs: Any, any_length: bool = False) -> Feeds:
        """With `any_length`, the inputs are a data set that is yet to be cut into batches."""
        feeds = {
            name: self.clean_one(name, given, any_length) for name, given in self.by_name(inputs).items()
        }
        if len(feeds) > 1:
            self._check_lengths(feeds, any_length)
        return feeds

    def rows(self, feeds: Feeds) -> int:
        return next((len(feeds[name]) for name in self.batched if feeds[name].ndim), 1)

    def take(self, feeds: Feeds, rows: slice | Array) -> Feeds:
        return {name: array[rows] if name in self.batched else array for name, array in feeds.items()}

    def by_name(self, inputs: Any) -> Mapping[str, Any]:
        names = list(self.ports)
        if hasattr(inputs, "columns") and len(names) > 1:  # scikit-learn models can take a column each.
            inputs = {str(name): inputs[[name]] for name in inputs.columns}
        if isinstance(inputs, Mapping):
            if any(name not in self.ports for name in inputs):
                inputs = dict(self._by_path(inputs, ""))
            if unknown := [name for name in inputs if name not in self.ports]:
                raise DataError(
                    f"The model has no input {unknown[0]!r}. {suggestion(str(unknown[0]), names)}"
                )
            if missing := [name for name in names if name not in inputs]:
                raise DataError(f"The input {listing(missing)} is missing. The model takes {listing(names)}.")
            return {name: inputs[name] for name in names}
        # A DataLoader turns tuples into lists.
        several = isinstance(inputs, tuple) or (isinstance(inputs, list) and len(names) != 1)
        given = inputs if several else (inputs,)
        if len(given) != len(names):
            lack = f" The input {listing(names[len(given) :])} is missing." if len(given) < len(names) else ""
            raise DataError(
                f"The model takes {len(names)} input(s), {listing(names)}, but got {len(given)}.{lack}"
            )
        return dict(zip(names, given, strict=True))

    def _by_path(self, item: Any, path: str) -> Iterator[tuple[str, Any]]:
        """A model from torch names its nested inputs by their path, such as `batch.image`."""
        if not isinstance(item, Mapping | tuple | list) or (
            path and not any(name.startswith(f"{path}.") for name in self.ports)
        ):
            yield path, item
            return
        parts = (
            item._asdict()
            if hasattr(item, "_asdict")
            else item
            if isinstance(item, Mapping)
            else dict(enumerate(item))
        )
        for key, part in parts.items():
            yield from self._by_path(part, f"{path}.{key}" if path else str(key))

    def clean_one(self, name: str, given: Any, any_length: bool) -> Any:
        port = self.ports[name]
        if not port.dtype:
            return given  # A sequence or a map, which the runtime checks.
        what = f"The input '{port.name}'"
        array = (
            texts(given, what)
            if port.dtype == TensorProto.STRING
            else numbers(given, self._types[port.name], what, self._for_training)
        )
        if array.shape[:1] == (0,) and name in self.batched and self._for_training:
            raise DataError(f"{what} is empty: it has shape {list(array.shape)}.")
        if port.shape is None:
            return array
        if array.ndim == 1 and port.shape[1:] == (1,):
            array = array[:, None]
        skip = any_length and port.name in self.batched
        if array.ndim != len(port.shape) or any(
            array.shape[axis] != dim for axis, dim in self._fixed[port.name] if axis or not skip
        ):
            raise DataError(
                f"{what} has shape {list(array.shape)}, but the model takes "
                f"{shape_text(port.shape)}.{self._hint(port, array)}"
            )
        return array

    def _hint(self, port: Port, array: Array) -> str:
        def fits(shape: tuple[int, ...]) -> bool:
            return len(shape) == len(port.shape or ()) and all(
                shape[axis] == dim for axis, dim in self._fixed[port.name] if axis
            )

        if fits(array.shape):
            return f" This graph works only at the batch size that it was exported with, {self.only_batch}."
        if array.ndim > 2 and fits(np.moveaxis(array, -1, 1).shape):
            return " It looks channels-last: use np.moveaxis(x, -1, 1)."
        if array.ndim > 2 and fits(np.moveaxis(array, 1, -1).shape):
            return " It looks channels-first, and the model is channels-last: use np.moveaxis(x, 1, -1)."
        if array.ndim > 1 and (port.shape or ())[1:2] == (1,) and fits(array[:, None].shape):
            return " Add a channel axis: x[:, None]."
        return " For one sample, add a batch axis: x[None]." if fits((1, *array.shape)) else ""

    def _check_lengths(self, feeds: Feeds, any_length: bool) -> None:
        first: dict[object, str] = {}
        for name in self.batched:
            # Within one batch, only dimensions that the file gives one name must agree.
            dim = "rows" if any_length else (self.ports[name].shape or [None])[0]
            other = first.setdefault(dim or name, name)
            if feeds[name].shape[:1] != feeds[other].shape[:1]:
                raise DataError(
                    f"The inputs have unequal lengths: '{other}' has {len(feeds[other])} rows, and '{name}' "
                    f"has {len(feeds[name])}."
                )
