"""The names that public signatures use for their types. The text under each goes into the reference."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy.typing

from ortlab.base.files import PathLike

if TYPE_CHECKING:
    from onnx import ModelProto


class Shaped(Protocol):
    """Any array with a `shape`, such as a SciPy sparse matrix or an HDF5 data set."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Dataset(Protocol):
    """Samples by index, as a torch or Hugging Face `Dataset` gives them."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class OnnxBlock(Protocol):
    """A block from `onnxruntime.training.onnxblock`, which only the training wheel has."""

    build: Callable[..., object]


class Streamer(Protocol):
    """An object with `put(tokens)` and `end()`, such as a `TextStreamer` from `transformers`."""

    def put(self, tokens: "Array", /) -> object: ...

    def end(self) -> object: ...


Array: TypeAlias = numpy.typing.NDArray[Any]
"""A NumPy array."""

ArrayLike: TypeAlias = numpy.typing.ArrayLike | Shaped
"""An array from NumPy, SciPy, torch or pandas, a nested list, or a number."""

Inputs: TypeAlias = "ArrayLike | tuple[Inputs, ...] | Mapping[str, Inputs]"
"""What a model reads: one array or DataFrame, a tuple in the graph's order, or a dict by input name."""

Targets: TypeAlias = ArrayLike | tuple[ArrayLike, ...] | Mapping[str, ArrayLike]
"""The right answers: an array of numbers or of text labels, or a dict of those by output name."""

Data: TypeAlias = "tuple[Inputs, ...] | Mapping[str, Inputs] | Dataset | Iterable[object]"
"""A pair `(inputs, target)` of whole arrays, a dict of whole arrays with `labels`, a `Dataset`, or any
iterable of batches, such as a `DataLoader`."""

# The graph decides which it is. Without Any, a type checker would have every caller test for each.
Outputs: TypeAlias = Array | dict[str, Array] | Any
"""What a model returns: one array, or a dict by output name if it has several."""

ModelSource: TypeAlias = "PathLike | bytes | ModelProto"
"""An ONNX file's path, its bytes, or an `onnx.ModelProto`."""

Rate: TypeAlias = float | Callable[[int], float]
"""A learning rate: a number, a schedule, or any function of the number of updates made so far."""

Rates: TypeAlias = Rate | Mapping[str, Rate]
"""One `Rate`, or a dict of them by glob over weight names. The first glob that matches wins."""

# `update` only ever sees its own weight's number, which a type checker cannot know.
Decay: TypeAlias = float | Any
"""A weight decay: one number, or a dict of numbers by glob over weight names."""

Metric: TypeAlias = Callable[[Array, Any], float]
"""A function `(output, target)` of NumPy arrays that returns one number."""

Metrics: TypeAlias = Metric | str | Sequence[Metric | str] | Mapping[str, Metric]
"""One `Metric`, a list of them, or a dict of them by the name to report."""

Backward: TypeAlias = Callable[..., ArrayLike | tuple[ArrayLike | None, ...]]
"""A function `(grad, *inputs)` that returns the input's gradient, or a tuple with one for each input."""

Setting: TypeAlias = Any
"""The value of a keyword argument. The call's description says what each keyword takes."""

TensorTree: TypeAlias = Any
"""What a torch module takes or returns: tensors and plain values, in any nesting of dicts, lists, tuples and
dataclasses."""
