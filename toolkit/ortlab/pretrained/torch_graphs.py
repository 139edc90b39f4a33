"""Exports one call of a transformers model as a graph for inference, in which weights keep their names."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from onnx import GraphProto

from ortlab.graph import reading
from ortlab.torch_export import running

Tensors = dict[str, torch.Tensor]
FreeAxes = Mapping[str, Mapping[int, str]]
_SCOPES = "pkg.torch.onnx.name_scopes"


class _Step(torch.nn.Module):
    def __init__(
        self, model: torch.nn.Module, function: Callable[[Any, Tensors], Tensors], names: list[str]
    ) -> None:
        super().__init__()
        self.model, self.function, self.names = model, function, names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.function(self.model, dict(zip(self.names, tensors, strict=True))).values())


def _named_weights(graph: Any, model: Any) -> list[Any]:
    """The module's stored tensors in an onnx-ir graph. Tied ones become one, under their first name."""
    first: dict[int, str] = {}
    found: dict[str, Any] = {}
    for name, parameter in model.state_dict(prefix="model.", keep_vars=True).items():
        if not parameter.is_floating_point():
            continue
        own, value = first.setdefault(id(parameter), name), graph.initializers.get(name)
        if value is not None and found.setdefault(own, value) is not value:
            value.replace_all_uses_with(found[own])
            graph.initializers.pop(name)
    for name, value in found.items():
        value.name = name
    return list(found.values())


def _fold_transposes(weight: Any) -> None:
    import onnx_ir as ir

    readers = weight.consumers()
    if readers and all(
        node.op_type == "Transpose" and list(node.attributes.get_ints("perm", ())) == [1, 0]
        for node in readers
    ):
        weight.const_value = ir.tensor(weight.const_value.numpy().T, name=weight.name)
        weight.shape = weight.const_value.shape
        for node in readers:
            node.outputs[0].replace_all_uses_with(weight)
            node.graph.remove(node, safe=True)


def export(
    model: Any, function: Callable[[Any, Tensors], Tensors], inputs: Tensors, free_axes: FreeAxes
) -> tuple[Any, dict[str, Any]]:
    """The skeleton and the tensors of `function(model, inputs)`. `free_axes` names each input's free axes."""
    free = tuple(dict.fromkeys(free_axes[name], torch.export.Dim.AUTO) for name in inputs)
    program = torch.export.export(
        _Step(model, function, list(inputs)), tuple(inputs.values()), dynamic_shapes=(free,), strict=False
    )
    exported = running.to_onnx(program)
    graph, weights = exported.model.graph, _named_weights(exported.model.graph, model)
    # The optimizer folds, merges and drops stored tensors, and their names with them. So it gets inputs.
    values = {weight: graph.initializers.pop(weight.name).const_value for weight in weights}
    for weight in weights:
        weight.const_value = None
        graph.inputs.append(weight)
    exported.optimize()
    for weight, value in values.items():
        graph.inputs.remove(weight)
        if weight.uses():
            weight.const_value = value
            graph.register_initializer(weight)
            _fold_transposes(weight)
    running.rename(graph, [*inputs, *function(model, inputs)], "model.")
    for node in graph.all_nodes():
        _keep_only_module_path(node.metadata_props)
    skeleton, tensors, _ = reading.read(exported.model_proto)
    _name_free_axes(skeleton.graph, free_axes)
    return skeleton, tensors


def _keep_only_module_path(notes: dict[str, str]) -> None:
    """The exporter's other notes hold source code and local paths."""
    scopes = notes.get(_SCOPES)
    notes.clear()
    if scopes:
        notes[_SCOPES] = scopes.replace("'model'", "''").replace("'model.", "'")


def _name_free_axes(graph: GraphProto, free_axes: FreeAxes) -> None:
    """In place of the exporter's symbols, such as `s77`."""
    words: dict[str, str] = {}
    for port in graph.input:
        for axis, word in free_axes[port.name].items():
            dim = port.type.tensor_type.shape.dim[axis]
            if dim.dim_param:
                words.setdefault(dim.dim_param, word)
                dim.dim_param = word
    for dim in (dim for port in graph.output for dim in port.type.tensor_type.shape.dim if dim.dim_param):
        if dim.dim_param in words:
            dim.dim_param = words[dim.dim_param]
        else:
            dim.Clear()
    del graph.value_info[:]
