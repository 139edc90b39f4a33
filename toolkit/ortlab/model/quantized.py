"""Weights that are stored as integers. They stay in the graph, and are decoded only on request."""

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from onnx import numpy_helper

from ortlab.analysis.quantization import Encoding, Quantization, Weight
from ortlab.autodiff import quantized_ops
from ortlab.base.errors import ModelError, listing
from ortlab.graph.external import External
from ortlab.graph.signature import Array
from ortlab.model.tensor import Tensor

if TYPE_CHECKING:
    from ortlab.model.contents import Contents

STORED_AS_INTEGERS = (
    "it is stored as integers. Give it an adapter with add_lora, or open the file with dequantize=True"
)
_FOUND = weakref.WeakKeyDictionary["Contents", list["QuantizedTensor"]]()


class QuantizedTensor(Tensor):
    """`array` is decoded anew each time, so changing it changes nothing."""

    def __init__(self, weight: Weight, read: Callable[[str], Array]) -> None:
        nothing = np.zeros(0, np.float32)
        super().__init__(weight.name, weight.encoding.codes, "weight", STORED_AS_INTEGERS, nothing)
        self.shape, self.size = weight.shape, int(np.prod(weight.shape))
        self.encoding, self.products, self._read = weight.encoding, weight.products, read

    @property  # type: ignore[misc]
    def array(self) -> Array:
        return decoded(self.encoding, self._read)


def quantized_tensors(contents: "Contents") -> list[QuantizedTensor]:
    """They are not among `contents.tensors`, which are the float ones."""
    if contents not in _FOUND:
        _FOUND[contents] = _found(contents)
    return _FOUND[contents]


def _found(contents: "Contents") -> list[QuantizedTensor]:
    if not any(node.op in quantized_ops.ALL for node in contents.uses.nodes):
        return []
    graph = Quantization(contents.without_weights, contents.uses)
    floats = {tensor.initializer: tensor for tensor in contents.tensors}
    read = reader(graph, lambda name: floats[name].array if name in floats else None, contents.unread)
    return [QuantizedTensor(weight, read) for weight in graph.weights()]


def note(contents: "Contents") -> list[str]:
    """What a diagnosis says of a quantized model."""
    ops = sorted({node.op for node in contents.uses.nodes} & quantized_ops.ALL)
    if not ops:
        return []
    text = f"This model is quantized ({listing(ops)}). Rounding passes the gradient straight through."
    if weights := quantized_tensors(contents):
        text += (
            f" Weights that are stored as integers cannot learn: {listing(each.name for each in weights)}. "
            "Give them adapters with add_lora, or open the file with dequantize=True."
        )
    return [text]


def reader(
    graph: Quantization, floats: Callable[[str], Array | None], unread: Mapping[str, External]
) -> Callable[[str], Array]:
    """Gives any stored tensor by name."""

    def read(name: str) -> Array:
        if name not in graph.stored and (reshape := graph.producer(name)):
            data, shape = map(read, reshape.input)
            return data.reshape([size or data.shape[at] for at, size in enumerate(shape.tolist())])
        if (array := floats(name)) is not None:
            return array
        tensor = graph.stored[name]
        if name in unread:
            tensor = type(tensor)(
                dims=tensor.dims, data_type=tensor.data_type, raw_data=unread[name].raw().tobytes()
            )
        return numpy_helper.to_array(tensor)

    return read


def decoded(encoding: Encoding, read: Callable[[str], Array]) -> Array:
    """The float32 tensor that the codes stand for."""
    if encoding.unknown:
        raise ModelError(
            f"The weight '{encoding.codes}' cannot be decoded: with its attribute '{encoding.unknown}', its "
            "bytes are not in the plain layout. Quantize the float model again without that option."
        )
    try:
        return np.asarray(_decoded(encoding, read), np.float32, order="C")
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise ModelError(f"The scales of '{encoding.codes}' do not fit its shape: {error}") from error


def _decoded(encoding: Encoding, read: Callable[[str], Array]) -> Array:
    codes, scale = read(encoding.codes), np.ones((), np.float32)
    for name in encoding.scales:
        scale = scale * read(name).astype(np.float32)
    zero = (
        read(encoding.zero)
        if encoding.zero
        else np.array(encoding.bits and 2 ** (encoding.bits - 1), np.float32)
    )
    if encoding.matrix:
        inputs, outputs = encoding.matrix
        codes, scale = codes.reshape(outputs, -1), np.reshape(scale, (outputs, -1))
        zero = zero.reshape(outputs, -1) if encoding.zero else zero
    if encoding.bits:
        codes = _unpacked(codes, encoding.bits)
        zero = _unpacked(zero, encoding.bits) if zero.dtype == np.uint8 else zero
    if encoding.matrix:
        codes = codes[:, :inputs]

    def spread(values: Array) -> Array:
        if values.size == 1:
            return values.reshape(())
        if encoding.block:
            blocks = np.arange(codes.shape[encoding.axis]) // encoding.block
            return values.take(read(encoding.groups)[:inputs] if encoding.groups else blocks, encoding.axis)
        if values.ndim == 1:
            return values.reshape([-1 if at == encoding.axis % codes.ndim else 1 for at in range(codes.ndim)])
        # An LSTM has a scale for each direction and gate.
        return values[:, None] if encoding.axis == 0 and values.ndim == 2 else values

    real = (codes.astype(np.float32) - spread(np.asarray(zero).astype(np.float32))) * spread(
        np.asarray(scale)
    )
    return real.T if encoding.matrix else real


def _unpacked(packed: Array, bits: int) -> Array:
    """The first code of a byte is in its lowest bits."""
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1)
