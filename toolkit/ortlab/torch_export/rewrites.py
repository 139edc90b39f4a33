"""Keeps in an exported program what gradients and Dropout depend on, and ONNX export would drop."""

import operator
from typing import Any

import torch
from torch import fx

from ortlab.base.errors import ModelError

aten = torch.ops.aten
STOP = "target=torch.ops.ortlab.stop_gradient"


@torch.library.custom_op("ortlab::stop_gradient", mutates_args=())
def _stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_stop_gradient.register_fake(torch.empty_like)
stop = torch.ops.ortlab.stop_gradient.default


def translations() -> dict[Any, Any]:
    from onnxscript import opset20

    return {stop: lambda x: opset20.Identity(x)}


def rewrite(program: torch.export.ExportedProgram) -> None:
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            for node in list(module.graph.nodes):
                _rewrite(module.graph, node)
            module.recompile()


def _rewrite(graph: fx.Graph, node: fx.Node) -> None:
    def call(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with graph.inserting_before(node):
            made = graph.call_function(target, args, kwargs)
        made.meta = dict(node.meta)
        return made

    def replace(by: fx.Node) -> None:
        node.replace_all_uses_with(by)
        graph.erase_node(node)

    target, given = node.target, _arguments(node)
    if target in (aten.detach.default, aten.detach_.default) and _is_float(node):
        node.target = stop
    elif target is operator.getitem and _is_float(node) and _without_gradients(node.args[0]):
        replace(call(stop, call(operator.getitem, *node.args)))
    elif target is aten.scaled_dot_product_attention.default and _is_float(given.get("attn_mask")):
        # With a mask that learns, the exporter's passes disagree on the result's strides, and a view fails.
        attended = call(target, *node.args, **node.kwargs)
        replace(call(aten.clone.default, attended, memory_format=torch.contiguous_format))
    elif target is aten.view.default and _follows_attention(node):
        node.target = aten.reshape.default
    elif target is aten.embedding.default:
        if given.get("scale_grad_by_freq"):
            raise ModelError("An Embedding has scale_grad_by_freq, whose gradient is not that of its output.")
        if (padding := given.get("padding_idx", -1)) >= 0:
            rows = call(target, given["weight"], given["indices"])
            is_padding = call(aten.unsqueeze.default, call(aten.eq.Scalar, given["indices"], padding), -1)
            replace(call(aten.where.self, is_padding, call(stop, rows), rows))
    elif target in (aten.feature_dropout.default, aten.feature_dropout_.default) and given["train"]:
        # As a Dropout on one number for each channel, so that it can be switched off for inference.
        x = node.args[0]
        ones = call(aten.ones_like.default, x)
        for axis in range(2, node.meta["val"].ndim):
            ones = call(aten.slice.Tensor, ones, axis, 0, 1)
        replace(call(aten.mul.Tensor, x, call(aten.dropout.default, ones, given["p"], True)))


def _arguments(node: fx.Node) -> dict[str, Any]:
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def _follows_attention(node: Any) -> bool:
    while (node := node.args[0]).target in (aten.transpose.int, aten.permute.default, aten.clone.default):
        pass
    return node.target is aten.scaled_dot_product_attention.default


def _is_float(node: fx.Node | None) -> bool:
    value = node.meta.get("val") if node else None
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _without_gradients(source: Any) -> bool:
    return source.target is torch.ops.higher_order.wrap_with_set_grad_enabled and source.args[0] is False
