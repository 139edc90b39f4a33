"""Moves the float tensors of subgraphs and functions to the top graph, where weights are kept.

Bodies read them from there by name. Functions get them as further inputs.
"""

from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from ortlab.graph import editing, walking
from ortlab.graph.modes import copy_of
from ortlab.graph.reading import Opened, holds_floats, taken_out
from ortlab.graph.signature import FLOATS


def hoisted(opened: Opened) -> Opened:
    """`opened` itself, if nothing lies below its top graph."""
    nested = list(walking.owners(opened.skeleton))[1:]
    if not any(_stored_in(owner) or any(map(_passed_tensor, owner.node)) for owner in nested):
        return opened
    walking.flatten(opened.skeleton)  # It refuses functions that call themselves.
    hoist = _Hoist(opened.skeleton)
    found = {name: taken_out(name, tensor) for name, tensor in hoist.tensors.items()}
    return Opened(hoist.finished(), opened.tensors | found, opened.unread)


def _is_candidate(tensor: TensorProto) -> bool:
    return tensor.data_type in FLOATS and bool(tensor.dims) and min(tensor.dims) > 0


def _stored_in(owner: Any) -> dict[str, TensorProto]:
    tensors = {tensor.name: tensor for tensor in getattr(owner, "initializer", ())}
    tensors |= {node.output[0]: node.attribute[0].t for node in owner.node if holds_floats(node)}
    ports = {getattr(port, "name", port) for port in (*owner.input, *owner.output)}
    return {name: tensor for name, tensor in tensors.items() if _is_candidate(tensor) and name not in ports}


def _passed_tensor(node: NodeProto) -> str:
    """The attribute of its function from which a Constant takes its tensor."""
    is_tensor = node.op_type == "Constant" and [entry.name for entry in node.attribute] == ["value"]
    return str(node.attribute[0].ref_attr_name) if is_tensor else ""


class _Hoist:
    def __init__(self, skeleton: ModelProto) -> None:
        self._model = copy_of(skeleton)
        self.tensors: dict[str, TensorProto] = {}
        self._in_nodes: set[str] = set()
        self._definitions: dict[str, int] = {}
        for owner in walking.owners(self._model):
            names = {
                getattr(each, "name", each) for each in (*owner.input, *getattr(owner, "initializer", ()))
            }
            for name in names | {name for node in owner.node for name in node.output}:
                self._definitions[name] = self._definitions.get(name, 0) + 1
        self._functions = {(f.domain, f.name, f.overload): f for f in self._model.functions}
        # For each function that is done: its old number of inputs, and what each new one takes.
        self._added: dict[tuple[str, str, str], tuple[int, list[str | NodeProto]]] = {}
        self._empty(self._model.graph, top=True)

    def finished(self) -> ModelProto:
        graph = self._model.graph
        nodes = []
        for name, tensor in self.tensors.items():
            if name in self._in_nodes:
                nodes.append(helper.make_node("Constant", [], [name], value=tensor))
                continue
            tensor.name = name
            graph.initializer.append(tensor)
            if self._model.ir_version < 4:  # Each initializer had to be an input too.
                graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
        editing.replace(graph.node, [*nodes, *graph.node])
        model: ModelProto = ModelProto.FromString(self._model.SerializeToString())
        return model

    def _unused(self, name: str) -> str:
        wanted, count = name, 0
        while name in self._definitions:
            name = f"{wanted}_{(count := count + 1)}"
        self._definitions[name] = 1
        return name

    def _empty(self, owner: GraphProto | FunctionProto, top: bool = False) -> dict[str, None]:
        """Takes the tensors out of `owner` and of all that it calls. Returns the names that it now reads."""
        read: dict[str, None] = {}
        made: list[NodeProto] = []
        for node in owner.node:
            for body in walking.subgraphs(node):
                read |= self._empty(body)
            if (key := (node.domain, node.op_type, node.overload)) in self._functions:
                count, added = self._opened(key)
                node.input.extend([""] * (count - len(node.input)) if added else [])
                for source in added:
                    if isinstance(source, str):
                        read[source] = None
                    else:
                        made.append(self._constant_for(node, source, self._functions[key]))
                    node.input.append(source if isinstance(source, str) else made[-1].output[0])
                self._drop_passed(node, added, self._functions[key])
        if made:
            editing.replace(owner.node, [*made, *owner.node])
        own = {node.output[0] for node in made}
        stored = {name: tensor for name, tensor in _stored_in(owner).items() if not top or name in own}
        in_nodes = {node.output[0] for node in owner.node if holds_floats(node)}
        renamed = {name: name if self._definitions[name] == 1 else self._unused(name) for name in stored}
        for name, new in renamed.items():
            self.tensors[new] = TensorProto.FromString(stored[name].SerializeToString())
            self._in_nodes.update([new] if name in in_nodes else [])
        if stored:
            editing.replace(
                owner.node, [node for node in owner.node if stored.keys().isdisjoint(node.output)]
            )
            for field in (getattr(owner, "initializer", []), owner.value_info):
                if field:
                    editing.replace(field, [entry for entry in field if entry.name not in stored])
            editing.redirect(owner, renamed)
        return read | dict.fromkeys(renamed.values())

    def _opened(self, key: tuple[str, str, str]) -> tuple[int, list[str | NodeProto]]:
        if key not in self._added:
            function = self._functions[key]
            count, shared = len(function.input), list(self._empty(function))
            passed = [
                NodeProto.FromString(node.SerializeToString())
                for node in function.node
                if _passed_tensor(node) and node.output[0] not in function.output
            ]
            editing.replace(function.node, [node for node in function.node if node not in passed])
            function.input.extend([*shared, *(node.output[0] for node in passed)])
            self._added[key] = count, [*shared, *passed]
        return self._added[key]

    def _constant_for(self, call: NodeProto, inner: NodeProto, function: FunctionProto) -> NodeProto:
        """A Constant beside the call, with the tensor that the call used to pass as an attribute."""
        wanted = _passed_tensor(inner)
        node = helper.make_node("Constant", [], [self._unused(f"{walking.label(call)}.{wanted}")])
        node.attribute.extend(
            [e for e in (*call.attribute, *function.attribute_proto) if e.name == wanted][:1]
        )
        for entry in node.attribute:
            entry.name = "value"
        return node

    def _drop_passed(self, call: NodeProto, added: list[str | NodeProto], function: FunctionProto) -> None:
        passed = {_passed_tensor(source) for source in added if not isinstance(source, str)}
        nodes = (node for body in walking.graphs(function) for node in body.node) if passed else ()
        if passed := passed - {entry.ref_attr_name for node in nodes for entry in node.attribute}:
            editing.replace(call.attribute, [entry for entry in call.attribute if entry.name not in passed])
