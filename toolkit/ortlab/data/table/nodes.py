"""Collects the nodes of a new graph, with names that show as modules."""

from collections import Counter
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


class Nodes:
    """Each new node is named after `scope`, such as "columns/age"."""

    FLOAT, INT64, STRING = TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.scope = ""
        self._counts = Counter[str]()

    def add(self, op: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return the name of its first output."""
        name = self._unused(f"/{self.scope}/{op}")
        results = [f"{name}_output_{at}" for at in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, results, name, **attributes))
        return results[0]

    def constant(self, value: Any, name: str = "") -> str:
        """A Constant node, which nothing takes for a weight. Floats are float32, and whole numbers int64."""
        array = np.asarray(value)
        array = array.astype({"f": np.float32, "U": object, "b": np.bool_}.get(array.dtype.kind, np.int64))
        result = self.add("Constant", value=numpy_helper.from_array(array))
        if name:
            result = self.nodes[-1].output[0] = self._unused(f"{self.scope.replace('/', '.')}.{name}")
        return result

    def one_hot(self, index: str, count: int) -> str:
        """[N, 1] to [N, count]. An index outside the range gives zeros."""
        return self.add("Cast", self.add("Equal", index, self.constant(np.arange(count))), to=self.FLOAT)

    def _unused(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}_{self._counts[name] - 1}"
