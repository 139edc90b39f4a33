"""Passes many small tensors to and from a graph as one.

While it loads a graph, the runtime searches the list of inputs and outputs once for every value. With
thousands of weights that takes quadratic time. Copying the small ones costs far less.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from ortlab.graph.signature import Array

MANY = 512
_SMALL = 4096  # Elements.


class Pack:
    """`arrays` are the small ones among those given, if there are many; `flat` holds them end to end."""

    def __init__(self, name: str, given: Mapping[str, Array]) -> None:
        small = {key: a for key, a in given.items() if a.size <= _SMALL and a.dtype == np.float32}
        self.name, self.arrays = f"ortlab~{name}", small if len(small) > MANY else {}
        self._sizes = np.array([array.size for array in self.arrays.values()], np.int64)
        self.flat = np.zeros(self._sizes.sum(), np.float32)
        parts = np.split(self.flat, np.cumsum(self._sizes)[:-1])
        self._pairs = [
            (array, part.reshape(array.shape))
            for array, part in zip(self.arrays.values(), parts, strict=False)
        ]
        # What to bind in place of `given`.
        self.bound = {key: array for key, array in given.items() if key not in self.arrays}
        if self.arrays:
            self.bound[self.name] = self.flat

    def gather(self) -> None:
        for array, part in self._pairs:
            part[...] = array

    def scatter(self) -> None:
        for array, part in self._pairs:
            array[...] = part

    def replace_inputs(self, graph: GraphProto) -> None:
        if not self.arrays:
            return
        self._replace(graph.input)
        parts = [f"{self.name}/{name}" for name in self.arrays]
        graph.initializer.append(numpy_helper.from_array(self._sizes, f"{self.name}~sizes"))
        graph.node.append(helper.make_node("Split", [self.name, f"{self.name}~sizes"], parts))
        for part, (name, array) in zip(parts, self.arrays.items(), strict=True):
            graph.initializer.append(
                numpy_helper.from_array(np.array(array.shape, np.int64), f"{part}~shape")
            )
            graph.node.append(helper.make_node("Reshape", [part, f"{part}~shape"], [name]))

    def replace_outputs(self, graph: GraphProto) -> None:
        if not self.arrays:
            return
        self._replace(graph.output)
        parts = {name: f"{self.name}/{name}" for name in self.arrays}
        graph.initializer.append(numpy_helper.from_array(np.array([-1]), f"{self.name}~flat"))
        graph.node.extend(
            helper.make_node("Reshape", [name, f"{self.name}~flat"], [part]) for name, part in parts.items()
        )
        graph.node.append(helper.make_node("Concat", list(parts.values()), [self.name], axis=0))

    def _replace(self, ports: Any) -> None:
        kept = [port for port in ports if port.name not in self.arrays]
        del ports[:]
        ports.extend([*kept, helper.make_tensor_value_info(self.name, TensorProto.FLOAT, self.flat.shape)])
