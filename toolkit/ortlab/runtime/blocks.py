"""Turns `onnxblock` losses and optimizers into plain graphs, without their side effects."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import ModelProto, TensorProto, helper

from ortlab.base.errors import ModelError
from ortlab.graph.writing import RUNTIME_IR, RUNTIME_OPSET
from ortlab.runtime import optimizer

_BUILDING = threading.RLock()  # onnxblock keeps the graph under construction in a global.


def is_block(value: object) -> bool:
    # Whoever made a block has imported the module. Importing it here would import torch.
    module = sys.modules.get("onnxruntime.training.onnxblock.blocks")
    return module is not None and isinstance(value, module.Block)


def disarm(block: Any) -> None:
    """A block deletes `temp.onnx` in the working folder when it dies, whoever's file that is."""
    pending, seen = [block], set()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if is_block(item):
            item.temp_onnx_file_path = item.temp_external_data_file_name = ""
        if is_block(item) or isinstance(item, list | tuple | dict):
            pending += gc.get_referents(item)


@contextlib.contextmanager
def _building(block: Any) -> Iterator[Any]:
    from onnxruntime.training import onnxblock

    construct, builder = onnxblock.Block.__init__, threading.get_ident()

    def construct_disarmed(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if threading.get_ident() == builder:
            disarm(self)

    disarm(block)
    with _BUILDING:
        onnxblock.Block.__init__ = construct_disarmed  # Blocks make and drop others while they build.
        try:
            yield onnxblock
        except Exception as error:
            raise ModelError(f"The block {type(block).__name__} could not be built: {error}") from error
        finally:
            onnxblock.Block.__init__ = construct


def loss_graph(block: Any, ranks: dict[str, int]) -> ModelProto:
    """The block on top of model outputs with these names and ranks.

    The graph's inputs are those outputs, and then the block's own. Its one output is the loss.
    """

    def port(name: str, output: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(
            name, TensorProto.FLOAT, [f"{output}{axis}" for axis in range(ranks[output])]
        )

    nodes = [helper.make_node("Identity", [f"{name}/given"], [name]) for name in ranks]
    graph = helper.make_graph(
        nodes, "loss", [port(f"{n}/given", n) for n in ranks], [port(n, n) for n in ranks]
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", RUNTIME_OPSET)], ir_version=RUNTIME_IR
    )
    with _building(block) as onnxblock, onnxblock.base(model):
        result = block(*ranks)
        built: ModelProto = onnx.ModelProto.FromString(block.base.SerializeToString())
    del built.graph.output[:]
    built.graph.output.add(name=result if isinstance(result, str) else result[0])
    return built


def optimizer_graph(block: Any) -> ModelProto:
    weight = helper.make_tensor("weight", TensorProto.FLOAT, [1], [0.0])
    with _building(block) as onnxblock, onnxblock.empty_base(opset_version=RUNTIME_OPSET):
        block(([weight], []))
        model = onnx.ModelProto.FromString(block.to_model_proto().SerializeToString())
    optimizer.optimizer_node(model)
    return optimizer.for_runtime(model)
