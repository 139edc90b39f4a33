"""Prepares a caller's inputs and checks them against a graph's, before the runtime sees them."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from ortlab.base.arrays import as_array, numbers, surely_finite, texts
from ortlab.base.errors import DataError, listing, suggestion, warn
from ortlab.data import frames, language
from ortlab.data.preprocessor import Preparation, Preprocessor
from ortlab.data.roles import Roles
from ortlab.data.rows import SampleList
from ortlab.graph.signature import Array, Port, shape_text, working_type

Feeds = dict[str, Array]
Sizes = tuple[int, ...]
LABEL_KEYS = ("labels", "label", "label_ids", "target")
_TOKENIZER_KEYS = frozenset(
    "attention_mask token_type_ids offset_mapping special_tokens_mask length overflow_to_sample_mapping "
    "overflowing_tokens num_truncated_tokens".split()
)


class Encoder:
    """Training computes in float32, and takes no NaN, infinity or empty batch.

    `axes` has each input's sample axis, or None for one that goes to every batch whole. Where a method
    takes `learn`, that lets a frame give its column names to `preprocessor`.
    """

    def __init__(
        self,
        ports: list[Port],
        only_batch: int | None,
        for_training: bool = True,
        axes: Mapping[str, int | None] | None = None,
        preprocessor: Preprocessor | None = None,
        roles: Roles | None = None,
    ) -> None:
        self.only_batch, self._for_training = only_batch, for_training
        self.preprocessor = Preprocessor() if preprocessor is None else preprocessor
        self.roles = roles or Roles()
        self.causal = False  # Whether the loss says that this is a language model.
        self.ports = {
            port.name: port._replace(dtype=working_type(port.dtype)) if for_training else port
            for port in ports
        }
        self._types = {name: port.numpy_type for name, port in self.ports.items() if port.dtype}
        self._fixed = {
            name: [(axis, dim) for axis, dim in enumerate(port.shape or ()) if isinstance(dim, int)]
            for name, port in self.ports.items()
        }
        if axes is None:
            axes = {
                port.name: 0
                for port in ports
                if port.shape is None
                or (port.shape and not isinstance(port.shape[0], int))
                or port.shape[:1] == (only_batch,)
            }
        self.axes = {name: axis for name in self._types if (axis := axes.get(name)) is not None}
        plain = [
            (at, name, self._types[name], len(port.shape))
            for at, (name, port) in enumerate(self.ports.items())
            if port.dtype and port.dtype != TensorProto.STRING and port.shape is not None
        ]
        self._plain = plain if len(plain) == len(self.ports) else None

    def clean(self, inputs: Any, any_length: bool = False, learn: bool = False) -> Feeds:
        """With `any_length`, the inputs are a data set that is yet to be cut into batches."""
        feeds = {
            name: self.clean_one(name, given, any_length, learn)
            for name, given in self.by_name(inputs).items()
        }
        if len(feeds) > 1:
            self.check_lengths({name: feeds[name].shape for name in self.axes}, any_length)
        return feeds

    def rows(self, feeds: Feeds) -> int:
        for name, axis in self.axes.items():
            if feeds[name].ndim > axis:
                return int(feeds[name].shape[axis])
        return 1

    def take(self, feeds: Feeds, rows: slice | Array) -> Feeds:
        cut = {name: feeds[name][*[slice(None)] * axis, rows] for name, axis in self.axes.items()}
        return feeds | {name: np.ascontiguousarray(array) for name, array in cut.items()}

    def preparation_for(self, inputs: Any, learn: bool = False) -> Preparation | None:
        """What turns `inputs` into arrays, if they are raw. With `learn`, the model records it."""
        if isinstance(inputs, SampleList) and inputs.preparation is not None:
            if learn:
                self.preprocessor.preparation = inputs.preparation
            return inputs.preparation
        preparation = self.preprocessor.preparation
        return preparation if preparation is not None and preparation.accepts(inputs) else None

    def is_raw(self, inputs: Any) -> bool:
        """Whether `inputs` are samples that stay as they are until a batch is taken."""
        preparation = self.preparation_for(inputs)
        return preparation is not None and preparation.per_batch

    def as_they_are(self, inputs: Any) -> Feeds | None:
        """`inputs` as feeds, if they are valid arrays that need no conversion. Sizes are not checked."""
        if type(inputs) is np.ndarray:
            inputs = (inputs,)
        if self._plain is None or type(inputs) not in (tuple, dict) or len(inputs) != len(self._plain):
            return None
        feeds = {}
        for at, name, dtype, rank in self._plain:
            given = inputs[at] if type(inputs) is tuple else inputs.get(name)
            if type(given) is not np.ndarray or given.dtype != dtype or given.ndim != rank:
                return None
            if not given.flags.carray or (self._for_training and not surely_finite(given)):
                return None
            feeds[name] = given
        return feeds

    def by_name(self, inputs: Any) -> Mapping[str, Any]:
        """Each of the graph's inputs: prepared if it was raw, but not yet converted or checked."""
        if (preparation := self.preparation_for(inputs)) is not None:
            samples = preparation.samples(inputs) if preparation.per_batch else inputs
            inputs = preparation(samples.items if isinstance(samples, SampleList) else samples)
        names, inputs = list(self.ports), language.completed(inputs, self.ports, self.causal)
        if frames.is_frame(inputs) and self._takes_columns(inputs):
            return frames.column_for_each(inputs, names)
        if isinstance(inputs, Mapping):
            return self._from_mapping(inputs, names)
        first = inputs[0] if isinstance(inputs, list) and inputs else inputs
        if isinstance(first, str | os.PathLike) and self._plain is not None:
            raise DataError(
                f"The inputs must hold numbers, not {first!r:.40}: the model has no record of how texts or "
                "pictures become its inputs. Load it with its folder, or give it data with ortlab.read_data."
            )
        # A DataLoader turns tuples into lists.
        several = isinstance(inputs, tuple) or (isinstance(inputs, list) and len(names) != 1)
        given = inputs if several else (inputs,)
        if len(given) != len(names):
            lack = f" The input {listing(names[len(given) :])} is missing." if len(given) < len(names) else ""
            raise DataError(
                f"The model takes {len(names)} input(s), {listing(names)}, but got {len(given)}.{lack}"
            )
        return dict(zip(names, given, strict=True))

    def _takes_columns(self, frame: Any) -> bool:
        """scikit-learn's models can take a column as each input."""
        if len(self.ports) != 1:
            return bool(self.ports)
        ((name, port),) = self.ports.items()
        narrow = port.shape is not None and port.shape[1:] in ((), (1,))
        return narrow and name in map(frames.spelled_as_input, frames.names_of(frame))

    def _from_mapping(self, inputs: Mapping[str, Any], names: list[str]) -> Mapping[str, Any]:
        if any(name not in self.ports for name in inputs):
            inputs = dict(self._by_path(inputs, ""))
        spare = {*LABEL_KEYS, *(_TOKENIZER_KEYS if "input_ids" in self.ports else ())}
        if unknown := [name for name in inputs if name not in self.ports and name not in spare]:
            raise DataError(f"The model has no input {unknown[0]!r}. {suggestion(str(unknown[0]), names)}")
        if "token_type_ids" in self.ports and "token_type_ids" not in inputs and "input_ids" in inputs:
            shape = as_array(inputs["input_ids"], "The input 'input_ids'").shape
            inputs = {**inputs, "token_type_ids": np.zeros(shape, np.int64)}  # As transformers' models do.
        if missing := [name for name in names if name not in inputs]:
            raise DataError(f"The input {listing(missing)} is missing. The model takes {listing(names)}.")
        return {name: inputs[name] for name in names}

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

    def clean_one(self, name: str, given: Any, any_length: bool, learn: bool = False) -> Any:
        if name not in self._types:
            return given  # A sequence or a map, which the runtime checks.
        array = self.converted(name, self.without_frame(name, given, learn))
        self.check_shape(name, array.shape, any_length)
        return array

    def without_frame(self, name: str, given: Any, learn: bool) -> Any:
        """A DataFrame as an array, with its columns in the order of training. All else stays as it is."""
        if not frames.is_frame(given):
            return given
        frame, shape = frames.aligned(given, name, self.preprocessor, learn), self.ports[name].shape or ()
        if len(shape) == 2 and isinstance(shape[1], int) and 1 != frame.shape[1] != shape[1]:
            raise DataError(
                f"The input '{name}' has shape {list(frame.shape)}, but the model takes {shape_text(shape)}. "
                f"The frame's columns are {listing(frames.names_of(frame), 20)}."
            )
        values = frames.frame_values(
            frame, self._types[name], self.preprocessor, learn, self._for_training, name in self.roles.imputed
        )
        return values[:, 0] if len(shape) == 1 and values.shape[1:] == (1,) else values

    def converted(self, name: str, given: Any) -> Array:
        """The checked values of an input or of some of its rows, in the graph's type."""
        what = f"The input '{name}'"
        if self.ports[name].dtype == TensorProto.STRING:
            array = texts(given, what)
        else:
            array = numbers(given, self._types[name], what, self._for_training, name in self.roles.imputed)
        if name in self.roles.tokens and array.size and array.dtype.kind in "if" and array.min() < 0:
            warn(
                f"{what} holds a negative token id, which the runtime counts from the end of the table. Pad "
                "with the tokenizer's own id; -100 is for labels only."
            )
        return self.cast(name, array)

    def cast(self, name: str, array: Array) -> Array:
        """`converted`, for values that have passed it before."""
        if array.dtype != (dtype := self._types[name]) or not array.flags.carray:
            array = np.require(array, dtype, ("C", "A"))
        if array.ndim == 1 and (shape := self.ports[name].shape) and shape[1:] == (1,):
            return array[:, None]
        return array

    def check_shape(self, name: str, shape: Sizes, any_length: bool) -> None:
        port, samples = self.ports[name], self.axes.get(name)
        if self._for_training and samples is not None and shape[samples : samples + 1] == (0,):
            raise DataError(f"The input '{name}' is empty: it has shape {list(shape)}.")
        if port.shape is None:
            return
        if len(shape) == 1 and port.shape[1:] == (1,):
            shape = (*shape, 1)
        if not self._fits(name, shape, samples if any_length else None):
            raise DataError(
                f"The input '{name}' has shape {list(shape)}, but the model takes "
                f"{shape_text(port.shape)}.{self._hint(name, shape)}"
            )

    def _fits(self, name: str, shape: Sizes, free: int | None) -> bool:
        return len(shape) == len(self.ports[name].shape or ()) and all(
            shape[axis] == dim for axis, dim in self._fixed[name] if axis != free
        )

    def _hint(self, name: str, shape: Sizes) -> str:
        def fits(*sizes: int) -> bool:
            return self._fits(name, sizes, self.axes.get(name))

        if fits(*shape):
            return f" This graph works only at the batch size that it was exported with, {self.only_batch}."
        if self.axes.get(name):
            return f" Its samples lie along axis {self.axes[name]}."
        if len(shape) > 2 and fits(shape[0], shape[-1], *shape[1:-1]):
            return " It looks channels-last: use np.moveaxis(x, -1, 1)."
        if len(shape) > 2 and fits(shape[0], *shape[2:], shape[1]):
            return " It looks channels-first, and the model is channels-last: use np.moveaxis(x, 1, -1)."
        if len(shape) > 1 and (self.ports[name].shape or ())[1:2] == (1,) and fits(shape[0], 1, *shape[1:]):
            return " Add a channel axis: x[:, None]."
        return " For one sample, add a batch axis: x[None]." if fits(1, *shape) else ""

    def check_lengths(self, shapes: Mapping[str, Sizes], any_length: bool) -> None:
        first: dict[object, tuple[str, int]] = {}
        for name, axis in self.axes.items():
            if len(shapes[name]) <= axis:
                continue
            # Within one batch, only dimensions that the file gives one name must agree.
            declared = self.ports[name].shape
            dim = "rows" if any_length else declared and declared[axis]
            other, rows = first.setdefault(dim or name, (name, shapes[name][axis]))
            if shapes[name][axis] != rows:
                raise DataError(
                    f"The inputs have unequal lengths: '{other}' has {rows} rows, and '{name}' has "
                    f"{shapes[name][axis]}."
                )
