"""A model as plain data, for `pickle`."""

from typing import Any

from onnx import ModelProto

from ortlab.model.contents import Contents
from ortlab.model.state import ModelState
from ortlab.model.tensor import Tensor


def reduced(make: type, core: ModelState) -> tuple[Any, ...]:
    """What `__reduce__` returns. External data is read in, so the pickle needs no other file."""
    with core.lock:
        for tensor in core.contents.tensors:
            tensor.read()
        graph = core.contents.without_floats.SerializeToString()
        tensors = [tensor.copy() for tensor in core.contents.tensors]
        return _restored, (make, graph, tensors, core.trainable, core.head, core.preprocessor.copy())


def _restored(
    make: type,
    graph: bytes,
    tensors: list[Tensor],
    trainable: frozenset[str],
    head: frozenset[str],
    preprocessor: Any,
) -> Any:
    for tensor in tensors:  # Pickle's protocol 5 can hand over memory that is shared or read-only.
        tensor.array = tensor.array.copy()
    core = ModelState(Contents(ModelProto.FromString(graph), tensors), trainable)
    core.head = head
    core.preprocessor.restore(preprocessor)
    return make(core)
